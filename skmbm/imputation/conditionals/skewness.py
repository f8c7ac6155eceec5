"""The shifted power transform that makes a skewed regression normal, and draws of its shape."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from skmbm.imputation.conditionals.grid_sampling import sample_on_grid
from skmbm.numerics.linear import compute_covariance_root

# Equally likely a priori. The first is the logarithm, and the cube root suits a gamma variable.
_POWERS = np.array([1e-9, 1 / 6, 1 / 3, 1 / 2])
_KNOT_COUNT = 25


class PowerTransform(NamedTuple):
    """The map g(u) = ((1 + skew · u)^power - 1) / (skew · power); the identity if `skew` is 0."""

    skew: float = 0.0
    power: float = 1.0

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return g(`values`), after clipping them to its domain."""
        if not self.skew:
            return values
        logs = np.log1p(np.clip(self.skew * values, 1e-15 - 1, 1e300))
        return np.expm1(self.power * logs) / (self.skew * self.power)

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Invert `apply`, after clipping `values` to its range."""
        if not self.skew:
            return values
        logs = np.log1p(np.maximum(self.skew * self.power * values, 1e-15 - 1)) / self.power
        return np.expm1(np.minimum(logs, 50)) / self.skew


def sample_power_transform(
    inputs: np.ndarray, values: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> tuple[PowerTransform, float]:
    """Draw the g for which g(`values`) is normal around a linear function of `inputs`.

    The regression's parameters are integrated out as by Box and Cox (1964). Also returns the log
    likelihood of g, which compares between designs. `inputs` has shape (features, rows).
    """
    n_rows = weights.sum()
    # Interpolating g between order statistics makes a candidate's cost independent of the rows.
    scores = np.linspace(-1, 1, _KNOT_COUNT) * ndtri(1 - 0.5 / len(values))
    knots = np.unique(np.sort(values)[(ndtr(scores) * len(values)).astype(np.intp)])
    if len(knots) < 3:
        return PowerTransform(), 0.0
    widths = np.diff(knots)
    # A value at a knot counts half for each adjacent segment.
    counts = np.bincount(knots[1:-1].searchsorted(values, "left"), weights / 2, len(widths))
    counts += np.bincount(knots[1:-1].searchsorted(values, "right"), weights / 2, len(widths))
    ramps = np.minimum(np.maximum(values - knots[:-1, None], 0), widths[:, None])
    design = np.concatenate([np.ones((1, len(values))), inputs, ramps])
    gram = (design * weights) @ design.T
    size = len(inputs) + 1
    projections = compute_covariance_root(gram[:size, :size], 1e-9) @ gram[:size, size:]
    scatter = gram[size:, size:] - projections.T @ projections

    def compute_log_likelihoods(skews: np.ndarray) -> np.ndarray:
        """Return an array of shape (powers, skews) for (skews, 1) `skews`."""
        powers = _POWERS[:, None, None]
        transformed = np.expm1(powers * np.log1p(skews * knots))
        slopes = np.maximum(np.diff(transformed) / (powers * skews * widths), 1e-300)
        squares = np.maximum(np.vecdot(slopes @ scatter, slopes), 1e-300)
        return np.log(slopes) @ counts - n_rows / 2 * np.log(squares)

    df_fraction = max(n_rows - size, 1) / n_rows

    def compute_log_posterior(skews: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(df_fraction * compute_log_likelihoods(skews))[:, None]

    # Each value must be in the domain of g.
    start = np.array([-1 / max(knots[-1], 0.1)])
    stop = np.array([-1 / min(knots[0], -0.1)])
    skews = sample_on_grid(compute_log_posterior, start, stop, rng)
    log_likelihoods = compute_log_likelihoods(skews[:, None])[:, 0]
    index = np.argmax(df_fraction * log_likelihoods + rng.gumbel(size=len(_POWERS)))
    # Slopes that are drawn, not maximised, lose half a nat each.
    return PowerTransform(skews[0], _POWERS[index]), log_likelihoods[index] - size / 2
