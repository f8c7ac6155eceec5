"""Outages: missing values in serving that the training rows do not explain.

Where missingness is a feature, an outage would be read as a signal. The missing rate of a batch
would reveal it, but a row's prediction must not depend on its batch. So each cell is judged by its
own row: it is an outage if training hardly ever lacked its column, overall or in similar rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from skmbm.numerics.statistics import scale_to_effective_sample_size
from skmbm.prediction.informative_missingness import MIN_CELL_COUNT

# The prior probability of an outage. A cause of missingness that is rarer in training is the less
# probable explanation of a missing value.
MIN_SIGNAL_RATE = 0.03
_MIN_EXPECTED_COUNT = 8.0  # Missing values that MCAR gives a bin; it gives none with p = 3e-4.
_MAX_BIN_COUNT = 12  # A column with more distinct values is split at its quartiles.
_MAX_CONDITION_COUNT = 4  # Each condition misjudges a few of the missing values that are signals.
_RATE_SHIFT_LEVEL = 1e-9  # Per column and batch; a false warning in serving is costly.


class OutageDetector(NamedTuple):
    """The rows in which training showed missing values of each of `columns`."""

    columns: np.ndarray  # the inputs whose missingness is a feature
    missing_rates: np.ndarray  # (columns,) in training
    is_rare: np.ndarray  # (columns,) whether every missing value is an outage
    bin_edges: np.ndarray  # (inputs, edges), padded with infinity
    conditions: np.ndarray  # (columns, conditions) the inputs that best predict the missingness
    is_complete_bin: np.ndarray  # (columns, conditions, bins); the last bin holds missing values

    @classmethod
    def fit(cls, X: np.ndarray, weights: np.ndarray, columns: np.ndarray) -> OutageDetector:
        """Fit to the encoded inputs `X`."""
        weights = scale_to_effective_sample_size(weights)
        missing_mask = np.isnan(X[:, columns])
        rates = np.average(missing_mask, 0, weights)
        is_rare = (rates < MIN_SIGNAL_RATE) | (missing_mask.sum(axis=0) < MIN_CELL_COUNT)
        edges = np.array([_compute_bin_edges(values) for values in X.T])
        # For each column, input and bin: the MCAR count of missing values, if nearly none occur.
        absent_counts = np.zeros((len(columns), len(edges), _MAX_BIN_COUNT + 1))
        for j, bins in enumerate(_assign_bins(X, edges).T):
            bin_weights = weights * (bins == np.arange(_MAX_BIN_COUNT + 1)[:, None])
            expected = np.outer(bin_weights.sum(axis=1), rates)
            is_complete = (bin_weights @ missing_mask <= MIN_SIGNAL_RATE * expected) & (
                expected >= _MIN_EXPECTED_COUNT
            )
            absent_counts[:, j] = (expected * is_complete * (columns != j)).T
        conditions = np.argsort(-absent_counts.sum(axis=2), stable=True)[:, :_MAX_CONDITION_COUNT]
        is_complete_bin = np.take_along_axis(absent_counts, conditions[..., None], axis=1) > 0
        return cls(columns, rates, is_rare, edges, conditions, is_complete_bin)

    def find_outages(self, X: np.ndarray, missing_mask: np.ndarray) -> np.ndarray:
        """Return the cells of `missing_mask` that are outages, given the encoded inputs `X`."""
        outage_mask = np.zeros(missing_mask.shape, bool)
        for k in np.flatnonzero(missing_mask[:, self.columns].any(axis=0)):
            rows = np.flatnonzero(missing_mask[:, self.columns[k]])
            conditions = self.conditions[k]
            bins = _assign_bins(X[np.ix_(rows, conditions)], self.bin_edges[conditions])
            is_complete = self.is_complete_bin[k, np.arange(len(conditions)), bins]
            outage_mask[rows, self.columns[k]] = self.is_rare[k] | is_complete.any(axis=1)
        return outage_mask

    def detect_rate_increases(self, signal_mask: np.ndarray) -> np.ndarray:
        """Test whether each of `columns` is in `signal_mask` far more often than in training."""
        counts = signal_mask[:, self.columns].sum(axis=0)
        rates = self.missing_rates
        is_doubled = counts / len(signal_mask) > 2 * rates / (1 + rates)  # In odds.
        if not is_doubled.any():
            return is_doubled
        return is_doubled & (binom.sf(counts - 1, len(signal_mask), rates) < _RATE_SHIFT_LEVEL)


def _compute_bin_edges(values: np.ndarray) -> np.ndarray:
    values = values[~np.isnan(values)]
    edges = np.unique(values)[:-1]
    if len(edges) >= _MAX_BIN_COUNT:
        edges = np.quantile(values, [0.25, 0.5, 0.75], method="lower")
    return np.r_[edges, np.full(_MAX_BIN_COUNT - 1 - len(edges), np.inf)]


def _assign_bins(X: np.ndarray, edges: np.ndarray) -> np.ndarray:
    bins = [column_edges.searchsorted(x) for column_edges, x in zip(edges, X.T, strict=True)]
    return np.where(np.isnan(X), _MAX_BIN_COUNT, np.transpose(bins))
