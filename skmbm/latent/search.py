"""Search for the best mode by successive halving over many EM initialisations."""

from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

from skmbm._runtime.cancellation import CancellationToken
from skmbm._runtime.parallel import Workers, split_row_batches
from skmbm.latent.em import LatentEMState, build_parameter_tables, run_accelerated_em
from skmbm.latent.patterns import ResponsePatterns, split_parameter_table

# Rows x classes x cycles. On a small table, every run converges within it.
_COST_BUDGET_PER_INIT = 90_000
_MIN_CYCLE_COUNT = 5
_MIN_ROW_COUNT = 500
_M_STEP_COST_PER_ENTRY = 10  # Per entry of the parameter table.
_COLD_START_BUDGET_FACTOR = 3  # Multiplies the budget when there is no `previous_mode`.
_COARSE_TOL_FACTOR = 1000  # Multiplies `tol` where modes are only compared.


@dataclass(frozen=True)
class LatentModeSearch:
    """Settings and methods of the search for the best mode."""

    n_init: int
    max_iter: int
    tol: float
    seed: int
    workers: Workers = field(default_factory=Workers)

    def find_mode(self, patterns: ResponsePatterns, n_classes: int, prior: float) -> LatentEMState:
        """Maximise the log likelihood plus the log prior."""
        return self.refine_mode(patterns, self.find_coarse_mode(patterns, n_classes, prior), prior)

    def find_coarse_mode(
        self,
        patterns: ResponsePatterns,
        n_classes: int,
        prior: float,
        previous_mode: LatentEMState | None = None,
    ) -> LatentEMState:
        """Run successive halving over the initialisations, keeping the best third per round.

        Given `previous_mode`, with one class fewer, a split of its largest class is compared
        with the best run at the end. That preserves its optimum, so the budget is smaller.
        """
        rng = np.random.default_rng([self.seed, n_classes])
        budget_factor = 1 if previous_mode else _COLD_START_BUDGET_FACTOR
        states = self._sample_initial_states(patterns, n_classes, rng)
        while len(states) > 1:
            # A round's budget is spent on all the rows first, and then on more cycles.
            row_cycles = (
                budget_factor * _COST_BUDGET_PER_INIT * self.n_init // (n_classes * len(states))
            )
            n_rows = max(row_cycles // _MIN_CYCLE_COUNT, _MIN_ROW_COUNT)
            n_cycles = max(row_cycles // max(len(patterns.weights), 1), _MIN_CYCLE_COUNT)
            if n_rows < len(patterns.weights):
                # A pseudo-count of half a row keeps labels absent from the sample at a positive
                # probability.
                pseudo_count = (1 - n_rows / len(patterns.weights)) * patterns.n_rows / n_rows / 2
                sample = patterns.sample_systematic(n_rows, rng)
                final_states = self._run_round(sample, states, prior + pseudo_count, n_cycles)
                final_states = [state._replace(converged=False) for state in final_states]
            else:
                final_states = self._run_round(patterns, states, prior, n_cycles)
            states = final_states[: (len(final_states) + 2) // 3]
        if previous_mode:
            final_candidates = [
                *states,
                _split_largest_class(patterns, previous_mode.parameter_table, rng),
            ]
            states = self._run_round(patterns, final_candidates, prior, _MIN_CYCLE_COUNT)
        return self._run_to_convergence(patterns, states[0], prior, self.tol * _COARSE_TOL_FACTOR)

    def refine_mode(
        self, patterns: ResponsePatterns, mode: LatentEMState, prior: float
    ) -> LatentEMState:
        """Continue EM from the coarse `mode` until it meets `tol`."""
        return self._run_to_convergence(patterns, mode, prior, self.tol)

    def _run_to_convergence(
        self, patterns: ResponsePatterns, initial_state: LatentEMState, prior: float, tol: float
    ) -> LatentEMState:
        (mode,) = run_accelerated_em(patterns, [initial_state], prior, tol, self.max_iter)
        class_order = np.argsort(-mode.parameter_table[0], kind="stable")
        return mode._replace(parameter_table=mode.parameter_table.take(class_order, axis=1))

    def _run_round(
        self, patterns: ResponsePatterns, states: list[LatentEMState], prior: float, n_cycles: int
    ) -> list[LatentEMState]:
        """Advance the unconverged `states`, and return all states by decreasing objective."""
        n_entries, n_classes = states[0].parameter_table.shape
        cost = n_classes * (patterns.e_step_cost + _M_STEP_COST_PER_ENTRY * n_entries)
        active_states = [state for state in states if not state.converged]
        # Python overhead would dominate a task of one cheap run.
        tasks = [active_states[batch] for batch in split_row_batches(len(active_states), cost)]
        with CancellationToken() as cancellation:
            tol = self.tol * _COARSE_TOL_FACTOR
            run_batch = partial(
                run_accelerated_em,
                patterns,
                prior=prior,
                tol=tol,
                max_iter=self.max_iter,
                n_cycles=n_cycles,
                cancellation=cancellation,
            )
            final_states = self.workers.map(run_batch, tasks, f"EM with {n_classes} classes")
        converged_states = [state for state in states if state.converged]
        return sorted(chain(converged_states, *final_states), key=lambda state: -state.objective)

    def _sample_initial_states(
        self, patterns: ResponsePatterns, n_classes: int, rng: np.random.Generator
    ) -> list[LatentEMState]:
        """Draw random profiles, and centre each class's measurements on a random row."""
        ranks = patterns.rank_slots_by_occurrence()  # For invariance to renaming labels.
        values = patterns.values if len(patterns.values) else np.zeros((1, patterns.n_measurements))
        initial_states = []
        for _ in range(self.n_init if n_classes > 1 else 1):
            counts = rng.random((len(ranks), 1, n_classes))[ranks]
            counts[0] = 1.0
            row_indices = rng.choice(len(values), n_classes, replace=len(values) < n_classes)
            means = np.nan_to_num(values[row_indices].T[:, None])
            initial_states.append(
                LatentEMState(
                    build_parameter_tables(patterns, counts, means, np.ones_like(means))[:, 0]
                )
            )
        return initial_states


def _split_largest_class(
    patterns: ResponsePatterns, parameter_table: np.ndarray, rng: np.random.Generator
) -> LatentEMState:
    """Replace the first class by two halves with opposite perturbations."""
    parameter_table = np.column_stack([parameter_table[:, :1], parameter_table])[:, None]
    counts, means, std_devs = split_parameter_table(parameter_table, patterns.n_measurements)
    perturbations = rng.uniform(-0.5, 0.5, (len(counts) + len(means), 1, 1)) * [-1, 1]
    counts[1:, :, :2] *= 1 + perturbations[patterns.rank_slots_by_occurrence()[1:]]
    counts[0, :, :2] /= 2
    means[..., :2] += perturbations[len(counts) :] * std_devs[..., :2]
    return LatentEMState(build_parameter_tables(patterns, counts, means, std_devs)[:, 0])
