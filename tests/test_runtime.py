import pytest
from sklearn import config_context, get_config
from sklearn.pipeline import make_pipeline

from skmbm import GibbsImputer
from skmbm._runtime.parallel import Workers


def test_worker_threads_receive_the_scikit_learn_configuration():
    with config_context(transform_output="pandas"):
        actual = Workers(2).map(lambda _: get_config()["transform_output"], range(4), "")
    assert actual == ["pandas"] * 4


def test_warning_points_at_the_caller_through_a_pipeline():
    X = [[float(row), row % 7 + 0.5] for row in range(60)] + [[1.0, 1e12]]
    with pytest.warns(UserWarning, match="Column") as caught_warnings:
        make_pipeline(GibbsImputer(conditional="linear"), "passthrough").fit_transform(X)
    assert {warning.filename for warning in caught_warnings} == {__file__}
