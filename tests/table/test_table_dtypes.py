"""Every common dtype is accepted, and its observed values are returned unchanged."""

import io
import pickle
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from mean_imputer import MeanImputer, impute_table
from numpy.testing import assert_array_equal

from skmbm.table import Schema, convert_table

nan = np.nan
LARGE_INTEGER = 2**60

# three observed values and a missing one, then the mean or the most frequent value
FLOATS = [1.5, None, 1.5, 4.5], 2.5
INTEGERS = [1, None, 1, 5], 2
LARGE_INTEGERS = [LARGE_INTEGER + 1, None, LARGE_INTEGER + 1, LARGE_INTEGER + 3], LARGE_INTEGER
BOOLEANS = [True, None, True, False], True
TEXT = ["b", None, "b", "a"], "b"
DECIMALS = [Decimal("1.10"), None, Decimal("1.10"), Decimal("4.10")], Decimal("2.10")
DATES = [date(2020, 1, 1), None, date(2020, 1, 1), date(2020, 1, 5)], date(2020, 1, 2)
TIMES = [time(1), None, time(1), time(2)], time(1)


def make_hourly_case(start):
    values = [None if h is None else start + timedelta(hours=h) for h in (1, None, 1, 4)]
    return values, start + timedelta(hours=2)


DATETIMES = make_hourly_case(datetime(2020, 1, 1))
TZ_DATETIMES = make_hourly_case(datetime(2020, 1, 1, tzinfo=UTC))
DURATIONS = make_hourly_case(timedelta())

PANDAS_CASES = [
    *[(FLOATS, d) for d in ("f8", "f4", "Float64", "Float32", "double[pyarrow]", object)],
    *[(INTEGERS, d) for d in ("Int64", "UInt8", "int32[pyarrow]", object)],
    *[(LARGE_INTEGERS, d) for d in ("Int64", "UInt64", "int64[pyarrow]", object)],
    *[(BOOLEANS, d) for d in ("boolean", "bool[pyarrow]", "category", object)],
    *[(TEXT, d) for d in (None, "string[python]", "string[pyarrow]", "category", object)],
    (TEXT, pd.ArrowDtype(pa.string())),
    (TEXT, pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string()))),
    (TEXT, pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string(), ordered=True))),
    (([7, None, 7, 3], 7), pd.ArrowDtype(pa.dictionary(pa.int32(), pa.int64()))),
    (
        ([LARGE_INTEGER + 1, None, LARGE_INTEGER + 1, 3], LARGE_INTEGER + 1),
        pd.ArrowDtype(pa.dictionary(pa.int32(), pa.int64())),
    ),
    (([b"b", None, b"b", b"a"], b"b"), pd.ArrowDtype(pa.binary())),
    (TIMES, pd.ArrowDtype(pa.time64("us"))),
    (TZ_DATETIMES, pd.ArrowDtype(pa.timestamp("us", "+05:30"))),
    *[(TZ_DATETIMES, f"datetime64[us, {zone}]") for zone in ("+02:00", "-03:30")],
    (TEXT, pd.CategoricalDtype(["c", "b", "a"], ordered=True)),
    (([7, None, 7, 3], 7), "category"),
    (([0.5, None, 0.5, 3.0], 0.5), "category"),
    ((DATETIMES[0], DATETIMES[0][0]), "category"),
    ((TZ_DATETIMES[0], TZ_DATETIMES[0][0]), "category"),
    (
        ([pd.Interval(0, 1), None, pd.Interval(0, 1), pd.Interval(1, 2)], pd.Interval(0, 1)),
        "category",
    ),
    (([pd.Period("2020"), None, pd.Period("2020"), pd.Period("2021")], pd.Period("2020")), None),
    (([(1, 2), None, (1, 2), (3, 4)], (1, 2)), object),
    ((["a", None, "a", 1], "a"), object),
    *[(DECIMALS, d) for d in (object, pd.ArrowDtype(pa.decimal128(5, 2)))],
    *[(DATES, d) for d in (object, "date32[pyarrow]")],
    *[(DATETIMES, d) for d in ("M8[ns]", "M8[s]", "timestamp[us][pyarrow]", object)],
    *[(TZ_DATETIMES, d) for d in ("datetime64[ns, Asia/Tokyo]", "datetime64[s, UTC]", object)],
    (TZ_DATETIMES, pd.ArrowDtype(pa.timestamp("ms", "Asia/Tokyo"))),
    *[(DURATIONS, d) for d in ("m8[ns]", "m8[s]", "duration[us][pyarrow]", object)],
    (TIMES, object),
]
POLARS_CASES = [
    *[(FLOATS, d) for d in (pl.Float64, pl.Float32)],
    (([1.5, nan, 1.5, 4.5], 2.5), pl.Float64),
    *[(INTEGERS, d) for d in (pl.Int64, pl.UInt8)],
    *[(LARGE_INTEGERS, d) for d in (pl.Int64, pl.UInt64)],
    (BOOLEANS, pl.Boolean),
    *[(TEXT, d) for d in (pl.String, pl.Categorical, pl.Enum(["c", "b", "a"]))],
    (DECIMALS, pl.Decimal(5, 2)),
    (DATES, pl.Date),
    *[(DATETIMES, pl.Datetime(unit)) for unit in ("ms", "us", "ns")],
    (TZ_DATETIMES, pl.Datetime("us", "Asia/Tokyo")),
    *[(DURATIONS, pl.Duration(unit)) for unit in ("ms", "ns")],
    (TIMES, pl.Time),
]
CASES = [
    *[
        (pd.DataFrame({"x": pd.Series(v, dtype=d)}), v, fill_value)
        for (v, fill_value), d in PANDAS_CASES
    ],
    *[
        (pl.DataFrame({"x": pl.Series(v, dtype=d)}), v, fill_value)
        for (v, fill_value), d in POLARS_CASES
    ],
]
parametrize_dtypes = pytest.mark.parametrize(
    ("frame", "values", "fill_value"),
    CASES,
    ids=[f"{type(f).__module__[:6]}-{f['x'].dtype}-{type(v[0]).__name__}" for f, v, _ in CASES],
)


