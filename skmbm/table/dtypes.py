"""Serialisation of dtypes and scalars to builtin tuples, which load without their library."""

import re
from datetime import timedelta, tzinfo
from typing import Any

import numpy as np
from narwhals.dependencies import get_pandas, get_polars

from skmbm.table.column_data import to_builtin_value

SerializedValue = tuple[Any, ...]  # a tag, then builtins, labels and nested serialised values


def serialize_dtype(dtype: Any) -> SerializedValue:
    """Serialise a NumPy, pandas or polars `dtype`; `deserialize_dtype` is the inverse."""
    if isinstance(dtype, np.dtype):
        return "numpy", "T" if dtype.kind == "T" else dtype.str
    pl = get_polars()
    if pl is not None and isinstance(dtype, (pl.DataType, type(pl.DataType))):  # or a class
        return _serialize_polars_dtype(pl, dtype)
    pd = get_pandas()
    if isinstance(dtype, pd.CategoricalDtype):
        categories = tuple(map(to_builtin_value, dtype.categories.tolist()))
        return "category", categories, serialize_dtype(dtype.categories.dtype), bool(dtype.ordered)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "zoned", dtype.unit, get_time_zone_name(dtype.tz)
    if isinstance(dtype, pd.ArrowDtype):
        import pyarrow as pa

        return "arrow", pa.schema([("", dtype.pyarrow_dtype)]).serialize().to_pybytes()
    if isinstance(dtype, pd.StringDtype):
        return "pandas", f"string[{dtype.storage}]" if dtype.na_value is pd.NA else "str"
    return "pandas", str(dtype)


def deserialize_dtype(serialized: SerializedValue) -> Any:
    """Return the dtype that `serialize_dtype` serialised, importing its library."""
    tag, *fields = serialized
    if tag == "numpy":
        return np.dtype(fields[0])
    if tag == "polars":
        import polars as pl

        return getattr(pl, fields[0])(*fields[1])
    import pandas as pd

    if tag == "category":
        categories, dtype, ordered = fields
        index = pd.Index(list(categories), dtype=deserialize_dtype(dtype), tupleize_cols=False)
        return pd.CategoricalDtype(index, ordered)
    if tag == "zoned":
        return pd.DatetimeTZDtype(*fields)
    if tag == "arrow":
        import pyarrow as pa

        return pd.ArrowDtype(pa.ipc.read_schema(pa.py_buffer(fields[0])).types[0])
    return pd.Series(dtype=fields[0]).dtype  # pandas 2 maps "str" to object


def serialize_scalar(value: Any) -> SerializedValue | None:
    """Serialise `value` if it is a pandas scalar, and return None otherwise."""
    pd = get_pandas()
    if pd is None:
        return None
    if isinstance(value, pd.Interval):
        endpoints = (
            serialize_scalar(endpoint) or to_builtin_value(endpoint)
            for endpoint in (value.left, value.right)
        )
        return "Interval", str(value), *endpoints, value.closed
    if isinstance(value, pd.Period):
        return "Period", str(value), value.ordinal, value.freqstr
    if isinstance(value, pd.Timestamp):
        time_zone = value.tz and get_time_zone_name(value.tz)
        return (
            "Timestamp",
            to_builtin_value(value),
            int(value.asm8.view("i8")),
            value.unit,
            time_zone,
        )
    if isinstance(value, pd.Timedelta):
        return "Timedelta", to_builtin_value(value), int(value.asm8.view("i8")), value.unit
    if value is pd.NA or value is pd.NaT:
        return "NA" if value is pd.NA else "NaT", None
    return None


def deserialize_scalar(serialized: SerializedValue) -> Any:
    """Return the scalar that `serialize_scalar` serialised or, without pandas, a builtin."""
    kind, builtin, *fields = serialized
    try:
        import pandas as pd
    except ImportError:
        return builtin
    if kind == "Interval":
        left, right = (deserialize_scalar(e) if isinstance(e, tuple) else e for e in fields[:2])
        return pd.Interval(left, right, fields[2])
    if kind == "Period":
        return pd.Period(ordinal=fields[0], freq=fields[1])
    if kind == "Timestamp":
        time = pd.Timestamp(np.datetime64(fields[0], fields[1]))
        return time.tz_localize("UTC").tz_convert(fields[2]) if fields[2] else time
    if kind == "Timedelta":
        return pd.Timedelta(np.timedelta64(fields[0], fields[1]))
    return getattr(pd, kind)


def get_time_zone_name(time_zone: tzinfo) -> str:
    """Return the name of `time_zone`, such as "Europe/Oslo" or "+05:30", or else "UTC"."""
    # zoneinfo has `key`, and pytz has `zone`.
    if name := getattr(time_zone, "key", None) or getattr(time_zone, "zone", None):
        return str(name)
    if path := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?([A-Z].*)'\)", repr(time_zone)):  # dateutil
        return path[1]
    minutes = (time_zone.utcoffset(None) or timedelta()) // timedelta(minutes=1)
    sign = "-" if minutes < 0 else "+"
    return f"{sign}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"


def _serialize_polars_dtype(pl: Any, dtype: Any) -> SerializedValue:
    # nested dtypes occur only in passthrough columns
    dtype = pl.Null() if dtype.is_nested() else dtype
    names = ("time_unit", "time_zone", "precision", "scale")
    arguments = tuple(getattr(dtype, name) for name in names if hasattr(dtype, name))
    if dtype == pl.Enum:
        arguments = (dtype.categories.to_list(),)
    return "polars", dtype.base_type().__name__, arguments
