"""Rule types that are detected in a table.

Methods take an encoded matrix with all the table's columns, and evaluate rows independently.
"""

from dataclasses import dataclass, field

import numpy as np

FLOAT_RELATIVE_TOLERANCE = 1e-12  # The relative error that float64 arithmetic may leave.


@dataclass(frozen=True, repr=False, eq=False)
class Rule:
    """A relation between some columns. It prints as a formula or a sentence.

    Attributes
    ----------
    columns : tuple of int
        The indices of its columns.
    text : str
    """

    columns: tuple[int, ...]
    text: str

    def __repr__(self) -> str:
        return self.text

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that violate the rule. Missing values never violate it."""
        raise NotImplementedError


@dataclass(frozen=True, repr=False, eq=False)
class OneHotRule(Rule):
    """At most one of the binary `columns` is 1; exactly one if `exhaustive`.

    They may be numeric, or categorical with codes 0 and 1.
    """

    exhaustive: bool

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` that violate the rule."""
        cells = matrix[:, self.columns]
        return ((cells == 1).sum(axis=1) > 1) | (self.exhaustive & (cells == 0).all(axis=1))

    def solve(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Solve for `column` in each row of `matrix`; NaN if it is not determined."""
        other_cells = matrix[:, [j for j in self.columns if j != column]]
        is_last = self.exhaustive & (other_cells == 0).all(axis=1)
        return np.where((other_cells == 1).any(axis=1), 0.0, np.where(is_last, 1.0, np.nan))


@dataclass(frozen=True, repr=False, eq=False)
class OrderRule(Rule):
    """The first column is less than or equal to the second.

    Attributes
    ----------
    has_ties : bool
        Whether equality has a positive probability.
    """

    has_ties: bool = False

    @property
    def lower(self) -> int:
        """The index of the lesser column."""
        return self.columns[0]

    @property
    def upper(self) -> int:
        """The index of the greater column."""
        return self.columns[1]

    @property
    def coefficients(self) -> np.ndarray:
        """The gradient of the residual with respect to the two columns."""
        return np.array([1.0, -1.0])

    def residuals(self, matrix: np.ndarray) -> np.ndarray:
        """Return column `lower` minus column `upper` of `matrix`."""
        return matrix[:, self.lower] - matrix[:, self.upper]

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` that violate the rule."""
        return matrix[:, self.lower] > matrix[:, self.upper]


@dataclass(frozen=True, repr=False, eq=False)
class FunctionalDependency(Rule):
    """Some or all values of the first column each determine the value of the second.

    Attributes
    ----------
    keys : ndarray
        The sorted source values: all its codes, or all its numbers in training.
    values : ndarray
        The target value for each key, or NaN if the key determines none.
    has_closed_domain : bool
        Whether the source can only take values in `keys`, as categories and flags do.
    is_total : bool
        Whether a key whose target was never observed also has a single target value.
    shared_values : ndarray or None
        The point imputation of the target for each such key, and NaN for the other keys.
    """

    keys: np.ndarray
    values: np.ndarray
    has_closed_domain: bool
    is_total: bool = False
    shared_values: np.ndarray | None = None

    @property
    def source(self) -> int:
        """The index of the determining column."""
        return self.columns[0]

    @property
    def target(self) -> int:
        """The index of the dependent column."""
        return self.columns[1]

    def get_unobserved_keys(self) -> np.ndarray:
        """Return the keys that determine a target value which training did not observe."""
        if self.shared_values is None:
            return self.keys[:0]
        return self.keys[~np.isnan(self.shared_values)]

    def lookup_targets(self, sources: np.ndarray) -> np.ndarray:
        """Return the target value that each of `sources` determines, or NaN."""
        indices = np.minimum(self.keys.searchsorted(sources), len(self.keys) - 1)
        return np.where(self.keys[indices] == sources, self.values[indices], np.nan)

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` that violate the rule."""
        return np.abs(self.lookup_targets(matrix[:, self.source]) - matrix[:, self.target]) > 0

    def solve(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Solve for `column` in each row of `matrix`; NaN if the solution is not unique."""
        if column == self.target:
            return self.lookup_targets(matrix[:, self.source])
        targets = matrix[:, self.target]
        unmapped_keys = self.keys[np.isnan(self.values)]
        if not self.has_closed_domain or len(unmapped_keys) > 1:
            return np.full(len(matrix), np.nan)
        values, first_indices, counts = np.unique(
            self.values, return_index=True, return_counts=True
        )
        indices = np.minimum(values.searchsorted(targets), len(values) - 1)
        n_keys = np.where(values[indices] == targets, counts[indices], 0)
        if len(unmapped_keys):
            return np.where((n_keys == 0) & ~np.isnan(targets), unmapped_keys[0], np.nan)
        return np.where(n_keys == 1, self.keys[first_indices[indices]], np.nan)


@dataclass(frozen=True, repr=False, eq=False)
class BracketRule(FunctionalDependency):
    """The second column names the range in which the first lies.

    Bracket ``k`` has the label ``values[k]``, and its training values range from ``keys[k]`` to
    ``maxima[k]``. The first and the last bracket are open-ended.
    """

    maxima: np.ndarray = field(kw_only=True)

    def lookup_targets(self, sources: np.ndarray) -> np.ndarray:
        """Return the label of the nearest bracket to each of `sources`, or NaN."""
        cuts = (self.maxima[:-1] + self.keys[1:]) / 2
        return np.where(np.isnan(sources), np.nan, self.values[cuts.searchsorted(sources)])

    def find_candidate_targets(self, sources: np.ndarray) -> np.ndarray:
        """Return the (2, rows) labels that each of `sources` may have, or NaN.

        The two differ between adjacent brackets, where training does not locate the cut.
        """
        indices = [
            self.keys[1:].searchsorted(sources, "right"),
            self.maxima[:-1].searchsorted(sources),
        ]
        return np.where(np.isnan(sources), np.nan, self.values[np.array(indices)])

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `matrix` that violate the rule. A mean of codes does not."""
        candidates = self.find_candidate_targets(matrix[:, self.source])
        targets = matrix[:, self.target]
        return (np.abs(candidates - targets) > 0).all(axis=0) & (targets % 1 == 0)

    def solve(self, matrix: np.ndarray, column: int) -> np.ndarray:
        """Solve for `column` in each row of `matrix`; NaN if the solution is not unique."""
        first, second = self.find_candidate_targets(matrix[:, self.source])
        return np.where((first == second) & (column == self.target), first, np.nan)

    def get_source_bounds(self, targets: np.ndarray) -> np.ndarray:
        """Return the (2, rows) range of each label in `targets`, infinite if it is unknown."""
        bounds = np.array([np.r_[-np.inf, self.keys[1:]], np.r_[self.maxima[:-1], np.inf]])
        is_match = targets[:, None] == self.values
        unbounded = [[-np.inf], [np.inf]]
        return np.where(is_match.any(axis=1), bounds[:, is_match.argmax(axis=1)], unbounded)
