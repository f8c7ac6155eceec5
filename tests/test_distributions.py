import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from skmbm.distributions import (
    GaussianMixtures,
    LabelDistribution,
    NumericDistribution,
    blend_mixtures,
    kernels,
)


def make_random_mixtures(n_rows=7, n_components=40, logit_std=8.0, seed=0):
    rng = np.random.default_rng(seed)
    shape = n_rows, n_components
    weights = special.softmax(logit_std * rng.normal(size=shape), axis=1)
    weights[:, 1::5] = 0
    weights /= weights.sum(axis=1, keepdims=True)
    return GaussianMixtures(weights, 3 * rng.normal(size=shape), rng.uniform(0.1, 2, shape))


def compute_reference(method_name, mixtures, y):
    weights, means, scales = mixtures
    return (weights * getattr(stats.norm(means, scales), method_name)(y[..., None])).sum(axis=-1)


class RecordingComponentSource:
    def __init__(self, mixtures):
        self.mixtures = mixtures
        self.requested_slices = []

    def __call__(self, rows):
        self.requested_slices.append(rows)
        return GaussianMixtures(*(array[rows] for array in self.mixtures))


@pytest.mark.parametrize("n_rows", [0, 1, 3])
@pytest.mark.parametrize("shape", [(), (1,), (4, 1), (2, 4, 1), (0, 1)])
def test_single_component_matches_scipy_normal(n_rows, shape):
    means = np.arange(n_rows) - 5.0
    scales = np.arange(n_rows) + 0.5
    distribution = NumericDistribution.from_mixtures(
        GaussianMixtures(np.ones((n_rows, 1)), means[:, None], scales[:, None])
    )
    scipy_distribution = stats.norm(means, scales)
    argument = np.random.default_rng(0).random(shape)
    assert len(distribution) == n_rows
    for method_name in ["mean", "std", "var", "median"]:
        assert_allclose(
            getattr(distribution, method_name)(), getattr(scipy_distribution, method_name)()
        )
    for method_name in ["logpdf", "pdf", "cdf", "ppf", "interval"]:
        actual = getattr(distribution, method_name)(argument)
        expected = getattr(scipy_distribution, method_name)(argument)
        assert np.shape(actual) == np.shape(expected)
        assert_allclose(actual, expected, rtol=1e-9)


def test_single_row_accepts_1d_grid():
    mixtures = make_random_mixtures(n_rows=1)
    grid = np.linspace(-5, 5, 11)
    distribution = NumericDistribution.from_mixtures(mixtures)
    assert_allclose(distribution.pdf(grid), compute_reference("pdf", mixtures, grid))
    assert distribution.rvs(5).shape == distribution.interval(np.full(5, 0.9))[0].shape == (5,)


def test_density_and_probability_keep_relative_accuracy_in_the_tails():
    mixtures = make_random_mixtures(logit_std=30)
    y = np.linspace(-25, 25, 41)[:, None]
    distribution = NumericDistribution.from_mixtures(mixtures)
    assert_allclose(
        distribution.pdf(y), compute_reference("pdf", mixtures, y), rtol=1e-8, atol=1e-300
    )
    assert_allclose(
        distribution.cdf(y), compute_reference("cdf", mixtures, y), rtol=1e-8, atol=1e-300
    )


def test_log_density_is_finite_in_extreme_tails():
    mixtures = make_random_mixtures(logit_std=30)
    y = np.array([[-1e12], [300.0], [1e6]])
    terms = stats.norm.logpdf(y[..., None], mixtures.means, mixtures.scales)
    with np.errstate(divide="ignore"):
        expected = special.logsumexp(terms + np.log(mixtures.weights), axis=-1)
    assert np.isfinite(expected).all()
    assert_allclose(NumericDistribution.from_mixtures(mixtures).logpdf(y), expected, rtol=1e-10)


