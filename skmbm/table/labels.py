"""Selection of the labels of a training column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from skmbm.table import text
from skmbm.table.column_data import ColumnData

MAX_LABEL_COUNT = 100_000
# In an identifier column, a value is a public label ("retired") if it reaches this count and this
# fraction of the observed values. A rarer value may identify one recurring individual.
_MIN_PUBLIC_LABEL_COUNT = 10
_MIN_PUBLIC_LABEL_FRACTION = 0.01


def select_labels(column_data: ColumnData, is_declared: bool) -> tuple[tuple[Any, ...], int | None]:
    """Return the labels of `column_data` and, for an identifier, the number of private ones."""
    labels = column_data.labels
    if not (is_declared or column_data.ordered) and column_data.value_type in ("text", "other"):
        labels, counts = _merge_whitespace_variants(
            labels, np.bincount(column_data.values[~column_data.missing_mask])
        )
        if text.is_identifier_column(labels, counts):
            return _select_identifier_labels(labels, counts)
    if len(labels) > MAX_LABEL_COUNT:
        raise ValueError(
            f"it has {len(labels):,} labels, and the limit is {MAX_LABEL_COUNT:,}. Drop it or "
            "merge its rare labels"
        )
    return tuple(labels if column_data.ordered else _sort_labels(labels)), None


def _select_identifier_labels(
    labels: Sequence[Any], counts: np.ndarray
) -> tuple[tuple[Any, ...], int]:
    labels_by_frequency = [labels[index] for index in np.argsort(-counts, kind="stable")]
    n_public = int(
        (counts >= max(_MIN_PUBLIC_LABEL_COUNT, _MIN_PUBLIC_LABEL_FRACTION * counts.sum())).sum()
    )
    n_repeated = min(int((counts > 1).sum()), MAX_LABEL_COUNT - 1)
    private_labels = _sort_labels(labels_by_frequency[n_public:n_repeated]) + [None] * (
        n_repeated < len(labels)
    )
    return (*_sort_labels(labels_by_frequency[:n_public]), *private_labels), len(private_labels)


def _merge_whitespace_variants(
    labels: Sequence[Any], counts: np.ndarray
) -> tuple[list[Any], np.ndarray]:
    """Merge `labels` that differ only in whitespace into their most frequent spelling."""
    groups: dict[Any, list[int]] = {}
    for index in np.argsort(-counts, kind="stable").tolist():
        groups.setdefault(text.normalize_whitespace(labels[index]), []).append(index)
    count_list = counts.tolist()
    group_counts = [sum(count_list[index] for index in group) for group in groups.values()]
    return [labels[group[0]] for group in groups.values()], np.array(group_counts)


def _sort_labels(labels: Sequence[Any]) -> list[Any]:
    try:
        return sorted(labels)
    except TypeError:
        return sorted(labels, key=lambda label: (type(label).__name__, str(label)))
