"""The kernel space: standardised columns, with a log scale for positive, skewed ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from skmbm._runtime.warning import warn_caller
from skmbm.distributions import GaussianMixtures, NumericDistribution, ValueRange
from skmbm.models.parzen.conditional import SampledComponents
from skmbm.models.parzen.rounding import MIN_INTERVAL_WIDTH
from skmbm.models.parzen.training import ParzenRows
from skmbm.table import Column
from skmbm.table.profile import ColumnProfile
from skmbm.table.ranges import estimate_density_ranges
from skmbm.table.rounding import estimate_rounding_step
from skmbm.table.standardization import Standardizer, TableScaler

SUPPORTS = "auto", "real"
# The log density outside a column's support. Its exponential is 0, but it is finite, so a mean that
# includes it can still rank models.
OUT_OF_SUPPORT_LOG_DENSITY = -750.0
_MIN_LOG_GAIN = 0.1  # In nats per row.
_NULL_LOG_GAIN = 4.0  # In nats over all rows.


@dataclass(frozen=True)
class KernelSpace:
    """Transform between encoded rows and Parzen model rows, with bounds on the predictions.

    Attributes
    ----------
    standardizer : Standardizer
        Fitted to the table after the log transform.
    log_mask : ndarray of shape (columns,)
        Mask of the columns that are modelled on a log scale.
    bounds : ValueRange
        The support of each column, in the table's units.
    rounding_steps : ndarray of shape (columns,)
        The step to which each numeric column was rounded, in the table's units, or 0.
    """

    standardizer: Standardizer
    log_mask: np.ndarray
    bounds: ValueRange
    rounding_steps: np.ndarray

    @classmethod
    def from_rows(cls, rows: ParzenRows, active_columns: np.ndarray, support: str) -> KernelSpace:
        """Return the space without log scales, unbounded and continuous if `support` is "real"."""
        bounds = estimate_density_ranges(rows.scaling, rows.columns, rows.matrix)
        n_columns = len(rows.columns)
        steps = np.zeros(n_columns)
        if support == "real":
            bounds = bounds.apply_declared_limits(np.tile([[-np.inf], [np.inf]], n_columns))
        else:
            for j in np.flatnonzero(rows.scaling.layout.numeric_mask):
                steps[j] = estimate_rounding_step(rows.matrix[:, j])
        standardizer = Standardizer(rows.scaling, active_columns)
        return cls(standardizer, np.zeros(n_columns, bool), bounds, steps)

    def detect_skewed_columns(self, rows: ParzenRows) -> np.ndarray:
        """Return a mask of the positive columns that a lognormal fits better than a normal."""
        is_skewed = (self.bounds.limits[0] >= 0) & (rows.scaling.data_min > 0)
        is_skewed &= self.bounds.bound_tolerance[1] > 0  # A log scale has no maximum.
        for j in np.flatnonzero(is_skewed):
            profile = ColumnProfile.from_cells(rows.matrix[:, j], rows.weights)
            min_gain = _MIN_LOG_GAIN + _NULL_LOG_GAIN / max(profile.counts.sum(), 1)
            is_skewed[j] = profile.log_scale_gain > min_gain
        return is_skewed

    def apply_log_scale(self, rows: ParzenRows, log_mask: np.ndarray) -> KernelSpace:
        """Return the space in which the columns in `log_mask` are on a log scale."""
        if not log_mask.any():
            return self
        old_scaling = self.standardizer.scaler
        log_values = np.log(rows.matrix[:, log_mask])
        log_scaling = TableScaler.fit(log_values, [Column(j) for j in range(log_values.shape[1])])

        def merge_arrays(old_values: np.ndarray, new_values: np.ndarray) -> np.ndarray:
            result = old_values.copy()
            result[log_mask] = new_values
            return result

        scaling = replace(
            old_scaling,
            layout=old_scaling.layout._replace(
                steps=merge_arrays(old_scaling.layout.steps, log_scaling.layout.steps)
            ),
            means=merge_arrays(old_scaling.means, log_scaling.means),
            scales=merge_arrays(old_scaling.scales, log_scaling.scales),
            data_min=merge_arrays(old_scaling.data_min, log_scaling.data_min),
            data_max=merge_arrays(old_scaling.data_max, log_scaling.data_max),
            outliers=tuple(
                (j, float(np.log(v)) if log_mask[j] and v > 0 else v)
                for j, v in old_scaling.outliers
            ),
        )
        return replace(
            self, standardizer=replace(self.standardizer, scaler=scaling), log_mask=log_mask
        )

    @property
    def log_stds(self) -> np.ndarray:
        """The standard deviation of each active column's logarithm, or 0 on a linear scale."""
        return (self.standardizer.scaler.scales * self.log_mask)[self.standardizer.active_columns]

    @property
    def hard_bounds(self) -> ValueRange:
        """The bounds that training values attain, such as 0. Only these restrict scoring."""
        scaling = self.standardizer.scaler
        is_attained = (self.bounds.limits == [scaling.data_min, scaling.data_max]) & ~self.log_mask
        limits = np.where(is_attained, self.bounds.limits, [[-np.inf], [np.inf]])
        return replace(self.bounds, limits=limits)

    def standardize_rounding_steps(self, bandwidths: np.ndarray | float) -> np.ndarray:
        """Return the active columns' steps; 0 where they are negligible beside `bandwidths`.

        On a log scale, a step is the standardised width of the interval at the geometric mean.
        """
        scaling = self.standardizer.scaler
        steps = self.rounding_steps / scaling.scales * np.exp(-scaling.means * self.log_mask)
        max_widths = steps * np.exp(np.where(self.log_mask, scaling.means - scaling.data_min, 0))
        active_columns = self.standardizer.active_columns
        return steps[active_columns] * (
            max_widths[active_columns] > MIN_INTERVAL_WIDTH * bandwidths
        )

    def format_notes(self, columns: Sequence[Column]) -> list[str]:
        """Return a message that names the `columns` on a log scale, if any."""
        names = ", ".join(repr(column.name) for column in compress(columns, self.log_mask))
        note = f"Kernels lie on a logarithmic scale in the positive, skewed columns: {names}."
        return [note] if names else []

    def transform_for_fit(self, matrix: np.ndarray) -> np.ndarray:
        """Standardise `matrix` and round it to float32, so that the fit is unit-invariant."""
        rows = self.standardizer.transform_training_rows(self._log_transform(matrix))
        return rows.astype(np.float32).astype(float)

    def standardize_rows(self, matrix: np.ndarray) -> np.ndarray:
        """Standardise `matrix` for use as conditioning rows."""
        for row, j in np.argwhere((matrix <= 0) & self.log_mask)[:1]:
            warn_caller(
                f"The column at position {j} was positive in training, and is modelled by its "
                f"logarithm, so its value {matrix[row, j]:g} is clipped to "
                f'{self.bounds.limits[0, j]:g}. To allow such values, set support="real".'
            )
        return self.standardizer.transform_query_rows(self._log_transform(matrix))

    def transform_for_scoring(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the non-constant columns of `matrix`, standardised, and their log Jacobians."""
        log_values = self._log_transform(matrix)
        rows, log_scales = self.standardizer.transform_scoring_rows(log_values)
        log_jacobians = np.where(self.log_mask, np.nan_to_num(log_values), 0.0)
        return rows, -log_scales - log_jacobians.take(self.standardizer.active_columns, axis=1)

    def detect_out_of_support(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` that have a value outside the support."""
        lower, upper = self.hard_bounds.limits
        return ((matrix < lower) | (matrix > upper) | ((matrix <= 0) & self.log_mask)).any(axis=1)

    def inverse_transform(self, states: np.ndarray) -> np.ndarray:
        """Convert sampled `states` to encoded rows."""
        matrix = self.standardizer.inverse_transform(states)
        matrix[:, self.log_mask] = np.exp(matrix[:, self.log_mask])
        # Snap to a bound the samples that rounding error has moved off it.
        for bound in self.bounds.limits:
            is_on_bound = np.abs(matrix - bound) < 1e-6 * self.standardizer.scaler.scales
            matrix = np.where(is_on_bound & ~self.log_mask, bound, matrix)
        return matrix

    def restore_means(
        self, column_index: int, means: np.ndarray, second_moments: np.ndarray
    ) -> np.ndarray:
        """Convert the raw moments `means` and `second_moments` to means in the table's units."""
        center = self.standardizer.scaler.means[column_index]
        scale = self.standardizer.scaler.scales[column_index]
        if not self.standardizer.scaler.nonconstant_mask[column_index]:
            return np.full(len(means), center)
        if self.log_mask[column_index]:
            return means * np.exp(center)
        stds = np.sqrt(np.maximum(second_moments - means**2, 0)) * scale
        return self.bounds.take_column(column_index).clip_means(means * scale + center, stds)

    def build_numeric_distribution(
        self,
        column_index: int,
        components: Callable[[slice], GaussianMixtures],
        n_rows: int,
        block_rows: int,
    ) -> NumericDistribution:
        """Return the distribution of `column_index` from `components` in the table's units."""
        if self.log_mask[column_index]:
            return NumericDistribution(components, n_rows, block_rows, logarithmic=True)
        return NumericDistribution(
            components, n_rows, block_rows, self.bounds.take_column(column_index)
        )

    def standardize_bounds(self, bounds: ValueRange) -> np.ndarray:
        """Return the (2, active columns) limits of `bounds` in standardised units."""
        scaling = self.standardizer.scaler
        limits = np.where(self.log_mask, [[-np.inf], [np.inf]], bounds.limits)
        return ((limits - scaling.means) / scaling.scales)[:, self.standardizer.active_columns]

    def _log_transform(self, matrix: np.ndarray) -> np.ndarray:
        if not self.log_mask.any():
            return matrix
        matrix, values = matrix.copy(), matrix[:, self.log_mask]
        lower_bounds = self.bounds.limits[0, self.log_mask]
        matrix[:, self.log_mask] = np.log(np.where(values <= 0, lower_bounds, values))
        return matrix


def compute_censored_samples(limits: np.ndarray, components: SampledComponents) -> np.ndarray:
    """Return samples of normal `components`, censored at `limits` with their means preserved."""
    centers, scales, noise = components
    if np.isfinite(limits).any():
        mixtures = GaussianMixtures(
            np.ones((len(noise), 1)), centers[:, None], scales[:, None].copy()
        )
        value_range = ValueRange(limits, np.zeros(2), np.ones(()))
        centers = value_range.censor_mixtures(mixtures).latent.means[:, 0]
    return np.clip(centers + scales * noise, *limits)
