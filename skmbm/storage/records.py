"""Records: the stored form of skmbm's objects.

A record is a dict of an object's packed fields, with its unqualified class name under `TYPE_KEY`.
A class can therefore move between modules and reorder its fields without a migration.
"""

from collections.abc import Callable
from typing import Any

type Record = dict[str, Any]
type Conversion = Callable[[Record], Any]

TYPE_KEY = "__type__"
EXTRA_KEY = "__extra__"  # An estimator's attributes that skmbm does not declare, as a packed dict.

# A migration assigns this to an estimator's attribute to have the estimator refitted on loading.
NOT_CONVERTIBLE: Record = {TYPE_KEY: "not_convertible"}


def is_record(value: Any, type_name: str) -> bool:
    """Return whether `value` is a record of type `type_name`."""
    return type(value) is dict and value[TYPE_KEY] == type_name


def drop_fields(record: Record, *names: str) -> Record:
    """Return a copy of `record` without the fields in `names`."""
    return {name: value for name, value in record.items() if name not in names}


def make_dict_record(items: Any = ()) -> Record:
    """Return the record of a dict with the packed `(key, value)` pairs in `items`."""
    return {TYPE_KEY: "dict", "items": list(items)}


def map_records(packed: Any, convert: Conversion) -> Any:
    """Replace each record in `packed` by `convert(record)`, innermost first.

    `packed` is not modified. A record with several references is converted once and stays shared.
    """
    memo: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(visit, value))
        if type(value) is not dict:
            return value
        if id(value) not in memo:
            memo[id(value)] = convert({name: visit(field) for name, field in value.items()})
        return memo[id(value)]

    return visit(packed)


def apply_conversions(packed: Any, conversions: dict[str, Conversion]) -> Any:
    """Convert each record in `packed` whose type name is a key of `conversions`."""
    return map_records(packed, lambda record: conversions.get(record[TYPE_KEY], dict)(record))
