"""Structure learning for a network of probability tables, from incomplete rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from skmbm.evidence import FlatGraph, approximate_log_evidence
from skmbm.network.graph import (
    GraphConstraints,
    Parents,
    generate_hidden_initial_graphs,
    iter_neighbour_graphs,
    to_parents,
)
from skmbm.network.interactions import Triple, find_interacting_triples
from skmbm.network.search import DEFAULT_MAX_SCORE_DROP, OrderSearch
from skmbm.network.tables.em import TableEM, TableEvidenceModel, build_dirichlet_prior
from skmbm.network.tables.network import TableNetwork, WeightedRows, count_observed_families
from skmbm.network.tables.scores import MAX_SEARCH_CELLS, StructureCriterion, TableScores

_MAX_REFINEMENT_ROUNDS = 12
_HIDDEN_EM_STEPS = 15
_MIN_SCORE_GAIN = 1.0
_MAX_COMPLETIONS_PER_ROW = 64
_COMPLETE_DATA_PERTURBATIONS = 16
_SCORE_DROP_REFERENCE_ROW_COUNT = 5_000  # Above this, `max_score_drop` scales with the row count.


class StructuralEMRound(NamedTuple):
    """One structural EM round. Large moves need few completions; near ties, few perturbations."""

    n_completions: float  # Total; at least one per row is used.
    perturbations_per_node: float
    row_weight: float = 1.0  # Weight of each row in the score.


_INITIAL_ROUND = StructuralEMRound(5_000, 0)
_EXPLORATION_ROUND = StructuralEMRound(10_000, 2)
REFINEMENT_ROUND = StructuralEMRound(20_000, 0)


class ScoredNetwork(NamedTuple):
    """A network and its observed-data score."""

    network: TableNetwork
    score: float


@dataclass(frozen=True)
class TableLearner:
    """Searches for the graph with the best score. Hidden nodes are the last ones."""

    em: TableEM
    n_states: np.ndarray
    hidden: tuple[int, ...]
    constraints: GraphConstraints
    criterion: str
    prior: float  # Positive, since zero probabilities are fixed points of EM.
    search_effort: float
    rng: np.random.Generator
    verbose: int = 0

    def run_structural_em(self) -> TableNetwork:
        """Run Friedman's structural EM; with hidden nodes, from several graphs."""
        observed_network = self._run_rounds(
            self._initialize_network(to_parents(self.constraints.required))
        )
        if not self.hidden:
            return observed_network
        initial_graphs = generate_hidden_initial_graphs(
            observed_network.layout.parents, self.hidden, self.constraints
        )
        results = (
            self.em.fit(layout, self._build_prior(layout), self.rng)
            for layout in map(self._build_layout, initial_graphs)
        )
        networks = (self._run_rounds(result.network) for result in results)
        return max(networks, key=lambda network: self.score_network(network).score)

    def run_em_per_graph(self) -> TableNetwork:
        """Hill-climb by single-edge changes, running parametric EM on every neighbouring graph."""
        start = to_parents(self.constraints.required)
        if self.hidden:
            start = next(generate_hidden_initial_graphs(start, self.hidden, self.constraints))
        best = self._fit_and_score(start)
        while True:
            candidates = map(
                self._fit_and_score, self._iter_neighbours(best.network.layout.parents)
            )
            candidate = max(candidates, key=lambda candidate: candidate.score, default=best)
            if candidate.score <= best.score + self.em.tol * self.em.rows.weights.sum():
                return best.network
            best = candidate

    def score_network(self, network: TableNetwork) -> ScoredNetwork:
        """Score `network` by BIC, or by Cheeseman-Stutz, which equals BDeu on complete rows."""
        method = "cs-map" if self.criterion == "bdeu" else "bic-map"
        alphas = self._build_prior(network.layout)
        evidence = approximate_log_evidence(
            TableEvidenceModel(network, self.em), method, network.theta, alphas
        )
        return ScoredNetwork(
            network, evidence - self._criterion.edge_cost * sum(map(len, network.layout.parents))
        )

    @cached_property
    def _observed_fraction(self) -> float:
        """The fraction of observed values, over the columns that have any."""
        observed_fractions = np.average(
            self.em.rows.codes >= 0, axis=0, weights=self.em.rows.weights
        )
        return (
            float(observed_fractions[observed_fractions > 0].mean())
            if observed_fractions.any()
            else 1.0
        )

    @property
    def _n_cycles(self) -> int:
        """The number of rounds that overweight the rows: 0 up to 7% missing, 4 from 50%."""
        return min(math.ceil(7 * (0.93 - self._observed_fraction)), 4)

    @property
    def _missingness_multiplier(self) -> int:
        """Multiplier of the EM step count and `max_score_drop`; it grows with the missing rate."""
        return max(1, 2 * self._n_cycles - 1)

    @cached_property
    def _triples(self) -> list[Triple]:
        return find_interacting_triples(*self.em.rows, self.rng)

    @property
    def _criterion(self) -> StructureCriterion:
        n_rows = self.em.rows.weights.sum()
        return StructureCriterion.from_name(self.criterion, self.prior, n_rows, len(self.n_states))

    def _run_rounds(self, network: TableNetwork) -> TableNetwork:
        """Alternate between completing the rows, searching on them and refitting `network`.

        Completions are sampled from the current graph, so they underestimate the gain of an
        absent edge and overestimate that of a present one, increasingly with the missing rate.
        Early rounds therefore alternate between overweighting the rows, which adds edges, and
        underweighting them.
        """
        rows = self.em.rows
        if rows.codes.min() >= 0:
            return self._search_graph(
                network, rows, 1, _COMPLETE_DATA_PERTURBATIONS, self.constraints
            )
        weight_factor = max(self._observed_fraction**2, 0.2)
        cycle = [
            StructuralEMRound(5_000 / weight_factor + 2_500, 0, 1 / weight_factor),
            StructuralEMRound(5_000, 0.5, weight_factor),
        ]
        n_steps = _HIDDEN_EM_STEPS if self.hidden else self._missingness_multiplier
        rounds = [
            _INITIAL_ROUND,
            *(cycle * self._n_cycles)[:-1],
            StructuralEMRound(5_000, 1.5, weight_factor**0.5),
            _EXPLORATION_ROUND,
        ]
        for round_config in tqdm(rounds, "Structural EM", disable=not self.verbose):
            network = self._run_round(network, round_config, n_steps)
        return self._refine_network(network, n_steps)

    def _refine_network(self, network: TableNetwork, n_steps: int) -> TableNetwork:
        """Repeat the search with more completions while the observed-data score increases."""
        score = None
        for _ in range(_MAX_REFINEMENT_ROUNDS):
            refined = self._run_round(network, REFINEMENT_ROUND, n_steps)
            if refined.layout.parents == network.layout.parents:
                return refined
            previous_score = self.score_network(network).score if score is None else score
            score = self.score_network(refined).score
            network = refined if score > previous_score else network
            if score < previous_score + _MIN_SCORE_GAIN:
                break
        return network

    def _run_round(
        self, network: TableNetwork, round_config: StructuralEMRound, n_steps: int
    ) -> TableNetwork:
        em = self.em
        constraints = self.constraints
        n_completions_per_row = int(
            np.clip(
                round_config.n_completions // em.rows.weights.sum(), 1, _MAX_COMPLETIONS_PER_ROW
            )
        )
        completed = network.sample_completions(
            em.rows, n_completions_per_row, em.sampler, em.workers, self.rng
        )
        # Unconstrained, the graph would become too dense for exact inference.
        if round_config.row_weight > 1:
            incremented_parent_counts = [
                len(node_parents) + 1 for node_parents in network.layout.parents
            ]
            max_parents = np.minimum(constraints.max_parents, incremented_parent_counts)
            constraints = constraints._replace(max_parents=max_parents)
        network = self._search_graph(
            network,
            completed,
            n_completions_per_row / round_config.row_weight,
            round_config.perturbations_per_node,
            constraints,
        )
        return em.run_em(network, self._build_prior(network.layout), n_steps).network

    def _search_graph(
        self,
        start: TableNetwork,
        rows: WeightedRows,
        n_completions_per_row: float,
        perturbations_per_node: float,
        constraints: GraphConstraints,
    ) -> TableNetwork:
        """Return the best network for complete `rows`, weighted per `n_completions_per_row`."""
        n_rows = self.em.rows.weights.sum()
        scores = TableScores(*rows, n_completions_per_row, self.n_states, self._criterion)
        max_score_drop = (
            DEFAULT_MAX_SCORE_DROP
            * max(n_rows / _SCORE_DROP_REFERENCE_ROW_COUNT, 1)
            * self._missingness_multiplier
        )
        search = OrderSearch(
            scores, constraints, start.layout.parents, self.rng, self._triples, max_score_drop
        )
        layout = self._build_layout(
            search.optimize_graph(
                int(perturbations_per_node * self.search_effort * len(self.n_states))
            )
        )
        counts = count_observed_families(layout, rows) / n_completions_per_row
        return TableNetwork.from_counts(layout, counts + self._build_prior(layout))

    def _iter_neighbours(self, parents: Parents) -> Iterator[Parents]:
        for graph in iter_neighbour_graphs(parents, self.constraints):
            shapes = (
                self.n_states[[*node_parents, node]].tolist()
                for node, node_parents in enumerate(graph)
            )
            if max(map(math.prod, shapes)) <= MAX_SEARCH_CELLS:
                yield graph

    def _fit_and_score(self, parents: Parents) -> ScoredNetwork:
        layout = self._build_layout(parents)
        return self.score_network(self.em.fit(layout, self._build_prior(layout), self.rng).network)

    def _initialize_network(self, parents: Parents) -> TableNetwork:
        return next(self.em.generate_initial_networks(self._build_layout(parents), self.rng))

    def _build_layout(self, parents: Parents) -> FlatGraph:
        return FlatGraph(self.n_states, parents, self.hidden)

    def _build_prior(self, layout: FlatGraph) -> np.ndarray:
        return build_dirichlet_prior(layout, self.prior)
