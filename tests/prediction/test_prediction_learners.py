"""The learners' kernels and gradients, against reference implementations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal

from skmbm.prediction import defaults
from skmbm.prediction.learners import kriging
from skmbm.prediction.learners.additive import fit_additive, sweep_effects
from skmbm.prediction.learners.base import LearnerDataset, LearnerFeatures
from skmbm.prediction.learners.boosting import fit_boosting
from skmbm.prediction.learners.boosting_kernels import (
    compute_sampling_rates,
    run_boosting_round,
    sample_rows,
)
from skmbm.prediction.learners.loss import Loss
from skmbm.prediction.learners.matmul import multiply_matrices
from skmbm.prediction.learners.mlp import MLPParameters, fit_mlps
from skmbm.prediction.learners.trees import (
    FALLBACK_THRESHOLD_COUNT,
    SplitWorkspace,
    TreeArrays,
    add_tree_predictions,
)
from skmbm.prediction.target_encoding import fit_target_encoding

LOSSES = [Loss(0), Loss(0, -0.5), Loss(2), Loss(4)]


def make_dataset(values, y, codes=None, loss=LOSSES[0]):
    values = values.astype("f4")
    n_rows = len(y)
    codes = np.zeros((n_rows, 0), "i4") if codes is None else codes.astype("i4")
    inputs = LearnerFeatures(values, values, codes)
    return LearnerDataset(
        inputs, loss.encode_targets(y), np.ones(n_rows, "f4"), np.arange(n_rows) % 5, 5, loss
    )


def find_reference_leaf(trees, tree, row):
    node = 1
    n_leaves = trees.values.shape[1]
    while node < n_leaves:
        node = 2 * node + int(row[trees.features[tree, node]] > trees.thresholds[tree, node])
    return node - n_leaves


def run_one_round(rows, derivatives, depth):
    """Return one round's trees, grown on all rows with ridge 2 and learning rate 0.5."""
    _, n_fold_models, n_rows, n_outputs = derivatives.shape
    random_bits = np.random.default_rng(1).integers(2**32, size=1024, dtype="u4")
    trees = TreeArrays.allocate(n_fold_models, depth, n_outputs)
    workspace = SplitWorkspace.allocate(n_rows + 1, depth, 2)
    candidate_blocks = np.tile(np.arange(2, dtype="u4"), (n_fold_models, depth, 1))
    data_args = (
        rows.reshape(-1, 2, 16),
        rows,
        derivatives[..., 0].copy(),
        derivatives,
        np.ones((n_fold_models, n_rows), "f4"),
        candidate_blocks,
        random_bits,
    )
    step_args = (
        np.zeros((FALLBACK_THRESHOLD_COUNT, 2, 16), "f4"),
        np.float32(2),
        np.float32(0.5),
        workspace,
    )
    scores = np.zeros(derivatives.shape[1:], "f4")
    run_boosting_round(
        *data_args, *step_args, np.zeros((2, 2**depth, n_outputs), "f4"), trees, scores
    )
    return trees, workspace, scores


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_leaf_values_are_newton_steps_and_traversal_matches_reference(n_outputs):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(150, 32)).round(1).astype("f4")
    derivatives = rng.random((2, 4, 150, n_outputs), "f4")
    derivatives[0] += (rows[:, 20] * rows[:, 3])[:, None]
    trees, _, scores = run_one_round(rows, derivatives, depth=5)
    for tree in range(4):
        leaves = [find_reference_leaf(trees, tree, row) for row in rows]
        gradients, hessians = np.eye(32)[leaves].T @ derivatives[:, tree]
        assert len(set(leaves)) > 8
        assert_allclose(trees.values[tree], gradients / (hessians + 2) / 2, atol=1e-4)
        assert_array_equal(scores[tree], trees.values[tree, leaves])
    actual = np.zeros((150, n_outputs), "f4")
    add_tree_predictions(rows, trees, np.zeros(64, np.uint32), actual)
    assert_allclose(actual, scores.sum(axis=0), atol=1e-5)


def test_node_selects_the_best_candidate_threshold():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 32)).astype("f4")
    derivatives = np.ones((2, 1, 200, 1), "f4")
    derivatives[0, 0, :, 0] = gradients = rows[:, 21] + rows[:, 5]
    trees, workspace, _ = run_one_round(rows, derivatives, depth=1)
    goes_right = rows > workspace.candidate_thresholds[1].ravel()
    gains = sum(
        (gradients @ side) ** 2 / (side.sum(axis=0) + 2) for side in (goes_right, ~goes_right)
    )
    assert trees.features[0, 1] == gains.argmax()
    assert trees.thresholds[0, 1] == workspace.candidate_thresholds[1].flat[gains.argmax()]


