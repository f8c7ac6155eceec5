"""Stackers and blend calibration, on predictions with a known optimal combination."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from skmbm.distributions import GaussianMixtures, NumericDistribution
from skmbm.prediction.blend_calibration import (
    ClassificationBlendCalibration,
    EnsemblePrediction,
    RegressionBlendCalibration,
    tilt_mixtures,
)
from skmbm.prediction.learners.loss import Loss
from skmbm.prediction.stackers import (
    ClassificationStacker,
    OutOfFoldScores,
    RegressionStacker,
)
from skmbm.table.holdout import assign_folds, hold_out_targets


def make_out_of_fold_scores(scores, y_true, loss):
    prior_weights = np.full(len(scores), 1 / len(scores))
    return OutOfFoldScores(
        np.array(scores),
        y_true,
        np.ones(len(y_true)),
        np.arange(len(scores)) == 0,
        prior_weights,
        loss,
    )


def test_stacker_weights_learners_by_precision():
    signal, noise, *errors = np.random.default_rng(0).normal(size=(4, 8000, 1))
    out_of_fold_scores = make_out_of_fold_scores(
        [signal + errors[0], signal + 2 * errors[1]], signal + noise, Loss(0)
    )
    assert_allclose(
        RegressionStacker.fit(out_of_fold_scores, -9.0).learner_weights, [0.8, 0.2], atol=0.02
    )


def test_stacker_clips_extreme_learner_predictions():
    rng = np.random.default_rng(0)
    signal, *errors = rng.normal(size=(4, 4000, 1))
    scores = signal + 0.3 * np.array(errors)
    scores[2, :4] += 10
    stacker = RegressionStacker.fit(make_out_of_fold_scores(scores, signal, Loss(0)), -9.0)
    assert stacker.learner_weights[2] > 0.1
    assert abs(stacker.predict(np.array([0, 0, 100.0])[:, None, None])[0]) < 1


def test_stacker_calibrates_totals_across_the_prediction_range():
    rng = np.random.default_rng(0)
    means = rng.lognormal(size=(20_000, 1))
    out_of_fold_scores = make_out_of_fold_scores(
        [0.8 * means**0.9], rng.exponential(means), Loss(0)
    )
    actual = RegressionStacker.fit(out_of_fold_scores, 0.0).predict(out_of_fold_scores.scores)[0]
    for row_mask in means < 0.5, means > 3:
        assert actual[row_mask].sum() == pytest.approx(means[row_mask].sum(), rel=0.05)


def test_stacker_converts_least_squares_estimates_to_probabilities():
    rng = np.random.default_rng(0)
    true_proba = expit(2 * rng.normal(size=(8000, 1)) - 1)
    y_true = 1.0 * (rng.random((8000, 1)) < true_proba)
    out_of_fold_scores = make_out_of_fold_scores(
        [rng.normal(size=(8000, 1)), true_proba], y_true, Loss(2)
    )
    actual = ClassificationStacker.fit(out_of_fold_scores, y_true.mean(axis=0), 8000).predict(
        out_of_fold_scores.scores
    )[0]
    assert np.abs(actual[:, 1:] - true_proba).mean() < 0.02


@pytest.mark.parametrize("n_labels", [2, 4])
def test_stacker_rescales_overconfident_log_odds(n_labels):
    rng = np.random.default_rng(0)
    loss = Loss(n_labels)
    logits = rng.normal(size=(8000, n_labels))
    y_true = loss.encode_targets((logits + rng.gumbel(size=logits.shape)).argmax(axis=1))
    scores = 1.5 * (np.diff(logits) if n_labels == 2 else logits)
    out_of_fold_scores = make_out_of_fold_scores([scores], y_true, loss)
    stacker = ClassificationStacker.fit(out_of_fold_scores, y_true.mean(axis=0), 8000)
    assert_allclose(stacker.coefficients, [1 / 1.5], atol=0.04)


def test_holdout_rows_mask_targets_and_include_duplicates():
    X = np.tile(np.random.default_rng(0).normal(size=(100, 4)), (2, 1))
    holdout_row_mask = assign_folds(X, 0) == 0
    holdout_mask = hold_out_targets(X, np.zeros(X.shape, bool), (3,), 0)
    assert_array_equal(holdout_row_mask[:100], holdout_row_mask[100:])
    assert_array_equal(holdout_mask[:, 3], holdout_row_mask)
    assert_array_equal(holdout_mask[:, :3].any(axis=1), holdout_row_mask)


def test_tilting_shifts_the_mean_and_preserves_mode_locations():
    modes = GaussianMixtures(
        np.array([[0.5, 0.5, 0]]), np.array([[-1.0, 1, 9]]), np.full((1, 3), 0.01)
    )
    tilted = tilt_mixtures(modes, np.array([[0.6]]))
    assert_allclose(tilted.weights, [[0.2, 0.8, 0]], atol=1e-3)
    assert_allclose(tilted.means, modes.means, atol=1e-3)
    assert_allclose(
        NumericDistribution.from_mixtures(tilt_mixtures(modes, np.array([[3.0]]))).mean(), 3
    )


def test_calibration_recovers_the_optimal_weight_and_coverage():
    rng = np.random.default_rng(0)
    signal, noise, joint_errors, ensemble_errors = rng.normal(size=(4, 4000))
    y = signal + noise
    ones = np.ones((4000, 1))

    def make_predictions(rows):
        overdispersed = GaussianMixtures(
            ones[rows], (signal + 2 * joint_errors)[rows, None], 5 * ones[rows]
        )
        return overdispersed, EnsemblePrediction(
            (signal + ensemble_errors)[rows, None], *np.zeros((3, 2000))
        )

    calibration = RegressionBlendCalibration.fit(
        *make_predictions(slice(2000)), y[:2000], np.ones(2000), np.ones(2000, bool)
    )
    cdf_values = NumericDistribution.from_mixtures(
        calibration.predict_distribution(
            *make_predictions(slice(2000, None)), calibration.ensemble_weight
        )
    ).cdf(y[2000:])
    assert calibration.ensemble_weight == pytest.approx(0.8, abs=0.05)
    assert np.mean(abs(cdf_values - 0.5) < 0.45) == pytest.approx(0.9, abs=0.03)


def test_calibration_ignores_uninformative_probabilities():
    rng = np.random.default_rng(0)
    true_proba, uninformative_proba = rng.dirichlet(np.ones(3), size=(2, 3000))
    y = (rng.random((3000, 1)) > true_proba.cumsum(axis=1)).sum(axis=1)
    calibration = ClassificationBlendCalibration.fit(
        uninformative_proba, true_proba, y, np.ones(3000), np.full(3, 1 / 3)
    )
    assert_allclose(calibration.exponents, [0, 1], atol=0.12)
