"""The likelihoods of linear, logistic and Cox regressions, and draws of their parameters.

`inputs` is a standardised (regressors, rows) matrix without a constant, and `response` has shape
(outputs, rows). A Cox response has three outputs: the time, the event indicator and the stratum.
Where `rng` is None, the parameters are the posterior mode. `initial_slopes` start its search.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, logit

from skmbm.imputation.conditionals.normal_regression import draw_normal_parameters
from skmbm.numerics.linear import NormalEquations
from skmbm.numerics.optimize import Derivatives, maximize_newton

# Of a log odds or log hazard ratio per standard deviation. It keeps separated data finite.
_SLOPE_PRIOR_PRECISION = 0.04
_MAX_NEWTON_STEP_COUNT = 30
_NEWTON_TOLERANCE = 0.1  # The gain of the last step, in nats.
_MAX_LOG_HAZARD_RATIO = 25.0  # Within a stratum. It keeps differences of cumulative sums precise.


class LinearLikelihood(NamedTuple):
    """A normal response with a constant variance."""

    slopes: np.ndarray
    intercept: float
    residual_std: float

    @classmethod
    def sample_posterior(
        cls,
        inputs: np.ndarray,
        response: np.ndarray,
        weights: np.ndarray,
        initial_slopes: np.ndarray,
        rng: np.random.Generator,
    ) -> Self:
        """Draw from the exact posterior under a flat prior."""
        center = response.mean()
        scale = response.std() or 1.0
        slopes, std = draw_normal_parameters(inputs, (response[0] - center) / scale, weights, rng)
        return cls(scale * slopes[1:], center + scale * slopes[0], scale * std)

    def evaluate(self, predictions: np.ndarray, response: np.ndarray) -> np.ndarray:
        """Return the log likelihood of `response` for the linear `predictions`."""
        return -0.5 * ((response[0] - self.intercept - predictions) / self.residual_std) ** 2


class LogisticLikelihood(NamedTuple):
    """A response of zeros and ones."""

    slopes: np.ndarray
    intercept: float

    @classmethod
    def sample_posterior(
        cls,
        inputs: np.ndarray,
        response: np.ndarray,
        weights: np.ndarray,
        initial_slopes: np.ndarray,
        rng: np.random.Generator | None,
    ) -> Self:
        """Draw from the Laplace approximation of the posterior."""
        design = np.vstack([np.ones(len(weights)), inputs])

        def evaluate(coefficients: np.ndarray) -> tuple[float, Derivatives]:
            logits = coefficients @ design
            means = expit(logits)
            return weights @ (response[0] * logits - _compute_softplus(logits)), lambda: (
                design @ (weights * (response[0] - means)),
                (design * (weights * means * (1 - means))) @ design.T,
            )

        log_odds = logit((response[0] @ weights + 0.5) / (weights.sum() + 1))
        start = np.append(log_odds, initial_slopes)
        coefficients = _draw_from_laplace_approximation(evaluate, start, rng)
        return cls(coefficients[1:], coefficients[0])

    def evaluate(self, predictions: np.ndarray, response: np.ndarray) -> np.ndarray:
        """Return the log likelihood of `response` for the linear `predictions`."""
        return -_compute_softplus((1 - 2 * response[0]) * (self.intercept + predictions))


class CoxLikelihood(NamedTuple):
    """A right-censored time with proportional hazards, and a baseline hazard per stratum."""

    slopes: np.ndarray
    keys: np.ndarray  # sorted `stratum + 1j * time` of the training rows
    cumulative_hazards: np.ndarray  # (keys + 1,) of all previous keys, over all strata
    offsets: np.ndarray  # (keys,) the linear predictor at which the stratum's hazards hold

    @classmethod
    def sample_posterior(
        cls,
        inputs: np.ndarray,
        response: np.ndarray,
        weights: np.ndarray,
        initial_slopes: np.ndarray,
        rng: np.random.Generator | None,
    ) -> Self:
        """Draw the slopes from the partial likelihood, then Breslow's increments from gammas."""
        times, events, strata = response
        order = np.lexsort((times, strata))
        keys = (strata + 1j * times)[order]  # Complex numbers sort lexicographically.
        inputs = inputs.take(order, axis=1)
        weights = weights[order]
        events = weights * events[order]
        tie_starts, tie_stops = _find_runs(keys)
        stratum_starts, stratum_stops = _find_runs(keys.real)
        is_first = stratum_starts == np.arange(len(keys))
        unique_starts = np.flatnonzero(is_first)
        stratum_indices = is_first.cumsum() - 1

        def sum_over_risk_sets(terms: np.ndarray) -> np.ndarray:
            sums = np.cumulative_sum(terms[..., ::-1], axis=-1, include_initial=True)[..., ::-1]
            return sums.take(tie_starts, axis=-1) - sums.take(stratum_stops, axis=-1)

        def compute_offsets(predictions: np.ndarray) -> np.ndarray:
            maxima = np.maximum.reduceat(predictions, unique_starts)
            return maxima[stratum_indices]

        def compute_risks(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            log_ratios = slopes @ inputs
            log_ratios -= compute_offsets(log_ratios)
            risks = weights * np.exp(np.maximum(log_ratios, -_MAX_LOG_HAZARD_RATIO))
            return risks, np.maximum(sum_over_risk_sets(risks), risks)

        def evaluate(slopes: np.ndarray) -> tuple[float, Derivatives]:
            risks, risk_sums = compute_risks(slopes)

            def compute_derivatives() -> tuple[np.ndarray, np.ndarray]:
                means = sum_over_risk_sets(inputs * risks) / risk_sums
                hazards = np.cumulative_sum(events / risk_sums, include_initial=True)
                expected = risks * (hazards[tie_stops] - hazards[stratum_starts])
                information = (inputs * expected) @ inputs.T - (means * events) @ means.T
                return inputs @ (events - expected), information

            return events @ np.log(risks / risk_sums), compute_derivatives

        slopes = _draw_from_laplace_approximation(evaluate, initial_slopes, rng)
        increments = events / compute_risks(slopes)[1]
        increments *= rng.standard_exponential(len(keys)) if rng else 1
        hazards = np.cumulative_sum(increments, include_initial=True)
        return cls(slopes, keys, hazards, compute_offsets(slopes @ inputs))

    def evaluate(self, predictions: np.ndarray, response: np.ndarray) -> np.ndarray:
        """Return the log likelihood of `response` for the linear `predictions`."""
        times, events, strata = response
        starts = self.keys.real.searchsorted(strata)
        stops = self.keys.searchsorted(strata + 1j * times, "right")
        hazards = self.cumulative_hazards[stops] - self.cumulative_hazards[starts]
        offsets = self.offsets.take(starts, mode="clip")
        log_ratios = np.minimum(predictions - offsets, _MAX_LOG_HAZARD_RATIO)
        return events * log_ratios - hazards * np.exp(log_ratios)


type Likelihood = LinearLikelihood | LogisticLikelihood | CoxLikelihood

LIKELIHOODS: dict[str, type[Likelihood]] = {
    "linear": LinearLikelihood,
    "logistic": LogisticLikelihood,
    "Cox": CoxLikelihood,
}


def _compute_softplus(logits: np.ndarray) -> np.ndarray:
    """Return `np.logaddexp(0, logits)`, by ufuncs that are vectorised."""
    return np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))


