"""Monte Carlo runs initialised at a reference mode, for when the runs from the prior miss it.

A class may raise the evidence only once it has dozens of rows. No particle creates such a
class row by row, so all runs agree on an underestimate. Here the mode's counts are added
to the prior, which creates the class, and are then annealed to zero in steps that
reweight the particles.

This breaks the label symmetry. Only particles whose labelling best matches the mode are
counted, each weighted by its number of relabellings. The model must have exactly one
hidden variable.
"""

from collections import Counter
from functools import partial
from math import lgamma

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln

from skmbm._runtime.cancellation import CancellationToken
from skmbm._runtime.parallel import Workers
from skmbm.evidence.families import CountGraph, build_count_graph
from skmbm.evidence.model import Evidence, FlatGraph
from skmbm.evidence.monte_carlo import SMCRun, average_runs, resolve_particle_count

_PILOT_PARTICLE_COUNT = 4
_PILOT_SWEEP_COUNT = 20
# Weight of the reference counts in the prior, by step.
_ANNEALING_SCHEDULE = np.linspace(1, 0, 25) ** 2


def find_reference_counts(
    layout: FlatGraph, codes: np.ndarray, prior: np.ndarray, counts: np.ndarray, seed: int
) -> np.ndarray:
    """Return the counts of a high-probability completion near `counts`.

    EM assigns a few outlying rows to redundant classes; Gibbs sweeps empty those classes.
    """
    run = SMCRun(
        build_count_graph(layout, prior + counts),
        codes,
        _PILOT_PARTICLE_COUNT,
        seed,
        CancellationToken(),
    )
    run.assimilate_rows()
    run.graph = build_count_graph(layout, prior)
    for _ in range(_PILOT_SWEEP_COUNT):
        run.run_sweep(len(codes))
    best_particle = _compute_log_joint(layout, run.graph, run.particles.counts).argmax()
    return run.particles.counts[: layout.n_cells, best_particle]


def estimate_evidence_from_mode(
    layout: FlatGraph,
    codes: np.ndarray,
    prior: np.ndarray,
    reference_counts: np.ndarray,
    seed: int,
    n_particles: int | None,
    workers: Workers,
) -> Evidence:
    """Estimate log P(D) from runs initialised at `reference_counts`."""
    n_particles = resolve_particle_count(layout, codes, n_particles)
    estimate_run = partial(_run_from_mode, layout, codes, prior, reference_counts, n_particles)
    return average_runs(estimate_run, seed, workers)


def _run_from_mode(
    layout: FlatGraph,
    codes: np.ndarray,
    prior: np.ndarray,
    reference_counts: np.ndarray,
    n_particles: int,
    cancellation: CancellationToken,
    seed_sequence: np.random.SeedSequence,
) -> float:
    run = SMCRun(
        build_count_graph(layout, prior + reference_counts),
        codes,
        n_particles,
        seed_sequence,
        cancellation,
    )
    run.assimilate_rows()
    particle_counts = run.particles.counts
    log_weights = run.particles.log_weights
    for fraction in _ANNEALING_SCHEDULE[1:]:
        log_weights -= _compute_log_joint(layout, run.graph, particle_counts)
        run.graph = run.graph._replace(
            prior=_append_totals(layout, prior + fraction * reference_counts)
        )
        log_weights += _compute_log_joint(layout, run.graph, particle_counts)
        run.particles.unobserved_states[:] = run.particles.unobserved_states.take(
            run.resample_particles(), axis=1
        )
        run.run_sweep(len(codes))
    log_weights += _compute_log_multiplicities(layout, prior, reference_counts, particle_counts)
    return run.estimate_log_evidence()


def _append_totals(layout: FlatGraph, cell_values: np.ndarray) -> np.ndarray:
    return np.concatenate([cell_values, layout.sum_by_multinomial(cell_values)])


def _compute_log_joint(
    layout: FlatGraph, graph: CountGraph, particle_counts: np.ndarray
) -> np.ndarray:
    """Return the log marginal likelihood of each particle's completed rows."""
    terms = gammaln(particle_counts + graph.prior[:, None]) - gammaln(graph.prior[:, None])
    return terms[: layout.n_cells].sum(axis=0) - terms[layout.n_cells :].sum(axis=0)


def _compute_log_multiplicities(
    layout: FlatGraph, prior: np.ndarray, reference_counts: np.ndarray, particle_counts: np.ndarray
) -> np.ndarray:
    """Return the log number of labellings that each particle represents."""
    cell_indices = _get_cell_indices_by_state(layout)
    log_theta = np.log(layout.normalize_cells(prior + reference_counts))[cell_indices]
    # The runs already cover every permutation of these states.
    is_empty_state = ~reference_counts[cell_indices].any(axis=1)
    # Integer counts produce ties between labellings; any fixed perturbation breaks them.
    log_theta[~is_empty_state] += 0.01 * np.random.default_rng(0).random(
        log_theta[~is_empty_state].shape
    )
    log_multiplicities = np.full(particle_counts.shape[1], -np.inf)
    for particle, counts in enumerate(particle_counts.T):
        counts_by_state = counts[cell_indices]
        match_scores = counts_by_state @ log_theta.T
        best_score = match_scores[linear_sum_assignment(match_scores, maximize=True)].sum()
        if np.trace(match_scores) >= best_score - 1e-6:
            log_total = _compute_log_permutation_count(counts_by_state)
            log_covered = _compute_log_permutation_count(counts_by_state[is_empty_state])
            log_multiplicities[particle] = log_total - log_covered
    return log_multiplicities


def _compute_log_permutation_count(counts: np.ndarray) -> float:
    """Return the log number of distinct permutations of the rows of `counts`."""
    multiplicities = Counter(row.tobytes() for row in counts).values()
    return lgamma(len(counts) + 1) - sum(
        lgamma(multiplicity + 1) for multiplicity in multiplicities
    )


def _get_cell_indices_by_state(layout: FlatGraph) -> np.ndarray:
    """Return the cell indices that a relabelling permutes, with one row per hidden state."""
    (hidden,) = layout.hidden
    tables = []
    for variable, parents in enumerate(layout.parents):
        family = [*parents, variable]
        if hidden in family:
            cell_indices = np.arange(*layout.table_starts[variable : variable + 2])
            by_state = np.moveaxis(
                cell_indices.reshape(layout.n_states[family]), family.index(hidden), 0
            )
            tables.append(by_state.reshape(len(by_state), -1))
    return np.hstack(tables)
