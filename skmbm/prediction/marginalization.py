"""A stacked ensemble on incomplete rows, averaged over draws of their missing inputs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import MAX_BATCH_CELL_COUNT
from skmbm._runtime.random import derive_seeds, draw_uniforms, hash_row_seeds
from skmbm.models.blanket.model import BlanketModel
from skmbm.prediction import defaults
from skmbm.prediction.blend_calibration import EnsemblePrediction
from skmbm.prediction.constant_fills import ConstantFills
from skmbm.prediction.ensemble import StackedEnsemble
from skmbm.prediction.novel_rows import NovelRowModel

_FULL_LEVEL = defaults.STRATIFIED_LEVEL_COUNT + 1
_MAX_UNBLENDED_VARIANCE_RATIO = 0.4  # Of the variance between draws to that of the noise.


class QueryRows(NamedTuple):
    """Standardized rows whose targets are missing."""

    X: np.ndarray
    unseen_mask: np.ndarray  # the NaN cells of `X` that denote a label unseen in training
    outage_mask: np.ndarray  # the NaN cells that are drawn even in a passthrough column

    @classmethod
    def from_training_rows(cls, X: np.ndarray) -> QueryRows:
        """Wrap `X`, which has no unseen labels and no outages."""
        return cls(X, *np.zeros((2, *X.shape), bool))

    def take_rows(self, row_indices: np.ndarray | slice) -> QueryRows:
        """Return the rows at `row_indices`."""
        return QueryRows(*(field[row_indices] for field in self))


@dataclass(frozen=True)
class MarginalizedEnsemble:
    """A stacked ensemble, averaged over a blanket model's draws of the missing inputs.

    Attributes
    ----------
    ensemble : StackedEnsemble
    passthrough_missing_mask : boolean ndarray of shape (columns,)
        The inputs whose missing values, or unseen labels, the ensemble can receive.
    sampled_columns : ndarray
        The inputs whose missing values are always drawn.
    constant_fills : ConstantFills or None
        Sets each row's number of draws, among which the fold models are divided. If None, every
        incomplete row gets all draws, and each draw all fold models.
    """

    ensemble: StackedEnsemble
    passthrough_missing_mask: np.ndarray
    sampled_columns: np.ndarray
    constant_fills: ConstantFills | None

    def find_blended_rows(
        self, blanket: BlanketModel, rows: QueryRows, prediction: EnsemblePrediction
    ) -> np.ndarray:
        """Return a mask of the `rows` whose `prediction` gains from a blend with the joint model.

        They lack several inputs that matter, or their draws cause much of a numeric target's error.
        """
        is_blended = self._choose_levels(blanket, self._find_sampled_cells(rows)) == _FULL_LEVEL
        if (fills := self.constant_fills) and fills.noise_variance:
            max_variance = _MAX_UNBLENDED_VARIANCE_RATIO * fills.noise_variance
            is_blended |= prediction.between_draw_variance > max_variance
        return np.asarray(is_blended)

    def predict(
        self, blanket: BlanketModel, rows: QueryRows, max_draws: float = np.inf
    ) -> EnsemblePrediction:
        """Average predictions over draws of `blanket`: at most its `n_chains`, and `max_draws`."""
        n_rows, n_columns = rows.X.shape
        means = np.zeros((n_rows, max(self.ensemble.stacker.loss.n_labels, 1)))
        variances = np.zeros((3, n_rows))
        sampled_mask = self._find_sampled_cells(rows)
        levels = self._choose_levels(blanket, sampled_mask)
        n_chains = blanket.config.chain_config.n_chains
        level_counts = [defaults.choose_draw_counts(n_chains, k) for k in range(_FULL_LEVEL + 1)]
        draw_counts, stratum_counts = np.transpose(level_counts)
        stratum_counts = np.minimum(stratum_counts, max_draws).astype(np.intp)
        draw_counts[_FULL_LEVEL] = stratum_counts[_FULL_LEVEL]
        # All levels share the passes of the ensemble, which have a high fixed cost.
        order = levels.argsort(stable=True)
        cell_counts = np.maximum(draw_counts[levels[order]], 1) * (n_columns + means.shape[1])
        batch_indices = cell_counts.cumsum() // MAX_BATCH_CELL_COUNT
        for batch_index in np.unique(batch_indices):
            batch = order[batch_indices == batch_index]
            blocks = []
            for level in np.unique(levels[batch]):
                block = batch[levels[batch] == level]
                states = self._complete_rows(
                    blanket,
                    rows.take_rows(block),
                    sampled_mask[block],
                    int(draw_counts[level]),
                    int(stratum_counts[level]),
                )
                blocks.append(states.reshape(-1, n_columns))
            counts = stratum_counts[levels[batch]]
            draws = self.ensemble.predict(
                np.vstack(blocks), counts if self.constant_fills else None
            )
            means[batch] = _average_runs(draws.means, counts)
            deviations = draws.means[:, 0] - means[batch, 0].repeat(counts)
            terms = np.c_[deviations**2, draws.between_learner_variance, draws.noise_variance]
            variances[:, batch] = _average_runs(terms, counts).T
        return EnsemblePrediction(means, *variances)

    def predict_novel_rows(
        self, blanket: BlanketModel, rows: QueryRows, model: NovelRowModel
    ) -> EnsemblePrediction:
        """Return the weighted prediction of the ensembles of `model`, to which `rows` are novel."""
        # A missing label that the ensemble does not read needs no draws.
        unread_labels = np.setdiff1d(
            self.ensemble.preprocessor.categorical_columns,
            model.ensemble.preprocessor.categorical_columns,
        )
        sampled_columns = np.setdiff1d(self.sampled_columns, unread_labels)
        rows = rows._replace(outage_mask=rows.outage_mask.copy())
        rows.outage_mask[:, unread_labels] = False
        # The losses were measured with the time and the entity, which make other inputs redundant.
        fills = self.constant_fills and self.constant_fills._replace(
            root_losses=np.ones(rows.X.shape[1])
        )
        predictions = [
            MarginalizedEnsemble(
                ensemble, self.passthrough_missing_mask, sampled_columns, fills
            ).predict(blanket, rows)
            for ensemble in model.build_ensembles(self.ensemble)
        ]
        weights = model.weights / model.weights.sum()
        means = sum(w * p.means for w, p in zip(weights, predictions, strict=True))
        variances = sum(
            w * (p.means - means)[:, 0] ** 2
            for w, p in zip(model.weights, predictions, strict=True)
        )
        variances += predictions[0].between_learner_variance
        return predictions[0]._replace(means=np.asarray(means), between_learner_variance=variances)

    def _find_sampled_cells(self, rows: QueryRows) -> np.ndarray:
        is_sampled = np.zeros(rows.X.shape[1], bool)
        is_sampled[self.sampled_columns] = True
        return np.isnan(rows.X) & ~rows.unseen_mask & is_sampled | rows.outage_mask

    def _choose_levels(self, blanket: BlanketModel, sampled_mask: np.ndarray) -> np.ndarray:
        """Return each row's level of `defaults.choose_draw_counts`."""
        if self.constant_fills is None or not sampled_mask.any():
            return _FULL_LEVEL * sampled_mask.any(axis=1)
        roots = sampled_mask * self.constant_fills.root_losses
        thresholds = defaults.choose_loss_thresholds(blanket.config.chain_config.n_chains)
        is_stratified = (roots**2).sum(axis=1) - roots.max(axis=1) ** 2 <= thresholds[0]
        # The errors of constants add coherently if their inputs are correlated.
        return np.where(is_stratified, thresholds.searchsorted(roots.sum(axis=1) ** 2), _FULL_LEVEL)

    def _complete_rows(
        self,
        blanket: BlanketModel,
        rows: QueryRows,
        sampled_mask: np.ndarray,
        n_draws: int,
        n_strata: int,
    ) -> np.ndarray:
        """Return (rows, `n_strata`, columns) completions; without draws, by the constants."""
        X_observed = np.where(rows.unseen_mask, -1, rows.X)[:, None]
        fills = self.constant_fills
        if not n_draws:
            return (
                np.where(sampled_mask[:, None], fills.values, X_observed) if fills else X_observed
            )
        row_seeds = hash_row_seeds(rows.X, blanket.config.seed)[:, None]
        draws = blanket.draw_completions(rows.X, derive_seeds(row_seeds, np.arange(n_draws)))
        if fills and n_strata < n_draws:
            row_indices = np.arange(len(draws))
            columns = (sampled_mask * fills.root_losses).argmax(axis=1)
            uniforms = draw_uniforms(derive_seeds(row_seeds, n_draws))
            indices = select_strata(draws[row_indices, :, columns], uniforms, n_strata)
            draws = draws[row_indices[:, None], indices]
        keep_mask = self.passthrough_missing_mask & ~sampled_mask | rows.unseen_mask
        return np.where(keep_mask[:, None], X_observed, draws)


def _average_runs(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Average consecutive runs of `counts` rows of `values`, each in an order of its own."""
    return np.add.reduceat(values, counts.cumsum() - counts, dtype=np.float64) / counts[:, None]


def select_strata(values: np.ndarray, uniforms: np.ndarray, n_strata: int) -> np.ndarray:
    """Return the index of one of each row's `values` per stratum, given (rows, 1) `uniforms`.

    The sample is systematic, so it is unbiased. Its upper half mirrors the lower one, which cancels
    the error of a linear function of a symmetric variable.
    """
    strata = np.arange(n_strata)
    levels = (strata + np.where(2 * strata < n_strata, uniforms, 1 - uniforms)) / n_strata
    ranks = np.minimum(levels * values.shape[1], values.shape[1] - 1).astype(np.intp)
    return np.take_along_axis(values.argsort(axis=1, stable=True), ranks, axis=1)
