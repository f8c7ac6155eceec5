"""Outcome models that the search proposes besides normal regressions with products.

A tilt learns a conditional where its column is observed. An outcome model also holds where the
column is missing, as in a long tail, and needs one coefficient for an interaction.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from skmbm.imputation.features.basis import MAX_PAIRED_FEATURE_COUNT, ChainState, FeatureKind
from skmbm.imputation.grids import NumericGrid
from skmbm.imputation.outcomes.design import AnyTerm, ColumnValues, Term, build_linear_terms
from skmbm.imputation.outcomes.detection import (
    MAX_SEARCH_ROW_COUNT,
    build_feature_factors,
    build_linear_regression,
    compute_pair_scores,
)
from skmbm.imputation.outcomes.regression import OutcomeModel, OutcomeRegression
from skmbm.imputation.regression import SIGNIFICANT_Z_SCORE, has_misfit, is_gaussian_noise
from skmbm.numerics.linear import invert_regularized, solve_ridge

MIN_EVENTS_PER_INPUT = 10
_MIN_SKEWNESS = 0.3  # Of an input whose tail an outcome regression should model.
_HIGH_SKEWNESS = 1.0  # An exponential variable has 2.
_MAX_OUTCOME_COUNT = 6  # With more candidates, no column stands out as the outcome.
_MAX_PRODUCT_COUNT = 2
_FALSE_POSITIVE_RATE = 0.05


class BinaryResponse(NamedTuple):
    """Whether a column has `value`, after the time of a Cox model if there is one."""

    columns: tuple[int, ...]  # the binary column is the last
    value: float

    def evaluate(self, values: ColumnValues) -> np.ndarray:
        """Return the time, if any, and the indicator."""
        *times, labels = (values[j] for j in self.columns)
        return np.array([*times, labels == self.value], float)

    def format_name(self, column_names: Sequence[str]) -> str:
        """Return the response as it is written in a formula."""
        names = ", ".join(column_names[j] for j in self.columns)
        return f"Surv({names})" if len(self.columns) > 1 else names


def propose_linear_regression(
    state: ChainState, observed_mask: np.ndarray, weights: np.ndarray, usable_mask: np.ndarray
) -> OutcomeRegression | None:
    """Return a linear regression with normal noise that has a skewed, incomplete input.

    The response is the strong predictor without which the input's residuals are most skewed, since
    noise makes an effect more normal than its cause. `observed_mask` has shape (columns, rows).
    """
    basis = state.basis
    rows = _select_rows(weights)
    feature_indices = basis.linear_indices[usable_mask[basis.linear_indices]]
    if not 1 < len(feature_indices) <= len(rows) / MIN_EVENTS_PER_INPUT:
        return None
    columns = basis.column_of_feature[feature_indices]
    values = state.get_unclipped_features(feature_indices, rows)
    observed = observed_mask[columns][:, rows]
    is_continuous = np.array([_is_continuous(state, j) for j in columns])
    precision = invert_regularized(np.cov(values), 1e-6)
    strengths = precision**2 / np.outer(precision.diagonal(), precision.diagonal())
    np.fill_diagonal(strengths, 0)
    is_strong = strengths > np.maximum(
        strengths.max(axis=1, keepdims=True) / 2, SIGNIFICANT_Z_SCORE**2 / len(rows)
    )
    is_strong &= is_continuous & (is_continuous & ~observed.all(axis=1))[:, None]
    residuals = precision @ values
    skewness = np.zeros(strengths.shape)
    for k in np.flatnonzero(is_strong.any(axis=1)):
        r = np.flatnonzero(is_strong[k])
        marginal_residuals = (
            residuals[k] - (precision[k, r] / precision[r, r])[:, None] * residuals[r]
        )
        skewness[k, r] = np.abs(_compute_skewness(marginal_residuals[:, observed[k]]))
    response = skewness.max(axis=0).argmax()
    if not (is_input := skewness[:, response] > _MIN_SKEWNESS).any():
        return None
    is_complete = observed[response] & observed[is_input].all(axis=0)
    inputs = np.delete(feature_indices, response)
    if is_complete.sum() < MIN_EVENTS_PER_INPUT * len(feature_indices):
        return None
    design = state.get_unclipped_features(np.r_[0, inputs], rows[is_complete])
    target = values[response, is_complete]
    fitted = solve_ridge(design.T, target, 1e-6) @ design
    curves = state.features[usable_mask & (basis.column_of_feature != columns[response])]
    if not is_gaussian_noise(target - fitted, fitted) or has_misfit(
        target - fitted, np.ones(len(target)), design, curves[:, rows[is_complete]]
    ):
        return None
    terms = feature_indices[is_input, None]
    return build_linear_regression(state, feature_indices[response], inputs, terms, weights)


def propose_event_regression(
    family: str,
    state: ChainState,
    observed_mask: np.ndarray,
    weights: np.ndarray,
    usable_mask: np.ndarray,
) -> OutcomeRegression | None:
    """Return the regression of `family` with the clearest product of an incomplete column.

    `family` is "Cox" or "logistic". The products must leave no significant curve of any input.
    """
    responses = list(
        islice(_list_responses(family, state, observed_mask, weights), _MAX_OUTCOME_COUNT + 1)
    )
    if len(responses) > _MAX_OUTCOME_COUNT:
        return None
    rows = _select_rows(weights)
    search_weights = np.zeros(len(weights))
    search_weights[rows] = weights[rows]
    proposals = []
    for response in responses:
        is_response = np.isin(state.basis.column_of_feature, response.columns)
        if usable_mask[is_response].all():
            model = OutcomeModel(family, (response,), (), is_declared=False)
            arguments = state, observed_mask, search_weights, usable_mask & ~is_response
            proposals.append(_search_products(model, *arguments, len(responses)))
    if not any(proposals):
        return None
    model, linear_terms = max(filter(None, proposals), key=lambda proposal: proposal[0].z_score)
    return OutcomeRegression.from_model(model, linear_terms, state, weights)


def _list_responses(
    family: str, state: ChainState, observed_mask: np.ndarray, weights: np.ndarray
) -> Iterator[BinaryResponse]:
    """Yield each binary column, or for Cox its pairs with complete, positive and skewed columns."""
    grids = state.basis.grids
    # The copies of a group-level column would inflate the scores.
    binary_columns = [j for j in grids if len(grids[j].values) == 2 and not state.is_group_level(j)]
    if family == "logistic":
        yield from (BinaryResponse((j,), grids[j].values.max()) for j in binary_columns)
        return
    is_complete = observed_mask[:, weights > 0].all(axis=1)
    time_columns = (
        j
        for j in grids
        if binary_columns and is_complete[j] and _is_continuous(state, j)
        if (times := state.values[j, weights > 0]).min() >= 0
        and _compute_skewness(times) > _HIGH_SKEWNESS
    )
    for time, event in product(time_columns, binary_columns):
        if is_complete[event]:
            yield BinaryResponse((time, event), grids[event].values.max())


def _search_products(
    model: OutcomeModel,
    state: ChainState,
    observed_mask: np.ndarray,
    weights: np.ndarray,
    usable_mask: np.ndarray,
    response_count: int,
) -> tuple[OutcomeModel, list[AnyTerm]] | None:
    """Add products by score tests; return the model and its linear terms."""
    basis = state.basis
    feature_indices = basis.linear_indices[usable_mask[basis.linear_indices]]
    columns = basis.column_of_feature[feature_indices]
    # For a skewed input, a significant square usually approximates a logarithm.
    has_square = [
        _is_continuous(state, j)
        and abs(_compute_skewness(state.features[k, weights > 0])) < _HIGH_SKEWNESS
        for j, k in zip(columns, feature_indices, strict=True)
    ]
    is_incomplete = ~observed_mask[columns][:, weights > 0].all(axis=1)
    pairs = (columns != columns[:, None]) | np.diag(np.array(has_square, bool))
    pairs &= is_incomplete | is_incomplete[:, None]
    if not pairs.any() or len(columns) > MAX_PAIRED_FEATURE_COUNT:
        return None
    threshold = -ndtri(_FALSE_POSITIVE_RATE / (2 * response_count * np.tril(pairs).sum()))
    linear_terms = build_linear_terms(basis, feature_indices)
    weights = weights * observed_mask[list(model.response_columns)].all(axis=0)
    selected_scores: list[float] = []
    while True:
        rows = np.flatnonzero(weights)
        event_count = model.evaluate_response(state.values[:, rows])[
            int(model.family == "Cox")
        ].sum()
        if min(event_count, len(rows) - event_count) < MIN_EVENTS_PER_INPUT * len(columns):
            return None
        regression = OutcomeRegression.from_model(model, linear_terms, state, weights)
        residuals, variances = regression.compute_working_residuals(state)
        observed = observed_mask[columns][:, rows]
        values = state.get_unclipped_features(feature_indices, rows)
        scores = compute_pair_scores(residuals, values, observed, variances) * pairs
        if scores.max() <= threshold:
            break
        if len(selected_scores) == _MAX_PRODUCT_COUNT:
            return None
        best = list(np.unravel_index(scores.argmax(), scores.shape))
        selected_scores.append(scores.max())
        pairs[best, best[::-1]] = False
        term = Term(build_feature_factors(basis, feature_indices[best]))
        model = model._replace(terms=(*model.terms, term))
        # A linear model imputed the other rows, so they would attenuate the product.
        weights = weights * observed_mask[columns[best]].all(axis=0)
    design = np.vstack([np.ones(len(rows)), regression.design.build_matrix(state.values[:, rows])])
    curves = state.features[usable_mask & (basis.kinds != FeatureKind.INDICATOR)][:, rows]
    if not selected_scores or has_misfit(residuals, variances, design, curves):
        return None
    return model._replace(z_score=selected_scores[0]), linear_terms


def _compute_skewness(values: np.ndarray) -> np.ndarray:
    """Return the skewness along the last axis of `values`; 0 where they are constant."""
    deviations = values - values.mean(axis=-1, keepdims=True, dtype=float)
    squares = deviations**2
    return (squares * deviations).mean(axis=-1) / (squares.mean(axis=-1) ** 1.5 + 1e-300)


def _is_continuous(state: ChainState, column: int) -> bool:
    grid = state.basis.grids[column]
    return isinstance(grid, NumericGrid) and grid.is_coarse


def _select_rows(weights: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(weights)
    return rows[:: 1 + len(rows) // MAX_SEARCH_ROW_COUNT]
