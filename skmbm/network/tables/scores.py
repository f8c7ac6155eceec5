"""BDeu and BIC of a family and of all its neighbours, in one pass over weighted complete rows.

Both scores are a sum of one term per table cell, minus one per table row, minus a penalty
per parameter. The term of a count n is lgamma(n + alpha) - lgamma(alpha) in BDeu, and
n log n in BIC. Counts are integer multiples of a weight unit, so the terms of small counts
come from a lookup table.
"""

import math
from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import allocating_kernel

MAX_SEARCH_CELLS = 2**20  # The search proposes no larger table.
_LOOKUP_SIZE = 256
_MEAN_QUANTIZED_WEIGHT = 256  # Fractional weights are scaled to this mean, then rounded.
_MIN_STIRLING_ARGUMENT = 24.0  # Above this, Stirling's series is within 1e-10 of lgamma.
_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2

# Each row's weight, its first entry, the entries' slots, and each slot's total. Numba infers the
# type of a plain tuple much faster than that of a named tuple.
_SparseRows = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
_SortedRows = tuple[np.ndarray, np.ndarray, np.int64]


class StructureCriterion(NamedTuple):
    """BDeu with equivalent sample size `prior`, or the log likelihood if `prior` is zero.

    Each free parameter adds a cost of `penalty`, and each edge `edge_cost`. No parent is
    added that would give a table more than `max_parent_configurations` rows.
    """

    prior: float
    penalty: float
    edge_cost: float = 0.0
    max_parent_configurations: float = math.inf

    @classmethod
    def from_name(cls, name: str, prior: float, n_rows: float, n_nodes: int) -> StructureCriterion:
        """Return the criterion "bdeu" or "bic", with an edge prior of about one parent per node."""
        terms = (prior, 0.0) if name == "bdeu" else (0.0, math.log(max(n_rows, 1)) / 2)
        # BDeu rewards parents that merely identify rows, so the table size is limited by `n_rows`.
        return cls(*terms, math.log(max(n_nodes - 1, 2) / 2), n_rows / 2)


class TableScores:
    """The `FamilyScores` for complete rows with weights ``weights / weight_divisor``.

    Every state of every node has a slot. The first slots are the nodes' modal states. A row
    lists only its other slots, since a modal state's count follows by subtraction.
    """

    def __init__(
        self,
        codes: np.ndarray,
        weights: np.ndarray,
        weight_divisor: float,
        n_states: np.ndarray,
        criterion: StructureCriterion,
    ) -> None:
        if (weights != np.rint(weights)).any():
            scale_factor = _MEAN_QUANTIZED_WEIGHT / weights.mean()
            weights = np.rint(weights * scale_factor)
            weight_divisor = weight_divisor * scale_factor
        self._n_states = n_states.astype(np.int64)
        self._criterion = criterion
        self._weight_unit = 1 / weight_divisor
        self._distinct_state_counts, size_classes = np.unique(n_states, return_inverse=True)
        self._term_cache: dict[int, np.ndarray] = {}
        totals = [np.bincount(c, weights, size) for c, size in zip(codes.T, n_states, strict=True)]
        modal_states = np.array([total.argmax() for total in totals], codes.dtype)
        offsets = n_states.cumsum() - n_states
        node_of_state = np.arange(len(n_states)).repeat(n_states)
        states = np.r_[
            offsets + modal_states, np.delete(np.arange(len(node_of_state)), offsets + modal_states)
        ]
        self._slots = np.array(
            [node_of_state[states], size_classes[node_of_state[states]]], np.uint32
        )

        lengths = np.count_nonzero(codes != modal_states, axis=1)
        # Sorting the rows by length improves branch prediction in the inner loop.
        order = np.argsort(lengths.astype(np.uint16), kind="stable")
        codes = codes[order]
        self._columns = np.array(codes.T, np.uint16, order="C")
        self._rows: _SparseRows = (
            weights[order].astype(np.int64),
            np.concatenate([[0], np.cumsum(lengths[order])]).astype(np.uint64),
            states.argsort().astype(np.uint32)[(codes + offsets)[codes != modal_states]],
            np.concatenate(totals).astype(np.int64)[states],
        )

    def __call__(self, node: int, parents: list[int]) -> tuple[float, np.ndarray]:
        """Return the family's score, and its score with each node toggled in `parents`."""
        family = np.array([*parents, node], np.int64)
        n_configurations = math.prod(self._n_states.item(parent) for parent in parents)
        terms = (
            self._get_extended_terms(n_configurations * self._n_states.item(node)),
            self._get_extended_terms(n_configurations),
        )
        scores = _score_neighbours(
            family, self._n_states, self._slots, self._columns, self._rows, *terms,
            *map(float, self._criterion), self._weight_unit,
        )  # fmt: skip
        return scores[node], scores

    def _get_extended_terms(self, n_cells: int) -> np.ndarray:
        """Return the terms for a table of `n_cells` extended by each distinct state count."""
        if n_cells not in self._term_cache:
            alphas = self._criterion.prior / (n_cells * self._distinct_state_counts)
            self._term_cache[n_cells] = _tabulate_terms(alphas, self._weight_unit)
        return self._term_cache[n_cells]


