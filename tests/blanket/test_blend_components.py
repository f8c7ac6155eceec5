"""The neighbour expert, against reference code and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from scipy.special import softmax

from skmbm._runtime.parallel import Workers
from skmbm.distributions import GaussianMixtures, NumericDistribution, merge_close_components
from skmbm.models.base import TrainingRows
from skmbm.models.blanket.expert_fitting import ExpertTrainingData, _compute_relative_errors
from skmbm.models.neighbours.costs import _accumulate_loss_gradients, fit_neighbours
from skmbm.models.neighbours.search import QueryWorkspace, _select_nearest_blocks
from skmbm.models.parzen.bandwidth import BandwidthConfig
from skmbm.table.holdout import sample_holdout_mask
from skmbm.table.layout import Layout
from tests.masking import mask_cells

LAYOUT = Layout(np.array([0, 0, 0, 3]), np.full(4, 1e-3), np.zeros(4, bool))


def fit_neighbour_model(n_rows, max_kernels=3000):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, n_rows))
    X_true = np.c_[x, np.sin(2 * x) + 0.2 * noise, rng.normal(size=n_rows), np.digitize(x, [-1, 1])]
    X = mask_cells(X_true, 0.15, rng)
    bandwidths = BandwidthConfig(max_kernels=max_kernels)
    weights_and_groups = np.ones(n_rows), np.arange(n_rows) * 1.0
    model = fit_neighbours(
        X, X_true, LAYOUT, *weights_and_groups, np.ones((4, 4)), bandwidths, 0, Workers()
    )
    return model, X, X_true


@pytest.fixture(scope="module")
def neighbour_fit():
    return fit_neighbour_model(150)


def compute_reference_weights(model, X, X_true, row, column, costs=None, excluded_rows=()):
    axes = model.axes[column]
    costs = model.costs[column] if costs is None else costs
    distances = np.nan_to_num(
        np.abs(model.warp.transform(X_true) - model.warp.transform(row[None]))[:, axes]
    )
    terms = np.stack([np.minimum(distances * 1e4, 1), distances, distances**2], axis=-1)
    scores = np.where(np.isnan(X[:, column]), -np.inf, -(terms * costs).sum(axis=(1, 2)))
    scores[list(excluded_rows)] = -np.inf
    return softmax(scores)


def test_neighbour_moments_match_the_reference(neighbour_fit):
    model, X, X_true = neighbour_fit
    actual = model.predict_moments(X, np.isnan(X))
    for i, column in zip(*np.nonzero(np.isnan(X)), strict=True):
        weights = compute_reference_weights(model, X, X_true, X[i], column)
        values = X_true[:, column]
        if column == 3:
            expected_proba = np.bincount(values.astype(int), weights)
            assert_allclose(
                actual.probabilities[actual.starts[i, 3] :][:3], expected_proba, atol=0.003
            )
            continue
        kernel_variance = model.bandwidths[column] ** 2 * (1 + 6 * weights @ weights)
        assert actual.means[i, column] == pytest.approx(weights @ values, abs=1e-3)
        expected_variance = weights @ (values - weights @ values) ** 2 + kernel_variance
        assert actual.variances[i, column] == pytest.approx(expected_variance, abs=1e-3)


def compute_loss_gradient(model, X, column, rows, costs, n_sampled_blocks):
    workspace = QueryWorkspace.from_store(model.kernels, 9999)
    losses = np.zeros(1)
    gradients = np.zeros((1, *costs.shape))
    _accumulate_loss_gradients(
        *(model.kernels, model.axes, costs[None], np.array([column]), LAYOUT.n_labels),
        (model.warp.transform(X), X, np.arange(len(X), dtype=float)),
        *(rows[None], workspace, n_sampled_blocks, workspace.block_indices[2].copy()),
        *(losses, gradients),
    )
    return losses[0], gradients[0]


def test_sampled_gradient_is_close_to_the_exact_gradient():
    model, X, _ = fit_neighbour_model(1500)
    arguments = model, X, 1, np.arange(1500), np.full((3, 3), 0.4, np.float32)
    expected_loss, expected = compute_loss_gradient(*arguments, 1e30)
    loss, actual = compute_loss_gradient(*arguments, 16.0)
    assert loss == expected_loss
    assert 0 < np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("column", [1, 3])
def test_neighbour_gradient_matches_finite_differences(neighbour_fit, column):
    model, X, X_true = neighbour_fit
    rows = np.flatnonzero(~np.isnan(X[:, column]))[:10]
    costs = np.full((3, 3), 0.4, np.float32)

    def compute_reference_loss(flat_costs):
        total = 0.0
        for i in rows:
            weights = compute_reference_weights(
                model, X, X_true, X[i], column, flat_costs.reshape(3, 3), [i]
            )
            errors = X_true[:, column] - X_true[i, column]
            total += (
                -np.log(weights @ (errors == 0) + 0.05) if column == 3 else (weights @ errors) ** 2
            )
        return total

    loss, gradient = compute_loss_gradient(model, X, column, rows, costs, 1e30)
    assert loss == pytest.approx(compute_reference_loss(costs.ravel()), rel=1e-4)
    expected = approx_fprime(costs.ravel().astype(float), compute_reference_loss, 1e-6)
    assert_allclose(gradient.ravel(), expected, atol=2e-3)


def test_leave_one_out_prediction_excludes_the_row(neighbour_fit):
    model, X, X_true = neighbour_fit
    query_mask = ~np.isnan(X) & LAYOUT.numeric_mask
    actual = model.predict_loo(TrainingRows(X, np.arange(150.0), np.full(150, 1 / 150)), query_mask)
    for i, column in np.argwhere(query_mask)[:60]:
        weights = compute_reference_weights(model, X, X_true, X[i], column, excluded_rows=[i])
        assert actual.means[i, column] == pytest.approx(weights @ X_true[:, column], abs=1e-3)


def test_local_means_exclude_the_query_row(neighbour_fit):
    model, X, X_true = neighbour_fit
    values = np.random.default_rng(1).normal(size=X.shape)
    query_mask = ~np.isnan(X[:20])
    means = model.compute_local_means(
        values, X[:20], np.arange(20), query_mask & LAYOUT.numeric_mask
    )
    for row in np.flatnonzero(query_mask[:, 1]):
        weights = compute_reference_weights(model, X, X_true, X[row], 1, excluded_rows=[row])
        assert means[row, 1] == pytest.approx(weights @ values[:, 1], abs=1e-4)


def test_approximate_neighbour_search_is_close_to_exact_search():
    model, _, X_true = fit_neighbour_model(6001, max_kernels=500)
    assert (
        len(QueryWorkspace.from_store(model.kernels, 500).block_indices[1])
        < model.kernels.summaries[1][1].shape[1]
    )
    rows = np.c_[np.linspace(-2, 2, 50), np.full(50, np.nan), X_true[:50, 2], np.full(50, np.nan)]
    approximate = model.predict_moments(rows, np.isnan(rows)).means[:, 1]
    exact = replace(model, max_kernels=10**6).predict_moments(rows, np.isnan(rows)).means[:, 1]
    y_true = np.sin(2 * rows[:, 0])
    assert np.std(exact - y_true) < 0.035
    assert np.std(approximate - y_true) < 0.065  # A third of the noise.


@pytest.mark.parametrize("scale", [0, 0.01, 3, 1e6])
@pytest.mark.parametrize("n_selected", [1, 20, 70])
def test_block_selection_takes_the_nearest_blocks(scale, n_selected):
    scores = np.random.default_rng(0).normal(scale=scale, size=(5, 16)).astype(np.float32)
    scores[4, 6:] = -1e30
    selected = np.empty(n_selected, np.uint32)
    _select_nearest_blocks(scores.copy(), np.arange(5, dtype=np.uint32), 70, selected)
    distances = np.minimum(scores.max() - scores.ravel()[:70] + 0.25, 5e3)
    expected = np.argsort(distances.view(np.uint32) >> 17, kind="stable")[:n_selected]
    assert selected.tolist() == sorted(expected)


def test_neighbour_distribution_matches_the_reference():
    model, X, X_true = fit_neighbour_model(400)  # More kernels than merged components.
    rows = X[np.isnan(X[:, 1])][:10]
    actual = model.predict_distribution(rows, 1)
    weights = np.array([compute_reference_weights(model, X, X_true, row, 1) for row in rows])
    scales = model.bandwidths[1] * np.sqrt(1 + 6 * (weights**2).sum(axis=1, keepdims=True))
    expected = GaussianMixtures(weights, X_true[:, 1], scales)
    grid = np.linspace(-1, 1, 9)[:, None]
    probabilities = [NumericDistribution.from_mixtures(m).cdf(grid) for m in (actual, expected)]
    assert_allclose(*probabilities, atol=1e-3)


def test_mixture_reduction_preserves_the_distribution():
    rng = np.random.default_rng(0)
    mixtures = GaussianMixtures(rng.dirichlet(np.ones(900), 4), rng.normal(size=(4, 900)), 0.2)
    original = NumericDistribution.from_mixtures(mixtures)
    reduced = NumericDistribution.from_mixtures(merge_close_components(mixtures))
    grid = np.linspace(-2, 2, 9)[:, None]
    assert_allclose([reduced.mean(), reduced.var()], [original.mean(), original.var()], atol=1e-12)
    assert_allclose(reduced.pdf(grid), original.pdf(grid), rtol=1e-3)


def test_duplicate_rows_have_the_same_holdout_mask():
    X = np.random.default_rng(0).normal(size=(200, 3))
    holdout_mask = sample_holdout_mask(np.r_[X, X], seed=0)
    assert (holdout_mask[:200] == holdout_mask[200:]).all()
    assert 0.05 < holdout_mask.mean() < 0.15


def test_relative_errors_compare_imputations_with_the_mean_or_mode():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(400, 3)), rng.integers(3, size=400)]
    holdout_mask = np.tile([True, True, False, True], (400, 1))
    training_data = ExpertTrainingData(
        X, LAYOUT, np.ones(400), np.arange(400.0), holdout_mask, np.eye(4), 0
    )
    imputations = np.c_[X[:, 0], np.zeros((400, 2)), (X[:, 3] + 1) % 3]
    expected = [0, 1, 0.5, 1 / np.mean(X[:, 3] > 0)]
    assert_allclose(_compute_relative_errors(training_data, imputations), expected, atol=0.01)
