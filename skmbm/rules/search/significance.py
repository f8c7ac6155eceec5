"""The sample that the searches read, and their significance thresholds."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import rel_entr

from skmbm.table.column import Column
from skmbm.table.profile import ColumnProfile
from skmbm.table.standardization import MAX_ABSOLUTE_VALUE
from skmbm.table.text import MAX_RATING_SCALE_SIZE

# The false positive rate of each search.
FALSE_RULE_RATE = 0.001
# More would cost time and only reveal rarer rules.
MAX_ROW_COUNT = 20_000
_MAX_CELL_COUNT = 1_000_000


@dataclass(frozen=True)
class SearchTable:
    """Shuffled training rows, so that any prefix is a random sample.

    Attributes
    ----------
    rows : ndarray
        Encoded, in Fortran order. Excluded columns are NaN.
    columns : sequence of Column
    profiles : list of ColumnProfile
    row_indices : ndarray
        The index of each row in the training table.
    """

    rows: np.ndarray
    columns: Sequence[Column]
    profiles: list[ColumnProfile]
    row_indices: np.ndarray

    @classmethod
    def from_matrix(
        cls, matrix: np.ndarray, columns: Sequence[Column], excluded_columns: Collection[int]
    ) -> SearchTable:
        """Sample the rows of the encoded `matrix`."""
        n_rows = min(MAX_ROW_COUNT, max(_MAX_CELL_COUNT // len(columns), 1000), len(matrix))
        row_indices = np.random.default_rng(0).choice(len(matrix), n_rows, replace=False)
        rows = matrix[row_indices]
        rows[np.abs(rows) > MAX_ABSOLUTE_VALUE] = np.nan  # The model's fit refuses them.
        for j, column in enumerate(columns):
            if j in excluded_columns:
                rows[:, j] = np.nan
            elif column.labels and column.labels[-1] is None:  # It represents many values.
                rows[rows[:, j] == len(column.labels) - 1, j] = np.nan
        table = cls.from_rows(rows, columns, row_indices)
        # Where equal rows are improbable under independence, duplicates are no additional evidence.
        if table.distinct_counts.max() > len(rows) / 20 + MAX_RATING_SCALE_SIZE:
            cells = np.nan_to_num(rows, nan=np.inf).view(f"V{rows[0].nbytes}").ravel()
            first_indices = np.sort(np.unique(cells, return_index=True)[1])
            if len(first_indices) < len(rows):
                return cls.from_rows(rows[first_indices], columns, row_indices[first_indices])
        return table

    @classmethod
    def from_rows(
        cls, rows: np.ndarray, columns: Sequence[Column], row_indices: np.ndarray
    ) -> SearchTable:
        """Profile the columns of the shuffled `rows`."""
        rows = np.asfortranarray(rows)
        return cls(
            rows, columns, [ColumnProfile.from_cells(cells) for cells in rows.T], row_indices
        )

    @cached_property
    def distinct_counts(self) -> np.ndarray:
        """The number of distinct values in each column."""
        return np.array([len(profile.values) for profile in self.profiles])

    def select_numeric_columns(self, min_value_count: int = 2) -> list[int]:
        """Return the non-categorical columns with at least `min_value_count` unique values."""
        return [
            j
            for j, column in enumerate(self.columns)
            if not column.labels and self.distinct_counts[j] >= min_value_count
        ]

    def format_name(self, column: int) -> str:
        """Return the name of `column` in a formula; "x0", "x1", ... for an array."""
        name = self.columns[column].name
        return f"x{name}" if isinstance(name, int) else str(name)


def compute_max_violations(n_rows: float | np.ndarray) -> np.ndarray:
    """Return the violations allowed in `n_rows`: 1 of 20, 10 of 500, 36 of 10,000."""
    return np.floor(np.minimum(np.divide(n_rows, 20), 3 + np.sqrt(n_rows) / 3))


def compute_strict_max_violations(n_rows: float | np.ndarray) -> np.ndarray:
    """Return a lower violation limit, for rules that a strong association could imitate."""
    return np.minimum(compute_max_violations(n_rows), 5 + np.divide(n_rows, 250))


def compute_neg_log_p_value(
    n_rows: float | np.ndarray,
    n_violations: float | np.ndarray,
    null_violation_rate: float | np.ndarray,
) -> np.ndarray:
    """Return -log of the Chernoff bound on the probability of at most `n_violations`.

    Under the null hypothesis, each row violates the rule with `null_violation_rate`.
    """
    violation_rate = np.minimum(n_violations / np.maximum(n_rows, 1), null_violation_rate)
    return n_rows * (
        rel_entr(violation_rate, null_violation_rate)
        + rel_entr(1 - violation_rate, 1 - null_violation_rate)
    )


def compute_significance_threshold(n_columns: int, n_chosen: int = 1) -> float:
    """Return the Bonferroni threshold on -log(p) for `n_chosen` out of `n_columns`."""
    return math.log(max(math.comb(n_columns, n_chosen), 1)) - math.log(FALSE_RULE_RATE)
