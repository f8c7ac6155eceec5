"""Predictive moments of missing values, the common output of all models."""

from typing import NamedTuple

import numpy as np

from skmbm.table.layout import Layout

CellIndices = tuple[np.ndarray, np.ndarray]  # Row indices and column indices.


class Moments(NamedTuple):
    """Means and variances of queried numeric cells, and probabilities of categorical ones.

    Probabilities are allocated only for queried cells, in column-major order, so a column
    with many labels uses no memory in the rows that observe it.
    """

    means: np.ndarray  # (rows, columns)
    variances: np.ndarray  # (rows, columns)
    probabilities: np.ndarray  # (labels of all queried cells,)
    starts: np.ndarray  # (rows, columns) index of a cell's first probability, or -1

    @classmethod
    def from_query_mask(cls, query_mask: np.ndarray, layout: Layout) -> Moments:
        """Allocate zeroed moments for the cells in `query_mask`."""
        starts = np.full(query_mask.shape, -1)
        n_probabilities = 0
        if layout.n_labels.any():
            cells = get_cell_indices(query_mask & ~layout.numeric_mask)
            label_counts = layout.n_labels[cells[1]]
            starts[cells] = label_counts.cumsum() - label_counts
            n_probabilities = label_counts.sum()
        return cls(
            np.zeros(query_mask.shape),
            np.zeros(query_mask.shape),
            np.zeros(n_probabilities),
            starts,
        )

    @property
    def label_cells(self) -> CellIndices:
        """The indices of the cells that have probabilities, in storage order."""
        return get_cell_indices(self.starts >= 0)

    def get_label_slots(self, layout: Layout) -> np.ndarray:
        """Return the label slot of each probability; see `Layout.offsets`."""
        cells = self.label_cells
        slot_offsets = layout.offsets[cells[1]] - self.starts[cells]
        return np.repeat(slot_offsets, layout.n_labels[cells[1]]) + np.arange(
            len(self.probabilities)
        )

    def take_rows(self, rows: slice) -> Moments:
        """Return a writable view of the slice `rows`."""
        return Moments(
            self.means[rows], self.variances[rows], self.probabilities, self.starts[rows]
        )

    def get_probabilities(self, layout: Layout, column_index: int) -> np.ndarray:
        """Return a (queried rows, labels) view of the probabilities of `column_index`."""
        starts = self.starts[self.starts[:, column_index] >= 0, column_index]
        n_labels = layout.n_labels[column_index]
        start = starts[0] if len(starts) else 0
        return self.probabilities[start : start + len(starts) * n_labels].reshape(-1, n_labels)

    def get_point_estimates(self, layout: Layout) -> np.ndarray:
        """Return the mean of each numeric cell and the modal code of each categorical cell."""
        point_estimates = self.means * layout.numeric_mask
        has_probabilities = self.starts >= 0
        for column_index in np.flatnonzero(has_probabilities.any(axis=0)).tolist():
            point_estimates[has_probabilities[:, column_index], column_index] = (
                self.get_probabilities(layout, column_index).argmax(axis=1)
            )
        return point_estimates

    def add_columns(self, subset_moments: Moments, columns: np.ndarray, layout: Layout) -> None:
        """Add `subset_moments`, from a model of `columns`, to cells that are still unset."""
        self.means[:, columns] += subset_moments.means
        self.variances[:, columns] += subset_moments.variances
        for local_index in np.flatnonzero((subset_moments.starts >= 0).any(axis=0)).tolist():
            self.get_probabilities(layout, columns[local_index])[:] = (
                subset_moments.get_probabilities(layout.take(columns), local_index)
            )


def pool_moments(
    weights: np.ndarray | float, means: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and variances of mixtures whose components lie along axis 0."""
    mean = np.asarray(sum(weights * means))  # The built-in sum has a shape-independent order.
    return mean, np.asarray(sum(weights * (variances + (means - mean) ** 2)))


def get_cell_indices(mask: np.ndarray) -> CellIndices:
    """Return the row and column indices of `mask`, in column-major order."""
    columns, rows = np.nonzero(mask.T)
    return rows, columns


def build_column_mask(rows: np.ndarray, column_index: int) -> np.ndarray:
    """Return a mask with the shape of `rows` that selects only `column_index`."""
    query_mask = np.zeros(rows.shape, bool)
    query_mask[:, column_index] = True
    return query_mask
