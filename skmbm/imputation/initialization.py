"""Chain initialisation: a joint draw of each row's missing values from a Gaussian copula.

Single-site updates mix slowly along two nearly collinear columns that are both missing.
A joint draw, from a model that each chain refits, starts near the stationary distribution.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skmbm._runtime.random import generate_seeds
from skmbm.imputation.grids import NumericGrid, ValueGrid
from skmbm.models.gaussian import GaussianExpert
from skmbm.models.gaussian_fit import initialize_gaussian
from skmbm.table.layout import Layout

_MAX_RESAMPLED_PAIR_COUNT = 400
_MAX_EM_OPERATION_COUNT = 3e8  # Budget for EM if it converges slowly.


def draw_bootstrap_weights(
    weights: np.ndarray, rng: np.random.Generator, variances: np.ndarray | float = 1.0
) -> np.ndarray:
    """Draw the row weights of one Bayesian bootstrap (Rubin, 1981).

    The factors are exponential or, for `variances` above 1, zero-inflated exponential. Those are
    about as skewed as gamma variables, and several times as fast to draw.
    """
    scales = (1 + variances) / 2
    factors = np.maximum(rng.standard_exponential(len(weights)) - np.log(scales), 1e-3)
    bootstrap_weights = weights * factors * scales
    return bootstrap_weights * (weights.sum() / bootstrap_weights.sum())


class _MissingCells(NamedTuple):
    """The incomplete rows of the scores, and each column's missing cells among them."""

    scores: np.ndarray
    rows: list[np.ndarray]

    @classmethod
    def from_scores(cls, scores: np.ndarray) -> _MissingCells:
        scores = scores[np.isnan(scores).any(axis=1)]
        return cls(scores, [np.flatnonzero(mask) for mask in np.isnan(scores).T])


@dataclass(frozen=True)
class GaussianCopula:
    """A normal distribution of numeric columns' normal scores and of category indicators."""

    grids: Mapping[int, ValueGrid]
    scores: np.ndarray  # (rows, modelled columns), NaN where missing
    missing_cells: _MissingCells
    weights: np.ndarray
    gaussian: GaussianExpert
    unpaired_indices: np.ndarray  # (pairs, 2) dimensions that no row observes together
    n_refit_iterations: int  # EM iterations per refit

    @classmethod
    def fit(
        cls,
        grids: Mapping[int, ValueGrid],
        matrix: np.ndarray,
        weights: np.ndarray,
        unpaired_mask: np.ndarray,
        mixing_sweep_count: int,
    ) -> GaussianCopula:
        """Fit by EM, which converges in about `mixing_sweep_count` iterations.

        `unpaired_mask` has shape (columns, columns).
        """
        scores = matrix[:, list(grids)]
        n_labels = np.zeros(len(grids), np.int64)
        for grid_index, grid in enumerate(grids.values()):
            observed_mask = ~np.isnan(column_values := scores[:, grid_index])
            if isinstance(grid, NumericGrid):
                column_values[observed_mask] = grid.compute_rank_scores(
                    column_values[observed_mask]
                )
            else:
                column_values[observed_mask] = grid.find_bins(column_values[observed_mask])
                n_labels[grid_index] = len(grid.masses)
        training_scores = scores[weights > 0]
        gaussian = initialize_gaussian(
            training_scores, Layout(n_labels, 0.0 * n_labels, n_labels < 0)
        )
        n_dimensions = len(gaussian.mean)
        n_rows = np.median((~np.isnan(training_scores)).sum(axis=0))
        shrinkage = min((n_dimensions / n_rows) ** 2, 0.9)
        gaussian = replace(gaussian, shrinkage=shrinkage * (shrinkage > 0.002))
        mixing_sweep_count = max(mixing_sweep_count, 2)
        max_iterations = int(
            np.clip(
                _MAX_EM_OPERATION_COUNT / (len(training_scores) * n_dimensions**2),
                4,
                3 * mixing_sweep_count**2,
            )
        )
        gaussian = gaussian.run_em(
            training_scores, max_iterations, weights[weights > 0], 0.1 / mixing_sweep_count
        )
        column_of_dimension = np.array(list(grids))[gaussian.indicators.column_of_dimension]
        pairs = np.argwhere(
            np.triu(unpaired_mask[np.ix_(column_of_dimension, column_of_dimension)])
        )
        return cls(
            grids,
            scores,
            _MissingCells.from_scores(scores),
            weights,
            gaussian,
            pairs,
            min(max_iterations, 2 * (mixing_sweep_count - 2)),
        )

    def refit_bootstrap(self, rng: np.random.Generator) -> GaussianCopula:
        """Return a bootstrap refit, with the unidentified covariances drawn at random."""
        gaussian = self.gaussian
        training_mask = self.weights > 0
        if self.n_refit_iterations > 0:
            weights = draw_bootstrap_weights(self.weights[training_mask], rng)
            gaussian = gaussian.run_em(
                self.scores[training_mask], self.n_refit_iterations, weights, 0.01
            )
        precision = gaussian.precision.copy()
        for pair in rng.permutation(self.unpaired_indices)[:_MAX_RESAMPLED_PAIR_COUNT]:
            # This covariance is constrained only by positive definiteness.
            block = precision[np.ix_(pair, pair)]
            geometric_mean = np.sqrt(block[0, 0] * block[1, 1])
            change_bounds = np.array(
                [-1 / (geometric_mean + block[0, 1]), 1 / (geometric_mean - block[0, 1])]
            )
            change = np.array([[0, 1], [1, 0]]) * (
                change_bounds[0] + np.ptp(change_bounds) * rng.uniform(0.02, 0.98)
            )
            woodbury_factor = np.linalg.solve(np.eye(2) + change @ block, change)
            precision -= precision[:, pair] @ woodbury_factor @ precision[pair]
        return replace(self, gaussian=replace(gaussian, precision=precision))

    def draw_missing_values(self, rng: np.random.Generator) -> dict[int, np.ndarray]:
        """Return draws of each column's missing values, in row order."""
        gaussian = self.gaussian
        scores, missing_rows = self.missing_cells
        expanded = scores
        if not gaussian.layout.numeric_mask.all():
            seeds = generate_seeds(len(scores), int(rng.integers(2**63)))[:, None]
            scores = gaussian.sample_missing_labels(scores, seeds)
            expanded = gaussian.indicators.expand_rows(scores)
        indices = np.flatnonzero(np.isnan(expanded))
        noise = np.empty(expanded.shape)
        noise.ravel()[indices] = rng.standard_normal(len(indices))
        expanded = gaussian.complete_rows(expanded, noise)[0]
        dimensions = gaussian.indicators.column_of_dimension.searchsorted(range(len(self.grids)))
        values = {}
        for k, (column, grid) in enumerate(self.grids.items()):
            rows = missing_rows[k]
            if isinstance(grid, NumericGrid):
                values[column] = grid.compute_quantiles(expanded[:, dimensions[k]][rows])
            else:
                bins = scores[:, k][rows].astype(np.intp)
                (values[column],) = grid.draw_values(
                    grid.bin_offsets[bins], grid.bin_offsets[bins + 1], rng.random((1, len(bins)))
                )
        return values
