"""Draws among the categories that are too rare for a separate bin."""

from dataclasses import dataclass

import numpy as np

from skmbm._runtime.parallel import split_row_batches
from skmbm.imputation.conditionals.tilt import ExponentialTilt, to_simd_blocks
from skmbm.imputation.features.basis import MAX_PAIRED_FEATURE_COUNT, ChainState
from skmbm.imputation.features.category_effects import get_rare_codes
from skmbm.imputation.grids import ValueGrid
from skmbm.numerics.statistics import estimate_variance_ratio

_MAX_DIRECTION_COUNT = 8


@dataclass(frozen=True)
class RareCategoryDiscriminant:
    """Linear discriminant analysis of the rare categories, along a few directions."""

    category_grid: ValueGrid  # one bin per rare category, with its centre as statistics
    feature_indices: np.ndarray
    directions: np.ndarray  # (directions, features), with unit variance within a category
    origin: np.ndarray  # (directions,)

    @classmethod
    def sample_posterior(
        cls,
        state: ChainState,
        column: int,
        rows: np.ndarray,
        feature_indices: np.ndarray,
        rng: np.random.Generator,
    ) -> RareCategoryDiscriminant:
        """Draw the categories' proportions and centres, given the training `rows`."""
        grid = state.basis.grids[column]
        codes = get_rare_codes(state, column)[rows]
        values = grid.values[grid.bin_offsets[-2] :]
        rows = rows[codes > 0]
        feature_indices = feature_indices[:MAX_PAIRED_FEATURE_COUNT]
        order = np.argsort(values)
        category_indices = order[values[order].searchsorted(codes[codes > 0] - 1)]
        counts = np.bincount(category_indices, minlength=len(values))
        inputs = state.features[np.r_[0, feature_indices]].take(rows, axis=1).astype(float)
        input_mean = inputs.sum(axis=1) / max(len(rows), 1)
        inputs -= input_mean[:, None]
        sums = np.array(
            [np.bincount(category_indices, row_values, len(values)) for row_values in inputs]
        )
        between = sums / np.maximum(counts, 1) @ sums.T
        total_scatter = inputs @ inputs.T
        # Singleton categories have no variance, so add pseudo-rows with the total covariance.
        n_within = len(rows) - np.count_nonzero(counts) + len(inputs)
        within = (
            total_scatter - between + len(inputs) * total_scatter / max(len(rows), 1)
        ) / n_within
        eigenvalues, eigenvectors = np.linalg.eigh(within + 1e-4 * np.eye(len(inputs)))
        whitening = eigenvectors.T / np.sqrt(eigenvalues)[:, None]
        eigenvectors = np.linalg.eigh(whitening @ between @ whitening.T)[1]
        directions = (eigenvectors.T @ whitening)[::-1][:_MAX_DIRECTION_COUNT]
        ratios = np.array(
            [
                [estimate_variance_ratio(category_indices, row_values)]
                for row_values in directions @ inputs
            ]
        )
        variances = ratios / (1 + ratios * counts)
        centers = (
            variances * (directions @ sums) + rng.normal(size=variances.shape) * variances**0.5
        )
        masses = np.diff(grid.cumulative[grid.bin_offsets[-2] :])
        masses = masses * (rng.standard_gamma(np.maximum(counts, 1)) / np.maximum(counts, 1) + 1e-6)
        bin_offsets = np.arange(len(values) + 1)
        category_grid = ValueGrid(
            values, np.r_[0, masses.cumsum()], bin_offsets, centers.astype(np.float32)
        )
        return cls(category_grid, np.r_[0, feature_indices], directions, directions @ input_mean)

    def draw_categories(
        self,
        state: ChainState,
        rows: np.ndarray,
        uniforms: np.ndarray,
        log_odds: tuple[np.ndarray, np.ndarray] | None,
    ) -> np.ndarray:
        """Draw a rare category for each of `rows`; `log_odds` is as in `Restriction`."""
        centers = self.category_grid.statistics
        n_directions = len(self.directions)
        terms = np.c_[1 : n_directions + 1, np.zeros(n_directions, np.intp), :n_directions]
        coefficients = np.r_[np.ones(n_directions), -(centers**2).sum(axis=0) / 2]
        tilt = ExponentialTilt.from_terms(
            self.category_grid, terms, np.ones(n_directions), coefficients
        )
        projections = self.directions @ state.features[self.feature_indices].take(rows, axis=1)
        features = np.vstack(
            [np.ones(len(rows)), projections - self.origin[:, None]], dtype=np.float32
        )
        codes = self.category_grid.values.astype(np.intp)
        drawn = np.empty(len(rows))
        for batch in split_row_batches(len(rows), len(codes)):
            offsets = log_odds and to_simd_blocks(log_odds[0][log_odds[1][batch]][:, codes].T)
            inputs = tilt.gather_inputs(features, np.arange(len(rows))[batch])
            drawn[batch] = codes[tilt.draw_bins(inputs, uniforms[batch], offsets)]
        return drawn
