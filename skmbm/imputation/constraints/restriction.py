"""The constraint on one column's draws, and rejection sampling for all other constraints."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

FORBIDDEN_LOG_WEIGHT = -1e9
_MAX_ATTEMPT_COUNT = 40


class Restriction(NamedTuple):
    """The bounds and log odds that constrain one column in each row."""

    lower: np.ndarray
    upper: np.ndarray
    log_odds: tuple[np.ndarray, np.ndarray] | None = None  # (table by code, row's index)

    def take(self, row_indices: np.ndarray) -> Restriction:
        """Return the restriction for `row_indices`."""
        log_odds = self.log_odds and (self.log_odds[0], self.log_odds[1][row_indices])
        return Restriction(self.lower[row_indices], self.upper[row_indices], log_odds)


def sample_by_rejection(
    propose: Callable[[np.ndarray], np.ndarray],
    n_rows: int,
    rng: np.random.Generator,
    max_attempt_count: int = _MAX_ATTEMPT_COUNT,
) -> np.ndarray:
    """Call `propose` on the rows without an accepted proposal, and return those that remain.

    `propose` takes row indices, stores a proposal for each, and returns its acceptance probability.
    """
    pending = np.arange(n_rows)
    for _ in range(max_attempt_count):
        probabilities = propose(pending)
        pending = pending[rng.random(len(pending)) >= probabilities]
        if not len(pending):
            break
    return pending
