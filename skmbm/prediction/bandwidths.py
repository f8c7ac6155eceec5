"""The bandwidths of a predictor, by column. Those of kriging are its length scales."""

from typing import NamedTuple

import numpy as np

from skmbm.models.parzen.bandwidth import BANDWIDTH_LIMITS
from skmbm.prediction.learners.kriging import KrigingMetric
from skmbm.prediction.preprocessing import FeaturePreprocessor
from skmbm.prediction.target_encoding import TargetEncoder


class FeatureSources(NamedTuple):
    """The blanket model's column from which each feature and each code is derived."""

    feature_columns: np.ndarray
    code_columns: np.ndarray
    n_categorical: int  # The other codes are repeated values of numeric columns.

    @classmethod
    def from_encoders(
        cls, preprocessor: FeaturePreprocessor, encoder: TargetEncoder
    ) -> FeatureSources:
        """Trace the features that `preprocessor` and then `encoder` build."""
        code_columns = np.r_[preprocessor.categorical_columns, preprocessor.discrete_columns]
        feature_columns = np.r_[preprocessor.feature_columns, code_columns[encoder.columns]]
        if calendar := preprocessor.calendar:
            sources = np.r_[: len(calendar.means), calendar.encoder.source_columns]
            feature_columns = sources[feature_columns]
            code_columns = sources[code_columns]
        return cls(
            feature_columns[encoder.feature_order],
            code_columns,
            len(preprocessor.categorical_columns),
        )

    def build_fixed_metric(
        self, features: np.ndarray, coded_columns: np.ndarray, bandwidths: np.ndarray | None
    ) -> KrigingMetric | None:
        """Return the metric with the columns' `bandwidths`, or None if they are to be learned."""
        if bandwidths is None:
            return None
        # The code of a repeated value would make all different values distant.
        coded_columns = coded_columns[coded_columns < self.n_categorical]
        columns = np.r_[self.feature_columns[features], self.code_columns[coded_columns]]
        scales = 1 / np.clip(bandwidths[columns], *BANDWIDTH_LIMITS)
        return KrigingMetric(features, coded_columns, scales.astype(np.float32))

    def read_bandwidths(self, metric: KrigingMetric, n_columns: int) -> np.ndarray:
        """Return the length scale of each column's first axis in `metric`, or NaN if pruned."""
        columns = np.r_[
            self.feature_columns[metric.features], self.code_columns[metric.coded_columns]
        ]
        columns, axes = np.unique(columns, return_index=True)
        bandwidths = np.full(n_columns, np.nan)
        bandwidths[columns] = 1 / metric.scales[axes].astype(np.float64)
        return bandwidths
