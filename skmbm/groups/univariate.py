"""Fitting of one column's process, season and scale, without the other columns."""

from typing import NamedTuple

import numpy as np
from scipy import fft

from skmbm.groups.likelihood import (
    MAX_STEP_COUNT,
    ProcessPrior,
    build_initial_points,
    build_process_posterior,
)
from skmbm.groups.panel_index import PanelIndex
from skmbm.groups.periods import find_periods, list_harmonics
from skmbm.groups.season import (
    LogScale,
    Season,
    build_harmonics,
    build_weekday_terms,
    find_day_length,
)
from skmbm.groups.state_space import GroupProcess, ObservedSeries
from skmbm.numerics.linear import NormalEquations, compute_covariance_root

_MAX_SEARCH_COUNT = 3  # Each search adds one or two periods.
_SEARCH_STEP_COUNT = 3  # Newton steps; the process only whitens the values for the next search.
_PHASE_COUNT = 2016  # Interpolating the highest harmonic errs by under 1%.
_MIN_TERM_HARMONIC_COUNT = 6  # The strongest harmonics are also terms of the regression.
# A detailed profile has more drifting harmonics. The filter's cost is quadratic in their number.
_MIN_DRIFT_COUNT = 4
_MAX_DRIFT_COUNT = 12
_DOF_PER_DRIFT = 6


class SeasonFit(NamedTuple):
    """A generalized least squares fit of a season."""

    season: Season
    log_error_std: float  # of the whitened residuals


def fit_univariate_process(
    panel: PanelIndex, values: np.ndarray, time_unit: float | None, origin: float
) -> tuple[GroupProcess, LogScale | None]:
    """Fit a process, with any season, to standardized `values` of shape (rows, dimensions).

    `origin` is the standardized value of 0, or NaN if the column has no logarithm. If a scale is
    returned, the process describes the values on that scale.
    """
    series = ObservedSeries.from_mask(panel, ~np.isnan(values[:, 0]))
    process = _fit_process(series, values, time_unit, None)
    if time_unit is None or panel.keys.times is None:
        return process, None
    rows = np.flatnonzero(series.observed & ~np.isnan(panel.keys.times))
    if not len(rows) or not np.ptp(values[rows, 0]):
        return process, None
    series = series.take(rows)
    times = panel.keys.times[rows]
    residuals = values = values[rows]
    periods: list[float] = []
    candidates = [values]
    log_scale = None
    if values.min() > origin:
        log_scale = LogScale.fit(values[:, 0], origin)
        candidates.append(log_scale.transform(values))
    for _ in range(_MAX_SEARCH_COUNT):
        innovations = process.build_state_space(series).whiten(residuals[:, :1])[:, 0]
        if not (new_periods := find_periods(times, innovations, time_unit, periods)):
            break
        periods += new_periods
        fits = _fit_seasons(process, series, candidates, sorted(periods))
        # The Jacobian makes the likelihoods of the two scales comparable.
        is_logarithmic = log_scale is not None and bool(
            fits[1].log_error_std + log_scale.center + np.log(log_scale.scale)
            < fits[0].log_error_std
        )
        season = fits[is_logarithmic].season
        residuals = candidates[is_logarithmic] - season.predict_profile(times)
        process = _fit_process(series, residuals, time_unit, None, step_count=_SEARCH_STEP_COUNT)
    if not periods:
        return process, None
    # The first fit's process had absorbed part of the season.
    season = _fit_seasons(process, series, [candidates[is_logarithmic]], sorted(periods))[0].season
    residuals = candidates[is_logarithmic] - season.predict_profile(times)
    process = _fit_process(series, residuals, time_unit, season, process)
    return process, log_scale if is_logarithmic else None


