"""A Parzen conditional as a node of a network."""

from dataclasses import dataclass

import numpy as np

from skmbm.models.parzen.conditional import ParzenConditional
from skmbm.models.parzen.space import compute_censored_samples


@dataclass(frozen=True)
class ParzenNode:
    """The `ContinuousNode` of a Parzen conditional whose columns are those of the family.

    Attributes
    ----------
    conditional : ParzenConditional
    bounds : ndarray of shape (2,)
        The lower and upper bound of the standardised value.
    """

    conditional: ParzenConditional
    bounds: np.ndarray

    def log_density(self, states: np.ndarray) -> np.ndarray:
        """Return the log density, or log probability, of the last column."""
        n_labels = self.conditional.n_labels
        if not n_labels:
            return self.conditional.compute_log_density(states)
        fractions, codes = np.modf(np.clip(states[:, -1], 0, n_labels - 1))
        states = states.copy()
        states[:, -1] = codes
        result = self.conditional.compute_log_density(states)
        if (is_fractional := fractions > 0).any():
            states[:, -1] += 1
            upper_log_density = self.conditional.compute_log_density(
                states[is_fractional]
            ) + np.log(fractions[is_fractional])
            result[is_fractional] = np.logaddexp(
                result[is_fractional] + np.log1p(-fractions[is_fractional]), upper_log_density
            )
        return result

    def draw_values(self, states: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Draw the last column, given the others."""
        return self.conditional.sample_values(states, seeds)

    def sample_within_bounds(self, states: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample the last column of `states` within `bounds`."""
        if self.conditional.n_labels:
            return self.draw_values(states, seeds)
        return compute_censored_samples(
            self.bounds, self.conditional.sample_components(states, seeds)
        )

    def compute_expectations(self, states: np.ndarray) -> np.ndarray:
        """Return the category probabilities, or the two moments of a numeric node."""
        conditional = self.conditional
        return (
            conditional.predict_mean(states)
            if conditional.n_labels
            else conditional.predict_raw_moments(states)
        )

    def compute_moments(self, values: np.ndarray) -> np.ndarray:
        """Return the two moments of point masses at `values`."""
        if log_std := self.conditional.log_std:
            return np.column_stack([np.exp(log_std * values), np.zeros(len(values))])
        return np.column_stack([values, values**2])

    def compute_log_density_bounds(self, values: np.ndarray) -> np.ndarray:
        """Bound the log density of `values` by the nearest kernel, or by the peak with a trend."""
        conditional = self.conditional
        bounds = np.full(len(values), conditional.log_density_bound)
        if conditional.slopes is None and not conditional.n_labels:
            centers = np.r_[-np.inf, np.sort(conditional.kernels.get_layer(-1)), np.inf]
            upper_indices = np.searchsorted(centers, values)
            distances = np.minimum(
                centers[upper_indices] - values, values - centers[upper_indices - 1]
            )
            bounds -= 0.5 * (distances / conditional.kernels.bandwidths[-1]) ** 2
        return bounds

    @property
    def resolutions(self) -> np.ndarray:
        """For each input and then y, the shortest distance over which the density changes."""
        conditional = self.conditional
        bandwidths = conditional.kernels.bandwidths
        if conditional.slopes is None:
            return bandwidths
        with np.errstate(divide="ignore"):
            return np.minimum(bandwidths, bandwidths[-1] / np.abs(np.r_[conditional.slopes, 1.0]))
