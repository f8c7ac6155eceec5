"""The Parzen densities on skewed, bounded, rare, duplicate and weighted values."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import trapezoid

from skmbm import ParzenConditionalDensity, ParzenDensity
from tests.masking import mask_cells


def make_incomes(n_rows, seed=0):
    z, noise = np.random.default_rng(seed).normal(size=(2, n_rows))
    return z[:, None], np.exp(3 + z + 0.8 * noise)


def make_costs(n_rows, seed=0):
    X, y = make_incomes(n_rows, seed)
    return X, y * (np.random.default_rng(seed + 1).random(n_rows) < 0.2)


def test_skewed_column_density_has_positive_support_and_preserves_mean():
    x, test_data = np.random.default_rng(0).lognormal(0, 1.5, (2, 1000, 1))
    density = ParzenDensity().fit(x)
    assert density.logarithmic_.all()
    assert "logarithmic" in density.notes_[0]
    assert density.score(test_data) > stats.lognorm(1.5).logpdf(test_data).mean() - 0.03
    grid = np.geomspace(1e-5, 1e4, 3000)
    densities = np.exp(density.score_samples(grid[:, None]))
    assert_allclose(
        [trapezoid(densities, grid), trapezoid(grid * densities, grid)], [1, x.mean()], 1e-3
    )
    distribution = density.query([[np.nan]], 0)
    samples = density.sample(3000, random_state=0)[:, 0]
    assert_allclose(distribution.pdf(grid[1000:2000]), densities[1000:2000], rtol=1e-3)
    assert stats.kstest(distribution.cdf(samples), "uniform").pvalue > 0.001
    assert samples.min() > 0
    out_of_support_scores = density.score_samples([[0.0], [-1.0]])
    assert np.isfinite(out_of_support_scores).all()
    assert not np.exp(out_of_support_scores).any()


def test_real_support_is_eq_6_exactly():
    x = np.random.default_rng(0).lognormal(size=200)
    density = ParzenDensity(bandwidth=0.3, support="real").fit(x[:, None])
    points = np.array([[-1.0], [0.5], [4.0]])
    expected = stats.norm.pdf(points, x, 0.3 * x.std()).mean(axis=1)
    assert_allclose(np.exp(density.score_samples(points)), expected, rtol=1e-4)
    assert density.sample(500, random_state=0).min() < 0
    assert density.notes_ == []


@pytest.mark.parametrize("trend", [None, "linear"])
def test_skewed_target_preserves_sum_and_coverage(trend):
    model = ParzenConditionalDensity(trend=trend, random_state=0).fit(*make_incomes(1500))
    X, y = make_incomes(1500, seed=1)
    X[:30] = np.nan
    distribution = model.predict_distribution(X)
    means = model.predict(X)
    lower, upper = distribution.interval(0.9)
    assert model.logarithmic_.tolist() == [False, True]
    assert lower.min() > 0
    assert np.mean((lower < y) & (y < upper)) == pytest.approx(0.9, abs=0.035)
    assert model.predict(make_incomes(1500)[0]).sum() == pytest.approx(
        make_incomes(1500)[1].sum(), rel=0.05
    )
    assert_allclose(distribution.mean(), means, rtol=2e-3)
    assert_allclose(model.log_density(X, y), distribution.logpdf(y), atol=0.02)


def test_a_linear_relation_of_skewed_columns_stays_linear():
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=(400, 1))
    model = ParzenConditionalDensity().fit(x, 5 + 3 * x[:, 0] + 0.3 * rng.normal(size=400))
    assert_allclose(model.predict([[200.0], [-20.0]]), [605, -55], rtol=0.05)


def test_nonpositive_value_in_log_scale_column_warns():
    density = ParzenDensity().fit(np.column_stack(make_incomes(200)))
    with pytest.warns(UserWarning, match='position 1 was positive.*support="real"'):
        assert density.query([[np.nan, 0.0]], 0).mean()[0] < -1


def test_zero_inflated_target_stays_in_range_and_preserves_mean():
    X, y = make_costs(600)
    model = ParzenConditionalDensity(trend="linear").fit(X, y)
    X_extreme = np.r_[X, [[-50.0], [50.0]]]
    assert (
        min(model.predict(X_extreme).min(), model.predict_distribution(X_extreme).ppf(0.01).min())
        == 0
    )
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.15)
    density = ParzenDensity().fit(np.c_[X, y])
    samples = density.sample(40_000, random_state=0)[:, 1]
    assert samples.min() == 0
    assert abs(samples.mean() - y.mean()) < 4 * y.std() / np.sqrt(40_000)
    assert np.mean(samples == 0) >= np.mean(y == 0) - 0.01


def test_joint_density_integrates_to_one_within_bounds():
    fractions = np.clip(np.random.default_rng(0).normal(0.3, 0.5, (150, 2)), 0, 1)
    density = ParzenDensity(bandwidth=0.4).fit(fractions)
    grid = np.linspace(0, 1, 101)
    densities = np.exp(density.score_samples(np.dstack(np.meshgrid(grid, grid)).reshape(-1, 2)))
    marginal = trapezoid(densities.reshape(101, 101), grid, axis=0)
    assert trapezoid(marginal, grid) == pytest.approx(1, abs=2e-3)
    assert_allclose(np.exp(density.score_samples(np.c_[grid, grid * np.nan])), marginal, rtol=2e-3)
    assert not np.exp(density.score_samples([[-0.01, 0.5], [0.5, 1.01]])).any()


def test_normal_column_with_positive_sample_scores_negative_values():
    x = np.random.default_rng(0).normal(3.2, 1, (200, 1))
    assert x.min() > 0
    assert ParzenDensity().fit(x).score([[-0.1]]) > -100
    assert ParzenConditionalDensity().fit(x[::-1], x[:, 0]).score([[3.0]], [-0.1]) > -100


def test_outlier_changes_neither_scale_nor_bandwidth():
    x = np.random.default_rng(0).normal(50, 5, (300, 1))
    with pytest.warns(UserWarning, match="outlier"):
        density = ParzenDensity().fit(np.r_[x, [[5e7]]])
    assert_allclose(density.score_samples(x), ParzenDensity().fit(x).score_samples(x), 1e-5)
    assert "outlier" in density.notes_[0]


def test_subsampling_preserves_rare_label_frequency():
    rng = np.random.default_rng(0)
    is_rare = np.arange(40_000) < 20
    table = pd.DataFrame({"x": rng.normal(size=40_000) + 2 * is_rare, "rare": is_rare})
    density = ParzenDensity(random_state=0).fit(table)
    assert "weighted sample of 3,000 of the 40,000 rows" in density.notes_[0]
    query_rows = pd.DataFrame({"x": [np.nan], "rare": True})
    assert density.query(query_rows, "rare").pmf(True)[0] == pytest.approx(5e-4, rel=0.1)
    assert density.query(query_rows, "x").mean()[0] == pytest.approx(
        table["x"][is_rare].mean(), abs=0.1
    )
    model = ParzenConditionalDensity(random_state=0)
    model.fit(table[["rare"]], table["x"])
    assert model.predict(query_rows[["rare"]])[0] == pytest.approx(
        table["x"][is_rare].mean(), abs=0.1
    )


def test_score_is_continuous_at_max_kernels():
    X, y = make_incomes(501)
    test_data = make_incomes(1000, seed=1)
    model = ParzenConditionalDensity(max_kernels=500, random_state=0)
    assert_allclose(
        model.fit(X, y).score(*test_data), model.fit(X[1:], y[1:]).score(*test_data), atol=0.01
    )


def test_every_label_has_a_kernel_and_query_memory_is_bounded():
    rng = np.random.default_rng(0)
    shops = np.tile(np.arange(2500), 3)
    effects = rng.normal(0, 10, 2500)
    sales = effects[shops] + rng.normal(size=len(shops))
    table = pd.DataFrame({"shop": pd.Categorical(shops), "sales": sales})
    model = ParzenConditionalDensity(max_kernels=500, random_state=0).fit(table[["shop"]], sales)
    assert np.std(model.predict(table[["shop"]][:2500]) - effects) < 1.2
    density = ParzenDensity(bandwidth=0.2, max_kernels=500, random_state=0).fit(table)
    tracemalloc.start()
    density.query(table, "shop").mode()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200e6  # One full probability matrix takes 150 MB.


def test_rounded_incomplete_duplicates_are_excluded_together():
    rng = np.random.default_rng(0)
    rows, test_data = rng.normal(size=(2, 400, 1)) + rng.normal(size=(2, 400, 5))
    rows = mask_cells(rows, 0.1, rng, columns=[1, 2, 3, 4])
    duplicated_rows = np.r_[rows, rows.round(3)]
    model = ParzenConditionalDensity(random_state=0).fit(
        duplicated_rows[:, 1:], duplicated_rows[:, 0]
    )
    lower, upper = model.predict_distribution(test_data[:, 1:]).interval(0.9)
    assert np.mean((lower < test_data[:, 0]) & (test_data[:, 0] < upper)) > 0.85


@pytest.mark.parametrize("factor", [1, 0.01, 1e6])
def test_sample_weight_is_equivalent_to_repeated_rows(factor):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    repeat_counts = np.r_[np.zeros(20, int), np.ones(280, int)]
    repeat_counts[x[:, 0] > 0] *= 4
    weighted = ParzenDensity().fit(x, sample_weight=factor * repeat_counts)
    repeated = ParzenDensity().fit(x.repeat(repeat_counts, axis=0))
    tolerance = 1e-6 if factor == 1 else 0.05
    assert abs(weighted.score(x[20:]) - repeated.score(x[20:])) < tolerance
    mean = np.average(x[:, 0], weights=repeat_counts)
    assert weighted.query([[np.nan] * 2], 0).mean()[0] == pytest.approx(mean, abs=1e-4)
    assert weighted.sample(10_000, random_state=0)[:, 0].mean() == pytest.approx(mean, abs=0.04)
