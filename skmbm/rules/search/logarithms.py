"""Detection of columns that are the logarithm, the square or the cube of another."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product

import numpy as np

from skmbm.rules.identities import LogIdentity
from skmbm.rules.search.identity_checks import (
    compute_violation_limit,
    find_shortest_constant,
    is_significant,
)
from skmbm.rules.search.significance import SearchTable
from skmbm.table.text import MAX_RATING_SCALE_SIZE

_FUNCTION_SLOPES = {"log": 1.0, "log10": 1 / np.log(10), "log2": 1 / np.log(2)}
_SCREENING_ROW_COUNT = 60
_MIN_CONCORDANCE = 0.85  # Kendall's tau that a few entry errors leave.
_MAX_SCREENING_ERROR = 0.1  # Relative to the change between two rows.
# The error that float32 may leave in a text file, relative to the std of the logarithm.
_MAX_UNEXPLAINED_ERROR = 1e-4


def find_logarithms(table: SearchTable, candidate_columns: list[int]) -> Iterator[LogIdentity]:
    """Yield the identities ``y = ±log(x + offset) + constant``, in base e, 10 or 2.

    The offset is 0 or 1, or else has two digits and no constant beside it. Columns with few values
    are left to the search for dependencies.
    """
    candidate_columns = [
        j for j in candidate_columns if table.distinct_counts[j] > MAX_RATING_SCALE_SIZE
    ]
    cells = table.rows[:_SCREENING_ROW_COUNT, candidate_columns]
    for pair in _find_monotonic_pairs(cells):
        columns = candidate_columns[pair[0]], candidate_columns[pair[1]]
        x, y = cells[:, pair].T
        if candidates := _screen_logarithms(x, y, table.rows[:, columns]):
            yield from islice(_iter_confirmed_logarithms(table, columns, candidates), 1)


def find_power_pairs(table: SearchTable, candidate_columns: list[int]) -> Iterator[list[int]]:
    """Yield the pairs of which one column seems proportional to the other's square or cube."""
    logarithms = _compute_logarithms(np.abs(table.rows[:_SCREENING_ROW_COUNT, candidate_columns]))
    for pair in _find_monotonic_pairs(logarithms):
        x, y = logarithms[:, pair].T
        if _has_matching_changes(np.outer([2, 3], x), y).any():
            yield sorted(candidate_columns[index] for index in pair)


def _compute_logarithms(values: np.ndarray) -> np.ndarray:
    return np.log(np.where(values > 0, values, np.nan))


def _find_monotonic_pairs(cells: np.ndarray) -> list[list[int]]:
    """Return the ordered pairs of columns whose sampled Kendall correlation is near ±1."""
    differences = np.vstack([cells - np.roll(cells, lag, axis=0) for lag in range(1, 6)])
    signs = np.nan_to_num(np.sign(differences)).astype(np.float32)
    counts = np.abs(signs).T @ np.abs(signs)
    is_monotonic = (np.abs(signs.T @ signs) > _MIN_CONCORDANCE * counts) & (counts > len(cells) / 2)
    np.fill_diagonal(is_monotonic, False)
    return np.argwhere(is_monotonic).tolist()


def _has_matching_changes(predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Test whether each row of `predictions` has most of the changes between the values of `y`."""
    is_observed = ~np.isnan(predictions).all(axis=0) & ~np.isnan(y)
    changes = np.diff(predictions[:, is_observed])
    margins = _MAX_SCREENING_ERROR * np.abs(changes) - np.abs(np.diff(y[is_observed]) - changes)
    return (margins > 0).sum(axis=1) > 2 * (margins < 0).sum(axis=1)


def _screen_logarithms(x: np.ndarray, y: np.ndarray, cells: np.ndarray) -> list[list[float]]:
    """Return each `[slope, offset]` that fits the sample `x` and `y` of the (rows, 2) `cells`."""
    slopes = np.outer([1, -1], list(_FUNCTION_SLOPES.values())).ravel()
    # An offset has the largest effect on the smallest argument.
    min_x, min_y = cells[np.nanargmin(cells[:, 0] + 0 * cells[:, 1])]
    with np.errstate(over="ignore"):
        fitted_offsets = [float(f"{offset:.2g}") for offset in np.exp(min_y / slopes) - min_x]
    offsets = np.r_[np.zeros(len(slopes)), np.ones(len(slopes)), fitted_offsets]
    candidates = np.column_stack([np.tile(slopes, 3), offsets])[np.isfinite(offsets)]
    logarithms = candidates[:, :1] * _compute_logarithms(x + candidates[:, 1:])
    return candidates[_has_matching_changes(logarithms, y)].tolist()


def _iter_confirmed_logarithms(
    table: SearchTable, columns: tuple[int, int], candidates: list[list[float]]
) -> Iterator[LogIdentity]:
    """Yield the identities among `candidates` that the data support, the tightest first."""
    cells = table.rows[:, columns]
    cells = cells[~np.isnan(cells).any(axis=1)]
    argument_error, log_error = (table.profiles[j].rounding_error for j in columns)
    log_error = max(log_error, _MAX_UNEXPLAINED_ERROR * table.profiles[columns[1]].std)
    error_versions = np.array([[0, 0], [0, log_error], [argument_error, log_error]]) * (1 + 1e-9)
    for errors, (slope, offset) in product(error_versions, candidates):
        arguments, logarithms = cells[cells[:, 0] + offset > 0].T
        constants = logarithms - slope * np.log(arguments + offset)
        for constant in dict.fromkeys([0.0, find_shortest_constant(constants, errors[1])]):
            rule = LogIdentity((0, 1), "", slope, offset, constant, errors)
            violation_count = rule.find_violations(cells).sum()
            if violation_count <= compute_violation_limit(len(cells)) and is_significant(
                rule, cells, len(table.columns)
            ):
                rule = replace(rule, columns=columns)
                yield replace(rule, text=_format_logarithm(table, rule))


def _format_logarithm(table: SearchTable, rule: LogIdentity) -> str:
    function_name = next(k for k, slope in _FUNCTION_SLOPES.items() if slope == abs(rule.slope))
    argument, subject = map(table.format_name, rule.columns)
    text = f"{subject} = {'-' * int(rule.slope < 0)}{function_name}({argument}"
    return f"{text}{_format_addend(rule.offset)}){_format_addend(rule.constant)}"


def _format_addend(number: float) -> str:
    return f" {'-' if number < 0 else '+'} {abs(number):.6g}" if number else ""
