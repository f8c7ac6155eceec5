"""The protocol of a fitted network, and a helper common to its two implementations."""

from typing import Protocol

import numpy as np

from skmbm._runtime.parallel import Workers, split_row_batches
from skmbm.network.gibbs import NetworkGibbsSampler
from skmbm.network.nodes import NodeNetwork


class NetworkModel(Protocol):
    """A fitted network. `X` is encoded, with one column per node and NaN where missing."""

    @property
    def nodes(self) -> NodeNetwork:
        """The graph and its conditionals."""

    def compute_log_likelihoods(
        self, X: np.ndarray, sampler: NetworkGibbsSampler, workers: Workers
    ) -> np.ndarray:
        """Return the log probability, or log density, of the observed values in each row of `X`."""

    def predict_proba(
        self, X: np.ndarray, node: int, sampler: NetworkGibbsSampler, workers: Workers, rows: slice
    ) -> np.ndarray:
        """Return the probabilities of the missing categorical `node` for ``X[rows]``."""

    def impute_missing(
        self, X: np.ndarray, n_columns: int, sampler: NetworkGibbsSampler, workers: Workers
    ) -> np.ndarray:
        """Return the first `n_columns` of `X`, with means or the jointly likeliest labels."""

    def sample(self, n_rows: int, seed: int) -> np.ndarray:
        """Sample `n_rows` new rows."""


def split_incomplete_rows(X: np.ndarray, offsets: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the incomplete rows of `X`, in blocks whose outputs fit in memory."""
    row_indices = np.flatnonzero(np.isnan(X).any(axis=1))
    return [row_indices[block] for block in split_row_batches(len(row_indices), offsets[-1])]
