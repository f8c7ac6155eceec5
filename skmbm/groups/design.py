"""Design matrix of a column's regression: the other columns, in its row and in related rows.

No input contains the column's values. Within a group, a leave-one-out mean is perfectly
negatively correlated with the omitted value, which holds for observed but not for missing
values.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skmbm.groups.context import GroupContext
from skmbm.groups.kernels import write_row_terms
from skmbm.groups.trend import TimeTrend
from skmbm.models.gaussian import GaussianExpert
from skmbm.models.gaussian_fit import initialize_gaussian
from skmbm.models.indicators import IndicatorEncoder, fit_indicators
from skmbm.table.layout import Layout

_MAX_INPUT_COUNT = 16  # Per kind, so the cost is linear in the number of columns.
# The spline inputs are also lagged.
_SPLINE_INPUT_COUNT = 6
_INTERACTION_INPUT_COUNT = 4
_CLIP_LIMIT_STD = 3.0  # Outside this, only an input's linear term is extrapolated.
_SPLINE_KNOTS = np.array([-_CLIP_LIMIT_STD, -1.0, 0.0, 1.0, _CLIP_LIMIT_STD])
BASIC_TERM_KIND_COUNT = 5  # The leading kinds, which a user's mixed model likely has.
_EM_STEP_COUNT = 5
_LABEL_RIDGE = 1e-3  # A column's indicators sum to one.


class DimensionCorrelations(NamedTuple):
    """Correlations between the indicator dimensions."""

    varying_dimensions: np.ndarray  # dimensions that have a process
    scales: np.ndarray  # std of their residuals from the expected values
    covariance: np.ndarray  # of those residuals, divided by `scales`
    max_correlations: np.ndarray  # (dimensions, dimensions) over values and residuals
    is_time: np.ndarray  # (dimensions,)

    @classmethod
    def from_context(
        cls,
        group_context: GroupContext,
        indicators: IndicatorEncoder,
        columns: list[int],
        is_time: np.ndarray,
    ) -> DimensionCorrelations:
        """Estimate them from `group_context`, where `columns` have a process."""
        varying_dimensions = np.flatnonzero(np.isin(indicators.column_of_dimension, columns))
        residuals = (group_context.features - group_context.expected)[:, varying_dimensions]
        counts = np.maximum((~np.isnan(residuals)).sum(axis=0), 1)
        scales = np.sqrt(np.nansum(residuals**2, axis=0) / counts) + 1e-9
        residuals /= scales
        gaussian = initialize_gaussian(residuals, Layout.create_numeric(len(varying_dimensions)))
        covariance = np.linalg.inv(gaussian.run_em(residuals, _EM_STEP_COUNT).precision)
        covariance += np.diag(
            np.where(indicators.numeric_mask[varying_dimensions], 1e-9, _LABEL_RIDGE)
        )
        values = group_context.get_imputed_features(
            slice(None), np.arange(len(indicators.column_of_dimension))
        )
        max_correlations = np.abs(values.T @ values) / len(values)
        varying_block = np.ix_(varying_dimensions, varying_dimensions)
        max_correlations[varying_block] = np.maximum(
            max_correlations[varying_block], np.abs(covariance)
        )
        return cls(varying_dimensions, scales, covariance, max_correlations, is_time)


class DesignTerms(NamedTuple):
    """A design evaluated on a set of rows."""

    values: np.ndarray  # (rows, terms)
    kinds: np.ndarray  # (terms,) terms of one kind have the same prior
    slope_candidates: np.ndarray  # (rows, candidates) the inputs, then the time if any
    imputation_variance: np.ndarray  # (rows,) added to a numeric target by missing inputs


@dataclass(frozen=True)
class MixedDesign:
    """Builder of the design matrix of one column's regression.

    Attributes
    ----------
    inputs : ndarray
        Dimensions that vary within groups, by decreasing correlation with the target.
    covariates : ndarray
        Dimensions without a process: the time and the group-constant columns.
    is_time : ndarray of bool
        Which of `covariates` is the time.
    residual_model : GaussianExpert
        Of the residuals of the inputs and, last, the target. It imputes missing inputs.
    scales : ndarray
        The units of `residual_model`; the last is 0 for a categorical target.
    spline_indices : ndarray
        Indices into `inputs` of the most correlated numeric inputs.
    trend : TimeTrend or None
    """

    inputs: np.ndarray
    covariates: np.ndarray
    is_time: np.ndarray
    residual_model: GaussianExpert
    scales: np.ndarray
    spline_indices: np.ndarray
    trend: TimeTrend | None

    @classmethod
    def from_correlations(
        cls,
        column: int,
        indicators: IndicatorEncoder,
        correlations: DimensionCorrelations,
        trend: TimeTrend | None,
    ) -> MixedDesign:
        """Select the inputs that correlate most strongly with `column`."""
        target_dimensions = np.flatnonzero(indicators.column_of_dimension == column)
        ranked_dimensions = np.argsort(
            -correlations.max_correlations[target_dimensions].max(axis=0), kind="stable"
        )
        ranked_dimensions = ranked_dimensions[
            indicators.column_of_dimension[ranked_dimensions] != column
        ]
        is_varying = np.isin(ranked_dimensions, correlations.varying_dimensions)
        inputs = ranked_dimensions[is_varying][:_MAX_INPUT_COUNT]
        covariates = ranked_dimensions[~is_varying][:_MAX_INPUT_COUNT]
        indices = correlations.varying_dimensions.searchsorted(
            np.append(inputs, target_dimensions[0])
        )
        precision = np.linalg.inv(correlations.covariance[np.ix_(indices, indices)])
        numeric_indicators = fit_indicators(
            np.empty((0, len(indices))), Layout.create_numeric(len(indices))
        )
        scales = (
            correlations.scales[indices]
            * np.r_[np.ones(len(inputs)), indicators.numeric_mask[target_dimensions[0]]]
        )
        spline_indices = np.flatnonzero(indicators.numeric_mask[inputs])[:_SPLINE_INPUT_COUNT]
        residual_model = GaussianExpert(
            numeric_indicators, np.zeros(len(indices)), (precision + precision.T) / 2
        )
        return cls(
            inputs,
            covariates,
            correlations.is_time[covariates],
            residual_model,
            scales,
            spline_indices,
            trend,
        )

    def build_terms(
        self, group_context: GroupContext, rows: slice, extra_terms: np.ndarray | None = None
    ) -> DesignTerms:
        """Return the terms for the slice `rows` of `group_context`, followed by `extra_terms`."""
        expected = group_context.expected[rows].take(self.inputs, axis=1)
        inputs, imputation_variance = self._impute_inputs(
            group_context.features[rows].take(self.inputs, axis=1), expected
        )
        covariates = group_context.get_imputed_features(rows, self.covariates).clip(
            -2 * _CLIP_LIMIT_STD, 2 * _CLIP_LIMIT_STD
        )
        factors = inputs[:, :_INTERACTION_INPUT_COUNT].clip(-_CLIP_LIMIT_STD, _CLIP_LIMIT_STD)
        interaction_count = factors.shape[1]
        slope_candidates = inputs
        blocks = []
        if self.trend is not None and (times := group_context.panel.keys.times) is not None:
            scaled_times = self.trend.standardize_times(times[rows])[:, None]
            factors = np.concatenate([factors, scaled_times], axis=1)
            slope_candidates = np.concatenate([inputs, scaled_times], axis=1)
            top_inputs = self.inputs[:_SPLINE_INPUT_COUNT]
            blocks = [
                self.trend.build_spline_terms(times[rows]),
                *self.trend.build_seasonal_terms(group_context.panel, rows, top_inputs),
                *self._build_lagged_terms(group_context, rows),
            ]
        if extra_terms is not None:
            blocks.append(extra_terms)
        # Slopes that change in time extrapolate badly.
        is_moderator = ~(self.is_time & group_context.is_causal)
        moderator_indices = is_moderator.nonzero()[0][:_INTERACTION_INPUT_COUNT]
        sizes = [
            1,
            len(self.covariates),
            len(self.inputs),
            len(self.inputs),
            len(moderator_indices) * factors.shape[1],
            len(self.spline_indices) * (len(_SPLINE_KNOTS) - 1),
            math.comb(interaction_count, 2),
        ]
        start = sum(sizes)
        sizes += [block.shape[1] for block in blocks]
        values = np.empty((len(inputs), sum(sizes)))
        write_row_terms(
            covariates,
            inputs,
            expected,
            factors,
            moderator_indices,
            self.spline_indices.astype(np.intp),
            _SPLINE_KNOTS,
            interaction_count,
            values,
        )
        if blocks:
            np.concatenate(blocks, axis=1, out=values[:, start:])
        kinds = np.arange(len(sizes)).repeat(sizes)
        return DesignTerms(values, kinds, slope_candidates, imputation_variance)

    def get_linear_term_index(self, input_index: int) -> int:
        """Return the index of the linear term of input `input_index`."""
        return 1 + len(self.covariates) + input_index

    def _impute_inputs(
        self, values: np.ndarray, expected: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `values` imputed from the other inputs, and the imputation variance per row."""
        missing_mask = np.isnan(values)
        imputation_variance = np.zeros(len(values))
        if missing_mask.any():
            incomplete_rows = missing_mask.any(axis=1).nonzero()[0]
            scales = self.scales[:-1]
            target_scale = self.scales[-1]
            residuals = np.full((len(incomplete_rows), len(self.scales)), np.nan)
            residuals[:, :-1] = (values - expected)[incomplete_rows] / scales
            residuals, variances = self.residual_model.complete_rows(residuals)
            values[missing_mask] = (expected[incomplete_rows] + residuals[:, :-1] * scales)[
                missing_mask[incomplete_rows]
            ]
            added_variance = variances[:, -1] - 1 / self.residual_model.precision[-1, -1]
            imputation_variance[incomplete_rows] = np.maximum(added_variance, 0) * target_scale**2
        return values, imputation_variance

    def _build_lagged_terms(self, group_context: GroupContext, rows: slice) -> list[np.ndarray]:
        """Return the top inputs in the adjacent rows, minus their expected values in `rows`."""
        top_inputs = self.inputs[:_SPLINE_INPUT_COUNT]
        start, stop, _ = rows.indices(len(group_context.panel))
        window = slice(max(start - 1, 0), stop + 1)
        values = group_context.get_imputed_features(window, top_inputs)
        expected = group_context.expected[window].take(top_inputs, axis=1)
        is_linked = ~group_context.panel.is_group_start[window][1:, None]
        terms = np.zeros((1 if group_context.is_causal else 2, *values.shape))
        terms[0, 1:] = (values[:-1] - expected[1:]) * is_linked
        if not group_context.is_causal:
            terms[1, :-1] = (values[1:] - expected[:-1]) * is_linked
        return list(terms[:, start - window.start : stop - window.start])
