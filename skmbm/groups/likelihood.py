"""Estimation of a process's parameters from residuals, by Fisher scoring."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm.groups.season import Season
from skmbm.groups.state_space import GroupProcess, ObservedSeries
from skmbm.numerics.linear import compute_covariance_root
from skmbm.numerics.optimize import Derivatives, maximize_newton

_FINITE_DIFFERENCE_STEP = 1e-4
_MAX_STEP_SIZE = 2.0  # Per parameter; the quadratic approximation is poor for larger steps.
MAX_STEP_COUNT = 6
_CONVERGENCE_TOLERANCE = 0.1  # A smaller log likelihood gain does not affect predictions.
# Of normal priors.
_VARIANCE_PRIOR_STD = 4.0
_RANGE_PRIOR_STD = 2.0
# Variance fractions and ranges, in the order of `GroupProcess.parameters`. The likelihood can be
# bimodal, since either temporal component can take the short range.
_INITIAL_POINTS = (0.3, 0.3, 0.2, 3.0, 0.2, 10.0), (0.02, 0.3, 0.3, 30.0, 0.3, 3.0)
_INITIAL_DRIFT_VARIANCE = 0.03
_DRIFT_RANGE = 4.0  # The initial and the prior median range, in cycles of the strongest harmonic.
_PROPOSAL_COUNT = 4
_MAX_FIT_DIMENSION_COUNT = 3  # The most frequent categories determine the process for all.
_FIT_ROW_COUNT = 1500  # Twice as many gave the same imputations.
# Short, so that the sample covers many groups.
_SEGMENT_LENGTH = 16
_TIME_SEGMENT_LENGTH = 48
_SEASONAL_SEGMENT_LENGTH = 250  # Several cycles, to estimate their drift.


class ProcessPrior(NamedTuple):
    """Independent, weakly informative normal priors on a process's parameters."""

    means: np.ndarray
    stds: np.ndarray

    @classmethod
    def from_variance(cls, process: GroupProcess, variance: float) -> ProcessPrior:
        """Return the prior for `process`, given the approximate `variance` of its values."""
        log_variance = np.log(0.1 * variance)
        n_slopes = (len(process.parameters) - process.n_base_parameters) // 2
        variance_prior = (log_variance, _VARIANCE_PRIOR_STD)
        range_prior = (np.log(5.0), _RANGE_PRIOR_STD)
        base_priors = [
            variance_prior,
            variance_prior,
            variance_prior,
            range_prior,
            variance_prior,
            range_prior,
        ][: process.n_base_parameters]
        if process.season is not None and process.time_unit is not None:
            drift_prior = (
                _compute_log_drift_range(process.season, process.time_unit),
                _RANGE_PRIOR_STD,
            )
            amplitude_prior = (np.log(_INITIAL_DRIFT_VARIANCE), _VARIANCE_PRIOR_STD)
            base_priors += [amplitude_prior, drift_prior, variance_prior, drift_prior]
        slope_priors = [variance_prior, (0.0, np.sqrt(variance))]
        return cls(*np.transpose(base_priors + slope_priors * n_slopes))


class PosteriorEvaluation(NamedTuple):
    """The log posterior at `point`, with the innovations that it was computed from."""

    point: np.ndarray
    log_posterior: float
    errors: np.ndarray
    variances: np.ndarray


