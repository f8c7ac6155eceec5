"""Adapters that average a user-supplied estimator over draws of the missing inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing as take_rows  # Public and documented, despite its name.

from skmbm._runtime.parallel import Workers, choose_batch_size
from skmbm._runtime.random import derive_seeds, hash_row_seeds
from skmbm.calibration.extrapolation import BoundarySlopes, add_mixture_variance
from skmbm.distributions import GaussianMixtures, NumericDistribution, ValueRange
from skmbm.models.blanket.model import average_draws
from skmbm.models.estimator_conditional import add_noise_mixture
from skmbm.models.moments import build_column_mask
from skmbm.prediction.completion import split_masked_rows
from skmbm.prediction.inference import PredictionInput
from skmbm.prediction.informative_missingness import MissingnessCovariates, MissingnessLikelihood
from skmbm.prediction.input_sampler import InputSampler
from skmbm.table.column_data import to_builtin_value


@dataclass(frozen=True)
class EstimatorAdapter:
    """A fitted scikit-learn estimator that receives only complete rows."""

    estimator: BaseEstimator
    input_sampler: InputSampler

    def predict_over_draws(
        self,
        method: str,
        prediction_input: PredictionInput,
        aggregate: Callable[[np.ndarray], np.ndarray],
        workers: Workers,
    ) -> np.ndarray:
        """Apply `aggregate` to the (rows, draws, outputs) results of the estimator's `method`.

        A complete row has one draw: the row itself.
        """
        is_incomplete = prediction_input.missing_mask.any(axis=1)
        n_draws = self.n_draws
        batch_size = choose_batch_size(n_draws * prediction_input.encoded.shape[1])
        tasks = [(indices, n_draws) for indices in split_masked_rows(is_incomplete, batch_size)]
        tasks += [] if is_incomplete.all() else [(np.flatnonzero(~is_incomplete), 0)]
        batch_results = workers.map(
            partial(self._predict_batch, method, prediction_input, aggregate), tasks, "rows"
        )
        return np.concatenate(batch_results)[
            np.concatenate([row_indices for row_indices, _ in tasks]).argsort()
        ]

    @property
    def n_draws(self) -> int:
        """The number of completions per incomplete row."""
        return self.input_sampler.table_model.blanket.config.chain_config.n_chains

    def _predict_batch(
        self,
        method: str,
        prediction_input: PredictionInput,
        aggregate: Callable[[np.ndarray], np.ndarray],
        task: tuple[np.ndarray, int],
    ) -> np.ndarray:
        row_indices, n_draws = task
        X = prediction_input.table
        encoded = prediction_input.encoded
        if len(row_indices) < len(encoded):
            X = take_rows(X, row_indices)
            encoded = encoded[row_indices]
        if n_draws:
            table_model = self.input_sampler.table_model
            seeds = hash_row_seeds(
                table_model.standardize_rows(encoded), table_model.blanket.config.seed
            )
            X = self.input_sampler.sample_completions(
                X, encoded, derive_seeds(seeds[:, None], np.arange(n_draws))
            )
        predictions = getattr(self.estimator, method)(X)
        predictions = (
            np.column_stack(predictions)
            if isinstance(predictions, list)
            else np.asarray(predictions)
        )
        return aggregate(predictions.reshape(len(row_indices), max(n_draws, 1), -1))


@dataclass(frozen=True)
class RegressorAdapter:
    """A `RegressionPredictor` whose mean function is a user-supplied regressor.

    Attributes
    ----------
    adapter : EstimatorAdapter
    noise_mixtures : tuple of GaussianMixtures
        The distribution of the out-of-fold residuals, one per target.
    shifts : ndarray of shape (targets, inputs)
        The offset added when an input is missing. The regressor was fitted to the
        targets minus these offsets.
    slopes : dict of BoundarySlopes
        One per non-constant target, by column index.
    """

    adapter: EstimatorAdapter
    noise_mixtures: tuple[GaussianMixtures, ...]
    shifts: np.ndarray
    slopes: dict[int, BoundarySlopes]

    @property
    def passthrough_missing_columns(self) -> np.ndarray:
        """The input columns with informative missingness."""
        return np.flatnonzero(self.shifts.any(axis=0))

    def predict_means(
        self, prediction_input: PredictionInput, ranges: ValueRange, workers: Workers
    ) -> np.ndarray:
        """Return (rows, targets) means."""
        means = self.adapter.predict_over_draws("predict", prediction_input, average_draws, workers)
        means += self._compute_shifts(prediction_input)
        bounds = ranges.limits[:, prediction_input.targets]
        # Whether a bound is relaxed depends on the std, so compute it for these rows only.
        if len(out_of_range_rows := np.flatnonzero((means != np.clip(means, *bounds)).any(axis=1))):
            unbounded = self.predict_distributions(
                prediction_input.take_rows(out_of_range_rows), None, workers
            )
            for column, target, distribution in zip(
                means.T, prediction_input.targets, unbounded, strict=True
            ):
                column[out_of_range_rows] = ranges.take_column(target).clip_means(
                    column[out_of_range_rows], distribution.std()
                )
        return means

    def predict_distributions(
        self, prediction_input: PredictionInput, ranges: ValueRange | None, workers: Workers
    ) -> list[NumericDistribution]:
        """Return, per target, the mixture over draws of the prediction plus noise."""
        draw_predictions = self.adapter.predict_over_draws(
            "predict", prediction_input, partial(_broadcast_to_draws, self.adapter.n_draws), workers
        )
        draw_predictions = draw_predictions + self._compute_shifts(prediction_input)[:, None]
        rows = self.adapter.input_sampler.table_model.standardize_rows(prediction_input.encoded)
        result = []
        for target_index, target in enumerate(prediction_input.targets):
            components = partial(
                self._predict_batch_mixtures,
                draw_predictions[..., target_index],
                self.noise_mixtures[target_index],
                rows,
                target,
            )
            bounds = None if ranges is None else ranges.take_column(target)
            # Each draw has every noise component, with a weight, a mean and a scale.
            cells_per_row = 3 * self.adapter.n_draws * self.noise_mixtures[target_index].means.size
            batch_size = choose_batch_size(cells_per_row)
            result.append(NumericDistribution(components, len(rows), batch_size, bounds))
        return result

    def _compute_shifts(self, prediction_input: PredictionInput) -> np.ndarray:
        terms = (
            np.outer(prediction_input.signal_mask[:, column_index], self.shifts[:, column_index])
            for column_index in self.passthrough_missing_columns
        )
        return sum(terms, np.zeros((len(prediction_input.encoded), len(self.shifts))))

    def _predict_batch_mixtures(
        self,
        draw_predictions: np.ndarray,
        noise: GaussianMixtures,
        rows: np.ndarray,
        target: int,
        batch: slice,
    ) -> GaussianMixtures:
        """Return the mixtures; out of range, the unfitted part of the trend adds variance."""
        table_model = self.adapter.input_sampler.table_model
        rows = rows[batch]
        mixtures = add_noise_mixture(draw_predictions[batch], noise)
        if target not in self.slopes:
            return mixtures
        column = table_model.standardizer.get_active_index(target)
        trend = table_model.blanket.joint.trend
        mean_offsets, variances = self.slopes[target].predict_offsets(trend, rows)
        scale = table_model.scaling.scales[target]
        if len(extrapolated_rows := np.flatnonzero(mean_offsets)):
            means = (
                average_draws(draw_predictions[batch][extrapolated_rows])
                - table_model.scaling.means[target]
            ) / scale
            linear_prediction = trend.linear_model.predict_moments(
                rows[extrapolated_rows], build_column_mask(rows[extrapolated_rows], column)
            ).means[:, column]
            trend_residuals = np.clip(
                linear_prediction - means,
                np.minimum(mean_offsets[extrapolated_rows], 0),
                np.maximum(mean_offsets[extrapolated_rows], 0),
            )
            variances[extrapolated_rows] += trend_residuals**2
        return add_mixture_variance(mixtures, variances * scale**2)


@dataclass(frozen=True)
class ClassifierAdapter:
    """A `ClassificationPredictor` whose probabilities come from a user-supplied classifier.

    Attributes
    ----------
    adapter : EstimatorAdapter
    classes : tuple of ndarray
        The classes of each target.
    is_class_observed : tuple of bool
        Whether each class of each target occurred in the classifier's training data.
    missingness_models : dict
        The covariates and likelihood of informative missingness, by target index.
    """

    adapter: EstimatorAdapter
    classes: tuple[np.ndarray, ...]
    is_class_observed: tuple[bool, ...]
    missingness_models: dict[int, tuple[MissingnessCovariates, MissingnessLikelihood]]

    @property
    def passthrough_missing_columns(self) -> np.ndarray:
        """The input columns with informative missingness."""
        columns = [likelihood.columns for _, likelihood in self.missingness_models.values()]
        return np.unique(np.concatenate([np.zeros(0, np.intp), *columns]))

    def predict_proba(
        self, prediction_input: PredictionInput, workers: Workers
    ) -> list[np.ndarray]:
        """Return (rows, classes) probabilities, or class frequencies without `predict_proba`."""
        if not hasattr(self.adapter.estimator, "predict_proba"):
            return self._predict_class_frequencies(prediction_input, workers)
        predictions = self.adapter.predict_over_draws(
            "predict_proba", prediction_input, average_draws, workers
        )
        estimator_classes = self._get_estimator_classes()
        result = list(
            map(
                _select_class_probabilities,
                _split_by_target(predictions, estimator_classes),
                estimator_classes,
                self.classes,
                strict=True,
            )
        )
        for target_index, (covariates, likelihood) in self.missingness_models.items():
            regressors = covariates.transform(
                self.adapter.input_sampler.table_model.standardize_rows(prediction_input.encoded)
            )
            result[target_index] = likelihood.update_proba(
                result[target_index],
                regressors,
                prediction_input.missing_mask,
                prediction_input.outage_mask,
            )
        return result

    def predict_scores(
        self, prediction_input: PredictionInput, workers: Workers
    ) -> list[np.ndarray]:
        """Return scores; complete rows use `predict`, which may apply custom thresholds."""
        is_incomplete = prediction_input.missing_mask.any(axis=1)
        if self.missingness_models or is_incomplete.all():
            return self.predict_proba(prediction_input, workers)
        result = self._predict_class_frequencies(prediction_input, workers)
        # A frozen estimator can predict a class that is not in `classes`.
        is_undecided = np.any([~scores.any(axis=1) for scores in result], axis=0)
        if len(row_indices := np.flatnonzero(is_incomplete | is_undecided)):
            probabilities = self.predict_proba(prediction_input.take_rows(row_indices), workers)
            for scores, target_probabilities in zip(result, probabilities, strict=True):
                scores[row_indices] = target_probabilities
        return result

    def _predict_class_frequencies(
        self, prediction_input: PredictionInput, workers: Workers
    ) -> list[np.ndarray]:
        aggregate = partial(_compute_class_frequencies, self.classes)
        return _split_by_target(
            self.adapter.predict_over_draws("predict", prediction_input, aggregate, workers),
            self.classes,
        )

    def _get_estimator_classes(self) -> list[Any]:
        """Return, per target, the class of each column of the estimator's `predict_proba`."""
        if hasattr(self.adapter.estimator, "classes_"):
            classes = self.adapter.estimator.classes_
            return list(classes) if np.ndim(classes[0]) else [classes]
        masks = _split_by_target(np.array([self.is_class_observed]), self.classes)
        return [classes[mask[0]] for classes, mask in zip(self.classes, masks, strict=True)]


