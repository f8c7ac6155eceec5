"""A column's seasonal profile, which all groups share, and its logarithmic scale."""

from typing import NamedTuple

import numpy as np

from skmbm.groups.panel_index import PanelIndex, replace_nan
from skmbm.table.column import SECONDS_PER_DAY

_DAYS_PER_MONTH = 365.2425 / 12


class Season(NamedTuple):
    """A sum of periodic functions of time, one per period."""

    periods: np.ndarray
    profiles: np.ndarray  # (periods, phases + 1, dimensions) from phase 0 to phase 1 inclusive
    frequencies: np.ndarray  # of the strongest harmonics, strongest first
    drift_scales: np.ndarray  # relative std of the drift of the first `frequencies`
    leverage: float  # the profiles' degrees of freedom per observed value
    day_length: float  # in units of time if the series is monthly, and otherwise 0
    weekday_effects: np.ndarray  # (terms, dimensions) coefficients of `build_weekday_terms`
    # The profiles' error variance over the residuals'. In a run, errors that persist make it the
    # larger leverage, since the fit has absorbed the run's mean.
    run_leverage: float = 0.0

    def predict_profile(self, times: np.ndarray) -> np.ndarray:
        """Return the (rows, dimensions) sum of the profiles; 0 where the time is missing."""
        total = np.zeros((len(times), self.profiles.shape[2]))
        known_times = replace_nan(times)
        for period, profile in zip(self.periods, self.profiles, strict=True):
            cycles = known_times / period
            positions = (cycles - np.floor(cycles)) * (len(profile) - 1)
            indices = np.minimum(positions.astype(np.intp), len(profile) - 2)
            fractions = (positions - indices)[:, None]
            total += profile.take(indices, axis=0) * (1 - fractions)
            total += profile.take(indices + 1, axis=0) * fractions
        if self.day_length:
            terms = build_weekday_terms(known_times, self.day_length)
            total += np.einsum("rt,td->rd", terms, self.weekday_effects)
        return total * ~np.isnan(times)[:, None]

    def get_profile(self, panel: PanelIndex) -> np.ndarray:
        """Return `predict_profile` for the times of `panel`, which caches the result."""
        season, profile = panel.profile_cache.get(id(self), (None, None))
        if profile is None or season is not self:  # A pickled cache has another process's ids.
            assert panel.keys.times is not None
            profile = self.predict_profile(panel.keys.times)
            panel.profile_cache[id(self)] = self, profile
        return profile

    def build_drift_inputs(self, panel: PanelIndex) -> np.ndarray:
        """Return the inputs whose coefficients drift: the profile, then pairs of sinusoids."""
        assert panel.keys.times is not None
        harmonics = build_harmonics(panel.keys.times, self.frequencies[: len(self.drift_scales)])
        harmonics *= self.drift_scales.repeat(2)
        return np.concatenate([self.get_profile(panel)[:, :1], harmonics], axis=1)


class LogScale(NamedTuple):
    """The standardized logarithm of a standardized column whose season is multiplicative.

    Below `floor` it continues linearly, so that every value has an image.
    """

    origin: float  # the standardized value of 0
    floor: float  # as a distance from `origin`
    center: float
    scale: float

    @classmethod
    def fit(cls, values: np.ndarray, origin: float) -> LogScale:
        """Fit to observed `values`, which must all exceed `origin`."""
        logs = np.log(values - origin)
        return cls(origin, float(values.min() - origin) / 2, float(logs.mean()), float(logs.std()))

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return `values` on the logarithmic scale."""
        distances = values - self.origin
        logs = np.log(distances.clip(self.floor)) + (distances / self.floor - 1).clip(max=0)
        return (logs - self.center) / self.scale

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        """Invert `transform`."""
        logs = values * self.scale + self.center - np.log(self.floor)
        return self.origin + self.floor * (np.exp(logs.clip(0, 50)) + logs.clip(max=0))

    def inverse_transform_moments(
        self, means: np.ndarray, variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the moments of log-normals, given their moments on the logarithmic scale."""
        means = self.inverse_transform(means + self.scale * variances / 2)
        slopes = (means - self.origin).clip(self.floor)
        return means, slopes**2 * np.expm1(self.scale**2 * variances)


def find_day_length(time_unit: float) -> float:
    """Return the length of a day if `time_unit` is a month in days or in seconds, else 0."""
    is_monthly = np.isclose(time_unit / _DAYS_PER_MONTH, [1, SECONDS_PER_DAY], rtol=0.02)
    return float(is_monthly @ [1, SECONDS_PER_DAY])


def build_weekday_terms(times: np.ndarray, day_length: float) -> np.ndarray:
    """Return the centered number of each weekday in the month of `times`, then of working days.

    Monthly totals depend on these trading days. There are no terms if `day_length` is 0.
    """
    if not day_length:
        return np.empty((len(times), 0))
    # Rounding undoes the offset of a time zone.
    months = np.rint(times / day_length).astype("datetime64[D]").astype("datetime64[M]")
    starts, stops = (
        (months + np.timedelta64(k, "M")).astype("datetime64[D]").astype(np.int64)[:, None]
        for k in (0, 1)
    )
    weekdays = np.arange(7) - 3  # Day 0 is a Thursday.
    counts = (weekdays - starts) // 7 - (weekdays - stops) // 7 - (stops - starts) / 7
    return np.c_[counts, counts[:, :5].sum(axis=1)]


def build_harmonics(times: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return the cosine and sine of each of `frequencies` in turn; 0 where the time is missing."""
    cycles = replace_nan(times)[:, None] * frequencies
    # NumPy vectorizes these functions in single precision only, where they are ten times as fast.
    angles = (cycles - np.rint(cycles)).astype(np.float32) * np.float32(2 * np.pi)
    harmonics = np.empty((len(times), 2 * len(frequencies)))
    harmonics[:, ::2] = np.cos(angles)
    harmonics[:, 1::2] = np.sin(angles)
    harmonics[np.isnan(times)] = 0
    return harmonics
