"""Classification of a training table's columns as labels, measurements or uninformative."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skmbm._runtime.validation import check_choice, check_weights
from skmbm.table import Schema, wrap_table
from skmbm.table.alignment import align_rows
from skmbm.table.column import Column
from skmbm.table.containers import get_adapter_class
from skmbm.table.options import resolve_categorical_columns
from skmbm.table.text import MAX_LOW_CARDINALITY, MAX_RATING_SCALE_SIZE

# Integers are serial numbers if none repeats although this many ties are expected at random. The
# false positive rate is 1 in 1,000 measurements.
_MIN_EXPECTED_TIE_COUNT = 7
# In a small table, rounded measurements also have few values, but rare ones.
_MIN_ROWS_PER_LABEL = 5


def infer_schema(
    X: Any, sample_weight: ArrayLike | None, categorical_features: Any, missing_values: Any
) -> tuple[Schema, np.ndarray, np.ndarray]:
    """Return the schema, encoded matrix and weights of the rows of `X` with non-zero weight."""
    table = wrap_table(X)
    weights = check_weights(align_rows(sample_weight, table), table.shape[0])
    weights = np.ones(table.shape[0]) if weights is None else weights
    if not weights.all():  # Zero-weight rows must not add labels.
        row_indices = np.flatnonzero(weights)
        columns = [
            table.take_rows(table.get_native_column(j), row_indices) for j in range(table.shape[1])
        ]
        table = wrap_table(
            get_adapter_class(table.library)
            .create_empty([], [])
            .assemble_table(columns, table.names)
        )
        weights = weights[row_indices]
    if isinstance(categorical_features, str):
        check_choice("categorical_features", categorical_features, ("auto", "from_dtype", "all"))
    is_auto = isinstance(categorical_features, str) and categorical_features == "auto"
    declared_features = None if is_auto else categorical_features
    schema = Schema.learn(
        table, categorical_features=declared_features, missing_values=missing_values
    )
    if column_indices := _find_low_cardinality_columns(
        schema, schema.encode(table), weights, is_auto
    ):
        mask = np.zeros(table.shape[1], bool)
        mask[[*column_indices, *resolve_categorical_columns(declared_features, table.names)]] = True
        schema = Schema.learn(table, categorical_features=mask, missing_values=missing_values)
    return schema, schema.encode(table), weights


def _find_low_cardinality_columns(
    schema: Schema, matrix: np.ndarray, weights: np.ndarray, is_auto: bool
) -> list[int]:
    """Return the numeric or date columns that have one value or, if `is_auto`, few values."""
    column_indices = []
    for j, column in enumerate(schema.columns):
        observed_mask = ~np.isnan(matrix[:, j])
        n_distinct = len(np.unique(matrix[observed_mask, j]))
        has_frequent_values = (
            _count_rows(weights[observed_mask]) >= _MIN_ROWS_PER_LABEL * n_distinct
        )
        if column.is_integer:
            max_distinct_count = (
                MAX_LOW_CARDINALITY if has_frequent_values else MAX_RATING_SCALE_SIZE
            )
        else:
            max_distinct_count = MAX_RATING_SCALE_SIZE if has_frequent_values else 1
        if not column.labels and n_distinct <= (max_distinct_count if is_auto else 1):
            column_indices.append(j)
    return column_indices


def is_informative(column: Column, column_values: np.ndarray, weights: np.ndarray) -> bool:
    """Return False if `column` is empty, or identifies rows by labels or serial numbers."""
    if column.is_identifier or column.is_empty:
        return bool(column.public_labels)
    observed_mask = ~np.isnan(column_values)
    unique_values = np.unique(column_values[observed_mask])
    if len(unique_values) <= MAX_LOW_CARDINALITY:
        return True
    if column.labels:
        return _count_rows(weights[observed_mask]) > 2 * len(unique_values)
    if column.kind != "number" or not column.is_integer or len(unique_values) < observed_mask.sum():
        return True
    return bool(
        len(unique_values) / np.median(np.diff(unique_values)) / 2 < _MIN_EXPECTED_TIE_COUNT
    )


def _count_rows(weights: np.ndarray) -> float:
    """Return the row count implied by `weights`, counting each row at least once."""
    return float(np.maximum(weights, 1).sum())
