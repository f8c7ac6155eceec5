"""The scikit-learn estimator checks, and the same invariances on incomplete rows."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import estimator_checks, get_tags

from skmbm import MarkovBlanketClassifier, MarkovBlanketRegressor
from skmbm.prediction import defaults
from tests.masking import mask_cells

ESTIMATOR_CLASSES = MarkovBlanketRegressor, MarkovBlanketClassifier


def get_expected_failed_checks(estimator):
    reason = "Folds and samples are random; test_prediction_weights.py tests this statistically."
    return {
        f"check_sample_weight_equivalence_on_{data_format}_data": reason
        for data_format in ("dense", "sparse")
    }


@estimator_checks.parametrize_with_checks(
    [estimator_class() for estimator_class in ESTIMATOR_CLASSES],
    expected_failed_checks=get_expected_failed_checks,
)
def test_estimator_checks(estimator, check, monkeypatch):
    # The checks test the interface, on easy data, so short schedules suffice.
    monkeypatch.setattr(defaults, "choose_mlp_schedule", lambda *_: (12, 32))
    monkeypatch.setattr(defaults, "choose_max_boosting_rounds", lambda *_: 20)
    monkeypatch.setattr(defaults, "choose_metric_schedule", lambda n_rows: (3, min(n_rows, 64)))
    assert not get_tags(estimator).non_deterministic
    check(estimator)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_column_names_are_checked(estimator_class):
    estimator_checks.check_dataframe_column_names_consistency(
        estimator_class.__name__, estimator_class()
    )


def collect_predictions(model, X):
    if isinstance(model, MarkovBlanketClassifier):
        return np.c_[model.predict(X), model.predict_proba(X)]
    return np.c_[model.predict(X), *model.predict_distribution(X).interval(0.9)]


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("family", ["auto", "parzen", "estimator"])
def test_predictions_are_invariant_to_row_order_batching_pickling_and_n_jobs(
    estimator_class, family
):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 3)).cumsum(axis=1)
    y = np.sin(X[:, 0]) + X[:, 1] + 0.2 * rng.normal(size=150)
    X = mask_cells(X, 0.25, rng)
    tree = DecisionTreeRegressor()
    if estimator_class is MarkovBlanketClassifier:
        y = np.digitize(y, [-1, 1])
        tree = DecisionTreeClassifier()
    options = {"estimator": tree} if family == "estimator" else {"conditional": family}
    model = estimator_class(n_chains=4, random_state=0, **options).fit(X, y)
    expected = collect_predictions(model, X)
    order = rng.permutation(len(X))
    assert np.isfinite(expected).all()
    assert_array_equal(collect_predictions(model, X[order]), expected[order])
    single_row_predictions = np.array([collect_predictions(model, X[[i]])[0] for i in range(12)])
    assert_array_equal(single_row_predictions[:, 0], expected[:12, 0])
    assert_allclose(single_row_predictions, expected[:12], rtol=1e-12 if family == "parzen" else 0)
    assert_array_equal(collect_predictions(pickle.loads(pickle.dumps(model)), X), expected)
    assert_array_equal(collect_predictions(model.set_params(n_jobs=2).fit(X, y), X), expected)
