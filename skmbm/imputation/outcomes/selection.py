"""The outcome regressions of a problem: the declared ones, and those that the search adds."""

from collections import Counter

import numpy as np

from skmbm.imputation.constraints.plan import find_result_column
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.outcomes.design import build_linear_terms, collect_columns
from skmbm.imputation.outcomes.detection import find_interaction_regressions, fit_derived_regression
from skmbm.imputation.outcomes.proposals import (
    MIN_EVENTS_PER_INPUT,
    propose_event_regression,
    propose_linear_regression,
)
from skmbm.imputation.outcomes.regression import OutcomeModel, OutcomeRegression
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.regression import fit_forward_selection
from skmbm.rules import DerivedRule, FunctionalDependency, Identity

# A product with a trial's arm is about as significant in a logistic model of that arm.
_MIN_Z_MARGIN = 0.5


def find_regressions(
    problem: ImputationProblem,
    state: ChainState,
    observed_mask: np.ndarray,
    rng: np.random.Generator,
) -> list[OutcomeRegression]:
    """Return the regressions with which the conditionals must be compatible.

    The declared outcomes come last in the factorization of the joint distribution, so the search
    covers only the other columns. `observed_mask` has shape (rows, columns).
    """
    column_of_feature = state.basis.column_of_feature
    # A determined column would make the regressions of its sources exact.
    equations = DerivedRule | Identity
    results = [
        (rule, find_result_column(rule)) for rule in problem.rules if isinstance(rule, equations)
    ]
    determined_columns = [rule.columns[0] if j is None else j for rule, j in results]
    usable_mask = ~np.isin(column_of_feature, determined_columns)
    declared = []
    for model in reversed(problem.analyses):
        if not _is_estimable(model, state, problem.weights):
            continue
        linked_columns = model.response_columns.union(
            *(
                rule.columns
                for rule in problem.rules
                if isinstance(rule, equations | FunctionalDependency)
                and not model.response_columns.isdisjoint(rule.columns)
            )
        )
        usable_mask &= ~np.isin(column_of_feature, list(linked_columns))
        declared.append(_build_declared_regression(model, state, problem.weights, usable_mask))
    arguments = observed_mask.T, problem.weights, usable_mask
    derived = [
        regression
        for rule, j in results
        if j is not None
        and (regression := fit_derived_regression(state, j, rule.columns, *arguments))
    ]
    # Keep one regression per response, or its likelihood would count twice.
    counts = Counter(regression.model.response_columns for regression in derived)
    regressions = [
        *declared,
        *(r for r in derived if counts[r.model.response_columns] == 1),
        *(
            r
            for r in find_interaction_regressions(state, *arguments)
            if counts[r.model.response_columns] != 1
        ),
    ]
    if not declared:
        regressions = _add_proposal(regressions, problem, state, observed_mask.T, usable_mask)
    return [regression.sample_parameters(state, rng) for regression in regressions]


def _add_proposal(
    regressions: list[OutcomeRegression],
    problem: ImputationProblem,
    state: ChainState,
    observed_mask: np.ndarray,
    usable_mask: np.ndarray,
) -> list[OutcomeRegression]:
    """Add at most one Cox, logistic or purely linear regression to the detected `regressions`."""
    arguments = state, observed_mask, problem.weights, usable_mask
    proposal = propose_event_regression("Cox", *arguments)
    is_incomplete = problem.missing_mask.any(axis=0)
    rivals = [r for r in regressions if is_incomplete[list(r.term_columns)].any()]
    if not proposal and all(r.model.z_score < np.inf for r in rivals):
        proposal = propose_event_regression("logistic", *arguments)
        # The search for linear regressions admits many spurious products, which must not mask it.
        if proposal and all(
            r.model.z_score + _MIN_Z_MARGIN < proposal.model.z_score for r in rivals
        ):
            regressions = [r for r in regressions if not any(r is rival for rival in rivals)]
        else:
            proposal = None if rivals else propose_linear_regression(*arguments)
    if not proposal or any(
        r.model.response_columns & proposal.model.response_columns for r in regressions
    ):
        return regressions
    if proposal.model.family == "logistic":  # Its response may be a cause, such as a trial's arm.
        return [*regressions, proposal]
    # It explains the products and curves in the regressions on its response.
    response_columns = proposal.model.response_columns
    return [
        *(r for r in regressions if response_columns.isdisjoint(r.input_columns)),
        proposal,
    ]


def _is_estimable(model: OutcomeModel, state: ChainState, weights: np.ndarray) -> bool:
    """Return whether the outcome varies where the terms are defined; in a stratum it may not."""
    values = state.values[:, weights > 0]
    response = model.evaluate_response(values)
    outputs = [response, *(term.evaluate(values) for term in model.terms)]
    return len(np.unique(response[0, np.isfinite(np.vstack(outputs)).all(axis=0)])) > 1


def _build_declared_regression(
    model: OutcomeModel, state: ChainState, weights: np.ndarray, usable_mask: np.ndarray
) -> OutcomeRegression:
    """Add linear terms for the features in `usable_mask` to `model`.

    Without them, the outcome would be imputed as independent of auxiliary columns. With few events
    per input, only the significant auxiliary columns are added.
    """
    basis = state.basis
    regression = OutcomeRegression.from_model(model, [], state, weights)
    feature_indices = basis.linear_indices[usable_mask[basis.linear_indices]]
    is_auxiliary = ~np.isin(
        basis.column_of_feature[feature_indices], list(collect_columns(model.terms))
    )
    values = state.values[:, regression.rows]
    response = model.evaluate_response(values)
    target = response[0]
    event_count = len(target)
    if model.family == "logistic":
        event_count = min(target.sum(), len(target) - target.sum())
    elif model.family == "Cox":
        event_count = response[1].sum()
        # The martingale residual of a constant hazard in the rank of the time.
        exposure = np.sort(target).searchsorted(target, "right")
        target = response[1] - exposure * event_count / exposure.sum()
    if (is_auxiliary.sum() + len(regression.design.means)) * MIN_EVENTS_PER_INPUT > event_count:
        inputs = np.vstack(
            [
                state.get_unclipped_features(feature_indices, regression.rows),
                np.nan_to_num(regression.design.build_matrix(values)),
            ]
        )
        selected = fit_forward_selection(inputs, target, regression.weights)[0]
        feature_indices = feature_indices[
            ~is_auxiliary | np.isin(np.arange(len(feature_indices)), selected)
        ]
    linear_terms = build_linear_terms(basis, feature_indices)
    return OutcomeRegression.from_model(model, linear_terms, state, weights)
