"""A network represented as one conditional per node, as the samplers require."""

from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np

from skmbm._runtime.random import derive_seeds, draw_labels, generate_seeds
from skmbm.evidence.ancestors import sort_topologically
from skmbm.network.graph import Parents


class NetworkNode(Protocol):
    """One node's distribution given its parents.

    `states` has one column per parent, then one for the node. An observed category code may
    be fractional, which represents a value between two ordinal levels of the training data.
    """

    def log_density(self, states: np.ndarray) -> np.ndarray:
        """Return the log density, or log probability, of the last column."""

    def draw_values(self, states: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Draw the last column of `states` from `log_density`, with one of `seeds` per row."""

    def sample_within_bounds(self, states: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Draw the last column of `states` within the column's bounds, for output to the user."""

    def compute_expectations(self, states: np.ndarray) -> np.ndarray:
        """Return per row the category probabilities, or the two moments of a numeric node."""


class ContinuousNode(NetworkNode, Protocol):
    """A node with a numeric family member, with the methods that numeric samplers require."""

    def compute_moments(self, values: np.ndarray) -> np.ndarray:
        """Return the two functions of `values` whose means `compute_expectations` returns."""

    def compute_log_density_bounds(self, values: np.ndarray) -> np.ndarray:
        """Return an upper bound on the log density of `values`, over all parent states."""

    @property
    def resolutions(self) -> np.ndarray:
        """For each member of the family, the shortest distance over which the density changes."""


@dataclass(frozen=True)
class NodeNetwork:
    """A graph with one conditional per node. `n_states` is 0 for a numeric node."""

    parents: Parents
    n_states: np.ndarray
    conditionals: tuple[NetworkNode, ...]

    def get_family(self, node: int) -> list[int]:
        """Return the parents of `node`, followed by `node`."""
        return [*self.parents[node], node]

    def get_continuous_node(self, node: int) -> ContinuousNode:
        """Return the conditional of `node`, which must be numeric or have a numeric parent."""
        return cast(ContinuousNode, self.conditionals[node])

    def sample(self, n_rows: int, seed: int) -> np.ndarray:
        """Sample `n_rows` new rows by ancestral sampling."""
        rows = np.zeros((n_rows, len(self.parents)))
        seeds = generate_seeds(n_rows, seed)
        for node in sort_topologically(self.parents):
            family = rows.take(self.get_family(node), axis=1)
            rows[:, node] = self.conditionals[node].sample_within_bounds(
                family, derive_seeds(seeds, node)
            )
        return rows


@dataclass(frozen=True)
class ProbabilityTable:
    """A conditional probability table, with one axis for each member of the family."""

    probabilities: np.ndarray

    def log_density(self, states: np.ndarray) -> np.ndarray:
        """Return the log probability of the last column, given the others."""
        with np.errstate(divide="ignore"):
            return np.log(self._look_up_probabilities(states)[:, 0])

    def draw_values(self, states: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Draw the last column, given the others."""
        return draw_labels(self.compute_expectations(states), seeds)

    sample_within_bounds = draw_values

    def compute_expectations(self, states: np.ndarray) -> np.ndarray:
        """Return the probabilities of the last column, given the others."""
        return self._look_up_probabilities(states[:, :-1])

    def _look_up_probabilities(self, states: np.ndarray) -> np.ndarray:
        """Index the leading axes by `states`; fractional states use simplex interpolation."""
        sizes = np.array(self.probabilities.shape[: states.shape[1]], np.intp)
        table = self.probabilities.reshape(sizes.prod(), -1)
        strides = sizes.prod() // sizes.cumprod()
        fractions, codes = np.modf(np.clip(states, 0, sizes - 1))
        cell_indices = (codes.astype(np.intp) * strides).sum(axis=1)
        if not fractions.any():
            return table[cell_indices]
        result = np.zeros((len(states), table.shape[1]))
        remaining_weight = np.ones(len(states))
        for axes in np.argsort(-fractions, axis=1).T:
            fraction = fractions[np.arange(len(states)), axes]
            result += (remaining_weight - fraction)[:, None] * table[cell_indices]
            cell_indices = cell_indices + strides[axes] * (fraction > 0)
            remaining_weight = fraction
        return result + remaining_weight[:, None] * table[cell_indices]


def sum_over_chains(values: np.ndarray) -> np.ndarray:
    """Sum `values` over axis 1, in an order that does not depend on the number of rows."""
    return values.cumsum(axis=1)[:, -1]
