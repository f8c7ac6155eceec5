"""Probability tables of a mixed network, counted over all rows and not only the kernel sample."""

import math
from dataclasses import dataclass

import numpy as np

from skmbm.evidence import FlatGraph
from skmbm.network.nodes import ProbabilityTable
from skmbm.network.tables.em import build_dirichlet_prior
from skmbm.network.tables.network import TableNetwork, WeightedRows, count_observed_families
from skmbm.network.tables.scores import MAX_SEARCH_CELLS, StructureCriterion, TableScores


@dataclass(frozen=True)
class CategoricalRows:
    """The categorical values of all training rows, which may outnumber the kernel sample.

    Attributes
    ----------
    nodes : list of int
        The nodes that can have tables.
    n_states : ndarray of shape (n_nodes,)
    matrix : ndarray of shape (n_rows, n_nodes)
    weights : ndarray of shape (n_rows,)
    """

    nodes: list[int]
    n_states: np.ndarray
    matrix: np.ndarray
    weights: np.ndarray

    def has_table(self, family: list[int]) -> bool:
        """Return whether `family` is all categorical, with at most `MAX_SEARCH_CELLS` cells."""
        sizes = self.n_states[family].tolist()
        return {*family} <= {*self.nodes} and math.prod(sizes) <= MAX_SEARCH_CELLS

    def complete_codes(
        self, nodes: list[int], missing_mask: np.ndarray, draws: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return complete codes of `nodes`, and their weights.

        Rows in which all `nodes` are observed are used directly. The others are represented by
        a sample with `weights`, whose values in `missing_mask` are taken from `draws`, of shape
        (n_rows, n_completions, n_nodes).
        """
        is_complete = ~np.isnan(self.matrix[:, nodes]).any(axis=1)
        is_incomplete = missing_mask[:, nodes].any(axis=1)
        completion_weights = (
            weights[is_incomplete] / weights[is_incomplete].sum() * self.weights[~is_complete].sum()
        )
        completion_weights = completion_weights.repeat(draws.shape[1]) / draws.shape[1]
        codes = np.vstack(
            [
                self.matrix[:, nodes][is_complete],
                draws[is_incomplete][..., nodes].reshape(len(completion_weights), len(nodes)),
            ]
        )
        return codes.astype(np.int16), np.r_[self.weights[is_complete], completion_weights]

    def fit_table(
        self, family: list[int], codes: np.ndarray, weights: np.ndarray, prior: float | None
    ) -> ProbabilityTable:
        """Return the table of `family` from complete `codes`; rows with zero count are uniform."""
        n_parents = len(family) - 1
        layout = FlatGraph(self.n_states[family], [*[()] * n_parents, range(n_parents)])
        counts = count_observed_families(layout, WeightedRows(codes, weights))
        network = TableNetwork.from_counts(layout, counts + build_dirichlet_prior(layout, prior))
        return ProbabilityTable(network.tables[-1])


class CategoricalScores:
    """The per-row score gain of parents, under the criterion for probability tables.

    Parameters
    ----------
    rows : CategoricalRows
    codes, weights : ndarray
        From `CategoricalRows.complete_codes`, for all of its nodes.
    n_rows : float
        The effective sample size of `codes`.
    criterion : StructureCriterion
    """

    def __init__(
        self,
        rows: CategoricalRows,
        codes: np.ndarray,
        weights: np.ndarray,
        n_rows: float,
        criterion: StructureCriterion,
    ) -> None:
        self.nodes = rows.nodes
        self.has_table = rows.has_table
        self._n_rows = n_rows
        self._score_cache: dict[tuple[int, ...], tuple[float, np.ndarray]] = {}
        if self.nodes:
            n_states = rows.n_states[self.nodes]
            weight_divisor = weights.sum() / n_rows
            self._scores = TableScores(codes, weights, weight_divisor, n_states, criterion)

    def compute_gain(self, node: int, parents: list[int]) -> float:
        """Return the per-row gain of `parents` for `node`, relative to no parents."""
        return (
            self._score_family(node, parents)[0] - self._score_family(node, [])[0]
        ) / self._n_rows

    def compute_toggle_gains(self, node: int, parents: list[int]) -> np.ndarray:
        """Return the further gain of adding or dropping each of `nodes`."""
        score, toggled = self._score_family(node, parents)
        return (toggled - score) / self._n_rows

    def _score_family(self, node: int, parents: list[int]) -> tuple[float, np.ndarray]:
        key = node, *parents
        if key not in self._score_cache:
            node_index, *parent_indices = map(self.nodes.index, key)
            self._score_cache[key] = self._scores(node_index, parent_indices)
        return self._score_cache[key]
