"""The Parzen conditional of Eq. 7, with an optional linear trend."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from skmbm._runtime.random import draw_uniforms
from skmbm._runtime.simd import copy_aligned
from skmbm.distributions import GaussianMixtures
from skmbm.models.conditional import Conditional
from skmbm.models.parzen.kernels import (
    ParzenKernels,
    compute_log_normalizers,
    compute_uniform_fraction,
)

_TAIL_KERNEL_COUNT = 4
_TAIL_STD_FACTOR = 3.0
# The adaptive tail's odds are this over the root of the kernel mass, which counts the neighbours.
_ADAPTIVE_TAIL_ODDS = 0.135
_ADAPTIVE_TAIL_STD_FACTOR = 2.1
_MIN_LOG_MASS = -8.0  # However far a row lies, its nearest kernels keep a tenth of the weight.
_MAX_EXPONENT = 300.0  # Keeps the mean finite when a log-scale trend is extrapolated.


class SampledComponents(NamedTuple):
    """One normal component per row, and the standard normal noise of a sample from it."""

    centers: np.ndarray
    scales: np.ndarray
    noise: np.ndarray


def compute_equivalent_std(score: float) -> float:
    """Return the standard deviation of the normal whose mean log density is `score`."""
    return float(np.exp(min(-score, 3.0) - 0.5) / np.sqrt(2 * np.pi))


@dataclass(frozen=True)
class ParzenConditional(Conditional):
    """p(y | x) = sum over k of w_k(x) N(y; y_k + slopes . (x - x_k), bandwidth ** 2).

    Without a trend, an input that is NaN is marginalised exactly. A trend needs all inputs.

    A trend gives narrow kernels, for which a few new rows have large errors. It therefore
    adds a tail: one wide normal component at each row's mean, with the weight of about four
    kernels. An adaptive tail replaces it, and gains weight where training rows are sparse.

    Attributes
    ----------
    kernels : ParzenKernels
        The inputs, then y_k - slopes . x_k as the last layer.
    slopes : ndarray of shape (inputs,) or None
    loo_score : float
        The mean leave-one-out log density at the fitted bandwidths; NaN for one kernel.
    log_std : float
        If y is a standardised logarithm, the standard deviation of that logarithm; else 0.
    has_adaptive_tail : bool
    """

    kernels: ParzenKernels
    slopes: np.ndarray | None
    loo_score: float = np.nan
    log_std: float = 0.0
    has_adaptive_tail: bool = False

    @classmethod
    def from_layer(cls, kernels: ParzenKernels, layer: int, log_std: float) -> ParzenConditional:
        """Return the conditional of `layer` given the other layers of `kernels` (Eq. 6)."""
        order = [*np.delete(np.arange(len(kernels.columns)), layer), layer]
        fields = ("values", "columns", "bandwidths", "n_labels")
        reordered_kernels = replace(
            kernels, **{name: getattr(kernels, name)[order] for name in fields}
        )
        return cls(reordered_kernels, None, log_std=log_std)

    def to_log_scale(self, log_std: float) -> ParzenConditional:
        """Treat y as a logarithm, preserving kernel means. A `log_std` of 0 has no effect."""
        kernels = self.kernels.correct_lognormal_means(np.r_[np.zeros(len(self.inputs)), log_std])
        return replace(self, kernels=kernels, log_std=log_std)

    @property
    def column(self) -> int:  # type: ignore[override]
        """The index of the modelled column."""
        return int(self.kernels.columns[-1])

    @property
    def n_labels(self) -> int:  # type: ignore[override]
        """The number of labels of the modelled column."""
        return int(self.kernels.n_labels[-1])

    @property
    def inputs(self) -> np.ndarray:  # type: ignore[override]
        """The indices of the input columns."""
        return self.kernels.columns[:-1]

    @cached_property
    def log_density_bound(self) -> float:
        """The log of an upper bound on the density for any inputs: one kernel's maximum."""
        return -float(compute_log_normalizers(self.kernels.bandwidths, self.kernels.n_labels)[-1])

    def predict_distribution(self, states: np.ndarray) -> GaussianMixtures | np.ndarray:
        """Return one component per kernel, or smoothed label probabilities, given `states`."""
        return self._predict_proba(states) if self.n_labels else self.predict_mixtures(states)

    def predict_mixtures(self, states: np.ndarray) -> GaussianMixtures:
        """Return the distribution of a numeric column given `states`."""
        kernel_summary = self.kernels.compute_weights(states, len(self.inputs), return_weights=True)
        weights = kernel_summary.weights
        outputs = self.kernels.get_layer(-1)
        bandwidth = self.kernels.bandwidths[-1]
        if self._tail_std:
            tail_weights = self._compute_tail_weights(kernel_summary.log_masses)[:, None]
            trend = self._predict_trend(states)
            return GaussianMixtures(
                np.hstack([(1 - tail_weights) * weights, tail_weights], dtype=weights.dtype),
                np.c_[outputs + trend[:, None], kernel_summary.means + trend],
                np.r_[np.full(len(outputs), bandwidth), self._tail_std],
            )
        return GaussianMixtures(weights, outputs, np.array(bandwidth))

    def _predict_proba(self, states: np.ndarray) -> np.ndarray:
        weights = self.kernels.compute_weights(
            states, len(self.inputs), return_weights=True
        ).weights
        outputs = self.kernels.get_layer(-1)
        bandwidth = self.kernels.bandwidths[-1]
        order = np.argsort(outputs, kind="stable")
        observed_labels, starts = np.unique(outputs[order].astype(np.intp), return_index=True)
        probabilities = np.zeros((len(states), self.n_labels))
        probabilities[:, observed_labels] = np.add.reduceat(
            weights[:, order], starts, axis=1, dtype=np.float64
        )
        uniform_fraction = compute_uniform_fraction(bandwidth, self.n_labels)
        totals = probabilities.sum(axis=1, keepdims=True)
        return (1 - uniform_fraction) * probabilities / totals + uniform_fraction / self.n_labels

    def predict_mean(self, states: np.ndarray) -> np.ndarray:
        """Return the conditional mean, or the category probabilities, per row of `states`."""
        return (
            super().predict_mean(states)
            if self.n_labels
            else self.predict_mean_and_variance(states)[0]
        )

    def predict_mean_and_variance(self, states: np.ndarray) -> np.ndarray:
        """Return the conditional means and variances given `states`, of shape (2, rows)."""
        kernel_summary = self.kernels.compute_weights(states, len(self.inputs))
        tail_weights = self._compute_tail_weights(kernel_summary.log_masses)
        variances = kernel_summary.variances + self.kernels.bandwidths[-1] ** 2
        variances = (1 - tail_weights) * variances + tail_weights * self._tail_std**2
        return np.array([kernel_summary.means + self._predict_trend(states), variances])

    def predict_raw_moments(self, states: np.ndarray) -> np.ndarray:
        """Return (rows, 2) means of y and y ** 2, which can be averaged over `states`.

        On a log scale they are the mean of exp(`log_std` * y), and 0.
        """
        if self.log_std:
            return np.column_stack([self._predict_exponential_mean(states), np.zeros(len(states))])
        means, variances = self.predict_mean_and_variance(states)
        return np.column_stack([means, variances + means**2])

    @property
    def lognormal_mean_factor(self) -> float:
        """The ratio of a kernel's mean to its median on a log scale; else 1."""
        return float(np.exp((self.log_std * self.kernels.bandwidths[-1]) ** 2 / 2))

    def combine_exponential_means(
        self, exponential_means: np.ndarray, centers: np.ndarray, log_masses: np.ndarray
    ) -> np.ndarray:
        """Return the means on a log scale, before the trend, from each row's kernel statistics."""
        tail_weights = self._compute_tail_weights(log_masses)
        tail_means = np.exp(self.log_std * centers + (self.log_std * self._tail_std) ** 2 / 2)
        kernel_means = exponential_means * self.lognormal_mean_factor
        return np.asarray((1 - tail_weights) * kernel_means + tail_weights * tail_means)

    def _predict_exponential_mean(self, states: np.ndarray) -> np.ndarray:
        values = copy_aligned(self.kernels.values)
        values[-1] = np.exp(self.log_std * values[-1])
        summary = replace(self.kernels, values=values).compute_weights(states, len(self.inputs))
        centers = np.zeros(len(states))
        if self._tail_std:
            centers = self.kernels.compute_weights(states, len(self.inputs)).means
        means = self.combine_exponential_means(summary.means, centers, summary.log_masses)
        return means * np.exp(np.minimum(self.log_std * self._predict_trend(states), _MAX_EXPONENT))

    def sample_values(self, states: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample the column once per row of `states`, using that row's entry of `seeds`."""
        if self.n_labels:
            return super().sample_values(states, seeds)
        centers, scales, noise = self.sample_components(states, seeds)
        return centers + scales * noise

    def sample_components(self, states: np.ndarray, seeds: np.ndarray) -> SampledComponents:
        """Sample one mixture component per row of `states`, using `seeds`."""
        kernel_summary = self.kernels.compute_weights(states, len(self.inputs), seeds)
        in_tail = np.zeros(len(seeds), bool)
        if self._tail_std:
            in_tail = draw_uniforms(seeds) < self._compute_tail_weights(kernel_summary.log_masses)
        kernel_centers = self.kernels.get_layer(-1)[kernel_summary.kernel_indices.astype(np.intp)]
        centers = np.where(in_tail, kernel_summary.means, kernel_centers)
        centers = centers + self._predict_trend(states)
        scales = np.where(in_tail, self._tail_std, self.kernels.bandwidths[-1])
        return SampledComponents(centers, scales, kernel_summary.noise)

    def compute_log_density(self, states: np.ndarray) -> np.ndarray:
        """Return the log density or log probability of the column's values in `states`."""
        detrended_states = states.copy()
        detrended_states[:, self.column] -= self._predict_trend(states)
        kernel_summary = self.kernels.compute_weights(
            detrended_states, len(self.inputs), joint=True
        )
        result = (
            kernel_summary.log_joint_masses - kernel_summary.log_masses + self.log_density_bound
        )
        if not self._tail_std:
            return result
        tail_weights = self._compute_tail_weights(kernel_summary.log_masses)
        tail_peak_densities = tail_weights / (self._tail_std * np.sqrt(2 * np.pi))
        z_scores = (detrended_states[:, self.column] - kernel_summary.means) / self._tail_std
        return np.logaddexp(
            np.log1p(-tail_weights) + result, np.log(tail_peak_densities) - z_scores**2 / 2
        )

    @cached_property
    def _tail_std(self) -> float:
        """The tail's standard deviation, or 0 if there is no tail."""
        if self.slopes is None and not self.has_adaptive_tail:
            return 0.0
        equivalent_std = compute_equivalent_std(self.loo_score)
        factor = _ADAPTIVE_TAIL_STD_FACTOR if self.has_adaptive_tail else _TAIL_STD_FACTOR
        std = factor * equivalent_std
        if self.log_std:  # On a log scale, a wide tail would dominate the mean.
            std = min(std, float(np.hypot(equivalent_std, 1 / self.log_std)))
        return float(np.fmax(std, self.kernels.bandwidths[-1]))

    def _compute_tail_weights(self, log_masses: np.ndarray) -> np.ndarray:
        """Return the tail's weight in rows whose kernel weights sum to exp(`log_masses`)."""
        if self.has_adaptive_tail:
            return expit(np.log(_ADAPTIVE_TAIL_ODDS) - np.maximum(log_masses, _MIN_LOG_MASS) / 2)
        weight = _TAIL_KERNEL_COUNT / (self.kernels.n_kernels + 10 * _TAIL_KERNEL_COUNT)
        return np.full(len(log_masses), weight * (self.slopes is not None))

    def _predict_trend(self, states: np.ndarray) -> np.ndarray:
        if self.slopes is None:
            return np.zeros(len(states))
        return (states.take(self.inputs, axis=1) * self.slopes).sum(axis=1)
