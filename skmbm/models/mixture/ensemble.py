"""Ensemble of mixtures that predicts any missing value without a Markov chain."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skmbm._runtime.jit import ensure_writable
from skmbm._runtime.parallel import split_row_blocks
from skmbm._runtime.random import derive_seeds
from skmbm._runtime.simd import copy_aligned, to_lanes
from skmbm.distributions import GaussianMixtures
from skmbm.models.base import JointExpert, TrainingRows
from skmbm.models.categorical import compute_label_offsets, encode_label_slots
from skmbm.models.conditional import ColumnPrediction
from skmbm.models.defaults import (
    choose_component_counts,
    choose_covariance_pseudo_count,
    choose_em_batch_sizes,
    choose_mixture_ridge,
)
from skmbm.models.gaussian_fit import initialize_gaussian
from skmbm.models.mixture.em import (
    MixturePrior,
    SplitRows,
    SufficientStatistics,
    choose_rows_per_call,
    initialize_mixtures,
    run_e_step,
    run_m_step,
)
from skmbm.models.mixture.inference import compute_mixture_moments, sample_missing_values
from skmbm.models.mixture.leave_one_out import ComponentMasses, compute_loo_moments
from skmbm.models.mixture.posterior import MixtureParameters, allocate_posterior
from skmbm.models.moments import Moments, build_column_mask
from skmbm.models.warp import Warp, fit_warp
from skmbm.table.layout import Layout

_DEGREES_OF_FREEDOM = 10.0


@dataclass(frozen=True)
class MixtureEnsemble(JointExpert):
    """Equally weighted mixtures of the same warped table.

    Attributes
    ----------
    layout : Layout
    warp : Warp
        Applied to the numeric columns.
    mixtures : MixtureParameters
    prior : MixturePrior
    scale_factors : float or ndarray of shape (columns,)
        Multiplies the components' scales in moments and distributions, but not in samples.
    masses : ComponentMasses or None
        From the last iteration of `run_em`. Required by `predict_loo`.
    """

    layout: Layout
    warp: Warp
    mixtures: MixtureParameters
    prior: MixturePrior
    scale_factors: float | np.ndarray = 1.0
    masses: ComponentMasses | None = None

    @property
    def n_members(self) -> int:
        """The number of mixtures."""
        return len(self.mixtures.member_offsets) - 1

    def predict_moments(self, rows: np.ndarray, query_mask: np.ndarray) -> Moments:
        """Return the moments of the missing cells in `query_mask`, given the observed `rows`."""
        return self._compute_moments(rows, query_mask, np.empty((0, 3, 0)))

    def predict_distribution(self, rows: np.ndarray, column_index: int) -> ColumnPrediction:
        """Return the distribution of `column_index`, which must be missing in all `rows`."""
        query_mask = build_column_mask(rows, column_index)
        if self.layout.n_labels[column_index]:
            return self.predict_moments(rows, query_mask).get_probabilities(
                self.layout, column_index
            )
        components = np.zeros((len(rows), 3, self.mixtures.member_offsets[-1]))
        components[:, 2] = 1
        self._compute_moments(rows, query_mask, components)
        weights, means, scales = components.swapaxes(0, 1)
        return GaussianMixtures(weights / weights.sum(axis=1, keepdims=True), means, scales)

    def predict_loo(self, training_rows: TrainingRows, query_mask: np.ndarray) -> Moments:
        """Return leave-one-out moments of the numeric `query_mask` cells of `training_rows`."""
        split = split_rows(training_rows.rows, self.layout, self.warp)
        model_args = (self.mixtures, self.masses, self.warp)
        columns = np.flatnonzero(self.layout.numeric_mask)
        posteriors = [
            allocate_posterior(self.mixtures, numeric_values)
            for numeric_values in (split.numeric_values, np.empty((0, 0)))
        ]
        workspace = copy_aligned(np.zeros((5, *self.mixtures.log_weights.shape)))
        moments = Moments.from_query_mask(query_mask, self.layout)
        scale_factors = np.full(query_mask.shape[1], self.scale_factors)
        for batch in split_row_blocks(
            len(query_mask), choose_rows_per_call(self.mixtures) // 4 + 1
        ):
            query_args = (
                split.take_rows(batch),
                training_rows.weight_fractions[batch],
                columns,
                query_mask[batch],
                scale_factors,
            )
            compute_loo_moments(
                *model_args,
                *query_args,
                *posteriors,
                workspace,
                moments.take_rows(batch),
                np.empty((0, 3, 0)),
            )
        return moments

    def scale_variances(self, factors: np.ndarray) -> Self:
        """Return a copy whose component scales are multiplied by the per-column `factors`."""
        return replace(self, scale_factors=factors)

    def sample_completions(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample (rows, draws, columns) completions of `rows`, one per entry of `seeds`."""
        mixtures = ensure_writable(self.mixtures)
        warp = ensure_writable(self.warp)
        split = split_rows(rows, self.layout, warp)
        order = np.argsort(~self.layout.numeric_mask, kind="stable")
        samples = np.repeat(rows[:, None, order], seeds.shape[1], axis=1).copy()
        members = (derive_seeds(seeds, 0) % np.uint64(self.n_members)).astype(np.int64, order="C")
        posterior = allocate_posterior(mixtures, split.numeric_values)
        max_missing = posterior.covariances.shape[1]
        sampling_warp = warp.to_sampling_warp()
        cholesky_buffer = np.empty((max_missing + 1, max_missing))
        seeds = np.ascontiguousarray(seeds)
        for batch in split_row_blocks(
            len(rows), choose_rows_per_call(mixtures) // (1 + seeds.shape[1] // 16) + 1
        ):
            batch_rows = split.take_rows(batch)
            sample_missing_values(
                mixtures,
                sampling_warp,
                batch_rows,
                members[batch],
                seeds[batch],
                posterior,
                cholesky_buffer,
                samples[batch],
            )
        return samples.take(np.argsort(order), axis=2)

    def run_em(
        self, table: np.ndarray, n_iterations: int, weights: np.ndarray | None = None
    ) -> MixtureEnsemble:
        """Run `n_iterations` more EM iterations on all of `table`."""
        if n_iterations < 1:
            return self
        rows = split_rows(table, self.layout, self.warp)
        mixtures = ensure_writable(self.mixtures)
        weights = np.ones(len(table)) if weights is None else weights
        for _ in range(n_iterations):
            statistics = run_e_step(mixtures, rows, weights)
            mixtures = run_m_step(mixtures, statistics, rows, self.prior)
        masses = _compute_masses(statistics, rows.offsets, self.prior, weights.sum())
        return replace(self, mixtures=mixtures, masses=masses)

    def _compute_moments(
        self, rows: np.ndarray, query_mask: np.ndarray, components: np.ndarray
    ) -> Moments:
        mixtures = ensure_writable(self.mixtures)
        warp = ensure_writable(self.warp)
        split = split_rows(rows, self.layout, warp)
        columns = np.flatnonzero(self.layout.numeric_mask)
        posterior = allocate_posterior(mixtures, split.numeric_values)
        moments = Moments.from_query_mask(query_mask, self.layout)
        query_mask = np.ascontiguousarray(query_mask)
        scale_factors = np.full(rows.shape[1], self.scale_factors)
        categorical_columns = np.flatnonzero(self.layout.n_labels)
        for batch in split_row_blocks(len(rows), choose_rows_per_call(mixtures)):
            batch_rows = split.take_rows(batch)
            batch_query_mask = query_mask[batch]
            out = moments.take_rows(batch)
            compute_mixture_moments(
                mixtures,
                warp,
                batch_rows,
                columns,
                categorical_columns,
                batch_query_mask,
                scale_factors,
                posterior,
                out,
                components[batch],
            )
        return moments


