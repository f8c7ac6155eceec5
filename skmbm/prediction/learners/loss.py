"""Link functions between learner scores and means or probabilities, and their losses."""

from typing import NamedTuple

import numpy as np

_MIN_MEAN = 1e-6  # Minimum offset above the lower bound, and minimum probability.
_MAX_RELATIVE_ERROR = 5.0  # Bounds the influence of one row on `GammaLoss`.


class Loss(NamedTuple):
    """A loss with negative gradient ``y_true - apply_inverse_link(scores)``.

    Fits therefore preserve totals. The last axis of an array holds the outputs: one
    for a numeric or binary target, else one per label. A numeric mean is
    ``lower_bound + softplus(score - lower_bound)``: the Poisson log link near
    `lower_bound`, and the identity a few standard deviations above it.
    """

    n_labels: int  # 0 for a numeric target
    lower_bound: float = -np.inf

    @property
    def n_outputs(self) -> int:
        """The number of scores per row."""
        return self.n_labels if self.n_labels > 2 else 1

    def encode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Convert standardized values or label codes in `targets` to (rows, outputs)."""
        codes = np.arange(self.n_labels == 2, self.n_labels)
        return (targets[:, None] == codes if self.n_labels else targets[:, None]).astype(np.float32)

    def apply_inverse_link(self, scores: np.ndarray) -> np.ndarray:
        """Return the expected outputs for `scores`."""
        if self.n_labels > 2:
            odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
            return odds / odds.sum(axis=-1, keepdims=True)
        if self.n_labels:
            return 1 / (1 + np.exp(np.minimum(-scores, 80)))
        if self.lower_bound == -np.inf:
            return scores
        return np.maximum(scores, self.lower_bound) + np.log1p(
            np.exp(-np.abs(scores - self.lower_bound))
        )

    def apply_link(self, means: np.ndarray) -> np.ndarray:
        """Return the scores for `means`; the inverse of `apply_inverse_link`."""
        if self.n_labels:
            probabilities = np.clip(means, _MIN_MEAN, 1 - _MIN_MEAN)
            return np.log(
                probabilities / (1 - probabilities) if self.n_labels == 2 else probabilities
            )
        offsets = np.maximum(means - self.lower_bound, _MIN_MEAN)
        return np.maximum(means, self.lower_bound + _MIN_MEAN) + np.log(-np.expm1(-offsets))

    def compute_residuals(self, means: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        """Return the negative derivative of the loss with respect to each score."""
        return y_true - means

    def compute_hessians(self, means: np.ndarray) -> np.ndarray:
        """Return the derivative of each mean with respect to its score."""
        return means * (1 - means) if self.n_labels else 1 - np.exp(self.lower_bound - means)

    def compute_row_losses(self, scores: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        """Return each row's log loss, or its squared error."""
        if not self.n_labels:
            return (self.apply_inverse_link(scores) - y_true)[..., 0] ** 2
        if self.n_labels == 2:
            return (np.logaddexp(0, scores) - scores * y_true)[..., 0]
        scores = scores - scores.max(axis=-1, keepdims=True)
        return np.log(np.exp(scores).sum(axis=-1)) - (scores * y_true).sum(axis=-1)


class GammaLoss(Loss):
    """The gamma deviance with a log link, in which only the ratio of target to mean matters."""

    __slots__ = ()

    def apply_inverse_link(self, scores: np.ndarray) -> np.ndarray:
        """Return the means for `scores`."""
        return np.exp(scores)

    def apply_link(self, means: np.ndarray) -> np.ndarray:
        """Return the scores for `means`."""
        return np.log(means)

    def compute_residuals(self, means: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        """Return the relative errors, which are clipped so that no Newton step overshoots."""
        return np.minimum(y_true / means - 1, _MAX_RELATIVE_ERROR)

    def compute_hessians(self, means: np.ndarray) -> np.ndarray:
        """Return the expected second derivative of the loss."""
        return np.ones_like(means)

    def compute_row_losses(self, scores: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        """Return each row's loss, with the derivative of `compute_residuals`."""
        ratios = y_true * np.exp(-scores)
        clipped_ratios = np.minimum(ratios, _MAX_RELATIVE_ERROR + 1)
        return (scores + clipped_ratios * (1 + np.log(ratios / clipped_ratios)))[..., 0]
