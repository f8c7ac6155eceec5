"""The marginal statistics of one numeric column: shape, point masses, precision and range."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from skmbm.numerics.statistics import convert_counts_to_normal_scores

# A value is a point mass if it holds this fraction of the cells, and at least this many of them.
_MIN_POINT_MASS_FRACTION = 0.02
_MIN_POINT_MASS_COUNT = 5
_ATOM_DOMINANCE = 3  # The minimum ratio of an atom's weight to that of any other value.
_MIN_SKEWNESS = 1.0  # Below it the mean is near the median, and no model misses it by much.
_PRECISION_DIGIT_COUNT = 13  # Significant digits that survive arithmetic in float64.
_FLOAT32_RELATIVE_ERROR = 2.0**-22
# The largest values have the coarsest last digit, if decimals or significant digits were recorded.
_PRECISION_SAMPLE_SIZE = 16
_MAX_DECIMAL_COUNT = 6


@dataclass(frozen=True)
class ColumnProfile:
    """The empirical distribution of a column. Each statistic is computed on first use.

    Attributes
    ----------
    values : ndarray
        The sorted distinct observed values.
    counts : ndarray
        The number of cells with each value.
    weights : ndarray
        The sum of those cells' sample weights.
    """

    values: np.ndarray
    counts: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_cells(cls, cells: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        """Tabulate `cells`, in which NaN marks a missing value."""
        observed_mask = ~np.isnan(cells)
        if sample_weight is None:
            values, counts = np.unique(cells[observed_mask], return_counts=True)
            return cls(values, counts, counts.astype(np.float64))
        values, inverse = np.unique(cells[observed_mask], return_inverse=True)
        return cls(values, np.bincount(inverse), np.bincount(inverse, sample_weight[observed_mask]))

    @property
    def bounds(self) -> np.ndarray:
        """The minimum and the maximum, which are NaN without observed values."""
        return self.values[[0, -1]] if len(self.values) else np.full(2, np.nan)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The fraction of the total weight at each value."""
        return self.weights / (self.weights.sum() or 1.0)

    @cached_property
    def mean(self) -> float:
        """The weighted mean."""
        return float(self.probabilities @ self.values)

    @cached_property
    def std(self) -> float:
        """The weighted standard deviation."""
        return float(np.sqrt(self.probabilities @ (self.values - self.mean) ** 2))

    @cached_property
    def skewness(self) -> float:
        """The third standardized moment, which is 0 for a constant column."""
        return float(self.probabilities @ ((self.values - self.mean) / (self.std or 1.0)) ** 3)

    @property
    def is_skewed(self) -> bool:
        """Whether one tail holds enough of the total for a flexible model to underestimate it."""
        return abs(self.skewness) > _MIN_SKEWNESS

    @cached_property
    def log_scale_gain(self) -> float:
        """The log likelihood per cell of a log-normal minus that of a normal; -inf if not > 0."""
        if len(self.values) < 2 or self.values[0] <= 0:
            return -np.inf
        logs = np.log(self.values) - np.log(self.values[-1])
        pair = [self.values / self.values[-1], logs]
        variance, log_variance = np.cov(pair, aweights=self.weights, ddof=0).diagonal() + 1e-300
        return float(np.log(variance / log_variance) / 2 - self.probabilities @ logs)

    @cached_property
    def normal_scores(self) -> np.ndarray:
        """The standard normal quantile at each value's mid-rank."""
        return convert_counts_to_normal_scores(self.weights)

    @cached_property
    def is_point_mass(self) -> np.ndarray:
        """Whether each value recurs too often to come from a continuous distribution."""
        is_frequent = self.probabilities >= _MIN_POINT_MASS_FRACTION
        return is_frequent & (self.counts >= _MIN_POINT_MASS_COUNT)

    @cached_property
    def atom(self) -> float:
        """The point mass that dominates all other values, as zero does in spending; else NaN."""
        if len(self.values) <= 2:
            return np.nan
        second, mode = np.argpartition(self.weights, -2)[-2:]
        is_dominant = self.weights[mode] >= _ATOM_DOMINANCE * self.weights[second]
        return float(self.values[mode]) if is_dominant and self.is_point_mass[mode] else np.nan

    @cached_property
    def resolution(self) -> tuple[float, int]:
        """The step of which every value is an exact multiple, and its decimals; else zeros."""
        for decimals in range(_MAX_DECIMAL_COUNT + 1):
            scaled = self.values * 10.0**decimals
            is_exact = np.array_equal(self.values.round(decimals), self.values)
            if is_exact and np.abs(scaled).max(initial=0) < 2**52:
                # With few values, a common factor may be spurious.
                factor = np.gcd.reduce(np.rint(scaled).astype(np.int64)) if len(scaled) > 20 else 1
                return factor / 10.0**decimals, decimals
        return 0.0, 0

    @cached_property
    def rounding_error(self) -> float:
        """The largest error that rounding to the recorded precision can have caused."""
        largest = np.sort(np.abs(self.values))[-_PRECISION_SAMPLE_SIZE:]
        if not len(largest) or not 1e-30 < largest[-1] < 1e30:
            return 0.0
        is_float32 = (largest.astype(np.float32) == largest).all() and (largest % 1 != 0).any()
        noise = _FLOAT32_RELATIVE_ERROR if is_float32 else 1e-14
        steps = 10.0 ** (np.floor(np.log10(largest[-1])) - np.arange(_PRECISION_DIGIT_COUNT))
        multiples = largest / steps[:, None]
        is_exact = (np.abs(multiples - np.rint(multiples)) <= noise * multiples).all(axis=1)
        step = steps[is_exact.argmax()] * is_exact.any()
        return float(max(step / 2, noise * largest[-1] * is_float32))
