"""Markov blanket classifier."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from skmbm.estimators.base import atomic_fit
from skmbm.estimators.parameters import DEFAULT_CHAIN_COUNT, create_workers
from skmbm.estimators.predictor import BlanketPredictor
from skmbm.estimators.targets import apply_class_weights
from skmbm.models.parzen.bandwidth import MAX_KERNELS
from skmbm.prediction.estimator_adapter import EstimatorAdapter
from skmbm.prediction.estimator_fitting import (
    EstimatorTrainingData,
    build_classifier_adapter,
    fit_classifier,
)
from skmbm.prediction.inference import ClassificationPredictor, PredictionInput
from skmbm.prediction.input_sampler import InputSampler
from skmbm.table import Schema


def _has_predict_proba(classifier: Any) -> bool:
    return classifier.estimator is None or hasattr(classifier.estimator, "predict_proba")


class MarkovBlanketClassifier(ClassifierMixin, BlanketPredictor):
    """Predicts labels, with their probabilities, from inputs that may be missing.

    Parameters
    ----------
    estimator : scikit-learn classifier, default=None
        A custom target model, which receives imputed tables in X's container type and units. A
        complete row gets its prediction. Any other gets the average over `n_chains` draws of the
        missing inputs: of its probabilities or, if it has none, of its predicted labels. Where
        missingness is informative about the class, that evidence updates the probabilities.
    class_weight : dict, "balanced", or a list of dicts for several targets, default=None
        Multiplies each row's weight by its class's. ``"balanced"`` gives every class the same
        total weight. Probabilities are then those of the weighted population.
    groups : name or index, or a list of them, default=None
        The columns of X that identify a row's entity, such as a patient. Rows of new entities are
        validated on whole groups. By default a repeated entity is detected, with or without an id.
    time : name or index, default=None
        The column of X that orders the rows. Rows outside the training period are validated on
        blocks of time. By default it is a date column, or else a year or a counter.
    conditional, bandwidth, bandwidth_scale, max_kernels, blankets, n_chains, n_sweeps, order
        See `MarkovBlanketRegressor`.
    categorical_features, missing_values, memory, n_jobs, random_state, verbose
        See `MarkovBlanketRegressor`.

    Attributes
    ----------
    classes_ : ndarray, or a list with one for each of several targets
        The labels, sorted.
    bandwidth_, feature_importances_, notes_
        See `MarkovBlanketRegressor`.
    model_, estimator_, predictor_, schema_, n_outputs_, n_features_in_, feature_names_in_
        See `MarkovBlanketRegressor`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skmbm import MarkovBlanketClassifier
    >>> model = MarkovBlanketClassifier(random_state=0).fit(*load_iris(return_X_y=True))
    >>> model.predict([[5.0, float("nan"), float("nan"), 0.2]])
    array([0])
    """

    predictor_: ClassificationPredictor

    def __init__(
        self,
        estimator: Any = None,
        *,
        class_weight: Any = None,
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
        self.class_weight = class_weight

    @atomic_fit
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the inputs and the targets together.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            No row needs to be complete.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Rows whose labels are all missing are excluded.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight 2 counts as much as two of weight 1. `estimator` is given the weights.

        Returns
        -------
        self
        """
        self._fit(X, y, sample_weight)
        self.classes_: Any = _unwrap_singleton(self._classes_by_target)
        return self

    @available_if(_has_predict_proba)
    def predict_proba(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """Return the probability of each class, given each row's observed inputs.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or a list with one for each of several targets
        """
        prediction_input = self._prepare_input(X)
        return _unwrap_singleton(
            self.predictor_.predict_proba(prediction_input, create_workers(self))
        )

    @available_if(_has_predict_proba)
    def predict_log_proba(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """Return the logs of `predict_proba`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or a list with one for each of several targets
        """
        prediction_input = self._prepare_input(X)
        probabilities = self.predictor_.predict_proba(prediction_input, create_workers(self))
        with np.errstate(divide="ignore"):
            return _unwrap_singleton(
                [np.log(target_probabilities) for target_probabilities in probabilities]
            )

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class, given each row's observed inputs.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
        """
        prediction_input = self._prepare_input(X)
        class_scores = self.predictor_.predict_scores(prediction_input, create_workers(self))
        labels = [
            classes[scores.argmax(axis=1)]
            for classes, scores in zip(self._classes_by_target, class_scores, strict=True)
        ]
        if len({column.dtype for column in labels}) > 1:
            labels = [column.astype(object) for column in labels]
        return labels[0] if len(labels) == 1 else np.column_stack(labels)

    @property
    def _classes_by_target(self) -> list[np.ndarray]:
        columns = self.model_.schema_.columns[self.n_features_in_ :]
        return [column.get_label_array() for column in columns]

    def _predict_scaled_outputs(self, prediction_input: PredictionInput) -> np.ndarray:
        return np.hstack(self.predictor_.predict_proba(prediction_input, create_workers(self)))

    def _compute_row_weights(
        self, joint_schema: Schema, targets: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray | None:
        if self.class_weight is None:
            return weights
        columns = joint_schema.columns[self.n_features_in_ :]
        return apply_class_weights(self.class_weight, columns, targets, weights)

    def _fit_estimator(
        self, input_imputer: InputSampler, training_input: EstimatorTrainingData
    ) -> None:
        self.estimator_, self._is_class_observed = fit_classifier(
            self.estimator, input_imputer, training_input
        )

    def _wrap_estimator(self, input_imputer: InputSampler) -> ClassificationPredictor:
        model = EstimatorAdapter(self.estimator_, input_imputer)
        return build_classifier_adapter(model, self.model_.schema_, self._is_class_observed)


def _unwrap_singleton(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
