"""Predictions and samples from the classes' label probabilities and normal distributions."""

import numpy as np

from skmbm.distributions import GaussianMixtures, ValueRange


def mix_profiles(probabilities: np.ndarray, profile: np.ndarray) -> np.ndarray:
    """Return each row's average of the rows of `profile`, by its class probabilities."""
    # A matrix product would round differently from one batch of rows to another.
    mixed = np.zeros((len(probabilities), profile.shape[1]))
    for class_probabilities, label_probabilities in zip(probabilities.T, profile, strict=True):
        mixed += class_probabilities[:, None] * label_probabilities
    return mixed


def sample_rows(
    weights: np.ndarray,
    profiles: list[np.ndarray],
    means: np.ndarray,
    std_devs: np.ndarray,
    n_rows: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return new rows' label codes, NaN for an empty profile, and their measurements."""
    classes = rng.choice(len(weights), n_rows, p=weights)
    codes = np.full((n_rows, len(profiles)), np.nan)
    for class_index in np.unique(classes):
        row_indices = np.flatnonzero(classes == class_index)
        for column_index, profile in enumerate(profiles):
            if profile.size:
                codes[row_indices, column_index] = rng.choice(
                    profile.shape[1], len(row_indices), p=profile[class_index]
                )
    return codes, rng.normal(means.T[classes], std_devs.T[classes])


def compute_uncensored_normals(
    means: np.ndarray, std_devs: np.ndarray, bounds: ValueRange
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's mean and std that give `means` after clipping to `bounds`."""
    classes = GaussianMixtures(np.ones((len(means), 1)), means[:, None], std_devs[:, None])
    latent = bounds.censor_mixtures(classes).latent
    return latent.means[:, 0], latent.scales[:, 0]
