"""Rules within series, and circular columns."""

import pickle

import numpy as np
import pandas as pd
import pytest
from grouped_tables import add_missing_values, create_imputer, make_visits

from skmbm import GibbsImputer


def collect_tables(imputer, X):
    return [imputer.transform(X), *imputer.transform_interval(X), *imputer.sample_imputations(X, 1)]


@pytest.mark.parametrize("sign", [1, -1])
def test_meter_never_runs_backwards(sign):
    rng = np.random.default_rng(0)
    patient, day = np.divmod(np.arange(300), 100)
    X = pd.DataFrame({"patient": patient, "day": day})
    X = add_missing_values(X.assign(meter=sign * rng.exponential(size=(3, 100)).cumsum(1).ravel()))
    imputer = create_imputer(groups="patient", time="day").fit(X)
    assert (
        repr(imputer.rules_) == f"[meter never {'falls' if sign > 0 else 'rises'} within a series]"
    )
    X_filled, lower, upper, X_drawn = collect_tables(pickle.loads(pickle.dumps(imputer)), X)
    assert not (sign * X_drawn.groupby("patient").meter.diff() < 0).any()
    for table in X_filled, lower, upper, X_drawn:
        assert not (sign * (table.meter - X.groupby("patient").meter.ffill()) < 0).any()
        assert not (sign * (table.meter - X.groupby("patient").meter.bfill()) > 0).any()
        assert table.meter[X.meter.notna()].equals(X.meter.dropna())


def test_age_follows_the_calendar():
    patient, wave = np.divmod(np.arange(200), 5)
    age = np.random.default_rng(0).integers(20, 70, 40)[patient] + wave
    day = pd.date_range("2010-01-01", periods=5, freq="YS")[wave]
    X = add_missing_values(pd.DataFrame({"patient": patient, "day": day, "age": age * 1.0}))
    X.loc[patient == 0, "age"] = np.nan
    imputer = create_imputer(groups="patient", time="day").fit(X)
    tables = collect_tables(imputer, X)
    for table in tables:
        np.testing.assert_array_equal(table.age[5:], age[5:])
    np.testing.assert_array_equal(np.diff(tables[-1].age[:5]), 1)
    assert not imputer.transform_std(X)[5:, 2].any()
    assert not create_imputer(groups="patient", time="day", rules=None).fit(X).rules_


def test_closed_hours_are_zero_unless_adjacent_days_contradict():
    hour = np.arange(24 * 20)
    is_open = (hour % 24 >= 8) & (hour % 24 < 20)
    visitors = is_open * np.random.default_rng(0).gamma(9, size=len(hour))
    X = add_missing_values(pd.DataFrame({"day": hour, "visitors": visitors}))
    imputer = create_imputer(time="day").fit(X)
    for table in collect_tables(imputer, X):
        assert not table.visitors[~is_open].any()
    X_always_open = X.assign(visitors=X.visitors + 5)
    assert imputer.transform(X_always_open).visitors.min() > 1


def test_each_shop_has_its_own_closed_hours():
    rng = np.random.default_rng(0)
    patient, hour = np.divmod(np.arange(3 * 24 * 15), 24 * 15)
    is_open = (hour % 24 >= 6 + 2 * patient) & (hour % 24 < 16 + 2 * patient)
    X = pd.DataFrame({"patient": patient, "day": hour})
    X_closed = add_missing_values(X.assign(visitors=is_open * rng.gamma(9, size=len(hour))))
    imputer = create_imputer(groups="patient", time="day").fit(X_closed)
    for table in collect_tables(imputer, X_closed):
        assert not table.visitors[~is_open].any()
    X_sparse = X.assign(visitors=rng.poisson(0.1 + 3 * is_open).astype(float))
    assert not imputer.fit(add_missing_values(X_sparse)).rules_


def test_determined_cells_of_the_history_do_not_affect_later_rows():
    X = make_visits(12, 12)[["patient", "day", "level"]]
    X = add_missing_values(X.assign(age=X.day + 2.0 * (X.index // 12)), 0.3)
    is_new = X.day > 9
    imputer = create_imputer(groups="patient", time="day").fit(X[~is_new])
    assert imputer.rules_
    pd.testing.assert_frame_equal(imputer.transform(X)[is_new], imputer.transform(X[is_new]))


def test_age_in_a_row_rule_does_not_leak_through_the_training_rows():
    X = make_visits(30, 6)[["patient", "day", "level"]]
    X["age"] = X.day + 2.0 * (X.index // 6)
    X["months"] = 12 * X.age
    X.loc[:4, ["age", "months"]] = np.nan
    imputer = create_imputer(groups="patient", time="day").fit(X[X.day < 4])
    assert "constant rate" in repr(imputer.rules_)
    np.testing.assert_array_equal(imputer.transform(X).age[4], imputer.transform(X[:5]).age[4])


def test_no_series_rule_is_found_in_a_trend_with_noise():
    X = make_visits()
    X = add_missing_values(X.assign(level=X.level + 0.3 * X.day))
    assert not create_imputer(groups="patient", time="day").fit(X).rules_


def compute_angle_error(X_filled, X_missing, angles):
    return np.abs((X_filled.angle - angles + 180) % 360 - 180)[X_missing.angle.isna()].mean()


def test_rotating_angle_is_interpolated_across_its_end():
    angles = np.random.default_rng(0).normal(8, 5, 2000).cumsum() % 360
    X = add_missing_values(pd.DataFrame({"day": np.arange(2000), "angle": angles}))
    imputer = create_imputer(time="day", periodic={"angle": 360}).fit(X)
    X_filled = imputer.transform(X)
    assert compute_angle_error(X_filled, X, angles) < 5
    assert X_filled.angle.between(0, 360).all()
    assert X_filled.angle[X.angle.notna()].equals(X.angle.dropna())
    assert compute_angle_error(imputer.sample_imputations(X, 1)[0], X, angles) < 8
    lower, upper = imputer.transform_interval(X)
    is_covered = (angles - lower.angle) % 360 <= (upper.angle - lower.angle) % 360
    assert 0.84 < is_covered[X.angle.isna()].mean() < 0.96


def test_angle_is_an_input_and_a_target_without_time():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    angles = (30 * x + rng.normal(0, 3, 300)) % 360
    X = add_missing_values(pd.DataFrame({"x": x, "angle": angles}), complete_columns=["x"])
    imputer = create_imputer(periodic={"angle": 360}).fit(X)
    for table in imputer.transform(X), *imputer.sample_imputations(X, 1):
        assert compute_angle_error(table, X, angles) < 5
        assert table.angle.between(0, 360).all()
    assert imputer.model_.sample(50).angle.between(0, 360).all()
    X_filled = imputer.transform(pd.DataFrame({"x": np.nan, "angle": [359.0, 1, 721]}))
    np.testing.assert_allclose(X_filled.x, 0, atol=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"periodic": ["level"]}, "must be a dict"),
        ({"periodic": {"wind": 360}}, "In periodic: There is no column"),
        ({"periodic": {"level": 0}}, r"periodic\['level'\] must be"),
        ({"periodic": {"state": 3}}, "must hold modelled numbers"),
        ({"periodic": {"day": 7}, "time": "day"}, "both name column 'day'"),
        ({"periodic": {"day": 7}, "min_value": {"day": 0}}, "cannot bound periodic"),
        ({"periodic": {"day": 7}, "censored": {"level": (0, 1)}}, "cannot be combined"),
    ],
)
def test_invalid_periodic_raises(options, message):
    with pytest.raises(ValueError, match=message):
        GibbsImputer(**options).fit(make_visits(2))
