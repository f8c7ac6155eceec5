"""Detection of subgroups of rows in which a column is never observed."""

from collections.abc import Collection, Sequence

import numpy as np
from scipy.special import gammaln

from skmbm._runtime.warning import warn_caller
from skmbm.table.column import Column, format_first_values
from skmbm.table.text import MAX_LOW_CARDINALITY

_SIGNIFICANCE_LEVEL = 1e-4  # For the whole table.
_SCREENING_ROW_COUNT = 2_000


def warn_unobserved_subgroups(
    matrix: np.ndarray,
    columns: Sequence[Column],
    excluded_columns: Collection[int],
    advice: str | None = None,
) -> None:
    """Warn if all rows with one value of a column lack another, more often than by chance.

    Missing values of `excluded_columns` are not examined. `advice` ends the warning; by default it
    is to declare `applies`.
    """
    sample = matrix
    if len(matrix) > _SCREENING_ROW_COUNT:
        sample = matrix[np.random.default_rng(0).choice(len(matrix), _SCREENING_ROW_COUNT, False)]
    is_missing = np.isnan(sample)
    targets = [
        j
        for j in np.flatnonzero(is_missing.any(axis=0) & ~is_missing.all(axis=0)).tolist()
        if j not in excluded_columns and not columns[j].is_identifier
    ]
    if not targets or not (subgroups := _list_subgroups(sample, columns)):
        return
    keys, values = map(np.array, zip(*subgroups, strict=True))
    log_p_values = _compute_log_p_values(sample[:, keys], values, ~is_missing[:, targets])
    threshold = np.log(_SIGNIFICANCE_LEVEL / log_p_values.size)
    targets_by_subgroup: dict[int, list[int]] = {}
    for target, target_log_p_values in zip(targets, log_p_values.T, strict=True):
        index = int(target_log_p_values.argmin())
        if (
            target_log_p_values[index] < threshold
            and np.isnan(matrix[matrix[:, keys[index]] == values[index], target]).all()
        ):
            targets_by_subgroup.setdefault(index, []).append(target)
    clauses = []
    remedies = []
    for index, unobserved_columns in targets_by_subgroup.items():
        row_count = int((matrix[:, keys[index]] == values[index]).sum())
        names = [columns[j].name for j in unobserved_columns]
        key = columns[keys[index]]
        value = key.labels[int(values[index])] if key.labels else int(values[index])
        clauses.append(
            f"None of the {row_count:,} rows in which {key.name!r} is {value!r} observes "
            f"{format_first_values(names)}."
        )
        remedies.append(f"{names[0]!r}: lambda columns: columns[{key.name!r}] != {value!r}")
    if clauses:
        advice = advice or (
            "Those values are imputed from the other rows. If a column does not apply to such "
            f"rows, declare that, as in applies={{{remedies[0]}}}."
        )
        warn_caller(f"{' '.join(clauses)} {advice}")


def _list_subgroups(rows: np.ndarray, columns: Sequence[Column]) -> list[tuple[int, float]]:
    """Return `(column_index, encoded_value)` for each value of the low-cardinality columns."""
    subgroups = []
    for j, column in enumerate(columns):
        if (column.labels and not column.is_identifier) or (
            column.is_integer and column.kind == "number"
        ):
            values = np.unique(rows[~np.isnan(rows[:, j]), j])
            if 1 < len(values) <= MAX_LOW_CARDINALITY:
                subgroups += [(j, value) for value in values.tolist()]
    return subgroups


def _compute_log_p_values(
    keys: np.ndarray, values: np.ndarray, observed_mask: np.ndarray
) -> np.ndarray:
    """Return Fisher's exact log p-values of shape (subgroups, targets); 0 if a value is observed.

    Column k of `keys` equals ``values[k]`` in subgroup k. Rows in which it is NaN do not count.
    """
    is_member = (keys == values).astype(np.float32)
    observed = observed_mask.astype(np.float32)
    log_p_values = np.zeros((len(values), observed.shape[1]))
    subgroups, targets = np.nonzero(is_member.T @ observed == 0)
    has_key = (~np.isnan(keys)).astype(np.float32)
    row_counts = has_key.sum(axis=0, dtype=np.float64)[subgroups]
    sizes = is_member.sum(axis=0, dtype=np.float64)[subgroups]
    missing_counts = row_counts - (has_key.T @ observed)[subgroups, targets]
    log_p_values[subgroups, targets] = (
        gammaln(missing_counts + 1)
        - gammaln(missing_counts - sizes + 1)
        - gammaln(row_counts + 1)
        + gammaln(row_counts - sizes + 1)
    )
    return log_p_values
