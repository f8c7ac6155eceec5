"""The kernels and the likelihood, against dense Gaussian algebra."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from skmbm.groups.intercept_model import Grouping
from skmbm.groups.kernels import write_row_terms
from skmbm.groups.likelihood import ProcessPosterior, ProcessPrior, build_initial_points
from skmbm.groups.panel_index import GroupKeys, PanelIndex
from skmbm.groups.season import Season
from skmbm.groups.state_space import GroupProcess, ObservedSeries

TEMPORAL_PROCESS = GroupProcess(
    np.r_[np.log([0.2, 0.5, 0.4, 1.5, 0.7, 2.0]), np.log(0.3), 0.4], 0.7
)
STATIC_PROCESS = GroupProcess(np.r_[np.log([0.2, 0.5]), np.log(0.3), 0.4], None)


def make_irregular_series(process):
    """Return groups of 1, 9 and 6 rows, with irregular, tied and missing times."""
    rng = np.random.default_rng(0)
    groups = np.repeat([4, 7, 9], [1, 9, 6])
    times = rng.exponential(size=16).cumsum()
    times[4] = times[3]
    times[9] = np.nan
    panel = PanelIndex(GroupKeys(groups, None if process.time_unit is None else times))
    return ObservedSeries(panel, rng.random(16) < 0.7, rng.normal(size=(16, 1)), rng.random(16) / 5)


def compute_dense_covariances(process, series):
    """Return the covariance of the signal, and the variance of each row's noise."""
    noise, intercept_variance, *temporal_parameters = np.exp(process.parameters[:-2])
    slope = np.exp(process.parameters[-2])
    intercept_loading = process.parameters[-1]
    groups, times, _ = series.panel.keys
    inputs = series.slope_inputs[:, 0]
    loading = np.sqrt(intercept_variance) + intercept_loading * inputs
    signal = np.outer(loading, loading) + slope * np.outer(inputs, inputs)
    noise = noise + series.imputation_variance
    if temporal_parameters:
        rough, rough_range, smooth, smooth_range = temporal_parameters
        lags = np.abs(times[:, None] - times) / process.time_unit
        matern = (1 + lags / smooth_range) * np.exp(-lags / smooth_range)
        signal += np.nan_to_num(rough * np.exp(-lags / rough_range) + smooth * matern)
        noise += np.isnan(times) * (rough + smooth)
    return signal * (groups[:, None] == groups), noise


@pytest.mark.parametrize("process", [TEMPORAL_PROCESS, STATIC_PROCESS])
def test_each_row_is_predicted_from_the_other_observed_rows(process):
    series = make_irregular_series(process)
    signal, noise = compute_dense_covariances(process, series)
    covariance = signal + np.diag(noise)
    values = np.random.default_rng(1).normal(size=(16, 2))
    means, variances = process.build_state_space(series).predict_loo(values)
    for row in range(16):
        conditioning_mask = series.observed & (np.arange(16) != row)
        weights = np.linalg.solve(
            covariance[np.ix_(conditioning_mask, conditioning_mask)],
            covariance[conditioning_mask, row],
        )
        np.testing.assert_allclose(means[row], weights @ values[conditioning_mask], atol=1e-7)
        expected = covariance[row, row] - weights @ covariance[conditioning_mask, row]
        assert variances[row] == pytest.approx(expected)


@pytest.mark.parametrize("process", [TEMPORAL_PROCESS, STATIC_PROCESS])
def test_sampled_signals_match_posterior(process):
    series = make_irregular_series(process)
    rng = np.random.default_rng(2)
    n_draws = 20_000
    (signal, noise) = compute_dense_covariances(process, series)
    observed_mask = series.observed
    values = rng.normal(size=16)
    weights = np.linalg.solve(
        (signal + np.diag(noise))[np.ix_(observed_mask, observed_mask)], signal[observed_mask]
    ).T
    covariance = signal - weights @ signal[observed_mask]
    draws = process.build_state_space(series).sample_signal(np.tile(values[:, None], n_draws), rng)
    variances = covariance.diagonal()
    assert (
        np.abs(draws.mean(axis=1) - weights @ values[observed_mask])
        < 4 * np.sqrt(variances / n_draws)
    ).all()
    errors = np.sqrt((np.outer(variances, variances) + covariance**2) / n_draws)
    assert (np.abs(np.cov(draws) - covariance) < 4.5 * errors).all()


def test_drifting_season_matches_dense_covariance():
    series = make_irregular_series(TEMPORAL_PROCESS)
    times = series.panel.keys.times
    profiles = np.sin(np.linspace(0, 2 * np.pi, 9))[None, :, None]
    frequencies = np.array([0.2, 0.4])
    season = Season(np.array([5.0]), profiles, frequencies, frequencies, 0.0, 0.0, np.empty((0, 1)))
    parameters = np.insert(TEMPORAL_PROCESS.parameters, 6, np.log([0.3, 4.0, 0.6, 9.0]))
    process = GroupProcess(parameters, TEMPORAL_PROCESS.time_unit, season)
    signal, noise = compute_dense_covariances(TEMPORAL_PROCESS, series)
    profile, harmonics = np.hsplit(season.build_drift_inputs(series.panel), [1])
    lags = np.abs(times[:, None] - times) / process.time_unit
    drift = 0.3 * profile @ profile.T * np.exp(-lags / 4)
    drift += 0.6 * harmonics @ harmonics.T * np.exp(-lags / 9)
    covariance = signal + np.nan_to_num(drift) * (signal != 0) + np.diag(noise)
    values = np.random.default_rng(1).normal(size=(16, 3))
    observed_mask = series.observed
    factor = np.linalg.cholesky(covariance[np.ix_(observed_mask, observed_mask)])
    np.testing.assert_allclose(
        process.build_state_space(series).whiten(values),
        np.linalg.solve(factor, values[observed_mask]),
        atol=1e-7,
    )


