"""Any scikit-learn estimator as a conditional: its prediction plus out-of-sample noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize
from sklearn.base import clone
from sklearn.model_selection import GroupKFold
from sklearn.utils import _safe_indexing as take_rows  # Public and documented, despite its name.
from sklearn.utils.validation import has_fit_parameter

from skmbm._runtime.random import draw_from_mixtures
from skmbm.distributions import GaussianMixtures
from skmbm.models.conditional import ColumnPrediction, Conditional
from skmbm.models.indicators import IndicatorEncoder, fit_indicators
from skmbm.table.duplicates import find_float_duplicate_groups
from skmbm.table.layout import Layout
from skmbm.table.profile import ColumnProfile

_FOLD_COUNT = 5
_MAX_NOISE_COMPONENT_COUNT = 64


@dataclass(frozen=True)
class AdditiveNoiseConditional(Conditional):
    """A regressor's prediction plus noise, or a classifier's probabilities.

    Attributes
    ----------
    estimator : fitted scikit-learn estimator
    indicators : IndicatorEncoder
        Encodes the input columns as the estimator's features.
    noise : GaussianMixtures or None
        One row, with mean zero.
    inputs : ndarray
    column, n_labels : int
    offset : float
        Added to the predictions of a numeric column.
    """

    estimator: Any
    indicators: IndicatorEncoder
    noise: GaussianMixtures | None
    inputs: np.ndarray
    column: int
    n_labels: int
    offset: float = 0.0

    def predict_mean(self, states: np.ndarray) -> np.ndarray:
        """Return the estimator's prediction, or the category probabilities, given `states`."""
        features = self.indicators.expand_rows(states[:, self.inputs])
        if not self.n_labels:
            return np.ravel(self.estimator.predict(features)).astype(np.float64) + self.offset
        probabilities = np.zeros((len(states), self.n_labels))
        probabilities[:, self.estimator.classes_] = self.estimator.predict_proba(features)
        return probabilities

    def predict_distribution(self, states: np.ndarray) -> ColumnPrediction:
        """Return the prediction for `states` plus noise, or the category probabilities."""
        if self.noise is None:
            return self.predict_mean(states)
        return add_noise_mixture(self.predict_mean(states)[:, None], self.noise)

    def predict_mean_and_variance(self, states: np.ndarray) -> np.ndarray:
        """Return the conditional means and variances given `states`, of shape (2, rows)."""
        assert self.noise is not None
        variances = np.repeat(self.noise.compute_moments()[1], len(states))
        return np.array([self.predict_mean(states), variances])

    def sample_values(self, states: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample the column once per row of `states`, using that row's entry of `seeds`."""
        if self.noise is None:
            return super().sample_values(states, seeds)
        return draw_from_mixtures(self.predict_distribution(states), seeds)


def fit_additive_noise_conditional(
    table: np.ndarray,
    layout: Layout,
    column_index: int,
    inputs: np.ndarray,
    estimator: Any,
    seed: int,
    weights: np.ndarray | None = None,
) -> AdditiveNoiseConditional:
    """Fit a clone of `estimator` to the complete standardised rows of `table`."""
    if weights is None or np.ptp(weights) == 0:
        weights = None
    elif not has_fit_parameter(estimator, "sample_weight"):
        keep_mask = np.random.default_rng(seed).random(len(table)) * weights.max() < weights
        # Rejection sampling reproduces the weights.
        table = table[keep_mask]
        weights = None
    indicators = fit_indicators(table[:, inputs], layout.take(inputs))
    features = indicators.expand_rows(table[:, inputs])
    targets = table[:, column_index]
    estimator = clone_with_seed(estimator, seed)
    n_labels = int(layout.n_labels[column_index])
    noise = None
    offset = 0.0
    if n_labels:
        targets = targets.astype(np.intp)
    else:
        groups = find_float_duplicate_groups(table)
        residuals = compute_out_of_fold_residuals(
            estimator, features, targets, groups, seed, weights
        )
        noise = fit_noise_mixture(residuals, layout.rounding_std[column_index])
        offset = _compute_clipping_offset(targets, targets - residuals, weights)
    fitted_estimator = estimator.fit(features, targets, **build_weight_kwargs(weights))
    return AdditiveNoiseConditional(
        fitted_estimator, indicators, noise, inputs, column_index, n_labels, offset
    )


def _compute_clipping_offset(targets: np.ndarray, predictions: np.ndarray, weights: Any) -> float:
    """Return the offset that cancels the bias of clipping `predictions` at min(`targets`)."""
    lower_bound = targets.min()
    mean = np.average(predictions, weights=weights)
    profile = ColumnProfile.from_cells(targets)
    is_right_skewed = profile.is_skewed and profile.skewness > 0
    if predictions.min() >= lower_bound or mean <= lower_bound or not is_right_skewed:
        return 0.0

    def compute_clipping_bias(shift: float) -> float:
        return float(
            np.average(np.maximum(predictions + shift, lower_bound), weights=weights) - mean
        )

    return float(optimize.brentq(compute_clipping_bias, lower_bound - predictions.max(), 1e-9))


def clone_with_seed(estimator: Any, seed: int) -> Any:
    """Return a clone of `estimator` in which every unset `random_state` is `seed`."""
    unset_parameters = [
        name
        for name, value in estimator.get_params().items()
        if name.split("__")[-1] == "random_state" and value is None
    ]
    cloned_estimator = clone(estimator)
    # FrozenEstimator.set_params returns None.
    cloned_estimator.set_params(**dict.fromkeys(unset_parameters, seed))
    return cloned_estimator


def compute_out_of_fold_residuals(
    estimator: Any,
    features: Any,
    targets: np.ndarray,
    groups: np.ndarray,
    seed: int,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the residuals of `estimator` under cross-validation by `groups`."""
    folds = GroupKFold(min(_FOLD_COUNT, len(np.unique(groups))), shuffle=True, random_state=seed)
    residuals = np.empty(targets.shape)
    try:
        # Folds are split here and weights passed directly to `fit`, so no metadata routing is
        # needed.
        for train_indices, test_indices in folds.split(targets, groups=groups):
            weight_kwargs = build_weight_kwargs(None if weights is None else weights[train_indices])
            fitted_estimator = clone(estimator).fit(
                take_rows(features, train_indices), targets[train_indices], **weight_kwargs
            )
            y_pred = np.asarray(fitted_estimator.predict(take_rows(features, test_indices)))
            residuals[test_indices] = targets[test_indices] - y_pred.reshape(
                targets[test_indices].shape
            )
    except ValueError as error:
        error.add_note(
            "skmbm estimates the noise by cross-validation, so the estimator must also fit "
            "each training fold and accept unseen categories (see an encoder's handle_unknown)."
        )
        raise
    return residuals


def build_weight_kwargs(weights: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the keyword arguments that pass `weights`, if any, to an estimator's `fit`."""
    return {} if weights is None else {"sample_weight": weights}


def fit_noise_mixture(residuals: np.ndarray, min_scale: float) -> GaussianMixtures:
    """Fit a zero-mean, one-row mixture that has the mean square of `residuals`."""
    bins = np.array_split(np.sort(residuals), min(_MAX_NOISE_COMPONENT_COUNT, len(residuals)))
    weights = np.array([len(bin_residuals) for bin_residuals in bins]) / len(residuals)
    means = np.array([bin_residuals.mean() for bin_residuals in bins]) - residuals.mean()
    bandwidth = np.subtract(*np.percentile(residuals, [75, 25])) / 1.35 * len(residuals) ** -0.2
    variances = (
        np.array([bin_residuals.var() for bin_residuals in bins]) + bandwidth**2 + min_scale**2
    )
    factor = np.sqrt((np.mean(residuals**2) + min_scale**2) / (weights @ (means**2 + variances)))
    return GaussianMixtures(weights[None], factor * means[None], factor * np.sqrt(variances)[None])


def add_noise_mixture(predictions: np.ndarray, noise: GaussianMixtures) -> GaussianMixtures:
    """Return the mixture over (rows, draws) `predictions` of each one plus the one-row `noise`."""
    draw_count = predictions.shape[1]
    means = np.repeat(predictions, noise.means.size, axis=1) + np.tile(noise.means, draw_count)
    weights = np.broadcast_to(np.tile(noise.weights / draw_count, draw_count), means.shape)
    return GaussianMixtures(weights, means, np.tile(noise.scales, draw_count))
