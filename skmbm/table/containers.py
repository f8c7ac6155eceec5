"""Detection, reshaping and conversion of tables of any supported library."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from importlib import import_module
from typing import Any

import narwhals as nw
import numpy as np
from scipy.sparse import issparse

from skmbm.table.adapters.base import TableAdapter
from skmbm.table.adapters.numpy import NumpyTable, to_array
from skmbm.table.column_data import ColumnData

MAX_COLUMN_COUNT = 5_000


def get_adapter_class(library: str) -> Any:
    """Return the adapter class for "numpy", "pandas" or "polars", importing it on first use."""
    return getattr(import_module(f"skmbm.table.adapters.{library}"), f"{library.title()}Table")


def wrap_table(X: Any, *, allow_no_rows: bool = False) -> TableAdapter:
    """Validate the shape and column names of `X`, and wrap it in a `TableAdapter`.

    Every function in this module and every method of `Schema` accepts the result as `X`,
    which avoids reading a frame's names and dtypes again.
    """
    if isinstance(X, TableAdapter):
        return X
    table = _create_adapter(X)
    n_rows, n_columns = table.shape
    if not (n_rows or allow_no_rows) or not n_columns:
        empty_axis_name = "sample" if n_columns else "feature"
        raise ValueError(
            f"The table is empty: it has 0 {empty_axis_name}(s) (shape={table.shape}) "
            "while a minimum of 1 is required."
        )
    if n_columns > MAX_COLUMN_COUNT:
        raise ValueError(
            f"The table has {n_columns:,} columns, and the limit is {MAX_COLUMN_COUNT:,}."
        )
    _check_unique_names(table.names)
    return table


def target_to_table(y: Any) -> Any:
    """Return the target `y` as a table: a 1-D array, list or series becomes its only column."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if nw.dependencies.is_pandas_series(y) or nw.dependencies.is_polars_series(y):
        return y.to_frame()
    pa = nw.dependencies.get_pyarrow()
    if pa is not None and isinstance(y, pa.Array | pa.ChunkedArray):
        return pa.table({"": y})
    if nw.dependencies.is_into_dataframe(y) or issparse(y):
        return y
    array = to_array(y)
    return array[:, np.newaxis] if array.ndim == 1 else array


def append_columns(X: Any, values: np.ndarray, names: Sequence[Hashable]) -> Any:
    """Return a table of the type of `X` with the columns of `values` appended as `names`."""
    if not len(names):
        return X
    table = _create_adapter(X)
    all_names = (*table.names, *names)
    _check_unique_names(all_names)
    if table.library == "numpy" and table.native.dtype.kind in "fO":
        return np.hstack([table.native, values])
    columns = [table.get_native_column(j) for j in range(table.shape[1])]
    return table.assemble_table(
        columns + [table.create_column(ColumnData.from_array(v)) for v in values.T], all_names
    )


def drop_columns(X: Any, column_indices: Iterable[int]) -> Any:
    """Return a table of the type of `X` without the columns at `column_indices`."""
    dropped_indices = set(column_indices)
    if not dropped_indices:
        return X
    table = _create_adapter(X)
    remaining_indices = [j for j in range(table.shape[1]) if j not in dropped_indices]
    return table.assemble_table(
        [table.get_native_column(j) for j in remaining_indices],
        [table.names[j] for j in remaining_indices],
    )


def convert_table(X: Any, library: str) -> Any:
    """Return a table as a "numpy" array or a "pandas" or "polars" frame, keeping its dtypes.

    A frame of numbers and booleans becomes a numeric array, and any other an array of objects.
    """
    table = _create_adapter(X)
    if table.library == library:
        return table.native
    if (
        library == "numpy"
        and table.numeric_dtypes
        and all(dtype.kind == "f" for dtype in table.numeric_dtypes)
    ):
        return np.require(table.to_matrix(), requirements="W")
    target_adapter = get_adapter_class(library).create_empty([], [])
    columns = [
        target_adapter.create_column(table.get_column_data(j)) for j in range(table.shape[1])
    ]
    return (
        target_adapter.assemble_table(columns, table.names)
        if columns
        else np.empty((table.shape[0], 0))
    )


def are_feature_names(names: Sequence[Hashable]) -> bool:
    """Return whether scikit-learn treats `names` as feature names."""
    return all(type(name) is str for name in names)


def _create_adapter(X: Any) -> TableAdapter:
    if not isinstance(X, np.ndarray):
        if isinstance(X, TableAdapter):
            return X
        if nw.dependencies.is_pandas_dataframe(X):
            return get_adapter_class("pandas")(X)
        if nw.dependencies.is_polars_dataframe(X):
            return get_adapter_class("polars")(X)
        if issparse(X):
            raise TypeError(
                "Sparse input is not supported, since its zeros could be observed or missing. "
                "Convert it with X.toarray()."
            )
        pa = nw.dependencies.get_pyarrow()
        if pa is not None and isinstance(X, pa.Table | pa.RecordBatch):
            from skmbm.table.adapters.arrow import arrow_to_pandas

            return get_adapter_class("pandas")(arrow_to_pandas(X))
        frame = nw.from_native(X, pass_through=True)
        if isinstance(frame, nw.LazyFrame):
            raise TypeError("A lazy frame is not supported. Collect it, or map over its parts.")
        if isinstance(frame, nw.DataFrame):
            return get_adapter_class("pandas")(frame.to_pandas())
    array = to_array(X)
    if array.ndim != 2:
        raise ValueError(
            f"Expected a 2D table, got a {array.ndim}D {type(X).__name__}. Reshape your data with "
            "array.reshape(-1, 1) if it is one column, or array.reshape(1, -1) if it is one row."
        )
    return NumpyTable(array)


def _check_unique_names(names: Sequence[Hashable]) -> None:
    if len(set(names)) < len(names):
        duplicate_names = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"Column names must be unique, but these are repeated: {duplicate_names}.")