def _split_by_target(scores: np.ndarray, classes: Sequence[Any]) -> list[np.ndarray]:
    return np.hsplit(scores, np.cumsum([len(target_classes) for target_classes in classes])[:-1])


def _select_class_probabilities(
    probabilities: np.ndarray, estimator_classes: Any, classes: np.ndarray
) -> np.ndarray:
    """Reorder the columns of `probabilities` from `estimator_classes` to `classes`.

    If the estimator has further classes, the result is conditional on `classes`.
    """
    index_by_class = {to_builtin_value(label): i for i, label in enumerate(estimator_classes)}
    indices = np.array([index_by_class.get(label, -1) for label in classes.tolist()])
    if not (is_known := indices >= 0).any():
        raise ValueError(
            f"The estimator's classes_, {list(index_by_class)}, include none of the classes of y, "
            f"{classes.tolist()}."
        )
    selected = np.where(is_known, probabilities[:, indices], 0.0)
    if is_known.sum() == len(estimator_classes):
        return selected
    selected[~selected.any(axis=1)] = is_known
    return selected / selected.sum(axis=1, keepdims=True)


def _compute_class_frequencies(classes: tuple[np.ndarray, ...], labels: np.ndarray) -> np.ndarray:
    """Convert (rows, draws, targets) `labels` to each class's frequency over the draws."""
    return np.hstack(
        [
            (labels[..., [target_index]] == target_classes).mean(axis=1)
            for target_index, target_classes in enumerate(classes)
        ]
    )


def _broadcast_to_draws(n_draws: int, predictions: np.ndarray) -> np.ndarray:
    return np.broadcast_to(predictions, (len(predictions), n_draws, predictions.shape[2]))
