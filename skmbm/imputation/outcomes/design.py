"""The design matrix of a regression, as a function of a chain's columns.

`values` holds one array for each column. The arrays broadcast to a common shape, which is (rows,)
for a table and (candidates, rows) when a column takes several candidate values.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from string import ascii_lowercase
from typing import NamedTuple, Protocol

import numpy as np

from skmbm.imputation.features.basis import ChainState, FeatureBasis, FeatureKind
from skmbm.imputation.grids import CategoricalGrid

type ColumnValues = Sequence[np.ndarray] | np.ndarray

_MIN_RESIDUAL_FRACTION = 1e-9  # Of a regressor's variance; less is rounding error.


class Factor(Protocol):
    """A vector function of some columns."""

    @property
    def columns(self) -> tuple[int, ...]:
        """The columns that it reads."""

    def evaluate(self, values: ColumnValues) -> np.ndarray:
        """Return an array of shape (outputs, ...), with NaN where it is undefined."""

    def format_name(self, column_names: Sequence[str]) -> str:
        """Return the factor as it is written in a formula."""


class FeatureFactor(NamedTuple):
    """The standardised value of a numeric column, or indicators of a categorical one."""

    basis: FeatureBasis
    column: int
    feature_indices: np.ndarray

    @property
    def columns(self) -> tuple[int, ...]:
        """The one column that it reads."""
        return (self.column,)

    def evaluate(self, values: ColumnValues) -> np.ndarray:
        """Return the features; 0 for an inapplicable value."""
        column_values = values[self.column]
        if not isinstance(grid := self.basis.grids[self.column], CategoricalGrid):
            return self.basis.compute_linear_feature(self.feature_indices[0], column_values)[None]
        offsets = self.feature_indices - self.basis.feature_slices[self.column].start
        return grid.centered_statistics.take(offsets, 0).take(grid.to_codes(column_values), 1)

    def format_name(self, column_names: Sequence[str]) -> str:
        """Return the column's name."""
        return column_names[self.column]


class ReindexedFactor(NamedTuple):
    """A `factor` of another table, whose column j is column `column_indices[j]` of this one."""

    factor: Factor
    column_indices: tuple[int, ...]

    @property
    def columns(self) -> tuple[int, ...]:
        """The columns that it reads."""
        return tuple(self.column_indices[j] for j in self.factor.columns)

    def evaluate(self, values: ColumnValues) -> np.ndarray:
        """Return the outputs of `factor`."""
        return self.factor.evaluate([values[j] for j in self.column_indices])

    def format_name(self, column_names: Sequence[str]) -> str:
        """Return the name of `factor`."""
        return self.factor.format_name([column_names[j] for j in self.column_indices])


class Term(NamedTuple):
    """All products of one output from each of `factors`."""

    factors: tuple[Factor, ...]

    @property
    def columns(self) -> frozenset[int]:
        """The columns that it reads."""
        return frozenset(j for factor in self.factors for j in factor.columns)

    def evaluate(self, values: ColumnValues) -> np.ndarray:
        """Return the (regressors, rows) products."""
        result = self.factors[0].evaluate(values)
        for factor in self.factors[1:]:
            result = (result[:, None] * factor.evaluate(values)).reshape(-1, result.shape[-1])
        return result

    def predict(self, slopes: np.ndarray, values: ColumnValues) -> np.ndarray:
        """Return the sum of the products times `slopes`, without storing the products."""
        outputs = [factor.evaluate(values) for factor in self.factors]
        if len(slopes) == 1:  # Several times as fast as `einsum`.
            return math.prod(sorted((x[0] for x in outputs), key=np.size), start=slopes[0])
        axes = ascii_lowercase[: len(outputs)]
        subscripts = ",".join([axes, *(f"{axis}..." for axis in axes)]) + "->..."
        return np.einsum(subscripts, slopes.reshape([len(x) for x in outputs]), *outputs)

    def format_name(self, column_names: Sequence[str]) -> str:
        """Return the term as it is written in a formula."""
        return ":".join(factor.format_name(column_names) for factor in self.factors)


class LinearTerms(NamedTuple):
    """The centred values of several numeric columns, which cost about as much as one `Term`."""

    column_indices: list[int]
    centers: np.ndarray  # (columns,) which also replace inapplicable values

    @property
    def columns(self) -> frozenset[int]:
        """The columns that it reads."""
        return frozenset(self.column_indices)

    def evaluate(self, values: np.ndarray) -> np.ndarray:
        """Return the (columns, rows) regressors."""
        return _replace_nan(values[self.column_indices] - self.centers[:, None])

    def predict(self, slopes: np.ndarray, values: ColumnValues) -> np.ndarray:
        """Return the regressors times `slopes`, broadcasting only the columns of candidates."""
        arrays = [values[j] for j in self.column_indices]
        is_candidate = np.array([array.ndim > 1 for array in arrays])
        result = np.zeros(())
        if fixed_arrays := list(compress(arrays, ~is_candidate)):
            deviations = np.array(fixed_arrays) - self.centers[~is_candidate, None]
            result = slopes[~is_candidate] @ _replace_nan(deviations)
        for i in np.flatnonzero(is_candidate):
            result = result + slopes[i] * _replace_nan(arrays[i] - self.centers[i])
        return result

    def format_name(self, column_names: Sequence[str]) -> str:
        """Return the terms as they are written in a formula."""
        return " + ".join(column_names[j] for j in self.column_indices)


