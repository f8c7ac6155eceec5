"""The scores of Chickering and Heckerman (1996), in natural logarithms."""

import numpy as np
from scipy.special import gammaln, xlogy
from sklearn.exceptions import ConvergenceWarning

from skmbm._runtime.parallel import Workers
from skmbm._runtime.validation import check_choice
from skmbm._runtime.warning import warn_caller
from skmbm.evidence.hessian import check_hessian_size, compute_log_determinant
from skmbm.evidence.model import DiscreteEvidenceModel, Evidence, FlatGraph
from skmbm.evidence.monte_carlo import estimate_evidence_from_prior, resolve_particle_count
from skmbm.evidence.reference_mode import estimate_evidence_from_mode, find_reference_counts

EVIDENCE_METHODS = (
    "laplace",
    "laplace-block",
    "laplace-diagonal",
    "bic-map",
    "bic-ml",
    "cs-map",
    "cs-ml",
    "mcmc",
)
_MAX_RELIABLE_STD_ERROR = 1.0  # Above this, one run dominates the mean and higher modes are missed.


def compute_log_evidence(
    model: DiscreteEvidenceModel,
    method: str,
    prior: float | np.ndarray | None,
    *,
    seed: int = 0,
    n_particles: int | None = None,
    workers: Workers | None = None,
) -> Evidence:
    """Return log P(data | graph), after optimising to the mode that `method` needs.

    Parameters
    ----------
    model : DiscreteEvidenceModel
        The graph and the data.
    method : str
        One of `EVIDENCE_METHODS`.
    prior : float, ndarray or None
        Positive Dirichlet parameter, scalar or per cell. Only "bic-ml" accepts None.
    seed, n_particles, workers
        For "mcmc": the random seed, the particle count per run, and the task executor.

    Raises
    ------
    NotPositiveDefiniteError
        If `method` is a Laplace method and the Hessian is not positive definite.
    """
    check_method(method, prior)
    layout = model.layout
    check_hessian_size(layout, method)
    alphas = np.zeros(layout.n_cells) + (0.0 if prior is None else prior)
    if method == "mcmc":
        return _estimate_by_monte_carlo(model, alphas, seed, n_particles, workers or Workers())
    # The prior's Jacobian in the natural parameters puts the mode at counts + alpha.
    theta = model.find_mode(np.zeros_like(alphas) if method.endswith("-ml") else alphas)
    return Evidence(approximate_log_evidence(model, method, theta, alphas))


def check_method(method: str, prior: float | np.ndarray | None) -> None:
    """Raise `ValueError` if `method` is unknown, or needs a prior and `prior` is None."""
    check_choice("method", method, EVIDENCE_METHODS)
    if prior is None and method != "bic-ml":
        raise ValueError(
            f"method={method!r} needs a prior, but prior=None. Set a positive prior, or use "
            '"bic-ml".'
        )


def approximate_log_evidence(
    model: DiscreteEvidenceModel, method: str, theta: np.ndarray, prior: np.ndarray
) -> float:
    """Return the score `method` (any except "mcmc") at the corresponding mode `theta`."""
    layout = model.layout
    log_likelihood, counts = model.run_e_step(theta)
    if method.startswith("bic"):
        penalty = layout.n_parameters / 2 * np.log(max(model.n_rows, 1))
    elif method.startswith("cs"):
        penalty = xlogy(counts, theta).sum() - compute_complete_log_evidence(layout, counts, prior)
    else:
        log_prior = prior @ np.log(theta) - _compute_log_beta(layout, prior)
        log_volume = layout.n_parameters * np.log(2 * np.pi)
        log_volume -= compute_log_determinant(model, theta, prior, method)
        penalty = -log_prior - log_volume / 2
    return float(log_likelihood - penalty + layout.log_permutation_count)


def compute_complete_log_evidence(
    layout: FlatGraph, counts: np.ndarray, prior: np.ndarray
) -> float:
    """Return the exact log marginal likelihood of complete data with `counts`."""
    return _compute_log_beta(layout, prior + counts) - _compute_log_beta(layout, prior)


def _estimate_by_monte_carlo(
    model: DiscreteEvidenceModel,
    prior: np.ndarray,
    seed: int,
    n_particles: int | None,
    workers: Workers,
) -> Evidence:
    """Estimate from the prior, and again from the mode if the result is below a lower bound."""
    layout = model.layout
    codes = model.codes
    lower_bound = -np.inf
    evidence = estimate_evidence_from_prior(layout, codes, prior, seed, n_particles, workers)
    if len(layout.hidden) == 1 and layout.log_permutation_count > 0:
        mode = model.find_mode(prior)
        reference_counts = find_reference_counts(
            layout, codes, prior, model.run_e_step(mode)[1], seed
        )
        # Without its k!, Cheeseman-Stutz is a lower bound at any theta, by Jensen's inequality.
        thetas = mode, layout.normalize_cells(reference_counts + prior)
        lower_bound = max(
            approximate_log_evidence(model, "cs-map", theta, prior) for theta in thetas
        )
        lower_bound -= layout.log_permutation_count + 0.1
        if evidence < lower_bound:
            mode_evidence = estimate_evidence_from_mode(
                layout, codes, prior, reference_counts, seed, n_particles, workers
            )
            evidence = max(evidence, mode_evidence)
    if evidence < lower_bound or (evidence.std_error or 0) > _MAX_RELIABLE_STD_ERROR:
        warn_caller(
            f'"mcmc" has not converged: its estimate may be too low by far more than its standard '
            f"error of {evidence.std_error:.1f}. Raise n_particles from "
            f"{resolve_particle_count(layout, codes, n_particles)}.",
            ConvergenceWarning,
        )
    return evidence


def _compute_log_beta(layout: FlatGraph, alphas: np.ndarray) -> float:
    return float(gammaln(alphas).sum() - gammaln(layout.sum_by_multinomial(alphas)).sum())
