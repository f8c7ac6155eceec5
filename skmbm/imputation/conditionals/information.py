"""Fisher's information about the coefficients of an exponential tilt, and its rows' leverages.

`products` has shape (terms, rows), `statistics` (statistics, bins) and `probabilities`
(bins, rows). The coefficients are those of the terms, and then the bins' intercepts.
"""

from collections.abc import Iterator
from itertools import accumulate, groupby

import numpy as np


def compute_information(
    products: np.ndarray,
    statistic_of_term: np.ndarray,
    statistics: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return the weighted sum over the rows of the covariance of the terms and bin indicators."""
    n_terms = len(products)
    result = np.empty((n_terms + len(probabilities),) * 2)
    runs = _split_runs(statistic_of_term)
    others = np.empty((len(result), len(weights)), np.float32)
    for index, (run, covariances) in enumerate(
        _compute_covariances(runs, statistics, probabilities, others[n_terms:])
    ):
        for other_run, s in runs[index:]:
            np.multiply(products[other_run], covariances[s], out=others[other_run])
        block = (products[run] * weights) @ others[run.start :].T
        result[run, run.start :] = block
        result[run.start :, run] = block.T
    scaled = probabilities * np.sqrt(weights)
    joint_probabilities = scaled @ scaled.T
    result[n_terms:, n_terms:] = (
        np.diag(joint_probabilities.sum(axis=1, dtype=float)) - joint_probabilities
    )
    return (result + result.T) / 2


def compute_label_information(
    products: np.ndarray,
    statistic_of_term: np.ndarray,
    statistics: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return `compute_information` for diagonal `statistics`, in one product for all bin pairs."""
    design = np.vstack(
        [products * statistics.diagonal()[statistic_of_term, None], np.ones_like(probabilities)]
    )
    design *= np.sqrt(weights)
    bins = np.append(statistic_of_term, np.arange(len(probabilities)))
    expected = design * probabilities[bins]
    result = -(expected @ expected.T).astype(float)
    for k, bin_probabilities in enumerate(probabilities):
        indices = (bins == k).nonzero()[0]
        block = design[indices] * np.sqrt(np.abs(bin_probabilities * (1 - bin_probabilities)))
        result[indices[:, None], indices] = block @ block.T
    return result


def compute_leverages(
    products: np.ndarray,
    statistic_of_term: np.ndarray,
    statistics: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
    covariance: np.ndarray,
) -> np.ndarray:
    """Return the trace of each row's information times the terms' posterior `covariance`.

    `products` must be centred.
    """
    runs = _split_runs(statistic_of_term)
    result = np.zeros(len(weights))
    buffer = np.empty_like(probabilities)
    for run, covariances in _compute_covariances(runs, statistics, probabilities, buffer):
        others = products[run.start :] * covariances[statistic_of_term[run.start :]]
        others[run.stop - run.start :] *= 2  # For the blocks below the diagonal.
        result += ((covariance[run, run.start :] @ others) * products[run]).sum(axis=0)
    return result * weights


def find_runs(statistic_of_term: np.ndarray) -> list[tuple[int, int, int]]:
    """Return the start, the stop and the statistic of each run of terms with one statistic."""
    runs = [(s, len(list(run))) for s, run in groupby(statistic_of_term.tolist())]
    stops = accumulate(length for _, length in runs)
    return [(stop - length, stop, s) for (s, length), stop in zip(runs, stops, strict=True)]


def _split_runs(statistic_of_term: np.ndarray) -> list[tuple[slice, int]]:
    return [(slice(start, stop), s) for start, stop, s in find_runs(statistic_of_term)]


def _compute_covariances(
    runs: list[tuple[slice, int]],
    statistics: np.ndarray,
    probabilities: np.ndarray,
    bin_covariances: np.ndarray,
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each run's slice, and its statistic's (statistics, rows) covariances with all of them.

    Its (bins, rows) covariances with the bins' indicators are then in `bin_covariances`.
    """
    means = statistics @ probabilities
    for run, s in runs:
        np.subtract(statistics[s, :, None], means[s], out=bin_covariances)
        bin_covariances *= probabilities
        yield run, statistics @ bin_covariances