@allocating_kernel
def _score_neighbours(
    family: np.ndarray,
    n_states: np.ndarray,
    slots: np.ndarray,
    columns: np.ndarray,
    rows: _SparseRows,
    cell_terms: np.ndarray,
    row_terms: np.ndarray,
    prior: float,
    penalty: float,
    edge_cost: float,
    max_parent_configurations: float,
    weight_unit: float,
) -> np.ndarray:
    """Score `family` with each other node toggled; the child's entry is the unchanged score."""
    n_child_states = n_states[family[-1]]
    n_cells = 1
    for member in family:
        n_cells *= n_states[member]
    n_configurations = n_cells // n_child_states
    edge_penalty = edge_cost * (len(family) - 1)
    sorted_rows = _sort_rows(columns, family, n_states, n_cells)
    counts = np.zeros(n_cells)
    scores = np.zeros(len(n_states))
    _add_extended_terms(
        scores, counts, n_child_states, sorted_rows, slots, rows, cell_terms, row_terms, weight_unit
    )
    for node in range(len(scores)):
        n_extended_configurations = n_configurations * n_states[node]
        scores[node] -= (
            penalty * n_extended_configurations * (n_child_states - 1) + edge_penalty + edge_cost
        )
        if (
            n_extended_configurations > max_parent_configurations
            or n_extended_configurations * n_child_states > MAX_SEARCH_CELLS
        ):
            scores[node] = -np.inf
    stride = n_cells
    for parent in family[:-1]:
        stride //= n_states[parent]
        marginal_counts = _sum_axis(counts, stride, n_states[parent])
        scores[parent] = (
            _score_table(marginal_counts, n_child_states, prior, penalty) - edge_penalty + edge_cost
        )
    scores[family[-1]] = _score_table(counts, n_child_states, prior, penalty) - edge_penalty
    return scores


@allocating_kernel
def _sort_rows(
    columns: np.ndarray, family: np.ndarray, n_states: np.ndarray, n_cells: int
) -> _SortedRows:
    """Return the row indices sorted by cell, each cell's start, and the omitted cell.

    The omitted cell is that of the first row. It usually has the most rows, since that row
    has the most modal states.
    """
    n_rows = columns.shape[1]
    cells = np.zeros(n_rows, np.uint32)
    starts = np.zeros(n_cells + 2, np.uint32)
    for member in family:
        column = columns[member]
        size = np.uint32(n_states[member])
        for row in range(n_rows):
            cells[row] = cells[row] * size + column[row]
    retained_rows = np.empty(n_rows, np.uint32)
    n_retained = np.uint64(0)
    omitted_cell = cells[0]
    for row in range(n_rows):
        retained_rows[n_retained] = row
        n_retained += np.uint64(cells[row] != omitted_cell)
    cursors = starts[2:]
    order = np.empty(n_retained, np.uint32)
    for row in retained_rows[:n_retained]:
        cursors[cells[row]] += 1
    for cell in range(n_cells):
        starts[cell + 2] += starts[cell + 1]
    cursors = starts[1:]
    for row in retained_rows[:n_retained]:
        order[cursors[cells[row]]] = row
        cursors[cells[row]] += 1
    return order, starts, np.int64(omitted_cell)


