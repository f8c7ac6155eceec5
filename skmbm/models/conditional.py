"""The interface of a conditional, used by the Gibbs sampler and the Bayesian network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from skmbm._runtime.parallel import split_row_blocks
from skmbm._runtime.random import draw_from_mixtures, draw_labels
from skmbm.distributions import (
    MAX_MERGED_COMPONENT_COUNT,
    GaussianMixtures,
    NumericDistribution,
    merge_close_components,
)

_BATCH_SIZE = 256  # Rows whose components are in memory at once.

# Mixtures for a numeric column, or (rows, labels) probabilities for a categorical column.
ColumnPrediction = GaussianMixtures | np.ndarray


class Conditional(ABC):
    """A fitted model of one column given the others.

    `states` is always a C-ordered float64 matrix of full standardised rows. The value in
    `column` is ignored, except by `compute_log_density`. A subclass implements
    `predict_distribution` and overrides other methods only for speed.

    Attributes
    ----------
    column : int
    n_labels : int
        0 for a numeric column.
    inputs : ndarray
        Indices of the input columns.
    """

    column: int
    n_labels: int
    inputs: np.ndarray

    @abstractmethod
    def predict_distribution(self, states: np.ndarray) -> ColumnPrediction:
        """Return `GaussianMixtures`, or (rows, labels) probabilities, given `states`."""

    def predict_mean(self, states: np.ndarray) -> np.ndarray:
        """Return the conditional mean, or the category probabilities, per row of `states`."""

        def predict_batch(rows: slice) -> np.ndarray:
            prediction = self.predict_distribution(states[rows])
            return (
                prediction
                if isinstance(prediction, np.ndarray)
                else (prediction.weights * prediction.means).sum(axis=1)
            )

        return _map_batches(predict_batch, len(states))

    def predict_mean_and_variance(self, states: np.ndarray) -> np.ndarray:
        """Return the conditional means and variances given `states`, of shape (2, rows)."""

        def predict_batch(rows: slice) -> np.ndarray:
            mixtures = as_mixtures(self.predict_distribution(states[rows]))
            return np.column_stack(mixtures.compute_moments())

        return _map_batches(predict_batch, len(states)).T

    def predict_pooled_distribution(self, states: np.ndarray) -> GaussianMixtures:
        """Average a numeric column's distributions over (rows, samples, columns) `states`."""
        mixtures = as_mixtures(self.predict_distribution(states.reshape(-1, states.shape[2])))
        if states.shape[1] == 1:
            return mixtures
        weights, means, scales = (
            a.reshape(len(states), -1) for a in np.broadcast_arrays(*mixtures)
        )
        return merge_close_components(GaussianMixtures(weights / states.shape[1], means, scales))

    def sample_values(self, states: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample the column once per row of `states`, using that row's entry of `seeds`."""
        return _map_batches(
            lambda rows: sample_prediction(self.predict_distribution(states[rows]), seeds[rows]),
            len(seeds),
        )

    def compute_log_density(self, states: np.ndarray) -> np.ndarray:
        """Return the log density or log probability of the column's values in `states`."""
        return _map_batches(
            lambda rows: evaluate_log_density(
                self.predict_distribution(states[rows]), states[rows, self.column]
            ),
            len(states),
        )


def as_mixtures(prediction: ColumnPrediction) -> GaussianMixtures:
    """Narrow the type of `prediction`, which must be that of a numeric column."""
    assert isinstance(prediction, GaussianMixtures)
    return prediction


def sample_prediction(prediction: ColumnPrediction, seeds: np.ndarray) -> np.ndarray:
    """Sample one value per row of `prediction`, using `seeds`."""
    is_label = isinstance(prediction, np.ndarray)
    return (
        draw_labels(np.asarray(prediction), seeds)
        if is_label
        else draw_from_mixtures(prediction, seeds)
    )


def evaluate_log_density(prediction: ColumnPrediction, values: np.ndarray) -> np.ndarray:
    """Return the log density or log probability of `prediction` at one of `values` per row."""
    if isinstance(prediction, GaussianMixtures):
        return NumericDistribution.from_mixtures(prediction).logpdf(values)
    return np.log(np.maximum(prediction[np.arange(len(prediction)), values.astype(np.intp)], 1e-30))


def merge_row_mixtures(
    parts: Sequence[tuple[np.ndarray, GaussianMixtures]], n_rows: int, n_components: int
) -> GaussianMixtures:
    """Merge `parts` of (row indices, mixtures); for a repeated row the last part is used.

    Each part is pooled or has `n_components`. The result is always padded to the same width,
    since the rounding of a row's sums depends on it.
    """
    result = np.zeros((3, n_rows, max(n_components, MAX_MERGED_COMPONENT_COUNT)))
    for rows, part in parts:
        result[:, rows] = np.array([0.0, 0.0, 1.0])[:, None, None]
        result[:, rows, : part.weights.shape[1]] = np.broadcast_arrays(*part)
    return GaussianMixtures(*result)


def _map_batches(function: Callable[[slice], np.ndarray], n_rows: int) -> np.ndarray:
    return np.concatenate(
        [function(rows) for rows in split_row_blocks(max(n_rows, 1), _BATCH_SIZE)]
    )
