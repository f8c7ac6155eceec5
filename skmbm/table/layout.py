"""Column metadata of a standardised matrix."""

from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    """The metadata that a model needs for each column of a standardised matrix."""

    n_labels: np.ndarray  # 0 for a numeric column
    steps: np.ndarray  # median difference between adjacent values, in standard deviations
    ordered: np.ndarray  # whether the codes of a label column have an order

    @classmethod
    def create_numeric(cls, n_columns: int) -> Layout:
        """Return the layout of `n_columns` numeric columns."""
        return cls(np.zeros(n_columns, np.int64), np.ones(n_columns), np.zeros(n_columns, bool))

    @property
    def numeric_mask(self) -> np.ndarray:
        """Mask of the numeric columns."""
        return self.n_labels == 0

    @property
    def offsets(self) -> np.ndarray:
        """Column ``j`` has the slots ``offsets[j]:offsets[j + 1]`` of the concatenated labels."""
        return np.concatenate([[0], self.n_labels.cumsum()])

    @property
    def rounding_std(self) -> np.ndarray:
        """The standard deviation of rounding to each column's step."""
        return np.maximum(self.steps / np.sqrt(12), 1e-4)

    def take(self, column_indices: np.ndarray) -> Layout:
        """Return the layout of the columns at `column_indices`."""
        return Layout(*(field[column_indices] for field in self))
