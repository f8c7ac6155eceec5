"""Sample weights, feature importances, metadata routing and frozen estimators."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skmbm import MarkovBlanketClassifier, MarkovBlanketRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 3))
X_MISSING = np.where(RNG.random(X.shape) < 0.15, np.nan, X)
Y = 2 * X[:, 0] + X[:, 1] + 0.3 * RNG.normal(size=600)
IS_UPWEIGHTED = RNG.random(600) < 0.5  # Independent of the inputs.
WEIGHTS = 1 + 3 * IS_UPWEIGHTED
FAMILIES = [{}, {"conditional": "linear"}, {"conditional": "mixture"}, {"conditional": "parzen"}]


def make_regressor(*args, **options):
    return MarkovBlanketRegressor(*args, random_state=0, **options)


def make_classifier(*args, **options):
    return MarkovBlanketClassifier(*args, random_state=0, **options)


@pytest.mark.parametrize("options", [*FAMILIES, {"estimator": Ridge()}])
def test_weights_act_as_repeated_rows(options):
    y = Y + 2 * IS_UPWEIGHTED
    repeated = np.repeat(np.arange(600), WEIGHTS)
    weighted = make_regressor(**options).fit(X_MISSING, y, WEIGHTS).predict(X_MISSING[:200])
    expected = (
        make_regressor(**options).fit(X_MISSING[repeated], y[repeated]).predict(X_MISSING[:200])
    )
    # Ignoring the weights would move every prediction by 0.6.
    assert np.mean(weighted - expected) == pytest.approx(0, abs=0.12)
    assert np.std(weighted - expected) < 0.45


@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
def test_class_weights_set_the_prior(estimator):
    def predict_positive_rate(sample_weight=None, **options):
        model = make_classifier(estimator, **options).fit(X, IS_UPWEIGHTED, sample_weight)
        return np.exp(model.predict_log_proba(X_MISSING))[:, 1].mean()

    assert (
        predict_positive_rate(class_weight={True: 4})
        == predict_positive_rate(WEIGHTS)
        == pytest.approx(0.8, abs=0.04)
    )
    assert predict_positive_rate(WEIGHTS, class_weight="balanced") == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("class_weight", ["even", {"yes": 2}, {True: -1}, [{}, {}]])
def test_invalid_class_weight_raises(class_weight):
    with pytest.raises(ValueError, match="class_weight"):
        make_classifier(class_weight=class_weight).fit(X, IS_UPWEIGHTED)


def test_weight_scale_and_zero_weight_rows_have_no_effect():
    expected = make_regressor().fit(X[:200], Y[:200], WEIGHTS[:200]).predict(X)
    weights = np.r_[1024 * WEIGHTS[:200], np.zeros(50)]
    actual = make_regressor().fit(X[:250], np.r_[Y[:200], Y[:50] + 9], weights).predict(X)
    assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"conditional": "linear"}, {"estimator": Ridge()}])
def test_importances_are_fractions_of_the_explained_variance(options):
    model = make_regressor(**options).fit(X_MISSING, Y)
    assert "feature_importances_" not in dir(model)
    assert_allclose(model.feature_importances_, [0.8, 0.2, 0], atol=0.06)
    assert model.fit(X[:200], X[:200, 2]).feature_importances_[2] > 0.99


def test_classifier_has_feature_importances():
    assert make_classifier().fit(X[:200], X[:200, 1] > 0).feature_importances_[1] > 0.9


def test_metadata_is_routed():
    y = Y + 2 * IS_UPWEIGHTED
    with sklearn.config_context(enable_metadata_routing=True):
        assert make_regressor(Ridge()).fit(X_MISSING, Y).score(X, Y) > 0.9
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = make_pipeline(scaler, Ridge().set_fit_request(sample_weight=True))
        for estimator in None, pipeline:
            model = make_regressor(estimator).set_fit_request(sample_weight=True)
            actual = (
                make_pipeline(scaler, model).fit(X_MISSING, y, sample_weight=WEIGHTS).predict(X)
            )
            assert np.mean(actual - Y) == pytest.approx(1.6, abs=0.15)


def test_frozen_estimator_is_not_refitted():
    ridge = Ridge().fit(X, Y + 1)
    logistic = LogisticRegression().fit(X, Y > 1)
    model = make_regressor(FrozenEstimator(ridge)).fit(X_MISSING, Y)
    assert_array_equal(model.predict(X), ridge.predict(X))
    assert model.predict_distribution(X).std().mean() == pytest.approx(1.04, abs=0.1)
    model = make_classifier(FrozenEstimator(logistic)).fit(X_MISSING, Y > 0)
    assert_array_equal(model.predict_proba(X), logistic.predict_proba(X))


@pytest.mark.parametrize("estimator_class", [MarkovBlanketRegressor, MarkovBlanketClassifier])
def test_error_messages_name_the_public_class(estimator_class):
    with pytest.raises(TypeError, match=estimator_class.__name__):
        estimator_class(n_trees=3)


def test_notes_are_empty_unless_data_was_excluded():
    assert make_regressor().fit(X_MISSING[:100], Y[:100]).notes_ == []
    (note,) = make_regressor(conditional="linear").fit(X, np.r_[[np.nan] * 7, Y[7:]]).notes_
    assert note.startswith("7 of the rows have no target")
