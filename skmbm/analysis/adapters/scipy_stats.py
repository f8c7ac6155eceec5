"""Adapters for SciPy's t tests and correlations, from the public parts of their results."""

from typing import Any

import numpy as np
from scipy import optimize, special

from skmbm.analysis.adapters.base import FitResult, recover_null_values

_SPEARMAN_VARIANCE_FACTOR = 1.06  # Of Fisher's z (Fieller, Hartley and Pearson, 1957).
_ROW_COUNT_RANGE = 3.0, 1e9


def read_t_test(result: Any) -> FitResult:
    """Read the mean or the difference of means that the t test `result` estimates."""
    lower, upper = np.asarray(result.confidence_interval(0.95), np.float64)
    _check_two_sided(np.isinf([lower, upper]).any())
    estimates = (lower + upper) / 2
    std_errors = (upper - estimates) / special.stdtrit(result.df, 0.975)
    null_values = recover_null_values(estimates, std_errors, result.statistic)
    return FitResult(None, estimates, std_errors**2, None, result.df, null_values)


def read_correlation(result: Any) -> FitResult:
    """Read a Pearson or Spearman correlation, with the variance that Fisher's z implies."""
    correlations = np.asarray(result.statistic, np.float64)
    if hasattr(result, "confidence_interval"):
        bounds = np.asarray(result.confidence_interval(0.95), np.float64)
        _check_two_sided(((np.abs(bounds) == 1).sum(axis=0) == 1).any())
        z_variances = (np.ptp(np.arctanh(bounds), axis=0) / (2 * special.ndtri(0.975))) ** 2
    else:
        z_variances = _SPEARMAN_VARIANCE_FACTOR / (_recover_row_count(result) - 3)
    variances = z_variances * (1 - correlations**2) ** 2
    return FitResult(None, correlations, variances, default_transform="fisher_z")


def _check_two_sided(is_one_sided: Any) -> None:
    if is_one_sided:
        raise ValueError("pool gives two-sided results: call SciPy with alternative='two-sided'.")


def _recover_row_count(result: Any) -> int:
    """Solve `spearmanr`'s p-value for the number of rows, which its result does not keep."""

    def compute_p_value_error(n_rows: float) -> float:
        p_value = special.betaincc(0.5, (n_rows - 2) / 2, result.statistic**2)
        return float(p_value - result.pvalue)

    if np.ndim(result.statistic) == 0 and 0 < result.pvalue < 1:
        errors = [compute_p_value_error(n_rows) for n_rows in _ROW_COUNT_RANGE]
        if errors[0] > 0 > errors[1]:
            n_rows = optimize.brentq(compute_p_value_error, *_ROW_COUNT_RANGE)
            if abs(n_rows - round(n_rows)) < 1e-5:  # Another test's p-value gives no integer.
                return round(n_rows)
    raise ValueError(
        "This correlation's result does not determine its standard error. pool reads pearsonr, "
        "and two-sided spearmanr of one pair of columns unless its p-value underflows to 0. "
        "pearsonr of the ranks always works."
    )
