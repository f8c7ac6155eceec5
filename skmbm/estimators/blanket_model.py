"""The Markov blanket model of a table."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted

from skmbm._runtime.random import draw_seed
from skmbm._runtime.validation import check_choice, check_integer, check_number, check_weights
from skmbm.diagnostics.cell_scores import InferenceModel
from skmbm.diagnostics.diagnosis import Diagnosis, diagnose_model
from skmbm.diagnostics.mixing import choose_diagnostic_sweep_count
from skmbm.diagnostics.redraws import diagnose_imputation_chains
from skmbm.diagnostics.structure import learn_blankets
from skmbm.distributions import LabelDistribution, NumericDistribution, ValueRange
from skmbm.estimators.bandwidths import read_table_bandwidths
from skmbm.estimators.base import atomic_fit
from skmbm.estimators.blanket_base import BlanketEstimator
from skmbm.estimators.conditions import add_absent_columns, encode_given
from skmbm.estimators.grouping import GroupedEstimator
from skmbm.estimators.imputation_model import ConditionalDescriber, draw_new_rows
from skmbm.estimators.parameters import (
    DEFAULT_CHAIN_COUNT,
    build_model_config,
    check_unused_parameters,
    create_fit_workers,
    create_workers,
    get_fit_random_state,
)
from skmbm.estimators.scoring import CellScorer
from skmbm.groups.fitting import fit_grouped_model
from skmbm.imputation.problem_setup import build_problem
from skmbm.imputation.sample_weights import TrainingWeights
from skmbm.models.blanket.calendar_model import CalendarInference
from skmbm.models.blanket.chain_config import ChainConfig
from skmbm.models.blanket.gibbs import UPDATE_ORDERS
from skmbm.models.blanket.table_model import TableModel
from skmbm.models.parzen.bandwidth import MAX_KERNELS
from skmbm.rules import ConstraintSet, ObservedTotal, Rule
from skmbm.rules.declared import RowFunction
from skmbm.rules.queries import is_query_constrained, query_labels, query_numeric
from skmbm.rules.training import fit_constraints, fit_shared_values, format_total_warnings
from skmbm.rules.validation import drop_harmful_identities
from skmbm.table import Column, wrap_table
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.alignment import align_rows
from skmbm.table.circular import (
    wrap_model_inputs,
    wrap_outputs,
)
from skmbm.table.options import resolve_column_indices
from skmbm.table.outliers import mask_outliers
from skmbm.table.subgroups import warn_unobserved_subgroups


class MarkovBlanketModel(
    CellScorer, ConditionalDescriber, GroupedEstimator, DensityMixin, BlanketEstimator
):
    """One conditional density for each column of a table, learned from incomplete rows.

    Parameters
    ----------
    groups : name or index, or a list of them, default=None
        The column that identifies each row's group, such as a school or a patient. Predictions
        then use the other rows of the group. The column itself is neither modelled nor imputed.
        Several columns may be nested or crossed; list nested ones from the outermost.
    time : name or index, default=None
        The column that orders the rows of a group, or of the whole table: numbers, dates,
        durations or ordered categories. Predictions then use the neighbours in time.
    direction : {"auto", "past", "both"}, default="auto"
        With `time`, whether a row's fills, intervals and scores may read later rows: ``"past"``
        reads none, and ``"both"`` may. ``"auto"`` is ``"past"`` for rows later than the training
        rows, and for all rows if `fit` got a `y`; otherwise it is ``"both"``. Multiple imputations
        always read both directions.
    periodic : dict, default=None
        The period of each circular column, such as ``{"wind_direction": 360}``. Imputed values are
        in the column's range, so an interval that crosses its end has ``lower > upper``.
    rules : "auto" or None, default="auto"
        Whether to search for sums, products, one-hot groups, orderings and functional dependencies.
        Imputed and sampled values satisfy the detected rules.
    derived : dict, default=None
        For some columns, the function that computes each. It takes a mapping from column names to
        NumPy arrays in the table's units, and must compute each row from that row only.
    applies : dict, default=None
        For some columns, a function of the same mapping that returns the mask of applicable rows.
        In the other rows the column stays missing.
    censored : dict, default=None
        For some columns, the ``(lower, upper)`` interval of the missing values. A bound is a
        number, None or the name of a column.
    passthrough : array-like, default=None
        Names, indices or a mask of the columns that are neither modelled nor imputed.
    conditional : str, estimator or dict, default="auto"
        The family of the conditionals, or a dict of families by column.

        - ``"auto"`` blends mixtures, a Gaussian and Parzen neighbours, cell by cell.
        - ``"mixture"`` omits the neighbours.
        - ``"linear"`` is the maximum-likelihood joint Gaussian.
        - ``"parzen"`` is the conditional Parzen window of Hofmann (2000).
        - A scikit-learn regressor models numeric columns as signal plus noise, and a classifier
          models categorical ones. Its inputs are standardised or one-hot encoded.
    bandwidth : "loo", float or array-like of shape (n_features,), default="loo"
        The kernel bandwidth of each column, in standard deviations. By default each conditional
        selects its bandwidths by leave-one-out cross-validation.
    bandwidth_scale : float, default=1.0
        Multiplies the bandwidths, learned or given.
    max_kernels : int or None, default=3000
        Maximum number of training rows in one Parzen estimate; None is unlimited. Above it,
        ``"parzen"`` keeps a random sample, and ``"auto"`` searches for the nearest rows.
    blankets : dict, default=None
        The permitted inputs of some columns. Such a column keeps its family.
    n_chains : int, default=32
        Gibbs chains for each row. Chains are run for columns that have a Parzen conditional, an
        estimator, or an entry in `blankets` or a `conditional` dict. Other columns need none.
    n_sweeps : int, default=2
        Sweeps kept from each chain, after a burn-in of a quarter as many, rounded up. For
        `sample_imputations` and `sample` it counts rounds, each of several sweeps.
    order : {"fixed", "random"}, default="fixed"
        Whether a sweep updates the missing values from left to right or in a new order each time.
    categorical_features : "from_dtype", "all" or array-like, default="from_dtype"
        Names, indices or a mask of the categorical columns, besides the text, categorical
        and boolean ones.
    missing_values : scalar, list or dict by column, default=np.nan
        Missing-value markers, besides NaN, None, NA, NaT and null.
    memory : str, path or joblib.Memory, default=None
        A directory that caches the part of a fit that `bandwidth` and `bandwidth_scale` do not
        change, for a search over them. It holds training rows. With it, ``random_state=None``
        fits with the seed 0.
    n_jobs : int, default=None
        Number of joblib workers, threads by default. It never changes a result.
    random_state : int, RandomState or Generator, default=None
        Seeds the fit. A fitted model always gives the same prediction for the same row.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    bandwidth_ : ndarray of shape (n_features_in_,)
        Each column's bandwidth as an input, in standard deviations. Every conditional learns its
        own, and their precisions are averaged. A column that no kernel reads has 1,000 times
        `bandwidth_scale`.
    blankets_ : dict
        Each column's relevant inputs, strongest first. It is learned on first use.
    notes_ : list of str
        Messages about the exclusions, subsampling and automatic choices in `fit`; usually empty.
    rules_ : list of Rule
        The detected rules. Each prints as a formula or a sentence.
    rulebook_ : ConstraintSet
        The detected and the declared rules.
    schema_ : Schema
        The inferred type and encoding of each column.
    core_ : TableModel
        The fitted state. It contains training rows.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only when all column names are strings.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skmbm import MarkovBlanketModel
    >>> iris = load_iris().data
    >>> model = MarkovBlanketModel(random_state=0).fit(iris)
    >>> lower, upper = model.query([[5.0, float("nan"), float("nan"), 0.2]], 2).interval(0.9)
    >>> bool(1 < lower[0] < 1.5 < upper[0] < 2.2)
    True
    """

    rulebook_ = ConstraintSet()
    _training_weights: TrainingWeights | None = None
    _declared_limits: np.ndarray | None = None  # set by the imputer that owns this model

    def __init__(
        self,
        *,
        groups: Hashable | list[Hashable] | None = None,
        time: Hashable | None = None,
        direction: str = "auto",
        periodic: Mapping[Hashable, float] | None = None,
        rules: str | None = "auto",
        derived: Mapping[Hashable, RowFunction] | None = None,
        applies: Mapping[Hashable, RowFunction] | None = None,
        censored: Mapping[Hashable, tuple[Any, Any]] | None = None,
        passthrough: Any = None,
        conditional: Any = "auto",
        bandwidth: Any = "loo",
        bandwidth_scale: float = 1.0,
        max_kernels: int | None = MAX_KERNELS,
        blankets: Any = None,
        n_chains: int = DEFAULT_CHAIN_COUNT,
        n_sweeps: int = 2,
        order: str = "fixed",
        categorical_features: Any = "from_dtype",
        missing_values: Any = np.nan,
        memory: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            conditional=conditional,
            bandwidth=bandwidth,
            bandwidth_scale=bandwidth_scale,
            max_kernels=max_kernels,
            blankets=blankets,
            n_chains=n_chains,
            n_sweeps=n_sweeps,
            order=order,
            categorical_features=categorical_features,
            missing_values=missing_values,
            memory=memory,
            n_jobs=n_jobs,
            random_state=random_state,
            verbose=verbose,
        )
        self.groups = groups
        self.time = time
        self.direction = direction
        self.periodic = periodic
        self.rules = rules
        self.derived = derived
        self.applies = applies
        self.censored = censored
        self.passthrough = passthrough

    @atomic_fit
    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn every column's conditional.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            No row needs to be complete.
        y : array-like, default=None
            Its values are ignored. If it is given, ``direction="auto"`` means ``"past"``.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights, such as survey weights. In multiple imputation of the training
            table they weight every conditional, and their logarithm is one of its inputs.

        Returns
        -------
        self
        """
        return self._fit_table(wrap_table(X), type(self).__name__, y is not None, sample_weight)

    def _fit_table(
        self,
        table: TableAdapter,
        estimator_name: str,
        has_target: bool,
        sample_weight: ArrayLike | None,
    ) -> Self:
        """Fit on `table`; `estimator_name` is the public class name used in messages."""
        weights = check_weights(align_rows(sample_weight, table), table.shape[0])
        group_columns = self._parse_keys(table)
        passthrough_columns = resolve_column_indices("passthrough", self.passthrough, table.names)
        passthrough_columns.update(group_columns)
        X_encoded = self._fit_schema(
            table, passthrough=[j in passthrough_columns for j in range(table.shape[1])]
        )
        check_unused_parameters(self, self.schema_, estimator_name)
        self._fit_circular_columns(X_encoded)
        if self._circular_columns and (self.derived or self.applies or self.censored):
            raise ValueError("periodic cannot be combined with derived, applies or censored.")
        wrap_model_inputs(self._circular_columns, X_encoded)
        self.schema_, self.rulebook_, X_encoded = fit_constraints(
            self.schema_,
            X_encoded,
            get_fit_random_state(self),
            rules=self.rules,
            derived=self.derived,
            applies=self.applies,
            censored=self.censored,
            workers=create_fit_workers(self),
        )
        constrained_columns = [rule.columns[0] for rule in self.rulebook_.declared]
        warn_unobserved_subgroups(X_encoded, self.schema_.columns, constrained_columns)
        if self._keys.is_specified:
            X_encoded = self._fit_groups(
                table, X_encoded, group_columns, constrained_columns, has_target
            )
        self._fit_encoded(X_encoded, weights=weights)
        self.__dict__.pop("_training_weights", None)
        if weights is not None:
            rows = self._encode_validated(table)
            self._training_weights = TrainingWeights.from_rows(self.core_.scaling, rows, weights)
        self.notes_ += format_total_warnings(self.rulebook_, self.schema_)
        self.rulebook_, identity_notes = drop_harmful_identities(
            self.rulebook_,
            mask_outliers(self._rows, self.core_.scaling.outliers),
            self.core_.weights,
            self.core_.predict_loo_means,
        )
        self.notes_ += identity_notes
        # The grouped layer gives each group one value of these columns.
        group_level = () if self._grouped_rows is None else self._grouped_rows.constant_columns
        inference = self._constrain_model(self.core_, self.core_.ranges)
        self.rulebook_ = fit_shared_values(inference, self._rows, group_level)
        self.__dict__.pop("_calendar", None)
        # A grouped model has its own cycles.
        if self._grouped is None and (
            calendar := CalendarInference.fit(
                self.core_, self._modeled_columns, create_fit_workers(self)
            )
        ):
            self._calendar = calendar
            self.notes_.append(calendar.format_note(self.schema_.columns))
        self._series_rules = ()
        if self.rules is not None:
            self._fit_series_rules(constrained_columns)
        return self

    @property
    def _modeled_columns(self) -> list[Column]:
        return [Column(c.name, is_empty=True) if c.passthrough else c for c in self.schema_.columns]

    def _get_constraints(self) -> ConstraintSet:
        return self.rulebook_

    def _fit_encoded(
        self,
        X_encoded: np.ndarray,
        build_config: Any = build_model_config,
        weights: np.ndarray | None = None,
    ) -> Self:
        self._rows = X_encoded
        self._weights = weights
        self._seed = draw_seed(get_fit_random_state(self))
        self._refit(build_config, subsample=True)
        self.notes_ = [*self.schema_.notes, *self.core_.notes]
        if self._grouped_rows is not None:
            self.notes_ += self._grouped_rows.notes
        if self._hierarchy is not None:
            self.notes_ += self._hierarchy.format_notes(self.schema_.names)
        return self

    def _refit(self, build_config: Any = build_model_config, subsample: bool = False) -> None:
        config_factory = partial(build_config, self, self.schema_)
        columns = self._modeled_columns
        workers = create_fit_workers(self)
        # A stored model may lack only its grouped layer.
        if "_grouped" in vars(self) or not hasattr(self, "core_"):
            self.core_ = TableModel.fit(
                self._rows, columns, config_factory, workers, self._weights, subsample
            )
        self._grouped = None
        if self._grouped_rows is not None:
            self._grouped = fit_grouped_model(
                self.core_,
                self._grouped_rows,
                self._seed,
                workers,
                self._causal_after,
                self._circular_columns,
            )
        self._rows = self.core_.rows
        self._weights = self.core_.weights
        self.__dict__.pop("_input_relevance", None)

    @property
    def _ranges(self) -> ValueRange:
        if self._declared_limits is None:
            return self.core_.ranges
        return self.core_.ranges.apply_declared_limits(self._declared_limits)

    @property
    def bandwidth_(self) -> np.ndarray:
        """Each column's bandwidth as an input of the other columns' kernels."""
        check_is_fitted(self)
        return read_table_bandwidths(self.core_)

    @property
    def rules_(self) -> list[Rule]:
        """The detected rules."""
        check_is_fitted(self)
        # A total over the observed items does not hold in a completed row.
        rules = [rule for rule in self.rulebook_.detected if not isinstance(rule, ObservedTotal)]
        return rules + self._describe_series_rules()

    @property
    def blankets_(self) -> dict[Hashable, list[Hashable]]:
        """Each column's relevant inputs, strongest first; computed lazily, in seconds."""
        return {name: list(inputs) for name, inputs in self._get_input_relevance().items()}

    def to_networkx(self) -> Any:
        """Return the Markov network, which joins each column to those in its `blankets_`.

        Returns
        -------
        networkx.Graph
            An edge's "weight" estimates the mutual information of its two columns given their
            other neighbours, in nats.
        """
        import networkx as nx

        graph: Any = nx.empty_graph(self._get_input_relevance())
        for name, inputs in self._get_input_relevance().items():
            graph.add_weighted_edges_from((name, *entry) for entry in inputs.items())
        return graph

    def __dir__(self) -> list[str]:
        # The HTML repr reads every listed attribute, which must not trigger structure learning.
        return [n for n in object.__dir__(self) if n != "blankets_" and hasattr(self, n)]

    def _get_input_relevance(self) -> dict[Hashable, dict[Hashable, float]]:
        check_is_fitted(self)
        if not hasattr(self, "_input_relevance"):
            names = [self.schema_.names[j] for j in self.core_.active_columns]
            named_blankets = zip(
                names, learn_blankets(self.core_.blanket, create_workers(self)), strict=True
            )
            empty_blankets: dict[Hashable, dict[Hashable, float]] = {
                n: {} for n in self.schema_.names
            }
            self._input_relevance = empty_blankets | {
                name: {names[j]: gain for j, gain in inputs.items()}
                for name, inputs in named_blankets
            }
        return self._input_relevance

    def query(self, X: Any, column: Hashable) -> NumericDistribution | LabelDistribution:
        """Return one column's distribution in each row, given the row's other observed cells.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Unknown values are missing, and a data frame may omit entire columns. A row's value
            in `column` is ignored. With `groups` or `time`, the group's other rows count too.
        column : name or index

        Returns
        -------
        NumericDistribution or LabelDistribution
            Dates count in days since 1970, and datetimes and durations in seconds.
        """
        check_is_fitted(self)
        table = add_absent_columns(wrap_table(X), self.schema_)
        X_encoded = self._encode_table(table)
        inference_model = self._get_inference_model(table, X_encoded)
        X_encoded = self.rulebook_.mask_partial_totals(X_encoded)
        column_index = self.schema_.get_column_index(column)
        schema_column = self.schema_.columns[column_index]
        inference = self._constrain_model(inference_model, self._ranges)
        is_constrained = is_query_constrained(inference, column_index)
        if not is_constrained:
            X_encoded = inference.build_model_input(X_encoded)
        if not schema_column.labels:
            if is_constrained:
                return query_numeric(inference, X_encoded, column_index)
            return inference_model.predict_numeric(X_encoded, column_index, self._ranges)
        predict_proba = (
            partial(query_labels, inference, X_encoded, column_index)
            if is_constrained
            else partial(inference_model.predict_proba, X_encoded, column_index, inference.workers)
        )
        # Evaluate eagerly: each block of rows would otherwise reprocess entire groups.
        if self._grouped is not None:
            return LabelDistribution(schema_column.get_label_array(), predict_proba())
        return LabelDistribution(schema_column.get_label_array(), predict_proba, len(X_encoded))

    def sample(
        self,
        n_samples: int = 1,
        random_state: Any = None,
        *,
        given: Mapping[Hashable, Any] | None = None,
    ) -> Any:
        """Draw new rows. They may repeat values of the training rows, so they are not anonymous.

        Parameters
        ----------
        n_samples : int, default=1
        random_state : int, RandomState or Generator, default=None
            By default, the estimator's `random_state`.
        given : dict, default=None
            Cells to fix, by column: one value, or one for each new row. The others are drawn
            given these.

        Returns
        -------
        ndarray or data frame of shape (n_samples, n_features)
            With the training table's container type and dtypes.
        """
        n_samples, seed = self._validate_sample_arguments(n_samples, random_state)
        rows = wrap_model_inputs(
            self._circular_columns, encode_given(given, self.schema_, n_samples)
        )
        rows = draw_new_rows(self, rows, seed)
        return self.schema_.build_table(
            wrap_outputs(self._circular_columns, rows, keep_dtypes=True)
        )

    def _get_scoring_model(self, table: TableAdapter) -> tuple[InferenceModel, ValueRange]:
        return self._get_inference_model(table), self._ranges

    def _get_blanket_model(self) -> Self:
        return self

    def diagnose(
        self,
        X: Any,
        *,
        n_chains: int = 8,
        n_sweeps: int | None = None,
        order: str | None = None,
        level: float = 0.9,
    ) -> Diagnosis:
        """Check each column's Gibbs chains, and its predictions of held-out observed cells.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Training rows or new rows. A copy of the model is refitted without the held-out
            cells of any training row that X duplicates.
        n_chains : int, default=8
            Chains for each of a few rows with many missing values, from overdispersed states.
        n_sweeps : int, default=None
            Sweeps kept from each chain, after a burn-in of a quarter as many. By default 40, and
            fewer above 12 columns, down to 12.
        order : {"fixed", "random"}, default=None
            By default, the estimator's `order`.
        level : float, default=0.9
            The probability inside the intervals whose coverage is measured.

        Returns
        -------
        Diagnosis
            It prints as a table.
        """
        X_encoded = self._encode_table(X)
        n_sweeps = (
            choose_diagnostic_sweep_count(X_encoded.shape[1]) if n_sweeps is None else n_sweeps
        )
        chain_config = ChainConfig(
            check_integer("n_chains", n_chains, 4),
            check_integer("n_sweeps", n_sweeps, 8),
            check_choice("order", self.order if order is None else order, UPDATE_ORDERS),
        )
        level = check_number("level", level, 0, 1, strict=True)
        bounds = self._ranges.limits
        workers = create_workers(self)
        problem_factory = partial(
            build_problem, self.core_, self.schema_.columns, self.rulebook_, X_encoded, bounds
        )
        return diagnose_model(
            self.core_,
            self.schema_.columns,
            X_encoded,
            chain_config,
            level,
            workers,
            partial(diagnose_imputation_chains, problem_factory, bounds, chain_config, workers),
        )


def create_blanket_model(estimator: BlanketEstimator, **overrides: Any) -> MarkovBlanketModel:
    """Return an unfitted model with the parameters of `estimator`, and `overrides`."""
    model = MarkovBlanketModel()
    shared_parameters = {
        name: getattr(estimator, name) for name in model.get_params() if hasattr(estimator, name)
    }
    return model.set_params(**shared_parameters | overrides)
