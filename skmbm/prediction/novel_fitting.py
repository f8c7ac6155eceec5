"""Fitting of the models for novel rows, on blocks of time and on whole groups."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.calibration.extrapolation import BoundarySlopes
from skmbm.calibration.stacking import fit_stacking_weights
from skmbm.calibration.variance import VariancePrior, fit_variance_calibration
from skmbm.models.blanket.model import BlanketModel
from skmbm.prediction.ensemble import EnsembleFit, fit_stacked_ensemble
from skmbm.prediction.extrapolation import fit_boundary_slopes
from skmbm.prediction.learners.base import LearnerFeatures
from skmbm.prediction.novel_rows import NovelRowModel, TrainingPeriod, compute_novel_variance_terms
from skmbm.prediction.training_data import NovelTrainingData, TargetTrainingData

_REFERENCE_LEVELS = np.array([0.95, 0.91, 0.87, 0.81])  # Quantiles of the training times.
# Of the ensemble without the time, then of the one with it: averaged over the reference times,
# at the last time, and at the last time with the time's slope.
_PRIOR_FORECAST_WEIGHTS = np.array([0.1, 0.55, 0.15, 0.2])
_LOG_WEIGHT_PRIOR_STD = 1.0
# The errors in one block of time share its level, so their effective count is in this range.
_FORWARD_ROW_COUNT_RANGE = 5.0, 60.0
# A forecast below this fraction of the prior blend's loss, as on an exact trend, is used alone.
_DECISIVE_ERROR_RATIO = 0.15
# For the terms of `compute_novel_variance_terms`.
_VARIANCE_PRIOR = VariancePrior(
    factors=np.array([0.5, 1.0, 0.3, 0.2]),
    root=np.vstack([[1, 0.3, 0.3, 1], np.diag([0.5, 0.5, 0.5, 0.5])]),
    degrees_of_freedom=8,
    component_scales=(0.55, 1.0, 2.5),
    mixture_counts=(4.0, 14.0, 2.0),
    log_width_std=0.2,
    skew_std=0.5,
)


def fit_novel_row_models(
    training_data: TargetTrainingData,
    familiar_fit: EnsembleFit,
    blanket: BlanketModel,
    workers: Workers,
) -> tuple[NovelRowModel, ...]:
    """Return a model per fold key."""
    is_numeric = not training_data.dataset.loss.n_labels
    models = []
    familiar_set, familiar_prediction = familiar_fit.validation_set, familiar_fit.out_of_fold
    familiar_errors = (familiar_set.y_true - familiar_prediction.means[:, :1])[:, 0]
    familiar_variance = np.average(familiar_errors**2, weights=familiar_set.weights)
    for novel_data in training_data.novel_sets:
        fit = fit_stacked_ensemble(
            novel_data.preprocessor,
            novel_data.dataset,
            training_data.weights,
            blanket.config.seed,
            workers,
            blanket.config.bandwidths,
        )
        domain = novel_data.domain
        if isinstance(domain, TrainingPeriod):
            is_later = novel_data.dataset.folds == 0
            rows = np.flatnonzero(is_later)
            validation_set = novel_data.dataset.take_rows(rows, novel_data.dataset.weights[rows])
            features = _clip_later_features(novel_data.dataset.inputs, is_later, ~is_later)
            prediction = fit.holdout_ensemble.predict_features(features)
            forecasts, distances, offsets = _predict_forward(
                training_data, novel_data, domain.column, blanket, workers
            )
            y_true = validation_set.y_true
            candidates = np.array([prediction.means, *forecasts])[..., -y_true.shape[1] :] + offsets
            sample_weight = validation_set.weights.astype(np.float64)
            prior_errors = np.tensordot(_PRIOR_FORECAST_WEIGHTS, candidates - y_true, 1)
            row_count = _count_independent_rows(prior_errors[distances.argsort(stable=True)])
            sample_weight *= min(1, row_count / sample_weight.sum())
            weights = _fit_forecast_weights(
                (candidates - y_true).reshape(len(candidates), -1),
                sample_weight.repeat(y_true.shape[1]),
            )
            means = np.tensordot(weights, candidates, 1)
            errors = (y_true - means)[:, 0]
            prediction = prediction._replace(
                between_learner_variance=prediction.between_learner_variance
                + weights[:-1] @ (candidates[:-1] - means)[..., 0] ** 2
            )
            domain = domain._replace(horizon=float(distances.mean()))
            novelty = distances / domain.horizon
            # For a classifier, the last time is the familiar prediction, which has no slope.
            levels = np.r_[_REFERENCE_LEVELS, [1.0] * is_numeric]
            time_bounds = np.nanquantile(
                novel_data.key_values, np.c_[1 - levels, levels], method="nearest"
            )
            n_references = len(_REFERENCE_LEVELS)
            counts = np.array([1, n_references, 1])
            weights = np.repeat(weights[:-1] / counts, counts)[: 1 + len(levels)]
        else:
            validation_set, prediction = fit.validation_set, fit.out_of_fold
            errors = (validation_set.y_true - prediction.means[:, :1])[:, 0]
            sample_weight = validation_set.weights.astype(np.float64)
            novelty = np.ones(len(errors))
            time_bounds = np.zeros((0, 2))
            weights = np.ones(1)
        model = NovelRowModel(
            domain, fit.final_ensemble, time_bounds, weights, None, None, 0.0, 0.0
        )
        if is_numeric:
            key_columns = [domain.column] if isinstance(domain, TrainingPeriod) else domain.columns
            excluded_columns = key_columns if novel_data.key.is_identifier else []
            variance = float(np.average(errors**2, weights=sample_weight)) + 1e-12
            terms = compute_novel_variance_terms(prediction, novelty, variance)
            model = replace(
                model,
                slopes=fit_target_slopes(blanket, training_data, list(excluded_columns)),
                variance_calibration=fit_variance_calibration(
                    errors, terms, _VARIANCE_PRIOR, sample_weight
                ),
                mean_squared_error=variance,
                excess_variance=max(variance - float(familiar_variance), 0.0),
            )
        models.append(model)
    return tuple(models)


def fit_target_slopes(
    blanket: BlanketModel,
    training_data: TargetTrainingData,
    excluded_columns: Sequence[int] = (),
    row_mask: np.ndarray | bool = True,
) -> BoundarySlopes:
    """Fit boundary slopes to `row_mask` of `blanket`, without the inputs `excluded_columns`."""
    inputs = np.setdiff1d(training_data.inputs, np.array(excluded_columns, np.intp))
    return fit_boundary_slopes(
        blanket, inputs, training_data.column, training_data.passthrough_missing_mask, row_mask
    )


def _count_independent_rows(errors: np.ndarray) -> float:
    """Return the effective count of (rows, outputs) `errors` in time order, as an AR(1) series."""
    correlation = max(np.vdot(errors[1:], errors[:-1]) / (np.vdot(errors, errors) + 1e-30), 0)
    count = len(errors) * (1 - correlation) / (1 + correlation)
    return float(np.clip(count, *_FORWARD_ROW_COUNT_RANGE))


def _fit_forecast_weights(errors: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
    """Return positive weights of the forecasts that have (forecasts, rows) `errors`."""
    losses = errors**2 @ sample_weight
    prior_loss = (_PRIOR_FORECAST_WEIGHTS @ errors) ** 2 @ sample_weight
    if losses.min() < _DECISIVE_ERROR_RATIO * prior_loss:
        return np.eye(len(losses))[losses.argmin()] + 1e-12
    return fit_stacking_weights(
        errors, _PRIOR_FORECAST_WEIGHTS, _LOG_WEIGHT_PRIOR_STD, sample_weight
    )


def _clip_later_features(
    features: LearnerFeatures, is_later: np.ndarray, is_earlier: np.ndarray
) -> LearnerFeatures:
    """Return the rows `is_later`, clipped to the range of `is_earlier` as a query would be."""
    values, unwarped = (
        array[is_later].clip(array[is_earlier].min(axis=0), array[is_earlier].max(axis=0))
        for array in features[:2]
    )
    return LearnerFeatures(values, unwarped, features.codes[is_later])


def _predict_forward(
    training_data: TargetTrainingData,
    novel_data: NovelTrainingData,
    column: int,
    blanket: BlanketModel,
    workers: Workers,
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Repeat the fit for familiar rows without the last block of time, and predict that block.

    Return its predictions in the order of `_PRIOR_FORECAST_WEIGHTS`, its distances in time, and
    the (forecasts, rows, 1) offsets that the inputs' slopes add, the time's only in the last.
    """
    dataset = training_data.dataset
    times = novel_data.key_values[:, 0]
    is_later = novel_data.dataset.folds == 0
    # A row without a time may belong to the last block, and would reveal it.
    is_earlier = ~is_later & ~np.isnan(times)
    end = times[is_earlier].max()
    distances = times[is_later] - end
    earlier_set = dataset.take_rows(np.flatnonzero(is_earlier), dataset.weights[is_earlier])
    fit = fit_stacked_ensemble(
        training_data.preprocessor,
        earlier_set._replace(folds=earlier_set.folds - earlier_set.folds.min(), n_fold_models=1),
        training_data.weights[is_earlier[: len(training_data.weights)]],
        blanket.config.seed,
        workers,
        blanket.config.bandwidths,
        fit_noise=False,
    )
    features = _clip_later_features(dataset.inputs, is_later, is_earlier)
    excess = dataset.inputs.unwarped[is_later] - features.unwarped
    feature_index = training_data.preprocessor.numeric_columns.searchsorted(column)
    forecasts = []
    for level in *_REFERENCE_LEVELS, 1.0:
        for values, earlier_values in zip(features[:2], earlier_set.inputs[:2], strict=True):
            values[:, feature_index] = np.quantile(
                earlier_values[:, feature_index], level, method="nearest"
            )
        forecasts.append(fit.final_ensemble.predict_features(features).means)
    forecasts = [np.mean(forecasts[:-1], axis=0), forecasts[-1]]
    offsets = np.zeros((len(_PRIOR_FORECAST_WEIGHTS), len(distances), 1))
    if not dataset.loss.n_labels:
        is_earlier = ~(blanket.X_train[:, column] > end)
        for forecast_offsets, excluded in (offsets[:-1], [column]), (offsets[-1], []):
            slopes = fit_target_slopes(blanket, training_data, excluded, is_earlier)
            indices = training_data.preprocessor.numeric_columns.searchsorted(slopes.columns)
            forecast_offsets[..., 0] = slopes.compute_terms(excess[:, indices]).sum(axis=1)
    return [*forecasts, forecasts[-1]], distances, offsets
