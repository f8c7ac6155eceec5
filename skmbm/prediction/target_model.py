"""Default target model: a marginalized stacked ensemble, blended with the joint model."""

from dataclasses import dataclass, replace

import numpy as np

from skmbm.calibration.extrapolation import BoundarySlopes, add_mixture_variance
from skmbm.distributions import GaussianMixtures
from skmbm.models.blanket.model import BlanketModel
from skmbm.models.conditional import as_mixtures, merge_row_mixtures
from skmbm.models.moments import build_column_mask
from skmbm.prediction.blend_calibration import (
    ClassificationBlendCalibration,
    EnsemblePrediction,
    RegressionBlendCalibration,
)
from skmbm.prediction.completion import split_masked_rows
from skmbm.prediction.marginalization import MarginalizedEnsemble, QueryRows
from skmbm.prediction.novel_rows import (
    NovelRowModel,
    assign_novel_rows,
    compute_novel_variance_terms,
)
from skmbm.prediction.stackers import RegressionStacker

# Of the extrapolation, relative to a bound. Wider noise would put a whole interval on that bound.
_MAX_COEFFICIENT_OF_VARIATION = 5.0
_MAX_BLEND_DISTANCE = 0.5  # Stds outside the training range at which the joint model's weight is 0.


@dataclass(frozen=True)
class RegressionTargetModel:
    """Predicts a numeric target. Only rows that lack much use the joint model's mean.

    Attributes
    ----------
    column : int
    marginalized_ensemble : MarginalizedEnsemble
    calibrations : pair of RegressionBlendCalibration
        For other rows, and for those that are blended with the joint model.
    slopes : BoundarySlopes
        Extrapolate the ensemble's prediction, which is constant outside the range.
    novel_models : tuple of NovelRowModel
        Of those that apply to a row, the last sets its mean.
    """

    column: int
    marginalized_ensemble: MarginalizedEnsemble
    calibrations: tuple[RegressionBlendCalibration, RegressionBlendCalibration]
    slopes: BoundarySlopes
    novel_models: tuple[NovelRowModel, ...]

    def predict_means(self, blanket: BlanketModel, rows: QueryRows) -> np.ndarray:
        """Return the mean in each row."""
        familiar_rows, assignments = assign_novel_rows(self.novel_models, rows.X)
        means = np.zeros(len(rows.X))
        means[familiar_rows] = self._predict_familiar_means(blanket, rows.take_rows(familiar_rows))
        for model, row_indices in assignments:
            prediction, _ = self._predict_novel_rows(blanket, rows.take_rows(row_indices), model)
            means[row_indices] = model.blend_means(prediction.means[:, 0], means[row_indices])
        return means

    def predict_mixtures(self, blanket: BlanketModel, rows: QueryRows) -> GaussianMixtures:
        """Return the distribution in each row."""
        mixtures = self._predict_familiar_mixtures(blanket, rows)
        if not self.novel_models:
            return mixtures
        familiar_means = mixtures.compute_moments()[0]
        parts = [(np.arange(len(rows.X)), mixtures)]
        for model, row_indices in assign_novel_rows(self.novel_models, rows.X)[1]:
            assert model.variance_calibration is not None
            novel_rows = rows.take_rows(row_indices)
            prediction, added_variances = self._predict_novel_rows(blanket, novel_rows, model)
            novelty = model.domain.compute_novelty(novel_rows.X)
            variances = model.variance_calibration.predict_variances(
                compute_novel_variance_terms(prediction, novelty, model.mean_squared_error)
            )
            variances += added_variances + prediction.between_draw_variance
            for other in self.novel_models:
                if other is not model:
                    is_novel = other.domain.compute_novelty(novel_rows.X) > 0
                    variances += is_novel * other.excess_variance
            differences = prediction.means[:, 0] - familiar_means[row_indices]
            variances += model.compute_blend_variances(differences, novelty)
            means = model.blend_means(prediction.means[:, 0], familiar_means[row_indices])
            parts.append((row_indices, model.variance_calibration.build_mixtures(means, variances)))
        return merge_row_mixtures(parts, len(rows.X), mixtures.weights.shape[1])

    def _predict_novel_rows(
        self, blanket: BlanketModel, rows: QueryRows, model: NovelRowModel
    ) -> tuple[EnsemblePrediction, np.ndarray]:
        """Extend `predict_novel_rows` by the extrapolation of other inputs, and its variance."""
        prediction = self.marginalized_ensemble.predict_novel_rows(blanket, rows, model)
        assert model.slopes is not None
        # An out-of-range time or id must not extrapolate the row's missing inputs.
        X = rows.X.clip(*blanket.joint.trend.bounds)
        X[:, model.slopes.columns] = rows.X[:, model.slopes.columns]
        return self._extrapolate(blanket, model.slopes, X, prediction)

    def _predict_familiar_means(self, blanket: BlanketModel, rows: QueryRows) -> np.ndarray:
        ensemble = replace(self.marginalized_ensemble.ensemble, noise_model=None)  # Not needed.
        prediction = replace(self.marginalized_ensemble, ensemble=ensemble).predict(blanket, rows)
        ensemble_prediction, _ = self._extrapolate(blanket, self.slopes, rows.X, prediction)
        is_blended = self.marginalized_ensemble.find_blended_rows(blanket, rows, prediction)
        ensemble_weights = self._compute_ensemble_weights(blanket, rows.X, is_blended)
        joint_means = ensemble_prediction.means[:, 0].copy()
        for row_indices in split_masked_rows(ensemble_weights < 1, blanket.batch_size):
            X = _clip_joint_query(blanket, rows.X[row_indices])
            moments = blanket.joint.predict_moments(X, build_column_mask(X, self.column))
            joint_means[row_indices] = moments.means[:, self.column]
        return ensemble_prediction.blend_means(joint_means, ensemble_weights)

    def _predict_familiar_mixtures(
        self, blanket: BlanketModel, rows: QueryRows
    ) -> GaussianMixtures:
        ensemble_prediction, variances = self._extrapolate(
            blanket, self.slopes, rows.X, self.marginalized_ensemble.predict(blanket, rows)
        )
        X = _clip_joint_query(blanket, rows.X)
        joint_arrays = np.broadcast_arrays(
            *as_mixtures(blanket.joint.predict_distribution(X, self.column))
        )
        is_blended = self.marginalized_ensemble.find_blended_rows(
            blanket, rows, ensemble_prediction
        )
        ensemble_weights = self._compute_ensemble_weights(blanket, rows.X, is_blended)
        row_masks = ~is_blended, is_blended
        blocks = [
            calibration.predict_distribution(
                GaussianMixtures(*(array[row_mask] for array in joint_arrays)),
                ensemble_prediction.take_rows(row_mask),
                ensemble_weights[row_mask],
            )
            for calibration, row_mask in zip(self.calibrations, row_masks, strict=True)
            if row_mask.any()
        ]
        row_order = is_blended.argsort(kind="stable").argsort()
        mixtures = GaussianMixtures(*np.concatenate(blocks, axis=1).take(row_order, axis=1))
        return add_mixture_variance(mixtures, variances)

    def _compute_ensemble_weights(
        self, blanket: BlanketModel, X: np.ndarray, is_blended: np.ndarray
    ) -> np.ndarray:
        """Return the ensemble's weight in each mean.

        Past `_MAX_BLEND_DISTANCE`, the joint model affects only the distribution's shape.
        """
        joint_weights = 1 - np.take([c.ensemble_weight for c in self.calibrations], 1 * is_blended)
        rows = np.flatnonzero(joint_weights)
        distances = np.abs(blanket.joint.trend.compute_excess(X[rows])).max(axis=1)
        joint_weights[rows] *= np.maximum(1 - distances / _MAX_BLEND_DISTANCE, 0)
        return np.asarray(1 - joint_weights)

    def _extrapolate(
        self,
        blanket: BlanketModel,
        slopes: BoundarySlopes,
        X: np.ndarray,
        prediction: EnsemblePrediction,
    ) -> tuple[EnsemblePrediction, np.ndarray]:
        """Return `prediction` extrapolated to `X`, and the extrapolation variance."""
        offsets, variances = slopes.predict_offsets(blanket.joint.trend, X)
        stacker = self.marginalized_ensemble.ensemble.stacker
        assert isinstance(stacker, RegressionStacker)
        means = stacker.add_offsets(prediction.means, offsets[:, None])
        if stacker.min_mean > -np.inf:
            distances = means[:, 0] - stacker.loss.lower_bound
            variances = np.minimum(variances, (_MAX_COEFFICIENT_OF_VARIATION * distances) ** 2)
        return prediction._replace(means=means), variances


