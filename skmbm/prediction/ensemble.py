"""A stacked ensemble of four learners that predicts one target from complete rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import NamedTuple

import numpy as np

from skmbm._runtime.memory import call_cached
from skmbm._runtime.parallel import Workers
from skmbm.models.parzen.bandwidth import BandwidthConfig
from skmbm.numerics.statistics import scale_to_effective_sample_size
from skmbm.prediction import defaults
from skmbm.prediction.bandwidths import FeatureSources
from skmbm.prediction.blend_calibration import EnsemblePrediction
from skmbm.prediction.learners.additive import fit_additive
from skmbm.prediction.learners.base import (
    BaggedLearner,
    CrossFit,
    Learner,
    LearnerDataset,
    LearnerFeatures,
    predict_by_member,
)
from skmbm.prediction.learners.boosting import fit_boosting
from skmbm.prediction.learners.kriging import fit_kriging
from skmbm.prediction.learners.loss import Loss
from skmbm.prediction.learners.mlp import fit_mlps
from skmbm.prediction.log_scale import TargetLogScale
from skmbm.prediction.noise import NoiseModel, fit_noise_models
from skmbm.prediction.preprocessing import FeaturePreprocessor
from skmbm.prediction.stackers import ClassificationStacker, OutOfFoldScores, RegressionStacker
from skmbm.prediction.target_encoding import CrossFittedEncoding, TargetEncoder, fit_target_encoding
from skmbm.table.sampling import sample_rows

# In the order: additive model, kriging, MLPs, boosted trees.
_PRIOR_LEARNER_WEIGHTS = np.array([0.07, 0.3, 0.25, 0.38])
_USES_LINK = np.array([False, False, True, True])
_USES_LOG_SCALE = np.array([False, True, False, True])
_KRIGING_CODE_THRESHOLD = 25
_MAX_MEAN_ENCODED_CODE_COUNT = 100
_MLP_INDEX = 2


@dataclass(frozen=True)
class StackedEnsemble:
    """Predicts a target from standardized rows whose missing values have been sampled.

    Attributes
    ----------
    preprocessor : FeaturePreprocessor
    encoder : TargetEncoder
    learners : tuple of Learner
    stacker : RegressionStacker or ClassificationStacker
    noise_model : NoiseModel or None
        None for a categorical target.
    """

    preprocessor: FeaturePreprocessor
    encoder: TargetEncoder
    learners: tuple[Learner, ...]
    stacker: RegressionStacker | ClassificationStacker
    noise_model: NoiseModel | None

    def predict(
        self, rows: np.ndarray, draw_counts: np.ndarray | None = None
    ) -> EnsemblePrediction:
        """Predict complete standardized `rows`; see `BaggedLearner` for `draw_counts`."""
        return self.predict_features(self.preprocessor.transform(rows), draw_counts)

    def predict_features(
        self, features: LearnerFeatures, draw_counts: np.ndarray | None = None
    ) -> EnsemblePrediction:
        """Predict the target from the result of `preprocessor.transform`."""
        inputs = self.encoder.transform(features)
        scores = [
            learner.predict_scores(inputs, draw_counts)
            if isinstance(learner, BaggedLearner)
            else learner.predict_scores(inputs)
            for learner in self.learners
        ]
        means, learner_variance = self.stacker.predict(np.array(scores))
        zeros = np.zeros(len(means))
        noise_variance = (
            self.noise_model.predict_variances(inputs, means[:, 0]) if self.noise_model else zeros
        )
        return EnsemblePrediction(means, zeros, learner_variance, noise_variance)


class EnsembleFit(NamedTuple):
    """The final ensemble, the ensemble fitted without fold 0, and out-of-fold predictions."""

    final_ensemble: StackedEnsemble
    holdout_ensemble: StackedEnsemble
    validation_set: LearnerDataset
    out_of_fold: EnsemblePrediction  # of `validation_set`


def fit_stacked_ensemble(
    preprocessor: FeaturePreprocessor,
    dataset: LearnerDataset,
    weights: np.ndarray,
    seed: int,
    workers: Workers,
    bandwidths: BandwidthConfig,
    fit_noise: bool = True,
) -> EnsembleFit:
    """Fit the learners, the stacker and, if `fit_noise`, the noise model of a numeric target.

    `dataset` starts with the distinct rows, whose weights are `weights`. The remaining
    rows repeat incomplete ones with other draws of the missing values.
    """
    n_columns = dataset.inputs.values.shape[1] + dataset.inputs.codes.shape[1]
    subsample = _subsample_rows(
        dataset.take_rows(slice(len(weights)), weights),
        defaults.choose_subsample_size(n_columns),
        seed,
    )
    additive, fold_models = call_cached(
        workers, fit_additive, dataset, dataset.take_rows(*subsample), preprocessor.offsets
    )
    encoding = fit_target_encoding(
        dataset,
        [additive, *fold_models],
        len(preprocessor.categorical_columns),
        preprocessor.offsets[-1],
    )
    log_scale = _fit_log_scale(dataset, fold_models)
    dataset = scaled_set = encoding.transform_out_of_fold(dataset)
    if log_scale:
        scaled_set = dataset._replace(y_true=log_scale.transform(dataset.y_true), loss=Loss(0))
    kriging_axes = _select_kriging_features(preprocessor, encoding, bandwidths.fixed is None)
    sources = FeatureSources.from_encoders(preprocessor, encoding.final_encoder)
    tasks: list[Callable[[], CrossFit]] = [
        partial(
            fit_kriging,
            scaled_set.take_rows(*subsample),
            *kriging_axes,
            seed,
            sources.build_fixed_metric(*kriging_axes, bandwidths.fixed),
            bandwidths.scale,
            workers,
        ),
        partial(call_cached, workers, fit_mlps, dataset, encoding.mlp_feature_indices, seed),
        partial(call_cached, workers, fit_boosting, scaled_set, encoding.n_tree_features, seed),
    ]
    fits = [CrossFit(additive, fold_models), *workers.map(call, tasks, "learners")]
    stacker, validation_set, scores = _fit_stacker(fits, dataset, log_scale, seed)
    means, learner_variance = stacker.predict(scores)
    noise_variance = np.zeros(len(means))
    final_noise = holdout_noise = None
    if fit_noise and not dataset.loss.n_labels:
        noise_set, noise_means, errors = _add_training_errors(
            validation_set, means[:, 0], dataset, fits[_MLP_INDEX].final_model
        )
        final_noise, holdout_noise, noise_variance = fit_noise_models(
            noise_set, noise_means, errors, encoding.n_tree_features, seed
        )
        noise_variance = noise_variance[: len(means)]
    final_learners = tuple(fit.final_model for fit in fits)
    ensemble = StackedEnsemble(
        preprocessor, encoding.final_encoder, final_learners, stacker, final_noise
    )
    holdout_ensemble = replace(
        ensemble,
        encoder=encoding.fold_encoders[0],
        learners=tuple(fit.fold_models[0] for fit in fits),
        noise_model=holdout_noise,
    )
    out_of_fold = EnsemblePrediction(means, np.zeros(len(means)), learner_variance, noise_variance)
    return EnsembleFit(ensemble, holdout_ensemble, validation_set, out_of_fold)


def _fit_log_scale(
    dataset: LearnerDataset, fold_models: Sequence[Learner]
) -> TargetLogScale | None:
    """Choose the scale of a numeric target by the errors of the additive `fold_models`."""
    if dataset.loss.n_labels:
        return None
    y_true = dataset.y_true[:, 0]
    stride = len(y_true) // defaults.SUMMARY_ROW_COUNT + 1
    rows = np.union1d(np.arange(0, len(y_true), stride), [y_true.argmin(), y_true.argmax()])
    folds = dataset.folds[rows] % len(fold_models)
    y_pred = predict_by_member(fold_models, dataset.inputs.take_rows(rows), folds)
    return TargetLogScale.fit(y_true[rows], y_pred[:, 0], dataset.weights[rows])


def _add_training_errors(
    validation_set: LearnerDataset, means: np.ndarray, dataset: LearnerDataset, mlp: Learner
) -> tuple[LearnerDataset, np.ndarray, np.ndarray]:
    """Return rows, predictions and errors for the noise model.

    A tall table has few out-of-fold rows, but `mlp` hardly overfits it, so the errors on its
    training rows are added, rescaled to the out-of-fold errors.
    """
    errors = validation_set.y_true[:, 0] - means
    if dataset.n_fold_models >= defaults.NOISE_FOLD_COUNT:
        return validation_set, means, errors
    rows = np.flatnonzero(dataset.folds >= dataset.n_fold_models)
    rows = rows[:: len(rows) // defaults.SUMMARY_ROW_COUNT + 1]
    added_set = dataset.take_rows(rows, dataset.weights[rows])
    added_means = dataset.loss.apply_inverse_link(mlp.predict_scores(added_set.inputs))[:, 0]
    added_errors = added_set.y_true[:, 0] - added_means
    added_errors *= np.abs(errors).mean() / (np.abs(added_errors).mean() + 1e-12)
    inputs = zip(validation_set.inputs, added_set.inputs, strict=True)
    noise_set = validation_set._replace(
        inputs=LearnerFeatures(*map(np.concatenate, inputs)),
        weights=np.r_[validation_set.weights, added_set.weights],
        folds=np.r_[validation_set.folds, added_set.folds],
    )
    return noise_set, np.r_[means, added_means], np.r_[errors, added_errors]


def _select_kriging_features(
    preprocessor: FeaturePreprocessor, encoding: CrossFittedEncoding, uses_ratios: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Select numeric features, low-cardinality label means and high-cardinality codes."""
    n_codes = np.diff(preprocessor.offsets)
    n_numeric = len(preprocessor.numeric_columns) + len(preprocessor.missing_indicator_columns)
    if uses_ratios:  # They have no fixed bandwidth, since they belong to no single column.
        n_numeric = len(preprocessor.feature_columns)
    mean_indices = encoding.mean_feature_indices[
        n_codes[encoding.mean_feature_columns] <= _MAX_MEAN_ENCODED_CODE_COUNT
    ]
    return np.r_[np.arange(n_numeric), mean_indices], np.flatnonzero(
        n_codes > _KRIGING_CODE_THRESHOLD
    )


