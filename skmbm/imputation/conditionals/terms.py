"""Candidate terms of a column's tilt, in families with a common prior."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skmbm.imputation.features.basis import FeatureBasis, FeatureKind
from skmbm.imputation.grids import NumericGrid, Statistic, ValueGrid

FLAT_PRECISION = 0.01  # Prior precision of an unpenalised term.
_INITIAL_PRECISION = 2.0


class TermFamily(IntEnum):
    """Terms with a common prior. The families after MAIN enter only by score tests."""

    FIXED = 0  # unpenalised
    MAIN = 1  # linear
    SHAPE = 2
    SCALE = 3
    CURVE = 4
    PRODUCT = 5


class TermList(NamedTuple):
    """Terms with their priors and coefficients."""

    terms: np.ndarray  # (terms, 3); two features and a statistic
    families: np.ndarray
    precisions: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def from_product(
        cls,
        first_features: ArrayLike,
        second_features: ArrayLike,
        statistics: ArrayLike,
        family: int,
    ) -> TermList:
        """Return the Cartesian product of the feature pairs with `statistics`."""
        statistics = np.atleast_1d(statistics)
        pairs = np.atleast_1d(np.maximum(first_features, second_features))
        terms = np.empty((len(pairs), len(statistics), 3), np.intp)
        terms[..., 0] = pairs[:, None]
        terms[..., 2] = statistics
        terms[..., 1] = np.atleast_1d(np.minimum(first_features, second_features))[:, None]
        n_terms = terms.size // 3
        precision = FLAT_PRECISION if family == TermFamily.FIXED else _INITIAL_PRECISION
        return cls(
            terms.reshape(-1, 3),
            np.full(n_terms, family),
            np.full(n_terms, precision),
            np.zeros(n_terms),
        )

    @classmethod
    def concatenate_unique(cls, term_lists: list[TermList]) -> TermList:
        """Concatenate `term_lists`, keeping the first occurrence of each term in key order."""
        stacked = cls(*map(np.concatenate, zip(*term_lists, strict=True)))
        return stacked.take(np.unique(stacked.keys, return_index=True)[1])

    @property
    def keys(self) -> np.ndarray:
        """An integer key for each term, which orders them by statistic first."""
        return self.terms @ np.array([2**24, 1, 2**48])

    def take(self, indices: np.ndarray) -> TermList:
        """Return the terms at `indices`."""
        return TermList(*(field[indices] for field in self))


def build_candidate_terms(basis: FeatureBasis, grid: ValueGrid, input_mask: np.ndarray) -> TermList:
    """Return every term with at most one feature from `input_mask`."""
    kinds = basis.kinds
    all_statistics = np.arange(len(grid.statistics))
    scores = basis.get_score_indices(input_mask)
    linear = np.flatnonzero(
        input_mask & ((kinds == FeatureKind.LINEAR) | (kinds == FeatureKind.INDICATOR))
    )
    normal, auxiliary = (
        np.flatnonzero(input_mask & (kinds == selected))
        for selected in (FeatureKind.NORMAL, FeatureKind.AUXILIARY)
    )
    curves = np.flatnonzero(
        input_mask & (kinds >= FeatureKind.HYPERBOLA) & (kinds <= FeatureKind.ATOM_INDICATOR)
    )
    term_lists = [TermList.from_product(0, 0, all_statistics, TermFamily.FIXED)]
    if not isinstance(grid, NumericGrid) or len(grid.masses) < 3:
        selected = all_statistics[:1] if isinstance(grid, NumericGrid) else all_statistics
        term_lists += [
            TermList.from_product(
                auxiliary, 0, selected, TermFamily.FIXED if len(selected) == 1 else TermFamily.MAIN
            ),
            TermList.from_product(linear, 0, selected, TermFamily.MAIN),
            TermList.from_product(normal, 0, selected, TermFamily.SHAPE),
            TermList.from_product(curves, 0, selected, TermFamily.CURVE),
        ]
        return TermList.concatenate_unique(term_lists)
    atom = [] if np.isnan(grid.atom) else [Statistic.ATOM]
    term_lists += [
        TermList.from_product(auxiliary, 0, Statistic.VALUE, TermFamily.FIXED),
        TermList.from_product(linear, 0, Statistic.VALUE, TermFamily.MAIN),
        TermList.from_product(scores, 0, [Statistic.SCORE, *atom], TermFamily.SHAPE),
        TermList.from_product(normal, 0, Statistic.VALUE, TermFamily.SHAPE),
        TermList.from_product(linear, 0, Statistic.SCORE, TermFamily.SHAPE),
        TermList.from_product(scores, 0, Statistic.SQUARED_SCORE, TermFamily.SCALE),
        TermList.from_product(
            curves, 0, [Statistic.SCORE, Statistic.SQUARED_SCORE, *atom], TermFamily.CURVE
        ),
    ]
    return TermList.concatenate_unique(term_lists)
