"""Scores of a Parzen conditional, averaged over the states of the chains.

Each state's density is evaluated at the one scored value. Pooling the states' mixtures first, as
a query must, would take most of the time.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from skmbm._runtime.parallel import Workers, choose_batch_size, split_row_blocks
from skmbm.calibration.extrapolation import ExtrapolatedConditional
from skmbm.distributions import GaussianMixtures, NumericDistribution
from skmbm.models.blanket.bandwidths import get_parzen_conditional
from skmbm.models.blanket.model import BlanketModel
from skmbm.models.conditional import Conditional
from skmbm.models.parzen.rounding import compute_mean_log_densities
from skmbm.numerics.resampling import compute_log_mean_exp

# A score runs chains for every observed cell, so it takes half of them, but at least this many.
_MIN_CHAIN_COUNT = 8
_MAX_BATCH_SIZE = 2048  # In cells. Amortizes each update's overhead, and leaves tasks for `n_jobs`.


def score_parzen_cells(
    blanket: BlanketModel, rows: np.ndarray, values: np.ndarray, workers: Workers
) -> np.ndarray:
    """Return the log density of each rounded value, given the other columns of its row.

    `values` has the shape of `rows`. It is NaN, like the result, in the cells that are not scored.
    """
    chains = blanket.config.chain_config
    chains = chains._replace(
        n_chains=min(chains.n_chains, max(chains.n_chains // 2, _MIN_CHAIN_COUNT))
    )
    blanket = replace(blanket, config=blanket.config._replace(chain_config=chains))
    cells = np.argwhere(~np.isnan(values))
    # A batch mixes the cells of all columns, so that their chains share each update.
    batch_size = choose_batch_size(chains.n_chains * chains.n_sweeps * rows.shape[1])
    blocks = split_row_blocks(len(cells), min(batch_size, _MAX_BATCH_SIZE))
    task = partial(_score_batch, blanket, blanket.rounding_steps, rows, values)
    scores = workers.map(task, [cells[block] for block in blocks], "cells")
    result = np.full(values.shape, np.nan)
    result[~np.isnan(values)] = np.concatenate([[], *scores])
    return result


def _score_batch(
    blanket: BlanketModel,
    steps: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    cells: np.ndarray,
) -> np.ndarray:
    row_indices, columns = cells.T
    query_mask = columns[:, None] == np.arange(rows.shape[1])
    query_rows = np.where(query_mask, np.nan, rows[row_indices])
    result = np.empty(len(cells))
    for conditional, indices, states in blanket.iter_states(query_rows, query_mask):
        column = conditional.column
        flat_states = states.reshape(-1, rows.shape[1]).copy()
        flat_states[:, column] = values[row_indices[indices], column].repeat(states.shape[1])
        scores = _score_states(conditional, flat_states, steps[column])
        result[indices] = compute_log_mean_exp(scores.reshape(states.shape[:2]))
    return result


def _score_states(conditional: Conditional, states: np.ndarray, step: float) -> np.ndarray:
    parzen = get_parzen_conditional(conditional)
    assert parzen is not None
    widths = np.full(len(states), step)
    if not isinstance(conditional, ExtrapolatedConditional):
        return compute_mean_log_densities(parzen, states, widths)
    # Outside the training range, the blend is stretched about its mean. Undo that in the value.
    column = conditional.column
    outside = conditional.trend.find_outside_rows(
        np.where(np.arange(states.shape[1]) == column, np.nan, states)
    )
    if not len(outside):
        return compute_mean_log_densities(parzen, states, widths)
    outside_states = states[outside]
    blend = conditional.compute_blend(outside_states)
    means = blend.blend_moments(*parzen.predict_mean_and_variance(outside_states)[..., None])[0]
    stretch = np.sqrt(blend.variance_factors)
    linear_prediction = GaussianMixtures(
        np.ones(means.shape),
        means + stretch * (blend.means - means),
        stretch * np.sqrt(blend.variances),
    )
    values = outside_states[:, column]
    linear_scores = NumericDistribution.from_mixtures(linear_prediction).logpdf_rounded(
        values, step
    )
    states[outside, column] = (means + (values[:, None] - means) / stretch)[:, 0]
    widths[outside] /= stretch[:, 0]
    scores = compute_mean_log_densities(parzen, states, widths)
    with np.errstate(divide="ignore"):
        scores[outside] = np.logaddexp(
            scores[outside] + np.log((1 - blend.weights) / stretch)[:, 0],
            linear_scores + np.log(blend.weights[:, 0]),
        )
    return scores
