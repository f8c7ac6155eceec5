"""Validation of the `shift` parameter of `sample_imputations`."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_series

from skmbm.estimators.parameters import get_column_index
from skmbm.imputation.shifts import SensitivityShift
from skmbm.table import Column, Schema
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.alignment import align_rows, convert_labelled_series
from skmbm.table.column import SECONDS_PER_DAY
from skmbm.table.standardization import TableScaler

_SECONDS_PER_UNIT = {"date": SECONDS_PER_DAY, "datetime": 1, "duration": 1}


def parse_shifts(
    shift: Any, table: TableAdapter, schema: Schema, scaling: TableScaler, bounds: np.ndarray
) -> dict[int, SensitivityShift]:
    """Return `shift` by column index, for the rows of `table` and the declared `bounds`."""
    shift = convert_labelled_series(shift, schema.names)
    if not isinstance(shift, Mapping | None):
        raise ValueError(f"shift must be a dict from a column to an amount, got {shift!r}.")
    shifts = {}
    for name, entry in (shift or {}).items():
        j = get_column_index("shift", name, schema)
        column = schema.columns[j]
        is_binary = column.is_integer and (scaling.data_min[j], scaling.data_max[j]) == (0, 1)
        categories = list(column.labels) or [0, 1] * is_binary
        try:
            shifts[j] = _parse_shift(column, categories, entry, table, bounds)
        except (TypeError, ValueError) as error:
            raise ValueError(f"In shift, for column {column.name!r}: {error}") from None
    return shifts


def _parse_shift(
    column: Column, categories: list[Any], entry: Any, table: TableAdapter, bounds: np.ndarray
) -> SensitivityShift:
    """Parse the `shift` `entry` of `column`; `categories` are the values with log odds."""
    if column.labels and is_pandas_series(entry) and entry.index.isin(categories).all():
        entry = entry.to_dict()
    if not isinstance(entry, Mapping):
        if column.labels:
            raise ValueError(
                f"it holds labels, so give a dict of log-odds shifts, "
                f"as in {{{categories[-1]!r}: 0.5}}."
            )
        return SensitivityShift(
            _parse_amounts(entry, table, _SECONDS_PER_UNIT.get(column.kind))[:, None], bounds
        )
    if not categories:
        raise ValueError("it holds numbers, so give an amount, or one for each row.")
    amounts = np.zeros((table.shape[0], max(len(entry), 1)))
    for category_index, (value, amount) in enumerate(entry.items()):
        if value not in categories:
            raise ValueError(f"it never held {value!r} in training.")
        amounts[:, category_index] = _parse_amounts(amount, table, None)
    codes = tuple(map(categories.index, entry)) or (0,)
    return SensitivityShift(amounts, bounds, codes, len(categories))


def _parse_amounts(entry: Any, table: TableAdapter, seconds_per_unit: int | None) -> np.ndarray:
    n_rows = table.shape[0]
    entry = align_rows(entry, table, strict=True)
    amounts = np.asarray(np.timedelta64(entry) if isinstance(entry, timedelta) else entry)
    if amounts.dtype.kind == "m" and seconds_per_unit:
        amounts = amounts / np.timedelta64(seconds_per_unit, "s")
    if amounts.dtype.kind in "mM" or amounts.shape not in ((), (n_rows,)):
        raise ValueError(
            f"an amount must be one number, or one for each of the {n_rows:,} rows, got "
            f"{amounts.dtype} of shape {amounts.shape}."
        )
    if not np.isfinite(amounts := amounts.astype(np.float64)).all():
        raise ValueError("amounts must be finite.")
    return np.broadcast_to(amounts, n_rows)
