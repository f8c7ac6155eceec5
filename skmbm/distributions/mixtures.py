"""Mixtures of normal distributions: the form of a model's prediction of a numeric column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skmbm._runtime.parallel import split_row_blocks
from skmbm.distributions.merging import merge_components

CACHE_CELL_COUNT = 2**15  # Rows x components per batch, to fit in the CPU cache.
MAX_MERGED_COMPONENT_COUNT = 256  # In the result of `merge_close_components`.


class GaussianMixtures(NamedTuple):
    """One mixture of normal distributions for each row.

    Attributes
    ----------
    weights : ndarray of shape (rows, components)
        They sum to one in each row. Zeros are allowed.
    means, scales : ndarray
        Finite means and positive standard deviations, which broadcast against `weights`.
    """

    weights: np.ndarray
    means: np.ndarray
    scales: np.ndarray

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's mean and variance."""
        return compute_mixture_moments(self.weights, self.means, self.scales**2)


def compute_mixture_moments(
    weights: np.ndarray, means: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean and variance, from the `means` and `variances` of its components."""
    weights = np.ascontiguousarray(weights, np.float64)
    terms = weights * means
    mean = terms.sum(axis=1, keepdims=True)
    # In place, since each temporary array of a large batch costs page faults.
    np.subtract(means, mean, out=terms)
    terms *= terms
    terms += variances
    terms *= weights
    return mean[:, 0], terms.sum(axis=1)


def blend_mixtures(parts: Sequence[tuple[ArrayLike, GaussianMixtures]]) -> GaussianMixtures:
    """Return the mixture of several sets of mixtures over the same rows.

    Parameters
    ----------
    parts : sequence of (weight, GaussianMixtures)
        Each weight is a scalar or has one value per row. The weights sum to 1.
    """
    scaled = [
        np.broadcast_arrays(
            weights * np.asarray(part_weight, weights.dtype)[..., None], means, scales
        )
        for part_weight, (weights, means, scales) in parts
    ]
    return GaussianMixtures(*(np.hstack(arrays) for arrays in zip(*scaled, strict=True)))


def merge_close_components(mixtures: GaussianMixtures) -> GaussianMixtures:
    """Merge the components of `mixtures` with close means, preserving mean and variance."""
    arrays = np.broadcast_arrays(*mixtures)
    row_count, component_count = arrays[0].shape
    if component_count <= MAX_MERGED_COMPONENT_COUNT:
        return GaussianMixtures(*(np.array(a, np.float64, order="C") for a in arrays))
    merged = np.zeros((row_count, 3, MAX_MERGED_COMPONENT_COUNT))
    for rows in split_row_blocks(row_count, max(1, CACHE_CELL_COUNT // component_count)):
        merge_components(*(np.array(a[rows], np.float64, order="C") for a in arrays), merged[rows])
    return GaussianMixtures(*merged.swapaxes(0, 1))
