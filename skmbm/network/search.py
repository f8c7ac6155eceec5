"""Structure search over node orders.

An order represents the graph in which each node's parents are chosen by hill climbing among
its predecessors. Moving one node to its best index can reverse many edges at once, which
escapes local optima of single-edge moves. Random perturbations, accepted unless they lower
the score, escape the remaining ones. Node sets are bitsets stored in Python integers.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import permutations
from operator import or_
from typing import NamedTuple

import numpy as np
from tqdm.auto import trange

from skmbm.evidence.ancestors import sort_topologically
from skmbm.network.graph import GraphConstraints, Parents
from skmbm.network.interactions import Triple

# Maps a node and its parents to the family's score, and its score with each node toggled.
FamilyScores = Callable[[int, list[int]], tuple[float, np.ndarray]]

_SCORE_TOLERANCE = 1e-6
DEFAULT_MAX_SCORE_DROP = 30.0  # In nats; enough for a few thousand complete rows.


class _ScoredFamily(NamedTuple):
    parents: int
    score: float
    moves: list[int]  # The toggles that raise the score, best first, then any pairs to try.
    move_mask: int  # The union of `moves`.


class OrderSearch:
    """Order-based search that stores the best graph so far and caches all family scores.

    Parameters
    ----------
    scores : FamilyScores
        In nats.
    constraints : GraphConstraints
    initial_parents : Parents
    rng : Generator
    triples : sequence of three nodes
        Any two nodes of a triple are also evaluated together as parents of the third.
    max_score_drop : float
        A node's move through the order stops once the score has dropped by this much, since
        it rarely recovers.
    order : sequence of int, optional
        The initial order, which must be a topological order of `initial_parents`.
    """

    def __init__(
        self,
        scores: FamilyScores,
        constraints: GraphConstraints,
        initial_parents: Parents,
        rng: np.random.Generator,
        triples: Sequence[Triple] = (),
        max_score_drop: float = DEFAULT_MAX_SCORE_DROP,
        order: Sequence[int] | None = None,
    ) -> None:
        self._scores = scores
        self._constraints = constraints
        self._rng = rng
        self._required = [_to_bitset(np.flatnonzero(row).tolist()) for row in constraints.required]
        self._free_edge_mask = constraints.permitted & ~constraints.required
        self._max_score_drop = max_score_drop
        self._pairs: list[list[tuple[int, int]]] = [[] for _ in initial_parents]
        for triple in triples:
            for child, first, second in permutations(triple):
                if first < second and self._free_edge_mask[child, [first, second]].all():
                    self._pairs[child].append((_to_bitset((first, second)), first))
        self._family_cache: dict[tuple[int, int], _ScoredFamily] = {}
        self._node_bits = [1 << node for node in range(len(initial_parents))]
        self._order = sort_topologically(initial_parents) if order is None else list(order)
        self._families = [
            self._optimize_parents(node, _to_bitset(node_parents), self._get_predecessors(node))
            for node, node_parents in enumerate(initial_parents)
        ]

    @property
    def parents(self) -> Parents:
        """The graph."""
        return tuple(tuple(_from_bitset(family.parents)) for family in self._families)

    @property
    def order(self) -> list[int]:
        """The nodes in topological order."""
        return self._order.copy()

    @property
    def score(self) -> float:
        """The graph's score."""
        return sum(family.score for family in self._families)

    def optimize_graph(self, n_perturbations: int, verbose: int = 0) -> Parents:
        """Find a local optimum, then try `n_perturbations` random perturbations to improve it."""
        all_nodes = (1 << len(self._order)) - 1
        for iteration in trange(1 + n_perturbations, desc="Searching", disable=not verbose):
            best_score = self.score
            order = self._order.copy()
            families = self._families.copy()
            self._optimize_order(self._perturb_order() if iteration else all_nodes)
            # Ties are accepted: equivalent graphs have different neighbours.
            if self.score < best_score - _SCORE_TOLERANCE:
                self._order = order
                self._families = families
        if n_perturbations:
            self._optimize_order(all_nodes)
        return self.parents

    def _perturb_order(self) -> int:
        """Move a random node and its neighbours to random indices; return the affected nodes."""
        center = int(self._rng.integers(len(self._order)))
        group = self._families[center].parents | 1 << center
        group |= _to_bitset(
            [n for n, family in enumerate(self._families) if family.parents >> center & 1]
        )
        affected = 0
        for node in self._rng.permutation(_from_bitset(group)).tolist():
            affected |= self._move_node(node, int(self._rng.integers(len(self._order))))
        return affected

    def _optimize_order(self, pending: int) -> None:
        """Move the `pending` nodes, and those that their moves affect, until no move improves."""
        while pending:
            for node in self._rng.permutation(_from_bitset(pending)).tolist():
                pending = (pending | self._move_node(node)) & ~(1 << node)

    def _move_node(self, node: int, target_index: int | None = None) -> int:
        """Move `node` to `target_index`, or to its best index; return the affected nodes."""
        order = self._order
        families = self._families
        original_index = best_index = order.index(node)
        best_gain = _SCORE_TOLERANCE
        changes = {}
        original_predecessors = self._get_predecessors(node)
        for step in (-1, 1):
            last_index = (len(order) - 1) * (step > 0) if target_index is None else target_index
            predecessors = original_predecessors
            node_family = families[node]
            gain = 0.0
            updated_families = {}
            for index in range(original_index + step, last_index + step, step):
                other = order[index]
                first, second = (other, node) if step < 0 else (node, other)
                if self._required[second] >> first & 1:
                    break
                predecessors ^= 1 << other
                other_family = families[other]
                if (node_family.parents if step < 0 else node_family.move_mask) >> other & 1:
                    gain -= node_family.score
                    node_family = updated_families[node] = self._update_parents(
                        node, node_family, predecessors
                    )
                    gain += node_family.score
                if (other_family.move_mask if step < 0 else other_family.parents) >> node & 1:
                    allowed = predecessors | 1 << node if step < 0 else predecessors & ~(1 << other)
                    updated_families[other] = self._update_parents(other, other_family, allowed)
                    gain += updated_families[other].score - other_family.score
                if target_index is not None or gain > best_gain:
                    best_gain = gain + _SCORE_TOLERANCE
                    best_index = index
                    changes = updated_families.copy()
                elif gain < -self._max_score_drop:
                    break
        order.insert(best_index, order.pop(original_index))
        affected = 0
        for changed_node, family in changes.items():
            affected |= 1 << changed_node | family.parents | families[changed_node].parents
            families[changed_node] = family
        return affected

    def _get_predecessors(self, node: int) -> int:
        return sum(map(self._node_bits.__getitem__, self._order[: self._order.index(node)]))

    def _update_parents(self, node: int, family: _ScoredFamily, allowed: int) -> _ScoredFamily:
        return self._optimize_parents(node, family.parents & allowed, allowed)

    def _optimize_parents(self, node: int, parents: int, allowed: int) -> _ScoredFamily:
        """Greedily add or remove `allowed` parents of `node` until the score stops improving."""
        family = self._score_family(node, parents)
        while family.move_mask & allowed:
            for move in family.moves:
                if move & allowed == move and self._is_move_eligible(node, family.parents, move):
                    candidate = self._score_family(node, family.parents ^ move)
                    if candidate.score > family.score:  # A toggle's score may be only an estimate.
                        family = candidate
                        break
            else:
                break
        return family

    def _is_move_eligible(self, node: int, parents: int, move: int) -> bool:
        """Return whether `move` is one toggle, or a pair whose second improves after its first."""
        second = move & (move - 1)
        return not second or second in self._score_family(node, parents ^ move ^ second).moves

    def _score_family(self, node: int, parents: int) -> _ScoredFamily:
        if (node, parents) not in self._family_cache:
            members = _from_bitset(parents)
            free_mask = self._free_edge_mask[node]
            if len(members) >= self._constraints.max_parents[node]:
                free_mask = free_mask & np.isin(np.arange(len(free_mask)), members)
            score, toggled = self._scores(node, members)
            (improving_nodes,) = (free_mask & (toggled > score + _SCORE_TOLERANCE)).nonzero()
            moves = [
                1 << other
                for other in improving_nodes[toggled[improving_nodes].argsort()[::-1]].tolist()
            ]
            for pair, first in self._pairs[node]:
                if not pair & parents and free_mask[first] and toggled[first] > -np.inf:
                    moves.append(pair)
            move_mask = reduce(or_, moves, 0)
            self._family_cache[node, parents] = _ScoredFamily(
                parents, float(score), moves, move_mask
            )
        return self._family_cache[node, parents]


def _to_bitset(nodes: list[int] | tuple[int, ...]) -> int:
    return sum(1 << node for node in nodes)


def _from_bitset(bits: int) -> list[int]:
    members = []
    while bits:
        members.append((bits & -bits).bit_length() - 1)
        bits &= bits - 1
    return members
