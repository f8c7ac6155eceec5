"""Equations between numeric columns, which hold exactly or within the recorded precision."""

from dataclasses import dataclass, field

import numpy as np

from skmbm.rules.detected import FLOAT_RELATIVE_TOLERANCE, Rule


@dataclass(frozen=True, repr=False, eq=False)
class Identity(Rule):
    """An equation that can be solved for any of its columns.

    Attributes
    ----------
    max_solution_errors : ndarray or None
        For each of `columns`, the largest rounding error at which a solution counts as
        determined. A less precise solution only limits the cell. If None, solutions are exact.
    """

    max_solution_errors: np.ndarray | None = field(default=None, kw_only=True)

    @property
    def is_rounded(self) -> bool:
        """Whether it holds only within rounding."""
        raise NotImplementedError

    @property
    def is_curve(self) -> bool:
        """Whether one column is a logarithm or a power of the other."""
        return len(self.columns) == 2 and not isinstance(self, LinearIdentity)

    def residuals(self, matrix: np.ndarray) -> np.ndarray:
        """Return the difference between the two sides in each row of `matrix`."""
        raise NotImplementedError

    def solve(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Solve for `column` in each row of `matrix`; NaN without a unique finite solution."""
        raise NotImplementedError

    def solve_bounds(
        self, matrix: np.ndarray, column: int, cell_errors: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the (2, rows) range of `column` that satisfies the rule, or NaN.

        `cell_errors` of shape (rows, terms) are the errors of cells that were themselves solved.
        """
        raise NotImplementedError

    def find_precise_rows(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Return a mask of the rows in which rounding leaves `column` practically determined."""
        if self.max_solution_errors is None:
            return np.ones(len(matrix), bool)
        lower, upper = self.solve_bounds(matrix, column)
        with np.errstate(invalid="ignore"):
            return upper - lower <= 2 * self.max_solution_errors[self.columns.index(column)]


@dataclass(frozen=True, repr=False, eq=False)
class LinearIdentity(Identity):
    """The sum of ``coefficients * cells`` equals `constant`, within `tolerance`."""

    coefficients: np.ndarray
    constant: float
    tolerance: float
    rounded: bool = False  # whether `tolerance` exceeds floating-point error

    @property
    def is_rounded(self) -> bool:
        """Whether it holds only within rounding."""
        return self.rounded

    def residuals(self, matrix: np.ndarray) -> np.ndarray:
        """Return the weighted sum minus `constant` for each row of `matrix`."""
        return _sum_rows(matrix[:, self.columns] * self.coefficients) - self.constant

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` that violate the rule."""
        return self._exceeds_tolerance(self.residuals(matrix), matrix)

    def solve(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Solve for `column` in each row of `matrix`; NaN if another term is missing."""
        term_index = self.columns.index(column)
        terms = matrix[:, self.columns] * self.coefficients
        terms[:, term_index] = 0
        values = (self.constant - _sum_rows(terms)) / self.coefficients[term_index]
        return values + 0.0  # never -0.0

    def solve_bounds(
        self, matrix: np.ndarray, column: int, cell_errors: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the (2, rows) range of `column` that satisfies the rule, or NaN."""
        magnitudes = np.abs(self.coefficients)
        errors = self.tolerance * self.rounded + _sum_rows(np.atleast_2d(cell_errors * magnitudes))
        errors = errors / magnitudes[self.columns.index(column)]
        return self.solve(matrix, column) + np.array([-errors, errors])

    def _exceeds_tolerance(self, residuals: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        magnitude = _sum_rows(np.abs(matrix[:, self.columns] * self.coefficients))
        return np.abs(residuals) > self.tolerance + FLOAT_RELATIVE_TOLERANCE * magnitude


@dataclass(frozen=True, repr=False, eq=False)
class ObservedTotal(LinearIdentity):
    """A sum or mean that skips missing items, so that it is an identity in complete rows only.

    Attributes
    ----------
    is_prorated : bool
        Whether the sum is scaled by the inverse weight of the observed items, as a mean is.
    """

    is_prorated: bool = field(kw_only=True)

    @property
    def total(self) -> int:
        """The index of the total's column, whose coefficient is -1."""
        return self.columns[self.coefficients.argmin()]

    def find_partial_rows(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows whose total equals the aggregate of only some items."""
        is_item = np.array(self.columns) != self.total
        items = matrix[:, self.columns][:, is_item]
        weights = self.coefficients[is_item]
        missing_mask = np.isnan(items)
        sums = _sum_rows(np.nan_to_num(items) * weights)
        if self.is_prorated:
            observed_weights = _sum_rows(~missing_mask * weights)
            sums *= weights.sum() / np.where(observed_weights == 0, np.nan, observed_weights)
        residuals = sums - matrix[:, self.total] - self.constant
        is_equal = ~np.isnan(residuals) & ~self._exceeds_tolerance(residuals, np.nan_to_num(matrix))
        return is_equal & missing_mask.any(axis=1)


@dataclass(frozen=True, repr=False, eq=False)
class ProductIdentity(Identity):
    """The product of ``cells ** powers`` equals `factor`, within the per-cell `errors`.

    Negative powers are moved to the other side of the equation, so cells may be zero.

    Attributes
    ----------
    signed_terms : tuple of int
        The terms with an even power and negative values. Only their magnitude is determined.
    """

    powers: np.ndarray
    factor: float
    errors: np.ndarray
    signed_terms: tuple[int, ...] = ()

    @property
    def signed_columns(self) -> list[int]:
        """The column indices of `signed_terms`."""
        return [self.columns[index] for index in self.signed_terms]

    @property
    def is_rounded(self) -> bool:
        """Whether it holds only within rounding."""
        return bool(self.errors.any())

    def residuals(self, matrix: np.ndarray) -> np.ndarray:
        """Return the difference between the two sides."""
        left, right = self._evaluate_sides(matrix[:, self.columns])
        return left - right

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` that violate the rule."""
        cells = matrix[:, self.columns]
        tolerance = self.errors + FLOAT_RELATIVE_TOLERANCE * np.abs(cells)
        min_left, min_right = self._evaluate_sides(np.maximum(np.abs(cells) - tolerance, 0))
        max_left, max_right = self._evaluate_sides(np.abs(cells) + tolerance)
        left, right = self._evaluate_sides(cells)
        return (
            (min_left > max_right) | (min_right > max_left) | (np.sign(left) * np.sign(right) < 0)
        )

    def solve(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Solve for `column` in each row of `matrix`; NaN without a unique finite solution."""
        roots = self.compute_roots(matrix, column)
        return np.where(roots == 0, 0, np.nan) if column in self.signed_columns else roots

    def compute_roots(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Return the solution for `column`, the positive one if there are two, or NaN."""
        term_index = self.columns.index(column)
        cells = matrix[:, self.columns]
        cells[:, term_index] = 1
        left, right = self._evaluate_sides(cells)
        power = self.powers[term_index]
        with np.errstate(all="ignore"):
            powered = right / left if power > 0 else left / right
            signs = np.sign(powered) if power % 2 == 1 else 1
            values = signs * (signs * powered) ** (1 / abs(power))
        return np.where(np.isfinite(values), values, np.nan)

    def solve_bounds(
        self, matrix: np.ndarray, column: int, cell_errors: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the (2, rows) range of `column` that satisfies the rule, or NaN."""
        term_index = self.columns.index(column)
        magnitudes = np.abs(matrix[:, self.columns])
        errors = self.errors + cell_errors
        extremes = np.array([np.maximum(magnitudes - errors, 0), magnitudes + errors])
        extremes[:, :, term_index] = 1
        left, right = np.swapaxes([self._evaluate_sides(cells) for cells in extremes], 0, 1)
        power = self.powers[term_index]
        with np.errstate(all="ignore"):
            powered = np.abs(right / left[::-1] if power > 0 else left / right[::-1])
            bounds = powered ** (1 / abs(power)) + self.errors[term_index] * np.array([[-1], [1]])
        roots = self.compute_roots(matrix, column)
        if column in self.signed_columns:
            bounds[0] = -bounds[1]
        return np.where(np.isnan(roots), np.nan, np.where(roots < 0, -bounds[::-1], bounds))

    def _evaluate_sides(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sides = [np.ones(len(cells)), np.full(len(cells), self.factor)]
        with np.errstate(all="ignore"):
            for values, power in zip(cells.T, self.powers.tolist(), strict=True):
                sides[power < 0] *= np.ascontiguousarray(values) ** abs(power)
        return sides[0], sides[1]


@dataclass(frozen=True, repr=False, eq=False)
class FlagProduct(ProductIdentity):
    """The third column is the product of a number and a 0/1 flag, as in an interaction term."""

    def solve(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Solve for `column` in each row of `matrix`; NaN without a unique finite solution."""
        values = super().solve(matrix, column)
        if column != self.columns[1]:
            return values
        return np.where(np.abs(matrix[:, self.columns[2]]) > 0, 1.0, values)


@dataclass(frozen=True, repr=False, eq=False)
class LogIdentity(Identity):
    """The second column equals ``slope * log(first + offset) + constant``, within `errors`."""

    slope: float
    offset: float
    constant: float
    errors: np.ndarray

    @property
    def is_rounded(self) -> bool:
        """Whether it holds only within rounding."""
        return bool(self.errors.any())

    def residuals(self, matrix: np.ndarray) -> np.ndarray:
        """Return the second column minus its value according to the first."""
        return matrix[:, self.columns[1]] - self.solve(matrix, self.columns[1])

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` that violate the rule."""
        logarithms = matrix[:, self.columns[1]]
        lower, upper = self.solve_bounds(matrix, self.columns[1])
        noise = FLOAT_RELATIVE_TOLERANCE * (1 + np.abs(logarithms))
        is_satisfied = (logarithms >= lower - noise) & (logarithms <= upper + noise)
        return ~is_satisfied & ~np.isnan(matrix[:, list(self.columns)]).any(axis=1)

    def solve(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Solve for `column` in each row of `matrix`; NaN if there is no finite solution."""
        values = self._evaluate(matrix[:, self.columns[column == self.columns[0]]], column)
        return np.where(np.isfinite(values), values, np.nan)

    def solve_bounds(
        self, matrix: np.ndarray, column: int, cell_errors: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the (2, rows) range of `column` that satisfies the rule, or NaN."""
        other_index = int(column == self.columns[0])
        signs = np.array([[-1], [1]])
        errors = (self.errors + cell_errors)[..., other_index]
        bounds = self._evaluate(matrix[:, self.columns[other_index]] + signs * errors, column)
        bounds = np.sort(bounds, axis=0)
        # No finite value satisfies the rule, as for the logarithm of a negative number.
        bounds[:, np.isposinf(bounds[0]) | np.isneginf(bounds[1])] = np.nan
        return bounds + signs * self.errors[1 - other_index]

    def _evaluate(self, other_values: np.ndarray, column: int) -> np.ndarray:
        with np.errstate(all="ignore"):
            if column == self.columns[0]:
                return np.exp((other_values - self.constant) / self.slope) - self.offset
            return self.slope * np.log(np.maximum(other_values + self.offset, 0)) + self.constant


def _sum_rows(terms: np.ndarray) -> np.ndarray:
    """Sum `terms` from left to right, which `np.sum` does not do for every shape."""
    return terms.cumsum(axis=1)[:, -1]
