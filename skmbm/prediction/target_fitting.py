"""Target model fitting: the ensemble on all rows, its calibration on holdout rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.models.blanket.model import BlanketModel
from skmbm.models.conditional import as_mixtures
from skmbm.numerics.statistics import scale_to_effective_sample_size
from skmbm.prediction import defaults
from skmbm.prediction.blend_calibration import (
    ClassificationBlendCalibration,
    EnsemblePrediction,
    RegressionBlendCalibration,
)
from skmbm.prediction.constant_fills import ConstantFills
from skmbm.prediction.ensemble import EnsembleFit, StackedEnsemble, fit_stacked_ensemble
from skmbm.prediction.marginalization import MarginalizedEnsemble, QueryRows
from skmbm.prediction.novel_fitting import fit_novel_row_models, fit_target_slopes
from skmbm.prediction.stackers import ClassificationStacker
from skmbm.prediction.target_model import (
    ClassificationTargetModel,
    RegressionTargetModel,
)
from skmbm.prediction.training_data import TargetTrainingData

# Errors scale as n_rows ** -exponent; the final model uses all rows.
_LEARNING_CURVE_EXPONENT = 0.3
# The part of the squared error that more rows reduce, over the variance between the learners.
_REDUCIBLE_VARIANCE_RATIO = 4.0
_VALIDATION_DRAW_COUNT = 12
_TAIL_LEVELS = np.linspace(0.8, 0.96, 9)  # Of the absolute errors that set a 90% interval.
_WIDTH_PRIOR_ROW_COUNT = 30  # Holdout rows that weigh as much as the prior of the width.


class _HoldoutCalibrator(NamedTuple):
    """Holdout rows, and the models fitted without their targets."""

    holdout_blanket: BlanketModel
    holdout_ensemble: MarginalizedEnsemble
    column: int
    X: np.ndarray  # the rows, with all targets set to NaN
    X_missing: np.ndarray  # `X` with added missing values, which training data may lack
    y: np.ndarray
    sample_weight: np.ndarray

    @classmethod
    def from_training_data(
        cls,
        training_data: TargetTrainingData,
        holdout_blanket: BlanketModel,
        holdout_ensemble: StackedEnsemble,
    ) -> _HoldoutCalibrator:
        X_train = holdout_blanket.X_train
        # A very small table may have no holdout rows. Use all rows; the priors then dominate.
        holdout_row_mask = (
            training_data.holdout_row_mask
            if training_data.holdout_row_mask.any()
            else ~np.isnan(X_train[:, training_data.column])
        )
        X = X_train[holdout_row_mask]
        y = X_train[holdout_row_mask, training_data.column]
        X[:, training_data.inputs.max() + 1 :] = np.nan
        X_missing = np.where(training_data.validation_mask[holdout_row_mask], np.nan, X)
        inputs = training_data.inputs
        passthrough_mask = training_data.passthrough_missing_mask
        is_categorical = ~(holdout_blanket.layout.numeric_mask | holdout_blanket.layout.ordered)
        fills = ConstantFills.fit(holdout_ensemble, X, inputs, is_categorical, passthrough_mask)
        sampled_columns = inputs[~passthrough_mask[inputs]]
        return cls(
            holdout_blanket,
            MarginalizedEnsemble(holdout_ensemble, passthrough_mask, sampled_columns, fills),
            training_data.column,
            X,
            X_missing,
            y,
            scale_to_effective_sample_size(holdout_blanket.weights[holdout_row_mask]),
        )

    def fit_classification_calibration(self, priors: np.ndarray) -> ClassificationBlendCalibration:
        X = self.X_missing[self._validation_row_mask]
        prediction, is_blended = self._predict_ensemble(X)
        is_blended |= ~is_blended.any()
        rows = np.flatnonzero(self._validation_row_mask)[is_blended]
        joint_proba = self.holdout_blanket.joint.predict_distribution(X[is_blended], self.column)
        return ClassificationBlendCalibration.fit(
            np.asarray(joint_proba),
            prediction.means[is_blended],
            self.y[rows],
            self.sample_weight[rows],
            priors,
        )

    def fit_regression_calibrations(
        self, width_factor: float
    ) -> tuple[RegressionBlendCalibration, RegressionBlendCalibration]:
        """Return the calibrations of unblended and of blended rows, which share their variance.

        With separate fits, sampling error could make an interval narrower without an input.
        `width_factor` multiplies the width that the holdout rows give.
        """
        complete_rows = np.flatnonzero(~self._is_incomplete)
        validation_rows = np.flatnonzero(self._validation_row_mask)
        rows = np.r_[complete_rows, validation_rows]
        X = np.vstack([self.X[complete_rows], self.X_missing[validation_rows]])
        prediction, is_blended = self._predict_ensemble(X)
        calibration = RegressionBlendCalibration.fit(
            as_mixtures(self.holdout_blanket.joint.predict_distribution(X, self.column)),
            prediction,
            self.y[rows],
            self.sample_weight[rows],
            is_blended,
        )
        training_fraction = max(1 - len(self.y) / len(self.holdout_blanket.X_train), 0.5)
        variance_calibration = calibration.variance_calibration
        squared_error = np.mean((prediction.means[:, 0] - self.y[rows]) ** 2) + 1e-12
        reducible_variance = _REDUCIBLE_VARIANCE_RATIO * prediction.between_learner_variance.mean()
        exponent = _LEARNING_CURVE_EXPONENT * min(float(reducible_variance / squared_error), 1)
        width = variance_calibration.width * width_factor * training_fraction**exponent
        calibration = calibration._replace(
            variance_calibration=variance_calibration._replace(width=width)
        )
        return calibration._replace(ensemble_weight=1.0), calibration

    @property
    def _is_incomplete(self) -> np.ndarray:
        return np.isnan(self.X[:, self.holdout_ensemble.sampled_columns]).any(axis=1)

    @property
    def _validation_row_mask(self) -> np.ndarray:
        """An evenly spaced mask of the rows that are validated with missing values."""
        fraction = defaults.choose_validation_fraction(
            len(self.y), float(self._is_incomplete.mean())
        )
        return np.diff(np.floor(np.arange(len(self.y) + 1) * fraction)) > 0

    def _predict_ensemble(self, X: np.ndarray) -> tuple[EnsemblePrediction, np.ndarray]:
        """Return the prediction of `X`, and the mask of its rows that are blended."""
        arguments = self.holdout_blanket, QueryRows.from_training_rows(X)
        prediction = self.holdout_ensemble.predict(*arguments, _VALIDATION_DRAW_COUNT)
        return prediction, self.holdout_ensemble.find_blended_rows(*arguments, prediction)


def estimate_fold_error_ratio(fit: EnsembleFit) -> float:
    """Return the size of the large standardized errors in all folds, relative to that in fold 0.

    Only fold 0 has the joint model's predictions. This control variate removes most of its
    sampling error from the width of the intervals.
    """
    dataset, prediction = fit.validation_set, fit.out_of_fold
    errors = np.abs(dataset.y_true - prediction.means)[:, 0] / np.sqrt(prediction.noise_variance)
    is_holdout = dataset.folds == 0
    if not (holdout_count := is_holdout.sum()):
        return 1.0
    overall, holdout = (
        np.quantile(
            errors[rows], _TAIL_LEVELS, weights=dataset.weights[rows], method="inverted_cdf"
        )
        for rows in (slice(None), is_holdout)
    )
    ratio = (overall.mean() + 1e-9) / (holdout.mean() + 1e-9)
    return float(ratio ** (holdout_count / (holdout_count + _WIDTH_PRIOR_ROW_COUNT)))


def fit_target_model(
    training_data: TargetTrainingData, holdout_blanket: BlanketModel, workers: Workers
) -> RegressionTargetModel | ClassificationTargetModel:
    """Fit the ensemble, and calibrate it on fold 0, whose targets `holdout_blanket` excludes."""
    fit = fit_stacked_ensemble(
        training_data.preprocessor,
        training_data.dataset,
        training_data.weights,
        holdout_blanket.config.seed,
        workers,
        holdout_blanket.config.bandwidths,
    )
    calibrator = _HoldoutCalibrator.from_training_data(
        training_data, holdout_blanket, fit.holdout_ensemble
    )
    final_ensemble = replace(calibrator.holdout_ensemble, ensemble=fit.final_ensemble)
    novel_models = fit_novel_row_models(training_data, fit, holdout_blanket, workers)
    stacker = final_ensemble.ensemble.stacker
    if isinstance(stacker, ClassificationStacker):
        return ClassificationTargetModel(
            training_data.column,
            final_ensemble,
            calibrator.fit_classification_calibration(
                stacker.expand_binary_outputs(stacker.priors) + 1e-12
            ),
            novel_models,
        )
    return RegressionTargetModel(
        training_data.column,
        final_ensemble,
        calibrator.fit_regression_calibrations(estimate_fold_error_ratio(fit)),
        fit_target_slopes(holdout_blanket, training_data),
        novel_models,
    )
