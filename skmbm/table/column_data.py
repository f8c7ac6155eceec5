"""The values of one column, independent of the data frame library that stored them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
from narwhals.dependencies import get_pandas

EXACT_INTEGER_LIMIT = 2**53  # float64 represents every integer below this exactly

ValueType = Literal["nothing", "number", "boolean", "datetime", "duration", "text", "other"]
StorageType = Literal["array", "object", "text", "category", "decimal", "integer", "other"]

VALUE_TYPE_BY_DTYPE_KIND: dict[str, ValueType] = {"b": "boolean", "M": "datetime", "m": "duration"}
_VALUE_TYPE_BY_CLASS: tuple[tuple[Any, ValueType], ...] = (
    (str, "text"),
    (bool, "boolean"),
    (Real | Decimal, "number"),
    (date, "datetime"),
    (timedelta, "duration"),
)


@dataclass(frozen=True)
class ColumnData:
    """The values and missing mask of one column.

    With storage "array", `values` holds numbers, booleans, datetime64 or timedelta64. With
    any other, it holds indices into `labels`, the distinct observed values; -1 is missing.
    """

    storage: StorageType
    values: np.ndarray
    missing_mask: np.ndarray
    labels: Sequence[Any] = ()
    ordered: bool = False
    categories: Any = None  # all categories of a categorical dtype, used or not
    time_zone: str | None = None  # datetime64 values with a time zone are in UTC
    precision_and_scale: tuple[int, int] = (0, 0)  # of decimal storage
    is_boxed: bool = False  # the table stores these floats as Python objects
    may_be_unparsed: bool = False  # a CSV reader had a known reason to read numbers as text

    @classmethod
    def from_array(
        cls,
        values: np.ndarray,
        missing_mask: np.ndarray | None = None,
        time_zone: str | None = None,
    ) -> ColumnData:
        """Read a 1-D array of any dtype; `missing_mask` adds to its NaN, NaT and None."""
        kind = values.dtype.kind
        if kind == "c":
            raise ValueError("Complex data not supported")
        if kind in "biufMm":
            values = np.ascontiguousarray(values)
            nan_mask = values != values
            return cls(
                "array",
                values,
                nan_mask if missing_mask is None else nan_mask | missing_mask,
                time_zone=time_zone,
            )
        if kind == "U":  # NumPy converts NaN to "nan" when a list mixes it with text
            missing_mask = (values == "nan") | (False if missing_mask is None else missing_mask)
        items = values.tolist()
        if kind == "O" and set(map(type, items)) - {type(None)} == {float}:
            column_data = cls.from_array(values.astype(np.float64), missing_mask)
            if column_data.value_type != "nothing":  # too many distinct values to list as labels
                return replace(column_data, is_boxed=True)
        try:
            code_by_value = {item: i for i, item in enumerate(dict.fromkeys(items))}
        except TypeError as error:
            raise TypeError(
                f"each argument must be a string, a number or a date ({error})"
            ) from None
        codes = np.fromiter(map(code_by_value.__getitem__, items), np.intp, len(items))
        if missing_mask is not None:
            codes[missing_mask] = -1
        return cls.from_codes("text" if kind in "UT" else "object", codes, list(code_by_value))

    @classmethod
    def from_codes(
        cls, storage: StorageType, codes: np.ndarray, labels: Any, **fields: Any
    ) -> ColumnData:
        """Read `codes` that index `labels`, with -1 for missing; unused labels are dropped."""
        codes = codes.astype(np.intp, copy=False)
        used_codes = np.flatnonzero(np.bincount(codes + 1)[1:]).tolist()
        label_by_code = {
            i: label for i in used_codes if (label := to_builtin_value(labels[i])) is not None
        }
        new_codes = np.full(len(labels) + 1, -1)
        new_codes[list(label_by_code)] = np.arange(len(label_by_code))
        codes = new_codes[codes]
        return cls(storage, codes, codes < 0, list(label_by_code.values()), **fields)

    @cached_property
    def value_type(self) -> ValueType:
        """The type of the observed values, independent of their dtype."""
        if self.storage != "array":
            return infer_value_type(self.labels)
        if self.missing_mask.all():
            return "nothing"
        return VALUE_TYPE_BY_DTYPE_KIND.get(self.values.dtype.kind, "number")

    @property
    def is_exact_in_float64(self) -> bool:
        """Whether these numbers convert to float64 without loss."""
        if self.storage == "array":
            return is_exact_in_float64(self.values[~self.missing_mask])
        return not any(
            isinstance(label, Decimal)
            or (isinstance(label, int) and abs(label) >= EXACT_INTEGER_LIMIT)
            for label in self.labels
        )

    @property
    def holds_integers(self) -> bool:
        """Whether these values are stored as integers."""
        if self.storage == "array":
            return self.values.dtype.kind in "iu"
        return self.storage == "integer" or set(map(type, self.labels)) == {int}

    def mask_markers(self, markers: Sequence[Any]) -> ColumnData:
        """Return this column with the values that equal one of `markers` masked as missing."""
        if not markers:
            return self
        if self.storage != "array":
            # a CSV reader leaves -999 as text in a column of text
            marker_spellings = {s for m in markers for s in (m, str(m), str(m).removesuffix(".0"))}
            labels = [
                None
                if (label.strip() if type(label) is str else label) in marker_spellings
                or label in marker_spellings
                else label
                for label in self.labels
            ]
            masked = ColumnData.from_codes(self.storage, self.values, labels)
            return replace(
                self,
                values=masked.values,
                missing_mask=masked.missing_mask,
                labels=masked.labels,
                may_be_unparsed=self.may_be_unparsed
                or any(isinstance(marker, str) for marker in markers),
            )
        missing_mask = self.missing_mask
        kind = self.values.dtype.kind
        for marker in markers:
            if kind in "biuf" and isinstance(marker, Real):
                missing_mask = missing_mask | (self.values == marker)
            elif kind == "M" and isinstance(marker, date):
                missing_mask = missing_mask | (
                    self.values
                    == ColumnData.from_array(to_object_array([marker])).to_typed_array().values
                )
        return replace(self, missing_mask=missing_mask)

    def to_codes(self) -> ColumnData:
        """Return this column as indices into a list of labels."""
        if self.storage != "array":
            return self
        observed_mask = ~self.missing_mask
        unique_values, observed_codes = np.unique(self.values[observed_mask], return_inverse=True)
        codes = np.full(len(observed_mask), -1)
        codes[observed_mask] = observed_codes
        return ColumnData(
            "object",
            codes,
            self.missing_mask,
            to_python_objects(unique_values, self.time_zone).tolist(),
        )

    def to_typed_array(self) -> ColumnData:
        """Return this column as a typed array, if one dtype can represent all its values."""
        if self.storage == "array":
            return self
        labels = to_label_array(self.labels)
        time_zone = None
        if self.value_type == "datetime":
            tz_aware_flags = {getattr(label, "tzinfo", None) is not None for label in self.labels}
            if len(tz_aware_flags) > 1:
                raise ValueError("some of its dates have a time zone and some have none")
            time_zone = "UTC" if True in tz_aware_flags else None
            if time_zone:
                labels = to_label_array([t.astimezone(UTC).replace(tzinfo=None) for t in labels])
            has_time_of_day = any(isinstance(label, datetime) for label in self.labels)
            labels = labels.astype("M8[us]" if has_time_of_day else "M8[D]")
        elif self.value_type == "duration":
            labels = labels.astype("m8[us]")
        elif labels.dtype == object:
            return self
        return ColumnData(
            "array", _take_labels(labels, self.values), self.missing_mask, time_zone=time_zone
        )

    def to_objects(self) -> np.ndarray:
        """Return a new array of Python values, with None for missing values."""
        if self.storage == "array":
            objects = _to_exact_objects(self.values, self.time_zone)
        else:
            objects = _take_labels(to_object_array(self.labels), self.values)
        objects[self.missing_mask] = None
        return objects


def to_builtin_value(value: Any) -> Any:
    """Convert a library's scalar `value` to a builtin, and any missing value to None."""
    if type(value) is str:
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        return to_python_objects(np.array([value]))[0]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, complex):
        raise ValueError("Complex data not supported")
    pandas = get_pandas()
    if pandas is not None:
        if value is pandas.NA:
            return None
        if isinstance(value, pandas.Timestamp):
            return value.to_pydatetime(warn=False)
        if isinstance(value, pandas.Timedelta):
            return value.to_pytimedelta()
    return None if value != value else value


