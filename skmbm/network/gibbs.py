"""Inference by Gibbs sampling, for any network whose nodes can be drawn and evaluated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skmbm._runtime.cancellation import CancellationToken
from skmbm._runtime.parallel import Workers, split_row_batches
from skmbm._runtime.random import draw_labels, generate_seeds, hash_row_seeds
from skmbm._runtime.warning import warn_caller
from skmbm.distributions import GaussianMixtures
from skmbm.evidence.ancestors import mark_ancestors
from skmbm.network import updates
from skmbm.network.chains import FullConditional, ParticleChains
from skmbm.network.nodes import NodeNetwork, sum_over_chains
from skmbm.network.posterior_grid import GRID_POINT_COUNT, tabulate_posterior

_PARTICLES_PER_CHAIN = 8
_LIKELIHOOD_PARTICLES_PER_CHAIN = 64

ChainQuery = Callable[[ParticleChains], tuple[np.ndarray, ...]]


@dataclass(frozen=True)
class NetworkGibbsSampler:
    """Gibbs sampler parameters, and inference methods for rows with missing values (NaN)."""

    seed: int = 0
    n_chains: int = 16
    n_sweeps: int = 8
    max_tries: int | None = None  # For rejection sampling. None selects slice sampling.

    def compute_log_likelihoods(
        self, network: NodeNetwork, X: np.ndarray, workers: Workers
    ) -> np.ndarray:
        """Return log p(observed values): exact if only barren nodes are missing, else estimated."""
        observed_mask = ~np.isnan(X)
        result = np.empty(len(X))
        is_exact = (mark_ancestors(observed_mask, network.parents) == observed_mask).all(axis=1)
        for row_mask, n_particles in (
            (is_exact, 1),
            (~is_exact, self.n_chains * _LIKELIHOOD_PARTICLES_PER_CHAIN),
        ):
            if row_mask.any():
                (result[row_mask],) = self._map_blocks(
                    self._get_log_likelihoods, network, X[row_mask], n_particles, workers
                )
        return result

    def estimate_expectations(
        self, network: NodeNetwork, X: np.ndarray, offsets: np.ndarray, workers: Workers
    ) -> tuple[np.ndarray, ...]:
        """Return approximate log likelihoods, and the missing nodes' posterior expectations.

        A node's expectations, as in `NetworkNode.compute_expectations`, fill the columns
        ``offsets[node]:offsets[node + 1]``; an empty range skips the node.
        """
        return self._map_blocks(
            partial(self._average_expectations, offsets), network, X, self._n_particles, workers
        )

    def sample_states(
        self, network: NodeNetwork, X: np.ndarray, workers: Workers
    ) -> tuple[np.ndarray, ...]:
        """Return approximate log likelihoods, and final states of shape (rows, chains, nodes).

        The states are used for fitting, so identical rows of `X` get independent draws.
        """
        seeds = generate_seeds(len(X), self.seed)
        return self._map_blocks(
            self._sample_final_states, network, X, self._n_particles, workers, seeds
        )

    def estimate_densities(
        self, network: NodeNetwork, X: np.ndarray, node: int, workers: Workers
    ) -> GaussianMixtures:
        """Return the posterior of numeric `node`, which must be missing in every row of `X`."""
        return GaussianMixtures(
            *self._map_blocks(
                partial(self._estimate_density, node), network, X, self._n_particles, workers
            )
        )

    @property
    def _n_particles(self) -> int:
        return self.n_chains * _PARTICLES_PER_CHAIN

    def _get_log_likelihoods(self, chains: ParticleChains) -> tuple[np.ndarray, ...]:
        return (chains.log_likelihoods,)

    def _average_expectations(
        self, offsets: np.ndarray, chains: ParticleChains
    ) -> tuple[np.ndarray, ...]:
        sums = np.zeros((len(chains.missing_mask), offsets[-1]))
        for node, rows, values in self._run_sweeps(chains, np.diff(offsets) > 0):
            by_chain = values.reshape(len(rows), self.n_chains, -1)
            sums[rows, offsets[node] : offsets[node + 1]] += sum_over_chains(by_chain)
        return chains.log_likelihoods, sums / (self.n_chains * self.n_sweeps)

    def _sample_final_states(self, chains: ParticleChains) -> tuple[np.ndarray, ...]:
        for _ in self._run_sweeps(chains, np.zeros(len(chains.order), bool)):
            pass
        for node in chains.order:
            chains.draw_prior(node, np.flatnonzero(chains.barren_mask[:, node]))
        return chains.log_likelihoods, np.moveaxis(chains.states, 0, 2)

    def _estimate_density(self, node: int, chains: ParticleChains) -> GaussianMixtures:
        n_retained = min(self.n_sweeps, GRID_POINT_COUNT)
        draws = np.empty((len(chains.missing_mask), n_retained, self.n_chains))
        draw_counts = np.zeros(len(draws), int)
        for _, rows, _ in self._run_sweeps(chains, np.arange(len(chains.order)) == node):
            draws[rows, draw_counts[rows] % n_retained] = chains.states[node, rows]
            draw_counts[rows] += 1
        return tabulate_posterior(chains, node, draws.reshape(len(draws), -1))

    def _map_blocks(
        self,
        query: ChainQuery,
        network: NodeNetwork,
        X: np.ndarray,
        n_particles: int,
        workers: Workers,
        seeds: np.ndarray | None = None,
    ) -> tuple[np.ndarray, ...]:
        """Run `query` on new chains for each row block of `X`, and concatenate the results."""
        seeds = hash_row_seeds(X, self.seed) if seeds is None else seeds
        # A state has one value per node, and is evaluated at each category or grid point.
        cells_per_state = max(X.shape[1], network.n_states.max(), GRID_POINT_COUNT)
        blocks = split_row_batches(len(X), n_particles * cells_per_state)
        with CancellationToken() as cancellation:
            task = partial(self._query_block, query, network, n_particles, cancellation)
            results = workers.map(task, [(X[b], seeds[b]) for b in blocks], "Sampling")
        return tuple(np.concatenate(parts) for parts in zip(*results, strict=True))

    def _query_block(
        self,
        query: ChainQuery,
        network: NodeNetwork,
        n_particles: int,
        cancellation: CancellationToken,
        block: tuple[np.ndarray, np.ndarray],
    ) -> tuple[np.ndarray, ...]:
        return query(ParticleChains(network, *block, n_particles, cancellation))

    def _run_sweeps(
        self, chains: ParticleChains, query_mask: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Run `chains` and, after the burn-in, yield each update of a node in `query_mask`.

        An update is the node, its row indices, and per chain an unbiased estimate of its
        `NetworkNode.compute_expectations`.
        """
        chains.resample_to_chains(self.n_chains)
        network = chains.network
        sampled_mask = chains.missing_mask & ~chains.barren_mask
        forward_mask = chains.barren_mask & mark_ancestors(query_mask[None], network.parents)
        steps = [
            (node, np.flatnonzero(node_mask[:, node]), node_mask is forward_mask)
            for node_mask in (sampled_mask, forward_mask)
            for node in chains.order
            if node_mask[:, node].any()
        ]
        n_stalled = n_updates = 0
        for sweep in range(-((self.n_sweeps + 3) // 4), self.n_sweeps):
            for node, rows, is_barren in steps:
                if is_barren and sweep < 0:
                    continue
                target = FullConditional(chains, node, rows)
                seeds = chains.advance_seeds(rows, self.n_chains).ravel()
                if network.n_states[node]:
                    estimates = updates.compute_category_probabilities(
                        target, network.n_states[node]
                    )
                    values = draw_labels(estimates, seeds)
                elif is_barren:
                    values = target.draw_prior(seeds[:, None], target.chain_indices)
                    estimates = target.compute_prior_expectations()
                elif self.max_tries is None:
                    values = updates.draw_by_slice(target, seeds)
                    estimates = network.get_continuous_node(node).compute_moments(values)
                else:
                    values, n_rejected = updates.draw_by_rejection(target, seeds, self.max_tries)
                    estimates = network.get_continuous_node(node).compute_moments(values)
                    n_stalled += n_rejected
                    n_updates += len(values)
                chains.states[node, rows] = values.reshape(len(rows), -1)
                if sweep >= 0 and query_mask[node]:
                    yield node, rows, estimates
        if n_stalled > n_updates / 10:
            warn_caller(
                f"The rejection sampler exhausted max_tries={self.max_tries} in more than a "
                'tenth of its updates, so the chains mix poorly. Use sampler="slice".',
                ConvergenceWarning,
            )
