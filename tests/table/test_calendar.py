"""Calendar features of date columns."""

import numpy as np
import pandas as pd
import pytest

from skmbm.table import Column
from skmbm.table.calendar import CalendarEncoder


def encode_dates(dates, kind):
    unit = pd.Timedelta(1, "D" if kind == "date" else "s")
    return ((dates - pd.Timestamp(0)) / unit).to_numpy()[:, None], [Column("when", kind)]


@pytest.mark.parametrize(
    ("frequency", "count", "kind", "expected"),
    [
        ("D", 10, "date", ()),
        ("D", 100, "date", ("weekday",)),
        ("B", 600, "date", ("weekday", "season")),
        ("W", 200, "date", ("season",)),
        ("MS", 60, "date", ("season",)),
        ("YS", 30, "date", ()),
        ("h", 30, "datetime", ()),
        ("30min", 2000, "datetime", ("weekday", "hour")),
    ],
)
def test_cycles_depend_on_span_and_spacing(frequency, count, kind, expected):
    X, columns = encode_dates(pd.date_range("2021-03-01", periods=count, freq=frequency), kind)
    assert CalendarEncoder.fit(X, columns).cycles == expected


def test_features_match_pandas():
    dates = pd.date_range("1968-06-01", periods=4000, freq="7h")
    X, columns = encode_dates(dates, "datetime")
    encoder = CalendarEncoder.fit(X, columns)
    weekday, hour_cosine, hour_sine, season_cosine, _ = encoder.transform(X).T
    labels = np.array(encoder.build_columns(columns)[0].labels)
    np.testing.assert_array_equal(labels[weekday.astype(int)], dates.day_name())
    expected = np.exp(2j * np.pi * dates.hour / 24)
    np.testing.assert_allclose(hour_cosine + 1j * hour_sine, expected, atol=1e-5)
    np.testing.assert_allclose(season_cosine, np.cos(dates.day_of_year / 58.1), atol=0.04)
    assert encoder.source_columns.tolist() == [0] * 5
    assert np.isnan(encoder.transform(np.array([[np.nan]]))).all()


def test_table_without_dates_has_no_features():
    X = np.arange(1000.0)[:, None]
    encoder = CalendarEncoder.fit(X, [Column("x")])
    assert encoder.transform(X).shape == (1000, 0)
    assert encoder.source_columns.shape == (0,)
