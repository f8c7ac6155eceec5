"""Stacking of a categorical column's predictions in a log-linear pool, fitted on holdout cells."""

from typing import NamedTuple

import numpy as np

from skmbm.calibration.stacking import fit_log_linear_pool
from skmbm.groups.panel_index import PanelIndex
from skmbm.models.indicators import IndicatorEncoder
from skmbm.models.moments import Moments

# In the order of `build_label_terms`: the row-level model, two terms of the mixed regression, and
# two of the `LabelContext`.
_LABEL_WEIGHT_PRIOR_MEAN = np.array([0.3, 0.3, 1.5, 0.1, 0.3])
_LABEL_WEIGHT_PRIOR_STD = np.array([0.25, 0.2, 0.8, 0.3, 0.7])
_RARE_LABEL_PRIOR_STD = np.array([0, 0, 0, 1.0, 5.0])
_PROBABILITY_FLOOR = 0.01  # Divided among the labels, and added before taking logs.


class LabelContext(NamedTuple):
    """A column's labels in the other rows. It separates rare labels merged in one dimension."""

    codes: np.ndarray  # -1 where missing
    label_count: int
    occurrences: np.ndarray  # sorted values of code * rows + row, for the observed rows
    windows: np.ndarray  # (2, rows) the start and stop of the rows whose labels are counted
    neighbours: np.ndarray  # (2, rows) the previous and next code in time, or -1
    neighbour_weights: np.ndarray  # (2, rows) for linear interpolation

    @classmethod
    def from_values(
        cls, values: np.ndarray, n_labels: int, panel: PanelIndex, is_causal: bool
    ) -> LabelContext:
        """Index the labels in `values`, and find each row's neighbours in time."""
        codes = np.fmax(values, -1).astype(np.intp)
        observed_mask = ~np.isnan(values)
        row_indices = np.arange(len(codes))
        occurrences = np.sort((codes * len(codes) + row_indices)[observed_mask])
        windows = np.append(panel.group_starts, len(codes))[[panel.group_ids, panel.group_ids + 1],]
        if is_causal:
            windows[1] = row_indices + 1
        times = (
            np.full(len(observed_mask), np.nan) if panel.keys.times is None else panel.keys.times
        )
        nearest = panel.find_neighbours(observed_mask & ~np.isnan(times))
        has_no_neighbour = (nearest < 0) | np.isnan(times)
        has_no_neighbour[1] |= is_causal
        distances = np.abs(times[nearest] - times) + 1e-300
        weights = np.where(
            has_no_neighbour.any(axis=0), 0.5, distances[::-1] / distances.sum(axis=0)
        )
        neighbours = np.where(has_no_neighbour, -1, codes[nearest])
        return cls(codes, n_labels, occurrences, windows, neighbours, weights)

    def build_terms(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return each label's leave-one-out log count and neighbour weight for `rows`."""
        labels = np.arange(self.label_count)
        starts, stops = self.occurrences.searchsorted(
            self.windows[:, None, rows] + labels[:, None] * len(self.codes)
        )
        counts = (stops - starts).T - (self.codes[rows, None] == labels)
        neighbour_indicators = (self.neighbours[:, rows, None] == labels) * self.neighbour_weights[
            :, rows, None
        ]
        return [np.log(counts + 1 / len(labels)), neighbour_indicators.sum(axis=0)]


def build_label_terms(
    indicators: IndicatorEncoder,
    means: np.ndarray,
    variances: np.ndarray,
    row_probabilities: np.ndarray,
    context_terms: list[np.ndarray],
) -> np.ndarray:
    """Return the pool's (terms, cells, labels) scores. `indicators` describes the target column."""
    moments = Moments.from_query_mask(np.ones((len(means), 1), bool), indicators.layout)
    indicators.write_label_probabilities(
        means, np.broadcast_to(variances[:, None], means.shape), moments
    )
    probabilities = moments.get_probabilities(indicators.layout, 0)
    indicator_means = (means * indicators.scales + indicators.centers)[
        :, indicators.dimension_of_label
    ]
    linear = np.clip(np.where(indicators.signs > 0, indicator_means, 1 - indicator_means), 0, 1)
    floor = _PROBABILITY_FLOOR / probabilities.shape[1]
    log_probabilities = [np.log(row_probabilities + floor), np.log(probabilities + floor)]
    return np.stack([*log_probabilities, linear * indicators.label_fractions, *context_terms])


def fit_label_weights(
    terms: np.ndarray, y_true: np.ndarray, indicators: IndicatorEncoder, row_level_factor: float
) -> np.ndarray:
    """Return the pool's weights for `terms`. `indicators` describes the target column.

    `row_level_factor` scales the prior of the row-level model's weight.
    """
    # Rare labels share a dimension, so only the `LabelContext` distinguishes them.
    rare_dimensions = np.unique(indicators.dimension_of_label[indicators.label_fractions < 1])
    rare_fraction = indicators.centers[rare_dimensions].sum()
    prior_std = _LABEL_WEIGHT_PRIOR_STD + np.sqrt(rare_fraction) * _RARE_LABEL_PRIOR_STD
    factors = np.r_[row_level_factor, np.ones(len(terms) - 1)]
    return fit_log_linear_pool(
        terms, y_true, factors * _LABEL_WEIGHT_PRIOR_MEAN, factors * prior_std
    )
