"""The time and the entities of training rows, which decide the folds of `novel_rows`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skmbm.numerics.statistics import estimate_variance_ratio
from skmbm.prediction.defaults import ENCODING_FOLD_COUNT, SUMMARY_ROW_COUNT
from skmbm.table import Column

_YEAR_RANGE = 1800, 2200
_MAX_COUNT_RATIO = 3.0  # Of the rows at one time to the median. Years of birth are less even.
_MIN_TIMED_FRACTION = 0.7  # Of the rows. A sparser year dates an event, not the observation.
_MIN_ENTITY_COUNT = 20
_MAX_ENTITY_FRACTION = 0.1  # Of the rows. A more frequent value is a default, not an entity.
_MIN_REPEATED_FRACTION = 0.8  # Of the rows. Below it, random folds contain many new entities.
_MIN_CONSTANT_FRACTION = 0.95  # Of the pairs of an entity's rows, which agree in a static column.
_MIN_LIFT = 2.0  # Agreement within groups over that by chance, for a column to join a key.
_MAX_CANDIDATE_COUNT = 4
_MIN_VARIANCE_RATIO = 0.02  # Of the target between and within keys. Below it, folds do not matter.


class DeclaredKeys(NamedTuple):
    """The indices of the columns that the parameters `time` and `groups` name."""

    time: int | None = None
    groups: tuple[int, ...] = ()


class FoldKey(NamedTuple):
    """Columns whose equal values must share a fold."""

    is_time: bool
    columns: tuple[int, ...]  # indices in the encoded table
    is_identifier: bool  # whether the values say nothing about a novel row

    def assign_folds(self, values: np.ndarray, seed: int) -> np.ndarray:
        """Return folds for the (rows, columns) key `values`; fold 0 holds the latest times."""
        if self.is_time:
            sort_keys = np.nan_to_num(-values[:, 0], nan=np.inf)
        else:
            codes = _encode_keys(values)
            sort_keys = np.random.default_rng(seed).random(codes.max() + 1)[codes]
        return _split_by_quantile(sort_keys)

    def format_note(self, columns: Sequence[Column]) -> str:
        """Describe the folds, given the table's `columns`."""
        names = ", ".join(repr(columns[j].name) for j in self.columns)
        if self.is_time:
            return f"Rows outside the training period of {names} are validated on blocks of time."
        return (
            f"Rows that share {names} are one entity. New entities are validated on whole groups."
        )


def select_fold_keys(
    X: np.ndarray,
    columns: Sequence[Column],
    inputs: np.ndarray,
    y: np.ndarray,
    declared: DeclaredKeys,
) -> list[FoldKey]:
    """Return the declared or detected keys among the `inputs` of the encoded `X`, the time last.

    `y` holds the (rows, outputs) encoded targets.
    """
    if len(X) < 2 * _MIN_ENTITY_COUNT:
        return []
    time = declared.time
    if time is None:
        time = _detect_time(X, columns, np.setdiff1d(inputs, declared.groups).tolist(), y)
    keys = [FoldKey(False, (j,), True) for j in declared.groups]
    if not keys:
        candidates = [j for j in inputs.tolist() if j != time]
        keys = _detect_entities(X, columns, candidates, y)
    if time is not None:
        keys.append(FoldKey(True, (time,), True))
    return [
        key for key in keys if key.columns[0] in inputs and _has_enough_values(X[:, key.columns])
    ]


def _has_enough_values(values: np.ndarray) -> bool:
    """Return whether no key, nor NaN, holds so many rows that a fold model could lack the rest."""
    counts = np.bincount(_encode_keys(np.nan_to_num(values, nan=np.inf)))
    return bool(counts.max() < len(values) / 2)


def _encode_keys(values: np.ndarray) -> np.ndarray:
    """Return a code for each distinct row of `values`; a row with NaN has its own code."""
    codes = np.zeros(len(values), np.intp)
    for column_values in values.T:
        column_codes = np.unique(column_values, return_inverse=True, equal_nan=False)[1]
        codes = _combine_codes(codes, column_codes)
    return codes


def _combine_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _split_by_quantile(sort_keys: np.ndarray) -> np.ndarray:
    levels = np.arange(1, ENCODING_FOLD_COUNT) / ENCODING_FOLD_COUNT
    boundaries = np.unique(np.quantile(sort_keys, levels, method="lower"))
    return boundaries.searchsorted(sort_keys).astype(np.int16)


