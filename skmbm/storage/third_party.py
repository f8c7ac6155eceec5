"""Third-party estimators, which may have been stored by an earlier release of their library."""

from inspect import Parameter, signature
from typing import Any

from sklearn.base import BaseEstimator


def set_missing_parameters(value: Any) -> None:
    """Set each absent constructor parameter to its default, in every estimator within `value`.

    scikit-learn's `clone` and `repr` fail on an estimator that lacks a parameter.
    """
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, BaseEstimator):
        parameters = signature(type(value).__init__).parameters
        for name, parameter in parameters.items():
            if parameter.default is not Parameter.empty and not hasattr(value, name):
                setattr(value, name, parameter.default)
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        for item in value:
            set_missing_parameters(item)
