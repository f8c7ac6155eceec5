"""Leave-one-out predictions of each column from its values in the group's other rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.groups.panel_index import PanelIndex
from skmbm.groups.season import LogScale
from skmbm.groups.state_space import GroupProcess, ObservedSeries, Prediction
from skmbm.groups.univariate import fit_univariate_process
from skmbm.models.indicators import IndicatorEncoder


class GroupContext(NamedTuple):
    """A table expanded by `IndicatorEncoder`, as arrays of shape (rows, dimensions)."""

    panel: PanelIndex
    features: np.ndarray  # NaN where missing
    expected: np.ndarray  # each cell's mean given its column in the other rows
    is_causal: bool = False  # whether a row's predictions read only earlier rows
    variances: dict[int, np.ndarray] | None = None  # by column, of the errors of `expected`

    def take(self, rows: np.ndarray) -> GroupContext:
        """Return the context restricted to `rows`."""
        return GroupContext(
            self.panel.take(rows), self.features[rows], self.expected[rows], self.is_causal
        )

    def get_imputed_features(self, rows: np.ndarray | slice, dimensions: np.ndarray) -> np.ndarray:
        """Return `dimensions` of `rows`, with missing values replaced by `expected`."""
        features = self.features[rows].take(dimensions, axis=1)
        return np.where(np.isnan(features), self.expected[rows].take(dimensions, axis=1), features)


@dataclass(frozen=True)
class UnivariateProcesses:
    """One univariate process for each column that varies within groups.

    Processes and regressions describe the columns in `log_scales` on those scales.
    """

    indicators: IndicatorEncoder
    processes: dict[int, GroupProcess]
    log_scales: dict[int, LogScale]

    @classmethod
    def fit(
        cls,
        rows: np.ndarray,
        panel: PanelIndex,
        indicators: IndicatorEncoder,
        columns: list[int],
        origins: np.ndarray,
        workers: Workers,
    ) -> UnivariateProcesses:
        """Fit a process to each of `columns` of the standardized `rows`.

        `origins` holds the standardized value of 0 in each column that may get a logarithmic scale.
        """
        features = indicators.expand_rows(rows)
        time_unit = None if panel.keys.times is None else panel.compute_median_lag()
        task = partial(_fit_column, features, indicators, panel, time_unit, origins)
        fits = list(zip(columns, workers.map(task, columns, "groups"), strict=True))
        processes = {column: process for column, (process, _) in fits}
        log_scales = {column: scale for column, (_, scale) in fits if scale is not None}
        return cls(indicators, processes, log_scales)

    def expand_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the features of the standardized `rows`, on the scales of the processes."""
        features = self.indicators.expand_rows(rows)
        for column, log_scale in self.log_scales.items():
            features[:, self.get_dimensions(column).start] = log_scale.transform(rows[:, column])
        return features

    def inverse_transform(self, column: int, values: np.ndarray) -> np.ndarray:
        """Convert `values` of `column` from the scale of its process to standardized units."""
        log_scale = self.log_scales.get(column)
        return values if log_scale is None else log_scale.inverse_transform(values)

    def inverse_transform_moments(
        self, column: int, means: np.ndarray, variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Convert the moments of `column` from the scale of its process to standardized units."""
        if (log_scale := self.log_scales.get(column)) is None:
            return means, variances
        return log_scale.inverse_transform_moments(means, variances)

    def get_dimensions(self, column: int) -> slice:
        """Return the slice of indicator dimensions that belongs to `column`."""
        columns = self.indicators.column_of_dimension
        return slice(columns.searchsorted(column), columns.searchsorted(column, "right"))

    def get_column_indicators(self, column: int) -> IndicatorEncoder:
        """Return the indicators of the categorical `column`."""
        layout, column_of_feature, centers, scales, bin_of_category, signs, fractions = (
            self.indicators
        )
        dimensions = self.get_dimensions(column)
        slots = slice(*layout.offsets[column : column + 2])
        dimension_fields = (
            column_of_feature[dimensions] - column,
            centers[dimensions],
            scales[dimensions],
        )
        slot_fields = bin_of_category[slots] - dimensions.start, signs[slots], fractions[slots]
        return IndicatorEncoder(layout.take(np.array([column])), *dimension_fields, *slot_fields)

    def build_context(
        self, rows: np.ndarray, panel: PanelIndex, columns: Iterable[int], is_causal: bool = False
    ) -> GroupContext:
        """Predict each of `columns` of standardized `rows` from its values in other rows."""
        features = self.expand_rows(rows)
        expected = np.zeros(features.shape)
        variances = {}
        for column in columns:
            dimensions = self.get_dimensions(column)
            expected[:, dimensions], variances[column] = self.predict_column(
                column, features[:, dimensions], panel, is_causal
            )
        return GroupContext(panel, features, expected, is_causal, variances)

    def predict_column(
        self, column: int, features: np.ndarray, panel: PanelIndex, is_causal: bool = False
    ) -> Prediction:
        """Predict the `features` of `column` from the other rows, earlier ones if `is_causal`."""
        process = self.processes[column]
        system = process.build_state_space(
            ObservedSeries.from_mask(panel, ~np.isnan(features[:, 0]))
        )
        profile = process.predict_profile(panel)
        means, variances = system.predict(features - profile, is_causal)[0]
        return Prediction(means + profile, variances)


def _fit_column(
    features: np.ndarray,
    indicators: IndicatorEncoder,
    panel: PanelIndex,
    time_unit: float | None,
    origins: np.ndarray,
    column: int,
) -> tuple[GroupProcess, LogScale | None]:
    values = features[:, indicators.column_of_dimension == column]
    return fit_univariate_process(panel, values, time_unit, float(origins[column]))
