"""polars data frames. This module is imported only once polars is in use."""

# ruff: noqa: D102 (the methods are documented in TableAdapter)
from collections.abc import Hashable, Sequence
from dataclasses import replace
from datetime import time
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from skmbm.table.adapters.base import TableAdapter, add_categories, build_fill_indices
from skmbm.table.column_data import ColumnData, to_object_array
from skmbm.table.text import MAX_RATING_SCALE_SIZE

_SCHEMA_INFERENCE_ROW_COUNT = 100  # read_csv's default infer_schema_length
_MAX_DIGIT_COUNT = 38  # of a 128-bit integer or decimal
_NUMPY_DTYPE_BY_POLARS_TYPE: dict[Any, np.dtype] = {
    getattr(pl, f"{name}{bits}"): np.dtype(f"{name.lower()}{bits}")
    for name in ("Int", "UInt", "Float")
    for bits in ((32, 64) if name == "Float" else (8, 16, 32, 64))
}


class PolarsTable(TableAdapter):
    """A polars data frame."""

    library = "polars"

    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        self.names = tuple(frame.columns)
        self.dtypes = frame.dtypes
        types = set(map(type, self.dtypes))
        is_numeric = types <= _NUMPY_DTYPE_BY_POLARS_TYPE.keys()
        self.numeric_dtypes = (
            frozenset(_NUMPY_DTYPE_BY_POLARS_TYPE[kind] for kind in types) if is_numeric else None
        )

    @classmethod
    def create_empty(cls, names: Sequence[Hashable], dtypes: Sequence[Any]) -> TableAdapter:
        return cls(pl.DataFrame(schema=dict(zip(map(str, names), dtypes, strict=True))))

    def to_matrix(self) -> np.ndarray:
        # The supertype of mixed dtypes may be float32 or Int128.
        has_mixed_dtypes = len(self.numeric_dtypes or ()) > 1
        return (self.native.cast(pl.Float64) if has_mixed_dtypes else self.native).to_numpy()

    def wrap_matrix(self, matrix: np.ndarray) -> Any:
        return pl.DataFrame(matrix, schema=self.native.columns, orient="row", nan_to_null=True)

    def read_column(self, j: int) -> ColumnData:
        series = self._series[j]
        dtype = self.dtypes[j]
        if dtype.is_float():
            return ColumnData.from_array(series.to_numpy())
        if type(dtype) in _NUMPY_DTYPE_BY_POLARS_TYPE or dtype == pl.Boolean:
            if not series.null_count():
                return ColumnData.from_array(series.to_numpy())
            values = series.fill_null(strategy="zero").to_numpy()
            return ColumnData.from_array(values, series.is_null().to_numpy())
        if dtype in (pl.Date, pl.Datetime, pl.Duration):
            return ColumnData.from_array(
                series.to_numpy(), time_zone=getattr(dtype, "time_zone", None)
            )
        if dtype == pl.Enum:
            codes = series.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
            labels = dtype.categories.to_list()
            return ColumnData.from_codes("category", codes, labels, ordered=True, categories=labels)
        column_data = ColumnData.from_array(to_object_array(series.to_list())).to_codes()
        if dtype == pl.Decimal:
            return replace(
                column_data,
                storage="decimal",
                precision_and_scale=(dtype.precision, dtype.scale),
            )
        if dtype.is_integer():  # 128 bits, for which NumPy has no dtype
            return replace(column_data, storage="integer")
        if dtype == pl.Categorical:
            return replace(column_data, storage="category")
        if dtype == pl.String:
            return replace(
                column_data, storage="text", may_be_unparsed=_may_be_unparsed_numbers(column_data)
            )
        return replace(column_data, storage="other")

    def get_native_column(self, j: int) -> Any:
        return self._series[j]

    def create_column(self, column_data: ColumnData) -> Any:
        label_types = set(map(type, column_data.labels))
        if column_data.value_type == "other" and label_types not in ({time}, {bytes}):
            # polars has no dtype for mixed types, nor for pandas' intervals and periods
            column_data = replace(column_data, labels=[str(label) for label in column_data.labels])
        if column_data.storage == "category" and column_data.value_type == "text":
            dtype = (
                pl.Enum([str(x) for x in column_data.categories])
                if column_data.ordered
                else pl.Categorical
            )
            return pl.Series(column_data.to_objects().tolist(), dtype=dtype)
        column_data = column_data.to_typed_array()
        if column_data.storage != "array":
            return _create_exact_series(column_data)
        series = _create_typed_series(column_data.values)
        if column_data.missing_mask.any():
            series = series.scatter(np.flatnonzero(column_data.missing_mask), None)
        return (
            series.dt.convert_time_zone(_to_polars_time_zone(column_data.time_zone))
            if column_data.time_zone
            else series
        )

    def cast_values(
        self, values: np.ndarray, dtype: Any, category_order: Sequence[Any] = ()
    ) -> Any:
        if values.dtype != object:
            series = _create_typed_series(values)
            return series if series.dtype == dtype else series.cast(dtype)
        return pl.Series(values.tolist(), dtype=dtype)

    def put_values(
        self, j: int, mask: np.ndarray, values: np.ndarray, category_order: Sequence[Any]
    ) -> Any:
        series = self._series[j]
        dtype = self.dtypes[j]
        if dtype in (pl.Enum, pl.Categorical):
            if not all(isinstance(value, str) for value in values):  # so nothing was observed
                return self.create_column(ColumnData.from_array(values))
            if dtype == pl.Enum:
                dtype = pl.Enum(add_categories(dtype.categories.to_list(), values, category_order))
            series = series.cast(pl.String)
        fill_values = self.cast_values(values, series.dtype)
        if dtype == pl.Object:  # polars cannot scatter these
            return series.clone().append(fill_values).gather(build_fill_indices(mask))
        series = series.clone().scatter(pl.Series(np.flatnonzero(mask)), fill_values)
        return series if series.dtype == dtype else series.cast(dtype)

    def take_rows(self, column: Any, row_indices: np.ndarray) -> Any:
        return column.gather(pl.Series(row_indices).replace(-1, None))

    def assemble_table(
        self, columns: Sequence[Any], names: Sequence[Hashable] | None = None
    ) -> Any:
        names = self.names if names is None else names
        return pl.DataFrame(dict(zip(map(str, names), columns, strict=True)))

    @cached_property
    def _series(self) -> list[Any]:
        return self.native.get_columns()


