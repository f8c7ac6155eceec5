"""The distribution of a categorical column in each row of a table."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from skmbm._runtime.parallel import choose_batch_size, split_row_batches
from skmbm.distributions.shapes import Size, broadcast_shape, reshape_to_points, sample_indices


class LabelDistribution:
    """The distribution of a label in each row.

    Arguments broadcast against ``(n_rows,)``, as in `NumericDistribution`.

    Parameters
    ----------
    labels : ndarray of shape (n_labels,)
        The possible labels.
    probabilities : ndarray of shape (n_rows, n_labels), or callable
        Their probabilities, which sum to one in each row. A callable takes a slice of rows and
        returns theirs. Each method then calls it again, in batches of rows.
    n_rows : int, optional
        Needed with a callable.
    """

    def __init__(
        self,
        labels: np.ndarray,
        probabilities: np.ndarray | Callable[[slice], np.ndarray],
        n_rows: int = 0,
    ) -> None:
        self.labels = np.asarray(labels)
        if not callable(probabilities):
            n_rows = len(probabilities)
        elif n_rows <= choose_batch_size(len(self.labels)):
            probabilities = probabilities(slice(0, n_rows))
        self._source = probabilities
        self._n_rows = n_rows

    def __len__(self) -> int:
        return self._n_rows

    def __repr__(self) -> str:
        return f"<LabelDistribution of {len(self)} rows over {len(self.labels)} labels>"

    @property
    def probabilities(self) -> np.ndarray:
        """The probability of each label in each row, of shape (n_rows, n_labels)."""
        if callable(self._source):
            all_probabilities = np.empty((len(self), len(self.labels)))
            for rows, block in self._iter_blocks():
                all_probabilities[rows] = block
            self._source = all_probabilities
        return np.asarray(self._source, np.float64)

    def mode(self) -> np.ndarray:
        """Return each row's most probable label."""
        codes = np.concatenate([block.argmax(axis=1) for _, block in self._iter_blocks()])
        return self.labels[codes]

    def pmf(self, y: ArrayLike) -> np.ndarray:
        """Return the probability of `y`, which is zero for anything that is not a label."""
        y = np.asarray(y, self.labels.dtype if self.labels.dtype.kind in "mM" else object)
        shape = broadcast_shape(y.shape, len(self))
        code_by_label = {label: code for code, label in enumerate(self.labels.tolist())}
        codes = np.array([code_by_label.get(label, -1) for label in y.ravel().tolist()], int)
        codes = reshape_to_points(np.broadcast_to(codes.reshape(y.shape), shape), len(self))
        parts = [
            block[np.arange(len(block)), codes[:, rows]] for rows, block in self._iter_blocks()
        ]
        return np.where(codes < 0, 0.0, np.hstack(parts)).reshape(shape)

    def logpmf(self, y: ArrayLike) -> np.ndarray:
        """Return the log probability of `y`."""
        with np.errstate(divide="ignore"):
            return np.log(self.pmf(y))

    def entropy(self) -> np.ndarray:
        """Return each row's entropy, in nats."""
        return np.concatenate([special.entr(block).sum(axis=1) for _, block in self._iter_blocks()])

    def rvs(self, size: Size = None, random_state: Any = None) -> np.ndarray:
        """Draw labels at random. The parameters are those of `NumericDistribution.rvs`."""
        shape = broadcast_shape(size, len(self))
        uniforms = reshape_to_points(
            stats.uniform.rvs(size=shape, random_state=random_state), len(self)
        )
        codes = np.hstack(
            [sample_indices(block, uniforms[:, rows]) for rows, block in self._iter_blocks()]
        )
        return self.labels[codes].reshape(shape)

    def _iter_blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        if not callable(self._source):
            yield slice(None), self.probabilities
            return
        for rows in split_row_batches(len(self), len(self.labels)):
            yield rows, self._source(rows)
