"""Exact EM for several mixtures at once, on incomplete numeric and categorical data."""

from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import compact_kernel
from skmbm._runtime.parallel import split_row_blocks
from skmbm._runtime.simd import (
    LANE_COUNT,
    PADDING_LOG_WEIGHT,
    allocate_aligned,
    from_lanes,
    is_greater,
    load,
    store,
    to_lanes,
)
from skmbm.models.categorical import compute_label_frequencies, normalize_label_counts
from skmbm.models.mixture.posterior import (
    MixtureParameters,
    RowPosterior,
    allocate_posterior,
    invert_submatrices,
    normalize_members,
    score_components,
    select_significant_components,
)

_MIN_RESPONSIBILITY = 0.005  # Smaller responsibilities are omitted from the M-step.
_INITIAL_VARIANCE = 0.3


class SplitRows(NamedTuple):
    """A table split into numeric values and label slots, as the mixture kernels require."""

    numeric_values: np.ndarray  # float64, NaN where missing
    slots: np.ndarray  # int32, -1 where missing
    offsets: np.ndarray  # each label column's first slot

    def take_rows(self, rows: np.ndarray | slice) -> SplitRows:
        """Return the subset selected by `rows`."""
        return SplitRows(self.numeric_values[rows], self.slots[rows], self.offsets)


class MixturePrior(NamedTuple):
    """Regularisation of the mixture components."""

    covariance_pseudo_count: float = 0.7  # weight of the member's pooled covariance
    ridge: float | np.ndarray = 1e-3  # added to each variance
    label_pseudo_count: float = 1.0  # weight of the table's label frequencies


class SufficientStatistics(NamedTuple):
    """Expected sufficient statistics of each component, about its current mean."""

    counts: np.ndarray  # (components,)
    moments: np.ndarray  # (components, n_numeric + 1, padded length); of (residuals, 1), lower half
    label_counts: np.ndarray  # (label slots, components)


def build_mixture_parameters(
    weights: np.ndarray,
    means: np.ndarray,
    covariances: np.ndarray,
    label_table: np.ndarray,
    member_offsets: np.ndarray,
    dof: float,
) -> MixtureParameters:
    """Convert parameters to SIMD layout; only the lower triangles of `covariances` are read."""
    n_numeric = means.shape[1]
    log_weights = to_lanes(np.log(weights), padding=PADDING_LOG_WEIGHT)
    matrices = to_lanes(covariances)
    diagonal = np.arange(n_numeric, dtype=np.uint64)
    matrices[-1, diagonal, diagonal, (len(weights) - 1) % LANE_COUNT + 1 :] = 1
    precisions = allocate_aligned(matrices.shape)
    invert_submatrices(matrices, diagonal, precisions, log_weights)
    rows, columns = np.nonzero(diagonal[:, None] < diagonal)
    precisions[:, rows, columns] = precisions[:, columns, rows]
    log_label_probabilities = np.zeros((len(label_table), log_weights.size), np.float32)
    log_label_probabilities[:, : len(weights)] = np.log(label_table, dtype=np.float32)
    return MixtureParameters(
        log_weights,
        to_lanes(means),
        precisions,
        log_label_probabilities,
        member_offsets,
        float(dof),
    )


def initialize_mixtures(
    rows: SplitRows, component_counts: np.ndarray, dof: float, rng: np.random.Generator
) -> MixtureParameters:
    """Centre the components on random `rows`, with a random column scaling per member.

    `rows.numeric_values` must have no missing values.
    """
    n_rows, n_numeric = rows.numeric_values.shape
    center_indices = np.concatenate(
        [
            rng.choice(n_rows, n_components, replace=n_components > n_rows)
            for n_components in component_counts
        ]
    )
    scaling = _INITIAL_VARIANCE * np.exp(rng.standard_normal((len(component_counts), n_numeric)))
    covariances = np.zeros((len(center_indices), n_numeric, n_numeric), np.float32)
    covariances[:, np.arange(n_numeric), np.arange(n_numeric)] = np.repeat(
        scaling, component_counts, axis=0
    )
    frequencies = compute_label_frequencies(rows.slots, rows.offsets)[:, None]
    label_table = np.tile(frequencies, len(center_indices))
    component, column_index = np.nonzero(rows.slots[center_indices] >= 0)
    label_boosts = np.exp(2 * rng.standard_normal((len(component_counts), rows.slots.shape[1])))
    label_table[rows.slots[center_indices][component, column_index], component] += np.repeat(
        label_boosts, component_counts, axis=0
    )[component, column_index]
    return build_mixture_parameters(
        np.repeat(1 / component_counts, component_counts),
        rows.numeric_values[center_indices],
        covariances,
        normalize_label_counts(label_table, rows.offsets),
        np.concatenate([[0], np.cumsum(component_counts)]),
        dof,
    )


