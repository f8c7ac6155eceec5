"""Stand-alone Parzen models that handle units, missing values and constant columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import choose_batch_size, split_row_batches
from skmbm._runtime.random import derive_seeds, generate_seeds, hash_row_seeds
from skmbm.distributions import (
    MAX_MERGED_COMPONENT_COUNT,
    GaussianMixtures,
    LabelDistribution,
    NumericDistribution,
)
from skmbm.models.base import JointExpert
from skmbm.models.conditional import merge_row_mixtures
from skmbm.models.gaussian_fit import fit_shrunk_gaussian
from skmbm.models.mixture.ensemble import fit_mixture_ensemble
from skmbm.models.parzen.bandwidth import (
    MAX_BANDWIDTH,
    BandwidthConfig,
    fit_joint_kernels,
    fit_parzen_conditional,
)
from skmbm.models.parzen.conditional import ParzenConditional, SampledComponents
from skmbm.models.parzen.kernels import ParzenKernels
from skmbm.models.parzen.rounding import compute_rounded_joint_log_density
from skmbm.models.parzen.space import (
    OUT_OF_SUPPORT_LOG_DENSITY,
    KernelSpace,
    compute_censored_samples,
)
from skmbm.models.parzen.totals import calibrate_total
from skmbm.models.parzen.training import ParzenRows
from skmbm.numerics.resampling import compute_log_mean_exp
from skmbm.table.duplicates import find_float_duplicate_groups
from skmbm.table.holdout import sample_holdout_mask
from skmbm.table.layout import Layout
from skmbm.table.profile import ColumnProfile

_INPUT_SAMPLE_COUNT = 64
# A table with more rows than both of these limits is subsampled before imputation.
_ROWS_PER_KERNEL = 5
_MIN_SAMPLE_ROW_COUNT = 5000
_SCALE_SELECTION_KERNEL_COUNT = 800  # Sufficient to choose between linear and log scales.
_MAX_MIXTURE_COLUMN_COUNT = 100  # With more numeric columns, a cheaper single Gaussian imputes.


@dataclass(frozen=True)
class ParzenConditionalModel:
    """Eq. 7 for one column of an encoded table.

    Attributes
    ----------
    space : KernelSpace
    conditional : ParzenConditional
    sampler : JointExpert or None
        Samples the missing inputs of a trend. Without a trend they are marginalised exactly.
    seed : int
    """

    space: KernelSpace
    conditional: ParzenConditional
    sampler: JointExpert | None = None
    seed: int = 0

    @classmethod
    def fit(
        cls,
        rows: ParzenRows,
        bandwidth_config: BandwidthConfig,
        trend: str | None,
        support: str,
        seed: int,
    ) -> ParzenConditionalModel:
        """Fit the last column of `rows`, which is numeric, given the other columns."""
        active_columns = np.flatnonzero(np.r_[rows.scaling.nonconstant_mask[:-1], True])
        rows = rows.take_rows(~np.isnan(rows.matrix[:, -1]))
        bandwidth_config = bandwidth_config.take_columns(active_columns)
        has_adaptive_tail = trend is not None
        # If most rows share one value, a trend would fit the few others, and smear that value.
        profile = ColumnProfile.from_cells(rows.matrix[:, -1], rows.weights)
        if trend == "auto" and profile.probabilities[profile.values == profile.atom].sum() > 0.5:
            trend = None
        space = _select_kernel_space(
            rows,
            KernelSpace.from_rows(rows, active_columns, support),
            bandwidth_config,
            trend,
            seed,
        )
        conditional, completion = _fit_conditional(rows, space, bandwidth_config, trend, seed)
        conditional = replace(conditional, has_adaptive_tail=has_adaptive_tail)
        if support != "real":
            lower_bound = space.standardize_bounds(space.bounds)[0, -1]
            conditional = calibrate_total(conditional, lower_bound)
        if conditional.slopes is None:
            return cls(space, conditional)
        sampler = completion.sampler or _fit_sampler(
            completion.table, space.standardizer.layout, seed
        )
        return cls(space, conditional, sampler, seed)

    @property
    def column(self) -> int:
        """The index of the modelled column in the encoded table."""
        return int(self.space.standardizer.active_columns[self.conditional.column])

    def compute_slopes(self) -> np.ndarray:
        """Return the trend's slope along each column, in the table's units or their logarithms."""
        scales = self.space.standardizer.scaler.scales
        result = np.zeros(len(scales))
        if self.conditional.slopes is not None:
            result[self.space.standardizer.active_columns[self.conditional.inputs]] = (
                self.conditional.slopes
            )
        return result * scales[self.column] / scales

    def predict_mean(self, matrix: np.ndarray) -> np.ndarray:
        """Return the conditional mean of the numeric target for each row of `matrix`."""
        rows = self._standardize_inputs(matrix)
        means, second_moments = moments = self.conditional.predict_raw_moments(rows).T
        for row_indices, states in self._iter_sampled_inputs(rows):
            sampled_moments = self.conditional.predict_raw_moments(
                states.reshape(-1, rows.shape[1])
            ).T
            moments[:, row_indices] = (
                np.ascontiguousarray(sampled_moments).reshape(2, len(row_indices), -1).mean(axis=2)
            )
        return self.space.restore_means(self.column, means, second_moments)

    def predict_numeric(self, matrix: np.ndarray) -> NumericDistribution:
        """Return the distribution of the numeric target for each row of `matrix`."""
        components = partial(self._predict_components, self._standardize_inputs(matrix))
        return self.space.build_numeric_distribution(
            self.column, components, len(matrix), self._batch_size
        )

    def predict_label_distribution(
        self, matrix: np.ndarray, labels: np.ndarray
    ) -> LabelDistribution:
        """Return the distribution over `labels` for each row of `matrix`."""
        return LabelDistribution(
            labels, partial(self._predict_proba, self._standardize_inputs(matrix)), len(matrix)
        )

    def compute_log_density(self, matrix: np.ndarray) -> np.ndarray:
        """Return the log density of the target in each row of `matrix`, in the table's units."""
        hard_bounds = self.space.hard_bounds
        target_index = self.conditional.column
        is_constant = not self.space.standardizer.scaler.nonconstant_mask[self.column]
        bandwidth = self.conditional.kernels.bandwidths[-1]
        is_rounded = self.space.standardize_rounding_steps(bandwidth)[target_index] > 0
        if is_constant or is_rounded or np.isfinite(hard_bounds.limits[:, self.column]).any():
            censored_model = replace(self, space=replace(self.space, bounds=hard_bounds))
            result = censored_model.predict_numeric(matrix).logpdf_rounded(
                matrix[:, self.column], self.space.rounding_steps[self.column]
            )
            return np.where(result == -np.inf, OUT_OF_SUPPORT_LOG_DENSITY, result)
        rows = self._standardize_inputs(matrix)
        target_only = np.where(np.arange(matrix.shape[1]) == self.column, matrix, np.nan)
        values, log_factors = self.space.transform_for_scoring(target_only)
        query_rows = rows.copy()
        query_rows[:, target_index] = values[:, target_index]
        # A trend gives NaN in rows whose inputs are sampled below.
        with np.errstate(invalid="ignore"):
            result = self.conditional.compute_log_density(query_rows)
        for row_indices, states in self._iter_sampled_inputs(rows):
            states[:, :, target_index] = values[row_indices, target_index, None]
            sampled_log_densities = self.conditional.compute_log_density(
                states.reshape(-1, rows.shape[1])
            )
            result[row_indices] = compute_log_mean_exp(
                sampled_log_densities.reshape(len(row_indices), -1)
            )
        return np.where(
            self.space.detect_out_of_support(target_only),
            OUT_OF_SUPPORT_LOG_DENSITY,
            result + log_factors[:, target_index],
        )

    @property
    def _batch_size(self) -> int:
        return choose_batch_size(self.conditional.kernels.n_kernels)

    def _standardize_inputs(self, matrix: np.ndarray) -> np.ndarray:
        target_mask = np.arange(matrix.shape[1]) == self.column
        return self.space.standardize_rows(np.where(target_mask, np.nan, matrix))

    def _predict_proba(self, rows: np.ndarray, batch: slice) -> np.ndarray:
        probabilities = self.conditional.predict_mean(rows[batch])
        return self.space.standardizer.scaler.inverse_transform_probabilities(
            self.column, probabilities
        )

    def _predict_components(self, rows: np.ndarray, batch: slice) -> GaussianMixtures:
        rows = rows[batch]
        mixtures = self.conditional.predict_mixtures(rows)
        pooled_mixtures = [
            (row_indices, self.conditional.predict_pooled_distribution(states))
            for row_indices, states in self._iter_sampled_inputs(rows)
        ]
        n_components = mixtures.weights.shape[1]
        if pooled_mixtures or (
            self.sampler is not None and n_components < MAX_MERGED_COMPONENT_COUNT
        ):
            mixtures = merge_row_mixtures(
                [(np.arange(len(rows)), mixtures), *pooled_mixtures], len(rows), n_components
            )
        return self.space.standardizer.scaler.inverse_transform_mixtures(self.column, mixtures)

    def _iter_sampled_inputs(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices of `rows` with a missing trend input, and sampled completions."""
        if self.sampler is None:
            return
        incomplete_indices = np.flatnonzero(np.isnan(rows[:, self.conditional.inputs]).any(axis=1))
        cells_per_row = _INPUT_SAMPLE_COUNT * self.conditional.kernels.n_kernels
        for batch in split_row_batches(len(incomplete_indices), cells_per_row):
            row_indices = incomplete_indices[batch]
            seeds = derive_seeds(
                hash_row_seeds(rows[row_indices], self.seed)[:, None],
                np.arange(_INPUT_SAMPLE_COUNT),
            )
            yield row_indices, self.sampler.sample_completions(rows[row_indices], seeds)


@dataclass(frozen=True)
class ParzenJointModel:
    """Eq. 6 for the columns of an encoded table.

    Attributes
    ----------
    space : KernelSpace
    kernels : ParzenKernels
    """

    space: KernelSpace
    kernels: ParzenKernels

    @classmethod
    def fit(
        cls, rows: ParzenRows, bandwidth_config: BandwidthConfig, support: str, seed: int
    ) -> ParzenJointModel:
        """Fit one kernel per row of `rows`, with missing values imputed by sampling."""
        space = KernelSpace.from_rows(rows, rows.scaling.modeled_columns, support)
        space = space.apply_log_scale(rows, space.detect_skewed_columns(rows))
        table, weights, groups, _ = _impute_rows(rows, space, bandwidth_config, seed)
        layout = space.standardizer.layout
        bandwidth_config = bandwidth_config.take_columns(space.standardizer.active_columns)
        kernels = fit_joint_kernels(table, layout, bandwidth_config, seed, weights, groups)
        return cls(space, kernels.correct_lognormal_means(space.log_stds))

    def compute_log_density(self, matrix: np.ndarray) -> np.ndarray:
        """Return the log density of the observed cells of `matrix`, in the table's units."""
        rows, log_factors = self.space.transform_for_scoring(matrix)
        bounds = self.space.standardize_bounds(self.space.hard_bounds)
        steps = self.space.standardize_rounding_steps(self.kernels.bandwidths)
        result = log_factors.sum(axis=1) + (
            compute_rounded_joint_log_density(
                self.kernels, rows, steps, self.space.log_stds, bounds
            )
            if steps.any()
            else self.kernels.compute_truncated_log_density(rows, bounds)
        )
        return np.where(
            self.space.detect_out_of_support(matrix), OUT_OF_SUPPORT_LOG_DENSITY, result
        )

    def sample_rows(self, n_rows: int, seed: int) -> np.ndarray:
        """Sample `n_rows` encoded rows."""
        states, noise = self.kernels.sample_centers(n_rows, np.random.default_rng(seed))
        bounds = self.space.standardize_bounds(self.space.bounds)
        for j in np.flatnonzero(self.kernels.n_labels == 0):
            bandwidths = np.full(n_rows, self.kernels.bandwidths[j])
            states[:, j] = compute_censored_samples(
                bounds[:, j], SampledComponents(states[:, j], bandwidths, noise[:, j])
            )
        return self.space.inverse_transform(states)

    def build_conditional(self, column_index: int) -> ParzenConditionalModel:
        """Return the conditional of `column_index` under the joint density."""
        space = self.space
        kernels = self.kernels
        layer = self.space.standardizer.get_active_index(column_index)
        if not space.standardizer.scaler.nonconstant_mask[column_index]:
            space = replace(
                space,
                standardizer=replace(space.standardizer, active_columns=np.array([column_index])),
            )
            layer = 0
            kernels = fit_joint_kernels(
                np.zeros((1, 1)), space.standardizer.layout, BandwidthConfig(), 0
            )
        conditional = ParzenConditional.from_layer(kernels, layer, space.log_stds[layer])
        return ParzenConditionalModel(space, conditional)


def expand_bandwidths(space: KernelSpace, kernels: ParzenKernels) -> np.ndarray:
    """Return one bandwidth per table column; inactive columns get `MAX_BANDWIDTH`."""
    result = np.full(len(space.log_mask), MAX_BANDWIDTH)
    result[space.standardizer.active_columns] = kernels.bandwidths
    return result


class _CompletedRows(NamedTuple):
    """Standardised rows with sampled missing values, and the model that sampled them."""

    table: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None
    sampler: JointExpert | None


def _select_kernel_space(
    rows: ParzenRows,
    space: KernelSpace,
    bandwidth_config: BandwidthConfig,
    trend: str | None,
    seed: int,
) -> KernelSpace:
    """Select by likelihood a log scale for y, for the skewed inputs, for both or for neither.

    A skewed y is often linear in a skewed input, so its marginal shape is not sufficient.
    """
    skewed_mask = space.detect_skewed_columns(rows)
    is_y = np.arange(len(rows.columns)) == len(rows.columns) - 1
    if not skewed_mask.any():
        return space
    sampled_rows = rows.sample_subset(_SCALE_SELECTION_KERNEL_COUNT, seed)
    bandwidth_config = bandwidth_config._replace(max_kernels=_SCALE_SELECTION_KERNEL_COUNT)

    def score_space(candidate_space: KernelSpace) -> float:
        fitted = _fit_conditional(sampled_rows, candidate_space, bandwidth_config, trend, seed)[0]
        log_factors = candidate_space.transform_for_scoring(sampled_rows.matrix)[1][:, -1]
        return fitted.loo_score + np.average(log_factors, weights=sampled_rows.weights)

    log_masks = np.unique(
        [skewed_mask & False, skewed_mask & is_y, skewed_mask & ~is_y, skewed_mask], axis=0
    )
    return max((space.apply_log_scale(rows, log_mask) for log_mask in log_masks), key=score_space)


def _fit_conditional(
    rows: ParzenRows,
    space: KernelSpace,
    bandwidth_config: BandwidthConfig,
    trend: str | None,
    seed: int,
) -> tuple[ParzenConditional, _CompletedRows]:
    table, weights, groups, _ = completion = _impute_rows(rows, space, bandwidth_config, seed)
    target_index = table.shape[1] - 1
    layout = space.standardizer.layout
    fitted = fit_parzen_conditional(
        table,
        layout,
        target_index,
        np.arange(target_index),
        bandwidth_config,
        trend,
        seed,
        weights,
        groups,
    )
    return fitted.to_log_scale(space.log_stds[-1]), completion


def _impute_rows(
    rows: ParzenRows, space: KernelSpace, bandwidth_config: BandwidthConfig, seed: int
) -> _CompletedRows:
    rows = rows.sample_subset(
        max(_ROWS_PER_KERNEL * bandwidth_config.max_kernels, _MIN_SAMPLE_ROW_COUNT), seed
    )
    table = space.transform_for_fit(rows.matrix)
    has_observed = ~np.isnan(table).all(axis=1)
    table = table[has_observed]
    weights = rows.weights[has_observed]
    if not np.isnan(table).any():
        return _CompletedRows(table, weights, None, None)
    sampler = _fit_sampler(table, space.standardizer.layout, seed)
    completed = sampler.sample_completions(table, generate_seeds(len(table), seed)[:, None])[:, 0]
    return _CompletedRows(completed, weights, find_float_duplicate_groups(table), sampler)


def _fit_sampler(table: np.ndarray, layout: Layout, seed: int) -> JointExpert:
    if layout.numeric_mask.sum() <= _MAX_MIXTURE_COLUMN_COUNT:
        return fit_mixture_ensemble(table, layout, seed)
    return fit_shrunk_gaussian(table, sample_holdout_mask(table, seed), layout)[1]
