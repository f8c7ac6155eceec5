"""Base class of the estimators that take tabular input."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from skmbm import storage
from skmbm._runtime.random import draw_seed
from skmbm._runtime.validation import check_integer
from skmbm.table import Schema, convert_table, wrap_table
from skmbm.table.containers import are_feature_names


def atomic_fit[Fit: Callable[..., Any]](fit: Fit) -> Fit:
    """Wrap `fit` so that an exception or an interrupt restores the estimator's state.

    `fit` must rebind attributes and must not mutate the existing ones in place.
    """

    @wraps(fit)
    def fit_with_rollback(self: Any, *args: Any, **kwargs: Any) -> Any:
        previous_state = dict(self.__dict__)
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = previous_state
            raise

    return cast(Fit, fit_with_rollback)


class TableEstimator(BaseEstimator):
    """Base class for tables with missing values, categorical columns and dates."""

    def __getstate__(self) -> dict[str, Any]:
        return storage.to_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, is_stale = storage.from_state(type(self), state)
        self.__dict__.update(attributes)
        if is_stale:
            # The original fit already emitted these.
            with warnings.catch_warnings(action="ignore"):
                self._refit()
            storage.warn_of_refit(state)

    def _refit(self) -> None:
        """Fit again on all stored rows, after a migration could not convert the fitted state."""

    def __sklearn_tags__(self) -> Tags:
        # The "string" tag would declare support for any object, and "categorical" means integer
        # codes only, so neither is set.
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit_schema(self, X: Any, **overrides: Any) -> np.ndarray:
        """Set `schema_`, `n_features_in_` and `feature_names_in_`, and return X encoded."""
        table = wrap_table(X)
        options = {
            name: getattr(self, name)
            for name in ("categorical_features", "missing_values")
            if hasattr(self, name)
        }
        self._set_schema(Schema.learn(table, **options | overrides))
        return self.schema_.encode(table)

    def _set_schema(self, schema: Schema) -> None:
        """Set `schema_`, `n_features_in_` and `feature_names_in_`."""
        self.schema_ = schema
        self.n_features_in_ = len(schema.names)
        if are_feature_names(schema.names):
            self.feature_names_in_ = np.array(schema.names, dtype=object)
        else:
            self.__dict__.pop("feature_names_in_", None)

    def _encode_table(self, X: Any) -> np.ndarray:
        """Check that the estimator is fitted and that the columns match, and encode `X`."""
        if not hasattr(self, "schema_"):
            check_is_fitted(self, "schema_")
        table = wrap_table(X)
        if table.names != self.schema_.names:
            # scikit-learn formats the errors and warnings, but rejects names of mixed types.
            validation_input = (
                table.native if are_feature_names(table.names) else np.empty((0, table.shape[1]))
            )
            validate_data(self, validation_input, reset=False, skip_check_array=True)
        return self.schema_.encode(table)

    def _validate_sample_arguments(self, n_samples: int, random_state: Any) -> tuple[int, int]:
        """Return `n_samples`, and a seed from `random_state` or, if None, the estimator's."""
        check_is_fitted(self)
        n_samples = check_integer("n_samples", n_samples, 1)
        return n_samples, draw_seed(self.random_state if random_state is None else random_state)

    def _format_output(self, table: Any) -> Any:
        """Convert the output `table` of `transform` to the container set by `set_output`."""
        # `set_output` has no public getter; this is the attribute that `clone` copies.
        output_format = getattr(self, "_sklearn_output_config", {}).get("transform")
        output_format = output_format or get_config()["transform_output"]
        return convert_table(
            table, output_format if output_format in ("pandas", "polars") else "numpy"
        )
