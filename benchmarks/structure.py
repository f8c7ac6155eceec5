"""Edge F1 of the learned Markov network on simulated tables, beside GraphicalLassoCV.

    OMP_NUM_THREADS=1 python -m benchmarks.structure [--networks ...] [--methods ...] [--seeds ...]

A table has 1,000 rows, and 10, 15 or 20 columns depending on the seed. The true graph of a
directed model is its moral graph. "lasso_true_count" is given the number of edges.
"""

import warnings
from functools import partial
from itertools import combinations

import numpy as np
from scipy.special import softmax
from sklearn.covariance import GraphicalLassoCV
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import scale

from benchmarks.results import SKMBM, ResultStore, create_parser, print_table
from benchmarks.timing import time_call
from skmbm import MarkovBlanketModel
from tests.masking import mask_cells

N_ROWS = 1000
LINK_FUNCTIONS = [
    lambda x: np.tanh(2 * x),
    lambda x: np.sin(2 * x),
    lambda x: np.cos(1.5 * x),
    np.abs,
    np.square,
    lambda x: x + 0.3 * x**3,
]


def sample_link_function(rng):
    return LINK_FUNCTIONS[rng.integers(len(LINK_FUNCTIONS))]


def compute_additive_signal(rng, parents):
    return sum(rng.choice([-1, 1]) * scale(sample_link_function(rng)(x)) for x in parents)


def compute_linear_signal(rng, parents):
    return sum(rng.choice([-1, 1]) * rng.uniform(0.5, 1) * x for x in parents)


def compute_product_signal(rng, parents):
    return (
        np.prod(np.tanh(parents), axis=0)
        if len(parents) > 1
        else compute_additive_signal(rng, parents)
    )


def simulate_directed_network(
    rng, n_columns, compute_signal=compute_additive_signal, second_parent_probability=0.4
):
    """Make each column a standardized function of one or two earlier ones, plus N(0, 0.5^2)."""
    columns = [rng.normal(size=N_ROWS)]
    edges = set()
    for child in range(1, n_columns):
        parents = rng.permutation(child)[: 1 + (rng.random() < second_parent_probability)].tolist()
        mean = scale(compute_signal(rng, [columns[parent] for parent in parents]))
        columns.append(scale(mean + 0.5 * rng.normal(size=N_ROWS)))
        edges |= set(combinations(sorted([*parents, child]), 2))
    return np.column_stack(columns), edges


def simulate_loopy_network(rng, n_columns):
    """Gibbs-sample on a grid from a ring with chords and a potential f(x) g(y) on each edge."""
    edges = {tuple(sorted((j, (j + 1) % n_columns))) for j in range(n_columns)}
    edges |= {tuple(sorted(rng.permutation(n_columns)[:2].tolist())) for _ in range(n_columns // 4)}
    grid = np.linspace(-2, 2, 32)
    potentials = [{} for _ in range(n_columns)]
    for i, j in sorted(edges):
        potentials[i][j] = 0.6 * np.outer(
            scale(sample_link_function(rng)(grid)), scale(sample_link_function(rng)(grid))
        )
        potentials[j][i] = potentials[i][j].T
    states = rng.integers(len(grid), size=(N_ROWS, n_columns))
    for j in 40 * list(range(n_columns)):
        energy = sum(table.T[states[:, i]] for i, table in potentials[j].items()) - grid**2 / 4
        states[:, j] = (softmax(energy, axis=1).cumsum(axis=1) < rng.random((N_ROWS, 1))).sum(1)
    return grid[states] + rng.uniform(-2, 2, states.shape) / (len(grid) - 1), edges


def simulate_incomplete_network(rng, n_columns):
    table, edges = simulate_directed_network(rng, n_columns)
    return mask_cells(table, 0.1, rng), edges


NETWORKS = {
    "tree": partial(simulate_directed_network, second_parent_probability=0),
    "additive": simulate_directed_network,
    "products": partial(simulate_directed_network, compute_signal=compute_product_signal),
    "loops": simulate_loopy_network,
    "incomplete": simulate_incomplete_network,
    "linear": partial(simulate_directed_network, compute_signal=compute_linear_signal),
}


def find_skmbm_edges(table):
    return {
        tuple(sorted(e)) for e in MarkovBlanketModel(random_state=0).fit(table).to_networkx().edges
    }


def find_lasso_edges(table, n_edges=None):
    """Return the nonzero edges, or the `n_edges` with the largest partial correlations."""
    with warnings.catch_warnings(action="ignore"):
        precision = GraphicalLassoCV().fit(scale(SimpleImputer().fit_transform(table))).precision_
    partial_correlations = np.triu(
        np.abs(precision) / np.sqrt(np.outer(*2 * [precision.diagonal()])), 1
    )
    threshold = 1e-8 if n_edges is None else np.sort(partial_correlations, axis=None)[-n_edges - 1]
    return set(map(tuple, np.argwhere(partial_correlations > threshold).tolist()))


METHODS = {
    SKMBM: lambda table, edges: find_skmbm_edges(table),
    "lasso": lambda table, edges: find_lasso_edges(table),
    "lasso_true_count": lambda table, edges: find_lasso_edges(table, len(edges)),
}


def evaluate_method(method, table, edges):
    learned_edges, seconds = time_call(method, table, edges)
    n_true_positives = len(learned_edges & edges)
    rates = {
        "precision": n_true_positives / max(len(learned_edges), 1),
        "recall": n_true_positives / len(edges),
    }
    return {
        "f1": 2 * n_true_positives / (len(learned_edges) + len(edges)),
        **rates,
        "seconds": seconds,
    }


def main(argv=None):
    parser = create_parser(__doc__, reads_data=False, networks=NETWORKS, methods=METHODS)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "structure", ["network", "seed", "method"])
    find_skmbm_edges(
        simulate_directed_network(np.random.default_rng(0), 3)[0]
    )  # Loads the kernels.
    for network in args.networks:
        for seed in args.seeds:
            table, edges = NETWORKS[network](np.random.default_rng(seed), 10 + 5 * (seed % 3))
            for name in args.methods:
                key = {"network": network, "seed": seed, "method": name}
                store.save(key | evaluate_method(METHODS[name], table, edges))
    means = store.read().drop(columns="seed").groupby(["network", "method"]).mean()
    print_table("Means over the seeds", means)


if __name__ == "__main__":
    main()
