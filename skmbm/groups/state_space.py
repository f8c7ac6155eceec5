"""State-space model of a group's random intercept, random slopes and temporal components.

    value = intercept + sum(slope * input) + rough(time) + smooth(time) + drift(time) + noise

All terms are independent between groups. The rough component is an Ornstein-Uhlenbeck
process, which on a regular grid is AR(1), and the smooth one a Matérn process of order 3/2.
With a season, the drift is the sum of its profile and its strongest harmonics, each times an
Ornstein-Uhlenbeck process.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skmbm.groups.kalman import (
    create_workspace,
    run_kalman_filter,
    run_kalman_smoother,
    simulate_states,
)
from skmbm.groups.kernels import sample_static_states, write_state_spaces
from skmbm.groups.panel_index import PanelIndex
from skmbm.groups.season import Season
from skmbm.numerics.linear import NormalEquations

_MIN_NOISE_VARIANCE = 1e-9  # Prevents singularity with tied times or exact relations.
# The bias of a decay rate near 0, times the row count: 5 for a fitted mean, and more with inputs.
_DECAY_RATE_BIAS = 15.0
_MAX_RANGE_FACTOR = 30.0


class ObservedSeries(NamedTuple):
    """A column's observation mask and the per-row inputs of its process."""

    panel: PanelIndex
    observed: np.ndarray
    slope_inputs: np.ndarray  # (rows, slopes) inputs with random slopes
    imputation_variance: np.ndarray  # added to the noise variance by missing inputs
    intercept_variance: np.ndarray | float = 0.0  # added by the uncertainty of outer levels

    @classmethod
    def from_mask(cls, panel: PanelIndex, observed: np.ndarray) -> ObservedSeries:
        """Return a series without slope inputs or imputation variance."""
        return cls(panel, observed, np.empty((len(panel), 0)), np.zeros(len(panel)))

    def take(self, rows: np.ndarray) -> ObservedSeries:
        """Return the series restricted to `rows`."""
        variance = self.intercept_variance
        return ObservedSeries(
            self.panel.take(rows),
            self.observed[rows],
            self.slope_inputs[rows],
            self.imputation_variance[rows],
            variance[rows] if isinstance(variance, np.ndarray) else variance,
        )


class Prediction(NamedTuple):
    """A process's prediction of each row."""

    means: np.ndarray  # (rows, columns)
    variances: np.ndarray  # (rows,)


