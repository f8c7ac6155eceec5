"""Markov blanket regressor."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from skmbm.distributions import NumericDistribution, ValueRange
from skmbm.estimators.base import atomic_fit
from skmbm.estimators.parameters import DEFAULT_CHAIN_COUNT, create_workers, validate_bounds
from skmbm.estimators.predictor import BlanketPredictor
from skmbm.models.parzen.bandwidth import MAX_KERNELS
from skmbm.prediction.estimator_adapter import EstimatorAdapter
from skmbm.prediction.estimator_fitting import (
    EstimatorTrainingData,
    build_regressor_adapter,
    fit_regressor,
)
from skmbm.prediction.inference import PredictionInput, RegressionPredictor
from skmbm.prediction.input_sampler import InputSampler
from skmbm.table import Schema
from skmbm.table.adapters.numpy import to_array


class MarkovBlanketRegressor(RegressorMixin, BlanketPredictor):
    """Predicts numeric targets, with their distributions, from inputs that may be missing.

    Parameters
    ----------
    estimator : scikit-learn regressor, default=None
        A custom target model, which receives imputed tables in X's container type and units. A
        complete row gets its prediction, within the target's range, and any other the average over
        `n_chains` draws of the missing inputs. Its out-of-fold errors give the noise.
    min_value, max_value : float, array-like of shape (n_outputs,) or dict by target, default=None
        Bounds on predictions and their distributions. By default a target that was never negative
        stays so, a positive one stays positive, and a proportion stays under 1, unless a strong
        relation extrapolates past the bound. ``-np.inf`` and ``np.inf`` disable these bounds.
    groups : name or index, or a list of them, default=None
        The columns of X that identify a row's entity, such as a patient. Rows of new entities are
        validated on whole groups. By default a repeated entity is detected, with or without an id.
    time : name or index, default=None
        The column of X that orders the rows. Rows outside the training period are validated on
        blocks of time. By default it is a date column, or else a year or a counter.
    conditional : str, estimator or dict, default="auto"
        See `MarkovBlanketModel`. Under ``"auto"`` a stacked ensemble of four learners predicts the
        target, and the blend gives missing inputs and the distribution's shape. Any other family,
        or an entry in `blankets`, predicts without the ensemble.
    bandwidth, bandwidth_scale, max_kernels, blankets, n_chains, n_sweeps, order
        See `MarkovBlanketModel`. Indices refer to X, and the dicts also take the targets' names
        in `model_`. With one `bandwidth` for each column of X, the targets get the median.
    categorical_features, missing_values
        See `MarkovBlanketModel`. They apply to X only.
    memory, n_jobs, random_state, verbose
        See `MarkovBlanketModel`.

    Attributes
    ----------
    model_ : MarkovBlanketModel
        Of the inputs followed by the targets. Beside named inputs a target keeps its name, or is
        called "target", with a number appended if that is taken. Otherwise its name is its index.
    estimator_ : regressor
        The fitted copy of `estimator`, if there is one.
    predictor_ : object
        The fitted model of the targets.
    bandwidth_ : ndarray of shape (n_features_in_,)
        Each input's bandwidth in the target's kernel, in standard deviations: by default, the
        length scales of kriging. A pruned input has 1,000 times `bandwidth_scale`.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each input's fraction of the squared change in predictions under permutation.
    notes_ : list of str
        Messages about the exclusions, subsampling and automatic choices in `fit`; usually empty.
    schema_ : Schema
        The inferred type and encoding of each column of X.
    n_outputs_, n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only when all column names are strings.

    Examples
    --------
    >>> import numpy as np
    >>> from skmbm import MarkovBlanketRegressor
    >>> X = np.arange(100.0)[:, None] * [1, 2]
    >>> model = MarkovBlanketRegressor(random_state=0).fit(X, X[:, 0] / 10)
    >>> model.predict([[np.nan, 80.0]]).round()
    array([4.])
    """

    predictor_: RegressionPredictor
    _missingness_shifts: np.ndarray | None = None

    def __init__(
        self,
        estimator: Any = None,
        *,
        min_value: Any = None,
        max_value: Any = None,
        groups: Any = None,
        time: Any = None,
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
        self.estimator = estimator
        self.groups = groups
        self.time = time
        self.min_value = min_value
        self.max_value = max_value

    @atomic_fit
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the inputs and the targets together.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            No row needs to be complete.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Rows whose targets are all missing are excluded.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight 2 counts as much as two of weight 1. `estimator` is given the weights.

        Returns
        -------
        self
        """
        self._fit(X, y, sample_weight)
        self._is_target_1d = len(y.shape if hasattr(y, "shape") else to_array(y).shape) == 1
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the mean of each target, given each row's observed inputs.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
        return_std : bool, default=False
            Whether to also return the standard deviations of `predict_distribution`.

        Returns
        -------
        y_mean : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        y_std : ndarray of the same shape
            Only if `return_std` is True. It includes the noise of the target.
        """
        prediction_input = self._prepare_input(X)
        arguments = prediction_input, self._ranges, create_workers(self)
        target_selector = 0 if self._is_target_1d else slice(None)
        means = self.predictor_.predict_means(*arguments)[:, target_selector]
        if not return_std:
            return means
        stds = np.column_stack([d.std() for d in self.predictor_.predict_distributions(*arguments)])
        return means, stds[:, target_selector]

    def predict_distribution(self, X: Any) -> NumericDistribution | list[NumericDistribution]:
        """Return the distribution of each target, given each row's observed inputs.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)

        Returns
        -------
        NumericDistribution, or a list with one for each of several targets
            It has `mean`, `std`, `interval`, `ppf`, `cdf`, `pdf`, `logpdf` and `rvs`.
        """
        prediction_input = self._prepare_input(X)
        distributions = self.predictor_.predict_distributions(
            prediction_input, self._ranges, create_workers(self)
        )
        return distributions[0] if len(distributions) == 1 else distributions

    def _predict_scaled_outputs(self, prediction_input: PredictionInput) -> np.ndarray:
        means = self.predictor_.predict_means(prediction_input, self._ranges, create_workers(self))
        return means / self.model_.core_.scaling.scales[self.n_features_in_ :]

    def _build_ranges(self) -> ValueRange:
        columns = self.model_.schema_.columns
        n_inputs = self.n_features_in_
        bounds = np.full((2, len(columns)), np.nan)
        bounds[:, n_inputs:] = validate_bounds(
            self.min_value, self.max_value, Schema(columns[n_inputs:])
        )
        # Intervals are calibrated on the recorded targets, so rounding would make them too wide.
        return replace(self.model_.core_.ranges.apply_declared_limits(bounds), is_integer=False)

    def _fit_estimator(
        self, input_imputer: InputSampler, training_input: EstimatorTrainingData
    ) -> None:
        self.estimator_, self._noise_distributions, self._missingness_shifts = fit_regressor(
            self.estimator, input_imputer, training_input
        )

    def _wrap_estimator(self, input_imputer: InputSampler) -> RegressionPredictor:
        zero_shifts = np.zeros((self.n_outputs_, self.n_features_in_))
        shifts = zero_shifts if self._missingness_shifts is None else self._missingness_shifts
        return build_regressor_adapter(
            EstimatorAdapter(self.estimator_, input_imputer), self._noise_distributions, shifts
        )
