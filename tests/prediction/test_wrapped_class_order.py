import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

from skmbm import MarkovBlanketClassifier

X = np.random.default_rng(0).normal(size=(90, 2))
y = np.array(["low", "medium", "high"])[np.digitize(X[:, 0], [-0.5, 0.5])]


class ReversedClassifier(LogisticRegression):
    def fit(self, X, y):
        super().fit(X, y)
        for name in "classes_", "coef_", "intercept_":
            setattr(self, name, getattr(self, name)[::-1])
        return self


def test_probabilities_follow_the_estimators_classes():
    model = MarkovBlanketClassifier(ReversedClassifier(), conditional="linear").fit(X, y)
    assert_allclose(model.predict_proba(X), LogisticRegression().fit(X, y).predict_proba(X))


def test_further_classes_of_a_frozen_estimator_are_conditioned_away():
    estimator = LogisticRegression().fit(X, y)
    model = MarkovBlanketClassifier(FrozenEstimator(estimator), conditional="linear")
    model.fit(X[y != "high"], y[y != "high"])
    expected = estimator.predict_proba(X)[:, 1:]
    assert_allclose(model.predict_proba(X), expected / expected.sum(axis=1, keepdims=True))
    assert_array_equal(model.predict(X[y == "high"]), "medium")
