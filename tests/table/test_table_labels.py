import pickle
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from mean_imputer import MeanImputer, impute_table
from numpy.testing import assert_array_equal

from skmbm.table import Schema, target_to_table

nan = np.nan
parametrize_libraries = pytest.mark.parametrize("create_container", [pd.DataFrame, pl.DataFrame])


def infer_column(values, **options):
    return Schema.learn(target_to_table(values), **options).columns[0]


def test_labels_are_the_observed_values_sorted_or_in_declared_order():
    levels = ["low", "unused", "mid", "high"]
    values = ["mid", "high", "low"]
    assert infer_column(pd.Series(pd.Categorical(values, levels))).labels == ("high", "low", "mid")
    for series in (
        pd.Series(pd.Categorical(values, levels, True)),
        pl.Series(values, dtype=pl.Enum(levels)),
    ):
        column = infer_column(series)
        assert (column.labels, column.ordered) == (("low", "mid", "high"), True)


def test_labels_are_matched_by_value():
    schema = Schema.learn(pd.DataFrame({"x": pd.Categorical([3, 1, 2], [2, 3, 1])}))
    for query in (
        pd.DataFrame({"x": pd.Categorical([3, 1, 9], [9, 3, 1])}),
        pd.DataFrame({"x": [3.0, 1.0, 9.5]}),
        pl.DataFrame({"x": pl.Series([3, 1, 9], dtype=pl.UInt8)}),
        np.array([[3.0], [1.0], [9.0]]),
    ):
        assert_array_equal(schema.encode(query), [[2], [0], [nan]])
        assert not schema.get_missing_mask(query).any()


@parametrize_libraries
def test_an_unseen_label_is_kept(create_container):
    assert impute_table(create_container({"x": ["a"]}), create_container({"x": ["new", None]}))[
        "x"
    ].to_list() == ["new", "a"]


def test_numeric_labels_in_a_float_array():
    X = np.array([[10.0, 1.0], [30.0, 2.0], [30.0, nan]])
    query = np.array([[nan, nan], [20.0, 0.0]])
    assert impute_table(X, query, categorical_features=[0]).tolist() == [[30, 1.5], [20, 0]]


def test_an_imputed_label_is_inserted_in_category_order():
    levels = ["low", "mid", "high"]
    train = pd.DataFrame({"x": pd.Categorical(["low", "mid", "mid", "high"], levels, True)})
    query = pd.DataFrame({"x": pd.Categorical(["high", None], ["low", "high"], True)})
    assert impute_table(train, query)["x"].dtype == train["x"].dtype
    query = pl.DataFrame({"x": pl.Series(["high", None], dtype=pl.Enum(["low", "high"]))})
    result = impute_table(train, query)["x"]
    assert (result.dtype, result.to_list()) == (pl.Enum(levels), ["high", "mid"])


def test_a_column_widens_for_a_label_that_its_dtype_cannot_hold():
    train = pl.DataFrame({"x": [0.5, 0.5, 2.0]})
    for query in (pl.DataFrame({"x": [2, None]}), pd.DataFrame({"x": pd.array([2, None])})):
        assert impute_table(train, query, categorical_features="all")["x"].to_list() == [2, 0.5]


@pytest.mark.parametrize(
    "categorical_features", [["b"], [1], [-1], np.array([1]), [False, True], pd.Index(["b"])]
)
def test_ways_to_declare_categorical_features(categorical_features):
    frame = pd.DataFrame({"a": [1, 2], "b": [1, 2]})
    assert Schema.learn(frame, categorical_features=categorical_features).n_labels.tolist() == [
        0,
        2,
    ]


def test_a_column_name_takes_precedence_over_an_index():
    schema = Schema.learn(pd.DataFrame([[1, 2, 3]], columns=[2, "b", 0]))
    assert [schema.get_column_index(c) for c in (2, "b", 0, 1, np.int64(2))] == [0, 1, 2, 1, 0]
    for invalid_column in ("c", 3, True, ["b"]):
        with pytest.raises(ValueError, match="There is no column"):
            schema.get_column_index(invalid_column)