def test_moments_and_probabilities_match_quadrature():
    distribution = NumericDistribution.from_mixtures(make_random_mixtures())
    grid = np.linspace(-30, 30, 6001)
    y = grid[:, None]
    density = distribution.pdf(grid[:, None])
    mean = integrate.simpson(y * density, x=grid, axis=0)
    assert_allclose(integrate.simpson(density, x=grid, axis=0), 1)
    assert_allclose(distribution.mean(), mean)
    assert_allclose(distribution.var(), integrate.simpson((y - mean) ** 2 * density, x=y, axis=0))
    expected_cdf = integrate.simpson(density[:3001], x=grid[:3001], axis=0)
    assert_allclose(distribution.cdf(0), expected_cdf, atol=1e-6)


@pytest.mark.parametrize("scale_factor", [1e-4, 1e-2, 1, 100])
@pytest.mark.parametrize("logit_std", [0, 3, 30])
def test_quantiles_invert_the_probabilities_in_both_tails(scale_factor, logit_std):
    mixtures = make_random_mixtures(n_rows=200, logit_std=logit_std)
    mixtures = mixtures._replace(scales=scale_factor * mixtures.scales**3)
    distribution = NumericDistribution.from_mixtures(mixtures)
    q = np.array([[2.0**-50], [2.0**-20], [1 / 32], [0.3], [0.5]])
    assert_allclose(compute_reference("cdf", mixtures, distribution.ppf(q)) / q, 1, rtol=1e-6)
    assert_allclose(compute_reference("sf", mixtures, distribution.ppf(1 - q)) / q, 1, rtol=1e-6)


def test_large_offset_preserves_accuracy():
    mixtures = make_random_mixtures()
    unshifted = NumericDistribution.from_mixtures(mixtures)
    shifted = NumericDistribution.from_mixtures(mixtures._replace(means=mixtures.means + 1e9))
    assert_allclose(shifted.std(), unshifted.std(), rtol=1e-5)
    assert_allclose(np.subtract(shifted.interval(0.9), 1e9), unshifted.interval(0.9), atol=1e-5)


def test_special_arguments_follow_scipy():
    distribution = NumericDistribution.from_mixtures(make_random_mixtures(n_rows=1))
    normal = stats.norm()
    y = [-np.inf, np.inf, np.nan]
    q = [0, 1, -0.1, 1.1, np.nan]
    assert_array_equal(distribution.cdf(y), normal.cdf(y))
    assert_array_equal(distribution.logpdf(y), normal.logpdf(y))
    assert_array_equal(distribution.ppf(q), normal.ppf(q))
    assert_array_equal(distribution.interval(1), [[-np.inf], [np.inf]])


def test_invalid_arguments_raise_descriptive_errors():
    distribution = NumericDistribution.from_mixtures(make_random_mixtures())
    with pytest.raises(ValueError, match="level must be between 0 and 1"):
        distribution.interval(95)
    for call in [distribution.pdf, distribution.interval]:
        with pytest.raises(ValueError, match=r"Shape \(3,\) does not broadcast against 7 rows"):
            call(np.zeros(3))
    with pytest.raises(ValueError, match=r"use shape \(n, 1\)"):
        distribution.rvs(100)


def test_draws_follow_the_distribution():
    mixtures = make_random_mixtures(logit_std=1)
    draws = NumericDistribution.from_mixtures(mixtures).rvs((3000, 1), np.random.default_rng(0))
    assert draws.shape == (3000, 7)
    for uniform in compute_reference("cdf", mixtures, draws).T:
        assert stats.kstest(uniform, "uniform").pvalue > 1e-3


def test_results_are_invariant_to_batching_and_pickling():
    mixtures = make_random_mixtures(n_rows=50, n_components=2000)
    eager = NumericDistribution.from_mixtures(mixtures)
    source = RecordingComponentSource(mixtures)
    lazy = NumericDistribution(source, 50, 23)
    y = np.linspace(-3, 3, 50)
    assert not source.requested_slices
    for other in [lazy, pickle.loads(pickle.dumps(lazy)), pickle.loads(pickle.dumps(eager))]:
        assert_array_equal(other.std(), eager.std())
        assert_array_equal(other.logpdf(y), eager.logpdf(y))
        assert_array_equal(other.interval(0.9), eager.interval(0.9))
        assert_array_equal(other.rvs(random_state=0), eager.rvs(random_state=0))
    assert source.requested_slices == 4 * [slice(0, 23), slice(23, 46), slice(46, 50)]


