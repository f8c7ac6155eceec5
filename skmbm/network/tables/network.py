"""A network of probability tables, with exact inference per row and a sampling fallback."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import ensure_writable
from skmbm._runtime.parallel import Workers, split_row_blocks
from skmbm._runtime.random import draw_seed, generate_seeds
from skmbm.evidence import FlatFamilies, FlatGraph, find_distinct_rows
from skmbm.network.gibbs import NetworkGibbsSampler
from skmbm.network.graph import compute_elimination_order
from skmbm.network.nodes import NodeNetwork, ProbabilityTable
from skmbm.network.tables import elimination, exact

_MIN_BLOCK_ROWS = 2**13
_MAX_COMPLETION_COUNT = 2**20  # Over all rows. Rows that reach the limit get heavier completions.
_MAX_COUNT_BLOCKS = 16  # Each block allocates a separate count vector.


class WeightedRows(NamedTuple):
    """Distinct rows of states, -1 where missing, and the total weight of each row's duplicates."""

    codes: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_matrix(cls, X: np.ndarray, weights: np.ndarray | None = None) -> WeightedRows:
        """Merge the duplicate rows of `X` (NaN where missing), and drop rows of zero weight."""
        codes = _to_codes(X)
        first_indices, total_weights = find_distinct_rows(codes, weights)
        return cls(codes[first_indices[total_weights > 0]], total_weights[total_weights > 0])


