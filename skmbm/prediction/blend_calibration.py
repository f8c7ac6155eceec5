"""Calibrated blend of the joint model and the stacked ensemble, fitted on holdout rows.

Every parameter has a prior, which dominates on small tables.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from skmbm.calibration.stacking import (
    fit_log_linear_pool,
    fit_stacking_weights,
    predict_log_linear_pool,
)
from skmbm.calibration.variance import VarianceCalibration, VariancePrior, fit_variance_calibration
from skmbm.distributions import GaussianMixtures, merge_close_components

_LOG_WEIGHT_PRIOR_STD = 0.7  # Of each model's log weight; both weights have the prior median 0.5.
_SHARPNESS_PRIOR_STD = 0.12  # Of the sum of the log-linear pool's exponents.
# For the terms of `_compute_variance_terms`.
_VARIANCE_PRIOR = VariancePrior(
    factors=np.array([0.15, 0.9, 0.2, 0.02, 0.5, 0.65]),
    root=np.vstack([[1, 0, 0.5, 1, 0.3, 0.3], np.diag([0.7, 0.2, 0.7, 0.7, 0.5, 0.3])]),
    degrees_of_freedom=5,
    component_scales=(0.25, 0.55, 1.0, 2.5),
    mixture_counts=(12.5, 0.75, 3.75, 7.0, 1.0),
    log_width_std=0.2,
    skew_std=0.5,
)
_NEWTON_ITERATION_COUNT = 8
_PROBABILITY_RATIO_OFFSET = 2e-3  # Relative to a label's prior probability.


class EnsemblePrediction(NamedTuple):
    """The ensemble's means or probabilities, averaged over draws of the missing inputs."""

    means: np.ndarray  # (rows, 1 or labels)
    between_draw_variance: np.ndarray  # (rows,) of a numeric prediction
    between_learner_variance: np.ndarray  # (rows,) of a numeric prediction
    noise_variance: np.ndarray  # (rows,) of a numeric target, by the ensemble's `NoiseModel`

    def take_rows(self, row_mask: np.ndarray) -> EnsemblePrediction:
        """Return the predictions for the rows in `row_mask`."""
        return EnsemblePrediction(*(field[row_mask] for field in self))

    def blend_means(self, joint_means: np.ndarray, weight: np.ndarray | float) -> np.ndarray:
        """Return the weighted mean of `joint_means` and the ensemble's, which have `weight`."""
        return self.means[:, 0] + (1 - weight) * (joint_means - self.means[:, 0])


class RegressionBlendCalibration(NamedTuple):
    """A weighted mean, with a mixture of the joint distribution and normal noise around it."""

    ensemble_weight: float  # in the mean
    median_variance: float  # of the joint model; the constant variance term
    variance_calibration: VarianceCalibration

    @classmethod
    def fit(
        cls,
        mixtures: GaussianMixtures,
        ensemble_prediction: EnsemblePrediction,
        y: np.ndarray,
        sample_weight: np.ndarray,
        blend_mask: np.ndarray,
    ) -> RegressionBlendCalibration:
        """Stack the two models' predictions of the holdout targets `y`, then fit the variance.

        Outside `blend_mask`, the mean is that of the ensemble.
        """
        mixtures = merge_close_components(mixtures)
        joint_means, variances = mixtures.compute_moments()
        errors = np.array([ensemble_prediction.means[:, 0], joint_means]) - y
        errors /= np.sqrt(variances / variances.mean() + 0.5)  # Downweights noisy rows.
        ensemble_weight, _ = fit_stacking_weights(
            errors[:, blend_mask], np.full(2, 0.5), _LOG_WEIGHT_PRIOR_STD, sample_weight[blend_mask]
        ).tolist()
        means = ensemble_prediction.blend_means(
            joint_means, np.where(blend_mask, ensemble_weight, 1)
        )
        median_variance = float(np.median(variances))
        centered_mixtures = mixtures._replace(means=mixtures.means - means[:, None])
        variance_calibration = fit_variance_calibration(
            y - means,
            _compute_variance_terms(joint_means, variances, ensemble_prediction, median_variance),
            _VARIANCE_PRIOR,
            sample_weight,
            build_model_mixtures=lambda error_variances: _adapt_joint_mixtures(
                centered_mixtures, np.zeros(len(y)), error_variances / variances
            ),
        )
        return cls(ensemble_weight, median_variance, variance_calibration)

    def predict_distribution(
        self,
        mixtures: GaussianMixtures,
        ensemble_prediction: EnsemblePrediction,
        ensemble_weight: np.ndarray | float,
    ) -> GaussianMixtures:
        """Return the distribution whose mean gives `ensemble_prediction` the `ensemble_weight`."""
        mixtures = merge_close_components(mixtures)
        joint_means, variances = mixtures.compute_moments()
        means = ensemble_prediction.blend_means(joint_means, ensemble_weight)
        error_variances = self.variance_calibration.predict_variances(
            _compute_variance_terms(
                joint_means, variances, ensemble_prediction, self.median_variance
            )
        )
        mixtures = _adapt_joint_mixtures(mixtures, means, error_variances / variances)
        return self.variance_calibration.build_mixtures(means, error_variances, mixtures)


