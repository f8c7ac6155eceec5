"""Fitting of a user-supplied estimator on completed rows."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing as take_rows  # Public and documented, despite its name.

from skmbm._runtime.random import generate_seeds
from skmbm.distributions import GaussianMixtures
from skmbm.models.estimator_conditional import (
    build_weight_kwargs,
    clone_with_seed,
    compute_out_of_fold_residuals,
    fit_noise_mixture,
)
from skmbm.numerics.statistics import scale_to_effective_sample_size
from skmbm.prediction.estimator_adapter import ClassifierAdapter, EstimatorAdapter, RegressorAdapter
from skmbm.prediction.extrapolation import fit_boundary_slopes
from skmbm.prediction.informative_missingness import (
    MissingnessCovariates,
    MissingnessLikelihood,
    detect_informative_missingness,
    estimate_missingness_shifts,
)
from skmbm.prediction.input_sampler import InputSampler
from skmbm.table import Schema
from skmbm.table.column_data import to_label_array
from skmbm.table.duplicates import find_float_duplicate_groups

_MIN_RESIDUAL_COUNT = 100
_MAX_SHIFT_ROW_COUNT = 50_000


class EstimatorTrainingData(NamedTuple):
    """Training rows in their original and encoded forms."""

    X: Any
    y: Any
    encoded: np.ndarray
    weights: np.ndarray | None

    def select_valid_rows(self, input_sampler: InputSampler) -> EstimatorTrainingData:
        """Drop the rows with a missing target, an outlier or zero weight."""
        encoded = self.encoded
        n_inputs = len(input_sampler.schema.columns)
        keep_mask = ~np.isnan(encoded[:, n_inputs:]).any(axis=1)
        if not keep_mask.any():
            raise ValueError("The estimator needs rows in which every target is observed.")
        for column, outlier in input_sampler.table_model.scaling.outliers:
            keep_mask &= encoded[:, column] != outlier
        row_indices = np.flatnonzero(
            keep_mask if self.weights is None else keep_mask & (self.weights > 0)
        )
        if len(row_indices) == len(encoded):
            return self
        weights = None if self.weights is None else self.weights[row_indices]
        return EstimatorTrainingData(
            take_rows(self.X, row_indices),
            take_rows(self.y, row_indices),
            encoded[row_indices],
            weights,
        )

    def complete_inputs(self, input_sampler: InputSampler, targets: np.ndarray) -> Any:
        """Return `X` with missing values sampled given the row and the encoded `targets`."""
        if not input_sampler.schema.get_missing_mask(self.X).any():
            return self.X
        encoded = np.c_[self.encoded[:, : len(input_sampler.schema.columns)], targets]
        seeds = generate_seeds(len(encoded), input_sampler.table_model.blanket.config.seed)[:, None]
        return input_sampler.sample_completions(self.X, encoded, seeds)


def fit_regressor(
    estimator: BaseEstimator, input_sampler: InputSampler, training_data: EstimatorTrainingData
) -> tuple[BaseEstimator, tuple[GaussianMixtures, ...], np.ndarray]:
    """Return a fitted clone, its noise mixtures and the shifts; see `RegressorAdapter`."""
    table_model = input_sampler.table_model
    n_inputs = len(input_sampler.schema.columns)
    training_data = training_data.select_valid_rows(input_sampler)
    if len(training_data.encoded) < 2:
        raise ValueError("The estimator's residual variance cannot be estimated from 1 sample.")
    estimator = clone_with_seed(estimator, table_model.blanket.config.seed)
    missing_mask = input_sampler.schema.get_missing_mask(training_data.X)
    shifts = _fit_missingness_shifts(estimator, input_sampler, training_data, missing_mask)
    targets = training_data.encoded[:, n_inputs:]
    y = training_data.y
    if shifts.any():
        targets = targets - missing_mask @ shifts.T
        y = targets.reshape(np.shape(y))
    X = training_data.complete_inputs(input_sampler, targets)
    estimator.fit(X, y, **build_weight_kwargs(training_data.weights))
    residuals = _compute_residuals(estimator, input_sampler, training_data, X, targets)
    row_indices = np.arange(len(targets))
    if (is_complete := ~missing_mask.any(axis=1)).sum() >= _MIN_RESIDUAL_COUNT:
        # Draws conditioned on the target bias the other residuals low.
        row_indices = row_indices[is_complete]
    if training_data.weights is not None:
        cumulative_weights = training_data.weights[row_indices].cumsum()
        row_indices = row_indices[
            cumulative_weights.searchsorted(
                (np.arange(len(row_indices)) + 0.5) * cumulative_weights[-1] / len(row_indices)
            )
        ]
    min_scales = (table_model.scaling.layout.rounding_std * table_model.scaling.scales)[n_inputs:]
    noise_mixtures = tuple(
        fit_noise_mixture(*pair) for pair in zip(residuals[row_indices].T, min_scales, strict=True)
    )
    return estimator, noise_mixtures, shifts


def fit_classifier(
    estimator: BaseEstimator, input_sampler: InputSampler, training_data: EstimatorTrainingData
) -> tuple[BaseEstimator, tuple[bool, ...]]:
    """Return a fitted clone, and whether each class of each target was observed."""
    table_model = input_sampler.table_model
    n_inputs = len(input_sampler.schema.columns)
    training_data = training_data.select_valid_rows(input_sampler)
    estimator = clone_with_seed(estimator, table_model.blanket.config.seed)
    targets = training_data.encoded[:, n_inputs:]
    estimator.fit(
        training_data.complete_inputs(input_sampler, targets),
        _unbox_labels(training_data.y),
        **build_weight_kwargs(training_data.weights),
    )
    counts = table_model.scaling.layout.n_labels[n_inputs:]
    is_class_observed = [
        np.isin(np.arange(count), codes) for count, codes in zip(counts, targets.T, strict=True)
    ]
    return estimator, tuple(np.concatenate(is_class_observed).tolist())


def build_regressor_adapter(
    adapter: EstimatorAdapter, noise_mixtures: tuple[GaussianMixtures, ...], shifts: np.ndarray
) -> RegressorAdapter:
    """Fit the boundary slopes on the stored rows, and return the regressor adapter."""
    table_model = adapter.input_sampler.table_model
    n_inputs = shifts.shape[1]
    inputs = np.flatnonzero(table_model.active_columns < n_inputs)
    passthrough_missing_mask = np.isin(
        table_model.active_columns, np.flatnonzero(shifts.any(axis=0))
    )
    slopes = {
        target: fit_boundary_slopes(table_model.blanket, inputs, column, passthrough_missing_mask)
        for column, target in enumerate(table_model.active_columns.tolist())
        if target >= n_inputs and table_model.scaling.nonconstant_mask[target]
    }
    return RegressorAdapter(adapter, noise_mixtures, shifts, slopes)


def build_classifier_adapter(
    adapter: EstimatorAdapter, full_schema: Schema, is_class_observed: tuple[bool, ...]
) -> ClassifierAdapter:
    """Fit the missingness models on the stored rows, and return the classifier adapter."""
    table_model = adapter.input_sampler.table_model
    n_inputs = len(adapter.input_sampler.schema.columns)
    missingness_models = {}
    classes = tuple(column.get_label_array() for column in full_schema.columns[n_inputs:])
    for target_index, labels in enumerate(
        classes if hasattr(adapter.estimator, "predict_proba") else ()
    ):
        observed_mask = ~np.isnan(table_model.rows[:, n_inputs + target_index])
        encoded = table_model.rows[observed_mask]
        weights = scale_to_effective_sample_size(table_model.weights[observed_mask])
        missing_mask = np.isnan(encoded[:, :n_inputs])
        y = encoded[:, n_inputs + target_index]
        if (
            is_informative := detect_informative_missingness(missing_mask, y, len(labels), weights)
        ).any():
            covariates, regressors = _fit_covariates(adapter.input_sampler, encoded, is_informative)
            likelihood = MissingnessLikelihood.fit(
                regressors, missing_mask & is_informative, y, len(labels), weights
            )
            if len(likelihood.columns):
                missingness_models[target_index] = covariates, likelihood
    return ClassifierAdapter(adapter, classes, is_class_observed, missingness_models)


def _fit_missingness_shifts(
    estimator: BaseEstimator,
    input_sampler: InputSampler,
    training_data: EstimatorTrainingData,
    missing_mask: np.ndarray,
) -> np.ndarray:
    """Return each missing input's effect on each target that `estimator` does not explain."""
    targets = training_data.encoded[:, missing_mask.shape[1] :]
    weights = np.ones(len(missing_mask)) if training_data.weights is None else training_data.weights
    row_slice = slice(None, None, len(missing_mask) // _MAX_SHIFT_ROW_COUNT + 1)
    weights = scale_to_effective_sample_size(weights[row_slice])
    is_informative = np.array(
        [
            detect_informative_missingness(missing_mask[row_slice], y, 0, weights)
            for y in targets[row_slice].T
        ]
    )
    shifts = np.zeros(is_informative.shape)
    if is_informative.any():
        # Draws conditioned on the targets would absorb part of the shifts.
        X = training_data.complete_inputs(input_sampler, np.full(targets.shape, np.nan))
        residuals = _compute_residuals(estimator, input_sampler, training_data, X, targets)[
            row_slice
        ]
        _, regressors = _fit_covariates(
            input_sampler, training_data.encoded[row_slice], is_informative.max(axis=0)
        )
        for target_shifts, candidate_mask, target_residuals in zip(
            shifts, is_informative, residuals.T, strict=True
        ):
            target_shifts[:] = estimate_missingness_shifts(
                regressors, missing_mask[row_slice] & candidate_mask, target_residuals, weights
            )
    return shifts


def _fit_covariates(
    input_sampler: InputSampler, encoded: np.ndarray, is_informative: np.ndarray
) -> tuple[MissingnessCovariates, np.ndarray]:
    """Return the covariates of the inputs outside `is_informative`, and their values."""
    table_model = input_sampler.table_model
    rows = table_model.standardize_rows(encoded)
    covariate_mask = np.isin(table_model.active_columns, np.flatnonzero(~is_informative))
    covariates = MissingnessCovariates.fit(
        rows, table_model.blanket.layout, np.flatnonzero(covariate_mask)
    )
    return covariates, covariates.transform(rows)


def _compute_residuals(
    estimator: BaseEstimator,
    input_sampler: InputSampler,
    training_data: EstimatorTrainingData,
    X: Any,
    targets: np.ndarray,
) -> np.ndarray:
    """Return (rows, targets) out-of-fold residuals."""
    y = targets if targets.shape[1] > 1 else targets[:, 0]
    seed = input_sampler.table_model.blanket.config.seed
    residuals = compute_out_of_fold_residuals(
        estimator,
        X,
        y,
        find_float_duplicate_groups(training_data.encoded),
        seed,
        training_data.weights,
    )
    return residuals.reshape(targets.shape)


def _unbox_labels(y: Any) -> Any:
    """Convert object-dtype booleans or integers in `y`, which scikit-learn rejects.

    They have object dtype if `y` had missing values.
    """
    y_array = np.asarray(y)
    if y_array.dtype != object:
        return y
    unboxed = to_label_array(y_array.ravel().tolist())
    return y if unboxed.dtype == object else unboxed.reshape(y_array.shape)
