"""Parzen densities of rounded values: their means over the rounding intervals."""

import numpy as np
from scipy.special import logsumexp, ndtr, roots_legendre

from skmbm._runtime.parallel import split_row_batches
from skmbm.distributions import GaussianMixtures, NumericDistribution
from skmbm.models.parzen.conditional import ParzenConditional
from skmbm.models.parzen.kernels import MIN_TRUNCATED_MASS, ParzenKernels, compute_log_normalizers

# In bandwidths. Over a shorter interval, the mean density is within 0.05% of that at its centre.
MIN_INTERVAL_WIDTH = 0.1
_MAX_QUADRATURE_WIDTH = 4  # In bandwidths. A learned bandwidth exceeds a quarter of the step.


def compute_mean_log_densities(
    conditional: ParzenConditional, states: np.ndarray, widths: np.ndarray
) -> np.ndarray:
    """Return the log mean density over an interval of `widths` about each value in `states`.

    Gauss-Legendre quadrature reuses the fast point density, with one node for each bandwidth.
    """
    ratios = widths / conditional.kernels.bandwidths[-1]
    node_counts = np.where(ratios < MIN_INTERVAL_WIDTH, 1, np.ceil(ratios) + 1)
    node_counts[ratios > _MAX_QUADRATURE_WIDTH] = 0
    result = np.empty(len(states))
    for n_nodes in np.unique(node_counts):
        rows = np.flatnonzero(node_counts == n_nodes)
        if n_nodes:
            result[rows] = _integrate_by_nodes(conditional, states[rows], widths[rows], n_nodes)
            continue
        for batch in split_row_batches(len(rows), conditional.kernels.n_kernels):
            result[rows[batch]] = _integrate_exactly(
                conditional, states[rows[batch]], widths[rows[batch]]
            )
    return result


def compute_rounded_joint_log_density(
    kernels: ParzenKernels,
    states: np.ndarray,
    steps: np.ndarray,
    log_stds: np.ndarray,
    bounds: np.ndarray,
) -> np.ndarray:
    """Return the log mean of Eq. 6 over the rounding intervals of the observed `states`.

    `steps` and `log_stds` are those of `KernelSpace`. Each kernel is truncated to the intervals
    of the values within the (2, layers) `bounds`.
    """
    weights = np.ones(kernels.n_kernels) if kernels.weights is None else kernels.weights
    result = np.empty(len(states))
    for batch in split_row_batches(len(states), kernels.n_kernels):
        scores = np.tile(np.log(weights / kernels.n_kernels), (len(states[batch]), 1))
        for layer, cells in enumerate(states[batch].T):
            values, value_indices = np.unique(cells, return_inverse=True)
            centers, center_indices = np.unique(kernels.get_layer(layer), return_inverse=True)
            table = _tabulate_kernels(
                kernels, layer, values, centers.astype(float), steps[layer], log_stds[layer]
            )
            edges = bounds[:, [layer]] + np.array([[-0.5], [0.5]]) * steps[layer]
            lower_masses, upper_masses = ndtr((edges - centers) / kernels.bandwidths[layer])
            table -= np.log(np.maximum(upper_masses - lower_masses, MIN_TRUNCATED_MASS))
            table[np.isnan(values)] = 0
            scores += table.take(center_indices, axis=1)[value_indices]
        result[batch] = logsumexp(scores, axis=1)
    return result


def _tabulate_kernels(
    kernels: ParzenKernels,
    layer: int,
    values: np.ndarray,
    centers: np.ndarray,
    step: float,
    log_std: float,
) -> np.ndarray:
    """Return the (values, centers) log densities of the kernels of one `layer`."""
    bandwidth = kernels.bandwidths[layer]
    if not step:
        squares = (values[:, None] - centers) ** 2
        squares = np.minimum(squares, 1) if kernels.n_labels[layer] else squares
        log_normalizer = compute_log_normalizers(kernels.bandwidths, kernels.n_labels)[layer]
        return squares * (-0.5 / bandwidth**2) - log_normalizer
    unit = log_std or 1.0
    normals = GaussianMixtures(
        np.ones((len(centers), 1)), unit * centers[:, None], np.array(unit * bandwidth)
    )
    distribution = NumericDistribution.from_mixtures(normals, logarithmic=bool(log_std))
    if not log_std:
        return distribution.logpdf_rounded(values[:, None], step)
    logs = log_std * values[:, None]
    return distribution.logpdf_rounded(np.exp(logs), step * log_std) + logs + np.log(log_std)


def _integrate_by_nodes(
    conditional: ParzenConditional, states: np.ndarray, widths: np.ndarray, n_nodes: float
) -> np.ndarray:
    centers = states[:, conditional.column].copy()
    terms = []
    for node, weight in zip(*roots_legendre(int(n_nodes)), strict=True):
        states[:, conditional.column] = centers + node * widths / 2
        terms.append(conditional.compute_log_density(states) + np.log(weight / 2))
    return np.asarray(np.logaddexp.reduce(terms))


def _integrate_exactly(
    conditional: ParzenConditional, states: np.ndarray, widths: np.ndarray
) -> np.ndarray:
    weights, means, scales = conditional.predict_mixtures(states)
    offsets = means - states[:, [conditional.column]]
    unit_mixtures = GaussianMixtures(weights, offsets / widths[:, None], scales / widths[:, None])
    return NumericDistribution.from_mixtures(unit_mixtures).logpdf_rounded(0, 1) - np.log(widths)
