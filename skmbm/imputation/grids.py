"""The values that a column can take, grouped into bins, and the statistics of each bin."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from skmbm.imputation.grid_kernels import expand_numeric_values, find_quantiles
from skmbm.numerics.statistics import convert_counts_to_normal_scores
from skmbm.table.profile import ColumnProfile

MAX_CATEGORY_BIN_COUNT = 32
_MIN_BIN_COUNT = 16
_MAX_BIN_COUNT = 48
_TAIL_VALUE_COUNT = 12
_TAIL_BIN_COUNT = 3
_LONG_TAIL_FACTOR = 3
# Modelling an atom rules out the normal and residual conditionals, so a small one is ignored.
_MIN_ATOM_FRACTION = 0.1
_QUANTILE_SCORES = np.linspace(-5, 5, 4001)  # At which a chain's initial values are tabulated.


class Statistic(IntEnum):
    """The index of each statistic of a numeric column."""

    VALUE = 0
    SCORE = 1
    SQUARED_SCORE = 2
    SQUARE = 3
    ATOM = 4  # only if the column has an atom


class ValueLimits(NamedTuple):
    """The bounds and precision of a numeric column."""

    lower: float = -np.inf
    upper: float = np.inf
    step: float = 0.0  # all its values differ from `origin` by a multiple of it; or 0
    decimals: int = 0
    origin: float = 0.0

    def round(self, values: np.ndarray, rounding: np.ufunc = np.rint) -> np.ndarray:
        """Round to the column's precision."""
        if not self.step:
            return values
        step_counts = (values - self.origin) / self.step
        if rounding is not np.rint:
            step_counts = np.rint(step_counts * 1e6) / 1e6
        rounded = self.origin + rounding(step_counts) * self.step
        return (rounded.round(self.decimals) if self.step % 1 or self.origin % 1 else rounded) + 0.0

    def round_and_clip(
        self, values: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> np.ndarray:
        """Round `values` within [`lower`, `upper`]; only clip if no rounded value fits."""
        rounded = self.round(values)
        if not np.count_nonzero((rounded < lower) | (rounded > upper)):
            return rounded
        minimum = self.round(lower, np.ceil)
        maximum = self.round(upper, np.floor)
        values = np.where(minimum <= maximum, rounded.clip(minimum, maximum), values)
        return values.clip(lower, upper)


@dataclass(frozen=True)
class ValueGrid:
    """A base distribution on finitely many values.

    Attributes
    ----------
    values : ndarray
        Numbers in increasing order, or category codes by decreasing frequency.
    cumulative : ndarray of shape (values + 1,)
        The mass before each value, in rows.
    bin_offsets : ndarray of shape (bins + 1,)
        Bin ``k`` holds ``values[bin_offsets[k]:bin_offsets[k + 1]]``.
    statistics : ndarray of shape (statistics, bins)
    """

    values: np.ndarray
    cumulative: np.ndarray
    bin_offsets: np.ndarray
    statistics: np.ndarray

    @cached_property
    def masses(self) -> np.ndarray:
        """The mass of each bin."""
        return np.diff(self.cumulative[self.bin_offsets])

    @cached_property
    def grouped_statistics(self) -> np.ndarray:
        """`statistics` in the (groups, bins, 4) layout of `evaluate_softmax`."""
        n_statistics, n_bins = self.statistics.shape
        padded = np.zeros((-(-n_statistics // 4) * 4, n_bins), np.float32)
        padded[:n_statistics] = self.statistics
        return padded.reshape(-1, 4, n_bins).swapaxes(1, 2).copy()

    @cached_property
    def positions(self) -> np.ndarray:
        """`cumulative` on the scale on which the mass of bin k spans k to k + 1."""
        edges = self.cumulative[self.bin_offsets]
        return np.interp(self.cumulative, edges, np.arange(len(edges))).astype(np.float32)

    def find_bins(self, values: np.ndarray) -> np.ndarray:
        """Return the bin of each value."""
        raise NotImplementedError

    def write_statistics(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Return the bins of observed `values`, and write their statistics to the first rows.

        `out` is a float32 array of shape (statistics, rows or more).
        """
        bins = self.find_bins(values)
        out[:, : len(bins)] = self.statistics.take(bins, axis=1)
        return bins

    def draw_values(self, low: np.ndarray, high: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Draw from ``values[low:high]`` in each row by mass, once for each row of `uniforms`."""
        drawn = np.empty(uniforms.shape)
        find_quantiles(self.values, self.cumulative, low, high, uniforms, drawn)
        return drawn


@dataclass(frozen=True)
class CategoricalGrid(ValueGrid):
    """A grid with one bin per frequent category, and a last bin for all rare ones."""

    bin_of_category: np.ndarray  # the bin of each code

    @classmethod
    def from_codes(
        cls, codes: np.ndarray, weights: np.ndarray, n_categories: int
    ) -> CategoricalGrid:
        """Count `codes`. Ties are ordered by first occurrence, independently of the labels."""
        unique_values, first_indices = np.unique(codes.astype(np.intp), return_index=True)
        counts = np.bincount(codes.astype(np.intp), weights)[unique_values]
        order = np.lexsort((first_indices, -counts))
        n_bins = min(len(unique_values), MAX_CATEGORY_BIN_COUNT)
        bin_of_category = np.full(n_categories, n_bins - 1)
        bin_of_category[unique_values[order[:n_bins]]] = np.arange(n_bins)
        # Two categories need one statistic. Its unit is half a unit of log odds.
        statistics = np.array([[1.0, -1.0]]) if n_bins == 2 else 2 * np.eye(n_bins)
        bin_offsets = np.r_[:n_bins, len(unique_values)]
        cumulative = np.r_[0, counts[order].cumsum()]
        return cls(
            unique_values[order] * 1.0,
            cumulative,
            bin_offsets,
            statistics.astype(np.float32),
            bin_of_category,
        )

    @cached_property
    def centered_statistics(self) -> np.ndarray:
        """The (statistics, codes + 1) features of each code, and zeros for a missing value."""
        means = self.statistics @ self.masses / self.cumulative[-1]
        centered = self.statistics[:, self.bin_of_category] - means[:, None]
        return np.c_[centered, np.zeros(len(means))].astype(np.float32)

    def to_codes(self, values: np.ndarray) -> np.ndarray:
        """Return the index of each of `values` in `centered_statistics`."""
        return np.fmin(values, len(self.bin_of_category)).astype(np.intp)

    def find_bins(self, values: np.ndarray) -> np.ndarray:
        """Return the bin of each code."""
        return self.bin_of_category[values.astype(np.intp)]


@dataclass(frozen=True)
class NumericGrid(ValueGrid):
    """A grid of the observed values, plus a tail at each extreme that occurs only once."""

    edges: np.ndarray  # above each bin; the last is infinite
    knots: np.ndarray  # (4, bins); each bin's mean, its normal score, and two curves of that score
    center: float
    scale: float
    atom: float  # the value with a point mass, or NaN

    @classmethod
    def from_values(
        cls,
        observed: np.ndarray,
        weights: np.ndarray,
        limits: ValueLimits,
        long_tails: bool = False,
    ) -> NumericGrid:
        """Bin the observed values."""
        profile = ColumnProfile.from_cells(observed, weights)
        unique_values = profile.values
        counts = profile.weights
        n_bins = int(np.clip(5 * len(observed) ** 0.25, _MIN_BIN_COUNT, _MAX_BIN_COUNT))
        cuts = _compute_bin_offsets(profile, n_bins)
        lower_tail, upper_tail = _build_tails(
            unique_values, profile.counts, limits, _LONG_TAIL_FACTOR if long_tails else 1
        )
        n_tail_bins = _TAIL_BIN_COUNT * (_LONG_TAIL_FACTOR if long_tails else 1)
        values = np.concatenate([lower_tail[0], unique_values, upper_tail[0]])
        masses = np.concatenate([lower_tail[1] * counts[0], counts, upper_tail[1] * counts[-1]])
        n_lower = lower_tail.shape[1]
        n_upper = upper_tail.shape[1]
        tail_bins = np.arange(n_tail_bins + 1)
        lower_cuts = tail_bins * n_lower // n_tail_bins
        upper_cuts = len(values) - n_upper + tail_bins * n_upper // n_tail_bins
        bin_offsets = np.unique(np.concatenate([lower_cuts, n_lower + cuts, upper_cuts]))
        bin_masses = np.add.reduceat(masses, bin_offsets[:-1])
        means = np.add.reduceat(masses * values, bin_offsets[:-1]) / bin_masses
        scores = convert_counts_to_normal_scores(bin_masses)
        scores /= np.sqrt(bin_masses @ scores**2 / bin_masses.sum()) or 1.0
        grid = cls(
            values,
            np.cumulative_sum(masses, include_initial=True),
            bin_offsets,
            np.empty(0),
            np.append((values[bin_offsets[1:-1] - 1] + values[bin_offsets[1:-1]]) / 2, np.inf),
            np.array(
                [means, scores, 1.2 * np.hypot(1, 2 * scores) - 2.4, 1.4 * np.sin(2.2 * scores)]
            ),
            profile.mean,
            profile.std or 1.0,
            profile.atom if profile.probabilities.max() > _MIN_ATOM_FRACTION else np.nan,
        )
        statistics = np.empty((4 + (not math.isnan(grid.atom)), len(values)), np.float32)
        grid.write_statistics(values, statistics)
        sums = np.add.reduceat(masses * statistics, bin_offsets[:-1], axis=1)
        return replace(grid, statistics=(sums / bin_masses).astype(np.float32))

    @property
    def normality(self) -> float:
        """The correlation of the values with their normal scores."""
        return float(
            self.masses @ (self.statistics[Statistic.VALUE] * self.knots[1]) / self.cumulative[-1]
        )

    @property
    def is_coarse(self) -> bool:
        """Whether some bin contains several distinct observed values."""
        return len(self.values) - len(self.masses) > 2 * (_TAIL_VALUE_COUNT - _TAIL_BIN_COUNT)

    def write_statistics(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Use the `values` themselves, so that a fit accounts for the variance within a bin."""
        values = np.minimum(np.maximum(values, self.values[0]), self.values[-1])
        return self._expand_values(values, True, np.arange(len(values)), out)

    def write_features(self, values: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        """Write the features of `values` to ``out[:, rows]``."""
        self._expand_values(values, False, rows, out)

    def find_bins(self, values: np.ndarray) -> np.ndarray:
        """Return the bin of each number."""
        return self.write_statistics(values, np.empty((0, 0), np.float32))

    def compute_rank_scores(self, values: np.ndarray) -> np.ndarray:
        """Return the normal scores of `values` that `compute_quantiles` inverts."""
        scores = convert_counts_to_normal_scores(np.diff(self.cumulative))
        return np.interp(values, self.values, scores)

    def compute_quantiles(self, scores: np.ndarray) -> np.ndarray:
        """Return the values whose normal scores are nearest to `scores`."""
        first, second = _QUANTILE_SCORES[:2]
        indices = (scores - first) / (second - first) + 0.5
        return self._quantiles.take(indices.astype(np.intp), mode="clip")

    def _expand_values(
        self, values: np.ndarray, is_response: bool, rows: np.ndarray, out: np.ndarray
    ) -> np.ndarray:
        bins = np.zeros(len(values), np.intp)
        parameters = self.knots, self.edges, self.center, self.scale, self.atom, is_response
        expand_numeric_values(np.ascontiguousarray(values, float), *parameters, rows, bins, out)
        return bins

    @cached_property
    def _quantiles(self) -> np.ndarray:
        indices = self.cumulative.searchsorted(ndtr(_QUANTILE_SCORES) * self.cumulative[-1]) - 1
        return self.values.take(indices, mode="clip")


def _compute_bin_offsets(profile: ColumnProfile, n_bins: int) -> np.ndarray:
    """Return the offsets of bins that are narrow both in rank and in the column's units."""
    values = profile.values
    if len(values) <= n_bins:
        return np.arange(len(values) + 1)
    # The optimal quantiser of a normal variable has equal masses under a normal with three times
    # the variance.
    ranks = ndtr(profile.normal_scores / np.sqrt(3))
    position = 0.6 * ranks + 0.4 * (values - values[0]) / np.ptp(values)
    cuts = np.flatnonzero(
        np.diff(np.floor(n_bins * (position - position[0]) / np.ptp(position) * 0.9999))
    )
    frequent_indices = np.flatnonzero(profile.probabilities > 1 / n_bins)
    return np.unique(
        np.concatenate([[0, len(values)], cuts + 1, frequent_indices, frequent_indices + 1])
    )


def _build_tails(
    values: np.ndarray, counts: np.ndarray, limits: ValueLimits, length_factor: int
) -> list[np.ndarray]:
    """Return the (values, masses) of both tails, each with probability 1 / (n + 1).

    Each tail is exponential, with a scale estimated from the outermost values. A positive
    column approaches zero on the log scale. An extreme value that is repeated may be a true
    bound, so it has no tail.
    """
    tails = []
    # In units of a tail's mean.
    levels = np.arange(0.5, _TAIL_VALUE_COUNT * length_factor) / 3
    # A column that approaches 1 or 100 from below may be a proportion.
    upper = min(
        [limits.upper, *(c for c in (1, 100) if values[0] >= 0 and 0.9 * c < values[-1] <= c)]
    )
    for side, extreme_index in (-1, 0), (1, -1):
        if counts[extreme_index] > 1 or len(values) < 8:
            tails.append(np.empty((2, 0)))
            continue
        use_log = side < 0 and values[0] > 0 and limits.lower >= 0
        extreme_values = np.repeat(values[::-side][:9], counts[::-side][:9])[:9]
        extreme_values = np.log(extreme_values) if use_log else extreme_values
        # Spacings of an exponential sample shrink as 1, 1/2, 1/3; a quantile is robust to one
        # outlier.
        spacings = np.sort(np.abs(np.diff(extreme_values)) * np.arange(1, len(extreme_values)))
        tail_scale = np.interp(0.63 * (len(spacings) - 1), np.arange(len(spacings)), spacings)
        tail_values = extreme_values[0] + side * tail_scale * levels
        tail_values = np.exp(tail_values) if use_log else tail_values
        tail_values = limits.round(tail_values)
        keep_mask = (
            (side * tail_values > side * values[extreme_index])
            & (limits.lower <= tail_values)
            & (tail_values <= upper)
        )
        keep_mask &= tail_values > 0 if use_log else True
        distinct, inverse = np.unique(tail_values[keep_mask], return_inverse=True)
        tails.append(np.array([distinct, np.bincount(inverse, np.exp(-levels[keep_mask]) / 3)]))
    return tails
