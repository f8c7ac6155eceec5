"""Detection of functional dependencies between columns."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from scipy import special

from skmbm.rules.detected import FunctionalDependency
from skmbm.rules.search.significance import (
    SearchTable,
    compute_max_violations,
    compute_neg_log_p_value,
    compute_significance_threshold,
    compute_strict_max_violations,
)
from skmbm.table.text import MAX_RATING_SCALE_SIZE

_SCREENING_PAIR_COUNT = 100
_MAX_FREQUENT_VALUE_COUNT = 400  # The values searched for partial dependencies.
_MIN_VALUE_COUNT = 15  # A rarer value cannot be significant by itself.
_MAX_DISPLAYED_CASE_COUNT = 3
_NULL_CORRELATION = 0.75  # Of two latent normal variables, which a forced value must exceed.


def find_functional_dependencies(
    table: SearchTable, linked_mask: np.ndarray
) -> list[FunctionalDependency]:
    """Return a rule for each dependent (source, target) pair that is not in `linked_mask`."""
    identifiers = [column.is_identifier for column in table.columns]
    candidate_mask = ~linked_mask & ~np.array(identifiers) & (table.distinct_counts > 1)
    rules = {rule.columns: rule for rule in _iter_total_dependencies(table, candidate_mask)}
    for (source, target), mapping in _find_partial_dependencies(table, candidate_mask).items():
        reverse = rules.get((target, source))
        # Between two binary columns, a rule and its contrapositive are equivalent.
        is_contrapositive = (
            reverse is not None and len(reverse.keys) == table.distinct_counts[source] == 2
        )
        if (source, target) not in rules and not is_contrapositive:
            rules[source, target] = _build_dependency(
                table, source, target, mapping, is_total=False
            )
    return list(rules.values())


def _iter_total_dependencies(
    table: SearchTable, candidate_mask: np.ndarray
) -> Iterator[FunctionalDependency]:
    """Yield the rules in which every source value determines the target, as town and region."""
    sources = [
        j
        for j, (column, profile) in enumerate(zip(table.columns, table.profiles, strict=True))
        if len(profile.values) > 1
        and (
            column.labels or (column.is_integer and 3 * len(profile.values) <= profile.counts.sum())
        )
    ]
    threshold = compute_significance_threshold(len(sources) * len(table.columns))
    for source in sources:
        keys = table.rows[:, source]
        # This many rows contain enough pairs with equal keys, for any number of keys.
        n_rows = 2 * _SCREENING_PAIR_COUNT + 30 * int(np.sqrt(table.distinct_counts[source]))
        order = np.argsort(keys[:n_rows], kind="stable")
        pair_indices = np.flatnonzero(keys[order[1:]] == keys[order[:-1]])
        pair_indices = pair_indices[:: len(pair_indices) // _SCREENING_PAIR_COUNT + 1]
        differences = np.abs(table.rows[order[pair_indices]] - table.rows[order[pair_indices + 1]])
        n_unequal = (differences > 0).sum(axis=0)
        n_equal = (differences == 0).sum(axis=0)
        is_candidate = candidate_mask[source] & (n_equal > 0) & (8 * n_unequal <= n_equal)
        for target in np.flatnonzero(is_candidate).tolist():
            if mapping := _fit_total_mapping(table, source, target, threshold):
                yield _build_dependency(table, source, target, mapping, is_total=True)


def _fit_total_mapping(
    table: SearchTable, source: int, target: int, threshold: float
) -> dict[float, float]:
    counts = table.profiles[target].counts
    null_violation_rate = estimate_null_violation_rate(
        table, target, (counts**2).sum() / counts.sum() ** 2
    )
    if compute_neg_log_p_value(counts.sum(), 0, null_violation_rate) < threshold:
        return {}
    cells = table.rows[:, [source, target]]
    cells = cells[~np.isnan(cells).any(axis=1)]
    n_values = table.distinct_counts[target]
    codes = table.profiles[source].values.searchsorted(cells[:, 0]) * n_values
    pairs, counts = np.unique(
        codes + table.profiles[target].values.searchsorted(cells[:, 1]), return_counts=True
    )
    keys, values = np.divmod(pairs, n_values)
    by_count = np.lexsort((-counts, keys))
    mode_indices = by_count[np.unique(keys[by_count], return_index=True)[1]]
    n_rows = np.bincount(keys, counts)[keys[mode_indices]]
    n_violations = n_rows - counts[mode_indices]
    n_trials = (n_rows - 1).sum()
    is_pure = (n_violations <= np.maximum(compute_max_violations(n_rows), 1)) & (
        2 * n_violations < n_rows
    )
    frequencies = np.bincount(values, counts) / len(cells)
    null_violation_rate = min(
        null_violation_rate, estimate_null_violation_rate(table, target, (frequencies**2).sum())
    )
    if (
        n_violations.sum() > compute_max_violations(n_trials)
        or compute_neg_log_p_value(n_trials, n_violations.sum(), null_violation_rate) < threshold
        or is_pure[n_rows > 1].mean() < 0.9
    ):
        return {}
    # A rare key is accepted only if at least five keys are repeated.
    accepted_indices = mode_indices[
        is_pure & ((n_rows >= _MIN_VALUE_COUNT) | (np.count_nonzero(n_rows > 1) >= 5))
    ]
    mapping = (
        table.profiles[source].values[keys[accepted_indices]],
        table.profiles[target].values[values[accepted_indices]],
    )
    return dict(zip(mapping[0].tolist(), mapping[1].tolist(), strict=True))


def _find_partial_dependencies(
    table: SearchTable, candidate_mask: np.ndarray
) -> dict[tuple[int, int], dict[float, float]]:
    """Find frequent values that determine another, as "not employed" implies 0 hours."""
    column_of_value = np.repeat(np.arange(len(table.columns)), table.distinct_counts)
    counts = np.concatenate([profile.counts for profile in table.profiles])
    values = np.concatenate([profile.values for profile in table.profiles])
    frequent = np.flatnonzero(counts >= _MIN_VALUE_COUNT)
    frequent = np.sort(
        frequent[np.argsort(-counts[frequent], kind="stable")[:_MAX_FREQUENT_VALUE_COUNT]]
    )
    column_of_value = column_of_value[frequent]
    values = values[frequent]
    keys = np.flatnonzero([is_categorical(table, j) for j in column_of_value.tolist()])
    mappings: dict[tuple[int, int], dict[float, float]] = defaultdict(dict)
    if not len(keys):
        return mappings
    indicators = (table.rows[:, column_of_value] == values).astype(np.float32)
    observed_mask = (~np.isnan(table.rows)).astype(np.float32)
    key_indicators = indicators[:, keys].T
    n_rows = (key_indicators @ observed_mask)[:, column_of_value].astype(np.float64)
    n_violations = n_rows - key_indicators @ indicators
    is_candidate = candidate_mask[np.ix_(column_of_value[keys], column_of_value)] & (
        n_violations <= compute_strict_max_violations(n_rows)
    )
    threshold = compute_significance_threshold(n_rows.size)
    key_indices, targets = np.nonzero(is_candidate & (n_rows >= _MIN_VALUE_COUNT))
    if not len(targets):
        return mappings
    # The target value's frequency among the rows where the source is also observed.
    source_columns, source_indices = np.unique(
        column_of_value[keys[key_indices]], return_inverse=True
    )
    n_jointly_observed = (observed_mask[:, source_columns].T @ observed_mask)[
        source_indices, column_of_value[targets]
    ]
    frequencies = (observed_mask[:, source_columns].T @ indicators)[
        source_indices, targets
    ] / n_jointly_observed
    null_violation_rates = [
        estimate_null_violation_rate(table, *pair)
        for pair in zip(column_of_value[targets], frequencies, strict=True)
    ]
    n_rows = n_rows[key_indices, targets]
    n_violations = n_violations[key_indices, targets]
    tetrachoric_rates = _compute_tetrachoric_rates(n_rows / n_jointly_observed, frequencies)
    is_significant = (
        compute_neg_log_p_value(
            n_rows, n_violations, np.fmin(null_violation_rates, tetrachoric_rates)
        )
        >= threshold
    )
    # Fewer for a frequent value.
    is_significant &= n_violations <= (1 - frequencies) * compute_strict_max_violations(n_rows)
    for key, target in zip(keys[key_indices[is_significant]], targets[is_significant], strict=True):
        mappings[int(column_of_value[key]), int(column_of_value[target])][float(values[key])] = (
            float(values[target])
        )
    return mappings


def _compute_tetrachoric_rates(
    key_frequencies: np.ndarray, value_frequencies: np.ndarray
) -> np.ndarray:
    """Return P(not value | key) if both are thresholded normals with `_NULL_CORRELATION`.

    Two rare events then seldom coincide, far less often than a fixed factor would predict.
    """
    levels, weights = special.roots_sh_legendre(16)
    key_scores = -special.ndtri(key_frequencies[:, None] * levels)
    margins = -special.ndtri(value_frequencies)[:, None] - _NULL_CORRELATION * key_scores
    return special.ndtr(margins / np.sqrt(1 - _NULL_CORRELATION**2)) @ weights


def is_categorical(table: SearchTable, j: int) -> bool:
    """Test whether column `j` holds labels, or whole numbers with few values."""
    column = table.columns[j]
    return bool(column.labels) or (
        column.is_integer and table.distinct_counts[j] <= MAX_RATING_SCALE_SIZE
    )


def estimate_null_violation_rate(
    table: SearchTable, target: int, null_agreement_rate: float
) -> float:
    """Return the violation rate if the columns were only strongly associated.

    Labels and mostly-zero numbers often agree closely without a rule. Measurements seldom
    agree to the last digit.
    """
    association_factor = 5 if is_categorical(table, target) else 2 + 8 * null_agreement_rate
    return float((1 - null_agreement_rate) / association_factor)


def _build_dependency(
    table: SearchTable, source: int, target: int, mapping: dict[float, float], is_total: bool
) -> FunctionalDependency:
    labels = table.columns[source].labels
    keys = np.arange(len(labels), dtype=np.float64) if labels else table.profiles[source].values
    values = np.array([mapping.get(key, np.nan) for key in keys.tolist()])
    if is_total:
        text = f"{table.format_name(source)} determines {table.format_name(target)}"
    else:
        cases = [
            f"{_format_value(table, source, key)} forces {_format_value(table, target, value)}"
            for key, value in list(mapping.items())[:_MAX_DISPLAYED_CASE_COUNT]
        ]
        text = "; ".join(cases) + (
            f"; and {len(mapping) - _MAX_DISPLAYED_CASE_COUNT} more"
            * (len(mapping) > _MAX_DISPLAYED_CASE_COUNT)
        )
    has_closed_domain = bool(labels) or keys.tolist() == [0, 1]
    return FunctionalDependency((source, target), text, keys, values, has_closed_domain, is_total)


def _format_value(table: SearchTable, j: int, encoded: float) -> str:
    value = table.columns[j].decode([encoded]).tolist()[0]
    formatted_value = (
        f"{value:.15g}"
        if isinstance(value, float)
        else repr(value)
        if isinstance(value, str)
        else value
    )
    return f"{table.format_name(j)} = {formatted_value}"
