"""Forward selection in tables with more columns than rows."""

import pickle

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal

from skmbm import GibbsImputer
from skmbm.models.sparse_regressions import select_sparse_regressions
from skmbm.table.layout import Layout


def select_regressions(X):
    n_rows, n_columns = X.shape
    layout = Layout(np.zeros(n_columns, int), np.zeros(n_columns), np.zeros(n_columns, bool))
    standardized = (X - np.nanmean(X, axis=0)) / np.nanstd(X, axis=0)
    return select_sparse_regressions(standardized, layout, np.ones(n_rows), 0)


def test_selection_finds_true_inputs_and_matches_leave_one_out_refits():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 90))
    X[:, 0] = X[:, 7] - X[:, 30] + X[:, 80] + 0.5 * X[:, 0]
    X[45:, 0] = np.nan
    inputs, log_odds = select_regressions(X)
    assert inputs[0].tolist() == [7, 30, 80]
    design = np.c_[np.ones(45), X[:45, inputs[0]]]
    y = X[:45, 0]
    errors = [
        y[row] - design[row] @ np.linalg.lstsq(np.delete(design, row, 0), np.delete(y, row))[0]
        for row in range(45)
    ]
    expected = 45 / 2 * np.log(y.var() / np.mean(np.square(errors))) - 3 * np.log(90)
    assert_allclose(log_odds[0], expected, atol=1e-3)


def test_factors_and_coinciding_outliers_are_not_sparse_relations():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 90)) + rng.normal(size=(60, 90))
    X[:, :2] = np.arange(60)[:, None] == 5
    assert select_regressions(X).log_odds[:2].max() == 0
    assert np.mean(select_regressions(X).log_odds > 2) < 0.03


def test_fills_of_mixed_wide_table_approach_the_noise_level():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(260, 80))).add_prefix("x")
    X["clinic"] = rng.choice(["a", "b", "c"], 260)
    X["cost"] = np.exp(X.x9)
    X["response"] = np.where(X.x5 > 0, "yes", "no")
    expected = 2 * X.x3 + 4 * (X.clinic == "b")
    X["y"] = expected + rng.normal(size=260)
    imputer = GibbsImputer(random_state=0, rules=None).set_output(transform="pandas").fit(X[:60])
    query = X[60:].assign(y=np.nan, response=None)
    filled = imputer.transform(query)
    assert np.sqrt(np.mean((filled.y - expected[60:]) ** 2)) < 0.5
    assert np.mean(filled.response == X.response[60:]) > 0.85
    lower, upper = imputer.transform_interval(query)
    assert 0.8 < X.y[60:].between(lower.y, upper.y).mean() < 0.99
    assert_array_equal(pickle.loads(pickle.dumps(imputer)).transform(query[:3]), filled[:3])
