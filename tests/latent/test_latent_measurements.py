"""Measurements, weights, criteria and uncertainty. References: StepMix 3.0.0, poLCA 1.6.0.1."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp, softmax
from sklearn.metrics import adjusted_rand_score
from statsmodels.tools.numdiff import approx_fprime, approx_hess

from skmbm import LatentClassModel, NotPositiveDefiniteError
from skmbm.plot import plot_class_profiles


def make_mixed_table():
    rng = np.random.RandomState(0)  # Its stream never changes.
    classes = rng.choice(3, 400, p=[0.5, 0.3, 0.2])
    means = np.array([[0, 0, 50], [3, 0, 80], [0, 4, 20]])[classes]
    scales = np.array([[1, 1, 10], [0.5, 2, 10], [1, 1, 20]])[classes]
    table = pd.DataFrame(means + rng.normal(size=(400, 3)) * scales, columns=list("xyz"))
    for name in "ab":
        table[name] = np.where(rng.rand(400) < np.array([0.9, 0.2, 0.5])[classes], 1.0, 0.0)
    return table.mask(rng.rand(400, 5) < 0.15), classes


X, CLASSES = make_mixed_table()


def fit_model(table, *args, sample_weight=None, **parameters):
    return LatentClassModel(*args, random_state=0, **parameters).fit(table, None, sample_weight)


@pytest.fixture(scope="module")
def model():
    return fit_model(X)


def test_classes_of_measurements_and_labels_are_recovered(model):
    assert (model.n_classes_, model.notes_) == (3, [])
    assert (list(model.means_), list(model.profiles_)) == (list("xyz"), list("ab"))
    assert adjusted_rand_score(CLASSES, model.predict(X)) > 0.9
    assert_allclose(model.means_["z"], X.z.groupby(CLASSES).mean(), atol=2)
    assert_allclose(model.std_devs_["y"], [1, 2, 1], rtol=0.2)
    assert model.log_likelihood_ == pytest.approx(model.score(X) * len(X))


@pytest.mark.parametrize("shape", [(20, 2), (300, 1), (60, 30)])
def test_one_normal_population_is_one_class(shape):
    assert fit_model(np.random.default_rng(0).normal(size=shape)).n_classes_ == 1


def test_likelihood_and_criteria_agree_with_stepmix():
    scores = fit_model(X, 3, prior=None).scores_
    expected = {"log_likelihood": -2861.6444, "aic": 5775.2889, "bic": 5879.067, "caic": 5905.067}
    expected |= {"entropy": 18.9049, "separation": 0.957}
    expected["adjusted_bic"] = 5952.3453 - 26 * np.log(400)  # StepMix adds log(rows) to Sclove's.
    assert {name: scores[name][0] for name in expected} == pytest.approx(expected, abs=2e-3)


def test_penguins_agree_with_stepmix(data_directory):
    penguins = pd.read_csv(data_directory / "penguins.csv").filter(regex="_mm|_g")
    assert fit_model(penguins, 3, prior=None).log_likelihood_ == pytest.approx(-5344.0237, abs=1e-3)


def test_criteria_and_standard_errors_agree_with_polca(data_directory):
    table = pd.read_csv(data_directory / "carcinoma.csv")
    scores = fit_model(table, prior=None).scores_
    assert_allclose(scores["aic"][1:3], [664.5136746, 633.4099576], atol=0.01)
    assert_allclose(scores["bic"][1:3], [706.0739440, 697.1357039], atol=0.01)
    errors = fit_model(table, 2, prior=None).standard_errors(table)
    assert_allclose(errors.weights, 0.04633576, rtol=1e-3)
    # poLCA takes the outer products of the scores, which agree with the Hessian only in the limit.
    assert_allclose(errors.profiles["C"][:, 0], [0.05886992, 0], rtol=0.1, atol=1e-6)


def test_standard_errors_match_the_finite_difference_hessian():
    table = X[["x", "z", "a"]]
    model = fit_model(table, 2, prior=None, tol=1e-14)
    values = table[["x", "z"]].to_numpy()[:, :, None]
    observed_labels = table.a.to_numpy()[:, None]

    def to_parameters(free_parameters):
        probabilities = softmax(np.column_stack([np.zeros(3), free_parameters[:3]]), axis=1)
        return np.r_[
            probabilities[0],
            probabilities[1:, 1],
            free_parameters[3:7],
            np.exp(free_parameters[7:]),
        ]

    def compute_log_likelihood(free_parameters):
        weights, probabilities, means, scales = np.split(to_parameters(free_parameters), [2, 4, 8])
        normal = stats.norm.logpdf(values, means.reshape(2, 2), scales.reshape(2, 2))
        label = np.nan_to_num(
            np.log(observed_labels * probabilities + (1 - observed_labels) * (1 - probabilities))
        )
        return logsumexp(np.log(weights) + np.nansum(normal, axis=1) + label, axis=1).sum()

    odds = np.vstack([model.weights_, model.profiles_["a"]])
    log_stds = np.log([*model.std_devs_.values()]).ravel()
    free_parameters = np.r_[np.log(odds[:, 1] / odds[:, 0]), *model.means_.values(), log_stds]
    jacobian = approx_fprime(free_parameters, to_parameters, centered=True)
    expected = (
        np.diag(
            jacobian
            @ np.linalg.inv(-approx_hess(free_parameters, compute_log_likelihood))
            @ jacobian.T
        )
        ** 0.5
    )
    weights, profiles, means, std_devs = model.standard_errors(table)
    actual = np.r_[weights, profiles["a"][:, 1], *means.values(), *std_devs.values()]
    assert_allclose(actual, expected, rtol=1e-3)


def test_standard_errors_raise_where_undefined(model):
    with pytest.raises(ValueError, match="rows and the sample_weight that fit saw"):
        model.standard_errors(X[:100])
    with pytest.raises(NotPositiveDefiniteError, match="Fit fewer classes"):
        fit_model(X[["a", "b"]], 2, prior=None).standard_errors(X[["a", "b"]])


def test_bootstrap_test_rejects_only_with_too_few_classes():
    underfit_result = fit_model(X, 2, n_init=3).likelihood_ratio_test(X, 9)
    gain = fit_model(X, 3).log_likelihood_ - fit_model(X, 2).log_likelihood_
    assert (underfit_result.p_value, underfit_result.statistic) == (
        0.1,
        pytest.approx(2 * gain, abs=0.1),
    )
    small_tables = [np.random.default_rng(seed).normal(size=(40, 1)) for seed in range(12)]
    p_values = [
        fit_model(small_table, 1, n_init=1).likelihood_ratio_test(small_table, 4).p_value
        for small_table in small_tables
    ]
    assert np.mean(p_values) == pytest.approx(
        0.6, abs=3 * np.sqrt(0.08 / 12)
    )  # Uniform on 0.2 to 1.
    with parallel_config("multiprocessing"):
        parallel_result = fit_model(X, 2, n_init=3, n_jobs=2).likelihood_ratio_test(X, 9)
    assert_array_equal(parallel_result.null_statistics, underfit_result.null_statistics)


@pytest.mark.parametrize("columns", [list("ab"), list("xyzab")])
def test_sample_weight_is_equivalent_to_repeating_rows(columns):
    weights = np.random.default_rng(0).integers(4, size=len(X))
    table = X[columns].copy()
    table.loc[weights.argmin(), "a"] = 7  # A label that occurs only in a zero-weight row.
    repeated_table = table.loc[table.index.repeat(weights)]
    weighted = fit_model(table, 2, sample_weight=weights)
    repeated = fit_model(repeated_table, 2)
    for name, scores in repeated.scores_.items():
        assert_allclose(weighted.scores_[name], scores)
    assert weighted.score(table, sample_weight=weights) == pytest.approx(
        repeated.score(repeated_table)
    )
    assert weighted.log_evidence(table, sample_weight=weights) == pytest.approx(
        repeated.log_evidence(repeated_table)
    )
    assert_allclose(
        weighted.standard_errors(table, sample_weight=weights).weights,
        repeated.standard_errors(repeated_table).weights,
    )
    with pytest.raises(ValueError, match="whole numbers"):
        weighted.likelihood_ratio_test(table, sample_weight=weights / 2)


def test_evidence_supports_measurements_or_raises_with_their_names(model):
    for method in "cs-map", "bic-map":
        assert model.log_evidence(X, method) == pytest.approx(model.scores_[method][2], abs=0.01)
    bic = fit_model(X, 3, prior=None).scores_["bic"][0]
    assert model.log_evidence(X, "bic-ml") == pytest.approx(np.log(6) - bic / 2)
    assert model.log_evidence(X, "cs-ml") == pytest.approx(model.scores_["cs-map"][2], abs=2)
    for method in "laplace", "mcmc":
        with pytest.raises(ValueError, match="measurements 'x', 'y', 'z'"):
            model.log_evidence(X, method)


def test_predictions_follow_from_the_joint_density(model):
    X_missing = X.assign(z=np.nan)
    distribution = model.query(X, "z")
    ratios = model.score_samples(X.assign(z=40.0)) - model.score_samples(X_missing)
    assert_allclose(distribution.logpdf(40.0), ratios)
    assert_allclose(model.transform(X_missing)[:, 2], distribution.mean())
    for method in model.predict_proba, model.score_samples, model.transform:
        assert_array_equal(method(X[::-1])[::-1], method(X))
        assert_array_equal(method(X[130:131]), method(X)[130:131])
    assert model.transform(X[:0]).shape == (0, 5)
    samples = model.sample(20_000).z
    assert (
        stats.kstest(
            samples, lambda z: model.query(X_missing[:1] * np.nan, "z").cdf(z[:, None])[:, 0]
        ).pvalue
        > 0.001
    )


def test_fit_is_invariant_to_units_and_library(model):
    days = pd.Timestamp("2020") + pd.to_timedelta(X.y, "D")
    table = pl.from_pandas(X.assign(x=X.x * 1e-9, y=days, z=X.z + 1e9))
    other_model = fit_model(table)
    assert_allclose(other_model.predict_proba(table), model.predict_proba(X), atol=1e-4)
    assert other_model.sample(2).schema == table.schema


def test_an_outlier_does_not_affect_the_classes(model):
    table = X.copy()
    table.loc[X.z.first_valid_index(), "z"] = 5e7
    with pytest.warns(UserWarning, match="outlier"):
        assert adjusted_rand_score(fit_model(table, 3).predict(table), model.predict(X)) > 0.98


@pytest.mark.parametrize("prior", [1.0, None])
def test_zero_inflated_samples_preserve_range_and_mean(prior):
    rng = np.random.default_rng(0)
    costs = (rng.random(500) < 0.3) * rng.exponential(100, 500).round()
    model = fit_model(costs[:, None], 2, prior=prior)
    samples = model.sample(50_000)[:, 0]
    assert samples.min() == model.query([[np.nan]], 0).ppf(1e-4) == 0
    assert not np.any(samples % 1)
    assert samples.mean() == pytest.approx(costs.mean(), rel=0.04)
    assert "whole numbers in 0" in model.notes_[0]
    assert "single value of 0" in model.notes_[1]


@pytest.mark.parametrize(
    ("categorical_features", "expected_measurements"),
    [
        ("auto", ["age", "dose"]),
        ("from_dtype", ["scale", "half", "age", "dose"]),
        (["age"], ["scale", "half", "dose"]),
        ("all", []),
    ],
)
def test_which_numbers_are_measurements(categorical_features, expected_measurements):
    row = np.arange(120)
    columns = {"scale": row % 20, "half": row % 9 / 2, "age": row % 21, "dose": row % 12 / 7}
    model = fit_model(
        pd.DataFrame(columns).assign(fixed=1.5), 1, categorical_features=categorical_features
    )
    assert list(model.means_) == expected_measurements


def test_successive_halving_on_subsamples_finds_a_rare_class():
    rng = np.random.default_rng(0)
    classes = rng.choice(3, 12_000, p=[0.6, 0.395, 0.005])
    rows = rng.normal(size=(12_000, 4)) + 4 * np.eye(3, 4)[classes]
    model = fit_model(rows, n_jobs=2)
    assert model.weights_ == pytest.approx(np.bincount(classes) / 12_000, abs=0.002)
    assert_array_equal(fit_model(rows).weights_, model.weights_)


def test_profiles_are_plotted_with_their_intervals():
    table = X.rename(columns={"a": r"$\cost{$"})
    model = fit_model(table, 3)
    errors = model.standard_errors(table)
    ax = plot_class_profiles(model, errors=errors)
    ax.figure.canvas.draw()
    names = [label.get_text() for label in ax.get_xticklabels()]
    assert names == [r"$\cost{$: 1.0", "b: 1.0", "x", "y", "z"]
    assert ax.lines[2].get_ydata()[1] == model.profiles_["b"][2, 1]
    bar = ax.collections[2].get_segments()[1]
    assert np.ptp(bar[:, 1]) == pytest.approx(3.92 * errors.profiles["b"][2, 1])
    single_column_ax = plot_class_profiles(model, "z")
    assert model.weights_ @ [
        line.get_ydata()[0] for line in single_column_ax.lines
    ] == pytest.approx(0)
    plt.close("all")
