"""The documented behaviour of the two Parzen estimators."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.integrate import trapezoid
from sklearn.model_selection import GridSearchCV

from skmbm import GibbsImputer, ParzenConditionalDensity, ParzenDensity
from tests.masking import mask_cells


def make_sine_data(n_rows=300, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-3, 3, size=(n_rows, 2))
    return X, 10 * np.sin(2 * X[:, 0]) + rng.normal(size=n_rows)


def make_linear_data(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, 1))
    return x, 2 * x[:, 0] + rng.normal(size=n_rows)


def make_categorical_frame(n_rows=200):
    rng = np.random.default_rng(0)
    kind = rng.choice(["low", "high"], n_rows, p=[0.7, 0.3])
    return pd.DataFrame({"kind": kind, "size": 50 * (kind == "high") + 5 * rng.normal(size=n_rows)})


def test_irrelevant_input_is_pruned_and_nonlinearity_is_fitted():
    model = ParzenConditionalDensity(trend=None).fit(*make_sine_data())
    X, y = make_sine_data(seed=1)
    assert model.bandwidth_[1] > 20 * model.bandwidth_[0]
    assert np.std(model.predict(X) - y) < 1.5
    assert model.score(X, y) == model.log_density(X, y).mean() > -1.9


@pytest.mark.parametrize("trend", [None, "linear"])
def test_conditional_densities_integrate_to_one(trend):
    model = ParzenConditionalDensity(trend=trend, random_state=0).fit(*make_sine_data(100))
    grid = np.linspace(-60, 60, 2001)
    rows = [[0.5, 1.0], [np.nan, 1.0], [np.nan, np.nan], [4.0, -9.0]]
    densities = model.predict_distribution(rows).pdf(grid[:, None])
    assert_allclose(trapezoid(densities, grid, axis=0), 1, atol=1e-4)


def test_joint_marginal_and_conditional_densities_are_consistent():
    density = ParzenDensity().fit(make_categorical_frame())
    grid = np.linspace(-50, 100, 601)

    def evaluate_density(kind, size):
        return np.exp(density.score_samples(pd.DataFrame({"kind": kind, "size": size})))

    joint = np.array([evaluate_density("high", grid), evaluate_density("low", grid)])
    assert trapezoid(joint, grid).sum() == pytest.approx(1, abs=1e-4)
    assert_allclose(evaluate_density(None, grid), joint.sum(axis=0), atol=1e-6)
    assert_allclose(evaluate_density(["high", "low"], np.nan), trapezoid(joint, grid), atol=1e-4)
    sizes = density.query(pd.DataFrame({"kind": ["low"], "size": 0.0}), "size")
    assert_allclose(sizes.pdf(grid), joint[1] / trapezoid(joint[1], grid), atol=1e-5)
    kinds = density.query(pd.DataFrame({"kind": "low", "size": grid[200:400]}), "kind")
    assert_allclose(kinds.pmf("high"), joint[0, 200:400] / joint[:, 200:400].sum(0), atol=1e-4)


def test_samples_follow_the_density():
    density = ParzenDensity(bandwidth=[0.6, 0.3]).fit(make_categorical_frame(30))
    rows = density.sample(5000, random_state=0)
    assert stats.kstest(density.query(rows, "size").cdf(rows["size"]), "uniform").pvalue > 0.001
    probability = np.exp(density.score_samples(pd.DataFrame({"kind": ["high"], "size": np.nan})))[0]
    assert stats.binomtest(np.sum(rows["kind"] == "high"), 5000, probability).pvalue > 0.001
    assert rows.equals(density.sample(5000, random_state=0))


def test_slope_and_noise_are_recovered_with_40_percent_of_the_input_missing():
    x, y = make_linear_data(1500)
    x = mask_cells(x, 0.4, seed=1)
    model = ParzenConditionalDensity(trend="linear", random_state=0).fit(x, y)
    observed_prediction = model.predict_distribution([[-1.0], [1.0]])
    assert np.diff(observed_prediction.mean())[0] / 2 == pytest.approx(
        2, abs=0.1
    )  # Three standard errors.
    assert_allclose(observed_prediction.std(), 1, atol=0.12)
    missing_prediction = model.predict_distribution([[np.nan]])
    assert missing_prediction.mean()[0] == pytest.approx(0, abs=0.75)
    assert missing_prediction.std()[0] == pytest.approx(np.sqrt(5), rel=0.25)


def test_trend_is_selected_for_linear_data_and_extrapolates():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4)) * [1, 10, 1, 1]
    slopes = np.array([1, 0.2, -3, 0])
    model = ParzenConditionalDensity().fit(X, X @ slopes + 0.3 * rng.normal(size=200))
    assert_allclose(model.slopes_, slopes, atol=0.1)
    assert model.predict([[6, 0, 0, 0]])[0] == pytest.approx(6, abs=0.6)
    assert not ParzenConditionalDensity().fit(*make_sine_data()).slopes_.any()


def test_auto_trend_improves_test_score_on_concrete(data_directory):
    table = pd.read_csv(data_directory / "concrete.csv").to_numpy()
    gains = []
    for seed in range(4):
        rows = np.random.default_rng(seed).permutation(table)
        train, test = ((part[:, :-1], part[:, -1]) for part in (rows[:300], rows[300:]))
        no_trend_model, auto_trend_model = (
            ParzenConditionalDensity(trend=t).fit(*train) for t in (None, "auto")
        )
        gains.append(auto_trend_model.score(*test) - no_trend_model.score(*test))
    assert np.mean(gains) > 0


def test_ties_and_duplicates_do_not_collapse_bandwidths():
    X, y = make_sine_data(150)
    original_model = ParzenConditionalDensity(trend=None).fit(X, y)
    duplicated_model = ParzenConditionalDensity(trend=None).fit(np.tile(X, (2, 1)), np.tile(y, 2))
    assert_allclose(
        duplicated_model.bandwidth_[[0, 2]], original_model.bandwidth_[[0, 2]], rtol=0.1
    )
    ties = np.sign(y.round(-1))
    assert ParzenConditionalDensity().fit(X, ties).bandwidth_[-1] * ties.std() > 0.28


def test_fixed_bandwidths_are_in_standard_deviations_and_scaled():
    X, y = make_sine_data(50)
    model = ParzenConditionalDensity(bandwidth=[1e9, 1e9, 0.25], bandwidth_scale=2, trend=None)
    assert model.fit(X, y).bandwidth_[-1] == pytest.approx(0.5)
    expected = np.log(stats.norm.pdf(3.0, y, 0.5 * y.std()).mean())
    assert model.log_density(X[:1], [3.0])[0] == pytest.approx(expected, abs=1e-5)
    learned = ParzenDensity().fit(X).bandwidth_
    assert_allclose(ParzenDensity(bandwidth_scale=3).fit(X).bandwidth_, 3 * learned)


@pytest.mark.parametrize("bandwidth", [1e-300, 1e300])
def test_extreme_bandwidths_give_finite_results(bandwidth):
    X, y = make_sine_data(21)
    model = ParzenConditionalDensity(bandwidth=bandwidth).fit(X, y)
    assert np.isfinite(model.log_density(X + 1, y)).all()
    assert np.isfinite(ParzenDensity(bandwidth=bandwidth).fit(X).score_samples(X + 1e300)).all()


def test_max_kernels_caps_the_stored_rows():
    X, _ = make_sine_data(200)
    assert ParzenDensity(max_kernels=50).fit(X).core_.kernels.n_kernels == 50
    assert ParzenDensity(max_kernels=None).fit(X).core_.kernels.n_kernels == 200


def test_results_are_invariant_to_units_and_constant_or_empty_columns():
    X, y = make_sine_data(80)
    X_padded = np.c_[np.full(80, 7.0), X * [1e6, 1e-6], np.full(80, np.nan)]
    reference_model, model = (ParzenConditionalDensity().fit(table, y) for table in (X, X_padded))
    assert_allclose(model.predict(X_padded), reference_model.predict(X), atol=1e-3)
    density = ParzenDensity().fit(X_padded)
    assert_allclose(density.score_samples(X_padded), ParzenDensity().fit(X).score_samples(X), 1e-4)
    assert_allclose(density.query(X_padded[:2], 0).interval(0.9), 7)
    assert_array_equal(density.sample(3)[:, 0], 7)
    assert_allclose(ParzenConditionalDensity().fit(X, np.full(80, 3.0)).predict(X), 3)


def test_string_inputs_give_equal_results_in_pandas_and_polars():
    frame = make_categorical_frame()
    frame.loc[::7, "kind"] = None
    log_densities = []
    for table in frame, pl.from_pandas(frame):
        model = ParzenConditionalDensity(random_state=0).fit(table[["kind"]], table["size"])
        log_densities.append(model.log_density(table[["kind"]], table["size"]))
    assert_array_equal(*log_densities)
    assert_allclose(model.predict(pl.DataFrame({"kind": ["low", "high"]})), [0, 50], atol=5)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"trend": "cubic"}, [1, 2, 3], "trend must be one of"),
        ({"bandwidth": [1, 1]}, [1, 2, 3], "one for each of the 3 columns"),
        ({"bandwidth": 0}, [1, 2, 3], "bandwidth must be a finite number > 0"),
        ({}, [1, 2], "X has 3 rows, but y has 2"),
        ({}, [1, 2, np.nan], "y contains NaN in 1 of its 3 rows"),
        ({}, [1, 2, np.inf], "infinit"),
        ({}, ["a", "b", "a"], "y must hold numbers"),
        ({}, np.eye(3), "y should be a 1d array"),
    ],
)
def test_invalid_input_raises_and_leaves_estimator_unfitted(options, y, message):
    model = ParzenConditionalDensity(**options)
    with pytest.raises(ValueError, match=message):
        model.fit([[0, 1], [1, 3], [2, 2]], y)
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize("conditional", ["auto", "parzen"])
def test_grid_search_on_imputer_score_rejects_wrong_bandwidths(conditional):
    table = np.column_stack(make_sine_data(300))
    table = mask_cells(table, 0.1)
    options = {"n_chains": 4} if conditional == "parzen" else {}
    imputer = GibbsImputer(conditional=conditional, random_state=0, **options)
    search = GridSearchCV(imputer, {"bandwidth_scale": [0.1, 1, 10]}, cv=2, refit=False)
    narrow, learned, wide = search.fit(table).cv_results_["mean_test_score"]
    assert learned > max(narrow, wide) + 0.02