@compact_kernel
def _accumulate_statistics(
    mixtures: MixtureParameters,
    numeric_values: np.ndarray,
    slots: np.ndarray,
    row_weights: np.ndarray,
    posterior: RowPosterior,
    statistics: SufficientStatistics,
    augmented_residuals: np.ndarray,
) -> None:
    counts, moments, label_counts = statistics
    order, responsibilities, precision_factors, residuals, covariances, _, selected, _ = posterior
    n_numeric = numeric_values.shape[1]
    augmented_residuals[n_numeric] = 1
    for row in range(len(numeric_values)):
        n_missing = score_components(mixtures, numeric_values[row], slots[row], posterior)
        normalize_members(posterior, mixtures.member_offsets)
        n_selected = select_significant_components(responsibilities, _MIN_RESPONSIBILITY, selected)
        for index in range(n_selected):
            k = selected[index]
            block = np.uint32(k // LANE_COUNT)
            lane = np.uint32(k % LANE_COUNT)
            weight = np.float32(responsibilities[block, lane] * row_weights[row])
            counts[k] += weight
            for i in range(n_numeric):
                augmented_residuals[i] = residuals[block, i, lane]
            for i in range(n_missing):
                for j in range(i + 1):
                    moments[k, order[i], order[j]] += weight * covariances[block, i, j, lane]
            weight *= precision_factors[block, lane]
            for j in range(len(augmented_residuals) // LANE_COUNT):
                weighted_residuals = weight * load(augmented_residuals, j)
                for i in range(j * LANE_COUNT, n_numeric + 1):
                    term = augmented_residuals[np.uint64(i)] * weighted_residuals
                    store(moments, (k, i, j), load(moments, (k, i, j)) + term)
        for label in range(slots.shape[1]):
            slot = slots[row, label]
            if slot >= 0:
                for i in range(len(responsibilities)):
                    term = load(responsibilities, i)
                    term *= is_greater(term, _MIN_RESPONSIBILITY) * row_weights[row]
                    store(label_counts, (slot, i), load(label_counts, (slot, i)) + term)


def choose_rows_per_call(mixtures: MixtureParameters) -> int:
    """Return a row count that takes under a second, which bounds the Ctrl-C latency."""
    n_blocks, n_numeric, _ = mixtures.means.shape
    return max(1, int(2e7 / (n_blocks * (100 + n_numeric**2 + n_numeric**3 / 16))))


def run_e_step(
    mixtures: MixtureParameters, rows: SplitRows, row_weights: np.ndarray
) -> SufficientStatistics:
    """Return the expected sufficient statistics of `rows` under `mixtures`."""
    n_numeric = mixtures.means.shape[1]
    n_components = mixtures.member_offsets[-1]
    augmented_residuals = np.zeros((n_numeric // LANE_COUNT + 1) * LANE_COUNT, np.float32)
    statistics = SufficientStatistics(
        np.zeros(n_components),
        allocate_aligned((n_components, n_numeric + 1, len(augmented_residuals))),
        np.zeros_like(mixtures.log_label_probabilities),
    )
    statistics.moments.fill(0)
    posterior = allocate_posterior(mixtures, rows.numeric_values)
    for batch in split_row_blocks(len(row_weights), choose_rows_per_call(mixtures)):
        row_args = rows.numeric_values[batch], rows.slots[batch], row_weights[batch]
        _accumulate_statistics(mixtures, *row_args, posterior, statistics, augmented_residuals)
    return statistics


def compute_centered_moments(
    mixtures: MixtureParameters, statistics: SufficientStatistics
) -> tuple[np.ndarray, np.ndarray]:
    """Return the new means, and the scatter about them (valid in the lower triangles)."""
    n_numeric = mixtures.means.shape[1]
    n_components = len(statistics.counts)
    moments = statistics.moments
    sums = moments[:, n_numeric, :n_numeric]
    mean_updates = sums / np.maximum(moments[:, n_numeric, n_numeric, None], 1e-6)
    scatter = moments[:, :n_numeric, :n_numeric] - sums[:, :, None] * mean_updates[:, None, :]
    return from_lanes(mixtures.means, n_components) + mean_updates, scatter


def run_m_step(
    mixtures: MixtureParameters,
    statistics: SufficientStatistics,
    rows: SplitRows,
    prior: MixturePrior,
) -> MixtureParameters:
    """Return the parameters that maximise the posterior given `statistics` and `prior`."""
    member_offsets = mixtures.member_offsets
    component_counts = np.diff(mixtures.member_offsets)
    means, covariances = compute_centered_moments(mixtures, statistics)
    counts = statistics.counts + 1e-3
    member_counts = np.add.reduceat(counts, member_offsets[:-1])
    for start, stop, member_count in zip(
        member_offsets, member_offsets[1:], member_counts, strict=False
    ):
        covariances[start:stop] += covariances[start:stop].sum(axis=0) * float(
            prior.covariance_pseudo_count / member_count
        )
    covariances /= (counts + prior.covariance_pseudo_count).astype(covariances.dtype)[:, None, None]
    diagonal = np.arange(means.shape[1])
    covariances[:, diagonal, diagonal] += prior.ridge
    frequencies = compute_label_frequencies(rows.slots, rows.offsets)[:, None]
    label_table = statistics.label_counts[:, : len(counts)] + prior.label_pseudo_count * frequencies
    weights = counts / np.repeat(member_counts, component_counts)
    label_table = normalize_label_counts(label_table, rows.offsets)
    return build_mixture_parameters(
        weights, means, covariances, label_table, member_offsets, mixtures.dof
    )
