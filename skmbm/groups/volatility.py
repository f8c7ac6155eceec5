"""Stochastic volatility: the local size of a numeric column's innovations."""

import numpy as np

from skmbm.groups.state_space import GroupProcess, ObservedSeries, Prediction

# Process of the log squared innovations. The variance calibration fits the weight of its output.
_VOLATILITY_PARAMETERS = np.log([1.0, 0.1, 0.1, 20.0, 1e-6, 1.0])


def compute_log_squares(
    series: ObservedSeries, values: np.ndarray, predictions: tuple[Prediction, Prediction]
) -> np.ndarray:
    """Return the log squares of the standardized errors of `values[:, 0]`, with a floor.

    `predictions` are those of `StateSpace.predict`. The errors are innovations if the rows have an
    order in time, and otherwise leave-one-out errors.
    """
    means, variances = predictions[series.panel.keys.times is not None]
    return np.log((values[:, 0] - means[:, 0]) ** 2 / variances + 0.02)


def predict_volatility(
    series: ObservedSeries, time_unit: float | None, log_squares: np.ndarray, is_causal: bool
) -> np.ndarray:
    """Predict the centered `log_squares` in each row from the other observed rows.

    An observed value affects later innovations, so observed rows use earlier rows only. Without
    times it affects all errors of its group, so observed rows get 0.
    """
    process = GroupProcess(_VOLATILITY_PARAMETERS[: 2 if time_unit is None else 6], time_unit)
    system = process.build_state_space(ObservedSeries.from_mask(series.panel, series.observed))
    prediction, forecast = system.predict(log_squares[:, None], is_causal)
    forecasts = 0.0 if series.panel.keys.times is None else forecast.means[:, 0]
    return np.where(series.observed, forecasts, prediction.means[:, 0])
