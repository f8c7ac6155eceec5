"""Gaussian with random effects, for columns with too many labels for indicators.

Each label shifts the mean of the other columns. The shifts of one column have a normal
prior, so that of a rare label is shrunk towards 0. They are stored along a few canonical
directions, in which the within-label noise has unit variance.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.special import softmax

from skmbm.models.base import JointExpert, TrainingRows, build_normal_prediction
from skmbm.models.conditional import ColumnPrediction
from skmbm.models.gaussian import MIN_GLOBAL_VARIANCE, GaussianExpert
from skmbm.models.indicators import MAX_COLUMN_INDICATOR_COUNT, fit_indicators
from skmbm.models.moments import Moments, build_column_mask
from skmbm.table.layout import Layout

_MAX_DIRECTION_COUNT = 16
_MAX_OTHER_INDICATOR_COUNT = 48  # The few directions cannot resolve many more.
_MAX_EFFECT_COLUMN_COUNT = 4  # Each doubles the number of missing patterns.
_MIN_OBSERVED_FRACTION = 0.35  # Of rows in which all effect columns are observed.
_MIN_Z_SCORE = 4.0  # Standard errors by which labels must differ in at least one dimension.
_EM_ITERATION_COUNT = 6  # A third of them follow a fit to most of the same cells.
_RIDGE = 1e-6


class ColumnRandomEffects(NamedTuple):
    """One column's random effects: label g shifts the dimensions by ``scores[g] @ loadings``."""

    loadings: np.ndarray  # (directions, dimensions)
    prior_variances: np.ndarray  # (directions,) of the scores
    scores: np.ndarray  # (labels, directions) posterior means
    posterior_variances: np.ndarray  # (labels, directions)
    label_frequencies: np.ndarray  # (labels,)

    def compute_shifts(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the shift and its variance for each of `codes`; both are 0 where it is NaN."""
        observed_mask = np.flatnonzero(~np.isnan(codes))
        labels = codes[observed_mask].astype(np.intp)
        result = np.zeros((2, len(codes), self.n_dimensions))
        for k, loading in enumerate(self.loadings):  # Matmul rounding depends on the batch.
            result[0, observed_mask] += self.scores[labels, k, None] * loading
            result[1, observed_mask] += self.posterior_variances[labels, k, None] * loading**2
        return result[0], result[1]

    @property
    def n_dimensions(self) -> int:
        """The number of dimensions of the Gaussian."""
        return self.loadings.shape[1]

    def compute_covariance(self, variances: np.ndarray) -> np.ndarray:
        """Return the covariance of shifts whose scores have the given `variances`."""
        return self.loadings.T * variances @ self.loadings


@dataclass(frozen=True)
class RandomEffectsGaussian(JointExpert):
    """Gaussian of `other_columns`, whose mean depends on the labels in `columns`.

    Attributes
    ----------
    layout : Layout
    columns, other_columns : ndarray
    residual_model : GaussianExpert
        Model of `other_columns` minus the shifts.
    effects : tuple of ColumnRandomEffects
    """

    layout: Layout
    columns: np.ndarray
    other_columns: np.ndarray
    residual_model: GaussianExpert
    effects: tuple[ColumnRandomEffects, ...]

    min_variance = MIN_GLOBAL_VARIANCE

    def predict_moments(self, rows: np.ndarray, query_mask: np.ndarray) -> Moments:
        """Return the moments of the missing cells in `query_mask`, given the observed `rows`."""
        result = Moments.from_query_mask(query_mask, self.layout)
        (X_expanded, shifts, shift_variances) = self._subtract_shifts(rows)
        means, variances = np.empty((2, *X_expanded.shape))
        for row_mask, missing_mask, gaussian in self._group_by_missing_pattern(rows):
            means[row_mask], variances[row_mask] = gaussian.complete_rows(X_expanded[row_mask])
            for index in np.flatnonzero(
                missing_mask & query_mask[:, self.columns].any(axis=0)
            ).tolist():
                column_index = self.columns[index]
                query_row_mask = row_mask & query_mask[:, column_index]
                probabilities = _compute_label_posterior(
                    self.effects[index], gaussian, X_expanded[query_row_mask], means[query_row_mask]
                )
                result.get_probabilities(self.layout, column_index)[
                    row_mask[query_mask[:, column_index]]
                ] = probabilities
        other_moments = self.residual_model.to_column_moments(
            means + shifts, variances + shift_variances, query_mask[:, self.other_columns]
        )
        result.add_columns(other_moments, self.other_columns, self.layout)
        return result

    def predict_loo(self, training_rows: TrainingRows, query_mask: np.ndarray) -> Moments:
        """Return leave-one-out moments of the numeric `query_mask` cells of `training_rows`."""
        X_expanded, shifts, shift_variances = self._subtract_shifts(training_rows.rows)
        loo_residuals, variances = np.empty((2, *X_expanded.shape))
        for row_mask, _, gaussian in self._group_by_missing_pattern(training_rows.rows):
            loo_residuals[row_mask], variances[row_mask] = gaussian.compute_loo_residuals(
                X_expanded[row_mask], training_rows.weight_fractions[row_mask]
            )
        # A row biases the shift of its label towards itself by approximately this leverage.
        leverages = np.minimum(shift_variances / variances, 0.9)
        means = np.nan_to_num(X_expanded + shifts - loo_residuals / (1 - leverages))
        result = Moments.from_query_mask(query_mask, self.layout)
        other_moments = self.residual_model.to_column_moments(
            means, variances / (1 - leverages), query_mask[:, self.other_columns]
        )
        result.add_columns(other_moments, self.other_columns, self.layout)
        return result

    def predict_distribution(self, rows: np.ndarray, column_index: int) -> ColumnPrediction:
        """Return the distribution of `column_index`, which must be missing in all `rows`."""
        return build_normal_prediction(
            self.predict_moments(rows, build_column_mask(rows, column_index)),
            self.layout,
            column_index,
        )

    def sample_completions(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample (rows, draws, columns) completions: labels sequentially, then numeric cells."""
        states = self.sample_missing_labels(rows, seeds)
        indicators = self.residual_model.indicators
        X_expanded, shifts, _ = self._subtract_shifts(states)
        samples = self.residual_model.sample_expanded_rows(X_expanded, seeds.ravel()) + shifts
        chain_indices, dimensions = np.nonzero(np.isnan(X_expanded))
        states[chain_indices, self.other_columns[indicators.column_of_dimension[dimensions]]] = (
            samples[chain_indices, dimensions]
        )
        return states.reshape(*seeds.shape, rows.shape[1])

    def _subtract_shifts(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the expanded `other_columns` minus shifts, the shifts, and their variances."""
        pairs = zip(self.effects, self.columns, strict=True)
        shifts, shift_variances = sum(
            np.array(effect.compute_shifts(rows[:, column_index])) for effect, column_index in pairs
        )  # type: ignore[misc]
        return (
            self.residual_model.indicators.expand_rows(rows[:, self.other_columns]) - shifts,
            shifts,
            shift_variances,
        )

    def _group_by_missing_pattern(
        self, rows: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray, GaussianExpert]]:
        """Return (row mask, pattern, marginal Gaussian) per pattern of missing effect columns."""
        missing_mask = np.isnan(rows[:, self.columns])
        pattern_groups = []
        for pattern in np.unique(missing_mask, axis=0):
            gaussian = self.residual_model
            if pattern.any():
                effects = [self.effects[i] for i in np.flatnonzero(pattern)]
                covariances = [e.compute_covariance(e.prior_variances) for e in effects]
                gaussian = gaussian.add_covariance(np.sum(covariances, axis=0))
            pattern_groups.append(((missing_mask == pattern).all(axis=1), pattern, gaussian))
        return pattern_groups


def _compute_label_posterior(
    effect: ColumnRandomEffects, gaussian: GaussianExpert, X_expanded: np.ndarray, means: np.ndarray
) -> np.ndarray:
    """Return label probabilities from the distance of label scores to each row's estimate."""
    log_probabilities = np.tile(np.log(effect.label_frequencies), (len(X_expanded), 1))
    for k, (loading, prior_variance) in enumerate(
        zip(effect.loadings, effect.prior_variances, strict=True)
    ):
        weighted_loading = gaussian.precision @ loading
        completed_loading, _ = gaussian.complete_rows(
            np.where(np.isnan(X_expanded), np.nan, gaussian.mean + loading)
        )
        information, projection = (
            ((completed - gaussian.mean) * weighted_loading).sum(axis=1, keepdims=True)
            for completed in (completed_loading, means)
        )
        conditional_variance = (
            prior_variance * np.maximum(1 - prior_variance * information, 1e-12)
            + effect.posterior_variances[:, k]
        )
        marginal_variance = prior_variance + effect.posterior_variances[:, k]
        log_probabilities -= (
            (effect.scores[:, k] - prior_variance * projection) ** 2 / conditional_variance
            + np.log(conditional_variance)
        ) / 2
        log_probabilities += (
            effect.scores[:, k] ** 2 / marginal_variance + np.log(marginal_variance)
        ) / 2
    return softmax(log_probabilities, axis=1)


def select_effect_columns(table: np.ndarray, layout: Layout) -> np.ndarray:
    """Select the columns with more labels than indicators and a significant label effect."""
    candidate_columns = np.flatnonzero(layout.n_labels > MAX_COLUMN_INDICATOR_COUNT)
    if not len(candidate_columns):
        return candidate_columns
    indicators = fit_indicators(table, layout)
    X_expanded = indicators.expand_rows(table)
    scores = []
    for column_index in candidate_columns.tolist():
        observed_mask = ~np.isnan(table[:, column_index])
        other_values = X_expanded[observed_mask][:, indicators.column_of_dimension != column_index]
        scores.append(
            _compute_anova_z_score(
                other_values,
                _build_membership_matrix(table[observed_mask, column_index], layout, column_index),
            )
        )
    selected_columns: list[int] = []
    for score, column_index in sorted(
        zip(scores, candidate_columns.tolist(), strict=True), reverse=True
    ):
        observed_fraction = np.mean(
            ~np.isnan(table[:, [*selected_columns, column_index]]).any(axis=1)
        )
        is_below_limit = len(selected_columns) < min(_MAX_EFFECT_COLUMN_COUNT, table.shape[1] - 1)
        if (
            score > _MIN_Z_SCORE
            and is_below_limit
            and (observed_fraction >= _MIN_OBSERVED_FRACTION or not selected_columns)
        ):
            selected_columns.append(column_index)
    return np.sort(np.array(selected_columns, np.intp))


def fit_random_effects(
    table: np.ndarray,
    layout: Layout,
    columns: np.ndarray,
    weights: np.ndarray,
    start: RandomEffectsGaussian | None = None,
) -> RandomEffectsGaussian:
    """Fit by EM to the rows that observe `columns`; variances use the method of moments.

    `start` is a fit to most of the same cells, from which EM continues.
    """
    other_columns = np.delete(np.arange(table.shape[1]), columns)
    other_layout = layout.take(other_columns)
    indicators = (
        start.residual_model.indicators
        if start
        else fit_indicators(
            table[:, other_columns], other_layout, weights, _MAX_OTHER_INDICATOR_COUNT
        )
    )
    observed_mask = ~np.isnan(table[:, columns]).any(axis=1)
    table = table[observed_mask]
    weights = weights[observed_mask]
    n_dimensions = len(indicators.column_of_dimension)
    X_expanded = indicators.expand_rows(table[:, other_columns])
    memberships = [
        _build_membership_matrix(table[:, column_index], layout, column_index)
        for column_index in columns
    ]
    counts = [membership @ (~np.isnan(X_expanded) * 1.0) for membership in memberships]
    shrinkage = min(0.9, (2 * n_dimensions / len(table)) ** 2)
    if start:
        pairs = zip(memberships, start.effects, strict=True)
        shifts = [membership.T @ (effect.scores @ effect.loadings) for membership, effect in pairs]
        residual_model = replace(start.residual_model, shrinkage=shrinkage)
    else:
        shifts = []
        for membership, count in zip(memberships, counts, strict=True):
            sums = membership @ np.nan_to_num(X_expanded - sum(shifts))
            shifts.append(membership.T @ (sums / (count + 0.5)))
        residual_model = GaussianExpert(
            indicators, np.zeros(n_dimensions), np.eye(n_dimensions), shrinkage
        )
    for _ in range(_EM_ITERATION_COUNT // 3 if start else _EM_ITERATION_COUNT):
        residual_model, residuals = residual_model.run_em_step(X_expanded - sum(shifts), weights)
        residuals = residuals - residual_model.mean
        effects = []
        covariance = np.linalg.inv(residual_model.precision)
        for i, membership in enumerate(memberships):
            effects.append(
                _estimate_effects(residuals, shifts[i], covariance, membership, counts[i], weights)
            )
            shift = membership.T @ (effects[i].scores @ effects[i].loadings)
            residuals = residuals + shifts[i] - shift
            shifts[i] = shift
    residual_model, _ = residual_model.run_em_step(X_expanded - sum(shifts), weights)
    # Add back the noise that the shifts absorbed, which equals their posterior covariance.
    absorbed_covariances = [
        effect.compute_covariance(effect.label_frequencies @ effect.posterior_variances)
        for effect in effects
    ]
    residual_model = residual_model.add_covariance(np.sum(absorbed_covariances, axis=0))
    return RandomEffectsGaussian(layout, columns, other_columns, residual_model, tuple(effects))


def _build_membership_matrix(
    codes: np.ndarray, layout: Layout, column_index: int
) -> sparse.csr_array:
    """Return the sparse (labels, rows) one-hot matrix of `codes`."""
    shape = layout.n_labels[column_index], len(codes)
    return sparse.csr_array((np.ones(len(codes)), (codes.astype(np.intp), range(shape[1]))), shape)


def _compute_anova_z_score(X_expanded: np.ndarray, membership: sparse.csr_array) -> float:
    """Return the maximum z-score of a one-way ANOVA over the dimensions of `X_expanded`."""
    values = np.nan_to_num(X_expanded)
    counts = membership @ (~np.isnan(X_expanded) * 1.0)
    sums = membership @ values
    n_labels = (counts > 0).sum(axis=0)
    n_rows = counts.sum(axis=0)
    explained = (sums**2 / np.maximum(counts, 1)).sum(axis=0)
    between_sum_of_squares = explained - sums.sum(axis=0) ** 2 / np.maximum(n_rows, 1)
    degrees_of_freedom = np.maximum([n_labels - 1, n_rows - n_labels], 1)
    within_variance = np.maximum((values**2).sum(axis=0) - explained, 0) / degrees_of_freedom[1]
    ratios = (
        (between_sum_of_squares / degrees_of_freedom[0] + _RIDGE)
        / (within_variance + _RIDGE)
        * (n_rows - n_labels >= 10)
    )
    return float(
        ((ratios ** (1 / 3) - 1) / np.sqrt((2 / 9 / degrees_of_freedom).sum(axis=0))).max(initial=0)
    )


def _estimate_effects(
    residuals: np.ndarray,
    shifts: np.ndarray,
    covariance: np.ndarray,
    membership: sparse.csr_array,
    observed_counts: np.ndarray,
    weights: np.ndarray,
) -> ColumnRandomEffects:
    """Estimate one column's effects from the `residuals` and `shifts` of completed rows.

    `covariance` is that of `residuals`. `observed_counts` holds the number of observed cells
    per label and dimension.
    """
    counts = membership.sum(axis=1)[:, None]
    n_rows = len(residuals)
    n_labels = np.count_nonzero(counts)
    mean_residuals = membership @ residuals / np.maximum(counts, 1)
    within_covariance = covariance - (mean_residuals * counts).T @ mean_residuals / n_rows
    within_covariance = _clip_eigenvalues(within_covariance * n_rows / max(n_rows - n_labels, 1))
    sums = membership @ (residuals + shifts)
    between_covariance = (
        sums / np.maximum(counts, 1)
    ).T @ sums / n_rows - within_covariance * n_labels / n_rows
    variances, directions = linalg.eigh(between_covariance, within_covariance)
    direction_indices = np.flatnonzero(variances > _RIDGE)[-_MAX_DIRECTION_COUNT:]
    variances = variances[direction_indices]
    directions = directions[:, direction_indices]
    loadings = directions.T @ within_covariance
    contributions = np.abs(directions * loadings.T)
    posterior_variances = 1 / (
        observed_counts @ (contributions / contributions.sum(axis=0)) + 1 / variances
    )
    label_frequencies = membership @ weights + 0.1 * weights.min()
    scores = sums @ directions / (counts + 1 / variances)
    return ColumnRandomEffects(
        loadings,
        variances,
        scores,
        posterior_variances,
        label_frequencies / label_frequencies.sum(),
    )


def _clip_eigenvalues(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, _RIDGE) @ vectors.T
