"""Posterior draws of a normal linear regression, which may be skewed."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from skmbm.imputation.conditionals.shrinkage import needs_shrinkage, shrink_whitened_slopes
from skmbm.imputation.conditionals.skewness import PowerTransform, sample_power_transform

_MIN_INPUT_VARIANCE = 1e-9  # For standardised inputs; a smaller variance is rounding error.


class NormalRegression(NamedTuple):
    """The model g(value - offset_slopes · inputs) = intercept + slopes · inputs + std · score.

    The score is standard normal, and g is `transform`. This family includes the normal and all
    shifted lognormals, and approximates the gammas. `inputs` has shape (features, rows).
    """

    intercept: float
    slopes: np.ndarray
    std: float
    offset_slopes: np.ndarray
    transform: PowerTransform = PowerTransform()

    @classmethod
    def sample_posterior(
        cls,
        inputs: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
        is_shrinkable: np.ndarray | None = None,
    ) -> NormalRegression:
        """Draw a model without skew. `is_shrinkable` is as in `draw_normal_parameters`."""
        slopes, std = draw_normal_parameters(inputs, values, weights, rng, is_shrinkable)
        return cls(slopes[0], slopes[1:], std, np.zeros(len(inputs)))

    @classmethod
    def sample_skewed_posterior(
        cls,
        inputs: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
        is_shrinkable: np.ndarray | None = None,
    ) -> NormalRegression:
        """Draw a model of skewed values or of skewed residuals, weighted by their likelihoods."""
        transform, log_likelihood = sample_power_transform(inputs, values, weights, rng)
        offset_slopes = draw_normal_parameters(inputs, values, weights, rng, is_shrinkable)[0][1:]
        residuals = values - offset_slopes @ inputs
        residual_transform, residual_log_likelihood = sample_power_transform(
            inputs[:0], residuals, weights, rng
        )
        if log_likelihood - residual_log_likelihood > rng.logistic():
            slopes, std = draw_normal_parameters(
                inputs, transform.apply(values), weights, rng, is_shrinkable
            )
            return cls(slopes[0], slopes[1:], std, 0 * offset_slopes, transform)
        transformed = residual_transform.apply(residuals)
        (intercept,), std = draw_normal_parameters(inputs[:0], transformed, weights, rng)
        return cls(intercept, 0 * offset_slopes, std, offset_slopes, residual_transform)

    def compute_scores(self, inputs: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the scores of `values`, which are clipped to the model's support."""
        transformed = self.transform.apply(values - self.offset_slopes @ inputs)
        return (transformed - self.intercept - self.slopes @ inputs) / self.std

    def compute_values(self, inputs: np.ndarray, scores: np.ndarray | float) -> np.ndarray:
        """Invert `compute_scores`."""
        transformed = self.intercept + self.slopes @ inputs + self.std * scores
        return self.transform.invert(transformed) + self.offset_slopes @ inputs


def draw_normal_parameters(
    inputs: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray,
    rng: np.random.Generator,
    is_shrinkable: np.ndarray | None = None,
) -> tuple[np.ndarray, float]:
    """Draw the intercept and slopes, and the residual standard deviation.

    `inputs` has shape (features, rows). It and `target` are approximately standardised. The
    insignificant inputs in `is_shrinkable` are shrunk if the inputs are many for the rows.
    """
    design = np.concatenate([np.ones((1, len(target))), inputs, target[None]])
    gram = (design * weights) @ design.T
    # The prior is flat, unless the inputs are over half as many as the rows.
    size = len(gram)
    n_rows = weights.sum()
    ridge = 1e-11 * gram.diagonal() + 1e-12
    ridge[1:-1] += size * max(2 * size / n_rows - 1, 0) * (size > 4)
    gram.flat[:: size + 1] += ridge
    cholesky = _compute_posterior_cholesky(gram, n_rows)
    # Solving with the root turns normal noise and one chi variable into (-slopes, 1) / sigma.
    noise = rng.standard_normal(len(gram))
    noise[-1] = np.sqrt(rng.chisquare(max(n_rows - size + 1, n_rows / 2, 2)))
    excess_variance = 0.0
    if is_shrinkable is not None and needs_shrinkage(len(inputs), n_rows):
        std = cholesky[-1, -1] / noise[-1]
        estimates, noise[1:-1], excess_variance = shrink_whitened_slopes(
            cholesky[1:-1, 1:-1], cholesky[-1, 1:-1] / std, noise[1:-1], is_shrinkable, n_rows, rng
        )
        cholesky[-1, 1:-1] = std * estimates
    drawn = lapack.dtrtrs(cholesky.T, noise)[0]
    return -drawn[:-1] / drawn[-1], 1 / (drawn[-1] * math.sqrt(1 + excess_variance))


def _compute_posterior_cholesky(gram: np.ndarray, n_rows: float) -> np.ndarray:
    """Return the Cholesky factor of `gram`, whose last row is the response.

    A slope may be unidentified, such as that of a category which occurs only where the
    response is missing. It would diverge under a flat prior, so it gets a standard normal
    prior. The other slopes stay unpenalised.
    """
    cholesky = np.linalg.cholesky(gram)
    if cholesky.diagonal()[:-1].min() ** 2 > _MIN_INPUT_VARIANCE * n_rows:
        return cholesky
    eigenvalues, eigenvectors = np.linalg.eigh(gram[:-1, :-1])
    null_space = eigenvectors[:, eigenvalues < _MIN_INPUT_VARIANCE * n_rows]
    gram = gram.copy()
    gram[:-1, :-1] += cholesky[-1, -1] ** 2 / max(n_rows - len(gram), 1) * null_space @ null_space.T
    return np.linalg.cholesky(gram)