class ClassificationBlendCalibration(NamedTuple):
    """Log-linear pool: each label's prior times powers of both models' ratios to it."""

    exponents: np.ndarray  # of the joint model and of the ensemble
    priors: np.ndarray

    @classmethod
    def fit(
        cls,
        joint_proba: np.ndarray,
        ensemble_proba: np.ndarray,
        y: np.ndarray,
        sample_weight: np.ndarray,
        priors: np.ndarray,
    ) -> ClassificationBlendCalibration:
        """Fit to (rows, labels) probabilities of the holdout label codes `y`."""
        exponents = fit_log_linear_pool(
            _compute_log_ratios(joint_proba, ensemble_proba, priors),
            y,
            np.full(2, 0.5),
            0.5 * _LOG_WEIGHT_PRIOR_STD,  # The same relative std as that of a weight.
            intercepts=np.log(priors),
            sample_weight=sample_weight,
            sum_prior_std=_SHARPNESS_PRIOR_STD,
            lower_bound=0,
        )
        return cls(exponents, priors)

    def predict_proba(self, joint_proba: np.ndarray, ensemble_proba: np.ndarray) -> np.ndarray:
        """Return (rows, labels) probabilities."""
        log_ratios = _compute_log_ratios(joint_proba, ensemble_proba, self.priors)
        return predict_log_linear_pool(log_ratios, self.exponents, np.log(self.priors))


def tilt_mixtures(mixtures: GaussianMixtures, target_means: np.ndarray) -> GaussianMixtures:
    """Multiply each density by exp(t y), with t such that its mean is `target_means`.

    `target_means` has shape (rows, 1). Of all distributions with that mean, this one
    minimizes the relative entropy. Unlike a shift, it keeps the locations of separate
    modes and changes their weights.
    """
    with np.errstate(divide="ignore"):
        log_weights = np.log(mixtures.weights)
    offsets = mixtures.means - target_means
    variances = mixtures.scales**2
    t = np.zeros(target_means.shape)
    for _ in range(_NEWTON_ITERATION_COUNT):
        weights = softmax(log_weights + t * (offsets + t * variances / 2), axis=1)
        means = offsets + t * variances
        mean_error = (weights * means).sum(axis=1, keepdims=True)
        std = np.sqrt(
            (weights * ((means - mean_error) ** 2 + variances)).sum(axis=1, keepdims=True)
        )
        t = t - np.clip(mean_error / std, -1, 1) / std
    return GaussianMixtures(weights, means - mean_error + target_means, mixtures.scales)


def _adapt_joint_mixtures(
    mixtures: GaussianMixtures, means: np.ndarray, variance_ratios: np.ndarray
) -> GaussianMixtures:
    """Tilt `mixtures` to `means`; `variance_ratios` are the error variances over their own."""
    # The joint model smooths each expert, so its components are wider than its errors.
    scale_factors = 0.7 * np.clip(variance_ratios, 0.04, 1.5)[:, None] ** 0.35
    return tilt_mixtures(mixtures._replace(scales=mixtures.scales * scale_factors), means[:, None])


def _compute_variance_terms(
    joint_means: np.ndarray,
    joint_variances: np.ndarray,
    ensemble_prediction: EnsemblePrediction,
    median_variance: float,
) -> np.ndarray:
    """Return the (terms, rows) terms of the error variance."""
    means, between_draw_variance, between_learner_variance, noise_variance = ensemble_prediction
    imputation_variance = np.minimum(between_draw_variance, joint_variances)
    noise = np.maximum(joint_variances - imputation_variance, 0.2 * joint_variances)
    # Clipped: a difference far above the joint model's std means that the joint model misses
    # structure that the ensemble fits.
    disagreement = np.minimum((means[:, 0] - joint_means) ** 2 / 4, joint_variances)
    constant = np.full(len(means), median_variance)
    return np.array(
        [
            noise,
            imputation_variance,
            disagreement,
            constant,
            between_learner_variance,
            noise_variance,
        ]
    )


def _compute_log_ratios(
    joint_proba: np.ndarray, ensemble_proba: np.ndarray, priors: np.ndarray
) -> np.ndarray:
    probabilities = np.array([joint_proba / joint_proba.sum(axis=1, keepdims=True), ensemble_proba])
    return np.log(probabilities / priors + _PROBABILITY_RATIO_OFFSET)
