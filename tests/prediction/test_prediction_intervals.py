"""The noise and the shape of each row's distribution."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from skmbm import MarkovBlanketRegressor
from skmbm.prediction.blend_calibration import EnsemblePrediction
from skmbm.prediction.ensemble import EnsembleFit
from skmbm.prediction.learners.base import LearnerDataset
from skmbm.prediction.stackers import _fit_min_mean
from skmbm.prediction.target_fitting import estimate_fold_error_ratio


@pytest.fixture(scope="module")
def noisy_model():
    """A model whose noise is 5 times larger where x2 > 0.5, with its test rows."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1700, 10))
    y = X[:, 0] + np.where(X[:, 2] > 0.5, 1.5, 0.3) * rng.normal(size=1700)
    return MarkovBlanketRegressor(random_state=0).fit(X[:1200], y[:1200]), X[1200:], y[1200:]


def test_intervals_follow_the_noise_among_irrelevant_columns(noisy_model):
    model, X, y = noisy_model
    means, stds = model.predict(X, return_std=True)
    assert_array_equal(means, model.predict(X))
    distribution = model.predict_distribution(X)
    assert_array_equal(stds, distribution.std())
    widths = np.diff(distribution.interval(0.9), axis=0)[0]
    for row_mask in X[:, 2] > 0.5, X[:, 2] < 0.5:
        rmse = np.sqrt(np.mean((means - y)[row_mask] ** 2))
        assert np.median(widths[row_mask]) == pytest.approx(3.29 * rmse, rel=0.2)


@pytest.mark.parametrize("column", [0, 2, 7])
def test_missing_input_does_not_narrow_intervals(noisy_model, column):
    model, X, _ = noisy_model
    complete_width, incomplete_width = (
        np.diff(model.predict_distribution(rows).interval(0.9), axis=0).mean()
        for rows in (X[:80], np.where(np.arange(10) == column, np.nan, X[:80]))
    )
    assert incomplete_width > 0.99 * complete_width


def test_skewed_noise_gives_skewed_distributions():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 3))
    y = 3 * X[:, 0] - rng.exponential(size=700)
    model = MarkovBlanketRegressor(random_state=0).fit(X[:600], y[:600])
    lower, median, upper = model.predict_distribution(X[600:]).ppf([[0.05], [0.5], [0.95]])
    assert np.mean(median - lower) > 1.4 * np.mean(upper - median)


def test_lognormal_target_has_no_degenerate_intervals():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 4))
    y = np.exp(X[:, 0] + X[:, 1] + rng.normal(0, 0.7, 900))
    model = MarkovBlanketRegressor(random_state=0).fit(X[:500], y[:500])
    lower, upper = model.predict_distribution(X[500:]).interval(0.9)
    assert np.min(upper - lower) > 0.05


def test_mean_of_a_heavy_tailed_target_has_a_floor_despite_a_small_relative_error():
    rng = np.random.default_rng(0)
    y = rng.lognormal(0, 2, 2000)
    y = (y - y.mean()) / y.std()
    y_pred = y + rng.normal(0, 0.1, 2000)
    assert _fit_min_mean(y_pred, y, np.ones(2000), y.min(), y.min()) > y.min()


def test_width_is_corrected_for_a_holdout_fold_with_small_errors():
    folds = np.arange(10_000) % 5
    errors = np.random.default_rng(0).normal(size=10_000) * np.where(folds == 0, 0.8, 1)
    dataset = LearnerDataset(None, errors[:, None], np.ones(10_000), folds, 5, None)
    prediction = EnsemblePrediction(np.zeros((10_000, 1)), None, None, np.ones(10_000))
    ratio = estimate_fold_error_ratio(EnsembleFit(None, None, dataset, prediction))
    assert ratio == pytest.approx(0.96 / 0.8, rel=0.05)
