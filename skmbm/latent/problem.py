"""A latent class model and its rows, as the network that `skmbm.evidence` scores."""

from typing import NamedTuple

import numpy as np

from skmbm.evidence import FlatGraph, approximate_log_evidence, repeat_rows
from skmbm.evidence.hessian import compute_multinomial_information
from skmbm.latent import normals
from skmbm.latent.information import compute_missing_information
from skmbm.latent.patterns import ResponsePatterns, split_parameter_table
from skmbm.latent.search import LatentModeSearch

METHODS_FOR_MEASUREMENTS = "bic-map", "bic-ml", "cs-map", "cs-ml"


class _HessianCache(NamedTuple):
    """The E step at `theta`, which all blocks of the Hessian reuse."""

    theta: np.ndarray
    counts: np.ndarray
    posteriors: np.ndarray


class LatentProblem:
    """Implements `DiscreteEvidenceModel`. The class is variable 0, the parent of all others.

    Only the labels are its variables. The measurements are fixed at `parameter_table`.
    """

    def __init__(
        self,
        patterns: ResponsePatterns,
        n_classes: int,
        search: LatentModeSearch,
        parameter_table: np.ndarray | None = None,
    ) -> None:
        self.patterns = patterns
        self.search = search
        n_labels = np.diff(patterns.offsets)
        self.layout = FlatGraph([n_classes, *n_labels[1:]], [(), *[(0,)] * len(n_labels[1:])], [0])
        first_slots = np.repeat(patterns.offsets[:-1], n_labels)
        label_indices = first_slots * n_classes + np.arange(len(first_slots)) - first_slots
        # The index in theta of each probability of the parameter table, and the inverse mapping.
        self._theta_indices = label_indices[:, None] + np.outer(
            np.repeat(n_labels, n_labels), range(n_classes)
        )
        self.slots, self.classes = map(self.flatten_table, np.indices(self._theta_indices.shape))
        self._normal_parameters = (
            np.empty((0, n_classes))
            if parameter_table is None
            else parameter_table[len(first_slots) :]
        )
        self._hessian_cache: _HessianCache | None = None

    @property
    def n_rows(self) -> float:
        """The total weight of the rows."""
        return self.patterns.n_rows

    @property
    def codes(self) -> np.ndarray:
        """The states of the class (unknown) and of each column, with repeated rows restored."""
        codes = np.maximum(self.patterns.slots - self.patterns.offsets[:-1].astype(np.int32), -1)
        codes[:, 0] = -1
        return repeat_rows(codes, self.patterns.weights, '"mcmc"')

    def flatten_table(self, parameter_table: np.ndarray) -> np.ndarray:
        """Rearrange the probabilities or counts of `parameter_table` in the order of ``theta``."""
        flat = np.empty(self._theta_indices.size, parameter_table.dtype)
        flat[self._theta_indices] = parameter_table[: len(self._theta_indices)]
        return flat

    def run_e_step(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log likelihood and the expected counts of the observed cells."""
        log_likelihoods, counts, _ = self.patterns.run_e_step(
            self._to_parameter_table(theta)[:, None]
        )
        return float(log_likelihoods[0]), self.flatten_table(counts[:, 0])

    def find_mode(self, pseudo_counts: np.ndarray) -> np.ndarray:
        """Return the best mode that the search finds. The pseudo-counts must all be equal."""
        (prior,) = np.unique(pseudo_counts)
        return self.flatten_table(
            self.search.find_mode(
                self.patterns, self._theta_indices.shape[1], prior
            ).parameter_table
        )

    def compute_information(self, theta: np.ndarray, cell_indices: np.ndarray) -> np.ndarray:
        """Return the complete-data information minus the missing information."""
        _, counts, posteriors = self._get_hessian_cache(theta)
        complete_information = compute_multinomial_information(
            self.layout, theta, counts, cell_indices
        )
        return complete_information - compute_missing_information(
            self.patterns,
            self._to_parameter_table(theta),
            posteriors,
            self.slots[cell_indices],
            self.classes[cell_indices],
        )

    def _to_parameter_table(self, theta: np.ndarray) -> np.ndarray:
        return np.vstack([theta[self._theta_indices], self._normal_parameters])

    def _get_hessian_cache(self, theta: np.ndarray) -> _HessianCache:
        """Cache the last E step: one for each column's block would take quadratic time."""
        if self._hessian_cache is None or not np.array_equal(self._hessian_cache.theta, theta):
            posteriors = self.patterns.compute_posteriors(self._to_parameter_table(theta))[0]
            self._hessian_cache = _HessianCache(theta.copy(), self.run_e_step(theta)[1], posteriors)
        return self._hessian_cache


def score_mode(
    patterns: ResponsePatterns,
    parameter_table: np.ndarray,
    method: str,
    prior: float,
    search: LatentModeSearch,
) -> float:
    """Return the score `method`, of `METHODS_FOR_MEASUREMENTS`, at the mode `parameter_table`."""
    problem = LatentProblem(patterns, parameter_table.shape[1], search, parameter_table)
    theta = problem.flatten_table(parameter_table)
    score = approximate_log_evidence(problem, method, theta, np.full(len(theta), prior))
    if not patterns.n_measurements:
        return score
    _, means, std_devs = split_parameter_table(parameter_table[:, None], patterns.n_measurements)
    if method.startswith("bic"):
        return score - means.size * float(np.log(max(patterns.n_rows, 1)))
    moments = patterns.run_e_step(parameter_table[:, None]).moments
    min_scatters = moments.sizes * patterns.min_std[:, None, None] ** 2
    moments = moments._replace(scatters=np.maximum(moments.scatters, min_scatters))
    return score - normals.compute_cheeseman_stutz_penalty(moments, means, std_devs, prior)
