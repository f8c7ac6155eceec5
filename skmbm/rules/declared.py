"""Rule types that users declare. In each, `columns[0]` is the declared column."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skmbm.rules.detected import Rule
from skmbm.table.column import Column, prefix_column_errors
from skmbm.table.column_data import ColumnData

RowFunction = Callable[[Mapping[Hashable, np.ndarray]], Any]
_FLOAT32_TOLERANCE = 1e-6  # A derived column may have been computed, or stored, in float32.


class DecodedColumns(Mapping[Hashable, np.ndarray]):
    """The argument of a user's function: a matrix's columns by name, in the original units.

    Attributes
    ----------
    accessed_columns : set of int
        The indices of the columns that have been accessed.
    unknown_name : hashable
        The last requested name that matches no column.
    """

    def __init__(self, matrix: np.ndarray, column_specs: Mapping[int, Column]) -> None:
        self._matrix = matrix
        self._column_specs = column_specs
        self._column_indices = {column.name: j for j, column in column_specs.items()}
        self.accessed_columns: set[int] = set()
        self.unknown_name: Hashable = None

    def __getitem__(self, name: Hashable) -> np.ndarray:
        if name not in self._column_indices:
            self.unknown_name = name
        j = self._column_indices[name]
        self.accessed_columns.add(j)
        return self._column_specs[j].decode(self._matrix[:, j].copy())

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._column_indices)

    def __len__(self) -> int:
        return len(self._column_indices)


@dataclass(frozen=True, repr=False, eq=False)
class FunctionRule(Rule):
    """A rule defined by a user's function of other columns.

    Attributes
    ----------
    function : callable
    column_specs : tuple of Column
        One for each of `columns`.
    """

    function: RowFunction
    column_specs: tuple[Column, ...]

    @property
    def column(self) -> int:
        """The index of the declared column."""
        return self.columns[0]

    @property
    def sources(self) -> tuple[int, ...]:
        """The indices of the columns that `function` reads."""
        return self.columns[1:]

    def has_observed_sources(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` in which all `sources` are observed."""
        return ~np.isnan(matrix[:, self.sources]).any(axis=1)

    def call_function(self, matrix: np.ndarray) -> np.ndarray:
        """Return the unencoded result of `function` for each row of `matrix`."""
        sources = dict(zip(self.sources, self.column_specs[1:], strict=True))
        with np.errstate(all="ignore"):
            result = np.asarray(self.function(DecodedColumns(matrix, sources)))
        return np.broadcast_to(result, len(matrix))


@dataclass(frozen=True, repr=False, eq=False)
class DerivedRule(FunctionRule):
    """A column equals a function of others, within `tolerance` where it is observed."""

    tolerance: float = 0.0

    def compute_values(self, matrix: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the encoded column under the mask `rows`; by default where sources exist.

        It is NaN elsewhere, and where `function` returns a non-finite value or unknown label.
        """
        rows = self.has_observed_sources(matrix) if rows is None else rows
        values = np.full(len(matrix), np.nan)
        column_spec = self.column_specs[0]
        if rows.any():
            result = self.call_function(matrix if rows.all() else matrix[rows])
            if result.dtype.kind == "f" or (result.dtype.kind == "b" and not column_spec.labels):
                result = np.where(np.isfinite(result), result, np.nan)
            with prefix_column_errors(column_spec.name):
                values[rows] = column_spec.encode(
                    ColumnData.from_array(
                        result, time_zone="UTC" if column_spec.has_time_zone else None
                    )
                )
        return values

    def residuals(self, matrix: np.ndarray) -> np.ndarray:
        """Return the column minus its computed value."""
        return matrix[:, self.column] - self.compute_values(matrix)

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` that violate the rule."""
        computed = self.compute_values(matrix)
        relative_tolerance = _FLOAT32_TOLERANCE * (self.column_specs[0].kind == "number")
        tolerance = self.tolerance + relative_tolerance * np.abs(computed)
        return np.abs(matrix[:, self.column] - computed) > tolerance


@dataclass(frozen=True, repr=False, eq=False)
class ApplicabilityRule(FunctionRule):
    """A column has a value only in the rows where a function of others is true.

    Attributes
    ----------
    missing_rate : float
        The column's missing rate where it applies. Elsewhere the rate is 1, so a missing
        value is evidence about a missing source.
    """

    missing_rate: float = 1.0

    def evaluate_condition(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows whose sources are observed and make `function` true."""
        rows = self.has_observed_sources(matrix)
        is_applicable = np.zeros(len(matrix), bool)
        if rows.any():
            is_applicable[rows] = self.call_function(matrix if rows.all() else matrix[rows])
        return is_applicable

    def find_inapplicable_rows(
        self, matrix: np.ndarray, inapplicable_mask: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the rows with a false condition, or a source in `inapplicable_mask`."""
        return self._is_condition_false(matrix) | inapplicable_mask[:, self.sources].any(axis=1)

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` with a value in an inapplicable cell."""
        return ~np.isnan(matrix[:, self.column]) & self._is_condition_false(matrix)

    def _is_condition_false(self, matrix: np.ndarray) -> np.ndarray:
        return self.has_observed_sources(matrix) & ~self.evaluate_condition(matrix)


@dataclass(frozen=True, repr=False, eq=False)
class CensoringRule(Rule):
    """A column's missing values lie in an interval.

    Attributes
    ----------
    constant_bounds : tuple of two floats
        The lower and upper bound. Each is infinite if absent or given by a column.
    limit_columns : tuple of two ints or None
        The indices of the columns that give the bounds. A missing value sets no bound.
    imputed_values : ndarray
        The sorted draws that replace the censored values in the training rows.
    imputed_value_bounds : ndarray of shape (2, imputed values)
    """

    constant_bounds: tuple[float, float]
    limit_columns: tuple[int | None, int | None]
    imputed_values: np.ndarray = field(default_factory=lambda: np.empty(0))
    imputed_value_bounds: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))

    @property
    def column(self) -> int:
        """The index of the censored column."""
        return self.columns[0]

    def get_bounds(self, matrix: np.ndarray) -> Sequence[np.ndarray]:
        """Return the lower and upper bound of a censored value in each row of `matrix`."""
        return [
            np.full(len(matrix), bound)
            if j is None
            else np.where(np.isnan(matrix[:, j]), bound, matrix[:, j])
            for bound, j in zip(self.constant_bounds, self.limit_columns, strict=True)
        ]

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the censored rows with an empty interval. Observed rows pass."""
        lower, upper = self.get_bounds(matrix)
        return np.isnan(matrix[:, self.column]) & (lower > upper)
