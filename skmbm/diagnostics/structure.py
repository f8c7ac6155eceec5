"""Markov network learning from the leave-one-out likelihood of Parzen conditionals.

The gain of column i's conditional from input j, and that of j's from i, both estimate
the two columns' mutual information given their other neighbours. The search starts
from a superset of candidate edges and prunes those whose gain is too small.
"""

from collections.abc import Iterable

import numpy as np
from scipy import stats

from skmbm._runtime.parallel import Workers
from skmbm._runtime.random import generate_seeds
from skmbm.models.blanket.model import BlanketModel
from skmbm.models.parzen.family_score import FamilyFit, FamilyScorer
from skmbm.models.parzen.screen import InputScreen
from skmbm.numerics.linear import invert_regularized
from skmbm.table.duplicates import find_float_duplicate_groups

_MAX_ROW_COUNT = 2000
_MAX_QUERY_COUNT = 1000
_MIN_ROW_COUNT = 150  # A comparison includes rows with imputed inputs only to reach this count.
_MAX_SCREENED_COUNT = 24
_MAX_CANDIDATE_COUNT = 8
_MAX_CANDIDATE_BANDWIDTH = 1.5
_MIN_INFORMATION = 0.01  # In nats per row.

InputIndices = tuple[int, ...]
Arc = tuple[int, int]  # a column and one of its inputs


