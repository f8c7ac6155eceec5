import numpy as np
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from skmbm import MarkovBlanketModel
from skmbm._runtime.random import generate_seeds
from skmbm.models.base import TrainingRows
from skmbm.models.gaussian_fit import fit_gaussian, fit_shrunk_gaussian
from skmbm.models.random_effects import fit_random_effects
from skmbm.table.layout import Layout
from tests.masking import mask_cells


def make_numeric_layout(n_columns):
    return Layout(np.zeros(n_columns, int), np.zeros(n_columns), np.zeros(n_columns, bool))


def make_correlated_rows(n_rows, n_columns, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n_rows, n_columns)) @ rng.normal(size=(n_columns, n_columns)) + 3


def compute_conditional_moments(mean, covariance, row):
    observed_mask = ~np.isnan(row)
    gain = covariance[:, observed_mask] @ np.linalg.inv(covariance[observed_mask][:, observed_mask])
    return mean + gain @ (row - mean)[observed_mask], covariance - gain @ covariance[observed_mask]


def test_on_complete_data_linear_is_the_maximum_likelihood_gaussian():
    X = make_correlated_rows(80, 5)
    rows = mask_cells(X[:20], 0.4, 1)
    rows[:, 2] = np.nan
    actual = MarkovBlanketModel(conditional="linear").fit(X).query(rows, 2)
    expected = [
        compute_conditional_moments(X.mean(axis=0), np.cov(X.T, ddof=0), row) for row in rows
    ]
    assert_allclose(actual.mean(), [mean[2] for mean, _ in expected], rtol=1e-5)
    assert_allclose(actual.var(), [covariance[2, 2] for _, covariance in expected], rtol=1e-5)


def test_em_matches_closed_form_with_one_incomplete_column():
    X = make_correlated_rows(300, 2)
    observed_mask = X[:, 0] < np.quantile(X[:, 0], 0.7)
    slope, intercept = np.polyfit(*X[observed_mask].T, 1)
    noise = np.var(X[observed_mask, 1] - slope * X[observed_mask, 0])
    X[~observed_mask, 1] = np.nan
    fitted = fit_gaussian(X, make_numeric_layout(2))
    variance = X[:, 0].var()
    assert_allclose(fitted.mean[1], intercept + slope * X[:, 0].mean(), rtol=1e-4)
    expected = [[variance, slope * variance], [slope * variance, noise + slope**2 * variance]]
    assert_allclose(np.linalg.inv(fitted.precision), expected, rtol=1e-3)


def test_draws_follow_the_conditional():
    fitted = fit_gaussian(make_correlated_rows(200, 4) / 2, make_numeric_layout(4))
    n = 20_000
    row = np.array([np.nan, 1.0, np.nan, np.nan])
    mean, covariance = compute_conditional_moments(
        fitted.mean, np.linalg.inv(fitted.precision), row
    )
    samples = fitted.sample_completions(row[None], generate_seeds(n, 0)[None])[0]
    max_covariance = covariance.max()
    assert_allclose(samples.mean(axis=0), mean, atol=4 * np.sqrt(max_covariance / n))
    assert_allclose(np.cov(samples.T), covariance, atol=4 * max_covariance * np.sqrt(2 / n))


def test_binary_probabilities_match_discriminant_analysis():
    rng = np.random.default_rng(0)
    labels = rng.random(400) < 0.3
    X = rng.normal(size=(400, 3)) + labels[:, None] * [1, 0.5, 0]
    model = MarkovBlanketModel(conditional="linear", categorical_features=[3])
    actual = model.fit(np.c_[X, labels]).query(np.c_[X, labels], 3)
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(X, labels).predict_proba(X)
    assert_allclose(actual.probabilities, expected, atol=2e-3)


def test_shrinkage_finds_the_factors_of_a_wide_table():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(60, 3)) @ rng.normal(size=(3, 120)) / np.sqrt(3)
    X_true = signal + 0.3 * rng.normal(size=signal.shape)
    missing_mask, holdout_mask = rng.random((2, *X_true.shape)) < 0.12
    table = np.where(missing_mask, np.nan, X_true)
    _, fitted = fit_shrunk_gaussian(table, holdout_mask & ~missing_mask, make_numeric_layout(120))
    assert np.std((fitted.predict_moments(table, missing_mask).means - X_true)[missing_mask]) < 0.35


