from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mean_imputer import MeanImputer

from skmbm.table import Schema, convert_table

property_settings = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
LABELS = st.sampled_from(["a", "b", "é $", "long label"])
COLUMN_TYPES = [  # values, and their dtype in pandas and in polars
    (st.floats(-1e100, 1e100), float, pl.Float64),
    (st.floats(-1e6, 1e6, width=32), "Float32", pl.Float32),
    (st.integers(-5, 5), "Int8", pl.Int8),
    (st.integers(-(2**63), 2**63 - 1), "Int64", pl.Int64),
    (st.integers(0, 2**64 - 1), object, pl.UInt64),
    (st.booleans(), object, pl.Boolean),
    (LABELS, "string", pl.String),
    (LABELS, "category", pl.Categorical),
    (st.dates(date(1700, 1, 1), date(2200, 1, 1)), object, pl.Date),
    (st.datetimes(datetime(1700, 1, 1), datetime(2200, 1, 1)), "M8[ns]", pl.Datetime("ns")),
    (st.timedeltas(timedelta(-9999), timedelta(9999)), "m8[us]", pl.Duration("us")),
]


@st.composite
def generate_tables(draw):
    """Draw the rows of a table, and that table in pandas, in polars and as objects."""
    n_rows = draw(st.integers(1, 6))
    column_types = draw(st.lists(st.sampled_from(COLUMN_TYPES), min_size=1, max_size=4))
    columns = [
        draw(st.lists(st.none() | k[0], min_size=n_rows, max_size=n_rows)) for k in column_types
    ]
    columns_by_name = {
        f"c{j}": pair for j, pair in enumerate(zip(columns, column_types, strict=True))
    }
    rows = [list(row) for row in zip(*columns, strict=True)]
    return rows, [
        pd.DataFrame(
            {
                name: pd.Series(v, dtype=column_type[1])
                for name, (v, column_type) in columns_by_name.items()
            }
        ),
        pl.DataFrame(
            {
                name: pl.Series(v, dtype=column_type[2])
                for name, (v, column_type) in columns_by_name.items()
            }
        ),
        np.array(rows, object),
    ]


@property_settings
@given(generate_tables(), st.booleans(), st.sampled_from([None, "all"]))
def test_missing_values_are_imputed_and_observed_values_are_unchanged(
    example, keep_dtypes, categorical_features
):
    rows, containers = example
    for X in containers:
        imputer = MeanImputer(categorical_features).fit(X)
        assert imputer.schema_.get_missing_mask(X).tolist() == [
            [x is None for x in row] for row in rows
        ]
        completed = imputer.complete(X, keep_dtypes)
        assert type(completed) is type(X)
        matrix = imputer.schema_.encode(X)
        matrix = np.where(np.isnan(matrix), imputer.fills_, matrix)
        fast_path_result = imputer.schema_.complete(
            X, matrix, keep_dtypes=keep_dtypes, includes_observed=True
        )
        assert repr(convert_table(fast_path_result, "numpy").tolist()) == repr(
            convert_table(completed, "numpy").tolist()
        )
        never_imputed_flags = [column.is_never_imputed for column in imputer.schema_.columns]
        for row, result in zip(rows, convert_table(completed, "numpy"), strict=True):
            for value, filled, is_never_imputed in zip(
                row, result, never_imputed_flags, strict=True
            ):
                assert pd.isna(filled) == is_never_imputed
                assert value is None or value == filled


@property_settings
@given(generate_tables())
def test_every_container_encodes_to_the_same_matrix(example):
    _, containers = example
    schemas = [Schema.learn(X) for X in containers]
    expected = schemas[0].encode(containers[0])
    for schema in schemas:
        for X in containers:
            np.testing.assert_array_equal(schema.encode(X), expected)
