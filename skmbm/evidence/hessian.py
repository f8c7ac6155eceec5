"""The Hessian of the log posterior in the natural parameters, log(theta_k / theta_ref)."""

import numpy as np
from scipy.linalg import LinAlgError, cholesky

from skmbm.evidence.model import DiscreteEvidenceModel, FlatGraph

MAX_HESSIAN_SIZE = 5_000
_DIAGONAL_CHUNK_SIZE = 128
_FINITE_DIFFERENCE_STEP = 1e-4
# A smaller pivot, relative to its diagonal entry, is rounding error: the Hessian is singular.
_MIN_RELATIVE_PIVOT = 1e-8


class NotPositiveDefiniteError(ValueError):
    """The Hessian at the mode is not positive definite, so Laplace's method is undefined."""

    def __init__(
        self,
        message: str = "The Hessian is not positive definite: EM ended on a ridge or a saddle, "
        "as it can when a hidden variable has more states than the data support. The Laplace "
        'approximation is undefined there; use "cs-map" or "mcmc".',
    ) -> None:
        super().__init__(message)


def compute_multinomial_information(
    layout: FlatGraph, theta: np.ndarray, counts: np.ndarray, cell_indices: np.ndarray
) -> np.ndarray:
    """Return the negative Hessian of ``counts @ log(theta)`` in the log odds of `cell_indices`."""
    multinomial_indices = layout.multinomials[cell_indices]
    expected_counts = layout.sum_by_multinomial(counts)[multinomial_indices] * theta[cell_indices]
    information = np.outer(-expected_counts, theta[cell_indices])
    information *= multinomial_indices[:, None] == multinomial_indices
    information[np.diag_indices(len(cell_indices))] += expected_counts
    return information


def compute_numerical_information(
    model: DiscreteEvidenceModel, theta: np.ndarray, cell_indices: np.ndarray
) -> np.ndarray:
    """Return the information matrix of `model` by central differences of the exact gradient.

    This takes two E steps per entry of `cell_indices`, which must be exact and in double
    precision.
    """
    layout = model.layout

    def compute_gradient(cell: int, step: float) -> np.ndarray:
        perturbed_theta = theta.copy()
        perturbed_theta[cell] *= np.exp(step)
        perturbed_theta = layout.normalize_cells(perturbed_theta)
        _, counts = model.run_e_step(perturbed_theta)
        totals = layout.sum_by_multinomial(counts)[layout.multinomials]
        return (counts - perturbed_theta * totals)[cell_indices]

    gradient_differences = np.array(
        [
            compute_gradient(cell, -_FINITE_DIFFERENCE_STEP)
            - compute_gradient(cell, _FINITE_DIFFERENCE_STEP)
            for cell in cell_indices
        ]
    )
    return (gradient_differences + gradient_differences.T) / (4 * _FINITE_DIFFERENCE_STEP)


def get_free_cell_indices(layout: FlatGraph, theta: np.ndarray) -> np.ndarray:
    """Return all cell indices except each multinomial's reference, its largest in `theta`.

    The diagonal approximation depends on the reference; this choice is invariant to the
    order of the categories.
    """
    references = np.lexsort((-theta, layout.multinomials))[layout.offsets[:-1]]
    return np.delete(np.arange(layout.n_cells), references)


def compute_log_determinant(
    model: DiscreteEvidenceModel, theta: np.ndarray, prior: np.ndarray, method: str
) -> float:
    """Return the log determinant of the full, block or diagonal Hessian, according to `method`."""
    layout = model.layout
    free_indices = get_free_cell_indices(layout, theta)
    if method == "laplace-diagonal":
        blocks = np.split(
            free_indices, np.arange(_DIAGONAL_CHUNK_SIZE, len(free_indices), _DIAGONAL_CHUNK_SIZE)
        )
    elif method == "laplace-block":
        blocks = np.split(free_indices, np.searchsorted(free_indices, layout.table_starts[1:-1]))
    else:
        blocks = [free_indices]
    log_det = 0.0
    for cell_indices in filter(len, blocks):
        hessian = model.compute_information(theta, cell_indices)
        hessian += compute_multinomial_information(layout, theta, prior, cell_indices)
        if method == "laplace-diagonal":
            hessian = np.diag(np.diag(hessian))
        upper_factor = compute_cholesky_factor(hessian, _MIN_RELATIVE_PIVOT * np.diag(hessian))
        log_det += 2 * float(np.log(np.diag(upper_factor)).sum())
    return log_det


def check_hessian_size(layout: FlatGraph, method: str) -> None:
    """Raise `ValueError` if `method` needs a Hessian larger than `MAX_HESSIAN_SIZE`."""
    per_variable = np.diff(layout.table_starts) // layout.n_states * (layout.n_states - 1)
    size = {"laplace": per_variable.sum(), "laplace-block": per_variable.max()}.get(method, 0)
    if size > MAX_HESSIAN_SIZE:
        raise ValueError(
            f"{method!r} needs a Hessian over {size:,} parameters, and the limit is "
            f'{MAX_HESSIAN_SIZE:,}. Use "laplace-diagonal" or "cs-map".'
        )


def compute_cholesky_factor(matrix: np.ndarray, min_pivots: np.ndarray) -> np.ndarray:
    """Return the upper Cholesky factor of `matrix`; raise if a pivot is below `min_pivots`."""
    try:
        upper_factor = cholesky(matrix)
    except LinAlgError:
        raise NotPositiveDefiniteError from None
    if np.any(np.diag(upper_factor) ** 2 < min_pivots):
        raise NotPositiveDefiniteError
    return upper_factor
