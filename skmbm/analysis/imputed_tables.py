"""The list that `sample_imputations` returns."""

from collections.abc import Hashable, Iterable
from typing import Any


class ImputedTables(list):
    """A list of completed tables that keeps each column's `missing_counts` before imputation.

    The tables cannot show those counts, since an imputed label may be the same in all of them.
    """

    def __init__(
        self, tables: Iterable[Any] = (), missing_counts: dict[Hashable, int] | None = None
    ):
        super().__init__(tables)
        self.missing_counts = missing_counts
