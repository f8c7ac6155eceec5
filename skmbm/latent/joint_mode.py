"""The jointly most probable labels of each row, with the class marginalised.

Marginal modes can combine the typical labels of different classes. The search starts from the
best of those modes and of each class's modes, and changes one label at a time while that helps.
A slot is the index of a label among those of all columns.
"""

import numpy as np

from skmbm._runtime.jit import kernel
from skmbm._runtime.parallel import split_row_batches

_MIN_GAIN = 1e-9  # Relative. A smaller change in probability is a tie.
_MIN_PROBABILITY = 1e-300  # Its logarithm is finite.


def fill_joint_modes(
    X: np.ndarray, class_probabilities: np.ndarray, profiles: dict[int, np.ndarray]
) -> None:
    """Fill the missing labels of `X` in place; `profiles` holds (classes, labels) by column."""
    columns = []
    for j, profile in profiles.items():
        if np.all(profile == profile[0]):
            # The classes are uninformative. Among tied labels, the middle one minimises the error.
            ties = np.flatnonzero(profile[0] == profile[0].max())
            X[np.isnan(X[:, j]), j] = ties[(len(ties) - 1) // 2]
        else:
            columns.append(j)
    if not columns:
        return
    table = np.vstack([profiles[j].T for j in columns]).clip(min=_MIN_PROBABILITY).copy("C")
    log_table = np.log(table)
    offsets = np.cumsum([0, *(profiles[j].shape[1] for j in columns)])
    class_modes = np.array([profiles[j].argmax(axis=1) for j in columns]) + offsets[:-1, None]
    class_count = table.shape[1]
    buffers = np.empty((3, class_count)), np.empty((2, len(columns)), np.int64)
    for batch in split_row_batches(len(X), len(columns) * class_count + len(table)):
        posteriors = np.array(class_probabilities[batch], order="C")
        codes = X[batch].take(columns, axis=1).copy("C")
        _search_modes(posteriors, table, log_table, offsets, class_modes, codes, *buffers)
        X[batch, columns] = codes


@kernel
def _search_modes(
    posteriors: np.ndarray,
    table: np.ndarray,
    log_table: np.ndarray,
    offsets: np.ndarray,
    class_modes: np.ndarray,
    codes: np.ndarray,
    class_buffer: np.ndarray,
    column_buffer: np.ndarray,
) -> None:
    """Replace each NaN in `codes`. `table` holds the probability of each slot in each class."""
    log_posteriors = class_buffer[0]
    log_joints = class_buffer[1]  # of each class together with `slots`
    weights = class_buffer[2]
    columns = column_buffer[0]
    slots = column_buffer[1]
    class_count = len(weights)
    for row in range(len(codes)):
        count = 0
        for j in range(codes.shape[1]):
            if np.isnan(codes[row, j]):
                columns[count] = j
                slots[count] = _find_mode(posteriors[row], table, offsets, j, offsets[j])
                count += 1
        if count > 1:
            for k in range(class_count):
                log_posteriors[k] = np.log(max(posteriors[row, k], _MIN_PROBABILITY))
            best_start = -1  # the marginal modes
            best_score = -np.inf
            for start in range(-1, class_count):
                for k in range(class_count):
                    weights[k] = log_posteriors[k]
                for i in range(count):
                    slot = slots[i] if start < 0 else class_modes[columns[i], start]
                    for k in range(class_count):
                        weights[k] += log_table[slot, k]
                score = _compute_log_sum(weights, best_score)
                if score > best_score + _MIN_GAIN:
                    best_start = start
                    best_score = score
                    for k in range(class_count):
                        log_joints[k] = weights[k]
            for i in range(count if best_start >= 0 else 0):
                slots[i] = class_modes[columns[i], best_start]
            i = stable_count = 0
            while stable_count < count:
                maximum = -np.inf
                for k in range(class_count):
                    log_joints[k] -= log_table[slots[i], k]
                    maximum = max(maximum, log_joints[k])
                for k in range(class_count):
                    weights[k] = np.exp(log_joints[k] - maximum)
                mode = _find_mode(weights, table, offsets, columns[i], slots[i])
                stable_count = stable_count + 1 if mode == slots[i] else 1
                slots[i] = mode
                for k in range(class_count):
                    log_joints[k] += log_table[mode, k]
                i = (i + 1) % count
        for i in range(count):
            codes[row, columns[i]] = slots[i] - offsets[columns[i]]


@kernel
def _find_mode(
    weights: np.ndarray, table: np.ndarray, offsets: np.ndarray, column: int, preferred_slot: int
) -> int:
    """Return the likeliest slot of `column` under the class `weights`; `preferred_slot` if tied."""
    mode = preferred_slot
    max_score = 0.0
    for slot in range(offsets[column], offsets[column + 1]):
        score = 0.0
        for k in range(len(weights)):
            score += weights[k] * table[slot, k]
        score *= 1 + _MIN_GAIN * (slot == preferred_slot)
        if score > max_score:
            mode = slot
            max_score = score
    return mode


@kernel
def _compute_log_sum(log_terms: np.ndarray, threshold: float) -> float:
    """Return the log of the sum of exp(`log_terms`), or -inf if it cannot exceed `threshold`."""
    maximum = -np.inf
    for log_term in log_terms:
        maximum = max(maximum, log_term)
    if maximum + np.log(len(log_terms)) < threshold:
        return -np.inf
    total = 0.0
    for log_term in log_terms:
        total += np.exp(log_term - maximum)
    return maximum + np.log(total)
