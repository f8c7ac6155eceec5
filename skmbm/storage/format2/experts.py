"""Conversions of the experts."""

from skmbm.storage.records import Record


def convert_gaussian_expert(record: Record) -> Record:
    """Keep the maximum likelihood variances of format 2."""
    return record | {"variance_factor": 1.0}
