"""Fast complete-data analyses, for simulations that fit tens of thousands of models."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit

NEWTON_ITERATION_COUNT = 8


def estimate_means(X):
    """Return the column means of `X` and their variances."""
    return X.mean(axis=0), X.var(axis=0, ddof=1) / len(X)


def join_estimates(*analyses):
    """Concatenate several (estimates, variances) pairs into one."""
    return tuple(np.hstack(parts) for parts in zip(*analyses, strict=True))


def fit_regression(X, y, is_logistic=False, is_robust=False):
    """Return the coefficients of `y` on `X`, intercept first, and their variances.

    `is_robust` selects sandwich variances, which hold under a misspecified model.
    """
    design = np.column_stack([np.ones(len(y)), X])
    df_residual = len(y) - design.shape[1]
    coefficients = np.zeros(design.shape[1])
    inverse_link = expit if is_logistic else np.asarray
    for _ in range(NEWTON_ITERATION_COUNT if is_logistic else 1):
        y_pred = inverse_link(design @ coefficients)
        weights = y_pred * (1 - y_pred) if is_logistic else 1.0
        covariance = np.linalg.pinv((design.T * weights) @ design)
        coefficients += covariance @ (design.T @ (y - y_pred))
    squared_residuals = (y - inverse_link(design @ coefficients)) ** 2
    if is_robust:
        score_covariance = (design.T * squared_residuals) @ design * len(y) / df_residual
        covariance = covariance @ score_covariance @ covariance
    elif not is_logistic:
        covariance *= squared_residuals.sum() / df_residual
    return coefficients, covariance.diagonal()


def fit_cox_model(X, events, times):
    """Return the log hazard ratios of `X` and their variances; `times` has no ties."""
    order = np.argsort(-times)
    X = X[order]
    events = events[order]
    coefficients = np.zeros(X.shape[1])
    for _ in range(NEWTON_ITERATION_COUNT):
        risks = np.exp(X @ coefficients)
        means = (X * risks[:, None]).cumsum(axis=0) / risks.cumsum()[:, None]
        hazards = (events / risks.cumsum())[::-1].cumsum()[::-1]
        covariance = np.linalg.inv((X.T * risks * hazards) @ X - (means.T * events) @ means)
        coefficients += (covariance @ (events @ (X - means))).clip(-0.3, 0.3)  # Damped.
    return coefficients, covariance.diagonal()


class MixedModelFit(NamedTuple):
    estimates: np.ndarray
    variances: np.ndarray
    icc: float  # random-intercept variance over its sum with the residual variance


def fit_mixed_model(y, fixed, groups, slope=None, is_robust=False):
    """Fit y ~ 1 + fixed + (1 [+ slope] | groups) by REML; `groups` holds sorted codes.

    `is_robust` selects cluster sandwich variances, which hold under a misspecified model.
    """
    X = np.c_[np.ones(len(y)), fixed, y]
    Z = X[:, :1] if slope is None else np.c_[X[:, 0], slope]
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    ZZ, ZX = (np.add.reduceat(Z[:, :, None] * matrix[:, None], starts) for matrix in (Z, X))
    XX = X.T @ X
    n_effects = Z.shape[1]
    df = len(y) - X.shape[1] + 1

    def compute_profile(entries):
        """Profile the deviance at the Cholesky `entries` of the effects' relative covariance."""
        cholesky = np.zeros((n_effects, n_effects))
        cholesky[np.tri(n_effects, dtype=bool)] = entries
        precision = np.eye(n_effects) + cholesky.T @ ZZ @ cholesky
        projected = cholesky.T @ ZX
        effects = np.linalg.solve(precision, projected)
        gram = XX - np.tensordot(projected, effects, [(0, 1), (0, 1)])
        pivots = 2 * np.log(np.linalg.cholesky(gram).diagonal())
        deviance = np.linalg.slogdet(precision)[1].sum() + pivots[:-1].sum() + df * pivots[-1]
        return deviance, gram, np.exp(pivots[-1]) / df, projected, effects

    def compute_deviance(entries):
        return compute_profile(entries)[0]

    if slope is None:
        optimum = [minimize_scalar(compute_deviance, bounds=(0, 10), options={"xatol": 1e-3}).x]
    else:
        initial = [0.7, 0, 0.3]
        optimum = minimize(compute_deviance, initial, method="L-BFGS-B", options={"ftol": 1e-6}).x
    _, gram, noise_variance, projected, effects = compute_profile(optimum)
    inverse = np.linalg.inv(gram[:-1, :-1])
    estimates = inverse @ gram[:-1, -1]
    variances = noise_variance * inverse.diagonal()
    if is_robust:
        contrast = np.r_[-estimates, 1]
        scores = np.add.reduceat(X * (X @ contrast)[:, None], starts)
        scores -= np.einsum("gzx,gz->gx", projected, effects @ contrast)
        variances = ((scores[:, :-1] @ inverse) ** 2).sum(axis=0)
        variances *= len(starts) / (len(starts) - len(estimates))
    return MixedModelFit(estimates, variances, optimum[0] ** 2 / (1 + optimum[0] ** 2))
