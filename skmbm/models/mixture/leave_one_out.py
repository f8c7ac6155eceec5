"""Leave-one-out predictions of the mixtures for the cells of training rows.

Removing a row from a component changes its covariance by a rank-one term along that row's
residual. Distances, determinants and regressions therefore change by scalars (Sherman and
Morrison), and the row is conditioned on only once for all its observed cells.
"""

from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import compact_kernel
from skmbm._runtime.simd import exp, load, log, maximum, minimum, store, zeros
from skmbm.models.mixture.em import SplitRows
from skmbm.models.mixture.inference import write_numeric_moments
from skmbm.models.mixture.posterior import (
    MixtureParameters,
    RowPosterior,
    normalize_members,
    score_components,
)
from skmbm.models.moments import Moments
from skmbm.models.warp import Warp

_MIN_REMAINING_FRACTION = 0.02  # Of a count or a variance, after a row is removed.


class ComponentMasses(NamedTuple):
    """The mass of each component as a fraction of all training rows, in SIMD layout."""

    counts: np.ndarray  # (blocks, lanes)
    smoothed_counts: np.ndarray  # (blocks, lanes) with the covariance's pseudo-count
    label_counts: np.ndarray  # (label columns, blocks, lanes) observed, with the pseudo-count


@compact_kernel
def compute_loo_moments(
    mixtures: MixtureParameters,
    masses: ComponentMasses,
    warp: Warp,
    rows: SplitRows,
    weight_fractions: np.ndarray,
    columns: np.ndarray,
    query_mask: np.ndarray,
    scale_factors: np.ndarray,
    row_posterior: RowPosterior,
    cell_posterior: RowPosterior,
    workspace: np.ndarray,
    moments: Moments,
    empty_components: np.ndarray,
) -> None:
    """Write the leave-one-out `moments` of the observed numeric cells in `query_mask`.

    `weight_fractions` are the masses of the rows. `row_posterior` holds a row's posterior,
    and `cell_posterior` the posterior with one cell as the only missing value. `workspace`
    has shape (5, blocks, lanes).
    """
    numeric_values, slots, _ = rows
    precisions = mixtures.precisions
    dof = mixtures.dof
    n_numeric = len(columns)
    log_labels = mixtures.log_label_probabilities
    order, scores, precision_factors, residuals, covariances, _, _, _ = row_posterior
    base_scores = workspace[0]
    distances = workspace[1]
    inflations = workspace[2]
    scales = workspace[3]
    removed_weights = workspace[4]
    for row in range(len(numeric_values)):
        n_missing = score_components(mixtures, numeric_values[row], slots[row], row_posterior)
        n_observed = n_numeric - n_missing
        for block in range(len(scores)):
            store(distances, block, (dof + n_observed) / load(precision_factors, block) - dof)
            penalty = 0.5 * (dof + n_observed) * log(1.0 + load(distances, block) * (1.0 / dof))
            store(base_scores, block, load(scores, block) + penalty)
        normalize_members(row_posterior, mixtures.member_offsets)
        for block in range(len(scores)):
            count = load(masses.counts, block)
            row_mass = minimum(
                load(scores, block) * weight_fractions[row], count * (1 - _MIN_REMAINING_FRACTION)
            )
            base_score = load(base_scores, block) + log(1.0 - row_mass / count)
            for label in range(slots.shape[1]):
                if slots[row, label] >= 0:
                    column_mass = load(masses.label_counts, (label, block))
                    label_mass = (
                        column_mass * exp(load(log_labels, (slots[row, label], block))) + 1e-20
                    )
                    remaining_fraction = maximum(
                        1.0 - row_mass / label_mass, _MIN_REMAINING_FRACTION
                    )
                    base_score += log(
                        remaining_fraction
                        / maximum(1.0 - row_mass / column_mass, _MIN_REMAINING_FRACTION)
                    )
            inflation = 1.0 / (1.0 - row_mass / count)
            scale = 1.0 - row_mass / load(masses.smoothed_counts, block)
            store(base_scores, block, base_score + 0.5 * (n_observed - 1) * log(scale))
            store(inflations, block, inflation)
            store(scales, block, scale)
            store(
                removed_weights, block, (1.0 - scale) * load(precision_factors, block) * inflation
            )

        for order_index in range(n_missing, n_numeric):
            j = order[order_index]
            if not query_mask[row, columns[j]]:
                continue
            for block in range(len(scores)):
                weighted_residual = zeros(scores)
                precision = load(precisions, (block, j, j))
                for other_index in range(n_numeric):
                    weighted_residual += load(precisions, (block, j, other_index)) * load(
                        residuals, (block, other_index)
                    )
                for a in range(n_missing):
                    cross_precision = load(precisions, (block, j, order[a]))
                    explained = 0.5 * cross_precision * load(covariances, (block, a, a))
                    for b in range(a):
                        other_cross_precision = load(precisions, (block, j, order[b]))
                        explained += other_cross_precision * load(covariances, (block, a, b))
                    precision -= 2.0 * cross_precision * explained
                variance = 1.0 / maximum(precision, 1e-3)
                loo_residual = weighted_residual * variance
                distance = maximum(load(distances, block) - weighted_residual * loo_residual, 0.0)

                inflation = load(inflations, block)
                scale = load(scales, block)
                weight = load(removed_weights, block)
                growth = 1.0 / maximum(1.0 - weight * distance, _MIN_REMAINING_FRACTION)
                distance *= scale * growth * inflation * inflation
                penalty = (dof + n_observed - 1) * log(1.0 + distance * (1.0 / dof))
                penalty -= log(variance * growth)
                variance = maximum(
                    variance - weight * loo_residual * loo_residual * growth,
                    _MIN_REMAINING_FRACTION * variance,
                )
                mean = load(residuals, (block, j)) - loo_residual * growth * inflation
                store(
                    cell_posterior.responsibilities, block, load(base_scores, block) - 0.5 * penalty
                )
                store(
                    cell_posterior.precision_factors,
                    block,
                    (dof + n_observed - 1) / (dof + distance),
                )
                store(cell_posterior.residuals, (block, j), mean)
                store(cell_posterior.covariances, (block, 0, 0), variance / scale)
            cell_posterior.order[0] = j
            normalize_members(cell_posterior, mixtures.member_offsets)
            output_args = columns, query_mask, scale_factors, moments, empty_components
            write_numeric_moments(
                mixtures, warp, cell_posterior, np.int64(1), dof + n_observed - 1, row, output_args
            )
