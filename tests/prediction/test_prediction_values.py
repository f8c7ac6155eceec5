"""Skewed, rare, duplicate and out-of-range values, and informative missingness."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeRegressor

from skmbm import MarkovBlanketClassifier, MarkovBlanketRegressor
from skmbm.prediction import defaults

FAMILIES = {
    "auto": {},
    "linear": {"conditional": "linear"},
    "mixture": {"conditional": "mixture"},
    "parzen": {"conditional": "parzen"},
    "estimator": {"estimator": LinearRegression()},
}


def make_regressor(*args, **options):
    return MarkovBlanketRegressor(*args, random_state=0, **options)


def compute_coverage(distribution, y):
    lower, upper = distribution.interval(0.9)
    return np.mean((lower <= y) & (y <= upper))


@pytest.mark.parametrize("family", FAMILIES)
def test_rare_large_targets_are_learned(family):
    rng = np.random.default_rng(0)
    is_large = np.arange(1000) < 9
    X = pd.DataFrame({"kind": is_large, "age": rng.random(1000)})
    y = np.where(is_large, rng.normal(250e3, 1e4, 1000), rng.gamma(2, 1e3, 1000))
    actual = make_regressor(**FAMILIES[family]).fit(X, y).predict(X)
    assert_allclose([actual[is_large].mean(), actual[~is_large].mean()], [250e3, 2e3], rtol=0.12)


def test_zero_inflated_totals_are_calibrated_across_the_prediction_range():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(24_000, 3))
    means = np.exp(X[:, 0])
    y = rng.gamma(2, means[:4000]) * (rng.random(4000) < 0.5)
    model = make_regressor().fit(X[:4000], y)
    actual = model.predict(X[4000:])
    means = means[4000:]
    assert min(actual.min(), model.predict_distribution(X[:500]).interval(0.99)[0].min()) >= 0
    for tercile in np.array_split(actual.argsort(), 3):  # The totals have standard errors of 5%.
        assert actual[tercile].sum() == pytest.approx(means[tercile].sum(), rel=0.15)


@pytest.mark.parametrize("family", FAMILIES)
def test_linear_trend_is_extrapolated_and_intervals_widen(family):
    rng = np.random.default_rng(0)
    X = np.c_[np.r_[rng.uniform(0, 10, 500), rng.uniform(15, 20, 200)], rng.normal(size=700)]
    y = 3 * X[:, 0] + X[:, 1] + rng.normal(size=700)
    model = make_regressor(**FAMILIES[family]).fit(X[:500], y[:500])
    in_range = model.predict_distribution(X[:200])
    out_of_range = model.predict_distribution(X[500:])
    assert compute_coverage(out_of_range, y[500:]) > 0.8
    assert in_range.std().mean() < out_of_range.std().mean() < 3
    assert_allclose(model.predict(X[500:]), out_of_range.mean(), atol=0.01)


def test_wrapped_tree_has_wide_intervals_outside_the_training_range():
    x = np.random.default_rng(0).uniform(0, 10, (300, 1))
    model = make_regressor(DecisionTreeRegressor(), conditional="linear").fit(x, 3 * x[:, 0])
    assert model.predict([[20]]) == pytest.approx(30, abs=0.5)
    assert compute_coverage(model.predict_distribution([[20]]), 60) == 1


@pytest.mark.parametrize("family", ["auto", "linear", "estimator"])
def test_bounds_are_inferred_declared_and_disabled(family):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (200, 1))
    y_noisy = x[:, 0] + rng.uniform(0, 8, 200)
    out_of_range = [[-8], [30]]

    def fit_model(y, **bounds):
        return make_regressor(**FAMILIES[family], **bounds).fit(x, y)

    assert 0 < fit_model(y_noisy).predict(out_of_range)[0] < 0.1
    assert fit_model(y_noisy, min_value=-np.inf).predict(out_of_range)[0] < -2
    assert fit_model(x[:, 0]).predict(out_of_range)[0] == pytest.approx(-8, abs=0.1)
    model = fit_model(x[:, 0], min_value=1, max_value=12)
    assert_allclose(model.predict(out_of_range), [1, 12])
    assert_allclose(
        model.predict_distribution(out_of_range).interval(0.9), [[1, 12]] * 2, atol=0.01
    )
    with pytest.raises(ValueError, match=r"min_value .* must be <"):
        fit_model(y_noisy, min_value=2, max_value=1)


def test_near_duplicates_do_not_narrow_the_intervals():
    rng = np.random.default_rng(0)
    rows, test_rows = rng.normal(size=(2, 500, 1)) + rng.normal(size=(2, 500, 5))
    duplicated = np.r_[rows, rows.round(3)]
    for estimator in None, DecisionTreeRegressor():
        model = make_regressor(estimator).fit(duplicated[:, 1:], duplicated[:, 0])
        assert (
            0.83
            < compute_coverage(model.predict_distribution(test_rows[:, 1:]), test_rows[:, 0])
            < 0.96
        )


def test_all_categories_are_used_and_unseen_differs_from_missing():
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 10, 1500)
    shops = rng.integers(1500, size=9000)
    y = effects[shops] + rng.normal(size=9000)
    is_missing = rng.random(9000) < 0.1
    X = pd.DataFrame({"shop": pd.Series(shops, dtype="category").mask(is_missing)})
    y[is_missing] = 30
    model = make_regressor().fit(X[:8000], y[:8000])
    is_known_category = X.shop[8000:].isin(X.shop[:8000]).to_numpy()
    assert (
        root_mean_squared_error(
            y[8000:][is_known_category], model.predict(X[8000:])[is_known_category]
        )
        < 1.6
    )
    assert_allclose(
        model.predict(pd.DataFrame({"shop": pd.Categorical([9999, None])})), [0, 30], atol=3
    )


def test_a_rare_class_keeps_its_prior_in_a_sample(monkeypatch):
    monkeypatch.setattr(defaults, "choose_max_training_rows", lambda n_outputs: 4000)
    X = np.random.default_rng(0).normal(size=(40_000, 2))
    y = np.arange(40_000) < 40
    X[y, 0] += 4
    model = MarkovBlanketClassifier(random_state=0).fit(X, y)
    assert model.predict_proba(X)[:, 1].sum() == pytest.approx(40, rel=0.3)
    assert model.predict_proba([[5.5, 0]])[0, 1] > 0.6
    assert model.predict_proba([[np.nan, 0]])[0, 1] < 0.004
    assert any("4,000 of the 40,000" in note for note in model.notes_)


@pytest.mark.parametrize("n_classes", [64, 65])
def test_many_classes_are_calibrated(n_classes):
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=2000)
    centers = 2 * rng.normal(size=(n_classes, 3))
    X = centers[y] + rng.normal(size=(2000, 3))
    probabilities = (
        MarkovBlanketClassifier(random_state=0).fit(X[:1000], y[:1000]).predict_proba(X[1000:])
    )
    odds = np.exp(-((X[1000:, None] - centers) ** 2).sum(axis=2) / 2)
    assert (
        log_loss(y[1000:], probabilities)
        < log_loss(y[1000:], odds / odds.sum(1, keepdims=True)) + 0.35
    )
    assert probabilities.max(axis=1).mean() == pytest.approx(
        np.mean(probabilities.argmax(1) == y[1000:]), abs=0.05
    )


@pytest.mark.parametrize("n_rows", [34, 36, 800, 801])
def test_accuracy_is_continuous_across_size_thresholds(n_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2201, 3))
    signal = X[:, 0] + np.sin(2 * X[:, 1])
    model = make_regressor().fit(X[:n_rows], signal[:n_rows] + 0.3 * rng.normal(size=n_rows))
    error = root_mean_squared_error(signal[-1000:], model.predict(X[-1000:]))
    assert error < (0.62 if n_rows < 100 else 0.11)


@pytest.mark.parametrize("estimator", [None, LinearRegression()])
def test_informative_missingness_is_used_in_regression(estimator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1200, 3))
    is_missing = rng.random(1200) < 0.3
    y = X[:, 1] + 3 * is_missing + 0.3 * rng.normal(size=1200)
    X[is_missing, 0] = np.nan
    model = make_regressor(estimator).fit(X[:800], y[:800])
    assert root_mean_squared_error(y[800:], model.predict(X[800:])) < 0.35
    assert "Missingness is informative" in model.notes_[0]
    if estimator:
        assert_allclose(model.predict(X[~is_missing]), model.estimator_.predict(X[~is_missing]))


@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
def test_informative_missingness_is_used_in_classification(estimator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    is_missing = rng.random(2000) < 0.3
    true_proba = expit(X[:, 1] + 4 * is_missing - 2)
    X[is_missing, 0] = np.nan
    y = rng.random(2000) < true_proba
    model = MarkovBlanketClassifier(estimator, random_state=0).fit(X[:1000], y[:1000])
    assert np.abs(model.predict_proba(X[1000:])[:, 1] - true_proba[1000:]).mean() < 0.05


def test_missingness_explained_by_another_input_is_not_informative():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 2))
    y = X[:, 1] + rng.normal(size=1500)
    X[X[:, 1] + rng.normal(size=1500) > 1, 0] = np.nan
    assert make_regressor(LinearRegression(), conditional="linear").fit(X, y).notes_ == []
    wrapped = MarkovBlanketClassifier(LogisticRegression(), conditional="linear")
    assert wrapped.fit(X, y > 0).notes_ == []


def test_a_wrapped_model_can_take_the_logarithm_of_a_positive_input():
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 1.5, (300, 2))
    y = np.log(X).sum(axis=1) + rng.normal(size=300)
    X[::3, 0] = np.nan
    pipeline = make_pipeline(FunctionTransformer(np.log), LinearRegression())
    predictions = make_regressor(pipeline, conditional="linear").fit(X, y).predict(X)
    assert np.corrcoef(predictions, y)[0, 1] > 0.6
