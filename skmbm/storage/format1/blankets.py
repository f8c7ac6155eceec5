"""Markov blanket estimators of format 1, which are refitted from their stored rows and seed."""

from typing import Any

import numpy as np

from skmbm.storage.records import NOT_CONVERTIBLE, Conversion, Record, is_record, make_dict_record

# Significant digits of a column's largest magnitude that survive standardization and its inverse.
_SIGNIFICANT_DIGITS = 13


def convert_bounds(record: Record) -> Record:
    """Replace infinite `min_value` and `max_value` by None, which is what they meant in 0.1."""
    names = record.keys() & {"min_value", "max_value"}
    return record | {name: _replace_infinities(record[name]) for name in names}


def _replace_infinities(bounds: Any) -> Any:
    if isinstance(bounds, np.ndarray):
        bounds = bounds.tolist()
    if isinstance(bounds, list | tuple):
        return [_replace_infinities(bound) for bound in bounds]
    if is_record(bounds, "dict"):
        return make_dict_record((key, _replace_infinities(value)) for key, value in bounds["items"])
    return None if isinstance(bounds, float) and np.isinf(bounds) else bounds


def _convert_blanket_model(record: Record) -> Record:
    table_model = record["core_"]
    blanket = table_model["blanket"]
    rows = _unstandardize_rows(blanket["table"], table_model["active"], table_model["scaling"])
    return record | {
        "core_": NOT_CONVERTIBLE,
        "_grouped": None,
        "_rows": rows,
        "_weights": np.ones(len(rows)),
        "_seed": blanket["recipe"]["seed"],
    }


def _unstandardize_rows(table: np.ndarray, active: np.ndarray, scaling: Record) -> np.ndarray:
    """Return the encoded rows, given the standardized `table` of the `active` columns."""
    standardized = np.zeros((len(table), len(scaling["centres"])))
    standardized[:, active] = table
    rows = standardized * scaling["scales"] + scaling["centres"]
    ranks = dict(scaling["ranks"]["items"])
    for j, (minimum, maximum) in enumerate(zip(scaling["lowest"], scaling["highest"], strict=True)):
        observed_mask = ~np.isnan(rows[:, j])
        if j in ranks:
            observed_ranks = standardized[observed_mask, j].astype(np.intp)
            rows[observed_mask, j] = np.argsort(ranks[j])[observed_ranks]
        elif maximum > minimum:
            decimals = _SIGNIFICANT_DIGITS - int(np.ceil(np.log10(max(-minimum, maximum))))
            rounded = [round(value, decimals) for value in rows[:, j].tolist()]
            rows[:, j] = np.clip(rounded, minimum, maximum)
        else:
            rows[:, j] = minimum
    return rows


def _convert_predictor(record: Record) -> Record:
    """Keep a wrapped estimator's noise distributions and its mask of observed classes."""
    predictor = record["predictor_"]
    kept_fields = {f"_{name}": predictor.get(name, ()) for name in ("noises", "seen")}
    return record | kept_fields | {"predictor_": NOT_CONVERTIBLE, "_ranges": NOT_CONVERTIBLE}


CONVERSIONS: dict[str, Conversion] = {
    "MarkovBlanketModel": _convert_blanket_model,
    "GibbsImputer": lambda record: record | {"range_": NOT_CONVERTIBLE},
    "MarkovBlanketRegressor": _convert_predictor,
    "MarkovBlanketClassifier": _convert_predictor,
}