def _detect_time(
    X: np.ndarray, columns: Sequence[Column], inputs: list[int], y: np.ndarray
) -> int | None:
    """Return the most complete date, else a year or a counter with which `y` changes."""
    if dates := [j for j in inputs if columns[j].kind in ("date", "datetime")]:
        # The time of an observation is later than other dates in its row, such as that of birth.
        return max(dates, key=lambda j: _score_date(X[:, j], columns[j]))
    for j in inputs:
        if not columns[j].is_integer:
            continue
        rows = np.flatnonzero(~np.isnan(X[:, j]))
        times = X[rows, j]
        if (
            len(rows) >= _MIN_TIMED_FRACTION * len(X)
            and _is_year_or_counter(times)
            and _compute_variance_ratio(_split_by_quantile(times), y[rows]) > _MIN_VARIANCE_RATIO
        ):
            return j
    return None


def _score_date(values: np.ndarray, column: Column) -> tuple[float, float]:
    observed_fraction = round(float(np.mean(~np.isnan(values))), 1)
    median = column.decode(np.nanmedian(values)).astype("M8[s]")
    return observed_fraction, float(median.astype(np.int64))


def _is_year_or_counter(values: np.ndarray) -> bool:
    times, counts = np.unique(values, return_counts=True)
    if len(times) < ENCODING_FOLD_COUNT or counts.max() > _MAX_COUNT_RATIO * np.median(counts):
        return False
    if _YEAR_RANGE[0] <= times[0] and times[-1] <= _YEAR_RANGE[1]:
        return True
    # A sorted integer that repeats is more often the id of an entity.
    return bool((np.diff(values) > 0).all())


def _detect_entities(
    X: np.ndarray, columns: Sequence[Column], inputs: list[int], y: np.ndarray
) -> list[FoldKey]:
    """Return the key, if any, that repeats in most rows and explains the most of `y`."""
    stride = len(X) // SUMMARY_ROW_COUNT + 1
    sample_size = len(X[::stride])
    codes = {
        j: _encode_keys(X[:, [j]])
        for j in inputs
        if len(np.unique(X[::stride, j])) < sample_size or columns[j].labels
    }
    match_rates = {j: _count_pairs(c) / (len(X) * (len(X) - 1)) for j, c in codes.items()}
    candidates = [j for j in sorted(codes, key=match_rates.__getitem__) if _is_repeated(codes[j])]
    ratios = {}
    for j in candidates[:_MAX_CANDIDATE_COUNT]:
        if key_columns := (j,) if columns[j].labels else _grow_key(j, codes, match_rates):
            key = FoldKey(False, key_columns, bool(columns[j].labels))
            ratios[key] = _compute_variance_ratio(_encode_keys(X[:, key_columns]), y)
    keys = sorted(ratios, key=lambda key: ratios[key] * (1 + key.is_identifier), reverse=True)
    return [key for key in keys[:1] if ratios[key] > _MIN_VARIANCE_RATIO]


def _grow_key(
    start: int, codes: dict[int, np.ndarray], match_rates: dict[int, float]
) -> tuple[int, ...]:
    """Add columns to `start` until its groups have static columns; return () if they never do."""
    key_columns = [start]
    key_codes = codes[start]
    while _is_repeated(key_codes):
        pair_count = _count_pairs(key_codes)
        agreements = {
            j: _count_pairs(_combine_codes(key_codes, codes[j])) / pair_count
            for j in codes
            if j not in key_columns and match_rates[j] > 0
        }
        static_columns = [
            j
            for j, agreement in agreements.items()
            if 1 - agreement < (1 - _MIN_CONSTANT_FRACTION) * (1 - match_rates[j])
        ]
        # One static column may be a function of the key, as a band is of an age.
        if static_columns and len(key_columns) + len(static_columns) > 2:
            return tuple(key_columns)
        lifts = {j: agreements[j] / match_rates[j] for j in agreements if j not in static_columns}
        if max(lifts.values(), default=0) < _MIN_LIFT:
            break
        key_columns.append(max(lifts, key=lambda j: (lifts[j] >= _MIN_LIFT, agreements[j])))
        key_codes = _combine_codes(key_codes, codes[key_columns[-1]])
    return ()


def _count_pairs(codes: np.ndarray) -> float:
    counts = np.bincount(codes)
    return float(counts @ (counts - 1))


def _is_repeated(codes: np.ndarray) -> bool:
    counts = np.bincount(codes)
    return bool(
        np.count_nonzero(counts > 1) >= _MIN_ENTITY_COUNT
        and counts.max() <= _MAX_ENTITY_FRACTION * len(codes)
        and counts[counts > 1].sum() >= _MIN_REPEATED_FRACTION * len(codes)
    )


def _compute_variance_ratio(codes: np.ndarray, y: np.ndarray) -> float:
    """Return the variance ratio of the first outputs of `y`, less twice its standard error."""
    group_count = codes.max() + 1
    standard_error = np.sqrt(2 * group_count) / len(codes)
    outputs = y.T[:_MAX_CANDIDATE_COUNT].astype(np.float64)
    return max(estimate_variance_ratio(codes, output) for output in outputs) - 2 * standard_error
