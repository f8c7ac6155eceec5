"""Adapters for lifelines' regression models and Kaplan-Meier curves."""

from typing import Any

import numpy as np

from skmbm.analysis.adapters.base import (
    FitResult,
    build_fit_result,
    count_cox_units,
    get_term_names,
    read_bases,
)


def read_model(fit: Any) -> FitResult:
    """Read the coefficients of the fitted model `fit`."""
    n_units = len(fit.event_observed)
    if not type(fit).__name__.endswith("AFTFitter"):  # Those count rows, as R's survreg does.
        clusters = fit._clusters if getattr(fit, "cluster_col", None) else None
        n_units = count_cox_units(fit.event_observed, clusters)
    covariance = fit.variance_matrix_
    if getattr(fit, "robust", False) or getattr(fit, "cluster_col", None):
        # variance_matrix_ stays the model-based one, and lifelines keeps no robust matrix.
        covariance = np.asarray(fit.standard_errors_) ** 2
    model_specs = getattr(getattr(fit, "regressors", None), "mappings", {}).values()
    bases = {name: state for spec in model_specs for name, state in read_bases(spec).items()}
    names = get_term_names(fit.params_)
    df_complete = n_units - len(fit.params_)
    return build_fit_result(names, fit.params_, covariance, df_complete)._replace(bases=bases)


def read_kaplan_meier(fit: Any) -> FitResult:
    """Read the survival probabilities at `fit.timeline`, with Greenwood's variances."""
    events = fit.event_table
    deaths = events["observed"].to_numpy(np.float64)
    # A subject is at risk only after the time of a late entry.
    at_risk = events["at_risk"].to_numpy(np.float64) - np.r_[0, events["entrance"].to_numpy()[1:]]
    curve = fit.survival_function_.iloc[:, 0]
    step_counts = np.searchsorted(events.index.to_numpy(), curve.index.to_numpy(), "right")
    with np.errstate(divide="ignore", invalid="ignore"):
        hazards = np.nan_to_num(deaths / at_risk)
        increments = np.nan_to_num(hazards / (at_risk - deaths), posinf=0)
    survival = np.r_[1, np.cumprod(1 - hazards)][step_counts]
    if not np.allclose(survival, curve):
        raise ValueError(
            "pool reads Kaplan-Meier curves of right-censored times, but this "
            f"{type(fit).__name__} holds another curve. Pass its estimates and variances as arrays."
        )
    variances = survival**2 * np.r_[0, increments.cumsum()][step_counts]
    times = tuple(curve.index.tolist())
    return FitResult(times, survival, variances, null_values=np.nan, interval_scale="loglog")
