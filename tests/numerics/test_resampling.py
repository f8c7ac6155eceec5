"""Normalization of log weights, and systematic resampling."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

from skmbm.numerics.resampling import (
    compute_log_mean_exp,
    count_systematic_samples,
    normalize_log_weights,
    sample_ancestors,
)


def test_log_weights_match_scipy_and_zero_weights_become_uniform():
    log_weights = np.array([[-1000.0, -1001.0, -np.inf], [-np.inf] * 3])
    weights, log_totals = normalize_log_weights(log_weights)
    assert_allclose(weights, [softmax(log_weights[0]), [1 / 3] * 3])
    assert_allclose(log_totals, [logsumexp(log_weights[0]), -np.inf])
    assert_allclose(compute_log_mean_exp(log_weights[0]), logsumexp(log_weights[0], b=1 / 3))


def test_systematic_counts_are_rounded_and_unbiased():
    weights = np.array([0.0, 3.0, 0.5, 0.0, 6.5])
    offsets = (np.arange(1000)[:, None] + 0.5) / 1000
    counts = count_systematic_samples(weights, 7, offsets)
    assert_array_equal(counts.sum(axis=1), 7)
    assert np.abs(counts - 0.7 * weights).max() < 1
    assert_allclose(counts.mean(axis=0), 0.7 * weights, atol=1e-3)


def test_ancestors_are_indices_within_each_row():
    log_weights = np.array([[0.0, -np.inf, 0.0], [-np.inf, 0.0, np.log(3)]])
    assert_array_equal(sample_ancestors(log_weights, 4, 0.5), [[0, 0, 2, 2], [1, 2, 2, 2]])
    assert sample_ancestors(log_weights[:0], 4, 0.5).shape == (0, 4)
