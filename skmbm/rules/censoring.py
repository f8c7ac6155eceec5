"""Imputation of censored training cells with draws from a Tobit regression.

The blanket's models assume that values are missing at random. Trained on these draws, they
fit the entire distribution instead of only its uncensored part.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from skmbm.numerics.statistics import compute_normal_scores
from skmbm.rules.declared import CensoringRule
from skmbm.table.column import Column

_MAX_INPUT_COUNT = 50
_MAX_LABEL_COUNT = 10
_MAX_ROW_COUNT = 10_000
_LOG_SQRT_TWO_PI = 0.5 * np.log(2 * np.pi)


class TobitFit(NamedTuple):
    """A normal regression of a column or of its logarithm, in the units of either."""

    means: np.ndarray
    std: float
    is_logarithmic: bool
    log_likelihood: float


def sample_censored_values(
    rule: CensoringRule,
    matrix: np.ndarray,
    missing_mask: np.ndarray,
    inputs: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows in `missing_mask` that have a finite bound, and one draw for each."""
    cells = matrix[:, rule.column]
    bounds = np.where(np.isnan(cells), rule.get_bounds(matrix), cells)
    censored_mask = missing_mask & np.isfinite(bounds).any(axis=0)
    training_mask = censored_mask | ~np.isnan(cells)
    bounds = bounds[:, training_mask]
    inputs = inputs[training_mask]
    rows = np.flatnonzero(censored_mask)
    if not len(rows):
        return rows, np.empty(0)
    inputs = _select_inputs(inputs, np.where(np.isfinite(bounds[1]), bounds[1], bounds[0]))
    fits = [_fit_tobit(inputs, bounds, False)]
    if (bounds[1] > 0).all():
        fits.append(_fit_tobit(inputs, bounds, True))
    fit = max(fits, key=lambda fit: fit.log_likelihood)
    bounds = bounds[:, censored_mask[training_mask]]
    means = fit.means[censored_mask[training_mask]]
    latent_bounds = _compute_log_bounds(bounds) if fit.is_logarithmic else bounds
    lower, upper = (latent_bounds - means) / fit.std
    scores = stats.truncnorm.ppf(rng.random(len(rows)), lower, np.maximum(upper, lower + 1e-9))
    draws = means + fit.std * scores
    return rows, np.clip(np.exp(draws) if fit.is_logarithmic else draws, *bounds)


def build_regression_inputs(
    matrix: np.ndarray, columns: Sequence[Column], column_indices: Sequence[int]
) -> np.ndarray:
    """Return centered normal scores, missingness indicators and frequent-label indicators."""
    inputs = [np.zeros(len(matrix), np.float32)]
    for j in column_indices:
        observed_mask = ~np.isnan(cells := matrix[:, j])
        if columns[j].labels:
            codes_by_frequency = np.argsort(
                -np.bincount(cells[observed_mask].astype(np.intp)), kind="stable"
            )
            inputs += [cells == code for code in codes_by_frequency[:_MAX_LABEL_COUNT]]
        else:
            inputs.append(np.zeros(len(matrix), np.float32))
            inputs[-1][observed_mask] = compute_normal_scores(cells[observed_mask])
        inputs.append(observed_mask)
    stacked = np.column_stack(inputs)
    return stacked - stacked.mean(axis=0)


def compute_tobit_loss(
    parameters: np.ndarray, design: np.ndarray, bounds: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the negative log posterior of (slopes, log std), and its gradient.

    A row's two `bounds` are equal where it is observed. Each slope except the first, the
    intercept, has a standard normal prior.
    """
    slopes = parameters[:-1]
    std = np.exp(parameters[-1])
    is_observed = bounds[0] == bounds[1]
    scores = (bounds - design @ slopes) / std
    log_densities = -0.5 * scores**2 - _LOG_SQRT_TWO_PI
    # The probability of an interval is accurate only in the lower tail, so mirror the others.
    low, high = np.where(scores[0] > 0, -scores[::-1], scores)[:, ~is_observed]
    log_masses = special.log_ndtr(high)
    log_masses += np.log(-np.expm1(np.minimum(special.log_ndtr(low) - log_masses, -1e-300)))
    ratios = np.exp(log_densities[:, ~is_observed] - log_masses)
    finite_scores = np.nan_to_num(scores[:, ~is_observed], posinf=0, neginf=0)
    mean_gradient = scores[0].copy()
    std_gradient = scores[0] ** 2 - 1
    mean_gradient[~is_observed] = ratios[0] - ratios[1]
    std_gradient[~is_observed] = ratios[0] * finite_scores[0] - ratios[1] * finite_scores[1]
    log_likelihood = (log_densities[0, is_observed] - parameters[-1]).sum() + log_masses.sum()
    penalized_slopes = np.r_[0, slopes[1:]]
    gradient = np.r_[penalized_slopes - mean_gradient @ design / std, -std_gradient.sum()]
    return 0.5 * penalized_slopes @ penalized_slopes - log_likelihood, gradient


def _fit_tobit(inputs: np.ndarray, bounds: np.ndarray, is_logarithmic: bool) -> TobitFit:
    bounds = _compute_log_bounds(bounds) if is_logarithmic else bounds
    step = len(inputs) // _MAX_ROW_COUNT + 1
    finite_bounds = bounds[np.isfinite(bounds)]
    is_observed = (bounds[0] == bounds[1])[::step]
    center = finite_bounds.mean()
    scale = finite_bounds.std() or 1.0
    design = np.c_[np.ones(len(inputs)), inputs]
    result = optimize.minimize(
        compute_tobit_loss,
        np.zeros(design.shape[1] + 1),
        (design[::step], (bounds[:, ::step] - center) / scale),
        "L-BFGS-B",
        jac=True,
        bounds=[(None, None)] * design.shape[1] + [(-7, 3)],
    )
    # Convert to the column's original units, so that the linear and log fits are comparable.
    log_jacobian = (
        is_observed.sum() * np.log(scale) + is_logarithmic * bounds[0, ::step][is_observed].sum()
    )
    means = center + scale * design @ result.x[:-1]
    return TobitFit(means, scale * np.exp(result.x[-1]), is_logarithmic, -result.fun - log_jacobian)


def _select_inputs(inputs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Keep the `inputs` most correlated with `values`: at most one per ten rows."""
    ranks = stats.rankdata(values)
    correlations = np.abs((ranks - ranks.mean()) @ inputs) / (np.linalg.norm(inputs, axis=0) + 1e-9)
    return inputs[
        :, np.argsort(-correlations, kind="stable")[: min(_MAX_INPUT_COUNT, len(inputs) // 10)]
    ]


def _compute_log_bounds(bounds: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(bounds, 0))
