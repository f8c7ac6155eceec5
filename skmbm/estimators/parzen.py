"""The Parzen densities: of a target given its inputs, and of a whole table."""

from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import column_or_1d

from skmbm._runtime.random import draw_seed
from skmbm._runtime.validation import check_choice, check_weights
from skmbm.distributions import LabelDistribution, NumericDistribution
from skmbm.estimators.base import TableEstimator, atomic_fit
from skmbm.estimators.parameters import validate_bandwidths
from skmbm.models.parzen.bandwidth import MAX_KERNELS, BandwidthConfig
from skmbm.models.parzen.densities import (
    ParzenConditionalModel,
    ParzenJointModel,
    expand_bandwidths,
)
from skmbm.models.parzen.kernels import ParzenKernels
from skmbm.models.parzen.space import SUPPORTS, KernelSpace
from skmbm.models.parzen.training import ParzenRows
from skmbm.table import Column, Schema, convert_table, target_to_table, wrap_table
from skmbm.table.alignment import align_rows


class _ParzenEstimator(TableEstimator):
    def _set_fitted_attributes(
        self,
        rows: ParzenRows,
        space: KernelSpace,
        kernels: ParzenKernels,
        bandwidth_config: BandwidthConfig,
    ) -> None:
        """Set `bandwidth_`, `logarithmic_` and `notes_`."""
        self.bandwidth_ = expand_bandwidths(space, kernels)
        self.logarithmic_ = space.log_mask.copy()
        subsampling_notes = rows.format_notes(kernels.n_kernels, bandwidth_config.max_kernels)
        self.notes_ = [*self.schema_.notes, *subsampling_notes, *space.format_notes(rows.columns)]


