"""The gate and the variance calibration of a grouped numeric column."""

import numpy as np
import pytest

from skmbm.distributions import NumericDistribution
from skmbm.groups.stacking import ExpertPredictions, NumericStack, ValidationCells


def simulate_experts(cell_count, seed, regression_std=0.3, stated_std=0.3, sensitivity=0.0):
    """Return two experts with independent errors, and the true values."""
    rng = np.random.default_rng(seed)
    y_true, volatility, regression_errors, row_errors = rng.normal(size=(4, cell_count))
    regression_errors *= regression_std * np.exp(sensitivity * volatility / 2)
    variances = np.tile([[stated_std**2], [1.0]], cell_count)
    means = y_true + np.array([regression_errors, row_errors])
    return ValidationCells(ExpertPredictions(means, variances, volatility), y_true)


def fit_stack(cells):
    return NumericStack.fit(cells, simulate_experts(0, 0))


@pytest.mark.parametrize(
    "options",
    [{}, {"stated_std": 0.15}, {"stated_std": 0.5}, {"regression_std": 1, "stated_std": 1}],
)
def test_stack_is_accurate_and_calibrated(options):
    stack = fit_stack(simulate_experts(400, 0, **options))
    experts, y_true = simulate_experts(4000, 1, **options)
    means, variances = stack.predict_moments(experts)
    mean_squared_error = np.mean((means - y_true) ** 2)
    assert mean_squared_error < ((experts.means - y_true) ** 2).mean(axis=1).min()
    mixtures = stack.predict_mixtures(experts, experts.build_row_normals())
    distribution = NumericDistribution.from_mixtures(mixtures)
    np.testing.assert_allclose(distribution.var(), variances)
    lower, upper = distribution.interval(0.9)
    assert 0.86 < np.mean((lower < y_true) & (y_true < upper)) < 0.94


def test_volatility_changes_the_variance_and_not_the_mean():
    cells = simulate_experts(400, 0, sensitivity=1.0)
    experts = cells.experts
    stack = fit_stack(cells)
    assert stack.calibration.exponents[0] == pytest.approx(1, abs=0.3)
    means, variances = stack.predict_moments(experts)
    new_means, new_variances = stack.predict_moments(
        experts._replace(volatility=experts.volatility + 1)
    )
    np.testing.assert_allclose(new_means, means, atol=1e-12)
    assert (new_variances > variances).all()


def test_simulated_runs_calibrate_the_middle_of_runs():
    """Innovations have heavy tails, so an isolated error is small for its variance."""
    rng = np.random.default_rng(0)

    def simulate_cells(lengths):
        innovations = rng.standard_t(2.5, (len(lengths), 16))
        errors = (innovations * (np.arange(16) < lengths[:, None])).sum(axis=1)
        variances = np.tile(1.0 * lengths, (2, 1))
        experts = ExpertPredictions(np.tile(errors, (2, 1)), variances, np.zeros(len(lengths)))
        return ValidationCells(experts, np.zeros(len(lengths)))

    stack = NumericStack.fit(simulate_cells(np.ones(100)), simulate_cells(rng.choice([1, 16], 800)))
    experts = simulate_cells(np.full(2000, 16)).experts
    mixtures = stack.predict_mixtures(experts, experts.build_row_normals())
    lower, upper = NumericDistribution.from_mixtures(mixtures).interval(0.9)
    assert 0.85 < np.mean((lower < 0) & (upper > 0)) < 0.95


def test_distant_group_follows_the_regression():
    stack = fit_stack(simulate_experts(400, 0, regression_std=1, stated_std=1))
    experts = ExpertPredictions(np.array([[50.0], [0.0]]), np.ones((2, 1)), np.zeros(1))
    assert stack.predict_moments(experts)[0][0] == pytest.approx(50, abs=0.1)


def test_stack_without_holdout_cells_is_its_prior():
    stack = fit_stack(simulate_experts(0, 0))
    np.testing.assert_allclose(stack.calibration.factors, 1)
    assert np.isfinite(stack.predict_moments(simulate_experts(5, 1)[0])).all()
