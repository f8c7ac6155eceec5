"""Numeric encoding of a table: each categorical column becomes standardised indicators."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from skmbm.models.moments import Moments
from skmbm.table.layout import Layout

_MIN_LABEL_COUNT = 5  # Less frequent labels are pooled into one indicator.
MAX_COLUMN_INDICATOR_COUNT = 30
MAX_TOTAL_INDICATOR_COUNT = 256  # Excludes each column's first; cost is cubic in the count.


class IndicatorEncoder(NamedTuple):
    """Mapping from columns to dimensions. A binary column has a single dimension."""

    layout: Layout
    column_of_dimension: np.ndarray  # (dimensions,)
    centers: np.ndarray  # (dimensions,) indicator frequency, or 0 for a numeric column
    scales: np.ndarray  # (dimensions,)
    dimension_of_label: np.ndarray  # (slots,)
    signs: np.ndarray  # (slots,) 1 if the label sets its indicator to 1, and -1 if to 0
    label_fractions: np.ndarray  # (slots,) frequency relative to the label's pooled indicator

    @property
    def numeric_mask(self) -> np.ndarray:
        """The mask of the dimensions that are numeric columns."""
        return self.layout.numeric_mask[self.column_of_dimension]

    def expand_rows(self, rows: np.ndarray) -> np.ndarray:
        """Encode `rows` as dimensions; all indicators of a missing label are NaN."""
        X_expanded = rows.take(self.column_of_dimension, axis=1)
        indicator_dimensions = np.flatnonzero(~self.numeric_mask)
        if len(indicator_dimensions):
            codes = X_expanded[:, indicator_dimensions]
            slots = self.layout.offsets[
                self.column_of_dimension[indicator_dimensions]
            ] + np.nan_to_num(codes).astype(np.intp)
            is_active = (self.dimension_of_label[slots] == indicator_dimensions) & (
                self.signs[slots] > 0
            )
            X_expanded[:, indicator_dimensions] = np.where(np.isnan(codes), np.nan, is_active)
        return (X_expanded - self.centers) / self.scales

    def write_label_probabilities(
        self, means: np.ndarray, variances: np.ndarray, result: Moments
    ) -> None:
        """Write label probabilities to `result` from the indicators' `means` and `variances`.

        These moments determine each indicator's log odds under linear discriminant analysis.
        """
        if not len(result.probabilities):
            return
        cells = result.label_cells
        slots = result.get_label_slots(self.layout)
        label_counts = self.layout.n_labels[cells[1]]
        dimension_of_label = self.dimension_of_label[slots]
        rows = np.repeat(cells[0], label_counts)
        frequency = self.centers[dimension_of_label]
        scale = self.scales[dimension_of_label]
        precision = 1 / np.clip(variances[rows, dimension_of_label], 1e-3, 1)
        evidence = means[rows, dimension_of_label] * precision / scale
        log_odds = (
            np.log(frequency / (1 - frequency))
            + evidence
            - (0.5 - frequency) * (precision - 1) / scale**2
        )
        probabilities = (expit(self.signs[slots] * log_odds) + 1e-6) * self.label_fractions[slots]
        sums = np.add.reduceat(probabilities, result.starts[cells])
        result.probabilities[:] = probabilities / np.repeat(sums, label_counts)


def fit_indicators(
    table: np.ndarray,
    layout: Layout,
    weights: np.ndarray | None = None,
    max_indicators: int = MAX_TOTAL_INDICATOR_COUNT,
) -> IndicatorEncoder:
    """Assign indicators to each column's mode and the next `max_indicators` frequent labels."""
    counts_by_column = {
        column_index: np.bincount(
            codes[~np.isnan(codes)].astype(np.intp), minlength=layout.n_labels[column_index]
        )
        for column_index, codes in enumerate(table.T)
        if layout.n_labels[column_index]
    }
    non_modal_counts = [
        np.sort(counts)[-2:-MAX_COLUMN_INDICATOR_COUNT:-1] for counts in counts_by_column.values()
    ]
    sorted_counts = np.sort(np.concatenate([np.zeros(max_indicators + 1), *non_modal_counts]))
    min_count = max(_MIN_LABEL_COUNT, sorted_counts[-max_indicators - 1] + 1)
    column_of_dimension: list[int] = []
    centers: list[float] = []
    dimension_of_label, signs, label_fractions = np.ones((3, layout.n_labels.sum()))
    for column_index, (start, n_labels) in enumerate(
        zip(layout.offsets, layout.n_labels, strict=False)
    ):
        frequencies = np.zeros(1)
        if n_labels:
            counts = counts_by_column[column_index] + 0.01
            ranks = np.argsort(np.argsort(-counts, kind="stable"))
            bin_of_label = np.minimum(
                ranks, np.clip((counts >= min_count).sum(), 1, MAX_COLUMN_INDICATOR_COUNT - 1)
            )
            if weights is not None:
                observed_mask = ~np.isnan(table[:, column_index])
                codes = table[observed_mask, column_index].astype(np.intp)
                counts = np.bincount(codes, weights[observed_mask], n_labels) + 0.01 * weights.min()
            sums = np.bincount(bin_of_label, counts)
            slots = slice(start, start + n_labels)
            frequencies = sums / (sums.sum() + 1e-9)
            label_fractions[slots] = counts / sums[bin_of_label]
            if len(sums) == 2:
                frequencies = frequencies[:1]
                signs[slots] = 1 - 2 * bin_of_label
                bin_of_label = 0 * bin_of_label
            dimension_of_label[slots] = len(column_of_dimension) + bin_of_label
        column_of_dimension += [column_index] * len(frequencies)
        centers += frequencies.tolist()
    center_array = np.array(centers)
    scales = np.where(
        layout.numeric_mask[column_of_dimension], 1.0, np.sqrt(center_array * (1 - center_array))
    )
    return IndicatorEncoder(
        layout,
        np.array(column_of_dimension),
        center_array,
        scales,
        dimension_of_label.astype(int),
        signs,
        label_fractions,
    )


def compute_associations(table: np.ndarray, layout: Layout) -> np.ndarray:
    """Return the maximum absolute pairwise-complete correlation per column pair of `table`."""
    indicators = fit_indicators(table, layout)
    first_dimensions = indicators.column_of_dimension.searchsorted(np.arange(table.shape[1]))
    abs_correlations = np.abs(compute_pairwise_correlations(indicators.expand_rows(table), 1.0))
    return np.maximum.reduceat(
        np.maximum.reduceat(abs_correlations, first_dimensions, axis=0), first_dimensions, axis=1
    )


def compute_pairwise_correlations(X_expanded: np.ndarray, pseudo_count: float) -> np.ndarray:
    """Return pairwise-complete correlations of `X_expanded`, shrunk to 0 by `pseudo_count`."""
    observed_mask = ~np.isnan(X_expanded) * 1.0
    values = np.nan_to_num(X_expanded)
    sums_of_squares = (values**2).T @ observed_mask + pseudo_count
    correlation = values.T @ values / np.sqrt(sums_of_squares * sums_of_squares.T)
    np.fill_diagonal(correlation, 1.0)
    return correlation
