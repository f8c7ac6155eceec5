"""Migration of records of format 2, written by skmbm 0.2 or by `format1.upgrade`."""

from skmbm.storage.fields import find_class, get_parameter_defaults
from skmbm.storage.format2 import layout
from skmbm.storage.format2.conversions import CONVERSIONS
from skmbm.storage.format2.renames import CLASS_RENAMES, FIELD_RENAMES
from skmbm.storage.packing import Packer
from skmbm.storage.records import (
    EXTRA_KEY,
    TYPE_KEY,
    Record,
    apply_conversions,
    drop_fields,
    make_dict_record,
    map_records,
)


def upgrade(record: Record) -> Record:
    """Convert an estimator's `record` from format 2 to format 3."""
    record = map_records(record, _normalize_record)
    record = map_records(record, _rename_record)
    record = apply_conversions(record, CONVERSIONS)
    return dict(map_records(record, _add_new_parameters))


def has_all_training_rows(record: Record) -> bool:
    """Return whether an estimator's `record` holds all the rows that its refittable state used.

    A blanket model and its grouped layer learn only from the rows that they store, and a wrapped
    estimator is never refitted. A predictor's learners for `recipe.targets` use every row.
    """
    if "predictor_" not in record:
        return True
    table_model = record["model_"]["core_"]["value"]
    is_sample = any(note.startswith(layout.SAMPLE_NOTE_PREFIX) for note in table_model["notes"])
    return not (is_sample and table_model["blanket"]["recipe"]["targets"])


def _get_class_hierarchy(type_name: str) -> tuple[str, ...]:
    return (*layout.BASE_CLASSES.get(type_name, ()), type_name)


def _normalize_record(record: Record) -> Record:
    """Unwrap "cache" records, add absent fields, and move undeclared attributes to `EXTRA_KEY`."""
    type_name = record[TYPE_KEY]
    if type_name == "cache":
        return record["value"]  # type: ignore[no-any-return, unused-ignore]
    if type_name not in layout.ESTIMATOR_FIELDS:
        return layout.FIELD_DEFAULTS.get(type_name, {}) | record
    declared = {TYPE_KEY}
    for class_name in _get_class_hierarchy(type_name):
        declared.update(layout.ESTIMATOR_FIELDS.get(class_name, "").split())
    record = drop_fields(record, *layout.DROPPED_FIELDS.get(type_name, ()))
    extra = drop_fields(record, *declared)
    return drop_fields(record, *extra) | {EXTRA_KEY: make_dict_record(extra.items())}


def _rename_record(record: Record) -> Record:
    type_name = record[TYPE_KEY]
    new_names: dict[str, str] = {}
    for class_name in _get_class_hierarchy(type_name):
        new_names |= FIELD_RENAMES.get(class_name, {})
    renamed = {new_names.get(name, name): value for name, value in record.items()}
    return renamed | {TYPE_KEY: CLASS_RENAMES.get(type_name, type_name)}


def _add_new_parameters(record: Record) -> Record:
    """Give an estimator's `record` the defaults of parameters added since it was stored."""
    if EXTRA_KEY not in record:
        return record
    defaults = get_parameter_defaults(find_class(record[TYPE_KEY]))
    packer = Packer()
    return {name: packer.pack(default) for name, default in defaults.items()} | record
