"""Updates that sample one node from its full conditional, with one seed per chain."""

import numpy as np

from skmbm._runtime.random import derive_seeds, draw_labels, draw_uniforms
from skmbm.network.chains import FullConditional
from skmbm.numerics.resampling import normalize_log_weights

_N_PROPOSALS = 3
_SLICE_WIDTH = 3.0  # In standard deviations of the column.
_MAX_SHRINK_STEPS = 40
_MAX_BATCH_SIZE = 64


def compute_category_probabilities(target: FullConditional, n_states: int) -> np.ndarray:
    """Return the exact probability of each of `n_states` categories in each chain."""
    labels = np.broadcast_to(np.arange(float(n_states)), (len(target.current_values), n_states))
    with np.errstate(divide="ignore"):
        log_priors = np.log(target.compute_prior_expectations())
    return normalize_log_weights(
        log_priors + target.compute_log_evidence(labels, target.chain_indices)
    )[0]


def draw_by_slice(target: FullConditional, seeds: np.ndarray) -> np.ndarray:
    """Resample among proposals from the prior, then take a slice sampling step.

    The first step selects among the current value and `_N_PROPOSALS` proposals in proportion
    to their evidence, so it can move between modes. The slice step (Neal, 2003) shrinks an
    interval around the value, so its cost is logarithmic in the inverse width of the
    evidence. Both steps leave `target` invariant.
    """
    chain_indices = target.chain_indices
    proposals = target.draw_prior(
        derive_seeds(seeds[:, None], np.arange(_N_PROPOSALS)), chain_indices
    )
    jump_seeds, level_seeds, offset_seeds, seeds = derive_seeds(
        seeds, _N_PROPOSALS + np.arange(4)[:, None]
    )
    candidates = np.column_stack([target.current_values, proposals])
    evidence = target.compute_log_evidence(candidates, chain_indices)
    selected_indices = chain_indices, draw_labels(normalize_log_weights(evidence)[0], jump_seeds)
    values = candidates[selected_indices]

    log_level = (
        evidence[selected_indices] + target.compute_log_prior(values[:, None], chain_indices)[:, 0]
    )
    log_level += np.log(draw_uniforms(level_seeds))
    lower = values - _SLICE_WIDTH * draw_uniforms(offset_seeds)
    upper = lower + _SLICE_WIDTH
    pending = chain_indices
    for attempt in range(_MAX_SHRINK_STEPS):
        trial_values = lower + (upper - lower) * draw_uniforms(
            derive_seeds(seeds[pending], attempt)
        )
        is_in_slice = target.log_density(trial_values[:, None], pending)[:, 0] >= log_level[pending]
        values[pending[is_in_slice]] = trial_values[is_in_slice]
        is_below = trial_values < values[pending]
        lower = np.where(is_below, trial_values, lower)[~is_in_slice]
        upper = np.where(is_below, upper, trial_values)[~is_in_slice]
        if not len(pending := pending[~is_in_slice]):
            break
    return values


def draw_by_rejection(
    target: FullConditional, seeds: np.ndarray, max_tries: int
) -> tuple[np.ndarray, int]:
    """Accept a draw from the prior with probability evidence / bound (Eq. 8).

    A chain that exhausts `max_tries` keeps its value. The probability of that is independent
    of the value, so it slows mixing but adds no bias. Returns the values and the number of
    such chains.
    """
    values = target.current_values.copy()
    pending = target.chain_indices
    bound = target.compute_log_evidence_bound()
    n_attempts = 0
    while len(pending) and n_attempts < max_tries:
        batch_size = min(1 + n_attempts // 2, _MAX_BATCH_SIZE, max_tries - n_attempts)
        attempt_seeds = derive_seeds(seeds[pending, None], n_attempts + np.arange(batch_size))
        proposals = target.draw_prior(derive_seeds(attempt_seeds, 1), pending)
        log_acceptance = target.compute_log_evidence(proposals, pending) - bound[pending, None]
        accepted = np.log(draw_uniforms(attempt_seeds)) < log_acceptance
        has_accepted = accepted.any(axis=1)
        values[pending[has_accepted]] = proposals[
            has_accepted, accepted[has_accepted].argmax(axis=1)
        ]
        pending = pending[~has_accepted]
        n_attempts = n_attempts + batch_size
    return values, len(pending)
