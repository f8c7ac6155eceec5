"""Ratios of inputs, the target's log scale, and the strata of draws."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm.prediction.log_scale import TargetLogScale
from skmbm.prediction.marginalization import select_strata
from skmbm.prediction.ratios import RatioFeatures


def test_ratio_of_positive_inputs_removes_their_common_size():
    log_size, log_ratio, noise = np.random.default_rng(0).normal(size=(3, 1000))
    X = np.c_[np.exp(log_size), noise, np.exp(log_size + 0.1 * log_ratio), np.full(1000, np.nan)]
    X_missing = np.where(
        (np.arange(1000) % 3 == 0)[:, None] & [True, False, False, False], np.nan, X
    )
    ratios = RatioFeatures.fit(X_missing, X_missing, np.zeros(4))
    assert_array_equal(ratios.pairs, [[0], [2]])
    actual = ratios.transform(X, X)[:, 0]
    assert np.corrcoef(actual, log_ratio)[0, 1] < -0.95
    assert actual.std() == pytest.approx(1, abs=0.15)


def test_anticorrelated_inputs_are_added_and_copies_are_skipped():
    x, noise = np.random.default_rng(0).normal(size=(2, 500))
    X = np.c_[x, -0.95 * x + 0.3 * noise]
    actual = RatioFeatures.fit(X, X, np.zeros(2)).transform(X, X)[:, 0]
    assert np.corrcoef(actual, noise)[0, 1] > 0.95
    copies = np.c_[x, 2 * x]
    assert not RatioFeatures.fit(copies, copies, np.zeros(2)).pairs.size


def test_log_scale_is_chosen_only_for_multiplicative_noise():
    signal, noise = np.random.default_rng(0).normal(size=(2, 2000))
    means = np.exp(0.6 * signal)
    weights = np.ones(2000)
    assert TargetLogScale.fit(means + 0.2 * noise, means, weights) is None
    y = means * np.exp(0.2 * noise)
    log_scale = TargetLogScale.fit(y, means, weights)
    assert log_scale.origin == pytest.approx(0, abs=0.15)
    assert_allclose(log_scale.origin + log_scale.compute_offsets(log_scale.transform(y)), y)


def test_strata_are_unbiased_and_keep_the_precision_of_all_draws():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4000, 32))
    selected = np.take_along_axis(values, select_strata(values, rng.random((4000, 1)), 6), axis=1)
    assert selected.mean(axis=1).var() < 1.25 / 32  # Six independent draws have 1 / 6.
    assert np.exp(selected).mean() == pytest.approx(np.exp(values).mean(), rel=0.02)
