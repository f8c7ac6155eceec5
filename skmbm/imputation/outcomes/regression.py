"""A regression of an outcome, whose likelihood is evidence about its inputs.

The conditional of an input x is p(x | other inputs) · p(outcome | x, other inputs; β). This is
Equation 2 of Hofmann (2000), and is known as substantive-model-compatible FCS.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skmbm.imputation.constraints.plan import Equation
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.outcomes.design import (
    AnyTerm,
    Design,
    Factor,
    ReindexedFactor,
    Term,
    collect_columns,
)
from skmbm.imputation.outcomes.likelihoods import (
    LIKELIHOODS,
    CoxLikelihood,
    Likelihood,
    LogisticLikelihood,
)
from skmbm.rules import DerivedRule

# In nats, for float32. With less, a tilt could exceed it in a far tail.
_MAX_LOG_LIKELIHOOD_RANGE = 1e4


class OutcomeModel(NamedTuple):
    """A formula, which the user declared or the search proposed."""

    family: str  # a key of `LIKELIHOODS`
    response: tuple[Factor, ...]  # for Cox: the time and event, then summands of the stratum
    terms: tuple[Term, ...]
    is_declared: bool
    z_score: float = np.inf  # of the best product, if a score test selected it

    @property
    def response_columns(self) -> frozenset[int]:
        """The columns of the outcome, without the strata."""
        return frozenset(self.response[0].columns)

    def evaluate_response(self, values: np.ndarray) -> np.ndarray:
        """Return the likelihood's (outputs, rows) response for the (columns, rows) `values`."""
        response = self.response[0].evaluate(values)
        response[:, np.isnan(values[list(self.response_columns)]).any(axis=0)] = np.nan
        if self.family != "Cox":
            return response
        strata = np.zeros((1, values.shape[1]))
        for factor in self.response[1:]:
            strata += factor.evaluate(values)
        return np.vstack([response, strata])

    def format_formula(self, column_names: Sequence[str]) -> str:
        """Return the model as a formula."""
        response, *strata = (factor.format_name(column_names) for factor in self.response)
        terms = dict.fromkeys(term.format_name(column_names) for term in self.terms)
        return f"{response} ~ {' + '.join([*terms, *strata]) or 1}"


def repeat_models(
    models: Sequence[OutcomeModel], column_indices: np.ndarray
) -> tuple[OutcomeModel, ...]:
    """Return `models` for a wide table, given the (visits, columns) index of each long column.

    Each visit's outcome has its own model. An outcome that visits share has all their terms.
    """
    wide_models: dict[frozenset[int], OutcomeModel] = {}
    for indices in map(tuple, column_indices.tolist()):
        for model in models:
            response = tuple(ReindexedFactor(factor, indices) for factor in model.response)
            terms = tuple(
                Term(tuple(ReindexedFactor(factor, indices) for factor in term.factors))
                for term in model.terms
            )
            key = frozenset(response[0].columns)
            previous = wide_models.get(key, model._replace(response=response, terms=()))
            wide_models[key] = previous._replace(terms=previous.terms + terms)
    return tuple(wide_models.values())


