"""The adapter for any table with a column of estimates and a column of standard errors."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from skmbm.analysis.adapters.base import FitResult, TermNames
from skmbm.analysis.scales import SCALES
from skmbm.table.column import format_first_values

# The column titles of marginaleffects, svy, statsmodels, lifelines and broom, as lowercase letters.
_ESTIMATE_TITLES = "estimate", "est", "coef", "dydx", "predicted", "mean"
_STD_ERROR_TITLES = "stderror", "stderr", "standarderror", "se", "secoef", "meanse", "sem"
_LOWER_BOUND_TITLES = "conflow", "lci", "meancilower", "cilower"
_UPPER_BOUND_TITLES = "confhigh", "uci", "meanciupper", "ciupper"


def read_table(table: Any) -> FitResult:
    """Read one term from each row of `table`, a data frame or a mapping of columns."""
    titles = list(table.columns if hasattr(table, "columns") else table.keys())
    estimate_title = _find_title(titles, _ESTIMATE_TITLES)
    std_error_title = _find_title(titles, _STD_ERROR_TITLES)
    if estimate_title is None or std_error_title is None:
        raise ValueError(
            "A table to pool needs a column 'estimate' and a column 'std_error', but it has "
            f"{format_first_values(titles)}."
        )
    estimates = np.asarray(table[estimate_title], np.float64)
    std_errors = np.asarray(table[std_error_title], np.float64)
    df_complete = np.asarray(table["df"], np.float64) if "df" in titles else np.inf
    key_titles = titles[: min(titles.index(estimate_title), titles.index(std_error_title))]
    names = _read_names(table, ["term"] * ("term" in titles) + key_titles)
    df_complete = np.where(np.isnan(df_complete), np.inf, df_complete)
    result = FitResult(names, estimates, std_errors**2, None, df_complete)
    bound_titles = [_find_title(titles, t) for t in (_LOWER_BOUND_TITLES, _UPPER_BOUND_TITLES)]
    if None in bound_titles:
        return result
    bounds = np.array([table[title] for title in bound_titles], np.float64)
    # The table's own intervals show whether its quantities are bounded, as probabilities are.
    for name in "identity", "logit", "log":
        with np.errstate(all="ignore"):
            lower, upper = SCALES[name].forward(bounds) - SCALES[name].forward(estimates)
        if np.allclose(-lower, upper, 1e-6, 0, equal_nan=True) and np.isfinite(upper).any():
            null_value = 0.0 if name == "identity" else np.nan
            return result._replace(interval_scale=name, null_values=null_value)
    return result


def _find_title(titles: Sequence[Hashable], spellings: Sequence[str]) -> Hashable | None:
    by_spelling = {re.sub("[^a-z]", "", str(title).lower()): title for title in titles}
    return next((by_spelling[spelling] for spelling in spellings if spelling in by_spelling), None)


def _read_names(table: Any, key_titles: list[Hashable]) -> TermNames:
    """Return the fewest leading keys that identify a row; else pandas' index, or None."""
    keys = []
    index = getattr(table, "index", None)
    if index is not None and (index.name or index.dtype.kind not in "iu" or not key_titles):
        keys.append(list(index))
    keys += [np.ravel(table[title]).tolist() for title in dict.fromkeys(key_titles)]
    for key_count in range(1, len(keys) + 1):
        names = keys[0] if key_count == 1 else list(zip(*keys[:key_count], strict=True))
        if len(set(names)) == len(names):
            return tuple(names)
    return None