def test_gradient_sampling_is_unbiased_and_includes_a_large_gradient():
    rng = np.random.default_rng(0)
    workspace = SplitWorkspace.allocate(10_001, 1, 1)
    derivatives = np.array([rng.normal(0.3, 1, 10_000), rng.random(10_000)], "f4")
    derivatives[0, 9000] = 100
    derivatives[:, :100] = 0
    rates = compute_sampling_rates(derivatives[:, None], 500.0)
    sums = []
    for _ in range(200):
        random_bits = rng.integers(2**32, size=4096, dtype="u4")
        count = sample_rows(derivatives[:, None], rates, random_bits, 0, *workspace[:2])
        assert 9000 in workspace.sampled_rows[:count]
        assert workspace.sampled_rows[:count].min() >= 100
        sums.append(workspace.derivatives[:count].sum(axis=0))
    errors = np.std(sums, axis=0) / np.sqrt(200)
    assert (np.abs(np.mean(sums, axis=0) - derivatives.sum(axis=1)) < 4 * errors).all()


def test_trees_separate_rare_values_in_a_sparse_column():
    rng = np.random.default_rng(0)
    x = rng.integers(1, 9, 4000) * (rng.random(4000) < 0.06)
    values = rng.normal(size=(4000, 32))
    values[:, 7] = x
    dataset = make_dataset(values, x % 2)._replace(n_fold_models=1)
    scores = fit_boosting(dataset, 32, seed=0).final_model.predict_scores(dataset.inputs)
    assert np.abs(scores[:, 0] - x % 2)[x > 0].mean() < 0.15


@pytest.mark.parametrize("loss", LOSSES)
def test_loss_is_consistent_with_its_derivatives_and_link(loss):
    rng = np.random.default_rng(0)
    step = 1e-6
    y_true = loss.encode_targets(rng.integers(max(loss.n_labels, 2), size=5))
    scores = rng.normal(size=y_true.shape)
    means = loss.apply_inverse_link(scores)
    assert_allclose(loss.apply_inverse_link(loss.apply_link(means)), means)
    for output, perturbation in enumerate(step * np.eye(loss.n_outputs)):
        derivatives = (loss.apply_inverse_link(scores + perturbation) - means)[:, output] / step
        assert_allclose(loss.compute_hessians(means)[:, output], derivatives, atol=1e-5)
        if loss.n_labels:
            gradients = (
                loss.compute_row_losses(scores + perturbation, y_true)
                - loss.compute_row_losses(scores, y_true)
            ) / step
            assert_allclose((means - y_true)[:, output], gradients, atol=1e-5)


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_back_propagation_matches_finite_differences(n_outputs):
    rng = np.random.default_rng(0)
    parameters, gradient = (MLPParameters(2, (3, 5, 4, n_outputs), np.float64) for _ in range(2))
    rows = rng.normal(size=(2, 7, 3))
    errors = rng.normal(size=(2, 7, n_outputs))

    def compute_loss(vector):
        parameters.vector[:] = vector
        return np.sum(parameters.forward(rows)[-1] * errors)

    expected = approx_fprime(rng.normal(size=len(parameters.vector)), compute_loss)
    parameters.backward(rows, activations := parameters.forward(rows), errors, gradient)
    assert_allclose(gradient.vector, expected, atol=1e-4)
    assert_allclose(
        parameters.extract_mlp(1, np.arange(3)).predict_scores(
            LearnerFeatures(rows[1], None, None)
        ),
        activations[-1][1],
        atol=1e-4,
    )


def test_matrix_product_matches_blas():
    left, right = np.random.default_rng(0).normal(size=(2, 37, 37))
    assert_allclose(multiply_matrices(left[:5], right), left[:5] @ right, atol=1e-4)


def compute_reference_covariances(points, queries, caps):
    return np.exp(-np.sqrt(np.minimum((points[:, None] - queries) ** 2, caps).sum(axis=2)))


def test_the_evidence_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    unscaled = np.c_[rng.normal(size=(30, 2)), rng.integers(4, size=30)]
    y_true = rng.normal(size=(30, 2))

    def apply_parameters(log_parameters):
        caps = np.array([1e30, 1e30, np.exp(2 * log_parameters[2])])
        return unscaled * np.exp(log_parameters[:3]), caps, np.full(30, np.exp(log_parameters[3]))

    def compute_log_evidence(log_parameters):
        points, caps, noise_variances = apply_parameters(log_parameters)
        covariance = compute_reference_covariances(points, points, caps) + np.diag(noise_variances)
        amplitude = np.vdot(y_true, np.linalg.solve(covariance, y_true)) / y_true.size
        return multivariate_normal(cov=amplitude * covariance).logpdf(y_true.T).mean()

    log_parameters = rng.normal(-0.5, 0.3, 4)
    gradient = kriging.compute_evidence_gradient(
        *(a.astype("f4") for a in (*apply_parameters(log_parameters), y_true))
    )
    assert_allclose(gradient, approx_fprime(log_parameters, compute_log_evidence, 1e-6), atol=2e-3)


