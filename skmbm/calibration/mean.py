"""Mean calibration: the predicted means of a skewed target sum to its observed total.

Flexible models fit a rare large value with a separate component or neighbourhood, which new
rows seldom fall into, so their means are biased low. Clipping at the minimum biases them high.
Out-of-fold residuals are regressed on the prediction and on related features, in units of the
predictive standard deviation, so that they sum to zero: overall, along the prediction and
within subgroups. A prediction with zero variance is unchanged.
"""

from typing import NamedTuple

import numpy as np

from skmbm.distributions import GaussianMixtures
from skmbm.numerics.optimize import Derivatives, maximize_newton

_KNOT_QUANTILES = np.array([0.0, 0.5, 0.8, 0.95, 0.99])  # Of predictions, towards the long tail.
_MAX_FEATURE_COUNT = 24
# Standard deviations of the normal priors, in units of the predictive standard deviation.
_INTERCEPT_PRIOR_STD = 1.0
_KNOT_PRIOR_STD = 0.1
_FEATURE_PRIOR_STD = 0.02


class MeanCorrection(NamedTuple):
    """A shift of each predicted mean by ``std * (design @ coefficients)``."""

    knots: np.ndarray  # of the piecewise linear function of the predicted mean
    feature_indices: np.ndarray
    coefficients: np.ndarray  # intercept, then knots, then features

    def build_design(self, means: np.ndarray, features: np.ndarray | None) -> np.ndarray:
        """Return the design matrix for the predicted `means` and (rows, features) `features`."""
        terms = [np.ones(len(means))]
        terms += [np.interp(means, self.knots, unit) for unit in np.eye(len(self.knots))]
        if features is not None:
            terms.append(features.take(self.feature_indices, axis=1))
        return np.column_stack(terms)

    def compute_shifts(
        self, means: np.ndarray, std: np.ndarray | float, features: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the amounts to add to `means`, given `std` and `features` as in the fit."""
        terms = self.build_design(means, features) * self.coefficients
        return std * terms.cumsum(axis=1)[:, -1]  # Batch-independent summation order.


def fit_mean_calibration(
    y_true: np.ndarray,
    means: np.ndarray,
    std: np.ndarray | float,
    sample_weight: np.ndarray | None = None,
    features: np.ndarray | None = None,
    *,
    feature_mask: np.ndarray | bool = True,
    lower_bound: float | None = None,
    intercept_only: bool = False,
    prior_shrinkage: float = 0.0,
) -> MeanCorrection:
    """Fit shifts with which `means`, once clipped at `lower_bound`, are unbiased for `y_true`.

    Parameters
    ----------
    y_true, means : ndarray of shape (rows,)
        The targets and their out-of-fold predictions, in standardized units.
    std : ndarray of shape (rows,) or float
        The unit of each row's shift: its predictive standard deviation, or a proxy for it.
    sample_weight : ndarray of shape (rows,), optional
        Frequencies.
    features : ndarray of shape (rows, features), optional
        Standardized and bounded. Those most related to the size of the errors are used.
    feature_mask : ndarray of shape (features,) or bool
        Which features may be used.
    lower_bound : float, optional
        At which the caller clips the shifted means; by default the minimum of `y_true`.
    intercept_only : bool
        Whether to omit the knots, so that the shift does not depend on `means`.
    prior_shrinkage : float
        The fraction by which the prior moves `means` towards their average.
    """
    weights = np.ones(len(y_true)) if sample_weight is None else sample_weight
    lower_bound = y_true.min() if lower_bound is None else lower_bound
    row_std = np.maximum(np.broadcast_to(std, len(y_true)), 1e-9)
    residuals = y_true - means
    is_right_skewed = ((y_true - y_true.mean()) ** 3).sum() >= 0
    quantiles = _KNOT_QUANTILES if is_right_skewed else 1 - _KNOT_QUANTILES
    knots = np.empty(0) if intercept_only else np.unique(np.quantile(means, quantiles))
    feature_indices = np.empty(0, np.intp)
    if features is not None:
        feature_indices = _select_features(features, feature_mask, weights * np.abs(residuals))
    correction = MeanCorrection(knots, feature_indices, np.empty(0))
    design = correction.build_design(means, features)
    prior_precisions = np.repeat(
        np.array([_INTERCEPT_PRIOR_STD, _KNOT_PRIOR_STD, _FEATURE_PRIOR_STD]) ** -2,
        [1, len(knots), len(feature_indices)],
    )
    prior_means = np.zeros(len(prior_precisions))
    knot_weights = design[:, 1 : 1 + len(knots)].T * weights
    prior_means[1 : 1 + len(knots)] = (
        prior_shrinkage * (knot_weights @ (means.mean() - means)) / (knot_weights @ row_std + 1e-12)
    )
    dispersion = (weights @ residuals**2 + 1e-12) / (weights @ row_std + 1e-12)
    weights = weights / dispersion
    initial_excess = np.maximum(means - lower_bound, 0)

    def evaluate(coefficients: np.ndarray) -> tuple[float, Derivatives]:
        """Return the quasi-likelihood whose score is the sum of the clipped residuals."""
        shifts = design @ coefficients
        excess = np.maximum(means + row_std * shifts - lower_bound, 0)
        integrals = (excess**2 - initial_excess**2) / (2 * row_std)
        value = weights @ ((y_true - lower_bound) * shifts - integrals)

        def compute_derivatives() -> tuple[np.ndarray, np.ndarray]:
            gradient = weights * (y_true - lower_bound - excess) @ design
            information = design.T * (weights * row_std * (excess > 0)) @ design
            return (
                gradient - prior_precisions * (coefficients - prior_means),
                information + np.diag(prior_precisions),
            )

        return value - prior_precisions @ (coefficients - prior_means) ** 2 / 2, compute_derivatives

    start = np.zeros(len(prior_precisions))
    coefficients, _ = maximize_newton(evaluate, start, max_iter=10, tol=1e-4, max_step=1.0)
    return correction._replace(coefficients=coefficients)


def shift_mixture_means(mixtures: GaussianMixtures, shifts: np.ndarray) -> GaussianMixtures:
    """Shift each row's mean by `shifts`, leaving atoms almost fixed.

    A component moves in proportion to its variance plus its squared offset from the
    mean in the direction of the shift.
    """
    weights, means, scales = mixtures
    offsets = means - mixtures.compute_moments()[0][:, None]
    shift_weights = scales**2 + np.maximum(np.sign(shifts)[:, None] * offsets, 0) ** 2
    total_weights = (weights * shift_weights).sum(axis=1, keepdims=True)
    return mixtures._replace(means=means + shifts[:, None] * shift_weights / total_weights)


def _select_features(
    features: np.ndarray, feature_mask: np.ndarray | bool, absolute_errors: np.ndarray
) -> np.ndarray:
    """Return the sorted indices of the allowed features that covary most with the errors."""
    scores = np.abs(absolute_errors @ (features - features.mean(axis=0)))
    candidates = np.flatnonzero(np.broadcast_to(feature_mask, len(scores)))
    return np.sort(candidates[np.argsort(-scores[candidates], kind="stable")[:_MAX_FEATURE_COUNT]])
