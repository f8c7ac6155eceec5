"""Hashes that identify groups and rows in any table. Labels may be identifiers, so none is kept."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from skmbm._runtime.random import derive_seeds, generate_seeds
from skmbm.table import Schema
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.column import prefix_column_errors
from skmbm.table.column_data import ColumnData


class RowHashes(NamedTuple):
    """The identity of some rows. A group's hash is 0 where its label is missing."""

    groups: np.ndarray  # (rows,) at the primary level
    rows: np.ndarray  # (rows,)
    levels: np.ndarray  # (rows, other levels)

    @classmethod
    def from_matrix(
        cls, matrix: np.ndarray, group_hashes: Sequence[np.ndarray], time_column: int | None
    ) -> RowHashes:
        """Hash the encoded rows, given their `group_hashes` at each level, the primary first.

        A row's hash covers its group and time, so a corrected row replaces the stored one. Without
        `time_column` it covers its group, all values and, among duplicates, the occurrence number.
        """
        values = matrix if time_column is None else matrix[:, [time_column]]
        bits = np.where(np.isnan(values), np.inf, values + 0.0).view(np.uint64)
        value_hashes = derive_seeds(bits, generate_seeds(values.shape[1], 0)).sum(axis=1)
        hashes = derive_seeds(group_hashes[0], value_hashes)
        if time_column is None:
            hashes = number_duplicates(hashes)
        return cls(group_hashes[0], hashes, np.transpose(group_hashes)[:, 1:])

    def take(self, rows: np.ndarray) -> RowHashes:
        """Return the hashes of `rows`."""
        return RowHashes(*(field[rows] for field in self))

    def concatenate(self, other: RowHashes) -> RowHashes:
        """Return these rows followed by those of `other`."""
        return RowHashes(*map(np.concatenate, zip(self, other, strict=True)))

    def get_level(self, level_index: int) -> np.ndarray:
        """Return the groups at one level: 0 is the primary level, and the others follow."""
        return self.levels[:, level_index - 1] if level_index else self.groups


def read_group_hashes(schema: Schema, table: TableAdapter, columns: Sequence[int]) -> np.ndarray:
    """Hash each row's combination of labels in `columns` of `table`; 0 if one is missing."""
    hashes = np.ones(table.shape[0], np.uint64)
    missing_mask = np.zeros(len(hashes), bool)
    for j in columns:
        cells = read_cells(schema, table, j).to_codes()
        label_hashes = np.array([*map(_hash_label, cells.labels), 0], np.uint64)
        hashes = derive_seeds(hashes, label_hashes[cells.values])
        missing_mask |= cells.missing_mask
    return np.where(missing_mask, 0, hashes)


def read_cells(schema: Schema, table: TableAdapter, j: int) -> ColumnData:
    """Return column `j` of `table`, with its missing-value markers masked."""
    with prefix_column_errors(schema.names[j]):
        return table.get_column_data(j).mask_markers(schema.columns[j].missing_markers)


def convert_hashes_to_codes(hashes: np.ndarray) -> np.ndarray:
    """Return group codes from 0. A hash of 0, for a missing label, is a singleton group."""
    singleton_indices = (hashes == 0).cumsum()
    keys = np.where(hashes == 0, singleton_indices.astype(np.uint64), hashes)
    return np.unique(keys, return_inverse=True)[1]


def number_duplicates(hashes: np.ndarray) -> np.ndarray:
    """Return `hashes` combined with their occurrence numbers, which makes them distinct."""
    order = hashes.argsort(kind="stable")
    occurrences = np.empty(len(order), np.intp)
    occurrences[order] = np.arange(len(order)) - hashes[order].searchsorted(hashes[order])
    return derive_seeds(hashes, occurrences)


def _hash_label(label: object) -> int:
    # A missing label converts a column of integers to floats, and a request may hold them as text.
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    text = label if isinstance(label, str) and label.removeprefix("-").isdecimal() else repr(label)
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())
