"""Time effects common to all groups: a piecewise linear trend and seasons."""

from typing import NamedTuple

import numpy as np

from skmbm.groups.panel_index import PanelIndex, replace_nan
from skmbm.groups.season import Season, build_harmonics
from skmbm.numerics.splines import build_linear_spline_basis

_KNOT_COUNT = 12


class TimeTrend(NamedTuple):
    """Basis functions of time for a regression."""

    knots: np.ndarray  # the first and last are the bounds of the training times
    season: Season | None  # of the target
    input_seasons: dict[int, tuple[Season, int]]  # by dimension: the season, and the index in it

    @classmethod
    def fit(
        cls, panel: PanelIndex, season: Season | None, input_seasons: dict[int, tuple[Season, int]]
    ) -> TimeTrend:
        """Choose the knots for the times of `panel`."""
        times = panel.keys.times
        assert times is not None
        has_time = ~np.isnan(times)
        if not has_time.any():
            return cls(np.empty(0), season, input_seasons)
        # The temporal components fit a single series better than a spline does.
        levels = np.linspace(0, 1, _KNOT_COUNT if len(panel.group_starts) > 1 else 2)
        knots = np.unique(np.quantile(times[has_time], levels, method="nearest"))
        return cls(knots, season, input_seasons)

    def standardize_times(self, times: np.ndarray) -> np.ndarray:
        """Scale `times` so that uniformly distributed training times have unit variance."""
        if len(self.knots) < 2:
            return np.zeros(len(times))
        fractions = (times - self.knots[0]) / (self.knots[-1] - self.knots[0])
        return replace_nan((fractions - 0.5).clip(-1.5, 1.5) * np.sqrt(12))

    def build_spline_terms(self, times: np.ndarray) -> np.ndarray:
        """Return one ramp function of `times` per interval between knots."""
        ramps = build_linear_spline_basis(times, self.knots[:-1], self.knots[1:])
        return replace_nan(ramps / (self.knots[1:] - self.knots[:-1]) - 0.5)

    def build_seasonal_terms(
        self, panel: PanelIndex, rows: slice, inputs: np.ndarray
    ) -> list[np.ndarray]:
        """Return the profiles of `inputs`, the target's profile and its strongest harmonics."""
        assert panel.keys.times is not None
        times = panel.keys.times[rows]
        seasons = [self.input_seasons[i] for i in inputs.tolist() if i in self.input_seasons]
        profiles = np.empty((len(times), len(seasons)))
        for profile, (season, index) in zip(profiles.T, seasons, strict=True):
            profile[:] = season.get_profile(panel)[rows, index]
        if self.season is None:
            return [profiles]
        harmonics = build_harmonics(times, self.season.frequencies)
        return [profiles, self.season.get_profile(panel)[rows], harmonics]
