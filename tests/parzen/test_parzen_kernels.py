"""The SIMD kernels against float64 references, and gradients against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.optimize import approx_fprime
from scipy.special import logsumexp, softmax

from skmbm._runtime import simd
from skmbm._runtime.jit import kernel
from skmbm._runtime.random import generate_seeds
from skmbm.distributions import NumericDistribution
from skmbm.models.conditional import evaluate_log_density
from skmbm.models.parzen import weights
from skmbm.models.parzen.bandwidth import BandwidthConfig, fit_joint_kernels, fit_parzen_conditional
from skmbm.models.parzen.leave_one_out import LeaveOneOutObjective
from skmbm.table.duplicates import find_float_duplicate_groups
from skmbm.table.layout import Layout
from tests.masking import mask_cells

N_LABELS = np.array([0, 3, 0, 0])
LAYOUT = Layout(N_LABELS, np.full(4, 0.01), np.zeros(4, bool))
BANDWIDTHS = np.array([0.4, 0.6, 1.5, 0.3])


def make_mixed_rows(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n_rows, 4))
    rows[:, 1] = rng.integers(3, size=n_rows)
    rows[:, 3] = rows[:, 0] + 0.3 * rows[:, 1] + 0.3 * rows[:, 3]
    return rows


def compute_log_kernels(queries, rows, bandwidths, n_labels):
    """Return the (queries, kernels, axes) log densities of the normalised kernels."""
    offsets = queries[:, None] - rows
    mismatch_weight = np.exp(-0.5 / bandwidths**2)
    labels = -0.5 * (offsets != 0) / bandwidths**2 - np.log1p(
        np.maximum(n_labels - 1, 0) * mismatch_weight
    )
    terms = np.where(n_labels > 0, labels, stats.norm.logpdf(offsets, scale=bandwidths))
    return np.where(np.isnan(offsets), 0, terms)


@kernel
def apply_functions(x, out):
    for i in range(len(x)):
        value = simd.load(x, i)
        simd.store(out, (0, i), simd.exp(value))
        simd.store(out, (1, i), simd.log(simd.absolute(value)))
        simd.store(out, (2, i), simd.reduce_sum(simd.minimum(value, 2.0) / 4 - 1))
        simd.store(out, (3, i), simd.reduce_max(value))


def test_lanes_agree_with_numpy():
    inputs = np.r_[np.linspace(-59, 80, 1595), -61, -1e4, simd.PADDING_LOG_WEIGHT, 1e-30, 1]
    x = simd.to_lanes(inputs)
    out = np.empty((4, *x.shape), np.float32)
    x_float64 = x.astype(float)
    apply_functions(x, out)
    assert_allclose(out[0], np.exp(x_float64) * (x_float64 > -60), rtol=1e-5)
    assert_allclose(out[1], np.log(np.abs(x_float64)), rtol=1e-6, atol=2e-7)
    assert_allclose(out[2, :, 0], (np.minimum(x_float64, 2) / 4 - 1).sum(axis=1), rtol=1e-5)
    assert_array_equal(out[3, :, 0], x.max(axis=1))
    assert_array_equal(simd.from_lanes(simd.to_lanes(np.eye(19)), 19), np.eye(19))


def test_costs_and_their_gradient_match_the_formula():
    rng = np.random.default_rng(0)
    rows = make_mixed_rows(37)
    query = np.array([0.3, 1.0, np.nan, -0.2])
    costs = rng.random((4, 3), np.float32)
    score_gradients = rng.normal(size=37)
    metric = weights.KernelMetric(np.arange(4), np.arange(4), costs)
    values = weights.to_simd_layout(rows)
    blocks = np.arange(3, dtype=np.uint32)
    scores = weights.build_simd_log_weights(37)
    gradient = np.zeros((4, 3))
    weights.subtract_costs(scores, values, blocks, metric, query)
    weights.add_cost_gradient(
        gradient, simd.to_lanes(score_gradients), values, blocks, metric, query
    )
    distances = np.nan_to_num(np.abs(rows - query))
    terms = np.stack([distances > 0, distances, distances**2], axis=2)
    assert_allclose(scores.ravel()[:37], -(terms * costs).sum(axis=(1, 2)), rtol=1e-5)
    assert_allclose(gradient, -np.tensordot(score_gradients, terms, 1), rtol=1e-4)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.003, 0), (1, 300)], ids=str)
def test_joint_density_is_eq_6_for_narrow_kernels_and_distant_points_too(scale, shift):
    rows = make_mixed_rows(53)
    queries = make_mixed_rows(20, seed=1)
    queries[:, 0] += shift
    queries = mask_cells(queries, 0.3)
    bandwidths = BANDWIDTHS * np.where(N_LABELS, 1, scale)
    kernels = fit_joint_kernels(rows, LAYOUT, BandwidthConfig(bandwidths), 0)
    expected = logsumexp(
        compute_log_kernels(queries, rows, bandwidths, N_LABELS).sum(axis=2), 1
    ) - np.log(53)
    assert_allclose(kernels.compute_log_density(queries), expected, rtol=1e-4, atol=1e-4)


def test_conditional_matches_eq_7_and_marginalizes_missing_inputs():
    rows = make_mixed_rows(53)
    queries = make_mixed_rows(20, seed=1)
    queries[::2, 0] = queries[::3, 1] = np.nan
    conditional = fit_parzen_conditional(rows, LAYOUT, 3, np.arange(3), BandwidthConfig(BANDWIDTHS))
    terms = compute_log_kernels(queries, rows, BANDWIDTHS, N_LABELS)
    kernel_weights = softmax(terms[..., :3].sum(axis=2), axis=1)
    assert_allclose(conditional.predict_distribution(queries).weights, kernel_weights, atol=1e-6)
    assert_allclose(conditional.predict_mean(queries), kernel_weights @ rows[:, 3], atol=1e-5)
    expected = logsumexp(terms[..., 3], axis=1, b=kernel_weights)
    assert_allclose(conditional.compute_log_density(queries), expected, atol=1e-4)


def test_label_probabilities_are_smoothed_kernel_frequencies():
    rows = make_mixed_rows(53)
    queries = make_mixed_rows(20, seed=1)
    conditional = fit_parzen_conditional(
        rows, LAYOUT, 1, np.array([0, 2, 3]), BandwidthConfig(BANDWIDTHS)
    )
    expected = np.empty((20, 3))
    for queries[:, 1] in range(3):
        terms = compute_log_kernels(queries, rows, BANDWIDTHS, N_LABELS).sum(axis=2)
        expected[:, int(queries[0, 1])] = logsumexp(terms, axis=1)
    assert_allclose(conditional.predict_mean(queries), softmax(expected, axis=1), atol=1e-5)
    assert_allclose(
        conditional.compute_log_density(queries), np.log(softmax(expected, 1))[:, 2], atol=1e-4
    )


@pytest.mark.parametrize("trend", [None, "linear"])
def test_every_summary_describes_the_same_distribution(trend):
    conditional = fit_parzen_conditional(
        make_mixed_rows(30), LAYOUT, 3, np.arange(3), BandwidthConfig(), trend
    )
    queries = make_mixed_rows(40, seed=1)
    mixtures = conditional.predict_distribution(queries)
    distribution = NumericDistribution.from_mixtures(mixtures)
    densities = conditional.compute_log_density(queries)
    assert_allclose(
        conditional.predict_mean_and_variance(queries),
        [distribution.mean(), distribution.var()],
        atol=1e-5,
    )
    assert_allclose(densities, evaluate_log_density(mixtures, queries[:, 3]), atol=1e-4, rtol=1e-4)
    assert densities.max() <= conditional.log_density_bound
    draws = conditional.sample_values(
        np.tile(queries, (500, 1)), generate_seeds(20_000, 0)
    ).reshape(500, 40)
    levels = distribution.cdf(draws).ravel()
    assert stats.kstest(levels, "uniform").pvalue > 0.001
    assert stats.binomtest(np.sum(np.abs(levels - 0.5) > 0.49), 20_000, 0.02).pvalue > 0.001


def compute_reference_score(objective, parameters):
    rows = objective.rows.copy()
    n_labels = objective.n_labels
    n_given = objective.n_given
    slopes = parameters[4:] * (n_labels[: len(parameters) - 4] == 0)
    rows[:, -1] -= rows[:, : len(slopes)] @ slopes
    terms = compute_log_kernels(rows[objective.queries], rows, np.exp(parameters[:4]), n_labels)
    loo_weights = objective.groups[objective.queries, None] != objective.groups
    loo_weights = loo_weights * objective.weights
    log_marginal = logsumexp(terms[..., :n_given].sum(axis=2), axis=1, b=loo_weights)
    scores = logsumexp(terms.sum(axis=2), axis=1, b=loo_weights) - log_marginal
    return np.average(scores, weights=objective.weights[objective.queries])


@pytest.mark.parametrize(
    ("order", "n_given", "slopes"),
    [
        ([0, 1, 2, 3], 0, []),
        ([0, 1, 2, 3], 3, []),
        ([0, 1, 2, 3], 3, [0.7, 0.0, -0.2]),
        ([0, 2, 3, 1], 3, []),
    ],
    ids=["joint", "number", "trend", "label"],
)
def test_leave_one_out_value_and_gradient(order, n_given, slopes):
    rows = make_mixed_rows(45)[np.r_[:45, :5]][:, order]
    groups = find_float_duplicate_groups(rows)
    queries = np.arange(0, 50, 2)
    row_weights = np.linspace(0.2, 1.8, 50)
    objective = LeaveOneOutObjective(rows, N_LABELS[order], n_given, groups, queries, row_weights)
    parameters = np.r_[np.log(BANDWIDTHS[order]), slopes]
    value, gradient = objective(parameters)
    assert value == pytest.approx(compute_reference_score(objective, parameters), abs=1e-5)
    differences = approx_fprime(parameters, lambda p: compute_reference_score(objective, p), 1e-7)
    assert_allclose(gradient, differences, atol=1e-4)
