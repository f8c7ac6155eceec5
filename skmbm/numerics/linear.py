"""Ridge regression, as the posterior of coefficients under independent normal priors."""

from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

# Fractions of a Gram matrix's diagonal that are added in turn until it factorizes. The first
# covers collinear features in float64, and the others rounding errors of float32 sums.
_JITTER_FRACTIONS = (1e-11, 1e-6, 3e-5, 1e-3, 3e-2, 1.0)
_EVIDENCE_ITERATION_COUNT = 6


def compute_covariance_root(gram: np.ndarray, precisions: np.ndarray | float) -> np.ndarray:
    """Return the lower triangular R for which R'R is the inverse of `gram` + diag(`precisions`)."""
    if not len(gram):
        return np.zeros((0, 0))
    diagonal = np.abs(gram.diagonal()).astype(np.float64)
    for jitter in _JITTER_FRACTIONS:
        factor, status = lapack.dpotrf(gram + np.diag(precisions + jitter * diagonal), lower=1)
        if not status:
            return lapack.dtrtri(factor, lower=1)[0]
    raise np.linalg.LinAlgError("gram + diag(precisions) is not positive definite.")


def invert_regularized(gram: np.ndarray, precisions: np.ndarray | float) -> np.ndarray:
    """Return the inverse of `gram` + diag(`precisions`), for a positive semi-definite `gram`."""
    root = compute_covariance_root(gram, precisions)
    return root.T @ root


class NormalEquations(NamedTuple):
    """The sufficient statistics of a weighted least-squares problem with design X and targets Y.

    Methods take `precisions`, the prior precision of each coefficient (the ridge penalty) in units
    of the noise precision. Coefficients have the shape of `moments`.
    """

    gram: np.ndarray  # X'WX, of shape (features, features)
    moments: np.ndarray  # X'WY, of shape (features,) or (features, targets)

    @classmethod
    def from_design(
        cls, design: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> Self:
        """Accumulate the rows of `design` and `targets`, with optional row `weights`."""
        weighted = design.T if weights is None else design.T * weights
        return cls(weighted @ design, weighted @ targets)

    def solve(self, precisions: np.ndarray | float) -> np.ndarray:
        """Return the posterior mean of the coefficients."""
        root = compute_covariance_root(self.gram, precisions)
        return root.T @ (root @ self.moments)

    def sample(self, precisions: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
        """Draw the coefficients from their posterior, for a noise variance of 1."""
        root = compute_covariance_root(self.gram, precisions)
        return root.T @ (root @ self.moments + rng.standard_normal(self.moments.shape))

    def estimate_precisions(self, feature_groups: np.ndarray) -> np.ndarray:
        """Maximize the evidence over one precision per value of `feature_groups`.

        This is MacKay's fixed point, for a noise variance of 1. It returns one value per feature.
        """
        precisions = np.ones(len(feature_groups))
        for _ in range(_EVIDENCE_ITERATION_COUNT):
            root = compute_covariance_root(self.gram, precisions)
            coefficients = (root.T @ (root @ self.moments)).reshape(len(precisions), -1)
            degrees_of_freedom = np.bincount(feature_groups, 1 - precisions * (root**2).sum(axis=0))
            squares = np.bincount(feature_groups, (coefficients**2).mean(axis=1))
            precisions = ((np.abs(degrees_of_freedom) + 0.01) / (squares + 1e-6))[feature_groups]
        return precisions


def solve_ridge(
    design: np.ndarray,
    targets: np.ndarray,
    precisions: np.ndarray | float,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Regress `targets` on the columns of `design`, with penalties `precisions`."""
    return NormalEquations.from_design(design, targets, weights).solve(precisions)
