"""Detection of column triples that are jointly dependent but pairwise independent.

A search that adds one parent at a time cannot find such a family, for example a child that
is the XOR of its parents. Each column is encoded as a few uncorrelated contrasts of unit
variance. Under independence, the sum of a product of three contrasts is approximately
normal, and matrix products compute that sum for all triples at once.
"""

import numpy as np
from scipy import special

Triple = tuple[int, int, int]

_MAX_CONTRASTS = 3  # Per column.
_TOTAL_CONTRAST_BUDGET = 400  # The cost is cubic in the total.
_MAX_CELLS = 100_000  # Rows x contrasts. A larger table is subsampled.
_MIN_ROW_COUNT = 500
_MIN_VARIANCE = 0.05  # Damps rare categories, where one co-occurrence would be significant.
_EXPECTED_FALSE_POSITIVES = 0.1  # Expected among all the triples of independent columns.
_TRIPLES_PER_NODE = 0.5


def find_interacting_triples(
    codes: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> list[Triple]:
    """Return the triples whose interaction most exceeds one member's two pairwise statistics.

    `codes` contains integer states, with -1 for a missing value.
    """
    n_nodes = codes.shape[1]
    n_contrasts = int(np.clip(_TOTAL_CONTRAST_BUDGET // n_nodes, 1, _MAX_CONTRASTS))
    n_total_contrasts = np.clip(codes.max(axis=0), 0, n_contrasts).sum()
    max_rows = max(_MAX_CELLS // max(n_total_contrasts, 1), _MIN_ROW_COUNT)
    if len(codes) > max_rows:
        row_indices = rng.permutation(len(codes))[:max_rows]
        codes = codes[row_indices]
        weights = weights[row_indices]
    contrasts = [_build_contrasts(column, weights, n_contrasts) for column in codes.T]
    nodes = np.flatnonzero([len(contrast) for contrast in contrasts])
    if len(nodes) < 3:
        return []
    sizes = np.array([len(contrasts[node]) for node in nodes])
    features = np.concatenate(contrasts).astype(np.float32)
    weighted = features * (weights / np.sqrt(weights.sum())).astype(np.float32)
    starts = sizes.cumsum() - sizes
    pair_statistics = _sum_blocks((weighted @ features.T) ** 2, starts)
    significance_level = _EXPECTED_FALSE_POSITIVES / max(special.comb(len(nodes), 3), 100)
    thresholds = special.chdtri(np.arange(_MAX_CONTRASTS**3 + 1), significance_level)

    scored_triples = []
    for first in range(len(nodes) - 2):
        later_nodes = slice(first + 1, None)
        start = starts[first + 1]
        products = (
            (weighted[start:] * contrast) @ features[start:].T
            for contrast in features[starts[first] : start]
        )
        excess = _sum_blocks(np.square(list(products)).sum(axis=0), starts[later_nodes] - start)
        excess -= thresholds[sizes[first] * np.outer(sizes[later_nodes], sizes[later_nodes])]
        second, third = np.triu(excess > 0, 1).nonzero()
        excess = excess[second, third]
        second = second + first + 1
        third = third + first + 1
        triple_pair_statistics = np.array(
            [
                pair_statistics[first, second],
                pair_statistics[first, third],
                pair_statistics[second, third],
            ]
        )
        excess -= triple_pair_statistics.sum(axis=0) - triple_pair_statistics.max(axis=0)
        best_indices = np.argsort(-excess)[: min(np.count_nonzero(excess > 0), n_nodes)]
        scored_triples += [
            (excess[n], nodes[[first, second[n], third[n]]].tolist()) for n in best_indices
        ]
    scored_triples.sort(reverse=True)
    return [(a, b, c) for _, (a, b, c) in scored_triples[: int(_TRIPLES_PER_NODE * n_nodes)]]


def _build_contrasts(column: np.ndarray, weights: np.ndarray, max_contrasts: int) -> np.ndarray:
    """Contrast each of the most frequent states with all rarer ones; missing values give 0."""
    remaining_mask = column >= 0
    totals = np.bincount(column[remaining_mask], weights[remaining_mask])
    n_contrasts = int(np.clip(np.count_nonzero(totals) - 1, 0, max_contrasts))
    contrasts = np.empty((n_contrasts, len(column)))
    for contrast, state in zip(contrasts, np.argsort(-totals, kind="stable"), strict=False):
        proportion = totals[state] / weights[remaining_mask].sum()
        remaining_fraction = weights[remaining_mask].sum() / totals.sum()
        variance = max(remaining_fraction * proportion * (1 - proportion), _MIN_VARIANCE)
        observed_fraction = totals.sum() / weights.sum()
        contrast[:] = (
            remaining_mask
            * ((column == state) - proportion)
            / np.sqrt(variance * observed_fraction)
        )
        remaining_mask = remaining_mask & (column != state)
    return contrasts


def _sum_blocks(matrix: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(np.add.reduceat(matrix, starts, axis=0), starts, axis=1)
