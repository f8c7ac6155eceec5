"""The scales on which a tilt can model its column: identity, residual or fraction."""

import math
from dataclasses import dataclass

import numpy as np

from skmbm.imputation.conditionals.base import ConditionalSpec
from skmbm.imputation.conditionals.mean_regression import MeanRegression, fit_mean_regression
from skmbm.imputation.constraints.restriction import Restriction
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.grids import NumericGrid, ValueGrid, ValueLimits
from skmbm.imputation.regression import SIGNIFICANT_Z_SCORE

_MAX_UNEXPLAINED_FRACTION = 0.3  # Of the variance, for residuals to be modelled.


class ResponseTransform:
    """An increasing map of a column's values, which may differ by row. This is the identity."""

    @property
    def is_identity(self) -> bool:
        """Whether the values of the grid are values of the column."""
        return type(self) is ResponseTransform

    @property
    def is_logarithmic(self) -> bool:
        """Whether the map is affine in the logarithm of the values, not in the values."""
        return False

    def compute_row_parameters(
        self, state: ChainState, rows: np.ndarray, restriction: Restriction | None
    ) -> np.ndarray:
        """Return what the map depends on in `rows`, which the methods below take."""
        return rows

    def apply(self, row_parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Map `values`, whose last axis follows the rows, to the tilt's scale."""
        return values

    def invert(self, row_parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Map `values` from the tilt's scale to the column's."""
        return values

    def apply_to_bounds(self, row_parameters: np.ndarray, restriction: Restriction) -> np.ndarray:
        """Return the (2, rows) bounds of `restriction` on the tilt's scale."""
        return np.array(restriction[:2])

    def build_grid(self, state: ChainState, spec: ConditionalSpec) -> ValueGrid:
        """Return the distribution of the transformed training values."""
        return state.basis.grids[spec.column]


@dataclass(frozen=True)
class ResidualTransform(ResponseTransform):
    """The residual from a regression on the other columns."""

    regression: MeanRegression
    column_grid: NumericGrid
    step: float  # of the column's values

    @property
    def is_logarithmic(self) -> bool:
        """Whether `regression` is on the log scale."""
        return self.regression.use_log

    def compute_row_parameters(
        self, state: ChainState, rows: np.ndarray, restriction: Restriction | None
    ) -> np.ndarray:
        """Return the prediction for `rows`."""
        return self.regression.predict(state, rows)

    def apply(self, row_parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Subtract the prediction."""
        return self.regression.transform(values) - row_parameters

    def invert(self, row_parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Add the prediction. A result within the noise of the atom becomes the atom."""
        regression = self.regression
        sums = values + row_parameters
        result = regression.inverse_transform(sums)
        if not math.isnan(atom := self.column_grid.atom):
            scale = 1 if regression.use_log else self.column_grid.scale
            radius = SIGNIFICANT_Z_SCORE * np.sqrt(regression.unexplained_fraction) * scale
            result[np.abs(sums - regression.transform(np.array(atom))) < radius] = atom
        return result

    def apply_to_bounds(self, row_parameters: np.ndarray, restriction: Restriction) -> np.ndarray:
        """Return the bounds of the residuals whose values round to feasible ones."""
        margin = 0.499 * self.step
        bounds = np.array([restriction.lower - margin, restriction.upper + margin])
        return self.apply(row_parameters, bounds)

    def build_grid(self, state: ChainState, spec: ConditionalSpec) -> ValueGrid:
        """Bin the training residuals."""
        predictions = self.regression.predict(state, spec.rows)
        residuals = self.apply(predictions, state.values[spec.column, spec.rows])
        return NumericGrid.from_values(residuals, np.ones(len(residuals)), ValueLimits())


class FractionTransform(ResponseTransform):
    """The fraction of the interval that a sum constraint allows."""

    def compute_row_parameters(
        self, state: ChainState, rows: np.ndarray, restriction: Restriction | None
    ) -> np.ndarray:
        """Return the (2, rows) bounds of `restriction`."""
        assert restriction is not None
        return np.array(restriction[:2])

    def apply(self, row_parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Map the bounds to 0 and 1."""
        lower, upper = row_parameters
        return np.clip((values - lower) / np.maximum(upper - lower, 1e-300), 0, 1).round(9)

    def invert(self, row_parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Map 0 and 1 to the bounds."""
        lower, upper = row_parameters
        return lower + values * (upper - lower)

    def apply_to_bounds(self, row_parameters: np.ndarray, restriction: Restriction) -> np.ndarray:
        """Return 0 and 1 for each row."""
        return np.repeat([[0.0], [1.0]], len(restriction.lower), axis=1)

    def build_grid(self, state: ChainState, spec: ConditionalSpec) -> ValueGrid:
        """Bin the training fractions."""
        bounds = self.compute_row_parameters(state, spec.rows, spec.get_training_restriction(state))
        fractions = self.apply(bounds, state.values[spec.column, spec.rows])
        return NumericGrid.from_values(fractions, np.ones(len(fractions)), ValueLimits(0, 1))


def select_transform(
    state: ChainState, spec: ConditionalSpec, has_children: bool
) -> tuple[ConditionalSpec, ResponseTransform]:
    """Return `spec`, with the row weights that the transform needs, and the transform."""
    if spec.is_summand and (restriction := spec.get_training_restriction(state)):
        widths = restriction.upper - restriction.lower
        if (widths > 0).sum() > 1 and np.isfinite(widths).all():
            # Weighting by interval width preserves the column's sum.
            factors = np.minimum(widths, 5 * widths[widths > 0].mean())
            return spec.reweight(factors), FractionTransform()
    grid = state.basis.grids[spec.column]
    if isinstance(grid, NumericGrid) and grid.is_coarse:
        regression = fit_mean_regression(
            state, spec.column, spec.rows, spec.weights, spec.input_mask
        )
        # Only the identity reproduces an atom exactly.
        max_unexplained = _MAX_UNEXPLAINED_FRACTION if np.isnan(grid.atom) else 0.01
        if regression.unexplained_fraction < (0.05 if has_children else max_unexplained):
            return spec, ResidualTransform(regression, grid, spec.limits.step)
    return spec, ResponseTransform()