def test_kriging_and_fold_models_give_exact_posterior_means(monkeypatch):
    rng = np.random.default_rng(0)
    dataset = make_dataset(
        rng.normal(size=(60, 2)), rng.normal(size=60), rng.integers(5, size=(60, 1))
    )
    metric = kriging.KrigingMetric(np.arange(2), np.arange(1), np.array([1, 0.5, 0.7], "f4"))
    monkeypatch.setattr(kriging, "_fit_metric", lambda *_: (metric, 0.199))
    fit = kriging.fit_kriging(
        dataset._replace(n_fold_models=4), metric.features, metric.coded_columns, seed=0
    )
    points = metric.embed_inputs(dataset.inputs)
    mean = dataset.y_true.mean()
    for model, training_mask in (
        (fit.final_model, dataset.folds >= 0),
        (fit.fold_models[3], dataset.folds != 3),
    ):
        cross_covariances = compute_reference_covariances(
            points, points[training_mask], metric.caps
        )
        duals = np.linalg.solve(
            cross_covariances[training_mask] + 0.2 * np.eye(training_mask.sum()),
            dataset.y_true[training_mask] - mean,
        )
        assert_allclose(
            model.predict_scores(dataset.inputs), mean + cross_covariances @ duals, atol=1e-3
        )


def test_sweeps_converge_to_the_ridge_solution():
    rng = np.random.default_rng(0)
    codes = rng.integers(4, size=(2, 50), dtype="i4")
    offsets = np.array([0, 4, 8])
    codes[1] += 4
    y_true = rng.normal(size=(50, 2))
    weights = rng.random(50)
    penalties = np.array([1.0, 3.0])
    design = np.eye(8)[codes].sum(axis=0)
    effects = np.zeros((8, 2))
    residuals = y_true.copy()
    for _ in range(200):
        sweep_effects(codes, offsets, weights, weights @ design, penalties, effects, residuals)
    gram = design.T * weights @ design + np.diag(penalties.repeat(4))
    assert_allclose(effects, np.linalg.solve(gram, design.T * weights @ y_true), atol=1e-8)


@pytest.mark.parametrize("learner", ["trees", "mlp", "additive"])
def test_fold_model_excludes_its_fold(learner):
    values = np.random.default_rng(0).normal(size=(300, 16))
    values[:, 1] = in_first_fold = np.arange(300) % 5 == 0
    dataset = make_dataset(values, values[:, 0] + 10.0 * in_first_fold)
    fold_0_model, fold_1_model, *_ = {
        "trees": lambda: fit_boosting(dataset, 16, 0).fold_models,
        "mlp": lambda: fit_mlps(dataset, np.arange(16), 0).fold_models,
        "additive": lambda: fit_additive(dataset, dataset, np.zeros(1, int))[1],
    }[learner]()
    assert fold_0_model.predict_scores(dataset.inputs)[in_first_fold].mean() < 1
    assert fold_1_model.predict_scores(dataset.inputs)[in_first_fold].mean() > 3


def test_target_encoding_does_not_leak_the_row_target():
    rng = np.random.default_rng(0)
    codes = rng.integers(1000, size=(3000, 1))
    y = rng.normal(size=3000)
    dataset = make_dataset(rng.normal(size=(3000, 1)), y, codes)
    final_model, fold_models = fit_additive(dataset, dataset, np.array([0, 1000]))
    encoding = fit_target_encoding(dataset, [final_model, *fold_models], 1, 1000)
    out_of_fold = encoding.transform_out_of_fold(dataset).inputs.values[:, 1:3]
    in_sample = encoding.final_encoder.transform(dataset.inputs).values[:, 1:3]
    assert np.abs(np.corrcoef(y, out_of_fold.T)[0, 1:]).max() < 0.08
    assert np.corrcoef(y, in_sample.T)[0, 1:].min() > 0.4


@pytest.mark.parametrize("n_rows", [1, 2, 800, 801, 30_000])
def test_patch_capacity_covers_all_rows(n_rows):
    n_patches, patch_size = defaults.choose_patch_shape(n_rows)
    assert patch_size <= n_rows <= n_patches * patch_size
