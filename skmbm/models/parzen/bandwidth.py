"""Fitting of Parzen bandwidths and trends by L-BFGS on the leave-one-out likelihood."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from skmbm._runtime.memory import call_cached
from skmbm._runtime.parallel import Workers
from skmbm.models.parzen.conditional import ParzenConditional, compute_equivalent_std
from skmbm.models.parzen.kernels import ParzenKernels
from skmbm.models.parzen.leave_one_out import (
    MIN_LABEL_BANDWIDTH,
    LeaveOneOutObjective,
    fit_slopes,
    subtract_trend,
)
from skmbm.models.parzen.weights import to_simd_layout
from skmbm.table.duplicates import find_float_duplicate_groups
from skmbm.table.layout import Layout
from skmbm.table.sampling import sample_rows

MAX_KERNELS = 3000
MAX_BANDWIDTH = 1e3  # An input with this bandwidth has no effect.
BANDWIDTH_LIMITS = 1e-6, 1e12  # Outside these, float32 costs overflow or underflow.
_MAX_RARE_FRACTION = 0.02  # Of the total weight, for a label to count as rare.
_TOLERANCE = 1e-5
_PRIOR_PRECISION = 0.3  # Of the normal prior on each log bandwidth, centred on its initial value.


class BandwidthConfig(NamedTuple):
    """User settings for fitting Parzen models."""

    fixed: np.ndarray | None = None  # one bandwidth per column, or None to fit them
    scale: float = 1.0  # multiplies the bandwidths after fitting
    max_kernels: int = MAX_KERNELS
    max_queries: int = 1024  # leave-one-out rows per optimiser step

    def take_columns(self, columns: np.ndarray) -> BandwidthConfig:
        """Return the configuration restricted to `columns`."""
        return self if self.fixed is None else self._replace(fixed=self.fixed[columns])


def fit_joint_kernels(
    table: np.ndarray,
    layout: Layout,
    bandwidth_config: BandwidthConfig,
    seed: int,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> ParzenKernels:
    """Fit Eq. 6 to complete standardised rows; see `fit_parzen_conditional` for arguments."""
    columns = np.arange(table.shape[1])
    objective = build_loo_objective(
        table, columns, layout, 0, bandwidth_config, seed, weights, groups
    )
    bandwidths, _, _ = optimize_bandwidths(
        objective, layout, columns, bandwidth_config, trend=False
    )
    return _build_kernels(objective, objective.rows, columns, bandwidths * bandwidth_config.scale)


def fit_parzen_conditional(
    table: np.ndarray,
    layout: Layout,
    column_index: int,
    inputs: np.ndarray,
    bandwidth_config: BandwidthConfig,
    trend: str | None = None,
    seed: int = 0,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    tolerance: float = _TOLERANCE,
    workers: Workers = Workers(),  # noqa: B008 (it is frozen)
) -> ParzenConditional:
    """Fit Eq. 7, with a linear trend if `trend` is "linear", or is "auto" and it scores higher.

    `table` holds the standardised rows in which `column_index` was observed, with missing
    inputs sampled given the rest of their row. `weights` are frequency weights. `groups`
    holds the duplicate groups from before that sampling, which makes duplicates differ.
    """
    columns = np.array([*inputs, column_index], np.int64)
    layout = layout.take(columns)
    objective = build_loo_objective(
        table, columns, layout, len(inputs), bandwidth_config, seed, weights, groups
    )
    n_slopes = layout.numeric_mask[:-1].sum() * layout.numeric_mask[-1]
    trend_options = (
        {None: [False], "linear": [True], "auto": [False, True]}[trend] if n_slopes else [False]
    )
    settings = layout, columns, bandwidth_config._replace(scale=1.0)
    fits = [
        call_cached(workers, optimize_bandwidths, objective, *settings, use_trend, tolerance)
        for use_trend in trend_options
    ]
    penalty = 3.0 * n_slopes / len(objective.queries)  # Slopes are scored in sample.
    bandwidths, slopes, score = max(fits, key=lambda fit: fit[2] - penalty * (len(fit[1]) > 0))
    rows = subtract_trend(objective.rows, slopes)
    if bandwidth_config.fixed is None and layout.numeric_mask[-1]:
        # The bandwidths were optimised on the query rows, so errors on new rows are larger. Slopes
        # can also align pairs of rows; a lower bound like Silverman's rule keeps that from
        # shrinking the bandwidth of y.
        optimism = min(1 + 4 * len(columns) / len(objective.queries), 1.4)
        min_bandwidth = (
            1.5 * len(rows) ** -0.2 * compute_equivalent_std(score) if len(slopes) else 0
        )
        bandwidths[-1] = np.fmax(bandwidths[-1] * optimism, min_bandwidth)
    kernels = _build_kernels(objective, rows, columns, bandwidths * bandwidth_config.scale)
    return ParzenConditional(kernels, slopes if len(slopes) else None, score)


def build_loo_objective(
    table: np.ndarray,
    columns: np.ndarray,
    layout: Layout,
    n_given: int,
    bandwidth_config: BandwidthConfig,
    seed: int,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> LeaveOneOutObjective:
    """Select the kernels and the query rows, within the limits of `bandwidth_config`."""
    if not len(table):
        table = np.zeros((1, table.shape[1]))
        weights = None
        groups = None
    row_indices, weights = sample_kernels(
        table[:, columns], layout.n_labels, bandwidth_config.max_kernels, seed, weights
    )
    queries = np.sort(
        np.random.default_rng(seed).permutation(len(row_indices))[: bandwidth_config.max_queries]
    )
    # Use all columns: rows that agree only in `columns` are not duplicates.
    groups = (
        find_float_duplicate_groups(table[row_indices]) if groups is None else groups[row_indices]
    )
    if np.ptp(groups) == 0:  # Excluding the only group would leave no kernels.
        groups = np.arange(len(row_indices), dtype=float)
    relative_weights = weights / weights.mean() if np.ptp(weights) else None
    return LeaveOneOutObjective(
        table[row_indices][:, columns], layout.n_labels, n_given, groups, queries, relative_weights
    )


def sample_kernels(
    matrix: np.ndarray, n_labels: np.ndarray, n_rows: int, seed: int, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return `sample_rows` with every label, since a label without a kernel is unseen."""
    return sample_rows(
        matrix, n_labels, n_rows, seed, weights, keep_all_labels=bool(n_labels.any())
    )


