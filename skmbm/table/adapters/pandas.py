"""pandas data frames. This module is imported only once pandas is in use."""

# ruff: noqa: D102 (the methods are documented in TableAdapter)
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from skmbm.table.adapters.base import TableAdapter, add_categories, build_fill_indices
from skmbm.table.column_data import ColumnData, StorageType, to_builtin_value, to_label_array
from skmbm.table.dtypes import get_time_zone_name


class PandasTable(TableAdapter):
    """A pandas data frame."""

    library = "pandas"

    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        self.names = tuple(frame.columns.tolist())
        self.dtypes = frame.dtypes.tolist()
        is_numeric = all(
            isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in self.dtypes
        )
        self.numeric_dtypes = frozenset(self.dtypes) if is_numeric else None

    @classmethod
    def create_empty(cls, names: Sequence[Hashable], dtypes: Sequence[Any]) -> TableAdapter:
        frame = pd.DataFrame({j: _create_empty_column(dtype) for j, dtype in enumerate(dtypes)})
        return cls(frame.set_axis(list(names), axis=1))

    def to_matrix(self) -> np.ndarray:
        return self.native.to_numpy()

    def wrap_matrix(self, matrix: np.ndarray) -> Any:
        index = self.native.index.view()
        columns = self.native.columns.view()
        return pd.DataFrame(matrix, index=index, columns=columns, copy=False)

    def read_column(self, j: int) -> ColumnData:
        array = self._arrays[j]
        dtype = self.dtypes[j]
        if isinstance(dtype, np.dtype):
            return ColumnData.from_array(np.asarray(array))
        if isinstance(dtype, pd.CategoricalDtype):
            categories = dtype.categories.to_numpy(object)
            return ColumnData.from_codes(
                "category", array.codes, categories, ordered=dtype.ordered, categories=categories
            )
        if isinstance(dtype, pd.SparseDtype):
            raise TypeError("sparse data is not supported. Convert it with .sparse.to_dense()")
        if isinstance(dtype, pd.DatetimeTZDtype):
            return ColumnData.from_array(
                np.asarray(array.tz_convert(None)), time_zone=get_time_zone_name(dtype.tz)
            )
        if isinstance(dtype, pd.ArrowDtype):
            from skmbm.table.adapters.arrow import read_arrow_column

            return read_arrow_column(array.__arrow_array__())
        if dtype.kind in "biuf":
            zero = dtype.numpy_dtype.type(0)
            return ColumnData.from_array(
                array.to_numpy(dtype.numpy_dtype, na_value=zero), array.isna()
            )
        return _factorize_array("text" if isinstance(dtype, pd.StringDtype) else "other", array)

    def get_native_column(self, j: int) -> Any:
        return np.asarray(self._arrays[j]) if _is_object_dtype(self.dtypes[j]) else self._arrays[j]

    def create_column(self, column_data: ColumnData) -> Any:
        if column_data.storage == "category":
            return pd.Categorical(
                column_data.to_objects(), column_data.categories, column_data.ordered
            )
        if column_data.value_type == "text":
            return pd.Series(column_data.to_objects()).values  # the default dtype for text
        column_data = column_data.to_typed_array()
        if column_data.storage != "array":
            return column_data.to_objects()
        values = column_data.values
        kind = column_data.values.dtype.kind
        if kind in "biu":
            nullable_class = pd.arrays.BooleanArray if kind == "b" else pd.arrays.IntegerArray
            return (
                nullable_class(values, column_data.missing_mask)
                if column_data.missing_mask.any()
                else values
            )
        series = pd.Series(values).mask(column_data.missing_mask)
        if column_data.time_zone:
            return series.dt.tz_localize("UTC").dt.tz_convert(column_data.time_zone).array
        return series.to_numpy()

    def cast_values(
        self, values: np.ndarray, dtype: Any, category_order: Sequence[Any] = ()
    ) -> Any:
        if isinstance(dtype, np.dtype):
            return values.astype(dtype)
        if isinstance(dtype, pd.DatetimeTZDtype):
            return pd.array(values).tz_localize("UTC").tz_convert(dtype.tz)
        if isinstance(dtype, pd.ArrowDtype):
            from skmbm.table.adapters.arrow import create_arrow_array

            return pd.arrays.ArrowExtensionArray(
                create_arrow_array(values, dtype.pyarrow_dtype, category_order)
            )
        return pd.array(values, dtype=dtype)

    def put_values(
        self, j: int, mask: np.ndarray, values: np.ndarray, category_order: Sequence[Any]
    ) -> Any:
        array = self._arrays[j]
        dtype = self.dtypes[j]
        if isinstance(dtype, pd.CategoricalDtype):
            categories = add_categories(dtype.categories.tolist(), values, category_order)
            if len(categories) > len(dtype.categories):
                array = array.set_categories(_create_index(categories))
            code_by_category = {category: code for code, category in enumerate(categories)}
            codes = array.codes.copy()
            codes[mask] = [code_by_category[value] for value in values]
            return pd.Categorical.from_codes(codes, dtype=array.dtype)
        if isinstance(dtype, np.dtype):
            column = np.asarray(array).copy()
            column[mask] = values
            return column
        if isinstance(dtype, pd.ArrowDtype):
            from skmbm.table.adapters.arrow import put_arrow_values

            column = put_arrow_values(array.__arrow_array__(), mask, values, category_order)
            return pd.arrays.ArrowExtensionArray(column)
        # take works for every extension array, but masked assignment does not
        concatenated = array._concat_same_type([array, self.cast_values(values, dtype)])
        return concatenated.take(build_fill_indices(mask))

    def take_rows(self, column: Any, row_indices: np.ndarray) -> Any:
        if isinstance(column.dtype, pd.ArrowDtype):
            from skmbm.table.adapters.arrow import take_arrow_rows

            return pd.arrays.ArrowExtensionArray(
                take_arrow_rows(column.__arrow_array__(), row_indices)
            )
        if _is_object_dtype(column.dtype):
            return np.append(column, np.array(None))[row_indices]
        if isinstance(column, np.ndarray) or type(column) is pd.arrays.NumpyExtensionArray:
            column = np.asarray(column)
            # Integers and booleans become nullable. Floats stay as they are.
            column = column if column.dtype.kind == "f" else pd.array(column)
        return pd.api.extensions.take(column, row_indices, allow_fill=True)

    def assemble_table(
        self, columns: Sequence[Any], names: Sequence[Hashable] | None = None
    ) -> Any:
        # wrapping object arrays prevents pandas from inferring another dtype for them
        frame = pd.DataFrame(
            {
                j: pd.Series(column, dtype=object) if _is_object_dtype(column.dtype) else column
                for j, column in enumerate(columns)
            },
            index=None if len(columns) else range(self.shape[0]),
        )
        if len(frame) == self.shape[0]:  # An empty table also assembles new rows.
            frame.index = self.native.index.view()
        frame.columns = self.native.columns.view() if names is None else list(names)
        return frame

    def get_dtype_for_labels(self, j: int, labels: Sequence[Any]) -> Any:
        dtype = self.dtypes[j]
        return (
            pd.CategoricalDtype(_create_index(labels))
            if isinstance(dtype, pd.CategoricalDtype)
            else dtype
        )

    def get_unnamed_index_values(self, n_rows: int) -> list[list[Any]]:
        index = self.native.index[:n_rows]
        if any(index.names) or isinstance(index, pd.RangeIndex):
            return []
        levels = (index.get_level_values(level) for level in range(index.nlevels))
        return [[to_builtin_value(value) for value in level] for level in levels]

    @cached_property
    def _arrays(self) -> list[Any]:
        return [series.array for _, series in self.native.items()]


def _create_empty_column(dtype: Any) -> Any:
    if isinstance(dtype, pd.ArrowDtype):
        import pyarrow as pa

        return pd.arrays.ArrowExtensionArray(pa.nulls(0, dtype.pyarrow_dtype))
    return pd.Series([], dtype=dtype)


def _is_object_dtype(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "O"


def _create_index(labels: Sequence[Any]) -> Any:
    return pd.Index(to_label_array(labels).tolist(), tupleize_cols=False)


def _factorize_array(storage: StorageType, array: Any) -> ColumnData:
    if len(array) < 500:  # factorize has a high fixed cost
        return replace(ColumnData.from_array(np.asarray(array, object)).to_codes(), storage=storage)
    codes, labels = array.factorize()
    return ColumnData.from_codes(storage, codes, labels.to_numpy(object))
