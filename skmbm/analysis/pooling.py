"""Rubin's rules: one estimate and its uncertainty from several imputed tables."""

from dataclasses import replace
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np

from skmbm._runtime.validation import check_choice
from skmbm._runtime.warning import warn_caller
from skmbm.analysis.adapters import read_fit
from skmbm.analysis.adapters.base import FitResult, TermNames, get_term_names
from skmbm.analysis.pooled import PooledEstimate, simplify_df
from skmbm.analysis.scales import SCALES
from skmbm.table.column import format_first_values

_ZERO_VARIANCE_RATIO = 1e-20  # A variance below this fraction of the term's maximum counts as zero.
# Imputing under half of the rows cannot plausibly cause over 90% of a term's variance.
_MAX_BETWEEN_FRACTION = 0.9
_MAX_FEW_ROWS_FRACTION = 0.5


def pool(
    estimates: Any,
    variances: Any = None,
    df_complete: float | None = None,
    *,
    transform: str | None = None,
) -> PooledEstimate:
    """Combine the analyses of several imputed tables by Rubin's rules.

    Parameters
    ----------
    estimates : array-like of shape (m,) or (m, terms), or iterable of results
        One estimate, vector of estimates or result for each of m >= 2 imputed tables. A result is
        a statsmodels model, or its ``get_margeff()``, ``t_test()`` or ``get_prediction()``; a
        lifelines model or Kaplan-Meier curve; a SciPy t test or correlation; or a table with
        columns of estimates and standard errors.
    variances : array-like of shape (m,), (m, terms) or (m, terms, terms), optional
        The *squared* standard errors of the estimates, or their covariance matrices. Leave it
        out with results.
    df_complete : float, optional
        Degrees of freedom that the analysis would have with no missing values, for Barnard and
        Rubin's small-sample correction. By default it is that of the fitted models, counting
        events for a Cox model, and clusters for GEE and for a mixed model's cluster-level terms.
        It is infinite for numeric input.
    transform : {"log", "logit", "cloglog", "fisher_z"}, optional
        The scale on which to pool. Input and output are on the original scale, and variances are
        converted by the delta method. Correlations default to "fisher_z". For a survival curve,
        "cloglog" applies to the probability of an event.

    Returns
    -------
    PooledEstimate
        It has `estimate`, `std_error`, `df`, `fmi`, `p_value`, ``interval()``, ``summary()``,
        ``test(names)`` and ``estimate_contrast(contrast)``.

    Examples
    --------
    >>> pooled = pool([1.2, 0.9, 1.4, 1.1, 1.0], [0.04, 0.05, 0.045, 0.06, 0.05], df_complete=48)
    >>> print(f"{pooled.estimate:.2f} {pooled.std_error:.3f} {pooled.df:.1f} {pooled.fmi:.2f}")
    1.12 0.306 10.2 0.55
    """
    check_choice("transform", transform, (None, "log", "logit", "cloglog", "fisher_z"))
    fits = _read_fits(estimates) if variances is None else []
    pooled = _pool_fits(fits) if fits else _pool_arrays(estimates, variances)
    if df_complete is not None:
        if not (isinstance(df_complete, Real) and float(df_complete) > 0):
            raise ValueError(f"df_complete must be a positive number, but it is {df_complete!r}.")
        pooled = replace(pooled, df_complete=float(df_complete))
    _check_results(pooled)
    if fits:
        check_bases(fits)
        _check_missing_information(pooled, fits)
        transform = transform or fits[0].default_transform
    return pooled if transform is None else _apply_transform(pooled, transform)


def _read_fits(models: Any) -> list[FitResult]:
    # Models are read one by one, so a generator keeps only one large fit in memory.
    fits = []
    previous = None
    for imputation, model in enumerate(models if np.iterable(models) else [models]):
        fits.append(read_fit(model, imputation))
        if (
            model is previous
            and isinstance(models, list | tuple)
            and hasattr(model, "event_observed")
        ):
            raise ValueError(
                "The list holds one lifelines model several times, and so only its last fit. "
                "Create a new fitter for each table."
            )
        previous = model
    check_imputation_count(len(fits))
    return fits


