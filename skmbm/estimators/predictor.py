"""Base class of the regressor and the classifier."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from skmbm._runtime.validation import check_weights
from skmbm._runtime.warning import warn_caller
from skmbm.distributions import ValueRange
from skmbm.estimators.bandwidths import read_predictor_bandwidths
from skmbm.estimators.blanket_base import BlanketEstimator
from skmbm.estimators.blanket_model import create_blanket_model
from skmbm.estimators.parameters import (
    build_model_config,
    check_unused_parameters,
    create_fit_workers,
    warn_of_unused_bandwidths,
)
from skmbm.estimators.targets import encode_targets, remap_parameters, validate_fold_keys
from skmbm.models.blanket.config import ModelConfig
from skmbm.prediction.estimator_fitting import EstimatorTrainingData
from skmbm.prediction.fitting import build_training_sets, fit_target_predictor
from skmbm.prediction.fold_keys import DeclaredKeys
from skmbm.prediction.importances import compute_permutation_importances
from skmbm.prediction.inference import (
    BlanketTargetPredictor,
    ClassificationPredictor,
    PredictionInput,
    RegressionPredictor,
)
from skmbm.prediction.input_sampler import InputSampler
from skmbm.prediction.outages import MIN_SIGNAL_RATE, OutageDetector
from skmbm.prediction.training_data import TargetTrainingData
from skmbm.table import Schema, target_to_table, wrap_table
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.alignment import align_rows

_MIN_RATE_ROW_COUNT = 30  # A smaller batch does not show a missing rate.


class BlanketPredictor(BlanketEstimator, ABC):
    """Fits one model to the inputs and the targets, and queries it for the targets."""

    estimator: Any
    groups: Any
    time: Any
    predictor_: RegressionPredictor | ClassificationPredictor
    _outage_detector: OutageDetector | None = None  # None if no missingness is a feature.

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self._has_wrapped_estimator:
            tags.target_tags.multi_output = get_tags(self.estimator).target_tags.multi_output
        else:
            tags.target_tags.multi_output = True
        return tags

    @property
    def bandwidth_(self) -> np.ndarray:
        """Each input's bandwidth in the kernels that predict the targets."""
        check_is_fitted(self)
        bandwidths = read_predictor_bandwidths(self.model_.core_, self.predictor_, self.n_outputs_)
        return bandwidths[: self.n_features_in_]

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each input's fraction of the squared change in predictions under permutation.

        It is computed on first access, on 500 of the training rows.
        """
        check_is_fitted(self)
        if not hasattr(self, "_importances"):
            self._importances = compute_permutation_importances(
                self._predict_encoded,
                self.model_.core_,
                self.n_features_in_,
                self.predictor_.passthrough_missing_columns,
            )
        return self._importances.copy()

    def __dir__(self) -> list[str]:
        # The HTML repr reads every listed attribute, which must not trigger the computation of
        # `feature_importances_`.
        return [n for n in object.__dir__(self) if n != "feature_importances_" and hasattr(self, n)]

    @abstractmethod
    def _predict_scaled_outputs(self, prediction_input: PredictionInput) -> np.ndarray:
        """Return predictions of shape (n_rows, n_outputs), on comparable scales."""

    @abstractmethod
    def _fit_estimator(
        self, input_imputer: InputSampler, training_input: EstimatorTrainingData
    ) -> None:
        """Set `estimator_`, and the attributes that `_wrap_estimator` needs."""

    @abstractmethod
    def _wrap_estimator(
        self, input_imputer: InputSampler
    ) -> RegressionPredictor | ClassificationPredictor:
        """Return the target model that predicts with `estimator_`."""

    def _build_ranges(self) -> ValueRange:
        """Return the value range of each column of `model_`."""
        return self.model_.core_.ranges

    def _compute_row_weights(
        self, joint_schema: Schema, targets: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray | None:
        """Return the rows' weights, given the encoded `targets` and the user's `weights`."""
        return weights

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        """Set `model_`, `predictor_`, `notes_` and, if there is an `estimator`, `estimator_`."""
        self._check_estimator()
        for name in "estimator_", "_importances":
            self.__dict__.pop(name, None)
        table = wrap_table(X)
        encoded_rows, weights = self._fit_model(
            table, wrap_table(target_to_table(y)), sample_weight
        )
        if self.estimator is None:
            training_sets = self._build_training_sets(
                encoded_rows, self._mask_unlabeled_weights(encoded_rows, weights)
            )
            del encoded_rows  # Free the encoded copy, which is large for many rows, before fitting.
            self.predictor_ = self._fit_targets(training_sets)
            self._fit_outage_detector()
            notes = chain.from_iterable(map(self._format_training_notes, training_sets))
            self.notes_ += dict.fromkeys(notes)  # Several targets can have the same note.
        else:
            y = y if hasattr(y, "shape") else np.asarray(y)
            self._fit_estimator(
                self._input_imputer,
                EstimatorTrainingData(_get_native_input(X, table), y, encoded_rows, weights),
            )
            self.predictor_ = self._wrap_estimator(self._input_imputer)
            self._fit_outage_detector()
            self.notes_ += self._format_missingness_notes(
                self.predictor_.passthrough_missing_columns
            )

    def _fit_model(
        self, X: TableAdapter, y: TableAdapter, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Set `model_`, and return the encoded inputs and targets, and the rows' weights."""
        encoded_rows = self._fit_schema(X)
        joint_schema, encoded_targets = encode_targets(y, X, self.schema_, is_classifier(self))
        encoded_rows = np.column_stack([encoded_rows, *encoded_targets])
        self.n_outputs_ = len(encoded_targets)
        weights = check_weights(align_rows(sample_weight, X), len(encoded_rows))
        weights = self._compute_row_weights(
            joint_schema, encoded_rows[:, self.n_features_in_ :], weights
        )
        has_ensemble = self.estimator is None and (
            isinstance(self.conditional, Mapping) or self.conditional == "auto"
        )
        if validate_fold_keys(self, self.schema_) != DeclaredKeys() and not has_ensemble:
            raise ValueError(
                "time and groups set the folds of the default ensemble, so they require "
                f'estimator=None and conditional="auto", got estimator={self.estimator!r} and '
                f"conditional={self.conditional!r}."
            )
        model = create_blanket_model(self, **remap_parameters(self, self.schema_, joint_schema))
        model._set_schema(joint_schema)
        draws_inputs = self.estimator is not None or self.conditional not in ("linear", "mixture")
        check_unused_parameters(model, joint_schema, type(self).__name__, draws_inputs=draws_inputs)
        if self.estimator is not None:
            warn_of_unused_bandwidths(model, joint_schema, type(self).__name__)
        build_config = partial(
            _build_predictor_config, len(encoded_targets) if self.estimator is None else 0
        )
        training_weights = self._mask_unlabeled_weights(encoded_rows, weights)
        if not training_weights.any():
            raise ValueError("Every row that has a target has a weight of zero.")
        row_selector = slice(None) if training_weights.all() else training_weights > 0
        self.model_ = model._fit_encoded(
            encoded_rows[row_selector], build_config, training_weights[row_selector]
        )
        self._ranges = self._build_ranges()
        self.notes_ = list(model.notes_)
        if n_unlabeled := np.isnan(encoded_targets).all(axis=0).sum():
            self.notes_.append(f"{n_unlabeled:,} of the rows have no target, and were excluded.")
        return encoded_rows, weights

    def _mask_unlabeled_weights(
        self, encoded_rows: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray:
        """Return `weights`, with 0 for rows without a target, which only slow down EM."""
        has_target = ~np.isnan(encoded_rows[:, self.n_features_in_ :]).all(axis=1)
        return has_target * (1.0 if weights is None else weights)

    def _build_training_sets(
        self, encoded_rows: np.ndarray, training_weights: np.ndarray
    ) -> list[TargetTrainingData]:
        row_selector = slice(None) if training_weights.all() else training_weights > 0
        table_model = self.model_.core_
        return build_training_sets(
            table_model,
            self.n_features_in_,
            self._ranges,
            encoded_rows[row_selector],
            training_weights[row_selector],
            self.model_.schema_.columns,
            validate_fold_keys(self, self.schema_),
        )

    def _fit_targets(self, training_sets: list[TargetTrainingData]) -> BlanketTargetPredictor:
        targets = fit_target_predictor(self.model_.core_, training_sets, create_fit_workers(self))
        self.model_.core_ = targets.table_model
        return targets

    def _refit(self) -> None:
        model = self.model_
        has_estimator = hasattr(self, "estimator_")
        model._refit(partial(_build_predictor_config, 0 if has_estimator else self.n_outputs_))
        self._ranges = self._build_ranges()
        self.__dict__.pop("_importances", None)
        if has_estimator:
            self.predictor_ = self._wrap_estimator(self._input_imputer)
        else:
            self.predictor_ = self._fit_targets(
                self._build_training_sets(model.core_.rows, model.core_.weights)
            )
        self._fit_outage_detector()

    def _fit_outage_detector(self) -> None:
        table_model = self.model_.core_
        X = table_model.rows[:, : self.n_features_in_]
        columns = self.predictor_.passthrough_missing_columns
        self._outage_detector = (
            OutageDetector.fit(X, table_model.weights, columns) if len(columns) else None
        )

    def _format_training_notes(self, training_set: TargetTrainingData) -> list[str]:
        notes = self._format_missingness_notes(
            self.model_.core_.active_columns[training_set.is_informative]
        )
        notes += [data.key.format_note(self.schema_.columns) for data in training_set.novel_sets]
        time, groups = validate_fold_keys(self, self.schema_)
        used_columns = [data.key.columns[0] for data in training_set.novel_sets]
        notes += [
            f"Column {self.schema_.names[j]!r} sets no folds: too few rows or distinct values."
            for j in (*groups, time)
            if j is not None and j not in used_columns
        ]
        if (n_used := len(training_set.weights)) < training_set.n_rows:
            notes.append(
                f"The target was learned from a weighted sample of {n_used:,} of the "
                f"{training_set.n_rows:,} rows."
            )
        return notes

    def _format_missingness_notes(self, columns: np.ndarray) -> list[str]:
        if (detector := self._outage_detector) is None:
            return []
        is_rare = np.isin(columns, detector.columns[detector.is_rare])
        notes = {
            "Missingness is informative about the target, and is used as a feature, in": ~is_rare,
            "Missingness is informative about the target, but at a rate under "
            f"{MIN_SIGNAL_RATE:.0%} it is marginalized as an outage. To use it, "
            "add an indicator column for": is_rare,
        }
        return [
            f"{note}: {', '.join(repr(self.schema_.names[j]) for j in columns[mask])}."
            for note, mask in notes.items()
            if mask.any()
        ]

    def _check_estimator(self) -> None:
        estimator_type = get_tags(self).estimator_type
        is_compatible = (
            self._has_wrapped_estimator
            and get_tags(self.estimator).estimator_type == estimator_type
        )
        if self.estimator is not None and not is_compatible:
            raise ValueError(
                f"estimator must be None or a scikit-learn {estimator_type}, "
                f"got {self.estimator!r}."
            )

    @property
    def _has_wrapped_estimator(self) -> bool:
        return hasattr(type(self.estimator), "__sklearn_tags__")

    @property
    def _input_imputer(self) -> InputSampler:
        return InputSampler.from_table_model(self.model_.core_, self.schema_, self.model_.schema_)

    def _prepare_input(self, X: Any) -> PredictionInput:
        table = wrap_table(X) if hasattr(self, "model_") else X
        inputs = self._encode_table(table)
        prediction_input = self._build_prediction_input(X, table, inputs)
        if len(inputs) >= _MIN_RATE_ROW_COUNT:
            self._warn_missing_rates(prediction_input)
        return prediction_input

    def _warn_missing_rates(self, prediction_input: PredictionInput) -> None:
        """Warn of columns whose missingness is a feature, and far more frequent than in `fit`."""
        detector = self._outage_detector
        if detector is None or not np.isnan(prediction_input.encoded[:, detector.columns]).any():
            return
        is_increased = detector.detect_rate_increases(prediction_input.signal_mask)
        for j, rate in zip(
            detector.columns[is_increased], detector.missing_rates[is_increased], strict=True
        ):
            warn_caller(
                f"Column {self.schema_.names[j]!r} is missing in "
                f"{prediction_input.missing_mask[:, j].mean():.0%} of these rows, and in "
                f"{rate:.0%} of the training rows, where its missingness is a feature. If the "
                "cause is new, such as an outage, predictions are biased: impute the column, or "
                "refit without it."
            )

    def _build_prediction_input(
        self, X: Any, table: TableAdapter, inputs: np.ndarray
    ) -> PredictionInput:
        missing_targets = np.full((len(inputs), self.n_outputs_), np.nan)
        encoded = np.hstack([inputs, missing_targets])
        return PredictionInput(
            _get_native_input(X, table), table, self.schema_, encoded, self._outage_detector
        )

    def _predict_encoded(self, inputs: np.ndarray) -> np.ndarray:
        X = self.schema_.build_table(inputs)
        return self._predict_scaled_outputs(self._build_prediction_input(X, wrap_table(X), inputs))


def _build_predictor_config(
    n_targets: int, model: Any, schema: Schema, active_columns: np.ndarray
) -> ModelConfig:
    """Return the config of `model`, with the targets that use the default conditional."""
    config = build_model_config(model, schema, active_columns)
    target_indices = set(np.flatnonzero(active_columns >= len(schema.columns) - n_targets).tolist())
    target_indices -= {conditional_config.column for conditional_config in config.column_configs}
    return config._replace(targets=tuple(sorted(target_indices)) if config.family == "auto" else ())


def _get_native_input(X: Any, table: TableAdapter) -> Any:
    return X if np.ma.is_masked(X) else table.native
