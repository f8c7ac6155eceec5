"""Predictor accuracy on data with a known generating distribution."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss, root_mean_squared_error

from skmbm import MarkovBlanketClassifier, MarkovBlanketRegressor

FAMILIES = {
    "auto": {},
    "linear": {"conditional": "linear"},
    "mixture": {"conditional": "mixture"},
    "parzen": {"conditional": "parzen"},
    "estimator": {"estimator": LinearRegression()},
}


def add_missing_values(X, missing_rate, seed=1):
    return np.where(np.random.default_rng(seed).random(X.shape) < missing_rate, np.nan, X)


@pytest.mark.parametrize("family", FAMILIES)
def test_densities_integrate_to_one_with_the_predicted_mean(family):
    X, y = make_friedman1(200, 5, noise=1, random_state=0)
    model = MarkovBlanketRegressor(min_value=-np.inf, random_state=0, **FAMILIES[family])
    model.fit(add_missing_values(X, 0.1), y)
    rows = np.vstack([X[:2], add_missing_values(X[2:5], 0.5)])
    grid = np.linspace(-40, 70, 2201)[:, None]
    masses = model.predict_distribution(rows).pdf(grid) * 0.05
    assert_allclose(masses.sum(axis=0), 1, atol=1e-3)
    assert_allclose((masses * grid).sum(axis=0), model.predict(rows), atol=0.02)


@pytest.mark.parametrize("family", ["auto", "linear", "estimator"])
def test_slope_and_noise_are_recovered_with_missing_inputs(family):
    x, noise = np.random.default_rng(0).normal(size=(2, 3000))
    # With 32 draws, one row's std would have a Monte Carlo error of 8%.
    chain_options = {} if family == "linear" else {"n_chains": 400}
    model = MarkovBlanketRegressor(random_state=0, **chain_options, **FAMILIES[family])
    model.fit(add_missing_values(x[:, None], 0.4), x + 0.7 * noise)
    grid = np.linspace(-1.5, 1.5, 61)
    assert np.polyfit(grid, model.predict(grid[:, None]), 1)[0] == pytest.approx(1, abs=0.06)
    for rows, expected_std in (grid[:, None], 0.7), ([[np.nan]], np.hypot(1, 0.7)):
        lower, upper = model.predict_distribution(rows).interval(0.9)
        assert np.mean(upper - lower) / 3.29 == pytest.approx(expected_std, rel=0.12)


@pytest.mark.parametrize(
    ("train_missing_rate", "test_missing_rates"), [(0, [0, 0.25]), (0.2, [0.2])]
)
def test_default_matches_boosting_accuracy_and_has_nominal_coverage(
    train_missing_rate, test_missing_rates
):
    X, y = make_friedman1(2500, 7, noise=1, random_state=0)
    X_train = add_missing_values(X[:1500], train_missing_rate)
    model = MarkovBlanketRegressor(random_state=0).fit(X_train, y[:1500])
    baseline = HistGradientBoostingRegressor().fit(X_train, y[:1500])
    for missing_rate in test_missing_rates:
        X_test = add_missing_values(X[1500:], missing_rate, 2)
        errors = [root_mean_squared_error(y[1500:], m.predict(X_test)) for m in (model, baseline)]
        assert errors[0] < 1.02 * errors[1]  # With missing values, both are near the Bayes error.
        cdf_values = model.predict_distribution(X_test).cdf(y[1500:])
        # 300 held-out and 1,000 test rows give a standard error of 0.02.
        assert np.mean(abs(cdf_values - 0.5) < 0.45) == pytest.approx(0.9, abs=0.05)


def test_noise_free_linear_target_is_predicted_accurately():
    X = np.random.default_rng(0).normal(size=(600, 4))
    y = X @ [1, -2, 3, 0]
    model = MarkovBlanketRegressor(random_state=0).fit(X[:400], y[:400])
    assert root_mean_squared_error(y[400:], model.predict(X[400:])) < 0.02 * y.std()


def test_missing_binary_input_gives_a_bimodal_distribution():
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(2, size=800), rng.normal(size=800)]
    y = 10 * X[:, 0] + X[:, 1] + 0.3 * rng.normal(size=800)
    model = MarkovBlanketRegressor(random_state=0).fit(X, y)
    low, middle, high = model.predict_distribution([[np.nan, 0.0]]).pdf([0, 5, 10])
    assert min(low, high) > 5 * middle


@pytest.mark.parametrize("n_classes", [2, 4])
def test_log_loss_is_close_to_the_bayes_optimum(n_classes):
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=2000)
    centers = rng.normal(size=(n_classes, 4))
    X = add_missing_values(centers[y] + rng.normal(size=(2000, 4)), 0.25)
    odds = np.exp(-np.nansum((X[1000:, None] - centers) ** 2, axis=2) / 2)
    bayes_loss = log_loss(y[1000:], odds / odds.sum(axis=1, keepdims=True))
    model = MarkovBlanketClassifier(random_state=0).fit(X[:1000], y[:1000])
    assert log_loss(y[1000:], model.predict_proba(X[1000:])) < bayes_loss + 0.04


def test_fitted_state_has_no_numba_objects_or_holdout_model():
    X, y = make_friedman1(200, 5, random_state=0)
    model = MarkovBlanketRegressor(random_state=0).fit(X, y)
    assert model.model_.core_.blanket.holdout_joint is None
    assert b"numba" not in pickle.dumps(model)


def test_table_with_few_unique_rows():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(2000, 2))
    y = rng.random(2000) < np.array([[0.1, 0.5], [0.7, 0.3]])[X[:, 0], X[:, 1]]
    patterns = [[0, 0], [0, 1], [1, 0], [1, 1]]
    expected = [0.1, 0.5, 0.7, 0.3]
    probabilities = MarkovBlanketClassifier(random_state=0).fit(X, y).predict_proba(patterns)
    means = MarkovBlanketRegressor(random_state=1).fit(X, y).predict(patterns)
    assert_allclose([probabilities[:, 1], means], [expected, expected], atol=0.06)
