"""The posterior density of a numeric node, estimated from its Gibbs chains."""

import numpy as np

from skmbm._runtime.parallel import split_row_blocks
from skmbm.distributions import GaussianMixtures
from skmbm.network.chains import FullConditional, ParticleChains
from skmbm.network.graph import get_markov_blankets
from skmbm.network.nodes import sum_over_chains
from skmbm.numerics.resampling import normalize_log_weights

GRID_POINT_COUNT = 128
_TAIL_WEIGHT = 1e-6
_CHAINS_PER_CALL = 512


def tabulate_posterior(chains: ParticleChains, node: int, draws: np.ndarray) -> GaussianMixtures:
    """Average the full conditional of `node` over `chains`, on a grid that spans `draws`.

    The grid points become narrow mixture components, and one wide, low-weight component adds
    tails. In a row where the grid spacing could skip a kernel, as in a column of repeated
    values, `draws` replace the grid.
    """
    min_resolution = _get_min_resolution(chains, node)
    n_chains = chains.states.shape[2]
    lower = draws.min(axis=1, keepdims=True)
    upper = draws.max(axis=1, keepdims=True)
    centers = (lower + upper) / 2
    spans = 1.7 * (upper - lower) + 6 * min_resolution
    means = centers + spans * np.linspace(-0.5, 0.5, GRID_POINT_COUNT)
    weights = np.full(means.shape, 1 / GRID_POINT_COUNT)
    steps = spans / GRID_POINT_COUNT
    is_coarse = steps[:, 0] > 2 * min_resolution
    means[is_coarse] = draws[is_coarse][
        :, np.arange(GRID_POINT_COUNT) * draws.shape[1] // GRID_POINT_COUNT
    ]
    scales = np.broadcast_to(
        np.where(is_coarse[:, None], min_resolution, 0.55 * steps), means.shape
    )

    blanket = sorted(get_markov_blankets(chains.network.parents)[node])
    # Where the Markov blanket is observed, all chains give the same conditional.
    is_blanket_observed = ~chains.missing_mask[:, blanket].any(axis=1)
    for row_mask, n_used in (is_blanket_observed, 1), (~is_blanket_observed, n_chains):
        row_indices = np.flatnonzero(row_mask & ~is_coarse)
        for block in split_row_blocks(len(row_indices), _CHAINS_PER_CALL // n_used + 1):
            target = FullConditional(chains, node, row_indices[block])
            points = means[row_indices[block]].repeat(n_used, axis=0)
            chain_stride = n_chains // n_used
            chain_weights, _ = normalize_log_weights(
                target.log_density(points, target.chain_indices[::chain_stride])
            )
            weights[row_indices[block]] = (
                sum_over_chains(chain_weights.reshape(-1, n_used, GRID_POINT_COUNT)) / n_used
            )
    return GaussianMixtures(
        np.column_stack([weights * (1 - _TAIL_WEIGHT), np.full(len(means), _TAIL_WEIGHT)]),
        np.hstack([means, centers]),
        np.hstack([scales, spans]),
    )


def _get_min_resolution(chains: ParticleChains, node: int) -> float:
    """Return the smallest resolution along `node`, in its conditional or a child's."""
    network = chains.network
    resolutions = [network.get_continuous_node(node).resolutions[-1]]
    for child in chains.children[node]:
        resolutions.append(
            network.get_continuous_node(child).resolutions[network.parents[child].index(node)]
        )
    return float(min(resolutions))