def to_value_list(table):
    return table[:, 0].tolist() if isinstance(table, np.ndarray) else table["x"].to_list()


@parametrize_dtypes
def test_missing_values_are_imputed_in_the_same_dtype(frame, values, fill_value):
    repr_before = repr(frame)
    result = impute_table(frame, keep_dtypes=True)
    assert to_value_list(result) == [values[0], fill_value, *values[2:]]
    assert result["x"].dtype == frame["x"].dtype
    assert repr(frame) == repr_before


@parametrize_dtypes
def test_observed_values_are_unchanged_with_default_dtypes(frame, values, fill_value):
    result = to_value_list(impute_table(frame))
    assert result[:1] + result[2:] == values[:1] + values[2:]
    assert Schema.learn(frame).get_missing_mask(frame).ravel().tolist() == [
        False,
        True,
        False,
        False,
    ]


@parametrize_dtypes
def test_a_long_column_is_read_like_a_short_one(frame, values, fill_value):
    row_indices = np.arange(600) % 4
    long_frame = frame.iloc[row_indices] if isinstance(frame, pd.DataFrame) else frame[row_indices]
    schema = Schema.learn(frame)
    assert Schema.learn(long_frame).columns == schema.columns
    assert_array_equal(schema.encode(long_frame), schema.encode(frame)[row_indices])


@parametrize_dtypes
def test_any_column_can_be_declared_categorical(frame, values, fill_value):
    result = impute_table(frame, categorical_features=["x"])
    assert to_value_list(result) == [values[0], values[0], *values[2:]]
    assert result["x"].dtype == frame["x"].dtype


@parametrize_dtypes
@pytest.mark.parametrize("categorical_features", [None, "all"])
def test_new_rows_have_the_training_dtype(frame, values, fill_value, categorical_features):
    schema = pickle.loads(
        pickle.dumps(Schema.learn(frame, categorical_features=categorical_features))
    )
    encoded = schema.encode(frame)[[3, 0]]
    built = schema.build_table(encoded)
    assert built["x"].dtype == frame["x"].dtype
    assert_array_equal(schema.encode(built), encoded)