@dataclass(frozen=True)
class OutcomeRegression:
    """An outcome model with additional linear terms, and one draw of its parameters.

    Attributes
    ----------
    model : OutcomeModel
    design : Design
        The linear terms, followed by those of `model.terms` that they do not span.
    rows, weights : ndarray
        The training rows, whether their outcome is observed or imputed.
    dependent_columns : tuple
        The columns that are solved from each candidate value, with their equations.
    likelihood : Likelihood or None
        None until `sample_parameters`.
    """

    model: OutcomeModel
    design: Design
    rows: np.ndarray
    weights: np.ndarray
    dependent_columns: tuple[tuple[int, Equation], ...] = ()
    likelihood: Likelihood | None = None

    @classmethod
    def from_model(
        cls,
        model: OutcomeModel,
        linear_terms: Sequence[AnyTerm],
        state: ChainState,
        weights: np.ndarray,
    ) -> OutcomeRegression:
        """Train on the rows of `state` that have `weights` and an applicable outcome."""
        rows = np.flatnonzero(
            (weights > 0) & np.isfinite(model.evaluate_response(state.values)).all(axis=0)
        )
        design = Design.from_terms([*linear_terms, *model.terms], state.values[:, rows])
        return cls(model, design.select_terms([True] * len(design.terms)), rows, weights[rows])

    @cached_property
    def input_columns(self) -> frozenset[int]:
        """The columns that the design reads."""
        return collect_columns(self.design.terms) | self.term_columns

    @cached_property
    def term_columns(self) -> frozenset[int]:
        """The columns whose conditionals are multiplied by the likelihood."""
        return collect_columns(self.model.terms)

    @property
    def nonlinear_design(self) -> Design:
        """The part of the design that the linear terms do not span."""
        return self.design.select_terms(
            [any(term is other for other in self.model.terms) for term in self.design.terms]
        )

    def sample_parameters(self, state: ChainState, rng: np.random.Generator) -> OutcomeRegression:
        """Draw the parameters from their posterior, given a complete table."""
        values = state.values.take(self.rows, axis=1)
        inputs = self.design.build_matrix(values)
        response = self.model.evaluate_response(values)
        is_defined = np.isfinite(inputs).all(axis=0) & np.isfinite(response).all(axis=0)
        likelihood = LIKELIHOODS[self.model.family].sample_posterior(
            inputs.compress(is_defined, axis=1),
            response.compress(is_defined, axis=1),
            self.weights[is_defined],
            self.likelihood.slopes if self.likelihood else np.zeros(len(inputs)),
            rng,
        )
        return replace(self, likelihood=likelihood)

    def compute_working_residuals(self, state: ChainState) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's score and information about its linear predictor, at the mode.

        The family must be logistic or Cox.
        """
        values = state.values.take(self.rows, axis=1)
        inputs = self.design.build_matrix(values)
        response = self.model.evaluate_response(values)
        family = CoxLikelihood if self.model.family == "Cox" else LogisticLikelihood
        likelihood = family.sample_posterior(
            inputs, response, self.weights, np.zeros(len(inputs)), None
        )
        step = 1e-3
        predictions = likelihood.slopes @ inputs + np.array([[-step], [0], [step]])
        below, center, above = likelihood.evaluate(predictions, response)
        return (above - below) / (2 * step), np.maximum(2 * center - above - below, 0) / step**2

    def compute_log_likelihood(
        self, state: ChainState, rows: np.ndarray, column: int, candidates: np.ndarray
    ) -> np.ndarray:
        """Return the log likelihood for (bins, rows) `candidates` of `column`, less its maximum.

        A candidate at which a term is undefined gets the minimum. A row in which the model is
        undefined at all candidates gets zeros.
        """
        assert self.likelihood is not None
        current_values = state.values.take(rows, axis=1)
        values = list(current_values)
        values[column] = candidates
        if any(j in self.input_columns for j, _ in self.dependent_columns):
            block = current_values.T.copy()
            for j, _ in self.dependent_columns:
                values[j] = np.empty((len(candidates), len(rows)))
            for index, candidate in enumerate(candidates):
                block[:, column] = candidate
                for j, rule in self.dependent_columns:
                    values[j][index] = block[:, j] = (
                        rule.compute_values(block)
                        if isinstance(rule, DerivedRule)
                        else rule.solve(block, j)
                    )
        predictions = self.design.predict(self.likelihood.slopes, values)
        with np.errstate(invalid="ignore"):
            result = self.likelihood.evaluate(
                predictions, self.model.evaluate_response(current_values)
            )
        maxima = np.fmax.reduce(result, axis=0)
        return np.fmax(result - maxima, -_MAX_LOG_LIKELIHOOD_RANGE * np.isfinite(maxima))
