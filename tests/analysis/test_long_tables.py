import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from cohort_tables import make_cohort
from numpy.testing import assert_array_equal

from skmbm import missing_patterns, stack_imputations

X, TABLES = make_cohort()
LIBRARIES = pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, np.asarray])


@LIBRARIES
def test_patterns_agree_with_md_pattern(convert):
    patterns = missing_patterns(convert(X))
    assert type(patterns) is type(convert(X))
    expected = [[0, 0, 0, 60], [1, 0, 1, 15], [0, 1, 1, 12], [1, 1, 2, 3]]
    assert_array_equal(np.asarray(patterns)[:, [0, 1, -2, -1]], expected)


def test_patterns_use_missing_value_markers_and_keep_every_column():
    patterns = missing_patterns(pd.DataFrame({"n_rows": [-9, 1, -9]}), missing_values=-9)
    expected = {"n_rows": [True, False], "n_missing": [1, 0], "n_rows_": [2, 1]}
    assert patterns.to_dict("list") == expected


@LIBRARIES
def test_the_long_table_starts_with_the_incomplete_table(convert):
    stacked = stack_imputations(convert(X), map(convert, TABLES))
    assert type(stacked) is type(convert(X))
    stacked = pd.DataFrame(np.asarray(stacked), columns=[".imp", ".id", *X]).infer_objects()
    for imputation_index, table in enumerate([X, *TABLES]):
        block = stacked[stacked[".imp"] == imputation_index].reset_index(drop=True)
        assert block[".id"].tolist() == list(range(1, 91))
        pd.testing.assert_frame_equal(block[list(X)], table, check_dtype=False)


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_markers_become_nulls_and_arrays_inherit_column_names(read):
    table = read(io.StringIO("a,b\n1,-9\n2,5"))
    stacked = stack_imputations(table, np.array([[1, 4.5], [2, 5]]), missing_values=-9)
    assert list(stacked.columns) == [".imp", ".id", "a", "b"]
    assert_array_equal(stacked["b"].to_numpy(), [np.nan, 5, 4.5, 5])
    assert table["b"][0] == -9


def test_dtypes_are_preserved_with_a_duplicate_index():
    dtypes = {"stage": pd.CategoricalDtype(["III", "II", "I"], True), "clinic": "Int8"}
    first, *others = (table.astype(dtypes).set_axis([7] * 90) for table in (X, *TABLES))
    assert stack_imputations(first, others).dtypes[2:].equals(first.dtypes)


@pytest.mark.parametrize(
    ("table", "tables", "message"),
    [
        (X, [], "no imputed tables"),
        (X, [TABLES[0], TABLES[1][:5]], "90 rows.*table 1"),
        (X, [TABLES[0].iloc[:, ::-1]], "same order"),
        (X.rename(columns={"age": ".id"}), TABLES, "already has a column '.id'"),
    ],
)
def test_incompatible_tables_are_rejected(table, tables, message):
    with pytest.raises(ValueError, match=message):
        stack_imputations(table, tables)
