"""Sampler states for each row of a block, and the factors of Eq. 2 evaluated on them."""

from typing import cast

import numpy as np

from skmbm._runtime.cancellation import CancellationToken
from skmbm._runtime.random import derive_seeds, draw_uniforms
from skmbm.evidence.ancestors import mark_ancestors, sort_topologically
from skmbm.network.graph import get_children
from skmbm.network.nodes import ContinuousNode, NetworkNode, NodeNetwork
from skmbm.numerics.resampling import compute_log_mean_exp, normalize_log_weights, sample_ancestors


class ParticleChains:
    """States of shape (nodes, rows, chains), initialised by a particle filter.

    The filter visits nodes in topological order. It samples a missing node from its prior,
    weights the particles by each observed value, and resamples a row whose effective sample
    size is below half. This estimates the row's likelihood and leaves the chains
    approximately distributed as the posterior.

    A missing node with no observed descendant is barren: it has no information about the
    others, so the filter and the sweeps skip it, and it is sampled from its prior on demand.

    Methods take `row_indices` and process each row independently.
    """

    def __init__(
        self,
        network: NodeNetwork,
        X: np.ndarray,
        seeds: np.ndarray,
        n_particles: int,
        cancellation: CancellationToken,
    ) -> None:
        self.network = network
        self._cancellation = cancellation
        self.order = sort_topologically(network.parents)
        self.children = get_children(network.parents)
        self.missing_mask = np.isnan(X)
        self.barren_mask = ~mark_ancestors(~self.missing_mask, network.parents)
        self.states = np.repeat(np.nan_to_num(X).T[:, :, None], n_particles, axis=2)
        self.log_likelihoods = np.zeros(len(X))
        self._seeds = seeds.copy()
        self._log_weights = np.zeros((len(X), n_particles))
        for node in self.order:
            self.draw_prior(
                node, np.flatnonzero(self.missing_mask[:, node] & ~self.barren_mask[:, node])
            )
            self._update_weights(node)
        self.log_likelihoods += compute_log_mean_exp(self._log_weights)

    def resample_to_chains(self, n_chains: int) -> None:
        """Resample the weighted particles to `n_chains` equally weighted chains."""
        self.states = self._resample_states(np.arange(len(self.missing_mask)), n_chains)

    def advance_seeds(self, row_indices: np.ndarray, *shape: int) -> np.ndarray:
        """Return new seeds of shape (rows, *shape), advancing only the streams of `row_indices`."""
        self._seeds[row_indices] = derive_seeds(self._seeds[row_indices], 0)
        indices = np.arange(1, 1 + np.prod(shape, dtype=int))
        return derive_seeds(self._seeds[row_indices, None], indices).reshape(
            len(row_indices), *shape
        )

    def get_family_states(
        self, node: int, row_indices: np.ndarray, chains: slice = slice(None)
    ) -> np.ndarray:
        """Return the states of the node's family, in the shape (rows x chains, members)."""
        self._cancellation.raise_if_cancelled()  # Every sampling step calls this method.
        members = self.network.get_family(node)
        return np.stack(
            [self.states[member, row_indices, chains].ravel() for member in members], axis=1
        )

    def draw_prior(self, node: int, row_indices: np.ndarray) -> None:
        """Sample `node` in `row_indices`, conditional only on its parents."""
        if len(row_indices):
            seeds = self.advance_seeds(row_indices, self.states.shape[2])
            draws = self.network.conditionals[node].draw_values(
                self.get_family_states(node, row_indices), seeds.ravel()
            )
            self.states[node, row_indices] = draws.reshape(seeds.shape)

    def _update_weights(self, node: int) -> None:
        log_density = self.network.conditionals[node].log_density
        has_missing_parent = self.missing_mask[:, list(self.network.parents[node])].any(axis=1)
        if len(row_indices := np.flatnonzero(~self.missing_mask[:, node] & ~has_missing_parent)):
            self.log_likelihoods[row_indices] += log_density(
                self.get_family_states(node, row_indices, slice(1))
            )
        if len(row_indices := np.flatnonzero(~self.missing_mask[:, node] & has_missing_parent)):
            n_particles = self.states.shape[2]
            self._log_weights[row_indices] += log_density(
                self.get_family_states(node, row_indices)
            ).reshape(len(row_indices), -1)
            weights, log_totals = normalize_log_weights(self._log_weights[row_indices])
            needs_resampling = (weights**2).sum(axis=1) > 2 / n_particles
            row_indices = row_indices[needs_resampling]
            self.log_likelihoods[row_indices] += log_totals[needs_resampling] - np.log(n_particles)
            self.states[:, row_indices] = self._resample_states(row_indices, n_particles)
            self._log_weights[row_indices] = 0.0

    def _resample_states(self, row_indices: np.ndarray, size: int) -> np.ndarray:
        """Return `size` states for each row, by systematic resampling."""
        offsets = draw_uniforms(self.advance_seeds(row_indices, 1))
        ancestors = sample_ancestors(self._log_weights[row_indices], size, offsets)
        return self.states[:, row_indices[:, None], ancestors]


