"""Optimizers: damped Newton, L-BFGS under a normal prior, and Adam's moment estimates."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import Bounds, minimize

from skmbm.numerics.linear import NormalEquations

type Derivatives = Callable[[], tuple[np.ndarray, np.ndarray]]

# Levenberg's damping, tried in turn. It shortens the least determined directions most.
_DAMPINGS = (0.0, 0.3, 2.0, 10.0, 50.0, 250.0, 1250.0, 6250.0)


def maximize_newton(
    evaluate: Callable[[np.ndarray], tuple[float, Derivatives]],
    start: np.ndarray,
    max_iter: int,
    tol: float,
    max_step: float = np.inf,
    bounds: tuple[np.ndarray | float, np.ndarray | float] = (-np.inf, np.inf),
) -> tuple[np.ndarray, float]:
    """Maximize a log likelihood by damped Newton steps, and return the best point and its value.

    Parameters
    ----------
    evaluate : callable
        Maps a point to the objective's value and to a function that returns the gradient and a
        positive semi-definite information matrix there. That is called for accepted points only.
    start : ndarray
    max_iter : int
    tol : float
        Iteration stops when a step's predicted gain is below `tol`. A small actual gain does not
        stop it, since a step that overshoots the optimum has one too.
    max_step : float
        The largest change of one coordinate in one step.
    bounds : pair of ndarray or float
        The lower and upper bounds of the coordinates.
    """
    point = np.clip(start, *bounds)
    value, compute_derivatives = evaluate(point)
    for _ in range(max_iter):
        gradient, information = compute_derivatives()
        is_free = np.where(gradient > 0, point < bounds[1], point > bounds[0])
        equations = NormalEquations(information[np.ix_(is_free, is_free)], gradient[is_free])
        step = np.zeros(len(point))
        for damping in _DAMPINGS:
            step[is_free] = equations.solve(damping + 1e-12)
            if gradient @ step / 2 < tol:
                return point, value
            candidate = np.clip(point + step.clip(-max_step, max_step), *bounds)
            candidate_value, candidate_derivatives = evaluate(candidate)
            if candidate_value > value:
                point = candidate
                value = candidate_value
                compute_derivatives = candidate_derivatives
                break
        else:
            break
    return point, value


def find_posterior_mode(
    compute_loss: Callable[[np.ndarray], tuple[float, np.ndarray]],
    prior_mean: np.ndarray,
    prior_root: np.ndarray,
    tol: float = 1e-6,
    max_iter: int = 100,
    lower_bound: float = -np.inf,
) -> np.ndarray:
    """Return the mode of a posterior with a normal prior, by L-BFGS in whitened coordinates.

    Parameters
    ----------
    compute_loss : callable
        Maps parameters to the negative log likelihood and its gradient.
    prior_mean : ndarray of shape (parameters,)
    prior_root : ndarray of shape (parameters,) or (factors, parameters)
        The prior's standard deviations, or the loadings of independent standard normal factors.
    tol : float
        The relative decrease of the loss at which iteration stops.
    max_iter : int
    lower_bound : float
        Of every parameter. It requires a one-dimensional `prior_root`.
    """
    is_diagonal = prior_root.ndim == 1
    multiply = np.multiply if is_diagonal else np.matmul

    def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = compute_loss(prior_mean + multiply(point, prior_root))
        return loss + point @ point / 2, multiply(prior_root, gradient) + point

    result = minimize(
        compute_objective,
        np.zeros(len(prior_root)),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds((lower_bound - prior_mean) / prior_root) if lower_bound > -np.inf else None,
        options={"ftol": tol, "maxiter": max_iter},
    )
    return prior_mean + multiply(result.x, prior_root)


class Adam:
    """Bias-corrected running means of a gradient and of its square (Kingma and Ba, 2015).

    Callers form the step, `mean / sqrt(mean_square)`, with their own schedule and floor.

    Parameters
    ----------
    parameters : ndarray
        Gives the shape and dtype of the gradients.
    decays : pair of float
        Of the mean and of the mean square.
    """

    def __init__(self, parameters: np.ndarray, decays: tuple[float, float]) -> None:
        self.decays = decays
        self.step_count = 0
        self.mean = np.zeros_like(parameters)
        self.mean_square = np.zeros_like(parameters)

    def update(self, gradient: np.ndarray) -> None:
        """Include `gradient` in `mean` and `mean_square`."""
        self.step_count += 1
        mean_rate, square_rate = ((1 - d) / (1 - d**self.step_count) for d in self.decays)
        self.mean += mean_rate * (gradient - self.mean)
        self.mean_square += square_rate * (gradient * gradient - self.mean_square)
