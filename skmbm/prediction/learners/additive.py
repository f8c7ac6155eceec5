"""Additive model: a linear spline per numeric feature, and a random effect per code.

The penalties maximize the evidence (MacKay, 1992), which sets the shrinkage of rare
labels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import compact_kernel
from skmbm._runtime.parallel import split_row_blocks
from skmbm.numerics.linear import invert_regularized
from skmbm.prediction import defaults
from skmbm.prediction.learners.base import LearnerDataset, LearnerFeatures
from skmbm.prediction.learners.matmul import multiply_matrices, rectify_in_place

_PRIOR_PENALTIES = 3.0, 30.0, 20.0  # Of linear terms, hinge terms and effects, in rows.
# The weight of `_PRIOR_PENALTIES`, in well-determined coefficients.
_PRIOR_DEGREES_OF_FREEDOM = 0.5
_SWEEP_COUNT = 8  # Of backfitting from zero; a warm start takes half as many.
_BATCH_SIZE = 400  # Rows whose regressors stay in the cache.


class AdditiveBasis(NamedTuple):
    """Expands numeric features into a standardized linear spline basis."""

    knots: np.ndarray  # (knots, numeric features)
    spline_columns: np.ndarray  # the features with more than two unique values
    centers: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(cls, inputs: LearnerFeatures) -> AdditiveBasis:
        """Fit the basis, with knots at quantiles of `inputs`."""
        numeric_values = inputs.values
        is_interior = (numeric_values > numeric_values.min(axis=0)) & (
            numeric_values < numeric_values.max(axis=0)
        )
        spline_columns = np.flatnonzero(is_interior.any(axis=0))
        quantiles = np.linspace(0, 1, defaults.choose_knot_count(len(spline_columns)) + 1)[:-1]
        knots = np.quantile(numeric_values, quantiles, axis=0).astype(np.float32)
        unscaled = cls(
            knots, spline_columns, np.zeros(1, np.float32), np.ones(1, np.float32)
        ).transform(inputs)
        return cls(
            knots, spline_columns, unscaled.mean(axis=1), unscaled.std(axis=1) + np.float32(1e-6)
        )

    def transform(self, inputs: LearnerFeatures) -> np.ndarray:
        """Return the (regressors, rows) linear features of `inputs`, then the hinge features."""
        n_rows, n_linear = inputs.unwarped.shape
        knots = self.knots[:, self.spline_columns, None]
        result = np.empty((n_linear + knots.size, n_rows), np.float32)
        result[:n_linear] = inputs.unwarped.T
        hinges = result[n_linear:].reshape(*knots.shape[:2], n_rows)
        np.subtract(inputs.values.T[self.spline_columns], knots, out=hinges)
        rectify_in_place(hinges)
        result -= self.centers[:, None]
        result /= self.scales[:, None]
        return result


@dataclass(frozen=True)
class AdditiveModel:
    """A sum of one term for each column.

    Attributes
    ----------
    basis : AdditiveBasis
    coefficients : ndarray of shape (1 + regressors, outputs)
        The intercept comes first.
    effects : ndarray of shape (codes, outputs)
    """

    basis: AdditiveBasis
    coefficients: np.ndarray
    effects: np.ndarray

    def predict_scores(self, inputs: LearnerFeatures) -> np.ndarray:
        """Return the (rows, outputs) least-squares estimates."""
        return self.compute_spline_terms(inputs) + self.sum_code_effects(inputs.codes)

    def compute_spline_terms(self, inputs: LearnerFeatures) -> np.ndarray:
        """Return the intercept plus the spline terms of the numeric features."""
        result = np.tile(self.coefficients[0], (len(inputs.values), 1))
        for batch in split_row_blocks(len(result), _BATCH_SIZE):
            regressors = self.basis.transform(inputs.take_rows(batch))
            result[batch] += multiply_matrices(self.coefficients[1:].T, regressors).T
        return result

    def sum_code_effects(self, codes: np.ndarray) -> np.ndarray:
        """Return the sum of the effects of `codes` in each row."""
        result = np.zeros((len(codes), self.effects.shape[1]), np.float32)
        for column in codes.T:
            result += self.effects[column]
        return result


class _Backfitter:
    """Backfitting that alternates between all spline regressors and each coded column."""

    def __init__(self, dataset: LearnerDataset, basis: AdditiveBasis, offsets: np.ndarray) -> None:
        self.basis = basis
        self.offsets = offsets
        self.y_true = dataset.y_true.astype(np.float64)
        self.codes = np.ascontiguousarray(dataset.inputs.codes.T)
        regressors = basis.transform(dataset.inputs).T
        self.design = np.ascontiguousarray(np.c_[np.ones(len(regressors)), regressors])
        n_linear_terms = basis.knots.shape[1]
        self.groups = np.repeat([0, 1], [n_linear_terms, regressors.shape[1] - n_linear_terms])
        self.prior_penalties = np.repeat(_PRIOR_PENALTIES, [1, 1, len(self.codes)])
        self.penalties = self.prior_penalties.copy()
        self.weights = dataset.weights.astype(np.float64)
        self.folds = dataset.folds
        self.gram = self._compute_gram(slice(None))
        self.effects = np.zeros((offsets[-1], self.y_true.shape[1]))

    def fit_penalties(self) -> None:
        """Fit `self.penalties` and `self.effects` on all rows."""
        counts = _sum_code_weights(self.codes, self.weights, len(self.effects))
        starts = self.offsets[:-1]
        n_outputs = self.y_true.shape[1]
        residuals = self.y_true.copy()
        for _ in range(_SWEEP_COUNT):
            inverse = self._invert_gram(self.gram)
            coefficients = inverse @ (self.design.T @ (residuals * self.weights[:, None]))
            residuals -= (spline_terms := self.design @ coefficients)
            self._sweep_effects(self.weights, counts, self.effects, residuals)
            # Effective degrees of freedom and sum of squares of each coefficient group.
            coefficient_dof = 1 - np.diag(inverse)[1:] * self.penalties[self.groups]
            effect_dof = counts / (counts + np.repeat(self.penalties[2:], np.diff(self.offsets)))
            group_dof = np.r_[
                np.bincount(self.groups, coefficient_dof, 2), np.add.reduceat(effect_dof, starts)
            ]
            sum_of_squares = np.r_[
                np.bincount(self.groups, (coefficients[1:] ** 2).sum(axis=1), 2),
                np.add.reduceat((self.effects**2).sum(axis=1), starts),
            ]
            residual_dof = max(self.weights.sum() - group_dof.sum() - 1, 0.1 * self.weights.sum())
            noise_variance = (
                self.weights @ (residuals**2).sum(axis=1) / residual_dof + 1e-12 * n_outputs
            )
            ratios = (group_dof + _PRIOR_DEGREES_OF_FREEDOM) / (
                sum_of_squares / noise_variance + _PRIOR_DEGREES_OF_FREEDOM / self.prior_penalties
            )
            self.penalties = np.maximum(ratios, 1e-6)
            residuals += spline_terms

    def fit(self, fold: int) -> AdditiveModel:
        """Return the model fitted to the rows outside `fold`."""
        holdout_mask = self.folds % defaults.ENCODING_FOLD_COUNT == fold
        weights = self.weights * ~holdout_mask
        inverse = self._invert_gram(self.gram - self._compute_gram(holdout_mask))
        counts = _sum_code_weights(self.codes, weights, len(self.effects))
        # A warm start from the effects of all rows would leak the fold's targets.
        effects = np.zeros(self.effects.shape)
        residuals = self.y_true.copy()
        for _ in range(_SWEEP_COUNT if len(self.codes) else 1):
            coefficients = inverse @ (self.design.T @ (residuals * weights[:, None]))
            residuals -= (spline_terms := self.design @ coefficients)
            self._sweep_effects(weights, counts, effects, residuals)
            residuals += spline_terms
        return AdditiveModel(
            self.basis, coefficients.astype(np.float32), effects.astype(np.float32)
        )

    def refit_effects(
        self, model: AdditiveModel, dataset: LearnerDataset, fold: int
    ) -> AdditiveModel:
        """Refit the effects of `model`, which was fitted to a subsample, on all of `dataset`."""
        codes = np.ascontiguousarray(dataset.inputs.codes.T)
        weights = np.where(
            dataset.folds % defaults.ENCODING_FOLD_COUNT == fold, 0.0, dataset.weights
        )
        weights = weights.astype(np.float64)
        effects = model.effects.astype(np.float64)
        residuals = (dataset.y_true - model.predict_scores(dataset.inputs)).astype(np.float64)
        counts = _sum_code_weights(codes, weights, len(effects))
        for _ in range(_SWEEP_COUNT // 2):
            sweep_effects(
                codes, self.offsets, weights, counts, self.penalties[2:], effects, residuals
            )
        return AdditiveModel(model.basis, model.coefficients, effects.astype(np.float32))

    def _sweep_effects(self, *state: np.ndarray) -> None:
        weights, counts, effects, residuals = state
        sweep_effects(
            self.codes, self.offsets, weights, counts, self.penalties[2:], effects, residuals
        )

    def _compute_gram(self, rows: np.ndarray | slice) -> np.ndarray:
        weighted = self.design[rows] * np.sqrt(self.weights[rows, None])
        return weighted.T @ weighted

    def _invert_gram(self, gram: np.ndarray) -> np.ndarray:
        return invert_regularized(gram, np.r_[1e-6, self.penalties[self.groups]])


def fit_additive(
    dataset: LearnerDataset, subsample: LearnerDataset, offsets: np.ndarray
) -> tuple[AdditiveModel, tuple[AdditiveModel, ...]]:
    """Return the final model, and one model without each encoding fold.

    The penalties and spline terms are fitted to `subsample`, the effects to `dataset`.
    Coded column ``j`` has the codes from ``offsets[j]`` up to ``offsets[j + 1]``.
    """
    fitter = _Backfitter(subsample, AdditiveBasis.fit(subsample.inputs), offsets)
    fitter.fit_penalties()
    folds = range(-1, defaults.ENCODING_FOLD_COUNT)
    models = [fitter.fit(fold) for fold in folds]
    if subsample.weights.sum() < 0.99 * dataset.weights.sum() and len(offsets) > 1:
        models = [fitter.refit_effects(models[fold + 1], dataset, fold) for fold in folds]
    return models[0], tuple(models[1:])


def _sum_code_weights(codes: np.ndarray, weights: np.ndarray, n_codes: int) -> np.ndarray:
    return sum((np.bincount(column, weights, n_codes) for column in codes), np.zeros(n_codes))


def sweep_effects(
    codes: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
    penalties: np.ndarray,
    effects: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Set each column's `effects` in turn to shrunken means, and update `residuals`."""
    code_penalties = np.repeat(penalties, np.diff(offsets))
    gradients = -code_penalties[:, None] * effects
    step_sizes = 1 / (counts + code_penalties)
    _take_newton_steps(codes.view(np.uint32), weights, step_sizes, gradients, residuals)
    effects += step_sizes[:, None] * gradients


@compact_kernel
def _take_newton_steps(
    codes: np.ndarray,
    weights: np.ndarray,
    step_sizes: np.ndarray,
    gradients: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Add each column's weighted `residuals` to `gradients`, then subtract its step from them."""
    row_indices = range(np.uint64(len(weights)))
    for output in range(np.uint64(gradients.shape[1])):
        for j in range(np.uint64(len(codes))):
            for i in row_indices:
                gradients[codes[j, i], output] += weights[i] * residuals[i, output]
            for i in row_indices:
                code = codes[j, i]
                residuals[i, output] -= step_sizes[code] * gradients[code, output]
