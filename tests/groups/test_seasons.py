"""Periods, seasonal processes and outages."""

import numpy as np
import pandas as pd
import pytest
from grouped_tables import compute_error, create_imputer
from scipy.signal import lfilter

from skmbm.groups import fitting, periods
from skmbm.groups.panel_index import GroupKeys, PanelIndex
from skmbm.groups.season import LogScale, Season, build_weekday_terms
from skmbm.groups.state_space import GroupProcess, ObservedSeries
from skmbm.groups.univariate import fit_univariate_process


def simulate_noise(row_count, seed=0):
    return lfilter([0.6], [1, -0.8], np.random.default_rng(seed).normal(size=row_count))


def fit_periods(times, values):
    panel = PanelIndex(GroupKeys(np.zeros(len(times), int), times))
    values = ((values - values.mean()) / values.std())[:, None]
    process = fit_univariate_process(panel, values, panel.compute_median_lag(), np.nan)[0]
    return [] if process.season is None else process.season.periods.tolist()


@pytest.mark.parametrize("row_count", [30, 100, 1000])
def test_noise_rarely_has_a_period(row_count):
    times = np.arange(row_count, dtype=float)
    results = [fit_periods(times, simulate_noise(row_count, seed)) for seed in range(20)]
    assert sum(map(bool, results)) <= 1  # The false positive rate is about 1%.


def test_two_periods_are_found():
    times = np.arange(1200.0)
    values = 3 * (times % 24 < 9) + 2 * (times % 168 < 48) + 0.5 * simulate_noise(1200)
    assert fit_periods(times, values) == [24, 168]


def test_fractional_period_is_found_at_irregular_times():
    times = np.random.default_rng(0).exponential(size=800).cumsum()
    values = 2 * np.sin(2 * np.pi * times / 12.42) + simulate_noise(800)
    np.testing.assert_allclose(fit_periods(times, values), [12.42], rtol=0.002)


def test_drifting_season_matches_dense_reference():
    rng = np.random.default_rng(0)
    times = rng.exponential(size=20).cumsum()
    profiles = rng.normal(size=(1, 9, 1))
    season = Season(
        np.array([5.0]), profiles, np.array([0.2]), np.array([0.9]), 0.0, 0.0, np.empty((0, 1))
    )
    process = GroupProcess(np.log([0.2, 1e-12, 0.4, 2, 1e-12, 1, 0.3, 6, 0.5, 9]), 1.0, season)
    panel = PanelIndex(GroupKeys(np.zeros(20, int), times))
    system = process.build_state_space(ObservedSeries.from_mask(panel, np.ones(20, bool)))
    lags = np.abs(times[:, None] - times)
    profile = np.interp(times % 5, np.linspace(0, 5, 9), profiles.ravel())
    covariance = 0.2 * np.eye(20) + 0.4 * np.exp(-lags / 2)
    covariance += 0.3 * np.exp(-lags / 6) * np.outer(profile, profile)
    covariance += 0.5 * 0.9**2 * np.exp(-lags / 9) * np.cos(2 * np.pi * 0.2 * lags)
    precision = np.linalg.inv(covariance)
    values = rng.normal(size=20)
    means, variances = system.predict_loo(values[:, None])
    np.testing.assert_allclose(variances, 1 / precision.diagonal(), rtol=1e-6)
    np.testing.assert_allclose(means[:, 0], values - precision @ values * variances, atol=1e-6)


def test_log_scale_is_invertible_for_any_value():
    scale = LogScale.fit(np.array([-1.0, 0.0, 3.0]), origin=-2.0)
    values = np.linspace(-9, 9, 37)
    np.testing.assert_allclose(scale.inverse_transform(scale.transform(values)), values, atol=1e-9)


def test_short_multiplicative_season():
    rng = np.random.default_rng(0)
    index = np.arange(60)
    signal = np.exp(0.03 * index + rng.normal(0, 0.3, 12)[index % 12])
    X_true = pd.DataFrame({"month": pd.date_range("2001-01-01", periods=60, freq="MS")})
    X_true["sales"] = signal * rng.lognormal(0, 0.02, 60)
    X_missing = X_true.assign(sales=X_true.sales.mask(np.isin(index, [7, 8, 9, 40, 41, 53])))
    X_filled = create_imputer(time="month").fit_transform(X_missing)
    np.testing.assert_allclose(X_filled.sales, X_true.sales, rtol=0.07)


