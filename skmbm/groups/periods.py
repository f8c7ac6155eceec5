"""Detection of seasonal periods in the innovations of a process."""

import numpy as np
from scipy import fft

from skmbm.table.column import SECONDS_PER_DAY

_MAX_HARMONIC_COUNT = 84  # All harmonics of a week of hours.
_MAX_GRID_LENGTH = 2**20  # In time steps. In a longer series, only the last ones are searched.
_OVERSAMPLING_FACTOR = 8  # Frequencies evaluated per Fourier frequency.
_MIN_CYCLE_COUNT = 1.9  # The temporal components model longer periods.
_MAX_INTEGER_PERIOD = 400  # In time steps.
_PEAK_COUNT = 3
_MIN_LOG_ODDS = 6.0  # About 1% of series without a season get one.
# Misspecified errors inflate the evidence, so an arbitrary period must beat a calendar one clearly.
_ARBITRARY_PERIOD_DISCOUNT = 0.6
_SIDEBAND_FRACTION = 0.1  # Of the harmonics' spacing; the drift of a known season explains these.
# The day, week and year in seconds, and common cycles in days, hours, months and quarters.
_CALENDAR_PERIODS = np.r_[np.array([1, 7, 365.2425]) * SECONDS_PER_DAY, 7, 365.2425, 24, 168, 12, 4]


def list_harmonics(period: float, time_unit: float, other_periods: list[float]) -> np.ndarray:
    """Return the resolvable harmonic numbers of `period` that `other_periods` do not cover."""
    numbers = np.arange(1, _MAX_HARMONIC_COUNT + 1)
    return numbers[_select_harmonics(np.array([period]), time_unit, other_periods)[0]]


def find_periods(
    times: np.ndarray, innovations: np.ndarray, time_unit: float, known_periods: list[float]
) -> list[float]:
    """Return the most probable further period, preceded by a divisor that explains much of it.

    A period's evidence is the Bayes factor of a regression on its leading harmonics, so that
    profiles of any shape count. The result is empty if no period has `_MIN_LOG_ODDS`.
    """
    is_recent = times > times.max() - _MAX_GRID_LENGTH * time_unit
    times = times[is_recent]
    innovations = innovations[is_recent]
    steps = np.rint((times - times.min()) / time_unit)
    if steps.max() < 4 * _MIN_CYCLE_COUNT:
        return []
    steps = steps.astype(np.intp)
    counts = np.bincount(steps)
    # Groups share shocks, so a time step counts once, whatever its number of rows.
    series = np.bincount(steps, innovations - innovations.mean()) / np.sqrt(counts.clip(1))
    step_count = int(np.count_nonzero(counts))
    length = fft.next_fast_len(_OVERSAMPLING_FACTOR * len(series), real=True)
    power = np.abs(fft.rfft(series, length)) ** 2 * 2 / (step_count * (series @ series) + 1e-300)
    periods, log_priors = _list_candidates(power, length, len(series), time_unit)
    numbers = np.arange(1, _MAX_HARMONIC_COUNT + 1)
    frequencies = numbers * time_unit / periods[:, None]
    mask = _select_harmonics(periods, time_unit, known_periods)
    is_calendar = log_priors == 0
    for period in known_periods:
        known_numbers = frequencies * period / time_unit
        is_sideband = np.abs(known_numbers - np.rint(known_numbers).clip(1)) < _SIDEBAND_FRACTION
        mask &= is_calendar[:, None] | ~is_sideband
    dimensions = mask * np.where(frequencies > 0.49, 1, 2)
    explained = power[np.rint(frequencies * length).astype(np.intp).clip(max=len(power) - 1)]
    log_bayes_factors = _compute_log_bayes_factors(
        (explained * dimensions / 2).cumsum(axis=1), dimensions.cumsum(axis=1), step_count
    ).max(axis=1)
    log_odds = log_priors + log_bayes_factors * np.where(is_calendar, 1, _ARBITRARY_PERIOD_DISCOUNT)
    if log_odds.max(initial=0) < _MIN_LOG_ODDS:
        return []
    best = log_odds.argmax()
    ratios = periods[best] / periods
    is_divisor = (ratios > 1.5) & (np.abs(ratios - np.rint(ratios)) < 1e-9)
    if is_calendar[best]:
        divisor_odds = np.where(is_divisor & is_calendar & (ratios > 2.5), log_odds, 0)
        has_divisor = divisor_odds.max() > log_odds[best] / 3
        return periods[[divisor_odds.argmax(), best] if has_divisor else [best]].tolist()
    # A multiple of the true period also collects unrelated power at low frequencies.
    divisor_factors = np.where(is_divisor, log_bayes_factors, 0)
    if divisor_factors.max() > _ARBITRARY_PERIOD_DISCOUNT * log_bayes_factors[best]:
        best = divisor_factors.argmax()
    return [float(periods[best])]


def _select_harmonics(
    periods: np.ndarray, time_unit: float, other_periods: list[float]
) -> np.ndarray:
    """Return the (periods, harmonic numbers) mask of `list_harmonics`."""
    frequencies = np.arange(1, _MAX_HARMONIC_COUNT + 1) / periods[:, None]
    mask = frequencies * time_unit < 0.52
    for period in other_periods:
        numbers = frequencies * period
        mask &= (np.abs(numbers - np.rint(numbers)) > 1e-6) | (numbers > _MAX_HARMONIC_COUNT + 0.5)
    return mask


def _list_candidates(
    power: np.ndarray, fft_length: int, grid_length: int, time_unit: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return calendar periods, whole numbers of steps and periods near peaks, with log priors."""
    integers = np.arange(2, _MAX_INTEGER_PERIOD + 1)
    power = power.copy()
    peaks = []
    for _ in range(_PEAK_COUNT):
        peaks.append(peak := int(power.argmax()))
        power[max(peak - _OVERSAMPLING_FACTOR, 0) : peak + _OVERSAMPLING_FACTOR] = 0
    # A peak may be any of the first harmonics, and the others refine its frequency.
    indices = np.add.outer(peaks, np.linspace(-1, 1, 2 * _OVERSAMPLING_FACTOR + 1)).clip(1)
    peak_periods = np.multiply.outer(np.arange(1, 5), fft_length / indices).ravel()
    periods = np.r_[_CALENDAR_PERIODS, integers * time_unit, peak_periods * time_unit]
    log_priors = np.r_[
        np.zeros(len(_CALENDAR_PERIODS)),
        -1 - np.log(integers),
        np.full(len(peak_periods), -3 - np.log(grid_length)),
    ]
    cycle_counts = grid_length * time_unit / periods
    # An arbitrary period needs more cycles than a calendar period to be distinct from a trend.
    min_cycle_counts = _MIN_CYCLE_COUNT * np.where(log_priors < 0, 1.5, 1)
    is_valid = (cycle_counts >= min_cycle_counts) & (periods >= 2 * time_unit)
    return periods[is_valid], log_priors[is_valid]


def _compute_log_bayes_factors(
    r_squared: np.ndarray, dimensions: np.ndarray, sample_size: int
) -> np.ndarray:
    """Return the log Bayes factors of regressions under Zellner's prior with the best g."""
    dimensions = np.where(dimensions < 0.7 * sample_size, dimensions, 0)
    r_squared = np.where(dimensions > 0, r_squared.clip(max=0.99), 0)
    residual_dof = sample_size - 1 - dimensions
    g = (r_squared / dimensions.clip(1) * residual_dof / (1 - r_squared) - 1).clip(0)
    return (residual_dof * np.log1p(g) - (sample_size - 1) * np.log1p(g * (1 - r_squared))) / 2
