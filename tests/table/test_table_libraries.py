"""Behaviour specific to Arrow, polars and pandas."""

import subprocess
import sys
from datetime import timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dateutil.tz import gettz, tzoffset
from mean_imputer import MeanImputer, impute_table

from skmbm.table import Schema, convert_table, target_to_table, wrap_table
from skmbm.table.dtypes import deserialize_scalar, get_time_zone_name, serialize_scalar

LARGE_INTEGER = 2**60
LEVELS = ["low", "mid", "high"]


def to_arrow_backed_frame(table):
    return pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(table["x"])})


parametrize_arrow_containers = pytest.mark.parametrize(
    "wrap_container", [lambda table: table, to_arrow_backed_frame]
)


@pytest.mark.parametrize("create_table", [pa.table, pa.record_batch])
@pytest.mark.parametrize("keep_dtypes", [False, True])
def test_large_arrow_integers_with_nulls_are_unchanged(create_table, keep_dtypes):
    table = create_table(
        {"x": pa.array([LARGE_INTEGER + 1, None, LARGE_INTEGER + 3]), "y": [0.5, 1, None]}
    )
    assert impute_table(table, keep_dtypes=keep_dtypes)["x"].to_list()[::2] == [
        LARGE_INTEGER + 1,
        LARGE_INTEGER + 3,
    ]
    assert MeanImputer().fit_transform(table)[::2, 0].tolist() == [
        LARGE_INTEGER + 1,
        LARGE_INTEGER + 3,
    ]
    target = Schema.learn(target_to_table(table["x"]), categorical_features="all")
    assert target.columns[0].labels == (LARGE_INTEGER + 1, LARGE_INTEGER + 3)


@parametrize_arrow_containers
def test_an_ordered_dictionary_keeps_its_order(wrap_container):
    ordered = pa.DictionaryArray.from_arrays([2, None, 0, 2, 1], LEVELS, ordered=True)
    table = wrap_container(pa.table({"x": ordered}))
    schema = Schema.learn(table)
    for result in table, impute_table(table), schema.build_table(np.array([[2.0], [1], [0]])):
        (column,) = Schema.learn(result).columns
        assert (column.labels, column.ordered) == (tuple(LEVELS), True)
    assert convert_table(impute_table(table), "polars")["x"].dtype == pl.Enum(LEVELS)


@parametrize_arrow_containers
@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([([0, None, 0], ["a"]), ([0, 1], ["b", "a"])], ["a", "a", "a", "b", "a"]),
        ([([0, 1, 0], [LARGE_INTEGER + 1, None])], [LARGE_INTEGER + 1] * 3),
        ([([0, None, 1, 2], [7, 7, 3])], [7, 7, 7, 3]),
    ],
)
def test_dictionaries_with_nulls_duplicates_or_differing_chunks(wrap_container, chunks, expected):
    column = pa.chunked_array([pa.DictionaryArray.from_arrays(*chunk) for chunk in chunks])
    assert impute_table(wrap_container(pa.table({"x": column})))["x"].to_list() == expected


@parametrize_arrow_containers
@pytest.mark.parametrize("n_repeats", [1, 200])
def test_string_views(wrap_container, n_repeats):
    table = wrap_container(
        pa.table({"x": pa.array(["b", None, "b", "a"] * n_repeats, pa.string_view())})
    )
    assert MeanImputer().fit_transform(table).ravel().tolist() == ["b", "b", "b", "a"] * n_repeats
    assert convert_table(
        Schema.learn(table).build_table(np.array([[0], [np.nan]])), "numpy"
    ).tolist() == [
        ["a"],
        [None],
    ]


@pytest.mark.parametrize("parameters", [{}, {"missing_values": "?"}])
@pytest.mark.parametrize("code_format", ["{:05}", "+47123456{:02}", "9007199254740993{:02}"])
def test_codes_in_a_polars_column_with_many_nulls_stay_text(code_format, parameters):
    codes = [code_format.format(i) for i in range(30)] * 4
    frame = pl.DataFrame({"x": [None] * 100 + codes})
    result = impute_table(frame, **parameters)["x"].to_list()
    assert result[100:] == codes
    assert result[0] in codes


