"""Stackers that combine the learners' scores, fitted on out-of-fold predictions."""

from typing import NamedTuple, Self

import numpy as np
from scipy.stats import iqr

from skmbm.calibration.mean import fit_mean_calibration
from skmbm.calibration.stacking import fit_log_linear_pool, fit_stacking_weights
from skmbm.prediction.learners.loss import Loss
from skmbm.prediction.log_scale import TargetLogScale

# Prior stds of the log of a learner's weight in a mean, and of its weight in log odds.
_LOG_WEIGHT_PRIOR_STD = 1.5
_LOGIT_WEIGHT_PRIOR_STD = 0.15
_WEIGHT_SUM_PRIOR_STD = 0.2  # For the sum of the log odds weights.
# For a least-squares estimate and its log.
_LINK_PRIOR_MEAN = np.array([1.0, 0.7])
_LINK_PRIOR_STD = 0.3
# In units of a learner's RMS deviation from the median. Linear models and MLPs can give extreme
# predictions for an atypical row.
_CLIP_RADIUS = 12.0
# Number of training rows assumed to have a label independent of their inputs.
_SMOOTHING_PSEUDO_COUNT = 2.0
# In target stds. A relation with a smaller error may cross the target's bound, so it has no floor.
_STRONG_RELATION_RMSE = 0.2


class OutOfFoldScores(NamedTuple):
    """The learners' scores on holdout rows."""

    scores: np.ndarray  # (learners, rows, outputs)
    y_true: np.ndarray  # (rows, outputs)
    weights: np.ndarray  # (rows,)
    uses_link: np.ndarray  # (learners,) whether scores are on the scale of the loss's link
    prior_weights: np.ndarray  # (learners,) prior mean of the learner weights
    loss: Loss


