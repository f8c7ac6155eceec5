"""The likelihood that a random slope contributes to the conditional of its input.

If y has a slope on x that differs between groups, the conditional of x is not a regression
on y with a random slope: imputing with one loses a quarter of the slope variance. Instead,
the conditional under the fixed slope is multiplied by the ratio of the likelihoods of y
under the group's slope and under the fixed slope.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skmbm.groups.mixed_regression import MixedRegression
from skmbm.groups.panel_index import replace_nan
from skmbm.groups.state_space import GroupProcess, ObservedSeries

_MAX_VARIANCE_RATIO = 2.0  # Limits how much a flat slope widens the input's conditional.
_CONDITIONAL_NOISE_FRACTION = 0.6  # Of the noise variance; the chain's conditional samples it.

# Of a slope's variance to the sampling variance of a group's slope. Below it, losing a quarter of
# the former lowers the standard error of the fixed slope by 2% at most.
_MIN_SLOPE_VARIANCE_RATIO = 0.2


class SlopeLikelihood(NamedTuple):
    """One draw of y = other effects + (fixed_slope + random_slopes) * x + noise, per row."""

    partial_residuals: np.ndarray  # y - other effects; NaN where y is missing
    fixed_slope: float
    random_slopes: np.ndarray
    noise_variances: np.ndarray

    @classmethod
    def sample_posterior(
        cls,
        process: GroupProcess,
        series: ObservedSeries,
        residuals: np.ndarray,
        slope_index: int,
        fixed_slope: float,
        rng: np.random.Generator,
    ) -> SlopeLikelihood:
        """Sample the random effects of a static `process`, and separate slope `slope_index`."""
        system = process.build_state_space(series)
        signal, states = system.sample_static_effects(residuals[:, None], rng)
        log_variance, intercept_loading = get_slope_parameters(process, slope_index)
        slopes = intercept_loading * states[:, 0, 0]
        slopes += np.exp(log_variance / 2) * states[:, 0, 1 + slope_index]
        slopes = slopes[series.panel.group_ids]
        inputs = series.slope_inputs[:, slope_index]
        partial_residuals = residuals - signal[:, 0] + (fixed_slope + slopes) * inputs
        return cls(partial_residuals, fixed_slope, slopes, system.noise_variances)


def apply_slope_likelihoods(
    means: np.ndarray,
    noise_variance: float,
    values: np.ndarray,
    likelihoods: list[SlopeLikelihood],
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the chain's auxiliary feature for an input with `means` under the fixed slopes.

    `likelihoods` make the variance differ by row, so the part above a common fraction of
    `noise_variance` is sampled here.
    """
    precisions = np.full(len(means), 1 / noise_variance)
    natural_means = means / noise_variance
    for partial_residuals, fixed_slope, random_slopes, variances in likelihoods:
        observed_mask = ~np.isnan(partial_residuals)
        precisions += observed_mask * random_slopes * (2 * fixed_slope + random_slopes) / variances
        natural_means += replace_nan(random_slopes * partial_residuals / variances)
    clipped_precisions = np.maximum(precisions, 1 / (_MAX_VARIANCE_RATIO * noise_variance))
    means = means + (natural_means - precisions * means) / clipped_precisions
    conditional_variance = _CONDITIONAL_NOISE_FRACTION * noise_variance
    excess_variance = np.maximum(1 / clipped_precisions - conditional_variance, 0)
    weights = np.where(
        np.isnan(values), 0.0, excess_variance / (excess_variance + conditional_variance)
    )
    innovations = np.sqrt(excess_variance * (1 - weights)) * rng.standard_normal(len(means))
    return means + weights * replace_nan(values - means) + innovations


def get_slope_parameters(process: GroupProcess, slope_index: int) -> np.ndarray:
    """Return the log variance of slope `slope_index`, and its loading on the intercept."""
    return process.parameters[process.n_base_parameters + 2 * slope_index :][:2]


def compute_slope_variance(process: GroupProcess, slope_index: int) -> float:
    """Return the variance of slope `slope_index`, including the part tied to the intercept."""
    log_variance, intercept_loading = get_slope_parameters(process, slope_index)
    return float(np.exp(log_variance) + intercept_loading**2)


def drop_slope(process: GroupProcess, slope_index: int) -> GroupProcess:
    """Return `process` without random slope `slope_index`."""
    start = process.n_base_parameters + 2 * slope_index
    return replace(process, parameters=np.delete(process.parameters, [start, start + 1]))


def link_slopes(
    regressions: dict[int, MixedRegression], column_of_feature: np.ndarray, group_size: float
) -> tuple[dict[int, MixedRegression], dict[int, list[int]]]:
    """Return `regressions` and, per input column, the columns with a random slope on it.

    Random slopes of two columns on each other are redundant, so the weaker is dropped.
    Columns with temporal components are excluded, since those can absorb nearly all the noise.
    So are slopes that are negligible in groups of the mean `group_size`.
    """
    strengths = {
        (column, int(column_of_feature[regression.design.inputs[input_index]])): (
            compute_slope_variance(regression.process, slope_index)
            * regression.design.scales[input_index] ** 2
            / np.exp(regression.process.parameters[0])
        )
        for column, regression in regressions.items()
        for slope_index, input_index in enumerate(regression.slope_indices)
        if regression.process.time_unit is None and input_index < len(regression.design.inputs)
    }
    regressions = dict(regressions)
    slope_response_columns = dict[int, list[int]]()
    for (column, input_column), strength in strengths.items():
        if (
            len(regressions[input_column].target_dimensions) > 1
            or regressions[input_column].process.time_unit is not None
        ):
            continue
        if (strength, column) > (strengths.get((input_column, column), 0.0), input_column):
            if strength * group_size > _MIN_SLOPE_VARIANCE_RATIO:
                slope_response_columns.setdefault(input_column, []).append(column)
        else:
            regression = regressions[column]
            slope_index = find_slope_index(
                regression, int(regressions[input_column].target_dimensions[0])
            )
            slope_indices = np.delete(regression.slope_indices, slope_index)
            process = drop_slope(regression.process, slope_index)
            regressions[column] = replace(regression, slope_indices=slope_indices, process=process)
    return regressions, slope_response_columns


def find_slope_index(regression: MixedRegression, dimension: int) -> int:
    """Return the index of the random slope of `regression` on `dimension`."""
    return regression.slope_indices.tolist().index(
        regression.design.inputs.tolist().index(dimension)
    )
