from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from mean_imputer import MeanImputer, impute_table
from scipy import sparse

from skmbm import GibbsImputer
from skmbm._runtime.validation import check_choice, check_integer, check_number
from skmbm.table import Schema, target_to_table

NUMERIC_STRINGS = [str(i / 4) for i in range(60)]
parametrize_libraries = pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame])


@pytest.mark.filterwarnings("ignore:.*is taken as a label")
@parametrize_libraries
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["1", "2", "n/a"], "because of 'n/a'.*missing_values='n/a'"),
        (["1.5", "?", "?"], r"because of '\?'"),
        (["1,5", "2,25", "3"], "because of '1,5', '2,25'"),
        (["1,200", "$30", "5%"], "because of '1,200'"),
        ([*NUMERIC_STRINGS, "not measured", "<0.1"], "because of 'not measured', '<0.1'"),
        ([f"{i / 2} mm" for i in range(21)], "because of '0.0 mm'"),
        (NUMERIC_STRINGS, "such as '0.0'"),
    ],
)
def test_unparsed_numbers_raise(create_frame, values, cause):
    frame = create_frame({"dose": values})
    with pytest.raises(ValueError, match=f"'dose'.*read as text, {cause}.*categorical_features"):
        Schema.learn(frame)
    assert Schema.learn(frame, categorical_features=["dose"]).n_labels == [len(set(values))]


def test_numbers_mixed_with_text_in_an_object_column():
    with pytest.raises(ValueError, match=r"Column 0.*because of 'n/a'"):
        Schema.learn([[1.5], ["n/a"]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "labels",
    [
        ["20-39", "40-59", "60-99"],
        ["1", "2", "3", "4+"],
        ["2", "4", "more"],
        ["1", "2", "3"],
        ["y", "n", "-"],
        ["<=50K", ">50K"],
        ["1", "2", ">2"],
        ["<5", "5-10", ">10"],
        ["none", "1", "2"],
        ["May", "June", "July"],
        ["10.0.0.1", "10.0.0.2"],
        ["+4712345678", "+4787654321"],
        ["1Story", "1.5Fin", "2Story"],
        [f"{i:05}" for i in range(30)],
    ],
)
def test_labels_are_not_misclassified_as_numbers(labels):
    assert Schema.learn(target_to_table(labels * 5)).columns[0].labels == tuple(sorted(labels))


@parametrize_libraries
@pytest.mark.parametrize("other_column", [[1.0, 2.0], ["a", "b"]])
@pytest.mark.parametrize("categorical_features", [None, "all"])
def test_infinite_values_raise(create_frame, other_column, categorical_features):
    finite_frame, infinite_frame = (
        create_frame({"a": other_column, "b": [1.0, last_value]}) for last_value in (2.0, -np.inf)
    )
    for train, query in ((infinite_frame, finite_frame), (finite_frame, infinite_frame)):
        with pytest.raises(ValueError, match="Column 'b': it contains infinity"):
            impute_table(train, query, categorical_features=categorical_features)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame([[1, 2, 3]], columns=["a", "b", "a"]), r"repeated: \['a'\]"),
        (sparse.csr_array(np.eye(2)), "Sparse input is not supported"),
        (pd.DataFrame({"a": pd.arrays.SparseArray([1.0])}), "Column 'a': sparse data"),
        (pd.DataFrame({"a": [1j]}), "Column 'a': Complex data not supported"),
        ([[1j, "a"]], "Column 0: Complex data not supported"),
        (pl.DataFrame({"a": [[1, 2]]}), "Column 'a': each argument must be a string, a number"),
        (pd.DataFrame({"a": []}), r"empty: it has 0 sample\(s\)"),
        (pl.DataFrame(), r"empty: it has 0 feature\(s\)"),
        (pd.Series([1.0]), "got a 1D Series. Reshape your data"),
        (pl.Series([1.0]), "got a 1D Series. Reshape your data"),
        (np.zeros((2, 2, 2)), "got a 3D ndarray"),
        ([[1, 2], [3]], "rows of the table differ in length"),
        (pl.LazyFrame({"a": [1]}), "lazy frame"),
        (np.zeros((1, 5001)), "5,001 columns, and the limit is 5,000"),
        ([[datetime(2020, 1, 1)], [datetime(2020, 1, 1, tzinfo=UTC)]], "Column 0: some of its"),
    ],
)
def test_invalid_tables_raise(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MeanImputer().fit(X)


def test_label_count_limit():
    codes = np.arange(100_001)[:, None]
    assert Schema.learn(codes[1:], categorical_features="all").n_labels == [100_000]
    with pytest.raises(ValueError, match="Column 0: it has 100,001 labels, and the limit"):
        Schema.learn(codes, categorical_features="all")


@parametrize_libraries
@pytest.mark.parametrize(
    ("train", "query", "message"),
    [
        ([1.0], ["2", "two"], "text such as 'two', but held numbers"),
        (["1", "2+"], [1], "numbers such as 1, but held text"),
        ([True], ["True"], "text such as 'True', but held booleans"),
        ([datetime(2020, 1, 1)], ["01/02/2020"], "text such as '01/02/2020', but held dates"),
        ([1.0], [datetime(2020, 1, 1)], "dates such as .*, but held numbers"),
        ([datetime(2020, 1, 1)], [datetime(2020, 1, 1, tzinfo=UTC)], "a time zone, but had none"),
    ],
)
def test_a_column_type_change_after_fit_raises(create_frame, train, query, message):
    with pytest.raises(ValueError, match=f"Column 'x': it (holds|has) {message}"):
        impute_table(create_frame({"x": train}), create_frame({"x": query}))


@pytest.mark.parametrize(
    ("train", "query"), [([0, 1], [1, 0]), ([5, 6], [5, 7]), (["a", 1], [1, "a"]), ([0, 1], [1, 2])]
)
def test_mismatched_non_string_column_names_raise(train, query):
    with pytest.raises(ValueError, match="where training had"):
        impute_table(pd.DataFrame([[1, 2]], columns=train), pd.DataFrame([[1, 2]], columns=query))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"categorical_features": "a"}, "categorical_features must be"),
        ({"categorical_features": 0}, "categorical_features must be"),
        ({"categorical_features": ["b"]}, "categorical_features: There is no column 'b'"),
        ({"categorical_features": [True, False]}, "mask of 2 entries"),
        ({"missing_values": [[-999], "?"]}, "missing_values must be"),
        ({"missing_values": {"b": -9}}, "missing_values: There is no column 'b'"),
    ],
)
def test_invalid_parameters_raise(parameters, message):
    with pytest.raises(ValueError, match=message):
        MeanImputer(**parameters).fit(pd.DataFrame({"a": [1]}))