NAMES = [f"person {i}" for i in range(40)]


@pytest.mark.parametrize(
    "create_container",
    [
        pd.Series,
        pl.Series,
        lambda values: pd.Series(values, dtype="category"),
        lambda values: pl.Series(values, dtype=pl.Categorical),
    ],
)
def test_a_missing_identifier_is_not_imputed(create_container):
    frame = target_to_table(create_container([*NAMES, "person 9", "person 9", None]))
    imputer = MeanImputer().fit(frame)
    schema = imputer.schema_
    assert (schema.columns[0].is_identifier, schema.columns[0].labels) == (True, ("person 9", None))
    assert imputer.transform(frame).ravel().tolist() == [*NAMES, "person 9", "person 9", None]
    for code in 0.0, 1.0:
        assert schema.get_missing_mask(schema.complete(frame, np.full((43, 1), code))).sum() == 1
        assert schema.get_missing_mask(schema.build_table(np.full((2, 1), code))).all()
    assert b"person 17" not in pickle.dumps(imputer)
    assert "mostly unique" in schema.notes[0]


@parametrize_libraries
def test_frequent_labels_of_an_identifier_are_encoded_and_imputed(create_container):
    schema = Schema.learn(
        create_container({"x": [*NAMES, "person 3", *["retired", "student"] * 12]})
    )
    assert schema.columns[0].labels == ("retired", "student", "person 3", None)
    query = create_container({"x": ["student", "person 3", "person 4", "a stranger", None]})
    assert_array_equal(schema.encode(query).ravel(), [1, 2, 3, 3, nan])
    imputed_values = [
        schema.complete(query, np.full((5, 1), code))["x"].to_list()[4] for code in range(4)
    ]
    assert imputed_values[:2] == ["retired", "student"]
    assert pd.isna(imputed_values[2:]).all()


def test_identifier_detection():
    assert not infer_column(["a", "b", "c"]).is_identifier
    assert not infer_column(NAMES * 3).is_identifier
    assert not infer_column(pd.Series(pd.Categorical(NAMES, ordered=True))).is_identifier
    assert infer_column(NAMES, categorical_features=[0]).public_labels == tuple(sorted(NAMES))
    emails = [f"user{i}@example.org" for i in range(4)]
    for values in NAMES * 2, NAMES[:8], NAMES + ["none"] * 120, emails * 5:
        assert set(infer_column(values).public_labels) <= {"none"}


@parametrize_libraries
def test_whitespace_variants_are_one_label(create_container):
    frame = create_container({"x": ["M", "M", "M ", "F", "e\u0301", "é"]})
    schema = Schema.learn(frame)
    assert len(schema.columns[0].labels) == 3
    assert "differ only in padding" in schema.notes[0]
    assert schema.encode(
        create_container({"x": ["M", "M ", "\u00a0M", " F"]})
    ).ravel().tolist() == [1, 1, 1, 0]
    assert impute_table(frame, create_container({"x": [" F", None]}))["x"].to_list() == [" F", "M"]


def test_case_variants_emit_a_warning():
    with pytest.warns(UserWarning, match="'gene'.*'AA' and 'Aa' differ only in case"):
        schema = Schema.learn(pd.DataFrame({"gene": ["AA", "Aa", "B"]}))
    with pytest.warns(UserWarning, match="'gene'.*'b' differs only in case.*read as 'B'"):
        assert schema.encode(pd.DataFrame({"gene": ["b"]})).tolist() == [[2]]
    with pytest.warns(UserWarning, match="'gene'.*'aa' differs only in case.*unknown"):
        assert np.isnan(schema.encode(pd.DataFrame({"gene": ["aa"]})))


