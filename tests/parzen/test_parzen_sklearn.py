"""scikit-learn's estimator checks, and the same invariances on incomplete rows."""

import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils import estimator_checks, get_tags

from skmbm import MarkovBlanketModel, ParzenConditionalDensity, ParzenDensity
from tests.masking import mask_cells

ESTIMATORS = [ParzenConditionalDensity(), ParzenDensity()]


@pytest.fixture(scope="module")
def incomplete_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    X = np.c_[x, x**2 + 0.3 * rng.normal(size=400), np.digitize(x, [-0.5, 0.5])]
    y = X[:, 0] + np.sin(X[:, 1]) + 0.2 * rng.normal(size=400)
    return mask_cells(X, 0.2, rng), y


@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_estimator_checks(estimator, check):
    assert not get_tags(estimator).non_deterministic
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_column_names_are_checked(estimator):
    estimator_checks.check_dataframe_column_names_consistency("parzen", estimator)


@pytest.mark.parametrize("trend", [None, "linear"])
def test_prediction_is_independent_of_row_order_and_batch(incomplete_data, trend, tmp_path):
    X, y = incomplete_data
    model = ParzenConditionalDensity(trend=trend, categorical_features=[2]).fit(X, y)
    means = model.predict(X)
    densities = model.log_density(X, y)
    order = np.random.default_rng(0).permutation(len(X))
    assert_array_equal(model.predict(X[order]), means[order])
    assert_array_equal([model.predict(X[[i]])[0] for i in range(20)], means[:20])
    single_row_densities = [model.log_density(X[[i]], y[[i]])[0] for i in range(20)]
    assert_array_equal(single_row_densities, densities[:20])
    assert_allclose(model.predict_distribution(X).mean(), means, atol=1e-5)
    joblib.dump(model, tmp_path / "model")
    assert_array_equal(joblib.load(tmp_path / "model", mmap_mode="r").predict(X), means)


def test_density_is_independent_of_row_order_and_batch(incomplete_data):
    X = incomplete_data[0]
    density = ParzenDensity(categorical_features=[2]).fit(X)
    scores = density.score_samples(X)
    assert_array_equal([density.score_samples(X[[i]])[0] for i in range(20)], scores[:20])
    assert_array_equal(pickle.loads(pickle.dumps(density)).score_samples(X[::-1]), scores[::-1])
    probabilities = density.query(X, 2).probabilities
    assert_array_equal(density.query(X[5:9], 2).probabilities, probabilities[5:9])


@pytest.mark.parametrize("n_rows", [100, 400])
def test_intervals_and_densities_are_bit_identical_in_any_batch(n_rows):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(n_rows, 1)) + 0.4 * rng.normal(size=(n_rows, 11))
    X = table[:, :10]
    rows = mask_cells(table[:16, :10], 0.08, rng)
    conditional = ParzenConditionalDensity(trend="linear", random_state=0).fit(X, table[:, 10])
    blanket_model = MarkovBlanketModel(conditional={0: "parzen"}, random_state=0).fit(X)
    for predict in (
        lambda batch: conditional.predict_distribution(batch).interval(0.9)[0],
        lambda batch: conditional.predict_distribution(batch).std(),
        lambda batch: blanket_model.query(batch, 0).std(),
        ParzenDensity(bandwidth=rng.random(10) + 0.2).fit(X).score_samples,
    ):
        assert_array_equal([predict(row[None])[0] for row in rows], predict(rows))
