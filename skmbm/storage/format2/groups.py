"""Conversions of the grouped layer."""

import numpy as np

from skmbm.storage.records import NOT_CONVERTIBLE, TYPE_KEY, Record


def convert_grouped_training_data(record: Record) -> Record:
    """Add the hashes of unknown labels, since format 2 stores none."""
    zeros = np.zeros(len(record["groups"]), np.uint64)
    levels = np.zeros((len(zeros), 0), np.uint64)
    hashes = {TYPE_KEY: "RowHashes", "groups": zeros, "rows": zeros, "levels": levels}
    return record | {"hashes": hashes}


def convert_grouped_model(record: Record) -> Record:
    """Request a refit: format 2 has no calibration of the stacked error.

    The layer learned only from its stored rows, and the row-level model is kept.
    """
    return NOT_CONVERTIBLE
