"""Standard errors of a latent class model's parameters, from the observed information."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from skmbm.evidence.hessian import (
    MAX_HESSIAN_SIZE,
    NotPositiveDefiniteError,
    compute_cholesky_factor,
    compute_multinomial_information,
    get_free_cell_indices,
)
from skmbm.latent import normals
from skmbm.latent.information import compute_missing_information
from skmbm.latent.patterns import ResponsePatterns, split_parameter_table
from skmbm.latent.problem import LatentProblem
from skmbm.latent.search import LatentModeSearch

_MIN_EXPECTED_COUNT = 1e-4  # A probability with a lower expected count is fixed at zero.
_MIN_RELATIVE_PIVOT = 1e-5  # EM stops only near a ridge, where the curvature is not exactly zero.


class StandardErrors(NamedTuple):
    """The standard errors of a latent class model's attributes of the same names."""

    weights: np.ndarray
    profiles: dict[Hashable, np.ndarray]
    means: dict[Hashable, np.ndarray]
    std_devs: dict[Hashable, np.ndarray]


def compute_standard_errors(
    patterns: ResponsePatterns, parameter_table: np.ndarray, prior: float, search: LatentModeSearch
) -> np.ndarray:
    """Return the standard error of each entry of `parameter_table`, which must be a mode."""
    problem = LatentProblem(patterns, parameter_table.shape[1], search, parameter_table)
    layout = problem.layout
    theta = problem.flatten_table(parameter_table)
    n_slots = patterns.offsets[-1]
    if (n_parameters := layout.n_parameters + parameter_table[n_slots:].size) > MAX_HESSIAN_SIZE:
        raise ValueError(
            f"The model has {n_parameters:,} parameters, and the limit for standard errors is "
            f"{MAX_HESSIAN_SIZE:,}."
        )
    _, counts, moments = patterns.run_e_step(parameter_table[:, None])
    counts = problem.flatten_table(counts[:, 0]) + prior
    free_indices = get_free_cell_indices(layout, theta)
    free_indices = free_indices[counts[free_indices] > _MIN_EXPECTED_COUNT]
    _, means, std_devs = split_parameter_table(parameter_table, patterns.n_measurements)
    # A standard deviation at its lower bound is also fixed.
    is_free = np.vstack([np.ones(means.shape, bool), std_devs > patterns.min_std[:, None]])
    entries, classes = np.nonzero(is_free)
    standard_errors = np.zeros(parameter_table.shape)
    if not len(free_indices) + len(entries):
        return standard_errors
    information = block_diag(
        compute_multinomial_information(layout, theta, counts, free_indices),
        np.diag(normals.compute_complete_information(moments.sizes[:, 0], prior)[is_free]),
    )
    parameter_indices = (
        np.r_[problem.slots[free_indices], n_slots + entries],
        np.r_[problem.classes[free_indices], classes],
    )
    min_pivots = _MIN_RELATIVE_PIVOT * np.diag(information)
    information -= compute_missing_information(
        patterns,
        parameter_table,
        patterns.compute_posteriors(parameter_table)[0],
        *parameter_indices,
    )
    try:
        cholesky_upper = compute_cholesky_factor(information, min_pivots)
    except NotPositiveDefiniteError:
        raise NotPositiveDefiniteError(
            "The rows do not determine the parameters, so these have no standard errors: the "
            "likelihood has a ridge or a saddle here. Fit fewer classes."
        ) from None
    # The inner products of the rows of `covariance_root` are the parameters' covariances.
    covariance_root = solve_triangular(cholesky_upper, np.eye(len(cholesky_upper)))
    root_by_parameter = np.zeros((len(theta), len(covariance_root)))
    root_by_parameter[free_indices] = covariance_root[: len(free_indices)]
    mean_roots = layout.sum_by_multinomial(theta[:, None] * root_by_parameter)
    root_by_parameter -= mean_roots[layout.multinomials]
    standard_errors[problem.slots, problem.classes] = theta * np.linalg.norm(
        root_by_parameter, axis=1
    )
    scales = np.vstack([std_devs, std_devs])[is_free]
    standard_errors[n_slots:][is_free] = scales * np.linalg.norm(
        covariance_root[len(free_indices) :], axis=1
    )
    return standard_errors
