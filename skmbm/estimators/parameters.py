"""Validation of the Markov blanket estimators' parameters into a `ModelConfig`."""

import sys
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor

from skmbm._runtime.memory import attach_memory
from skmbm._runtime.parallel import Workers
from skmbm._runtime.validation import check_choice, check_integer, check_number
from skmbm._runtime.warning import warn_caller
from skmbm.models.blanket.chain_config import ChainConfig
from skmbm.models.blanket.config import FAMILIES, JOINT_FAMILIES, ConditionalConfig, ModelConfig
from skmbm.models.blanket.gibbs import UPDATE_ORDERS
from skmbm.models.defaults import choose_training_row_count
from skmbm.models.parzen.bandwidth import MAX_KERNELS, BandwidthConfig
from skmbm.table import Schema
from skmbm.table.alignment import convert_labelled_series

DEFAULT_CHAIN_COUNT = 32


def create_workers(estimator: Any) -> Workers:
    """Validate `n_jobs` and `verbose` of `estimator`, and return its `Workers`."""
    if estimator.n_jobs is not None and check_integer("n_jobs", estimator.n_jobs) == 0:
        raise ValueError("n_jobs must be None or an integer other than 0, got 0.")
    if not isinstance(estimator.verbose, bool):
        check_integer("verbose", estimator.verbose, 0)
    return Workers(estimator.n_jobs, estimator.verbose)


def create_fit_workers(estimator: Any) -> Workers:
    """Return the `Workers` of `estimator`, with the cache of its `memory`."""
    return attach_memory(create_workers(estimator), estimator.memory)


def get_fit_random_state(estimator: Any) -> Any:
    """Return `random_state`, or 0 if it is None under `memory`: a new seed would never hit."""
    is_unseeded = estimator.random_state is None and estimator.memory is not None
    return 0 if is_unseeded else estimator.random_state


def validate_bandwidths(
    estimator: Any, schema: Schema, column_indices: np.ndarray
) -> BandwidthConfig:
    """Validate `bandwidth`, `bandwidth_scale` and `max_kernels` for `column_indices`."""
    bandwidth = estimator.bandwidth
    fixed_bandwidths = None
    if not isinstance(bandwidth, str) or bandwidth != "loo":
        if isinstance(bandwidth, str) or not isinstance(bandwidth, Real | Iterable):
            raise ValueError(
                f"bandwidth must be 'loo', a number or one for each column, got {bandwidth!r}."
            )
        column_bandwidths = broadcast_to_columns("bandwidth", bandwidth, schema)
        fixed_bandwidths = np.array(
            [
                check_number("bandwidth", column_bandwidth, 0, strict=True)
                for column_bandwidth in column_bandwidths
            ]
        )
    max_kernels = sys.maxsize // 2 if estimator.max_kernels is None else estimator.max_kernels
    return BandwidthConfig(
        None if fixed_bandwidths is None else fixed_bandwidths[column_indices],
        check_number("bandwidth_scale", estimator.bandwidth_scale, 0, strict=True),
        check_integer("max_kernels", max_kernels, 1),
    )


def broadcast_to_columns(name: str, value: Any, schema: Schema, default: Any = None) -> list[Any]:
    """Broadcast `value`, a scalar, sequence or dict by column, to the `schema` columns."""
    n_columns = len(schema.columns)
    value = convert_labelled_series(value, schema.names)
    if isinstance(value, Mapping):
        values_by_index = {
            get_column_index(name, column, schema): entry for column, entry in value.items()
        }
        return [values_by_index.get(j, default) for j in range(n_columns)]
    if np.ndim(value) == 0:
        return [value] * n_columns
    if np.ndim(value) > 1 or len(value) != n_columns:
        raise ValueError(
            f"{name} must be one value, or one for each of the {n_columns} columns, but it has "
            f"shape {np.shape(value)}."
        )
    return list(value)


def encode_column_values(name: str, value: Any, schema: Schema, default: float) -> np.ndarray:
    """Encode parameter `name` per column; a scalar `value` skips date and time columns."""
    encoded_values = np.full(len(schema.columns), default)
    is_mapping = isinstance(value, Mapping)
    is_scalar = np.ndim(value) == 0
    for j, entry in enumerate(broadcast_to_columns(name, value, schema)):
        column = schema.columns[j]
        if entry is None or (column.kind != "number" and is_scalar and not is_mapping):
            continue
        if not column.labels:
            try:
                encoded_values[j] = column.encode_value(entry)
            except (TypeError, ValueError) as error:
                raise ValueError(f"In {name}: {error}") from None
        elif is_mapping:
            raise ValueError(f"In {name}: column {column.name!r} holds labels, not numbers.")
    return encoded_values


def validate_bounds(min_value: Any, max_value: Any, schema: Schema) -> np.ndarray:
    """Validate the bounds and return them with shape (2, n_columns), NaN where unset."""
    lower = encode_column_values("min_value", min_value, schema, np.nan)
    upper = encode_column_values("max_value", max_value, schema, np.nan)
    for j in np.flatnonzero(lower >= upper):
        raise ValueError(
            f"Column {schema.names[j]!r}: min_value ({lower[j]}) must be < max_value ({upper[j]})."
        )
    return np.array([lower, upper])


def get_column_index(name: str, column: Any, schema: Schema) -> int:
    """Return the index of `column` in `schema`; errors cite the parameter `name`."""
    try:
        return schema.get_column_index(column)
    except ValueError as error:
        raise ValueError(f"In {name}: {error}") from None


