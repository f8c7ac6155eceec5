"""Leave-one-out likelihood of Parzen bandwidths and slopes, with its gradient."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skmbm._runtime.jit import kernel
from skmbm._runtime.parallel import split_row_batches
from skmbm._runtime.simd import (
    LANE_COUNT,
    PADDING_LOG_WEIGHT,
    absolute,
    copy_aligned,
    exp,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    store,
    to_lanes,
    zeros,
)
from skmbm.models.parzen.kernels import compute_log_normalizers
from skmbm.models.parzen.weights import build_simd_log_weights, to_simd_layout
from skmbm.numerics.linear import solve_ridge

MIN_LABEL_BANDWIDTH = 0.15  # A mismatch then has weight 2e-10.


@dataclass(frozen=True)
class LeaveOneOutObjective:
    """The mean leave-one-out log density of the last columns of complete rows, given the others.

    Its parameters are the log bandwidths, followed by any slopes.

    Attributes
    ----------
    rows : ndarray of shape (kernels, axes)
    n_labels : ndarray of shape (axes,)
    n_given : int
        0 for the joint density, and axes - 1 for a conditional.
    groups : ndarray of shape (kernels,)
        Rows of one group are left out together.
    queries : ndarray
        Indices of the scored rows.
    weights : ndarray of shape (kernels,) or None
        Kernel weights with mean 1. None means uniform weights.
    """

    rows: np.ndarray
    n_labels: np.ndarray
    n_given: int
    groups: np.ndarray
    queries: np.ndarray
    weights: np.ndarray | None = None

    def __call__(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the objective's value and gradient at `parameters`."""
        values, gradients = self.evaluate_queries(parameters)
        return float(self.query_weights @ values), self.query_weights @ gradients

    @cached_property
    def query_weights(self) -> np.ndarray:
        """The normalised weight of each query in the mean."""
        weights = np.ones(len(self.queries)) if self.weights is None else self.weights[self.queries]
        return weights / weights.sum()

    def evaluate_queries(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and gradient of each query at `parameters`."""
        n_axes = self.rows.shape[1]
        n_given = self.n_given
        bandwidths = np.exp(parameters[:n_axes])
        slopes = parameters[n_axes:]
        rows = subtract_trend(self.rows, slopes)
        values, log_weights, groups, workspace = self._simd_arrays
        values[-1].reshape(-1)[: len(rows)] = rows[:, -1]
        # The square of a difference between labels is capped at 1.
        metric = np.array([0.5 / bandwidths**2, np.where(self.n_labels, 1, np.inf)], np.float32)
        kernel_args = values, log_weights, groups, metric, n_given
        scores = np.empty(len(self.queries))
        gradients = np.empty((len(self.queries), len(parameters)))
        for batch in split_row_batches(len(self.queries), values.size // LANE_COUNT):
            queries = rows[self.queries[batch]]
            query_groups = self.groups[self.queries[batch]]
            _compute_loo_scores(
                *kernel_args, queries, query_groups, workspace, scores[batch], gradients[batch]
            )
        log_normalizers = compute_log_normalizers(bandwidths, self.n_labels)[n_given:]
        label_gradients = -np.expm1(-np.abs(log_normalizers)) / bandwidths[n_given:] ** 2
        gradients[:, n_given:n_axes] -= np.where(self.n_labels[n_given:] > 0, label_gradients, 1)
        gradients[:, n_axes:] *= (self.n_labels[: len(slopes)] == 0) / bandwidths[-1] ** 2
        return scores - log_normalizers.sum(), gradients

    @cached_property
    def _simd_arrays(self) -> tuple[np.ndarray, ...]:
        log_weights = build_simd_log_weights(len(self.rows), self.weights)
        workspace = copy_aligned(np.zeros((2, *log_weights.shape)))
        return to_simd_layout(self.rows), log_weights, to_lanes(self.groups), workspace


def fit_slopes(
    rows: np.ndarray, numeric_mask: np.ndarray, precision: float, weights: np.ndarray | None = None
) -> np.ndarray:
    """Regress the last column of `rows` on the others in `numeric_mask`, with ridge `precision`."""
    inputs = rows[:, :-1] - np.average(rows[:, :-1], axis=0, weights=weights)
    return solve_ridge(inputs * numeric_mask[:-1], rows[:, -1], precision, weights)


def subtract_trend(rows: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Return a copy of `rows` with the linear trend `slopes` subtracted from the last column."""
    detrended_rows = np.array(rows, order="C")
    detrended_rows[:, -1] -= rows[:, : len(slopes)] @ slopes
    return detrended_rows


@kernel
def _compute_loo_scores(
    values: np.ndarray,
    log_weights: np.ndarray,
    groups: np.ndarray,
    metric: np.ndarray,
    n_given: int,
    queries: np.ndarray,
    query_groups: np.ndarray,
    workspace: np.ndarray,
    results: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """Write each query's log(mass over all axes / mass over the given axes), and its gradient.

    `workspace` holds kernel scores, then weights: layer 0 for the given axes, 1 for all axes.
    """
    target_axis = len(values) - 1
    n_blocks = len(groups)
    for row in range(len(queries)):
        for block in range(n_blocks):
            is_same_group = maximum(1.0 - absolute(load(groups, block) - query_groups[row]), 0.0)
            store(
                workspace, (0, block), load(log_weights, block) + is_same_group * PADDING_LOG_WEIGHT
            )
        for axis in range(len(values)):
            query_value = queries[row, axis]
            cost = metric[0, axis]
            max_square = metric[1, axis]
            source = int(axis > n_given)
            target = int(axis >= n_given)
            for block in range(n_blocks):
                offset = load(values, (axis, block)) - query_value
                score = load(workspace, (source, block)) - cost * minimum(
                    offset * offset, max_square
                )
                store(workspace, (target, block), score)
        max_score, mass = _exponentiate_scores(workspace, 0)
        joint_max_score, joint_mass = _exponentiate_scores(workspace, 1)
        results[row] = (
            np.float64(joint_max_score) - max_score + np.log(np.float64(joint_mass) / mass)
        )
        for axis in range(len(values)):
            query_value = queries[row, axis]
            max_square = metric[1, axis]
            gradient_sum = zeros(workspace)
            joint_factor = 1 / joint_mass
            marginal_factor = (axis < n_given) / mass
            for block in range(n_blocks):
                offset = load(values, (axis, block)) - query_value
                weight_difference = (
                    load(workspace, (1, block)) * joint_factor
                    - load(workspace, (0, block)) * marginal_factor
                )
                gradient_sum += weight_difference * minimum(offset * offset, max_square)
            gradients[row, axis] = 2 * metric[0, axis] * reduce_sum(gradient_sum)
        for axis in range(gradients.shape[1] - len(values)):
            query_value = queries[row, axis]
            y = queries[row, target_axis]
            gradient_sum = zeros(workspace)
            for block in range(n_blocks):
                error = load(workspace, (1, block)) * (y - load(values, (target_axis, block)))
                gradient_sum += error * (query_value - load(values, (axis, block)))
            gradients[row, len(values) + axis] = reduce_sum(gradient_sum) / joint_mass


@kernel
def _exponentiate_scores(workspace: np.ndarray, layer: int) -> tuple[float, float]:
    """Replace the scores in `layer` by exp(score - max); return the max and their sum."""
    lane_maxima = load(workspace, (layer, 0))
    sums = zeros(workspace)
    for block in range(workspace.shape[1]):
        lane_maxima = maximum(lane_maxima, load(workspace, (layer, block)))
    max_score = reduce_max(lane_maxima)
    for block in range(workspace.shape[1]):
        weight = exp(load(workspace, (layer, block)) - max_score)
        store(workspace, (layer, block), weight)
        sums += weight
    return max_score, reduce_sum(sums)
