"""Scales on which a bounded quantity is closer to normally distributed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

type _Function = Callable[[np.ndarray], np.ndarray]


class PoolingScale(NamedTuple):
    """An increasing map from the open interval `domain` to the real line."""

    forward: _Function
    inverse: _Function
    derivative: _Function  # Of `forward`.
    domain: tuple[float, float]
    null_value: float  # The value that means no effect, or NaN if there is none.

    def shift(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Move `values` along this scale by `steps`, which are in the original units."""
        with np.errstate(all="ignore"):
            shifted = self.inverse(self.forward(values) + steps * self.derivative(values))
        return np.where(steps == 0, values, shifted)


SCALES = {
    "identity": PoolingScale(np.positive, np.positive, np.ones_like, (-np.inf, np.inf), 0.0),
    "log": PoolingScale(np.log, np.exp, np.reciprocal, (0, np.inf), 1.0),
    "logit": PoolingScale(
        special.logit, special.expit, lambda p: 1 / (p * (1 - p)), (0, 1), np.nan
    ),
    "cloglog": PoolingScale(
        lambda p: np.log(-np.log1p(-p)),
        lambda z: -np.expm1(-np.exp(z)),
        lambda p: -1 / ((1 - p) * np.log1p(-p)),
        (0, 1),
        np.nan,
    ),
    # For a survival probability: the cloglog of the probability of an event, negated.
    "loglog": PoolingScale(
        lambda p: -np.log(-np.log(p)),
        lambda z: np.exp(-np.exp(-z)),
        lambda p: -1 / (p * np.log(p)),
        (0, 1),
        np.nan,
    ),
    "fisher_z": PoolingScale(np.arctanh, np.tanh, lambda r: 1 / (1 - r**2), (-1, 1), 0.0),
}
