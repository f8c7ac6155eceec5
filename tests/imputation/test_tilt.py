"""The tilt's kernel, its derivatives and its fit, against NumPy references."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

from skmbm.imputation.conditionals.normal import compute_truncated_normal_quantiles
from skmbm.imputation.conditionals.quasi_newton import update_direction
from skmbm.imputation.conditionals.tilt import (
    ExponentialTilt,
    TiltBatch,
    flatten_simd_blocks,
    to_simd_blocks,
)
from skmbm.imputation.features.basis import FeatureBasis
from skmbm.imputation.grid_kernels import truncate_bins
from skmbm.imputation.grids import CategoricalGrid, NumericGrid, ValueLimits
from skmbm.imputation.initialization import draw_bootstrap_weights

N_ROWS = 203
RNG = np.random.default_rng(0)
FEATURES = np.vstack([np.ones(N_ROWS), RNG.normal(size=(2, N_ROWS))]).astype(np.float32)
VALUES = np.exp(0.5 * FEATURES[1] + 0.5 * RNG.normal(size=N_ROWS))
GRID = NumericGrid.from_values(VALUES, np.ones(N_ROWS), ValueLimits(0))
TERMS = np.array([[0, 0, 0], [1, 0, 0], [2, 1, 1], [2, 0, 2]])
ROWS = np.arange(N_ROWS)
WEIGHTS = RNG.exponential(size=N_ROWS)
OFFSETS = RNG.normal(size=(len(GRID.masses), N_ROWS))
COEFFICIENTS = RNG.normal(0, 0.2, len(TERMS) + len(GRID.masses))
TILT = ExponentialTilt.from_terms(GRID, TERMS, np.full(len(TERMS), 1e-3), COEFFICIENTS)
BATCH = TiltBatch.from_values(GRID, ROWS, VALUES, WEIGHTS, to_simd_blocks(OFFSETS))
STATISTICS = flatten_simd_blocks(BATCH.targets)[:, :N_ROWS]
INPUTS = TILT.gather_inputs(FEATURES, ROWS)
PRODUCTS = FEATURES[TERMS[:, 0]] * FEATURES[TERMS[:, 1]]


def compute_logits(coefficients):
    slopes = coefficients[: len(TERMS)]
    bin_intercepts = coefficients[len(TERMS) :]
    tilts = (GRID.statistics[TERMS[:, 2]].T * slopes) @ PRODUCTS
    return (np.log(GRID.masses) + bin_intercepts)[:, None] + tilts + OFFSETS


def compute_log_posterior(coefficients):
    log_likelihoods = coefficients[: len(TERMS)] @ (PRODUCTS * STATISTICS[TERMS[:, 2]])
    log_likelihoods += coefficients[len(TERMS) :][BATCH.bins] - special.logsumexp(
        compute_logits(coefficients), axis=0
    )
    return WEIGHTS @ log_likelihoods - TILT.precisions @ coefficients**2 / 2


def test_probabilities():
    assert_allclose(
        TILT.predict_proba(INPUTS, BATCH)[:, :N_ROWS],
        special.softmax(compute_logits(COEFFICIENTS), 0),
        atol=1e-5,
    )


@pytest.mark.parametrize("is_categorical", [False, True])
def test_information_and_leverages_equal_sums_over_bins(is_categorical, monkeypatch):
    monkeypatch.setattr("skmbm.imputation.conditionals.tilt._BLOCKS_PER_CHUNK", 5)
    values = ROWS % 3 * 1.0 if is_categorical else VALUES
    grid = CategoricalGrid.from_codes(values, WEIGHTS, 3) if is_categorical else GRID
    terms = np.r_[TERMS, [[1, 0, 2], [2, 2, 0]]]
    n_bins = len(grid.masses)
    batch = TiltBatch.from_values(grid, ROWS, values, WEIGHTS)
    tilt = ExponentialTilt.from_terms(grid, terms, np.ones(6), np.zeros(6 + n_bins))
    tilt = tilt.fit_coefficients(INPUTS, batch, 1.0)
    probabilities = tilt.predict_proba(INPUTS, batch)[:, :N_ROWS]

    def compute_row_information(products):
        term_scores = products[:, None] * grid.statistics[terms[:, 2], :, None]
        scores = np.concatenate([term_scores, np.eye(n_bins)[..., None].repeat(N_ROWS, 2)])
        scores -= (scores * probabilities).sum(axis=1, keepdims=True)
        return np.einsum("akr,bkr->abr", scores * probabilities * WEIGHTS, scores)

    products = FEATURES[terms[:, 0]] * FEATURES[terms[:, 1]]
    actual = tilt.compute_information(INPUTS, batch)
    assert_allclose(actual, compute_row_information(products).sum(axis=2), rtol=1e-3, atol=1e-3)
    centered = products - np.average(products, 1, WEIGHTS)[:, None]
    expected = np.tensordot(tilt.covariance[:6, :6], compute_row_information(centered)[:6, :6])
    assert_allclose(tilt.compute_leverages(INPUTS, batch), expected, atol=1e-5)


def test_values_are_drawn_by_mass_within_their_span():
    low = np.array([0, 20, 30])
    high = np.array([len(GRID.values), 21, 37])
    uniforms = np.random.default_rng(0).random((50, 3))
    masses = GRID.cumulative[low] + uniforms * (GRID.cumulative[high] - GRID.cumulative[low])
    expected = GRID.values[GRID.cumulative.searchsorted(masses, "right") - 1]
    assert_array_equal(GRID.draw_values(low, high, uniforms), expected)


@pytest.fixture(scope="module")
def reference_fit():
    return optimize.minimize(lambda values: -compute_log_posterior(values), COEFFICIENTS, tol=0.01)


@pytest.mark.parametrize("covariance_factor", [None, 1e-3, 30])
def test_the_fit_reaches_the_mode_from_any_inverse_hessian(reference_fit, covariance_factor):
    covariance = (
        reference_fit.hess_inv * covariance_factor if covariance_factor else TILT.covariance
    )
    initial = replace(TILT, coefficients=COEFFICIENTS.copy(), covariance=covariance.copy())
    actual = initial.fit_coefficients(INPUTS, BATCH, 1e-6).coefficients
    assert compute_log_posterior(actual) == pytest.approx(-reference_fit.fun, abs=0.01)
    assert_array_equal(initial.coefficients, COEFFICIENTS)
    assert_array_equal(initial.covariance, covariance)


def test_low_rank_updates_equal_the_bfgs_formula():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(6, 6))
    hessian = root @ root.T + np.eye(6)
    expected = np.eye(6)
    vectors = np.zeros((4, 6))
    updates = np.empty((4, 2, 6))
    for count in range(1, 5):
        point, step, gradient, _ = vectors.copy()
        new_gradient = 1 - hessian @ (point + step)
        gain = update_direction(vectors, new_gradient, new_gradient.copy(), updates[:count], 0.5)
        if count > 1:
            curvature = step @ (gradient - new_gradient)
            factor = np.eye(6) - np.outer(step, gradient - new_gradient) / curvature
            expected = factor @ expected @ factor.T + np.outer(step, step) / curvature
        assert gain == pytest.approx(new_gradient @ expected @ new_gradient / 2)
        assert_allclose(vectors[1] * (1 + 0.5 * np.sqrt(gain)), expected @ new_gradient)


def test_random_prior_means_give_the_prior_variance_to_a_term_without_data():
    rng = np.random.default_rng(0)
    tilt = replace(TILT, precisions=np.r_[1e-3, 1e-3, 4.0, 4.0, TILT.precisions[4:]])
    inputs = tilt.gather_inputs(FEATURES * np.float32([[1], [1], [0]]), ROWS)
    tilt = tilt.fit_coefficients(inputs, BATCH, 1e-3)
    draws = [
        tilt.refit_coefficients(inputs, BATCH, tilt.sample_prior_means(rng)).coefficients[2:4]
        for _ in range(200)
    ]
    assert np.std(draws) == pytest.approx(0.5, rel=0.12)


def test_truncation_weights_each_bin_by_its_mass_in_the_span():
    spans = np.sort(np.random.default_rng(0).integers(len(GRID.values) + 1, size=(2, 50)), axis=0)
    spans[:, 0] = 7  # An empty span.
    offsets = to_simd_blocks(np.ones((len(GRID.masses), 50)))
    truncate_bins(to_simd_blocks(GRID.positions[spans]), -1e9, offsets)
    indices = np.arange(len(GRID.values))[:, None]
    is_included = (spans[0] <= indices) & (indices < spans[1]) | (spans[0] == spans[1])
    masses = np.add.reduceat(np.diff(GRID.cumulative)[:, None] * is_included, GRID.bin_offsets[:-1])
    actual = np.exp(flatten_simd_blocks(offsets)[:, :50] - 1)
    assert_allclose(actual, masses / GRID.masses[:, None], rtol=1e-4)


def test_the_fit_matches_the_moments_of_its_terms():
    probabilities = TILT.fit_coefficients(INPUTS, BATCH, 1e-5).predict_proba(INPUTS, BATCH)[
        :, :N_ROWS
    ]
    expected, observed = (
        (PRODUCTS * statistics[TERMS[:, 2]]) @ WEIGHTS
        for statistics in (GRID.statistics @ probabilities, STATISTICS)
    )
    assert_allclose(expected, observed, atol=0.1)


def test_bins_are_drawn_with_their_probabilities():
    rows = np.zeros(4000, np.intp)
    uniforms = (np.arange(4000) + 0.5) / 4000
    bins = TILT.draw_bins(
        TILT.gather_inputs(FEATURES, rows), uniforms, to_simd_blocks(OFFSETS[:, rows])
    )
    frequencies = np.bincount(bins, minlength=len(GRID.masses)) / 4000
    assert_allclose(frequencies, special.softmax(compute_logits(COEFFICIENTS)[:, 0]), atol=1 / 2000)


def test_statistics_of_observed_values():
    standardized = (VALUES - GRID.center) / GRID.scale
    scores = np.interp(VALUES, *GRID.knots[:2])
    expected = [standardized, scores, scores**2 / 2, standardized**2 / 2]
    assert_allclose(STATISTICS, expected, atol=1e-5)


def test_numeric_feature_expansion():
    grid = NumericGrid.from_values(
        np.r_[VALUES, np.zeros(40)], np.ones(N_ROWS + 40), ValueLimits(0)
    )
    values = np.r_[VALUES, 0, -50, 1e6, np.nan]
    standardized = (values - grid.center) / grid.scale
    scores = np.interp(values, *grid.knots[:2])
    assert_array_equal(grid.find_bins(values[:-1]), grid.edges.searchsorted(values[:-1]))
    excess = np.maximum(np.abs(standardized) - 4, 0)
    standardized += np.sign(standardized) * (np.log1p(excess) - excess)
    hyperbola_terms = (
        np.interp(scores, grid.knots[1], np.sqrt(1 + 4 * grid.knots[1] ** 2)) * 1.2 - 2.4
    )
    sine_terms = np.interp(scores, grid.knots[1], np.sin(2.2 * grid.knots[1])) * 1.4
    expected = np.nan_to_num([standardized, scores, hyperbola_terms, sine_terms, values == 0])
    assert_allclose(
        FeatureBasis.from_grids({0: grid}, {}).expand_column(0, values), expected, atol=1e-5
    )


@pytest.mark.parametrize("variance", [1.0, 2.0])
def test_bootstrap_weights_have_the_stated_variance(variance):
    weights = draw_bootstrap_weights(np.ones(40_000), np.random.default_rng(0), variance)
    assert weights.mean() == pytest.approx(1)
    assert weights.var() == pytest.approx(variance, rel=0.06)  # Four standard errors.


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (-np.inf, np.inf), (30, np.inf), (-9, -8)])
def test_truncated_normal(low, high):
    uniforms = np.arange(0.05, 1, 0.1)
    bounds = np.full((10, 2), [low, high], float)
    drawn = np.sort(compute_truncated_normal_quantiles(*bounds.T, uniforms))
    assert_allclose(drawn, stats.truncnorm.ppf(uniforms, low, high), rtol=1e-6)


def test_initial_quantiles_invert_the_normal_scores():
    scores = np.random.default_rng(0).normal(size=1000)
    ranks = GRID.cumulative[GRID.values.searchsorted(GRID.compute_quantiles(scores))]
    assert_allclose(ranks, special.ndtr(scores) * GRID.cumulative[-1], atol=1.2)
