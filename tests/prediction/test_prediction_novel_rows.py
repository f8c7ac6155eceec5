"""Predictions for later rows and new entities, and the detection of their keys."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, root_mean_squared_error

from skmbm import MarkovBlanketClassifier, MarkovBlanketRegressor
from skmbm.prediction.fold_keys import DeclaredKeys, select_fold_keys
from skmbm.table import Column
from tests.masking import mask_cells


def compute_coverage(model, X, y):
    lower, upper = model.predict_distribution(X).interval(0.9)
    return np.mean((lower <= y) & (y <= upper))


def make_visits(entity_count, visit_count, seed):
    """Return visits of entities with three static inputs, and a score with an entity effect."""
    rng = np.random.default_rng(seed)
    entities = np.arange(entity_count).repeat(visit_count)
    X = pd.DataFrame(rng.normal(size=(entity_count, 3))[entities], columns=["a", "b", "c"])
    X["dose"] = rng.normal(size=len(X))
    effects = rng.normal(0, 2, entity_count)[entities]
    return X, X.dose + effects + rng.normal(0, 0.3, len(X))


@pytest.fixture(scope="module")
def daily_sales():
    """A Monday effect and autocorrelated noise, with a model of the first 400 days."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"day": pd.date_range("2022-01-03", periods=600), "x": rng.normal(size=600)})
    y = X.x + 8 * (X.day.dt.day_of_week == 0) + lfilter([0.45], [1, -0.9], rng.normal(size=600))
    return X, y, MarkovBlanketRegressor(random_state=0).fit(X[:400], y[:400])


def test_later_rows_use_the_calendar_and_have_nominal_coverage(daily_sales):
    X, y, model = daily_sales
    assert root_mean_squared_error(y[400:], model.predict(X[400:])) < 2  # 3 without the weekday.
    assert compute_coverage(model, X[400:], y[400:]) > 0.83
    assert any("'day'" in note and "blocks of time" in note for note in model.notes_)


def test_later_rows_have_wider_intervals_than_rows_in_the_period(daily_sales):
    X, _, model = daily_sales
    std = model.predict(X, return_std=True)[1]
    assert std[400:].mean() > 1.25 * std[:400].mean()


def test_novel_rows_do_not_depend_on_their_batch_and_survive_pickling(daily_sales):
    X, _, model = daily_sales
    X = X[396:404].assign(x=lambda table: table.x.mask(table.index % 3 == 0))
    means, stds = model.predict(X, return_std=True)
    restored = pickle.loads(pickle.dumps(model))
    actual = np.hstack([restored.predict(X[i : i + 1], return_std=True) for i in range(8)])
    assert_array_equal(actual, [means, stds])
    assert_allclose(model.predict_distribution(X).mean(), means, atol=1e-6)


@pytest.mark.parametrize("missing_rate", [0, 0.1])
def test_validated_trend_of_a_year_is_extrapolated(missing_rate):
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(2000, 2025).repeat(12), rng.normal(size=300)]
    y = 0.5 * (X[:, 0] - 2000) + X[:, 1] + rng.normal(0, 0.3, 300)
    X_train = mask_cells(X[:240], missing_rate, columns=[0])
    model = MarkovBlanketRegressor(random_state=0).fit(X_train, y[:240])
    assert any("blocks of time" in note for note in model.notes_)
    assert root_mean_squared_error(y[240:], model.predict(X[240:])) < 0.9  # 1.7 without a trend.
    assert compute_coverage(model, X[240:], y[240:]) > 0.8


@pytest.mark.parametrize("factors", [[1], [1, 2]])
def test_exact_trend_of_a_counter_is_not_shrunk(factors):
    X = np.arange(100.0)[:, None] * factors
    model = MarkovBlanketRegressor(random_state=0).fit(X, X[:, 0] / 10)
    assert_allclose(model.predict(np.outer([120, 200], factors)), [12, 20], rtol=0.02)


def test_inputs_that_grow_with_time_are_not_extrapolated_by_their_partial_slopes():
    """The target is the deviation of `output` from its trend, so it has no trend itself."""
    rng = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=260)
    y = rng.normal(size=260)
    X = pd.DataFrame({"day": days, "output": np.arange(260) / 10 + y + rng.normal(0, 1, 260)})
    model = MarkovBlanketRegressor(random_state=0).fit(X[:200], y[:200])
    target_model = model.predictor_.regression_models[2]
    assert target_model.slopes.slopes[1, 1] > 2
    assert abs(target_model.novel_models[0].slopes.slopes[1, 0]) < 0.5
    assert root_mean_squared_error(y[200:], model.predict(X[200:])) < 1.4


def test_declared_key_with_too_few_values_is_noted():
    X = np.c_[np.arange(50) % 2, np.random.default_rng(0).normal(size=50)]
    model = MarkovBlanketRegressor(groups=0, random_state=0).fit(X, X.sum(axis=1))
    assert any("sets no folds" in note for note in model.notes_)


def test_only_new_entities_get_wide_intervals_without_an_id():
    X, y = make_visits(70, 6, 0)
    is_training = X.index % 6 > 0
    model = MarkovBlanketRegressor(random_state=0).fit(X[is_training], y[is_training])
    assert compute_coverage(model, *make_visits(300, 1, 1)) > 0.82
    means, stds = model.predict(X[~is_training], return_std=True)
    assert root_mean_squared_error(y[~is_training], means) < 0.6
    assert stds.mean() < 0.8


def test_classifier_is_calibrated_on_new_declared_groups():
    X, y = make_visits(60, 6, 0)
    model = MarkovBlanketClassifier(groups="id", random_state=0).fit(
        X.assign(id=X.index // 6), y > 0
    )
    X_new, y_new = make_visits(400, 1, 1)
    loss = log_loss(y_new > 0, model.predict_proba(X_new.assign(id=X_new.index + 60)))
    assert loss < log_loss(y_new > 0, expit(0.8 * X_new.dose)) + 0.07


def detect_keys(X, y):
    columns = [Column(j, is_integer=bool((x % 1 == 0).all())) for j, x in enumerate(X.T)]
    return select_fold_keys(X, columns, np.arange(X.shape[1]), y[:, None], DeclaredKeys())


def test_entities_are_detected_from_coarse_static_columns():
    rng = np.random.default_rng(0)
    entities = rng.permutation(np.arange(100).repeat(8))
    X = np.c_[rng.integers(0, 40, (100, 4))[entities], rng.normal(size=800)]
    (key,) = detect_keys(X, rng.normal(size=100)[entities] + X[:, 4])
    assert not key.is_time
    assert len(np.unique(X[:, key.columns], axis=0)) >= 95


def test_independent_rows_have_no_keys():
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(0, 40, (800, 4)), rng.integers(2000, 2010, 800), np.arange(800)] * 1.0
    assert not detect_keys(X, X[:, 0] + rng.normal(size=800))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"time": "week"}, "In time: .*'week'"),
        ({"groups": ["x", "site"]}, "In groups: .*'site'"),
        ({"time": "x", "groups": "x"}, "both name column 'x'"),
        ({"time": "label"}, "labels without an order"),
        ({"time": "x", "estimator": Ridge()}, "require estimator=None"),
    ],
)
def test_invalid_keys_are_rejected(parameters, message):
    X = pd.DataFrame({"x": np.arange(10.0), "label": ["a", "b"] * 5})
    with pytest.raises(ValueError, match=message):
        MarkovBlanketRegressor(**parameters).fit(X, X.x)