def _fit_process(
    series: ObservedSeries,
    values: np.ndarray,
    time_unit: float | None,
    season: Season | None,
    start: GroupProcess | None = None,
    step_count: int = MAX_STEP_COUNT,
) -> GroupProcess:
    """Fit the parameters of a process, from the base parameters of `start` if it is given."""
    variance = float(np.nanmean(values**2)) + 1e-9
    points = build_initial_points(time_unit, variance, season)
    if start is not None:
        points = [np.r_[start.parameters, points[0][len(start.parameters) :]]]
    process = GroupProcess(points[0], time_unit, season)
    prior = ProcessPrior.from_variance(process, variance)
    return build_process_posterior(process, series, values, prior).maximize_objective(
        points, step_count
    )[0]


def _fit_seasons(
    process: GroupProcess, series: ObservedSeries, targets: list[np.ndarray], periods: list[float]
) -> list[SeasonFit]:
    """Regress each of `targets` on the harmonics of `periods`, with errors from `process`.

    Each octave of each period has its own prior variance, so the profile is as smooth as the
    data suggest.
    """
    times = series.panel.keys.times
    assert times is not None
    assert process.time_unit is not None
    harmonics = [list_harmonics(p, process.time_unit, periods[:i]) for i, p in enumerate(periods)]
    period_indices = np.repeat(np.arange(len(periods)), list(map(len, harmonics)))
    numbers = np.concatenate(harmonics)
    frequencies = numbers / np.array(periods)[period_indices]
    octaves = np.log2(numbers + 1).astype(np.intp)
    kinds = np.unique(period_indices + len(periods) * octaves, return_inverse=True)[1].repeat(2)
    unique_times, inverse = np.unique(times, return_inverse=True)
    day_length = find_day_length(process.time_unit)
    weekday_terms = build_weekday_terms(unique_times, day_length)
    weekday_kinds = kinds.max() + 1 + np.arange(weekday_terms.shape[1]) // 7
    kinds = np.append(kinds, weekday_kinds)
    basis = np.hstack([build_harmonics(unique_times, frequencies), weekday_terms])[inverse]
    basis, *whitened_targets = np.hsplit(
        process.build_state_space(series).whiten(basis, *targets),
        len(kinds) + targets[0].shape[1] * np.arange(len(targets)),
    )
    gram = basis.T @ basis
    fits = []
    for values, target in zip(targets, whitened_targets, strict=True):
        equations = NormalEquations(gram, basis.T @ target)
        precisions = equations.estimate_precisions(kinds)
        root = compute_covariance_root(gram, precisions)
        coefficients = root.T @ (root @ equations.moments)
        dof = (1 - precisions * (root**2).sum(axis=0)).sum()
        wave_coefficients, weekday_effects = np.split(coefficients, [2 * len(frequencies)])
        amplitudes = wave_coefficients[::2] - 1j * wave_coefficients[1::2]
        spectra = np.zeros((len(periods), _PHASE_COUNT // 2 + 1, target.shape[1]), complex)
        spectra[period_indices, numbers] = amplitudes / 2
        profiles = fft.irfft(spectra, axis=1, norm="forward")
        strengths = np.linalg.norm(amplitudes, axis=1) + 1e-12
        drift_count = min(max(int(dof / _DOF_PER_DRIFT), _MIN_DRIFT_COUNT), _MAX_DRIFT_COUNT)
        strongest = np.argsort(-strengths, kind="stable")[
            : max(drift_count, _MIN_TERM_HARMONIC_COUNT)
        ]
        drift_variances = strengths[strongest[:drift_count]]
        season = Season(
            np.array(periods),
            np.concatenate([profiles, profiles[:, :1]], axis=1),
            frequencies[strongest],
            np.sqrt(drift_variances / drift_variances.sum()),
            float(min(dof / len(target), 0.5)),
            day_length,
            weekday_effects,
        )
        profile_variance = (root[:, : 2 * len(frequencies)] ** 2).sum() / 2
        residual_variance = np.var(values - season.predict_profile(times)) + profile_variance
        season = season._replace(run_leverage=float(min(profile_variance / residual_variance, 0.5)))
        error_variance = np.mean((target - basis @ coefficients) ** 2) / (1 - season.leverage)
        fits.append(SeasonFit(season, float(np.log(error_variance + 1e-300)) / 2))
    return fits
