"""The regression from which a numeric target's boundary slopes are estimated."""

import numpy as np

from skmbm._runtime.random import generate_seeds
from skmbm.calibration.extrapolation import BoundarySlopes
from skmbm.models.blanket.model import BlanketModel
from skmbm.models.indicators import fit_indicators
from skmbm.numerics.statistics import scale_to_effective_sample_size
from skmbm.prediction.completion import sample_missing_inputs


def fit_boundary_slopes(
    blanket: BlanketModel,
    inputs: np.ndarray,
    column: int,
    passthrough_missing_mask: np.ndarray,
    row_mask: np.ndarray | bool = True,
) -> BoundarySlopes:
    """Fit to `row_mask` of `blanket`, sampling missing `inputs` except in passthrough columns."""
    observed_mask = ~np.isnan(blanket.X_train[:, column]) & row_mask
    rows = blanket.X_train[observed_mask]
    y = blanket.X_train[observed_mask, column]
    seeds = generate_seeds(len(rows), blanket.config.seed)
    sample_missing_inputs(blanket, rows, inputs, passthrough_missing_mask, seeds)
    columns = inputs[blanket.layout.numeric_mask[inputs]]
    indicators = fit_indicators(rows, blanket.layout)
    is_categorical_input = (
        np.isin(indicators.column_of_dimension, inputs) & ~indicators.numeric_mask
    )
    missing_mask = np.isnan(rows[:, columns])
    covariates = np.c_[
        np.nan_to_num(indicators.expand_rows(rows)[:, is_categorical_input]),
        missing_mask[:, missing_mask.any(axis=0)],
    ]
    weights = scale_to_effective_sample_size(blanket.weights[observed_mask])
    return BoundarySlopes.fit(columns, np.nan_to_num(rows[:, columns]), covariates, y, weights)