class StateSpace(NamedTuple):
    """A process evaluated on a series. The fields are the `kalman` kernels' first arguments.

    Methods take `values` of shape (rows, columns), and condition only on observed rows.
    """

    transitions: np.ndarray
    transition_indices: np.ndarray
    loadings: np.ndarray
    noise_variances: np.ndarray
    observed: np.ndarray

    def run_filter(self, errors: np.ndarray, variances: np.ndarray, gains: np.ndarray) -> None:
        """Convert the values in `errors` to one-step forecast errors, and fill the other arrays."""
        workspace = create_workspace(gains.shape[1], errors.shape[1])
        run_kalman_filter(*self, errors, variances, gains, workspace)

    def whiten(self, *blocks: np.ndarray) -> np.ndarray:
        """Return the observed rows of the joined `blocks` of values, as standard normals."""
        errors = np.empty((len(self.observed), sum(block.shape[1] for block in blocks)))
        np.concatenate(blocks, axis=1, out=errors)
        variances = np.empty(len(errors))
        self.run_filter(errors, variances, np.empty(self.loadings.shape))
        if not self.observed.all():
            errors = errors.compress(self.observed, axis=0)
            variances = variances[self.observed]
        errors *= 1 / np.sqrt(variances)[:, None]
        return errors

    def build_normal_equations(self, terms: np.ndarray, values: np.ndarray) -> NormalEquations:
        """Return the equations of the generalized least squares of `values` on `terms`."""
        whitened = self.whiten(terms, values)
        products = whitened.T @ whitened
        count = terms.shape[1]
        return NormalEquations(products[:count, :count], products[:count, count:])

    def predict(self, values: np.ndarray, is_causal: bool) -> tuple[Prediction, Prediction]:
        """Return each row's prediction from the other observed rows, and from earlier ones.

        If `is_causal`, both use earlier rows only.
        """
        values = np.where(self.observed[:, None], values, 0.0)
        errors = values.copy()
        variances = np.empty(len(errors))
        gains = np.empty(self.loadings.shape)
        self.run_filter(errors, variances, gains)
        forecast = Prediction(values - errors, variances)
        if is_causal:
            return forecast, forecast
        variances = variances.copy()
        workspace = create_workspace(gains.shape[1], errors.shape[1])
        run_kalman_smoother(*self, errors, variances, gains, workspace)
        return Prediction(values - errors, variances), forecast

    def predict_loo(self, values: np.ndarray) -> Prediction:
        """Return each row's prediction from `values` in the other observed rows."""
        return self.predict(values, is_causal=False)[0]

    def sample_static_effects(
        self, values: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample the noise-free `values`, and the (groups, columns, states) constant states."""
        group_starts = (self.transition_indices == len(self.transitions) - 1).nonzero()[0]
        column_count = values.shape[1]
        state_size = self.loadings.shape[1]
        states = rng.standard_normal((len(group_starts), column_count, state_size))
        signal = np.empty(values.shape)
        workspace = np.empty((state_size + column_count, state_size))
        values = np.ascontiguousarray(values)
        sample_static_states(group_starts, *self[2:], values, states, signal, workspace)
        return signal, states

    def sample_signal(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample the noise-free `values` from the posterior."""
        if (self.transitions[:-1, :-1] == 1).all():
            return self.sample_static_effects(values, rng)[0]
        # A prior draw is corrected by the smoother.
        states = rng.standard_normal((*self.loadings.shape, values.shape[1]))
        simulate_states(self.transitions, self.transition_indices, states)
        signal = np.einsum("rs,rsc->rc", self.loadings, states)
        residuals = (
            values
            - signal
            - np.sqrt(self.noise_variances)[:, None] * rng.standard_normal(values.shape)
        )
        means, variances = self.predict_loo(residuals)
        signal_fraction = (1 - self.noise_variances / variances)[:, None]
        return (
            signal
            + means
            + np.where(self.observed[:, None], signal_fraction * (residuals - means), 0.0)
        )


@dataclass(frozen=True)
class GroupProcess:
    """Parameters of the random effects and temporal components.

    Attributes
    ----------
    parameters : ndarray
        Log variances of the noise and the intercept. With time, the log variance and log
        range of the rough and of the smooth component. With a season, the same for the drift of
        its amplitude and of its harmonics. Then, for each slope, its log
        variance and its loading on the standardized intercept.
    time_unit : float or None
        The unit of the ranges; None without a time column.
    season : Season or None
        Its profile is a fixed effect, which is not part of the state space.
    """

    parameters: np.ndarray
    time_unit: float | None
    season: Season | None = None

    @property
    def n_base_parameters(self) -> int:
        """The number of parameters before those of the slopes."""
        return 2 if self.time_unit is None else 6 if self.season is None else 10

    def compute_persistence(self) -> float:
        """Return the correlation of a group's consecutive values, without the static effects."""
        if self.time_unit is None:
            return 0.0
        noise, _, rough, rough_range, smooth, smooth_range = np.exp(self.parameters[:6])
        covariance = rough * np.exp(-1 / rough_range)
        covariance += smooth * (1 + 1 / smooth_range) * np.exp(-1 / smooth_range)
        return float(covariance / (noise + rough + smooth))

    def correct_range(self, row_count: int) -> GroupProcess:
        """Remove the bias of the rough component's range, which `row_count` rows determined.

        A fitted random walk seems to revert to its training mean, which biases later forecasts.
        """
        if self.time_unit is None:
            return self
        parameters = self.parameters.copy()
        rate_factor = 1 - _DECAY_RATE_BIAS * np.exp(parameters[3]) / row_count
        # The variance grows with the range, which keeps that of the innovations.
        parameters[2:4] -= np.log(max(rate_factor, 1 / _MAX_RANGE_FACTOR))
        return replace(self, parameters=parameters)

    def predict_profile(self, panel: PanelIndex) -> np.ndarray | float:
        """Return the seasonal profile in the rows of `panel`, or 0 without a season."""
        if self.season is None or panel.keys.times is None:
            return 0.0
        return self.season.get_profile(panel)

    def build_drift_inputs(self, panel: PanelIndex) -> np.ndarray:
        """Return the (rows, inputs) values whose coefficients drift; none without a season."""
        if self.season is None or panel.keys.times is None:
            return np.empty((len(panel), 0))
        return self.season.build_drift_inputs(panel)

    def build_state_space(self, series: ObservedSeries) -> StateSpace:
        """Return the state-space form on `series`."""
        drift_inputs = self.build_drift_inputs(series.panel)
        return self.build_state_spaces(series, drift_inputs, self.parameters[None])[0]

    def build_state_spaces(
        self, series: ObservedSeries, drift_inputs: np.ndarray, points: np.ndarray
    ) -> list[StateSpace]:
        """Return the state-space form for each row of `points`, which replace `parameters`."""
        panel = series.panel
        lags, transition_indices = panel.lags
        state_size = 1 + series.slope_inputs.shape[1] + drift_inputs.shape[1]
        state_size += 0 if self.time_unit is None else 3
        # Only the last lag, between groups, is infinite. Its transition is 0.
        transitions = np.zeros((len(points), len(lags), state_size + 1))
        loadings = np.zeros((len(points), len(panel), state_size))
        noise_variances = np.empty((len(points), len(panel)))
        write_state_spaces(
            points.copy(),
            self.n_base_parameters,
            lags[:-1] / (self.time_unit or 1.0),
            panel.missing_time_rows,
            np.ascontiguousarray(series.slope_inputs),
            drift_inputs,
            np.full(len(panel), series.intercept_variance),
            series.imputation_variance + _MIN_NOISE_VARIANCE,
            transitions,
            loadings,
            noise_variances,
        )
        observed = np.ascontiguousarray(series.observed)
        return [
            StateSpace(
                transitions[k], transition_indices, loadings[k], noise_variances[k], observed
            )
            for k in range(len(points))
        ]
