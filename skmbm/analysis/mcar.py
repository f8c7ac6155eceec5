"""Little's test that values are missing completely at random."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from skmbm.models.gaussian_fit import fit_gaussian
from skmbm.table import Schema, wrap_table
from skmbm.table.column import format_first_values
from skmbm.table.layout import Layout

_MAX_DIMENSION_COUNT = 500  # An EM iteration is cubic in this, and the test has no power left.
_MAX_PRECISION = 1e5  # Above it, the other columns determine a standardized column.


class ChiSquaredTest(NamedTuple):
    """A test whose statistic follows a chi-squared distribution.

    Attributes
    ----------
    statistic : float
    df : int
    p_value : float
    """

    statistic: float
    df: int
    p_value: float

    def __repr__(self) -> str:
        return f"chi2({self.df}) = {self.statistic:.4g}, p = {self.p_value:.3g}"


def check_mcar(
    X: Any, *, categorical_features: Any = "from_dtype", missing_values: Any = np.nan
) -> ChiSquaredTest:
    """Test whether the means of `X` are equal in all missing-value patterns (Little, 1988).

    A small p-value shows that the values are not missing completely at random. A large one does
    not show that they are, and no test can show that they are missing at random.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_columns)
        A categorical column enters as indicators of all its labels but one. Identifiers and
        constant columns are ignored.
    categorical_features : "from_dtype", "all" or array-like, default="from_dtype"
        Columns that hold labels, besides the text, categorical and boolean ones.
    missing_values : scalar, list or dict, default=np.nan
        Missing value markers, besides NaN, None, NA, NaT and null.

    Returns
    -------
    ChiSquaredTest
        It has `statistic`, `df` and `p_value`.
    """
    table = wrap_table(X)
    schema = Schema.learn(
        table, categorical_features=categorical_features, missing_values=missing_values
    )
    values, names = _expand_columns(schema, schema.encode(table))
    missing_mask = np.isnan(values)
    patterns, pattern_ids, counts = np.unique(
        missing_mask, axis=0, return_inverse=True, return_counts=True
    )
    df = int((~patterns).sum()) - len(names)
    if df < 1:
        raise ValueError(
            "check_mcar needs a column that is observed in two missing-value patterns, but X has "
            f"{len(patterns)} pattern(s) and no such column."
        )
    values = (values - np.nanmean(values, axis=0)) / np.nanstd(values, axis=0)
    gaussian = fit_gaussian(values, Layout.create_numeric(len(names)))
    if (is_collinear := gaussian.precision.diagonal() > _MAX_PRECISION).any():
        collinear = list(dict.fromkeys(names[j] for j in np.flatnonzero(is_collinear)))
        raise ValueError(
            f"Columns {format_first_values(collinear)} determine each other linearly in the rows "
            "that observe them. Drop one of them."
        )
    sums = np.zeros(patterns.shape)
    np.add.at(sums, pattern_ids, values)
    # A row completed by its conditional means has the Mahalanobis distance of its observed part.
    deviations = gaussian.complete_rows(sums / counts[:, None])[0] - gaussian.mean
    statistic = float(counts @ (deviations @ gaussian.precision * deviations).sum(axis=1))
    return ChiSquaredTest(statistic, df, float(stats.chi2.sf(statistic, df)))


def _expand_columns(schema: Schema, encoded: np.ndarray) -> tuple[np.ndarray, list[Hashable]]:
    """Return the numeric columns and indicators of the non-empty rows, and each one's name."""
    distinct = {
        j: np.unique(cells[~np.isnan(cells)])
        for j, cells in enumerate(encoded.T)
        if not schema.columns[j].is_identifier
    }
    widths = {j: len(v) - 1 if schema.n_labels[j] else 1 for j, v in distinct.items() if len(v) > 1}
    n_dimensions = sum(widths.values())
    max_dimensions = min(_MAX_DIMENSION_COUNT, len(encoded) - 2)
    if not 0 < n_dimensions <= max_dimensions:
        widest = (
            f" {schema.names[max(widths, key=widths.__getitem__)]!r} has most." if widths else ""
        )
        raise ValueError(
            f"check_mcar takes 1 to {max(max_dimensions, 1)} varying columns and labels with "
            f"{len(encoded):,} rows, but X has {n_dimensions:,}.{widest}"
        )
    blocks = []
    for j in widths:
        cells = encoded[:, [j]]
        is_categorical = schema.n_labels[j] > 0
        blocks.append(
            np.where(np.isnan(cells), np.nan, cells == distinct[j][1:]) if is_categorical else cells
        )
    values = np.hstack(blocks)
    names = [schema.names[j] for j, width in widths.items() for _ in range(width)]
    return values[~np.isnan(values).all(axis=1)], names
