"""Kernels that convert each row's posterior to moments, components and samples."""

import math

import numpy as np

from skmbm._runtime.jit import compact_kernel, kernel
from skmbm._runtime.random import draw_normal, draw_uniform, select_weighted_index
from skmbm._runtime.simd import LANE_COUNT, exp, load, reduce_max, reduce_sum, zeros
from skmbm.models.mixture.em import SplitRows
from skmbm.models.mixture.posterior import (
    MixtureParameters,
    RowPosterior,
    normalize_members,
    score_components,
    select_significant_components,
)
from skmbm.models.moments import Moments
from skmbm.models.warp import Warp, interpolate_knots

_MIN_RESPONSIBILITY = 0.002  # Components with less are omitted.
_MIN_BLOCK_RESPONSIBILITY = 1e-7  # Blocks with less are omitted from label probabilities.
_ATOM_VARIANCE = 1e-6


@compact_kernel
def compute_mixture_moments(
    mixtures: MixtureParameters,
    warp: Warp,
    rows: SplitRows,
    columns: np.ndarray,
    categorical_columns: np.ndarray,
    query_mask: np.ndarray,
    scale_factors: np.ndarray,
    posterior: RowPosterior,
    moments: Moments,
    components: np.ndarray,
) -> None:
    """Write the `moments` of the cells in `query_mask`, averaged over all members.

    `columns` and `categorical_columns` map the numeric and the categorical columns to their
    indices in `query_mask`, `scale_factors` and `moments`. If `components`, of shape (rows,
    3, components), is not empty, it receives the weight, mean and scale of the queried cell.
    """
    numeric_values, slots, offsets = rows
    responsibilities = posterior.responsibilities
    n_members = len(mixtures.member_offsets) - 1
    for row in range(len(numeric_values)):
        n_missing = score_components(mixtures, numeric_values[row], slots[row], posterior)
        normalize_members(posterior, mixtures.member_offsets)
        dof = mixtures.dof + len(columns) - n_missing
        output_args = (columns, query_mask, scale_factors, moments, components)
        write_numeric_moments(mixtures, warp, posterior, n_missing, dof, row, output_args)
        n_blocks = 0
        for block in range(len(responsibilities) * (slots.shape[1] > 0)):
            posterior.selected_components[n_blocks] = block
            n_blocks += reduce_max(load(responsibilities, block)) > _MIN_BLOCK_RESPONSIBILITY
        for label in range(slots.shape[1]):
            start = moments.starts[row, categorical_columns[label]]
            for code in range((offsets[label + 1] - offsets[label]) * (start >= 0)):
                probability_sums = zeros(responsibilities)
                for selection_index in range(n_blocks):
                    i = posterior.selected_components[selection_index]
                    probability_sums += load(responsibilities, i) * exp(
                        load(mixtures.log_label_probabilities, (offsets[label] + code, i))
                    )
                moments.probabilities[start + code] = reduce_sum(probability_sums) / n_members