def test_parameter_checks():
    assert check_choice("trend", None, ("auto", None)) is None
    assert check_number("scale", np.float32(2), 0, strict=True) == 2
    assert check_integer("n", np.int64(1), 1, 1) == 1
    for value in ("other", np.array([1, 2])):
        with pytest.raises(ValueError, match="trend must be one of 'auto', None, got"):
            check_choice("trend", value, ("auto", None))
    for value in (0, 1, np.nan, np.inf, "0.5", None):
        with pytest.raises(ValueError, match="level must be a finite number > 0 and < 1, got"):
            check_number("level", value, 0, 1, strict=True)
    for value in (0, 1.0, True):
        with pytest.raises(ValueError, match="n must be an integer >= 1, got"):
            check_integer("n", value, 1)


@pytest.mark.parametrize(
    "codes", [["136A"], ["136A", "136A", "2.5"], [f"{number}B" for number in range(400)]]
)
def test_first_remedy_for_codes_is_categorical_features(codes):
    table = pd.DataFrame({"family": [*map(str, range(40)), *codes]})
    with pytest.raises(ValueError, match=r"codes such as .* categorical_features\. Otherwise"):
        Schema.learn(table)


@pytest.mark.parametrize("codes", [["136A", "136A"], ["7b", "C85"]])
def test_recurring_codes_among_whole_numbers_are_labels(codes):
    table = pd.DataFrame({"family": [*map(str, range(40))] * 3 + codes})
    with pytest.warns(UserWarning, match=r"read as labels.* categorical_features\. Otherwise"):
        schema = Schema.learn(table)
    assert set(schema.columns[0].labels) == set(table.family)


def test_wide_table_is_rejected_before_the_rule_search(monkeypatch):
    monkeypatch.delattr("skmbm.estimators.blanket_model.fit_constraints")
    with pytest.raises(ValueError, match="2,001 columns"):
        GibbsImputer().fit(np.eye(3, 2001))
