"""Stacking: weights that combine several models, fitted on out-of-fold predictions.

A softmax gate gives the weights of a linear pool, and a log-linear pool multiplies powers of
label probabilities. Both have normal priors, which dominate on small samples. Sample weights
count as frequencies, so scale them to sum to the effective sample size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

from skmbm.numerics.optimize import find_posterior_mode

_KURTOSIS_THRESHOLD = 6.0  # Above this error kurtosis, a column's cells are downweighted.
_PROBABILITY_OFFSET = 0.02  # Bounds the loss of a label that every expert misses.


class ValidationResults(NamedTuple):
    """The experts' results on holdout cells, with errors in standardized units."""

    columns: np.ndarray  # (cells,) the column index of each cell
    outcomes: np.ndarray  # (experts, cells); error if numeric, else probability of the true label
    uncertainties: np.ndarray  # (experts, cells); the log predictive variance or log impurity

    @classmethod
    def from_errors(
        cls, errors: np.ndarray, uncertainties: np.ndarray | None = None
    ) -> ValidationResults:
        """Return the results for (experts, cells) `errors` in a single numeric column."""
        if uncertainties is None:
            uncertainties = np.zeros(errors.shape)
        return cls(np.zeros(errors.shape[1], np.intp), errors, uncertainties)

    @classmethod
    def from_blocks(cls, blocks: Sequence[ValidationResults]) -> ValidationResults:
        """Concatenate `blocks` of results of the same experts on different cells."""
        return cls(*(np.concatenate(field, axis=-1) for field in zip(*blocks, strict=True)))

    def concatenate_experts(self, other: ValidationResults) -> ValidationResults:
        """Append the results of `other` experts on the same cells."""
        outcomes = np.vstack([self.outcomes, other.outcomes])
        uncertainties = np.vstack([self.uncertainties, other.uncertainties])
        return ValidationResults(self.columns, outcomes, uncertainties)


