"""Small test networks, and brute-force reference inference for them."""

import numpy as np
import pandas as pd

from skmbm.evidence import FlatGraph
from skmbm.network.tables.network import TableNetwork

LOOPY_PARENTS = ((), (0,), (0,), (1, 2), (3,), (1, 4))


def make_random_network(parents=LOOPY_PARENTS, n_states=(2, 3, 2, 3, 2, 4), seed=0):
    layout = FlatGraph(n_states, parents)
    return TableNetwork.from_counts(
        layout, np.random.default_rng(seed).gamma(0.7, size=layout.n_cells)
    )


def compute_joint(network, row):
    """Return the joint probability of every full state and the observed values of `row`."""
    n_states = network.layout.n_states
    factors = []
    for node, table in enumerate(network.tables):
        is_consistent = np.isnan(row[node]) | (np.arange(n_states[node]) == row[node])
        factors += [table * is_consistent, [*network.layout.parents[node], node]]
    return np.einsum(*factors, range(len(n_states)))


def compute_marginal(probabilities, nodes):
    return np.einsum(probabilities, range(probabilities.ndim), nodes) / probabilities.sum()


def make_sprinkler_data(n_rows, seed=0):
    """Sample the network rain -> wet <- sprinkler, wet -> slippery, with an independent coin."""
    rng = np.random.default_rng(seed)
    rain, sprinkler, coin = rng.random((3, n_rows)) < [[0.3], [0.4], [0.5]]
    wet = rng.random(n_rows) < np.where(rain | sprinkler, 0.9, 0.05)
    slippery = rng.random(n_rows) < np.where(wet, 0.8, 0.1)
    columns = {"slippery": slippery, "rain": rain, "coin": coin, "wet": wet, "sprinkler": sprinkler}
    return pd.DataFrame({name: np.where(values, "yes", "no") for name, values in columns.items()})


SPRINKLER_EDGES = {("rain", "wet"), ("sprinkler", "wet"), ("wet", "slippery")}
