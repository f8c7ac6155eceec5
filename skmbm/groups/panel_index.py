"""Index of rows by group and time."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skmbm._runtime.random import hash_row_seeds

MIN_GROUP_COUNT = 10  # To estimate how groups differ from each other.


def replace_nan(values: np.ndarray) -> np.ndarray:
    """Return `values` with 0 for NaN. `np.nan_to_num` takes several times as long."""
    return np.where(np.isnan(values), 0.0, values)


class GroupKeys(NamedTuple):
    """Each row's group and time."""

    groups: np.ndarray  # integer codes, valid within one table only
    times: np.ndarray | None  # NaN where missing
    levels: np.ndarray | None = None  # see `RowHashes`

    def take(self, rows: np.ndarray | slice) -> GroupKeys:
        """Return the keys of `rows`."""
        others = (None if keys is None else keys[rows] for keys in self[1:])
        return GroupKeys(self.groups[rows], *others)


class StandardizedMeans(NamedTuple):
    """Group means, as z-scores over the groups."""

    scores: np.ndarray  # (groups, columns), 0 where a group has no observed value
    centers: np.ndarray
    scales: np.ndarray

    def rank_columns(self, target_mask: np.ndarray) -> np.ndarray:
        """Return the columns outside `target_mask`, by decreasing correlation with one in it."""
        correlations = np.abs(self.scores[:, target_mask].T @ self.scores).max(axis=0)
        ranked_columns = np.argsort(-correlations, kind="stable")
        return ranked_columns[~target_mask[ranked_columns]]