def optimize_bandwidths(
    objective: LeaveOneOutObjective,
    layout: Layout,
    columns: np.ndarray,
    bandwidth_config: BandwidthConfig,
    trend: bool,
    tolerance: float = _TOLERANCE,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the optimal bandwidths, the slopes (empty without `trend`) and their score.

    The search stops when a step gains less than `tolerance` per row.
    """
    rows = objective.rows
    n_axes = len(columns)
    n_given = objective.n_given
    min_bandwidths = np.where(layout.numeric_mask, layout.rounding_std, MIN_LABEL_BANDWIDTH)
    initial_bandwidths = np.where(layout.numeric_mask, len(rows) ** (-1 / (4 + n_axes)), 0.5)
    slopes = np.empty(0)
    noise_std = 0.5
    if trend:
        slopes = fit_slopes(rows, layout.numeric_mask, precision=1e-3)
        noise_std = float(subtract_trend(rows, slopes)[:, -1].std())
        initial_bandwidths[:-1] *= 2
    if n_given and layout.numeric_mask[-1]:
        initial_bandwidths[-1] = 0.5 * noise_std
    lower = np.log(min_bandwidths)
    upper = np.full(n_axes, np.log(MAX_BANDWIDTH))
    prior_mean = np.log(np.maximum(initial_bandwidths, min_bandwidths))
    if bandwidth_config.fixed is not None:
        prior_mean = lower = upper = np.log(
            np.clip(bandwidth_config.fixed[columns], *BANDWIDTH_LIMITS)
        )
    if len(rows) < 2 or (bandwidth_config.fixed is not None and not trend and not n_given):
        return np.exp(prior_mean), slopes, np.nan
    prior_precision = _PRIOR_PRECISION / len(objective.queries)
    # Slopes are in units of `noise_std`, so their curvature is comparable to the bandwidths'.
    parameter_scales = np.r_[
        np.ones(n_axes), np.full(len(slopes), max(noise_std, min_bandwidths[-1]))
    ]

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(parameters * parameter_scales)
        offsets = parameters[:n_axes] - prior_mean
        gradient[:n_axes] -= prior_precision * offsets
        return 0.5 * prior_precision * offsets @ offsets - value, -gradient * parameter_scales

    bounds = [*zip(lower, upper, strict=True), *[(None, None)] * len(slopes)]
    options = {"maxiter": 100, "ftol": tolerance, "gtol": 1e-4}
    initial_parameters = np.r_[prior_mean, slopes] / parameter_scales
    solve = partial(
        minimize, compute_loss, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    result = solve(initial_parameters)
    if bandwidth_config.fixed is None and (
        axes := _find_axes_to_narrow(objective, result.x * parameter_scales)
    ):
        prior_mean[axes] = result.x[axes] = np.log(MIN_LABEL_BANDWIDTH)
        result = solve(result.x)
    best_parameters = result.x * parameter_scales
    offsets = result.x[:n_axes] - prior_mean
    return (
        np.exp(best_parameters[:n_axes]),
        best_parameters[n_axes:],
        0.5 * prior_precision * offsets @ offsets - result.fun,
    )


def _find_axes_to_narrow(objective: LeaveOneOutObjective, parameters: np.ndarray) -> list[int]:
    """Return the axes with a rare label that score higher at `MIN_LABEL_BANDWIDTH`.

    A rare label gains only once frequent labels no longer dominate its kernel weights, and
    the gradient does not lead to that optimum.
    """
    rare_axes = []
    for axis in np.flatnonzero(objective.n_labels).tolist():
        label_weights = np.bincount(objective.rows[:, axis].astype(np.intp), objective.weights)
        if label_weights[label_weights > 0].min() < _MAX_RARE_FRACTION * label_weights.sum():
            rare_axes.append(axis)
    if not rare_axes:
        return []
    parameter_indices = np.arange(len(parameters))
    baseline_score = objective(parameters)[0]
    candidates = (
        np.where(parameter_indices == axis, np.log(MIN_LABEL_BANDWIDTH), parameters)
        for axis in rare_axes
    )
    return [
        axis
        for axis, candidate in zip(rare_axes, candidates, strict=True)
        if objective(candidate)[0] > baseline_score
    ]


def _build_kernels(
    objective: LeaveOneOutObjective, rows: np.ndarray, columns: np.ndarray, bandwidths: np.ndarray
) -> ParzenKernels:
    bandwidths = np.clip(bandwidths, *BANDWIDTH_LIMITS)
    return ParzenKernels(
        to_simd_layout(rows), len(rows), columns, bandwidths, objective.n_labels, objective.weights
    )
