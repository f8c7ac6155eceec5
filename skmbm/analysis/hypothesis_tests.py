"""Pooled tests from chi-squared statistics (D2) and from likelihood ratios (D3)."""

from typing import Any

import numpy as np

from skmbm._runtime.validation import check_number
from skmbm.analysis.adapters import read_fit
from skmbm.analysis.pooling import check_bases, check_imputation_count, check_same_terms
from skmbm.analysis.rubin import WaldTest, build_f_test, compute_denominator_df


def pool_chi2(statistics: Any, df: int) -> WaldTest:
    """Combine one chi-squared statistic from each imputed table (D2).

    It needs only the statistics, and has less power than `PooledEstimate.test` or
    `pool_likelihood_ratio` (Li, Meng, Raghunathan and Rubin, 1991).

    Parameters
    ----------
    statistics : array-like of shape (m,)
        The statistics, or results that have one as their `statistic` or `test_statistic`.
    df : int
        Their degrees of freedom.

    Returns
    -------
    WaldTest
        It has `statistic`, which follows an F distribution, `df` (a pair) and `p_value`.

    Examples
    --------
    >>> pool_chi2([7.1, 5.3, 9.8, 6.4, 8.0], df=2)
    F(2, 240.6) = 3.12, p = 0.046
    """
    k = check_number("df", df, 0, strict=True)
    values = np.array([_read_chi2_statistic(result) for result in statistics], np.float64)
    m = check_imputation_count(len(values))
    if values.size != m or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(
            f"statistics must hold one non-negative number per imputation, got {values.tolist()}."
        )
    increase = (1 + 1 / m) * np.sqrt(values).var(ddof=1)
    statistic = (values.mean() / k - (m + 1) / (m - 1) * increase) / (1 + increase)
    with np.errstate(divide="ignore"):
        denominator_df = k ** (-3 / m) * (m - 1) * (1 + 1 / increase) ** 2
    return build_f_test(statistic, df, denominator_df)


def _read_chi2_statistic(result: Any) -> Any:
    statistic = getattr(result, "statistic", getattr(result, "test_statistic", result))
    # statsmodels' Wald tests of linear models divide the statistic by its degrees of freedom.
    return statistic * result.df_num if getattr(result, "distribution", "") == "F" else statistic


def pool_likelihood_ratio(full: Any, reduced: Any) -> WaldTest:
    """Compare two nested models by the pooled likelihood ratio (D3; Meng and Rubin, 1992).

    Parameters
    ----------
    full, reduced : iterable of statsmodels results
        Each model's maximum likelihood fit to each imputed table, in the same order. Linear,
        generalized linear, discrete, Cox and mixed models (with ``reml=False``) have one.

    Returns
    -------
    WaldTest
        It has `statistic`, which follows an F distribution, `df` (a pair) and `p_value`.
    """
    full = list(full)
    reduced = list(reduced)
    m = check_imputation_count(len(full))
    if len(reduced) != m:
        raise ValueError(f"full has {m} fits and reduced has {len(reduced)}; they must be equal.")
    log_ratios = _compute_log_likelihoods(full, "full") - _compute_log_likelihoods(
        reduced, "reduced"
    )
    for imputation, (a, b) in enumerate(zip(full, reduced, strict=True)):
        if not np.array_equal(a.model.endog, b.model.endog):
            raise ValueError(
                f"full[{imputation}] and reduced[{imputation}] have different responses. Fit both "
                "to the same rows of the same table."
            )
    k = np.size(full[0].params) - np.size(reduced[0].params)
    if k < 1 or not _is_nested(reduced[0].model.exog, full[0].model.exog):
        raise ValueError(
            "full must have more parameters than reduced, and its terms must span those of reduced."
        )
    at_separate_estimates, at_pooled_estimates = 2 * log_ratios.mean(axis=1)
    increase = np.maximum(
        (m + 1) / (k * (m - 1)) * (at_separate_estimates - at_pooled_estimates), 0
    )
    statistic = at_pooled_estimates / (k * (1 + increase))
    return build_f_test(statistic, k, compute_denominator_df(increase, k, m, np.inf))


def _is_nested(reduced_design: np.ndarray, full_design: np.ndarray) -> bool:
    # A Cox model's design has no intercept, but spans one through its baseline hazard.
    basis = np.c_[full_design, np.ones(len(full_design))]
    residuals = reduced_design - basis @ np.linalg.lstsq(basis, reduced_design)[0]
    return bool((np.abs(residuals) <= 1e-6 * np.abs(reduced_design).max(axis=0)).all())


def _compute_log_likelihoods(fits: list[Any], parameter: str) -> np.ndarray:
    """Return each table's log likelihood at its own and at the mean estimates, as (2, m)."""
    for fit in fits:
        model = getattr(fit, "model", None)
        is_likelihood = hasattr(model, "loglike") and not hasattr(model, "cov_struct")
        if not is_likelihood or getattr(fit, "reml", False) or not np.isfinite(fit.llf):
            raise ValueError(
                f"{parameter} must hold statsmodels results of maximum likelihood, but it has a "
                f"{type(fit).__name__} without one. Fit mixed models with reml=False; for other "
                "models use pool(...).test or pool_chi2."
            )
    results = [read_fit(fit, imputation) for imputation, fit in enumerate(fits)]
    check_same_terms({f"{parameter}[{i}]": result.names for i, result in enumerate(results)})
    check_bases(results)
    # A mixed model's `params` are ratios to the residual variance; its estimates are not.
    mean = np.mean([result.estimates for result in results], axis=0)
    mean_scale = np.mean([getattr(fit, "scale", 1.0) for fit in fits])
    at_mean = [_evaluate_likelihood(fit, mean, mean_scale) for fit in fits]
    return np.array([[fit.llf for fit in fits], at_mean])


def _evaluate_likelihood(fit: Any, estimates: np.ndarray, scale: float) -> float:
    """Return the log likelihood of `fit`'s rows at `estimates` and residual variance `scale`."""
    model = fit.model
    if hasattr(fit, "cov_re"):
        ratios = np.r_[estimates[: fit.k_fe], estimates[fit.k_fe :] / scale]
        packed = fit.params_object.from_packed(ratios, fit.k_fe, fit.k_re, False, True)
        value = model.loglike(packed, profile_fe=False)
        profiled_scale = model.get_scale(packed.fe_params, packed.cov_re, packed.vcomp)
    else:
        # A GLM's `loglike` and `llf` estimate the scale differently, so only the change is used.
        change = model.loglike(estimates) - model.loglike(np.ravel(fit.params, order="F"))
        value = fit.llf + change
        if not hasattr(fit, "ssr") and type(getattr(model, "family", None)).__name__ != "Gaussian":
            return float(value)
        profiled_scale = fit.scale * np.exp(-2 * change / fit.nobs)
    # statsmodels profiles out a normal model's variance, which D3 averages like any parameter.
    ratio = profiled_scale / scale
    return float(value - fit.nobs / 2 * (ratio - 1 - np.log(ratio)))
