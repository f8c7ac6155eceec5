"""Directed acyclic graphs, stored as each node's tuple of parents."""

from collections.abc import Iterator
from graphlib import CycleError
from typing import NamedTuple

import numpy as np

from skmbm.evidence.ancestors import sort_topologically

Parents = tuple[tuple[int, ...], ...]

_N_CANDIDATE_GROUPS = 3


class GraphConstraints(NamedTuple):
    """Constraints on a structure search. The matrices are boolean, indexed by [child, parent]."""

    required: np.ndarray
    permitted: np.ndarray
    max_parents: np.ndarray  # For each node.

    def select_nodes(self, nodes: list[int]) -> GraphConstraints:
        """Return the constraints on the edges among `nodes`."""
        pairs = np.ix_(nodes, nodes)
        return GraphConstraints(
            self.required[pairs], self.permitted[pairs], self.max_parents[nodes]
        )

    def allows_graph(self, adjacency: np.ndarray) -> bool:
        """Return whether `adjacency`, which has the required edges, is acyclic and permitted."""
        if (adjacency & ~self.permitted).any() or (adjacency.sum(axis=1) > self.max_parents).any():
            return False
        try:
            sort_topologically(to_parents(adjacency))
        except CycleError:
            return False
        return True


def to_adjacency(parents: Parents) -> np.ndarray:
    """Convert `parents` to a [child, parent] adjacency matrix."""
    adjacency = np.zeros((len(parents), len(parents)), bool)
    for child, node_parents in enumerate(parents):
        adjacency[child, list(node_parents)] = True
    return adjacency


def to_parents(adjacency: np.ndarray) -> Parents:
    """Convert the [child, parent] matrix `adjacency` to parent tuples."""
    return tuple(tuple(np.flatnonzero(row).tolist()) for row in adjacency)


def get_children(parents: Parents) -> Parents:
    """Return each node's tuple of children in the graph `parents`."""
    children: list[list[int]] = [[] for _ in parents]
    for child, node_parents in enumerate(parents):
        for parent in node_parents:
            children[parent].append(child)
    return tuple(map(tuple, children))


def get_markov_blankets(parents: Parents) -> list[set[int]]:
    """Return each node's parents, children and children's other parents."""
    blankets: list[set[int]] = [set() for _ in parents]
    for child, node_parents in enumerate(parents):
        for member in (child, *node_parents):
            blankets[member].update((child, *node_parents))
    return [blanket - {node} for node, blanket in enumerate(blankets)]


def compute_elimination_order(parents: Parents, n_states: np.ndarray) -> np.ndarray:
    """Order the nodes greedily: fewest edges added to the moral graph, then smallest table."""
    moral_graph = get_markov_blankets(parents)
    log_sizes = np.log(n_states).tolist()

    def compute_cost(node: int) -> tuple[float, float]:
        adjacent_nodes = moral_graph[node]
        log_size = log_sizes[node] + sum(log_sizes[other] for other in adjacent_nodes)
        if len(adjacent_nodes) > 32:  # No table this large is built, so skip the quadratic count.
            return np.inf, log_size
        fill_in = sum(len(adjacent_nodes - moral_graph[other]) - 1 for other in adjacent_nodes)
        return fill_in, log_size

    costs = {node: compute_cost(node) for node in range(len(parents))}
    order = []
    while costs:
        node = min(costs, key=costs.__getitem__)
        order.append(node)
        del costs[node]
        adjacent_nodes = moral_graph[node]
        for other in adjacent_nodes:
            moral_graph[other] = (moral_graph[other] | adjacent_nodes) - {node, other}
        costs.update({other: compute_cost(other) for other in adjacent_nodes})
    return np.array(order, np.int64)


def iter_neighbour_graphs(parents: Parents, constraints: GraphConstraints) -> Iterator[Parents]:
    """Yield each permitted graph that adds, drops or reverses one edge."""
    adjacency = to_adjacency(parents)
    for child, parent in np.argwhere(~constraints.required):
        toggled = adjacency.copy()
        toggled[child, parent] ^= True
        reversed_graph = toggled.copy()
        reversed_graph[parent, child] = True
        for graph in [toggled, reversed_graph] if adjacency[child, parent] else [toggled]:
            if constraints.allows_graph(graph):
                yield to_parents(graph)


def find_compelled_edges(adjacency: np.ndarray, fixed_mask: np.ndarray) -> np.ndarray:
    """Return the edges with one direction in all equivalent graphs that keep `fixed_mask`.

    These are the edges of v-structures, and all that follow by the rules of Meek (1995).
    """
    linked = adjacency | adjacency.T
    edges = np.argwhere(adjacency)
    nonadjacent = ~linked & ~np.eye(len(linked), dtype=bool)
    compelled = adjacency & (fixed_mask | (adjacency @ nonadjacent))
    while True:
        n_compelled = compelled.sum()
        for child, parent in edges[~compelled[tuple(edges.T)]]:
            compelled_parents = compelled[child]
            undirected_neighbours = linked[parent] & ~compelled[parent] & ~compelled[:, parent]
            undirected_parents = compelled_parents & undirected_neighbours
            linked_parents = compelled_parents & linked[parent]
            distant_neighbours = undirected_neighbours & nonadjacent[child]
            compelled[child, parent] = (
                (compelled[parent] & nonadjacent[child]).any()
                or (compelled_parents & compelled[:, parent]).any()
                or nonadjacent[np.ix_(undirected_parents, undirected_parents)].any()
                or compelled[np.ix_(linked_parents, distant_neighbours)].any()
            )
        if compelled.sum() == n_compelled:
            return compelled


def generate_hidden_initial_graphs(
    parents: Parents, hidden: tuple[int, ...], constraints: GraphConstraints
) -> Iterator[Parents]:
    """Yield graphs in which `hidden` nodes replace the edges within a group of observed ones.

    The first group contains all observed nodes. The others are the neighbourhoods with the
    most edges, since an omitted common cause makes its children densely connected.
    """
    adjacency = to_adjacency(parents)
    is_observed = ~np.isin(np.arange(len(parents)), hidden)
    neighbourhoods = np.unique(
        (adjacency | adjacency.T | np.diag(is_observed)) & is_observed, axis=0
    )
    edge_counts = np.array([adjacency[np.ix_(group, group)].sum() for group in neighbourhoods])
    groups = [
        neighbourhoods[index]
        for index in np.argsort(-edge_counts)[: _N_CANDIDATE_GROUPS * len(hidden)]
    ]
    assignments = [[is_observed] * len(hidden)]
    assignments += [
        [groups[(first + n) % len(groups)] for n in range(len(hidden))]
        for first in range(_N_CANDIDATE_GROUPS)
    ]
    visited = set()
    for assignment in assignments:
        graph = constraints.required | (adjacency & np.outer(is_observed, is_observed))
        for group in assignment:
            graph &= constraints.required | ~np.outer(group, group)
        for node, group in zip(hidden, assignment, strict=True):
            for child in np.flatnonzero(group & ~graph[:, node]):
                graph[child, node] = True
                # Two hidden parents at most, so that the tables stay small.
                n_hidden_parents = graph[child, ~is_observed].sum()
                graph[child, node] = n_hidden_parents <= 2 and constraints.allows_graph(graph)
        if (initial_parents := to_parents(graph)) not in visited:
            visited.add(initial_parents)
            yield initial_parents
