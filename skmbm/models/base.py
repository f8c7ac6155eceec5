"""Experts: whole-table models that marginalise missing values without a Markov chain."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from skmbm._runtime.random import derive_seeds, draw_uniforms
from skmbm.distributions import GaussianMixtures
from skmbm.models.conditional import ColumnPrediction, Conditional, sample_prediction
from skmbm.models.moments import Moments
from skmbm.table.layout import Layout

_MIN_LOCAL_VARIANCE = 0.002


class TrainingRows(NamedTuple):
    """A subset of the rows that an expert was fitted to."""

    rows: np.ndarray
    group_ids: np.ndarray  # index of each row's first duplicate, as a float
    weight_fractions: np.ndarray  # fraction of the training weight, duplicates included


class Expert(ABC):
    """Predictor of missing values in standardised rows, independent of the row's batch."""

    layout: Layout

    @property
    def min_variance(self) -> float:
        """Variance floor used by a gate, since a few neighbours cannot determine a value."""
        return _MIN_LOCAL_VARIANCE

    @abstractmethod
    def predict_moments(self, rows: np.ndarray, query_mask: np.ndarray) -> Moments:
        """Return the moments of the missing cells in `query_mask`, given the observed `rows`."""

    @abstractmethod
    def predict_distribution(self, rows: np.ndarray, column_index: int) -> ColumnPrediction:
        """Return the distribution of `column_index`, which must be missing in all `rows`."""

    @abstractmethod
    def predict_loo(self, training_rows: TrainingRows, query_mask: np.ndarray) -> Moments:
        """Return leave-one-out moments of the numeric `query_mask` cells of `training_rows`."""

    def compute_local_means(
        self,
        values: np.ndarray,
        rows: np.ndarray,
        training_indices: np.ndarray,
        query_mask: np.ndarray,
    ) -> np.ndarray:
        """Average the training `values` over the neighbours of each numeric `query_mask` cell.

        `training_indices` holds each row's index in the training table, or -1. That row and
        its duplicates are excluded. An expert without neighbours returns zeros.
        """
        return np.zeros(rows.shape)

    def scale_variances(self, factors: np.ndarray) -> Self:
        """Return a copy whose smoothing scales are multiplied by the per-column `factors`."""
        return self


class JointExpert(Expert):
    """An expert with a joint distribution."""

    @abstractmethod
    def sample_completions(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample (rows, draws, columns) completions of `rows`, one per entry of `seeds`."""

    def sample_missing_labels(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Repeat `rows` once per entry of `seeds`, and sample missing labels sequentially."""
        states = np.repeat(rows, seeds.shape[1], axis=0)
        draws = states.reshape(*seeds.shape, rows.shape[1])
        is_sampled = np.zeros(len(rows), bool)
        missing_mask = np.isnan(rows) & ~self.layout.numeric_mask
        for j in np.flatnonzero(missing_mask.any(axis=0)).tolist():
            # All draws of a row's first missing label have the same distribution.
            if seeds.shape[1] > 1 and (is_first := missing_mask[:, j] & ~is_sampled).any():
                probabilities = np.asarray(self.predict_distribution(rows[is_first], j))
                cumulative = probabilities.cumsum(axis=1, dtype=np.float64)
                levels = draw_uniforms(derive_seeds(seeds[is_first], j)) * cumulative[:, -1:]
                draws[is_first, :, j] = list(map(np.searchsorted, cumulative, levels, strict=True))
            if len(state_indices := np.flatnonzero(np.isnan(states[:, j]))):
                states[state_indices, j] = sample_prediction(
                    self.predict_distribution(states[state_indices], j),
                    derive_seeds(seeds.ravel()[state_indices], j),
                )
            is_sampled |= missing_mask[:, j]
        return states


def build_normal_prediction(
    moments: Moments, layout: Layout, column_index: int
) -> ColumnPrediction:
    """Convert the `moments` of `column_index`, queried in every row, to a distribution."""
    if layout.n_labels[column_index]:
        return moments.get_probabilities(layout, column_index)
    means = moments.means[:, [column_index]]
    variances = moments.variances[:, [column_index]]
    return GaussianMixtures(np.ones_like(means), means, np.sqrt(variances))


@dataclass(frozen=True)
class ExpertConditional(Conditional):
    """One column's conditional under an expert.

    Attributes
    ----------
    expert : Expert
    columns : ndarray
        Sorted indices of the table columns that the expert models.
    column, n_labels : int
    """

    expert: Expert
    columns: np.ndarray
    column: int
    n_labels: int

    @property
    def inputs(self) -> np.ndarray:  # type: ignore[override]
        """The indices of the input columns."""
        return self.columns[self.columns != self.column]

    def predict_distribution(self, states: np.ndarray) -> ColumnPrediction:
        """Return the expert's distribution of the column given the other cells of `states`."""
        rows = states.take(self.columns, axis=1)
        local_index = int(self.columns.searchsorted(self.column))
        rows[:, local_index] = np.nan
        return self.expert.predict_distribution(rows, local_index)
