"""Matching of a pandas Series, given as a parameter, to a table's columns or rows by label."""

from collections.abc import Hashable, Sequence
from typing import Any

from narwhals.dependencies import is_pandas_dataframe, is_pandas_series

from skmbm.table.adapters.base import TableAdapter


def convert_labelled_series(value: Any, names: Sequence[Hashable]) -> Any:
    """Return a Series whose index refers to `names` as a dict, and any other `value` as it is."""
    if not is_pandas_series(value) or _is_default_index(value.index):
        return value
    # An array's columns have no names, and a filtered list keeps its row numbers.
    is_positional = _is_default_index(names) or value.index.dtype.kind in "iu"
    if is_positional and set(names).isdisjoint(value.index):
        return value
    if not value.index.is_unique:
        raise ValueError(f"The index of a Series must be unique, got {value.index.tolist()}.")
    return value.to_dict()


def align_rows(value: Any, X: Any, *, strict: bool = False) -> Any:
    """Return the Series `value` in the row order of the pandas frame `X`.

    Any other `value` is matched by position, so it is returned as it is. So is a Series whose index
    lacks a label of `X`; if `strict`, that raises ValueError unless the index is the default one.
    """
    X = X.native if isinstance(X, TableAdapter) else X
    if not (is_pandas_series(value) and is_pandas_dataframe(X)) or value.index.equals(X.index):
        return value
    if value.index.is_unique and (positions := value.index.get_indexer(X.index)).min() >= 0:
        return value.iloc[positions]
    if strict and not _is_default_index(value.index):
        raise ValueError(
            "the index of the Series must hold each label of X's index once. To match rows by "
            "position, pass its .to_numpy()."
        )
    return value


def _is_default_index(labels: Any) -> bool:
    return list(labels) == list(range(len(labels)))
