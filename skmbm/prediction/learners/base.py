"""The input and output types common to all learners."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from skmbm.prediction.learners.loss import Loss


class LearnerFeatures(NamedTuple):
    """The features of complete rows."""

    values: np.ndarray  # (rows, features) float32
    unwarped: np.ndarray  # (rows, numeric features) float32: the leading features, unwarped
    codes: np.ndarray  # (rows, coded columns) int32; no two columns share a code

    def take_rows(self, row_indices: np.ndarray | slice) -> LearnerFeatures:
        """Return the rows at `row_indices`."""
        return LearnerFeatures(
            self.values[row_indices], self.unwarped[row_indices], self.codes[row_indices]
        )


class LearnerDataset(NamedTuple):
    """Training rows. Fold model ``k``, for ``k < n_fold_models``, excludes fold ``k``."""

    inputs: LearnerFeatures
    y_true: np.ndarray  # (rows, outputs) float32
    weights: np.ndarray  # (rows,) float32
    folds: np.ndarray  # (rows,)
    n_fold_models: int
    loss: Loss

    def take_rows(self, row_indices: np.ndarray | slice, weights: np.ndarray) -> LearnerDataset:
        """Return the rows at `row_indices`, with the new `weights`."""
        return self._replace(
            inputs=self.inputs.take_rows(row_indices),
            y_true=self.y_true[row_indices],
            weights=weights.astype(np.float32),
            folds=self.folds[row_indices],
        )

    def compute_fold_weights(self) -> np.ndarray:
        """Return (fold models, rows) weights, which are 0 in each model's excluded fold."""
        return self.weights * (self.folds != np.arange(self.n_fold_models)[:, None])

    def compute_base_scores(self) -> np.ndarray:
        """Return the (fold models, outputs) scores of an intercept-only model."""
        weights = self.compute_fold_weights()
        global_mean = np.average(self.y_true, 0, self.weights)
        # A pseudo-count of 0.5 at the global mean gives nonzero probability to a label absent from
        # a fold model's rows.
        means = (weights @ self.y_true + global_mean / 2) / (
            weights.sum(axis=1, keepdims=True) + 0.5
        )
        return self.loss.apply_link(means).astype(np.float32)

    def compute_sampling_importances(self) -> np.ndarray:
        """Return each row's relative sampling probability, larger for extreme targets."""
        offsets = self.y_true - np.average(self.y_true, 0, self.weights).astype(np.float32)
        return np.sqrt(1 + (offsets**2 / (np.average(offsets**2, 0, self.weights) + 1e-12)).sum(1))


class Learner(Protocol):
    """A fitted model. A row's prediction is independent of its batch."""

    def predict_scores(self, inputs: LearnerFeatures) -> np.ndarray:
        """Return (rows, outputs) scores."""


class CrossFit(NamedTuple):
    """A final model, and fold models whose errors on their excluded folds are out of sample."""

    final_model: Learner
    fold_models: tuple[Learner, ...]

    @classmethod
    def from_fold_models(cls, fold_models: tuple[Learner, ...], loss: Loss) -> CrossFit:
        """Use the average of `fold_models` as the final model, which avoids a refit."""
        return cls(BaggedLearner(fold_models, loss), fold_models)


@dataclass(frozen=True)
class BaggedLearner:
    """Averages the learners' means; averaging their scores would shrink rare outcomes."""

    learners: tuple[Learner, ...]
    loss: Loss

    def predict_scores(
        self, inputs: LearnerFeatures, draw_counts: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (rows, outputs) scores.

        `draw_counts` splits `inputs` into runs, each of draws of one row, whose predictions the
        caller averages. That also does the bagging, so the learners are divided among the draws.
        """
        n_rows = len(inputs.values)
        counts = np.ones(n_rows, np.intp) if draw_counts is None else draw_counts
        draw_indices = np.arange(n_rows) - np.repeat(counts.cumsum() - counts, counts)
        counts = np.repeat(counts, counts)
        sums = np.zeros((n_rows, self.loss.n_outputs))
        learner_counts = np.zeros((n_rows, 1))
        for index, learner in enumerate(self.learners):
            # Each learner gets its fraction of a row's draws, and at least one.
            starts, stops = (bound * counts // len(self.learners) for bound in (index, index + 1))
            stops = np.maximum(stops, starts + 1)
            rows = np.flatnonzero((starts <= draw_indices) & (draw_indices < stops))
            # Trees and MLPs read only the values.
            scores = learner.predict_scores(inputs._replace(values=inputs.values.take(rows, 0)))
            sums[rows] += self.loss.apply_inverse_link(scores.astype(np.float64))
            learner_counts[rows] += 1
        return self.loss.apply_link(sums / learner_counts)


def predict_by_member(
    learners: Sequence[Learner], inputs: LearnerFeatures, members: np.ndarray
) -> np.ndarray:
    """Return the (rows, outputs) scores of `learners[members[i]]` for each row i of `inputs`."""
    row_groups = [np.flatnonzero(members == member) for member in range(len(learners))]
    sorted_scores = np.concatenate(
        [
            learner.predict_scores(inputs.take_rows(rows))
            for learner, rows in zip(learners, row_groups, strict=True)
            if len(rows)
        ]
    )
    scores = np.empty_like(sorted_scores)
    scores[np.concatenate(row_groups)] = sorted_scores
    return scores
