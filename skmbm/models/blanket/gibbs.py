"""The Gibbs driver, for given initial states and any `Conditional`."""

from collections.abc import Iterator, Sequence

import numpy as np

from skmbm._runtime.random import derive_seeds, draw_uniforms
from skmbm.models.conditional import Conditional

UPDATE_ORDERS = ("fixed", "random")


def iter_updates(
    conditionals: Sequence[Conditional],
    states: np.ndarray,
    missing_mask: np.ndarray,
    seeds: np.ndarray,
    order: str = "fixed",
) -> Iterator[tuple[Conditional, np.ndarray]]:
    """Redraw `states[missing_mask]` once, in place, yielding after each batch of draws.

    Parameters
    ----------
    conditionals : sequence of Conditional
        The columns to update, in the fixed order.
    states : ndarray of shape (chains, columns)
    missing_mask : boolean ndarray of the same shape
    seeds : ndarray of shape (chains,)
        New for each sweep. A chain's draws and update order depend only on its seed.
    order : {"fixed", "random"}

    Yields
    ------
    conditional : Conditional
    chains : ndarray
        The chains in which that conditional's column has just been redrawn.
    """
    pending = missing_mask[:, [conditional.column for conditional in conditionals]]
    for update_mask in [pending] if order == "fixed" else _iter_random_order_masks(pending, seeds):
        for index in np.flatnonzero(update_mask.any(axis=0)).tolist():
            conditional = conditionals[index]
            chains = np.flatnonzero(update_mask[:, index])
            column_seeds = derive_seeds(seeds[chains], conditional.column)
            states[chains, conditional.column] = conditional.sample_values(
                states[chains], column_seeds
            )
            yield conditional, chains


def run_sweep(
    conditionals: Sequence[Conditional],
    states: np.ndarray,
    missing_mask: np.ndarray,
    seeds: np.ndarray,
    order: str = "fixed",
) -> None:
    """Redraw `states[missing_mask]` once, in place; see `iter_updates`."""
    for _ in iter_updates(conditionals, states, missing_mask, seeds, order):
        pass


def _iter_random_order_masks(pending: np.ndarray, seeds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield masks that each select one `pending` value per chain, in random order."""
    keys = draw_uniforms(derive_seeds(seeds[:, None], 2**32 + np.arange(pending.shape[1])))
    ranks = np.where(pending, keys, np.inf).argsort(axis=1).argsort(axis=1)
    for rank in range(pending.sum(axis=1).max(initial=0)):
        yield pending & (ranks == rank)
