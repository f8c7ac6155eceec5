"""The features of a chain's completed table, updated only in the cells that it has redrawn."""

from typing import NamedTuple

import numpy as np

from skmbm.groups.context import UnivariateProcesses
from skmbm.groups.season import LogScale
from skmbm.table.standardization import Standardizer


class ImputedColumn(NamedTuple):
    """The missing cells of one active column, and the map from their values to features."""

    active_index: int
    column: int  # in the encoded table
    rows: np.ndarray  # in the encoded table
    sorted_rows: np.ndarray  # in the features
    dimensions: slice
    label_features: np.ndarray | None  # (labels + 1, dimensions), NaN last; None if it is numeric
    center: float
    scale: float
    log_scale: LogScale | None

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Return the (cells, dimensions) features of encoded `values`, which may be NaN."""
        if self.label_features is not None:
            return self.label_features[np.where(np.isnan(values), -1, values).astype(np.intp)]
        scores = (values[:, None] - self.center) / self.scale
        return scores if self.log_scale is None else self.log_scale.transform(scores)


def list_imputed_columns(
    matrix: np.ndarray, order: np.ndarray, standardizer: Standardizer, models: UnivariateProcesses
) -> list[ImputedColumn]:
    """Describe the incomplete columns of the encoded `matrix`, whose features are in `order`."""
    scaler = standardizer.scaler
    columns = []
    for index, j in enumerate(standardizer.active_columns.tolist()):
        if not len(sorted_rows := np.flatnonzero(np.isnan(matrix[order, j]))):
            continue
        dimensions = models.get_dimensions(index)
        label_features = None
        if j in scaler.label_ranks:
            ranks = np.append(scaler.label_ranks[j], np.nan)[:, None]
            label_features = models.get_column_indicators(index).expand_rows(ranks)
        columns.append(
            ImputedColumn(
                index,
                j,
                order[sorted_rows],
                sorted_rows,
                dimensions,
                label_features,
                scaler.means[j],
                scaler.scales[j],
                models.log_scales.get(index),
            )
        )
    return columns


class ChainFeatures:
    """One chain's `features`, which start as those of the incomplete table."""

    def __init__(self, features: np.ndarray, columns: list[ImputedColumn]) -> None:
        self.features = features.copy()
        self._columns = columns
        self._value_bytes = [b""] * len(columns)

    def update_features(self, matrix: np.ndarray) -> list[int]:
        """Read the imputed cells of the encoded `matrix`; return the changed active columns."""
        changed_columns = []
        for k, column in enumerate(self._columns):
            values = matrix[:, column.column].take(column.rows)
            if (value_bytes := values.tobytes()) != self._value_bytes[k]:
                self._value_bytes[k] = value_bytes
                self.features[column.sorted_rows, column.dimensions] = column.encode_values(values)
                changed_columns.append(column.active_index)
        return changed_columns