def _clip_joint_query(blanket: BlanketModel, X: np.ndarray) -> np.ndarray:
    lower, upper = blanket.joint.trend.bounds
    return np.clip(X, lower - _MAX_BLEND_DISTANCE, upper + _MAX_BLEND_DISTANCE)


@dataclass(frozen=True)
class ClassificationTargetModel:
    """Predicts a categorical target. Only rows that lack several inputs use the joint model.

    Attributes
    ----------
    column : int
    marginalized_ensemble : MarginalizedEnsemble
    calibration : ClassificationBlendCalibration
    novel_models : tuple of NovelRowModel
        Of those that apply to a row, the last sets its probabilities.
    """

    column: int
    marginalized_ensemble: MarginalizedEnsemble
    calibration: ClassificationBlendCalibration
    novel_models: tuple[NovelRowModel, ...]

    def predict_proba(self, blanket: BlanketModel, rows: QueryRows) -> np.ndarray:
        """Return (rows, labels) probabilities."""
        familiar_rows, assignments = assign_novel_rows(self.novel_models, rows.X)
        proba = np.zeros((len(rows.X), blanket.layout.n_labels[self.column]))
        proba[familiar_rows] = self._predict_familiar_proba(blanket, rows.take_rows(familiar_rows))
        for model, row_indices in assignments:
            prediction = self.marginalized_ensemble.predict_novel_rows(
                blanket, rows.take_rows(row_indices), model
            )
            proba[row_indices] = model.blend_means(prediction.means, proba[row_indices])
        return proba

    def _predict_familiar_proba(self, blanket: BlanketModel, rows: QueryRows) -> np.ndarray:
        prediction = self.marginalized_ensemble.predict(blanket, rows)
        probabilities = prediction.means
        is_blended = self.marginalized_ensemble.find_blended_rows(blanket, rows, prediction)
        for row_indices in split_masked_rows(is_blended, blanket.batch_size):
            joint_prediction = np.asarray(
                blanket.joint.predict_distribution(rows.X[row_indices], self.column)
            )
            probabilities[row_indices] = self.calibration.predict_proba(
                joint_prediction, probabilities[row_indices]
            )
        return probabilities
