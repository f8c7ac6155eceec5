"""Kernels for the steps that each update of a chain repeats, other than the Kalman filter."""

import math

import numpy as np

from skmbm._runtime.jit import compact_kernel


@compact_kernel
def write_row_terms(
    covariates: np.ndarray,
    inputs: np.ndarray,
    expected: np.ndarray,
    factors: np.ndarray,
    moderator_indices: np.ndarray,
    spline_indices: np.ndarray,
    knots: np.ndarray,
    interaction_count: int,
    terms: np.ndarray,
) -> None:
    """Write the leading columns of `terms`.

    They are 1, `covariates`, `inputs`, `expected`, the moderators among `covariates` times
    `factors`, the ramps between `knots` of the spline inputs, and the pairwise products of the
    first `interaction_count` of `factors`. A ramp is 0 where its input is.
    """
    for row in range(len(terms)):
        terms[row, 0] = 1.0
        start = _copy_row(covariates, row, terms, np.uintp(1))
        start = _copy_row(inputs, row, terms, start)
        index = _copy_row(expected, row, terms, start)
        for moderator in moderator_indices:
            for j in range(factors.shape[1]):
                terms[row, index] = covariates[row, moderator] * factors[row, j]
                index += np.uintp(1)
        for j in spline_indices:
            value = inputs[row, j]
            for k in range(len(knots) - 1):
                lower = knots[k]
                upper = knots[k + 1]
                terms[row, index] = min(max(value, lower), upper) - min(max(0.0, lower), upper)
                index += np.uintp(1)
        for j in range(interaction_count):
            for k in range(j):
                terms[row, index] = factors[row, j] * factors[row, k]
                index += np.uintp(1)


@compact_kernel
def _copy_row(source: np.ndarray, row: int, terms: np.ndarray, index: np.uintp) -> np.uintp:
    for j in range(source.shape[1]):
        terms[row, index] = source[row, j]
        index += np.uintp(1)
    return index


@compact_kernel
def write_state_spaces(
    points: np.ndarray,
    base_count: int,
    lags: np.ndarray,
    missing_time_rows: np.ndarray,
    slope_inputs: np.ndarray,
    drift_inputs: np.ndarray,
    intercept_variances: np.ndarray,
    added_variances: np.ndarray,
    transitions: np.ndarray,
    loadings: np.ndarray,
    noise_variances: np.ndarray,
) -> None:
    """Write the `kalman` system of each of `points`, which are `GroupProcess.parameters`.

    The states are the intercept, the slopes, the drifts, the rough and the two smooth states.
    `transitions` and `loadings` must be zeros on entry.
    """
    row_count, slope_count = slope_inputs.shape
    rough_index = 1 + slope_count + drift_inputs.shape[1]
    for k in range(len(points)):
        point = points[k]
        noise = math.exp(point[0])
        intercept = math.exp(point[1])
        for row in range(row_count):
            noise_variances[k, row] = noise + added_variances[row]
            loadings[k, row, 0] = math.sqrt(intercept + intercept_variances[row])
        for j in range(slope_count):
            std = math.exp(point[base_count + 2 * j] / 2)
            intercept_loading = point[base_count + 2 * j + 1]
            for row in range(row_count):
                loadings[k, row, 0] += intercept_loading * slope_inputs[row, j]
                loadings[k, row, 1 + j] = std * slope_inputs[row, j]
        transitions[k, : len(lags), : 1 + slope_count] = 1.0
        if base_count == 2:
            continue
        rough_std = math.exp(point[2] / 2)
        smooth_std = math.exp(point[4] / 2)
        rough_rate = math.exp(-point[3])
        smooth_rate = math.exp(-point[5])
        for i, lag in enumerate(lags):
            decay = math.exp(-lag * smooth_rate)
            coupling = decay * lag * smooth_rate
            transitions[k, i, rough_index] = math.exp(-lag * rough_rate)
            transitions[k, i, rough_index + 1] = decay + coupling
            transitions[k, i, rough_index + 2] = decay - coupling
            transitions[k, i, rough_index + 3] = coupling
        loadings[k, :, rough_index] = rough_std
        loadings[k, :, rough_index + 1] = smooth_std
        if drift_inputs.shape[1]:
            start = 1 + slope_count
            amplitude_std = math.exp(point[6] / 2)
            harmonic_std = math.exp(point[8] / 2)
            amplitude_rate = math.exp(-point[7])
            harmonic_rate = math.exp(-point[9])
            for i, lag in enumerate(lags):
                transitions[k, i, start] = math.exp(-lag * amplitude_rate)
                transitions[k, i, start + 1 : rough_index] = math.exp(-lag * harmonic_rate)
            for row in range(row_count):
                for j in range(drift_inputs.shape[1]):
                    std = harmonic_std if j else amplitude_std
                    loadings[k, row, np.uintp(start + j)] = std * drift_inputs[row, j]
        for row in missing_time_rows:  # Their temporal components count as noise.
            loadings[k, row, 1 + slope_count :] = 0.0
            noise_variances[k, row] += rough_std**2 + smooth_std**2


