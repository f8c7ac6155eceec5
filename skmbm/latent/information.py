"""The missing information of a latent class likelihood, due to the unobserved class."""

import numpy as np

from skmbm._runtime.parallel import split_row_batches
from skmbm.latent.patterns import ResponsePatterns


def compute_missing_information(
    patterns: ResponsePatterns,
    parameter_table: np.ndarray,
    posteriors: np.ndarray,
    entries: np.ndarray,
    classes: np.ndarray,
) -> np.ndarray:
    """Return the rows' posterior covariance of their scores (Louis, 1982).

    The parameters are ``parameter_table[entries, classes]``, with those of the labels first.
    They are expressed as log odds, means in standard deviations, and log standard deviations.
    """
    n_parameters = len(entries)
    information = np.zeros((n_parameters, n_parameters))
    indices_by_class = [
        np.flatnonzero(classes == class_index) for class_index in np.unique(classes)
    ]
    for block in split_row_batches(len(patterns.weights), n_parameters):
        scores = _compute_scores(patterns, block, parameter_table, entries, classes)
        scores *= np.sqrt(patterns.weights[block, None])
        means = scores * posteriors[block][:, classes]
        information -= means.T @ means
        # Given the class, the scores of the other classes' parameters are zero.
        for parameter_indices in indices_by_class:
            information[np.ix_(parameter_indices, parameter_indices)] += (
                means[:, parameter_indices].T @ scores[:, parameter_indices]
            )
    return information


def _compute_scores(
    patterns: ResponsePatterns,
    block: slice,
    parameter_table: np.ndarray,
    entries: np.ndarray,
    classes: np.ndarray,
) -> np.ndarray:
    """Return each row's score for each parameter, conditional on that parameter's class."""
    n_slots = patterns.offsets[-1]
    n_measurements = patterns.n_measurements
    slots = entries[entries < n_slots]
    label_classes = classes[entries < n_slots]
    observed_slots = patterns.slots[block][
        :, np.searchsorted(patterns.offsets, slots, side="right") - 1
    ]
    # Slot 0 is a constant, which has no covariance.
    expected_indicators = np.where(slots > 0, parameter_table[slots, label_classes], 0.0)
    is_std, columns = np.divmod(entries[len(slots) :] - n_slots, n_measurements)
    means, std_devs = (
        parameter_table[offset + columns, classes[len(slots) :]]
        for offset in (n_slots, n_slots + n_measurements)
    )
    z = (patterns.values[block][:, columns] - means) / std_devs
    normal_scores = np.nan_to_num(np.where(is_std, z**2 - 1, z))
    return np.hstack(
        [(observed_slots == slots) - (observed_slots >= 0) * expected_indicators, normal_scores]
    )
