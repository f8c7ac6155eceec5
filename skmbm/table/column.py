"""The metadata of one training column, and the encoding and decoding of its values."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from datetime import date, datetime
from functools import cached_property
from typing import Any, Literal

import numpy as np

from skmbm._runtime.warning import warn_caller
from skmbm.table import text
from skmbm.table.column_data import (
    ColumnData,
    infer_value_type,
    to_builtin_value,
    to_label_array,
    to_object_array,
)
from skmbm.table.iso_dates import infer_date_format, is_iso_date, parse_iso_dates
from skmbm.table.labels import select_labels

SECONDS_PER_DAY = 86_400

ColumnKind = Literal["number", "label", "date", "datetime", "duration"]
_VALUE_TYPES_BY_KIND = {
    "number": ("number", "boolean"),
    "date": ("datetime",),
    "datetime": ("datetime",),
    "duration": ("duration",),
}
_PLURAL_NAMES = {
    "number": "numbers",
    "boolean": "booleans",
    "date": "dates",
    "datetime": "dates",
    "duration": "durations",
    "text": "text",
    "other": "other values",
}


def get_field_values(instance: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `instance`: its state without cached properties."""
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


@dataclass(frozen=True)
class Column:
    """One column of a schema.

    Attributes
    ----------
    name : hashable
        The table's name for the column, or its index.
    kind : {"number", "label", "date", "datetime", "duration"}
        Dates are encoded as days since 1970, datetimes as seconds since 1970 (UTC if they
        have a time zone) and durations as seconds.
    labels : tuple
        The observed labels, sorted or in declared order. A label's code is its index.
    ordered : bool
        Whether the labels have a declared order.
    is_integer : bool
        Whether the column is encoded as numbers, all of them integers in training.
    is_identifier : bool
        Whether the column is text with mostly unique values. Its labels are the repeated
        values, and None for all the others.
    is_empty : bool
        Whether no value was observed in training.
    has_time_zone : bool
        Whether its datetimes have a time zone.
    missing_markers : tuple
        The values treated as missing, besides NaN, None, NA, NaT and null.
    n_private : int
        The number of trailing labels that identify individuals, and are never imputed.
    is_never_imputed : bool
        Whether its missing values always stay missing.
    passthrough : bool
        Whether the user requested that the column be returned unchanged.
    date_format : str
        The spelling of dates that were ISO 8601 text in training; see `iso_dates`.
    """

    name: Hashable
    kind: ColumnKind = "number"
    labels: tuple[Any, ...] = ()
    ordered: bool = False
    is_integer: bool = False
    is_identifier: bool = False
    is_empty: bool = False
    has_time_zone: bool = False
    missing_markers: tuple[Any, ...] = ()
    n_private: int = 0
    is_never_imputed: bool = False
    passthrough: bool = False
    date_format: str = ""

    __getstate__ = get_field_values

    @classmethod
    def from_data(
        cls, name: Hashable, column_data: ColumnData, is_declared: bool, quiet: bool = False
    ) -> Column:
        """Infer a column from `column_data`; `is_declared` means declared as categorical."""
        value_type = column_data.value_type
        if value_type == "nothing":
            return cls(name, is_empty=True)
        is_categorical = is_declared or column_data.storage == "category" or value_type == "boolean"
        dates = None if is_categorical else parse_iso_dates(column_data)
        if dates and (date_format := infer_date_format(column_data)):
            return replace(cls.from_data(name, dates, False), date_format=date_format)
        if is_categorical or (
            value_type in ("text", "other") and not _is_unparsed_numeric(column_data)
        ):
            messages = [] if is_categorical else _check_text_labels(name, column_data)
            column = cls._from_labels(name, column_data, is_declared)
            messages += text.format_label_warnings(column.public_labels)
            for message in [] if quiet else messages:
                warn_caller(f"Column {name!r}: {message}.")
            return column
        if value_type == "datetime":
            column_data = column_data.to_typed_array()
            times = column_data.values[~column_data.missing_mask]
            has_time_of_day = (
                column_data.time_zone is not None or (times != times.astype("M8[D]")).any()
            )
            column = cls(
                name,
                "datetime" if has_time_of_day else "date",
                has_time_zone=column_data.time_zone is not None,
            )
        else:
            column = cls(name, "duration" if value_type == "duration" else "number")
        numbers = column.encode(column_data)
        return replace(column, is_integer=not (np.floor(numbers) < numbers).any())

    @classmethod
    def _from_labels(cls, name: Hashable, column_data: ColumnData, is_declared: bool) -> Column:
        column_data = column_data.to_codes()
        _check_no_infinite_labels(column_data)
        labels, n_private = select_labels(column_data, is_declared)
        is_identifier = n_private is not None
        return cls(
            name,
            "label",
            labels,
            column_data.ordered,
            is_identifier=is_identifier,
            n_private=n_private or 0,
        )

    def encode(self, column_data: ColumnData) -> np.ndarray:
        """Return `column_data` as new float64 numbers or codes, with NaN if missing or unseen."""
        if self.labels == (None,):
            return np.where(column_data.missing_mask, np.nan, 0.0)
        if self.kind == "label":
            return self._encode_labels(column_data.to_codes())
        if self.is_date:
            column_data = parse_iso_dates(column_data) or column_data
        if column_data.value_type == "nothing" or (
            self.is_empty and not self.accepts_data(column_data)
        ):
            return np.full(len(column_data.missing_mask), np.nan)
        if not self.accepts_data(column_data):
            raise ValueError(_format_type_mismatch(column_data, self.kind))
        if self.kind != "number":
            numbers = self._encode_times(column_data.to_typed_array())
        elif column_data.storage == "array":
            numbers = column_data.values.astype(np.float64)
        else:
            numbers = np.array([float(label) for label in column_data.labels])[column_data.values]
        numbers[column_data.missing_mask] = np.nan
        _check_no_infinity(numbers)
        return numbers

    @property
    def is_date(self) -> bool:
        """Whether the column holds dates or datetimes."""
        return self.kind in ("date", "datetime")

    @property
    def public_labels(self) -> tuple[Any, ...]:
        """The labels that may be imputed."""
        return self.labels[: len(self.labels) - self.n_private]

    def get_suppressed_mask(self, encoded: np.ndarray) -> np.ndarray:
        """Return a mask of the `encoded` predictions that must not be output as imputations."""
        if self.n_private and not self.is_never_imputed:
            return encoded >= len(self.public_labels)
        return np.full(encoded.shape, self.is_never_imputed)

    def accepts_data(self, column_data: ColumnData) -> bool:
        """Return whether the observed values of `column_data` have this column's type."""
        if self.is_empty:
            return column_data.value_type in ("nothing", "number")
        return column_data.value_type in ("nothing", *_VALUE_TYPES_BY_KIND[self.kind]) or (
            self.kind == "number" and _has_only_numeric_labels(column_data)
        )

    def encode_value(self, value: Any) -> float:
        """Encode one value from the user: a label, a bound or a shift.

        Parameters
        ----------
        value : scalar
            A label seen in training, a number, a date or a duration. A column of dates takes a
            duration as a shift. Plain numbers are taken to be in the column's encoded unit.

        Returns
        -------
        float
            The encoded value. Infinite and missing values pass through.
        """
        value = to_builtin_value(value)
        if value is None:
            return np.nan
        with prefix_column_errors(self.name):
            column_data = ColumnData.from_array(to_object_array([value]))
            if self.kind == "label":
                code = float(self.encode(column_data)[0])
                if np.isnan(code):
                    raise ValueError(
                        f"{value!r} is not among its labels, {format_first_values(self.labels)}"
                    )
                return code
            if column_data.value_type == "number":
                return float(value)
            if column_data.value_type == "duration" and self.kind != "number":
                return float(
                    _to_seconds(column_data.to_typed_array().values)[0] / self._seconds_per_unit
                )
            return float(self.encode(column_data)[0])

    def decode(self, values: Any) -> np.ndarray:
        """Convert codes to labels, and numbers to dates or durations.

        Parameters
        ----------
        values : array-like of any shape
            Entries of this column of an encoded matrix.

        Returns
        -------
        ndarray of the same shape
            Labels (None for NaN), datetime64 (UTC if the column has a time zone), timedelta64, or
            the numbers unchanged.
        """
        values = np.asarray(values)
        if self.kind == "number":
            return values
        missing_mask = np.isnan(values)
        if self.kind == "label":
            codes = np.where(missing_mask, 0, np.rint(values)).astype(np.intp)
            labels = self._label_array[codes.ravel()].reshape(codes.shape)
            return np.where(missing_mask, np.array(None), labels) if missing_mask.any() else labels
        dtype = {"date": "M8[D]", "datetime": "M8[us]", "duration": "m8[us]"}[self.kind]
        ticks = np.rint(values.astype(np.float64) * (1 if self.kind == "date" else 1e6))
        ticks = np.where(missing_mask, 0, np.clip(ticks, -9e18, 9e18)).astype(np.int64)
        return np.where(missing_mask, np.array("NaT", dtype), ticks.astype(dtype))

    def get_label_array(self) -> np.ndarray:
        """Return the labels as an array, in the order of their codes."""
        return self._label_array.copy()

    def _encode_labels(self, column_data: ColumnData) -> np.ndarray:
        codes = np.array(
            [
                *(self._code_by_label.get(_to_lookup_key(x), np.nan) for x in column_data.labels),
                np.nan,
            ]
        )
        _check_no_infinite_labels(column_data)
        for index in np.flatnonzero(np.isnan(codes[:-1])).tolist():
            codes[index] = self._encode_label_variant(column_data.labels[index])
        if column_data.labels and np.isnan(codes).all() and not self.is_identifier:
            # "1" instead of 1 would otherwise be accepted as a column of unseen labels
            value_type = column_data.value_type
            training_type = infer_value_type(self.labels)
            if (
                value_type != training_type
                and "text" in (value_type, training_type)
                and training_type != "other"
            ):
                raise ValueError(_format_type_mismatch(column_data, training_type))
        return codes[column_data.values]

    def _encode_label_variant(self, label: Any) -> float:
        """Return the code of a `label` that training spelled differently, or did not store."""
        case_variants = self._labels_by_normal_form.get(text.normalize_case(label), [])
        if whitespace_variants := [
            variant
            for variant in case_variants
            if text.normalize_whitespace(variant) == text.normalize_whitespace(label)
        ]:
            return self._code_by_label[whitespace_variants[0]]
        if self.is_identifier and not set(case_variants).intersection(self.public_labels):
            return self._code_by_label.get(None, np.nan)
        if case_variants and not self.passthrough:
            outcome = (
                f"read as {case_variants[0]!r}" if len(case_variants) == 1 else "treated as unknown"
            )
            warn_caller(
                f"Column {self.name!r}: {label!r} differs only in case from "
                f"{format_first_values(case_variants)} in training, and is {outcome}."
            )
        return self._code_by_label[case_variants[0]] if len(case_variants) == 1 else np.nan

    def _encode_times(self, column_data: ColumnData) -> np.ndarray:
        if (column_data.time_zone is not None) != self.has_time_zone:
            query_phrase, training_phrase = ("no", "one") if self.has_time_zone else ("a", "none")
            raise ValueError(
                f"it has {query_phrase} time zone, but had {training_phrase} in training"
            )
        return _to_seconds(column_data.values) / self._seconds_per_unit

    @property
    def _seconds_per_unit(self) -> int:
        return SECONDS_PER_DAY if self.kind == "date" else 1

    @cached_property
    def _code_by_label(self) -> dict[Any, float]:
        return {_to_lookup_key(label): float(code) for code, label in enumerate(self.labels)}

    @cached_property
    def _labels_by_normal_form(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for label in self.labels:
            if type(label) is str:
                spellings.setdefault(text.normalize_case(label), []).append(label)
        return spellings

    @cached_property
    def _label_array(self) -> np.ndarray:
        return to_label_array(self.labels)


@contextmanager
def prefix_column_errors(name: Hashable) -> Iterator[None]:
    """Prefix the message of any TypeError or ValueError with the column `name`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"Column {name!r}: {error}.").with_traceback(error.__traceback__) from None


def _is_unparsed_numeric(column_data: ColumnData) -> bool:
    return (
        column_data.may_be_unparsed
        and _has_only_numeric_labels(column_data)
        and not text.has_digit_codes(column_data.labels)
    )


def _check_text_labels(name: Hashable, column_data: ColumnData) -> list[str]:
    """Raise ValueError for numbers stored as text; return a warning for dates or codes."""
    labels = column_data.labels
    if message := text.format_unparsed_date_warning(labels):
        invalid_labels = [label for label in labels if not is_iso_date(label)]
        if 0 < 2 * len(invalid_labels) < len(labels):
            message = (
                f"it holds dates or times that were read as text, because of "
                f"{format_first_values(invalid_labels, 3)}. Correct those values, list them in "
                "missing_values, or parse the column with pandas.to_datetime"
            )
        return [message]
    counts = np.bincount(column_data.values[~column_data.missing_mask], minlength=len(labels))
    return text.check_unparsed_numbers(name, labels, counts)


def _has_only_numeric_labels(column_data: ColumnData) -> bool:
    return column_data.storage != "array" and all(map(text.is_number, column_data.labels))


def _to_lookup_key(label: Any) -> Any:
    """Convert a date `label` to midnight of that day, since pandas has no dtype for dates."""
    return datetime(label.year, label.month, label.day) if type(label) is date else label


def _to_seconds(times: np.ndarray) -> np.ndarray:
    """Convert `times` to float seconds, with a result that is independent of their unit."""
    integer_seconds = times.astype(f"{times.dtype.kind}8[s]")
    return integer_seconds.astype(np.int64) + (times - integer_seconds) / np.timedelta64(1, "s")


def _check_no_infinity(numbers: np.ndarray) -> None:
    if np.isinf(numbers).any():
        raise ValueError("it contains infinity. Replace infinite values, with NaN if unknown")


def _check_no_infinite_labels(column_data: ColumnData) -> None:
    if column_data.value_type == "number":
        _check_no_infinity(np.array(column_data.labels, float))


def _format_type_mismatch(column_data: ColumnData, training_type: str) -> str:
    labels = column_data.to_codes().labels
    invalid_labels = [
        x
        for x in labels
        if infer_value_type([x]) not in _VALUE_TYPES_BY_KIND.get(training_type, ())
    ] or labels
    example = next(
        (x for x in invalid_labels if not (text.is_number(x) or is_iso_date(x))), invalid_labels[0]
    )
    actual_type = _PLURAL_NAMES[infer_value_type([example])]
    expected_type = _PLURAL_NAMES[training_type]
    return f"it holds {actual_type} such as {example!r}, but held {expected_type} in training"


def format_first_values(values: Sequence[Any], max_count: int = 10) -> str:
    """Format the first `max_count` of `values` for a message."""
    return ", ".join(map(repr, values[:max_count])) + (", ..." if len(values) > max_count else "")
