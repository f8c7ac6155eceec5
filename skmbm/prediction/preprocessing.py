"""Conversion of standardized rows to numeric features and codes for the learners."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skmbm.prediction.learners.base import LearnerFeatures
from skmbm.prediction.ratios import RatioFeatures
from skmbm.table import Column
from skmbm.table.calendar import CalendarEncoder
from skmbm.table.layout import Layout
from skmbm.table.profile import ColumnProfile
from skmbm.table.standardization import Standardizer

_UNIQUE_VALUE_THRESHOLD = 8  # A numeric column with more values is also coded; splines fit fewer.
_MIN_ROWS_PER_VALUE = 2.5  # Mean rows per unique value of such a column.
_KNOT_COUNT = 24
_ARCSINH_SCALE = 3.0  # In standard deviations. Above it, the warp grows logarithmically.
_MISSING_INDICATOR_SCALE = 2.0  # The range of a balanced binary column in standard deviations.


class CalendarInputs(NamedTuple):
    """Appends the calendar of the dates in standardized rows."""

    encoder: CalendarEncoder
    means: np.ndarray  # (columns,) restore the encoded values
    scales: np.ndarray
    label_counts: np.ndarray  # of each appended column

    @classmethod
    def fit(
        cls, X: np.ndarray, columns: Sequence[Column], standardizer: Standardizer
    ) -> CalendarInputs | None:
        """Fit to the encoded `X`; return None if its dates span no cycle."""
        active_columns = standardizer.active_columns
        columns = [columns[j] for j in active_columns]
        encoder = CalendarEncoder.fit(X[:, active_columns], columns)
        if not encoder.cycles:
            return None
        scaler = standardizer.scaler
        label_counts = np.array([len(column.labels) for column in encoder.build_columns(columns)])
        return cls(
            encoder, scaler.means[active_columns], scaler.scales[active_columns], label_counts
        )

    def extend_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` followed by their calendar."""
        # Without rounding, midnight could fall just before the end of the previous day.
        encoded = (rows * self.scales + self.means).round(3)
        return np.hstack([rows, self.encoder.transform(encoded)])

    def extend_layout(self, layout: Layout) -> Layout:
        """Return the layout of the result of `extend_rows`."""
        appended = Layout.create_numeric(len(self.label_counts))._replace(
            n_labels=self.label_counts
        )
        return Layout(*map(np.concatenate, zip(layout, appended, strict=True)))


