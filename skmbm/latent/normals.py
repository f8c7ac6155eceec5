"""Measurements that are normal within each class: their prior, M step and marginal likelihood.

The prior is the conjugate normal-inverse-gamma, on standardised values. At a strength of 1 it
adds one row that lies `_PRIOR_STD_DEV` from its class's mean. That bounds the likelihood, and is
small enough not to widen classes that lie far apart.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

_PRIOR_STD_DEV = 0.1
# Small enough that the mean of so narrow a class is unconstrained.
_MEAN_PRIOR_WEIGHT = _PRIOR_STD_DEV**2
# Keeps logs finite at the maximum likelihood, and a class without rows well defined.
MIN_COUNT = 1e-100


class ClassMoments(NamedTuple):
    """Per class and measurement: the expected observation count, the mean and the scatter."""

    sizes: np.ndarray
    means: np.ndarray
    scatters: np.ndarray

    @classmethod
    def from_sums(cls, sums: np.ndarray, origins: np.ndarray) -> ClassMoments:
        """Convert `sums` of the powers 0, 1 and 2 of the deviations from `origins`."""
        sizes = np.maximum(sums[0], MIN_COUNT)
        shifts = sums[1] / sizes
        return cls(sizes, origins + shifts, np.maximum(sums[2] - shifts * sums[1], 0))


def compute_posterior_mode(moments: ClassMoments, prior: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and standard deviations at the posterior mode."""
    means = moments.means * moments.sizes / (moments.sizes + prior * _MEAN_PRIOR_WEIGHT)
    return means, np.sqrt(_compute_posterior_scatters(moments, prior) / (moments.sizes + prior))


def compute_log_prior(means: np.ndarray, std_devs: np.ndarray, prior: float) -> np.ndarray:
    """Return the log prior density of (mean / std_dev, log std_dev), up to a constant."""
    scatters = _PRIOR_STD_DEV**2 + _MEAN_PRIOR_WEIGHT * means**2
    return -prior * (np.log(std_devs) + scatters / std_devs**2 / 2)


def compute_complete_information(sizes: np.ndarray, prior: float) -> np.ndarray:
    """Return the diagonal of the complete-data information matrix at the mode.

    The means come first, in units of their standard deviations, and then the log standard
    deviations.
    """
    return np.concatenate([sizes + prior * _MEAN_PRIOR_WEIGHT, 2 * (sizes + prior)])


def compute_cheeseman_stutz_penalty(
    moments: ClassMoments, means: np.ndarray, std_devs: np.ndarray, prior: float
) -> float:
    """Return the completed values' log likelihood minus their log marginal likelihood."""
    sizes = moments.sizes
    sum_of_squares = moments.scatters + sizes * (moments.means - means) ** 2
    log_likelihood = -sizes * np.log(std_devs) - sum_of_squares / std_devs**2 / 2
    log_marginal = (
        _compute_log_normalizer(prior + sizes, _compute_posterior_scatters(moments, prior))
        - _compute_log_normalizer(prior, prior * _PRIOR_STD_DEV**2)
        - np.log1p(sizes / (prior * _MEAN_PRIOR_WEIGHT)) / 2
    )
    return float((log_likelihood - log_marginal).sum())


def _compute_posterior_scatters(moments: ClassMoments, prior: float) -> np.ndarray:
    shrinkage_weight = (
        prior * _MEAN_PRIOR_WEIGHT * moments.sizes / (moments.sizes + prior * _MEAN_PRIOR_WEIGHT)
    )
    return moments.scatters + prior * _PRIOR_STD_DEV**2 + shrinkage_weight * moments.means**2


def _compute_log_normalizer(n_rows: float | np.ndarray, scatter: float | np.ndarray) -> np.ndarray:
    return gammaln(n_rows / 2) - n_rows / 2 * np.log(scatter / 2)
