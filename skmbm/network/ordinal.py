"""Numeric columns with few distinct values, which networks treat as ordered categories."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from skmbm.table import Schema
from skmbm.table.standardization import MAX_QUERY_DISTANCE

_MIN_MEAN_LEVEL_COUNT = 3  # Mean occurrences per value for non-integers to count as levels.


def detect_ordinal_columns(
    schema: Schema, X_encoded: np.ndarray, max_categories: int
) -> np.ndarray:
    """Mark numeric columns that are constant, or have few values that are integers or repeat."""
    is_ordinal = np.zeros(X_encoded.shape[1], bool)
    for j, column in enumerate(schema.columns):
        if column.kind == "number" and not column.is_empty:
            values = X_encoded[~np.isnan(X_encoded[:, j]), j]
            n_levels = len(np.unique(values))
            is_discrete = column.is_integer or len(values) >= _MIN_MEAN_LEVEL_COUNT * n_levels
            is_ordinal[j] = n_levels == 1 or (is_discrete and n_levels <= max_categories)
    return is_ordinal


def convert_to_categorical(
    schema: Schema, X: Any, column_mask: np.ndarray, missing_values: Any
) -> Schema:
    """Return `schema` with the columns of `X` in `column_mask` typed as categorical."""
    with warnings.catch_warnings(action="ignore"):  # Inferring `schema` already emitted these.
        categorical_schema = Schema.learn(
            X, categorical_features=column_mask, missing_values=missing_values
        )
    choices = zip(column_mask, categorical_schema.columns, schema.columns, strict=True)
    return replace(
        schema, columns=tuple(new if is_selected else old for is_selected, new, old in choices)
    )


def interpolate_unseen_codes(
    schema: Schema, ordinal_nodes: tuple[int, ...], X: Any, X_encoded: np.ndarray
) -> None:
    """Write into `X_encoded` a fractional code for each ordinal value unseen in training.

    Codes are interpolated between adjacent levels, and extrapolated linearly outside them.
    """
    if not np.isnan(X_encoded[:, ordinal_nodes]).any():
        return
    columns = (
        replace(column, kind="number", labels=()) if j in ordinal_nodes else column
        for j, column in enumerate(schema.columns)
    )
    numeric_values = replace(schema, columns=tuple(columns)).encode(X)
    for j in ordinal_nodes:
        levels = np.array(schema.columns[j].labels, float)
        unseen_mask = np.isnan(X_encoded[:, j])
        lower_codes = np.clip(
            levels.searchsorted(numeric_values[unseen_mask, j]) - 1, 0, len(levels) - 2
        )
        distances = numeric_values[unseen_mask, j] - levels[lower_codes]
        steps = distances / np.diff(levels)[lower_codes]
        X_encoded[unseen_mask, j] = lower_codes + np.clip(
            steps, -MAX_QUERY_DISTANCE, MAX_QUERY_DISTANCE
        )