def _pool_fits(fits: list[FitResult]) -> PooledEstimate:
    first = fits[0]
    fits = [_align_terms(fit, first.names) for fit in fits]
    if first.interval_scale == "loglog" and any(fit.names != first.names for fit in fits):
        raise ValueError("The survival curves have different times. Fit each with timeline=times.")
    names = check_same_terms({f"models[{i}]": fit.names for i, fit in enumerate(fits)})
    estimates = _read_values([fit.estimates for fit in fits], "models")[0]
    covariances = [fit.covariance for fit in fits if fit.covariance is not None]
    statistics = [fit.statistics or {} for fit in fits]
    common_statistics = set.intersection(*map(set, statistics))
    return PooledEstimate(
        estimates,
        np.array([fit.variances for fit in fits]),
        simplify_df(reduce(np.minimum, (fit.df_complete for fit in fits))),
        names,
        np.mean(covariances, axis=0) if len(covariances) == len(fits) else None,
        first.component_mask,
        first.positive_mask,
        {name: np.array([values[name] for values in statistics]) for name in common_statistics},
        first.null_values,
        first.interval_scale,
    )


def _align_terms(fit: FitResult, names: TermNames) -> FitResult:
    """Put the rows of a table of estimates in the order of `names`, which grouping may change."""
    if not (names and fit.names) or fit.names == names or fit.covariance is not None:
        return fit
    indices = {name: index for index, name in enumerate(fit.names)}
    if indices.keys() != set(names):
        return fit
    order = [indices[name] for name in names]
    return fit._replace(
        names=names,
        estimates=fit.estimates[order],
        variances=fit.variances[order],
        df_complete=np.broadcast_to(fit.df_complete, len(order))[order],
    )


def _apply_transform(pooled: PooledEstimate, transform: str) -> PooledEstimate:
    """Pool on the scale `transform`, and map the result back by its tangent at the estimate."""
    is_survival = transform == "cloglog" and pooled._interval_scale == "loglog"
    scale_name = "loglog" if is_survival else transform
    scale = SCALES[scale_name]
    lower, upper = scale.domain
    if (outside_mask := (pooled.estimates <= lower) | (pooled.estimates >= upper)).any():
        raise ValueError(
            f"transform={transform!r} needs estimates strictly between {lower} and {upper}, on "
            f"their original scale, but it got {pooled.estimates[outside_mask][0]:g}"
            f"{_format_first_location(outside_mask, pooled.names)}."
        )
    transformed = scale.forward(pooled.estimates)
    estimate = scale.inverse(transformed.mean(axis=0))
    slope = scale.derivative(estimate)
    variances = pooled.variances * (scale.derivative(pooled.estimates) / slope) ** 2
    covariance = pooled.within_covariance
    if covariance is not None:  # Only the mean matrix is kept, so its correlations are reused.
        factors = np.sqrt(variances.mean(axis=0) / np.maximum(pooled.within, 1e-300))
        covariance = covariance * np.outer(factors, factors)
    return replace(
        pooled,
        estimates=estimate + (transformed - transformed.mean(axis=0)) / slope,
        variances=variances,
        within_covariance=covariance,
        _null_values=np.where(pooled._null_values == 0, scale.null_value, pooled._null_values),
        _interval_scale=scale_name,
    )


def check_bases(fits: list[FitResult]) -> None:
    """Warn of formula factors that took their knots, mean or scale from each imputed table."""
    factors = [
        factor
        for factor, state in (fits[0].bases or {}).items()
        if any((fit.bases or {}).get(factor) != state for fit in fits)
    ]
    if factors:
        warn_caller(
            f"{format_first_values(factors)} learned different knots, centers or scales from each "
            "imputed table, so the coefficients have different meanings and their pooled values "
            "are invalid. Write the constants in the formula, as in bs(x, knots=[5], "
            "lower_bound=0, upper_bound=9) or I((x - 5) / 2).",
        )


def _check_missing_information(pooled: PooledEstimate, fits: list[FitResult]) -> None:
    """Warn if the standard errors are far too small for the variation between imputations."""
    term_indices = np.flatnonzero(pooled._between_fraction > _MAX_BETWEEN_FRACTION)
    checksums = [fit.row_checksums for fit in fits if fit.row_checksums is not None]
    if not len(term_indices) or len({len(values) for values in checksums}) != 1:
        return
    changed_fraction = np.mean(np.ptp(checksums, axis=0) > 0)
    if changed_fraction < _MAX_FEW_ROWS_FRACTION or "mean_frequency_weight" in pooled._statistics:
        terms = format_first_values([pooled._terms[index] for index in term_indices])
        warn_caller(
            f"The fraction of missing information is near 1 for {terms}, and "
            f"{changed_fraction:.0%} of the rows differ between the tables. Each fit's standard "
            "errors are probably too small: freq_weights counts a row with a survey weight as "
            "that many rows. Use var_weights with cov_type='HC0', or a survey library.",
        )