@parametrize_libraries
def test_several_markers_and_markers_by_column(create_container):
    frame = create_container(
        {"a": [1, -7, -8, 3], "b": [-7.0, 1, 1, 1], "c": ["x", "Don't know", "-7", "x"]}
    )
    list_result = impute_table(frame, missing_values=[-7, -8, "Don't know", None])
    assert np.asarray(list_result).T.tolist() == [[1, 2, 2, 3], [1] * 4, ["x"] * 4]
    for table in frame, frame[["a", "b"]]:
        dict_result = impute_table(table, missing_values={"a": {-7, -8}})
        assert np.asarray(dict_result).T.tolist()[:2] == [[1, 2, 2, 3], [-7, 1, 1, 1]]


def test_a_date_can_mark_missing_values():
    frame = pd.DataFrame({"x": pd.to_datetime(["2020-01-01", "1900-01-01"])})
    assert impute_table(frame, missing_values=date(1900, 1, 1)).x.nunique() == 1


@parametrize_libraries
@pytest.mark.parametrize("keep_dtypes", [False, True])
def test_an_unimputed_marker_becomes_a_native_null(create_container, keep_dtypes):
    frame = create_container({"a": [1, -7], "b": [0.5, -7], "c": ["x", "-7"]})
    for table in frame, frame[["a", "b"]], np.array([[1], [-7]]):
        schema = Schema.learn(table, missing_values=-7)
        result = schema.complete(table, schema.encode(table), keep_dtypes=keep_dtypes)
        assert Schema.learn(result).get_missing_mask(result).all(axis=1).tolist() == [False, True]


@parametrize_libraries
def test_passthrough_columns_are_neither_validated_nor_changed(create_container):
    passthrough_columns = {
        "id": [7, -9, None],
        "list": [[1], [], [2]],
        "big": [np.inf, 1, 2],
        "n": ["1,5"] * 3,
    }
    frame = create_container({"a": [1.0, -9, 3]} | passthrough_columns)
    schema = Schema.learn(frame, passthrough=list(passthrough_columns), missing_values=-9)
    assert schema.get_missing_mask(frame).sum(axis=0).tolist() == [1, 0, 0, 0, 0]
    result = schema.complete(frame, np.nan_to_num(schema.encode(frame)))
    assert result["a"].to_list() == [1, 0, 3]
    assert result[list(passthrough_columns)].equals(frame[list(passthrough_columns)])
    assert pd.isna(schema.build_table(np.zeros((2, 5)))["id"].to_list()).all()


def test_notes():
    frame = pd.DataFrame({"a": [1, nan, nan], "b": nan, "c": pd.NaT})
    assert Schema.learn(frame).notes == (
        "2 rows have nothing observed. Empty rows do not affect the fit.",
        "Nothing is observed in column 'b', so transform fills it with 0.",
        "Nothing is observed in column 'c', so it stays empty.",
    )
    assert Schema.learn(pd.DataFrame({"a": [1, nan], "b": ["x", "y"]})).notes == ()


@parametrize_libraries
@pytest.mark.parametrize("marker", [-999, -999.0, np.int64(-999)])
def test_a_number_can_mark_missing_values(create_container, marker):
    numbers = {"a": [1, -999, 3], "b": [-999.0, 2.0, nan]}
    expected = [[1, 2], [2, 2], [3, 2]]
    assert (
        MeanImputer(missing_values=marker).fit_transform(create_container(numbers)).tolist()
        == expected
    )
    mixed = impute_table(
        create_container(numbers | {"c": ["x", "-999", "x"]}), missing_values=marker
    )
    assert np.asarray(mixed).tolist() == [[*row, "x"] for row in expected]


def test_a_fractional_marker_is_found_in_float32():
    frame = pd.DataFrame({"a": np.array([1, -99.9], "f4"), "b": [-99.9, 2]})
    assert impute_table(frame, missing_values=-99.9).to_numpy().tolist() == [[1, 2], [1, 2]]
    assert impute_table(frame[["a"]].to_numpy(), missing_values=-99.9).tolist() == [[1], [1]]


