"""A shifted log of a numeric target whose errors grow with its mean.

Kriging and trees average neighbouring targets, which works best where the noise is constant. The
additive model and the MLPs keep the target's own scale, so the stacker can fall back on them.
"""

from typing import NamedTuple

import numpy as np

_SHIFTS = np.geomspace(0.02, 5, 9)  # Of the origin below the smallest target, in its stds.
# The mean is the exponential times about 1 + variance / 2, so one factor suffices up to this RMSE.
_MAX_LOG_RMSE = 0.3
_MIN_LOG_LIKELIHOOD_GAIN = 0.01  # Per row, over the identity.


class TargetLogScale(NamedTuple):
    """Maps a target to ``(log(y - origin) - center) / scale``."""

    origin: float
    center: float
    scale: float
    max_score: float  # of the training targets

    @classmethod
    def fit(
        cls, y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray
    ) -> TargetLogScale | None:
        """Return the scale of the highest likelihood of out-of-fold `y_pred`, or None if linear."""
        y_true = y_true.astype(np.float64)
        y_pred = y_pred.clip(y_true.min(), y_true.max())
        weights = weights / weights.sum()
        origins = y_true.min() - _SHIFTS[:, None]
        logs = np.log(y_true - origins)
        variances = (logs - np.log(y_pred - origins)) ** 2 @ weights + 1e-12
        gains = np.log(((y_true - y_pred) ** 2 @ weights + 1e-12) / variances) / 2 - logs @ weights
        best = np.where(variances < _MAX_LOG_RMSE**2, gains, -np.inf).argmax()
        if variances[best] >= _MAX_LOG_RMSE**2 or gains[best] < _MIN_LOG_LIKELIHOOD_GAIN:
            return None
        center = logs[best] @ weights
        scale = np.sqrt((logs[best] - center) ** 2 @ weights) + 1e-12
        max_score = (logs[best].max() - center) / scale
        return cls(*map(float, (origins[best, 0], center, scale, max_score)))

    def transform(self, y: np.ndarray) -> np.ndarray:
        """Return the scores of the targets `y`."""
        return (np.log(y - self.origin) - self.center) / self.scale

    def compute_offsets(self, scores: np.ndarray) -> np.ndarray:
        """Return the distances above `origin` that `scores` denote."""
        return np.exp(self.center + self.scale * np.minimum(scores, self.max_score))
