"""The interface that the table layer requires of each library's adapter."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import numpy as np

from skmbm.table.column_data import ColumnData


class TableAdapter(ABC):
    """A read-only view of a user's table, which also creates new tables of the same type.

    A "column" here is the library's native one-dimensional object.
    """

    library: ClassVar[str]
    names: tuple[Hashable, ...]
    dtypes: Sequence[Any]
    # the distinct dtypes, if all are NumPy numeric dtypes
    numeric_dtypes: frozenset[np.dtype] | None

    def __init__(self, native: Any) -> None:
        self.native = native
        self.shape: tuple[int, int] = native.shape
        self._column_cache: dict[int, ColumnData] = {}

    @classmethod
    @abstractmethod
    def create_empty(cls, names: Sequence[Hashable], dtypes: Sequence[Any]) -> TableAdapter:
        """Create a table with `names` and `dtypes` and no rows."""

    @abstractmethod
    def to_matrix(self) -> np.ndarray:
        """Return a numeric table as one matrix, which may be a view. Missing values are NaN."""

    @abstractmethod
    def wrap_matrix(self, matrix: np.ndarray) -> Any:
        """Wrap `matrix` with this table's names and index."""

    def get_column_data(self, j: int) -> ColumnData:
        """Return the data of column `j`. Labels are slow to read, so they are cached."""
        column_data = self._column_cache.get(j) or self.read_column(j)
        if column_data.storage != "array":
            self._column_cache[j] = column_data
        return column_data

    @abstractmethod
    def read_column(self, j: int) -> ColumnData:
        """Read column `j`, bypassing the cache."""

    @abstractmethod
    def get_native_column(self, j: int) -> Any:
        """Return native column `j` unchanged."""

    @abstractmethod
    def create_column(self, column_data: ColumnData) -> Any:
        """Create a native column of a dtype that represents `column_data`."""

    @abstractmethod
    def cast_values(
        self, values: np.ndarray, dtype: Any, category_order: Sequence[Any] = ()
    ) -> Any:
        """Create a column of `values` in `dtype`; `category_order` applies if it lists none."""

    @abstractmethod
    def put_values(
        self, j: int, mask: np.ndarray, values: np.ndarray, category_order: Sequence[Any]
    ) -> Any:
        """Copy column `j` with `values` set at `mask`; `category_order` sorts new categories."""

    @abstractmethod
    def take_rows(self, column: Any, row_indices: np.ndarray) -> Any:
        """Take `row_indices` of `column` in a nullable dtype, with a missing value for -1."""

    @abstractmethod
    def assemble_table(
        self, columns: Sequence[Any], names: Sequence[Hashable] | None = None
    ) -> Any:
        """Create a table of `columns`, with this table's index and by default its names."""

    def get_dtype_for_labels(self, j: int, labels: Sequence[Any]) -> Any:
        """Return the dtype of column `j`, with its categories restricted to `labels`."""
        return self.dtypes[j]

    def get_unnamed_index_values(self, n_rows: int) -> list[list[Any]]:
        """Return the first `n_rows` values of each level of an unnamed index."""
        return []


def build_fill_indices(mask: np.ndarray) -> np.ndarray:
    """Return indices into a column followed by its fill values that put those at `mask`."""
    row_indices = np.arange(len(mask))
    row_indices[mask] = len(mask) + np.arange(np.count_nonzero(mask))
    return row_indices


def add_categories(
    categories: Sequence[Any], values: np.ndarray, category_order: Sequence[Any]
) -> list:
    """Insert new `values` into `categories`, each before its successor in `category_order`."""
    merged = list(categories)
    new_categories = set(values.tolist()).difference(merged)
    if not new_categories:
        return merged
    rank = {label: index for index, label in enumerate(category_order)}
    pending = sorted(new_categories, key=lambda label: rank.get(label, len(rank)), reverse=True)
    merged = []
    for category in categories:
        while pending and rank.get(pending[-1], len(rank)) < rank.get(category, -1):
            merged.append(pending.pop())
        merged.append(category)
    return merged + pending[::-1]
