"""The imputer's accuracy, options and messages."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import trapezoid
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import NotFittedError
from sklearn.impute import IterativeImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor

from benchmarks.synthetic import make_nonlinear_table
from skmbm import GibbsImputer, MarkovBlanketModel
from skmbm.models import defaults as size_rules
from skmbm.models.blanket import table_model
from tests.masking import mask_cells

X_TRUE = make_nonlinear_table(600, 8)
MISSING_MASK = np.isnan(mask_cells(X_TRUE, seed=1))
X_MISSING = np.where(MISSING_MASK, np.nan, X_TRUE)


def compute_rmse(imputed):
    return np.sqrt(np.mean((imputed - X_TRUE)[MISSING_MASK] ** 2))


@pytest.fixture(scope="module")
def imputer():
    return GibbsImputer(random_state=0).fit(X_MISSING)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_default_has_lower_rmse_than_iterative_trees(imputer):
    tree_imputer = IterativeImputer(ExtraTreesRegressor(15, random_state=0), max_iter=2)
    assert compute_rmse(imputer.transform(X_MISSING)) < 0.97 * compute_rmse(
        tree_imputer.fit_transform(X_MISSING)
    )


@pytest.mark.filterwarnings("error")
def test_a_default_fit_is_silent(imputer, capsys):
    GibbsImputer().fit_transform(X_MISSING)
    assert capsys.readouterr() == ("", "")
    GibbsImputer(verbose=1).fit_transform(X_MISSING)
    assert "100%" in capsys.readouterr().err


def test_std_and_intervals_are_calibrated(imputer):
    std = imputer.transform_std(X_MISSING)
    (lower, upper) = imputer.transform_interval(X_MISSING)
    z_scores = (imputer.transform(X_MISSING) - X_TRUE)[MISSING_MASK] / std[MISSING_MASK]
    assert (std[~MISSING_MASK] == 0).all()
    assert_array_equal([lower[~MISSING_MASK], upper[~MISSING_MASK]], [X_TRUE[~MISSING_MASK]] * 2)
    assert z_scores.std() == pytest.approx(1, abs=0.15)
    assert np.mean(((lower <= X_TRUE) & (upper >= X_TRUE))[MISSING_MASK]) == pytest.approx(
        0.9, abs=0.04
    )


@pytest.mark.parametrize("conditional", ["auto", "mixture", "linear", "parzen", Ridge()], ids=str)
def test_query_integrates_to_one_and_matches_transform(conditional):
    chain_options = {} if conditional in ("auto", "mixture", "linear") else {"n_chains": 8}
    imputer = GibbsImputer(conditional=conditional, random_state=0, **chain_options).fit(
        X_MISSING[:200]
    )
    rows = np.r_[X_MISSING[:3], X_TRUE[3:5]] * [1, np.nan, 1, 1, 1, 1, 1, 1]
    distribution = imputer.model_.query(rows, 1)
    grid = np.linspace(-12, 12, 4001)
    assert_allclose(trapezoid(distribution.pdf(grid[:, None]), grid, axis=0), 1, atol=2e-3)
    assert_allclose(distribution.mean(), imputer.transform(rows)[:, 1], atol=1e-4)
    assert_allclose(distribution.std(), imputer.transform_std(rows)[:, 1], atol=1e-3)


def test_the_score_is_the_mean_log_density_of_observed_cells(imputer):
    rows = np.where(MISSING_MASK[:20], np.nan, make_nonlinear_table(20, 8, seed=1))
    log_densities = [imputer.model_.query(rows, j).logpdf(rows[:, j]) for j in range(8)]
    assert imputer.score(rows) == pytest.approx(np.nanmean(log_densities))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_mlp_conditional_models_signal_plus_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 400)
    table = pd.DataFrame({"x": x, "y": x**2 + 0.3 * rng.normal(size=400), "side": x > 0})
    families = {
        "y": MLPRegressor(hidden_layer_sizes=(16,), solver="lbfgs", max_iter=60),
        "side": LogisticRegression(),
    }
    model = MarkovBlanketModel(conditional=families, random_state=0).fit(table)
    assert np.abs(model.query(table, "y").mean() - x**2).mean() < 0.1
    assert model.query(table, "y").std().mean() == pytest.approx(0.3, abs=0.05)
    assert (model.query(table, "side").mode() == table.side).mean() > 0.95


def test_noise_is_estimated_out_of_fold():
    table = np.tile(np.random.default_rng(0).normal(size=(150, 2)), (2, 1))
    model = MarkovBlanketModel(conditional=KNeighborsRegressor(1), random_state=0).fit(table)
    assert model.query(table, 1).std().min() > 1


def test_training_needs_no_complete_row(imputer):
    X_missing = X_TRUE.copy()
    X_missing[np.arange(600), np.arange(600) % 8] = np.nan
    errors = (GibbsImputer(random_state=0).fit_transform(X_missing) - X_TRUE)[np.isnan(X_missing)]
    assert errors.std() < 1.1 * (imputer.transform(X_MISSING) - X_TRUE)[MISSING_MASK].std()


def test_bounds_indicators_and_empty_columns():
    frame = pd.DataFrame(X_MISSING[:100, :2], columns=["a", "b"]).assign(
        empty=np.nan, full=X_TRUE[:100, 2]
    )
    options = {"min_value": [-0.1, -np.inf, -np.inf, 0], "max_value": 0.1, "add_indicator": True}
    imputed = (
        GibbsImputer(keep_empty_features=False, random_state=0, **options)
        .set_output(transform="pandas")
        .fit_transform(frame)
    )
    indicator_names = [f"missingindicator_{name}" for name in ("a", "b", "empty")]
    assert imputed.columns.tolist() == ["a", "b", "full", *indicator_names]
    assert_array_equal(imputed[indicator_names], frame[["a", "b", "empty"]].isna())
    assert imputed.a[frame.a.isna()].agg(["min", "max"]).tolist() == [-0.1, 0.1]
    assert (GibbsImputer().fit_transform(frame)[:, 2] == 0).all()


def test_missing_value_marker_is_equivalent_to_nan(imputer):
    actual = GibbsImputer(missing_values=-999, random_state=0).fit_transform(
        np.nan_to_num(X_MISSING, nan=-999)
    )
    assert_array_equal(actual, imputer.transform(X_MISSING))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conditional": "forest"}, "conditional must be one of"),
        ({"conditional": {"c": "linear"}}, "In conditional: There is no column 'c'"),
        ({"conditional": {"a": LogisticRegression()}}, "column 'a' needs a regressor"),
        ({"bandwidth": "scott"}, "bandwidth must be 'loo'"),
        ({"bandwidth": [1, 2, 3]}, "one for each of the 2 columns"),
        ({"bandwidth": 0}, "bandwidth must be a finite number > 0"),
        ({"bandwidth_scale": -1}, "bandwidth_scale"),
        ({"max_kernels": 0}, "max_kernels"),
        ({"blankets": {"a": "b"}}, "blankets must be"),
        ({"blankets": {"a": ["c"]}}, "In blankets: There is no column 'c'"),
        ({"n_chains": 0}, "n_chains"),
        ({"n_sweeps": 1.5}, "n_sweeps"),
        ({"order": "backwards"}, "order must be one of"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"add_indicator": "yes"}, "add_indicator"),
        ({"min_value": {"b": 2}, "max_value": 1}, "Column 'b': min_value"),
        ({"min_value": "low"}, "In min_value"),
    ],
)
def test_a_bad_parameter_is_named_and_leaves_nothing_fitted(options, message):
    frame = pd.DataFrame(X_MISSING[:20, :2], columns=["a", "b"])
    imputer = GibbsImputer(**options)
    with pytest.raises(ValueError, match=message):
        imputer.fit(frame)
    with pytest.raises(NotFittedError):
        imputer.transform(frame)


def test_an_interrupted_refit_keeps_the_earlier_fit(monkeypatch):
    imputer = GibbsImputer(random_state=0).fit(X_MISSING[:50])
    expected = imputer.transform(X_MISSING)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(table_model.Support, "fit", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        imputer.fit(X_MISSING[:, :3])
    assert_array_equal(imputer.transform(X_MISSING), expected)


def test_tables_above_the_size_limits_are_rejected():
    with pytest.raises(ValueError, match=r"2,001 columns, and the limit .* is 2,000"):
        GibbsImputer().fit(np.ones((5, 2001)))
    with pytest.raises(ValueError, match="210,000 labels to model, and the limit is 200,000"):
        GibbsImputer(categorical_features="all").fit(np.tile(np.arange(10_000)[:, None], 21))


def test_row_subsampling_keeps_a_rarely_observed_column(monkeypatch):
    monkeypatch.setattr(size_rules, "_MAX_ROW_COUNT", 5000)
    pickle_sizes = []
    for n_rows in 20_000, 200_000:
        table = np.random.default_rng(0).normal(size=(n_rows, 1)) * [1, 3]
        table[30:, 1] = np.nan
        imputer = GibbsImputer(conditional="linear").fit(table)
        assert (~np.isnan(imputer.model_.core_.blanket.X_train[:, 1])).sum() == 30
        assert f"5,000 of the {n_rows:,} rows" in imputer.notes_[0]
        pickle_sizes.append(len(pickle.dumps(imputer)))
    assert pickle_sizes[1] < 1.01 * pickle_sizes[0]


@pytest.mark.parametrize("noise", [0, 0.5])
def test_mostly_missing_linear_column_is_imputed_by_regression(noise):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(300, 8))
    signal = X @ rng.normal(size=8)
    table = np.c_[X, np.where(np.arange(300) < 40, signal + noise * rng.normal(size=300), np.nan)]
    errors = (GibbsImputer(random_state=0).fit_transform(table)[:, 8] - signal)[40:]
    assert errors.std() < noise + 0.1 * signal.std()


def test_rarely_observed_column_is_fitted_from_its_observed_rows():
    x = np.random.default_rng(0).normal(size=3000)
    table = np.c_[x, np.where(np.arange(3000) < 100, 3 * x + np.sin(99 * x) / 10, np.nan)]
    for conditional in "auto", "linear":
        imputed = GibbsImputer(conditional=conditional, random_state=0).fit_transform(table)
        assert np.std(imputed[:, 1] - 3 * x) < 0.3