def _fit_stacker(
    fits: list[CrossFit], dataset: LearnerDataset, log_scale: TargetLogScale | None, seed: int
) -> tuple[RegressionStacker | ClassificationStacker, LearnerDataset, np.ndarray]:
    """Return the stacker, its out-of-fold rows, and the learners' scores on them."""
    priors = np.average(dataset.y_true, 0, dataset.weights).astype(np.float64)
    holdout_rows = np.flatnonzero(dataset.folds < dataset.n_fold_models)
    validation_set = dataset.take_rows(holdout_rows, dataset.weights[holdout_rows])
    validation_set = validation_set.take_rows(
        *_subsample_rows(validation_set, defaults.choose_validation_size(len(priors)), seed)
    )
    scores = np.array(
        [
            predict_by_member(fit.fold_models, validation_set.inputs, validation_set.folds)
            for fit in fits
        ]
    )
    weights = validation_set.weights.astype(np.float64)
    out_of_fold_scores = OutOfFoldScores(
        scores, validation_set.y_true, weights, _USES_LINK, _PRIOR_LEARNER_WEIGHTS, dataset.loss
    )
    stacker = (
        ClassificationStacker.fit(out_of_fold_scores, priors, float(dataset.weights.sum()))
        if dataset.loss.n_labels
        else RegressionStacker.fit(
            out_of_fold_scores, float(dataset.y_true.min()), log_scale, _USES_LOG_SCALE
        )
    )
    return stacker, validation_set, scores


def _subsample_rows(
    dataset: LearnerDataset, n_rows: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return row indices and weights of a sample that keeps rare and extreme targets."""
    y_true = dataset.y_true
    n_labels = np.array([dataset.loss.n_labels])
    targets = y_true.argmax(axis=1)[:, None] if y_true.shape[1] > 1 else y_true
    rows, weights = sample_rows(targets.astype(float), n_labels, n_rows, seed, dataset.weights)
    return rows, scale_to_effective_sample_size(weights).astype(np.float32)
