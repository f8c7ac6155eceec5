"""Conversions of the Parzen and latent class models. They keep scoring point densities."""

import numpy as np

from skmbm.storage.records import Record


def convert_kernel_space(record: Record) -> Record:
    """Add rounding steps of 0, since the record lacks the values to estimate them."""
    return record | {"rounding_steps": np.zeros(len(record["log_mask"]))}


def convert_column_partition(record: Record) -> Record:
    """Add rounding steps of 0, since the record lacks the values to estimate them."""
    return record | {"rounding_steps": np.zeros(len(record["measurement_columns"]))}


def convert_parzen_conditional(record: Record) -> Record:
    """Keep the tail of constant weight, which only a trend has."""
    return record | {"has_adaptive_tail": False}
