"""The Markov blanket model of a standardized table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from skmbm._runtime.parallel import Workers, choose_batch_size, split_row_blocks
from skmbm._runtime.random import derive_seeds, hash_row_seeds
from skmbm.models.base import ExpertConditional
from skmbm.models.blanket.calibrated_model import CalibratedJointModel
from skmbm.models.blanket.config import ModelConfig, fit_column_conditionals, fit_joint_family
from skmbm.models.conditional import ColumnPrediction, Conditional, as_mixtures, merge_row_mixtures
from skmbm.models.defaults import choose_prediction_batch_size
from skmbm.models.moments import Moments, build_column_mask, pool_moments
from skmbm.table.layout import Layout
from skmbm.table.rounding import estimate_rounding_step


@dataclass(frozen=True)
class BlanketModel:
    """A joint model, and per-column conditionals that override it in their columns.

    The joint model's conditionals are consistent, so it marginalizes missing values
    directly. A column conditional is averaged over Gibbs chains. The chains are
    initialized with samples of the joint model, which stay fixed in the columns that
    have no column conditional.

    Attributes
    ----------
    layout : Layout
    config : ModelConfig
    X_train : ndarray of shape (rows, columns)
        The training rows, which multiple imputation and diagnostics refit.
    weights : ndarray of shape (rows,)
        Normalized to mean 1.
    joint : CalibratedJointModel
    column_conditionals : tuple of Conditional
    holdout_joint : CalibratedJointModel or None
        The joint model fitted without `config.targets` in fold 0, on which a
        predictor is validated.
    """

    layout: Layout
    config: ModelConfig
    X_train: np.ndarray
    weights: np.ndarray
    joint: CalibratedJointModel
    column_conditionals: tuple[Conditional, ...]
    holdout_joint: CalibratedJointModel | None = None

    @classmethod
    def fit(
        cls,
        X: np.ndarray,
        layout: Layout,
        weights: np.ndarray,
        config: ModelConfig,
        workers: Workers,
    ) -> BlanketModel:
        """Fit to the incomplete rows `X` with sample `weights`."""
        weights = weights / weights.mean()
        settings = (config.bandwidths, config.seed, workers)
        joint, holdout_joint = fit_joint_family(
            X, layout, weights, config.family, *settings, config.targets
        )
        column_conditionals = fit_column_conditionals(X, layout, weights, config, joint, workers)
        return cls(layout, config, X, weights, joint, column_conditionals, holdout_joint)

    def split_holdout_model(self) -> tuple[BlanketModel, BlanketModel]:
        """Return the model without `holdout_joint`, and the holdout model.

        If `holdout_joint` is None, both are the same model.
        """
        final_model = replace(self, holdout_joint=None)
        if self.holdout_joint is None:
            return final_model, final_model
        return final_model, replace(final_model, joint=self.holdout_joint)

    @property
    def batch_size(self) -> int:
        """The number of rows to predict in one batch."""
        max_batch_size = choose_prediction_batch_size(self.layout)
        if not self.column_conditionals:
            return max_batch_size
        n_chains, n_sweeps, _ = self.config.chain_config
        cells_per_state = len(self.layout.n_labels) + self.layout.n_labels.max()
        return min(choose_batch_size(n_chains * n_sweeps * cells_per_state), max_batch_size, 128)

    @cached_property
    def rounding_steps(self) -> np.ndarray:
        """The step to which each column was rounded, or 0."""
        return np.array([estimate_rounding_step(cells) for cells in self.X_train.T])

    def get_conditional(self, column: int) -> Conditional:
        """Return the conditional of `column` given all other columns."""
        all_columns = np.arange(len(self.layout.n_labels))
        n_labels = self.layout.n_labels[column]
        joint = ExpertConditional(self.joint, all_columns, column, int(n_labels))
        return next(
            (
                conditional
                for conditional in self.column_conditionals
                if conditional.column == column
            ),
            joint,
        )

    def predict_moments(self, rows: np.ndarray, query_mask: np.ndarray) -> Moments:
        """Return the moments of the missing values in `query_mask`, given the observed ones."""
        if not self.column_conditionals:
            return self.joint.predict_moments(rows, query_mask)
        result = Moments.from_query_mask(query_mask, self.layout)
        joint_query_mask = query_mask.copy()
        for conditional in self.column_conditionals:
            joint_query_mask[:, conditional.column] = False
        if joint_query_mask.any():
            result.add_columns(
                self.joint.predict_moments(rows, joint_query_mask),
                np.arange(rows.shape[1]),
                self.layout,
            )
        for conditional, row_indices, states in self.iter_states(rows, query_mask):
            column = conditional.column
            flat_states = states.reshape(-1, rows.shape[1])
            if conditional.n_labels:
                probabilities = conditional.predict_mean(flat_states).reshape(*states.shape[:2], -1)
                output_indices = query_mask[:, column].cumsum()[row_indices] - 1
                result.get_probabilities(self.layout, column)[output_indices] = average_draws(
                    probabilities
                )
            else:
                moments = conditional.predict_mean_and_variance(flat_states)
                means, variances = (moment.reshape(states.shape[:2]).T for moment in moments)
                pooled = pool_moments(1 / states.shape[1], means, variances)
                result.means[row_indices, column], result.variances[row_indices, column] = pooled
        return result

    def predict_distribution(self, rows: np.ndarray, column: int) -> ColumnPrediction:
        """Return mixtures or label probabilities of `column`, which is missing in all `rows`."""
        if all(conditional.column != column for conditional in self.column_conditionals):
            return self.joint.predict_distribution(rows, column)
        query_mask = build_column_mask(rows, column)
        if self.layout.n_labels[column]:
            return self.predict_moments(rows, query_mask).get_probabilities(self.layout, column)
        batches = [
            (row_indices[batch], conditional.predict_pooled_distribution(states[batch]))
            for conditional, row_indices, states in self.iter_states(rows, query_mask)
            for batch in split_row_blocks(len(row_indices), max(1, 1024 // states.shape[1]))
        ]
        example_mixture = as_mixtures(
            self.get_conditional(column).predict_distribution(np.zeros((1, rows.shape[1])))
        )
        return merge_row_mixtures(batches, len(rows), example_mixture.weights.shape[1])

    def draw_completions(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return (rows, draws, columns) completions: the final states of independent chains."""
        return (
            self._run_chains(rows, seeds)[:, :, -1]
            if self.column_conditionals
            else self.joint.sample_completions(rows, seeds)
        )

    def _run_chains(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        initial_states = self.joint.sample_completions(rows, seeds)
        return self.config.chain_config.run_chains(
            self.column_conditionals, initial_states, np.isnan(rows), seeds
        )

    def iter_states(
        self, rows: np.ndarray, query_mask: np.ndarray
    ) -> Iterator[tuple[Conditional, np.ndarray, np.ndarray]]:
        """Yield `(conditional, row_indices, states)` for each column conditional.

        `states` has shape (rows, samples, columns). A row in which all inputs of the
        conditional are observed has one state: the row itself.
        """
        missing_mask = np.isnan(rows)
        missing_input_masks = np.array(
            [
                query_mask[:, c.column] & missing_mask[:, c.inputs].any(axis=1)
                for c in self.column_conditionals
            ]
        )
        sampled_rows = np.flatnonzero(missing_input_masks.any(axis=0))
        if len(sampled_rows):
            chain_indices = np.arange(self.config.chain_config.n_chains)
            seeds = derive_seeds(
                hash_row_seeds(rows[sampled_rows], self.config.seed)[:, None], chain_indices
            )
            states = self._run_chains(rows[sampled_rows], seeds).reshape(
                len(sampled_rows), -1, rows.shape[1]
            )
        for conditional, has_missing_input in zip(
            self.column_conditionals, missing_input_masks, strict=True
        ):
            complete_rows = np.flatnonzero(query_mask[:, conditional.column] & ~has_missing_input)
            if len(complete_rows):
                yield conditional, complete_rows, rows[complete_rows, None]
            if has_missing_input.any():
                yield (
                    conditional,
                    np.flatnonzero(has_missing_input),
                    states[has_missing_input[sampled_rows]],
                )


def average_draws(values: np.ndarray) -> np.ndarray:
    """Average `values` over axis 1, in a summation order independent of the row count."""
    return values.cumsum(axis=1, dtype=np.float64)[:, -1] / values.shape[1]
