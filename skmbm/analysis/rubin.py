"""Degrees of freedom and Wald tests across imputations, on NumPy arrays."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

# Below this fraction of sampling variance, Barnard and Rubin's degrees of freedom tend to 0.
_MIN_WITHIN_FRACTION = 1e-4


class WaldTest(NamedTuple):
    """A pooled test that some terms are all zero.

    Attributes
    ----------
    statistic : float
        D1, D2 or D3, which follows an F distribution.
    df : tuple of (int, float)
        Its numerator and denominator degrees of freedom.
    p_value : float
    """

    statistic: float
    df: tuple[int, float]
    p_value: float

    def __repr__(self) -> str:
        return f"F({self.df[0]}, {self.df[1]:.1f}) = {self.statistic:.4g}, p = {self.p_value:.3g}"


def compute_barnard_rubin_df(
    between_fraction: np.ndarray, m: int, df_complete: float | np.ndarray
) -> np.ndarray:
    """Return the degrees of freedom of Barnard and Rubin (1999).

    An estimate with no sampling variance, such as a census total, has `m` - 1 degrees of freedom.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        df_observed = _adjust_complete_df(df_complete) * (1 - between_fraction)
        df_observed = np.where(1 - between_fraction < _MIN_WITHIN_FRACTION, np.inf, df_observed)
        return 1 / (between_fraction**2 / (m - 1) + 1 / df_observed)


def compute_wald_test(
    estimate: np.ndarray, within: np.ndarray, between: np.ndarray, m: int, df_complete: float
) -> WaldTest:
    """Return D1 (Li, Raghunathan and Rubin, 1991), from the two covariance matrices."""
    k = len(estimate)
    standard_errors = np.sqrt(np.diag(within))
    scale_matrix = np.outer(standard_errors, standard_errors)
    if not np.all(standard_errors > 0) or np.linalg.matrix_rank(within / scale_matrix) < k:
        raise ValueError("These terms cannot be tested together: their covariance is singular.")
    precision = np.linalg.inv(within / scale_matrix)
    scores = estimate / standard_errors
    relative_increase = (1 + 1 / m) * np.trace(between / scale_matrix @ precision) / k
    statistic = float(scores @ precision @ scores / (1 + relative_increase) / k)
    return build_f_test(statistic, k, compute_denominator_df(relative_increase, k, m, df_complete))


def build_f_test(statistic: float, k: int, df: float) -> WaldTest:
    """Return the test of an F `statistic` with `k` and `df` degrees of freedom."""
    statistic = max(float(statistic), 0.0)  # D2 and D3 can be negative by Monte Carlo error.
    p_value = stats.f.sf(statistic, k, df) if df < np.inf else stats.chi2.sf(k * statistic, k)
    return WaldTest(statistic, (k, float(df)), float(p_value))


def _adjust_complete_df(df_complete: Any) -> Any:
    return df_complete * (1 - 2 / (df_complete + 3))


def compute_denominator_df(
    relative_increase: np.float64, k: int, m: int, df_complete: float
) -> float:
    """Return Reiter's (2007) degrees of freedom, where the moments that they match exist.

    Elsewhere the large-sample ones are combined with the observed rows', as for one estimate.
    """
    t = k * (m - 1)
    df_adjusted = _adjust_complete_df(df_complete)
    with np.errstate(divide="ignore"):
        if t > 4:
            a = relative_increase * t / (t - 2)
            c1 = df_adjusted - 2 * (1 + a)
            c2 = df_adjusted - 4 * (1 + a)
            if 0 < c2 < np.inf:
                terms = c1 / ((1 + a) ** 2 * c2) + (8 * c1 / c2 + 4) / ((1 + a) * c2)
                terms += 4 / (c1 * c2) + 16 * c1 / c2**3 + 8 / c2**2
                return float(4 + 1 / (1 / c2 + a**2 * terms / (t - 4)))
            df_large_sample = 4 + (t - 4) * (1 + 1 / a) ** 2
        else:
            df_large_sample = t * (1 + 1 / k) * (1 + 1 / relative_increase) ** 2 / 2
        return float(1 / (1 / df_large_sample + (1 + relative_increase) / df_adjusted))
