"""Conversions of the schema's classes."""

from skmbm.storage.records import Record


def convert_column(record: Record) -> Record:
    """Add `date_format`. Format 2 read ISO 8601 text as labels, and its models still do."""
    return record | {"date_format": ""}
