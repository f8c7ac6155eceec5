"""Model with one row per group, for constant columns that are missing in an entire group."""

from dataclasses import dataclass

import numpy as np

from skmbm.groups.constant_columns import compute_group_modes
from skmbm.groups.panel_index import PanelIndex
from skmbm.models.gaussian import GaussianExpert
from skmbm.models.gaussian_fit import fit_shrunk_gaussian
from skmbm.models.indicators import IndicatorEncoder
from skmbm.table.holdout import sample_holdout_mask
from skmbm.table.layout import Layout

_MAX_MEAN_COUNT = 16
_GROUPS_PER_MEAN = 8


@dataclass(frozen=True)
class GroupLevelModel:
    """A joint Gaussian of the constant columns and of the group means of other columns.

    Attributes
    ----------
    columns : ndarray
        The constant columns, which come first in `gaussian`.
    indicators : IndicatorEncoder
    mean_dimensions : ndarray
        The dimensions whose group means are inputs.
    centers, scales : ndarray
        Mean and standard deviation of those group means.
    gaussian : GaussianExpert
    variance_inflation : float
        A factor on variances that accounts for parameter uncertainty.
    """

    columns: np.ndarray
    indicators: IndicatorEncoder
    mean_dimensions: np.ndarray
    centers: np.ndarray
    scales: np.ndarray
    gaussian: GaussianExpert
    variance_inflation: float

    @classmethod
    def fit(
        cls,
        rows: np.ndarray,
        panel: PanelIndex,
        indicators: IndicatorEncoder,
        columns: np.ndarray,
        seed: int,
    ) -> GroupLevelModel:
        """Fit the constant `columns` of the standardized `rows`."""
        features = indicators.expand_rows(rows)
        means = panel.standardize_group_means(features)
        n_groups = len(panel.group_starts)
        ranked_dimensions = means.rank_columns(np.isin(indicators.column_of_dimension, columns))
        max_count = min(_MAX_MEAN_COUNT, n_groups // _GROUPS_PER_MEAN)
        mean_dimensions = ranked_dimensions[means.scales[ranked_dimensions] > 1e-6][:max_count]
        centers = means.centers[mean_dimensions]
        scales = means.scales[mean_dimensions]
        scores = (panel.average_by_group(features[:, mean_dimensions]) - centers) / scales
        constants = [compute_group_modes(rows[:, column], panel) for column in columns]
        table = np.column_stack([*constants, scores])
        means_layout = Layout.create_numeric(len(mean_dimensions))
        layout = Layout(
            *map(np.concatenate, zip(indicators.layout.take(columns), means_layout, strict=True))
        )
        gaussian = fit_shrunk_gaussian(table, sample_holdout_mask(table, seed), layout)[1]
        model_dof = min(1 + (1 - gaussian.shrinkage) * len(gaussian.mean), n_groups / 2)
        variance_inflation = float((n_groups + model_dof) / (n_groups - model_dof))
        return cls(
            columns, indicators, mean_dimensions, centers, scales, gaussian, variance_inflation
        )

    def predict(
        self, rows: np.ndarray, panel: PanelIndex, column: int, is_causal: bool
    ) -> np.ndarray:
        """Predict the constant `column`, treating its values as missing.

        Returns a mean and a variance for each row, or the probability of each label. `rows` must
        have their constant columns broadcast.
        """
        features = self.indicators.expand_rows(rows)[:, self.mean_dimensions]
        if is_causal:
            counts = panel.accumulate_by_group(~np.isnan(features))
            means = panel.accumulate_by_group(np.nan_to_num(features)) / np.where(
                counts, counts, np.nan
            )
            constants = list(rows[:, self.columns].T)
        else:
            means = panel.average_by_group(features)
            constants = [compute_group_modes(rows[:, j], panel) for j in self.columns]
        table = np.column_stack([*constants, (means - self.centers) / self.scales])
        table[:, (column_index := int(self.columns.searchsorted(column)))] = np.nan
        prediction = self.gaussian.predict_distribution(table, column_index)
        if not isinstance(prediction, np.ndarray):
            prediction = np.c_[prediction.means, prediction.scales**2 * self.variance_inflation]
        return prediction if is_causal else prediction[panel.group_ids]
