"""Several grouping columns, nested or crossed.

One level is primary: the state-space models of `GroupedModel` run within its groups. The other
levels add constant columns and random intercepts.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from skmbm.groups.constant_columns import fill_constant_columns, is_group_constant
from skmbm.groups.keys import KeyColumns
from skmbm.groups.panel_index import sort_panel
from skmbm.groups.row_hashes import convert_hashes_to_codes, read_group_hashes
from skmbm.groups.schedule import NEGLIGIBLE_FRACTION
from skmbm.table import Schema
from skmbm.table.adapters.base import TableAdapter

_MIN_MEAN_GROUP_SIZE = 1.5  # With fewer rows, a group's effect is confounded with the noise.
_MIN_PRIMARY_CELL_SIZE = 5  # Smaller cells of a cross-classification are less informative.


def parse_key_columns(
    groups: object, time: object, names: tuple[Hashable, ...]
) -> tuple[KeyColumns, list[int]]:
    """Return the keys with the first grouping column, and the indices of all grouping columns."""
    if not (isinstance(groups, list) or (isinstance(groups, tuple) and groups not in names)):
        keys = KeyColumns.from_parameters(groups, time, names)
        return keys, keys.passthrough_columns
    if not 0 < len(groups) <= len(names):
        raise ValueError(
            f"groups must name one column of X or several, but it has {len(groups):,} entries. "
            "Put the values in a column."
        )
    all_keys = [KeyColumns.from_parameters(name, time, names) for name in groups]
    columns = [keys.group for keys in all_keys if keys.group is not None]
    if len(set(columns)) < len(groups):
        raise ValueError(f"groups must name distinct columns of X, got {groups!r}.")
    return all_keys[0], columns


def has_unique_times(group_hashes: np.ndarray, times: np.ndarray) -> bool:
    """Return whether nearly every row has a time of its own within its group."""
    order = np.lexsort((times, group_hashes))
    is_tied = (np.diff(group_hashes[order]) == 0) & (np.diff(times[order]) == 0)
    return bool(is_tied[group_hashes[order[1:]] != 0].sum() <= NEGLIGIBLE_FRACTION * len(times))


@dataclass(frozen=True)
class GroupLevel:
    """A level other than the primary one.

    Attributes
    ----------
    key_columns : tuple of int
        Their combination identifies a group.
    constant_columns : ndarray
        The columns that are constant at this level and at no coarser one.
    """

    key_columns: tuple[int, ...]
    constant_columns: np.ndarray


@dataclass(frozen=True)
class GroupHierarchy:
    """The columns that identify the primary groups, and the other `levels`."""

    primary_columns: tuple[int, ...]
    levels: tuple[GroupLevel, ...]

    @classmethod
    def fit(
        cls,
        schema: Schema,
        table: TableAdapter,
        matrix: np.ndarray,
        group_columns: Sequence[int],
        time_column: int | None,
        constrained_columns: Collection[int],
    ) -> GroupHierarchy:
        """Find the levels of `table`, and broadcast their constant columns in `matrix` in place."""
        level_hashes = _find_levels(schema, table, group_columns)
        times = None if time_column is None else matrix[:, time_column]
        primary_columns = _select_primary_level(level_hashes, times)
        unassigned_columns = set(range(matrix.shape[1])) - {time_column, *constrained_columns}
        levels = []
        for key_columns, hashes in level_hashes.items():
            codes = convert_hashes_to_codes(hashes)
            order, panel = sort_panel(matrix, codes)
            columns = [j for j in unassigned_columns if is_group_constant(matrix[order, j], panel)]
            unassigned_columns -= set(columns)
            if key_columns != primary_columns:
                levels.append(GroupLevel(key_columns, np.array(sorted(columns), np.intp)))
                matrix[:] = fill_constant_columns(matrix, levels[-1].constant_columns, codes)
        return cls(primary_columns, tuple(levels))

    def format_notes(self, names: Sequence[Hashable]) -> list[str]:
        """Return a message on the primary level, and one for each constant column of `levels`."""

        def format_level(columns: Sequence[int]) -> str:
            return " and ".join(repr(names[j]) for j in columns)

        return [
            f"The primary groups are identified by {format_level(self.primary_columns)}.",
            *(
                f"Column {names[j]!r} is constant within {format_level(level.key_columns)}."
                for level in self.levels
                for j in level.constant_columns.tolist()
            ),
        ]


def _find_levels(
    schema: Schema, table: TableAdapter, group_columns: Sequence[int]
) -> dict[tuple[int, ...], np.ndarray]:
    """Return the hashes of the distinct groupings with repeated rows, from the coarsest.

    Each prefix of `group_columns` is a candidate, since schools may reuse their classes' labels.
    """
    candidates: list[tuple[int, ...]] = [(j,) for j in group_columns]
    candidates += [tuple(group_columns[:stop]) for stop in range(2, len(group_columns) + 1)]
    levels: dict[tuple[int, ...], np.ndarray] = {}
    for columns in candidates:
        hashes = read_group_hashes(schema, table, columns)
        is_labelled = hashes != 0
        group_count = len(np.unique(hashes[is_labelled]))
        is_new = not any(
            set(other_columns) < set(columns) and len(np.unique(other[is_labelled])) == group_count
            for other_columns, other in levels.items()
        )
        if is_new and group_count > 1 and is_labelled.sum() >= _MIN_MEAN_GROUP_SIZE * group_count:
            levels[columns] = hashes
    levels = levels or {candidates[0]: read_group_hashes(schema, table, candidates[0])}
    return dict(sorted(levels.items(), key=lambda item: len(np.unique(item[1]))))


def _select_primary_level(
    levels: dict[tuple[int, ...], np.ndarray], times: np.ndarray | None
) -> tuple[int, ...]:
    """Return the coarsest of `levels` with one row per time, or else the finest one."""
    for columns, hashes in levels.items():
        if times is not None and has_unique_times(hashes, times):
            return columns
    eligible_levels = [
        columns
        for columns, hashes in levels.items()
        if len(columns) == 1 or len(hashes) >= _MIN_PRIMARY_CELL_SIZE * len(np.unique(hashes))
    ]
    return (eligible_levels or list(levels))[-1]
