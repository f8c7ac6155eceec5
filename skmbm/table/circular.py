"""Circular columns, which the models see cut open opposite their mean direction."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from skmbm._runtime.validation import check_number
from skmbm.table.schema import Schema


class CircularColumn(NamedTuple):
    """A column whose values are equivalent modulo `period`."""

    column: int
    period: float
    model_start: float  # the models' values are in [model_start, model_start + period)
    output_start: float  # imputed values are in [output_start, output_start + period)
    is_integer: bool


def fit_circular_columns(periodic: Any, schema: Schema, X: np.ndarray) -> list[CircularColumn]:
    """Validate the parameter `periodic`, and choose each column's cut from the encoded `X`."""
    if not isinstance(periodic, Mapping | None):
        raise ValueError(
            "periodic must be a dict from a column to its period, as in {'wind': 360}, "
            f"got {periodic!r}."
        )
    circular_columns = []
    for name, value in (periodic or {}).items():
        try:
            j = schema.get_column_index(name)
        except ValueError as error:
            raise ValueError(f"In periodic: {error}") from None
        period = check_number(f"periodic[{name!r}]", value, 0, strict=True)
        column = schema.columns[j]
        if column.kind != "number" or column.passthrough or column.is_empty:
            raise ValueError(f"In periodic: column {column.name!r} must hold modelled numbers.")
        values = X[~np.isnan(X[:, j]), j]
        direction = np.angle(np.exp(2j * np.pi * values / period).sum()) / (2 * np.pi) * period
        starts = [s for s in (0, -period / 2) if s <= values.min() and values.max() <= s + period]
        output_start = starts[0] if starts else values.min()
        if column.is_integer and values.min() == 1 and values.max() == period:  # such as months
            output_start = 1
        center = wrap_values(direction, output_start, period)
        circular_columns.append(
            CircularColumn(
                j,
                period,
                float(center - period / 2),
                float(output_start),
                column.is_integer and period.is_integer(),
            )
        )
    return circular_columns


def wrap_values(values: np.ndarray, start: np.ndarray | float, period: float) -> np.ndarray:
    """Shift `values` by whole periods into [`start`, `start` + `period`)."""
    return np.asarray(values - period * np.floor((values - start) / period))


def wrap_model_inputs(circular_columns: Sequence[CircularColumn], X: np.ndarray) -> np.ndarray:
    """Move the circular columns of the encoded `X` into the models' range in place; return `X`."""
    for j, period, start, *_ in circular_columns:
        X[:, j] = wrap_values(X[:, j], start, period)
    return X


def wrap_outputs(
    circular_columns: Sequence[CircularColumn], X: np.ndarray, keep_dtypes: bool = False
) -> np.ndarray:
    """Move the circular columns of the encoded `X` into the table's range in place; return `X`."""
    for j, period, _, start, is_integer in circular_columns:
        values = np.rint(X[:, j]) if is_integer and keep_dtypes else X[:, j]
        X[:, j] = wrap_values(values, start, period)
    return X
