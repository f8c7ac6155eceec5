"""The value range of a column, and the censoring of predictions to it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from skmbm.distributions import kernels
from skmbm.distributions.mixtures import GaussianMixtures

_MIN_Z_SCORE = 3.0  # Standard deviations by which a mean must exceed a learned limit to disable it.
_BINARY_LATENT_SCALE = 1e12  # In ranges. The latent probability between the limits is negligible.


class CensoredMixtures(NamedTuple):
    """Mixtures whose probability outside each row's `limits` is moved onto those limits."""

    latent: GaussianMixtures  # before censoring; shifted so that censoring preserves the mean
    means: np.ndarray  # (rows, components) after censoring
    variances: np.ndarray  # (rows, components) after censoring
    limits: np.ndarray  # (2, rows)


@dataclass(frozen=True)
class ValueRange:
    """The minimum and maximum of one column or, with a last axis, of several.

    Attributes
    ----------
    limits : ndarray of shape (2,) or (2, columns)
    bound_tolerance : ndarray of the same shape
        A learned limit is ignored for a prediction that is significantly outside it and has a
        standard deviation below this value. It is 0 for a limit that the user declared.
    step : ndarray of shape () or (columns,)
        The typical spacing of values. In a density, the mass on a limit is divided by it.
    is_integer, is_binary : bool or boolean ndarray of shape (columns,)
        Whether all values are whole numbers, and whether they all equal one of the two limits.
    soft_margin : float
        The least distance of a distribution from a limit with a `bound_tolerance`, in standard
        deviations. Few values lie on such a limit, but a mean on it would put them all there.
    """

    limits: np.ndarray
    bound_tolerance: np.ndarray
    step: np.ndarray
    is_integer: np.ndarray | bool = False
    is_binary: np.ndarray | bool = False
    soft_margin: float = 0.0

    @property
    def is_discrete(self) -> np.ndarray:
        """Whether a mean generally lies between the values that the column can take."""
        return np.logical_or(self.is_integer, self.is_binary)

    def take_column(self, column_index: int) -> ValueRange:
        """Return the range of `column_index`."""
        return ValueRange(
            self.limits[:, column_index],
            self.bound_tolerance[:, column_index],
            self.step[column_index],
            bool(np.broadcast_to(self.is_integer, self.step.shape)[column_index]),
            bool(np.broadcast_to(self.is_binary, self.step.shape)[column_index]),
            self.soft_margin,
        )

    def apply_declared_limits(self, limits: np.ndarray) -> ValueRange:
        """Return the range with the user's `limits`, which are NaN where none is declared."""
        is_learned = np.isnan(limits)
        lower, upper = np.where(is_learned, self.limits, limits)
        # A learned limit is moved if it conflicts with the opposite declared limit.
        lower = np.where(is_learned[0], np.fmin(lower, limits[1]), lower)
        upper = np.where(is_learned[1], np.fmax(upper, limits[0]), upper)
        return replace(
            self,
            limits=np.array([lower, upper]),
            bound_tolerance=self.bound_tolerance * is_learned,
            is_integer=self.is_integer & (np.ceil(lower) <= upper),
            is_binary=self.is_binary & (lower == self.limits[0]) & (upper == self.limits[1]),
        )

    def compute_effective_limits(self, means: np.ndarray, stds: np.ndarray) -> np.ndarray:
        """Return the lower and upper limits that apply to predictions with `means` and `stds`."""
        lower, upper = self.limits
        margin = _MIN_Z_SCORE * stds
        is_below = (means + margin < lower) & (stds < self.bound_tolerance[0])
        is_above = (means - margin > upper) & (stds < self.bound_tolerance[1])
        return np.array([np.where(is_below, -np.inf, lower), np.where(is_above, np.inf, upper)])

    def clip_means(self, means: np.ndarray, stds: np.ndarray) -> np.ndarray:
        """Clip `means` to the limits that apply given `stds`."""
        return np.clip(means, *self.compute_effective_limits(means, stds))

    def censor_mixtures(self, mixtures: GaussianMixtures) -> CensoredMixtures:
        """Censor (rows, components) `mixtures` to the range, with the means of `clip_means`.

        Near a soft limit, the latent mixture keeps `soft_margin` from it, unlike those means.
        """
        weights, means, scales = mixtures
        mean, variance = (moment[:, None] for moment in mixtures.compute_moments())
        std = np.sqrt(variance)
        limits = self.compute_effective_limits(mean, std)
        clipped_mean = np.clip(mean, *limits)
        if self.is_binary:
            return _build_two_point_mixtures(clipped_mean, limits)
        margin = np.minimum(self.soft_margin * std, (limits[1] - limits[0]) / 2)
        lower_margin, upper_margin = margin * (self.bound_tolerance > 0)[:, None, None]
        target_mean = np.clip(mean, limits[0] + lower_margin, limits[1] - upper_margin)
        offset = target_mean - clipped_mean
        clipped_means = np.clip(means + (offset != 0) * (target_mean - mean), *limits)
        # Clipping the components shifts the mean; shrink them all towards that limit to undo it.
        clipped_mixture_mean = (weights * clipped_means).sum(axis=1, keepdims=True)
        pivot = np.where(clipped_mixture_mean > target_mean, limits[0], limits[1])
        is_adjustable = np.isfinite(pivot) & (clipped_mixture_mean != pivot)
        pivot = np.where(is_adjustable, pivot, 0.0)
        factor = np.divide(
            target_mean - pivot,
            clipped_mixture_mean - pivot,
            np.ones_like(clipped_mixture_mean),
            where=is_adjustable,
        )
        clipped_means += (factor - 1) * (clipped_means - pivot)
        centers = clipped_means.copy()
        variances = scales**2
        limits = limits[:, :, 0].copy()
        kernels.solve_latent_means(weights, centers, scales, limits, variances)
        return CensoredMixtures(
            GaussianMixtures(weights, centers, scales), clipped_means - offset, variances, limits
        )


def _build_two_point_mixtures(means: np.ndarray, limits: np.ndarray) -> CensoredMixtures:
    """Return distributions on the two `limits` with the (rows, 1) `means`: a probit model."""
    lower, upper = limits
    scales = _BINARY_LATENT_SCALE * (upper - lower)
    z_scores = ndtri((means - lower) / (upper - lower)).clip(*ndtri([1e-15, 1 - 1e-15]))
    latent = GaussianMixtures(np.ones(means.shape), lower + scales * z_scores, scales)
    return CensoredMixtures(latent, means, (means - lower) * (upper - means), limits[:, :, 0])