def split_rows(table: np.ndarray, layout: Layout, warp: Warp) -> SplitRows:
    """Split `table` into warped numeric values and label slots."""
    numeric_mask = layout.numeric_mask
    offsets = compute_label_offsets(layout.n_labels[~numeric_mask])
    return SplitRows(
        warp.transform(table[:, numeric_mask]),
        encode_label_slots(table[:, ~numeric_mask], offsets),
        offsets,
    )


def _initialize_ensemble(
    table: np.ndarray,
    layout: Layout,
    component_counts: np.ndarray,
    warp_strength: float,
    prior: MixturePrior,
    rng: np.random.Generator,
) -> MixtureEnsemble:
    """Centre the components on random rows of `table`, warped with `warp_strength`."""
    numeric_values = table[:, layout.numeric_mask]
    warp = fit_warp(numeric_values, np.full(numeric_values.shape[1], warp_strength))
    rows = split_rows(table, layout, warp)
    candidates = rows.take_rows(rng.permutation(len(table))[: 4 * component_counts.sum()])
    if layout.numeric_mask.any():  # Impute the centres; EM is slow to move them from the mean.
        gaussian = initialize_gaussian(
            rows.numeric_values, layout.take(np.flatnonzero(layout.numeric_mask))
        )
        candidates = candidates._replace(
            numeric_values=gaussian.complete_rows(candidates.numeric_values)[0]
        )
    return MixtureEnsemble(
        layout,
        warp,
        initialize_mixtures(candidates, component_counts, _DEGREES_OF_FREEDOM, rng),
        prior,
    )


