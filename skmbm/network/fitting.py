"""Structure learning and parameter fitting, from a validated configuration and training data."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skmbm._runtime.random import draw_seed
from skmbm.evidence import FlatGraph
from skmbm.models.parzen.space import KernelSpace
from skmbm.models.parzen.training import ParzenRows
from skmbm.network.config import NetworkConfig
from skmbm.network.declarations import MAX_STATES, NodeSchema
from skmbm.network.gibbs import NetworkGibbsSampler
from skmbm.network.graph import GraphConstraints, Parents, to_adjacency, to_parents
from skmbm.network.models import NetworkModel
from skmbm.network.parzen.categorical import CategoricalRows
from skmbm.network.parzen.learning import ParzenLearner
from skmbm.network.parzen.model import ParzenNetworkModel
from skmbm.network.tables.em import EMResult, TableEM, build_dirichlet_prior
from skmbm.network.tables.learning import REFINEMENT_ROUND, TableLearner
from skmbm.network.tables.model import TableNetworkModel
from skmbm.network.tables.network import TableNetwork

MAX_EM_PER_GRAPH_NODES = 12
MAX_TABLE_SEARCH_NODES = 1000
MAX_PARZEN_SEARCH_NODES = 100


class FittedNetwork(NamedTuple):
    """A fitted model, its notes and, if all nodes are tables, the result of the last EM run."""

    model: NetworkModel
    notes: list[str]
    em_result: EMResult | None


@dataclass(frozen=True)
class NetworkTask:
    """Training data to fit. With `constraints`, the graph is learned, starting from `parents`."""

    config: NetworkConfig
    nodes: NodeSchema
    matrix: np.ndarray
    weights: np.ndarray | None
    parents: Parents
    constraints: GraphConstraints | None

    def check_limits(self) -> None:
        """Raise `ValueError` if a size limit is exceeded, or if BDeu has `prior=None`."""
        config = self.config
        n_states = self.nodes.n_states
        if n_states.all():
            self.nodes.check_table_sizes(self.parents)
        if self.constraints is None:
            return
        if n_states.any() and config.prior is None and config.criterion == "bdeu":
            raise ValueError('criterion="bdeu" needs a prior, but prior=None. Use criterion="bic".')
        if not n_states.all():
            _check_node_count(
                len(n_states), MAX_PARZEN_SEARCH_NODES, "A search with numeric columns"
            )
        max_nodes = (
            MAX_EM_PER_GRAPH_NODES if config.algorithm == "em-per-graph" else MAX_TABLE_SEARCH_NODES
        )
        _check_node_count(int((n_states > 0).sum()), max_nodes, f"algorithm={config.algorithm!r}")

    def fit(self) -> FittedNetwork:
        """Return the fitted network."""
        rng = np.random.default_rng(self.config.sampler.seed)
        if self.nodes.n_states.all():
            result = self._fit_tables(rng)
            return FittedNetwork(TableNetworkModel(result.network), [], result)
        rows, learner = self._create_parzen_learner(rng)
        parents, X_completed = self._learn_mixed_graph(learner)
        model = ParzenNetworkModel(
            learner.fit(X_completed, parents), learner.space, self.nodes.ordinal_nodes
        )
        notes = rows.format_notes(len(X_completed), self.config.max_kernels)
        return FittedNetwork(model, notes + learner.space.format_notes(rows.columns), None)

    def learn_graph(self) -> Parents:
        """Return only the learned graph, which is cheaper than `fit`."""
        rng = np.random.default_rng(self.config.sampler.seed)
        if not self.nodes.n_states.all():
            return self._learn_mixed_graph(self._create_parzen_learner(rng)[1])[0]
        em = self.config.create_em(self.matrix, self.weights)
        hidden = self.nodes.hidden_indices
        initial_layout = FlatGraph(self.nodes.n_states, self.parents, hidden)
        return self._learn_table_network(em, initial_layout, self.constraints, rng).layout.parents

    def _fit_tables(self, rng: np.random.Generator) -> EMResult:
        em = self.config.create_em(self.matrix, self.weights)
        prior = self.config.prior
        layout = FlatGraph(self.nodes.n_states, self.parents, self.nodes.hidden_indices)
        if self.constraints is None:
            return em.fit(layout, build_dirichlet_prior(layout, prior), rng)
        network = self._learn_table_network(em, layout, self.constraints, rng)
        return em.run_em(network, build_dirichlet_prior(network.layout, prior))

    def _learn_table_network(
        self,
        em: TableEM,
        initial_layout: FlatGraph,
        constraints: GraphConstraints | None,
        rng: np.random.Generator,
    ) -> TableNetwork:
        """Return strictly positive tables for `initial_layout`, or for the learned graph."""
        config = self.config
        prior = self.config.prior or 1.0
        if constraints is None:
            return em.fit(initial_layout, build_dirichlet_prior(initial_layout, prior), rng).network
        learner = TableLearner(
            em,
            initial_layout.n_states,
            initial_layout.hidden,
            constraints,
            config.criterion,
            prior,
            config.search_effort,
            rng,
            config.workers.verbose,
        )
        is_em_per_graph = config.algorithm == "em-per-graph"
        return learner.run_em_per_graph() if is_em_per_graph else learner.run_structural_em()

    def _create_parzen_learner(self, rng: np.random.Generator) -> tuple[ParzenRows, ParzenLearner]:
        config = self.config
        nodes = self.nodes
        n_states = self.nodes.n_states
        rows = ParzenRows.from_matrix(self.matrix, nodes.columns, self.weights, config.max_kernels)
        space = KernelSpace.from_rows(rows, np.arange(len(n_states)), config.support)
        space = space.apply_log_scale(rows, space.detect_skewed_columns(rows))
        sample = rows.sample_subset(config.max_kernels, draw_seed(rng))
        sample = sample.take_rows(rng.permutation(len(sample.matrix)))
        table_nodes = np.flatnonzero((n_states > 0) & (n_states <= MAX_STATES)).tolist()
        codes = np.where(n_states == 1, 0.0, rows.matrix)
        return rows, ParzenLearner(
            space.transform_for_fit(sample.matrix),
            sample.weights,
            CategoricalRows(table_nodes, n_states, codes, rows.weights),
            space,
            nodes.hidden_indices,
            nodes.ordinal_nodes,
            config.trend,
            config.criterion,
            config.prior,
            rng,
            config.workers,
        )

    def _learn_mixed_graph(self, learner: ParzenLearner) -> tuple[Parents, np.ndarray]:
        """Return the graph and completed rows, learning the categorical subnetwork first."""
        adjacency = to_adjacency(self.parents)
        X_completed = learner.initialize_completion(self.parents)
        categorical_nodes = [
            node for node in learner.categorical_rows.nodes if node not in learner.hidden
        ]
        submatrix_index = np.ix_(categorical_nodes, categorical_nodes)
        constraints = self.constraints
        parents = to_parents(adjacency[submatrix_index])
        families = (
            [categorical_nodes[n] for n in (*node_parents, node)]
            for node, node_parents in enumerate(parents)
        )
        if len(categorical_nodes) > 1 and all(map(learner.categorical_rows.has_table, families)):
            em = self.config.create_em(
                learner.categorical_rows.matrix[:, categorical_nodes],
                learner.categorical_rows.weights,
            )
            initial_layout = FlatGraph(self.nodes.n_states[categorical_nodes], parents)
            categorical_constraints = constraints and constraints.select_nodes(categorical_nodes)
            network = self._learn_table_network(
                em, initial_layout, categorical_constraints, learner.rng
            )
            sampler = NetworkGibbsSampler(draw_seed(learner.rng), n_chains=1, n_sweeps=2)
            codes = np.ascontiguousarray(learner.rows[:, categorical_nodes])
            draws = sampler.sample_states(
                network.nodes, codes, replace(learner.workers, verbose=0)
            )[1]
            X_completed[:, categorical_nodes] = draws[:, 0]
            adjacency[submatrix_index] = to_adjacency(network.layout.parents)
            if constraints is not None:
                n_completions_per_row = int(
                    np.clip(REFINEMENT_ROUND.n_completions // em.rows.weights.sum(), 1, 8)
                )
                completed = network.sample_completions(
                    em.rows, n_completions_per_row, em.sampler, em.workers, learner.rng
                )
                learner = replace(learner, categorical_completions=completed)
        if constraints is None:
            return self.parents, X_completed
        # Required edges through numeric nodes may form a cycle with the categorical subgraph.
        initial_parents = (
            to_parents(adjacency) if constraints.allows_graph(adjacency) else self.parents
        )
        return learner.learn_graph(
            X_completed, initial_parents, constraints, self.config.search_effort
        )


def _check_node_count(n_nodes: int, max_nodes: int, search_name: str) -> None:
    if n_nodes > max_nodes:
        raise ValueError(
            f"{search_name} can learn a graph of up to {max_nodes:,} nodes, and there are "
            f"{n_nodes:,}. Pass fewer columns, or give the graph as edges."
        )
