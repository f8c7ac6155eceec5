"""Encoding of conditioning values that cover only a subset of the columns."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from skmbm.estimators.parameters import get_column_index
from skmbm.table import Schema, wrap_table
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.alignment import convert_labelled_series
from skmbm.table.column import format_first_values
from skmbm.table.column_data import ColumnData


def add_absent_columns(table: TableAdapter, schema: Schema) -> TableAdapter:
    """Return `table` with all columns of `schema`, filling absent ones with NaN."""
    if table.library == "numpy" or table.names == schema.names:
        return table
    if unknown_columns := [name for name in table.names if name not in schema.names]:
        if table.shape[1] == len(schema.names):
            return table  # Matched by index, or rejected, as in the other methods.
        raise ValueError(
            f"X has columns that training did not have: {format_first_values(unknown_columns)}."
        )
    missing_column = table.create_column(ColumnData.from_array(np.full(table.shape[0], np.nan)))
    columns_by_name = {name: table.get_native_column(j) for j, name in enumerate(table.names)}
    return wrap_table(
        table.assemble_table(
            [columns_by_name.get(name, missing_column) for name in schema.names], schema.names
        )
    )


def encode_given(given: Mapping[Hashable, Any] | None, schema: Schema, n_rows: int) -> np.ndarray:
    """Return encoded rows that hold the `given` values, and NaN elsewhere."""
    given = convert_labelled_series(given, schema.names)
    if not isinstance(given, Mapping | None):
        raise ValueError(f"given must be None or a dict from columns to values, got {given!r}.")
    rows = np.full((n_rows, len(schema.columns)), np.nan)
    for name, values in (given or {}).items():
        column = schema.columns[j := get_column_index("given", name, schema)]
        if column.passthrough or column.is_empty or (column.labels and not column.public_labels):
            raise ValueError(f"In given: column {column.name!r} is not modelled.")
        if np.ndim(values) and np.shape(values) != (n_rows,):
            raise ValueError(
                f"In given: column {column.name!r} needs one value, or one for each of the "
                f"{n_rows:,} rows, but has shape {np.shape(values)}."
            )
        try:
            rows[:, j] = [column.encode_value(v) for v in (values if np.ndim(values) else [values])]
        except (TypeError, ValueError) as error:
            raise ValueError(f"In given: {error}") from None
        if np.isinf(rows[:, j]).any():
            raise ValueError(f"In given: column {column.name!r} is infinite.")
    if given:
        _check_representable(rows, schema)
    return rows


def _check_representable(rows: np.ndarray, schema: Schema) -> None:
    """Raise ValueError if `schema` cannot represent `rows`, such as 2.5 as an integer."""
    round_tripped = schema.encode(schema.build_table(rows))
    altered_mask = ~np.isnan(rows) & ~np.isclose(round_tripped, rows, rtol=1e-6, atol=0)
    for row, j in np.argwhere(altered_mask)[:1]:
        value = schema.columns[j].decode(rows[row : row + 1, j]).tolist()[0]
        raise ValueError(f"In given: column {schema.names[j]!r} cannot hold {value!r} in new rows.")
