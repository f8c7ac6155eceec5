"""Regression of a column on its row and group, with errors that follow a `GroupProcess`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import split_row_batches
from skmbm.groups.context import GroupContext, UnivariateProcesses
from skmbm.groups.design import DesignTerms, DimensionCorrelations, MixedDesign
from skmbm.groups.error_process import fit_error_process
from skmbm.groups.level_intercepts import LevelIntercepts, fit_level_intercepts, predict_offsets
from skmbm.groups.likelihood import refit_process
from skmbm.groups.schedule import MAX_VISIT_COUNT
from skmbm.groups.state_space import GroupProcess, ObservedSeries, StateSpace
from skmbm.groups.trend import TimeTrend
from skmbm.groups.volatility import compute_log_squares, predict_volatility


class MixedPrediction(NamedTuple):
    """A regression's prediction for each row, given all other cells of the group."""

    means: np.ndarray  # (rows, dimensions)
    variances: np.ndarray  # (rows,) under the process
    volatility: np.ndarray  # (rows,) see `predict_volatility`; 0 for a categorical column
    univariate_moments: np.ndarray  # (rows, 2) mean and variance; set by `GroupBlock` in outages

    def take(self, rows: np.ndarray | slice) -> MixedPrediction:
        """Return the prediction restricted to `rows`."""
        return MixedPrediction(*(field[rows] for field in self))


