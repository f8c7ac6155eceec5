"""The loss that an ensemble incurs if a constant replaces one of its inputs.

It bounds the gain of marginalizing that input, and so sets the number of draws of a row.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import entr, rel_entr

from skmbm._runtime.parallel import split_row_batches
from skmbm.prediction.blend_calibration import EnsemblePrediction
from skmbm.prediction.ensemble import StackedEnsemble

_ROWS_PER_INPUT = 48
_MAX_GROUP_COUNT = 100  # More inputs are measured in groups, and each gets the loss of its group.
_ROOT_STEP = 2.0**-12  # Sums of its multiples are exact, so they do not depend on the batch.


class ConstantFills(NamedTuple):
    """Each standardized column's median or mode, and the loss of using it for every row."""

    values: np.ndarray  # (columns,)
    root_losses: np.ndarray  # (columns,) of the relative increase in RMSE or log loss; at most 1
    noise_variance: float  # the mean on complete rows; 0 for a categorical target

    @classmethod
    def fit(
        cls,
        ensemble: StackedEnsemble,
        X: np.ndarray,
        inputs: np.ndarray,
        is_categorical: np.ndarray,
        passthrough_missing_mask: np.ndarray,
    ) -> ConstantFills:
        """Measure the columns `inputs` on the holdout rows `X`."""
        observed_counts = (~np.isnan(X)).sum(axis=0)
        medians = np.sort(X, axis=0)[observed_counts // 2, np.arange(X.shape[1])]
        values = np.where(is_categorical, 0, np.nan_to_num(medians))  # Label 0 is the mode.
        distances = np.nan_to_num(np.where(is_categorical, np.sign(X), np.abs(X - values)))
        X = np.where(np.isnan(X) & ~passthrough_missing_mask, values, X)
        groups = np.full(X.shape[1], -1)
        groups[inputs] = np.arange(len(inputs)) % _MAX_GROUP_COUNT
        group_masks = groups == np.arange(groups.max() + 1)[:, None]
        # Importance sampling by the distance from the constant finds a rare value's effect.
        weights = group_masks @ distances.T + 1e-12
        levels = (np.arange(_ROWS_PER_INPUT) + 0.5) / _ROWS_PER_INPUT
        rows = np.array([sums.searchsorted(levels * sums[-1]) for sums in weights.cumsum(axis=1)])
        reference = ensemble.predict(X)
        row_losses = np.empty(rows.shape)
        for batch in split_row_batches(len(rows), _ROWS_PER_INPUT * X.shape[1]):
            X_filled = np.where(group_masks[batch, None], values, X[rows[batch]])
            prediction = ensemble.predict(X_filled.reshape(-1, X.shape[1]))
            row_losses[batch].flat = _compute_row_losses(reference, rows[batch].ravel(), prediction)
        losses = (row_losses / np.take_along_axis(weights, rows, 1)).mean(1) * weights.mean(1)
        # An input that never differs from its constant in `X` has an unknown loss.
        losses = np.where(distances.any(axis=0), np.minimum(losses[groups], 1), 1)
        root_losses = np.ceil(np.sqrt(np.abs(losses)) / _ROOT_STEP) * _ROOT_STEP
        return cls(values, root_losses, float(reference.noise_variance.mean()))


def _compute_row_losses(
    reference: EnsemblePrediction, rows: np.ndarray, prediction: EnsemblePrediction
) -> np.ndarray:
    """Return the divergence of `prediction` from the `rows` of `reference`, as a relative loss."""
    if reference.means.shape[1] > 1:
        divergences = rel_entr(reference.means[rows], prediction.means).sum(axis=1)
        return np.asarray(divergences / entr(reference.means).sum(axis=1).mean())
    squared_shifts = (prediction.means - reference.means[rows])[:, 0] ** 2
    log_ratios = np.log(prediction.noise_variance / reference.noise_variance[rows])
    return squared_shifts / (2 * reference.noise_variance.mean()) + log_ratios**2 / 4