def _pool_arrays(estimates: Any, variances: Any) -> PooledEstimate:
    estimates, names = _read_values(estimates, "estimates")
    variances, variance_names = _read_values(variances, "variances")
    names = check_same_terms({"estimates": names, "variances": variance_names})
    _check_shapes(estimates, variances)
    if variances.ndim < 3:
        return PooledEstimate(estimates, variances, np.inf, names)
    diagonals = np.diagonal(variances, axis1=1, axis2=2)
    return PooledEstimate(estimates, diagonals, np.inf, names, variances.mean(axis=0))


def _read_values(values: Any, parameter_name: str) -> tuple[np.ndarray, TermNames]:
    """Return `values` as an array with a leading imputation axis, and the term names."""
    if hasattr(values, "columns"):
        names: TermNames = tuple(values.columns)
    else:
        values = list(values) if np.iterable(values) else [values]
        names = check_same_terms(
            {f"{parameter_name}[{i}]": get_term_names(v) for i, v in enumerate(values)}
        )
        values = [list(value.values()) if isinstance(value, dict) else value for value in values]
    try:
        return np.array(values, np.float64), names
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{parameter_name} must hold numbers, equally many for each imputation."
        ) from error


def check_same_terms(terms: dict[str, TermNames]) -> TermNames:
    """Return the term names that all sources in `terms` share, or raise ValueError."""
    named_sources = [(source, names) for source, names in terms.items() if names is not None]
    for source, names in named_sources[1:]:
        if names != named_sources[0][1]:
            raise ValueError(
                "Every analysis must have the same terms in the same order, but "
                f"{named_sources[0][0]} has {named_sources[0][1]} and {source} has {names}. "
                "If a rare category is absent from some tables, merge it with another."
            )
    return named_sources[0][1] if named_sources else None


def check_imputation_count(n_imputations: int) -> int:
    """Return `n_imputations`, if it is enough to estimate a variance."""
    if n_imputations < 2:
        raise ValueError(
            f"pool needs the results of at least 2 imputations, but it got {n_imputations}."
        )
    return n_imputations


def _check_shapes(estimates: np.ndarray, variances: np.ndarray) -> None:
    check_imputation_count(len(estimates))
    if estimates.ndim > 2 or variances.shape not in (
        estimates.shape,
        estimates.shape + estimates.shape[1:],
    ):
        raise ValueError(
            f"estimates has shape {estimates.shape} and variances has shape {variances.shape}. "
            "For m imputations they must both be (m,) or (m, terms), or variances may be "
            "covariance matrices of shape (m, terms, terms)."
        )


def _check_results(pooled: PooledEstimate) -> None:
    estimates = pooled.estimates
    variances = pooled.variances
    for message, mask in {
        "estimate is not a finite number": ~np.isfinite(estimates),
        "variance is not a finite number": ~(np.isfinite(variances) | pooled._component_mask),
        "variance is negative": variances < 0,
    }.items():
        if mask.any():
            raise ValueError(f"The {message}{_format_first_location(mask, pooled.names)}.")
    if (zero_mask := variances < _ZERO_VARIANCE_RATIO * variances.max(axis=0)).any():
        warn_caller(
            f"The variance is zero{_format_first_location(zero_mask, pooled.names)}, but not in "
            "every one. If a category is absent from that table, the estimate and the result are "
            "invalid."
        )
    if np.all(estimates == estimates[0]):
        warn_caller(
            "Every imputation gave the same estimates, so the result holds no uncertainty from "
            "missing values. Unless the analysis uses complete columns alone, the tables are "
            "copies: draw them with one call of sample_imputations."
        )


def _format_first_location(mask: np.ndarray, names: TermNames) -> str:
    imputation, *terms = np.argwhere(mask)[0].tolist()
    term = "".join(f" for term {names[i] if names else i!r}" for i in terms)
    return f"{term} in imputation {imputation} (counting from 0)"