@dataclass(frozen=True)
class MixedRegression:
    """A mixed model of a numeric column, or of a categorical column's indicators.

    Attributes
    ----------
    target_dimensions : ndarray
        The column's indicator dimensions.
    design : MixedDesign
    coefficients : ndarray of shape (dimensions, terms)
    precisions : ndarray of shape (terms,)
        Prior precisions of the coefficients.
    slope_indices : ndarray
        Indices of the design's slope candidates that have random slopes.
    process : GroupProcess
    mean_log_square : float or None
        The training mean of `compute_log_squares`. None for a categorical column.
    level_intercepts : list of LevelIntercepts
    """

    target_dimensions: np.ndarray
    design: MixedDesign
    coefficients: np.ndarray
    precisions: np.ndarray
    slope_indices: np.ndarray
    process: GroupProcess
    mean_log_square: float | None
    level_intercepts: list[LevelIntercepts]

    @classmethod
    def fit(
        cls,
        univariate_models: UnivariateProcesses,
        group_context: GroupContext,
        correlations: DimensionCorrelations,
        holdout_mask: np.ndarray,
        column: int,
    ) -> MixedRegression:
        """Fit `column` by alternating generalized least squares and process estimation."""
        target_dimensions = np.flatnonzero(
            univariate_models.indicators.column_of_dimension == column
        )
        process = univariate_models.processes[column]
        values = group_context.features[:, target_dimensions]
        time_unit = process.time_unit
        trend = None
        series = ObservedSeries.from_mask(group_context.panel, ~np.isnan(values[:, 0]))
        if time_unit is not None:
            input_seasons = {
                univariate_models.get_dimensions(j).start + index: (other.season, index)
                for j, other in univariate_models.processes.items()
                if other.season is not None
                for index in range(other.season.profiles.shape[2])
            }
            trend = TimeTrend.fit(group_context.panel, process.season, input_seasons)
        design = MixedDesign.from_correlations(
            column, univariate_models.indicators, correlations, trend
        )
        terms = design.build_terms(group_context, slice(None))
        series = series._replace(imputation_variance=terms.imputation_variance)
        *_, residuals = _fit_coefficients(process.build_state_space(series), terms, values)
        # An intercept may rest on a few cells, so it must not include those that validate it.
        level_intercepts = fit_level_intercepts(
            np.where(holdout_mask[:, [column]], np.nan, residuals), series.panel
        )
        residuals -= predict_offsets(level_intercepts, series.panel).means
        process, slope_indices = fit_error_process(
            process, series, residuals, terms.slope_candidates
        )
        mean_log_square = (
            0.0 if univariate_models.indicators.numeric_mask[target_dimensions[0]] else None
        )
        regression = cls(
            target_dimensions,
            design,
            np.empty(0),
            np.empty(0),
            slope_indices,
            process,
            mean_log_square,
            level_intercepts,
        )
        return regression._refit_coefficients(group_context, terms)

    def refit_causal(self, group_context: GroupContext) -> MixedRegression:
        """Return the regression for a causal `group_context`."""
        panel = group_context.panel
        trend = self.design.trend
        assert trend is not None
        # Unlike a cohort's mean at each visit, a shared trend of long series is unknown in advance.
        has_spline = len(trend.knots) > 2 and len(panel) > MAX_VISIT_COUNT * len(panel.group_starts)
        design = self.design
        if has_spline:
            design = replace(design, trend=trend._replace(knots=trend.knots[[0, -1]]))
        terms = design.build_terms(group_context, slice(None))
        series, values = self._build_series(group_context, terms)
        process = self.process
        if has_spline:
            residuals = _fit_coefficients(process.build_state_space(series), terms, values)[2]
            process = refit_process(process, series, residuals)
        process = process.correct_range(int(series.observed.sum()))
        return replace(self, design=design, process=process)._refit_coefficients(
            group_context, terms
        )

    def _build_series(
        self, group_context: GroupContext, terms: DesignTerms
    ) -> tuple[ObservedSeries, np.ndarray]:
        """Return the column's series, and its values without the levels' intercepts."""
        panel = group_context.panel
        values = group_context.features[:, self.target_dimensions]
        values -= predict_offsets(self.level_intercepts, panel).means
        slope_inputs = terms.slope_candidates[:, self.slope_indices]
        observed_mask = ~np.isnan(values[:, 0])
        return ObservedSeries(panel, observed_mask, slope_inputs, terms.imputation_variance), values

    def _refit_coefficients(
        self, group_context: GroupContext, terms: DesignTerms
    ) -> MixedRegression:
        series, values = self._build_series(group_context, terms)
        system = self.process.build_state_space(series)
        coefficients, precisions, residuals = _fit_coefficients(system, terms, values)
        mean_log_square = None
        if self.mean_log_square is not None:
            predictions = system.predict(residuals, is_causal=series.panel.keys.times is not None)
            log_squares = compute_log_squares(series, residuals, predictions)
            mean_log_square = float(log_squares[series.observed].mean())
        return replace(
            self, coefficients=coefficients, precisions=precisions, mean_log_square=mean_log_square
        )

    def compute_fixed_effects(
        self, group_context: GroupContext, coefficients: np.ndarray
    ) -> tuple[np.ndarray, ObservedSeries]:
        """Return the design terms times `coefficients` plus offsets, and the residual series."""
        n_rows = len(group_context.panel)
        fixed_effects = np.empty((n_rows, len(self.target_dimensions)))
        imputation_variance = np.empty(n_rows)
        slope_inputs = np.empty((n_rows, len(self.slope_indices)))
        # Each term is held twice, before and after the concatenation.
        for rows in split_row_batches(n_rows, 2 * coefficients.shape[1]):
            terms = self.design.build_terms(group_context, rows)
            fixed_effects[rows] = np.einsum("rt,dt->rd", terms.values, coefficients)
            slope_inputs[rows] = terms.slope_candidates[:, self.slope_indices]
            imputation_variance[rows] = terms.imputation_variance
        offsets = predict_offsets(self.level_intercepts, group_context.panel)
        return fixed_effects + offsets.means, ObservedSeries(
            group_context.panel,
            ~np.isnan(group_context.features[:, self.target_dimensions[0]]),
            slope_inputs,
            imputation_variance + offsets.crossed_variances,
            offsets.outer_variances,
        )

    def predict(self, group_context: GroupContext) -> MixedPrediction:
        """Predict the column in every row."""
        fixed_effects, series = self.compute_fixed_effects(group_context, self.coefficients)
        residuals = group_context.features[:, self.target_dimensions] - fixed_effects
        system = self.process.build_state_space(series)
        is_causal = group_context.is_causal
        predictions = system.predict(residuals, is_causal)
        means, variances = predictions[0]
        volatility = np.zeros(len(means))
        if self.mean_log_square is not None:
            log_squares = compute_log_squares(series, residuals, predictions) - self.mean_log_square
            volatility = predict_volatility(series, self.process.time_unit, log_squares, is_causal)
        return MixedPrediction(
            fixed_effects + means, variances, volatility, np.ones((len(means), 2))
        )


def _fit_coefficients(
    system: StateSpace, terms: DesignTerms, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the generalized least squares coefficients, their precisions and the residuals."""
    equations = system.build_normal_equations(terms.values, values)
    precisions = equations.estimate_precisions(terms.kinds)
    coefficients = np.ascontiguousarray(equations.solve(precisions).T)
    return coefficients, precisions, values - terms.values @ coefficients.T