class RegressionStacker(NamedTuple):
    """A weighted mean of the learners' means, scaled so that it preserves totals."""

    loss: Loss
    uses_link: np.ndarray
    learner_weights: np.ndarray
    clip_radius: np.ndarray  # (learners,) maximum deviation from the weighted median
    y_min: float
    # A mean's offset above `y_min` is multiplied by a piecewise linear function of that offset.
    offset_knots: np.ndarray
    offset_factors: np.ndarray
    min_mean: float  # of the weighted mean; a mean on the target's bound would have no interval
    log_scale: TargetLogScale | None
    log_factors: np.ndarray  # (learners,) restore the total of one on `log_scale`; else 0

    @classmethod
    def fit(
        cls,
        out_of_fold_scores: OutOfFoldScores,
        y_min: float,
        log_scale: TargetLogScale | None = None,
        uses_log_scale: np.ndarray | bool = False,
    ) -> Self:
        """Stack the learners, then calibrate their weighted mean."""
        scores, y_true, weights, uses_link, prior_weights, loss = out_of_fold_scores
        y = y_true[:, 0].astype(np.float64)
        log_factors = np.zeros(len(scores))
        if log_scale:
            totals = log_scale.compute_offsets(scores[..., 0]) @ weights
            log_factors += uses_log_scale * (weights @ (y - log_scale.origin)) / totals
        means = _compute_learner_means(scores, uses_link, loss, log_scale, log_factors)
        learner_weights = fit_stacking_weights(
            means - y, prior_weights, _LOG_WEIGHT_PRIOR_STD, weights
        )
        deviations = means - _compute_weighted_median(means, learner_weights)
        clip_radius = _CLIP_RADIUS * np.sqrt(np.average(deviations**2, 1, weights))
        combined = _average_clipped_means(means, learner_weights, clip_radius)
        min_mean = _fit_min_mean(combined, y, weights, y_min, loss.lower_bound)
        combined = np.maximum(combined, min_mean)
        knots, factors = _fit_offset_factors(combined - y_min, y - y_min, weights)
        return cls(
            loss,
            uses_link,
            learner_weights,
            clip_radius,
            y_min,
            knots,
            factors,
            min_mean,
            log_scale,
            log_factors,
        )

    def predict(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (rows, 1) means, and the variance between the learners."""
        means = _compute_learner_means(
            scores, self.uses_link, self.loss, self.log_scale, self.log_factors
        )
        combined = _average_clipped_means(means, self.learner_weights, self.clip_radius)
        variances = np.asarray(sum(self.learner_weights[:, None] * (means - combined) ** 2))
        offsets = np.maximum(combined, self.min_mean) - self.y_min
        factors = np.where(
            offsets > 0, np.interp(offsets, self.offset_knots, self.offset_factors), 1
        )
        return (self.y_min + factors * offsets)[:, None], variances

    def add_offsets(self, means: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return `means` plus `offsets`, which below `min_mean` only approach the lower bound."""
        if self.min_mean == -np.inf:
            return means + offsets
        floors = np.minimum(means, self.min_mean)
        deficits = np.maximum(floors - means - offsets, 0)
        decays = (floors - self.loss.lower_bound) * np.expm1(-deficits / _STRONG_RELATION_RMSE)
        return means + offsets + deficits + decays


class ClassificationStacker(NamedTuple):
    """A weighted sum of the learners' log odds.

    Least-squares learners estimate probabilities, which may be outside [0, 1]. Each
    contributes two terms: the estimate and its log.
    """

    loss: Loss
    uses_link: np.ndarray
    priors: np.ndarray  # (outputs,) the mean of `y_true`
    coefficients: np.ndarray  # (terms,)
    intercepts: np.ndarray  # (outputs,)
    smoothing_weight: float  # the weight of `priors` in every probability

    @classmethod
    def fit(cls, out_of_fold_scores: OutOfFoldScores, priors: np.ndarray, n_rows: float) -> Self:
        """Map each least-squares learner to log odds, then fit the weights of all learners."""
        scores, _, _, uses_link, prior_weights, loss = out_of_fold_scores
        base_scores = loss.apply_link(priors)
        stacker = cls(
            loss,
            uses_link,
            priors,
            prior_weights,
            base_scores,
            _SMOOTHING_PSEUDO_COUNT / (n_rows + _SMOOTHING_PSEUDO_COUNT),
        )
        terms = np.array(stacker._compute_terms(scores))
        links = np.repeat(np.eye(len(uses_link)), 2 - uses_link, axis=1)
        for link in (links[learner] for learner in np.flatnonzero(~uses_link)):
            term_mask = link > 0
            link[term_mask] = _fit_logit_coefficients(
                terms[term_mask],
                base_scores,
                out_of_fold_scores,
                _LINK_PRIOR_MEAN,
                _LINK_PRIOR_STD,
                np.inf,
            )
        logits = np.tensordot(links, terms, 1)
        learner_weights = _fit_logit_coefficients(
            logits,
            base_scores,
            out_of_fold_scores,
            prior_weights,
            _LOGIT_WEIGHT_PRIOR_STD,
            _WEIGHT_SUM_PRIOR_STD,
        )
        return stacker._replace(coefficients=learner_weights @ links)

    def predict(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (rows, labels) probabilities, and zeros as the between-learner variance."""
        terms = zip(self.coefficients, self._compute_terms(scores), strict=True)
        means = self.loss.apply_inverse_link(
            sum((coefficient * term for coefficient, term in terms), self.intercepts)
        )
        means += self.smoothing_weight * (self.priors - means)
        return self.expand_binary_outputs(means), np.zeros(len(means))

    def expand_binary_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Prepend the probability of label 0 to the single output of a binary target."""
        return np.concatenate([1 - outputs, outputs], -1) if self.loss.n_labels == 2 else outputs

    def _compute_terms(self, scores: np.ndarray) -> list[np.ndarray]:
        base_scores = self.loss.apply_link(self.priors)
        terms = []
        for learner_scores, uses_link in zip(scores, self.uses_link, strict=True):
            if uses_link:
                terms.append(learner_scores - base_scores)
            else:
                smoothed = 0.9 * np.clip(learner_scores, 0, 1) + 0.1 * self.priors
                terms += [
                    learner_scores - self.priors,
                    self.loss.apply_link(smoothed) - base_scores,
                ]
        return terms


def _compute_learner_means(
    scores: np.ndarray,
    uses_link: np.ndarray,
    loss: Loss,
    log_scale: TargetLogScale | None,
    log_factors: np.ndarray,
) -> np.ndarray:
    means = scores[..., 0].astype(np.float64)
    for learner_means, has_link, log_factor in zip(means, uses_link, log_factors, strict=True):
        if log_scale and log_factor:
            offsets = log_scale.compute_offsets(learner_means)
            learner_means[:] = log_scale.origin + log_factor * offsets
        elif has_link:
            learner_means[:] = loss.apply_inverse_link(learner_means)
    return means


def _compute_weighted_median(means: np.ndarray, learner_weights: np.ndarray) -> np.ndarray:
    order = means.argsort(axis=0)
    median_ranks = (learner_weights[order].cumsum(axis=0) < 0.5).sum(axis=0)
    rows = np.arange(means.shape[1])
    return means[order[median_ranks, rows], rows]


def _average_clipped_means(
    means: np.ndarray, learner_weights: np.ndarray, clip_radius: np.ndarray
) -> np.ndarray:
    median = _compute_weighted_median(means, learner_weights)
    clipped = np.clip(means, median - clip_radius[:, None], median + clip_radius[:, None])
    # The built-in sum has a batch-independent order.
    return np.asarray(sum(learner_weights[:, None] * clipped))


def _fit_min_mean(
    y_pred: np.ndarray, y_true: np.ndarray, weights: np.ndarray, y_min: float, lower_bound: float
) -> float:
    """Return the least-squares floor of `y_pred`, or -inf if its errors do not reach the bound."""
    rmse = np.sqrt(np.average((y_true - y_pred) ** 2, weights=weights))
    # The std of a skewed target reflects its tail, not the rows near its bound.
    spread = min(iqr(y_true, scale="normal"), 1)
    if rmse < max(y_min - lower_bound, _STRONG_RELATION_RMSE * spread):
        return -np.inf
    order = y_pred.argsort()
    y_pred, y_true, weights = y_pred[order], y_true[order], weights[order]
    # Entry k raises the k + 1 lowest predictions, to the best value up to the next prediction.
    counts = weights.cumsum()
    sums = (weights * y_true).cumsum()
    floors = np.clip(sums / counts, y_pred, np.r_[y_pred[1:], np.inf])
    gains = (weights * y_pred * (y_pred - 2 * y_true)).cumsum() - floors * (
        floors * counts - 2 * sums
    )
    return max(float(floors[gains.argmax()]), y_min)


def _fit_offset_factors(
    y_pred: np.ndarray, y_true: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return knots and the factors there that make `y_pred` unbiased for non-negative `y_true`."""
    offsets = np.maximum(y_pred, 0)
    rmse = np.sqrt(np.average((y_true - y_pred) ** 2, weights=weights))
    # As in a Poisson regression, a shift is proportional to the offset. Its unit is the RMSE at
    # the mean offset.
    unit = rmse / (np.average(offsets, weights=weights) + 1e-9)
    correction = fit_mean_calibration(y_true, y_pred, unit * offsets, weights, lower_bound=0.0)
    factors = 1 + correction.compute_shifts(correction.knots, unit)
    return correction.knots, np.maximum(factors, 0)


def _fit_logit_coefficients(
    terms: np.ndarray,
    base_scores: np.ndarray,
    out_of_fold_scores: OutOfFoldScores,
    prior_mean: np.ndarray,
    prior_std: float,
    sum_prior_std: float,
) -> np.ndarray:
    """Fit a log-linear pool of (terms, rows, outputs) `terms`, with non-negative coefficients."""
    y_true = out_of_fold_scores.y_true
    if out_of_fold_scores.loss.n_labels == 2:
        # The single output is the log odds of label 1, so label 0 has the score 0.
        terms = np.concatenate([np.zeros_like(terms), terms], axis=2)
        base_scores = np.r_[0, base_scores]
        y_true = np.c_[1 - y_true, y_true]
    return fit_log_linear_pool(
        terms,
        y_true.argmax(axis=1),
        prior_mean,
        prior_std,
        intercepts=base_scores,
        sample_weight=out_of_fold_scores.weights,
        sum_prior_std=sum_prior_std,
        lower_bound=0,
    )
