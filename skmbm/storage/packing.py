"""Conversion of skmbm's objects to and from records, builtins and arrays.

Third-party objects, such as a user's estimator or function, are passed through unchanged.
"""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import narwhals.dependencies as frames
import numpy as np

from skmbm.storage.fields import (
    check_estimator_fields,
    check_object_fields,
    find_class,
    get_estimator_attributes,
    get_estimator_base,
    get_parameter_defaults,
    is_skmbm_class,
)
from skmbm.storage.records import (
    EXTRA_KEY,
    NOT_CONVERTIBLE,
    TYPE_KEY,
    Record,
    drop_fields,
    is_record,
    make_dict_record,
)
from skmbm.table.dtypes import deserialize_scalar, serialize_scalar

_TEXT_PARSERS: dict[str, Callable[[str], object]] = {
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "Decimal": Decimal,
    "dtype": np.dtype,
}


class Packer:
    """Converts values to their stored form, preserving shared references between calls.

    With `keep_series`, the series and indices of data frame libraries are passed through.
    """

    def __init__(self, keep_series: bool = False) -> None:
        self._keep_series = keep_series
        # Holding each original prevents the reuse of its id.
        self._memo: dict[int, tuple[object, Any]] = {}

    def pack(self, value: Any) -> Any:
        """Return the stored form of `value`."""
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        if id(value) not in self._memo:
            self._memo[id(value)] = value, self._pack_uncached(value)
        return self._memo[id(value)][1]

    def pack_estimator(self, estimator: Any) -> Record:
        """Return the record of `estimator`, with its undeclared attributes under `EXTRA_KEY`."""
        cls = type(estimator)
        declared = set(get_parameter_defaults(cls)).union(*get_estimator_attributes(cls))
        record: Record = {TYPE_KEY: get_estimator_base(cls).__name__}
        extra_items = []
        for name, value in self.get_fields(estimator).items():
            if name not in declared:
                extra_items.append((name, value))
            elif name == "model_":  # Nested, so that it shares objects with `predictor_`.
                record[name] = self.pack_estimator(value)
            else:
                record[name] = self.pack(value)
        extra_packer = Packer(keep_series=True)  # A subclass needs its attributes as they were.
        extra_packer._memo = self._memo
        extra_record = make_dict_record(
            (name, extra_packer.pack(value)) for name, value in extra_items
        )
        return record | {EXTRA_KEY: extra_record}

    def get_fields(self, value: Any) -> dict[str, Any]:
        """Return the fields of the skmbm object `value`, without its cached properties."""
        if isinstance(value, tuple):
            return value._asdict()  # type: ignore[attr-defined, no-any-return, unused-ignore]
        return {
            name: field
            for name, field in vars(value).items()
            if not isinstance(getattr(type(value), name, None), cached_property)
        }

    def _pack_uncached(self, value: Any) -> Any:
        cls = type(value)
        if is_skmbm_class(cls) and not hasattr(cls, "get_params"):
            fields = {name: self.pack(field) for name, field in self.get_fields(value).items()}
            return {TYPE_KEY: cls.__name__} | fields
        if cls in (list, tuple, set):
            return cls(map(self.pack, value))
        if cls is dict:  # Keys can be column names of any type, so they are packed too.
            return make_dict_record((self.pack(k), self.pack(v)) for k, v in value.items())
        if isinstance(value, np.ndarray) and value.dtype == object:
            items = self.pack(value.ravel().tolist())
            return {TYPE_KEY: "objects", "shape": value.shape, "items": items}
        if isinstance(value, np.memmap):
            return np.asarray(value)
        if isinstance(value, np.generic):
            return {TYPE_KEY: "scalar", "array": np.asarray(value)}
        return self._pack_third_party(value)

    def _pack_third_party(self, value: Any) -> Any:
        """Replace `value` if loading it would need a data frame library or skops' `trusted`."""
        pandas = frames.get_pandas()
        if pandas is not None and (value is pandas.NA or value is pandas.NaT):
            return None
        if (description := serialize_scalar(value)) is not None:
            return {TYPE_KEY: "pandas", "value": self.pack(description)}
        is_series = frames.is_pandas_series(value) or frames.is_polars_series(value)
        if is_series or frames.is_pandas_index(value):
            if self._keep_series:
                return value
            items = self.pack(value.to_list())
            if frames.is_pandas_series(value):  # A parameter is matched by these labels.
                return {TYPE_KEY: "series", "items": items, "index": self.pack(value.index)}
            return items
        for cls in datetime, date, time:
            if isinstance(value, cls):
                return {TYPE_KEY: cls.__name__, "text": cls.isoformat(value)}  # type: ignore[arg-type]
        if isinstance(value, timedelta):
            return {TYPE_KEY: "timedelta", "parts": (value.days, value.seconds, value.microseconds)}
        if isinstance(value, Decimal):
            return {TYPE_KEY: "Decimal", "text": str(value)}
        if isinstance(value, np.dtype) and value.kind != "T":
            return {TYPE_KEY: "dtype", "text": value.str}
        return value


