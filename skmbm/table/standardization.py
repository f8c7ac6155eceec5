"""Standardisation of an encoded table: z-scores for numbers, frequency ranks for labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skmbm._runtime.warning import warn_caller
from skmbm.distributions import GaussianMixtures, ValueRange
from skmbm.table.column import Column, prefix_column_errors
from skmbm.table.layout import Layout
from skmbm.table.outliers import find_outliers, mask_outliers
from skmbm.table.profile import ColumnProfile

MAX_QUERY_DISTANCE = 1e6  # In training ranges. Larger squares would overflow float32 costs.
_BOUND_TOLERANCE_STD = 0.2  # Maximum residual of a strong relation, in standard deviations.
_HARD_BOUND_MIN_FRACTION = 0.1  # A linear trend across a bound leaves fewer values on it.
_POSITIVE_LOWER_BOUND_STD = 0.01  # In standard deviations of a positive column.
MAX_ABSOLUTE_VALUE = 1e150  # Variances in the original units must not overflow.


@dataclass(frozen=True)
class TableScaler:
    """Transforms encoded matrices to standardised units and back.

    Attributes
    ----------
    layout : Layout
    means, scales : ndarray
        Mean and standard deviation of each column, without outliers; 0 and 1 for labels.
    data_min, data_max : ndarray
        The training range, in the original units.
    label_ranks : dict
        For each label column, the model code of each schema code. Ranking by frequency
        makes results independent of the labels' names.
    outliers : tuple of (column_index, value)
        Isolated extreme values of the training table. They are treated as missing.
    """

    layout: Layout
    means: np.ndarray
    scales: np.ndarray
    data_min: np.ndarray
    data_max: np.ndarray
    label_ranks: dict[int, np.ndarray]
    outliers: tuple[tuple[int, float], ...] = ()

    @classmethod
    def fit(cls, X: np.ndarray, columns: Sequence[Column]) -> TableScaler:
        """Compute the column statistics of the training matrix `X`, and warn of outliers."""
        statistics = np.tile([0.0, 1.0, -np.inf, np.inf, 1.0], (len(columns), 1))
        n_labels = np.array([len(column.labels) for column in columns])
        ranks = {}
        outliers = []
        for j, column in enumerate(columns):
            if column.labels:
                ranks[j] = _rank_labels(X[~np.isnan(X[:, j]), j].astype(np.intp), column)
                continue
            profile = ColumnProfile.from_cells(X[:, j])
            column_outliers = find_outliers(X, n_labels > 0, j, profile)
            outliers += [(j, outlier) for outlier in column_outliers.tolist()]
            if len(column_outliers):
                profile = ColumnProfile.from_cells(X[~np.isin(X[:, j], column_outliers), j])
            with prefix_column_errors(column.name):
                statistics[j] = _compute_column_statistics(profile)
        means, scales, data_min, data_max, steps = statistics.T.copy()
        layout = Layout(n_labels, steps, np.array([column.ordered for column in columns]))
        scaler = cls(layout, means, scales, data_min, data_max, ranks, tuple(outliers))
        for message in scaler.format_outlier_messages(columns):
            warn_caller(message)
        return scaler

    def format_outlier_messages(self, columns: Sequence[Column]) -> list[str]:
        """Return one message per `(column_index, value)` in `self.outliers`."""
        return [
            f"Column {columns[j].name!r}: outlier {_format_value(columns[j], outlier)} is outside "
            f"the range [{_format_value(columns[j], self.data_min[j])}, "
            f"{_format_value(columns[j], self.data_max[j])}] of the other values. It is excluded "
            "from fit and returned unchanged."
            for j, outlier in self.outliers
        ]

    def compute_ranges(self, columns: Sequence[Column], X: np.ndarray | None = None) -> ValueRange:
        """Return the valid range of each column, inferred from the training data.

        A number or duration that was non-negative or positive in training stays so, and a
        binary or proportion column whose maximum was 1 is bounded by 1. A bound that many
        values of the training matrix `X` equal is a hard bound.
        """
        is_nonnegative = np.array([column.kind in ("number", "duration") for column in columns])
        is_nonnegative &= self.nonconstant_mask & (self.data_min >= 0)
        lower_bounds = np.minimum(self.data_min / 2, _POSITIVE_LOWER_BOUND_STD * self.scales)
        is_proportion = is_nonnegative & (self.data_max == 1)
        bounds = np.array(
            [np.where(is_nonnegative, lower_bounds, -np.inf), np.where(is_proportion, 1.0, np.inf)]
        )
        bound_tolerance = np.tile(_BOUND_TOLERANCE_STD * self.scales, (2, 1))
        # A binary column has two values.
        bound_tolerance[:, is_proportion & (self.layout.steps * self.scales > 0.99)] = 0
        if X is not None:
            at_bound_counts = (X[:, None] == bounds).sum(axis=0)
            observed_counts = (~np.isnan(X)).sum(axis=0)
            bound_tolerance[at_bound_counts > _HARD_BOUND_MIN_FRACTION * observed_counts + 1] = 0
        return ValueRange(bounds, bound_tolerance, self.layout.steps * self.scales)

    @property
    def nonconstant_mask(self) -> np.ndarray:
        """Mask of the columns that had more than one value in training."""
        return (self.data_max > self.data_min) & (self.layout.n_labels != 1)

    @property
    def modeled_columns(self) -> np.ndarray:
        """Indices of the non-constant columns, or [0] so that a model has at least one."""
        return (
            np.flatnonzero(self.nonconstant_mask)
            if self.nonconstant_mask.any()
            else np.zeros(1, int)
        )

    def transform_training_rows(self, X: np.ndarray) -> np.ndarray:
        """Standardise the training rows `X`. Outliers become NaN, so they do not affect the fit."""
        outlier_mask = (self.data_min > X) | (self.data_max < X)
        return self._standardize_inplace(np.where(outlier_mask, np.nan, X))

    def transform_query_rows(self, X: np.ndarray, keep_outliers: bool = False) -> np.ndarray:
        """Standardise the query rows `X`. Training outliers become NaN unless `keep_outliers`."""
        X = mask_outliers(X, () if keep_outliers else self.outliers)
        margin = MAX_QUERY_DISTANCE * (self.data_max - self.data_min)
        data_min = self.data_min - margin
        data_max = self.data_max + margin
        is_out_of_range = ((data_min > X) | (data_max < X)) & self.nonconstant_mask
        if is_out_of_range.any():
            row, j = np.argwhere(is_out_of_range)[0]
            warn_caller(
                f"The value {X[row, j]:g}, in the column at index {j}, is more than "
                f"{MAX_QUERY_DISTANCE:,.0f} training ranges away. It is clipped to that distance."
            )
        return self._standardize_inplace(np.clip(X, data_min, data_max, out=X))

    def inverse_transform(self, standardized_rows: np.ndarray) -> np.ndarray:
        """Transform complete `standardized_rows` back to the original units and codes."""
        X = standardized_rows * self.scales + self.means
        for j, ranks in self.label_ranks.items():
            X[..., j] = np.argsort(ranks)[standardized_rows[..., j].astype(np.intp)]
        return np.where(self.data_max > self.data_min, X, self.data_min)

    def inverse_transform_mixtures(
        self, column_index: int, mixtures: GaussianMixtures
    ) -> GaussianMixtures:
        """Transform the `mixtures` of a numeric column back to its original units."""
        weights, means, scales = mixtures
        mean = self.means[column_index, None]
        scale = self.scales[column_index, None]
        return GaussianMixtures(weights, means * scale + mean, scales * scale)

    def inverse_transform_probabilities(
        self, column_index: int, probabilities: np.ndarray
    ) -> np.ndarray:
        """Reorder the label `probabilities` of a column by the schema's codes."""
        ranks = self.label_ranks[column_index]
        reordered = probabilities[:, np.nan_to_num(ranks).astype(np.intp)]
        return np.where(np.isnan(ranks), 0.0, reordered / probabilities.sum(axis=1, keepdims=True))

    def _standardize_inplace(self, X: np.ndarray) -> np.ndarray:
        X -= self.means
        X /= self.scales
        for j, ranks in self.label_ranks.items():
            observed_mask = ~np.isnan(X[:, j])
            X[observed_mask, j] = ranks[X[observed_mask, j].astype(np.intp)]
        return np.ascontiguousarray(X)


