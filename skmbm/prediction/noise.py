"""A model of each row's noise, fitted to the ensemble's out-of-fold absolute errors."""

from typing import NamedTuple

import numpy as np

from skmbm._runtime.simd import LANE_COUNT
from skmbm.calibration.variance import VariancePrior, fit_variance_calibration
from skmbm.prediction.defaults import NOISE_FOLD_COUNT
from skmbm.prediction.learners.base import Learner, LearnerDataset, LearnerFeatures
from skmbm.prediction.learners.boosting import fit_boosting
from skmbm.prediction.learners.loss import GammaLoss

_TREE_DEPTH = 3
_PRIOR_ROW_COUNT = 3.0  # Rows with the overall error in each bin of predictions.
# For the factor and the exponent. Early stopping leaves the variances too similar.
_VARIANCE_PRIOR = VariancePrior(np.ones(1), np.array([0.3, 0.15]), degrees_of_freedom=5)
# The final model averages the fold models, so its log variances need less shrinkage than theirs.
_BAGGING_EXPONENT = 1.15


class NoiseModel(NamedTuple):
    """The mean absolute error: a function of the prediction, times a factor from boosted trees."""

    mean_knots: np.ndarray
    absolute_errors: np.ndarray  # at `mean_knots`
    trees: Learner
    factor: float = 1.0
    exponent: float = 1.0

    def predict_variances(self, inputs: LearnerFeatures, means: np.ndarray) -> np.ndarray:
        """Return `factor` times the squared mean absolute error to the power of `exponent`."""
        scores = self.trees.predict_scores(_prepend_means(inputs, means))[:, 0]
        factors = np.exp(scores.astype(np.float64))
        absolute_errors = factors * np.interp(means, self.mean_knots, self.absolute_errors)
        return self.factor * absolute_errors ** (2 * self.exponent)


def fit_noise_models(
    dataset: LearnerDataset, means: np.ndarray, errors: np.ndarray, n_features: int, seed: int
) -> tuple[NoiseModel, NoiseModel, np.ndarray]:
    """Return the final model, the model fitted without fold 0, and out-of-fold variances.

    `errors` are those of the out-of-fold `means`. The trees read `n_features` leading features.
    """
    weights = dataset.weights
    absolute_errors = np.abs(errors) + 1e-9
    levels = np.linspace(0, 1, int(np.cbrt(len(means)) / 2) + 2)[1:-1]
    bins = np.unique(np.quantile(means, levels).searchsorted(means), return_inverse=True)[1]
    counts = np.bincount(bins, weights)
    knots = np.bincount(bins, weights * means) / counts
    log_errors = np.log(np.bincount(bins, weights * absolute_errors) / counts)
    log_errors += (log_errors.mean() - log_errors) * _PRIOR_ROW_COUNT / (counts + _PRIOR_ROW_COUNT)
    ratios = absolute_errors / np.interp(means, knots, np.exp(log_errors))
    folds = dataset.folds % NOISE_FOLD_COUNT
    noise_dataset = LearnerDataset(
        _prepend_means(dataset.inputs, means),
        ratios[:, None].astype(np.float32),
        weights,
        folds,
        NOISE_FOLD_COUNT,
        GammaLoss(0),
    )
    final_trees, fold_trees = fit_boosting(
        noise_dataset, LANE_COUNT + n_features, seed, _TREE_DEPTH
    )
    model = NoiseModel(knots, np.exp(log_errors), final_trees)
    variances = np.empty(len(means))
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        fold_model = model._replace(trees=fold_trees[fold])
        variances[rows] = fold_model.predict_variances(dataset.inputs.take_rows(rows), means[rows])
    center = np.log(variances).mean()
    terms = np.pi / 2 * variances[None]  # The variances of normal errors.
    log_terms = np.log(variances)[None] - center
    calibration = fit_variance_calibration(errors, terms, _VARIANCE_PRIOR, weights, log_terms)
    exponent = calibration.exponents.item()
    factor = np.pi / 2 * calibration.factors.item() * np.exp(-exponent * center)
    variances = calibration.predict_variances(terms, log_terms)
    rescaling = np.exp((1 - _BAGGING_EXPONENT) * np.log(variances).mean())
    holdout_model = model._replace(trees=fold_trees[0], factor=float(factor), exponent=1 + exponent)
    final_model = model._replace(
        factor=float(rescaling * factor**_BAGGING_EXPONENT),
        exponent=(1 + exponent) * _BAGGING_EXPONENT,
    )
    return final_model, holdout_model, variances


def _prepend_means(inputs: LearnerFeatures, means: np.ndarray) -> LearnerFeatures:
    block = np.repeat(means[:, None], LANE_COUNT, axis=1)
    return inputs._replace(values=np.hstack([block, inputs.values], dtype=np.float32))