def test_infinity_can_mark_missing_values():
    assert impute_table(np.array([[1], [np.inf]]), missing_values=np.inf).tolist() == [[1], [1]]


@pytest.mark.parametrize("marker", [None, pd.NA, pd.NaT, nan])
def test_every_null_scalar_is_always_missing(marker):
    X = np.array([["a"], [None], [pd.NA], [pd.NaT], [nan], [np.datetime64("NaT", "s")]], object)
    assert impute_table(X, missing_values=marker).tolist() == [["a"]] * 6


@parametrize_libraries
def test_text_can_mark_missing_labels_and_numbers(create_container):
    result = impute_table(
        create_container({"a": ["1", "?", "2"], "b": ["?", "x", "x"]}), missing_values="?"
    )
    assert (result["a"].to_list(), result["b"].to_list()) == ([1, 1.5, 2], ["x"] * 3)


def test_numbers_that_polars_read_as_text_for_their_leading_nulls():
    csv = ("a,b\n" + "1,\n" * 100 + "".join(f"1,{i}\n" for i in range(15))).encode()
    frame = pl.read_csv(csv)
    assert frame["b"].dtype == pl.String
    for table in (frame, frame.reverse(), frame[:103]):
        assert Schema.learn(table).n_labels.tolist() == [0, 0]
    assert impute_table(frame, frame[99:101])["b"].to_list() == [7, 0]


def test_is_integer():
    frame = pd.DataFrame({"a": [1.0, nan], "b": [1.5, 2], "c": [-1, 2], "d": [True, False]})
    assert [column.is_integer for column in Schema.learn(frame).columns] == [
        True,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    "create_container", [list, np.array, pd.Series, pl.Series, lambda y: np.c_[y]]
)
def test_targets(create_container):
    y = target_to_table(create_container(["b", "a", "b"]))
    schema = Schema.learn(y, categorical_features="all")
    assert schema.encode(y).tolist() == [[1], [0], [1]]
    assert schema.columns[0].decode([[0, 1]]).tolist() == [["a", "b"]]
    y = target_to_table(create_container([2.5, nan]))
    assert_array_equal(Schema.learn(y).encode(y), [[2.5], [nan]])


def test_decoded_labels_have_their_original_dtype():
    for labels, kind in ([[3, 5], "i"], [[False, True], "b"], [[0.5, 1.0], "f"], [["a", "b"], "O"]):
        column = infer_column(labels, categorical_features="all")
        assert column.decode(np.array([0.0, 1.0])).dtype.kind == kind
        assert column.decode(np.array([1.0, nan])).tolist() == [labels[1], None]
        assert column.decode(1).item() == labels[1]


def test_encoding_of_scalars():
    labels = infer_column(["a", "b"])
    numbers = infer_column([1.0])
    days = infer_column([date(1970, 1, 2)])
    seconds = infer_column([datetime(1970, 1, 1, 1, tzinfo=UTC)])
    assert labels.encode_value("b") == 1
    assert [numbers.encode_value(x) for x in (2, np.float32(0.5), -np.inf)] == [2, 0.5, -np.inf]
    assert np.isnan(numbers.encode_value(None))
    for value in (
        date(1970, 1, 3),
        pd.Timestamp("1970-01-03"),
        np.datetime64("1970-01-03"),
        timedelta(2),
    ):
        assert days.encode_value(value) == 2
    assert seconds.encode_value(pd.Timestamp("1970-01-01 09:01", tz="Asia/Tokyo")) == 60
    assert seconds.encode_value(np.timedelta64(1, "m")) == 60
    assert days.decode([2.4, nan]).tolist() == [date(1970, 1, 3), None]
    with pytest.raises(ValueError, match="Column 0: 'c' is not among its labels, 'a', 'b'"):
        labels.encode_value("c")
    with pytest.raises(ValueError, match="text such as 'c', but held numbers"):
        numbers.encode_value("c")
