"""Writing of imputed values into a column, in a dtype that represents old and new values."""

from decimal import MAX_PREC, Context, Decimal
from typing import Any

import numpy as np

from skmbm.table.adapters.base import TableAdapter
from skmbm.table.column import Column
from skmbm.table.column_data import (
    VALUE_TYPE_BY_DTYPE_KIND,
    ColumnData,
    infer_value_type,
    to_label_array,
    to_object_array,
    to_python_objects,
)
from skmbm.table.iso_dates import format_iso_dates, infer_date_format


def fill_column(
    table: TableAdapter,
    j: int,
    column: Column,
    column_data: ColumnData,
    filled: np.ndarray,
    keep_dtype: bool,
) -> Any:
    """Return column `j` of `table` with its missing values taken from the encoded `filled`.

    Where `filled` is NaN the value stays missing, and a marker becomes a native null.
    """
    if column.is_empty and not column.accepts_data(column_data):  # 0 is not valid for text or dates
        filled = np.full(len(filled), np.nan)
    unfilled_mask = column_data.missing_mask & np.isnan(filled)
    fill_mask = column_data.missing_mask & ~unfilled_mask
    if not column.is_never_imputed and _should_cast_to_float(column, column_data, keep_dtype):
        return table.create_column(
            ColumnData.from_array(np.where(fill_mask, filled, column.encode(column_data)))
        )
    if not fill_mask.any():
        result = table.get_native_column(j)
    elif (fill_values := _decode_to_dtype(column, column_data, filled[fill_mask])) is not None:
        result = table.put_values(j, fill_mask, fill_values, column.labels)
    else:
        objects = column_data.to_objects()
        objects[fill_mask] = _decode_widened(column, column_data, filled[fill_mask])
        return table.create_column(ColumnData.from_array(objects))
    if unfilled_mask.any() and (unfilled_mask & ~table.get_column_data(j).missing_mask).any():
        return table.take_rows(result, np.where(unfilled_mask, -1, np.arange(len(unfilled_mask))))
    return result


def build_column(empty_table: TableAdapter, j: int, column: Column, encoded: np.ndarray) -> Any:
    """Decode `encoded` to a column with the dtype of column `j` of `empty_table`."""
    observed_mask = ~np.isnan(encoded)
    if not observed_mask.all():
        values = (
            build_column(empty_table, j, column, encoded[observed_mask])
            if observed_mask.any()
            else empty_table.get_native_column(j)
        )
        return empty_table.take_rows(
            values, np.where(observed_mask, observed_mask.cumsum() - 1, -1)
        )
    column_data = empty_table.get_column_data(j)
    if not column.date_format and (
        column_data.storage == "object"
        or (column.kind == "label" and column_data.storage != "array")
    ):
        values = _decode_objects(column, encoded)
    else:
        values = _decode_to_dtype(column, column_data, encoded)
    if values is None:
        return empty_table.create_column(
            ColumnData.from_array(_decode_widened(column, column_data, encoded))
        )
    return empty_table.cast_values(values, empty_table.dtypes[j], column.public_labels)


def _decode_widened(column: Column, column_data: ColumnData, encoded: np.ndarray) -> np.ndarray:
    """Decode values that the dtype of `column_data` cannot represent, with its rounding."""
    if date_format := _get_date_format(column, column_data):
        return format_iso_dates(column.decode(encoded), date_format)
    if column.kind == "number" and column_data.storage == "decimal":
        return _round_decimals(encoded, column_data.precision_and_scale[1])
    if (
        column.kind == "number"
        and column_data.storage == "array"
        and column_data.values.dtype.kind in "iu"
    ):
        return to_object_array([round(number) for number in encoded.tolist()])
    return _decode_objects(column, encoded)


def _should_cast_to_float(column: Column, column_data: ColumnData, keep_dtype: bool) -> bool:
    if (
        column.kind != "number"
        or column_data.storage == "decimal"
        or not column.accepts_data(column_data)
    ):
        return False
    if column_data.storage == "array" and column_data.values.dtype.kind == "f":
        return column_data.is_boxed and not keep_dtype
    if column_data.storage == "array":
        is_numeric = column_data.values.dtype.kind in "iu"
    else:
        is_numeric = column_data.value_type == "number" or (
            column_data.storage in ("object", "integer") and column_data.value_type == "nothing"
        )
    return not is_numeric or (not keep_dtype and column_data.is_exact_in_float64)


def _decode_to_dtype(column: Column, column_data: ColumnData, encoded: np.ndarray) -> Any:
    """Decode `encoded` to an array that fits the dtype of `column_data`, or return None."""
    if column.kind == "label":
        return _cast_labels(column_data, column.decode(encoded))
    if column.kind == "number":
        return _cast_numbers(column_data, encoded)
    if date_format := _get_date_format(column, column_data):
        return _cast_labels(column_data, format_iso_dates(column.decode(encoded), date_format))
    if column_data.storage == "object" and column_data.value_type != "nothing":
        typed = column_data.to_typed_array()
        return to_python_objects(column.decode(encoded).astype(typed.values.dtype), typed.time_zone)
    times = column.decode(encoded)
    is_representable = (
        column_data.values.dtype.kind == times.dtype.kind
        and column.has_time_zone == bool(column_data.time_zone)
    )
    return _to_time_unit(times, column_data.values.dtype) if is_representable else None