@parametrize_dtypes
def test_completed_and_built_tables_can_contain_missing_values(frame, values, fill_value):
    schema = Schema.learn(frame)
    encoded = schema.encode(frame)
    for result in (
        schema.build_table(encoded),
        schema.complete(frame, encoded.copy(), keep_dtypes=True),
    ):
        assert result["x"].dtype == frame["x"].dtype
        assert_array_equal(schema.encode(result), encoded)
    all_missing = schema.build_table(np.full((2, 1), nan))
    assert all_missing["x"].dtype == frame["x"].dtype
    assert schema.get_missing_mask(all_missing).all()


@parametrize_dtypes
def test_a_pickled_schema_references_no_data_frame_library(frame, values, fill_value):
    if not isinstance(fill_value, pd.Interval | pd.Period):  # `serialize_scalar` handles those
        modules = set()

        class Spy(pickle.Unpickler):
            def find_class(self, module, name):
                modules.add(module.split(".")[0])
                return super().find_class(module, name)

        Spy(io.BytesIO(pickle.dumps(Schema.learn(frame)))).load()
        assert modules <= {"skmbm", "datetime", "decimal"}


@parametrize_dtypes
@pytest.mark.parametrize("library", ["numpy", "pandas", "polars"])
def test_encoding_is_invariant_to_the_library(frame, values, fill_value, library):
    converted = convert_table(frame, library)
    if library == "polars" and isinstance(values[-1], pd.Interval | pd.Period | tuple):
        assert converted["x"].dtype in (pl.String, pl.Categorical)
    elif library == "polars" and values[-1] == 1:
        assert to_value_list(converted) == ["a", None, "a", "1"]
    else:
        schema = Schema.learn(frame)
        assert_array_equal(schema.encode(converted), schema.encode(frame))
        filled = np.nan_to_num(schema.encode(frame), nan=schema.encode(frame)[0, 0])
        assert_array_equal(schema.encode(schema.complete(converted, filled.copy())), filled)


ALL_MISSING_TABLES = [
    *[
        pd.DataFrame({"x": pd.Series([None], dtype=d)})
        for d in (float, object, "Int8", "boolean", "string", "category", "M8[ns]", "null[pyarrow]")
    ],
    *[
        pl.DataFrame({"x": pl.Series([None], dtype=d)})
        for d in (
            pl.Null,
            pl.Float64,
            pl.Boolean,
            pl.String,
            pl.Categorical,
            pl.Date,
            pl.Enum(["z"]),
        )
    ],
    np.array([[nan]]),
    np.array([[None]]),
]


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("case", [FLOATS, BOOLEANS, TEXT, DATETIMES, TZ_DATETIMES, DURATIONS])
@pytest.mark.parametrize("keep_dtypes", [False, True])
def test_a_query_column_with_nothing_observed_may_have_any_dtype(case, keep_dtypes):
    values, fill_value = case
    imputer = MeanImputer().fit(pd.DataFrame({"x": values}))
    for all_missing_table in ALL_MISSING_TABLES:
        (result,) = to_value_list(imputer.complete(all_missing_table, keep_dtypes))
        is_rounded = (
            keep_dtypes
            and case is FLOATS
            and "Int8" in str(getattr(all_missing_table, "dtypes", ""))
        )
        if case is DATETIMES and "Date]" in str(getattr(all_missing_table, "dtypes", "")):
            assert result == fill_value.date()
        else:
            assert result == (round(fill_value) if is_rounded else fill_value), all_missing_table
            assert isinstance(result, bool) == (case is BOOLEANS), all_missing_table


@pytest.mark.parametrize("keep_dtypes", [False, True])
def test_only_numeric_empty_columns_are_imputed_with_zero(keep_dtypes):
    for all_missing_table in ALL_MISSING_TABLES:
        schema = Schema.learn(all_missing_table)
        assert (schema.columns[0].is_empty, schema.n_labels.tolist()) == (True, [0])
        result = impute_table(all_missing_table, keep_dtypes=keep_dtypes)
        if isinstance(all_missing_table, np.ndarray) or str(all_missing_table["x"].dtype) in (
            "float64",
            "Float64",
            "Int8",
        ):
            assert to_value_list(result) == [0]
        else:
            assert schema.get_missing_mask(result).all()
            assert result["x"].dtype == all_missing_table["x"].dtype
        zero = np.zeros((1, 1))
        assert schema.get_missing_mask(schema.build_table(zero)).all()
        assert schema.get_missing_mask(
            schema.complete(all_missing_table, zero, fill_empty_columns=False)
        ).all()
        assert schema.get_missing_mask(
            impute_table(all_missing_table, categorical_features="all")
        ).all()