class ParzenConditionalDensity(RegressorMixin, _ParzenEstimator):
    """The density of a number given its inputs, as a kernel-weighted mixture of training rows.

    ``p(y | x) = sum over k of w_k(x) N(y; y_k + b . (x - x_k), s ** 2)``, where the weights
    ``w_k(x)`` are Gaussian kernels about the rows ``x_k``, scaled to sum to one. With
    ``trend=None, support="real"`` this is Eq. 7 of Hofmann (2000), "Inference in Markov
    blanket networks".

    Parameters
    ----------
    bandwidth : "loo", float or array-like of shape (n_features + 1,), default="loo"
        The kernel bandwidth of each input and then y, in standard deviations. By default they
        maximise the leave-one-out likelihood, which prunes an irrelevant input by a wide kernel.
        With few rows, the learned bandwidth of y is then increased slightly, to suit new rows.
    bandwidth_scale : float, default=1.0
        Multiplies the bandwidths, learned or given.
    trend : {"auto", "linear", None}, default="auto"
        Whether to learn the slopes ``b``. ``"auto"`` keeps them if they clearly improve the fit.
        Unless it is None, the density also has a wide tail component about the mean, whose
        weight grows where training rows are sparse.
    support : {"auto", "real"}, default="auto"
        ``"auto"`` puts the kernels of a positive, skewed column on a logarithmic scale, and keeps
        predictions within the column's range. It also keeps the total of a skewed y, and scores
        a rounded y over its rounding interval. ``"real"`` does none of this, as in the paper.
    max_kernels : int or None, default=3000
        A longer table is represented by a weighted sample of this many rows, or of enough to keep
        every label. None disables the limit.
    categorical_features, missing_values
        See `MarkovBlanketModel`. Two different labels lie one unit apart.
    random_state : int, RandomState or Generator, default=None
        Seeds the sample of a long table and the draws of missing inputs.

    Attributes
    ----------
    bandwidth_ : ndarray of shape (n_features_in_ + 1,)
        The fitted bandwidths, inputs then y, in standard deviations.
    slopes_ : ndarray of shape (n_features_in_,)
        The trend, in the table's units; zeros without one.
    logarithmic_ : ndarray of shape (n_features_in_ + 1,)
        Which inputs, and whether y, are logarithms in `bandwidth_` and `slopes_`.
    schema_, target_schema_ : Schema
        The inferred types and encodings of the inputs and of y.
    notes_ : list of str
        Messages about the exclusions, subsampling and automatic choices in `fit`.
    core_ : ParzenConditionalModel
        The fitted state. It contains training rows.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only when all column names are strings.

    Examples
    --------
    >>> import numpy as np
    >>> from skmbm import ParzenConditionalDensity
    >>> rng = np.random.default_rng(0)
    >>> X = rng.uniform(-3, 3, size=(400, 2))
    >>> y = np.sin(2 * X[:, 0]) + 0.1 * rng.normal(size=400)
    >>> model = ParzenConditionalDensity().fit(X, y)
    >>> bool(model.bandwidth_[1] > 10 * model.bandwidth_[0])
    True
    """

    def __init__(
        self,
        *,
        bandwidth: Any = "loo",
        bandwidth_scale: float = 1.0,
        trend: str | None = "auto",
        support: str = "auto",
        max_kernels: int | None = MAX_KERNELS,
        categorical_features: Any = "from_dtype",
        missing_values: Any = np.nan,
        random_state: Any = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.bandwidth_scale = bandwidth_scale
        self.trend = trend
        self.support = support
        self.max_kernels = max_kernels
        self.categorical_features = categorical_features
        self.missing_values = missing_values
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # `score` is a log density, so the R² threshold of 0.5 does not apply.
        tags.regressor_tags.poor_score = True
        return tags

    @atomic_fit
    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Store the rows and learn the bandwidths.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Missing inputs are drawn, given the rest of their row and its y.
        y : array-like of shape (n_samples,)
            Numbers, none of them missing.
        sample_weight : array-like of shape (n_samples,), optional
            A weight of 2 counts as two rows.

        Returns
        -------
        self
        """
        trend = check_choice("trend", self.trend, ("auto", "linear", None))
        support = check_choice("support", self.support, SUPPORTS)
        inputs = self._fit_schema(X)
        target = _as_single_column(y)
        self.target_schema_ = Schema.learn(target)
        if self.target_schema_.columns[0].labels:
            raise ValueError(
                "Unknown label type: y must hold numbers. For labels, use MarkovBlanketClassifier."
            )
        X_encoded = np.c_[inputs, self._encode_target(target, len(inputs))]
        columns = (*self.schema_.columns, Column("y"))
        bandwidth_config = validate_bandwidths(self, Schema(columns), np.arange(len(columns)))
        weights = check_weights(align_rows(sample_weight, X), len(X_encoded))
        rows = ParzenRows.from_matrix(
            X_encoded, columns, weights, bandwidth_config.max_kernels, sort=True
        )
        density_model = ParzenConditionalModel.fit(
            rows, bandwidth_config, trend, support, draw_seed(self.random_state)
        )
        self.core_ = density_model
        self.slopes_ = density_model.compute_slopes()[:-1]
        self._set_fitted_attributes(
            rows, density_model.space, density_model.conditional.kernels, bandwidth_config
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean of y in each row. Missing inputs are marginalised.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        X_encoded = self._encode_inputs(X)
        return self.core_.predict_mean(X_encoded)

    def predict_distribution(self, X: Any) -> NumericDistribution:
        """Return the distribution of y in each row. Missing inputs are marginalised.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)

        Returns
        -------
        NumericDistribution
        """
        X_encoded = self._encode_inputs(X)
        return self.core_.predict_numeric(X_encoded)

    def log_density(self, X: Any, y: Any) -> np.ndarray:
        """Return log p(y | x) for each row, in the units of y.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        X_encoded = self._encode_inputs(X)
        X_encoded[:, -1] = self._encode_target(_as_single_column(y), len(X_encoded))
        return self.core_.compute_log_density(X_encoded)

    def score(self, X: Any, y: Any) -> float:
        """Return the mean of `log_density`, not R², so that a search can tune y's bandwidth.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Held-out rows: the score of a training row is optimistically biased.
        y : array-like of shape (n_samples,)

        Returns
        -------
        float
        """
        return float(self.log_density(X, y).mean())

    def _encode_inputs(self, X: Any) -> np.ndarray:
        inputs = self._encode_table(X)
        return np.c_[inputs, np.full(len(inputs), np.nan)]

    def _encode_target(self, target: np.ndarray, n_rows: int) -> np.ndarray:
        values = self.target_schema_.encode(target)[:, 0]
        if len(values) != n_rows:
            raise ValueError(f"X has {n_rows} rows, but y has {len(values)}.")
        if n_missing := np.isnan(values).sum():
            raise ValueError(
                f"y contains NaN in {n_missing} of its {n_rows} rows. Drop those rows."
            )
        return values


