"""The support of each column, onto which samples are projected."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skmbm.table import Column
from skmbm.table.profile import ColumnProfile
from skmbm.table.standardization import TableScaler

_MAX_GRID_VALUE_COUNT = 512


class Support(NamedTuple):
    """The support of each numeric column, estimated from training data, in encoded units."""

    bounds: np.ndarray  # (2, columns); lower and upper bounds
    is_integer: np.ndarray  # (columns,)
    boundary_atoms: np.ndarray  # (2, columns); the minimum and maximum if frequent, else infinite
    grid_values: dict[int, np.ndarray]  # sorted values of each column that has frequent values

    @classmethod
    def fit(
        cls, X: np.ndarray, columns: Sequence[Column], scaling: TableScaler, bounds: np.ndarray
    ) -> Support:
        """Estimate the support from the training rows `X`."""
        boundary_atoms = np.tile([[-np.inf], [np.inf]], len(columns))
        grid_values = {}
        for column_index in np.flatnonzero(
            scaling.nonconstant_mask & scaling.layout.numeric_mask
        ).tolist():
            column_values = X[:, column_index]
            column_values = column_values[
                (column_values >= scaling.data_min[column_index])
                & (column_values <= scaling.data_max[column_index])
            ]
            profile = ColumnProfile.from_cells(column_values)
            unique_values = profile.values
            keep_mask = profile.is_point_mass.copy()
            if len(unique_values) == 2 and keep_mask.any():  # A binary column, however imbalanced.
                keep_mask[:] = True
            if keep_mask.any():
                boundary_atoms[:, column_index] = np.where(
                    keep_mask[[0, -1]], unique_values[[0, -1]], boundary_atoms[:, column_index]
                )
                keep_mask[:: len(unique_values) // _MAX_GRID_VALUE_COUNT + 1] = keep_mask[-1] = True
                grid_values[column_index] = unique_values[keep_mask]
        return cls(
            bounds, np.array([column.is_integer for column in columns]), boundary_atoms, grid_values
        )

    def project_samples(self, X: np.ndarray) -> np.ndarray:
        """Return the samples `X` projected onto the support of each column."""
        X = np.clip(X, *self.boundary_atoms)
        for column_index, grid_values in self.grid_values.items():
            column_values = X[:, column_index]
            nearest = grid_values[
                ((grid_values[1:] + grid_values[:-1]) / 2).searchsorted(column_values)
            ]
            X[:, column_index] = np.where(
                (grid_values[0] <= column_values) & (column_values <= grid_values[-1]),
                nearest,
                column_values,
            )
        np.rint(X, out=X, where=self.is_integer)
        lower, upper = self.bounds
        has_integer_bounds = self.is_integer & (np.ceil(lower) <= upper)
        return np.clip(
            X,
            np.where(has_integer_bounds, np.ceil(lower), lower),
            np.where(has_integer_bounds, np.floor(upper), upper),
        )
