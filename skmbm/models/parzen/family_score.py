"""The family score that structure searches compare: how well inputs predict a column.

It is the leave-one-out likelihood of a Parzen conditional on the normal scores of the
table, so it is invariant to increasing transformations of a column.
"""

from typing import NamedTuple

import numpy as np

from skmbm.models.parzen.leave_one_out import (
    MIN_LABEL_BANDWIDTH,
    LeaveOneOutObjective,
    fit_slopes,
    subtract_trend,
)
from skmbm.numerics.optimize import Derivatives, maximize_newton
from skmbm.numerics.statistics import compute_normal_scores

_INITIAL_BANDWIDTH = 0.5
_MAX_BANDWIDTH = 10.0
_MIN_NUMERIC_BANDWIDTH = 0.015
_MAX_STEP_COUNT = 12
_MAX_STEP_SIZE = 0.9  # In log bandwidths.
_MIN_CURVATURE = 0.003  # Keeps the step finite for a bandwidth that has no effect.
_TOLERANCE = 1.0  # In nats over all the scored rows.


class FamilyFit(NamedTuple):
    """The optimal bandwidths (inputs, then target) and their mean log density."""

    inputs: tuple[int, ...]
    bandwidths: np.ndarray
    score: float


class FamilyScorer:
    """Scorer of any column given any set of inputs.

    Parameters
    ----------
    completed : ndarray of shape (rows, columns)
        Rows in random order, with missing values imputed by sampling.
    n_labels : ndarray of shape (columns,)
        0 for a numeric column.
    groups, weights : ndarray of shape (rows,)
        The rows' `find_float_duplicate_groups`, and their frequency weights.
    seed : int
    ordinal_mask : ndarray of shape (columns,), optional
        Categorical columns that are treated as numeric when they are inputs.
    """

    def __init__(
        self,
        completed: np.ndarray,
        n_labels: np.ndarray,
        groups: np.ndarray,
        weights: np.ndarray,
        seed: int,
        ordinal_mask: np.ndarray | None = None,
    ) -> None:
        self.n_labels = n_labels
        self.groups = groups
        self.weights = weights
        self.input_labels = n_labels if ordinal_mask is None else n_labels * ~ordinal_mask
        self.inputs = np.where(self.input_labels, completed, _transform_to_normal_scores(completed))
        # Break a target's ties at random, or they would dominate the likelihood.
        noise = 1e-9 * np.random.default_rng(seed).random(completed.shape)
        target_scores = _transform_to_normal_scores(self.inputs + noise)
        self.targets = np.where(n_labels, completed, target_scores)

    def fit(
        self,
        column_index: int,
        inputs: tuple[int, ...],
        rows: np.ndarray,
        n_scored: int,
        warm_start: FamilyFit | None = None,
        trend: bool = True,
    ) -> FamilyFit:
        """Score the first `n_scored` of `rows`, starting from the bandwidths of `warm_start`.

        A linear `trend` is slower, and helps when there are more than a few `inputs`.
        """
        if len(rows) < 3 or np.ptp(self.groups[rows]) == 0:
            return FamilyFit(inputs, np.full(len(inputs) + 1, _MAX_BANDWIDTH), 0.0)
        n_labels = np.append(self.input_labels[list(inputs)], self.n_labels[column_index])
        values = np.column_stack(
            [self.inputs[rows[:, None], list(inputs)], self.targets[rows, column_index]]
        )
        weights = self.weights[rows] / self.weights[rows].mean()
        slopes = np.empty(0)
        target_bandwidth = _INITIAL_BANDWIDTH
        if n_labels[-1]:
            background = np.full(len(rows), 1 / n_labels[-1])
        else:
            background = np.exp(-(values[:, -1] ** 2) / 2) / np.sqrt(2 * np.pi)
            slopes = fit_slopes(values, n_labels == 0, 1.0, weights) if trend else slopes
            target_bandwidth = 0.3 * subtract_trend(values, slopes)[:, -1].std()

        warm_bandwidths = (
            dict(zip(warm_start.inputs, warm_start.bandwidths, strict=False)) if warm_start else {}
        )
        # Distances grow with the input count, so the bandwidth must too.
        initial_bandwidth = _INITIAL_BANDWIDTH * max(len(inputs) / 3, 1) ** 0.5
        bandwidths = [
            *(warm_bandwidths.get(j, initial_bandwidth) for j in inputs),
            min(target_bandwidth, warm_start.bandwidths[-1]) if warm_start else target_bandwidth,
        ]
        query_indices = np.arange(min(len(rows), n_scored))
        objective = LeaveOneOutObjective(
            values, n_labels, len(inputs), self.groups[rows], query_indices, weights
        )
        min_log_bandwidths = np.log(np.where(n_labels, MIN_LABEL_BANDWIDTH, _MIN_NUMERIC_BANDWIDTH))
        slope_bounds = np.full(len(slopes), np.inf)
        bounds = (
            np.append(min_log_bandwidths, -slope_bounds),
            np.append(np.full(len(min_log_bandwidths), np.log(_MAX_BANDWIDTH)), slope_bounds),
        )
        best_parameters, score = _maximize_objective(
            objective, np.append(np.log(bandwidths), slopes), bounds, background
        )
        return FamilyFit(inputs, np.exp(best_parameters[: len(bandwidths)]), score)


def _maximize_objective(
    objective: LeaveOneOutObjective,
    parameters: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    background: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Return the optimal log bandwidths and slopes, and their score, to `_TOLERANCE`.

    These are Newton steps whose curvature is the covariance of the rows' gradients (Berndt,
    Hall, Hall and Hausman, 1974), so two or three usually suffice. The `background` density
    has the weight of one kernel, so that a row without neighbours cannot dominate the score.
    """
    query_weights = objective.query_weights
    n_scored = len(objective.queries)
    log_background = np.log(background[:n_scored] / len(background))

    def evaluate(point: np.ndarray) -> tuple[float, Derivatives]:
        log_densities, gradients = objective.evaluate_queries(point)
        smoothed_log_densities = np.logaddexp(log_densities, log_background)

        def compute_derivatives() -> tuple[np.ndarray, np.ndarray]:
            row_gradients = gradients * np.exp(log_densities - smoothed_log_densities)[:, None]
            gradient = query_weights @ row_gradients
            centered = row_gradients - gradient
            covariance = (centered.T * query_weights) @ centered
            return gradient, covariance + _MIN_CURVATURE * np.eye(len(point))

        return float(query_weights @ smoothed_log_densities), compute_derivatives

    return maximize_newton(
        evaluate, parameters, _MAX_STEP_COUNT, _TOLERANCE / n_scored, _MAX_STEP_SIZE, bounds
    )


def _transform_to_normal_scores(table: np.ndarray) -> np.ndarray:
    return np.apply_along_axis(compute_normal_scores, 0, table)
