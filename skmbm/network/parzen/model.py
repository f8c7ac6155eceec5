"""Inference methods of a network with numeric nodes."""

from dataclasses import dataclass

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.distributions import NumericDistribution
from skmbm.models.categorical import compute_label_offsets
from skmbm.models.parzen.space import OUT_OF_SUPPORT_LOG_DENSITY, KernelSpace
from skmbm.network.gibbs import NetworkGibbsSampler
from skmbm.network.joint_mode import find_joint_modes
from skmbm.network.models import split_incomplete_rows
from skmbm.network.nodes import NodeNetwork
from skmbm.network.parzen.rounding import round_nodes

_N_MOMENTS = 2
_MAX_LOG_SCALE = 2.0  # In log space, a wider component dominates the mean at any weight.


@dataclass(frozen=True)
class ParzenNetworkModel:
    """The `NetworkModel` with Parzen nodes and, optionally, probability tables.

    Attributes
    ----------
    nodes : NodeNetwork
    space : KernelSpace
    ordinal_nodes : tuple of int
        Numeric columns treated as categorical. Their states are codes, possibly fractional.
    """

    nodes: NodeNetwork
    space: KernelSpace
    ordinal_nodes: tuple[int, ...]

    def compute_log_likelihoods(
        self, X: np.ndarray, sampler: NetworkGibbsSampler, workers: Workers
    ) -> np.ndarray:
        """Return the log density of the observed values in each row of `X`, in original units."""
        states, log_factors = self.space.transform_for_scoring(self._mask_ordinal_nodes(X))
        states[:, self.ordinal_nodes] = X[:, self.ordinal_nodes]
        result = sampler.compute_log_likelihoods(
            round_nodes(self.nodes, self.space), states, workers
        )
        result += log_factors.sum(axis=1)
        return np.where(self.space.detect_out_of_support(X), OUT_OF_SUPPORT_LOG_DENSITY, result)

    def predict_proba(
        self, X: np.ndarray, node: int, sampler: NetworkGibbsSampler, workers: Workers, rows: slice
    ) -> np.ndarray:
        """Return the probabilities of the missing categorical `node` for ``X[rows]``."""
        offsets = compute_label_offsets(self.nodes.n_states * (np.arange(X.shape[1]) == node))
        _, expectations = sampler.estimate_expectations(
            self.nodes, self._encode_states(X[rows]), offsets, workers
        )
        return self.space.standardizer.scaler.inverse_transform_probabilities(node, expectations)

    def predict_distribution(
        self, X: np.ndarray, node: int, sampler: NetworkGibbsSampler, workers: Workers
    ) -> NumericDistribution:
        """Return the distribution of numeric `node`, which must be missing in every row of `X`."""
        mixtures = sampler.estimate_densities(self.nodes, self._encode_states(X), node, workers)
        mixtures = self.space.standardizer.scaler.inverse_transform_mixtures(node, mixtures)
        if not self.space.log_mask[node]:
            return NumericDistribution.from_mixtures(mixtures, self.space.bounds.take_column(node))
        scales = np.minimum(mixtures.scales, _MAX_LOG_SCALE)
        return NumericDistribution.from_mixtures(mixtures._replace(scales=scales), logarithmic=True)

    def impute_missing(
        self, X: np.ndarray, n_columns: int, sampler: NetworkGibbsSampler, workers: Workers
    ) -> np.ndarray:
        """Return the first `n_columns` of `X`, with means or the jointly likeliest labels."""
        n_states = self.nodes.n_states
        scaling = self.space.standardizer.scaler
        sizes = np.where(n_states, n_states, _N_MOMENTS) * (np.arange(len(n_states)) < n_columns)
        offsets = compute_label_offsets(sizes)
        X_imputed = X[:, :n_columns].copy()
        for row_indices in split_incomplete_rows(X_imputed, offsets):
            _, expectations = sampler.estimate_expectations(
                self.nodes, self._encode_states(X[row_indices]), offsets, workers
            )
            for node, node_expectations in enumerate(
                np.split(expectations, offsets[1:n_columns], axis=1)
            ):
                missing_mask = np.isnan(X_imputed[row_indices, node])
                if n_states[node]:
                    imputed_values = scaling.inverse_transform_probabilities(
                        node, node_expectations[missing_mask]
                    ).argmax(axis=1)
                else:
                    imputed_values = self.space.restore_means(
                        node, *node_expectations[missing_mask].T
                    )
                X_imputed[row_indices[missing_mask], node] = imputed_values
        return find_joint_modes(self, X, X_imputed, sampler, workers)

    def sample(self, n_rows: int, seed: int) -> np.ndarray:
        """Sample `n_rows` new rows."""
        return self.space.inverse_transform(self.nodes.sample(n_rows, seed))

    def _encode_states(self, X: np.ndarray) -> np.ndarray:
        states = self.space.standardize_rows(self._mask_ordinal_nodes(X))
        states[:, self.ordinal_nodes] = X[:, self.ordinal_nodes]
        return states

    def _mask_ordinal_nodes(self, X: np.ndarray) -> np.ndarray:
        return np.where(np.isin(np.arange(X.shape[1]), self.ordinal_nodes), np.nan, X)
