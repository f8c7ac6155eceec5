"""Plots of conditional densities and Gibbs chain traces."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from skmbm.diagnostics.diagnosis import Diagnosis
from skmbm.diagnostics.redraws import Redraws
from skmbm.distributions import NumericDistribution, check_level
from skmbm.plot._axes import (
    LITERAL_TEXT_STYLE,
    PALETTE,
    get_or_create_axes,
    set_integer_ticks,
    set_tick_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PLOTTED_ROW_COUNT = 5000
_GRID_POINT_COUNT = 200


def plot_conditional_density(
    x: ArrayLike,
    distribution: NumericDistribution,
    *,
    levels: Sequence[float] = (0.5, 0.9),
    xlabel: str | None = None,
    ylabel: str = "value",
    ax: Axes | None = None,
) -> Axes:
    """Draw distributions along one input: their density, their median and quantile bands.

    Parameters
    ----------
    x : array-like of shape (n_rows,)
        The input that varies between the rows, such as a grid of 100 values.
    distribution : NumericDistribution
        The result of `query` or `predict_distribution` for those rows.
    levels : sequence of float, default=(0.5, 0.9)
        The probability inside each band.
    xlabel : str, optional
        The name of the input. The default is that of `x`, if it is a named series.
    ylabel : str, default="value"
        The name of the column that the distributions describe.
    ax : matplotlib.axes.Axes, optional
        The target axes. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not isinstance(distribution, NumericDistribution):
        raise ValueError(f"distribution must be a NumericDistribution, got {distribution!r}.")
    xlabel = xlabel or str(getattr(x, "name", None) or "input")
    x = np.ravel(x)
    band_levels = check_level(levels).ravel()
    if len(x) != len(distribution) or not 2 <= len(x) <= MAX_PLOTTED_ROW_COUNT:
        raise ValueError(
            f"x needs one value for each row of the distribution, 2 to {MAX_PLOTTED_ROW_COUNT:,} "
            f"in all, but it has {len(x):,} for {len(distribution):,} rows."
        )
    if x.dtype.kind not in "iufM" or np.isnan(x).any():
        raise ValueError("x must hold numbers or dates, with none missing.")
    order = np.argsort(x, kind="stable")
    probabilities = np.r_[0.005, 0.995, 0.5, (1 - band_levels) / 2, (1 + band_levels) / 2]
    quantiles = distribution.ppf(probabilities[:, None])
    lower_tail, upper_tail, median, *band_bounds = quantiles[:, order]
    grid = np.linspace(lower_tail.min(), upper_tail.max(), _GRID_POINT_COUNT)
    densities = distribution.pdf(grid[:, None])[:, order]
    x = x[order]
    ax = get_or_create_axes(ax)
    # Normalise each row separately, or one sharp peak would dominate the colour scale.
    relative_densities = densities / np.maximum(densities.max(axis=0), 1e-300)
    ax.pcolormesh(x, grid, relative_densities, cmap="Blues", vmin=0, vmax=1.4, rasterized=True)
    ax.plot(x, median, color="black", label="median")
    for index, level in enumerate(band_levels):
        style: dict[str, Any] = {"color": "black", "linewidth": 0.9}
        style["linestyle"] = ("--", ":", "-.")[index % 3]
        ax.plot(x, band_bounds[index], label=f"{100 * level:g}% band", **style)
        ax.plot(x, band_bounds[len(band_levels) + index], **style)
    ax.set_xlabel(xlabel, **LITERAL_TEXT_STYLE)
    ax.set_ylabel(ylabel, **LITERAL_TEXT_STYLE)
    ax.legend()
    return ax


def plot_traces(
    diagnosis: Diagnosis | Redraws, column: Hashable, *, ax: Axes | None = None
) -> Axes:
    """Draw one line for each Gibbs chain of one cell. Chains that mix well overlap.

    Parameters
    ----------
    diagnosis : Diagnosis
        The result of `MarkovBlanketModel.diagnose`, or its `imputations`.
    column : name
    ax : matplotlib.axes.Axes, optional
        The target axes. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if column not in diagnosis.traces:
        sampled_columns = ", ".join(map(repr, diagnosis.traces)) or "none"
        raise ValueError(
            f"No chain sampled a column {column!r}. The sampled ones are: {sampled_columns}."
        )
    values = diagnosis.traces[column]
    ax = get_or_create_axes(ax)
    if values.dtype.kind != "f":
        labels, codes = np.unique(values.astype(str), return_inverse=True)
        # Offset the chains, which would otherwise overlap at the same label.
        values = codes.reshape(values.shape) + np.linspace(-0.1, 0.1, len(values))[:, None]
        set_tick_labels(ax.yaxis, labels.tolist())
    elif np.all(values == np.rint(values)):
        set_integer_ticks(ax.yaxis)
    for chain, color in zip(values, cycle(PALETTE)):
        ax.plot(np.arange(1, len(chain) + 1), chain, color=color, linewidth=0.9)
    set_integer_ticks(ax.xaxis)
    j = diagnosis.columns.index(column)
    r_hat = diagnosis.r_hat[j]
    eigenvalue = diagnosis.second_eigenvalue[j]
    ax.set(xlabel="sweep", title=f"R-hat {r_hat:.2f}, second eigenvalue {eigenvalue:.3f}")
    ax.set_ylabel(str(column), **LITERAL_TEXT_STYLE)
    return ax
