import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.linear_model import Ridge

from skmbm.numerics.linear import NormalEquations, invert_regularized, solve_ridge
from skmbm.numerics.optimize import Adam, find_posterior_mode, maximize_newton
from skmbm.numerics.splines import build_linear_spline_basis
from skmbm.numerics.statistics import (
    compute_effective_sample_size,
    compute_normal_scores,
    estimate_variance_ratio,
    fit_mixture_weights,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("target_shape", [(50,), (50, 3)])
def test_ridge_matches_scikit_learn(rng, target_shape):
    design = rng.normal(size=(50, 4))
    targets = rng.normal(size=target_shape)
    weights = rng.random(50)
    expected = Ridge(2.0, fit_intercept=False).fit(design, targets, weights).coef_.T
    np.testing.assert_allclose(solve_ridge(design, targets, 2.0, weights), expected, rtol=1e-8)


def test_ridge_accepts_collinear_and_empty_designs(rng):
    x = rng.normal(size=(30, 1))
    assert solve_ridge(np.hstack([x, x]), 2 * x[:, 0], 0.0) == pytest.approx([1, 1], abs=1e-3)
    assert solve_ridge(x[:, :0], x[:, 0], 1.0).shape == (0,)


def test_sampled_coefficients_have_the_posterior_covariance(rng):
    equations = NormalEquations.from_design(rng.normal(size=(8, 2)), rng.normal(size=8))
    draws = np.array([equations.sample(1.0, rng) for _ in range(4000)])
    expected = np.linalg.inv(equations.gram + np.eye(2))
    np.testing.assert_allclose(invert_regularized(equations.gram, 1.0), expected)
    np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.02)
    np.testing.assert_allclose(draws.mean(axis=0), equations.solve(1.0), atol=0.03)


def test_evidence_recovers_the_prior_precision_of_each_group(rng):
    groups = np.repeat([0, 1], 60)
    design = rng.normal(size=(600, 120))
    targets = design @ (rng.normal(size=120) * np.array([1.0, 0.1])[groups]) + rng.normal(size=600)
    precisions = NormalEquations.from_design(design, targets).estimate_precisions(groups)
    assert precisions[[0, -1]] == pytest.approx([1, 100], rel=0.5)


@pytest.mark.parametrize("upper_bound", [np.inf, 0.4])
def test_newton_finds_the_mode_of_a_poisson_regression(rng, upper_bound):
    design = np.c_[np.ones(200), rng.normal(size=200)]
    y = rng.poisson(np.exp(design @ [1.0, 0.3]))

    def evaluate(point):
        rates = np.exp(design @ point)
        derivatives = (y - rates) @ design, design.T * rates @ design
        return y @ np.log(rates) - rates.sum(), lambda: derivatives

    actual, _ = maximize_newton(evaluate, np.full(2, -4.0), 50, 1e-9, 2.0, (-9.0, upper_bound))
    bounds = optimize.Bounds(-9.0, upper_bound)
    expected = optimize.minimize(lambda point: -evaluate(point)[0], np.zeros(2), bounds=bounds).x
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("root", [np.array([0.5, 2.0]), np.array([[1, 1], [0.5, 0], [0, 0.5]])])
def test_posterior_mode_matches_the_conjugate_formula(root):
    observation = np.array([3.0, -2.0])
    covariance = np.diag(root**2) if root.ndim == 1 else root.T @ root
    expected = 1 + covariance @ np.linalg.solve(covariance + np.eye(2), observation - 1)

    def compute_loss(point):
        return ((point - observation) ** 2).sum() / 2, point - observation

    actual = find_posterior_mode(compute_loss, np.ones(2), root, tol=1e-12)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_adam_moments_are_unbiased_from_the_first_step():
    optimizer = Adam(np.zeros(2, np.float32), (0.9, 0.99))
    for _ in range(3):
        optimizer.update(np.array([2.0, -3.0], np.float32))
        np.testing.assert_allclose(optimizer.mean, [2, -3], rtol=1e-6)
        np.testing.assert_allclose(optimizer.mean_square, [4, 9], rtol=1e-6)


def test_spline_coefficients_are_the_slopes_between_knots(rng):
    knots = np.array([-1.0, 0.0, 2.0])
    heights = np.array([0.0, 3.0, 1.0])
    values = 2 * rng.normal(size=20)
    basis = build_linear_spline_basis(values, knots[:-1], knots[1:])
    actual = basis @ (np.diff(heights) / np.diff(knots))
    np.testing.assert_allclose(actual, np.interp(values, knots, heights), atol=1e-12)


def test_effective_sample_size_ignores_the_unit_of_the_weights():
    assert compute_effective_sample_size(1e200 * np.array([1.0, 1, 2])) == pytest.approx(16 / 6)
    assert compute_effective_sample_size(np.zeros(3)) == 0


def test_normal_scores_use_mid_ranks(rng):
    values = rng.integers(5, size=40)
    expected = stats.norm.ppf((stats.rankdata(values) - 0.5) / 40)
    np.testing.assert_allclose(compute_normal_scores(values), expected)


def test_em_recovers_mixture_weights(rng):
    values = rng.normal(4.0 * (rng.random(4000) < 0.3))
    log_densities = stats.norm.logpdf(values, [[0], [4]])
    actual = fit_mixture_weights(log_densities, np.ones(2), np.ones(4000))
    assert actual == pytest.approx([0.7, 0.3], abs=0.02)


def test_anova_recovers_the_variance_ratio(rng):
    codes = rng.integers(500, size=4000)
    values = 2 * rng.normal(size=500)[codes] + rng.normal(size=4000)
    assert estimate_variance_ratio(codes, values) == pytest.approx(4, rel=0.2)


def test_newton_continues_after_a_step_that_overshoots():
    # The information is about half the curvature, so the first step gains almost nothing.
    def evaluate(point):
        return -(point[0] ** 2), lambda: (-2 * point, np.array([[1.0001 if point[0] > 0 else 2.0]]))

    _, value = maximize_newton(evaluate, np.ones(1), 10, 0.01)
    assert value > -0.01
