"""Warnings that are attributed to the line of user code that called skmbm."""

import contextlib
import functools
import inspect
import os
import warnings

import joblib
import sklearn

# Frames of these packages and modules can lie between the caller and the warning.
_LIBRARY_PREFIXES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(os.path.dirname(package.__file__) + os.sep for package in (sklearn, joblib)),
    *(inspect.getfile(module).removesuffix("py") for module in (contextlib, functools)),
)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Emit `message` at the innermost frame outside skmbm and scikit-learn."""
    warnings.warn(message, category, skip_file_prefixes=_LIBRARY_PREFIXES)
