"""Marginal likelihood by sequential Monte Carlo, with collapsed Gibbs moves.

P(D) is the product over rows of P(row | earlier rows). Each particle stores one completion
of the earlier rows, given which the next row's probability has a closed form. Particles
are weighted by that probability, resampled when the effective sample size is low, and
moved by Gibbs sweeps.

They start from the prior, so each labelling of the hidden variables has its correct
probability. The estimate needs neither a k! correction nor label switching.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from skmbm._runtime.cancellation import CancellationToken
from skmbm._runtime.parallel import Workers, choose_batch_size, split_row_blocks
from skmbm._runtime.simd import LANE_COUNT
from skmbm._runtime.validation import check_integer
from skmbm.evidence.families import CountGraph, build_count_graph
from skmbm.evidence.model import Evidence, FlatGraph
from skmbm.evidence.particles import Particles, add_rows, move_rows
from skmbm.numerics.resampling import compute_log_mean_exp, sample_ancestors

N_RUNS = 8
_ROW_GROWTH_PER_SWEEP = 1.05  # Growth factor of the assimilated row count between sweeps.
_DEFAULT_WORK = 1e7  # Particles x rows x (variables x hidden states) in one sweep.
_MAX_BYTES = 2**31


def estimate_evidence_from_prior(
    layout: FlatGraph,
    codes: np.ndarray,
    prior: np.ndarray,
    seed: int,
    n_particles: int | None,
    workers: Workers,
) -> Evidence:
    """Estimate log P(D) from runs that start at the prior."""
    n_particles = resolve_particle_count(layout, codes, n_particles)
    estimate_run = partial(_run_from_prior, build_count_graph(layout, prior), codes, n_particles)
    return average_runs(estimate_run, seed, workers)


def _run_from_prior(
    graph: CountGraph,
    codes: np.ndarray,
    n_particles: int,
    cancellation: CancellationToken,
    seed_sequence: np.random.SeedSequence,
) -> float:
    run = SMCRun(graph, codes, n_particles, seed_sequence, cancellation)
    run.assimilate_rows()
    return run.estimate_log_evidence()


def average_runs(
    estimate_run: Callable[[CancellationToken, np.random.SeedSequence], float],
    seed: int,
    workers: Workers,
) -> Evidence:
    """Average `N_RUNS` independent calls of `estimate_run`, with a standard error."""
    seed_sequences = np.random.SeedSequence(seed).spawn(N_RUNS)
    with CancellationToken() as cancellation:
        log_estimates = workers.map(
            partial(estimate_run, cancellation), seed_sequences, "Monte Carlo runs"
        )
    return combine_runs(np.array(log_estimates))


def combine_runs(log_estimates: np.ndarray) -> Evidence:
    """Average the estimates of P(D) in `log_estimates`, with a jackknife standard error.

    A run trapped in a low mode has little effect. If one run is far above all others, the
    standard error is about as large as that difference.
    """
    estimate = float(compute_log_mean_exp(log_estimates))
    n_runs = len(log_estimates)
    jackknife_estimates = [
        compute_log_mean_exp(np.delete(log_estimates, run)) for run in range(n_runs)
    ]
    if -np.inf in jackknife_estimates:
        return Evidence(estimate, np.inf)
    return Evidence(estimate, float(np.sqrt((n_runs - 1) * np.var(jackknife_estimates))))


def resolve_particle_count(layout: FlatGraph, codes: np.ndarray, n_particles: int | None) -> int:
    """Validate `n_particles`, or choose it from the problem size if it is None."""
    if n_particles is None:
        cost = codes.size * max(int(layout.n_states[list(layout.hidden)].sum()), 4)
        n_particles = 8 * int(np.clip(_DEFAULT_WORK / max(cost, 1), 32, 1024) // 8)
    n_particles = check_integer("n_particles", n_particles, 2)
    n_bytes = n_particles * (4 * np.count_nonzero(codes < 0) + 32 * layout.n_cells)
    if n_bytes > _MAX_BYTES:
        raise ValueError(
            f'"mcmc" with {n_particles:,} particles needs {n_bytes / 2**30:.1f} GiB here, and the '
            f'limit is {_MAX_BYTES / 2**30:.0f} GiB. Lower n_particles, or use "cs-map".'
        )
    return n_particles


class SMCRun:
    """One population of particles, over the rows in a random order."""

    def __init__(
        self,
        graph: CountGraph,
        codes: np.ndarray,
        n_particles: int,
        seed: int | np.random.SeedSequence,
        cancellation: CancellationToken,
    ) -> None:
        self.graph = graph
        self._rng = np.random.default_rng(seed)
        self._cancellation = cancellation
        self._codes = np.ascontiguousarray(codes[self._rng.permutation(len(codes))], np.int32)
        starts = np.concatenate([[0], np.cumsum(np.count_nonzero(self._codes < 0, axis=1))])
        self.particles = Particles(
            counts=np.zeros((len(graph.prior), n_particles)),
            unobserved_states=np.zeros((starts[-1], n_particles), dtype=np.int32),
            row_starts=starts,
            log_weights=np.zeros(n_particles),
        )
        row_cost = n_particles * codes.shape[1] * max(graph.n_states.max(), 32)
        self._rows_per_call = choose_batch_size(row_cost // LANE_COUNT)  # Particles vectorise.
        self._log_scale = 0.0

    def estimate_log_evidence(self) -> float:
        """Return the estimate of log P(assimilated rows)."""
        return self._log_scale + float(compute_log_mean_exp(self.particles.log_weights))

    def assimilate_rows(self) -> None:
        """Weight and complete every row, with a sweep whenever the row count has grown by 5%."""
        codes = self._codes
        particles = self.particles
        row = 0
        while row < len(codes):
            next_sweep = min(int(row * _ROW_GROWTH_PER_SWEEP) + 1, len(codes))
            resamplings = []
            while row < next_sweep:
                self._cancellation.raise_if_cancelled()
                stop_row = min(row + self._rows_per_call, next_sweep)
                row, needs_resampling = add_rows(
                    self.graph, particles, codes, row, stop_row, self._rng
                )
                if needs_resampling:
                    resamplings.append((particles.row_starts[row], self.resample_particles()))
            _apply_resamplings(particles.unobserved_states, resamplings)
            if row < len(codes):
                self.run_sweep(row)

    def run_sweep(self, n_rows: int) -> None:
        """Resample the unobserved values of the first `n_rows` rows by Gibbs sampling."""
        for block in split_row_blocks(n_rows, self._rows_per_call):
            self._cancellation.raise_if_cancelled()
            move_rows(self.graph, self.particles, self._codes, block.start, block.stop, self._rng)

    def resample_particles(self) -> np.ndarray:
        """Resample the counts systematically, and return each particle's ancestor index."""
        counts = self.particles.counts
        log_weights = self.particles.log_weights
        self._log_scale = self.estimate_log_evidence()
        ancestors = sample_ancestors(log_weights, len(log_weights), 1 - self._rng.random())
        counts[:] = counts.take(ancestors, axis=1)
        log_weights[:] = 0.0
        return ancestors


def _apply_resamplings(
    unobserved_states: np.ndarray, resamplings: list[tuple[int, np.ndarray]]
) -> None:
    """Apply all `resamplings` to `unobserved_states`, copying each value only once."""
    lineage = np.arange(unobserved_states.shape[1])
    for index in reversed(range(len(resamplings))):
        stop, ancestors = resamplings[index]
        start = resamplings[index - 1][0] if index else 0
        lineage = ancestors[lineage]
        unobserved_states[start:stop] = unobserved_states[start:stop].take(lineage, axis=1)