def test_loo_predictions_match_regression_without_the_row():
    X = make_correlated_rows(40, 4) / 3
    training_rows = TrainingRows(X, np.arange(40.0), np.full(40, 1 / 40))
    actual = fit_gaussian(X, make_numeric_layout(4)).predict_loo(
        training_rows, np.ones(X.shape, bool)
    )
    for i in range(40):
        other_rows = np.delete(X, i, axis=0)
        row = np.where(np.arange(4) == i % 4, np.nan, X[i])
        expected = compute_conditional_moments(other_rows.mean(axis=0), np.cov(other_rows.T), row)[
            0
        ]
        assert_allclose(actual.means[i, i % 4], expected[i % 4], atol=1e-5)


def test_loo_residual_conditions_on_other_observed_cells():
    fitted = fit_gaussian(make_correlated_rows(100, 5) / 3, make_numeric_layout(5))
    row = np.array([1.0, np.nan, 0.5, np.nan, 2.0])
    loo_residuals, variances = fitted.compute_loo_residuals(row[None], np.zeros(1))
    mean, covariance = compute_conditional_moments(
        fitted.mean, np.linalg.inv(fitted.precision), np.r_[np.nan, row[1:]]
    )
    assert_allclose([loo_residuals[0, 0], variances[0, 0]], [1 - mean[0], covariance[0, 0]])


def fit_shop_effects(n_labels, n_rows):
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 2, n_labels)
    shop = rng.integers(n_labels, size=n_rows)
    x = rng.normal(size=n_rows)
    table = np.c_[shop, x, effects[shop] + x + rng.normal(size=n_rows)]
    layout = Layout(np.array([n_labels, 0, 0]), np.zeros(3), np.zeros(3, bool))
    return table, fit_random_effects(table, layout, np.array([0]), np.ones(n_rows))


def test_random_effects_are_best_linear_unbiased_predictions():
    table, fitted = fit_shop_effects(600, 2400)
    shop = table[:, 0].astype(int)
    counts = np.bincount(shop, minlength=600)
    sums = np.bincount(shop, table[:, 2] - table[:, 1], 600)
    rows = np.c_[np.r_[np.arange(600), np.nan], np.ones(601), np.full(601, np.nan)]
    actual = fitted.predict_moments(rows, np.isnan(rows))
    assert np.abs(actual.means[:600, 2] - 1 - sums / (counts + 1 / 4)).mean() < 0.06
    assert_allclose(actual.variances[:, 2], 1 + 1 / (np.r_[counts, 0] + 1 / 4), rtol=0.15)


def test_random_effects_probabilities_match_bayes_rule_and_samples():
    (table, fitted) = fit_shop_effects(40, 4000)
    n = 20_000
    row = np.array([[np.nan, 0.5, 2.0]])
    shop = table[:, 0].astype(int)
    level = table[:, 2] - table[:, 1]
    odds = np.bincount(shop) * np.exp(
        -((1.5 - np.bincount(shop, level) / np.bincount(shop)) ** 2) / 2
    )
    probabilities = fitted.predict_distribution(row, 0)[0]
    assert_allclose(probabilities, odds / odds.sum(), atol=0.006)
    samples = fitted.sample_completions(row, generate_seeds(n, 0)[None])[0, :, 0].astype(int)
    assert_allclose(
        np.bincount(samples, minlength=40) / n, probabilities, atol=4 * np.sqrt(0.1 / n)
    )


def test_random_effects_are_finite_when_a_label_determines_other_columns():
    rng = np.random.default_rng(0)
    model = rng.integers(38, size=150)
    table = np.c_[model, model % 15, model % 7, model % 3, model / 10 + rng.normal(size=150)]
    layout = Layout(np.array([38, 15, 7, 3, 0]), np.zeros(5), np.zeros(5, bool))
    table = mask_cells(table, 0.1, rng)
    fitted = fit_random_effects(table, layout, np.array([0]), np.ones(150))
    rows = np.c_[np.arange(38), np.full((38, 4), np.nan)]
    assert np.mean(fitted.predict_distribution(rows, 3).argmax(axis=1) == np.arange(38) % 3) > 0.85
    assert_allclose(fitted.predict_distribution(table * [np.nan, 1, 1, 1, 1], 0).sum(axis=1), 1)