@compact_kernel
def sample_static_states(
    group_starts: np.ndarray,
    loadings: np.ndarray,
    noise_variances: np.ndarray,
    observed: np.ndarray,
    values: np.ndarray,
    states: np.ndarray,
    signal: np.ndarray,
    factor: np.ndarray,
) -> None:
    """Convert standard normal `states` (groups, columns, states) to posterior draws in place.

    The model is that of `kalman`, with states that are constant within a group. `signal` receives
    the noise-free `values`. `factor` is a workspace of shape (states + columns, states).
    """
    group_count, column_count, size = states.shape
    for group in range(group_count):
        start = np.uintp(group_starts[group])
        stop = np.uintp(group_starts[group + 1] if group + 1 < group_count else len(values))
        # The Cholesky factor L of the precision, above the rows of inverse(L) @ moments.
        for a in range(size + column_count):
            source = loadings if a < size else values
            j = np.uintp(a if a < size else a - size)
            for b in range(min(a + 1, size)):
                total = 1.0 * (a == b)
                for row in range(start, stop):
                    product = source[row, j] * loadings[row, b] / noise_variances[row]
                    total += product if observed[row] else 0.0
                for k in range(b):
                    total -= factor[a, k] * factor[b, k]
                factor[a, b] = math.sqrt(max(total, 1.0)) if a == b else total / factor[b, b]
        for column in range(column_count):
            for a in range(size - 1, -1, -1):
                total = factor[size + column, a] + states[group, column, a]
                for b in range(a + 1, size):
                    total -= factor[b, a] * states[group, column, b]
                states[group, column, a] = total / factor[a, a]
            for row in range(start, stop):
                total = 0.0
                for a in range(size):
                    total += loadings[row, a] * states[group, column, a]
                signal[row, column] = total


@compact_kernel
def write_mean_scores(
    codes: np.ndarray,
    features: np.ndarray,
    dimensions: np.ndarray,
    scores: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Write the z-scores of the group means of `features[:, dimensions]`; 0 without a value.

    `scores` and `counts`, of shape (groups, dimensions), must be zeros on entry.
    """
    for row in range(len(codes)):
        for j in range(len(dimensions)):
            value = features[row, dimensions[j]]
            if not math.isnan(value):
                scores[codes[row], j] += value
                counts[codes[row], j] += 1
    for j in range(len(dimensions)):
        group_count = 0
        total = 0.0
        for group in range(len(scores)):
            if counts[group, j]:
                scores[group, j] /= counts[group, j]
                total += scores[group, j]
                group_count += 1
        square_sum = 0.0
        for group in range(len(scores)):
            if counts[group, j]:
                scores[group, j] -= total / group_count
                square_sum += scores[group, j] ** 2
        scale = math.sqrt(square_sum / max(group_count, 1) + 1e-9)
        for group in range(len(scores)):
            scores[group, j] /= scale
