"""A model's distribution of a numeric column, restricted to the limits that rules imply."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from skmbm.distributions import NumericDistribution, ValueRange
from skmbm.distributions.numeric import check_level
from skmbm.distributions.shapes import Size, broadcast_shape
from skmbm.rules.cell_limits import CellLimits
from skmbm.rules.detected import FLOAT_RELATIVE_TOLERANCE

_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(8)  # over quantile levels
_MIN_PROBABILITY_MASS = 1e-9  # With less mass between the limits, the nearest limit is used.


class ConstrainedDistribution(NumericDistribution):
    """A `NumericDistribution` that is truncated to `limits`, and uniform in a solved cell.

    A model smooths a point mass on a bound symmetrically. Such a bound therefore gets twice the
    odds that the model puts beyond it, which never makes a tie certain.

    Parameters
    ----------
    predict : callable
        Takes `bounds` and row indices, and returns the model's distribution in those rows.
    rows : ndarray
        The row index of each of `limits`.
    bounds : ValueRange
        The ranges of all columns.
    column : int
    limits : CellLimits
    is_integer : bool
    """

    def __init__(
        self,
        predict: Callable[[ValueRange, np.ndarray], NumericDistribution],
        rows: np.ndarray,
        bounds: ValueRange,
        column: int,
        limits: CellLimits,
        is_integer: bool,
    ) -> None:
        self._predict = predict
        self._rows = rows
        self._ranges = bounds
        self._column = column
        self._limits = limits
        self._is_integer = is_integer
        self._n_rows = len(limits.solutions)
        self._is_solved = ~np.isnan(limits.solutions)
        self._is_limited = np.isfinite(limits.bounds).any(axis=0)
        # Mass below the lower bound of a positive column is leakage, not an atom at zero.
        lower, upper = limits.bounds
        minimum = bounds.limits[0, column]
        is_truncated = (minimum > 0) & (minimum < upper) & np.isfinite(upper)
        self._support = np.array([np.where(is_truncated, np.maximum(lower, minimum), lower), upper])
        self._step = bounds.step[column]
        # Recorded values lie on a grid, so each end of a solved cell's range has a point mass.
        with np.errstate(invalid="ignore"):
            self._margin = np.minimum(self._step / 2, (upper - lower) / 4)

    def mean(self) -> np.ndarray:
        """Return each row's mean.

        The model was fitted on rows that satisfy the detected rules, so a mean inside the limits
        already reflects them.
        """
        means = self._limits.solutions.copy()
        if not self._is_solved.all():
            means[~self._is_solved] = self._base.mean()
        lower, upper = self._limits.bounds
        is_replaced = self._limits.informative_mask | (means < lower) | (means > upper)
        is_replaced &= ~self._is_solved
        means[is_replaced] = self._take_rows(is_replaced).compute_truncated_moments()[0]
        return means

    def var(self) -> np.ndarray:
        """Return each row's variance."""
        variances = np.empty(len(self))
        is_limited = self._is_limited
        variances[is_limited] = self._take_rows(is_limited).compute_truncated_moments()[1]
        if not is_limited.all():
            variances[~is_limited] = self._take_rows(~is_limited)._base.var()
        return variances

    def compute_truncated_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's mean and variance by quadrature."""
        smooth = self
        if self._is_integer:  # Quadrature needs a continuous quantile function.
            bounds = replace(self._ranges, is_integer=False)
            smooth = type(self)(self._predict, self._rows, bounds, self._column, self._limits, True)
        values = smooth._compute_ppf((_QUADRATURE_NODES[:, None] + 1) / 2)
        weights = _QUADRATURE_WEIGHTS[:, None] / 2
        means = np.clip((weights * values).cumsum(axis=0)[-1], *self._limits.bounds)
        means = np.where(self._is_solved, self._limits.solutions, means)
        return means, (weights * (values - means) ** 2).cumsum(axis=0)[-1]

    def ppf(self, q: ArrayLike) -> np.ndarray:
        """Return the quantile `q`, or NaN where `q` is outside [0, 1]."""
        levels = np.asarray(q, np.float64)
        broadcast_shape(levels.shape, len(self))
        return np.where((levels >= 0) & (levels <= 1), self._compute_ppf(levels), np.nan)

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Return the probability of a value of at most `y`."""
        y = np.asarray(y, np.float64)
        (start, stop), inner_levels = self._levels
        lower, upper = self._support
        with np.errstate(all="ignore"):
            result = (
                np.clip(self._evaluate_model(NumericDistribution.cdf, y), *inner_levels) - start
            ) / (stop - start)
            result = np.where(stop - start < _MIN_PROBABILITY_MASS, start > 0.5, result)
            result = np.where(
                self._is_solved,
                (y - lower + self._margin) / (upper - lower + 2 * self._margin),
                result,
            )
        return np.where(y < lower, 0.0, np.where(y >= upper, 1.0, result))

    def logpdf(self, y: ArrayLike) -> np.ndarray:
        """Return the log density at `y`.

        The density of a point mass is its probability divided by the spacing of the values.
        """
        log_densities = self._evaluate_model(NumericDistribution.logpdf, y)
        return self._restrict_log_density(log_densities, y, self._step)

    def logpdf_rounded(self, y: ArrayLike, step: float) -> np.ndarray:
        """Return the log of the mean density over an interval of length `step` around `y`."""
        method = partial(NumericDistribution.logpdf_rounded, step=step)
        return self._restrict_log_density(self._evaluate_model(method, y), y, step or self._step)

    def _restrict_log_density(self, result: np.ndarray, y: ArrayLike, step: float) -> np.ndarray:
        """Convert the model's log density `result` at `y`; a point mass is spread over `step`."""
        y = np.asarray(y, np.float64)
        (start, stop), (inner_start, inner_stop) = self._levels
        lower, upper = self._support
        with np.errstate(all="ignore"):
            if self._limits.tie_mask.any():
                levels = self._evaluate_model(NumericDistribution.cdf, y)
                # A tie takes the probability next to it; a value there keeps half of its density.
                result = result - np.log(2) * ((levels < inner_start) | (levels > inner_stop))
                masses = (y == lower) * (inner_start - start) + (y == upper) * (stop - inner_stop)
                result = np.logaddexp(result, np.log(masses / step))
            result = result - np.log(np.maximum(stop - start, _MIN_PROBABILITY_MASS))
            uniform_density = -np.log(np.maximum(upper - lower, step))
        result = np.where(self._is_solved & ~np.isnan(y), uniform_density, result)
        noise = FLOAT_RELATIVE_TOLERANCE**0.5 * step + FLOAT_RELATIVE_TOLERANCE * np.abs(y)
        with np.errstate(invalid="ignore"):
            return np.where((y < lower - noise) | (y > upper + noise), -np.inf, result)

    def interval(self, level: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds of the central interval of probability `level`."""
        level = np.atleast_1d(check_level(level))
        lower = self.ppf((1 - level) / 2)
        upper = self.ppf((1 + level) / 2)
        if self._ranges.take_column(self._column).is_discrete:
            mean = self.mean()
            return np.minimum(lower, mean), np.maximum(upper, mean)
        return lower, upper

    def rvs(self, size: Size = None, random_state: Any = None) -> np.ndarray:
        """Draw values at random. The parameters are those of `NumericDistribution.rvs`."""
        shape = broadcast_shape(size, len(self))
        return self._compute_ppf(stats.uniform.rvs(size=shape, random_state=random_state))

    @cached_property
    def _base(self) -> NumericDistribution:
        """The model's distribution in the rows that are not solved."""
        return self._predict(self._ranges, self._rows[~self._is_solved])

    def _take_rows(self, row_mask: np.ndarray) -> ConstrainedDistribution:
        limits = CellLimits(*(array[..., row_mask] for array in self._limits))
        return type(self)(
            self._predict,
            self._rows[row_mask],
            self._ranges,
            self._column,
            limits,
            self._is_integer,
        )

    def _evaluate_model(
        self, method: Callable[[NumericDistribution, np.ndarray], np.ndarray], points: ArrayLike
    ) -> np.ndarray:
        """Return `method` of the model's distribution at `points`, and 0 in the solved rows."""
        points = np.asarray(points, np.float64)
        if not self._is_solved.any() and len(self):
            return method(self._base, points)
        result = np.zeros(broadcast_shape(points.shape, len(self)))
        if not self._is_solved.all():
            points = np.broadcast_to(points, result.shape)[..., ~self._is_solved]
            result[..., ~self._is_solved] = method(self._base, points)
        return result

    @cached_property
    def _levels(self) -> tuple[np.ndarray, np.ndarray]:
        """The (2, rows) range of the model's quantile levels, with and without the ties."""
        extremes = np.broadcast_to([[0.0], [1.0]], self._support.shape)
        if not self._is_limited.any():
            return extremes, extremes
        # Continuity correction: an integer's mass extends 0.5 to either side.
        points = self._support + np.array([[-0.5], [0.5]]) * self._is_integer
        if self._ranges.take_column(self._column).is_integer:
            points = np.array([np.ceil(self._support[0]) - 1, self._support[1]])
        levels = self._evaluate_model(
            NumericDistribution.cdf, np.nan_to_num(points, posinf=0, neginf=0)
        )
        levels = np.where(np.isinf(self._support), extremes, levels)
        outer_levels = np.where(self._limits.tie_mask, extremes, levels)
        excess = (levels - extremes) * self._limits.tie_mask
        # Two roots are the only possible values, so their probabilities are doubled instead.
        fractions = np.abs(excess) * ~self._limits.tie_mask.all(axis=0)
        inner_levels = levels + excess * (1 - fractions) / (1 + fractions)
        inner_levels = np.clip(inner_levels, *outer_levels)
        # Two ties that overlap share all the probability.
        is_overlapping = inner_levels[0] > inner_levels[1]
        return outer_levels, np.where(is_overlapping, inner_levels.mean(axis=0), inner_levels)

    def _compute_ppf(self, q: np.ndarray) -> np.ndarray:
        (start, stop), (inner_start, inner_stop) = self._levels
        lower, upper = self._support
        levels = start + q * (stop - start)
        values = self._evaluate_model(NumericDistribution.ppf, levels)
        values = np.where(levels < inner_start, lower, np.where(levels > inner_stop, upper, values))
        nearest_limit = np.where(start > 0.5, lower, upper)
        values = np.where(stop - start < _MIN_PROBABILITY_MASS, nearest_limit, values)
        with np.errstate(invalid="ignore"):
            values = np.where(
                self._is_solved,
                lower - self._margin + q * (upper - lower + 2 * self._margin),
                values,
            )
        return np.clip(values, lower, upper)
