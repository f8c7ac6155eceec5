"""Scores of imputed cells, completed tables and predictive distributions. Lower is better."""

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

INTERVAL_LEVEL = 0.9
CRPS_LEVELS = np.linspace(0.05, 0.95, 19)[:, None]


def average_masked(values, mask):
    """Return the mean of the frame `values` where the frame `mask` is true, or NaN if nowhere."""
    selected = values.to_numpy(float)[mask[values.columns].to_numpy(bool)]
    return selected.mean() if selected.size else np.nan


def score_imputed_cells(X_true, X_imputed, mask, std=None):
    """Return the RMSE in units of `std` and the label error rate, over the cells in `mask`."""
    numeric = X_true.select_dtypes("number")
    labels = X_true.drop(columns=numeric.columns)
    std = numeric.std() if std is None else std
    errors = (X_imputed[numeric.columns].astype(float) - numeric) / std
    is_wrong = X_imputed[labels.columns].astype(str) != labels.astype(str)
    return {
        "rmse": np.sqrt(average_masked(errors**2, mask)),
        "error_rate": average_masked(is_wrong, mask),
    }


def score_intervals(X_true, bounds, mask):
    """Return the coverage and interval score of the 90% `bounds`, over the cells in `mask`.

    The interval score (Gneiting and Raftery, 2007) is in standard deviations of numeric `X_true`.
    """
    lower, upper = (bound[X_true.columns].astype(float) for bound in bounds)
    excess = (lower - X_true).clip(lower=0) + (X_true - upper).clip(lower=0)
    scores = (upper - lower + 2 / (1 - INTERVAL_LEVEL) * excess) / X_true.std()
    return {
        "coverage": average_masked(excess == 0, mask),
        "interval_score": average_masked(scores.loc[:, X_true.std() > 0], mask),
    }


def compute_energy_distance(X_true, X_imputed, std):
    """Return 1000 x the energy distance, with numbers in units of `std` and one-hot labels."""
    stacked = pd.concat([X_true, X_imputed[X_true.columns]])
    points = (stacked[std.index].astype(float) / std).to_numpy(float)
    labels = stacked.drop(columns=std.index)
    if labels.shape[1]:
        points = np.c_[points, pd.get_dummies(labels.astype(str)).to_numpy(float)]
    a, b = np.split(points, 2)
    return 1000 * (2 * cdist(a, b).mean() - cdist(a, a).mean() - cdist(b, b).mean())


def compute_crps(y_true, distribution):
    """Return the mean CRPS of `distribution`, as twice the pinball loss over 19 quantiles."""
    errors = np.asarray(y_true) - distribution.ppf(CRPS_LEVELS)
    return 2 * np.mean(errors * (CRPS_LEVELS - (errors < 0)))