def test_a_single_block_is_computed_once():
    source = RecordingComponentSource(make_random_mixtures())
    distribution = NumericDistribution(source, 7, 100)
    distribution.mean(), distribution.cdf(0)
    assert source.requested_slices == [slice(0, 7)]


def test_float32_and_shared_parameters_use_the_same_kernel():
    weights, means, _ = (np.asfortranarray(a, np.float32) for a in make_random_mixtures())
    weights.flags.writeable = False
    mixtures = GaussianMixtures(weights, means[0], np.float32(0.5))
    distribution = NumericDistribution.from_mixtures(mixtures)
    y = np.linspace(-2, 2, 7)
    assert_allclose(distribution.cdf(y), compute_reference("cdf", mixtures, y), rtol=1e-6)
    assert_array_equal(distribution.cdf(np.inf), 1)
    assert len(kernels.compute_cdf.signatures) == 1


@pytest.mark.parametrize("weight", [0.0, 0.3, np.linspace(0, 1, 7)])
def test_blended_density_is_weighted_sum(weight):
    first = make_random_mixtures()
    second = make_random_mixtures(n_components=3, seed=1)._replace(scales=np.full((7, 1), 0.7))
    blended = blend_mixtures([(weight, first), (1 - weight, second)])
    y = np.linspace(-2, 2, 7)
    expected = weight * compute_reference("pdf", first, y) + (1 - weight) * compute_reference(
        "pdf", second, y
    )
    assert_allclose(NumericDistribution.from_mixtures(blended).pdf(y), expected)


LABEL_DISTRIBUTION = LabelDistribution(
    np.array(["a", "b", "c"]), np.array([[0.2, 0.8, 0], [0, 0.25, 0.75]])
)


def test_label_probabilities():
    assert len(LABEL_DISTRIBUTION) == 2
    assert_array_equal(LABEL_DISTRIBUTION.mode(), ["b", "c"])
    assert_array_equal(LABEL_DISTRIBUTION.pmf("b"), [0.8, 0.25])
    assert_array_equal(LABEL_DISTRIBUTION.pmf(["a", "c"]), [0.2, 0.75])
    assert_array_equal(
        LABEL_DISTRIBUTION.pmf([["a"], ["unseen"], [None]]), [[0.2, 0], [0, 0], [0, 0]]
    )
    assert_allclose(LABEL_DISTRIBUTION.logpmf("c"), [-np.inf, np.log(0.75)])
    assert_allclose(
        LABEL_DISTRIBUTION.entropy(), stats.entropy(LABEL_DISTRIBUTION.probabilities, axis=1)
    )


@pytest.mark.parametrize(
    ("labels", "y"),
    [
        (np.array([1, 2]), 2.0),
        (np.array([False, True]), True),
        (np.array([1, "b"], object), "b"),
        (np.array(["2020-01-01", "2021-01-01"], "M8[ns]"), np.datetime64("2021-01-01")),
    ],
)
def test_labels_match_by_value(labels, y):
    assert_array_equal(LabelDistribution(labels, np.array([[0.3, 0.7]])).pmf(y), [0.7])


def test_label_sample_frequencies_match_probabilities():
    n = 4000
    p = LABEL_DISTRIBUTION.probabilities
    frequencies = (
        LABEL_DISTRIBUTION.rvs((n, 1), random_state=0)[..., None] == LABEL_DISTRIBUTION.labels
    ).mean(axis=0)
    assert np.all(np.abs(frequencies - p) <= 4 * np.sqrt(p * (1 - p) / n))
    assert LABEL_DISTRIBUTION.rvs().shape == (2,)