def build_model_config(estimator: Any, schema: Schema, active_columns: np.ndarray) -> ModelConfig:
    """Validate the parameters of `estimator`, and remap them to `active_columns`."""
    families = _resolve_families(estimator.conditional, schema)
    blankets = _resolve_blankets(estimator, schema)
    joint_family = estimator.conditional if estimator.conditional in JOINT_FAMILIES else "auto"
    conditional_configs = []
    for active_index, column_index in enumerate(active_columns.tolist()):
        if families[column_index] != joint_family or column_index in blankets:
            input_mask = np.isin(active_columns, blankets.get(column_index, active_columns)) & (
                active_columns != column_index
            )
            conditional_configs.append(
                ConditionalConfig(active_index, families[column_index], np.flatnonzero(input_mask))
            )
    if joint_family == "auto" and len(conditional_configs) == len(active_columns):
        joint_family = "mixture"  # The joint model then only initialises the chains.
    chain_config = ChainConfig(
        check_integer("n_chains", estimator.n_chains, 1),
        check_integer("n_sweeps", estimator.n_sweeps, 1),
        check_choice("order", estimator.order, UPDATE_ORDERS),
    )
    bandwidth_config = validate_bandwidths(estimator, schema, active_columns)
    return ModelConfig(
        joint_family, tuple(conditional_configs), bandwidth_config, chain_config, estimator._seed
    )


def check_unused_parameters(
    estimator: Any, schema: Schema, estimator_name: str, draws_inputs: bool = False
) -> None:
    """Reject unused kernel parameters, and warn if `n_chains` is set but unused.

    `estimator_name` is the public class name for messages. `draws_inputs` is True if
    that estimator uses chains itself, to sample missing inputs.
    """
    conditional = estimator.conditional
    bandwidth_config = validate_bandwidths(estimator, schema, np.arange(0))
    families = _resolve_families(conditional, schema)
    n_columns = len(schema.columns)
    row_limits = {
        choose_training_row_count(n_columns, max_kernels, False)
        for max_kernels in (bandwidth_config.max_kernels, MAX_KERNELS)
    }
    is_set = {
        "bandwidth": bandwidth_config.fixed is not None,
        "bandwidth_scale": bandwidth_config.scale != 1,
        # A large `max_kernels` also raises the number of stored training rows.
        "max_kernels": bandwidth_config.max_kernels != MAX_KERNELS and len(row_limits) == 1,
    }
    if any(is_set.values()) and not any(family in ("auto", "parzen") for family in families):
        name = next(name for name in is_set if is_set[name])
        raise ValueError(
            f"{estimator_name} would ignore {name}={getattr(estimator, name)!r} with "
            f'{conditional=}, since only "auto" and "parzen" have kernels. '
            f"Leave {name} at its default."
        )
    joint_family = conditional if conditional in JOINT_FAMILIES else "auto"
    uses_chains = (
        draws_inputs or estimator.blankets or any(family != joint_family for family in families)
    )
    if (
        not uses_chains
        and (n_chains := check_integer("n_chains", estimator.n_chains, 1)) != DEFAULT_CHAIN_COUNT
    ):
        warn_caller(
            f"{estimator_name} ignores {n_chains=} with {conditional=}, whose predictions need "
            "no chains. sample_imputations runs one chain for each table."
        )


def warn_of_unused_bandwidths(model: Any, schema: Schema, estimator_name: str) -> None:
    """Warn if bandwidths are set for a predictor's `model`, which only draws missing inputs."""
    bandwidth_config = validate_bandwidths(model, schema, np.arange(0))
    is_set = bandwidth_config.fixed is not None or bandwidth_config.scale != 1
    if is_set and "parzen" not in _resolve_families(model.conditional, schema):
        warn_caller(
            f"bandwidth and bandwidth_scale do not change the predictions of a {estimator_name} "
            'that has an estimator, unless conditional="parzen" draws its missing inputs.'
        )


def _resolve_families(conditional: Any, schema: Schema) -> list[Any]:
    """Return each column's family; one estimator applies only to compatible columns."""
    is_mapping = isinstance(conditional, Mapping)
    column_families = (
        broadcast_to_columns("conditional", conditional, schema, "auto") if is_mapping else None
    )
    families = []
    for j, column in enumerate(schema.columns):
        family = conditional if column_families is None else column_families[j]
        if not isinstance(family, BaseEstimator):
            if not isinstance(family, str) or family not in FAMILIES:
                raise ValueError(
                    f"conditional must be one of {', '.join(map(repr, FAMILIES))}, a scikit-learn "
                    f"estimator, or a dict of these by column, got {family!r}."
                )
            families.append(family)
            continue
        is_probabilistic_classifier = is_classifier(family) and hasattr(family, "predict_proba")
        if is_probabilistic_classifier if column.labels else is_regressor(family):
            families.append(clone(family))
        elif not is_mapping and (is_probabilistic_classifier or is_regressor(family)):
            families.append("auto")
        else:
            required_type = "a classifier with predict_proba" if column.labels else "a regressor"
            raise ValueError(
                f"conditional: column {column.name!r} needs {required_type}, got {family!r}."
            )
    return families


def _resolve_blankets(estimator: Any, schema: Schema) -> dict[int, list[int]]:
    blankets = {} if estimator.blankets is None else estimator.blankets
    if not isinstance(blankets, Mapping) or any(
        isinstance(inputs, str) or not isinstance(inputs, Iterable) for inputs in blankets.values()
    ):
        raise ValueError(
            f"blankets must be None or a dict from a column to a list of columns, got {blankets!r}."
        )
    return {
        get_column_index("blankets", column, schema): [
            get_column_index("blankets", i, schema) for i in inputs
        ]
        for column, inputs in blankets.items()
    }
