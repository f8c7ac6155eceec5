"""The E step of a latent class model.

Rows are stored in full blocks, along the last axis of every array. The loops over a block
vectorise for any number of classes, and a row's result does not depend on its index.
"""

import numpy as np

from skmbm._runtime.jit import allocating_kernel

BLOCK_ROW_COUNT = 128
_HALF_LOG_TWO_PI = 0.5 * np.log(2 * np.pi)
_MIN_EXPONENT = -300.0  # Anything smaller counts as zero, which avoids denormal numbers.


@allocating_kernel
def _approximate_exp(x: float) -> float:
    """Return exp(x) for x <= 0, within 1e-13, by arithmetic that vectorises, unlike libm's."""
    y = max(x, _MIN_EXPONENT) / 256
    power = 1 / 120 + y * (1 / 720 + y * (1 / 5040 + y / 40320))
    power = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * power))))
    for _ in range(8):
        power *= power
    return power if x > _MIN_EXPONENT else 0.0


@allocating_kernel
def classify_block(
    log_table: np.ndarray,
    means: np.ndarray,
    std_devs: np.ndarray,
    states: np.ndarray,
    values: np.ndarray,
    posteriors: np.ndarray,
    log_likelihoods: np.ndarray,
) -> None:
    """Write each row's class probabilities to `posteriors`, and its `log_likelihoods`.

    Parameters have a row for each class. State 0, the class weight, is implicit in each row.
    """
    n_classes = len(log_table)
    for k in range(n_classes):
        log_weight = log_table[k, 0]
        for row in range(BLOCK_ROW_COUNT):
            posteriors[k, row] = log_weight
        for j in range(len(states)):
            for row in range(BLOCK_ROW_COUNT):
                posteriors[k, row] += log_table[k, states[j, row]]
        for j in range(len(values)):
            mean = means[k, j]
            inverse_std = 1 / std_devs[k, j]
            log_normalizer = np.log(inverse_std) - _HALF_LOG_TWO_PI
            for row in range(BLOCK_ROW_COUNT):
                z = (values[j, row] - mean) * inverse_std
                posteriors[k, row] += log_normalizer - z * z / 2 if z == z else 0.0
    normalizers = np.zeros(BLOCK_ROW_COUNT)
    log_likelihoods.fill(-np.inf)
    for k in range(n_classes):
        for row in range(BLOCK_ROW_COUNT):
            max_score = log_likelihoods[row]
            score = posteriors[k, row]
            log_likelihoods[row] = score if score > max_score else max_score
    for k in range(n_classes):
        for row in range(BLOCK_ROW_COUNT):
            posteriors[k, row] = _approximate_exp(posteriors[k, row] - log_likelihoods[row])
            normalizers[row] += posteriors[k, row]
    for row in range(BLOCK_ROW_COUNT):
        log_likelihoods[row] += np.log(normalizers[row])
    for row in range(BLOCK_ROW_COUNT):
        normalizers[row] = 1 / normalizers[row]
    for k in range(n_classes):
        for row in range(BLOCK_ROW_COUNT):
            posteriors[k, row] *= normalizers[row]


@allocating_kernel
def accumulate_statistics(
    log_tables: np.ndarray,
    means: np.ndarray,
    std_devs: np.ndarray,
    states: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    total_log_likelihoods: np.ndarray,
    counts: np.ndarray,
    moment_sums: np.ndarray,
) -> None:
    """Add blocks of rows to the log likelihood and sufficient statistics of each model.

    `moment_sums` receives the powers 0, 1 and 2 of the deviations from the class means.
    """
    responsibilities = np.empty((log_tables.shape[1], BLOCK_ROW_COUNT))
    log_likelihoods = np.empty(BLOCK_ROW_COUNT)
    for m in range(len(log_tables)):
        for b in range(len(states)):
            classify_block(
                log_tables[m],
                means[m],
                std_devs[m],
                states[b],
                values[b],
                responsibilities,
                log_likelihoods,
            )
            block_log_likelihood = 0.0
            for row in range(BLOCK_ROW_COUNT):
                block_log_likelihood += weights[b, row] * log_likelihoods[row]
            total_log_likelihoods[m] += block_log_likelihood
            for k in range(len(responsibilities)):
                weight_sum = 0.0
                for row in range(BLOCK_ROW_COUNT):
                    responsibilities[k, row] *= weights[b, row]
                    weight_sum += responsibilities[k, row]
                counts[m, k, 0] += weight_sum
                for j in range(states.shape[1]):
                    for row in range(BLOCK_ROW_COUNT):
                        counts[m, k, states[b, j, row]] += responsibilities[k, row]
                for j in range(values.shape[1]):
                    mean = means[m, k, j]
                    weight_sum = 0.0
                    first_moment = 0.0
                    second_moment = 0.0
                    for row in range(BLOCK_ROW_COUNT):
                        deviation = values[b, j, row] - mean
                        responsibility = responsibilities[k, row] if deviation == deviation else 0.0
                        deviation = deviation if deviation == deviation else 0.0
                        weight_sum += responsibility
                        first_moment += responsibility * deviation
                        second_moment += responsibility * deviation * deviation
                    moment_sums[0, m, k, j] += weight_sum
                    moment_sums[1, m, k, j] += first_moment
                    moment_sums[2, m, k, j] += second_moment


@allocating_kernel
def classify_blocks(
    log_table: np.ndarray,
    means: np.ndarray,
    std_devs: np.ndarray,
    states: np.ndarray,
    values: np.ndarray,
    posteriors: np.ndarray,
    log_likelihoods: np.ndarray,
) -> None:
    """Run `classify_block` on each block."""
    for b in range(len(states)):
        classify_block(
            log_table, means, std_devs, states[b], values[b], posteriors[b], log_likelihoods[b]
        )
