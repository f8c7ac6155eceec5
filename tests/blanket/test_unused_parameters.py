import numpy as np
import pytest
from sklearn.linear_model import Ridge

from skmbm import GibbsImputer, MarkovBlanketModel

X = np.c_[np.random.default_rng(0).normal(size=(30, 2)), np.arange(30) % 2]


@pytest.mark.parametrize("estimator", [GibbsImputer, MarkovBlanketModel])
@pytest.mark.parametrize(
    ("conditional", "name", "value"),
    [
        ("linear", "bandwidth", 0.5),
        ("mixture", "bandwidth_scale", 2),
        (Ridge(), "max_kernels", 100),
    ],
)
def test_unused_parameter_is_rejected(estimator, conditional, name, value):
    with pytest.raises(ValueError, match=f"^{estimator.__name__} would ignore {name}={value}"):
        estimator(conditional=conditional, **{name: value}).fit(X)


def test_unused_n_chains_warns():
    with pytest.warns(UserWarning, match="^GibbsImputer ignores n_chains=5") as caught_warnings:
        GibbsImputer(n_chains=5).fit(X)
    assert caught_warnings[0].filename == __file__


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "parameters",
    [
        {"conditional": Ridge(), "categorical_features": [2], "bandwidth": 0.5, "n_chains": 5},
        {"conditional": {0: "linear"}, "bandwidth_scale": 2},
        {"conditional": "linear", "max_kernels": None},
        {"blankets": {0: [1]}, "n_chains": 5},
    ],
)
def test_parameter_used_by_any_column_is_accepted(parameters):
    assert GibbsImputer(**parameters).fit(X).n_features_in_ == 3
