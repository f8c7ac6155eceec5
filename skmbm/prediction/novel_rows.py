"""Predictions for rows outside the training period, and for rows of new entities.

Random folds reward a learner for recalling a row's neighbours in time, or its entity. A novel row
has neither, so it gets an ensemble that was validated on blocks of time or on whole groups.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skmbm._runtime.random import hash_row_seeds
from skmbm.calibration.extrapolation import BoundarySlopes
from skmbm.calibration.variance import VarianceCalibration
from skmbm.prediction.blend_calibration import EnsemblePrediction
from skmbm.prediction.ensemble import StackedEnsemble

_VALIDATED_NOVELTY = 4.0  # In horizons; twice the span of the validation block.
_VALUE_TOLERANCE = 1e-6  # In standard deviations; matches values that were rounded to float32.


class TrainingPeriod(NamedTuple):
    """The range of a standardized time column."""

    column: int
    start: float
    end: float
    horizon: float  # the mean distance from the training period in forward validation

    def compute_novelty(self, X: np.ndarray) -> np.ndarray:
        """Return each row's distance from the period, in horizons; 0 if its time is missing."""
        times = X[:, self.column]
        distances = np.fmax(np.fmax(times - self.end, self.start - times), 0)
        return np.where(distances > _VALUE_TOLERANCE, distances / self.horizon, 0)


class KnownEntities(NamedTuple):
    """The combinations of standardized key values that occur in training."""

    columns: np.ndarray
    values: tuple[np.ndarray, ...]  # the sorted values of each column
    hashes: np.ndarray  # sorted; of the indices in `values` of each combination

    @classmethod
    def from_keys(cls, columns: np.ndarray, keys: np.ndarray) -> KnownEntities:
        """Tabulate the (rows, columns) training `keys`."""
        keys = keys[~np.isnan(keys).any(axis=1)]
        entities = cls(columns, tuple(map(np.unique, keys.T)), np.zeros(0))
        return entities._replace(hashes=np.unique(entities._hash_keys(keys)))

    def compute_novelty(self, X: np.ndarray) -> np.ndarray:
        """Return 1 for the rows of `X` whose key is missing or was unseen in training, else 0."""
        hashes = self._hash_keys(X[:, self.columns])
        return 1.0 * (self.hashes.take(self.hashes.searchsorted(hashes), mode="clip") != hashes)

    def _hash_keys(self, keys: np.ndarray) -> np.ndarray:
        indices = np.empty(keys.shape)
        for j, values in enumerate(self.values):
            nearest = values.searchsorted(keys[:, j] - _VALUE_TOLERANCE)
            is_known = np.abs(values.take(nearest, mode="clip") - keys[:, j]) <= _VALUE_TOLERANCE
            indices[:, j] = np.where(is_known, nearest, -1)
        return hash_row_seeds(indices, 0)


@dataclass(frozen=True)
class NovelRowModel:
    """The model of one kind of novel row.

    Attributes
    ----------
    domain : TrainingPeriod or KnownEntities
    ensemble : StackedEnsemble
        It does not read the time or an identifier.
    time_bounds : ndarray of shape (references, 2)
        The ensemble for familiar rows is also queried with the time clipped to each pair. That
        gives the level of a recent time, without the noise of the very last rows.
    weights : ndarray of shape (1 + references,)
        Of the result of `build_ensembles`. The prediction for familiar rows has the remainder.
    slopes : BoundarySlopes or None
        Extrapolate these ensembles; None for a categorical target. They are fitted without the
        time or identifier, since a partial slope is wrong if a correlated input is held fixed.
    variance_calibration : VarianceCalibration or None
        Of `compute_novel_variance_terms`; None for a categorical target.
    mean_squared_error, excess_variance : float
        On novel rows, and its excess over that on familiar rows.
    """

    domain: TrainingPeriod | KnownEntities
    ensemble: StackedEnsemble
    time_bounds: np.ndarray
    weights: np.ndarray
    slopes: BoundarySlopes | None
    variance_calibration: VarianceCalibration | None
    mean_squared_error: float
    excess_variance: float

    def build_ensembles(self, familiar_ensemble: StackedEnsemble) -> list[StackedEnsemble]:
        """Return `ensemble`, then `familiar_ensemble` with each pair of `time_bounds`."""
        ensembles = [self.ensemble]
        preprocessor = familiar_ensemble.preprocessor
        for pair in self.time_bounds:
            assert isinstance(self.domain, TrainingPeriod)
            is_time = preprocessor.numeric_columns == self.domain.column
            clipped = preprocessor._replace(
                bounds=np.where(is_time, pair[:, None], preprocessor.bounds)
            )
            ensembles.append(replace(familiar_ensemble, preprocessor=clipped, noise_model=None))
        return ensembles

    def blend_means(self, means: np.ndarray, familiar_means: np.ndarray) -> np.ndarray:
        """Blend the weighted `means` of `build_ensembles` with `familiar_means`."""
        return means + (1 - self.weights.sum()) * (familiar_means - means)

    def compute_blend_variances(self, differences: np.ndarray, novelty: np.ndarray) -> np.ndarray:
        """Return the variance between the blended means, far past the validated distance."""
        weight = min(self.weights.sum(), 1)
        return (
            weight * (1 - weight) * differences**2 * np.maximum(1 - _VALIDATED_NOVELTY / novelty, 0)
        )


def assign_novel_rows(
    models: tuple[NovelRowModel, ...], X: np.ndarray
) -> tuple[np.ndarray, list[tuple[NovelRowModel, np.ndarray]]]:
    """Return the rows that need the familiar prediction, and each model with the rows it predicts.

    A row belongs to the last of `models` to which it is novel.
    """
    is_unassigned, needs_familiar = np.ones((2, len(X)), bool)
    assignments = []
    for model in reversed(models):
        if len(rows := np.flatnonzero(is_unassigned & (model.domain.compute_novelty(X) > 0))):
            assignments.append((model, rows))
            is_unassigned[rows] = False
            needs_familiar[rows] = model.weights.sum() < 1
    return np.flatnonzero(needs_familiar), assignments


def compute_novel_variance_terms(
    prediction: EnsemblePrediction, novelty: np.ndarray, mean_squared_error: float
) -> np.ndarray:
    """Return the (terms, rows) terms of the error variance of novel rows."""
    return np.array(
        [
            prediction.noise_variance,
            prediction.between_learner_variance,
            np.full(len(novelty), mean_squared_error),
            novelty * prediction.noise_variance,
        ]
    )