@kernel
def write_numeric_moments(
    mixtures: MixtureParameters,
    warp: Warp,
    posterior: RowPosterior,
    n_missing: int,
    dof: float,
    row: int,
    output_args: tuple[np.ndarray, np.ndarray, np.ndarray, Moments, np.ndarray],
) -> None:
    """Write the moments of the queried missing numeric cells of `row`.

    `output_args` holds the like-named arguments of `compute_mixture_moments`.
    """
    columns, query_mask, scale_factors, (means, variances, _, _), components = output_args
    active_mask, knots, knot_values = warp
    (
        order,
        responsibilities,
        precision_factors,
        residuals,
        covariances,
        _,
        selected_components,
        _,
    ) = posterior
    centers = mixtures.means
    n_selected = select_significant_components(
        responsibilities, _MIN_RESPONSIBILITY, selected_components
    )
    for i in range(n_missing):
        numeric_index = order[i]
        column_index = columns[numeric_index]
        mass = 0.0
        first_moment = 0.0
        second_moment = 0.0
        if not query_mask[row, column_index]:
            continue
        for index in range(n_selected):
            k = selected_components[index]
            block = np.uint32(k // LANE_COUNT)
            lane = np.uint32(k % LANE_COUNT)
            mean = np.float64(
                centers[block, numeric_index, lane] + residuals[block, numeric_index, lane]
            )
            variance = covariances[block, i, i, lane] / (
                precision_factors[block, lane] * (1 - 2 / dof)
            )
            if active_mask[numeric_index]:  # Invert the warp by 3-point Gauss-Hermite quadrature.
                node_offset = math.sqrt(3 * variance)
                center_value = interpolate_knots(knot_values, knots, numeric_index, mean)
                lower_offset = (
                    interpolate_knots(knot_values, knots, numeric_index, mean - node_offset)
                    - center_value
                )
                upper_offset = (
                    interpolate_knots(knot_values, knots, numeric_index, mean + node_offset)
                    - center_value
                )
                mean = center_value + (lower_offset + upper_offset) / 6
                variance = (
                    (lower_offset * lower_offset + upper_offset * upper_offset) / 6
                    - (mean - center_value) ** 2
                    + _ATOM_VARIANCE
                )
            variance *= scale_factors[column_index] ** 2
            responsibility = responsibilities[block, lane]
            mass += responsibility
            first_moment += responsibility * mean
            second_moment += responsibility * (variance + mean * mean)
            if len(components):
                components[row, 0, k] = responsibility
                components[row, 1, k] = mean
                components[row, 2, k] = math.sqrt(variance)
        means[row, column_index] = first_moment / mass
        variances[row, column_index] = second_moment / mass - means[row, column_index] ** 2


@compact_kernel
def sample_missing_values(
    mixtures: MixtureParameters,
    warp: Warp,
    rows: SplitRows,
    members: np.ndarray,
    seeds: np.ndarray,
    posterior: RowPosterior,
    cholesky_buffer: np.ndarray,
    samples: np.ndarray,
) -> None:
    """Sample each row's missing values once per entry of `seeds` and `members`.

    `samples`, of shape (rows, draws, columns), has the numeric columns first and changes only
    at missing values. `cholesky_buffer` has shape (n_missing + 1, n_missing).
    """
    numeric_values, slots, offsets = rows
    active_mask, knots, knot_values = warp
    order, responsibilities, precision_factors, residuals, covariances, _, _, _ = posterior
    flat_responsibilities = responsibilities.reshape(-1)
    member_offsets = mixtures.member_offsets
    n_numeric = numeric_values.shape[1]
    for row in range(len(numeric_values)):
        n_missing = score_components(mixtures, numeric_values[row], slots[row], posterior)
        normalize_members(posterior, mixtures.member_offsets)
        for draw_index in range(seeds.shape[1]):
            seed = seeds[row, draw_index]
            member = members[row, draw_index]
            k = member_offsets[member] + select_weighted_index(
                flat_responsibilities[member_offsets[member] : member_offsets[member + 1]],
                draw_uniform(seed, 0),
            )
            block = k // LANE_COUNT
            lane = k % LANE_COUNT
            # Sample the Student-t's chi-square by the Wilson-Hilferty cube-root approximation.
            cube_root_variance = 2 / (9 * (mixtures.dof + n_numeric - n_missing))
            chi_square_ratio = (
                max(
                    1 - cube_root_variance + math.sqrt(cube_root_variance) * draw_normal(seed, 1),
                    0.1,
                )
                ** 3
            )
            for i in range(n_missing):
                cholesky_buffer[-1, i] = draw_normal(seed, 3 + 2 * i)
                noise = 0.0
                for j in range(i + 1):
                    remainder = np.float64(covariances[block, i, j, lane])
                    for previous_index in range(j):
                        remainder -= (
                            cholesky_buffer[i, previous_index] * cholesky_buffer[j, previous_index]
                        )
                    cholesky_buffer[i, j] = (
                        remainder / cholesky_buffer[j, j]
                        if j < i
                        else math.sqrt(max(remainder, 1e-8))
                    )
                    noise += cholesky_buffer[i, j] * cholesky_buffer[-1, j]
                numeric_index = order[i]
                value = (
                    mixtures.means[block, numeric_index, lane]
                    + residuals[block, numeric_index, lane]
                )
                value += noise / math.sqrt(chi_square_ratio * precision_factors[block, lane])
                samples[row, draw_index, numeric_index] = (
                    interpolate_knots(knot_values, knots, numeric_index, value)
                    if active_mask[numeric_index]
                    else value
                )
            for label in range(slots.shape[1]):
                if slots[row, label] < 0:
                    remaining = draw_uniform(seed, 3 + 2 * n_numeric + label)
                    for slot in range(offsets[label], offsets[label + 1]):
                        samples[row, draw_index, n_numeric + label] = slot - offsets[label]
                        remaining -= math.exp(mixtures.log_label_probabilities[slot, k])
                        if remaining <= 0:
                            break