@parametrize_dtypes
def test_an_empty_training_column_preserves_query_values(frame, values, fill_value):
    result = impute_table(pd.DataFrame({"x": [nan]}), frame, keep_dtypes=True)
    is_number = isinstance(fill_value, int | float | Decimal) and not isinstance(fill_value, bool)
    assert Schema.learn(result).get_missing_mask(result).sum() == (not is_number)
    assert to_value_list(result)[2:] == values[2:]


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame])
def test_integer_columns_become_floats_unless_too_large(create_frame):
    frame = create_frame(
        {"small": [1, 2], "huge": [LARGE_INTEGER + 1, 2], "label": [1, 2], "real": [0.5, nan]}
    )
    result = impute_table(frame, categorical_features=["label"])
    assert [str(d).lower() for d in result.dtypes] == ["float64", "int64", "int64", "float64"]
    assert impute_table(frame)["huge"].to_list() == [LARGE_INTEGER + 1, 2]
    assert MeanImputer().fit_transform(frame)[0].tolist() == [1, LARGE_INTEGER + 1, 1, 0.5]


@pytest.mark.parametrize(
    ("series", "fill_value", "expected"),
    [
        (pl.Series([1, None], dtype=pl.UInt8), -3.0, 0),
        (pl.Series([1, None], dtype=pl.Int8), 300.2, 300),
        (pl.Series([1, None], dtype=pl.Int64), 2.0**70, 2**70),
        (pl.Series([1.0, None], dtype=pl.Float32), 1e300, float(np.finfo("f4").max)),
        (pl.Series([Decimal(1), None], dtype=pl.Decimal(3, 2)), 10.2, Decimal("10.20")),
        (pl.Series([Decimal(1), None], dtype=pl.Decimal(3, 2)), 1 / 3, Decimal("0.33")),
        (
            pl.Series(DATETIMES[0][:2], dtype=pl.Datetime("ns")),
            1e11,
            datetime(5138, 11, 16, 9, 46, 40),
        ),
    ],
)
def test_imputed_values_are_rounded_or_widen_the_dtype(series, fill_value, expected):
    frame = series.to_frame("x")
    result = Schema.learn(frame).complete(frame, np.full((2, 1), fill_value), keep_dtypes=True)
    assert to_value_list(result)[1] == expected


def test_128_bit_integers_are_kept():
    frame = pl.DataFrame({"x": pl.Series([2**100 + 1, None], dtype=pl.Int128)})
    assert to_value_list(impute_table(frame)) == [2**100 + 1, 2**100]


def test_nanoseconds_are_kept():
    frame = pd.DataFrame({"x": np.array([10**18 + 1, "NaT", 10**18 + 3], "M8[ns]")})
    for table in (frame, pl.DataFrame({"x": frame["x"].to_numpy()})):
        assert impute_table(table)["x"].to_numpy().view("i8")[[0, 2]].tolist() == [
            10**18 + 1,
            10**18 + 3,
        ]
        assert MeanImputer().fit_transform(table)[0, 0] == np.datetime64(10**18 + 1, "ns")


@pytest.mark.parametrize("columns", [[3, 1], ["a", 1], [("a", 1), ("a", 2)]])
@pytest.mark.parametrize("other_column", [[1.0, 2.0, 3.0], ["a", None, "a"]])
def test_pandas_index_and_names_are_kept(columns, other_column):
    frame = pd.DataFrame({0: [1.0, nan, 3.0], 1: other_column}).set_axis(columns, axis=1)
    frame.index = pd.Index([5, 2, 5], name="id")
    result = impute_table(frame)
    assert result.index.identical(frame.index)
    assert result.columns.identical(frame.columns)
    assert result.iloc[:, 0].tolist() == [1, 2, 3]
    result.index.name = "changed"
    result.iloc[0, 1] = result.iloc[2, 1]
    assert frame.index.name == "id"
    assert frame.iloc[0, 1] == other_column[0]