@allocating_kernel
def _add_extended_terms(
    scores: np.ndarray,
    counts: np.ndarray,
    n_child_states: int,
    sorted_rows: _SortedRows,
    slots: np.ndarray,
    rows: _SparseRows,
    cell_terms: np.ndarray,
    row_terms: np.ndarray,
    weight_unit: float,
) -> None:
    """Fill `counts`, and add to each node's score the terms of the table with it as a parent.

    The omitted cell is processed last, and its counts are obtained by subtraction.
    """
    order, starts, omitted_cell = sorted_rows
    n_slots = slots.shape[1]
    n_configurations = len(counts) // n_child_states
    cell_counts = np.zeros(n_slots, np.int64)
    row_counts = np.zeros(n_slots, np.int64)
    remaining_counts = rows[3].copy()
    slot_scores = np.zeros(n_slots)
    for iteration in range(n_configurations):
        first_cell = (
            (omitted_cell // n_child_states + 1 + iteration) % n_configurations * n_child_states
        )
        if (
            starts[first_cell] == starts[first_cell + n_child_states]
            and iteration < n_configurations - 1
        ):
            continue
        for step in range(n_child_states):
            cell = first_cell + (omitted_cell + 1 + step) % n_child_states
            if cell == omitted_cell:
                cell_counts, remaining_counts = remaining_counts, cell_counts
            elif starts[cell] == starts[cell + 1]:
                continue
            else:
                _count_slots(
                    cell_counts, order[starts[cell] : starts[cell + 1]], slots, rows, len(scores)
                )
            _add_terms(slot_scores, cell_counts, slots, cell_terms, weight_unit, 1.0)
            total = 0
            for slot in range(n_slots):
                total += cell_counts[slot]
                row_counts[slot] += cell_counts[slot]
                remaining_counts[slot] -= cell_counts[slot]
                cell_counts[slot] = 0
            counts[cell] = total // len(scores) * weight_unit
        _add_terms(slot_scores, row_counts, slots, row_terms, weight_unit, -1.0)
        row_counts.fill(0)
    for slot in range(n_slots):
        scores[slots[0, slot]] += slot_scores[slot]


@allocating_kernel
def _count_slots(
    counts: np.ndarray, row_indices: np.ndarray, slots: np.ndarray, rows: _SparseRows, n_nodes: int
) -> None:
    weights, row_starts, entries, _ = rows
    total = 0
    for row in row_indices:
        weight = int(weights[row])
        total += weight
        for entry in range(row_starts[row], row_starts[row + np.uint32(1)]):
            counts[entries[entry]] += weight
    for node in range(n_nodes):
        counts[node] = total
    for slot in range(np.uint64(n_nodes), np.uint64(len(counts))):
        counts[slots[0, slot]] -= counts[slot]


@allocating_kernel
def _add_terms(
    sums: np.ndarray,
    counts: np.ndarray,
    slots: np.ndarray,
    terms: np.ndarray,
    weight_unit: float,
    sign: float,
) -> None:
    for slot in range(len(counts)):
        count = np.uint64(counts[slot])
        size_class = slots[1, slot]
        if count < _LOOKUP_SIZE:
            sums[slot] += sign * terms[size_class, count]
        else:
            alpha = terms[size_class, _LOOKUP_SIZE]
            zero_term = terms[size_class, _LOOKUP_SIZE + 1]
            sums[slot] += sign * (_compute_raw_term(count * weight_unit, alpha) - zero_term)


@allocating_kernel
def _tabulate_terms(alphas: np.ndarray, weight_unit: float) -> np.ndarray:
    """Return per alpha the terms of the small counts, then alpha and its raw term at count 0."""
    terms = np.empty((len(alphas), _LOOKUP_SIZE + 2))
    for size_class, alpha in enumerate(alphas):
        zero_term = _compute_raw_term(0.0, alpha)
        for count in range(_LOOKUP_SIZE):
            terms[size_class, count] = _compute_raw_term(count * weight_unit, alpha) - zero_term
        terms[size_class, _LOOKUP_SIZE] = alpha
        terms[size_class, _LOOKUP_SIZE + 1] = zero_term
    return terms


@allocating_kernel
def _compute_raw_term(count: float, alpha: float) -> float:
    if alpha == 0:
        return count * math.log(count) if count else 0.0
    x = count + alpha
    if x < _MIN_STIRLING_ARGUMENT:
        return math.lgamma(x)
    return (x - 0.5) * math.log(x) - x + _HALF_LOG_TWO_PI + (1 / 12 - 1 / (360 * x * x)) / x


@allocating_kernel
def _sum_axis(counts: np.ndarray, stride: int, size: int) -> np.ndarray:
    marginal_counts = np.zeros(len(counts) // size)
    for outer in range(len(marginal_counts) // stride):
        for state in range(size):
            for inner in range(stride):
                marginal_counts[outer * stride + inner] += counts[
                    (outer * size + state) * stride + inner
                ]
    return marginal_counts


@allocating_kernel
def _score_table(counts: np.ndarray, n_child_states: int, prior: float, penalty: float) -> float:
    n_configurations = len(counts) // n_child_states
    score = -penalty * n_configurations * (n_child_states - 1)
    cell_alpha = prior / len(counts)
    row_alpha = prior / n_configurations
    cell_zero_term = _compute_raw_term(0.0, cell_alpha)
    row_zero_term = _compute_raw_term(0.0, row_alpha)
    for first_cell in range(0, len(counts), n_child_states):
        total = 0.0
        for count in counts[first_cell : first_cell + n_child_states]:
            if count:
                total += count
                score += _compute_raw_term(count, cell_alpha) - cell_zero_term
        if total:
            score -= _compute_raw_term(total, row_alpha) - row_zero_term
    return score