@pytest.mark.parametrize(
    "time_zone", [*(timezone(timedelta(hours=h)) for h in (2, -7, 5.5)), tzoffset(None, 3600)]
)
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_fixed_offset_time_zones(time_zone, library):
    frame = pd.DataFrame({"x": pd.to_datetime(["2020-06-01 12:00", None]).tz_localize(time_zone)})
    schema = Schema.learn(frame)
    first_timestamp = frame.x[0]
    built = convert_table(schema.build_table(schema.encode(frame)[[0, 0]]), library)
    for result in MeanImputer().set_output(transform=library).fit_transform(frame), built:
        assert result["x"].to_list() == [first_timestamp, first_timestamp]
        if library == "pandas" or first_timestamp.utcoffset() != timedelta(hours=5.5):
            assert result["x"][0].utcoffset() == first_timestamp.utcoffset()


def test_a_zone_from_dateutil_keeps_its_name():
    assert get_time_zone_name(gettz("Europe/Oslo")) == "Europe/Oslo"


def test_ordered_intervals_keep_their_order_in_polars():
    frame = pd.DataFrame({"x": pd.cut([1, 7, 20], [0, 5, 10, 50])})
    assert convert_table(frame, "polars")["x"].dtype == pl.Enum(["(0, 5]", "(5, 10]", "(10, 50]"])


@pytest.mark.parametrize(
    "values",
    [[2**70 + 1, 1], [2**200 + 1, 1], [LARGE_INTEGER + 1, 0.5], [Decimal("1e-45"), Decimal(1)]],
)
def test_conversion_to_polars_preserves_numbers(values):
    result = convert_table(pd.DataFrame({"x": pd.Series(values, dtype=object)}), "polars")["x"]
    assert [Decimal(value) for value in result] == [Decimal(value) for value in values]


SCALARS = [
    pd.Interval(0, 1.5, "left"),
    pd.Interval(pd.Timestamp("2020", tz="Asia/Tokyo"), pd.Timestamp("2021", tz="Asia/Tokyo")),
    pd.Period("2020Q3"),
    pd.Timestamp(10**18 + 1),
    pd.Timedelta(1),
    pd.NA,
    pd.NaT,
]


@pytest.mark.parametrize("value", SCALARS)
def test_pandas_scalars_round_trip_through_serialization(value):
    assert repr(deserialize_scalar(serialize_scalar(value))) == repr(value)
    assert serialize_scalar("text") is None


def test_a_schema_works_without_its_training_library(tmp_path):
    values = {"a": [1.5, 2.0], "b": ["x", "y"]}
    frames = pd.DataFrame(values).astype({"b": "category"}), pl.DataFrame(values)
    serialized = serialize_scalar(pd.Period("2020Q3"))
    pd.to_pickle([*map(Schema.learn, frames)], tmp_path / "schemas")
    script = f"""
import pickle, sys
class ImportBlocker:
    def find_spec(self, name, *args):
        if name in ("pandas", "polars", "pyarrow"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, ImportBlocker())
from skmbm.table.dtypes import deserialize_scalar
assert deserialize_scalar({serialized!r}) == "2020Q3"
for schema in pickle.load(open(sys.argv[1], "rb")):
    assert schema.build_table(schema.encode([[2.5, "y"]])).tolist() == [[2.5, "y"]]
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "schemas"], check=True)


def test_empty_frame_keeps_its_index():
    table = pd.DataFrame({"label": ["a", "b"]}, pd.Index(["x", "y"], name="key"))
    empty = wrap_table(table[:0], allow_no_rows=True)
    completed = Schema.learn(table).complete(empty, np.empty((0, 1)))
    pd.testing.assert_index_equal(completed.index, table.index[:0])


def test_polars_int128_is_kept_in_new_rows_and_empty_columns():
    table = pl.DataFrame({"count": pl.Series([1, 5, None], dtype=pl.Int128)})
    schema = Schema.learn(table)
    expected = pl.DataFrame({"count": pl.Series([3], dtype=pl.Int128)})
    for actual in (
        schema.build_table(np.array([[3.0]])),
        schema.complete(table[2:], np.array([[3.0]]), keep_dtypes=True),
    ):
        assert (actual.dtypes, actual.rows()) == (expected.dtypes, expected.rows())
