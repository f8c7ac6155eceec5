"""Inputs that go missing in serving, where missingness was informative in training."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

from skmbm import MarkovBlanketClassifier, MarkovBlanketRegressor
from skmbm.prediction.outages import OutageDetector


@pytest.fixture(scope="module")
def patients():
    """Missing values add 4 to the score: 2% of `pulse`, and half of `lactate` in one ward."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(700, 3)), columns=["pulse", "lactate", "age"])
    X["ward"] = pd.Categorical(rng.choice(["a", "b", "c"], 700))
    missing_mask = pd.DataFrame(
        {"pulse": X.index % 50 == 0, "lactate": (X.ward == "b") & (rng.random(700) < 0.5)}
    )
    score = X.age + 4 * missing_mask.sum(axis=1) + rng.normal(0, 0.3, 700)
    return X.mask(missing_mask.reindex(columns=X.columns, fill_value=False)), score


@pytest.mark.parametrize("estimator", [None, LinearRegression()])
def test_only_missingness_that_training_showed_is_a_signal(patients, estimator):
    X, y = patients
    X = pd.get_dummies(X) if estimator else X
    model = MarkovBlanketRegressor(estimator, random_state=0).fit(X, y)
    assert any("add an indicator column for: 'pulse'" in note for note in model.notes_)
    in_ward = (patients[0].ward == "b").to_numpy()
    rows, ward_rows = (X[mask].dropna()[:60] for mask in (~in_ward, in_ward))
    for column in "pulse", "lactate":
        outage_rows = rows.assign(**{column: np.nan})
        actual = model.predict(outage_rows)
        assert actual.mean() == pytest.approx(rows.age.mean(), abs=0.4)
        assert_allclose(model.predict(outage_rows[:1]), actual[:1], atol=1e-12)
    with pytest.warns(UserWarning, match="'lactate' is missing in 100% of these rows"):
        actual = model.predict(ward_rows.assign(lactate=np.nan))
    assert actual.mean() == pytest.approx(ward_rows.age.mean() + 4, abs=0.8)


@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
def test_classifier_marginalizes_a_rarely_missing_input(estimator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 2))
    y = rng.random(800) < expit(X[:, 1] - 2)
    y[:20] = True
    X[:20, 0] = np.nan
    model = MarkovBlanketClassifier(estimator, random_state=0).fit(X, y)
    X[:, 0] = np.nan
    assert model.predict_proba(X[:200])[:, 1].mean() == pytest.approx(y.mean(), abs=0.06)


def test_columns_that_were_missing_together_are_an_outage_when_missing_alone():
    X = np.random.default_rng(0).normal(size=(500, 3))
    X[:100, :2] = np.nan
    detector = OutageDetector.fit(X, np.ones(500), np.arange(2))
    assert not detector.find_outages(X, np.isnan(X)).any()
    rows = np.array([[np.nan, 0, 0], [0, np.nan, np.nan], [np.nan, np.nan, 0]])
    assert_array_equal(detector.find_outages(rows, np.isnan(rows)), [[1, 0, 0], [0, 1, 0], [0] * 3])


def test_missing_label_is_not_read_as_a_rare_label():
    """Frequent labels have the target 0 and rare ones 4, so the marginal mean is 0.8."""
    rng = np.random.default_rng(0)
    codes = np.r_[np.arange(5).repeat(120), 5 + np.arange(150)]
    X = pd.DataFrame({"shop": pd.Categorical(codes), "x": rng.normal(size=750)})
    y = 4 * (codes >= 5) + rng.normal(0, 0.5, 750)
    model = MarkovBlanketRegressor(random_state=0).fit(X, y)
    assert model.predict(X[:50].assign(shop=np.nan)).mean() == pytest.approx(0.8, abs=0.8)


def test_each_draw_of_a_missing_label_matches_a_separate_call():
    rng = np.random.default_rng(0)
    codes = rng.integers(3, size=(100, 2)).cumsum(axis=1)
    X = pd.DataFrame(codes, columns=["a", "b"]).astype("category")
    model = MarkovBlanketRegressor(conditional="linear", random_state=0).fit(X, codes[:, 1] * 1.0)
    draw_completions = model.model_.core_.blanket.draw_completions
    rows = np.array([[np.nan, np.nan, 0], [1, np.nan, 0], [np.nan, 2, 0]])
    seeds = rng.integers(2**63, size=(3, 8), dtype=np.uint64)
    expected = np.hstack([draw_completions(rows, seeds[:, [draw]]) for draw in range(8)])
    assert_array_equal(draw_completions(rows, seeds), expected)
    assert len(np.unique(expected[0, :, 0])) > 1
