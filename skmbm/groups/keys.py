"""Reading of a table's group and time columns. The groups need not occur in training."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skmbm.groups.row_hashes import read_cells
from skmbm.table import Column, Schema, wrap_table
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.filling import fill_column
from skmbm.table.options import find_column_index


class KeyColumns(NamedTuple):
    """The indices of the columns that `groups` and `time` name."""

    group: int | None
    time: int | None

    @classmethod
    def from_parameters(
        cls, groups: object, time: object, names: tuple[Hashable, ...]
    ) -> KeyColumns:
        """Validate `groups` and `time`, and look them up in `names`."""
        group_column = _find_key_column("groups", groups, names)
        time_column = _find_key_column("time", time, names)
        if group_column is not None and group_column == time_column:
            raise ValueError(f"groups and time both name column {names[group_column]!r}.")
        return cls(group_column, time_column)

    @property
    def is_specified(self) -> bool:
        """Whether `groups` or `time` is set."""
        return self != (None, None)

    @property
    def passthrough_columns(self) -> list[int]:
        """The columns that are neither modelled nor imputed."""
        return [] if self.group is None else [self.group]

    def check_time(self, schema: Schema) -> None:
        """Raise ValueError if the time column cannot order the rows."""
        if self.time is None:
            return
        column = schema.columns[self.time]
        if column.is_empty or column.passthrough or (column.labels and not column.ordered):
            cause = "is passed through" if column.passthrough else "holds labels without an order"
            raise ValueError(
                f"In time: column {column.name!r} {'is empty' if column.is_empty else cause}. "
                "It must hold numbers, dates, durations or ordered categories."
            )


def broadcast_group_labels(
    schema: Schema,
    table: TableAdapter,
    constant_columns: np.ndarray,
    find_group_values: Callable[[np.ndarray], np.ndarray],
) -> TableAdapter:
    """Fill categorical `constant_columns` within groups, for labels that have no code.

    These are labels unseen in training, and identifier values, which are not stored.
    `find_group_values` maps a column to its value in the other rows of each row's group.
    """
    filled_columns = {}
    for j in (j for j in constant_columns.tolist() if schema.columns[j].labels):
        column = schema.columns[j]
        cells = read_cells(schema, table, j)
        coded_cells = cells.to_codes()
        if cells.missing_mask.any() and not set(coded_cells.labels) <= set(column.public_labels):
            codes = np.where(cells.missing_mask, np.nan, coded_cells.values)
            codes = np.where(cells.missing_mask, find_group_values(codes), codes)
            label_column = replace(
                Column(column.name, "label", tuple(coded_cells.labels)),
                missing_markers=column.missing_markers,
            )
            filled_columns[j] = fill_column(table, j, label_column, cells, codes, True)
    if not filled_columns:
        return table
    columns = [
        filled_columns[j] if j in filled_columns else table.get_native_column(j)
        for j in range(table.shape[1])
    ]
    return wrap_table(table.assemble_table(columns))


def _find_key_column(parameter: str, column: object, names: tuple[Hashable, ...]) -> int | None:
    if column is None:
        return None
    if not isinstance(column, Hashable):
        raise ValueError(
            f"{parameter} must be the name or position of one column of X, but it is a "
            f"{type(column).__name__}. Put the values in a column."
        )
    return find_column_index(column, names, parameter)