def infer_value_type(values: Sequence[Any]) -> ValueType:
    """Return the value type common to all of the Python `values`."""
    value_types: set[ValueType] = {
        next(
            (
                value_type
                for base, value_type in _VALUE_TYPE_BY_CLASS
                if issubclass(value_class, base)
            ),
            "other",
        )
        for value_class in set(map(type, values))
    }
    if not value_types:
        return "nothing"
    return value_types.pop() if len(value_types) == 1 else "other"


def is_exact_in_float64(values: np.ndarray) -> bool:
    """Return whether float64 represents all of `values` exactly."""
    if values.dtype.kind not in "iu" or not values.size:
        return True
    return int(values.min()) > -EXACT_INTEGER_LIMIT and int(values.max()) < EXACT_INTEGER_LIMIT


def to_object_array(values: Sequence[Any]) -> np.ndarray:
    """Return `values` as a 1-D object array, even if they are tuples."""
    return np.fromiter(values, object, len(values))


def to_label_array(labels: Sequence[Any]) -> np.ndarray:
    """Return `labels` as a boolean or numeric array if that is lossless, else as objects."""
    if set(map(type, labels)) in ({bool}, {int}, {float}, {int, float}):
        typed_array = np.array(labels)
        if typed_array.tolist() == list(labels):
            return typed_array
    return to_object_array(labels)


def to_python_objects(values: np.ndarray, time_zone: str | None = None) -> np.ndarray:
    """Return `values` as a new array of Python objects."""
    kind = values.dtype.kind
    if kind in "Mm" and values.dtype != "M8[D]":
        values = values.astype(f"{kind}8[us]")  # finer units would become integers
    objects = values.astype(object)
    if kind == "M" and time_zone:
        return to_object_array([time and time.replace(tzinfo=UTC) for time in objects])
    return objects


def _to_exact_objects(values: np.ndarray, time_zone: str | None) -> np.ndarray:
    """Return `values` as Python objects, using a type that preserves any nanoseconds."""
    objects = to_python_objects(values, time_zone)
    if values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] == "ns":
        pandas = get_pandas()
        for row in np.flatnonzero((values.view(np.int64) % 1000 != 0) & ~np.isnat(values)):
            objects[row] = (
                pandas.Timestamp(values[row], tz=UTC) if time_zone and pandas else values[row]
            )
    return objects


def _take_labels(labels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return `labels[codes]`, with an arbitrary value where a code is -1."""
    return labels[codes] if len(labels) else np.zeros(len(codes), labels.dtype)
