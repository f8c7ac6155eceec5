"""Many short Gibbs chains for each row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skmbm._runtime.cancellation import CancellationToken
from skmbm._runtime.random import derive_seeds
from skmbm.models.blanket.gibbs import run_sweep
from skmbm.models.conditional import Conditional


class ChainConfig(NamedTuple):
    """Chain settings. A burn-in of ``ceil(n_sweeps / 4)`` sweeps precedes the `n_sweeps`."""

    n_chains: int
    n_sweeps: int
    order: str

    def run_chains(
        self,
        conditionals: Sequence[Conditional],
        initial_states: np.ndarray,
        missing_mask: np.ndarray,
        seeds: np.ndarray,
        stop: CancellationToken | None = None,
    ) -> np.ndarray:
        """Return the states after each retained sweep, as (rows, chains, sweeps, columns).

        Parameters
        ----------
        conditionals : sequence of Conditional
        initial_states : ndarray of shape (rows, chains, columns)
        missing_mask : boolean ndarray of shape (rows, columns)
        seeds : ndarray of shape (rows, chains)
        stop : CancellationToken, optional
            Checked before each sweep.
        """
        states = initial_states.reshape(-1, initial_states.shape[2]).copy()
        missing_mask = np.repeat(missing_mask, initial_states.shape[1], axis=0)
        samples = np.empty((len(states), self.n_sweeps, states.shape[1]))
        n_burn_in_sweeps = -(-self.n_sweeps // 4)
        for sweep_index in range(n_burn_in_sweeps + self.n_sweeps):
            if stop is not None:
                stop.raise_if_cancelled()
            run_sweep(
                conditionals,
                states,
                missing_mask,
                derive_seeds(seeds.ravel(), sweep_index + 1),
                self.order,
            )
            samples[:, max(sweep_index - n_burn_in_sweeps, 0)] = states
        return samples.reshape(*initial_states.shape[:2], *samples.shape[1:])
