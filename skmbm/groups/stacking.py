"""Stacking of a numeric column's experts, and calibration of the stacked error.

The gate determines the mean, and is fitted on holdout cells. The distribution mixes the experts'
linear pool, which keeps the row-level model's shape, with normals of the calibrated variance. The
holdout cells are few and their runs short, so the regression's errors in simulated runs count too.
"""

from typing import NamedTuple

import numpy as np

from skmbm.calibration.stacking import Gate, GatePrior, ValidationResults, fit_softmax_gate
from skmbm.calibration.variance import (
    VarianceCalibration,
    VariancePrior,
    fit_variance_calibration,
)
from skmbm.distributions import GaussianMixtures, blend_mixtures

# The experts are the mixed regression and the row-level model.
_GATE_PRIOR = GatePrior(Gate(np.array([[0.0], [-1.0]]), np.array([1.2])), 0.85, 0.4)
# In an outage they are the regression and the univariate process. The regression's variance omits
# the serial correlation of its missing inputs, so the variances do not rank them.
_OUTAGE_GATE_PRIOR = GatePrior(Gate(np.zeros((2, 1)), np.zeros(1)), 0.85)
_VARIANCE_PRIOR = VariancePrior(
    factors=np.ones(2),  # of the stack, and of the regression in simulated runs
    root=np.array([[0.4, 0.4, 0], [0.15, 0, 0], [0, 0, 0.7]]),
    degrees_of_freedom=6.0,
    component_scales=(0.25, 0.5, 1.0, 2.0, 4.0),
    mixture_counts=(10.0, 0.1, 0.1, 10.0, 0.5, 0.1),
    log_width_std=0.15,
)
_MAX_DISAGREEMENT_STD = 4.0  # A row-level mean this far from the regression's loses weight.