class Gate(NamedTuple):
    """Softmax gate: an expert's weight is proportional to exp(bias - slope * uncertainty)."""

    biases: np.ndarray  # (experts, columns)
    slopes: np.ndarray  # (columns,)

    def compute_weights(self, uncertainties: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return (experts, cells) weights; `columns` holds the column index of each cell."""
        logits = self.biases[:, columns] - self.slopes[columns] * uncertainties
        weights = np.exp(logits - logits.max(axis=0))
        return weights / sum(weights)  # The built-in sum has a shape-independent order.

    def blend_outcomes(self, results: ValidationResults) -> tuple[np.ndarray, np.ndarray]:
        """Return the (experts, cells) weights for `results`, and each cell's weighted outcome."""
        weights = self.compute_weights(results.uncertainties, results.columns)
        return weights, (weights * results.outcomes).sum(axis=0)


class GatePrior(NamedTuple):
    """A normal prior on a gate. A standard deviation of 0 fixes the parameter at its mean."""

    mean: Gate
    bias_std: float  # of each expert's offset, shared by all numeric or all categorical columns
    slope_std: float = 0.0  # of the slope's offset, shared in the same way
    column_bias_std: float = 0.0  # of each expert's further offset in each column


class GateLoss:
    """The negative log likelihood of a gate's offsets from `prior_gate`, and its gradient.

    Numeric columns have normal errors with one unknown variance per column. The offsets are
    in this order: biases by column type, slopes by column type, biases by column.
    """

    def __init__(
        self,
        results: ValidationResults,
        prior_gate: Gate,
        numeric_mask: np.ndarray,
        sample_weight: np.ndarray | float,
    ) -> None:
        self.results = results
        self.prior_gate = prior_gate
        self.sample_weight = sample_weight
        self.type_indicators = np.array([numeric_mask, ~numeric_mask], float)
        self.is_categorical = ~numeric_mask[results.columns]
        self.block_sizes = [2 * len(prior_gate.biases), 2, prior_gate.biases.size]
        squares = prior_gate.blend_outcomes(results)[1] ** 2
        counts, square_sums, fourth_power_sums = (
            self._sum_by_column(sample_weight * squares**power) for power in range(3)
        )
        # Heavy-tailed errors lower the effective count: a few large errors count as a few cells,
        # regardless of the number of small ones.
        tail_counts = _KURTOSIS_THRESHOLD * square_sums**2 / (fourth_power_sums + 1e-30)
        # A pseudo-count of 2 prevents an exact fit of a column with few holdout cells.
        self.effective_counts = numeric_mask * (2 + np.minimum(counts, tail_counts))
        self.prior_square_sums = 2 * square_sums / (counts + 2) + 1e-12

    def build_gate(self, offsets: np.ndarray) -> Gate:
        """Return the gate that `offsets` define."""
        start = self.block_sizes[0]
        shared_biases = offsets[:start]
        slopes = offsets[start : start + 2]
        column_biases = offsets[start + 2 :]
        biases = self.prior_gate.biases + shared_biases.reshape(-1, 2) @ self.type_indicators
        return Gate(
            biases + column_biases.reshape(biases.shape),
            self.prior_gate.slopes + slopes @ self.type_indicators,
        )

    def __call__(self, offsets: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss at `offsets` and its gradient."""
        columns, outcomes, uncertainties = self.results
        weights, blended = self.build_gate(offsets).blend_outcomes(self.results)
        square_sums = self._sum_by_column(self.sample_weight * blended**2) + self.prior_square_sums
        probabilities = np.where(self.is_categorical, blended + _PROBABILITY_OFFSET, 1.0)
        loss = self.effective_counts @ np.log(square_sums / self.prior_square_sums) / 2
        loss -= (self.sample_weight * np.log(probabilities)).sum()
        precisions = (self.effective_counts / square_sums)[columns]
        blend_gradient = np.where(self.is_categorical, -1 / probabilities, blended * precisions)
        logit_gradient = self.sample_weight * blend_gradient * weights * (outcomes - blended)
        bias_gradient = np.array([self._sum_by_column(row) for row in logit_gradient])
        slope_gradient = -self._sum_by_column((logit_gradient * uncertainties).sum(axis=0))
        gradient_blocks = (
            bias_gradient @ self.type_indicators.T,
            self.type_indicators @ slope_gradient,
            bias_gradient,
        )
        return loss, np.concatenate(gradient_blocks, axis=None)

    def _sum_by_column(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.results.columns, values, len(self.prior_gate.slopes))


def fit_softmax_gate(
    results: ValidationResults,
    prior: GatePrior,
    numeric_mask: np.ndarray | None = None,
    sample_weight: np.ndarray | float = 1.0,
) -> Gate:
    """Return the maximum a posteriori gate, by squared error or log loss.

    Parameters
    ----------
    results : ValidationResults
    prior : GatePrior
    numeric_mask : ndarray of shape (columns,), optional
        Which columns are numeric; by default all.
    sample_weight : ndarray of shape (cells,) or float
    """
    if numeric_mask is None:
        numeric_mask = np.ones(len(prior.mean.slopes), bool)
    loss = GateLoss(results, prior.mean, numeric_mask, sample_weight)
    stds = np.repeat([prior.bias_std, prior.slope_std, prior.column_bias_std], loss.block_sizes)
    offsets = find_posterior_mode(loss, np.zeros(len(stds)), stds, tol=1e-5, max_iter=25)
    return loss.build_gate(offsets)


def fit_stacking_weights(
    errors: np.ndarray,
    prior_weights: np.ndarray,
    bias_std: float,
    sample_weight: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Return weights that sum to 1 for (experts, rows) `errors`: a gate without slopes.

    The log of each weight has a normal prior around `prior_weights`, with std `bias_std`.
    """
    prior = GatePrior(Gate(np.log(prior_weights + 1e-300)[:, None], np.zeros(1)), bias_std)
    gate = fit_softmax_gate(ValidationResults.from_errors(errors), prior, None, sample_weight)
    return softmax(gate.biases[:, 0])


def fit_log_linear_pool(
    terms: np.ndarray,
    y_true: np.ndarray,
    prior_mean: np.ndarray,
    prior_std: np.ndarray | float,
    *,
    intercepts: np.ndarray | float = 0.0,
    sample_weight: np.ndarray | float = 1.0,
    sum_prior_std: float = np.inf,
    lower_bound: float = -np.inf,
) -> np.ndarray:
    """Return the maximum a posteriori coefficients for `predict_log_linear_pool`.

    Parameters
    ----------
    terms : ndarray of shape (terms, rows, labels)
        Log probabilities or other scores. For binary log odds, label 0 has the score 0.
    y_true : ndarray of shape (rows,)
        Label codes.
    prior_mean, prior_std : ndarray of shape (terms,)
    intercepts : ndarray of shape (labels,) or float
        Fixed scores, such as the log prior probabilities.
    sample_weight : ndarray of shape (rows,) or float
    sum_prior_std : float
        Of a further prior on the sum of the coefficients, which sets the pool's sharpness.
    lower_bound : float
        Of every coefficient.
    """
    row_weights = np.broadcast_to(sample_weight, len(y_true))[:, None]
    label_weights = row_weights * (y_true[:, None] == np.arange(terms.shape[2]))
    terms = terms.astype(np.float64, copy=False)

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(intercepts + np.tensordot(coefficients, terms, 1), axis=1)
        errors = row_weights * np.exp(log_probabilities) - label_weights
        sum_z_score = (coefficients - prior_mean).sum() / sum_prior_std
        loss = sum_z_score**2 / 2 - np.vdot(label_weights, log_probabilities)
        return loss, np.tensordot(terms, errors, 2) + sum_z_score / sum_prior_std

    prior_root = np.broadcast_to(prior_std, len(prior_mean))
    return find_posterior_mode(compute_loss, prior_mean, prior_root, lower_bound=lower_bound)


def predict_log_linear_pool(
    terms: np.ndarray, coefficients: np.ndarray, intercepts: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return (rows, labels) probabilities: the softmax of `intercepts` plus weighted `terms`."""
    # The built-in sum has a shape-independent order.
    return softmax(intercepts + sum(coefficients[:, None, None] * terms), axis=1)