class FullConditional:
    """One node given all others, in every chain of `row_indices`: prior times evidence (Eq. 2).

    Methods take `values` of shape (chains, candidates). The chains of all rows are flattened
    into the first axis, and `chain_indices` selects a subset.
    """

    def __init__(self, chains: ParticleChains, node: int, row_indices: np.ndarray) -> None:
        network = chains.network
        n_chains = chains.states.shape[2]
        self._prior = network.conditionals[node]
        self._family = chains.get_family_states(node, row_indices)
        self.current_values = self._family[:, -1]
        self.chain_indices = np.arange(len(self.current_values))
        self._children = [
            (
                network.conditionals[child],
                chains.get_family_states(child, row_indices),
                network.parents[child].index(node),
                np.repeat(~chains.barren_mask[row_indices, child], n_chains),
            )
            for child in chains.children[node]
            if not chains.barren_mask[row_indices, child].all()
        ]

    def draw_prior(self, seeds: np.ndarray, chain_indices: np.ndarray) -> np.ndarray:
        """Return a draw from the prior for each of `seeds`, of shape (chains, candidates)."""
        family = self._family[chain_indices].repeat(seeds.shape[1], axis=0)
        return self._prior.draw_values(family, seeds.ravel()).reshape(seeds.shape)

    def compute_prior_expectations(self) -> np.ndarray:
        """Return `NetworkNode.compute_expectations` of the prior."""
        return self._prior.compute_expectations(self._family)

    def compute_log_prior(self, values: np.ndarray, chain_indices: np.ndarray) -> np.ndarray:
        """Return log p(value | parents)."""
        return _evaluate_candidates(self._prior, self._family[chain_indices], -1, values)

    def compute_log_evidence(self, values: np.ndarray, chain_indices: np.ndarray) -> np.ndarray:
        """Return the sum over the children of log p(child | its parents)."""
        total = np.zeros(values.shape)
        for conditional, family, column_index, is_active in self._children:
            if len(active_indices := np.flatnonzero(is_active[chain_indices])):
                total[active_indices] += _evaluate_candidates(
                    conditional,
                    family[chain_indices[active_indices]],
                    column_index,
                    values[active_indices],
                )
        return total

    def log_density(self, values: np.ndarray, chain_indices: np.ndarray) -> np.ndarray:
        """Return the log of prior times evidence."""
        log_prior = self.compute_log_prior(values, chain_indices)
        return log_prior + self.compute_log_evidence(values, chain_indices)

    def compute_log_evidence_bound(self) -> np.ndarray:
        """Return an upper bound on `compute_log_evidence` over all values (Eq. 8)."""
        total = np.zeros(len(self.current_values))
        for conditional, family, _, is_active in self._children:
            total += np.where(
                is_active,
                cast(ContinuousNode, conditional).compute_log_density_bounds(family[:, -1]),
                0.0,
            )
        return total


def _evaluate_candidates(
    conditional: NetworkNode, family: np.ndarray, column_index: int, values: np.ndarray
) -> np.ndarray:
    family = family.repeat(values.shape[1], axis=0)
    family[:, column_index] = values.ravel()
    return conditional.log_density(family).reshape(values.shape)
