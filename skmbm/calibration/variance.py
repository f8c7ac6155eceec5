"""Calibration of the distribution of errors, fitted on out-of-fold predictions.

For caller-supplied `terms` and `log_terms`, the variance of a row's error is

    variance = (factors @ terms) * exp(exponents @ log_terms).

Its distribution is a mixture of normals with that variance times `component_scales` ** 2 and,
optionally, of a model's own distribution. `skew` shifts each normal in proportion to its scale,
which keeps the mean. `width` then scales every component, so that intervals have their nominal
coverage. Every parameter has a prior, which dominates on small tables.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import sparray
from scipy.special import softmax

from skmbm.distributions import GaussianMixtures, NumericDistribution, blend_mixtures
from skmbm.numerics.optimize import find_posterior_mode
from skmbm.numerics.statistics import fit_mixture_weights

_LOG_WIDTH_GRID = np.linspace(-0.7, 0.5, 5)
_SKEW_GRID = np.linspace(-1, 1, 5)
_COVERAGE_LEVEL = 0.9


class VariancePrior(NamedTuple):
    """The prior of a `VarianceCalibration`. With the defaults, only the variance is fitted.

    Attributes
    ----------
    factors : ndarray of shape (terms,)
        The prior medians. The prior mean of the exponents is 0.
    root : ndarray of shape (terms + log terms,) or (latent, terms + log terms)
        The standard deviations of the log factors and of the exponents, or the loadings of
        independent standard normal variables on them. A common loading pools the factors.
    degrees_of_freedom : float
        Of the Student-t likelihood, above 2. A small value fits the typical error, and
        infinity fits the mean squared error.
    component_scales : tuple of float
        The standard deviations of the normal components, relative to the error's.
    mixture_counts : tuple of float
        The Dirichlet pseudo-counts of the model's own distribution, if there is one, and then
        of each normal component.
    log_width_std : float
        0 fixes the width at 1.
    skew_std : float
        0 fixes the skew at 0.
    """

    factors: np.ndarray
    root: np.ndarray
    degrees_of_freedom: float = np.inf
    component_scales: tuple[float, ...] = (1.0,)
    mixture_counts: tuple[float, ...] = (1.0,)
    log_width_std: float = 0.0
    skew_std: float = 0.0


class VarianceCalibration(NamedTuple):
    """The variance, shape and width of the errors; the module's docstring has the formula."""

    factors: np.ndarray  # (terms,) positive
    exponents: np.ndarray  # (log terms,)
    component_scales: np.ndarray
    mixture_weights: np.ndarray  # of the model's own distribution, if any, then of the normals
    width: float
    skew: float = 0.0

    def predict_variances(
        self, terms: np.ndarray, log_terms: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each row's error variance, from (terms, rows) `terms` and `log_terms`."""
        # The built-in sum has a batch-independent order.
        variances = np.asarray(sum(self.factors[:, None] * terms))
        if log_terms is None:
            return variances
        return variances * np.exp(sum(self.exponents[:, None] * log_terms))

    def build_mixtures(
        self,
        means: np.ndarray,
        variances: np.ndarray,
        model_mixtures: GaussianMixtures | None = None,
    ) -> GaussianMixtures:
        """Return the distributions with `means`, given the result of `predict_variances`.

        `model_mixtures`, which must have the same means, is required if the fit had one.
        """
        components = _build_components(self, means, variances, model_mixtures)
        mixtures = blend_mixtures(list(zip(self.mixture_weights, components, strict=True)))
        return mixtures._replace(scales=mixtures.scales * self.width)


def fit_variance_calibration(
    errors: np.ndarray,
    terms: np.ndarray | sparray,
    prior: VariancePrior,
    sample_weight: np.ndarray | None = None,
    log_terms: np.ndarray | None = None,
    build_model_mixtures: Callable[[np.ndarray], GaussianMixtures] | None = None,
) -> VarianceCalibration:
    """Fit the variance, then the mixture weights and the skew, then the width.

    Parameters
    ----------
    errors : ndarray of shape (rows,)
        The true values minus the out-of-fold means.
    terms : ndarray or sparse array of shape (terms, rows)
        Non-negative variance terms, with a positive sum in each row. For one factor per column
        of a table, pass a sparse array with each cell's variance at its column's index.
    prior : VariancePrior
    sample_weight : ndarray of shape (rows,), optional
        Scaled to the effective sample size.
    log_terms : ndarray of shape (log terms, rows), optional
        Centered features of the log variance, such as local volatility.
    build_model_mixtures : callable, optional
        Maps the calibrated variances to the model's own distributions of `errors`.
    """
    weights = np.ones(len(errors)) if sample_weight is None else sample_weight
    log_terms = np.zeros((0, len(errors))) if log_terms is None else log_terms
    factors, exponents = _fit_variance_parameters(errors, terms, log_terms, prior, weights)
    variances = factors @ terms * np.exp(exponents @ log_terms)
    counts = np.array(prior.mixture_counts)
    calibration = VarianceCalibration(
        factors, exponents, np.array(prior.component_scales), counts / counts.sum(), 1.0
    )
    means = np.zeros(len(errors))
    model_mixtures = build_model_mixtures(variances) if build_model_mixtures else None
    if len(counts) > 1:
        calibration = _fit_shape(calibration, errors, variances, model_mixtures, prior, weights)
    if not prior.log_width_std:
        return calibration
    mixtures = calibration.build_mixtures(means, variances, model_mixtures)
    return calibration._replace(width=_fit_width(mixtures, errors, weights, prior.log_width_std))


def _build_components(
    calibration: VarianceCalibration,
    means: np.ndarray,
    variances: np.ndarray,
    model_mixtures: GaussianMixtures | None,
) -> list[GaussianMixtures]:
    scales = calibration.component_scales
    mean_scale = np.average(scales, weights=calibration.mixture_weights[-len(scales) :])
    offsets = calibration.skew * (scales - mean_scale)
    std = np.sqrt(variances)[:, None]
    normals = [
        GaussianMixtures(np.ones(std.shape), means[:, None] + offset * std, scale * std)
        for offset, scale in zip(offsets, scales, strict=True)
    ]
    return normals if model_mixtures is None else [model_mixtures, *normals]


def _fit_shape(
    calibration: VarianceCalibration,
    errors: np.ndarray,
    variances: np.ndarray,
    model_mixtures: GaussianMixtures | None,
    prior: VariancePrior,
    weights: np.ndarray,
) -> VarianceCalibration:
    """Return `calibration` with the most probable skew, and the mixture weights for it."""

    def compute_log_density(mixtures: GaussianMixtures) -> np.ndarray:
        return NumericDistribution.from_mixtures(mixtures).logpdf(errors)

    model_densities = [] if model_mixtures is None else [compute_log_density(model_mixtures)]
    counts = np.array(prior.mixture_counts)
    results = []
    for skew in _SKEW_GRID.tolist() if prior.skew_std else [0.0]:
        candidate = calibration._replace(skew=skew)
        for _ in range(2 if skew else 1):  # The offsets depend on the weights.
            normals = _build_components(candidate, np.zeros(len(errors)), variances, None)
            log_densities = np.array([*model_densities, *map(compute_log_density, normals)])
            mixture_weights = fit_mixture_weights(log_densities, counts, weights)
            candidate = candidate._replace(mixture_weights=mixture_weights)
        log_likelihood = weights @ np.log(mixture_weights @ np.exp(log_densities) + 1e-300)
        results.append((log_likelihood - (skew and (skew / prior.skew_std) ** 2 / 2), candidate))
    return max(results, key=lambda result: result[0])[1]


def _fit_variance_parameters(
    errors: np.ndarray,
    terms: np.ndarray | sparray,
    log_terms: np.ndarray,
    prior: VariancePrior,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the maximum a posteriori factors and exponents for Student-t `errors`."""
    term_count = len(prior.factors)
    degrees_of_freedom = min(prior.degrees_of_freedom, 1e9)
    scaled_squares = errors**2 / (degrees_of_freedom - 2)

    def split_parameters(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The clip keeps the line search, and exact predictions, from an overflow or underflow.
        return np.exp(parameters[:term_count].clip(-30, 30)), parameters[term_count:]

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        factors, exponents = split_parameters(parameters)
        sums = factors @ terms
        log_variances = np.log(sums) + exponents @ log_terms
        ratios = scaled_squares * np.exp(-log_variances.clip(-300))
        losses = log_variances + (degrees_of_freedom + 1) * np.log1p(ratios)
        derivatives = weights * (1 - (degrees_of_freedom + 1) * ratios / (1 + ratios)) / 2
        gradient = np.r_[factors * (terms @ (derivatives / sums)), log_terms @ derivatives]
        return weights @ losses / 2, gradient

    prior_mean = np.r_[np.log(prior.factors), np.zeros(len(log_terms))]
    return split_parameters(find_posterior_mode(compute_loss, prior_mean, prior.root, tol=1e-7))


def _fit_width(
    mixtures: GaussianMixtures, errors: np.ndarray, weights: np.ndarray, log_width_std: float
) -> float:
    """Return the posterior geometric mean of the width at which coverage is nominal."""
    candidates = (mixtures._replace(scales=mixtures.scales * w) for w in np.exp(_LOG_WIDTH_GRID))
    cdf_values = np.array([NumericDistribution.from_mixtures(c).cdf(errors) for c in candidates])
    smoothed_indicators = np.clip(
        (_COVERAGE_LEVEL / 2 - np.abs(cdf_values - 0.5)) / 0.06 + 0.5, 0, 1
    )
    log_widths = np.linspace(_LOG_WIDTH_GRID[0], _LOG_WIDTH_GRID[-1], 100)
    coverage = np.interp(log_widths, _LOG_WIDTH_GRID, np.average(smoothed_indicators, 1, weights))
    coverage_variance = _COVERAGE_LEVEL * (1 - _COVERAGE_LEVEL) / weights.sum()
    costs = (coverage - _COVERAGE_LEVEL) ** 2 / coverage_variance
    costs += (log_widths / log_width_std) ** 2
    return float(np.exp(softmax(-costs / 2) @ log_widths))
