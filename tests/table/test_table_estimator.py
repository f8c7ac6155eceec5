import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from mean_imputer import MeanImputer
from sklearn import clone, config_context
from sklearn.utils import estimator_checks as checks

from skmbm.estimators.base import atomic_fit
from skmbm.table import Schema, append_columns, convert_table, drop_columns


@checks.parametrize_with_checks([MeanImputer()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        checks.check_dataframe_column_names_consistency,
        checks.check_get_feature_names_out_error,
        checks.check_global_output_transform_pandas,
        checks.check_global_set_output_transform_polars,
        checks.check_set_output_transform,
        checks.check_set_output_transform_pandas,
        checks.check_set_output_transform_polars,
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
    ],
)
def test_checks_outside_the_default_suite(check):
    check("MeanImputer", MeanImputer())


LEVELS = ["low", "mid", "high"]
VALUES = {"size": [1.0, None, 3.0], "town": ["a", "a", None], "flag": [True, False, True]}
MIXED_FRAMES = {
    "pandas": pd.DataFrame(
        VALUES | {"level": pd.Categorical(["high", None, "high"], LEVELS, True)}, index=[7, 3, 7]
    ),
    "polars": pl.DataFrame(
        VALUES | {"level": pl.Series(["high", None, "high"], dtype=pl.Enum(LEVELS))}
    ),
}
EXPECTED_ROWS = [[1, "a", True, "high"], [2, "a", False, "high"], [3, "a", True, "high"]]


@pytest.mark.parametrize("source", MIXED_FRAMES)
@pytest.mark.parametrize("target", MIXED_FRAMES)
def test_set_output_keeps_names_index_and_dtypes(source, target):
    with config_context(transform_output=target):
        global_config_result = MeanImputer().fit_transform(MIXED_FRAMES[source])
    set_output_result = clone(MeanImputer().set_output(transform=target)).fit_transform(
        MIXED_FRAMES[source]
    )
    for result in (global_config_result, set_output_result):
        assert result.to_numpy().tolist() == EXPECTED_ROWS
        assert list(result.columns) == list(MIXED_FRAMES[target].columns)
        assert list(result.dtypes) == list(MIXED_FRAMES[target].dtypes)
        if source == target == "pandas":
            assert result.index.tolist() == [7, 3, 7]


@pytest.mark.parametrize("source", MIXED_FRAMES)
def test_default_output_is_an_array(source):
    result = MeanImputer().fit_transform(MIXED_FRAMES[source])
    assert (result.dtype, result.tolist()) == (object, EXPECTED_ROWS)
    for names in (["size"], ["size", "flag"]):
        result = MeanImputer().fit_transform(MIXED_FRAMES[source][names])
        assert (result.dtype, result.flags.writeable) == (float, True)


def test_an_object_array_becomes_a_frame_with_inferred_dtypes():
    result = MeanImputer().set_output(transform="polars").fit_transform([[1.0, "a"], [None, None]])
    assert result.schema == {"x0": pl.Float64, "x1": pl.String}


@pytest.mark.parametrize(
    "X", [*MIXED_FRAMES.values(), convert_table(MIXED_FRAMES["pandas"], "numpy")]
)
def test_dropping_columns_and_appending_indicators(X):
    imputer = MeanImputer().fit(X)
    indicators = imputer.schema_.get_missing_mask(X)[:, :2]
    result = append_columns(drop_columns(imputer.complete(X), [1, 2]), indicators, ["m0", "m1"])
    assert type(result) is type(X)
    expected = [[1, "high", False, False], [2, "high", True, False], [3, "high", False, True]]
    assert convert_table(result, "numpy").tolist() == expected
    if not isinstance(X, np.ndarray):
        assert list(result.columns) == ["size", "level", "m0", "m1"]
        assert result["level"].dtype == X["level"].dtype
    indicators_only = append_columns(drop_columns(X, range(4)), indicators, ["m0", "m1"])
    assert convert_table(indicators_only, "numpy").tolist() == indicators.tolist()


def test_indicators_on_a_float_array_are_floats():
    result = append_columns(np.ones((1, 1), "f4"), np.array([[True]]), ["m"])
    assert (result.dtype, result.tolist()) == ("f4", [[1, 1]])


def test_an_interrupted_fit_leaves_the_estimator_unchanged():
    class Interrupted(MeanImputer):
        @atomic_fit
        def fit_halfway(self, X):
            self._fit_schema(X)
            raise KeyboardInterrupt

    for estimator in (Interrupted(), Interrupted().fit(MIXED_FRAMES["pandas"])):
        attributes_before = dict(vars(estimator))
        with pytest.raises(KeyboardInterrupt):
            estimator.fit_halfway([[1.0]])
        assert vars(estimator).keys() == attributes_before.keys()
        assert all(vars(estimator)[name] is value for name, value in attributes_before.items())


def test_refitting_on_an_array_removes_feature_names():
    assert not hasattr(MeanImputer().fit(MIXED_FRAMES["pandas"]).fit([[1.0]]), "feature_names_in_")


def test_arrays_need_no_data_frame_library():
    script = """
import sys
class ImportBlocker:
    def find_spec(self, name, *args):
        if name in ("pandas", "polars", "pyarrow"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, ImportBlocker())
import skmbm.estimators.base
from skmbm.table import Schema
X = [[1.0, "a"], [None, None]]
schema = Schema.learn(X)
assert schema.complete(X, schema.encode(X)[[0, 0]]).tolist() == [[1, "a"], [1, "a"]]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_csv_gives_the_same_result_with_pandas_and_polars(data_directory):
    paths = sorted(data_directory.glob("*.csv*"))
    assert paths
    for path in paths:
        frames = pd.read_csv(path), pl.read_csv(path)
        pandas_schema, polars_schema = (Schema.learn(frame) for frame in frames)
        assert pandas_schema.columns == polars_schema.columns, path.name
        for frame in frames:
            np.testing.assert_array_equal(
                polars_schema.encode(frame), pandas_schema.encode(frames[0]), path.name
            )
        identifiers = [column.name for column in pandas_schema.columns if column.is_identifier]
        assert identifiers == (["name", "ticket", "cabin"] if path.stem == "titanic" else [])
        # polars infers text for an empty column, and pandas infers numbers
        nonempty_columns = frames[0][:700].dropna(axis=1, how="all").columns.tolist()
        completed = [MeanImputer().fit_transform(frame[nonempty_columns][:700]) for frame in frames]
        assert completed[0].tolist() == completed[1].tolist(), path.name
