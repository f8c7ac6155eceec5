"""The search for regressions with significant products, squares or derived columns."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from skmbm.imputation.features.basis import (
    MAX_PAIRED_FEATURE_COUNT,
    ChainState,
    FeatureBasis,
    FeatureKind,
)
from skmbm.imputation.outcomes.design import Factor, FeatureFactor, Term, build_linear_terms
from skmbm.imputation.outcomes.regression import OutcomeModel, OutcomeRegression
from skmbm.imputation.regression import fit_forward_selection, is_gaussian_noise
from skmbm.numerics.linear import invert_regularized

_FALSE_POSITIVE_RATE = 0.3  # A spurious product costs little; an omitted one causes bias.
_MAX_PAIR_COUNT = 6
_RIVAL_PAIR_COUNT = 2
MAX_SEARCH_ROW_COUNT = 20_000
_MIN_ROWS_PER_INPUT = 5
# With more nonlinear responses than one product explains, only a large effect is worth its cost.
_MAX_RESPONSE_COUNT = 3
_MIN_EXPLAINED_FRACTION = 0.1


def find_interaction_regressions(
    state: ChainState,
    observed_mask: np.ndarray,
    weights: np.ndarray,
    usable_mask: np.ndarray,
) -> list[OutcomeRegression]:
    """Greedily fit the numeric responses with the strongest interactions.

    A regression is kept only if its residuals are Gaussian noise; the tilts model the other
    relations. `observed_mask` has shape (columns, rows), and `usable_mask` (features,).
    """
    basis = state.basis
    training_rows = np.flatnonzero(weights)
    sampled_rows = training_rows[:: 1 + len(training_rows) // MAX_SEARCH_ROW_COUNT]
    feature_indices = np.flatnonzero(
        usable_mask & np.isin(basis.kinds, [FeatureKind.LINEAR, FeatureKind.INDICATOR])
    )
    values = state.get_unclipped_features(feature_indices, sampled_rows).astype(np.float32)
    observed = observed_mask[basis.column_of_feature[feature_indices]][:, sampled_rows]
    values -= values.mean(axis=1, keepdims=True)
    column_of_feature = basis.column_of_feature[feature_indices]
    is_numeric = (basis.kinds[feature_indices] == FeatureKind.LINEAR) & [
        len(basis.grids[j].masses) > 2 for j in column_of_feature
    ]
    gram = (values @ values.T).astype(float) / len(sampled_rows)
    precision = invert_regularized(gram, 1e-3 + (len(feature_indices) / len(sampled_rows)) ** 2)
    pairs = (column_of_feature != column_of_feature[:, None]) | np.diag(is_numeric)
    n_tests = is_numeric.sum() * min(pairs.sum(), MAX_PAIRED_FEATURE_COUNT**2) / 2
    threshold = -ndtri(_FALSE_POSITIVE_RATE / (2 * n_tests + 1))
    best_scores = {}
    for response in np.flatnonzero(is_numeric).tolist():
        if state.is_group_level(column_of_feature[response]):
            continue  # Its rows are copies, which would inflate the scores.
        other_indices = np.flatnonzero(column_of_feature != column_of_feature[response])
        other_indices = other_indices[
            np.argsort(-np.abs(precision[response, other_indices]))[:MAX_PAIRED_FEATURE_COUNT]
        ]
        rows = observed[response]
        residuals = (precision[response].astype(np.float32) @ values)[rows]
        scores = compute_pair_scores(
            residuals, values[other_indices][:, rows], observed[other_indices][:, rows]
        )
        best_scores[response] = (
            (scores * pairs[np.ix_(other_indices, other_indices)]).max(initial=0),
            other_indices,
        )

    if sum(score > threshold for score, _ in best_scores.values()) > _MAX_RESPONSE_COUNT:
        threshold = max(threshold, np.sqrt(_MIN_EXPLAINED_FRACTION * len(sampled_rows)))
    regressions = []
    is_available = np.ones(len(feature_indices), bool)
    for response in sorted(best_scores, key=lambda index: -best_scores[index][0]):
        score, other_indices = best_scores[response]
        if score <= threshold:
            break
        other_indices = other_indices[is_available[other_indices]]
        rows = observed[response]
        selection_inputs = (
            values[response, rows],
            values[other_indices][:, rows],
            observed[other_indices][:, rows],
        )
        selected = _select_pairs(
            *selection_inputs, pairs[np.ix_(other_indices, other_indices)], threshold
        )
        if selected is None:
            continue
        inputs, factors = selected
        inputs = feature_indices[other_indices[inputs]]
        arguments = state, feature_indices[response], inputs, inputs[factors]
        if not _is_explained_by_skewness(*arguments, sampled_rows[observed[response]]):
            is_available[response] = False
            regressions.append(build_linear_regression(*arguments, weights, score))
    return regressions


def fit_derived_regression(
    state: ChainState,
    column: int,
    rule_columns: Sequence[int],
    observed_mask: np.ndarray,
    weights: np.ndarray,
    usable_mask: np.ndarray,
) -> OutcomeRegression | None:
    """Return the regression whose response depends most on the derived `column`, if significant.

    The response is not among the `rule_columns` that define it.
    """
    basis = state.basis
    rows = np.flatnonzero(observed_mask[column])
    feature_slice = basis.feature_slices.get(column)
    feature_indices = basis.linear_indices[usable_mask[basis.linear_indices]]
    if (
        feature_slice is None
        or basis.kinds[feature_slice.start] != FeatureKind.LINEAR
        or len(rows) < _MIN_ROWS_PER_INPUT * (len(feature_indices) + 2)
    ):
        return None
    feature_indices = np.r_[feature_indices, feature_slice.start]
    values = state.get_unclipped_features(feature_indices, rows)
    values -= values.mean(axis=1, keepdims=True)
    precision = invert_regularized(values @ values.T / len(rows), 1e-6)
    test_statistics = len(rows) * precision[-1] ** 2 / (precision.diagonal() * precision[-1, -1])
    test_statistics[
        np.isin(basis.column_of_feature[feature_indices], rule_columns)
        | (basis.kinds[feature_indices] != FeatureKind.LINEAR)
    ] = 0
    best = int(test_statistics.argmax())
    residuals = precision[best] @ values / precision[best, best]
    if test_statistics[best] < 2 * np.log(len(feature_indices)) + 2 or not is_gaussian_noise(
        residuals, values[best] - residuals
    ):
        return None
    inputs = np.delete(feature_indices[:-1], best)
    return build_linear_regression(
        state, feature_indices[best], inputs, feature_indices[-1:, None], weights
    )


def build_linear_regression(
    state: ChainState,
    response: int,
    inputs: np.ndarray,
    products: np.ndarray,
    weights: np.ndarray,
    z_score: float = np.inf,
) -> OutcomeRegression:
    """Regress the feature `response` on `inputs`, and on the product of each row of `products`."""
    terms = tuple(Term(build_feature_factors(state.basis, product)) for product in products)
    factors = build_feature_factors(state.basis, np.array([response]))
    model = OutcomeModel("linear", factors, terms, is_declared=False, z_score=z_score)
    return OutcomeRegression.from_model(
        model, build_linear_terms(state.basis, inputs), state, weights
    )


def build_feature_factors(basis: FeatureBasis, feature_indices: np.ndarray) -> tuple[Factor, ...]:
    """Return a factor for each of the linear or indicator features `feature_indices`."""
    return tuple(
        FeatureFactor(basis, int(basis.column_of_feature[k]), k[None]) for k in feature_indices
    )


def _is_explained_by_skewness(
    state: ChainState, response: int, inputs: np.ndarray, pairs: np.ndarray, rows: np.ndarray
) -> bool:
    """Return whether the normal scores of `inputs` fit `rows` as well as the products of `pairs`.

    A linear effect of a logarithm resembles a parabola, which then reverses in the tail.
    """
    next_kinds = np.r_[state.basis.kinds, FeatureKind.LINEAR][inputs + 1]
    scores = state.get_unclipped_features(inputs[next_kinds == FeatureKind.NORMAL] + 1, rows)
    products = [state.get_unclipped_features(pair, rows).prod(axis=0) for pair in pairs]
    linear = state.get_unclipped_features(np.r_[0, inputs], rows)
    target = state.get_unclipped_features([response], rows)[0]
    score_aic, product_aic = (  # Akaike's criterion, since there may be many scores.
        len(rows) * np.log(np.var(target - np.linalg.lstsq(design.T, target)[0] @ design) + 1e-300)
        + 2 * len(design)
        for design in (np.vstack([linear, scores]), np.vstack([linear, *products]))
    )
    return bool(score_aic < product_aic)


def _select_pairs(
    target: np.ndarray,
    values: np.ndarray,
    observed: np.ndarray,
    pairs: np.ndarray,
    threshold: float,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Add significant products; return inputs and pairs, or None for non-normal residuals."""
    inputs = np.arange(len(values))
    if len(values) * _MIN_ROWS_PER_INPUT > len(target):
        inputs = fit_forward_selection(values, target, np.ones(len(target)))[0]
    selected = np.empty((0, 2), np.intp)
    is_complete = np.ones(len(target), bool)
    while True:
        design = np.vstack([np.ones(len(target)), values[inputs], values[selected].prod(axis=1)])
        if is_complete.sum() < 10 + 2 * len(design):
            return None
        slopes = np.linalg.lstsq(design[:, is_complete].T, target[is_complete], rcond=1e-5)[0]
        residuals = (target - slopes @ design)[is_complete]
        scores = (
            compute_pair_scores(
                residuals.astype(np.float32), values[:, is_complete], observed[:, is_complete]
            )
            * pairs
        )
        scores[selected[:, 0], selected[:, 1]] = scores[selected[:, 1], selected[:, 0]] = 0
        if len(selected) == _MAX_PAIR_COUNT or scores.max(initial=0) <= threshold:
            break
        best = np.unravel_index(scores.argmax(), scores.shape)
        selected = np.vstack([selected, best])
        inputs = np.union1d(inputs, best)
        is_complete &= observed[list(best)].all(axis=0)
    if not 0 < len(selected) < _MAX_PAIR_COUNT or not is_gaussian_noise(
        residuals, (slopes @ design)[is_complete]
    ):
        return None
    # A product that shares a factor may have narrowly outscored the true one. With such rivals in
    # the model, the chains average over which of them has the effect.
    is_factor = np.isin(np.arange(len(values)), selected)
    scores = np.tril(scores * (is_factor | is_factor[:, None]))
    rivals = np.argsort(-scores, axis=None)[: min(_RIVAL_PAIR_COUNT, np.count_nonzero(scores))]
    selected = np.vstack([selected, np.transpose(np.unravel_index(rivals, scores.shape))])
    inputs = np.union1d(inputs, selected)
    return inputs, inputs.searchsorted(selected)


def compute_pair_scores(
    residuals: np.ndarray,
    factors: np.ndarray,
    observed_mask: np.ndarray,
    variances: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Return |z| for adding each pair's product to the regression with `residuals`.

    Only rows that observe both factors count, since a linear model imputed the others.
    `variances` are those of the residuals, up to a common factor.
    """
    observed = observed_mask.astype(np.float32)
    factors = observed * (
        factors - ((factors * observed).sum(axis=1) / (observed.sum(axis=1) + 1e-9))[:, None]
    )
    counts = np.maximum((observed * variances) @ observed.T, 1)
    means = (factors * variances) @ factors.T / counts
    sums = (factors * residuals) @ factors.T - means * ((observed * residuals) @ observed.T)
    scatter = np.maximum((factors**2 * variances) @ (factors**2).T - counts * means**2, 1)
    return np.abs(sums) / np.sqrt(
        scatter * ((observed * residuals**2) @ observed.T) / counts + 1e-30
    )
