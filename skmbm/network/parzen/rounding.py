"""The nodes with which a network scores rounded values."""

from dataclasses import dataclass, replace

import numpy as np

from skmbm.models.parzen.rounding import compute_mean_log_densities
from skmbm.models.parzen.space import KernelSpace
from skmbm.network.nodes import NodeNetwork
from skmbm.network.parzen.node import ParzenNode

_MAX_RELATIVE_RADIUS = 1 - 1e-9  # Keeps an interval on a log scale above 0.


@dataclass(frozen=True)
class RoundedParzenNode(ParzenNode):
    """A numeric node whose density is the mean over a rounding interval of standardised `step`."""

    step: float

    def log_density(self, states: np.ndarray) -> np.ndarray:
        """Return the log mean density over the interval about the last column."""
        conditional = self.conditional
        if not (log_std := conditional.log_std):
            return compute_mean_log_densities(conditional, states, np.full(len(states), self.step))
        radii = log_std * self.step / 2 * np.exp(-log_std * states[:, -1])
        radii = np.minimum(radii, _MAX_RELATIVE_RADIUS)
        lower, upper = np.log1p([-radii, radii]) / log_std
        states = states.copy()
        states[:, -1] += (lower + upper) / 2
        log_width_ratios = np.log((upper - lower) * log_std / (2 * radii))
        return compute_mean_log_densities(conditional, states, upper - lower) + log_width_ratios


def round_nodes(network: NodeNetwork, space: KernelSpace) -> NodeNetwork:
    """Return `network`, with each numeric node scored over its rounding intervals in `space`."""
    steps = space.standardize_rounding_steps(0.0) * (network.n_states == 0)
    nodes = tuple(
        RoundedParzenNode(node.conditional, node.bounds, step)
        if step and isinstance(node, ParzenNode)
        else node
        for node, step in zip(network.conditionals, steps, strict=True)
    )
    return replace(network, conditionals=nodes)