@dataclass(frozen=True)
class TableNetwork:
    """A graph, and its tables as the flat vector `theta`."""

    layout: FlatGraph
    families: FlatFamilies
    elimination_order: np.ndarray
    theta: np.ndarray

    @classmethod
    def from_counts(cls, layout: FlatGraph, counts: np.ndarray) -> TableNetwork:
        """Return the network whose tables are proportional to `counts`."""
        order = compute_elimination_order(layout.parents, layout.n_states)
        return cls(
            layout, FlatFamilies.from_graph(layout), order, _normalize_counts(layout, counts)
        )

    def replace_tables(self, counts: np.ndarray) -> TableNetwork:
        """Return the same graph, with tables proportional to `counts`."""
        return replace(self, theta=_normalize_counts(self.layout, counts))

    @property
    def tables(self) -> list[np.ndarray]:
        """Each node's table, with one axis per parent and a last axis for the node."""
        layout = self.layout
        flat_tables = np.split(self.theta, layout.table_starts[1:-1])
        return [
            flat_tables[n].reshape(layout.n_states[[*node_parents, n]])
            for n, node_parents in enumerate(layout.parents)
        ]

    @property
    def nodes(self) -> NodeNetwork:
        """The same network as a conditional for each node."""
        return NodeNetwork(
            self.layout.parents, self.layout.n_states, tuple(map(ProbabilityTable, self.tables))
        )

    def compute_marginals(
        self, X: np.ndarray, offsets: np.ndarray, sampler: NetworkGibbsSampler, workers: Workers
    ) -> tuple[np.ndarray, ...]:
        """Return the log likelihoods of `X`, and the marginals that `offsets` selects."""
        blocks = [X[block] for block in split_row_blocks(len(X), _MIN_BLOCK_ROWS)]
        results = workers.map(partial(self._marginalize_block, offsets), blocks, "Exact inference")
        log_likelihoods, marginals = (np.concatenate(parts) for parts in zip(*results, strict=True))
        needs_sampling = np.isnan(log_likelihoods) | self._find_interpolated_rows(X)
        if needs_sampling.any() and offsets[-1]:
            log_likelihoods[needs_sampling], marginals[needs_sampling] = (
                sampler.estimate_expectations(self.nodes, X[needs_sampling], offsets, workers)
            )
        elif needs_sampling.any():
            log_likelihoods[needs_sampling] = sampler.compute_log_likelihoods(
                self.nodes, X[needs_sampling], workers
            )
        return log_likelihoods, marginals

    def compute_joint_modes(self, X: np.ndarray, workers: Workers) -> tuple[np.ndarray, np.ndarray]:
        """Return the likeliest completion of each row of `X`, and its log likelihood.

        The log likelihood is NaN, and the completion arbitrary, in a row that needs sampling.
        """
        blocks = [X[block] for block in split_row_blocks(len(X), _MIN_BLOCK_ROWS)]
        results = workers.map(self._maximize_block, blocks, "Exact inference")
        modes, log_likelihoods = (np.concatenate(parts) for parts in zip(*results, strict=True))
        return modes, np.where(self._find_interpolated_rows(X), np.nan, log_likelihoods)

    def run_e_step(
        self, rows: WeightedRows, sampler: NetworkGibbsSampler | None, workers: Workers
    ) -> tuple[float, np.ndarray]:
        """Return the log likelihood and the expected counts of `rows`.

        If `sampler` is None, raise `ValueError` unless exact inference is possible.
        """
        block_size = max(_MIN_BLOCK_ROWS, -(-len(rows.codes) // _MAX_COUNT_BLOCKS))
        blocks = [
            WeightedRows(rows.codes[b], rows.weights[b])
            for b in split_row_blocks(len(rows.codes), block_size)
        ]
        results = workers.map(self._count_block, blocks, "E step")
        log_likelihoods = np.concatenate([part for part, _ in results])
        counts = np.sum([part for _, part in results], axis=0)
        if (needs_sampling := np.isnan(log_likelihoods)).any():
            if sampler is None:
                raise ValueError(
                    "The Laplace approximations need exact inference, but "
                    f"{needs_sampling.sum():,} distinct rows have too many dependent missing "
                    'values for it. Use "cs-map".'
                )
            log_likelihoods[needs_sampling], sampled_rows = self._sample_by_gibbs(
                rows, needs_sampling, sampler, workers
            )
            counts += count_observed_families(self.layout, sampled_rows) / sampler.n_chains
        return float((log_likelihoods * rows.weights).sum()), counts

    def sample_completions(
        self,
        rows: WeightedRows,
        n_completions_per_row: int,
        sampler: NetworkGibbsSampler,
        workers: Workers,
        rng: np.random.Generator,
    ) -> WeightedRows:
        """Replace each of `rows` by weighted complete rows that represent its joint posterior.

        Each unit of a row's weight becomes `n_completions_per_row` samples. Counting them gives
        unbiased expected counts for any family, whether or not it is in the graph.
        """
        max_slots = max(_MAX_COMPLETION_COUNT // len(rows.weights), n_completions_per_row)
        n_slots = np.minimum(np.ceil(rows.weights * n_completions_per_row), max_slots).astype(
            np.int64
        )
        sampler = replace(sampler, n_chains=n_completions_per_row, seed=draw_seed(rng))
        seeds = generate_seeds(len(n_slots), sampler.seed)
        fields = rows.codes, seeds, n_slots, rows.weights * n_completions_per_row / n_slots
        blocks = [[a[b] for a in fields] for b in split_row_blocks(len(n_slots), _MIN_BLOCK_ROWS)]
        results = workers.map(self._complete_block, blocks, "E step")
        if (needs_sampling := np.isnan(np.concatenate([part[0] for part in results]))).any():
            _, sampled_rows = self._sample_by_gibbs(rows, needs_sampling, sampler, workers)
            results.append((needs_sampling, *sampled_rows))
        return WeightedRows(
            *(np.concatenate([part[field] for part in results]) for field in (1, 2))
        )

    def _find_interpolated_rows(self, X: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `X` that lack the integer codes which elimination needs."""
        return ((X < 0) | (self.layout.n_states - 1 < X) | (np.floor(X) < X)).any(axis=1)

    def _maximize_block(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        codes = _to_codes(np.minimum(X, self.layout.n_states - 1))
        modes = np.maximum(codes, 0)
        return modes, self._run_kernel(exact.compute_row_modes, codes, modes)

    def _marginalize_block(
        self, offsets: np.ndarray, X: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        marginals = np.zeros((len(X), offsets[-1]))
        codes = _to_codes(np.minimum(X, self.layout.n_states - 1))
        return self._run_kernel(exact.compute_row_marginals, codes, offsets, marginals), marginals

    def _count_block(self, rows: WeightedRows) -> tuple[np.ndarray, np.ndarray]:
        counts = np.zeros(len(self.theta))
        row_kernel = exact.accumulate_expected_counts
        return self._run_kernel(row_kernel, rows.codes, rows.weights, counts), counts

    def _complete_block(self, block: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log likelihoods, completions and completion weights of the rows in `block`."""
        observed_codes, seeds, n_slots, slot_weights = block
        slot_starts = np.concatenate([[0], np.cumsum(n_slots)])
        codes = np.empty((slot_starts[-1], observed_codes.shape[1]), np.int16)
        multiplicities = np.zeros(slot_starts[-1], np.int64)
        log_likelihoods = self._run_kernel(
            exact.complete_rows, observed_codes, seeds, slot_starts, codes, multiplicities
        )
        return (
            log_likelihoods,
            codes[multiplicities > 0],
            (multiplicities * slot_weights.repeat(n_slots))[multiplicities > 0],
        )

    def _sample_by_gibbs(
        self,
        rows: WeightedRows,
        needs_sampling: np.ndarray,
        sampler: NetworkGibbsSampler,
        workers: Workers,
    ) -> tuple[np.ndarray, WeightedRows]:
        X = np.where(rows.codes[needs_sampling] < 0, np.nan, rows.codes[needs_sampling])
        log_likelihoods, states = sampler.sample_states(self.nodes, X, workers)
        weights = np.repeat(rows.weights[needs_sampling], sampler.n_chains)
        return log_likelihoods, WeightedRows(
            states.reshape(len(weights), -1).astype(np.int16), weights
        )

    def _run_kernel(
        self, row_kernel: Callable[..., int], codes: np.ndarray, *args: np.ndarray
    ) -> np.ndarray:
        """Run `row_kernel` over all rows of `codes`, and return their log likelihoods."""
        workspace = elimination.BucketWorkspace.allocate(
            self.elimination_order, elimination.MAX_ROW_CELLS
        )
        graph, theta, codes = ensure_writable((self.families, self.theta, codes))
        log_likelihoods = np.empty(len(codes))
        row = 0
        while row < len(codes):
            row = row_kernel(graph, workspace, theta, codes, row, log_likelihoods, *args)
        return log_likelihoods


def count_observed_families(layout: FlatGraph, rows: WeightedRows) -> np.ndarray:
    """Count every family of `layout` over the `rows` in which it is fully observed."""
    tables = []
    columns = np.array(rows.codes.T, order="C")
    for node, node_parents in enumerate(layout.parents):
        family = columns[[*node_parents, node]]
        shape = layout.n_states[[*node_parents, node]]
        cells = np.ravel_multi_index(tuple(family), shape, mode="clip")
        tables.append(np.bincount(cells, rows.weights * (family.min(axis=0) >= 0), shape.prod()))
    return np.concatenate(tables)


def _normalize_counts(layout: FlatGraph, counts: np.ndarray) -> np.ndarray:
    """Normalise `counts`; a table row whose counts are all zero becomes uniform."""
    return layout.normalize_cells(
        counts + (layout.sum_by_multinomial(counts) == 0)[layout.multinomials]
    )


def _to_codes(X: np.ndarray) -> np.ndarray:
    return np.fmax(X, -1).astype(np.int16, order="C")
