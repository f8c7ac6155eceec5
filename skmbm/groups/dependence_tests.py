"""Tests for intraclass correlation, serial correlation and seasons."""

import numpy as np
from scipy.stats import rankdata

from skmbm.groups.panel_index import PanelIndex
from skmbm.groups.periods import find_periods


def compute_clustering_scores(values: np.ndarray, panel: PanelIndex) -> np.ndarray:
    """Return z-scores of the within-group products of centered `values`; null is N(0, 1)."""
    squares = panel.sum_by_group(values**2)
    cross_products = (panel.sum_by_group(values) ** 2 - squares).sum(axis=0)
    return cross_products / np.sqrt(2 * (squares**2).sum(axis=0) + 1e-12)


def compute_centered_ranks(values: np.ndarray) -> np.ndarray:
    """Return centered ranks of `values`, which make a test robust to skew and outliers."""
    return (rankdata(values) - 0.5) / max(len(values), 1) - 0.5


def has_season(values: np.ndarray, panel: PanelIndex) -> bool:
    """Test serially uncorrelated `values` for a season, such as one peak in each week."""
    if (times := panel.keys.times) is None:
        return False
    rows = np.flatnonzero(~np.isnan(values + times))
    return len(rows) > 1 and bool(
        find_periods(
            times[rows], compute_centered_ranks(values[rows]), panel.compute_median_lag(), []
        )
    )


def compute_dependence_score(values: np.ndarray, panel: PanelIndex) -> float:
    """Return the larger of the z-scores of `values` for intraclass and serial correlation."""
    observed_indices = np.flatnonzero(~np.isnan(values))
    if len(observed_indices) < 2:
        return 0.0
    ranks = compute_centered_ranks(values[observed_indices])
    panel = panel.take(observed_indices)
    score = float(compute_clustering_scores(ranks, panel))
    if panel.keys.times is None:
        return score
    products = (ranks[1:] * ranks[:-1])[~panel.is_group_start[1:]]
    return max(score, abs(products.sum()) / np.sqrt(products @ products + 1e-12))
