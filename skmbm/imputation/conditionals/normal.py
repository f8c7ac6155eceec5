"""The conditional of a numeric column that needs no tilt, or whose family is `"linear"`."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from skmbm.imputation.conditionals.base import ConditionalSpec
from skmbm.imputation.conditionals.grid_sampling import sample_on_grid
from skmbm.imputation.conditionals.normal_regression import NormalRegression
from skmbm.imputation.constraints.restriction import Restriction
from skmbm.imputation.features.basis import ChainState, FeatureKind
from skmbm.imputation.outcomes.regression import OutcomeRegression
from skmbm.imputation.regression import has_misfit, is_gaussian_noise
from skmbm.numerics.linear import solve_ridge

_GRID_RADIUS_STD = 6.0  # Of the grid on which child likelihoods are evaluated.
_MIN_SKEWNESS_Z_SCORE = 1.5  # A spurious skew costs only time.


@dataclass(frozen=True)
class NormalSampler:
    """A normal regression with exact posterior draws, times its children's likelihoods."""

    spec: ConditionalSpec
    children: tuple[OutcomeRegression, ...]  # whose terms read the column
    feature_indices: np.ndarray
    is_shrinkable: np.ndarray  # over `feature_indices`
    has_skew: bool
    regression: NormalRegression  # of the standardised column

    @classmethod
    def from_spec(
        cls,
        state: ChainState,
        spec: ConditionalSpec,
        children: tuple[OutcomeRegression, ...],
        shrinkable_mask: np.ndarray,
        has_skew: bool,
        rng: np.random.Generator,
    ) -> NormalSampler:
        """Regress on `spec.input_mask`, which must exclude the responses of `children`."""
        input_mask = spec.input_mask & np.isin(
            state.basis.kinds, [FeatureKind.LINEAR, FeatureKind.INDICATOR, FeatureKind.AUXILIARY]
        )
        for child in children:  # Missingness may depend on a child, so imputed rows count too.
            is_applicable = ~np.isnan(state.values[spec.column, child.rows])
            spec = spec._replace(
                rows=child.rows[is_applicable], weights=child.weights[is_applicable]
            )
        feature_indices = np.flatnonzero(input_mask)
        is_shrinkable = shrinkable_mask[feature_indices]
        regression = _sample_regression(state, spec, feature_indices, is_shrinkable, has_skew, rng)
        return cls(spec, children, feature_indices, is_shrinkable, has_skew, regression)

    def has_normal_residuals(self, state: ChainState) -> bool:
        """Return whether the residuals are approximately normal and homoscedastic.

        With children, the pilot chain has no other test of linearity, so they must also be
        uncorrelated with the inputs' curves.
        """
        rows = self.spec.rows
        inputs, values = _get_training_data(state, self.spec, self.feature_indices)
        residuals = self.regression.compute_scores(inputs, values)
        if self.children:
            is_curve = self.spec.input_mask.copy()
            is_curve[self.feature_indices] = False
            curves = state.features[is_curve].take(rows, axis=1)
            design = np.vstack([np.ones(len(rows)), inputs])
            if has_misfit(residuals, np.ones(len(rows)), design, curves):
                return False
        return is_gaussian_noise(residuals, self.regression.compute_values(inputs, 0.0))

    def drop_insignificant_skew(self, state: ChainState) -> NormalSampler:
        """Stop drawing the skew, which is costly, if the least squares residuals have none."""
        inputs, values = _get_training_data(state, self.spec, self.feature_indices)
        design = np.vstack([np.ones(len(values)), inputs])
        residuals = values - solve_ridge(design.T, values, 1e-9) @ design
        threshold = _MIN_SKEWNESS_Z_SCORE * np.sqrt(6 / len(values)) * residuals.std() ** 3
        return replace(self, has_skew=self.has_skew and abs(np.mean(residuals**3)) > threshold)

    def sample_parameters(self, state: ChainState, rng: np.random.Generator) -> NormalSampler:
        """Draw the parameters, given a complete table."""
        children = tuple(child.sample_parameters(state, rng) for child in self.children)
        regression = _sample_regression(
            state, self.spec, self.feature_indices, self.is_shrinkable, self.has_skew, rng
        )
        return replace(self, children=children, regression=regression)

    def draw_values(
        self,
        state: ChainState,
        rows: np.ndarray,
        restriction: Restriction,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw within `restriction`. Draws past an atom at either extreme become the atom."""
        grid = state.basis.get_numeric_grid(self.spec.column)
        (lower, upper, _) = restriction
        inputs = state.get_unclipped_features(self.feature_indices, rows)
        half_step = self.spec.limits.step / 2
        bounds = np.array([lower - half_step, upper + half_step])
        low, high = self.regression.compute_scores(inputs, (bounds - grid.center) / grid.scale)

        def compute_values(scores: np.ndarray) -> np.ndarray:
            values = grid.center + grid.scale * self.regression.compute_values(inputs, scores)
            return np.clip(values, lower, upper)

        def compute_log_density(scores: np.ndarray) -> np.ndarray:
            values = compute_values(scores)
            return -(scores**2) / 2 + sum(
                child.compute_log_likelihood(state, rows, self.spec.column, values)
                for child in self.children
            )

        if grid.atom == grid.values[0]:
            low[lower <= grid.atom] = -np.inf
            lower = np.clip(grid.atom, lower, upper)
        if grid.atom == grid.values[-1]:
            high[upper >= grid.atom] = np.inf
            upper = np.clip(grid.atom, lower, upper)
        if self.children:
            start = np.clip(-_GRID_RADIUS_STD, low, np.maximum(high - 1, low))
            stop = np.clip(_GRID_RADIUS_STD, np.minimum(start + 1, high), high)
            scores = sample_on_grid(compute_log_density, start, stop, rng)
        else:
            scores = compute_truncated_normal_quantiles(low, high, rng.random(len(rows)))
        return self.spec.limits.round_and_clip(compute_values(scores), lower, upper)


def _get_training_data(
    state: ChainState, spec: ConditionalSpec, feature_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and the standardised column in the training rows."""
    response = state.basis.feature_slices[spec.column].start
    features = state.get_unclipped_features(np.append(feature_indices, response), spec.rows)
    return features[:-1], features[-1]


def _sample_regression(
    state: ChainState,
    spec: ConditionalSpec,
    feature_indices: np.ndarray,
    is_shrinkable: np.ndarray,
    has_skew: bool,
    rng: np.random.Generator,
) -> NormalRegression:
    arguments = *_get_training_data(state, spec, feature_indices), spec.weights, rng, is_shrinkable
    if has_skew:
        return NormalRegression.sample_skewed_posterior(*arguments)
    return NormalRegression.sample_posterior(*arguments)


def compute_truncated_normal_quantiles(
    low: np.ndarray, high: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """Return standard normal quantiles truncated to [`low`, `high`], stable in far tails."""
    signs = np.where(low > -high, -1.0, 1.0)  # The lower tail keeps its precision.
    log_cdf_low, log_cdf_high = log_ndtr(np.sort([low * signs, high * signs], axis=0))
    return signs * ndtri_exp(
        log_cdf_high + np.log1p((1 - probabilities) * np.expm1(log_cdf_low - log_cdf_high))
    )
