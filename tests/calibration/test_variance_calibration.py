"""Variance calibration, on errors with a known distribution."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from skmbm.calibration.variance import VariancePrior, fit_variance_calibration
from skmbm.distributions import NumericDistribution


def test_factors_and_exponents_are_recovered():
    rng = np.random.default_rng(0)
    terms = rng.exponential(size=(2, 20_000))
    log_terms = rng.normal(size=(1, 20_000))
    variances = [3.0, 0.5] @ terms * np.exp(0.6 * log_terms[0])
    errors = rng.normal(0, np.sqrt(variances))
    prior = VariancePrior(np.ones(2), np.ones(3))
    calibration = fit_variance_calibration(errors, terms, prior, log_terms=log_terms)
    assert_allclose(calibration.factors, [3.0, 0.5], rtol=0.1)
    assert_allclose(calibration.exponents, [0.6], atol=0.03)
    assert_allclose(calibration.predict_variances(terms, log_terms), variances, rtol=0.2)


def test_a_sparse_term_without_rows_gets_the_pooled_factor():
    rng = np.random.default_rng(0)
    columns = np.arange(4000) % 4
    terms = csr_array((np.ones(4000), (columns, np.arange(4000))), shape=(5, 4000))
    prior = VariancePrior(np.ones(5), np.vstack([np.ones(5), 0.15 * np.eye(5)]))
    calibration = fit_variance_calibration(rng.normal(0, 2, 4000), terms, prior)
    assert_allclose(calibration.factors, 4, rtol=0.12)


def test_heavy_tailed_errors_get_nominal_coverage():
    errors = 5 * np.random.default_rng(0).standard_t(3, 5000)
    terms = np.ones((1, 5000))
    prior = VariancePrior(np.ones(1), np.ones(1), 5, (0.4, 1.0, 3.0), (3, 10, 1), 0.2)
    calibration = fit_variance_calibration(errors, terms, prior)
    mixtures = calibration.build_mixtures(np.zeros(5000), calibration.predict_variances(terms))
    distances = np.abs(NumericDistribution.from_mixtures(mixtures).cdf(errors) - 0.5)
    assert_allclose([np.mean(distances < p / 2) for p in (0.5, 0.9)], [0.5, 0.9], atol=0.025)


def test_exact_predictions_keep_a_positive_variance():
    terms = np.ones((1, 3000))
    prior = VariancePrior(np.ones(1), np.ones(1), 5, (1.0, 3.0), (10, 1), 0.2)
    calibration = fit_variance_calibration(np.zeros(3000), terms, prior)
    assert 0 < calibration.predict_variances(terms)[0] < 1e-6
