"""`MarkovBlanketModel.diagnose` through the public API."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import KNeighborsRegressor

from skmbm import MarkovBlanketModel
from skmbm._runtime.parallel import Workers
from skmbm.diagnostics.holdout import create_holdout_folds
from tests.masking import mask_cells

SHORT_CHAIN_OPTIONS = {"n_chains": 4, "n_sweeps": 8}


def make_correlated_pair(correlation, n_rows=400, seed=0):
    """Return two standard normal columns with `correlation`, and an independent one."""
    covariance = [[1, correlation, 0], [correlation, 1, 0], [0, 0, 1]]
    rows = np.random.default_rng(seed).multivariate_normal([0, 0, 0], covariance, n_rows)
    return pd.DataFrame(rows, columns=["x", "y", "z"])


def test_the_unstable_pair_is_reported():
    X = make_correlated_pair(0.995)
    diagnosis = MarkovBlanketModel(conditional="linear", random_state=0).fit(X).diagnose(X)
    assert diagnosis.unstable == ["x", "y"]
    assert_allclose(diagnosis.second_eigenvalue[:2], 0.995**2, atol=0.02)
    assert diagnosis.r_hat[:2].min() > 1.5
    assert diagnosis.effective_size[:2].max() < 20 < 200 < diagnosis.effective_size[2]
    assert "mix slowly: x, y." in str(diagnosis)
    assert "use no chains" in str(diagnosis)


@pytest.mark.filterwarnings("error")
def test_an_ordinary_mixed_table_passes_and_prints_as_a_table():
    X = make_correlated_pair(0.7).assign(same=1.0)
    X["z"] = np.where(X["x"] + X["z"] > 0, "high", "low")
    X = mask_cells(X, 0.1, seed=0)
    model = MarkovBlanketModel(random_state=0).fit(X)
    original_pickle = pickle.dumps(model)
    diagnosis = model.diagnose(X)
    table = pd.DataFrame(diagnosis.to_dict()).set_index("column")
    assert not diagnosis.unstable + diagnosis.order_dependent
    assert (table.error < 0.85 * table.baseline_error)[:3].all()
    assert_allclose(table.coverage[:2], 0.9, atol=0.09)  # Three standard errors.
    assert table.loc["same"].isna().sum() == 7
    assert set(diagnosis.traces["z"].ravel()) == {"high", "low"}
    header, *lines = str(diagnosis).splitlines()
    assert header.split() == ["column", *table.columns]
    first_words = [line.split()[0] for line in lines]
    assert first_words == ["x", "y", "z", "same", "Coverage", "`imputations`"]
    assert pickle.dumps(model) == original_pickle


def test_a_complete_column_of_an_incomplete_table_has_no_r_hat():
    X = mask_cells(make_correlated_pair(0.7), 0.1, columns=["x", "y"])
    diagnosis = MarkovBlanketModel(conditional="linear", random_state=0).fit(X).diagnose(X)
    assert np.isnan(diagnosis.r_hat).tolist() == [False, False, True]
    assert np.isfinite(diagnosis.error).all()


def test_inconsistent_conditionals_depend_on_the_order():
    X = make_correlated_pair(0.8)
    model = MarkovBlanketModel(conditional="linear", blankets={"y": ["z"]}, random_state=0).fit(X)
    diagnosis = model.diagnose(X, n_chains=32)
    assert diagnosis.order_dependent == ["x", "y"]
    assert diagnosis.uses_chains.tolist() == [False, True, False]


@pytest.mark.parametrize("conditional", ["auto", {"y": KNeighborsRegressor(1)}], ids=str)
def test_training_rows_and_duplicates_score_like_test_rows(conditional):
    X = pd.concat(2 * [make_correlated_pair(0.6, 500)])
    model = MarkovBlanketModel(conditional=conditional, random_state=0).fit(X)
    training_diagnosis, holdout_diagnosis = (
        model.diagnose(rows, **SHORT_CHAIN_OPTIONS)
        for rows in (X[:500], make_correlated_pair(0.6, 1500, seed=1))
    )
    assert_allclose(
        training_diagnosis.error, holdout_diagnosis.error, rtol=0.25
    )  # Three standard errors.
    assert_allclose(training_diagnosis.coverage, holdout_diagnosis.coverage, atol=0.11)


def test_equal_rows_of_a_discrete_table_are_held_out_independently():
    X = (make_correlated_pair(0.9, 2000) > 0).to_numpy()
    model = MarkovBlanketModel(conditional="linear", random_state=0).fit(X)
    (fold,) = create_holdout_folds(model.core_, model.schema_.encode(X[:1500]), Workers())
    assert_allclose(fold.holdout_mask.mean(axis=0), 0.1, atol=0.025)
    assert np.isnan(fold.model.blanket.X_train).sum() == pytest.approx(
        fold.holdout_mask.sum(), abs=9
    )


def test_few_rows_and_rows_with_nothing_observed():
    X = make_correlated_pair(0.5, 50)
    model = MarkovBlanketModel(conditional="parzen", random_state=0).fit(X)
    empty = model.diagnose(X[:1] * np.nan, order="random", **SHORT_CHAIN_OPTIONS)
    assert not empty.n_hidden.any()
    assert empty.traces["x"].shape == (4, 8)
    assert "-" in str(model.diagnose(X[:1], **SHORT_CHAIN_OPTIONS))
    assert not MarkovBlanketModel().fit(X[:2]).diagnose(X[:2], **SHORT_CHAIN_OPTIONS).n_hidden.any()
    assert not MarkovBlanketModel().fit(X * 0).diagnose(X * 0, **SHORT_CHAIN_OPTIONS).traces


def test_n_jobs_does_not_change_the_diagnosis():
    X = make_correlated_pair(0.5, 100)
    model = MarkovBlanketModel(conditional="linear", random_state=0).fit(X)
    expected, actual = (
        model.set_params(n_jobs=n).diagnose(X, **SHORT_CHAIN_OPTIONS) for n in (1, 2)
    )
    assert str(expected) == str(actual)
    assert_array_equal(expected.traces["x"], actual.traces["x"])


def test_invalid_arguments_are_reported():
    X = make_correlated_pair(0.5, 30)
    with pytest.raises(NotFittedError):
        MarkovBlanketModel().diagnose(X)
    model = MarkovBlanketModel(conditional="linear").fit(X)
    for name, value in {"n_chains": 1, "n_sweeps": 2.5, "order": "up", "level": 90}.items():
        with pytest.raises(ValueError, match=f"{name} must be"):
            model.diagnose(X, **{name: value})


@pytest.mark.parametrize("change", ["missing", "rounding"])
def test_altered_training_rows_are_held_out_too(change):
    X = np.random.default_rng(0).normal(size=(300, 6))
    model = MarkovBlanketModel(conditional="linear", random_state=0).fit(X)
    rows = (
        X.round(2) if change == "rounding" else np.where(np.eye(6)[np.arange(300) % 6], np.nan, X)
    )
    fold = create_holdout_folds(model.core_, rows, Workers())[0]
    assert fold.holdout_mask.sum() > 100
    assert np.isnan(fold.model.blanket.X_train[fold.holdout_mask]).all()
    assert (
        create_holdout_folds(model.core_, -rows, Workers())[0].model.blanket is model.core_.blanket
    )
