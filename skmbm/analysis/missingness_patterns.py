"""The missing-value patterns of a table."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from skmbm.evidence import find_distinct_rows
from skmbm.table import Schema, wrap_table
from skmbm.table.column_data import ColumnData
from skmbm.table.containers import get_adapter_class


class MissingPatterns(NamedTuple):
    """The distinct rows of a missing mask, by decreasing frequency, and their counts."""

    missing_mask: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_table(cls, X: Any, missing_values: Any) -> Self:
        """Count the missing-value patterns of `X`."""
        missing_mask = compute_missing_mask(X, missing_values)
        first_indices, counts = find_distinct_rows(
            np.packbits(missing_mask, axis=1).astype(np.int16) - 1
        )
        order = np.lexsort((missing_mask[first_indices].sum(axis=1), -counts))
        return cls(missing_mask[first_indices[order]], counts[order].astype(np.int64))


def compute_missing_mask(X: Any, missing_values: Any) -> np.ndarray:
    """Return the mask of the values of `X` that an estimator would treat as missing."""
    table = wrap_table(X)
    return Schema.learn(table, missing_values=missing_values).get_missing_mask(table)


def missing_patterns(X: Any, *, missing_values: Any = np.nan) -> Any:
    """Count the rows of `X` that have each missing-value pattern.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_columns)
    missing_values : scalar, list or dict, default=np.nan
        Missing value markers, besides NaN, None, NA, NaT and null.

    Returns
    -------
    ndarray or data frame of shape (n_patterns, n_columns + 2)
        A table of X's type with a row per pattern, most frequent first. X's columns are True
        where missing. Then "n_missing" counts its missing values, and "n_rows" its rows.

    Examples
    --------
    >>> missing_patterns([[1, None], [2, 5], [3, None]])
    array([[0, 1, 1, 2],
           [0, 0, 0, 1]])
    """
    table = wrap_table(X)
    missing_mask, counts = MissingPatterns.from_table(table, missing_values)
    empty_table = get_adapter_class(table.library).create_empty([], [])
    columns = [
        empty_table.create_column(ColumnData.from_array(values))
        for values in (*missing_mask.T, missing_mask.sum(axis=1), counts)
    ]
    count_names = [_make_unique_name(name, table.names) for name in ("n_missing", "n_rows")]
    return empty_table.assemble_table(columns, [*table.names, *count_names])


def _make_unique_name(name: str, existing_names: Sequence[Hashable]) -> str:
    return _make_unique_name(f"{name}_", existing_names) if name in existing_names else name
