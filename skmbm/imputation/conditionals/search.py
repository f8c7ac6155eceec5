"""Term selection and shrinkage for a column's tilt.

Linear terms are barely penalised. Each other family has a Student-t prior, whose variance
maximises the evidence and whose tails leave large coefficients nearly unshrunk.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from skmbm.imputation.conditionals.terms import FLAT_PRECISION, TermFamily, TermList
from skmbm.imputation.conditionals.tilt import (
    ExponentialTilt,
    TiltBatch,
    flatten_simd_blocks,
)
from skmbm.imputation.features.basis import MAX_PAIRED_FEATURE_COUNT, ChainState
from skmbm.imputation.grids import NumericGrid, Statistic, ValueGrid
from skmbm.imputation.regression import SIGNIFICANT_Z_SCORE
from skmbm.numerics.linear import compute_covariance_root, invert_regularized

_PRIOR_DF = 3.0  # Degrees of freedom of the Student-t prior within a family.
_MAX_MAIN_TERM_COUNT = 120
_MAX_NEW_TERM_COUNT = 60
_ROWS_PER_NEW_TERM = 8
_FAMILY_SCORE_OFFSETS = np.array([0, 3, 2, 1.5, 1, 0])  # Simpler families are likelier.
_MIN_CANDIDATE_SCORE = 1.5  # A squared score statistic.
_MAX_FALSE_DISCOVERY_RATE = 0.5  # It applies gradually, from `_FREE_CANDIDATE_COUNT` candidates.
_FREE_CANDIDATE_COUNT = 300
_MIN_EFFECTIVE_DF = 0.05  # A term with fewer effective degrees of freedom is dropped.
_OUTLIER_STD = 5.0  # In standard deviations.
_MIN_TUNED_PRECISION = 0.3  # A smaller precision is not tuned.
_NONLINEARITY_SCORE_RANGE = 6.0  # Excess over the null maximum that gives a score of 1.


class TermSearch:
    """Selects the terms of one column's tilt over the sweeps of the pilot chain."""

    def __init__(
        self, grid: ValueGrid, candidates: TermList, factors: np.ndarray, n_rows: int
    ) -> None:
        is_main = candidates.families == TermFamily.MAIN
        n_inputs = len(np.unique(candidates.terms[is_main, 0]))
        # Linear terms are shrunk only as their count approaches `n_rows`.
        self._main_precision = max(n_inputs**2 / n_rows, FLAT_PRECISION)
        # Without this, the tilt would overfit the single row of an outlier.
        self._outlier_precision = (
            np.abs(grid.statistics[0, grid.masses > 0.9]).max(initial=0) / _OUTLIER_STD
        ) ** 4
        self._main_precision += self._outlier_precision
        candidates.precisions[is_main] = self._main_precision
        self._grid = grid
        self._factors = factors[:MAX_PAIRED_FEATURE_COUNT]
        self._bin_intercepts = np.zeros(len(grid.masses))
        self._keeps_all_main_terms = is_main.sum() <= _MAX_MAIN_TERM_COUNT
        initial_mask = candidates.families <= (
            TermFamily.MAIN if self._keeps_all_main_terms else TermFamily.FIXED
        )
        self._selected = candidates.take(initial_mask)
        self._candidates = candidates.take(candidates.families != TermFamily.FIXED)
        self._max_new_term_count = int(
            np.clip(n_rows / _ROWS_PER_NEW_TERM, 10, _MAX_NEW_TERM_COUNT)
        )
        self._candidate_counts = np.zeros(len(TermFamily), np.intp)
        self.tilt = self._build_tilt()

    def compute_score_tests(
        self, state: ChainState, batch: TiltBatch
    ) -> tuple[TermList, np.ndarray]:
        """Return the unselected terms, with their squared score statistics."""
        grid = self._grid
        n_rows = len(batch.rows)
        probabilities = self.tilt.predict_proba(
            self.tilt.gather_inputs(state.features, batch.rows), batch
        )[:, :n_rows]
        weights = flatten_simd_blocks(batch.weights)[:n_rows]
        means = grid.statistics @ probabilities
        residuals = (flatten_simd_blocks(batch.targets)[:, :n_rows] - means) * weights
        # Average the model-based and the empirical variance, for robustness to either.
        score_variances = (
            residuals**2 + np.maximum(grid.statistics**2 @ probabilities - means**2, 0) * weights**2
        ) / 2
        feature_indices, inverse_indices = np.unique(
            self._candidates.terms[:, 0], return_inverse=True
        )
        values = state.features[feature_indices].take(batch.rows, axis=1)
        test_statistics = (values @ residuals.T) ** 2 / (values**2 @ score_variances.T + 1e-3)
        term_lists = [self._candidates]
        scores = [test_statistics[inverse_indices, self._candidates.terms[:, 2]]]
        factors = self._factors
        column_of_factor = state.basis.column_of_feature[self._factors]
        values = state.features[factors].take(batch.rows, axis=1)
        a, b = np.nonzero(np.tril(column_of_factor != column_of_factor[:, None]))
        for s in [Statistic.SCORE] if isinstance(grid, NumericGrid) else range(min(len(means), 4)):
            test_statistics = ((values * residuals[s]) @ values.T) ** 2
            test_statistics /= (values**2 * score_variances[s]) @ (values**2).T + 1e-3
            term_lists.append(TermList.from_product(factors[a], factors[b], s, TermFamily.PRODUCT))
            scores.append(test_statistics[a, b])
        candidates = TermList(*map(np.concatenate, zip(*term_lists, strict=True)))
        self._candidate_counts = np.bincount(candidates.families, minlength=len(TermFamily))
        is_new = ~np.isin(candidates.keys, self._selected.keys)
        return candidates.take(is_new), np.concatenate(scores)[is_new]

    def add_terms(self, candidates: TermList, test_statistics: np.ndarray) -> None:
        """Add the `candidates` with the largest `test_statistics`."""
        is_eligible = candidates.families == TermFamily.MAIN
        is_eligible |= test_statistics >= _compute_discovery_threshold(test_statistics)
        test_statistics = (
            test_statistics + _FAMILY_SCORE_OFFSETS[candidates.families]
        ) * is_eligible
        best_indices = np.argsort(-test_statistics)[
            : self._max_new_term_count + _MAX_NEW_TERM_COUNT * (not self._keeps_all_main_terms)
        ]
        self._selected = TermList.concatenate_unique(
            [
                self._selected,
                candidates.take(best_indices[test_statistics[best_indices] > _MIN_CANDIDATE_SCORE]),
            ]
        )
        self.tilt = self._build_tilt()

    def fit_linear_terms(self, state: ChainState, batch: TiltBatch) -> None:
        """Fit the linear terms or, above `_MAX_MAIN_TERM_COUNT`, the highest-scoring ones."""
        for _ in range(0 if self._keeps_all_main_terms else 2):
            self.fit(state, batch)
            candidates, test_statistics = self.compute_score_tests(state, batch)
            is_main = candidates.families == TermFamily.MAIN
            self.add_terms(candidates.take(is_main), test_statistics[is_main])
        self.update_priors(state, batch)

    def extend_terms(self, state: ChainState, batch: TiltBatch) -> None:
        """Add the highest-scoring unselected terms, and update the priors."""
        self.add_terms(*self.compute_score_tests(state, batch))
        self.update_priors(state, batch)

    def fit(self, state: ChainState, batch: TiltBatch) -> None:
        """Fit the coefficients."""
        self.tilt = self.tilt.fit_coefficients(
            self.tilt.gather_inputs(state.features, batch.rows), batch, 1.0
        )
        self._store_coefficients(self.tilt.coefficients)

    def update_priors(self, state: ChainState, batch: TiltBatch) -> None:
        """Fit the coefficients and their priors, and drop the terms shrunk to nearly zero."""
        self.fit(state, batch)
        if (
            self._selected.families <= TermFamily.MAIN
        ).all() and self._main_precision < _MIN_TUNED_PRECISION:
            return
        inputs = self.tilt.gather_inputs(state.features, batch.rows)
        # A normal approximation of the likelihood lets the priors change without a refit.
        information = self.tilt.compute_information(inputs, batch)
        precisions = self.tilt.precisions.copy()
        n_terms = len(self._selected.terms)
        natural_mean = (information + np.diag(precisions)) @ self.tilt.coefficients
        for _ in range(4):
            root = compute_covariance_root(information, precisions)
            means = (root @ natural_mean @ root)[:n_terms]
            variances = np.vecdot(root.T, root.T)[:n_terms]
            effective_df = np.clip(1 - precisions[:n_terms] * variances, 1e-6, 1)
            precisions[:n_terms] = self._compute_precisions(means, variances, effective_df)
        keep_mask = np.ones(len(precisions), bool)
        keep_mask[:n_terms] = effective_df > _MIN_EFFECTIVE_DF
        keep_mask[:n_terms] |= self._selected.families <= (
            TermFamily.MAIN if self._keeps_all_main_terms else TermFamily.FIXED
        )
        covariance = invert_regularized(
            information[np.ix_(keep_mask, keep_mask)], precisions[keep_mask]
        )
        self._selected = self._selected._replace(precisions=precisions[:n_terms]).take(
            keep_mask[:n_terms]
        )
        self._store_coefficients(covariance @ natural_mean[keep_mask])
        self.tilt = replace(self._build_tilt(), covariance=covariance)
        self.fit(state, batch)

    def _compute_precisions(
        self, means: np.ndarray, variances: np.ndarray, effective_df: np.ndarray
    ) -> np.ndarray:
        """Return the prior precisions after one of MacKay's evidence updates."""
        families = self._selected.families
        squares = means**2
        is_significant = (families == TermFamily.MAIN) & (
            squares > SIGNIFICANT_Z_SCORE**2 * variances
        )
        family_sizes, family_df, sums = (
            np.bincount(families, x * ~is_significant, len(TermFamily))
            for x in (1.0, effective_df, squares)
        )
        # Rejected candidates are also evidence for a small variance.
        family_df *= np.sqrt(np.maximum(self._candidate_counts / np.maximum(family_sizes, 1), 1))
        family_variances = ((sums + 0.01) / (family_df + 0.5))[families]
        precisions = (_PRIOR_DF + effective_df) / (_PRIOR_DF * family_variances + squares)
        precisions = np.where(
            families == TermFamily.MAIN, np.minimum(precisions, self._main_precision), precisions
        )
        is_outlier_sensitive = (families > TermFamily.MAIN) & (
            self._selected.terms[:, 2] == Statistic.VALUE
        )
        precisions = np.maximum(precisions, self._outlier_precision * is_outlier_sensitive)
        return np.where(
            (families == TermFamily.FIXED) | is_significant,
            FLAT_PRECISION,
            np.maximum(precisions, FLAT_PRECISION),
        )

    def _store_coefficients(self, coefficients: np.ndarray) -> None:
        n_terms = len(self._selected.terms)
        self._bin_intercepts = coefficients[n_terms:]
        self._selected = self._selected._replace(coefficients=coefficients[:n_terms])

    def _build_tilt(self) -> ExponentialTilt:
        terms, _, precisions, coefficients = self._selected
        return ExponentialTilt.from_terms(
            self._grid, terms, precisions, np.append(coefficients, self._bin_intercepts)
        )


def _compute_discovery_threshold(test_statistics: np.ndarray) -> float:
    """Return the least of `test_statistics` that Benjamini and Hochberg's procedure accepts.

    The best few of thousands of candidates are otherwise noise, which costs time and precision.
    """
    count = len(test_statistics)
    largest = -np.sort(-test_statistics)[:_MAX_NEW_TERM_COUNT]
    rate = _MAX_FALSE_DISCOVERY_RATE + _FREE_CANDIDATE_COUNT / max(count, 1)
    p_values = np.minimum(rate * np.arange(1, len(largest) + 1) / max(count, 1), 1)
    return largest[largest >= ndtri(p_values / 2) ** 2].min(initial=np.inf)


def compute_nonlinearity_score(test_results: list[tuple[TermList, np.ndarray]]) -> float:
    """Return the evidence in `test_results` against linear conditionals, in [0, 1]."""
    nonlinear_statistics = [
        statistics[terms.families > TermFamily.MAIN] for terms, statistics in test_results
    ]
    statistics = np.concatenate([[0.0], *nonlinear_statistics])
    excess = statistics.max() - 2 * np.log(len(statistics))
    return float(np.clip(excess / _NONLINEARITY_SCORE_RANGE, 0, 1))
