"""Conversion of value ranges."""

from skmbm.storage.records import Record


def convert_value_range(record: Record) -> Record:
    """Keep the distributions of format 2: continuous, and censored without a margin."""
    return record | {"is_integer": False, "is_binary": False, "soft_margin": 0.0}
