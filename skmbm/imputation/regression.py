"""Least squares with forward selection, and tests of the residuals."""

import numpy as np

from skmbm.numerics.linear import solve_ridge

_MAX_INPUT_COUNT = 40
SIGNIFICANT_Z_SCORE = 3.0
# A significant departure from normality must also exceed one of these effect sizes.
_MAX_SKEWNESS = 0.5
_MAX_EXCESS_KURTOSIS = 1.0
_MAX_SCALE_TREND = 0.12


def fit_forward_selection(
    inputs: np.ndarray, target: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float, np.ndarray]:
    """Add rows of `inputs` while the best one significantly improves the fit of `target`.

    Returns their indices, their slopes, the intercept and the residuals.
    """
    augmented = np.vstack([inputs, target], dtype=float)
    normalized_weights = weights / weights.sum()
    means = augmented @ normalized_weights
    augmented -= means[:, None]
    weighted = augmented * normalized_weights
    scales = np.sqrt(np.vecdot(weighted, augmented)) + 1e-150
    # Gram-Schmidt on correlations: `projections` holds each input's component along each selected
    # input.
    target_covariances = weighted @ augmented[-1] / scales / scales[-1]
    residual_variances = np.ones(len(augmented))
    projections = np.zeros((min(len(inputs), _MAX_INPUT_COUNT, len(target) // 4), len(augmented)))
    selected: list[int] = []
    penalty = 2 * np.log(len(augmented)) + 2
    for projection in projections:
        gains = (
            target_covariances[:-1] ** 2
            / np.maximum(residual_variances[:-1], 1e-300)
            * (residual_variances[:-1] > 1e-10)
        )
        best = int(gains.argmax())
        if gains[best] * (len(target) - len(selected) - 2) <= penalty * max(
            target_covariances[-1] - gains[best], 1e-14
        ):
            break
        correlations = weighted @ augmented[best] / scales / scales[best]
        projection[:] = correlations - projections[:, best] @ projections
        projection /= np.sqrt(residual_variances[best])
        target_covariances -= projection * projection[-1]
        residual_variances -= projection**2
        selected.append(best)
    selected_indices = np.sort(np.array(selected, np.intp))
    factor = projections[: len(selected)]
    slopes = np.linalg.solve(factor[:, selected_indices], factor[:, -1])
    slopes *= scales[-1] / scales[selected_indices]
    residuals = augmented[-1] - slopes @ augmented[selected_indices]
    return selected_indices, slopes, means[-1] - slopes @ means[selected_indices], residuals


def has_misfit(
    residuals: np.ndarray, variances: np.ndarray, design: np.ndarray, features: np.ndarray
) -> bool:
    """Return whether a score test adds any of `features` to the regression on `design`."""
    features = features - solve_ridge(design.T, features.T, 1e-9, variances).T @ design
    information = features**2 @ variances * (residuals @ residuals / variances.sum())
    return bool(((features @ residuals) ** 2 > SIGNIFICANT_Z_SCORE**2 * (information + 1e-3)).any())


def is_gaussian_noise(residuals: np.ndarray, fitted: np.ndarray) -> bool:
    """Return whether `residuals` are normal, with a scale independent of `fitted`."""
    margin = SIGNIFICANT_Z_SCORE / np.sqrt(len(residuals))
    residuals, fitted = ((x - x.mean()) / (x.std() + 1e-30) for x in (residuals, fitted))
    squares = residuals * residuals
    magnitudes = (np.abs(residuals) - np.abs(residuals).mean()) / 0.6  # 0.6 = std(|z|)
    return bool(
        abs(np.mean(squares * residuals)) < max(_MAX_SKEWNESS, margin * np.sqrt(6))
        and abs(np.mean(squares * squares) - 3)
        < max(_MAX_EXCESS_KURTOSIS, 1.5 * margin * np.sqrt(24))
        and abs(np.mean(magnitudes * fitted)) < max(_MAX_SCALE_TREND, margin)
    )