class ExpertPredictions(NamedTuple):
    """The experts' predictions of some cells. The first is the regression, the last row-level."""

    means: np.ndarray  # (experts, cells)
    variances: np.ndarray  # (experts, cells)
    volatility: np.ndarray  # (cells,) of the regression's errors; see `predict_volatility`

    def compute_uncertainties(self) -> np.ndarray:
        """Return the (experts, cells) inputs of the gate.

        They exclude `volatility`. A skewed column is more volatile at high values, so the gate
        would shrink only the high imputations toward the mean, and bias the total downward.
        """
        # A group may be far from all training rows, which only the regression can model.
        distances = (self.means - self.means[0]) ** 2 / (self.variances + self.variances[0])
        return np.log(self.variances) + np.log1p((distances / _MAX_DISAGREEMENT_STD**2) ** 2)

    def build_variance_terms(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `terms` and `log_terms` of the variance of the stack with `weights`."""
        return _average(self.variances, weights)[None], self.volatility[None]

    def concatenate(self, other: ExpertPredictions) -> ExpertPredictions:
        """Return these cells followed by those of `other`."""
        return ExpertPredictions(*map(np.hstack, zip(self, other, strict=True)))

    def build_row_normals(self) -> GaussianMixtures:
        """Return normals with the moments of the row-level expert."""
        return _build_normals(self.means[-1], self.variances[-1])

    def build_linear_pool(
        self, weights: np.ndarray, row_mixtures: GaussianMixtures, variances: np.ndarray
    ) -> GaussianMixtures:
        """Mix `row_mixtures` with normals that have the other experts' means and `variances`."""
        normals = [
            (w, _build_normals(m, variances)) for w, m in zip(weights, self.means, strict=True)
        ]
        return blend_mixtures([*normals[:-1], (weights[-1], row_mixtures)])


class ValidationCells(NamedTuple):
    """The `experts`' predictions of masked cells, and the cells' values."""

    experts: ExpertPredictions
    y_true: np.ndarray


class StackWeights(NamedTuple):
    """A softmax `gate`, and a factor on the weight that it gives the last expert."""

    gate: Gate
    last_factor: float

    @classmethod
    def fit(cls, cells: ValidationCells, prior: GatePrior, last_factor: float) -> StackWeights:
        """Fit the gate to `cells`."""
        experts, y_true = cells
        results = ValidationResults.from_errors(
            experts.means - y_true, experts.compute_uncertainties()
        )
        return cls(fit_softmax_gate(results, prior), last_factor)

    def predict(self, experts: ExpertPredictions) -> np.ndarray:
        """Return the (experts, cells) weights."""
        weights = self.gate.compute_weights(experts.compute_uncertainties(), np.zeros(1, np.intp))
        return np.array([1 - self.last_factor * weights[1], self.last_factor * weights[1]])


class NumericStack(NamedTuple):
    """The weights and the variance calibration of one numeric column."""

    weights: StackWeights
    calibration: VarianceCalibration
    base_variance: float  # of the regression, for an isolated missing value

    @classmethod
    def fit(
        cls, cells: ValidationCells, run_cells: ValidationCells, row_level_factor: float = 1.0
    ) -> NumericStack:
        """Fit to holdout `cells`, and to `run_cells` in which both experts are the regression."""
        weights = StackWeights.fit(cells, _GATE_PRIOR, row_level_factor)
        is_simulated = np.arange(len(cells.y_true) + len(run_cells.y_true)) >= len(cells.y_true)
        experts = cells.experts.concatenate(run_cells.experts)
        y_true = np.append(cells.y_true, run_cells.y_true)
        return cls._calibrate(weights, experts, y_true, is_simulated)

    @classmethod
    def fit_outages(cls, cells: ValidationCells) -> NumericStack:
        """Fit to the `cells` of simulated outages."""
        weights = StackWeights.fit(cells, _OUTAGE_GATE_PRIOR, 1.0)
        return cls._calibrate(weights, *cells, np.zeros(len(cells.y_true), bool))

    @classmethod
    def _calibrate(
        cls,
        stack_weights: StackWeights,
        experts: ExpertPredictions,
        y_true: np.ndarray,
        is_simulated: np.ndarray,
    ) -> NumericStack:
        weights = stack_weights.predict(experts)
        means = _average(experts.means, weights)
        base_variance = float(np.quantile(experts.variances[0], 0.2)) if len(y_true) else np.inf
        terms, log_terms = experts.build_variance_terms(weights)

        def build_error_mixtures(variances: np.ndarray) -> GaussianMixtures:
            # The row-level distributions would add a tenth to the fit time, for the same coverage.
            normals = _build_normals(
                experts.means[-1], np.where(is_simulated, variances, experts.variances[-1])
            )
            pool = experts.build_linear_pool(weights, normals, variances)
            return pool._replace(means=pool.means - means[:, None])

        prior = _VARIANCE_PRIOR if len(y_true) else _VARIANCE_PRIOR._replace(log_width_std=0.0)
        terms = terms * np.array([~is_simulated, is_simulated])
        calibration = fit_variance_calibration(
            y_true - means, terms, prior, None, log_terms, build_error_mixtures
        )
        calibration = calibration._replace(factors=calibration.factors[:1])
        return cls(stack_weights, calibration, base_variance)

    def predict_mixtures(
        self, experts: ExpertPredictions, row_mixtures: GaussianMixtures
    ) -> GaussianMixtures:
        """Return each cell's distribution, given its row-level distribution in `row_mixtures`."""
        weights = self.weights.predict(experts)
        variances = self.calibration.predict_variances(*experts.build_variance_terms(weights))
        pool = experts.build_linear_pool(weights, row_mixtures, variances)
        means = _average(experts.means, weights)
        mixtures = self.calibration.build_mixtures(means, variances, pool)
        # The error inside a run is a sum of several innovations, so it is closer to normal.
        depths = 1 - np.minimum(self.base_variance / experts.variances[0], 1) ** 0.25
        normals = _build_normals(*mixtures.compute_moments())
        return blend_mixtures([(1 - depths, mixtures), (depths, normals)])

    def predict_moments(self, experts: ExpertPredictions) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and variances of `predict_mixtures`."""
        calibration = self.calibration
        weights = self.weights.predict(experts)
        means = _average(experts.means, weights)
        variances = calibration.predict_variances(*experts.build_variance_terms(weights))
        pool_weight, *normal_weights = calibration.mixture_weights
        pool_variances = weights[0] * variances + weights[1] * experts.variances[1]
        variances *= sum(normal_weights * calibration.component_scales**2)
        variances = (variances + pool_weight * pool_variances) * calibration.width**2
        return means, variances + pool_weight * _average((experts.means - means) ** 2, weights)


def select_mixtures(parts: list[tuple[np.ndarray, GaussianMixtures]]) -> GaussianMixtures:
    """Take each row from the mixtures whose mask, in `parts`, selects it."""
    if len(parts) == 1:
        return parts[0][1]
    width = max(mixtures.weights.shape[1] for _, mixtures in parts)
    weights, means, scales = np.zeros((3, len(parts[0][0]), width))
    for mask, mixtures in parts:
        fields = np.array(np.broadcast_arrays(*mixtures))[:, mask]
        # The padding repeats the last component, with a weight of 0.
        padding = (0, 0), (0, 0), (0, width - fields.shape[2])
        weights[mask], means[mask], scales[mask] = np.pad(fields, padding, "edge")
        weights[mask, fields.shape[2] :] = 0
    return GaussianMixtures(weights, means, scales)


def _average(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average (experts, cells) `values`. The built-in sum has a batch-independent order."""
    return np.asarray(sum(weights * values))


def _build_normals(means: np.ndarray, variances: np.ndarray) -> GaussianMixtures:
    return GaussianMixtures(np.ones((len(means), 1)), means[:, None], np.sqrt(variances)[:, None])
