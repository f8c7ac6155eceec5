"""Type inference for the columns of a training table, with notes on the decisions."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skmbm.table import options
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.column import Column, format_first_values, prefix_column_errors
from skmbm.table.column_data import ColumnData
from skmbm.table.csv_checks import check_csv_parsing, has_total_row


def infer_columns(
    table: TableAdapter, categorical_features: Any, missing_values: Any, passthrough: Any
) -> tuple[list[Column], list[str]]:
    """Return the columns of the training `table`, and notes on how they were interpreted."""
    declared_columns = options.resolve_categorical_columns(categorical_features, table.names)
    passthrough_columns = options.resolve_column_indices("passthrough", passthrough, table.names)
    markers = options.resolve_missing_markers(missing_values, table.names)
    # "all" is not specific to any column, so it does not disable the CSV checks
    check_csv_parsing(
        table,
        passthrough_columns
        | (set() if isinstance(categorical_features, str) else declared_columns),
    )
    columns = []
    notes = []
    empty_row_mask = np.ones(table.shape[0], bool)
    for j, name in enumerate(table.names):
        if j in passthrough_columns:
            columns.append(_infer_passthrough_column(table, j, markers[j]))
            continue
        with prefix_column_errors(name):
            column_data = table.get_column_data(j).mask_markers(markers[j])
            column = replace(
                Column.from_data(name, column_data, j in declared_columns),
                missing_markers=markers[j],
            )
            if column.kind == "number" and has_total_row(column.encode(column_data)):
                raise ValueError(
                    "its last value is the sum of those above, so the table seems to end with a "
                    "row of totals. Drop that row"
                )
        if column.is_empty:
            column = replace(
                column,
                is_never_imputed=j in declared_columns
                or not _has_numeric_dtype(table, column_data),
            )
        columns.append(column)
        notes += _format_column_notes(column, column_data)
        empty_row_mask &= column_data.missing_mask
    if n_empty_rows := int(empty_row_mask.sum()):
        subject = "1 row has" if n_empty_rows == 1 else f"{n_empty_rows:,} rows have"
        notes.append(f"{subject} nothing observed. Empty rows do not affect the fit.")
    return columns, notes + format_empty_column_notes(columns)


def _infer_passthrough_column(table: TableAdapter, j: int, markers: tuple[Any, ...]) -> Column:
    """Infer passthrough column `j` if possible, since a declared rule may refer to it."""
    try:
        column = Column.from_data(
            table.names[j], table.get_column_data(j).mask_markers(markers), False, quiet=True
        )
    except TypeError, ValueError:
        column = Column(table.names[j], "label", (None,), is_identifier=True, n_private=1)
    return replace(
        column, missing_markers=markers, is_empty=False, is_never_imputed=True, passthrough=True
    )


def _has_numeric_dtype(table: TableAdapter, column_data: ColumnData) -> bool:
    """Return whether the dtype of the empty column `column_data` is numeric."""
    if column_data.storage == "array":
        return column_data.values.dtype.kind in "iuf"
    # an array has one dtype for all columns, and None among numbers makes it object
    return column_data.storage in ("decimal", "integer") or (
        column_data.storage == "object" and table.library == "numpy"
    )


def _format_column_notes(column: Column, column_data: ColumnData) -> list[str]:
    name = f"Column {column.name!r}"
    if column.is_identifier:
        return [format_identifier_note(column)]
    if column.kind == "number" and column_data.value_type == "text":
        return [f"{name} holds numbers stored as text, and was parsed as numeric."]
    if column.date_format:
        return [f"{name} holds ISO 8601 text, and was parsed as dates."]
    if (
        column.labels
        and column_data.storage != "array"
        and len(column.labels) < len(column_data.labels)
    ):
        variants = format_first_values(sorted(set(column_data.labels).difference(column.labels)))
        return [f"{name} has labels that differ only in padding, read as one: {variants}."]
    return []


def format_identifier_note(column: Column) -> str:
    """Return the note on how the identifier `column` is modelled and imputed."""
    name = f"Column {column.name!r}"
    if column.labels == (None,):
        return f"{name} is an identifier or free text. It is not modelled, and never filled."
    imputation_phrase = (
        f"are filled only with {format_first_values(column.public_labels)}"
        if column.public_labels
        else "stay empty"
    )
    return (
        f"{name} has mostly unique values. The repeated ones are used by the model, and "
        f"its missing values {imputation_phrase}."
    )


def format_empty_column_notes(columns: Sequence[Column]) -> list[str]:
    """Return notes on which `columns` have no observed value, and how they are imputed."""
    notes = []
    for is_never_imputed, outcome in (False, "transform fills it with 0"), (True, "it stays empty"):
        names: list[Hashable] = [
            c.name for c in columns if c.is_empty and c.is_never_imputed == is_never_imputed
        ]
        if names:
            subject = "column" if len(names) == 1 else f"any of the {len(names):,} columns"
            notes.append(
                f"Nothing is observed in {subject} {format_first_values(names)}, so {outcome}."
            )
    return notes
