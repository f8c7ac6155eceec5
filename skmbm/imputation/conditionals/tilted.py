"""The default conditional of a column: a tilt of its marginal or residual distribution."""

from dataclasses import dataclass, replace

import numpy as np

from skmbm.imputation.conditionals.base import ConditionalSpec
from skmbm.imputation.conditionals.rare_categories import RareCategoryDiscriminant
from skmbm.imputation.conditionals.tilt import (
    ExponentialTilt,
    TiltBatch,
    flatten_simd_blocks,
    to_simd_blocks,
)
from skmbm.imputation.conditionals.transforms import (
    ResidualTransform,
    ResponseTransform,
    select_transform,
)
from skmbm.imputation.constraints.restriction import FORBIDDEN_LOG_WEIGHT, Restriction
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.features.category_effects import has_rare_categories
from skmbm.imputation.grid_kernels import truncate_bins
from skmbm.imputation.grids import NumericGrid, ValueGrid
from skmbm.imputation.initialization import draw_bootstrap_weights
from skmbm.imputation.outcomes.regression import OutcomeRegression

_MAX_LEVERAGE = 0.4  # Keeps one row's bootstrap weight from dominating the others.
_BIN_CANDIDATE_COUNT = 8


@dataclass(frozen=True)
class TiltSampler:
    """An exponential tilt of a column's transformed values."""

    spec: ConditionalSpec
    transform: ResponseTransform
    children: tuple[OutcomeRegression, ...]  # whose terms read the column
    tilt: ExponentialTilt
    rare_discriminant: RareCategoryDiscriminant | None = None
    weight_variances: np.ndarray | float = 1.0  # of the rows' bootstrap weights

    @classmethod
    def from_spec(
        cls, state: ChainState, spec: ConditionalSpec, children: tuple[OutcomeRegression, ...]
    ) -> TiltSampler:
        """Select the transform for `spec`, and return an untilted base distribution."""
        spec, transform = select_transform(state, spec, bool(children))
        grid = transform.build_grid(state, spec)
        return cls(spec, transform, children, ExponentialTilt.from_grid(grid))

    def extend_tails(self, state: ChainState) -> TiltSampler:
        """Extend the grid far outside the observed range, for a tilt that extrapolates well."""
        column, limits, rows, weights, *_ = self.spec
        if not isinstance(grid := self.tilt.grid, NumericGrid) or not grid.is_coarse:
            return self
        grid = NumericGrid.from_values(state.values[column, rows], weights, limits, long_tails=True)
        return replace(self, tilt=ExponentialTilt.from_grid(grid))

    def adjust_for_leverage(self, state: ChainState) -> TiltSampler:
        """Increase the variance of the bootstrap weights of high-leverage rows.

        Their residuals are too small, so the parameters' variance would be underestimated. The
        factor is that of the jackknife, or HC3.
        """
        batch = self.build_training_batch(state, self.spec.weights)
        leverages = self.tilt.compute_leverages(
            self.tilt.gather_inputs(state.features, batch.rows), batch
        )
        return replace(self, weight_variances=(1 - np.clip(leverages, 0, _MAX_LEVERAGE)) ** -2)

    def build_training_batch(self, state: ChainState, weights: np.ndarray) -> TiltBatch:
        """Return the training batch. A row that violates a rule is treated as unconstrained."""
        rows = self.spec.rows
        grid = self.tilt.grid
        values = state.values[self.spec.column].take(rows)
        restriction = self.spec.get_training_restriction(state)
        row_parameters = self.transform.compute_row_parameters(state, rows, restriction)
        scaled = self.transform.apply(row_parameters, values)
        offsets = self._compute_offsets(row_parameters, restriction)[0] if restriction else None
        if restriction and offsets is not None:
            row_offsets = flatten_simd_blocks(offsets)[:, : len(rows)]
            observed_offsets = row_offsets[grid.find_bins(scaled), np.arange(len(rows))]
            is_forbidden = observed_offsets < FORBIDDEN_LOG_WEIGHT / 2
            is_forbidden |= (values < restriction.lower) | (values > restriction.upper)
            row_offsets[:, is_forbidden] = 0
        offsets = self._add_child_log_likelihood(state, rows, row_parameters, offsets)
        return TiltBatch.from_values(grid, rows, scaled, weights, offsets)

    def sample_parameters(self, state: ChainState, rng: np.random.Generator) -> TiltSampler:
        """Refit to a Bayesian bootstrap of the rows that observe the column."""
        self = self.sample_child_parameters(state, rng)
        batch = self.build_training_batch(
            state, draw_bootstrap_weights(self.spec.weights, rng, self.weight_variances)
        )
        inputs = self.tilt.gather_inputs(state.features, batch.rows)
        prior_means = self.tilt.sample_prior_means(rng)
        variance_fraction = 1.0
        if isinstance(self.transform, ResidualTransform):
            # The floor keeps the residuals' mean accurate too, for an analysis of the relation.
            variance_fraction = max(self.transform.regression.unexplained_fraction, 0.1)
        tilt = self.tilt.refit_coefficients(inputs, batch, prior_means, variance_fraction)
        return replace(
            self,
            tilt=tilt,
            rare_discriminant=self.rare_discriminant and self.sample_discriminant(state, rng),
        )

    def sample_child_parameters(self, state: ChainState, rng: np.random.Generator) -> TiltSampler:
        """Draw the parameters of `children`."""
        if not self.children:
            return self
        return replace(
            self, children=tuple(child.sample_parameters(state, rng) for child in self.children)
        )

    def sample_discriminant(
        self, state: ChainState, rng: np.random.Generator
    ) -> RareCategoryDiscriminant | None:
        """Draw the discriminant of the column's rare categories, or None if it has none."""
        column, _, rows, _, input_mask, *_ = self.spec
        if not has_rare_categories(self.tilt.grid):
            return None
        return RareCategoryDiscriminant.sample_posterior(
            state, column, rows, state.basis.get_score_indices(input_mask), rng
        )

    def draw_values(
        self,
        state: ChainState,
        rows: np.ndarray,
        restriction: Restriction,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw the column in `rows`, from its distribution truncated to `restriction`."""
        tilt = self.tilt
        grid = self.tilt.grid
        uniforms = rng.random((2, len(rows)))
        row_parameters = self.transform.compute_row_parameters(state, rows, restriction)
        offsets, spans = self._compute_offsets(row_parameters, restriction)
        offsets = self._add_child_log_likelihood(state, rows, row_parameters, offsets)
        inputs = tilt.gather_inputs(state.features, rows)
        bins = tilt.draw_bins(inputs, uniforms[0], offsets)
        start = grid.bin_offsets.take(bins)
        stop = grid.bin_offsets[1:].take(bins)
        if spans is not None:
            start = np.minimum(np.maximum(spans[0], start), stop - 1)
            stop = np.maximum(np.minimum(spans[1], stop), start + 1)
        if restriction.log_odds is not None and isinstance(grid, NumericGrid):
            drawn = _apply_log_odds_within_bins(
                grid, restriction.log_odds, start, stop, uniforms[1]
            )
        elif self.children and isinstance(grid, NumericGrid) and grid.is_coarse:
            # The offsets hold at the bins' centers, so resample by the likelihood within each bin.
            strata = np.arange(_BIN_CANDIDATE_COUNT)[:, None]
            candidates = grid.draw_values(start, stop, (strata + uniforms[1]) / len(strata))
            values = self.transform.invert(row_parameters, candidates)
            log_weights = rng.gumbel(size=values.shape) + sum(
                child.compute_log_likelihood(state, rows, self.spec.column, values)
                for child in self.children
            )
            drawn = candidates[log_weights.argmax(axis=0), np.arange(len(rows))]
        else:
            drawn = grid.draw_values(start, stop, uniforms[1:])[0]
        if self.rare_discriminant and (is_rare := bins == len(grid.masses) - 1).any():
            row_indices = np.flatnonzero(is_rare)
            log_odds = restriction.take(row_indices).log_odds
            drawn[row_indices] = self.rare_discriminant.draw_categories(
                state, rows[row_indices], uniforms[1, row_indices], log_odds
            )
        if spans is not None and np.count_nonzero(
            is_empty_span := grid.positions.take(spans[0]) >= grid.positions.take(spans[1])
        ):
            bounds = self.transform.apply(row_parameters, np.array(restriction[:2]))
            drawn[is_empty_span] = _sample_outside_grid(
                grid, bounds[0, is_empty_span], bounds[1, is_empty_span], uniforms[1, is_empty_span]
            )
        elif self.transform.is_identity:
            return drawn
        return self.spec.limits.round_and_clip(
            self.transform.invert(row_parameters, drawn), *restriction[:2]
        )

    def compute_densities(
        self, state: ChainState, rows: np.ndarray, restriction: Restriction, values: np.ndarray
    ) -> np.ndarray:
        """Return the unnormalised density of `values`, one for each of `rows`."""
        grid = self.tilt.grid
        row_parameters = self.transform.compute_row_parameters(state, rows, restriction)
        scaled = self.transform.apply(row_parameters, values)
        assert isinstance(grid, NumericGrid)
        if not len(rows):
            return values
        batch = TiltBatch.from_values(grid, rows, scaled, np.ones(len(rows)))
        probabilities = self.tilt.predict_proba(
            self.tilt.gather_inputs(state.features, rows), batch
        )
        widths = np.diff(np.r_[grid.values[0], grid.edges[:-1], grid.values[-1]]) + 1e-300
        jacobian = np.abs(values) + 1e-300 if self.transform.is_logarithmic else 1.0
        return probabilities[batch.bins, np.arange(len(rows))] / widths[batch.bins] / jacobian

    def _add_child_log_likelihood(
        self,
        state: ChainState,
        rows: np.ndarray,
        row_parameters: np.ndarray,
        offsets: np.ndarray | None,
    ) -> np.ndarray | None:
        """Add the log likelihood of each child to the SIMD array `offsets`."""
        grid = self.tilt.grid
        for child in self.children:
            bin_centers = (
                grid.knots[0]
                if isinstance(grid, NumericGrid)
                else grid.values[grid.bin_offsets[:-1]]
            )
            values = self.transform.invert(row_parameters, bin_centers[:, None])
            log_likelihood = to_simd_blocks(
                child.compute_log_likelihood(state, rows, self.spec.column, values)
            )
            offsets = log_likelihood if offsets is None else offsets + log_likelihood
        return offsets

    def _compute_offsets(
        self, row_parameters: np.ndarray, restriction: Restriction
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return a restriction's log weight of each bin in SIMD blocks, and its spans of values."""
        grid = self.tilt.grid
        offsets = None
        spans = None
        if restriction.log_odds is not None:
            table, table_indices = restriction.log_odds
            table = table[:, grid.values.astype(np.intp)]
            max_log_odds = table.max(axis=1, keepdims=True)
            sums = np.add.reduceat(
                np.exp(table - max_log_odds) * np.diff(grid.cumulative), grid.bin_offsets[:-1], 1
            )
            log_weights = np.full(sums.shape, FORBIDDEN_LOG_WEIGHT)
            np.log(sums / grid.masses, out=log_weights, where=sums > 0)
            offsets = to_simd_blocks(log_weights.T[:, table_indices])
        if isinstance(grid, NumericGrid):
            lower, upper = self.transform.apply_to_bounds(row_parameters, restriction)
            if np.count_nonzero((lower > grid.values[0]) | (upper < grid.values[-1])):
                spans = np.array(
                    [grid.values.searchsorted(lower), grid.values.searchsorted(upper, "right")]
                )
                positions = to_simd_blocks(grid.positions.take(spans))
                if offsets is None:
                    offsets = np.zeros((len(grid.masses), *positions.shape[1:]), np.float32)
                truncate_bins(positions, FORBIDDEN_LOG_WEIGHT, offsets)
        return offsets, spans


def _apply_log_odds_within_bins(
    grid: ValueGrid,
    log_odds: tuple[np.ndarray, np.ndarray],
    start: np.ndarray,
    stop: np.ndarray,
    uniforms: np.ndarray,
) -> np.ndarray:
    """Draw an ordered category from ``grid.values[start:stop]``, by its mass and `log_odds`."""
    indices = start[:, None] + np.arange((stop - start).max(initial=1))
    is_in_bin = indices < stop[:, None]
    indices = np.where(is_in_bin, indices, start[:, None])
    scores = log_odds[0][log_odds[1][:, None], grid.values[indices].astype(np.intp)]
    weights = np.exp(scores - scores.max(axis=1, keepdims=True)) * np.diff(grid.cumulative)[indices]
    cumulative = (weights * is_in_bin).cumsum(axis=1)
    return grid.values[start + (cumulative > uniforms[:, None] * cumulative[:, -1:]).argmax(axis=1)]


def _sample_outside_grid(
    grid: ValueGrid, lower: np.ndarray, upper: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """Draw from an exponential density between bounds that contain no value of `grid`."""
    tail_scale = np.ptp(grid.values) / 20 + 1e-300
    is_above = lower > grid.values[0]
    distances = -tail_scale * np.log1p(
        uniforms * np.expm1(-np.maximum(upper - lower, 0) / tail_scale)
    )
    return np.where(is_above, lower + distances, upper - distances)
