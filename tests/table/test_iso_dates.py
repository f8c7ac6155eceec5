import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from skmbm import GibbsImputer
from skmbm.table import Schema


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("2021-03-01", "2021-03-05", "2021-03-03"),
        ("2021-01", "2021-05", "2021-03"),
        ("2021-03-01 00:00:00", "2021-03-05 00:00:00", "2021-03-03 00:00:00"),
        ("2021-03-01T10:00", "2021-03-01T10:04", "2021-03-01T10:02"),
        ("2021-03-01T23:00:00Z", "2021-03-02T03:00:02Z", "2021-03-02T01:00:01Z"),
        ("2021-03-01 10:00:00 UTC", "2021-03-01 12:00:00 UTC", "2021-03-01 11:00:00 UTC"),
        ("2021-03-01 10:00:00 -0530", "2021-03-01 12:00:00 -0530", "2021-03-01 11:00:00 -0530"),
        ("2021-03-01T10:00+02:00", "2021-03-01T11:00+01:00", "2021-03-01T11:00+02:00"),
        ("2021-03-01 10:00:00", "2021-03-01 10:00:00.500", "2021-03-01 10:00:00.250"),
        ("20210301T100000", "20210301T120000", "20210301T110000"),
    ],
)
def test_midpoint_is_filled_in_the_same_spelling(library, first, last, expected):
    table = library.DataFrame({"time": [first, None, last]})
    schema = Schema.learn(table)
    filled = np.full((3, 1), np.nanmean(schema.encode(table)))
    assert list(schema.complete(table, filled)["time"]) == [first, expected, last]
    assert list(schema.build_table(filled[:1])["time"]) == [expected]
    empty = library.DataFrame({"time": [np.nan]})
    assert list(schema.complete(empty, filled[:1])["time"]) == [expected]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"time": "day"}, {"min_value": {"day": "2020-01-10"}}])
def test_text_gives_the_result_of_parsed_dates(options):
    rng = np.random.default_rng(0)
    days = rng.permutation(90)
    table = pd.DataFrame({"day": np.datetime64("2020-01-01") + days})
    table["x"] = (days + rng.normal(0, 5, 90)).round(1)
    table = table.mask(rng.random(table.shape) < [0.2 * ("time" not in options), 0.2])
    csv = table.to_csv(index=False)
    text, parsed = (pd.read_csv(io.StringIO(csv), parse_dates=dates) for dates in (None, ["day"]))
    text_imputer, parsed_imputer = (
        GibbsImputer(random_state=0, **options).set_output(transform="pandas").fit(X)
        for X in (text, parsed)
    )
    text_imputer = pickle.loads(pickle.dumps(text_imputer))
    expected = parsed_imputer.transform(parsed)
    assert text_imputer.transform(parsed).equals(expected)
    for actual in text_imputer.transform(text), parsed_imputer.transform(text):
        assert actual.to_csv() == expected.to_csv()
        assert actual.day.dtype == text.day.dtype
    (text_draw,) = text_imputer.sample_imputations(text, 1)
    assert text_draw.to_csv() == parsed_imputer.sample_imputations(parsed, 1)[0].to_csv()


@pytest.mark.parametrize(
    "labels",
    [
        ["01/02/2020", "03/04/2020"],
        ["2009-10", "2010-11"],
        ["2020-01-31", "2020-02-31"],
        ["2020-01-01T10:00", "2020-01-01T11:00Z"],
    ],
)
def test_ambiguous_spelling_stays_a_label_with_a_warning(labels):
    with pytest.warns(UserWarning, match="dates or times that were read as text") as caught:
        schema = Schema.learn(pd.DataFrame({"day": labels * 5}))
    assert schema.columns[0].kind == "label"
    assert caught[0].filename == __file__


def test_declared_column_keeps_its_labels():
    table = pd.DataFrame({"wave": ["2020-01-01", "2021-01-01"]})
    schema = Schema.learn(table, categorical_features=["wave"])
    assert_array_equal(schema.encode(table), [[0], [1]])


def test_query_error_names_the_value_that_is_not_a_date():
    schema = Schema.learn(pd.DataFrame({"day": ["2020-01-01", "2021-01-01"]}))
    with pytest.raises(ValueError, match="text such as 'soon', but held dates"):
        schema.encode(pd.DataFrame({"day": ["2020-01-01", "soon"]}))


def test_warning_names_the_value_that_prevents_parsing():
    table = pd.DataFrame({"day": [f"2020-01-0{day}" for day in range(1, 9)] + ["unknown"]})
    with pytest.warns(UserWarning, match="because of 'unknown'.*missing_values"):
        Schema.learn(table)
    assert Schema.learn(table, missing_values="unknown").columns[0].kind == "date"
