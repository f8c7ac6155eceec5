"""Ratios and differences of correlated inputs, as further features.

Two correlated inputs share a size, and their ratio is what remains: rooms per household, or the
shell's fraction of a weight. Trees and kriging work along the axes, so they cannot find it.
"""

from typing import NamedTuple

import numpy as np

_MAX_PAIR_COUNT = 8  # The most correlated pairs; further features dilute the learners' search.
_CORRELATION_RANGE = 0.5, 0.9999  # Above it, a difference is only rounding error.
_MAX_ROW_COUNT = 2000  # Enough to rank the correlations.
_ARCSINH_SCALE = 3.0  # In standard deviations. Above it, a feature grows logarithmically.


class RatioFeatures(NamedTuple):
    """Standardized differences between pairs of logs, or of warped values where not positive."""

    pairs: np.ndarray  # (2, ratios) indices of numeric features
    origins: np.ndarray  # (2, ratios) the standardized value of 0, or NaN if not positive
    coefficients: np.ndarray  # (2, ratios)
    intercepts: np.ndarray  # (ratios,)

    @classmethod
    def fit(cls, values: np.ndarray, warped: np.ndarray, origins: np.ndarray) -> RatioFeatures:
        """Select among the columns of `values`; one that is all NaN is never selected."""
        origins = np.where(np.fmin.reduce(values) > origins + 1e-6, origins, np.nan)
        stride = len(values) // _MAX_ROW_COUNT + 1
        terms = _compute_terms(values[::stride], warped[::stride], origins)
        observed_mask = 1.0 * ~np.isnan(values[::stride])
        means = np.nansum(terms, axis=0) / np.maximum(observed_mask.sum(axis=0), 1)
        deviations = np.where(observed_mask, terms - means, 0)
        # Entry (i, j) sums over the rows in which both columns are observed.
        squares = deviations.T**2 @ observed_mask + 1e-12
        correlations = np.triu(deviations.T @ deviations / np.sqrt(squares * squares.T), 1)
        strengths = np.abs(correlations)
        first, second = np.nonzero(
            (_CORRELATION_RANGE[0] < strengths) & (strengths < _CORRELATION_RANGE[1])
        )
        order = np.argsort(-strengths[first, second], stable=True)[:_MAX_PAIR_COUNT]
        pairs = np.array([first[order], second[order]])
        stds = np.sqrt(np.diag(squares) / np.maximum(observed_mask.sum(axis=0), 1))
        correlations = correlations[*pairs]
        signs = np.array([np.ones(len(order)), -np.sign(correlations)])
        coefficients = signs / stds[pairs] / np.sqrt(2 - 2 * np.abs(correlations))
        return cls(pairs, origins[pairs], coefficients, -(coefficients * means[pairs]).sum(axis=0))

    def transform(self, values: np.ndarray, warped: np.ndarray) -> np.ndarray:
        """Return (rows, ratios) features of `values`, which must be in the training range."""
        terms = _compute_terms(values[:, self.pairs], warped[:, self.pairs], self.origins)
        terms *= self.coefficients
        differences = terms[:, 0] + terms[:, 1] + self.intercepts
        return _ARCSINH_SCALE * np.arcsinh(differences / _ARCSINH_SCALE)


def _compute_terms(values: np.ndarray, warped: np.ndarray, origins: np.ndarray) -> np.ndarray:
    return np.log(values - origins, out=warped.copy(), where=~np.isnan(origins))
