"""The Kalman filter and smoother for one observation per row.

A row's value is ``loadings[row] @ state`` plus noise. The state's stationary covariance is the
identity. Before each row it is multiplied by the matrix that
``transitions[transition_indices[row]]`` describes: its diagonal, and then the entry b of
[[., b], [-b, .]] for the last two states. Several columns of values may share one system.
"""

import math

import numpy as np

from skmbm._runtime.jit import kernel

# The rows of a workspace. The rows of the recursion's matrix follow them.
_LEFT, _RIGHT, _SECOND, _PROJECTION, _DECAYS, _PRODUCT, _MATRIX = range(7)


def create_workspace(state_size: int, column_count: int) -> np.ndarray:
    """Return the initial workspace of the filter or the smoother.

    Its matrix is a symmetric (states, states) block followed by one state vector per column, so
    one vectorized pass per row updates both. The width is padded to whole vector registers.
    """
    workspace = np.zeros((_MATRIX + state_size, -(-(state_size + column_count) // 4) * 4))
    workspace[_DECAYS] = 1.0
    return workspace


@kernel
def run_kalman_filter(
    transitions: np.ndarray,
    transition_indices: np.ndarray,
    loadings: np.ndarray,
    noise_variances: np.ndarray,
    observed: np.ndarray,
    errors: np.ndarray,
    variances: np.ndarray,
    gains: np.ndarray,
    workspace: np.ndarray,
) -> None:
    """Subtract from the values in `errors` their predictions from earlier observed rows.

    `gains` receives the state's covariance with each value. The matrix of `workspace` holds the
    identity minus the state's covariance, and the state's means.
    """
    state_size = loadings.shape[1]
    for row in range(len(transition_indices)):
        _advance_matrix(transitions, transition_indices[row], False, loadings, row, workspace)
        variance = noise_variances[row]
        for a in range(state_size):
            gain = loadings[row, a] - workspace[_PRODUCT, a]
            gains[row, a] = workspace[_RIGHT, a] = gain
            variance += loadings[row, a] * gain
        variances[row] = variance = max(variance, noise_variances[row])
        weight = observed[row] / variance
        for a in range(state_size):
            workspace[_LEFT, a] = weight * gains[row, a]
        for column in range(errors.shape[1]):
            index = np.uintp(state_size + column)
            errors[row, column] = error = errors[row, column] - workspace[_PRODUCT, index]
            workspace[_RIGHT, index] = error if observed[row] else 0.0


@kernel
def run_kalman_smoother(
    transitions: np.ndarray,
    transition_indices: np.ndarray,
    loadings: np.ndarray,
    noise_variances: np.ndarray,
    observed: np.ndarray,
    errors: np.ndarray,
    variances: np.ndarray,
    gains: np.ndarray,
    workspace: np.ndarray,
) -> None:
    """Convert the filter's finite `errors` and `variances` in place to their leave-one-out form.

    The matrix of `workspace` holds the information and the scores of the state in the later rows.
    """
    state_size = loadings.shape[1]
    transition_index = 0
    for row in range(len(transition_indices) - 1, -1, -1):
        _advance_matrix(transitions, transition_index, True, gains, row, workspace)
        transition_index = transition_indices[row]
        variance = variances[row]
        explained_variance = 0.0
        for a in range(state_size):
            explained_variance += gains[row, a] * workspace[_PRODUCT, a]
        weight = observed[row] / variance
        factor = 1 + explained_variance * weight
        for a in range(state_size):
            workspace[_LEFT, a] = loadings[row, a]
            workspace[_RIGHT, a] = workspace[_SECOND, a] = weight * (
                factor * loadings[row, a] / 2 - workspace[_PRODUCT, a]
            )
        for column in range(errors.shape[1]):
            index = np.uintp(state_size + column)
            error = errors[row, column] - workspace[_PRODUCT, index]
            workspace[_RIGHT, index] = weight * error
            errors[row, column] = error / factor
        if observed[row]:
            variances[row] = variance / factor
        else:
            variances[row] = max(variance - explained_variance, noise_variances[row])


@kernel
def simulate_states(
    transitions: np.ndarray, transition_indices: np.ndarray, states: np.ndarray
) -> None:
    """Convert standard normal `states` (rows, states, columns) to trajectories in place."""
    _, state_size, n_columns = states.shape
    for row in range(len(transition_indices)):
        transition_index = transition_indices[row]
        previous_row = max(row - 1, 0)
        coupling = transitions[transition_index, state_size]
        for column in range(n_columns):
            # The innovation has covariance I - T T', which is diagonal except for the last pair.
            previous_draw = 0.0
            previous_std = 1.0
            for a in range(state_size):
                propagated = transitions[transition_index, a] * states[previous_row, a, column]
                innovation_variance = 1 - transitions[transition_index, a] ** 2
                normal_draw = states[row, a, column]
                cross_loading = 0.0
                if coupling != 0 and a == state_size - 2:
                    propagated += coupling * states[previous_row, a + 1, column]
                    innovation_variance -= coupling**2
                    previous_draw = normal_draw
                    previous_std = math.sqrt(max(innovation_variance, 1e-14))
                elif coupling != 0 and a == state_size - 1:
                    propagated -= coupling * states[previous_row, a - 1, column]
                    cross_loading = (
                        coupling
                        * (transitions[transition_index, a - 1] - transitions[transition_index, a])
                        / previous_std
                    )
                    innovation_variance -= coupling**2 + cross_loading**2
                states[row, a, column] = (
                    propagated
                    + cross_loading * previous_draw
                    + math.sqrt(max(innovation_variance, 0)) * normal_draw
                )


@kernel
def _advance_matrix(
    transitions: np.ndarray,
    transition_index: int,
    is_backward: bool,
    vectors: np.ndarray,
    row: int,
    workspace: np.ndarray,
) -> None:
    """Add left right' to the matrix, apply a transition, and set product = `vectors[row]` @ matrix.

    If `is_backward`, second left' is added too, and the transition is transposed.
    """
    state_size = vectors.shape[1]
    width = workspace.shape[1]
    for a in range(state_size):
        workspace[_DECAYS, a] = transitions[transition_index, a]
        workspace[_PROJECTION, a] = vectors[row, a]
    # The pass leaves a coupled pair of states unscaled, and its 2 x 2 transition follows.
    coupling = transitions[transition_index, state_size] * (-1.0 if is_backward else 1.0)
    f = np.uintp(max(state_size - 2, 0))
    g = np.uintp(state_size - 1)
    first = transitions[transition_index, f]
    second = transitions[transition_index, g]
    if coupling != 0:
        workspace[_DECAYS, f] = workspace[_DECAYS, g] = 1.0
        workspace[_PROJECTION, f] = first * vectors[row, f] - coupling * vectors[row, g]
        workspace[_PROJECTION, g] = second * vectors[row, g] + coupling * vectors[row, f]
    for j in range(width):
        workspace[_PRODUCT, j] = 0.0
    for a in range(state_size):
        index = np.uintp(_MATRIX + a)
        left = workspace[_LEFT, a]
        second_left = workspace[_SECOND, a]
        decay = workspace[_DECAYS, a]
        projection = workspace[_PROJECTION, a]
        for j in range(width):
            entry = workspace[index, j] + left * workspace[_RIGHT, j]
            if is_backward:
                entry += second_left * workspace[_LEFT, j]
            workspace[index, j] = entry = entry * decay * workspace[_DECAYS, j]
            workspace[_PRODUCT, j] += projection * entry
    if coupling != 0:
        f_row = np.uintp(_MATRIX + state_size - 2)
        g_row = np.uintp(_MATRIX + state_size - 1)
        for j in range(width):
            x = workspace[f_row, j]
            y = workspace[g_row, j]
            workspace[f_row, j] = first * x + coupling * y
            workspace[g_row, j] = second * y - coupling * x
        for i in range(np.uintp(_PRODUCT), np.uintp(len(workspace))):
            x = workspace[i, f]
            y = workspace[i, g]
            workspace[i, f] = first * x + coupling * y
            workspace[i, g] = second * y - coupling * x
