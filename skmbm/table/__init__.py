"""Conversion between users' tables and one numeric matrix. No other package uses data frames."""

from skmbm.table.column import Column
from skmbm.table.containers import (
    append_columns,
    convert_table,
    drop_columns,
    target_to_table,
    wrap_table,
)
from skmbm.table.schema import Schema

__all__ = [
    "Column",
    "Schema",
    "append_columns",
    "convert_table",
    "drop_columns",
    "target_to_table",
    "wrap_table",
]
