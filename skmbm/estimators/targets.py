"""Encoding of the targets `y` as additional columns of the input table."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_series

from skmbm._runtime.validation import check_number
from skmbm.estimators.parameters import broadcast_to_columns, get_column_index
from skmbm.prediction.fold_keys import DeclaredKeys
from skmbm.table import Column, Schema
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.column import prefix_column_errors
from skmbm.table.column_data import ColumnData
from skmbm.table.containers import are_feature_names

MAX_CLASS_COUNT = 1000  # Each row gets one probability per class.


def generate_target_names(
    input_names: tuple[Hashable, ...], preferred_names: tuple[Hashable, ...]
) -> list[Hashable]:
    """Return unique target names: strings if `input_names` are strings, else indices."""
    names = list(input_names)
    for name in preferred_names:
        if are_feature_names(input_names):
            stem = name if name and isinstance(name, str) else "target"
            candidates: Iterable[Hashable] = chain([stem], (f"{stem}_{i}" for i in count(1)))
        else:
            candidates = count(len(names))
        names.append(next(candidate for candidate in candidates if candidate not in names))
    return names[len(input_names) :]


def encode_targets(
    y: TableAdapter, X: TableAdapter, schema: Schema, is_categorical: bool
) -> tuple[Schema, list[np.ndarray]]:
    """Return the schema of X followed by the targets, and each target encoded."""
    if y.shape[0] != X.shape[0]:
        raise ValueError(f"X has {X.shape[0]} rows, but y has {y.shape[0]}.")
    columns = []
    dtypes = []
    encoded = []
    for j, name in enumerate(generate_target_names(schema.names, y.names)):
        with prefix_column_errors(y.names[j] if y.names[j] or y.shape[1] > 1 else "y"):
            cells = y.get_column_data(j)
            if cells.value_type == "nothing":
                raise ValueError("every value of the target is missing (NaN)")
            column = (_create_categorical_column if is_categorical else _create_numeric_column)(
                name, cells
            )
            encoded.append(column.encode(cells))
        columns.append(column)
        dtypes.append(
            X.create_column(cells if is_categorical else ColumnData.from_array(encoded[-1])).dtype
        )
    return schema.append_columns(columns, dtypes), encoded


def _create_numeric_column(name: Hashable, cells: ColumnData) -> Column:
    column = Column(name)
    if not column.accepts_data(cells):
        raise ValueError(
            f"a regressor's target must hold numbers, not {cells.value_type} values. Convert it, "
            "or use MarkovBlanketClassifier for labels"
        )
    values = column.encode(cells)
    return replace(column, is_integer=not (np.floor(values) < values).any())


def _create_categorical_column(name: Hashable, cells: ColumnData) -> Column:
    if cells.value_type == "number" and cells.storage != "category":
        values = Column(name).encode(cells)
        if (np.floor(values) < values).any():
            raise ValueError(
                "Unknown label type: continuous. Use MarkovBlanketRegressor for a number, or give "
                "the classes as text or in a categorical dtype"
            )
    column = Column.from_data(name, replace(cells, ordered=False), is_declared=True)
    if len(column.labels) > MAX_CLASS_COUNT:
        raise ValueError(
            f"it has {len(column.labels):,} classes, and the limit is {MAX_CLASS_COUNT:,}"
        )
    return column


def apply_class_weights(
    class_weight: Any, columns: Sequence[Column], codes: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    """Multiply `weights` by the class weights of `codes`, of shape (n_rows, n_targets)."""
    weight_specs = class_weight if isinstance(class_weight, list) else [class_weight] * len(columns)
    weight_specs = [spec.to_dict() if is_pandas_series(spec) else spec for spec in weight_specs]
    is_valid = all(
        isinstance(weight_spec, Mapping) or weight_spec == "balanced"
        for weight_spec in weight_specs
    )
    if not is_valid or len(weight_specs) != len(columns):
        raise ValueError(
            "class_weight must be None, 'balanced', a dict from class to weight, or a list with "
            f"one dict for each of the {len(columns)} targets, got {class_weight!r}."
        )
    base_weights = np.ones(len(codes)) if weights is None else weights
    row_weights = base_weights.copy()
    for weight_spec, column, target_codes in zip(weight_specs, columns, codes.T, strict=True):
        observed_mask = ~np.isnan(target_codes)
        labels = column.get_label_array().tolist()
        observed_codes = target_codes[observed_mask].astype(np.intp)
        if weight_spec == "balanced":
            class_weight_sums = np.bincount(
                observed_codes, base_weights[observed_mask], len(labels)
            )
            factors = class_weight_sums[class_weight_sums > 0].mean() / np.where(
                class_weight_sums > 0, class_weight_sums, np.inf
            )
        else:
            # As in scikit-learn, unknown keys are accepted if every class has a key, since a
            # cross-validation fold may lack a class.
            if (unknown_classes := weight_spec.keys() - set(labels)) and set(
                labels
            ) - weight_spec.keys():
                raise ValueError(
                    f"class_weight names {unknown_classes}, but the classes are {labels}."
                )
            factors = np.array(
                [check_number("class_weight", weight_spec.get(k, 1), 0) for k in labels]
            )
        row_weights[observed_mask] *= factors[observed_codes]
    return row_weights


def validate_fold_keys(estimator: Any, schema: Schema) -> DeclaredKeys:
    """Return the indices in `schema` of the `time` and `groups` of a predictor."""
    groups = estimator.groups
    groups = [] if groups is None else groups if isinstance(groups, list) else [groups]
    time = None if estimator.time is None else get_column_index("time", estimator.time, schema)
    keys = DeclaredKeys(time, tuple(get_column_index("groups", j, schema) for j in groups))
    if time in keys.groups:
        raise ValueError(f"groups and time both name column {estimator.time!r}.")
    if time is not None and schema.columns[time].labels and not schema.columns[time].ordered:
        raise ValueError(
            f"In time: column {schema.names[time]!r} holds labels without an order. It must hold "
            "numbers, dates, durations or ordered categories."
        )
    return keys


def remap_parameters(estimator: Any, input_schema: Schema, joint_schema: Schema) -> dict[str, Any]:
    """Remap parameters whose indices and lengths refer to X onto `joint_schema`."""
    target_names = joint_schema.names[len(input_schema.names) :]

    def resolve_column_name(parameter: str, column: Any) -> Hashable:
        is_target = isinstance(column, Hashable) and column in target_names
        return (
            column
            if is_target
            else input_schema.names[get_column_index(parameter, column, input_schema)]
        )

    remapped: dict[str, Any] = {
        "categorical_features": [column.name for column in joint_schema.columns if column.labels],
        # A predictor's keys set its folds only; the joint model treats rows as independent.
        "groups": None,
        "time": None,
    }
    if isinstance(estimator.conditional, Mapping):
        families = estimator.conditional.items()
        remapped["conditional"] = {
            resolve_column_name("conditional", key): family for key, family in families
        }
    if isinstance(estimator.bandwidth, Mapping):
        by_name = {
            resolve_column_name("bandwidth", key): check_number("bandwidth", value, 0, strict=True)
            for key, value in estimator.bandwidth.items()
        }
        median = np.median([*by_name.values()] or np.nan)
        remapped["bandwidth"] = dict.fromkeys(target_names, median) | by_name
    if isinstance(estimator.blankets, Mapping):
        remapped["blankets"] = {
            resolve_column_name("blankets", key): [
                resolve_column_name("blankets", column) for column in permitted_inputs
            ]
            if isinstance(permitted_inputs, Iterable) and not isinstance(permitted_inputs, str)
            else permitted_inputs
            for key, permitted_inputs in estimator.blankets.items()
        }
    bandwidths = np.asarray(estimator.bandwidth)
    if is_pandas_series(estimator.bandwidth):
        bandwidths = np.array(broadcast_to_columns("bandwidth", estimator.bandwidth, input_schema))
    if bandwidths.shape == (len(input_schema.names),) and bandwidths.dtype.kind in "iuf":
        remapped["bandwidth"] = np.r_[
            bandwidths, np.repeat(np.median(bandwidths), len(target_names))
        ]
    return remapped
