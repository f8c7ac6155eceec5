"""The common form of the result of one analysis of one imputed table."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

TermNames = tuple[Hashable, ...] | None


class FitResult(NamedTuple):
    """The estimates of one analysis of one imputed table.

    Attributes
    ----------
    names : tuple or None
    estimates, variances : ndarray of shape (terms,) or ()
    covariance : ndarray of shape (terms, terms), or None
    df_complete : float or ndarray of shape (terms,)
    null_values : float or ndarray of shape (terms,)
        The values that p-values test. NaN where no test is meaningful.
    interval_scale : str
        The key in `SCALES` on which an interval is symmetric.
    default_transform : str or None
        The scale on which to pool, if the normal approximation holds only there.
    component_mask, positive_mask : bool or ndarray of shape (terms,)
        The (co)variances of random effects, and the variances among them.
    statistics : dict or None
        Further numbers that describe the fit, such as R².
    bases : dict or None
        For each formula factor, the state that its transforms learned from the table, as text.
    row_checksums : ndarray or None
        One number for each row of the model's data, which shows the rows that imputation changed.
    """

    names: TermNames
    estimates: np.ndarray
    variances: np.ndarray
    covariance: np.ndarray | None = None
    df_complete: float | np.ndarray = np.inf
    null_values: float | np.ndarray = 0.0
    interval_scale: str = "identity"
    default_transform: str | None = None
    component_mask: np.ndarray | bool = False
    positive_mask: np.ndarray | bool = False
    statistics: dict[str, float] | None = None
    bases: dict[str, str] | None = None
    row_checksums: np.ndarray | None = None


def build_fit_result(names: TermNames, estimates: Any, covariance: Any, df: float) -> FitResult:
    """Return the result with `estimates`, whose `covariance` is a matrix or its diagonal."""
    estimates = np.ravel(np.asarray(estimates, np.float64))
    matrix = np.array(covariance, np.float64, ndmin=1)
    if matrix.shape not in (estimates.shape, 2 * estimates.shape):
        raise ValueError(
            f"The model has {len(estimates)} parameters and a covariance of shape {matrix.shape}, "
            "which pool cannot match. Pass its estimates and variances as arrays."
        )
    if matrix.ndim == 1:
        return FitResult(names, estimates, matrix, None, max(df, 1))
    return FitResult(names, estimates, np.diag(matrix), matrix, max(df, 1))


def get_term_names(values: Any) -> TermNames:
    """Return the labels of a series, a mapping or a data frame's columns."""
    return tuple(values.keys()) if hasattr(values, "keys") else None


def recover_null_values(estimates: Any, std_errors: Any, t_statistics: Any) -> np.ndarray:
    """Return the hypothesized values of t tests, which their results do not keep."""
    null_values = np.nan_to_num(estimates - t_statistics * std_errors)
    return np.where(np.isclose(null_values + estimates, estimates, 1e-9, 0), 0.0, null_values)


def count_cox_units(events: Any, clusters: Any) -> int:
    """Count the `events`, which carry a Cox model's information, or the `clusters` if fewer."""
    n_events = int(np.count_nonzero(events))
    return n_events if clusters is None else min(n_events, len(set(clusters)))


def read_bases(model_spec: Any) -> dict[str, str]:
    """Return the learned state of each factor of `model_spec`, from patsy or from formulaic."""
    states: dict[str, list[Mapping]] = {
        factor.name(): [vars(transform) for transform in info.state["transforms"].values()]
        for factor, info in getattr(model_spec, "factor_infos", {}).items()
    }
    states |= {name: [state] for name, state in getattr(model_spec, "transform_state", {}).items()}
    return {
        name: repr([np.asarray(value, object).tolist() for s in state for value in s.values()])
        for name, state in states.items()
    }
