"""Migration of models stored by skmbm 0.1, which pickled its internal classes directly.

Such a pickle loads into the classes of `placeholders`. The objects are packed into records, and
each record is converted, innermost first. All class and field names in this package are those of
formats 1 and 2; `format2.upgrade` then applies later changes.
"""

from typing import Any

from skmbm.storage.fields import get_estimator_base
from skmbm.storage.format1 import blankets, densities, latent, networks, placeholders, tables
from skmbm.storage.packing import Packer
from skmbm.storage.records import TYPE_KEY, Conversion, Record, apply_conversions

_CONVERSIONS: dict[str, Conversion] = {
    **tables.CONVERSIONS,
    **blankets.CONVERSIONS,
    **densities.CONVERSIONS,
    **networks.CONVERSIONS,
    **latent.CONVERSIONS,
}


class _Format1Packer(Packer):
    """Uses the field names of format 1, even for an object that was loaded into a current class."""

    def get_fields(self, value: Any) -> dict[str, Any]:
        if isinstance(value, tuple):
            return dict(zip(placeholders.TUPLE_FIELDS[type(value).__name__], value, strict=True))
        return vars(value)


def upgrade(cls: type, state: dict[str, Any]) -> Record:
    """Convert the pickled attributes `state` of an estimator of class `cls` to format 2."""
    packer = _Format1Packer()
    record = {name: packer.pack(value) for name, value in state.items()}
    record = blankets.convert_bounds(record | {TYPE_KEY: get_estimator_base(cls).__name__})
    if "schema_" not in state:
        return record
    return {"notes_": []} | dict(apply_conversions(record, _CONVERSIONS))


def has_nested_model(state: dict[str, Any]) -> bool:
    """Return whether `state` has a `model_`, which is unpickled and refitted before its owner."""
    return "model_" in state
