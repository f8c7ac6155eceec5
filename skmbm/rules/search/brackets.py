"""Detection of labels that name the range in which a number lies."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from skmbm.rules.detected import BracketRule
from skmbm.rules.search.dependencies import estimate_null_violation_rate, is_categorical
from skmbm.rules.search.significance import (
    SearchTable,
    compute_neg_log_p_value,
    compute_significance_threshold,
    compute_strict_max_violations,
)

_SCREENING_ROW_COUNT = 200
_MAX_BRACKET_COUNT = 30
# The distinct values on each side of a cut that must together span more than the space at the cut.
_NEIGHBOUR_COUNT = 10


def find_brackets(table: SearchTable, linked_mask: np.ndarray) -> Iterator[BracketRule]:
    """Yield a rule for each pair of a number and its bracket that is not in `linked_mask`."""
    sources = table.select_numeric_columns(min_value_count=_NEIGHBOUR_COUNT)
    candidates = [
        j
        for j, count in enumerate(table.distinct_counts)
        if is_categorical(table, j) and 1 < count <= _MAX_BRACKET_COUNT
    ]
    threshold = compute_significance_threshold(len(sources) * len(candidates))
    null_rates = np.array([_estimate_null_rate(table, j) for j in candidates])
    is_testable = compute_neg_log_p_value(len(table.rows), 0, null_rates) >= threshold
    targets = np.array(candidates, np.intp)[is_testable]
    null_rates = null_rates[is_testable]
    screening_rows = table.rows[:_SCREENING_ROW_COUNT]
    labels = screening_rows[:, targets]
    for source in sources:
        numbers = screening_rows[:, source]
        order = np.argsort(numbers)[: np.count_nonzero(~np.isnan(numbers))]
        changes = np.abs(np.diff(labels[order], axis=0))
        extra_change_counts = (changes > 0).sum(axis=0) - table.distinct_counts[targets]
        is_candidate = extra_change_counts < null_rates * (changes >= 0).sum(axis=0)
        is_candidate &= 2 * table.distinct_counts[targets] <= table.distinct_counts[source]
        for target in targets[is_candidate & ~linked_mask[source, targets]].tolist():
            if not _is_row_counter(table, source) and (
                rule := _fit_brackets(table, source, target, threshold)
            ):
                yield rule


def _estimate_null_rate(table: SearchTable, target: int) -> float:
    """Return the rate at which adjacent labels differ under a strong association."""
    agreement_rate = (table.profiles[target].probabilities ** 2).sum()
    return estimate_null_violation_rate(table, target, agreement_rate)


def _is_row_counter(table: SearchTable, column: int) -> bool:
    """Test for a row number or a time, whose blocks say nothing about the labels of later rows."""
    values = table.rows[np.argsort(table.row_indices), column]
    is_discrete = table.columns[column].is_integer or table.columns[column].kind != "number"
    return is_discrete and bool((np.diff(values[~np.isnan(values)]) >= 0).all())


def _fit_brackets(
    table: SearchTable, source: int, target: int, threshold: float
) -> BracketRule | None:
    cells = table.rows[:, [source, target]]
    numbers, labels = cells[~np.isnan(cells).any(axis=1)].T
    values, counts = np.unique(labels, return_counts=True)
    if len(values) < table.distinct_counts[target]:
        return None
    samples = [np.sort(numbers[labels == value]) for value in values]
    order = np.argsort([sample[len(sample) // 2] for sample in samples], kind="stable")
    samples = [samples[index] for index in order]
    cuts = [-np.inf, *(_find_cut(*pair) for pair in pairwise(samples)), np.inf]
    inliers = [
        sample[(lower <= sample) & (sample < upper)]
        for sample, (lower, upper) in zip(samples, pairwise(cuts), strict=True)
    ]
    violation_count = len(numbers) - sum(map(len, inliers))
    null_agreement_rate = (counts**2).sum() / len(numbers) ** 2
    neg_log_p_value = compute_neg_log_p_value(
        len(numbers) - len(values),
        violation_count,
        estimate_null_violation_rate(table, target, null_agreement_rate),
    )
    if (
        not all(map(len, inliers))
        or violation_count > compute_strict_max_violations(len(numbers)) * (1 - null_agreement_rate)
        or neg_log_p_value < threshold
        or any(_is_separated(*pair) for pair in pairwise(inliers))
    ):
        return None
    minima, maxima = np.array([sample[[0, -1]] for sample in inliers]).T
    text = f"{table.format_name(source)} determines {table.format_name(target)}"
    return BracketRule((source, target), text, minima, values[order], False, maxima=maxima)


def _find_cut(lower_sample: np.ndarray, upper_sample: np.ndarray) -> float:
    """Return the start of the upper bracket that misclassifies the fewest of the sorted samples."""
    error_counts = upper_sample.searchsorted(upper_sample) - lower_sample.searchsorted(upper_sample)
    return float(upper_sample[error_counts.argmin()])


def _is_separated(lower_sample: np.ndarray, upper_sample: np.ndarray) -> bool:
    """Test whether two adjacent brackets are separate clusters, which have no definite cut."""
    space = upper_sample[0] - lower_sample[-1]
    span = np.ptp(np.unique(lower_sample)[-_NEIGHBOUR_COUNT:])
    span += np.ptp(np.unique(upper_sample)[:_NEIGHBOUR_COUNT])
    return bool(0 < span < space)