def _get_date_format(column: Column, column_data: ColumnData) -> str:
    """Return the format in which dates are written to `column_data`, or "" if not as text."""
    if column.is_date and column_data.value_type == "text":
        return column.date_format or infer_date_format(column_data)
    is_untyped = column_data.value_type == "nothing" and column_data.values.dtype.kind != "M"
    return column.date_format if is_untyped else ""


def _cast_labels(column_data: ColumnData, labels: np.ndarray) -> np.ndarray | None:
    value_type = infer_value_type(labels.tolist())
    if column_data.storage == "array":
        return _cast_labels_to_array_dtype(column_data, labels, value_type)
    if column_data.storage == "text":
        is_representable = value_type == "text"
    elif column_data.storage == "decimal":
        return (
            _to_decimals(labels, column_data.precision_and_scale)
            if value_type == "number"
            else None
        )
    elif column_data.storage == "integer":
        is_representable = all(type(label) is int for label in labels.tolist())
    elif column_data.storage == "other":
        is_representable = value_type == column_data.value_type
    else:
        is_representable = True
    return labels.astype(object) if is_representable else None


def _cast_labels_to_array_dtype(
    column_data: ColumnData, labels: np.ndarray, value_type: str
) -> np.ndarray | None:
    dtype = column_data.values.dtype
    expected_type = VALUE_TYPE_BY_DTYPE_KIND.get(dtype.kind, "number")
    # observed 0 and 1 may represent booleans, but an empty column gives no such evidence
    has_observed_values = column_data.value_type != "nothing"
    is_interchangeable = has_observed_values and {value_type, expected_type} == {
        "number",
        "boolean",
    }
    if value_type != expected_type and not is_interchangeable:
        return None
    if dtype.kind in "Mm":
        return ColumnData.from_array(labels).to_typed_array().values.astype(dtype)
    if labels.dtype == object:
        labels = to_label_array([int(x) if x == int(x) else float(x) for x in labels])
        if labels.dtype == object:
            return None
    with np.errstate(invalid="ignore", over="ignore"):
        typed = labels.astype(dtype)
    return typed if typed.tolist() == labels.tolist() else None


def _cast_numbers(column_data: ColumnData, numbers: np.ndarray) -> np.ndarray | None:
    if column_data.storage == "decimal":
        return _to_decimals(numbers, column_data.precision_and_scale)
    if column_data.storage == "integer":
        return to_object_array([round(number) for number in numbers.tolist()])
    if column_data.storage == "object" or column_data.labels:
        types = set(map(type, column_data.labels))
        if Decimal in types:
            return to_object_array([Decimal(repr(number)) for number in numbers.tolist()])
        if types == {int}:
            return to_object_array([round(number) for number in numbers.tolist()])
        return numbers.astype(object)
    dtype = column_data.values.dtype
    if column_data.storage != "array" or dtype.kind not in "iuf":
        return None
    if dtype.kind == "f":
        return to_float_dtype(numbers, dtype)
    limits = np.iinfo(dtype)
    numbers = np.rint(numbers)
    if dtype.kind == "u":  # an unsigned dtype implies that the column is non-negative
        numbers = np.maximum(numbers, 0)
    is_representable = limits.min <= int(numbers.min()) and int(numbers.max()) <= limits.max
    return numbers.astype(dtype) if is_representable else None


def to_float_dtype(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast `numbers` to the float `dtype` without overflowing to infinity."""
    if dtype.itemsize < 8:
        max_value = float(np.finfo(dtype).max)
        numbers = np.clip(numbers, -max_value, max_value)
    return numbers.astype(dtype, copy=False)


def _to_decimals(numbers: np.ndarray, precision_and_scale: tuple[int, int]) -> np.ndarray | None:
    precision, scale = precision_and_scale
    decimals = _round_decimals(numbers, scale)
    return decimals if all(len(x.as_tuple().digits) <= precision for x in decimals) else None


def _round_decimals(numbers: np.ndarray, scale: int) -> np.ndarray:
    step = Decimal(f"1e{-scale}")
    context = Context(prec=MAX_PREC)
    return to_object_array(
        [Decimal(str(x)).quantize(step, context=context) for x in numbers.tolist()]
    )


def _to_time_unit(times: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    try:
        return times.astype(dtype)
    except OverflowError:  # Nanosecond timestamps cover only 292 years before and after 1970.
        return None


def _decode_objects(column: Column, encoded: np.ndarray) -> np.ndarray:
    return to_python_objects(column.decode(encoded), "UTC" if column.has_time_zone else None)
