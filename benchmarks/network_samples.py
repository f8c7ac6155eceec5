"""Seeded samples from the reference networks, drawn without skmbm."""

from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from pgmpy.readwrite import BIFReader

from tests.masking import mask_cells

N_TRAIN = 5000
N_TEST = 20000


def read_network(data_directory: Path, name: str):
    return BIFReader(str(data_directory / "networks" / f"{name}.bif")).get_model()


def sample_ancestrally(network, n_rows, rng):
    """Return rows of labels, and the log probability of each."""
    codes = {}
    log_probability = np.zeros(n_rows)
    for node in nx.lexicographical_topological_sort(network):
        cpd = network.get_cpds(node)
        table = np.moveaxis(cpd.values, 0, -1)[tuple(codes[p] for p in cpd.variables[1:])]
        cumulative = np.broadcast_to(table, (n_rows, table.shape[-1])).cumsum(axis=1)
        codes[node] = (rng.random((n_rows, 1)) * cumulative[:, -1:] >= cumulative).sum(axis=1)
        log_probability += np.log(cpd.values[tuple(codes[v] for v in cpd.variables)])
    # The files list parents before children, which would leak the topological order.
    order = rng.permutation(sorted(codes)).tolist()
    labels = {node: [f"s{code}" for code in codes[node]] for node in order}
    return pd.DataFrame(labels), log_probability


def sample_train_and_test(network, seed, missing_rate=0.2, n_train=N_TRAIN):
    """Return incomplete training rows, complete test rows and their true mean log probability.

    The few test rows with a label that is absent from the training rows are dropped.
    """
    rng = np.random.default_rng(seed)
    rows, log_probability = sample_ancestrally(network, n_train + N_TEST, rng)
    train = mask_cells(rows[:n_train], missing_rate, rng)
    test = rows[n_train:]
    is_seen = test.isin({name: set(train[name].dropna()) for name in train}).all(axis=1).to_numpy()
    return train, test[is_seen], log_probability[n_train:][is_seen].mean()


def compute_equivalence_class(edges):
    """Map each adjacent pair to its direction, or to None where equivalent graphs disagree.

    The directions are those of the v-structures, closed under Meek's (1995) first three rules.
    """
    graph = nx.DiGraph(list(edges))

    def is_nonadjacent(a, b):
        return a != b and not graph.has_edge(a, b) and not graph.has_edge(b, a)

    def is_compelled(a, b):
        other_parents = [c for c in graph.pred[b] if c != a]
        rule3_parents = [
            c for c in other_parents if (c, b) in compelled and not {(a, c), (c, a)} & compelled
        ]
        return (
            any(is_nonadjacent(a, c) for c in other_parents)
            or any((c, a) in compelled and is_nonadjacent(c, b) for c in graph.pred[a])
            or any({(a, c), (c, b)} <= compelled for c in other_parents)
            or any(is_nonadjacent(c, d) for c in rule3_parents for d in rule3_parents)
        )

    compelled = set()
    while new_edges := {
        edge for edge in graph.edges if edge not in compelled and is_compelled(*edge)
    }:
        compelled |= new_edges
    return {frozenset(edge): edge if edge in compelled else None for edge in graph.edges}


def compute_structural_distance(edges, true_edges):
    """Return the structural Hamming distance between two graphs' equivalence classes."""
    learned_class = compute_equivalence_class(edges)
    true_class = compute_equivalence_class(true_edges)
    return sum(
        learned_class.get(pair, "absent") != true_class.get(pair, "absent")
        for pair in learned_class | true_class
    )
