"""Learning a network with numeric nodes, by stochastic EM if values are missing."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import stats
from sklearn.cluster import kmeans_plusplus
from sklearn.impute import KNNImputer
from sklearn.metrics import pairwise_distances_argmin

from skmbm._runtime.parallel import Workers
from skmbm._runtime.random import draw_seed
from skmbm.models.parzen.bandwidth import BandwidthConfig, fit_parzen_conditional
from skmbm.models.parzen.family_score import FamilyScorer
from skmbm.models.parzen.space import KernelSpace
from skmbm.network.gibbs import NetworkGibbsSampler
from skmbm.network.graph import GraphConstraints, Parents, get_children, to_adjacency
from skmbm.network.interactions import Triple, find_interacting_triples
from skmbm.network.nodes import NetworkNode, NodeNetwork
from skmbm.network.parzen.categorical import CategoricalRows, CategoricalScores
from skmbm.network.parzen.node import ParzenNode
from skmbm.network.parzen.scores import ParzenScores
from skmbm.network.search import DEFAULT_MAX_SCORE_DROP, OrderSearch
from skmbm.network.tables.network import WeightedRows
from skmbm.network.tables.scores import StructureCriterion
from skmbm.numerics.statistics import compute_effective_sample_size
from skmbm.table.duplicates import find_float_duplicate_groups

_N_IMPUTATION_ROUNDS = 2  # After each search.
_N_HIDDEN_IMPUTATION_ROUNDS = 6
_PERTURBATIONS_PER_NODE = 0.5
_TABLE_PERTURBATIONS_PER_NODE = 6
_BANDWIDTH_TOLERANCE = 3e-4  # A tighter tolerance does not improve held-out likelihood.
_TABLE_COMPLETION_COUNT = 3000  # Total completions over all rows, for the table counts.
_N_BINS = 3  # Per numeric column, in the interaction screen.
_ORDINAL_STEP = 0.5  # Lets an ordinal parent's kernels be as narrow as a categorical one's.
_IMPUTATION_QUERY_COUNT = 128  # Leave-one-out queries in fits used only for imputation.


@dataclass(frozen=True)
class ParzenLearner:
    """Fits each all-categorical family as a table, and each other one as a Parzen conditional.

    Attributes
    ----------
    rows : ndarray of shape (n_rows, n_nodes)
        A standardised sample in random order, NaN where missing. Hidden nodes are last.
    weights : ndarray of shape (n_rows,)
    categorical_rows : CategoricalRows
    space : KernelSpace
    hidden, ordinal_nodes : tuple of int
    trend, criterion, prior
        As in `BayesianNetwork`.
    rng : Generator
    workers : Workers
    categorical_completions : WeightedRows or None
        Completions of all rows by a network of only the non-hidden categorical nodes. The
        structure search takes its counts from them.
    """

    rows: np.ndarray
    weights: np.ndarray
    categorical_rows: CategoricalRows
    space: KernelSpace
    hidden: tuple[int, ...]
    ordinal_nodes: tuple[int, ...]
    trend: str | None
    criterion: str
    prior: float | None
    rng: np.random.Generator
    workers: Workers
    categorical_completions: WeightedRows | None = None

    def initialize_completion(self, parents: Parents) -> np.ndarray:
        """Impute from the nearest neighbour, and initialise each hidden node by clustering."""
        layout = self.space.standardizer.layout
        imputer = KNNImputer(n_neighbors=1, keep_empty_features=True)
        X_completed = imputer.set_output(transform="default").fit_transform(self.rows)
        # A row with no neighbour gets the column mean, which is not a valid category code.
        X_completed = np.where(layout.numeric_mask, X_completed, np.rint(X_completed))
        for node in self.hidden:
            children = list(get_children(parents)[node])
            points = X_completed[:, children] if children else X_completed
            n_clusters = min(layout.n_labels[node], len(X_completed))
            centers, _ = kmeans_plusplus(points, n_clusters, random_state=draw_seed(self.rng))
            X_completed[:, node] = pairwise_distances_argmin(points, centers)
        return np.ascontiguousarray(X_completed)

    def learn_graph(
        self,
        X_completed: np.ndarray,
        initial_parents: Parents,
        constraints: GraphConstraints,
        search_effort: float,
    ) -> tuple[Parents, np.ndarray]:
        """Return the best graph, and `X_completed` as updated by the search."""
        if self._missing_mask.any():
            initial_parents = self._search_graph(X_completed, initial_parents, constraints, 0)
            X_completed = self._resample_missing(X_completed[:, None], initial_parents)[:, 0]
        parents = self._search_graph(X_completed, initial_parents, constraints, search_effort)
        return parents, X_completed

    def fit(self, X_completed: np.ndarray, parents: Parents) -> NodeNetwork:
        """Fit the nodes of the graph `parents`, starting from `X_completed`."""
        draws = X_completed[:, None]
        if self._missing_mask.any():
            # Kernels use one completion, but with few rows the table counts can average several.
            n_completions = (
                _TABLE_COMPLETION_COUNT
                // len(X_completed)
                * self._missing_mask[:, self.categorical_rows.nodes].any()
            )
            draws = self._resample_missing(
                draws.repeat(np.clip(n_completions, 1, 16), axis=1), parents
            )
        row_mask = np.ones(len(X_completed), bool)
        bandwidth_config = BandwidthConfig(max_kernels=len(X_completed))
        return self._fit_network(draws, parents, row_mask, bandwidth_config, self.workers)

    @cached_property
    def _missing_mask(self) -> np.ndarray:
        return np.isnan(self.rows)

    @cached_property
    def _training_mask(self) -> np.ndarray:
        """The values used as kernel centres: the observed ones, and all those of hidden nodes."""
        return ~self._missing_mask | np.isin(np.arange(self.rows.shape[1]), self.hidden)

    @cached_property
    def _duplicate_group_ids(self) -> np.ndarray:
        """The first duplicate of each row. Equal rows with no numeric value count as distinct."""
        group_ids = find_float_duplicate_groups(
            self.rows[:, : self.rows.shape[1] - len(self.hidden)]
        )
        numeric_mask = self.space.standardizer.layout.numeric_mask
        has_numeric_value = ~self._missing_mask[:, numeric_mask].all(axis=1)
        return np.where(has_numeric_value, group_ids, np.arange(len(group_ids)))

    @cached_property
    def _distinct_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row index of each duplicate group, and the group's weight in the search.

        Subsampling weights are ignored; otherwise a rare category could never gain an edge.
        """
        _, first_indices, inverse_indices = np.unique(
            self._duplicate_group_ids, return_index=True, return_inverse=True
        )
        weights = self.weights if np.ptp(self.categorical_rows.weights) else None
        return first_indices, np.bincount(inverse_indices, weights).astype(np.float64)

    @cached_property
    def _triples(self) -> list[Triple]:
        ranks = stats.rankdata(self.rows, axis=0, nan_policy="omit")
        bins = _N_BINS * ranks / (np.count_nonzero(~self._missing_mask, axis=0) + 1)
        codes = np.fmax(np.where(self.space.standardizer.layout.numeric_mask, bins, self.rows), -1)
        first_indices, _ = self._distinct_rows
        return find_interacting_triples(
            codes[first_indices].astype(np.intp), np.ones(len(first_indices)), self.rng
        )

    def _search_graph(
        self,
        X_completed: np.ndarray,
        initial_parents: Parents,
        constraints: GraphConstraints,
        search_effort: float,
    ) -> Parents:
        permitted = constraints.permitted.copy()
        n_nodes = len(initial_parents)
        # A hidden node's children would predict its sampled values.
        permitted[list(self.hidden)] = False
        rows, weights = self._distinct_rows
        is_ordinal = np.isin(np.arange(n_nodes), self.ordinal_nodes)
        scorer = FamilyScorer(
            X_completed[rows],
            self.categorical_rows.n_states,
            self._duplicate_group_ids[rows],
            weights,
            draw_seed(self.rng),
            is_ordinal,
        )
        observed_mask = self._training_mask[rows]
        categorical_scores = self._build_categorical_scores(X_completed)
        scores = ParzenScores(scorer, observed_mask, permitted, self._triples, categorical_scores)
        # The cheap additive score finds the order; the Parzen score then selects the graph.
        additive_search = OrderSearch(scores.score_additive, constraints, initial_parents, self.rng)
        additive_parents = additive_search.optimize_graph(
            int(search_effort * _PERTURBATIONS_PER_NODE * n_nodes), self.workers.verbose
        )
        # Tables and kernels score an edge differently, so among categorical nodes the score may
        # drop before it improves.
        max_score_drop = DEFAULT_MAX_SCORE_DROP * max(
            search_effort - (len(self.categorical_rows.nodes) < 2), 0
        )
        search = OrderSearch(
            scores,
            constraints,
            additive_parents,
            self.rng,
            self._triples,
            max_score_drop,
            additive_search.order,
        )
        return self._refine_table_families(
            scores, search.optimize_graph(0), constraints, search_effort
        )

    def _refine_table_families(
        self,
        scores: ParzenScores,
        parents: Parents,
        constraints: GraphConstraints,
        search_effort: float,
    ) -> Parents:
        """Continue the search over table families only, where Parzen score noise is absent."""
        is_table = np.array(
            [
                self.categorical_rows.has_table([*node_parents, n])
                for n, node_parents in enumerate(parents)
            ]
        )
        if is_table.sum() < 2:
            return parents
        required = constraints.required | (to_adjacency(parents) & ~is_table[:, None])
        free_edge_mask = np.outer(
            is_table, np.isin(np.arange(len(parents)), self.categorical_rows.nodes)
        )
        table_constraints = GraphConstraints(
            required, required | (constraints.permitted & free_edge_mask), constraints.max_parents
        )
        search = OrderSearch(scores, table_constraints, parents, self.rng, self._triples)
        return search.optimize_graph(
            int(search_effort * _TABLE_PERTURBATIONS_PER_NODE * len(parents))
        )

    def _build_categorical_scores(self, X_completed: np.ndarray) -> CategoricalScores:
        categorical_rows = self.categorical_rows
        if self.categorical_completions is not None and not self.hidden:
            codes, weights = self.categorical_completions
            n_rows = categorical_rows.weights.sum()
        else:
            codes, weights = categorical_rows.complete_codes(
                categorical_rows.nodes, self._missing_mask, X_completed[:, None], self.weights
            )
            # A weighted subsample has a smaller effective size than the rows that it represents.
            full_size = compute_effective_sample_size(categorical_rows.weights)
            n_rows = weights.sum() * min(compute_effective_sample_size(weights) / full_size, 1)
        criterion = StructureCriterion.from_name(
            self.criterion, self.prior or 1.0, n_rows, X_completed.shape[1]
        )
        return CategoricalScores(categorical_rows, codes, weights, n_rows, criterion)

    def _resample_missing(self, draws: np.ndarray, parents: Parents) -> np.ndarray:
        """Resample the missing values in `draws`, of shape (n_rows, n_completions, n_nodes).

        Each half of the rows is sampled from the other half's kernels. Otherwise the kernel at a
        row's previous draw would keep the row at that value.
        """
        draws = draws.copy()
        silent_workers = replace(self.workers, verbose=0)
        bandwidth_config = BandwidthConfig(
            max_kernels=len(draws), max_queries=_IMPUTATION_QUERY_COUNT
        )
        # Zero probabilities are fixed points of EM.
        learner = replace(self, prior=self.prior or 1.0)
        for _ in range(_N_HIDDEN_IMPUTATION_ROUNDS if self.hidden else _N_IMPUTATION_ROUNDS):
            is_first_half = self.rng.random(len(draws)) < 0.5
            split_mask = is_first_half[self._duplicate_group_ids.astype(np.intp)]
            for fold_mask in (split_mask, ~split_mask):
                sample_mask = fold_mask & self._missing_mask.any(axis=1)
                if sample_mask.any() and not fold_mask.all():
                    network = learner._fit_network(
                        draws, parents, ~fold_mask, bandwidth_config, silent_workers
                    )
                    sampler = NetworkGibbsSampler(
                        draw_seed(self.rng), n_chains=draws.shape[1], n_sweeps=1
                    )
                    draws[sample_mask] = sampler.sample_states(
                        network, self.rows[sample_mask], silent_workers
                    )[1]
        return draws

    def _fit_network(
        self,
        draws: np.ndarray,
        parents: Parents,
        row_mask: np.ndarray,
        bandwidth_config: BandwidthConfig,
        workers: Workers,
    ) -> NodeNetwork:
        families = [[*node_parents, node] for node, node_parents in enumerate(parents)]
        nodes = workers.map(
            partial(self._fit_node, draws, row_mask, bandwidth_config), families, "Fitting nodes"
        )
        return NodeNetwork(parents, self.categorical_rows.n_states, tuple(nodes))

    def _fit_node(
        self,
        draws: np.ndarray,
        row_mask: np.ndarray,
        bandwidth_config: BandwidthConfig,
        family: list[int],
    ) -> NetworkNode:
        if self.categorical_rows.has_table(family):
            weighted_codes = self.categorical_rows.complete_codes(
                family, self._missing_mask, draws, self.weights
            )
            return self.categorical_rows.fit_table(family, *weighted_codes, self.prior)
        node = family[-1]
        n_inputs = len(family) - 1
        layout = self.space.standardizer.layout.take(np.array(family))
        is_ordinal_parent = np.r_[np.isin(family[:-1], self.ordinal_nodes), False]
        layout = layout._replace(
            n_labels=layout.n_labels * ~is_ordinal_parent,
            steps=np.where(is_ordinal_parent, _ORDINAL_STEP, layout.steps),
        )
        rows = row_mask & self._training_mask[:, node]
        conditional = fit_parzen_conditional(
            draws[rows, 0][:, family],
            layout,
            n_inputs,
            np.arange(n_inputs),
            bandwidth_config,
            self.trend,
            0,
            self.weights[rows],
            self._duplicate_group_ids[rows],
            _BANDWIDTH_TOLERANCE,
        )
        bounds = self.space.standardize_bounds(self.space.bounds)[:, node]
        return ParzenNode(conditional.to_log_scale(self.space.log_stds[node]), bounds)
