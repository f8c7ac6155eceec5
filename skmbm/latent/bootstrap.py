"""The bootstrap likelihood ratio test for one more class (McLachlan, 1987)."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from skmbm._runtime.cancellation import CancellationToken
from skmbm._runtime.parallel import Workers
from skmbm.evidence import repeat_rows
from skmbm.latent.patterns import ResponsePatterns, split_parameter_table
from skmbm.latent.profiles import sample_rows
from skmbm.latent.search import LatentModeSearch


@dataclass(frozen=True, eq=False)
class LikelihoodRatioTest:
    """A test of a number of classes against one more.

    Attributes
    ----------
    statistic : float
        Twice the increase in log likelihood from the additional class.
    p_value : float
        The fraction of the resampled and observed tables with at least this statistic.
    null_statistics : ndarray of shape (n_resamples,)
        The statistic of each resampled table.
    """

    statistic: float
    p_value: float
    null_statistics: np.ndarray = field(repr=False)


def run_bootstrap_likelihood_ratio_test(
    patterns: ResponsePatterns,
    n_classes: int,
    prior: float,
    search: LatentModeSearch,
    n_resamples: int,
) -> LikelihoodRatioTest:
    """Test `n_classes` against one more class, on tables sampled from the smaller model."""
    observed_mask = np.hstack([patterns.slots[:, 1:] >= 0, ~np.isnan(patterns.values)])
    observed_mask = repeat_rows(observed_mask, patterns.weights, "likelihood_ratio_test")
    serial_search = replace(search, workers=Workers())
    parameter_table, statistic = _compute_likelihood_ratio(
        patterns, n_classes, prior, serial_search
    )
    with CancellationToken() as cancellation:
        resample = partial(
            _sample_null_statistic,
            patterns,
            observed_mask,
            parameter_table,
            prior,
            serial_search,
            cancellation,
        )
        null_statistics = np.array(
            search.workers.map(resample, range(n_resamples), "Resampled tables")
        )
    p_value = (1 + np.count_nonzero(null_statistics >= statistic)) / (1 + n_resamples)
    return LikelihoodRatioTest(statistic, float(p_value), null_statistics)


def _sample_null_statistic(
    patterns: ResponsePatterns,
    observed_mask: np.ndarray,
    parameter_table: np.ndarray,
    prior: float,
    search: LatentModeSearch,
    cancellation: CancellationToken,
    resample_index: int,
) -> float:
    """Return the statistic of a table sampled from `parameter_table`, with `observed_mask`."""
    cancellation.raise_if_cancelled()
    probabilities, means, std_devs = split_parameter_table(parameter_table, patterns.n_measurements)
    profiles = [
        slot_probabilities.T
        for slot_probabilities in np.split(probabilities, patterns.offsets[1:])[1:-1]
    ]
    rng = np.random.default_rng([search.seed, parameter_table.shape[1], resample_index + 1])
    samples = sample_rows(parameter_table[0], profiles, means, std_devs, len(observed_mask), rng)
    codes, values = np.hsplit(np.where(observed_mask, np.hstack(samples), np.nan), [len(profiles)])
    sampled_patterns = ResponsePatterns.from_rows(
        codes, np.diff(patterns.offsets)[1:], values, patterns.min_std
    )
    return _compute_likelihood_ratio(sampled_patterns, parameter_table.shape[1], prior, search)[1]


def _compute_likelihood_ratio(
    patterns: ResponsePatterns, n_classes: int, prior: float, search: LatentModeSearch
) -> tuple[np.ndarray, float]:
    """Return the mode with `n_classes`, and twice the log likelihood gain of one more class."""
    mode = search.find_coarse_mode(patterns, n_classes, prior)
    parameter_tables = (
        mode.parameter_table,
        search.find_coarse_mode(patterns, n_classes + 1, prior, mode).parameter_table,
    )
    null_log_likelihood, alternative_log_likelihood = (
        patterns.run_e_step(parameter_table[:, None]).log_likelihoods[0]
        for parameter_table in parameter_tables
    )
    return parameter_tables[0], float(2 * (alternative_log_likelihood - null_log_likelihood))
