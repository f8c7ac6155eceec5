"""Resolution of the column-selection parameters to column indices."""

from collections.abc import Hashable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from skmbm.table.alignment import convert_labelled_series
from skmbm.table.column import format_first_values
from skmbm.table.column_data import infer_value_type, to_builtin_value

ColumnNames = tuple[Hashable, ...]


def find_column_index(column: Any, names: ColumnNames, parameter: str | None = None) -> int:
    """Return the index of `column`, matched by name in `names` or else by index."""
    if isinstance(column, Hashable) and not isinstance(column, bool | np.bool_):
        column = column.item() if isinstance(column, np.generic) else column
        if column in names:
            return names.index(column)
        if isinstance(column, Integral) and -len(names) <= int(column) < len(names):
            return int(column) % len(names)
    formatted_names = format_first_values(names, max_count=20)
    prefix = f"In {parameter}: " if parameter else ""
    raise ValueError(
        f"{prefix}There is no column {column!r}. The {len(names)} columns are {formatted_names}."
    )


def resolve_categorical_columns(features: Any, names: ColumnNames) -> set[int]:
    """Return the column indices that the `categorical_features` value `features` selects."""
    if isinstance(features, str) and features in ("from_dtype", "all"):
        return set(range(len(names))) if features == "all" else set()
    return resolve_column_indices("categorical_features", features, names, "'from_dtype', 'all', ")


def resolve_column_indices(
    parameter: str, selection: Any, names: ColumnNames, keyword_options: str = ""
) -> set[int]:
    """Return the column indices in `selection`: names, indices or a boolean mask."""
    if selection is None:
        return set()
    if isinstance(selection, str) or not isinstance(selection, Iterable):
        raise ValueError(
            f"{parameter} must be {keyword_options}None, or a list of names, positions or "
            f"booleans, got {selection!r}."
        )
    entries = list(selection)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if isinstance(mask := convert_labelled_series(selection, names), dict):
            return {find_column_index(name, names, parameter) for name in mask if mask[name]}
        if len(entries) != len(names):
            raise ValueError(
                f"{parameter} is a mask of {len(entries)} entries, but the table has "
                f"{len(names)} columns."
            )
        return set(np.flatnonzero(entries).tolist())
    return {find_column_index(entry, names, parameter) for entry in entries}


def resolve_missing_markers(missing_values: Any, names: ColumnNames) -> list[tuple[Any, ...]]:
    """Return the missing-value markers that `missing_values` gives for each column."""
    missing_values = convert_labelled_series(missing_values, names)
    if not isinstance(missing_values, Mapping):
        return [_validate_markers(missing_values)] * len(names)
    markers: list[tuple[Any, ...]] = [()] * len(names)
    for column, values in missing_values.items():
        markers[find_column_index(column, names, "missing_values")] += _validate_markers(values)
    return markers


def _validate_markers(missing_values: Any) -> tuple[Any, ...]:
    is_collection = isinstance(missing_values, Iterable) and not isinstance(
        missing_values, str | bytes | Mapping
    )
    values = [
        to_builtin_value(v) if np.ndim(v) == 0 else [v]
        for v in (missing_values if is_collection else [missing_values])
    ]
    for value in values:
        if not isinstance(value, Real | str | None) and infer_value_type([value]) != "datetime":
            raise ValueError(
                "missing_values must be a number, a string, a date, None or pandas.NA, a list of "
                f"these, or a dict of them by column, got {missing_values!r}."
            )
    return tuple(value for value in values if value is not None)
