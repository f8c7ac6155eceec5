"""Gibbs imputer."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from skmbm.diagnostics.cell_scores import InferenceModel
from skmbm.distributions import ValueRange, check_level
from skmbm.estimators.base import atomic_fit
from skmbm.estimators.blanket_model import create_blanket_model
from skmbm.estimators.multiple_imputation import MultipleImputer
from skmbm.estimators.parameters import DEFAULT_CHAIN_COUNT, validate_bounds
from skmbm.estimators.scoring import CellScorer
from skmbm.models.parzen.bandwidth import MAX_KERNELS
from skmbm.rules import ConstraintSet, Rule
from skmbm.rules.declared import RowFunction
from skmbm.rules.inference import ConstrainedInference
from skmbm.rules.integer_fills import fill_with_integers
from skmbm.table import append_columns, drop_columns, wrap_table
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.circular import wrap_model_inputs, wrap_outputs


class GibbsImputer(OneToOneFeatureMixin, TransformerMixin, CellScorer, MultipleImputer):
    """Impute the missing values of a table from its Markov blanket model.

    Parameters
    ----------
    min_value, max_value : float, array-like of shape (n_features,) or dict by column, default=None
        Bounds on imputed numeric values. None infers the range from the training data: never
        negative, always positive, between 0 and 1, or up to an extreme value that recurs. An
        inferred bound is relaxed for a strong linear relation. An infinite bound disables the
        inference.
    add_indicator : bool, default=False
        Whether `transform` appends a column of zeros and ones for each column incomplete in
        training.
    keep_empty_features : bool, default=True
        Whether `transform` keeps the columns with nothing observed in training, filled with 0.
    keep_dtypes : bool, default=False
        Whether `transform` rounds imputed values in integer columns, which otherwise become floats.
    groups, time, direction, periodic, rules, derived, applies, censored, passthrough
        See `MarkovBlanketModel`.
    conditional, bandwidth, bandwidth_scale, max_kernels, blankets, n_chains, n_sweeps, order
        See `MarkovBlanketModel`.
    categorical_features, missing_values, memory, n_jobs, random_state, verbose
        See `MarkovBlanketModel`.

    Attributes
    ----------
    model_ : MarkovBlanketModel
    bandwidth_ : ndarray of shape (n_features_in_,)
        See `MarkovBlanketModel`.
    bounds_ : ndarray of shape (2, n_features_in_)
        The minimum and maximum imputed value of each column, declared or learned.
    notes_ : list of str
        Messages about the exclusions, subsampling and automatic choices in `fit`; usually empty.
    indicator_features_ : ndarray
        Indices of the columns that get an indicator.
    dropped_features_ : ndarray
        Indices of the columns that `transform` drops.
    rules_ : list of Rule
        The detected rules. Each prints as a formula or a sentence.
    schema_ : Schema
        The inferred type and encoding of each column.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only when all column names are strings.

    Examples
    --------
    >>> import numpy as np
    >>> from skmbm import GibbsImputer
    >>> X = np.arange(100.0)[:, None] * [1, 2]
    >>> X[10, 1] = np.nan
    >>> GibbsImputer(random_state=0).fit_transform(X)[10].round()
    array([10., 20.])
    """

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
        min_value: Any = None,
        max_value: Any = None,
        add_indicator: bool = False,
        keep_empty_features: bool = True,
        keep_dtypes: bool = False,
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
        self.min_value = min_value
        self.max_value = max_value
        self.add_indicator = add_indicator
        self.keep_empty_features = keep_empty_features
        self.keep_dtypes = keep_dtypes

    @atomic_fit
    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the model of a table.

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
        for name in "add_indicator", "keep_empty_features", "keep_dtypes":
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}.")
        table = wrap_table(X)
        self.model_ = create_blanket_model(self)._fit_table(
            table, type(self).__name__, y is not None, sample_weight
        )
        self._set_schema(self.model_.schema_)
        limits = validate_bounds(self.min_value, self.max_value, self.schema_)
        for circular in self.model_._circular_columns:
            if np.isfinite(limits[:, circular.column]).any():
                column = self.schema_.names[circular.column]
                raise ValueError(
                    f"min_value and max_value cannot bound periodic column {column!r}."
                )
        self._fit_bounds()
        self.notes_ = self.model_.notes_
        needs_indicator = self.add_indicator and self.schema_.get_missing_mask(table).any(axis=0)
        self.indicator_features_ = np.flatnonzero(needs_indicator)
        drop_mask = [
            column.is_empty and not self.keep_empty_features for column in self.schema_.columns
        ]
        self.dropped_features_ = np.flatnonzero(drop_mask)
        return self

    @property
    def bandwidth_(self) -> np.ndarray:
        """Each column's bandwidth as an input of the other columns' kernels."""
        check_is_fitted(self, "model_")
        return self.model_.bandwidth_

    @property
    def rules_(self) -> list[Rule]:
        """The detected rules."""
        check_is_fitted(self, "model_")
        return self.model_.rules_

    def _encode_table(self, X: Any) -> np.ndarray:
        X_encoded = super()._encode_table(X)
        return wrap_model_inputs(self.model_._circular_columns, X_encoded)

    def _get_inference_model(
        self, table: TableAdapter, X_encoded: np.ndarray
    ) -> ConstrainedInference:
        return self._constrain_model(
            self.model_._get_inference_model(table, X_encoded), self.range_
        )

    def _get_constraints(self) -> ConstraintSet:
        return self.model_.rulebook_

    def _refit(self) -> None:
        # `model_` may already have been refitted during unpickling.
        if not {"core_", "_grouped"} <= vars(self.model_).keys():
            self.model_._refit()
        self._fit_bounds()

    def transform(self, X: Any) -> Any:
        """Impute each missing value with its posterior mean or most probable label.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            It may have no rows.

        Returns
        -------
        ndarray, or the data frame that `set_output` selects
            Observed cells are unchanged. Identifiers and cells that do not apply stay missing.
        """
        check_is_fitted(self, "model_")
        table = wrap_table(X, allow_no_rows=True)
        X_encoded = self._encode_table(table)
        limits = self.model_._compute_series_limits(table, X_encoded, self.bounds_)
        inference = self._get_inference_model(table, X_encoded)
        if self.keep_dtypes and inference.constraints:
            integer_mask = self.schema_.get_integer_mask(table)
            X_encoded = fill_with_integers(inference, X_encoded, integer_mask)
        else:
            X_encoded = inference.fill_missing_values(X_encoded)
        limits.clip_values(X_encoded)
        circular_columns = self.model_._circular_columns
        wrap_outputs(circular_columns, X_encoded, self.keep_dtypes)
        labelled_table = self.model_._fill_group_labels(table)
        imputed_table = self.schema_.complete(
            labelled_table,
            X_encoded,
            keep_dtypes=self.keep_dtypes,
            includes_observed=not circular_columns,
        )
        imputed_table = drop_columns(imputed_table, self.dropped_features_.tolist())
        if len(indicator_columns := self.indicator_features_):
            indicators = self.schema_.get_missing_mask(table)[:, indicator_columns].astype(
                np.float64
            )
            names = self.get_feature_names_out()[-len(indicator_columns) :].tolist()
            imputed_table = append_columns(imputed_table, indicators, names)
        return self._format_output(imputed_table)

    def transform_std(self, X: Any) -> np.ndarray:
        """Return the posterior standard deviation of each cell.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            0 for a value that is observed or that a rule determines. NaN in categorical columns,
            and where there is nothing to estimate. Dates count in days, and datetimes and
            durations in seconds.
        """
        X_encoded = self._encode_table(table := wrap_table(X))
        limits = self.model_._compute_series_limits(table, X_encoded, self.bounds_)
        stds = self._get_inference_model(table, X_encoded).predict_std(X_encoded)
        return limits.clear_determined_stds(stds)

    def transform_interval(self, X: Any, level: float = 0.9) -> tuple[Any, Any]:
        """Impute each missing numeric value with the bounds of its central interval.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
        level : float, default=0.9
            The probability inside each interval.

        Returns
        -------
        lower, upper : tables of the input's container type
            Observed cells are unchanged, and missing labels are the most probable ones.
        """
        check_is_fitted(self, "model_")
        table = wrap_table(X)
        X_encoded = self._encode_table(table)
        limits = self.model_._compute_series_limits(table, X_encoded, self.bounds_)
        interval_bounds = self._get_inference_model(table, X_encoded).predict_intervals(
            X_encoded, float(check_level(level))
        )
        limits.clip_values(interval_bounds)
        table = self.model_._fill_group_labels(table)
        lower, upper = (
            self.schema_.complete(
                table, wrap_outputs(self.model_._circular_columns, bound), fill_empty_columns=False
            )
            for bound in interval_bounds
        )
        return lower, upper

    def _get_scoring_model(self, table: TableAdapter) -> tuple[InferenceModel, ValueRange]:
        return self.model_._get_inference_model(table), self.range_

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns that `transform` gives.

        Parameters
        ----------
        input_features : array-like of str, default=None
            They must equal `feature_names_in_`, if that is defined.

        Returns
        -------
        ndarray of str
        """
        names = super().get_feature_names_out(input_features)
        indicators = [f"missingindicator_{name}" for name in names[self.indicator_features_]]
        return np.array([*np.delete(names, self.dropped_features_), *indicators], dtype=object)

    def _fit_bounds(self) -> None:
        self.model_._declared_limits = validate_bounds(self.min_value, self.max_value, self.schema_)
        self.range_ = self.model_._ranges
        self.bounds_ = self.range_.limits
