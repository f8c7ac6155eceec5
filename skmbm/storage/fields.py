"""The fields that each stored class declares in the current format, and their validation.

Named tuples and dataclasses declare their own. Estimators and plain classes are listed here.
"""

import dataclasses
import pkgutil
import sys
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any

PLAIN_CLASS_FIELDS = {"FlatGraph": "n_states parents hidden table_starts offsets multinomials"}

# The required and the optional attributes of a fitted estimator, besides its parameters.
_COMMON_ATTRIBUTES = "schema_ n_features_in_ notes_", "feature_names_in_"
ESTIMATOR_ATTRIBUTES = {
    "MarkovBlanketModel": (
        "core_ _rows _weights _seed _grouped",
        "rulebook_ _calendar _keys _grouped_rows _group_history _causal_after _input_relevance "
        "_hierarchy _declared_limits _training_weights _series_rules _circular_columns",
    ),
    "GibbsImputer": ("model_ range_ bounds_ indicator_features_ dropped_features_", ""),
    "MarkovBlanketRegressor": (
        "model_ predictor_ n_outputs_ _ranges _is_target_1d",
        "estimator_ _importances _outage_detector _noise_distributions _missingness_shifts",
    ),
    "MarkovBlanketClassifier": (
        "model_ predictor_ n_outputs_ _ranges classes_",
        "estimator_ _importances _outage_detector _is_class_observed",
    ),
    "ParzenConditionalDensity": ("core_ bandwidth_ logarithmic_ slopes_ target_schema_", ""),
    "ParzenDensity": ("core_ bandwidth_ logarithmic_", ""),
    "BayesianNetwork": (
        "_is_imported _model _nodes _seed blankets_ edges_ labels_by_column_ n_iter_ objectives_ "
        "parents_ tables_",
        "",
    ),
    "LatentClassModel": (
        "_column_partition _seed _parameter_table converged_ duplicate_classes_ empty_classes_ "
        "ignored_columns_ labels_by_column_ log_likelihood_ means_ n_classes_ n_iter_ profiles_ "
        "scores_ separation_ std_devs_ weights_",
        "",
    ),
}


def is_skmbm_class(cls: type) -> bool:
    """Return whether `cls` is defined in skmbm."""
    return cls.__module__.startswith("skmbm.")


def get_estimator_base(cls: type) -> type:
    """Return the estimator class `cls`, or its nearest base in skmbm if it is a user's subclass."""
    return next(filter(is_skmbm_class, cls.__mro__))


def get_parameter_defaults(cls: type) -> dict[str, Any]:
    """Return the default of each constructor parameter that skmbm defines for estimator `cls`."""
    parameters = signature(get_estimator_base(cls)).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def get_estimator_attributes(cls: type) -> tuple[frozenset[str], frozenset[str]]:
    """Return the required and the optional attributes of a fitted estimator of class `cls`."""
    required, optional = ESTIMATOR_ATTRIBUTES.get(get_estimator_base(cls).__name__, ("", ""))
    return (
        frozenset(f"{_COMMON_ATTRIBUTES[0]} {required}".split()),
        frozenset(f"{_COMMON_ATTRIBUTES[1]} {optional}".split()),
    )


def get_declared_fields(cls: Any) -> set[str] | None:
    """Return the field names of the non-estimator class `cls`, or None if it declares none."""
    if issubclass(cls, tuple):
        return set(cls._fields)
    if dataclasses.is_dataclass(cls):
        return {field.name for field in dataclasses.fields(cls)}
    if cls.__name__ in PLAIN_CLASS_FIELDS:
        return set(PLAIN_CLASS_FIELDS[cls.__name__].split())
    return None  # Not fitted state, but a result object that a user assigned to an estimator.


def check_object_fields(cls: type, names: Collection[str]) -> None:
    """Raise ValueError unless `names` are exactly the declared fields of `cls`."""
    if (declared := get_declared_fields(cls)) is not None:
        _check_fields(cls, set(names), declared, declared)


def check_estimator_fields(cls: type, names: Collection[str]) -> None:
    """Raise ValueError if `names` has an undeclared attribute of `cls`, or lacks a required one."""
    fitted, optional = get_estimator_attributes(cls)
    parameters = get_parameter_defaults(cls).keys()
    # A user's subclass may replace a parameter by a class attribute.
    required = {name for name in parameters if not hasattr(cls, name)}
    if "schema_" in names or "n_features_in_" in names:
        required |= fitted
    _check_fields(cls, set(names), required, {*parameters, *fitted, *optional})


def _check_fields(cls: type, names: set[str], required: set[str], allowed: set[str]) -> None:
    problems = [f"unknown field {name!r}" for name in sorted(names - allowed)]
    problems += [f"missing field {name!r}" for name in sorted(required - names)]
    if problems:
        raise ValueError(
            f"Cannot load the stored {cls.__name__}: {', '.join(problems)}. The file is corrupt, "
            "or was written by an unreleased version of skmbm."
        )


@cache
def find_class(name: str) -> type:
    """Return the class of skmbm called `name`. Class names are unique within the package."""
    if (cls := _find_imported_class(name)) is not None:
        return cls
    for module in pkgutil.walk_packages(sys.modules["skmbm"].__path__, "skmbm."):
        if module.name not in sys.modules:
            with suppress(ImportError):  # The module needs an optional dependency.
                import_module(module.name)
    if (cls := _find_imported_class(name)) is not None:
        return cls
    raise ValueError(f"Cannot load the stored model: skmbm has no class called {name!r}.")


def _find_imported_class(name: str) -> type | None:
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("skmbm.") and module is not None:
            candidate = vars(module).get(name)
            if isinstance(candidate, type) and candidate.__module__ == module_name:
                return candidate
    return None
