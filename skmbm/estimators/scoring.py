"""Row and cell scores of `GibbsImputer` and `MarkovBlanketModel`."""

from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np

from skmbm.diagnostics.cell_scores import InferenceModel, score_cells, score_rows
from skmbm.distributions import ValueRange
from skmbm.estimators.base import TableEstimator
from skmbm.estimators.parameters import create_workers
from skmbm.rules import ConstraintSet
from skmbm.rules.inference import ConstrainedInference
from skmbm.rules.queries import constrain_log_densities
from skmbm.table import wrap_table
from skmbm.table.adapters.base import TableAdapter


class CellScorer(TableEstimator):
    """Scores observed cells by a Markov blanket model's conditionals."""

    @abstractmethod
    def _get_scoring_model(self, table: TableAdapter) -> tuple[InferenceModel, ValueRange]:
        """Return the inference model for `table`, and the value ranges of its columns."""

    @abstractmethod
    def _get_constraints(self) -> ConstraintSet:
        """Return the detected and the declared rules."""

    def _constrain_model(self, model: InferenceModel, bounds: ValueRange) -> ConstrainedInference:
        """Return the predictions of `model` under the rules and within `bounds`."""
        return ConstrainedInference(
            self._get_constraints(),
            model,
            self.schema_.columns,
            model.scaling,
            bounds,
            create_workers(self),
        )

    def score(self, X: Any, y: None = None) -> float:
        """Return the mean log density of each observed cell, given the rest of its row.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Held-out rows: unlike in `score_cells`, a training row's score is optimistically biased.
        y : ignored

        Returns
        -------
        float
            In the table's units. Constant columns and unseen labels are ignored.
        """
        X_encoded = self._encode_table(table := wrap_table(X))
        inference_model, bounds = self._get_scoring_model(table)
        inference = self._constrain_model(inference_model, bounds)
        X_encoded = inference.constraints.mask_partial_totals(X_encoded)
        scores = inference_model.compute_log_densities(X_encoded, inference.workers)
        scores = constrain_log_densities(inference, inference_model, X_encoded, scores)
        return inference_model.average_log_densities(X_encoded, scores, bounds)

    def score_cells(self, X: Any, *, relative: bool = False) -> np.ndarray:
        """Return the log density of each observed cell, given the rest of its row.

        A rounded value, such as a whole number, scores the mean density over its rounding interval.
        A training row, or a near duplicate of one, is scored by a model that is refitted
        without it. That takes up to five fits.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
        relative : bool, default=False
            Whether to subtract the marginal log density of the same value. Scores then have
            no units, and a low one marks a value inconsistent with its row, however common or
            rare it is. Use this to detect erroneous cells across columns.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            NaN for missing values, and for uninformative cells, such as those of constant columns.
        """
        X_encoded = self._encode_table(table := wrap_table(X))
        inference_model, bounds = self._get_scoring_model(table)
        columns = self.schema_.columns
        missing_mask = self.schema_.get_missing_mask(table)
        inference = self._constrain_model(inference_model, bounds)
        return score_cells(
            inference_model,
            columns,
            bounds,
            inference.constraints.mask_partial_totals(X_encoded),
            missing_mask,
            relative,
            inference.workers,
            partial(constrain_log_densities, inference),
        )

    def score_samples(self, X: Any, *, relative: bool = False) -> np.ndarray:
        """Return the sum of each row's `score_cells`: its log pseudo-likelihood.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
        relative : bool, default=False
            Whether to give instead the log Bayes factor of the row as it is, against one of its
            cells coming from another row. That compares rows with different missing masks, and is
            better at detecting erroneous rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            Lower is more anomalous.
        """
        return score_rows(self.score_cells(X, relative=relative), relative)
