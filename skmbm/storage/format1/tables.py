"""Schemas of format 1, which held dtype objects and one missing-value marker for all inputs."""

from skmbm.storage.packing import Packer, Unpacker
from skmbm.storage.records import TYPE_KEY, Conversion, Record, drop_fields
from skmbm.table.dtypes import serialize_dtype


def _convert_column(record: Record) -> Record:
    record = drop_fields(record, "_codes", "_label_array")  # Values of cached properties.
    record |= {"markers": (), "n_private": 0, "kept_empty": False, "passthrough": False}
    if record["identifier"]:  # Its one stored label must no longer be used to impute.
        record |= {"labels": (None,), "n_private": 1}
    return record


def _convert_schema(record: Record) -> Record:
    dtypes = Unpacker().unpack(record["dtypes"])
    marker = record["marker"]
    n_marked = 0 if marker is None else len(record["columns"]) - record["n_unmarked"]
    columns = tuple(
        column
        | {
            "markers": (marker,) if index < n_marked else (),
            "kept_empty": column["empty"] and not _is_numeric_dtype(dtype, record["library"]),
        }
        for index, (column, dtype) in enumerate(zip(record["columns"], dtypes, strict=True))
    )
    return {
        TYPE_KEY: "Schema",
        "columns": columns,
        "library": record["library"],
        "dtypes": Packer().pack(tuple(map(serialize_dtype, dtypes))),
        "notes": (),
    }


def _is_numeric_dtype(dtype: object, library: str) -> bool:
    name = str(dtype).lower()
    is_numeric = name.startswith(("float", "double", "int", "uint", "decimal"))
    return is_numeric or (library == "numpy" and name == "object")


CONVERSIONS: dict[str, Conversion] = {"Column": _convert_column, "Schema": _convert_schema}
