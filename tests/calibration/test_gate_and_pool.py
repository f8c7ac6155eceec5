"""The softmax gate and the log-linear pool recover known weights."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from scipy.special import softmax

from skmbm.calibration.stacking import (
    Gate,
    GateLoss,
    GatePrior,
    ValidationResults,
    fit_log_linear_pool,
    fit_softmax_gate,
    fit_stacking_weights,
    predict_log_linear_pool,
)

NUMERIC_MASK = np.array([True, True, True, False])
PRIOR = GatePrior(Gate(np.zeros((3, 4)), np.full(4, 0.45)), 0.6, 0.1, 0.45)


def make_validation_results(n_cells=400):
    """Return results in which expert i is best in column i."""
    rng = np.random.default_rng(0)
    columns = rng.integers(4, size=n_cells)
    errors = rng.normal(size=(3, n_cells)) * np.where(columns == np.arange(3)[:, None], 0.1, 1)
    outcomes = np.where(columns == 3, rng.random((3, n_cells)), errors)
    return ValidationResults(columns, outcomes, rng.normal(size=(3, n_cells)))


def test_gate_gradient_matches_finite_differences():
    rng = np.random.default_rng(1)
    loss = GateLoss(make_validation_results(), PRIOR.mean, NUMERIC_MASK, 2 * rng.random(400))
    offsets = rng.normal(size=sum(loss.block_sizes)) / 2
    expected = approx_fprime(offsets, lambda point: loss(point)[0], 1e-7)
    assert_allclose(loss(offsets)[1], expected, atol=1e-3)


def test_gate_selects_the_best_expert_per_column():
    gate = fit_softmax_gate(make_validation_results(), PRIOR, NUMERIC_MASK)
    assert softmax(gate.biases, axis=0).diagonal().min() > 0.8


def test_gate_sample_weights_equal_repeated_cells():
    results = make_validation_results()
    counts = np.random.default_rng(1).integers(3, size=400)
    repeated = ValidationResults(*(np.repeat(field, counts, axis=-1) for field in results))
    actual = fit_softmax_gate(results, PRIOR, NUMERIC_MASK, counts)
    assert_allclose(
        actual.biases, fit_softmax_gate(repeated, PRIOR, NUMERIC_MASK).biases, atol=1e-6
    )


def test_stacking_weights_are_inverse_variances_or_the_prior_without_rows():
    errors = np.random.default_rng(0).normal(size=(3, 5000)) * [[1], [2], [2]]
    prior_weights = np.array([0.2, 0.3, 0.5])
    expected = np.array([4, 1, 1]) / 6
    assert_allclose(fit_stacking_weights(errors, prior_weights, 1.0), expected, atol=0.02)
    assert_allclose(fit_stacking_weights(errors[:, :0], prior_weights, 1.0), prior_weights)


def test_log_linear_pool_recovers_coefficients_within_its_constraints():
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(3, 4000, 4))
    expected = np.array([1.2, 0.4, -0.5])
    intercepts = np.arange(4) / 2
    probabilities = predict_log_linear_pool(terms, expected, intercepts)
    y = rng.multinomial(1, probabilities).argmax(axis=1)
    arguments = terms, y, np.full(3, 0.1), 1.0
    assert_allclose(fit_log_linear_pool(*arguments, intercepts=intercepts), expected, atol=0.07)
    assert_allclose(fit_log_linear_pool(*arguments, lower_bound=0)[2], 0, atol=1e-12)
    assert_allclose(fit_log_linear_pool(*arguments, sum_prior_std=1e-3).sum(), 0.3, atol=0.01)
    assert_allclose(fit_log_linear_pool(*arguments, sample_weight=np.zeros(4000)), 0.1)