@dataclass(frozen=True)
class Standardizer:
    """Transforms encoded rows to the standardised columns that one model uses, and back.

    Attributes
    ----------
    scaler : TableScaler
    active_columns : ndarray
        The model's column indices, in increasing order. The others were constant in
        training.
    """

    scaler: TableScaler
    active_columns: np.ndarray

    @property
    def layout(self) -> Layout:
        """The layout of the active columns."""
        return self.scaler.layout.take(self.active_columns)

    def get_active_index(self, column_index: int) -> int:
        """Return the index of the table column `column_index` in `active_columns`."""
        return int(self.active_columns.searchsorted(column_index))

    def transform_training_rows(self, X: np.ndarray) -> np.ndarray:
        """Return the standardised training rows of `X`, with 0 in any constant column."""
        rows = self.scaler.transform_training_rows(X).take(self.active_columns, axis=1)
        rows[:, ~self.scaler.nonconstant_mask[self.active_columns]] = 0
        return rows

    def transform_query_rows(self, X: np.ndarray) -> np.ndarray:
        """Return the standardised rows of `X` to condition on."""
        return self.scaler.transform_query_rows(X).take(self.active_columns, axis=1)

    def transform_scoring_rows(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return standardised `X`, with NaN in constant columns, and each value's log scale."""
        rows = self.scaler.transform_query_rows(X, keep_outliers=True).take(
            self.active_columns, axis=1
        )
        rows[:, ~self.scaler.nonconstant_mask[self.active_columns]] = np.nan
        return rows, ~np.isnan(rows) * np.log(self.scaler.scales[self.active_columns])

    def inverse_transform(self, standardized_rows: np.ndarray) -> np.ndarray:
        """Transform complete `standardized_rows`, with any leading axes, to encoded rows."""
        full_rows = np.zeros((*standardized_rows.shape[:-1], len(self.scaler.means)))
        full_rows[..., self.active_columns] = standardized_rows
        return self.scaler.inverse_transform(full_rows)


def _rank_labels(codes: np.ndarray, column: Column) -> np.ndarray:
    n_labels = len(column.labels)
    first_row_indices = np.full(n_labels, len(codes))
    first_row_indices[codes[::-1]] = np.arange(len(codes))[::-1]
    frequency_order = np.lexsort((first_row_indices, -np.bincount(codes, minlength=n_labels)))
    ranks = np.arange(n_labels) if column.ordered else np.argsort(frequency_order)
    return ranks.astype(np.float64)


def _compute_column_statistics(profile: ColumnProfile) -> tuple[float, ...]:
    """Return the mean, standard deviation, minimum, maximum and step of a column's `profile`."""
    data_min, data_max = np.nan_to_num(profile.bounds)
    if abs(largest := max(data_min, data_max, key=abs)) > MAX_ABSOLUTE_VALUE:
        raise ValueError(
            f"it holds {largest}, and the limit is {MAX_ABSOLUTE_VALUE} in magnitude. Rescale it "
            "or, if that marks a missing value, pass it as missing_values"
        )
    value_range = data_max - data_min
    if value_range == 0:
        return data_min, 1e-9 * (abs(data_min) or 1.0), data_min, data_min, 1.0
    # On the unit interval, squares neither overflow nor underflow.
    scaled = replace(profile, values=(profile.values - data_min) / value_range)
    step = np.median(np.diff(profile.values)) / value_range / scaled.std
    return data_min + value_range * scaled.mean, value_range * scaled.std, data_min, data_max, step


def _format_value(column: Column, value: float) -> str:
    return f"{value:.12g}" if column.kind == "number" else str(column.decode(value))
