"""Training rows and holdout cells of a grouped model."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from skmbm.groups.constant_columns import broadcast_to_group, is_group_constant
from skmbm.groups.dependence_tests import compute_dependence_score, has_season
from skmbm.groups.panel_index import GroupKeys, PanelIndex, sort_panel
from skmbm.groups.row_hashes import RowHashes, convert_hashes_to_codes

MAX_ROW_COUNT = 20_000
_MAX_CELL_COUNT = 1_000_000
SEGMENT_LENGTH = 128  # Consecutive rows of a group that are sampled together.
_HOLDOUT_FRACTION = 0.08
_MAX_HOLDOUT_COUNT_PER_COLUMN = 400
# Lengths of the runs of holdout cells in time.
_HOLDOUT_RUN_LENGTHS = np.array([1, 1, 1, 1, 1, 1, 2, 4])
_DEPENDENCE_SCORE_MARGIN = 1.5  # Required excess over the expected maximum null score.


@dataclass(frozen=True)
class GroupedTrainingData:
    """Training rows, or segments of them, sorted by group and time. They reproduce the fit.

    Attributes
    ----------
    rows : ndarray of shape (rows, columns)
        Encoded, with the constant columns broadcast within groups.
    groups : ndarray of shape (rows,)
    hashes : RowHashes
    time_column : int or None
        The index of the time column.
    constant_columns : ndarray
        Indices of the columns that are constant within groups.
    has_group_correlation : bool
        Whether any other column has significant intraclass or serial correlation, or a season.
    holdout_mask : ndarray of bool, of shape (rows, columns)
        The observed cells withheld from the row-level model.
    notes : tuple of str
    """

    rows: np.ndarray
    groups: np.ndarray
    hashes: RowHashes
    time_column: int | None
    constant_columns: np.ndarray
    has_group_correlation: bool
    holdout_mask: np.ndarray
    notes: tuple[str, ...]

    @property
    def panel(self) -> PanelIndex:
        """The keys of `rows`."""
        times = None if self.time_column is None else self.rows[:, self.time_column].copy()
        return PanelIndex(GroupKeys(self.groups, times, self.hashes.levels))

    @classmethod
    def from_matrix(
        cls,
        matrix: np.ndarray,
        names: Sequence[Hashable],
        hashes: RowHashes,
        time_column: int | None,
        seed: int,
        constrained_columns: Collection[int] = (),
    ) -> GroupedTrainingData:
        """Sample the rows, and convert `matrix` in place to the row-level training table.

        `constrained_columns` are never treated as constant, because a declared rule is more
        informative about their missing values.
        """
        order, panel = sort_panel(matrix, convert_hashes_to_codes(hashes.groups), time_column)
        rows = matrix[order]
        constant_columns = np.flatnonzero(
            [
                j not in (time_column, *constrained_columns) and is_group_constant(c, panel)
                for j, c in enumerate(rows.T)
            ]
        )
        broadcast_to_group(rows, constant_columns, panel)
        row_count = min(MAX_ROW_COUNT, max(_MAX_CELL_COUNT // rows.shape[1], 2000))
        sample_indices = panel.sample_rows(row_count, SEGMENT_LENGTH, seed)
        hashes = hashes.take(order[sample_indices])
        sample = rows[sample_indices]
        panel = panel.take(sample_indices)
        varying_columns = [
            j for j in range(rows.shape[1]) if j != time_column and j not in constant_columns
        ]
        scores = [compute_dependence_score(sample[:, j], panel) for j in varying_columns]
        for level_hashes in hashes.levels.T:
            level_order, level = sort_panel(sample, convert_hashes_to_codes(level_hashes))
            scores += [
                compute_dependence_score(sample[level_order, j], level) for j in varying_columns
            ]
        has_group_correlation = bool(
            varying_columns
            and max(scores) > np.sqrt(2 * np.log(2 * len(scores))) + _DEPENDENCE_SCORE_MARGIN
        ) or any(has_season(sample[:, j], panel) for j in varying_columns)
        holdout_mask = np.zeros(sample.shape, bool)
        rng = np.random.default_rng(seed)
        for column in varying_columns if has_group_correlation else ():
            holdout_mask[:, column] = _sample_holdout_mask(
                sample[:, column], _HOLDOUT_RUN_LENGTHS[: 1 if time_column is None else None], rng
            )
        rows[sample_indices] = np.where(holdout_mask, np.nan, sample)
        matrix[order] = rows
        notes = [
            f"Column {names[j]!r} is constant within groups; missing values get the group's value."
            for j in constant_columns.tolist()
        ]
        if varying_columns and not has_group_correlation:
            notes.append(
                "No varying column is correlated in related rows, so imputation ignores them."
            )
        elif len(sample) < len(rows):
            notes.append(
                f"Group and time effects were fitted on {len(sample):,} of the {len(rows):,} "
                "rows. Imputation uses all the rows of a group."
            )
        return cls(
            sample,
            panel.group_ids,
            hashes,
            time_column,
            constant_columns,
            has_group_correlation,
            holdout_mask,
            tuple(notes),
        )


def _sample_holdout_mask(
    values: np.ndarray, run_lengths: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    observed_indices = np.flatnonzero(~np.isnan(values))
    holdout_mask = np.zeros(len(values), bool)
    n_runs = int(
        min(_HOLDOUT_FRACTION * len(observed_indices), _MAX_HOLDOUT_COUNT_PER_COLUMN)
        / run_lengths.mean()
    )
    if n_runs:
        starts = rng.choice(len(observed_indices), n_runs, replace=False)
        lengths = rng.choice(run_lengths, n_runs)
        offsets = np.minimum(np.arange(run_lengths.max()), lengths[:, None] - 1)
        holdout_mask[
            observed_indices[np.minimum(starts[:, None] + offsets, len(observed_indices) - 1)]
        ] = True
        holdout_mask[[np.nanargmin(values), np.nanargmax(values)]] = False  # They define the range.
    return holdout_mask
