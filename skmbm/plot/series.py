"""Plot of one group's time series with its imputed values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from skmbm.plot._axes import (
    BLUE,
    LITERAL_TEXT_STYLE,
    VERMILION,
    configure_axis,
    decode_for_plot,
    get_or_create_axes,
)
from skmbm.table import Schema, wrap_table
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.column_data import to_builtin_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from skmbm.estimators.imputer import GibbsImputer

_MAX_LARGE_MARKER_ROW_COUNT = 150  # A longer series is drawn with smaller markers.


def plot_series(
    imputer: GibbsImputer,
    X: Any,
    column: Hashable,
    group: Hashable | None = None,
    *,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Draw `column` against time in one group, with imputed values and their intervals.

    Parameters
    ----------
    imputer : GibbsImputer
        Fitted with `time`.
    X : array-like or data frame of shape (n_samples, n_features)
        The incomplete table. All of it is imputed, so pass only the group's rows if it is large.
    column : name or index
    group : scalar, optional
        A value of the `groups` column. It is needed if X holds several groups.
    level : float, default=0.9
        The probability inside each interval.
    ax : matplotlib.axes.Axes, optional
        The target axes. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_is_fitted(imputer)
    if imputer.time is None:
        raise ValueError("plot_series needs an imputer that was fitted with time=.")
    schema = imputer.schema_
    table = wrap_table(X)
    j = schema.get_column_index(column)
    time_index = schema.get_column_index(imputer.time)
    if schema.columns[j].labels or schema.columns[j].is_empty:
        raise ValueError(f"Column {schema.names[j]!r} must hold numbers or dates to be drawn.")
    group_mask, title = _select_group(schema, table, imputer.model_._primary_columns, group)
    times, values = schema.encode(table)[:, [time_index, j]].T
    row_indices = np.flatnonzero(group_mask & ~np.isnan(times))
    row_indices = row_indices[times[row_indices].argsort(kind="stable")]
    output_index = j - int(np.count_nonzero(imputer.dropped_features_ < j))
    imputed = schema.columns[j].encode(
        wrap_table(imputer.transform(X)).get_column_data(output_index)
    )[row_indices]
    lower, upper = (
        schema.encode(bound)[row_indices, j] for bound in imputer.transform_interval(X, level)
    )

    ax = get_or_create_axes(ax, (7.2, 3.6))
    missing_mask = np.isnan(values[row_indices])
    x = decode_for_plot(schema.columns[time_index], times[row_indices])
    y, lower, upper = (
        decode_for_plot(schema.columns[j], encoded) for encoded in (imputed, lower, upper)
    )
    marker_size = 5 if len(row_indices) <= _MAX_LARGE_MARKER_ROW_COUNT else 2
    ax.plot(x, y, color="0.75", linewidth=1, zorder=1)
    ax.plot(
        x[~missing_mask],
        y[~missing_mask],
        "o",
        color=BLUE,
        markersize=marker_size,
        label="observed",
    )
    ax.plot(
        x[missing_mask],
        y[missing_mask],
        "x",
        color=VERMILION,
        markersize=marker_size + 1,
        label="filled",
    )
    interval_label = f"{100 * level:g}% interval"
    ax.vlines(
        x[missing_mask],
        lower[missing_mask],
        upper[missing_mask],
        VERMILION,
        alpha=0.35,
        label=interval_label,
    )
    configure_axis(ax.xaxis, schema.columns[time_index])
    configure_axis(ax.yaxis, schema.columns[j])
    if n_missing_times := np.count_nonzero(group_mask) - len(row_indices):
        title += f" ({n_missing_times:,} of unknown time left out)"
    ax.set_title(title, loc="left", **LITERAL_TEXT_STYLE)
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
    return ax


def _select_group(
    schema: Schema, table: TableAdapter, columns: Sequence[int], group: Hashable | None
) -> tuple[np.ndarray, str]:
    """Return the mask of the rows of `group`, which `columns` identify, and a plot title."""
    if not columns:
        if group is not None:
            raise ValueError("The imputer was fitted without groups=, so group must be None.")
        return np.ones(table.shape[0], bool), ""
    if len(columns) > 1:
        if not isinstance(group, tuple) or len(group) != len(columns):
            names = tuple(schema.names[j] for j in columns)
            raise ValueError(f"group must be a tuple of values of {names}, but it is {group!r}.")
        masks, titles = zip(
            *(_select_group(schema, table, [j], v) for j, v in zip(columns, group, strict=True)),
            strict=True,
        )
        return np.logical_and.reduce(masks), ", ".join(titles)
    group_column = schema.columns[j := columns[0]]
    cells = table.get_column_data(j).mask_markers(group_column.missing_markers).to_codes()
    labels = list(cells.labels)
    group_label = labels[0] if group is None and len(labels) == 1 else to_builtin_value(group)
    if group_label not in labels:
        raise ValueError(
            f"group must be one of the {len(labels):,} values in column {group_column.name!r}, "
            f"such as {', '.join(map(repr, labels[:3]))}, but it is {group!r}."
        )
    return cells.values == labels.index(group_label), f"{group_column.name} {group_label}"
