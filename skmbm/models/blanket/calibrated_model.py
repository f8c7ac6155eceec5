"""Joint model with mean calibration for skewed columns and linear extrapolation."""

from dataclasses import dataclass

import numpy as np

from skmbm._runtime.random import draw_uniforms
from skmbm.calibration.extrapolation import EXTRAPOLATION_STREAM, LinearTrend
from skmbm.calibration.mean import shift_mixture_means
from skmbm.models.base import JointExpert, TrainingRows
from skmbm.models.blanket.mean_calibration import MeanCalibration
from skmbm.models.conditional import ColumnPrediction
from skmbm.models.moments import Moments, build_column_mask
from skmbm.table.layout import Layout


@dataclass(frozen=True)
class CalibratedJointModel(JointExpert):
    """An expert whose predictions are calibrated and then blended with a linear trend.

    Attributes
    ----------
    layout : Layout
    expert : JointExpert
    mean_calibration : MeanCalibration
    trend : LinearTrend
    """

    layout: Layout
    expert: JointExpert
    mean_calibration: MeanCalibration
    trend: LinearTrend

    def predict_moments(self, rows: np.ndarray, query_mask: np.ndarray) -> Moments:
        """Return the moments of the missing values in `query_mask`, given the observed ones."""
        moments = self._calibrate_means(
            rows, query_mask, self.expert.predict_moments(rows, query_mask)
        )
        means, variances = self.trend.compute_blend(rows, query_mask).blend_moments(
            moments.means, moments.variances
        )
        return moments._replace(means=means, variances=variances)

    def predict_loo(self, training_rows: TrainingRows, query_mask: np.ndarray) -> Moments:
        """Return the leave-one-out moments of the observed numeric values in `query_mask`."""
        return self._calibrate_means(
            training_rows.rows, query_mask, self.expert.predict_loo(training_rows, query_mask)
        )

    def predict_distribution(self, rows: np.ndarray, column_index: int) -> ColumnPrediction:
        """Return the distribution of `column`, which must be missing in all `rows`."""
        query_mask = build_column_mask(rows, column_index)
        distribution = self.expert.predict_distribution(rows, column_index)
        if isinstance(distribution, np.ndarray):
            return distribution
        if column_index in self.mean_calibration.corrections:
            moments = (
                np.broadcast_to(m[:, None], rows.shape) for m in distribution.compute_moments()
            )
            distribution = shift_mixture_means(
                distribution,
                self.mean_calibration.compute_shifts(rows, query_mask, *moments)[:, column_index],
            )
        return self.trend.compute_blend(rows, query_mask).blend_mixtures(distribution, column_index)

    def sample_completions(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return completions of shape (rows, draws, columns), one per entry of `seeds`.

        They serve as the missing inputs of other models, so they stay in the experts' support.
        The mean calibration corrects the gated mixture, not the single expert that samples, and
        the variance that grows outside the training range is added once, to the final prediction.
        """
        samples = self.expert.sample_completions(rows, seeds)
        linear_weights = self.trend.compute_blend(rows, np.isnan(rows)).weights.max(axis=1)
        if len(extrapolated_rows := np.flatnonzero(linear_weights)):
            use_linear = (
                draw_uniforms(seeds[extrapolated_rows], EXTRAPOLATION_STREAM)
                < linear_weights[extrapolated_rows, None]
            )
            linear_samples = self.trend.linear_model.sample_completions(
                rows[extrapolated_rows], seeds[extrapolated_rows]
            )
            samples[extrapolated_rows] = np.where(
                use_linear[..., None], linear_samples, samples[extrapolated_rows]
            )
        return samples

    def _calibrate_means(
        self, rows: np.ndarray, query_mask: np.ndarray, moments: Moments
    ) -> Moments:
        if not self.mean_calibration.corrections:
            return moments
        shifts = self.mean_calibration.compute_shifts(
            rows, query_mask, moments.means, moments.variances
        )
        return moments._replace(means=moments.means + shifts)