def test_row_terms_match_their_definition():
    rng = np.random.default_rng(5)
    covariates, inputs, expected, factors = 2 * rng.normal(size=(4, 7, 3))
    knots = np.array([-3.0, -1.0, 0.5, 3.0])
    ramps = np.clip(inputs[:, 1:2], knots[:-1], knots[1:]) - np.clip(0, knots[:-1], knots[1:])
    products = factors[:, [1]] * factors[:, [0]]
    blocks = np.ones((7, 1)), covariates, inputs, expected, covariates[:, 2:] * factors
    expected_terms = np.hstack([*blocks, ramps, products])
    terms = np.empty(expected_terms.shape)
    indices = np.array([2]), np.array([1])
    write_row_terms(covariates, inputs, expected, factors, *indices, knots, 2, terms)
    np.testing.assert_allclose(terms, expected_terms)


def test_mean_scores_match_standardized_group_means():
    rng = np.random.default_rng(6)
    features = np.where(rng.random((40, 3)) < 0.6, np.nan, rng.normal(size=(40, 3)))
    groups = np.arange(40) // 3
    expected = PanelIndex(GroupKeys(groups, None)).standardize_group_means(features).scores
    actual = Grouping(groups).compute_mean_scores(features, np.array([2, 0]))
    np.testing.assert_allclose(actual, expected[:, [2, 0]])


def test_log_posterior_and_gradient_match_dense_reference():
    series = make_irregular_series(TEMPORAL_PROCESS)
    series = series.take(np.flatnonzero(series.observed))
    values = np.random.default_rng(3).normal(size=(len(series.panel), 2))
    prior = ProcessPrior.from_variance(TEMPORAL_PROCESS, 1.0)
    point = TEMPORAL_PROCESS.parameters
    posterior = ProcessPosterior(TEMPORAL_PROCESS, series, values, prior)

    def compute_dense_log_posterior(parameters):
        signal, noise = compute_dense_covariances(
            GroupProcess(parameters, TEMPORAL_PROCESS.time_unit), series
        )
        likelihood = stats.multivariate_normal(cov=signal + np.diag(noise)).logpdf(values.T)
        return likelihood.sum() + stats.norm(*prior).logpdf(parameters).sum()

    evaluation = posterior.evaluate(point)
    assert posterior.evaluate(
        point + 0.3
    ).log_posterior - evaluation.log_posterior == pytest.approx(
        compute_dense_log_posterior(point + 0.3) - compute_dense_log_posterior(point)
    )
    expected_gradient = [
        (compute_dense_log_posterior(point + step) - compute_dense_log_posterior(point - step))
        / 2e-5
        for step in 1e-5 * np.eye(len(point))
    ]
    np.testing.assert_allclose(
        posterior.compute_gradient_and_information(evaluation)[0], expected_gradient, atol=1e-3
    )


def test_scoring_recovers_the_variances_of_groups_and_rows():
    rng = np.random.default_rng(4)
    groups = np.arange(3000) // 6
    values = 2 * rng.normal(size=500)[groups] + 0.5 * rng.normal(size=3000)
    series = ObservedSeries.from_mask(PanelIndex(GroupKeys(groups, None)), np.ones(3000, bool))
    initial_points = build_initial_points(None, 1.0)
    start = GroupProcess(initial_points[0], None)
    result = ProcessPosterior(
        start, series, values[:, None], ProcessPrior.from_variance(start, 1.0)
    ).maximize_objective(initial_points, 10)
    np.testing.assert_allclose(np.exp(result[0].parameters), [0.25, 4.0], rtol=0.15)


def test_sampled_variances_match_posterior():
    rng = np.random.default_rng(6)
    groups = np.arange(120) // 4
    values = (rng.normal(size=30)[groups] + rng.normal(size=120))[:, None]
    series = ObservedSeries.from_mask(PanelIndex(GroupKeys(groups, None)), np.ones(120, bool))
    start = np.zeros(2)
    process = GroupProcess(start, None)
    posterior = ProcessPosterior(process, series, values, ProcessPrior.from_variance(process, 1.0))
    grid = np.mgrid[-0.8:0.8:25j, -2:1.5:25j].reshape(2, -1).T
    weights = softmax([posterior.evaluate(point).log_posterior for point in grid])
    mean = weights @ grid
    std = np.sqrt(np.cov(grid.T, aweights=weights, ddof=0).diagonal())
    draws = np.array([posterior.sample_process(rng).parameters for _ in range(300)])
    assert (np.abs(draws.mean(axis=0) - mean) < 4 * std / np.sqrt(300)).all()
    np.testing.assert_allclose(draws.std(axis=0), std, rtol=4 / np.sqrt(600))