def _may_be_unparsed_numbers(column_data: ColumnData) -> bool:
    """Return whether `read_csv` may have inferred text only because the first rows were null."""
    if np.count_nonzero(column_data.missing_mask) < _SCHEMA_INFERENCE_ROW_COUNT:
        return False
    # after a shuffle those rows are elsewhere, and only a high cardinality still indicates numbers
    return (
        bool(column_data.missing_mask[:_SCHEMA_INFERENCE_ROW_COUNT].all())
        or len(column_data.labels) > MAX_RATING_SCALE_SIZE
    )


def _to_polars_time_zone(name: str) -> str:
    """Return polars' name for time zone `name`, or "UTC" for an offset it does not support."""
    if name[0] not in "+-":
        return name
    hours = int(name[:3])
    return f"Etc/GMT{-hours:+}" if name[3:] in ("", "00", ":00") and -12 <= hours <= 14 else "UTC"


def _create_exact_series(column_data: ColumnData) -> Any:
    """Create a series of `column_data`, as text if no other polars dtype is lossless."""
    values = column_data.to_objects().tolist()
    if column_data.value_type != "number":
        return pl.Series(values)
    is_integer = set(map(type, column_data.labels)) == {int}
    if not is_integer:
        values = [None if value is None else Decimal(str(value)) for value in values]
    observed_values = [Decimal(value) for value in values if value is not None]
    n_decimals = max(0, *(-int(value.as_tuple().exponent) for value in observed_values))
    if (
        max(1, *(value.adjusted() + 1 for value in observed_values)) + n_decimals
        <= _MAX_DIGIT_COUNT
    ):
        return pl.Series(
            values, dtype=pl.Int128 if is_integer else pl.Decimal(_MAX_DIGIT_COUNT, n_decimals)
        )
    return pl.Series([None if value is None else str(value) for value in values])


def _create_typed_series(values: np.ndarray) -> Any:
    if values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] == "s":
        values = values.astype(f"{values.dtype.kind}8[ms]")  # polars has no unit of seconds
    return pl.Series(values)