class Unpacker:
    """Inverts `Packer` and validates field names. It calls no constructor but a named tuple's.

    Attributes
    ----------
    needs_refit : bool
        Whether an estimator had a `NOT_CONVERTIBLE` attribute, which was omitted.
    """

    def __init__(self) -> None:
        self.needs_refit = False
        self._memo: dict[int, Any] = {}

    def unpack(self, packed: Any) -> Any:
        """Return the value whose stored form is `packed`."""
        if type(packed) in (list, tuple, set):
            return type(packed)(map(self.unpack, packed))
        if isinstance(packed, np.memmap):
            return np.asarray(packed)  # Still memory-mapped, but results are plain ndarrays.
        if type(packed) is not dict:
            return packed
        if id(packed) not in self._memo:
            self._memo[id(packed)] = self._unpack_record(packed)
        return self._memo[id(packed)]

    def unpack_estimator(self, cls: type, record: Record) -> dict[str, Any]:
        """Return the attributes of the estimator of class `cls` that `record` describes."""
        fields = drop_fields(record, TYPE_KEY, EXTRA_KEY)
        check_estimator_fields(cls, fields)
        marker = NOT_CONVERTIBLE[TYPE_KEY]
        if omitted := [name for name, field in fields.items() if is_record(field, marker)]:
            self.needs_refit = True
            if omitted != ["_grouped"]:  # Only the grouped layer can be refitted without `core_`.
                omitted.append("core_")
            fields = drop_fields(fields, *omitted)
        attributes = {name: self.unpack(field) for name, field in fields.items()}
        return dict(self.unpack(record[EXTRA_KEY])) | attributes

    def _unpack_record(self, record: Record) -> Any:
        match type_name := record[TYPE_KEY]:
            case "dict":
                return dict(self.unpack(record["items"]))
            case "objects":
                items = self.unpack(record["items"])
                return np.fromiter(items, object, len(items)).reshape(record["shape"])
            case "series":
                return _create_series(self.unpack(record["items"]), self.unpack(record["index"]))
            case "scalar":
                return np.array(record["array"])[()]
            case "pandas":
                return deserialize_scalar(self.unpack(record["value"]))
            case "timedelta":
                return timedelta(*record["parts"])
        if type_name in _TEXT_PARSERS:
            return _TEXT_PARSERS[type_name](record["text"])
        cls: Any = find_class(type_name)
        if hasattr(cls, "get_params"):
            fields = self.unpack_estimator(cls, record)
        else:
            fields = drop_fields(record, TYPE_KEY)
            check_object_fields(cls, fields)
            fields = {name: self.unpack(field) for name, field in fields.items()}
        if issubclass(cls, tuple):
            return cls(**fields)
        value = object.__new__(cls)
        vars(value).update(fields)
        return value


def _create_series(items: list[Any], index: list[Any]) -> Any:
    """Return a pandas Series or, without pandas, a list or a dict by label."""
    try:
        import pandas as pd
    except ImportError:
        return items if index == list(range(len(index))) else dict(zip(index, items, strict=True))
    return pd.Series(items, index)