def fit_mixture_ensemble(
    table: np.ndarray,
    layout: Layout,
    seed: int,
    warp_strength: float = 0.0,
    component_counts: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> MixtureEnsemble:
    """Fit Student-t mixtures to incomplete rows, by a few EM iterations on random subsets.

    Parameters
    ----------
    table : ndarray of shape (rows, columns)
        Standardised, with NaN for missing values.
    layout : Layout
    seed : int
    warp_strength : float
        From 0 (identity) to 1 (normal scores).
    component_counts : ndarray, optional
        Number of components per member. The default depends on the shape of `table`.
    weights : ndarray of shape (rows,), optional
        Row weights with mean 1.
    """
    rng = np.random.default_rng(seed)
    component_counts = (
        choose_component_counts(len(table), layout)
        if component_counts is None
        else component_counts
    )
    weights = np.ones(len(table)) if weights is None else weights
    prior = MixturePrior(
        choose_covariance_pseudo_count(len(table)), choose_mixture_ridge(len(table), layout)
    )
    ensemble = _initialize_ensemble(table, layout, component_counts, warp_strength, prior, rng)
    rows = split_rows(table, layout, ensemble.warp)
    mixtures = ensemble.mixtures
    n_numeric = rows.numeric_values.shape[1]
    for n_rows in choose_em_batch_sizes(len(table), n_numeric, np.isnan(table).mean()):
        batch = rng.permutation(len(table))[:n_rows]
        batch_rows = rows.take_rows(batch)
        mixtures = run_m_step(
            mixtures, run_e_step(mixtures, batch_rows, weights[batch]), batch_rows, prior
        )
    return replace(ensemble, mixtures=mixtures)


def _compute_masses(
    statistics: SufficientStatistics, offsets: np.ndarray, prior: MixturePrior, total_weight: float
) -> ComponentMasses:
    counts = statistics.counts + 1e-3
    label_counts = (
        np.add.reduceat(statistics.label_counts[:, : len(counts)], offsets[:-1])
        + prior.label_pseudo_count
    )
    return ComponentMasses(
        to_lanes(counts / total_weight, padding=1.0),
        to_lanes((counts + prior.covariance_pseudo_count) / total_weight, padding=1.0),
        copy_aligned(to_lanes(label_counts.T / total_weight, padding=1.0).swapaxes(0, 1)),
    )
