"""The Bayesian network estimator."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from skmbm._runtime.random import draw_seed
from skmbm._runtime.validation import check_integer, check_weights
from skmbm._runtime.warning import warn_caller
from skmbm.distributions import LabelDistribution, NumericDistribution
from skmbm.estimators.base import TableEstimator, atomic_fit
from skmbm.estimators.parameters import create_workers
from skmbm.evidence import Evidence, FlatGraph, compute_log_evidence
from skmbm.network.config import (
    NetworkConfig,
    check_no_search_parameters,
    describe_unused_parameters,
)
from skmbm.network.declarations import NodeSchema
from skmbm.network.fitting import NetworkTask
from skmbm.network.graph import get_markov_blankets
from skmbm.network.models import NetworkModel
from skmbm.network.nodes import ProbabilityTable
from skmbm.network.ordinal import (
    convert_to_categorical,
    detect_ordinal_columns,
    interpolate_unseen_codes,
)
from skmbm.network.parzen.model import ParzenNetworkModel
from skmbm.network.strength import EdgeStrength, bootstrap_edges
from skmbm.network.tables import interchange
from skmbm.network.tables.em import TableEvidenceModel, build_dirichlet_prior
from skmbm.network.tables.model import TableNetworkModel
from skmbm.network.tables.network import TableNetwork
from skmbm.table import Schema
from skmbm.table.alignment import align_rows

if TYPE_CHECKING:
    import networkx
    from pgmpy.models import DiscreteBayesianNetwork


class BayesianNetwork(OneToOneFeatureMixin, TransformerMixin, TableEstimator):
    """A directed graphical model, fitted to a table with missing values.

    A node is a probability table if it and its parents are categorical, and otherwise a Parzen
    conditional. Parameters marked (tables) or (Parzen) apply to that node type, and `fit` warns if
    one is set but unused.

    Parameters
    ----------
    edges : list of (parent, child) or None, default=None
        The graph, by column names or indices. None learns it.
    required_edges, forbidden_edges : list of (parent, child) or None, default=None
        Edges that a learned graph must have, and must not have in that direction.
    max_parents : int or None, default=None
        Maximum number of parents of a node in a learned graph.
    hidden : dict or None, default=None
        Variables that are never observed, with their numbers of states: ``{"cause": 2}``.
    search_effort : float, default=1.0
        Scales the number of perturbations of a local optimum. 0 is plain hill climbing.
    algorithm : {"structural-em", "em-per-graph"}, default="structural-em"
        (tables) The second runs EM on every neighbouring graph: a baseline for up to 12 nodes.
    criterion : {"bdeu", "bic"}, default="bdeu"
        (tables) The score of a graph.
    prior : float or None, default=4.0
        (tables) The Dirichlet prior's equivalent sample size, divided equally over each table. None
        fits the maximum likelihood, and needs ``criterion="bic"`` to learn a graph.
    n_init : int, default=10
        (tables) Number of random initialisations of EM, if there are hidden variables.
    max_iter : int, default=500
        (tables) Maximum number of EM iterations.
    tol : float, default=1e-6
        (tables) EM stops when an iteration improves the objective by less than `tol` per row.
    trend : {"auto", "linear", None}, default="auto"
        (Parzen) Whether a node has a linear trend. None is the paper's Eq. 7.
    support : {"auto", "real"}, default="auto"
        (Parzen) As in `ParzenDensity`: "real" is the paper's kernels on the whole real line.
    max_kernels : int or None, default=3000
        (Parzen) Maximum number of kernels; more rows are subsampled with weights. None uses all.
    sampler : {"slice", "rejection"}, default="slice"
        (Parzen) The Gibbs update of a numeric node. "rejection" is the paper's Eq. 8.
    max_tries : int, default=100
        (Parzen) Proposals after which the rejection sampler keeps its current value.
    n_chains : int, default=16
        Gibbs chains for each row, where inference is not exact.
    n_sweeps : int, default=8
        Sweeps per chain, after a burn-in of a quarter as many.
    categorical_features : "from_dtype", "all" or array-like, default="from_dtype"
        Columns to treat as categorical, besides the text, categorical and boolean ones.
    max_categories : int, default=12
        A numeric column with at most this many distinct values, integer or repeated, is also
        categorical. A value unseen in training is interpolated between adjacent categories.
    missing_values : scalar, list or dict, default=np.nan
        Missing-value markers, besides NaN, None, NA and null.
    n_jobs : int or None, default=None
        Threads for blocks of rows, nodes and resamples. It never changes a result.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the search and the samplers.
    verbose : int, default=0
        Shows progress bars if positive.

    Attributes
    ----------
    edges_ : list of (parent, child)
    parents_, blankets_ : dict of list
        Each node's parents, and its Markov blanket.
    labels_by_column_ : dict of ndarray
        The labels of each categorical node, hidden ones too.
    tables_ : dict of ndarray or None
        The probabilities of each node that has a table, with an axis for each of its `parents_`
        and then one for the node itself. None if no node has a table.
    objectives_ : ndarray
        The log likelihood plus the log prior, before each step of EM on the final graph. Empty if
        there are numeric nodes.
    n_iter_ : int
        The number of those steps; 1 if there are numeric nodes.
    notes_ : list of str
        Messages about the exclusions, subsampling and automatic choices in `fit`.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of str
        The column names, if they are all strings.

    Examples
    --------
    >>> from skmbm import BayesianNetwork
    >>> X = [[0, 0]] * 30 + [[1, 1]] * 20
    >>> model = BayesianNetwork(edges=[(0, 1)]).fit(X)
    >>> model.transform([[float("nan"), 1]])
    array([[1., 1.]])
    """

    def __init__(
        self,
        edges: Any = None,
        *,
        required_edges: Any = None,
        forbidden_edges: Any = None,
        max_parents: int | None = None,
        hidden: dict[Hashable, int] | None = None,
        search_effort: float = 1.0,
        algorithm: str = "structural-em",
        criterion: str = "bdeu",
        prior: float | None = 4.0,
        n_init: int = 10,
        max_iter: int = 500,
        tol: float = 1e-6,
        trend: str | None = "auto",
        support: str = "auto",
        max_kernels: int | None = 3000,
        sampler: str = "slice",
        max_tries: int = 100,
        n_chains: int = 16,
        n_sweeps: int = 8,
        categorical_features: Any = "from_dtype",
        max_categories: int = 12,
        missing_values: Any = np.nan,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.edges = edges
        self.required_edges = required_edges
        self.forbidden_edges = forbidden_edges
        self.max_parents = max_parents
        self.hidden = hidden
        self.search_effort = search_effort
        self.algorithm = algorithm
        self.criterion = criterion
        self.prior = prior
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.trend = trend
        self.support = support
        self.max_kernels = max_kernels
        self.sampler = sampler
        self.max_tries = max_tries
        self.n_chains = n_chains
        self.n_sweeps = n_sweeps
        self.categorical_features = categorical_features
        self.max_categories = max_categories
        self.missing_values = missing_values
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @atomic_fit
    def fit(self, X: Any, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the graph, unless `edges` gives it, and the nodes' distributions.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
        y : ignored
        sample_weight : array-like of shape (n_rows,), optional
            A weight of 2 counts as two rows, so larger weights support more edges.

        Returns
        -------
        self
        """
        self._seed = draw_seed(self.random_state)
        self._is_imported = False
        config = self._build_config()
        X_encoded = self._fit_schema(X)
        max_categories = check_integer("max_categories", self.max_categories, 0)
        if (is_ordinal := detect_ordinal_columns(self.schema_, X_encoded, max_categories)).any():
            self._set_schema(
                convert_to_categorical(self.schema_, X, is_ordinal, self.missing_values)
            )
            X_encoded = self.schema_.encode(X)
        ordinal_columns = np.flatnonzero(is_ordinal & (self.schema_.n_labels > 1)).tolist()
        nodes = NodeSchema.from_schema(self.schema_, self.hidden, tuple(ordinal_columns))
        nondefault_parameters = self._get_nondefault_parameters()
        if self.edges is not None:
            check_no_search_parameters(nondefault_parameters)
        sample_weight = align_rows(sample_weight, X)
        task = self._build_task(nodes, nodes.to_node_codes(X_encoded), sample_weight, self.edges)
        for message in describe_unused_parameters(nondefault_parameters, self.sampler, nodes):
            warn_caller(message)
        model, notes, em_result = task.fit()
        self._set_fitted_attributes(nodes, model, notes)
        if em_result is not None:
            self.objectives_ = np.array(em_result.objectives)
            self.n_iter_ = len(em_result.objectives)
            if not em_result.converged:
                message = f"EM did not converge in max_iter={config.max_iter} steps."
                warn_caller(f"{message} Raise it, or tol.", ConvergenceWarning)
        return self

    def query(self, X: Any, column: Hashable) -> LabelDistribution | NumericDistribution:
        """Return the distribution of one node, given each row's other observed cells.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
        column : str or int
            A column's name or index, or a hidden variable's name.

        Returns
        -------
        LabelDistribution or NumericDistribution

        Raises
        ------
        ValueError
            If a row's other cells have probability zero.
        """
        X_encoded = self._encode_nodes(X)
        node_index = self._nodes.get_index(column)
        X_encoded[:, node_index] = np.nan
        query_args = (X_encoded, node_index, *self._build_config().inference_args)
        name = self._nodes.names[node_index]
        if isinstance(self._model, ParzenNetworkModel) and name not in self.labels_by_column_:
            return self._model.predict_distribution(*query_args)
        probabilities = partial(self._model.predict_proba, *query_args)
        return LabelDistribution(self.labels_by_column_[name], probabilities, len(X_encoded))

    def transform(self, X: Any) -> Any:
        """Impute `X` with posterior means, and with each row's jointly most probable labels."""
        X_encoded = self._encode_nodes(X)
        X, schema = self._align_input(X)
        sampler, workers = self._build_config().inference_args
        X_imputed = self._model.impute_missing(X_encoded, self.n_features_in_, sampler, workers)
        return self._format_output(schema.complete(X, X_imputed))

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the log probability, or log density, of the observed cells of each row of `X`."""
        X_encoded = self._encode_nodes(X)
        return self._model.compute_log_likelihoods(X_encoded, *self._build_config().inference_args)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """Draw new rows, in the container type of the training table.

        Parameters
        ----------
        n_samples : int, default=1
        random_state : int, RandomState, Generator or None, default=None
            None uses the estimator's `random_state`.

        Returns
        -------
        ndarray or data frame of shape (n_samples, n_columns)
        """
        n_samples, seed = self._validate_sample_arguments(n_samples, random_state)
        rows = self._model.sample(n_samples, seed)
        return self.schema_.build_table(rows[:, : self.n_features_in_])

    def edge_strength(
        self, X: Any, n_resamples: int = 100, *, sample_weight: ArrayLike | None = None
    ) -> EdgeStrength:
        """Learn a graph from each of many resamples of the rows, and count its edges.

        The searches have this estimator's parameters, but ignore `edges`: a given graph's edges get
        the fraction of unconstrained searches that find them. The fitted model is unchanged.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
            Usually the training table.
        n_resamples : int, default=100
        sample_weight : array-like of shape (n_rows,), optional
            A weight of 2 counts as two rows.

        Returns
        -------
        EdgeStrength
        """
        X_encoded = self._encode_nodes(X, interpolate=False)
        task = self._build_task(self._nodes, X_encoded, align_rows(sample_weight, X), edges=None)
        return bootstrap_edges(task, check_integer("n_resamples", n_resamples, 1))

    def log_evidence(
        self,
        X: Any,
        method: str = "cs-map",
        *,
        n_particles: int | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Evidence:
        """Return the log marginal likelihood of `X` under the graph of a network of tables.

        The tables are refitted on `X`, and the fitted model is unchanged. The other
        parameters are those of `LatentClassModel.log_evidence`.
        """
        X_encoded = self._encode_nodes(X, interpolate=False)
        config = self._build_config()
        network = self._get_table_network("log_evidence")
        prior = None if self.prior is None else build_dirichlet_prior(network.layout, config.prior)
        model = TableEvidenceModel(
            network,
            config.create_em(
                X_encoded, check_weights(align_rows(sample_weight, X), len(X_encoded))
            ),
        )
        return compute_log_evidence(
            model, method, prior, seed=self._seed, n_particles=n_particles, workers=config.workers
        )

    def to_networkx(self) -> networkx.DiGraph:
        """Return the graph as a ``networkx.DiGraph``, whose nodes have the attribute "hidden"."""
        import networkx

        check_is_fitted(self)
        graph: networkx.DiGraph = networkx.DiGraph()
        graph.add_nodes_from((n, {"hidden": n in self._nodes.hidden}) for n in self._nodes.names)
        graph.add_edges_from(self.edges_)
        return graph

    def to_pgmpy(self) -> DiscreteBayesianNetwork:
        """Return a network of tables as pgmpy's ``DiscreteBayesianNetwork``."""
        check_is_fitted(self)
        labels = [node_labels.tolist() for node_labels in self.labels_by_column_.values()]
        return interchange.to_pgmpy(self._get_table_network("to_pgmpy"), self._nodes.names, labels)

    @classmethod
    def from_pgmpy(cls, model: DiscreteBayesianNetwork, **parameters: Any) -> Self:
        """Return a fitted network with the graph and the tables of a pgmpy model.

        Parameters
        ----------
        model : pgmpy.models.DiscreteBayesianNetwork
            Its latent variables become hidden ones, and its other nodes the columns, in order.
        **parameters
            Other parameters of the estimator. `hidden` can name the latent variables of a file
            that does not mark them.

        Notes
        -----
        A file sorts its nodes and stores their states as strings, so the result accepts
        columns in any order, and matches numbers, booleans or dates to those strings.
        """
        hidden_names = parameters.get("hidden") or ()
        missing_markers = parameters.get("missing_values", np.nan)
        schema, latent_states = interchange.read_states(model, hidden_names, missing_markers)
        hidden = {name: len(states) for name, states in latent_states.items()} or None
        parameters = {"categorical_features": "all"} | parameters | {"hidden": hidden}
        self = cls(list(model.edges), **parameters)
        self._seed = draw_seed(self.random_state)
        self._is_imported = True
        self._set_schema(schema)
        nodes = NodeSchema.from_schema(schema, hidden)
        layout = FlatGraph(
            nodes.n_states, nodes.parse_graph("edges", self.edges), nodes.hidden_indices
        )
        labels = [*(list(column.labels) for column in schema.columns), *latent_states.values()]
        network = interchange.read_tables(model, layout, nodes.names, labels)
        self._set_fitted_attributes(nodes, TableNetworkModel(network), [])
        self.labels_by_column_ |= {name: np.array(states) for name, states in latent_states.items()}
        return self

    def _build_config(self) -> NetworkConfig:
        return NetworkConfig.from_parameters(vars(self), self._seed, create_workers(self))

    def _get_nondefault_parameters(self) -> set[str]:
        """Return the names of the parameters set to a non-default scalar or None."""
        defaults = signature(BayesianNetwork).parameters
        parameter_values = {name: getattr(self, name) for name in defaults}
        scalar_parameters = {
            name for name, value in parameter_values.items() if value is None or np.isscalar(value)
        }
        return {
            name for name in scalar_parameters if parameter_values[name] != defaults[name].default
        }

    def _build_task(
        self, nodes: NodeSchema, X_encoded: np.ndarray, sample_weight: ArrayLike | None, edges: Any
    ) -> NetworkTask:
        graph_constraints = nodes.parse_structure(
            edges, self.required_edges, self.forbidden_edges, self.max_parents
        )
        weights = check_weights(sample_weight, len(X_encoded))
        task = NetworkTask(self._build_config(), nodes, X_encoded, weights, *graph_constraints)
        task.check_limits()
        return task

    def _align_input(self, X: Any) -> tuple[Any, Schema]:
        """Return `X` and the schema that encodes it, adapted if the network was imported."""
        if not self._is_imported:
            return X, self.schema_
        X = interchange.reorder_columns(self.schema_, X)
        return X, interchange.convert_label_types(self.schema_, X)

    def _encode_nodes(self, X: Any, interpolate: bool = True) -> np.ndarray:
        check_is_fitted(self)
        X, schema = self._align_input(X)
        X_encoded = schema.encode(X) if self._is_imported else self._encode_table(X)
        if interpolate:
            interpolate_unseen_codes(schema, self._nodes.ordinal_nodes, X, X_encoded)
        return self._nodes.to_node_codes(X_encoded)

    def _get_table_network(self, method: str) -> TableNetwork:
        if not isinstance(self._model, TableNetworkModel):
            raise ValueError(
                f"{method} needs a network of probability tables, but column "
                f"{self._nodes.names[self._nodes.n_states.argmin()]!r} holds numbers. Bin it, or "
                "list it in categorical_features."
            )
        return self._model.network

    def _set_fitted_attributes(
        self, nodes: NodeSchema, model: NetworkModel, notes: list[str]
    ) -> None:
        self._nodes = nodes
        self._model = model
        names = nodes.names
        network = model.nodes
        self.parents_, self.blankets_ = (
            {
                name: [names[n] for n in sorted(related_nodes)]
                for name, related_nodes in zip(names, node_sets, strict=True)
            }
            for node_sets in (network.parents, get_markov_blankets(network.parents))
        )
        self.edges_ = [
            (parent, child)
            for child, related_nodes in self.parents_.items()
            for parent in related_nodes
        ]
        self.labels_by_column_ = nodes.labels
        self.notes_ = [*self.schema_.notes, *notes]
        self.tables_ = {
            name: node.probabilities
            for name, node in zip(names, network.conditionals, strict=True)
            if isinstance(node, ProbabilityTable)
        } or None
        self.objectives_ = np.empty(0)
        self.n_iter_ = 1