class RelevanceScorer:
    """Scores the relevance of inputs to a column by comparing family scores.

    Parameters
    ----------
    scorer : FamilyScorer
    missing_mask : ndarray of shape (rows, columns)
        The cells of the rows of `scorer` that were imputed.
    """

    def __init__(self, scorer: FamilyScorer, missing_mask: np.ndarray) -> None:
        self._scorer = scorer
        self._screen = InputScreen(scorer)
        self._missing_mask = missing_mask
        self._partial_correlations = _compute_partial_correlations(scorer.inputs)
        self.n_columns = missing_mask.shape[1]

    def select_candidates(self, task: tuple[int, np.ndarray]) -> set[int]:
        """Return the permitted inputs with a small bandwidth or a clear partial correlation."""
        column, permitted_inputs = task
        partial_correlations = np.abs(self._partial_correlations[column])
        row_indices = np.flatnonzero(~self._missing_mask[:, column])
        if len(permitted_inputs) > _MAX_SCREENED_COUNT:
            screening_scores = np.array(
                [self._screen.estimate_information(column, []), partial_correlations]
            )[:, permitted_inputs]
            ranks = stats.rankdata(screening_scores, axis=1).max(axis=0)
            permitted_inputs = permitted_inputs[
                np.argsort(-ranks, kind="stable")[:_MAX_SCREENED_COUNT]
            ]
        fit = self._scorer.fit(
            column, tuple(permitted_inputs), row_indices, _MAX_QUERY_COUNT, trend=False
        )
        z_scores = partial_correlations[permitted_inputs] * np.sqrt(len(row_indices))
        candidate_scores = np.maximum(
            _MAX_CANDIDATE_BANDWIDTH / fit.bandwidths[:-1], z_scores / 3.5
        )
        best = np.argsort(-candidate_scores, kind="stable")[
            : min(_MAX_CANDIDATE_COUNT, 2 + len(row_indices) // 60)
        ]
        return set(permitted_inputs[best[candidate_scores[best] > 1]].tolist())

    def compute_gains(
        self, task: tuple[int, InputIndices, InputIndices]
    ) -> dict[int, tuple[float, float]]:
        """Return each tested input's log-likelihood gain per row, and the null gain.

        `task` is a column, its inputs, and the subset of those inputs to test.
        """
        column, inputs, tested_inputs = task
        imputed_counts = self._missing_mask[:, inputs].sum(axis=1)
        gains = {}
        fits: dict[bytes, FamilyFit] = {}
        for dropped_input in tested_inputs:
            row_indices = np.flatnonzero(
                ~self._missing_mask[:, column] & ~self._missing_mask[:, dropped_input]
            )
            row_indices = row_indices[np.argsort(imputed_counts[row_indices], kind="stable")]
            row_indices = np.sort(
                row_indices[: max(np.sum(imputed_counts[row_indices] == 0), _MIN_ROW_COUNT)]
            )
            if row_indices.tobytes() not in fits:
                fits[row_indices.tobytes()] = self._scorer.fit(
                    column, inputs, row_indices, _MAX_QUERY_COUNT
                )
            full_fit = fits[row_indices.tobytes()]
            remaining_inputs = tuple(j for j in inputs if j != dropped_input)
            gain = (
                full_fit.score
                - self._scorer.fit(
                    column, remaining_inputs, row_indices, _MAX_QUERY_COUNT, full_fit
                ).score
            )
            null_gain = self._compute_null_gain(len(inputs), len(row_indices))
            # The warm start may have led to a poor local optimum.
            if null_gain < gain < 5 * null_gain:
                cold_start_fit = self._scorer.fit(
                    column, remaining_inputs, row_indices, _MAX_QUERY_COUNT
                )
                gain = min(gain, full_fit.score - cold_start_fit.score)
            gains[dropped_input] = gain, null_gain
        return gains

    def _compute_null_gain(self, n_inputs: int, n_rows: int) -> float:
        """Return the null gain, allowing for multiple comparisons and bandwidth overfitting."""
        n_rows = int(np.clip(n_rows, 1, _MAX_QUERY_COUNT))
        return (3 + 1.5 * np.log(self.n_columns)) * (1 + 10 * n_inputs**2 / n_rows) / n_rows


def learn_blankets(model: BlanketModel, workers: Workers) -> list[dict[int, float]]:
    """Return each column's relevant inputs, with their information in nats, strongest first."""
    seed = model.config.seed
    column_indices = np.arange(model.X_train.shape[1])
    row_indices = np.random.default_rng(seed).permutation(len(model.X_train))[:_MAX_ROW_COUNT]
    table = model.X_train[row_indices]
    imputed_table = model.joint.sample_completions(
        table, generate_seeds(len(table), seed)[:, None]
    )[:, 0]
    scorer = FamilyScorer(
        imputed_table,
        model.layout.n_labels,
        find_float_duplicate_groups(table),
        model.weights[row_indices],
        seed,
    )
    relevance_scorer = RelevanceScorer(scorer, np.isnan(table))

    tasks = [(j, np.delete(column_indices, j)) for j in column_indices.tolist()]
    candidate_sets = workers.map(relevance_scorer.select_candidates, tasks, "candidates")
    edges = {(min(i, j), max(i, j)) for i, inputs in enumerate(candidate_sets) for j in inputs}
    blankets = _prune_links(relevance_scorer, [((i, j), (j, i)) for i, j in sorted(edges)], workers)
    for column, _, permitted_inputs in model.config.column_configs:
        # A permitted input may be a proxy for a forbidden one.
        if len(permitted_inputs) < len(column_indices) - 1:
            inputs = relevance_scorer.select_candidates((column, permitted_inputs))
            arcs: list[tuple[Arc, ...]] = [((column, j),) for j in sorted(inputs)]
            blankets[column] = _prune_links(relevance_scorer, arcs, workers)[column]
    return [dict(sorted(blanket.items(), key=lambda item: -item[1])) for blanket in blankets]


def _prune_links(
    relevance_scorer: RelevanceScorer, links: list[tuple[Arc, ...]], workers: Workers
) -> list[dict[int, float]]:
    """Remove weak `links` until none remains; the arcs of one link are scored together."""
    strengths: dict[tuple[Arc, ...], float] = dict.fromkeys(links, 0.0)
    margins = {}
    pending_links = links
    n_columns = relevance_scorer.n_columns
    while pending_links:
        inputs = _group_inputs_by_column(strengths, n_columns)
        tested_inputs = _group_inputs_by_column(pending_links, n_columns)
        tasks = list(zip(range(n_columns), inputs, tested_inputs, strict=True))
        gains = workers.map(relevance_scorer.compute_gains, tasks, "edges")
        for link in pending_links:
            strengths[link], null_gain = np.mean([gains[column][j] for column, j in link], axis=0)
            margins[link] = strengths[link] - max(null_gain, _MIN_INFORMATION)
        # Two redundant inputs both score low, so a column loses only one per iteration and its
        # other weak links are retested. A strong link stays strong when others are removed.
        for link in _select_disjoint_weak_links({link: margins[link] for link in pending_links}):
            del strengths[link], margins[link]
        pending_links = _select_disjoint_weak_links(margins)
    blankets: list[dict[int, float]] = [{} for _ in range(n_columns)]
    for link, strength in strengths.items():
        for column, j in link:
            blankets[column][j] = float(strength)
    return blankets


def _group_inputs_by_column(links: Iterable[tuple[Arc, ...]], n_columns: int) -> list[InputIndices]:
    inputs: list[list[int]] = [[] for _ in range(n_columns)]
    for column, j in sorted(arc for link in links for arc in link):
        inputs[column].append(j)
    return list(map(tuple, inputs))


def _select_disjoint_weak_links(margins: dict[tuple[Arc, ...], float]) -> list[tuple[Arc, ...]]:
    """Return links with negative `margins`, weakest first, at most one per column."""
    selected_links = []
    used_columns = set[int]()
    for link in sorted(margins, key=margins.__getitem__):
        columns = {column for column, _ in link}
        if margins[link] < 0 and not columns & used_columns:
            selected_links.append(link)
            used_columns |= columns
    return selected_links


def _compute_partial_correlations(table: np.ndarray) -> np.ndarray:
    standardized = (table - table.mean(axis=0)) / (table.std(axis=0) + 1e-9)
    precision = invert_regularized(standardized.T @ standardized, table.shape[1])
    return -precision / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))
