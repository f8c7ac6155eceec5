"""NumPy arrays, masked arrays and nested lists."""

# ruff: noqa: D102 (the methods are documented in TableAdapter)
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from skmbm.table.adapters.base import TableAdapter
from skmbm.table.column_data import (
    EXACT_INTEGER_LIMIT,
    ColumnData,
    is_exact_in_float64,
    to_python_objects,
)


def to_array(X: Any) -> np.ndarray:
    """Convert `X` to an array without coercing numbers to text or large integers to floats."""
    if not isinstance(X, list | tuple):
        return X if np.ma.isMaskedArray(X) else np.asarray(X)
    objects = np.array(X, dtype=object)
    types = set(map(type, objects.flat))
    if any(issubclass(value_class, list | np.ndarray) for value_class in types):
        raise ValueError("The rows of the table differ in length.")
    if types <= {bool, np.bool_} and types:
        return objects.astype(bool)
    if bool not in types and all(issubclass(t, int | float | np.number) for t in types):
        typed = np.asarray(X)
        if typed.dtype.kind != "f" or not (np.abs(typed) >= EXACT_INTEGER_LIMIT).any():
            return typed
    return objects


class NumpyTable(TableAdapter):
    """A two-dimensional array."""

    library = "numpy"

    def __init__(self, array: np.ndarray) -> None:
        if np.ma.isMaskedArray(array) and array.dtype.kind == "f":
            array = np.ma.filled(array, np.nan)
        self._mask = np.ma.getmaskarray(array) if np.ma.is_masked(array) else None
        super().__init__(np.asarray(array))
        self.names = tuple(range(array.shape[1]))
        self.dtypes = (array.dtype,) * array.shape[1]
        is_numeric = array.dtype.kind in "iuf" and self._mask is None
        self.numeric_dtypes = frozenset([array.dtype]) if is_numeric else None

    @classmethod
    def create_empty(cls, names: Sequence[Hashable], dtypes: Sequence[Any]) -> TableAdapter:
        dtype = dtypes[0] if dtypes else float
        # A target's dtype may differ from that of X.
        if dtypes and all(column_dtype.kind in "iuf" for column_dtype in dtypes):
            dtype = np.result_type(*set(dtypes))
        return cls(np.empty((0, len(names)), dtype))

    def to_matrix(self) -> np.ndarray:
        return self.native

    def wrap_matrix(self, matrix: np.ndarray) -> Any:
        return matrix

    def read_column(self, j: int) -> ColumnData:
        return ColumnData.from_array(
            self.native[:, j], None if self._mask is None else self._mask[:, j]
        )

    def get_native_column(self, j: int) -> Any:
        return self.native[:, j]

    def create_column(self, column_data: ColumnData) -> Any:
        if column_data.value_type == "nothing":  # so that a numeric table stays numeric
            return np.full(len(column_data.missing_mask), np.nan)
        column_data = column_data.to_typed_array()
        if column_data.storage != "array" or column_data.values.dtype.kind in "Mm":
            return column_data.to_objects()
        if not column_data.missing_mask.any():
            return column_data.values
        if column_data.values.dtype.kind in "iuf" and column_data.is_exact_in_float64:
            return np.where(column_data.missing_mask, np.nan, column_data.values)
        return column_data.to_objects()

    def cast_values(
        self, values: np.ndarray, dtype: Any, category_order: Sequence[Any] = ()
    ) -> Any:
        return values.astype(dtype.kind if dtype.kind in "US" else dtype)  # text of any length

    def put_values(
        self, j: int, mask: np.ndarray, values: np.ndarray, category_order: Sequence[Any]
    ) -> Any:
        values = self.cast_values(values, self.native.dtype)
        column = self.get_native_column(j).astype(np.result_type(self.native.dtype, values.dtype))
        column[mask] = values
        return column

    def take_rows(self, column: Any, row_indices: np.ndarray) -> Any:
        kind = column.dtype.kind
        if kind in "Mm":
            return np.append(column, np.array("NaT", column.dtype))[row_indices]
        if kind in "iuf" and is_exact_in_float64(column):
            missing_value = np.array(np.nan, column.dtype if kind == "f" else float)
            return np.append(column, missing_value)[row_indices]
        return np.append(column.astype(object), np.array(None))[row_indices]

    def assemble_table(
        self, columns: Sequence[Any], names: Sequence[Hashable] | None = None
    ) -> Any:
        if not columns:
            return np.empty((self.shape[0], 0))
        kinds = {column.dtype.kind for column in columns}
        if len(kinds) > 1 and not (kinds <= set("biuf") and all(map(is_exact_in_float64, columns))):
            columns = [to_python_objects(column) for column in columns]
        return np.stack(columns, axis=1)
