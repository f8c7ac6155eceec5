"""Shrinkage of the insignificant slopes of a normal regression with many inputs for its rows.

Under a flat prior, the error of p slopes from n rows adds about 2p / n of the residual variance to
the imputed values. That attenuates the column's slope in any analysis with fewer inputs.
"""

import numpy as np
from scipy.linalg import lapack

_Z_THRESHOLD_RANGE = 1.5, 3.0  # Each draw has its own, so that the chains average over selections.
_MIN_FACTOR = 0.5  # An insignificant slope may be a small effect, which must not vanish.


def needs_shrinkage(n_inputs: int, n_rows: float) -> bool:
    """Return whether least squares is defined, and its excess variance exceeds sampling error."""
    return n_inputs + 2 < n_rows < n_inputs**2


def shrink_whitened_slopes(
    cholesky: np.ndarray,
    estimates: np.ndarray,
    noise: np.ndarray,
    is_shrinkable: np.ndarray,
    n_rows: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Turn a draw under a flat prior into one under Zellner's g-prior on a subspace.

    `cholesky` is the factor L of the centred inputs' Gram matrix. `estimates` is L' times the least
    squares slopes over the residual standard deviation, and `noise` is its standard normal error.
    Both are shrunk, except along the marginal and the partial association of a significant input.

    Also returns the variance that the shrunken noise adds to a draw, relative to the residual
    variance. An analysis that omits those inputs sees it as residual noise.
    """
    inverse = lapack.dtrtri(cholesky, lower=1)[0]
    z_scores = estimates @ inverse / np.linalg.norm(inverse, axis=0)
    is_flat = ~is_shrinkable | (np.abs(z_scores) > rng.uniform(*_Z_THRESHOLD_RANGE))
    n_shrunken = len(estimates) - 2 * np.count_nonzero(is_flat)
    if n_shrunken < 1:
        return estimates, noise, 0.0
    directions = np.concatenate([cholesky[is_flat].T, inverse[:, is_flat]], axis=1)
    basis = np.linalg.qr(directions)[0]
    estimate_part, noise_part = (x - basis @ (x @ basis) for x in (estimates, noise))
    factor = max(
        1 - n_shrunken / (estimate_part @ estimate_part + 1e-12),  # As James and Stein's.
        (1 - 2 * len(estimates) / n_rows) ** 3,  # Near 1 where the excess variance is small.
        _MIN_FACTOR,
    )
    return (
        estimates - (1 - factor) * estimate_part,
        noise - (1 - np.sqrt(factor)) * noise_part,
        factor * n_shrunken / (n_rows - len(estimates)),
    )