class ProcessPosterior:
    """The log posterior of a process's parameters, given residuals of shape (rows, columns)."""

    def __init__(
        self,
        process: GroupProcess,
        series: ObservedSeries,
        residuals: np.ndarray,
        prior: ProcessPrior,
    ):
        self.process = process
        self.series = series
        self.residuals = residuals
        self.prior = prior
        self._drift_inputs = process.build_drift_inputs(series.panel)

    def evaluate(self, point: np.ndarray) -> PosteriorEvaluation:
        """Run the Kalman filter on the residuals with the parameters `point`."""
        return self._evaluate_points(point[None])[0]

    def _evaluate_points(self, points: np.ndarray) -> list[PosteriorEvaluation]:
        errors, variances = self._compute_innovations(points)
        deviances = errors.shape[2] * np.log(variances).sum(axis=1)
        deviances += np.einsum("prc,prc,pr->p", errors, errors, 1 / variances)
        deviances += (((points - self.prior.means) / self.prior.stds) ** 2).sum(axis=1)
        fields = points, -deviances / 2, errors, variances
        return list(map(PosteriorEvaluation, *fields, strict=True))

    def _compute_innovations(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (points, rows, columns) innovations and their (points, rows) variances."""
        systems = self.process.build_state_spaces(self.series, self._drift_inputs, points)
        errors = self.residuals[None].repeat(len(points), axis=0)
        variances = np.empty(errors.shape[:2])
        gains = np.empty(systems[0].loadings.shape)
        for k, system in enumerate(systems):
            system.run_filter(errors[k], variances[k], gains)
        return errors, variances

    def compute_gradient_and_information(
        self, current: PosteriorEvaluation
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and Fisher information at `current`, by finite differences."""
        point, _, errors, variances = current
        stds = np.sqrt(variances)[:, None]
        n_columns = errors.shape[1]
        points = point + _FINITE_DIFFERENCE_STEP * np.eye(len(point))
        new_errors, new_variances = self._compute_innovations(points)
        error_jacobian = ((new_errors - errors) / stds).reshape(len(point), -1)
        variance_jacobian = new_variances / variances - 1
        scores = errors / stds
        precisions = self.prior.stds**-2.0
        gradient = (
            variance_jacobian @ ((scores**2).sum(axis=1) - n_columns) / 2
            - error_jacobian @ scores.ravel()
        )
        information = (
            error_jacobian @ error_jacobian.T
            + n_columns / 2 * variance_jacobian @ variance_jacobian.T
        )
        return (
            gradient / _FINITE_DIFFERENCE_STEP - (point - self.prior.means) * precisions,
            information / _FINITE_DIFFERENCE_STEP**2 + np.diag(precisions),
        )

    def maximize_objective(
        self, initial_points: list[np.ndarray], n_steps: int = MAX_STEP_COUNT
    ) -> tuple[GroupProcess, float]:
        """Return the process and log posterior reached from the best of `initial_points`."""
        start = max(self._evaluate_points(np.array(initial_points)), key=lambda e: e.log_posterior)

        def evaluate_objective(point: np.ndarray) -> tuple[float, Derivatives]:
            current = start if (point == start.point).all() else self.evaluate(point)
            return current.log_posterior, partial(self.compute_gradient_and_information, current)

        point, log_posterior = maximize_newton(
            evaluate_objective, start.point, n_steps, _CONVERGENCE_TOLERANCE, _MAX_STEP_SIZE
        )
        return replace(self.process, parameters=point), log_posterior

    def sample_process(self, rng: np.random.Generator) -> GroupProcess:
        """Sample by Metropolis steps, with a Laplace proposal one step from `self.process`."""
        start = self.evaluate(self.process.parameters)
        derivatives = self.compute_gradient_and_information(start)

        def evaluate_objective(point: np.ndarray) -> tuple[float, Derivatives]:
            current = start if (point == start.point).all() else self.evaluate(point)
            return current.log_posterior, lambda: derivatives

        point, log_weight = maximize_newton(evaluate_objective, start.point, 1, 0.0, _MAX_STEP_SIZE)
        normal_draws = rng.standard_normal((_PROPOSAL_COUNT, len(point)))
        root = compute_covariance_root(derivatives[1], 0.0)
        proposals = self._evaluate_points(point + normal_draws @ root)
        for normal_draw, proposal in zip(normal_draws, proposals, strict=True):
            proposed_log_weight = proposal.log_posterior + normal_draw @ normal_draw / 2
            if proposed_log_weight - log_weight > -rng.exponential():
                point = proposal.point
                log_weight = proposed_log_weight
        return replace(self.process, parameters=point)


def build_initial_points(
    time_unit: float | None, variance: float, season: Season | None = None
) -> list[np.ndarray]:
    """Return initial parameter vectors for values with the given `variance`."""
    initial_points = np.log(
        np.multiply(_INITIAL_POINTS, [variance, variance, variance, 1, variance, 1])
    )
    if season is None or time_unit is None:
        return list(initial_points[:, : 2 if time_unit is None else 6])
    log_variance = np.log(_INITIAL_DRIFT_VARIANCE)
    log_range = _compute_log_drift_range(season, time_unit)
    drift_parameters = [log_variance, log_range, log_variance + np.log(variance), log_range]
    return [np.r_[point, drift_parameters] for point in initial_points]


def _compute_log_drift_range(season: Season, time_unit: float) -> float:
    return float(np.log(_DRIFT_RANGE / (season.frequencies[0] * time_unit)))


def refit_process(
    process: GroupProcess, series: ObservedSeries, residuals: np.ndarray
) -> GroupProcess:
    """Return the posterior mode for other `residuals`, starting from `process`."""
    prior = ProcessPrior.from_variance(process, float(np.nanmean(residuals**2)) + 1e-9)
    posterior = build_process_posterior(process, series, residuals, prior)
    return posterior.maximize_objective([process.parameters])[0]


def build_process_posterior(
    process: GroupProcess,
    series: ObservedSeries,
    values: np.ndarray,
    prior: ProcessPrior,
    n_rows: int = _FIT_ROW_COUNT,
) -> ProcessPosterior:
    """Return the posterior of the parameters of `process`, given about `n_rows` `values`."""
    observed_indices = np.flatnonzero(series.observed)
    segment_length = _SEGMENT_LENGTH if series.panel.keys.times is None else _TIME_SEGMENT_LENGTH
    if process.season is not None:
        segment_length = _SEASONAL_SEGMENT_LENGTH
    if len(observed_indices) > n_rows:
        sample_indices = series.panel.take(observed_indices).sample_rows(n_rows, segment_length, 0)
        observed_indices = observed_indices[sample_indices]
    return ProcessPosterior(
        process,
        series.take(observed_indices),
        values[observed_indices, :_MAX_FIT_DIMENSION_COUNT],
        prior,
    )