def test_groups_share_their_season_in_fills_intervals_and_draws():
    rng = np.random.default_rng(0)
    shop, day = np.divmod(np.arange(30 * 42), 42)
    profile = np.array([0, 1, -1, 0, 4, 6, -5])[day % 7]
    visitors = 3 * rng.normal(size=30)[shop] + profile + 0.5 * simulate_noise(len(day))
    X_true = pd.DataFrame({"shop": shop, "day": day, "visitors": visitors})
    missing_mask = (day - shop) % 42 < 10
    X_missing = X_true.assign(visitors=X_true.visitors.mask(missing_mask))
    imputer = create_imputer(groups="shop", time="day").fit(X_missing)
    assert compute_error(X_true, X_missing, imputer.transform(X_missing), "visitors") < 0.55
    lower, upper = imputer.transform_interval(X_missing)
    assert (
        0.83 < X_true.visitors.between(lower.visitors, upper.visitors)[missing_mask].mean() < 0.96
    )
    (X_drawn,) = imputer.sample_imputations(X_missing, 1)
    assert compute_error(X_true, X_missing, X_drawn, "visitors") < 0.9


def test_season_without_serial_correlation():
    day = np.arange(140)
    X_true = pd.DataFrame({"day": day, "sales": 8.0 * (day % 7 == 3)})
    X_true["sales"] += np.random.default_rng(0).normal(0, 0.2, 140)
    X_missing = X_true.assign(sales=X_true.sales.mask(day % 10 == 3))
    X_filled = create_imputer(time="day").fit_transform(X_missing)
    np.testing.assert_allclose(X_filled.sales, X_true.sales, atol=1)


def test_weekday_terms_count_the_days_of_each_month():
    months = pd.date_range("1968-01-01", periods=40, freq="MS", tz="Europe/Oslo")
    counts = [np.bincount(pd.date_range(m, periods=m.days_in_month).day_of_week) for m in months]
    expected = counts - np.mean(counts, axis=1, keepdims=True)
    actual = build_weekday_terms(np.array([month.timestamp() for month in months]), 86_400)
    np.testing.assert_allclose(actual, np.c_[expected, expected[:, :5].sum(axis=1)], atol=1e-12)


def test_monthly_totals_follow_their_working_days():
    days = pd.date_range("2001-01-01", "2008-12-31")
    sales = pd.Series((days.day_of_week < 5) * (10 + days.month % 3), days).resample("MS").sum()
    X_true = sales.rename_axis("month").reset_index(name="sales")
    X_true["sales"] += np.random.default_rng(0).normal(size=96)
    X_missing = X_true.assign(sales=X_true.sales.mask(X_true.index % 7 == 3))
    X_filled = create_imputer(time="month").fit_transform(X_missing)
    assert compute_error(X_true, X_missing, X_filled, "sales") < 3  # 10 without working days.


def test_period_is_found_in_a_series_longer_than_the_grid(monkeypatch):
    monkeypatch.setattr(periods, "_MAX_GRID_LENGTH", 200)
    times = np.arange(600.0)
    assert fit_periods(times, 3 * (times % 24 < 9) + 0.5 * simulate_noise(600)) == [24]


def test_outage_cells_of_a_short_series_count_the_process_parameters(monkeypatch):
    rng = np.random.default_rng(0)
    values = 3 * rng.normal(size=12)[np.arange(60) % 12] + rng.normal(size=60)
    X = pd.DataFrame({"day": np.arange(60), "value": values})
    X.loc[30:32, "value"] = np.nan
    imputer = create_imputer(time="day", direction="both")
    actual = imputer.fit(X).transform_std(X)[30:33, 1]
    monkeypatch.setattr(fitting, "_PARAMETER_DOF", 0.0)
    ratios = actual / imputer.fit(X).transform_std(X)[30:33, 1]
    assert ((ratios > 1.04) & (ratios < 1.2)).all()


def test_persistent_errors_raise_the_leverage_of_runs():
    rng = np.random.default_rng(0)
    day = np.arange(731)
    errors = np.convolve(rng.normal(size=len(day)), 0.5 ** np.arange(20), "same")
    X = pd.DataFrame({"day": day, "value": 4 * np.sin(day * 2 * np.pi / 365.2425) + errors})
    model = create_imputer(time="day", direction="both").fit(X).model_._grouped
    (process,) = model.univariate_models.processes.values()
    # At low frequencies, the errors' spectral density is three times their variance.
    assert 1.5 < process.season.run_leverage / process.season.leverage < 4