class FeaturePreprocessor(NamedTuple):
    """Builds numeric features, missing indicators, ratios, and codes of labels and values.

    A numeric value is warped halfway to its normal score, which expands the center of
    the distribution and compresses its tails. The last two codes of a coded column
    denote a missing value and a value unseen in training.
    """

    numeric_columns: np.ndarray  # numeric, ordinal and binary columns
    warps: tuple[np.ndarray, ...]  # (2, knots) per numeric column: input and output values
    bounds: np.ndarray  # (2, numeric columns); the training range
    missing_indicator_columns: np.ndarray  # columns that get a missing indicator
    categorical_columns: np.ndarray  # columns that are coded by label
    discrete_columns: np.ndarray  # columns that are coded by value
    discrete_values: tuple[np.ndarray, ...]  # sorted values of each discrete column
    offsets: np.ndarray  # each coded column's first code, and the number of codes
    calendar: CalendarInputs | None  # appends columns, which the other fields count
    ratios: RatioFeatures | None

    @classmethod
    def fit(
        cls,
        rows: np.ndarray,
        layout: Layout,
        inputs: np.ndarray,
        passthrough_missing_mask: np.ndarray,
        calendar: CalendarInputs | None = None,
        origins: dict[int, float] | None = None,
    ) -> FeaturePreprocessor:
        """Fit to the columns `inputs` of `rows`.

        `passthrough_missing_mask` marks the columns whose missing values are not sampled.
        `origins` holds the standardized value of 0 in each column that may enter a ratio.
        """
        if calendar:
            rows = calendar.extend_rows(rows)
            inputs = np.r_[inputs, len(layout.n_labels) : rows.shape[1]]
            layout = calendar.extend_layout(layout)
        n_labels = layout.n_labels[inputs]
        numeric_columns = inputs[(n_labels <= 2) | layout.ordered[inputs]]
        categorical_columns = inputs[n_labels > 2]
        warps = []
        discrete_values = {}
        ratio_origins = np.full(len(numeric_columns), np.nan)
        for column_index in numeric_columns:
            column_values = rows[~np.isnan(rows[:, column_index]), column_index]
            profile = ColumnProfile.from_cells(column_values if len(column_values) else np.zeros(1))
            warps.append(_fit_warp(profile))
            if origins and len(profile.values) > _UNIQUE_VALUE_THRESHOLD:
                ratio_origins[len(warps) - 1] = origins.get(column_index, np.nan)
            max_value_count = len(column_values) / _MIN_ROWS_PER_VALUE
            is_discrete = _UNIQUE_VALUE_THRESHOLD < len(profile.values) <= max_value_count
            if is_discrete and layout.numeric_mask[column_index]:
                discrete_values[column_index] = profile.values
        n_codes = [*layout.n_labels[categorical_columns], *map(len, discrete_values.values())]
        values = np.where(np.isnan(ratio_origins), np.nan, rows[:, numeric_columns])
        return cls(
            numeric_columns,
            tuple(warps),
            np.array([[warp[0, knot_index] for warp in warps] for knot_index in (0, -1)]),
            np.intersect1d(numeric_columns, np.flatnonzero(passthrough_missing_mask)),
            categorical_columns,
            np.array(list(discrete_values), np.intp),
            tuple(discrete_values.values()),
            np.cumsum([0, *(count + 2 for count in n_codes)]),
            calendar,
            RatioFeatures.fit(values, _apply_warps(values, warps), ratio_origins),
        )

    @property
    def feature_columns(self) -> np.ndarray:
        """The column of each numeric feature; for a ratio, that of its numerator."""
        numerators = self.numeric_columns[self.ratios.pairs[0] if self.ratios else []]
        return np.r_[self.numeric_columns, self.missing_indicator_columns, numerators]

    def allocate_features(self, n_rows: int) -> LearnerFeatures:
        """Return uninitialized arrays with the shapes that `transform` returns."""
        shape = n_rows, len(self.feature_columns)
        codes = np.empty((n_rows, len(self.offsets) - 1), np.int32)
        return LearnerFeatures(np.empty(shape, np.float32), np.empty(shape, np.float32), codes)

    def transform(self, rows: np.ndarray) -> LearnerFeatures:
        """Return the features of `rows`, in which an unseen label is -1."""
        rows = self.calendar.extend_rows(rows) if self.calendar else rows
        missing_indicators = np.isnan(rows[:, self.missing_indicator_columns])
        numeric_values = rows[:, self.numeric_columns]
        numeric_values = np.clip(
            np.where(np.isnan(numeric_values), 0, numeric_values), *self.bounds
        )
        warped_values = _apply_warps(numeric_values, self.warps)
        ratios = [self.ratios.transform(numeric_values, warped_values)] if self.ratios else []
        unwarped = np.hstack([numeric_values, missing_indicators, *ratios], dtype=np.float32)
        warped = np.hstack(
            [warped_values, _MISSING_INDICATOR_SCALE * missing_indicators, *ratios],
            dtype=np.float32,
        )
        return LearnerFeatures(warped, unwarped, self._encode_codes(rows).astype(np.int32))

    def _encode_codes(self, rows: np.ndarray) -> np.ndarray:
        codes = rows[:, np.concatenate([self.categorical_columns, self.discrete_columns])]
        missing_mask = np.isnan(codes)
        for column_values, values in zip(
            codes.T[len(self.categorical_columns) :], self.discrete_values, strict=True
        ):
            # The tolerance matches values that were rounded to float32.
            value_indices = values.searchsorted(column_values - 1e-5)
            column_values[:] = np.where(
                values.take(value_indices, mode="clip") - column_values <= 1e-5, value_indices, -1
            )
        unseen_codes = self.offsets[1:] - 1
        return np.where(
            missing_mask,
            unseen_codes - 1,
            np.where(codes < 0, unseen_codes, codes + self.offsets[:-1]),
        )


def _apply_warps(values: np.ndarray, warps: Sequence[np.ndarray]) -> np.ndarray:
    warped = np.empty(values.shape)
    for j, warp in enumerate(warps):
        warped[:, j] = np.interp(values[:, j], warp[0], warp[1])
    return warped


def _fit_warp(profile: ColumnProfile) -> np.ndarray:
    """Return (2, knots): knot values, and the mean of their z-score and normal score."""
    unique_values = profile.values
    proportions = profile.probabilities
    normal_scores = profile.normal_scores
    knot_positions = normal_scores.searchsorted(
        np.linspace(normal_scores[0], normal_scores[-1], _KNOT_COUNT)
    )
    knots = np.unique(np.clip([knot_positions - 1, knot_positions], 0, len(unique_values) - 1))

    def standardize_at_knots(values: np.ndarray) -> np.ndarray:
        offsets = values - proportions @ values
        return offsets[knots] / (np.sqrt(proportions @ offsets**2) or 1.0)

    warped_values = _ARCSINH_SCALE * np.arcsinh(
        (standardize_at_knots(unique_values) + standardize_at_knots(normal_scores))
        / (2 * _ARCSINH_SCALE)
    )
    return np.array([unique_values[knots], warped_values])
