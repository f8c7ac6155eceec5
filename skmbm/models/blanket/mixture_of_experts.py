"""Mixture of experts with one set of gate weights per cell."""

from dataclasses import dataclass

import numpy as np

from skmbm.calibration.stacking import Gate
from skmbm.distributions import blend_mixtures
from skmbm.models.base import Expert, JointExpert, TrainingRows
from skmbm.models.blanket.gate import compute_log_uncertainties
from skmbm.models.conditional import ColumnPrediction, as_mixtures
from skmbm.models.moments import (
    CellIndices,
    Moments,
    build_column_mask,
    get_cell_indices,
    pool_moments,
)
from skmbm.table.layout import Layout


@dataclass(frozen=True)
class MixtureOfExperts(JointExpert):
    """A gated mixture of the experts' distributions for each cell.

    Attributes
    ----------
    layout : Layout
    experts : tuple of Expert
    gate : Gate
    sampler_index : int
        Index of the expert that samples complete rows: the one with the largest
        total gate weight among those that support it.
    """

    layout: Layout
    experts: tuple[Expert, ...]
    gate: Gate
    sampler_index: int

    def predict_moments(self, rows: np.ndarray, query_mask: np.ndarray) -> Moments:
        """Return the moments of the missing values in `query_mask`, given the observed ones."""
        return self.combine_moments(
            [expert.predict_moments(rows, query_mask) for expert in self.experts], query_mask
        )

    def predict_loo(self, training_rows: TrainingRows, query_mask: np.ndarray) -> Moments:
        """Return the leave-one-out moments of the observed numeric values in `query_mask`."""
        return self.combine_moments(
            [expert.predict_loo(training_rows, query_mask) for expert in self.experts], query_mask
        )

    def compute_local_means(
        self,
        values: np.ndarray,
        rows: np.ndarray,
        training_indices: np.ndarray,
        query_mask: np.ndarray,
    ) -> np.ndarray:
        """Average the training `values` over the neighbours of each queried numeric cell."""
        return np.sum(
            [
                expert.compute_local_means(values, rows, training_indices, query_mask)
                for expert in self.experts
            ],
            0,
        )

    def combine_moments(self, expert_moments: list[Moments], query_mask: np.ndarray) -> Moments:
        """Return the moments of the gate-weighted mixture of `expert_moments`."""
        cell_indices = get_cell_indices(query_mask)
        result = Moments.from_query_mask(query_mask, self.layout)
        weights = self._compute_gate_weights(expert_moments, cell_indices)
        means = np.array([moments.means[cell_indices] for moments in expert_moments])
        variances = np.array([moments.variances[cell_indices] for moments in expert_moments])
        result.means[cell_indices], result.variances[cell_indices] = pool_moments(
            weights, means, variances
        )
        if result.probabilities.size:
            label_counts = self.layout.n_labels[cell_indices[1]]
            for expert_weights, moments in zip(weights, expert_moments, strict=True):
                result.probabilities[:] += (
                    np.repeat(expert_weights, label_counts) * moments.probabilities
                )
        return result

    def predict_distribution(self, rows: np.ndarray, column_index: int) -> ColumnPrediction:
        """Return the distribution of `column`, which must be missing in all `rows`."""
        query_mask = build_column_mask(rows, column_index)
        if self.layout.n_labels[column_index]:
            return self.predict_moments(rows, query_mask).get_probabilities(
                self.layout, column_index
            )
        expert_mixtures = [
            as_mixtures(expert.predict_distribution(rows, column_index)) for expert in self.experts
        ]
        min_variances = np.array([[expert.min_variance] for expert in self.experts])
        uncertainties = np.log(
            np.array([mixtures.compute_moments()[1] for mixtures in expert_mixtures])
            + min_variances
        )
        weights = self.gate.compute_weights(uncertainties, np.full(len(rows), column_index))
        return blend_mixtures(list(zip(weights, expert_mixtures, strict=True)))

    def sample_completions(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return completions of shape (rows, draws, columns), one per entry of `seeds`."""
        sampler = self.experts[self.sampler_index]
        assert isinstance(sampler, JointExpert)
        return sampler.sample_completions(rows, seeds)

    def _compute_gate_weights(
        self, expert_moments: list[Moments], cell_indices: CellIndices
    ) -> np.ndarray:
        return self.gate.compute_weights(
            compute_log_uncertainties(self.experts, expert_moments, cell_indices), cell_indices[1]
        )
