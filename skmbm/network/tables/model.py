"""Inference methods of a network of probability tables."""

from dataclasses import dataclass

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.models.categorical import compute_label_offsets
from skmbm.network.gibbs import NetworkGibbsSampler
from skmbm.network.joint_mode import find_joint_modes
from skmbm.network.models import split_incomplete_rows
from skmbm.network.nodes import NodeNetwork
from skmbm.network.tables.network import TableNetwork


@dataclass(frozen=True)
class TableNetworkModel:
    """The `NetworkModel` with only probability tables, whose states are the category codes."""

    network: TableNetwork

    @property
    def nodes(self) -> NodeNetwork:
        """The graph and its tables."""
        return self.network.nodes

    def compute_log_likelihoods(
        self, X: np.ndarray, sampler: NetworkGibbsSampler, workers: Workers
    ) -> np.ndarray:
        """Return the log probability of the observed values in each row of `X`."""
        empty_offsets = np.zeros(X.shape[1] + 1, np.int64)
        return self.network.compute_marginals(X, empty_offsets, sampler, workers)[0]

    def predict_proba(
        self, X: np.ndarray, node: int, sampler: NetworkGibbsSampler, workers: Workers, rows: slice
    ) -> np.ndarray:
        """Return the probabilities of `node`, which must be missing, for ``X[rows]``."""
        n_states = self.network.layout.n_states
        X = X[rows]
        if n_states[node] == 1:
            return np.ones((len(X), 1))
        offsets = compute_label_offsets(n_states * (np.arange(len(n_states)) == node))
        log_likelihoods, marginals = self.network.compute_marginals(X, offsets, sampler, workers)
        _raise_on_zero_probability(rows.start + np.flatnonzero(log_likelihoods == -np.inf))
        return marginals

    def impute_missing(
        self, X: np.ndarray, n_columns: int, sampler: NetworkGibbsSampler, workers: Workers
    ) -> np.ndarray:
        """Return the first `n_columns` of `X`, imputed with the jointly likeliest categories."""
        X_imputed = X[:, :n_columns].copy()
        rows = np.flatnonzero(np.isnan(X_imputed).any(axis=1))
        if n_columns == X.shape[1] and len(rows):  # Hidden nodes must be summed, not maximized.
            modes, log_likelihoods = self.network.compute_joint_modes(X[rows], workers)
            _raise_on_zero_probability(rows[log_likelihoods == -np.inf])
            is_exact = ~np.isnan(log_likelihoods)
            X_imputed[rows[is_exact]] = modes[is_exact]
            rows = rows[~is_exact]
        offsets = compute_label_offsets(
            self.network.layout.n_states * (np.arange(X.shape[1]) < n_columns)
        )
        for row_indices in split_incomplete_rows(X_imputed, offsets):
            log_likelihoods, marginals = self.network.compute_marginals(
                X[row_indices], offsets, sampler, workers
            )
            _raise_on_zero_probability(row_indices[log_likelihoods == -np.inf])
            parts = np.split(marginals, offsets[1:n_columns], axis=1)
            modes = np.column_stack([part.argmax(axis=1) for part in parts])
            X_imputed[row_indices] = np.where(
                np.isnan(X_imputed[row_indices]), modes, X_imputed[row_indices]
            )
        X_imputed[rows] = find_joint_modes(self, X[rows], X_imputed[rows], sampler, workers)
        return X_imputed

    def sample(self, n_rows: int, seed: int) -> np.ndarray:
        """Sample `n_rows` new rows."""
        return self.network.nodes.sample(n_rows, seed)


def _raise_on_zero_probability(row_indices: np.ndarray) -> None:
    if len(row_indices):
        raise ValueError(
            f"The observed values of row {row_indices[0]} (counting from 0) have probability "
            "zero in this network, so nothing can be inferred from them. score_samples gives -inf "
            "for every such row. A network fitted with a positive prior has none."
        )
