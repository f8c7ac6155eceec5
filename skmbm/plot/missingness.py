"""Plot of a table's missing-value patterns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from skmbm.analysis.missingness_patterns import MissingPatterns
from skmbm.plot._axes import (
    PALE_BLUE,
    VERMILION,
    choose_figure_size,
    get_or_create_axes,
    set_integer_ticks,
    set_slanted_tick_labels,
    set_tick_labels,
)
from skmbm.table import wrap_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BAND_COUNT = 1000


def plot_missingness(X: Any, *, missing_values: Any = np.nan, ax: Axes | None = None) -> Axes:
    """Draw the missing mask of `X`, with rows grouped by pattern, the most frequent first.

    Parameters
    ----------
    X : array-like or data frame of shape (n_samples, n_features)
    missing_values : scalar, list or dict, default=np.nan
        Missing-value markers, besides NaN, None, NA, NaT and null.
    ax : matplotlib.axes.Axes, optional
        The target axes. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    from matplotlib.colors import LinearSegmentedColormap

    table = wrap_table(X)
    missing_mask = np.repeat(*MissingPatterns.from_table(table, missing_values), axis=0)
    n_rows, n_columns = missing_mask.shape
    # With many rows, each band shows the missing fraction of its rows.
    bands = [
        band.mean(axis=0) for band in np.array_split(missing_mask, min(n_rows, _MAX_BAND_COUNT))
    ]
    ax = get_or_create_axes(ax, choose_figure_size(n_columns, margin=1.5))
    colormap = LinearSegmentedColormap.from_list("missingness", [PALE_BLUE, VERMILION])
    extent = -0.5, n_columns - 0.5, n_rows, 0
    ax.imshow(
        bands, colormap, vmin=0, vmax=1, aspect="auto", interpolation="nearest", extent=extent
    )
    ax.vlines(np.arange(1, n_columns) - 0.5, 0, n_rows, "white", linewidth=min(1, 40 / n_columns))
    names = [
        f"{name} ({n_missing:,})"
        for name, n_missing in zip(table.names, missing_mask.sum(axis=0), strict=True)
    ]
    if n_columns <= 20:
        set_slanted_tick_labels(ax, names)
    else:
        set_tick_labels(ax.xaxis, names, rotation=90, size="x-small")
    set_integer_ticks(ax.yaxis)
    n_complete_rows = np.sum(~missing_mask.any(axis=1))
    ax.set_title(
        f"{missing_mask.mean():.1%} of cells missing (dark); {n_complete_rows:,} complete rows"
    )
    ax.set(xlabel="column (number missing)", ylabel="rows, grouped by pattern")
    return ax