type AnyTerm = Term | LinearTerms


def build_linear_terms(basis: FeatureBasis, feature_indices: np.ndarray) -> list[AnyTerm]:
    """Return the terms of the linear or indicator features `feature_indices`."""
    columns = basis.column_of_feature[feature_indices]
    is_numeric = basis.kinds[feature_indices] == FeatureKind.LINEAR
    terms: list[AnyTerm] = [
        Term((FeatureFactor(basis, j, feature_indices[columns == j]),))
        for j in np.unique(columns[~is_numeric]).tolist()
    ]
    if numeric_columns := columns[is_numeric].tolist():
        centers = np.array([basis.get_numeric_grid(j).center for j in numeric_columns])
        terms.append(LinearTerms(numeric_columns, centers))
    return terms


def collect_columns(terms: Iterable[AnyTerm]) -> frozenset[int]:
    """Return the columns that any of `terms` reads."""
    return frozenset().union(*(term.columns for term in terms))


def _replace_nan(array: np.ndarray) -> np.ndarray:
    array[np.isnan(array)] = 0
    return array


@dataclass(frozen=True)
class Design:
    """Terms, with a standardised and linearly independent subset of their regressors.

    Attributes
    ----------
    terms : tuple of Term or LinearTerms
    keep_masks : tuple of boolean ndarray
        For each term, the regressors that a constant and the previous regressors do not span.
    means, scales : ndarray of shape (kept regressors,)
    """

    terms: tuple[AnyTerm, ...]
    keep_masks: tuple[np.ndarray, ...]
    means: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_terms(cls, terms: Sequence[AnyTerm], values: np.ndarray) -> Design:
        """Select and standardise the regressors on the (columns, rows) `values`."""
        blocks = [term.evaluate(values) for term in terms]
        matrix = np.vstack([np.empty((0, values.shape[1])), *blocks])
        matrix = matrix[:, np.isfinite(matrix).all(axis=0)]
        means = matrix.mean(axis=1)
        scales = np.where(np.ptp(matrix, axis=1) > 0, matrix.std(axis=1), np.inf)
        matrix = (matrix - means[:, None]) / scales[:, None]
        residual_gram = matrix @ matrix.T / matrix.shape[1]
        keep_mask = np.zeros(len(matrix), bool)
        for index, row in enumerate(residual_gram):
            if row[index] > _MIN_RESIDUAL_FRACTION:
                keep_mask[index] = True
                residual_gram[index + 1 :] -= np.outer(row[index + 1 :] / row[index], row)
        keep_masks = np.split(keep_mask, np.cumsum([len(block) for block in blocks], dtype=int))
        return cls(tuple(terms), tuple(keep_masks[:-1]), means[keep_mask], scales[keep_mask])

    def select_terms(self, term_mask: Sequence[bool]) -> Design:
        """Return the design of those terms in `term_mask` that have a kept regressor."""
        counts = np.array([mask.sum() for mask in self.keep_masks], np.intp)
        indices = np.flatnonzero(counts * np.array(term_mask, bool))
        regressor_mask = np.repeat(np.array(term_mask, bool), counts)
        return Design(
            tuple(self.terms[i] for i in indices),
            tuple(self.keep_masks[i] for i in indices),
            self.means[regressor_mask],
            self.scales[regressor_mask],
        )

    def build_matrix(self, values: np.ndarray) -> np.ndarray:
        """Return the (kept regressors, rows) of the (columns, rows) `values`."""
        blocks = [
            term.evaluate(values)[keep_mask]
            for term, keep_mask in zip(self.terms, self.keep_masks, strict=True)
        ]
        matrix = np.concatenate([np.empty((0, values.shape[1])), *blocks])
        return (matrix - self.means[:, None]) / self.scales[:, None]

    def predict(self, slopes: np.ndarray, values: ColumnValues) -> np.ndarray:
        """Return the linear predictor for `slopes` of the kept regressors."""
        slopes = slopes / self.scales
        results = [-slopes @ self.means]
        for term, keep_mask in zip(self.terms, self.keep_masks, strict=True):
            n_regressors = np.count_nonzero(keep_mask)
            term_slopes = np.zeros(len(keep_mask))
            term_slopes[keep_mask] = slopes[:n_regressors]
            slopes = slopes[n_regressors:]
            results.append(term.predict(term_slopes, values))
        results.sort(key=np.size)  # So that few additions have the shape of the candidates.
        return np.asarray(sum(results))


class TermFeatures(NamedTuple):
    """The regressors of `design`, as auxiliary features of a conditional."""

    design: Design

    def is_usable(self, excluded_columns: Collection[int]) -> bool:
        """Return whether the terms read none of `excluded_columns`."""
        return collect_columns(self.design.terms).isdisjoint(excluded_columns)

    def compute_features(self, state: ChainState, rng: np.random.Generator) -> np.ndarray:
        """Return the regressors of each row of `state`; their mean where they are undefined."""
        matrix = self.design.build_matrix(state.values)
        return np.where(np.isfinite(matrix), matrix, 0)
