"""Bootstrap frequencies of each edge and of each of its directions."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm._runtime.validation import check_number
from skmbm.network.fitting import NetworkTask
from skmbm.network.graph import find_compelled_edges, to_adjacency

if TYPE_CHECKING:
    import networkx

Edge = tuple[Hashable, Hashable]
_MAX_REPR_EDGES = 60


@dataclass(frozen=True, repr=False)
class EdgeStrength:
    """Bootstrap frequencies of a network's edges, from `BayesianNetwork.edge_strength`.

    Attributes
    ----------
    strength : dict
        For each (parent, child), in both orders, the fraction of resamples that link the two. A
        pair that none of them links is absent.
    direction : dict
        For the same keys, the fraction of those resamples with that edge direction. An edge
        that an equivalent graph reverses counts half for each direction.
    nodes, hidden : tuple
        The names of all the nodes, and of the hidden ones.
    n_resamples : int
    """

    strength: dict[Edge, float]
    direction: dict[Edge, float]
    nodes: tuple[Hashable, ...]
    hidden: tuple[Hashable, ...]
    n_resamples: int

    def edges(self, threshold: float = 0.5) -> list[Edge]:
        """Return the edges of strength >= `threshold` in majority direction, strongest first."""
        threshold = check_number("threshold", threshold, 0, 1)
        strength_by_edge = dict[Edge, float]()
        for (parent, child), strength in self.strength.items():
            is_majority_direction = (
                self.direction[parent, child] >= 0.5 and (child, parent) not in strength_by_edge
            )
            if is_majority_direction and strength >= threshold:
                strength_by_edge[parent, child] = strength
        return sorted(strength_by_edge, key=lambda edge: -strength_by_edge[edge])

    def to_dict(self) -> dict[str, list[Any]]:
        """Return a dict of columns with one row per edge, for constructing a data frame."""
        edges = self.edges(0)
        return {
            "parent": [parent for parent, _ in edges],
            "child": [child for _, child in edges],
            "strength": [self.strength[edge] for edge in edges],
            "direction": [self.direction[edge] for edge in edges],
        }

    def to_networkx(self, threshold: float = 0.5) -> networkx.DiGraph:
        """Return the graph of `edges`, each with "weight" and "direction". It may have cycles."""
        import networkx

        graph: networkx.DiGraph = networkx.DiGraph()
        graph.add_nodes_from((node, {"hidden": node in self.hidden}) for node in self.nodes)
        for edge in self.edges(threshold):
            graph.add_edge(*edge, weight=self.strength[edge], direction=self.direction[edge])
        return graph

    def __repr__(self) -> str:
        edges = self.edges(0)
        names = [f"{parent} -> {child}" for parent, child in edges[:_MAX_REPR_EDGES]]
        width = max(map(len, ["edge", *names]))
        lines = [f"{'edge':<{width}}  strength  direction"] + [
            f"{name:<{width}}  {self.strength[edge]:8.2f}  {self.direction[edge]:9.2f}"
            for name, edge in zip(names, edges, strict=False)
        ]
        if len(edges) > _MAX_REPR_EDGES:
            lines.append(f"and {len(edges) - _MAX_REPR_EDGES:,} weaker links")
        return "\n".join(lines)


def bootstrap_edges(task: NetworkTask, n_resamples: int) -> EdgeStrength:
    """Learn a graph from each of `n_resamples` bootstrap resamples of the rows of `task`."""
    config = task.config
    names = task.nodes.names
    seeds = np.random.default_rng(config.sampler.seed).integers(2**31, size=n_resamples).tolist()
    serial_task = replace(task, config=replace(config, workers=Workers(1)))
    with warnings.catch_warnings(action="ignore"):  # `fit` already emitted these warnings.
        doubled_counts = sum(
            config.workers.map(partial(_count_edge_directions, serial_task), seeds, "Resamples")
        )
    direction_counts = np.asarray(doubled_counts).T / 2
    link_counts = direction_counts + direction_counts.T
    pairs = np.argwhere(link_counts).tolist()
    return EdgeStrength(
        {(names[a], names[b]): float(link_counts[a, b] / n_resamples) for a, b in pairs},
        {(names[a], names[b]): float(direction_counts[a, b] / link_counts[a, b]) for a, b in pairs},
        tuple(names),
        tuple(task.nodes.hidden),
        n_resamples,
    )


def _count_edge_directions(task: NetworkTask, seed: int) -> np.ndarray:
    """Return one resample's [child, parent] counts: 2 if compelled, else 1 per direction."""
    weights = np.ones(len(task.matrix)) if task.weights is None else task.weights
    n_rows = max(round(weights.sum()), 1)
    counts = np.random.default_rng(seed).multinomial(n_rows, weights / weights.sum())
    config = replace(task.config, sampler=replace(task.config.sampler, seed=seed))
    adjacency = to_adjacency(replace(task, config=config, weights=counts * 1.0).learn_graph())
    assert task.constraints is not None
    # Parzen scores distinguish edge directions that table scores cannot.
    is_numeric = task.nodes.n_states == 0
    fixed_mask = (
        task.constraints.required | ~task.constraints.permitted.T | is_numeric | is_numeric[:, None]
    )
    compelled = find_compelled_edges(adjacency, fixed_mask)
    return (adjacency.astype(np.int16) + compelled + (adjacency & ~compelled).T).astype(np.int32)
