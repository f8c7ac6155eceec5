"""A linear model with one intercept per group at each level, drawn by collapsed Gibbs sampling.

The coefficients are drawn jointly with the intercepts of each chain of nested levels, from the
sparse mixed-model equations. A joint draw of crossed levels would take cubic time.
"""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from skmbm.groups.kernels import write_mean_scores
from skmbm.groups.schedule import NEGLIGIBLE_FRACTION

_MAX_MEAN_COUNT = 32
GROUPS_PER_MEAN = 4
_STD_GRID = np.geomspace(0.003, 3, 96)  # Of an intercept, for a column of unit variance.


@dataclass(frozen=True)
class Grouping:
    """The rows of a table, grouped at one level by `codes`, which are numbered from 0."""

    codes: np.ndarray

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> Grouping:
        """Group the rows with equal `labels`."""
        return cls(np.unique(labels, return_inverse=True)[1])

    @cached_property
    def first_rows(self) -> np.ndarray:
        """The first row of each group."""
        return np.unique(self.codes, return_index=True)[1]

    @cached_property
    def representative_rows(self) -> np.ndarray:
        """The first row of each row's group."""
        return self.first_rows[self.codes]

    @cached_property
    def indicators(self) -> sparse.csr_array:
        """The (groups, rows) membership matrix."""
        row_indices = np.arange(len(self.codes))
        return sparse.csr_array((np.ones(len(row_indices)), (self.codes, row_indices)))

    @property
    def max_mean_count(self) -> int:
        """The number of group means that a regression on these groups supports."""
        return int(np.clip(len(self.first_rows) // GROUPS_PER_MEAN, 1, _MAX_MEAN_COUNT))

    def is_nested_in(self, other: Grouping) -> bool:
        """Return whether `other` is coarser, and nearly every group lies in one of its groups."""
        mismatch_mask = other.codes != other.codes[self.first_rows][self.codes]
        is_coarser = len(other.first_rows) < len(self.first_rows)
        return bool(is_coarser and mismatch_mask.mean() < NEGLIGIBLE_FRACTION)

    def compute_mean_scores(self, features: np.ndarray, dimensions: np.ndarray) -> np.ndarray:
        """Return z-scores of the group means of `features[:, dimensions]`; 0 without a value."""
        scores, counts = np.zeros((2, len(self.first_rows), len(dimensions)))
        write_mean_scores(self.codes, np.ascontiguousarray(features), dimensions, scores, counts)
        return scores

    def select_means(self, features: np.ndarray, target_mask: np.ndarray) -> np.ndarray:
        """Return the dimensions whose group means correlate most with those in `target_mask`."""
        scores = self.compute_mean_scores(features, np.arange(features.shape[1]))
        correlations = np.abs(scores[:, target_mask].T @ scores).max(axis=0)
        ranked_dimensions = np.argsort(-correlations, kind="stable")
        return ranked_dimensions[~target_mask[ranked_dimensions]][: self.max_mean_count]


class InterceptState(NamedTuple):
    """The state of a Gibbs chain, which `InterceptModel.sample_effects` updates in place."""

    stds: np.ndarray  # of the intercepts at each level and, last, of the noise
    intercepts: list[np.ndarray]  # (groups, dimensions) for each level


class NestedLevels(NamedTuple):
    """Levels whose intercepts are drawn jointly."""

    level_indices: list[int]
    group_counts: list[int]
    indicators: sparse.csr_array  # (groups of these levels, observed units)
    gram: sparse.csc_array  # plus the identity, so that its whole diagonal is stored
    diagonal_indices: np.ndarray  # into `gram.data`

    @classmethod
    def from_levels(
        cls, levels: list[Grouping], level_indices: list[int], observed_mask: np.ndarray
    ) -> NestedLevels:
        """Join the `levels` at `level_indices`."""
        blocks = [levels[k].indicators for k in level_indices]
        indicators = sparse.vstack(blocks, "csr")[:, observed_mask]
        gram = sparse.csc_array(indicators @ indicators.T + sparse.eye_array(indicators.shape[0]))
        gram.sum_duplicates()
        diagonal_indices = np.flatnonzero(np.equal(*gram.tocoo().coords))
        group_counts = [block.shape[0] for block in blocks]
        return cls(level_indices, group_counts, indicators, gram, diagonal_indices)

    def sample_posterior(
        self, design: np.ndarray, targets: np.ndarray, stds: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Draw the coefficients and intercepts, by solving with perturbed targets and priors."""
        noise_std = stds[-1]
        ratios = np.repeat(noise_std / stds[self.level_indices], self.group_counts)

        def sample_noise(row_count: int) -> np.ndarray:
            return noise_std * rng.standard_normal((row_count, targets.shape[1]))

        targets = targets + sample_noise(len(targets))
        cross_products = self.indicators @ design
        intercept_moments = self.indicators @ targets + ratios[:, None] * sample_noise(len(ratios))
        precision = copy(self.gram)  # Sparse arithmetic takes longer than the factorization.
        precision.data = self.gram.data.copy()
        precision.data[self.diagonal_indices] = (
            precision.data[self.diagonal_indices] - 1 + ratios**2
        )
        factor = splu(precision, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        projections = factor.solve(cross_products)
        # The coefficients of the standardized terms have standard normal priors.
        gram = design.T @ design - cross_products.T @ projections
        gram += noise_std**2 * np.eye(len(gram))
        moments = design.T @ targets - projections.T @ intercept_moments
        coefficients = np.linalg.solve(gram, moments + noise_std * sample_noise(len(gram)))
        intercepts = factor.solve(intercept_moments) - projections @ coefficients
        return coefficients, np.split(intercepts, np.cumsum(self.group_counts[:-1], dtype=np.intp))


class InterceptModel(NamedTuple):
    """The mixed model of one column. Its units are rows, or the groups where it is constant."""

    units: Grouping
    target_mask: np.ndarray  # (dimensions,)
    input_dimensions: np.ndarray
    levels: list[Grouping]  # of the units
    mean_indices: list[np.ndarray]  # for each level, the inputs whose group means are terms
    observed_mask: np.ndarray  # (units,)
    chains: list[NestedLevels]  # each finest level, with those that it is nested in

    @classmethod
    def from_features(
        cls, features: np.ndarray, target_mask: np.ndarray, units: Grouping, levels: list[Grouping]
    ) -> InterceptModel:
        """Select the terms, given the incomplete `features` and `levels` that group the rows."""
        input_dimensions = units.select_means(features, target_mask)
        levels = [Grouping.from_labels(level.codes[units.first_rows]) for level in levels]
        targets = features[units.first_rows][:, target_mask]
        scores = np.c_[units.compute_mean_scores(features, input_dimensions), targets]
        is_target = np.arange(scores.shape[1]) >= len(input_dimensions)
        mean_indices = [level.select_means(scores, is_target) for level in levels]
        observed_mask = ~np.isnan(targets[:, 0])
        parents = [[k for k, outer in enumerate(levels) if g.is_nested_in(outer)] for g in levels]
        chains = [
            NestedLevels.from_levels(levels, [*outer_indices, k], observed_mask)
            for k, outer_indices in enumerate(parents)
            if not any(k in indices for indices in parents)
        ]
        return cls(
            units, target_mask, input_dimensions, levels, mean_indices, observed_mask, chains
        )

    def create_state(self, variance: float) -> InterceptState:
        """Return an initial state, in which the levels and the noise share `variance` equally."""
        component_count = len(self.levels) + 1
        dimension_count = np.count_nonzero(self.target_mask)
        return InterceptState(
            np.full(component_count, np.sqrt(variance / component_count)),
            [np.zeros((len(level.first_rows), dimension_count)) for level in self.levels],
        )

    def compute_inputs(self, features: np.ndarray) -> np.ndarray:
        """Return the standardized (units, inputs) means of the rows' `features`."""
        return self.units.compute_mean_scores(features, self.input_dimensions)

    def sample_effects(
        self,
        inputs: np.ndarray,
        targets: np.ndarray,
        state: InterceptState,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Update `state`; return the (units, dimensions) means, and each level's part of them."""
        stds, intercepts = state
        level_terms = [
            level.compute_mean_scores(inputs, indices)[level.codes]
            for level, indices in zip(self.levels, self.mean_indices, strict=True)
        ]
        design = np.hstack([*level_terms, inputs, np.ones((len(inputs), 1))])[self.observed_mask]
        targets = targets[self.observed_mask]
        level_codes = [level.codes[self.observed_mask] for level in self.levels]

        def subtract_intercepts(excluded_indices: list[int]) -> np.ndarray:
            indices = (k for k in range(len(intercepts)) if k not in excluded_indices)
            return np.asarray(targets - sum(intercepts[k][level_codes[k]] for k in indices))

        for chain in self.chains:
            residuals = subtract_intercepts(chain.level_indices)
            coefficients, draws = chain.sample_posterior(design, residuals, stds, rng)
            for index, draw in zip(chain.level_indices, draws, strict=True):
                intercepts[index] = draw
        residuals = subtract_intercepts([]) - design @ coefficients
        stds[-1] = np.sqrt(
            ((residuals**2).sum() + _STD_GRID[0]) / rng.chisquare(residuals.size + 1)
        )
        effects = []
        for index, (level, codes) in enumerate(zip(self.levels, level_codes, strict=True)):
            level_coefficients = coefficients[: level_terms[index].shape[1]]
            coefficients = coefficients[len(level_coefficients) :]
            residuals += intercepts[index][codes]
            sums = [np.bincount(codes, values, len(level.first_rows)) for values in residuals.T]
            counts = np.bincount(codes, minlength=len(level.first_rows))
            stds[index], intercepts[index] = sample_intercepts(
                np.transpose(sums), counts, stds[-1], rng
            )
            residuals -= intercepts[index][codes]
            effects.append(intercepts[index][level.codes] + level_terms[index] @ level_coefficients)
        return inputs @ coefficients[:-1] + coefficients[-1] + np.sum(effects, axis=0), effects


def sample_intercepts(
    sums: np.ndarray, counts: np.ndarray, noise_std: float, rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    """Draw the intercepts' standard deviation, under a uniform prior, and then the intercepts.

    `sums` holds each group's residual sums, of shape (groups, dimensions), over `counts` units.
    """
    distinct_counts = np.bincount(counts).nonzero()[0]
    count_indices = distinct_counts.searchsorted(counts)
    factors = noise_std**2 + distinct_counts * _STD_GRID[:, None] ** 2
    squares = np.bincount(count_indices, (sums**2).sum(axis=1))
    log_likelihoods = (
        (_STD_GRID / noise_std) ** 2 * (squares / factors).sum(axis=1)
        - sums.shape[1] * np.log(factors) @ np.bincount(count_indices)
    ) / 2
    std = _STD_GRID[np.argmax(log_likelihoods + np.log(_STD_GRID) + rng.gumbel(size=len(factors)))]
    precisions = (counts + (noise_std / std) ** 2)[:, None]
    noise = noise_std * np.sqrt(precisions) * rng.standard_normal(sums.shape)
    return float(std), (sums + noise) / precisions
