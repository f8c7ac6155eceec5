"""Adapters that read other libraries' results by their attributes, and import none of them."""

from typing import Any

from skmbm.analysis.adapters import lifelines, scipy_stats, statsmodels, tables
from skmbm.analysis.adapters.base import FitResult

# The attributes that identify each kind of result, and its adapter. The first match applies.
_ADAPTERS = {
    ("params", "cov_params"): statsmodels.read_model,
    ("margeff", "margeff_cov"): statsmodels.read_marginal_effects,
    ("effect", "sd", "tvalue"): statsmodels.read_contrasts,
    ("predicted", "row_labels"): statsmodels.read_predictions,
    ("predicted_mean", "row_labels"): statsmodels.read_predictions,
    ("params_", "variance_matrix_"): lifelines.read_model,
    ("survival_function_", "event_table"): lifelines.read_kaplan_meier,
    ("statistic", "df", "confidence_interval"): scipy_stats.read_t_test,
    ("correlation", "pvalue"): scipy_stats.read_correlation,
    ("to_polars",): lambda result: tables.read_table(result.to_polars()),
    ("columns",): tables.read_table,
    ("keys",): tables.read_table,
}


def read_fit(fit: Any, imputation: int) -> FitResult:
    """Read the result `fit` of the analysis of table number `imputation`."""
    for attributes, adapter in _ADAPTERS.items():
        if all(hasattr(fit, attribute) for attribute in attributes):
            if adapter is statsmodels.read_model:
                statsmodels.check_design(getattr(fit, "model", None), imputation)
            return adapter(fit)
    raise TypeError(
        "Without variances, pool needs fitted statsmodels results or lifelines models, as returned "
        f"by model.fit(), but it got a {type(fit).__name__}. It also takes SciPy's t tests and "
        "correlations, and tables of estimates and standard errors."
    )
