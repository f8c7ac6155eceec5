"""Gradient boosting with random thresholds. A leaf holds a value for every output."""

from dataclasses import dataclass

import numpy as np

from skmbm._runtime.jit import ensure_writable
from skmbm._runtime.parallel import split_row_blocks
from skmbm._runtime.simd import LANE_COUNT
from skmbm.prediction import defaults
from skmbm.prediction.learners.base import CrossFit, LearnerDataset, LearnerFeatures
from skmbm.prediction.learners.boosting_kernels import compute_sampling_rates, run_boosting_round
from skmbm.prediction.learners.trees import (
    FALLBACK_THRESHOLD_COUNT,
    TRAVERSAL_BATCH_SIZE,
    SplitWorkspace,
    TreeArrays,
    add_tree_predictions,
)

_N_ITER_NO_CHANGE = 15
_VALIDATION_INTERVAL = 5
_ROUND_MULTIPLIER = 1.15  # An average of fold models overfits later than a single one.
_RIDGE_PENALTY = 1.5
_REGRESSION_LEARNING_RATE = 0.14
_CLASSIFICATION_LEARNING_RATE = 0.1  # A label gives noisier gradients.
_MIN_TOTAL_STEP_SIZE = 15.0  # Learning rate times rounds; fewer rounds get a larger rate.
_MAX_TRAVERSALS_PER_CALL = 2**24  # Rows times trees in one kernel call, so that Ctrl-C works.


