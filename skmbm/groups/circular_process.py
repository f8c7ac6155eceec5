"""The process of a circular column, which may cross the point at which the column is cut open."""

from typing import NamedTuple

import numpy as np

from skmbm.groups.panel_index import PanelIndex
from skmbm.groups.state_space import GroupProcess, ObservedSeries
from skmbm.groups.univariate import fit_univariate_process
from skmbm.table.circular import wrap_values


class CircularProcess(NamedTuple):
    """A process of the cosine and the sine of a standardized column."""

    period: float
    center: np.ndarray  # the mean cosine and sine
    process: GroupProcess

    @classmethod
    def fit(
        cls, values: np.ndarray, panel: PanelIndex, period: float, time_unit: float | None
    ) -> CircularProcess:
        """Fit to standardized `values` that have the standardized `period`."""
        points = _embed_values(values, period)
        center = np.nanmean(points, axis=0)
        process, _ = fit_univariate_process(panel, points - center, time_unit, np.nan)
        return cls(period, center, process)

    def predict(
        self, values: np.ndarray, panel: PanelIndex, is_causal: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's mean direction and variance, given the other rows' `values`."""
        offsets = self.center + self.process.predict_profile(panel)
        system = self.process.build_state_space(ObservedSeries.from_mask(panel, ~np.isnan(values)))
        means, variances = system.predict(_embed_values(values, self.period) - offsets, is_causal)[
            0
        ]
        cosines, sines = (means + offsets).T
        # The errors are tangential, and a uniform angle has the largest variance.
        variances = np.minimum(2 * variances / (cosines**2 + sines**2 + 1e-12), np.pi**2 / 3)
        scale = self.period / (2 * np.pi)
        return np.arctan2(sines, cosines) * scale, variances * scale**2

    def sample_directions(
        self, values: np.ndarray, panel: PanelIndex, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample each row's noise-free direction, given the observed `values`."""
        offsets = self.center + self.process.predict_profile(panel)
        system = self.process.build_state_space(ObservedSeries.from_mask(panel, ~np.isnan(values)))
        # All of the two coordinates' error is tangential, which doubles its variance.
        signal = system.sample_signal((_embed_values(values, self.period) - offsets) / 2**0.5, rng)
        cosines, sines = (2**0.5 * signal + offsets).T
        directions = np.arctan2(sines, cosines) * self.period / (2 * np.pi)
        start = (np.nanmin(values) + np.nanmax(values) - self.period) / 2
        # An observed value's direction is on its side of the cut.
        starts = np.where(np.isnan(values), start, values - self.period / 2)
        return wrap_values(directions, starts, self.period)

    def is_cut_crossed(self, values: np.ndarray, panel: PanelIndex) -> bool:
        """Return whether jumps across the cut double the mean squared step of `values`."""
        rows = np.flatnonzero(~np.isnan(values))
        steps = np.diff(values[rows])[~panel.take(rows).is_group_start[1:]]
        arcs = wrap_values(steps, -self.period / 2, self.period)
        return panel.keys.times is not None and bool(steps @ steps > 2 * arcs @ arcs)


def _embed_values(values: np.ndarray, period: float) -> np.ndarray:
    angles = 2 * np.pi * values / period
    return np.c_[np.cos(angles), np.sin(angles)]
