"""Detection of CSV files parsed with the wrong separator, or with non-data lines as rows."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from skmbm.table import text
from skmbm.table.adapters.base import TableAdapter

_INSPECTED_ROW_COUNT = 50
_MAX_TITLE_ROW_COUNT = 10  # The header is searched for in this many rows.
_MIN_TOTAL_TO_MAX_RATIO = 4  # A smaller value could equal the sum by coincidence.
# The names that pandas and polars give to blank headers.
_UNNAMED_COLUMN_PATTERN = re.compile(r"Unnamed: \d+|_duplicated_\d+|")


def check_csv_parsing(table: TableAdapter, declared_columns: set[int]) -> None:
    """Raise ValueError if `table` seems incorrectly parsed, ignoring `declared_columns`."""
    if str(table.names[0]).startswith("sep="):
        raise ValueError(
            "The file's first line, 'sep=', names its separator and was read as the header. Read "
            "it again with that separator and skiprows=1 (in polars, skip_rows=1)."
        )
    if table.shape[1] == 1 and not declared_columns:
        _check_separator(table)
    if table.library != "numpy" and not declared_columns.issuperset(range(table.shape[1])):
        _check_title_rows(table)
        _check_units_row(table, declared_columns)


def _check_separator(table: TableAdapter) -> None:
    name = str(table.names[0])
    lines = [x for x in _get_first_values(table, 0) if isinstance(x, str)]
    for separator in ";", "\t", "|", ",", " ":
        counts = Counter(line.count(separator) for line in lines)
        modal_count, n_lines = counts.most_common(1)[0] if lines else (0, 0)
        is_regular = modal_count > 0 and n_lines >= max(3, 0.8 * len(lines))
        # With decimal commas the reader splits the lines, but not the header.
        if separator in ";\t":
            is_unsplit = separator in name or is_regular
        elif separator == " ":
            fields = [field for line in lines for field in line.split()]
            is_aligned = all(len(line.split()) == len(name.split()) > 1 for line in lines)
            is_unsplit = is_aligned and 2 * sum(map(text.is_number, fields)) > len(fields)
        else:
            is_unsplit = is_regular and (
                separator in name or (separator == "|" and modal_count > 1)
            )
        if is_unsplit:
            raise ValueError(
                f"The table has one column, {name[:80]!r}, so its file seems to have been read "
                f"with the wrong separator. Read it again with sep={separator!r} (in polars, "
                "separator=). If it really is one column, list it in categorical_features."
            )


def _check_title_rows(table: TableAdapter) -> None:
    n_unnamed = sum(
        isinstance(name, str) and bool(_UNNAMED_COLUMN_PATTERN.fullmatch(name))
        for name in table.names
    )
    if 3 * n_unnamed >= table.shape[1] > 1:
        columns = [_get_first_values(table, j) for j in range(table.shape[1])]
    elif table.shape[1] == 1:  # pandas turns the fields that a short header lacks into an index.
        columns = [
            *table.get_unnamed_index_values(_INSPECTED_ROW_COUNT),
            _get_first_values(table, 0),
        ]
    else:
        return
    if len(columns) == 1:
        return
    for row_index, row in enumerate(list(zip(*columns, strict=True))[:_MAX_TITLE_ROW_COUNT]):
        is_text_row = all(isinstance(value, str) and not text.is_number(value) for value in row[1:])
        if not is_text_row or len(set(row)) < len(row):
            continue
        remaining_values = [
            [x for x in column[row_index + 1 :] if x is not None] for column in columns
        ]
        is_numeric_header = any(
            isinstance(first_value, str)
            and not text.is_number(first_value)
            and values
            and all(map(text.is_number, values))
            for first_value, values in zip(row, remaining_values, strict=True)
        )
        is_label_header = n_unnamed and all(
            first_value not in values and 2 * len(set(values)) < len(values)
            for first_value, values in zip(row, remaining_values, strict=True)
        )
        if is_numeric_header or is_label_header:
            raise ValueError(
                f"The column names, such as {table.names[0]!r}, seem to come from a title row "
                f"above the header: row {row_index} holds {', '.join(map(repr, row[:4]))}. "
                "Read the file again with skiprows= (in polars, skip_rows=) to skip the lines "
                "above it."
            )


def _check_units_row(table: TableAdapter, declared_columns: set[int]) -> None:
    unit_columns = []
    for j in range(table.shape[1]):
        first_value, *values = [
            value for value in _get_first_values(table, j) if value is not None
        ] or [None]
        if not isinstance(first_value, str) and first_value is not None:
            return  # A units row turns every column that has a unit into text.
        has_text_header = (
            first_value == _get_first_values(table, j)[0]
            and not text.is_number(first_value)
            and len(set(values)) > 5
        )
        if has_text_header and j not in declared_columns and all(map(text.is_number, values)):
            unit_columns.append(j)
    if len(unit_columns) > 1:
        name = table.names[unit_columns[0]]
        first_value = _get_first_values(table, unit_columns[0])[0]
        raise ValueError(
            f"The first row holds text above columns of numbers, such as {first_value!r} in column "
            f"{name!r}. If it gives units or a second header, read the file again with "
            "skiprows=[1] (in polars, skip_rows_after_header=1). If it marks missing values, make "
            "them empty."
        )


def has_total_row(values: np.ndarray) -> bool:
    """Return whether the last of `values` is the sum of many previous ones."""
    previous_values = values[:-1][~np.isnan(values[:-1])]
    last_value = values[-1]
    is_much_larger = (
        len(previous_values) > 0
        and abs(last_value) / _MIN_TOTAL_TO_MAX_RATIO > np.abs(previous_values).max()
    )
    return bool(is_much_larger and np.isclose(previous_values.sum(), last_value, rtol=1e-6, atol=0))


def _get_first_values(table: TableAdapter, j: int) -> list[Any]:
    try:
        column_data = table.get_column_data(j)
        head = replace(
            column_data,
            values=column_data.values[:_INSPECTED_ROW_COUNT],
            missing_mask=column_data.missing_mask[:_INSPECTED_ROW_COUNT],
        )
        return head.to_objects().tolist()
    except TypeError, ValueError:  # Type inference reports this error, with the column name.
        return [None] * min(_INSPECTED_ROW_COUNT, table.shape[0])