def _find_runs(sorted_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the stop of each key's run of equal keys."""
    offsets = np.flatnonzero(np.concatenate([[True], sorted_keys[1:] != sorted_keys[:-1], [True]]))
    lengths = np.diff(offsets)
    return offsets[:-1].repeat(lengths), offsets[1:].repeat(lengths)


def _draw_from_laplace_approximation(
    evaluate: Callable[[np.ndarray], tuple[float, Derivatives]],
    start: np.ndarray,
    rng: np.random.Generator | None,
) -> np.ndarray:
    """Draw from the normal at the posterior mode, for the log likelihood `evaluate`."""
    prior = _SLOPE_PRIOR_PRECISION * np.eye(len(start))
    iterates: list[tuple[np.ndarray, NormalEquations]] = []

    def evaluate_posterior(point: np.ndarray) -> tuple[float, Derivatives]:
        log_likelihood, compute_derivatives = evaluate(point)

        def add_prior() -> tuple[np.ndarray, np.ndarray]:
            gradient, information = compute_derivatives()
            derivatives = gradient - prior @ point, information + prior
            iterates.append((point, NormalEquations(*derivatives[::-1])))
            return derivatives

        return log_likelihood - point @ prior @ point / 2, add_prior

    maximize_newton(evaluate_posterior, start, _MAX_NEWTON_STEP_COUNT, _NEWTON_TOLERANCE)
    point, equations = iterates[-1]
    return point + (equations.sample(0.0, rng) if rng else equations.solve(0.0))
