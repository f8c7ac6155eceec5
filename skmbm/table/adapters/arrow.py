"""Arrow columns and tables. This module is imported only once PyArrow is in use."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from skmbm.table.adapters.base import add_categories, build_fill_indices
from skmbm.table.column_data import ColumnData, StorageType, to_object_array

# Arrow's `take` does not support the view types.
_NON_VIEW_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def arrow_to_pandas(table: Any) -> Any:
    """Convert `table` as `to_pandas` does, but keep Arrow dtypes where that would be lossy."""
    import pandas as pd

    lossy_types = {
        column.type
        for column in table.columns
        if (pa.types.is_integer(column.type) and column.null_count)  # they would become floats
        or column.type == pa.time64("ns")
        or (pa.types.is_dictionary(column.type) and not _is_categorical_compatible(column))
    }
    return table.to_pandas(
        types_mapper=lambda arrow_type: (
            pd.ArrowDtype(arrow_type) if arrow_type in lossy_types else None
        )
    )


def read_arrow_column(column: Any) -> ColumnData:
    """Read the chunked array `column`."""
    arrow_type = column.type
    if pa.types.is_dictionary(arrow_type):
        categories = _get_categories(column)
        code_by_category = {category: code for code, category in enumerate(categories)}
        codes = np.array([code_by_category.get(value, -1) for value in column.to_pylist()], np.intp)
        return ColumnData.from_codes(
            "category", codes, categories, ordered=arrow_type.ordered, categories=categories
        )
    if (
        pa.types.is_timestamp(arrow_type)
        or pa.types.is_date(arrow_type)
        or pa.types.is_duration(arrow_type)
    ):
        return ColumnData.from_array(column.to_numpy(), time_zone=getattr(arrow_type, "tz", None))
    if pa.types.is_floating(arrow_type):
        return ColumnData.from_array(column.to_numpy())
    if pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type):
        values = column.fill_null(pa.scalar(0).cast(arrow_type)).to_numpy()
        return ColumnData.from_array(values, column.is_null().to_numpy())
    if pa.types.is_string(arrow_type) or arrow_type in (pa.large_string(), pa.string_view()):
        encoded = column.combine_chunks().dictionary_encode()
        codes = encoded.indices.fill_null(-1).to_numpy()
        return ColumnData.from_codes("text", codes, encoded.dictionary.to_pylist())
    column_data = ColumnData.from_array(to_object_array(column.to_pylist())).to_codes()
    storage: StorageType = "decimal" if pa.types.is_decimal(arrow_type) else "other"
    precision_and_scale = (
        (arrow_type.precision, arrow_type.scale) if storage == "decimal" else (0, 0)
    )
    return replace(column_data, storage=storage, precision_and_scale=precision_and_scale)


def create_arrow_array(values: np.ndarray, arrow_type: Any, categories: Sequence[Any] = ()) -> Any:
    """Create an array of `values` in `arrow_type`; a dictionary lists `categories` first."""
    if not pa.types.is_dictionary(arrow_type):
        return pa.array(values).cast(arrow_type)
    dictionary_values = list(
        dict.fromkeys([*categories, *(x for x in values.tolist() if x is not None)])
    )
    code_by_category = {category: code for code, category in enumerate(dictionary_values)}
    fits_index_type = (
        len(dictionary_values) <= np.iinfo(arrow_type.index_type.to_pandas_dtype()).max
    )
    codes = pa.array(
        map(code_by_category.get, values.tolist()),
        arrow_type.index_type if fits_index_type else pa.int32(),
    )
    try:
        dictionary = pa.array(dictionary_values).cast(arrow_type.value_type, safe=True)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:  # a query's column of another type
        dictionary = pa.array(dictionary_values)
    return pa.DictionaryArray.from_arrays(codes, dictionary, ordered=arrow_type.ordered)


def put_arrow_values(
    column: Any, mask: np.ndarray, values: np.ndarray, category_order: Sequence[Any]
) -> Any:
    """Copy `column` with `values` set at `mask`; `category_order` sorts new categories."""
    if pa.types.is_dictionary(column.type):
        objects = to_object_array(column.to_pylist())
        objects[mask] = values
        return create_arrow_array(
            objects, column.type, add_categories(_get_categories(column), values, category_order)
        )
    non_view_column = _to_non_view_type(column)
    concatenated = pa.chunked_array(
        [*non_view_column.chunks, create_arrow_array(values, non_view_column.type)]
    )
    return concatenated.take(build_fill_indices(mask)).cast(column.type)


def take_arrow_rows(column: Any, row_indices: np.ndarray) -> Any:
    """Take `row_indices` of the chunked array `column`, with a null for -1."""
    indices = pa.array(row_indices, mask=row_indices < 0)
    return _to_non_view_type(column).take(indices).cast(column.type)


def _to_non_view_type(column: Any) -> Any:
    return column.cast(_NON_VIEW_TYPES.get(column.type, column.type))


def _get_dictionaries(column: Any) -> list[list[Any]]:
    return [chunk.dictionary.to_pylist() for chunk in getattr(column, "chunks", [column])]


def _get_categories(column: Any) -> list[Any]:
    dictionary_values = (value for dictionary in _get_dictionaries(column) for value in dictionary)
    return [
        value for value in dict.fromkeys(dictionary_values) if value is not None and value == value
    ]


def _is_categorical_compatible(column: Any) -> bool:
    """Return whether all chunks of `column` have one dictionary, without nulls or duplicates."""
    categories = _get_categories(column)
    is_non_view = column.type.value_type not in _NON_VIEW_TYPES
    return is_non_view and all(dictionary == categories for dictionary in _get_dictionaries(column))
