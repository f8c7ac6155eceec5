"""Validation of single parameters, with messages that name the parameter and its valid values."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Return `value` if it is one of `choices`."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def check_number(
    name: str,
    value: Any,
    minimum: float | None = None,
    maximum: float | None = None,
    *,
    strict: bool = False,
) -> float:
    """Return `value` as a float if finite and in [`minimum`, `maximum`], open if `strict`."""
    is_valid = isinstance(value, Real) and math.isfinite(value)
    _check_range(name, value, "a finite number", is_valid, minimum, maximum, strict)
    return float(value)


def check_integer(
    name: str, value: Any, minimum: int | None = None, maximum: int | None = None
) -> int:
    """Return `value` as an int if it is an integer in [`minimum`, `maximum`]."""
    _check_range(name, value, "an integer", isinstance(value, Integral), minimum, maximum, False)
    return int(value)


def check_weights(sample_weight: ArrayLike | None, n_rows: int) -> np.ndarray | None:
    """Return `sample_weight` as a new array of shape (`n_rows`,), or None."""
    if sample_weight is None:
        return None
    weights = np.array(sample_weight, np.float64)
    weights = np.full(n_rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {n_rows} rows.")
    if not (np.isfinite(weights).all() and (weights >= 0).all()):
        raise ValueError("sample_weight must hold finite numbers, none of them negative.")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row; some weight must be non-zero.")
    return weights


def _check_range(
    name: str,
    value: Any,
    type_description: str,
    is_valid: bool,
    minimum: float | None,
    maximum: float | None,
    strict: bool,
) -> None:
    is_valid = is_valid and not isinstance(value, bool)
    conditions = []
    if minimum is not None:
        conditions.append(f" {'>' if strict else '>='} {minimum}")
        is_valid = is_valid and (value > minimum if strict else value >= minimum)
    if maximum is not None:
        conditions.append(f" {'<' if strict else '<='} {maximum}")
        is_valid = is_valid and (value < maximum if strict else value <= maximum)
    if not is_valid:
        raise ValueError(
            f"{name} must be {type_description}{' and'.join(conditions)}, got {value!r}."
        )
