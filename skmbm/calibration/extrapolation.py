"""Linear extrapolation outside the training range, where local models are constant.

A row's excess is the row minus its clipped copy. It adds a shrunken linear term to a prediction,
and a variance that grows with it. `LinearTrend` holds the range and a linear model of the table,
and shrinks all columns' predictions by their linearity. `BoundarySlopes` serves one target, and
shrinks each input's slope on its own, since prices and counts often saturate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from skmbm._runtime.random import draw_uniforms
from skmbm.distributions import GaussianMixtures, blend_mixtures
from skmbm.models.base import JointExpert
from skmbm.models.conditional import ColumnPrediction, Conditional, as_mixtures
from skmbm.models.moments import build_column_mask
from skmbm.numerics.linear import NormalEquations, invert_regularized

_LINEARITY_POWER = 8  # A linear model with 92% of the mixture's explained variance has weight 0.5.
_HALF_WEIGHT_F_RATIO = 2.0  # F ratio at which the linear model has weight 0.5.
_TRANSITION_DISTANCE = 0.5  # In standard deviations outside the range; scale of the transition.
# Exponents, per standard deviation of distance, of a column's linearity and of a cell's explained
# variance.
_LINEARITY_DECAY = 0.5
_EXPLAINED_VARIANCE_DECAY = 0.25
EXTRAPOLATION_STREAM = 2**20  # Random stream offset, disjoint from those of the local models.
_STD_GROWTH_RATE = 0.25  # Relative std added per standard deviation of extrapolation.
_TAIL_FRACTION = 0.25  # Fraction of rows in each tail on which a slope is re-estimated.
_SHRINKAGE_Z_SCORE = 2.0  # An estimate of this many standard errors is shrunk by half.
# Saturation distance, in input stds, of a slope of one noise std per input std. Weak slopes
# saturate sooner, so that an outlier in a minor input has little effect.
_SATURATION_SCALE = 25.0
_SLOPE_PRIOR_STD = 0.5  # Regularizes the slopes of collinear inputs.


class ExtrapolationBlend(NamedTuple):
    """The linear model's predictions for numeric cells, and their blend weights."""

    weights: np.ndarray  # (rows, columns)
    means: np.ndarray  # (rows, columns)
    variances: np.ndarray  # (rows, columns)
    variance_factors: np.ndarray  # (rows, 1); multiply the blended variance

    def blend_moments(
        self, means: np.ndarray, variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Blend (rows, columns) `means` and `variances` with the linear predictions."""
        weights = self.weights
        differences = self.means - means
        variances = variances + weights * (
            self.variances - variances + (1 - weights) * differences**2
        )
        return means + weights * differences, variances * self.variance_factors

    def blend_mixtures(self, mixtures: GaussianMixtures, column: int) -> GaussianMixtures:
        """Blend the `mixtures` of `column` with the linear predictions."""
        weights, means, variances = (field[:, [column]] for field in self[:3])
        linear_prediction = GaussianMixtures(np.ones(means.shape), means, np.sqrt(variances))
        blended = blend_mixtures(
            [(1 - weights[:, 0], mixtures), (weights[:, 0], linear_prediction)]
        )
        if (self.variance_factors == 1).all():
            return blended
        scale_factors = np.sqrt(self.variance_factors)
        offsets = blended.means - blended.compute_moments()[0][:, None]
        return blended._replace(
            means=blended.means + (scale_factors - 1) * offsets,
            scales=scale_factors * blended.scales,
        )


@dataclass(frozen=True)
class LinearTrend:
    """A linear model of a table, and the linearity of each column.

    Attributes
    ----------
    linear_model : JointExpert
    bounds : ndarray of shape (2, columns)
        The training range; infinite for categorical columns.
    linearity : ndarray of shape (columns,)
        In [0, 1].
    """

    linear_model: JointExpert
    bounds: np.ndarray
    linearity: np.ndarray

    @classmethod
    def from_model(
        cls, linear_model: JointExpert, X: np.ndarray, linearity: float | np.ndarray = 1.0
    ) -> LinearTrend:
        """Return the trend of `linear_model`, which was fitted to `X`."""
        is_numeric = linear_model.layout.numeric_mask
        bounds = [np.fmin.reduce(X), np.fmax.reduce(X)]
        return cls(
            linear_model,
            np.where(is_numeric, bounds, [[-np.inf], [np.inf]]),
            is_numeric * linearity,
        )

    @classmethod
    def from_holdout_errors(
        cls,
        linear_model: JointExpert,
        X: np.ndarray,
        columns: np.ndarray,
        linear_errors: np.ndarray,
        linear_log_variances: np.ndarray,
        blended_errors: np.ndarray,
    ) -> LinearTrend:
        """Estimate linearity by comparing `linear_errors` with a flexible model's `blended_errors`.

        The last four arguments have one entry per holdout cell; `columns` holds its column index.
        """
        n_columns = X.shape[1]
        counts = (~np.isnan(X)).sum(axis=0)
        n_validated, log_variance_sums, linear_loss, blend_loss = (
            np.bincount(columns, values, n_columns) + 1e-12
            for values in (
                np.ones(len(columns)),
                linear_log_variances,
                np.abs(linear_errors) ** 0.5,
                np.abs(blended_errors) ** 0.5,
            )
        )
        # Geometric mean, relative to unit variance.
        residual_variance = np.minimum(np.exp(log_variance_sums / n_validated), 1)
        # Ratio of typical squared errors. A mean of squares would be dominated by uninformative
        # rows.
        error_ratio = np.minimum(blend_loss / linear_loss, 1) ** 4
        explained_fraction = (1 - residual_variance) / (1 - residual_variance * error_ratio + 1e-12)
        f_ratio = (1 - residual_variance) / residual_variance * counts / n_columns
        return cls.from_model(
            linear_model,
            X,
            explained_fraction**_LINEARITY_POWER * f_ratio / (f_ratio + _HALF_WEIGHT_F_RATIO),
        )

    def compute_excess(self, rows: np.ndarray) -> np.ndarray:
        """Return each value's signed distance from `bounds`; 0 inside them, or if it is missing."""
        return np.fmax(rows - self.bounds[1], 0) + np.fmin(rows - self.bounds[0], 0)

    def find_outside_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices of the `rows` with a value outside `bounds`."""
        cell_indices = np.flatnonzero((rows < self.bounds[0]) | (rows > self.bounds[1]))
        return np.unique(cell_indices // rows.shape[1])  # `any` is slow along a short axis.

    def compute_blend(self, rows: np.ndarray, query_mask: np.ndarray) -> ExtrapolationBlend:
        """Return the blend for the cells in `query_mask`; weights are 0 inside `bounds`.

        A weight increases with the column's linearity and the cell's explained variance. The
        larger the excess, the higher both must be for the same weight.
        """
        weights, means, variances = np.zeros((3, *rows.shape))
        result = ExtrapolationBlend(weights, means, variances + 1, np.ones((len(rows), 1)))
        if len(outside_rows := self.find_outside_rows(rows)):
            rows = rows[outside_rows]
            numeric_query_mask = query_mask[outside_rows] & self.linear_model.layout.numeric_mask
            distance = np.linalg.norm(self.compute_excess(rows), axis=1, keepdims=True)
            linear_prediction = self.linear_model.predict_moments(rows, numeric_query_mask)
            max_weights = self.linearity ** (1 + _LINEARITY_DECAY * distance)
            max_weights *= np.clip(1 - linear_prediction.variances, 0, 1) ** (
                _EXPLAINED_VARIANCE_DECAY * distance
            )
            weights[outside_rows] = (
                numeric_query_mask
                * max_weights
                * -np.expm1(-((distance / _TRANSITION_DISTANCE) ** 2))
            )
            means[outside_rows] = linear_prediction.means
            result.variances[outside_rows] = np.where(
                numeric_query_mask, linear_prediction.variances, 1
            )
            result.variance_factors[outside_rows] += (_STD_GROWTH_RATE * distance) ** 2
        return result


@dataclass(frozen=True)
class ExtrapolatedConditional(Conditional):
    """A local conditional of a numeric column given all others, extrapolated by `trend`.

    Attributes
    ----------
    local_conditional : Conditional
    trend : LinearTrend
    column, n_labels : int
    inputs : ndarray
        The input columns of `local_conditional`.
    """

    local_conditional: Conditional
    trend: LinearTrend
    column: int
    n_labels: int
    inputs: np.ndarray

    def predict_distribution(self, states: np.ndarray) -> ColumnPrediction:
        """Return the distribution of the column, given the rest of each row."""
        return self.compute_blend(states).blend_mixtures(
            as_mixtures(self.local_conditional.predict_distribution(states)), 0
        )

    def predict_mean_and_variance(self, states: np.ndarray) -> np.ndarray:
        """Return the means and the variances, with shape (2, rows)."""
        return np.array(
            self.compute_blend(states).blend_moments(
                *self.local_conditional.predict_mean_and_variance(states)[..., None]
            )
        )[..., 0]

    def sample_values(self, states: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample the column in each row of `states`, using that row's entry of `seeds`."""
        samples = self.local_conditional.sample_values(states, seeds)
        # The distance bounds the linear model's weight, so most rows need no linear prediction.
        rows = self.trend.find_outside_rows(states)
        uniforms = draw_uniforms(seeds[rows], EXTRAPOLATION_STREAM)
        excess = self.trend.compute_excess(states[rows])[:, self.inputs] / _TRANSITION_DISTANCE
        max_weights = self.trend.linearity[self.column] * -np.expm1(-(excess**2).sum(axis=1))
        is_candidate = uniforms < max_weights
        if len(rows := rows[is_candidate]):
            weights, means, variances, _ = (f[:, 0] for f in self.compute_blend(states[rows]))
            noise = ndtri(draw_uniforms(seeds[rows], EXTRAPOLATION_STREAM + 1))
            samples[rows] = np.where(
                uniforms[is_candidate] < weights, means + np.sqrt(variances) * noise, samples[rows]
            )
        return samples

    def compute_blend(self, states: np.ndarray) -> ExtrapolationBlend:
        """Return the extrapolation blend restricted to `self.column`."""
        query_mask = build_column_mask(states, self.column)
        *column_fields, variance_factors = self.trend.compute_blend(
            np.where(query_mask, np.nan, states), query_mask
        )
        return ExtrapolationBlend._make(
            [*(field[:, [self.column]] for field in column_fields), variance_factors]
        )


class BoundarySlopes(NamedTuple):
    """Slopes that hold both over the training range and in its tails, with uncertainty."""

    columns: np.ndarray  # the numeric inputs
    slopes: np.ndarray  # (2, columns) below and above the range
    slope_std: np.ndarray  # (2, columns)
    saturation_distances: np.ndarray  # (columns,) measured from the boundary of the range

    @classmethod
    def fit(
        cls,
        columns: np.ndarray,
        x: np.ndarray,
        covariates: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
    ) -> BoundarySlopes:
        """Regress `y` on `x`, the complete values of `columns`, adjusting for `covariates`."""
        slopes, standard_errors, residuals = _fit_ridge_regression(
            np.c_[x, covariates, np.ones(len(y))], y, weights
        )
        slopes = slopes[: len(columns)]
        standard_errors = standard_errors[: len(columns)]
        noise_std = residuals.std()
        tail_estimates = [
            _estimate_tail_slopes(sign * x, sign * residuals, weights) for sign in (-1, 1)
        ]
        slope_changes, change_errors = np.stack(tail_estimates, axis=1)
        # The smaller in magnitude of the overall and tail slopes, or 0 if their signs differ.
        tail_slopes = slopes + _shrink_estimates(slope_changes, change_errors)
        boundary_slopes = _shrink_estimates(
            np.clip(tail_slopes, np.minimum(slopes, 0), np.maximum(slopes, 0)), standard_errors
        )
        # Even for an exact fit, extrapolating by one range adds one noise std of uncertainty.
        drift_std = noise_std / np.maximum(np.ptp(x, axis=0), 1)
        slope_std = np.sqrt(
            (slopes + slope_changes - boundary_slopes) ** 2 + standard_errors**2 + drift_std**2
        )
        return cls(
            columns,
            boundary_slopes,
            slope_std,
            _SATURATION_SCALE * (slopes / (noise_std + 1e-12)) ** 2 + 1e-9,
        )

    def compute_terms(self, excess: np.ndarray) -> np.ndarray:
        """Return the offset that each cell of the (rows, `columns`) `excess` adds to the mean."""
        saturated = self.saturation_distances * np.tanh(excess / self.saturation_distances)
        return np.where(excess < 0, *self.slopes) * saturated

    def predict_offsets(self, trend: LinearTrend, rows: np.ndarray) -> np.ndarray:
        """Return (2, rows) offsets to the mean and the variance at the range's boundary."""
        result = np.zeros((2, len(rows)))
        if not len(outside_rows := trend.find_outside_rows(rows)):
            return result
        # Impute missing inputs linearly, so that those correlated with an out-of-range input are
        # extrapolated too.
        X = rows[outside_rows]
        query_mask = np.zeros((len(outside_rows), rows.shape[1]), bool)
        query_mask[:, self.columns] = np.isnan(X[:, self.columns])
        if query_mask.any():
            X = np.where(query_mask, trend.linear_model.predict_moments(X, query_mask).means, X)
        excess = trend.compute_excess(X).take(self.columns, axis=1)
        slopes, slope_std = (np.where(excess < 0, *pair) for pair in (self.slopes, self.slope_std))
        mean_offsets = self.compute_terms(excess)
        variances = (excess * slope_std) ** 2 + (excess * slopes - mean_offsets) ** 2
        result[:, outside_rows] = mean_offsets.sum(axis=1), variances.sum(axis=1)
        return result


def add_mixture_variance(mixtures: GaussianMixtures, variances: np.ndarray) -> GaussianMixtures:
    """Add normal noise with `variances` to each row of `mixtures`."""
    return mixtures._replace(scales=np.sqrt(mixtures.scales**2 + variances[:, None]))


def _fit_ridge_regression(
    design: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ridge coefficients, their standard errors, and the residuals."""
    gram, moments = NormalEquations.from_design(design, y, weights)
    total = weights.sum()
    noise_variance = 1.0
    for _ in range(3):
        inverse = invert_regularized(gram, noise_variance / _SLOPE_PRIOR_STD**2 + 1e-9 * total)
        coefficients = inverse @ moments
        residuals = y - design @ coefficients
        residual_dof = max(total - np.vdot(inverse, gram), 0)
        # With no residual degrees of freedom, the noise variance defaults to that of `y`.
        noise_variance = (weights @ residuals**2 + np.exp(-residual_dof)) / max(residual_dof, 1)
    variances = noise_variance * (inverse @ gram * inverse).sum(axis=1)
    return coefficients, np.sqrt(np.abs(variances)), residuals


def _shrink_estimates(values: np.ndarray, standard_errors: np.ndarray) -> np.ndarray:
    return values**3 / (values**2 + (_SHRINKAGE_Z_SCORE * standard_errors) ** 2 + 1e-300)


def _estimate_tail_slopes(x: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the slope of `residuals` in each column's upper tail, and its standard error."""
    second_largest = np.where(x < x.max(axis=0), x, x.min(axis=0)).max(axis=0)
    tail_weights = weights[:, None] * (
        x >= np.minimum(np.quantile(x, 1 - _TAIL_FRACTION, 0), second_largest)
    )
    offsets = x - (tail_weights * x).sum(axis=0) / tail_weights.sum(axis=0)
    sum_of_squares = (tail_weights * offsets**2).sum(axis=0) + 1e-12
    noise_variances = residuals**2 @ tail_weights / tail_weights.sum(axis=0)
    return np.array(
        [
            residuals @ (tail_weights * offsets) / sum_of_squares,
            np.sqrt(noise_variances / sum_of_squares),
        ]
    )
