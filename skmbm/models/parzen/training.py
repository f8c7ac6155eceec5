"""The weighted rows that a Parzen model of an encoded table is fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skmbm.models.parzen.bandwidth import MAX_KERNELS, sample_kernels
from skmbm.table import Column
from skmbm.table.standardization import TableScaler


@dataclass(frozen=True)
class ParzenRows:
    """Encoded rows with at least one observed value, with outliers replaced by NaN.

    Attributes
    ----------
    matrix : ndarray of shape (rows, columns)
    weights : ndarray of shape (rows,)
    columns : sequence of Column
    scaling : TableScaler
    """

    matrix: np.ndarray
    weights: np.ndarray
    columns: Sequence[Column]
    scaling: TableScaler

    @classmethod
    def from_matrix(
        cls,
        matrix: np.ndarray,
        columns: Sequence[Column],
        weights: np.ndarray | None,
        max_kernels: int,
        sort: bool = False,
    ) -> ParzenRows:
        """Fit the scaling of `matrix`. With `sort`, a small table's row order has no effect.

        A row with weight above 1 is repeated, up to `max_kernels`. Weights then act like
        duplicates, both in the scaling and in distinguishing repeated patterns from duplicate
        records.
        """
        capacity = min(max_kernels, MAX_KERNELS)
        if weights is None:
            weights = np.ones(len(matrix))
        else:
            matrix = matrix[weights > 0]
            weights = weights[weights > 0]
            n_extra_repeats = np.floor(np.maximum(weights - 1, 0))
            n_extra_repeats *= np.clip(
                (capacity - len(matrix)) / max(n_extra_repeats.sum(), 1), 0, 1
            )
            repeat_counts = 1 + n_extra_repeats.astype(np.intp)
            matrix = matrix.repeat(repeat_counts, axis=0)
            weights = (weights / repeat_counts).repeat(repeat_counts)
        if sort and len(matrix) <= capacity:
            order = np.lexsort(matrix.T)
            matrix = matrix[order]
            weights = weights[order]
        scaling = TableScaler.fit(matrix, columns)
        matrix = np.where((matrix < scaling.data_min) | (matrix > scaling.data_max), np.nan, matrix)
        rows = cls(matrix, weights, columns, scaling)
        has_observed = ~np.isnan(matrix).all(axis=1)
        return (
            rows.take_rows(has_observed) if has_observed.any() and not has_observed.all() else rows
        )

    def take_rows(self, rows: np.ndarray) -> ParzenRows:
        """Return the subset selected by `rows`."""
        return replace(self, matrix=self.matrix[rows], weights=self.weights[rows])

    def sample_subset(self, n_rows: int, seed: int) -> ParzenRows:
        """Return a weighted sample of `n_rows` that retains rare labels and extreme values."""
        n_labels = self.scaling.layout.n_labels
        rows, weights = sample_kernels(self.matrix, n_labels, n_rows, seed, self.weights)
        return replace(self, matrix=self.matrix[rows], weights=weights)

    def format_notes(self, n_kernels: int, max_kernels: int) -> list[str]:
        """Return messages on outliers and subsampling; `n_kernels` is the fitted maximum."""
        sampling_note = (
            f"The kernels are a weighted sample of {n_kernels:,} of the {len(self.matrix):,} rows. "
            "Raise max_kernels to use more."
        )
        is_sample = len(self.matrix) > max(max_kernels, n_kernels)
        return self.scaling.format_outlier_messages(self.columns) + [sampling_note] * is_sample
