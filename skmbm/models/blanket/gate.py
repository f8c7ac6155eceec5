"""The inputs and priors with which a table's experts are stacked and their variance calibrated."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from skmbm.calibration.stacking import Gate, GatePrior, ValidationResults
from skmbm.calibration.variance import VariancePrior, fit_variance_calibration
from skmbm.models.base import Expert
from skmbm.models.moments import CellIndices, Moments, get_cell_indices, pool_moments
from skmbm.table.layout import Layout

_SLOPE_PRIOR_MEAN = 0.45
# Standard deviations of the normal priors.
_SLOPE_PRIOR_STD = 0.1
_SHARED_BIAS_PRIOR_STD = 0.6
_COLUMN_BIAS_PRIOR_STD = 0.45
_LOG_SCALE_PRIOR_STD = 0.15  # Of all columns together, and again of each; worth about 100 cells.
# Between determined and unpredictable columns. Mixtures fit the noise of the latter.
_LOG_SCALE_TREND_PRIOR_STD = 0.5


def compute_log_uncertainties(
    experts: Sequence[Expert], expert_moments: Sequence[Moments], cell_indices: CellIndices
) -> np.ndarray:
    """Return, per expert, the log variance (numeric) or log Gini impurity (categorical)."""
    pairs = zip(experts, expert_moments, strict=True)
    result = np.array(
        [moments.variances[cell_indices] + expert.min_variance for expert, moments in pairs]
    )
    starts = expert_moments[0].starts[cell_indices]
    if (is_categorical := starts >= 0).any():
        all_starts = expert_moments[0].starts[expert_moments[0].label_cells]
        purities = np.array(
            [np.add.reduceat(moments.probabilities**2, all_starts) for moments in expert_moments]
        )
        result[:, is_categorical] = (
            1.05 - purities[:, all_starts.searchsorted(starts[is_categorical])]
        )
    return np.log(result)


def validate_experts(
    experts: Sequence[Expert],
    expert_moments: Sequence[Moments],
    X_true: np.ndarray,
    holdout_mask: np.ndarray,
) -> ValidationResults:
    """Compare `expert_moments` with `X_true` in the cells of `holdout_mask`."""
    cell_indices = get_cell_indices(holdout_mask)
    starts = expert_moments[0].starts[cell_indices]
    values = X_true[cell_indices]
    is_categorical = starts >= 0
    probability_indices = starts[is_categorical] + values[is_categorical].astype(np.intp)
    outcomes = np.array([moments.means[cell_indices] - values for moments in expert_moments])
    outcomes[:, is_categorical] = [
        moments.probabilities[probability_indices] for moments in expert_moments
    ]
    return ValidationResults(
        cell_indices[1], outcomes, compute_log_uncertainties(experts, expert_moments, cell_indices)
    )


def build_gate_prior(biases: np.ndarray) -> GatePrior:
    """Return the prior of a table's gate, with mean `biases` of shape (experts, columns)."""
    mean = Gate(biases, np.full(biases.shape[1], _SLOPE_PRIOR_MEAN))
    return GatePrior(mean, _SHARED_BIAS_PRIOR_STD, _SLOPE_PRIOR_STD, _COLUMN_BIAS_PRIOR_STD)


def compute_mean_weights(gate: Gate, validation_results: ValidationResults) -> np.ndarray:
    """Return each expert's mean weight in each column, as (experts, columns)."""
    n_experts, n_columns = gate.biases.shape
    sums = gate.compute_weights(np.zeros((n_experts, n_columns)), np.arange(n_columns))
    np.add.at(
        sums.T,
        validation_results.columns,
        gate.compute_weights(validation_results.uncertainties, validation_results.columns).T,
    )
    return sums / sums.sum(axis=0)


def estimate_scale_factors(
    validation_results: ValidationResults, gate: Gate, layout: Layout
) -> np.ndarray:
    """Return one factor per column for the component scales, to calibrate intervals.

    A mixture of calibrated experts is overdispersed. The scales account for only part
    of its variance, so the factor is the ratio of squared errors to variances rather
    than its square root.
    """
    weights, _ = gate.blend_outcomes(validation_results)
    columns, errors, log_variances = validation_results
    errors, variances = pool_moments(weights, errors, np.exp(log_variances))
    cells = np.flatnonzero(layout.numeric_mask[columns])
    n_columns = len(layout.n_labels)
    entries = variances[cells], (columns[cells], np.arange(len(cells)))
    terms = sparse.csr_array(entries, shape=(n_columns, len(cells)))
    counts = np.maximum(np.bincount(columns[cells], minlength=n_columns), 1)
    stds = np.sqrt(np.minimum(terms.sum(axis=1) / counts, 1))
    prior_root = _LOG_SCALE_PRIOR_STD * np.vstack([np.ones(n_columns), np.eye(n_columns)])
    prior_root = np.vstack([prior_root, _LOG_SCALE_TREND_PRIOR_STD * (stds - 0.5)])
    prior = VariancePrior(np.ones(n_columns), prior_root, degrees_of_freedom=10)
    return fit_variance_calibration(errors[cells], terms, prior).factors.clip(0.5, 1.5)
