"""Family scores in a network with numeric nodes, and fast estimates for neighbouring families."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from skmbm.models.parzen.family_score import FamilyFit, FamilyScorer
from skmbm.models.parzen.screen import InputScreen
from skmbm.network.interactions import Triple
from skmbm.network.parzen.categorical import CategoricalScores
from skmbm.numerics.statistics import compute_effective_sample_size

_MAX_ROWS = 500  # Kernel count during the search.
_N_CANDIDATE_PARENTS = 2  # New parents per family for which a full fit is run.
_TABLE_BONUS = 0.3  # In parent penalties. Breaks direction ties in favour of a table.
_PENALTY_REFERENCE_NODE_COUNT = 10  # With more nodes, more pairs fit by chance: the penalty grows.


class ParzenScores:
    """The `FamilyScores` of Parzen nodes: the parents' gain in nats, minus their penalty.

    Parameters
    ----------
    scorer : FamilyScorer
    observed_mask : ndarray of shape (n_rows, n_nodes)
        The rows on which each node is scored.
    permitted : ndarray of shape (n_nodes, n_nodes)
    triples : sequence of three nodes
        Possible interactions, which the additive estimates cannot detect.
    categorical_scores : CategoricalScores
    """

    def __init__(
        self,
        scorer: FamilyScorer,
        observed_mask: np.ndarray,
        permitted: np.ndarray,
        triples: Sequence[Triple],
        categorical_scores: CategoricalScores,
    ) -> None:
        self._scorer = scorer
        self._screen = InputScreen(scorer)
        self._permitted = permitted
        self._row_indices = [np.flatnonzero(node_mask)[:_MAX_ROWS] for node_mask in observed_mask.T]
        self._effective_sizes = [
            max(compute_effective_sample_size(scorer.weights[rows]), 3.0)
            for rows in self._row_indices
        ]
        # All gains are scaled to the same row count, so that edge directions are comparable.
        self._n_rows = max(self._effective_sizes)
        self._parent_penalty = np.log(
            self._n_rows * max(len(permitted) / _PENALTY_REFERENCE_NODE_COUNT, 1)
        )
        self._categorical_scores = categorical_scores
        self._pairs = [
            [{*t} - {node} for t in triples if node in t] for node in range(len(permitted))
        ]
        self._fit_cache: dict[tuple[int, frozenset[int]], FamilyFit] = {}

    def __call__(self, node: int, parents: list[int]) -> tuple[float, np.ndarray]:
        """Return the family's score, and an estimate of its score with each node toggled."""
        if len(self._row_indices[node]) < 3 or not self._permitted[node].any():
            return 0.0, np.full(len(self._row_indices), -np.inf)
        gains = self._estimate_toggle_gains(node, parents)
        return self._combine_with_table_scores(node, parents, self._compute_parzen_score, gains)

    def score_additive(self, node: int, parents: list[int]) -> tuple[float, np.ndarray]:
        """Return the same scores as `__call__` from a much cheaper additive model."""
        if len(self._row_indices[node]) < 3 or not self._permitted[node].any():
            return 0.0, np.full(len(self._row_indices), -np.inf)
        scores = self._compute_screen_scores(node, parents, mean_only=True)

        def score_family(node: int, parent_subset: list[int]) -> float:
            return (
                scores
                if parent_subset == parents
                else self._compute_screen_scores(node, parent_subset, True)
            )[node]

        return self._combine_with_table_scores(node, parents, score_family, scores - scores[node])

    def _combine_with_table_scores(
        self,
        node: int,
        parents: list[int],
        score_continuous: Callable[[int, list[int]], float],
        gains: np.ndarray,
    ) -> tuple[float, np.ndarray]:
        """Return a family's score and toggled scores, using table scores where they apply."""
        categorical_scores = self._categorical_scores
        categorical_parents = [
            parent for parent in parents if parent in self._categorical_scores.nodes
        ]
        if categorical_scores.has_table([*parents, node]):
            score = self._n_rows * categorical_scores.compute_gain(node, parents)
            gains[categorical_scores.nodes] = (
                self._n_rows * categorical_scores.compute_toggle_gains(node, parents)
            )
            return score, score + gains
        score = score_continuous(node, parents)
        if categorical_scores.has_table([*categorical_parents, node]):
            # If the kernel subsample overestimates the categorical parents' gain, do not attribute
            # the excess to a numeric parent.
            score += min(
                self._n_rows * categorical_scores.compute_gain(node, categorical_parents)
                - score_continuous(node, categorical_parents),
                0,
            )
            score -= _TABLE_BONUS * self._parent_penalty
        return score, score + gains

    @cached_property
    def _linear_screen(self) -> InputScreen:
        """The linear screen for categorical nodes; a nonlinear gain could exceed the entropy."""
        return InputScreen(self._scorer, nonlinear=False)

    def _compute_screen_scores(self, node: int, parents: list[int], mean_only: bool) -> np.ndarray:
        n_parents = np.full(len(self._row_indices), len(parents) + 1)
        n_parents[parents] = len(parents) - 1
        n_parents[node] = len(parents)
        screen = self._linear_screen if mean_only and self._scorer.n_labels[node] else self._screen
        information = screen.estimate_information(node, parents, mean_only)
        return self._n_rows * information - self._parent_penalty * n_parents

    def _estimate_toggle_gains(self, node: int, parents: list[int]) -> np.ndarray:
        """Assign positive gains to the best additions, the weakest parent's removal, and pairs."""
        scores = self._compute_screen_scores(node, parents, mean_only=False)
        gains = np.where(self._permitted[node], scores - scores[node], -np.inf)
        gains[parents] = -np.inf
        excluded_nodes = np.argsort(-gains, kind="stable")[_N_CANDIDATE_PARENTS:]
        gains[excluded_nodes] = np.minimum(gains[excluded_nodes], 0)
        if parents:
            gains[parents[scores[parents].argmax()]] = self._parent_penalty
        for pair in self._pairs[node]:
            if len(absent_members := list(pair.difference(parents))) == 1:
                gains[absent_members] = np.maximum(gains[absent_members], self._parent_penalty)
        return gains

    def _compute_parzen_score(self, node: int, parents: list[int]) -> float:
        gain = self._fit_family(node, parents).score - self._fit_family(node, []).score
        # A rarely observed node has a noisier gain, so its penalty is larger.
        return self._n_rows * (
            gain - self._parent_penalty * len(parents) / self._effective_sizes[node]
        )

    def _fit_family(self, node: int, parents: list[int]) -> FamilyFit:
        parent_set = frozenset(parents)
        if (node, parent_set) not in self._fit_cache:
            subset_fits = (self._fit_cache.get((node, parent_set - {parent})) for parent in parents)
            warm_start = max(filter(None, subset_fits), key=lambda fit: fit.score, default=None)
            if any(pair <= parent_set for pair in self._pairs[node]):
                warm_start = None  # Fitted singly, each of the pair has a huge bandwidth.
            rows = self._row_indices[node]
            fit = self._scorer.fit(node, tuple(parents), rows, len(rows), warm_start, trend=False)
            self._fit_cache[node, parent_set] = fit
        return self._fit_cache[node, parent_set]
