"""Adapters for statsmodels' models, marginal effects, contrasts and predictions."""

from typing import Any

import numpy as np

from skmbm.analysis.adapters.base import (
    FitResult,
    build_fit_result,
    count_cox_units,
    get_term_names,
    read_bases,
    recover_null_values,
)
from skmbm.analysis.adapters.mixed_models import read_mixed_model

_NULL_SPACE_TOLERANCE = 1e-6  # Smaller entries of a unit vector are rounding error.


def read_model(fit: Any) -> FitResult:
    """Read the parameters of the fitted model `fit`."""
    covariance = fit.cov_params()
    model = getattr(fit, "model", None)
    data = getattr(model, "data", None)
    names = get_term_names(covariance)
    n_terms = np.size(fit.params)
    parameter_names = getattr(data, "param_names", None) or ()
    if names is None and len(parameter_names) == n_terms:
        names = tuple(parameter_names)
    estimates = _order_parameters(fit, covariance)
    result = build_fit_result(names, estimates, covariance, _get_df_complete(fit))._replace(
        bases=read_bases(getattr(data, "model_spec", None)),
        row_checksums=_compute_row_checksums(model),
    )
    if hasattr(fit, "cov_re"):
        return read_mixed_model(result, fit)
    statistics = {}
    if np.isfinite(getattr(fit, "rsquared_adj", np.nan)):  # Quantile regression has NaN.
        statistics = {"r_squared": fit.rsquared, "adjusted_r_squared": fit.rsquared_adj}
        statistics["n_rows"] = fit.nobs
    if (mean_weight := np.mean(getattr(model, "freq_weights", 1))) > 1:
        statistics["mean_frequency_weight"] = mean_weight
    return result._replace(statistics=statistics)


def read_marginal_effects(margins: Any) -> FitResult:
    """Read the result of `get_margeff`."""
    if margins.margeff_cov is None or not hasattr(margins, "margeff_se"):
        raise ValueError("get_margeff(at='all') has no standard errors. Use at='overall'.")
    model_result = read_model(margins.results)
    names = tuple(margins.summary_frame().index)
    estimates = np.ravel(margins.margeff, order="F")
    variances = np.ravel(margins.margeff_se, order="F") ** 2
    # A multinomial model's matrix keeps the intercepts' rows, which `margeff` drops.
    has_matrix = np.shape(margins.margeff_cov) == 2 * estimates.shape
    covariance = margins.margeff_cov if has_matrix else variances
    return build_fit_result(
        names, estimates, covariance, _get_df_complete(margins.results)
    )._replace(bases=model_result.bases, row_checksums=model_result.row_checksums)


def read_contrasts(test: Any) -> FitResult:
    """Read the result of `t_test`."""
    estimates, std_errors, t_statistics = map(np.ravel, (test.effect, test.sd, test.tvalue))
    df_complete = getattr(test, "df_denom", None) or np.inf
    result = build_fit_result(tuple(test.c_names), estimates, std_errors**2, df_complete)
    return result._replace(null_values=recover_null_values(estimates, std_errors, t_statistics))


def read_predictions(prediction: Any) -> FitResult:
    """Read the predicted means of `get_prediction`, with their variances."""
    is_mean = hasattr(prediction, "predicted_mean")
    estimates = prediction.predicted_mean if is_mean else prediction.predicted
    variances = np.ravel(prediction.se_mean if is_mean else prediction.se) ** 2
    names = None if prediction.row_labels is None else tuple(prediction.row_labels)
    result = build_fit_result(names, estimates, variances, prediction.df or np.inf)
    inverse_link = getattr(getattr(prediction, "link", None), "inverse", None)
    inverse_link = getattr(prediction, "func", inverse_link)
    scale = "identity"
    if inverse_link is not None:
        # The image of the inverse link is the range to which an interval must keep.
        with np.errstate(all="ignore"):
            lowest, highest = inverse_link(np.array([-50.0, 50.0]))
        if 0 <= lowest < highest:
            scale = "logit" if highest <= 1 else "log"
    return result._replace(null_values=np.nan, interval_scale=scale)


def _get_df_complete(fit: Any) -> float:
    model = getattr(fit, "model", None)
    if hasattr(model, "surv"):  # PHReg
        return count_cox_units(fit.model.status, fit.groups) - np.size(fit.params)
    if hasattr(model, "cov_struct"):  # GEE
        return fit.model.num_group - np.size(fit.params)
    # With clustered standard errors, df_resid_inference counts the clusters.
    return getattr(fit, "df_resid_inference", getattr(fit, "df_resid", np.inf))


def _order_parameters(fit: Any, covariance: Any) -> np.ndarray:
    """Return `fit.params` as a vector in the order of `covariance`."""
    if np.ndim(fit.params) < 2:
        names = get_term_names(fit.params) or ()
        covariance_names = get_term_names(covariance) or ()
        if names != covariance_names and sorted(map(str, names)) == sorted(
            map(str, covariance_names)
        ):
            return np.array([fit.params[name] for name in covariance_names])
        return np.ravel(fit.params)
    # With several equations, multinomial models order by equation and VAR by term, and neither
    # labels an array. The standard errors have the shape of `params`, and so show the order.
    std_errors = np.sqrt(np.diag(np.asarray(covariance)))
    for by_equation in True, False:
        candidate, parameters = (
            np.ravel(values, "F" if by_equation else "C") for values in (fit.bse, fit.params)
        )
        if candidate.shape == std_errors.shape and np.allclose(
            candidate, std_errors, 1e-6, 0, True
        ):
            return parameters
    raise ValueError(
        f"pool cannot match the parameters of a {type(fit).__name__} with its covariance. Pass "
        "its estimates and variances as arrays."
    )


def _compute_row_checksums(model: Any) -> np.ndarray | None:
    arrays: list[Any] = [getattr(model, name, None) for name in ("endog", "exog")]
    if np.ndim(arrays[1]) != 2 or np.shape(arrays[0])[:1] != np.shape(arrays[1])[:1]:
        return None
    data = np.column_stack(arrays).astype(np.float64)
    # Distinct coefficients keep a change of category, which moves a 1, from cancelling.
    return (data * np.sqrt(np.arange(2, data.shape[1] + 2))).sum(axis=1)


def check_design(model: Any, imputation: int) -> None:
    """Raise ValueError for unidentified terms, to which statsmodels gives arbitrary values."""
    design: Any = getattr(model, "exog", None)
    if np.ndim(design) != 2:
        return
    r_factor = np.linalg.qr(np.asarray(design, np.float64), mode="r")
    column_norms = np.linalg.norm(r_factor, axis=0)
    scaled = r_factor / np.where(column_norms > 0, column_norms, 1)
    rank = np.linalg.matrix_rank(scaled, rtol=max(np.shape(design)) * np.finfo(float).eps)
    unidentified_mask = (
        np.linalg.norm(np.linalg.svd(scaled)[2][rank:], axis=0) > _NULL_SPACE_TOLERANCE
    )
    if unidentified_mask.any():
        terms = ", ".join(repr(model.exog_names[j]) for j in np.flatnonzero(unidentified_mask)[:10])
        raise ValueError(
            f"{terms} cannot be estimated in imputation {imputation} (counting from 0): a category "
            "is absent from that table, or the terms are collinear. Merge rare categories, remove "
            "unused ones, or drop a term."
        )
