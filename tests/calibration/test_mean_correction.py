"""Mean calibration removes the bias of totals."""

import numpy as np
import pytest

from skmbm.calibration.mean import fit_mean_calibration


def test_correction_restores_the_total_and_the_subgroup_totals():
    rng = np.random.default_rng(0)
    features = rng.choice([-1.0, 1.0], size=(20000, 2))
    true_means = np.exp(rng.normal(size=20000) / 2)
    y = rng.exponential(true_means)
    means = true_means * (0.8 + 0.1 * features[:, 1])
    correction = fit_mean_calibration(y, means, means, features=features)
    calibrated = means + correction.compute_shifts(means, means, features)
    assert calibrated.sum() == pytest.approx(y.sum(), rel=1e-3)
    in_subgroup = features[:, 1] > 0
    assert calibrated[in_subgroup].sum() == pytest.approx(y[in_subgroup].sum(), rel=0.03)


def test_intercept_cancels_the_bias_of_clipping():
    x = np.random.default_rng(0).normal(size=2000)
    y = np.maximum(x - 1, 0)
    means = np.polyval(np.polyfit(x, y, 1), x)
    assert np.maximum(means, 0).sum() > 1.3 * y.sum()
    shifts = fit_mean_calibration(y, means, 1.0, intercept_only=True).compute_shifts(means, 1.0)
    assert np.ptp(shifts) == 0
    assert np.maximum(means + shifts, 0).sum() == pytest.approx(y.sum(), rel=1e-3)


def test_prior_shrinkage_narrows_weak_predictions_and_keeps_the_total():
    rng = np.random.default_rng(0)
    y_true = rng.exponential(size=200) - 1
    means = 0.3 * (rng.exponential(size=200) - 1)
    plain, shrunk = (
        means + fit_mean_calibration(y_true, means, 1.0, prior_shrinkage=s).compute_shifts(means, 1)
        for s in (0, 0.8)
    )
    assert shrunk.std() < 0.7 * plain.std()
    assert shrunk.mean() == pytest.approx(y_true.mean(), abs=0.01)
