"""Searches over bandwidths: their effect, `bandwidth_` and the cache of `memory`."""

import pickle
from unittest.mock import patch

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import Ridge

from skmbm import GibbsImputer, MarkovBlanketClassifier, MarkovBlanketRegressor
from skmbm._runtime import memory
from skmbm.models.blanket import expert_fitting
from skmbm.prediction.learners import mlp
from tests.masking import mask_cells

RNG = np.random.default_rng(0)
X = RNG.uniform(-3, 3, size=(90, 3))
Y = np.sin(2 * X[:, 0]) + 0.1 * RNG.normal(size=90)
X_MISSING = mask_cells(np.c_[X, Y], 0.15)


def fit_and_predict(model):
    if isinstance(model, GibbsImputer):
        return model.fit_transform(X_MISSING)
    if isinstance(model, MarkovBlanketRegressor):
        return model.fit(X[:70], Y[:70]).predict(X[70:])
    return model.fit(X[:70], Y[:70] > 0).predict_proba(X[70:])


@pytest.mark.parametrize(
    "model",
    [
        GibbsImputer(),
        GibbsImputer(conditional="parzen", n_chains=2),
        MarkovBlanketRegressor(),
        MarkovBlanketClassifier(),
    ],
    ids=repr,
)
def test_bandwidths_change_predictions_and_cache_reproduces_them(model, tmp_path):
    model = clone(model).set_params(random_state=0, memory=tmp_path)
    learned_prediction = fit_and_predict(model)
    learned = model.bandwidth_
    assert learned.shape == (model.n_features_in_,)
    assert learned[0] < learned[1]
    fixed = np.array([0.5, 1.0, 2.0, 4.0])[: len(learned)]
    for bandwidth, expected in ("loo", learned), (fixed, fixed):
        model.set_params(bandwidth=bandwidth, bandwidth_scale=3.0)
        # Every fit of the Gaussian expert or of the MLPs calls one of these.
        with (
            patch.object(expert_fitting, "fit_shrunk_gaussian", side_effect=AssertionError),
            patch.object(mlp, "CrossFit", None),
        ):
            prediction = fit_and_predict(model)
        assert_allclose(model.bandwidth_, 3 * expected, rtol=1e-5)
        assert np.abs(prediction - learned_prediction).max() > 1e-3
    assert_array_equal(prediction, fit_and_predict(clone(model).set_params(memory=None)))


def test_cache_does_not_serve_other_rows_parameters_or_sources(tmp_path):
    def count_fits(table=X_MISSING, **parameters):
        fit = expert_fitting.fit_shrunk_gaussian
        with patch.object(expert_fitting, "fit_shrunk_gaussian", side_effect=fit) as mock:
            GibbsImputer(memory=str(tmp_path), **parameters).fit(table)
        return mock.call_count

    assert count_fits() == 1
    assert count_fits(n_jobs=2, bandwidth_scale=0.5) == 0
    assert count_fits(random_state=1) == 1
    assert count_fits(X_MISSING[1:]) == 1
    with patch.object(memory, "hash_sources", return_value="another release"):
        assert count_fits() == 1


def test_memory_is_validated_and_stored(tmp_path):
    with pytest.raises(ValueError, match="'memory' should be None, a string"):
        GibbsImputer(memory=3).fit(X)
    model = GibbsImputer(memory=joblib.Memory(tmp_path, verbose=0)).fit(X_MISSING)
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.transform(X_MISSING), model.transform(X_MISSING))


def test_predictor_bandwidths_follow_columns_of_every_type():
    frame = pd.DataFrame({"constant": 1.0, "label": np.resize(list("abc"), 90), "x": X[:, 0]})
    bandwidth = {"x": 0.5, "label": 2.0, "constant": 3.0}
    model = MarkovBlanketRegressor(bandwidth=bandwidth, random_state=0).fit(frame, Y)
    assert_allclose(model.bandwidth_, [1000, 2.0, 0.5])


@pytest.mark.parametrize("value", [1e-300, 1e300])
def test_extreme_kriging_bandwidths_give_finite_predictions(value):
    model = MarkovBlanketRegressor(bandwidth=value, bandwidth_scale=value, random_state=0)
    assert np.isfinite(fit_and_predict(model)).all()


def test_wrapped_estimator_warns_of_bandwidths_without_effect():
    with pytest.warns(UserWarning, match="do not change the predictions"):
        MarkovBlanketRegressor(Ridge(), bandwidth_scale=2).fit(X, Y)