def set_read_only(array):
    array.flags.writeable = False
    return array


INCOMPLETE_ROWS = [[1.0, 4.0], [nan, 6.0], [3.0, nan]]


@pytest.mark.parametrize(
    ("X", "dtype"),
    [
        (np.array(INCOMPLETE_ROWS), "f8"),
        (np.array(INCOMPLETE_ROWS, "f4"), "f4"),
        (np.array(INCOMPLETE_ROWS, ">f8"), ">f8"),
        (np.array(INCOMPLETE_ROWS, np.longdouble), np.longdouble),
        (np.array(INCOMPLETE_ROWS, object), "f8"),
        (np.asfortranarray(INCOMPLETE_ROWS), "f8"),
        (set_read_only(np.array(INCOMPLETE_ROWS)), "f8"),
        (np.ma.masked_equal(np.nan_to_num(INCOMPLETE_ROWS), 0), "f8"),
        (np.ma.masked_equal(np.nan_to_num(INCOMPLETE_ROWS).astype(int), 0), "f8"),
        (INCOMPLETE_ROWS, "f8"),
        ([[1, 4], [None, 6], [3, pd.NA]], "f8"),
        (pa.table({"a": [1, None, 3], "b": [4, 6, None]}), "f8"),
    ],
)
def test_arrays_of_numbers(X, dtype):
    repr_before = repr(X)
    imputer = MeanImputer().fit(X)
    matrix = imputer.schema_.encode(X)
    assert_array_equal(matrix, INCOMPLETE_ROWS)
    assert (matrix.dtype, matrix.flags.c_contiguous, matrix.flags.writeable) == ("f8", True, True)
    matrix[:] = 0
    result = imputer.transform(X)
    assert type(result) is np.ndarray
    assert result.tolist() == [[1, 4], [2, 6], [3, 5]]
    assert result.dtype == dtype
    assert repr(X) == repr_before


@pytest.mark.parametrize(
    ("X", "expected"),
    [
        ([[1.0, "a"], [nan, "a"], [2.0, None]], [[1, "a"], [1.5, "a"], [2, "a"]]),
        (
            [[LARGE_INTEGER + 1, 0.5], [LARGE_INTEGER + 3, nan]],
            [[LARGE_INTEGER + 1, 0.5], [LARGE_INTEGER + 3, 0.5]],
        ),
        ([[10**30 + 1], [10**30 + 1]], [[10**30 + 1], [10**30 + 1]]),
        (np.array([[LARGE_INTEGER + 1, 1]]), [[LARGE_INTEGER + 1, 1]]),
        (np.array([["long"], [nan], ["long"]]), [["long"]] * 3),
        (np.ma.masked_equal([["a"], ["x"]], "x"), [["a"], ["a"]]),
        (np.ma.array([[True], [False]], mask=[[0], [1]]), [[True], [True]]),
        (np.array([["2020-01-01"], ["NaT"]], "M8[D]"), [[date(2020, 1, 1)]] * 2),
    ],
)
def test_other_arrays(X, expected):
    assert impute_table(X).tolist() == expected


def test_an_imputed_string_longer_than_the_dtype_is_not_truncated():
    result = impute_table(np.array([["longer"]]), np.array([["?"], ["a"]]), missing_values="?")
    assert result.tolist() == [["longer"], ["a"]]


def test_integer_arrays_keep_their_dtype_on_request():
    X = np.array([[1, 7], [-9, 7], [5, -9], [1, 3]], "i2")
    assert impute_table(X, missing_values=-9)[1, 0] == pytest.approx(7 / 3)
    result = impute_table(X, missing_values=-9, keep_dtypes=True)
    assert (result.dtype, result.T.tolist()) == ("i2", [[1, 2, 5, 1], [7, 7, 6, 3]])
    result = impute_table(X, missing_values=-9, categorical_features="all")
    assert (result.dtype, result.T.tolist()) == ("i2", [[1, 1, 5, 1], [7, 7, 7, 3]])
