"""The topological order of a graph, and the ancestors of marked nodes.

An unobserved node with no observed or queried descendant is *barren*. Its conditional sums to 1,
so every inference method skips it.
"""

from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter

import numpy as np

from skmbm._runtime.jit import allocating_kernel

# The status of a node in one row. Any other unobserved node has a status >= 0.
OBSERVED = -1
BARREN = -2


def sort_topologically(parents: Sequence[Iterable[int]]) -> list[int]:
    """List parents before their children. A cycle raises `graphlib.CycleError`."""
    return list(TopologicalSorter(dict(enumerate(parents))).static_order())


def flatten_families(parents: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `order`, `starts` and `members` of `FlatFamilies` for the graph `parents`."""
    families = [[*node_parents, node] for node, node_parents in enumerate(parents)]
    return (
        np.array(sort_topologically(parents), np.int64),
        np.cumsum([0, *map(len, families)], dtype=np.int64),
        np.array([member for family in families for member in family], np.int64),
    )


@allocating_kernel
def activate_ancestors(
    order: np.ndarray, starts: np.ndarray, members: np.ndarray, statuses: np.ndarray
) -> None:
    """Change `statuses` from `BARREN` to 0 for each ancestor of a node that is not `BARREN`."""
    for node in order[::-1]:
        if statuses[node] != BARREN:
            for member_index in range(starts[node], starts[node + 1]):
                if statuses[members[member_index]] == BARREN:
                    statuses[members[member_index]] = 0


def mark_ancestors(marked: np.ndarray, parents: Sequence[Sequence[int]]) -> np.ndarray:
    """Extend the boolean (rows, nodes) matrix `marked` to the marked nodes' ancestors."""
    statuses = np.full(marked.shape, BARREN, np.int8)
    statuses[marked] = OBSERVED
    _activate_ancestors_by_row(*flatten_families(parents), statuses)
    return statuses != BARREN


@allocating_kernel
def _activate_ancestors_by_row(
    order: np.ndarray, starts: np.ndarray, members: np.ndarray, statuses: np.ndarray
) -> None:
    for row in range(len(statuses)):
        activate_ancestors(order, starts, members, statuses[row])
