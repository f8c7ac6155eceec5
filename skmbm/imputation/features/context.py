"""The interface through which a chain reads groups and time."""

from typing import Protocol

import numpy as np


class ChainContext(Protocol):
    """Features from each row's group and time. Each chain has a separate instance."""

    def sample_features(
        self, matrix: np.ndarray, column: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return (rows, features) for `column`, given a chain's encoded `matrix`.

        They should have about unit scale, and their count must not change.
        """

    @property
    def min_mixing_sweep_count(self) -> int:
        """The number of sweeps that the context needs to mix."""

    def get_representative_rows(self, column: int) -> np.ndarray | None:
        """Return the row from which each row copies `column`, or None if it varies by row."""
