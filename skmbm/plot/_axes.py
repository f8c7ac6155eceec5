"""Axes helpers and styles common to all plots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

    from skmbm.table import Column

# For user-supplied text.
LITERAL_TEXT_STYLE: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_NAMED_ITEM_COUNT = 300  # Nodes or profile points in one plot; more would be unreadable.
_MAX_TICK_COUNT = 100

# The Okabe-Ito palette, which is colour-blind safe.
BLUE = "#0072b2"
VERMILION = "#d55e00"
PALETTE = BLUE, VERMILION, "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#000000"
PALE_BLUE = "#c9d9e9"  # For areas behind marks or text.
_MARKERS = "os^Dv"
_LINE_STYLES = "-", "--", ":"


def get_or_create_axes(ax: Axes | None, figure_size: tuple[float, float] | None = None) -> Axes:
    """Return `ax`, or the axes of a new figure."""
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=figure_size, layout="constrained")[1] if ax is None else ax


def choose_figure_size(n_ticks: int, margin: float) -> tuple[float, float]:
    """Return a size in inches for `n_ticks` names on the x axis, plus a horizontal `margin`."""
    return min(max(0.3 * n_ticks, 5) + margin, 20), 4.8


def add_top_legend(ax: Axes, n_columns: int) -> None:
    """Draw the legend of `ax` above it, in `n_columns` columns."""
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=n_columns, frameon=False)


def get_series_style(index: int) -> dict[str, Any]:
    """Return the colour, marker and line style of series `index`."""
    return {
        "color": PALETTE[index % len(PALETTE)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _LINE_STYLES[index // len(PALETTE) % len(_LINE_STYLES)],
    }


def set_tick_labels(axis: Axis, names: Sequence[Any], **style: Any) -> None:
    """Label the ticks 0, 1, ... with `names`, thinned to at most `_MAX_TICK_COUNT`."""
    step = -(-len(names) // _MAX_TICK_COUNT)
    axis.set_ticks(
        range(0, len(names), step), [str(n) for n in names[::step]], **LITERAL_TEXT_STYLE, **style
    )


def set_slanted_tick_labels(ax: Axes, names: Sequence[Any]) -> None:
    """Label the x ticks of `ax` with `names`, at 45 degrees."""
    set_tick_labels(ax.xaxis, names, rotation=45, ha="right", rotation_mode="anchor")


def set_integer_ticks(axis: Axis) -> None:
    """Restrict the major ticks of `axis` to integers."""
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def decode_for_plot(column: Column, values: np.ndarray) -> np.ndarray:
    """Return the encoded `values` of `column` for Matplotlib, with dates decoded."""
    return column.decode(values) if column.kind in ("date", "datetime") else values


def configure_axis(axis: Axis, column: Column) -> None:
    """Label `axis` with the name of `column`, and set ticks for its type."""
    axis.set_label_text(
        f"{column.name}{' (seconds)' * (column.kind == 'duration')}", **LITERAL_TEXT_STYLE
    )
    if column.labels:
        set_tick_labels(axis, column.labels)
    elif column.kind == "number" and column.is_integer:
        set_integer_ticks(axis)
    if axis is axis.axes.xaxis and (column.kind in ("date", "datetime") or len(column.labels) > 6):
        axis.set_tick_params(labelrotation=90 if column.labels else 30)
