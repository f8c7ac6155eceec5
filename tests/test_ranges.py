from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skmbm import BayesianNetwork, GibbsImputer, ParzenDensity
from skmbm.distributions import GaussianMixtures, LabelDistribution, NumericDistribution, ValueRange

MIXTURES = GaussianMixtures(
    np.array([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]),
    np.array([[0.0, 0.9, -0.3], [0.2, 1.3, 0.6]]),
    np.array([[0.01, 0.5, 2.0], [0.1, 0.3, 0.05]]),
)


def make_range(lower, upper, bound_tolerance=0.0):
    return ValueRange(np.array([lower, upper], float), np.full(2, bound_tolerance), np.array(0.1))


@pytest.mark.parametrize("bounds", [(0, np.inf), (0, 1), (-np.inf, 0.7)])
def test_censoring_preserves_mean_and_methods_are_consistent(bounds):
    censored = NumericDistribution.from_mixtures(MIXTURES, make_range(*bounds))
    n = 200_000
    draws = censored.rvs((n, 1), random_state=0)
    assert bounds[0] <= draws.min() <= draws.max() <= bounds[1]
    assert_allclose(censored.mean(), NumericDistribution.from_mixtures(MIXTURES).mean())
    assert_allclose(draws.mean(axis=0), censored.mean(), atol=4 * censored.std().max() / n**0.5)
    assert_allclose(draws.std(axis=0), censored.std(), rtol=0.04)
    for y in -1, 0, 0.3, 0.7, 1, 2:
        assert_allclose((draws <= y).mean(axis=0), censored.cdf(y), atol=2 / n**0.5)
    assert_allclose(censored.ppf([[0], [1]])[:, 0], bounds)
    assert_allclose(
        censored.pdf(0.3), (censored.cdf(0.3001) - censored.cdf(0.2999)) / 2e-4, rtol=1e-3
    )
    assert_array_equal(censored.pdf(-1 if bounds[0] == 0 else 1), 0)


def test_confident_prediction_overrides_learned_limit_but_not_declared_limit():
    learned = make_range(0, np.inf, 0.5)
    means = np.full(3, -2.0)
    stds = np.array([0.1, 0.6, 1])
    assert learned.clip_means(means, stds).tolist() == [-2, 0, 0]
    assert (
        learned.apply_declared_limits(np.array([-1, np.nan])).clip_means(means, stds).tolist()
        == [-1] * 3
    )
    unbounded = learned.apply_declared_limits(np.array([-np.inf, np.nan]))
    assert unbounded.clip_means(means, stds).tolist() == [-2] * 3


def test_mean_on_a_soft_limit_leaves_an_interval_with_width():
    mixtures = GaussianMixtures(np.ones((2, 1)), np.array([[-0.5], [0.4]]), np.ones(1))
    ranges = (replace(make_range(0, np.inf, tolerance), soft_margin=0.05) for tolerance in (0.5, 0))
    soft, hard = (NumericDistribution.from_mixtures(mixtures, bounds) for bounds in ranges)
    assert_allclose(soft.mean(), [0, 0.4], atol=1e-12)
    assert soft.ppf(0.95)[0] > 0.3
    assert hard.ppf(0.95)[0] == 0
    assert soft.ppf(0.95)[1] == hard.ppf(0.95)[1]


def test_mean_is_never_rounded_outside_a_limit():
    weights = np.random.default_rng(0).dirichlet(np.ones(7), 200)
    mixtures = GaussianMixtures(weights, np.full(7, -1.0), np.ones(7))
    assert NumericDistribution.from_mixtures(mixtures, make_range(0.1, np.inf)).mean().min() == 0.1


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0.2, 3.7)])
def test_whole_number_distribution_is_that_of_the_rounded_value(bounds):
    value_range = replace(make_range(*bounds), is_integer=True)
    rounded = NumericDistribution.from_mixtures(MIXTURES, value_range)
    draws = rounded.rvs((20_000, 1), random_state=0)
    assert_array_equal(draws, draws.round().clip(*bounds))
    for y in -1, 0, 0.3, 1, 1.9, 3:
        assert_allclose((draws <= y).mean(axis=0), rounded.cdf(y), atol=0.01)
    levels = np.array([[0.05], [0.3], [0.95]])
    quantiles = rounded.ppf(levels)
    assert ((rounded.cdf(quantiles - 1) < levels) & (levels <= rounded.cdf(quantiles))).all()


def test_two_valued_distribution_is_bernoulli():
    actual = NumericDistribution.from_mixtures(MIXTURES, replace(make_range(0, 2), is_binary=True))
    expected = stats.bernoulli(MIXTURES.compute_moments()[0] / 2)
    levels = np.array([[0.05], [0.8], [0.95]])
    assert_allclose(actual.std(), 2 * expected.std())
    assert_allclose(actual.cdf(1), expected.cdf(0))
    assert_array_equal(actual.ppf(levels), 2 * expected.ppf(levels))
    assert_allclose(0.1 * actual.pdf([[0], [2]]), expected.pmf([[0], [1]]))


def test_the_logarithmic_form_is_lognormal():
    actual = NumericDistribution.from_mixtures(
        GaussianMixtures(*np.full((3, 1, 1), 1.0)), logarithmic=True
    )
    expected = stats.lognorm(1, scale=np.e)
    y = np.array([[-1.0], [0], [0.5], [9]])
    for method, arguments in {"mean": (), "var": (), "pdf": [y], "cdf": [y], "ppf": [0.2]}.items():
        assert_allclose(getattr(actual, method)(*arguments), getattr(expected, method)(*arguments))


def test_lazy_label_distribution_matches_eager(monkeypatch):
    monkeypatch.setattr("skmbm._runtime.parallel.MAX_BATCH_CELL_COUNT", 10)
    labels = np.array(list("abcd"))
    probabilities = np.random.default_rng(0).dirichlet(np.ones(4), 9)
    lazy = LabelDistribution(labels, probabilities.__getitem__, 9)
    eager = LabelDistribution(labels, probabilities)
    assert_array_equal(lazy.mode(), eager.mode())
    assert_array_equal(lazy.entropy(), eager.entropy())
    assert_array_equal(lazy.pmf([["a"], ["z"]]), eager.pmf([["a"], ["z"]]))
    assert_array_equal(lazy.rvs((3, 1), random_state=0), eager.rvs((3, 1), random_state=0))
    assert_array_equal(lazy.probabilities, probabilities)


@pytest.mark.parametrize("model_class", [ParzenDensity, BayesianNetwork])
def test_densities_respect_a_recurring_maximum(model_class):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    table = pd.DataFrame({"x": x, "percent": np.minimum(90 + 8 * x + rng.normal(0, 5, 300), 100)})
    table["income"] = np.minimum(rng.lognormal(size=300), 5)
    model = model_class(random_state=0).fit(table)
    assert model.sample(500)[["percent", "income"]].max().tolist() == [100, 5]
    assert (model.query(table[:20], "percent").ppf(0.999) <= 100).all()
    assert (model.score_samples(table) > -20).all()


def test_last_of_unevenly_spaced_recurring_values_is_a_limit():
    table = pd.DataFrame({"week": [0, 2, 4, 6, 11] * 10, "x": np.arange(50) % 7})
    imputer = GibbsImputer(conditional="linear", random_state=0).fit(table)
    assert_array_equal(imputer.bounds_[:, 0], [0, 11])