@dataclass(frozen=True)
class BoostedTrees:
    """A sum of trees.

    Attributes
    ----------
    trees : TreeArrays
    base_scores : ndarray of shape (outputs,)
    """

    trees: TreeArrays
    base_scores: np.ndarray

    def predict_scores(self, inputs: LearnerFeatures) -> np.ndarray:
        """Return (rows, outputs) scores."""
        rows = inputs.values
        trees = ensure_writable(self.trees)
        scores = np.tile(self.base_scores, (len(rows), 1))
        leaves = np.zeros(TRAVERSAL_BATCH_SIZE, np.uint32)
        for batch in split_row_blocks(len(rows), _MAX_TRAVERSALS_PER_CALL // len(trees.values)):
            add_tree_predictions(rows[batch], trees, leaves, scores[batch])
        return scores


class _Booster:
    """The boosting state of all fold models, which are updated one round at a time."""

    def __init__(
        self, dataset: LearnerDataset, n_features: int, depth: int, rng: np.random.Generator
    ) -> None:
        self.dataset = dataset
        self.rng = rng
        self.rows = dataset.inputs.values
        n_rows, n_outputs = dataset.y_true.shape
        self.n_blocks = n_features // LANE_COUNT
        self.depth = depth
        self.n_candidate_blocks = defaults.choose_candidate_block_count(self.n_blocks)
        self.workspace = SplitWorkspace.allocate(n_rows + 1, self.depth, self.n_candidate_blocks)
        self.leaf_sums = np.zeros((2, 2**self.depth, n_outputs), np.float32)
        self.max_rounds = defaults.choose_max_boosting_rounds(
            n_rows, self.leaf_sums[0].size * dataset.n_fold_models
        )
        min_learning_rate = (
            _CLASSIFICATION_LEARNING_RATE if dataset.loss.n_labels else _REGRESSION_LEARNING_RATE
        )
        self.learning_rate = max(min_learning_rate, _MIN_TOTAL_STEP_SIZE / self.max_rounds)
        self.fallback_thresholds = _compute_fallback_thresholds(
            self.rows[:: n_rows // defaults.SUMMARY_ROW_COUNT + 1]
        )
        self.weights = dataset.compute_fold_weights()[..., None]
        self.base_scores = dataset.compute_base_scores()
        self.scores = np.repeat(self.base_scores[:, None], n_rows, axis=1)
        self.derivatives = np.zeros((2, *self.scores.shape), np.float32)
        self.holdout_rows = np.flatnonzero(dataset.folds < dataset.n_fold_models)

    def run_round(self) -> TreeArrays:
        """Add one tree to each fold model, and return the new trees."""
        n_fold_models, n_rows, n_outputs = self.scores.shape
        loss = self.dataset.loss
        means = loss.apply_inverse_link(self.scores)
        np.multiply(
            loss.compute_residuals(means, self.dataset.y_true),
            self.weights,
            out=self.derivatives[0],
        )
        np.multiply(loss.compute_hessians(means), self.weights, out=self.derivatives[1])
        trees = TreeArrays.allocate(n_fold_models, self.depth, n_outputs)
        split_derivatives = self._compute_split_derivatives()
        run_boosting_round(
            self.rows.reshape(n_rows, -1, LANE_COUNT),
            self.rows,
            split_derivatives,
            self.derivatives,
            compute_sampling_rates(split_derivatives, defaults.choose_split_sample_size(n_rows)),
            self._sample_feature_blocks(),
            self.rng.integers(2**32, size=2**12, dtype=np.uint32),
            self.fallback_thresholds,
            np.float32(_RIDGE_PENALTY),
            np.float32(self.learning_rate),
            self.workspace,
            self.leaf_sums,
            trees,
            self.scores,
        )
        return trees

    def compute_validation_loss(self) -> float:
        """Return the total loss of the fold models on their excluded folds."""
        _, y_true, weights, folds, _, loss = self.dataset
        row_losses = loss.compute_row_losses(
            self.scores[folds[self.holdout_rows], self.holdout_rows], y_true[self.holdout_rows]
        )
        return float(row_losses @ weights[self.holdout_rows])

    def _compute_split_derivatives(self) -> np.ndarray:
        """Project multi-output derivatives to one output by a random contrast of labels."""
        n_outputs = self.scores.shape[2]
        if n_outputs == 1:
            return self.derivatives[..., 0]
        contrast = self.rng.standard_normal((n_outputs,), np.float32)
        contrast = (contrast - contrast.mean()) / contrast.std()
        return np.array([self.derivatives[0] @ contrast, self.derivatives[1] @ contrast**2])

    def _sample_feature_blocks(self) -> np.ndarray:
        """Sample each level's candidate feature blocks, with repeats if there are too few."""
        order = self.rng.random((len(self.scores), self.depth, self.n_blocks)).argsort(axis=2)
        return order.take(np.arange(self.n_candidate_blocks), axis=2, mode="wrap").astype(np.uint32)


def fit_boosting(
    dataset: LearnerDataset, n_features: int, seed: int, max_depth: float = np.inf
) -> CrossFit:
    """Boost fold models on the first `n_features` features, with early stopping."""
    depth = min(defaults.choose_tree_depth(dataset.weights.sum(), dataset.loss.n_labels), max_depth)
    booster = _Booster(dataset, n_features, int(depth), np.random.default_rng(seed))
    rounds = list[TreeArrays]()
    best_loss = np.inf
    best_round = _VALIDATION_INTERVAL
    while len(rounds) < min(booster.max_rounds, _ROUND_MULTIPLIER * best_round + _N_ITER_NO_CHANGE):
        rounds.append(booster.run_round())
        if (
            len(rounds) % _VALIDATION_INTERVAL == 0
            and (validation_loss := booster.compute_validation_loss()) < best_loss
        ):
            best_loss = validation_loss
            best_round = len(rounds)
    tree_arrays = [
        np.stack(field, axis=1)
        for field in zip(*rounds[: round(_ROUND_MULTIPLIER * best_round)], strict=True)
    ]
    fold_parameters = zip(
        map(TreeArrays, *tree_arrays, strict=True), booster.base_scores, strict=True
    )
    return CrossFit.from_fold_models(
        tuple(BoostedTrees(trees, base_scores) for trees, base_scores in fold_parameters),
        dataset.loss,
    )


def _compute_fallback_thresholds(rows: np.ndarray) -> np.ndarray:
    """Return (thresholds, blocks, lanes) midpoints, evenly spaced over the unique values."""
    thresholds = np.empty((FALLBACK_THRESHOLD_COUNT, rows.shape[1]), np.float32)
    for feature_index, values in enumerate(map(np.unique, rows.T)):
        value_indices = (
            np.arange(FALLBACK_THRESHOLD_COUNT) * (len(values) - 1) // FALLBACK_THRESHOLD_COUNT
        )
        thresholds[:, feature_index] = (
            values[value_indices] + values.take(value_indices + 1, mode="clip")
        ) / 2
    return thresholds.reshape(FALLBACK_THRESHOLD_COUNT, -1, LANE_COUNT)