class ParzenDensity(DensityMixin, _ParzenEstimator):
    """The joint density of a table, as the average of one Gaussian kernel for each training row.

    With ``support="real"`` this is Eq. 6 of Hofmann (2000), "Inference in Markov blanket networks".

    Parameters
    ----------
    bandwidth : "loo", float or array-like of shape (n_features,), default="loo"
        The kernel bandwidth of each column, in standard deviations. By default they maximise the
        leave-one-out likelihood.
    bandwidth_scale : float, default=1.0
        Multiplies the bandwidths, learned or given.
    support : {"auto", "real"}, default="auto"
        ``"auto"`` puts the kernels of a positive, skewed column on a logarithmic scale, and keeps
        predictions within the column's range. It also scores rounded values over their rounding
        intervals. ``"real"`` does none of this, as in the paper.
    max_kernels : int or None, default=3000
        A longer table is represented by a weighted sample of this many rows, or of enough to keep
        every label. None disables the limit.
    categorical_features, missing_values
        See `MarkovBlanketModel`. Two different labels lie one unit apart.
    random_state : int, RandomState or Generator, default=None
        Seeds the sample of a long table and the draws of missing cells.

    Attributes
    ----------
    bandwidth_ : ndarray of shape (n_features_in_,)
        The fitted bandwidths, in standard deviations.
    logarithmic_ : ndarray of shape (n_features_in_,)
        Which columns are logarithms in `bandwidth_`.
    schema_ : Schema
        The inferred type and encoding of each column.
    notes_ : list of str
        Messages about the exclusions, subsampling and automatic choices in `fit`.
    core_ : ParzenJointModel
        The fitted state. It contains training rows.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only when all column names are strings.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skmbm import ParzenDensity
    >>> density = ParzenDensity().fit(load_iris().data)
    >>> density.query([[5.0, float("nan"), float("nan"), 0.2]], 2).mean().round(1)
    array([1.5])
    """

    def __init__(
        self,
        *,
        bandwidth: Any = "loo",
        bandwidth_scale: float = 1.0,
        support: str = "auto",
        max_kernels: int | None = MAX_KERNELS,
        categorical_features: Any = "from_dtype",
        missing_values: Any = np.nan,
        random_state: Any = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.bandwidth_scale = bandwidth_scale
        self.support = support
        self.max_kernels = max_kernels
        self.categorical_features = categorical_features
        self.missing_values = missing_values
        self.random_state = random_state

    @atomic_fit
    def fit(self, X: Any, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Store the rows and learn the bandwidths.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Missing cells are drawn, given the rest of their row.
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional
            A weight of 2 counts as two rows.

        Returns
        -------
        self
        """
        X_encoded = self._fit_schema(X)
        bandwidth_config = validate_bandwidths(self, self.schema_, np.arange(X_encoded.shape[1]))
        support = check_choice("support", self.support, SUPPORTS)
        weights = check_weights(align_rows(sample_weight, X), len(X_encoded))
        rows = ParzenRows.from_matrix(
            X_encoded, self.schema_.columns, weights, bandwidth_config.max_kernels
        )
        self.core_ = ParzenJointModel.fit(
            rows, bandwidth_config, support, draw_seed(self.random_state)
        )
        self._set_fitted_attributes(rows, self.core_.space, self.core_.kernels, bandwidth_config)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the log density of each row's observed cells, in the table's units.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Missing values are marginalised exactly. Constant columns and unseen labels are ignored.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        X_encoded = self._encode_table(X)
        return self.core_.compute_log_density(X_encoded)

    def score(self, X: Any, y: None = None) -> float:
        """Return the mean of `score_samples`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Held-out rows: the score of a training row is optimistically biased.
        y : ignored

        Returns
        -------
        float
        """
        return float(self.score_samples(X).mean())

    def query(self, X: Any, column: Hashable) -> NumericDistribution | LabelDistribution:
        """Return one column's exact distribution in each row, given its other observed cells.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Unknown values are given as missing. The values in `column` are ignored.
        column : name or index

        Returns
        -------
        NumericDistribution or LabelDistribution
        """
        X_encoded = self._encode_table(X)
        column_index = self.schema_.get_column_index(column)
        schema_column = self.schema_.columns[column_index]
        conditional = self.core_.build_conditional(column_index)
        if not schema_column.labels:
            return conditional.predict_numeric(X_encoded)
        return conditional.predict_label_distribution(X_encoded, schema_column.get_label_array())

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """Draw new rows. Each is a training row plus noise, so they are not anonymous.

        Parameters
        ----------
        n_samples : int, default=1
        random_state : int, RandomState or Generator, default=None
            By default, the estimator's `random_state`.

        Returns
        -------
        ndarray or data frame of shape (n_samples, n_features)
            With the training table's container type and dtypes.
        """
        n_samples, seed = self._validate_sample_arguments(n_samples, random_state)
        return self.schema_.build_table(self.core_.sample_rows(n_samples, seed))


def _as_single_column(y: Any) -> np.ndarray:
    """Return `y` as an unnamed single column; other shapes get scikit-learn's messages."""
    table = convert_table(wrap_table(target_to_table(y)), "numpy")
    if len(getattr(y, "shape", ())) > 1 or table.shape[1] > 1:
        column_or_1d(np.empty(table.shape), warn=True)
    return table
