"""Selection and fitting of a regression's error process: random slopes and temporal components."""

from dataclasses import replace

import numpy as np

from skmbm.groups.dependence_tests import compute_clustering_scores
from skmbm.groups.likelihood import (
    MAX_STEP_COUNT,
    ProcessPrior,
    build_initial_points,
    build_process_posterior,
)
from skmbm.groups.panel_index import MIN_GROUP_COUNT
from skmbm.groups.state_space import GroupProcess, ObservedSeries

_MAX_SLOPE_COUNT = 2
_INITIAL_SLOPE_VARIANCE_FRACTION = 0.03
_MIN_SLOPE_SCORE = 0.5  # Low, because omitting a random slope biases standard errors downward.
_MIN_TEMPORAL_EVIDENCE = 3.0  # In nats, for the four temporal parameters.
_INITIAL_STEP_COUNT = 2  # Enough to select the random slopes.


def fit_error_process(
    initial_process: GroupProcess,
    series: ObservedSeries,
    residuals: np.ndarray,
    candidates: np.ndarray,
) -> tuple[GroupProcess, np.ndarray]:
    """Return the fitted process and the indices of the `candidates` with random slopes.

    If there is a time column, it is the last column of `candidates`.
    """
    variance = float(np.nanmean(residuals**2)) + 1e-9
    initial_points = build_initial_points(
        initial_process.time_unit, variance, initial_process.season
    )
    posterior = build_process_posterior(
        initial_process, series, residuals, ProcessPrior.from_variance(initial_process, variance)
    )
    starts = [initial_process.parameters, *initial_points]
    n_groups = len(series.panel.group_starts) if residuals.shape[1] == 1 else 0
    if n_groups < 2:
        process = posterior.maximize_objective(starts, _INITIAL_STEP_COUNT + MAX_STEP_COUNT)[0]
        return process, np.empty(0, int)
    process = posterior.maximize_objective(starts, _INITIAL_STEP_COUNT)[0]
    slope_indices = _select_random_slopes(process, series, candidates, residuals)
    has_time_slopes = initial_process.time_unit is not None and n_groups >= MIN_GROUP_COUNT
    if has_time_slopes:
        slope_indices = np.union1d(slope_indices, [candidates.shape[1] - 1])
    series = series._replace(slope_inputs=candidates[:, slope_indices])
    process, log_posterior = _fit_with_slopes(process, series, residuals, variance)
    if has_time_slopes:
        # In short series a temporal component is confounded with the slope on time, but it predicts
        # mean reversion, which is wrong for subjects who drop out.
        static_process, static_log_posterior = _fit_with_slopes(
            GroupProcess(initial_points[0][:2], None), series, residuals, variance
        )
        if static_log_posterior > log_posterior - _MIN_TEMPORAL_EVIDENCE:
            process = static_process
    return process, slope_indices


def _fit_with_slopes(
    process: GroupProcess, series: ObservedSeries, residuals: np.ndarray, variance: float
) -> tuple[GroupProcess, float]:
    """Add the random slopes of `series`, fit, and return the process and its log posterior."""
    slope_parameters = np.tile(
        [np.log(_INITIAL_SLOPE_VARIANCE_FRACTION * variance), 0.0], series.slope_inputs.shape[1]
    )
    process = replace(process, parameters=np.r_[process.parameters, slope_parameters])
    posterior = build_process_posterior(
        process, series, residuals, ProcessPrior.from_variance(process, variance)
    )
    return posterior.maximize_objective([process.parameters])


def _select_random_slopes(
    process: GroupProcess, series: ObservedSeries, candidates: np.ndarray, residuals: np.ndarray
) -> np.ndarray:
    """Return the indices of the `candidates` with the highest score test statistics."""
    panel = series.panel.take(np.flatnonzero(series.observed))
    whitened = process.build_state_space(series).whiten(candidates, residuals)
    scores = compute_clustering_scores(whitened[:, :-1] * whitened[:, -1:], panel)
    top_indices = np.argsort(-scores, kind="stable")[:_MAX_SLOPE_COUNT]
    return top_indices[scores[top_indices] > _MIN_SLOPE_SCORE]
