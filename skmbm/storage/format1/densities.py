"""Parzen densities of format 1, whose kernels had equal weights and unbounded support."""

import numpy as np

from skmbm.storage.records import TYPE_KEY, Conversion, Record, drop_fields


def make_real_space(units: Record) -> Record:
    """Return the `KernelSpace` record of ``support="real"`` for the `Units` record `units`."""
    n_columns = len(units["scaling"]["centres"])
    bounds = {
        TYPE_KEY: "Range",
        "ends": np.tile([[-np.inf], [np.inf]], n_columns),
        "slack": np.zeros((2, n_columns)),
        "step": np.ones(n_columns),
    }
    logarithmic = np.zeros(n_columns, bool)
    return {TYPE_KEY: "KernelSpace", "units": units, "logarithmic": logarithmic, "bounds": bounds}


def _convert_table(record: Record) -> Record:
    space = make_real_space(record["frame"] | {TYPE_KEY: "Units"})
    return drop_fields(record, "frame") | {"space": space}


def _convert_estimator(record: Record) -> Record:
    return record | {"support": "real", "logarithmic_": np.zeros(len(record["bandwidth_"]), bool)}


CONVERSIONS: dict[str, Conversion] = {
    "ConditionalTable": _convert_table,
    "JointTable": _convert_table,
    "Kernels": lambda record: record | {"weights": None},
    "ParzenConditional": lambda record: record | {"log_unit": 0.0},
    "ParzenConditionalDensity": _convert_estimator,
    "ParzenDensity": _convert_estimator,
}
