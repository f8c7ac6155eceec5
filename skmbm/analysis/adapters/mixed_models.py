"""The variance components and degrees of freedom of statsmodels' linear mixed models."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from skmbm.analysis.adapters.base import FitResult

_RELATIVE_STEP = 1e-6  # For the finite difference of a mixed model's residual variance.
_SPAN_TOLERANCE = 1e-10  # A smaller fraction of a column's sum of squares is rounding error.


def read_mixed_model(result: FitResult, fit: Any) -> FitResult:
    """Rescale MixedLM's components, which `params` holds as ratios to the residual variance.

    That variance is also uncertain. It varies with the ratios along the profile likelihood,
    and at fixed ratios it is a scaled chi-squared variable.
    """
    ratios = result.estimates
    scale = fit.scale
    component_mask = np.arange(len(ratios)) >= fit.k_fe
    rows, columns = np.tril_indices(fit.k_re)
    positive_mask = np.r_[np.zeros(fit.k_fe, bool), rows == columns, np.ones(fit.k_vc, bool)]
    scale_gradient = np.zeros(len(ratios))
    for term in np.flatnonzero(component_mask):
        perturbed = ratios.copy()
        step = _RELATIVE_STEP * (abs(ratios[term]) + _RELATIVE_STEP**0.5)
        perturbed[term] += step
        perturbed_parameters = fit.params_object.from_packed(
            perturbed, fit.k_fe, fit.k_re, False, True
        )
        scale_gradient[term] = (
            fit.model.get_scale(
                fit.fe_params, perturbed_parameters.cov_re, perturbed_parameters.vcomp
            )
            - scale
        ) / step
    multipliers = np.where(component_mask, scale, 1.0)
    scale_derivatives = ratios * component_mask
    jacobian = np.diag(multipliers) + np.outer(scale_derivatives, scale_gradient)
    covariance = jacobian @ np.asarray(result.covariance) @ jacobian.T
    covariance += (
        np.outer(scale_derivatives, scale_derivatives)
        * 2
        * scale**2
        / (fit.nobs - fit.k_fe * fit.reml)
    )
    # A component at its boundary may have no standard error; the others keep theirs.
    variances = np.where(component_mask & ~(np.diag(covariance) > 0), np.nan, np.diag(covariance))
    return result._replace(
        estimates=ratios * multipliers,
        variances=variances,
        covariance=covariance,
        df_complete=_count_degrees_of_freedom(fit.model, len(ratios)),
        component_mask=component_mask,
        positive_mask=positive_mask,
        statistics={"residual_variance": scale},
    )


def _count_degrees_of_freedom(model: Any, n_terms: int) -> np.ndarray:
    """Return each term's degrees of freedom, by the between-within rule.

    A term that a random effect spans within every cluster is informed by the clusters alone. That
    holds for a constant of the cluster, and for the mean of a random slope.
    """
    levels = [(blocks, sum(b.shape[1] for b in blocks), 1) for blocks in model.exog_vc.mats]
    if model.k_re:
        levels.append((model.exog_re_li, model.n_groups, model.k_re))
    df = np.full(n_terms, model.nobs - n_terms - 1.0)
    for blocks, n_clusters, effects_per_cluster in levels:
        squares = sum(map(_sum_squared_residuals, model.exog_li, blocks, strict=True))
        is_spanned = squares <= _SPAN_TOLERANCE * (model.exog**2).sum(axis=0)
        level_df = n_clusters - math.ceil(is_spanned.sum() / effects_per_cluster)
        is_limited = np.r_[is_spanned, np.ones(n_terms - model.k_fe, bool)]
        df[is_limited] = np.minimum(df[is_limited], level_df)
    return np.maximum(df, 1)


def _sum_squared_residuals(design: np.ndarray, random_design: Any) -> np.ndarray:
    basis = random_design.toarray() if sparse.issparse(random_design) else random_design
    return ((design - basis @ np.linalg.lstsq(basis, design)[0]) ** 2).sum(axis=0)
