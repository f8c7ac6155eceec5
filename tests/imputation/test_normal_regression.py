"""The skewness and the shrinkage of a normal regression."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from skmbm.imputation.conditionals.normal_regression import NormalRegression, draw_normal_parameters
from skmbm.imputation.conditionals.skewness import sample_power_transform


@pytest.mark.parametrize("is_additive", [True, False])
def test_skewed_regression_recovers_a_shifted_lognormal(is_additive):
    rng = np.random.default_rng(0)
    z, scores = rng.normal(size=(2, 2000))
    values = z + np.exp(scores / 2) - 1 if is_additive else np.expm1((z + scores) / 3)
    regression = NormalRegression.sample_skewed_posterior(z[None], values, np.ones(2000), rng)
    assert regression.offset_slopes.any() == is_additive
    assert np.median(np.abs(regression.compute_scores(z[None], values) - scores)) < 0.1
    assert_allclose(
        regression.compute_scores(z[None], regression.compute_values(z[None], scores)), scores
    )


@pytest.mark.parametrize("distribution", [stats.gamma(2), stats.lognorm(0.8), stats.norm()])
@pytest.mark.parametrize("sign", [1, -1])
def test_power_transform_recovers_the_tail(distribution, sign):
    rng = np.random.default_rng(0)
    sample = distribution.rvs(20_000, random_state=rng)
    values = sign * (sample - distribution.mean()) / distribution.std()
    inputs = np.empty((0, len(values)))
    regression = NormalRegression.sample_skewed_posterior(inputs, values, np.ones(20_000), rng)
    expected = (distribution.ppf(stats.norm.cdf(3)) - distribution.mean()) / distribution.std()
    # The standard error is about 2.5%. A shifted lognormal alone fails for the gamma.
    actual = sign * regression.compute_values(inputs[:, :1], sign * 3.0)
    assert_allclose(actual, expected, rtol=0.1)


def test_power_transform_reports_the_profile_likelihood():
    rng = np.random.default_rng(0)
    z, noise = rng.normal(size=(2, 300))
    values = np.expm1((z + noise) / 3)
    transform, actual = sample_power_transform(z[None], values, np.ones(300), rng)
    squares = np.linalg.lstsq(np.c_[np.ones(300), z], transform.apply(values))[1][0]
    log_jacobian = (transform.power - 1) * np.log1p(transform.skew * values).sum()
    assert actual == pytest.approx(log_jacobian - 150 * np.log(squares) - 1, abs=1)


def draw_wide_slopes(is_shrinkable):
    """Return inputs, and 200 draws of their slopes, of which only the first is not 0."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(20, 100))
    target = inputs[0] + rng.normal(size=100)
    arguments = inputs, target, np.ones(100), rng, is_shrinkable
    return inputs, np.array([draw_normal_parameters(*arguments)[0][1:] for _ in range(200)])


def test_shrinkage_removes_noise_and_keeps_significant_and_declared_slopes():
    inputs, flat = draw_wide_slopes(None)
    _, shrunken = draw_wide_slopes(np.arange(20) != 1)
    assert np.mean(shrunken[:, 2:] ** 2) < 0.7 * np.mean(flat[:, 2:] ** 2)
    assert_allclose(shrunken[:, :2].mean(axis=0), flat[:, :2].mean(axis=0), atol=0.035)
    assert_allclose(shrunken[:, :2].std(axis=0), flat[:, :2].std(axis=0), rtol=0.2)
    covariances = np.cov(inputs)[:2]
    assert_allclose(*(covariances @ x.mean(axis=0) for x in (shrunken, flat)), atol=0.035)


def test_shrinkage_subtracts_its_noise_from_the_residual_variance():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(20, 100))
    arguments = inputs, rng.normal(size=100), np.ones(100), rng
    flat, shrunken = (
        np.mean([draw_normal_parameters(*arguments, mask)[1] ** 2 for _ in range(300)])
        for mask in (None, np.ones(20, bool))
    )
    # About half the noise of 18 slopes remains, on 80 degrees of freedom.
    assert flat / shrunken == pytest.approx(1 + 9 / 80, abs=0.06)