@dataclass(frozen=True)
class PanelIndex:
    """The `keys` of rows that are sorted by `sort_panel`, and a cache for `Season.get_profile`."""

    keys: GroupKeys
    profile_cache: dict[int, tuple[object, np.ndarray]] = field(default_factory=dict, compare=False)

    def __len__(self) -> int:
        return len(self.keys.groups)

    def take(self, rows: np.ndarray | slice) -> PanelIndex:
        """Return the index restricted to `rows`, which must be in increasing order."""
        return PanelIndex(self.keys.take(rows))

    @cached_property
    def is_group_start(self) -> np.ndarray:
        """Whether each row is the first of its group."""
        groups = self.keys.groups
        is_start = np.ones(len(groups), bool)
        is_start[1:] = groups[1:] != groups[:-1]
        return is_start

    @cached_property
    def group_starts(self) -> np.ndarray:
        """Each group's first row."""
        return np.flatnonzero(self.is_group_start)

    @cached_property
    def group_ids(self) -> np.ndarray:
        """Each row's group, numbered from 0."""
        return self.is_group_start.cumsum() - 1

    @cached_property
    def missing_time_rows(self) -> np.ndarray:
        """Indices of the rows whose time is missing."""
        return np.flatnonzero(() if self.keys.times is None else np.isnan(self.keys.times))

    @cached_property
    def lags(self) -> tuple[np.ndarray, np.ndarray]:
        """The unique time lags to the previous row (inf between groups), and their inverse."""
        lags = np.zeros(len(self))
        if (times := self.keys.times) is not None:
            lags[1:] = replace_nan(times[1:] - times[:-1])
        lags[self.is_group_start] = np.inf
        unique_lags = np.unique(lags)
        return unique_lags, unique_lags.searchsorted(lags)

    def find_neighbours(self, observed: np.ndarray) -> np.ndarray:
        """Return each row's previous and next `observed` row in its group, or -1."""
        observed_indices = np.append(observed.nonzero()[0], -1)
        observed_counts = observed.cumsum()
        nearest = observed_indices[np.array([observed_counts - observed - 1, observed_counts])]
        return np.where(self.group_ids[nearest] == self.group_ids, nearest, -1)

    def compute_median_lag(self) -> float:
        """Return the median positive time difference between consecutive rows of a group.

        Differences near the median are averaged, as months and years vary in length.
        """
        lags = self.lags[0][self.lags[1]]
        lags = lags[(lags > 0) & np.isfinite(lags)]
        if not len(lags):
            return 1.0
        median = np.quantile(lags, 0.5, method="lower")
        return float(median + np.mean(lags[np.abs(lags / median - 1) < 0.1] - median))

    def sum_by_group(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` along axis 0 within each group."""
        return np.add.reduceat(values, self.group_starts, axis=0, dtype=np.float64)

    def accumulate_by_group(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` along axis 0 over each row and the earlier rows of its group.

        Unlike a difference of cumulative sums, no other row affects the rounding.
        """
        sums = values.astype(np.float64)
        offsets = np.arange(len(self)) - self.group_starts[self.group_ids]
        for shift in 2 ** np.arange(int(offsets.max(initial=0)).bit_length()):
            rows = np.flatnonzero(offsets >= shift)
            sums[rows] += sums[rows - shift]
        return sums

    def sum_visible_rows(self, values: np.ndarray, is_causal: bool) -> np.ndarray:
        """Sum `values` over each row's group, excluding later rows if `is_causal`."""
        if is_causal:
            return self.accumulate_by_group(values)
        return self.sum_by_group(values)[self.group_ids]

    def average_by_group(self, values: np.ndarray) -> np.ndarray:
        """Average the observed `values` of each group, giving NaN where there are none."""
        with np.errstate(invalid="ignore"):
            return self.sum_by_group(replace_nan(values)) / self.sum_by_group(~np.isnan(values))

    def standardize_group_means(self, values: np.ndarray) -> StandardizedMeans:
        """Average `values` by group, and standardize each column of those means."""
        means = self.average_by_group(values)
        counts = np.maximum((~np.isnan(means)).sum(axis=0), 1)
        centers = np.nansum(means, axis=0) / counts
        deviations = np.nan_to_num(means - centers)
        scales = np.sqrt((deviations**2).sum(axis=0) / counts)
        return StandardizedMeans(deviations / np.sqrt(scales**2 + 1e-9), centers, scales)

    def sample_rows(self, n_rows: int, segment_length: int, seed: int) -> np.ndarray:
        """Sample about `n_rows` row indices, in segments of up to `segment_length` rows."""
        row_indices = np.arange(len(self))
        if len(self) <= n_rows:
            return row_indices
        segment_ids = (
            (row_indices - self.group_starts[self.group_ids]) % segment_length == 0
        ).cumsum() - 1
        shuffled = np.random.default_rng(seed).permutation(segment_ids[-1] + 1)
        n_segments = np.bincount(segment_ids)[shuffled].cumsum().searchsorted(n_rows) + 1
        return np.flatnonzero(np.isin(segment_ids, shuffled[:n_segments]))

    def split_blocks(self, n_rows: int) -> list[slice]:
        """Split the rows into slices of complete groups, of about `n_rows` each."""
        block_starts = sorted(set(self.group_starts[self.group_ids[::n_rows]].tolist()))
        return [
            slice(*bounds)
            for bounds in zip(block_starts, [*block_starts[1:], len(self)], strict=False)
        ]


def sort_panel(
    matrix: np.ndarray,
    groups: np.ndarray,
    time_column: int | None = None,
    level_hashes: np.ndarray | None = None,
) -> tuple[np.ndarray, PanelIndex]:
    """Return the permutation that sorts `matrix` by `groups` and time, and the sorted index.

    Missing times come last. The rows' contents break ties in time, so that the result does not
    depend on the input order.
    """
    if time_column is None:
        order = np.argsort(groups, kind="stable")
        return order, PanelIndex(GroupKeys(groups, None, level_hashes).take(order))
    times = matrix[:, time_column]
    order = np.lexsort((times, groups))
    sorted_times = np.fmin(times[order], np.inf)
    if ((sorted_times[1:] == sorted_times[:-1]) & (np.diff(groups[order]) == 0)).any():
        order = np.lexsort((hash_row_seeds(matrix, 0), times, groups))
    return order, PanelIndex(GroupKeys(groups, times, level_hashes).take(order))
