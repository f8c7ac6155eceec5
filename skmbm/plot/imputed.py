"""Plots that compare a column's observed and imputed values."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from skmbm.analysis.long_format import open_imputations
from skmbm.plot._axes import (
    BLUE,
    LITERAL_TEXT_STYLE,
    PALE_BLUE,
    VERMILION,
    configure_axis,
    decode_for_plot,
    get_or_create_axes,
    set_tick_labels,
)
from skmbm.table import Column, Schema, wrap_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BAR_COUNT = 30
# Up to this many missing values, a histogram of one imputation is too noisy, so each value gets a
# strip.
_MAX_STRIP_COUNT = 12
_MAX_POINT_COUNT = 20_000
_OBSERVED_STYLE: dict[str, Any] = {
    "color": BLUE,
    "marker": "o",
    "label": "observed",
    "linewidths": 0,
}
_IMPUTED_STYLE: dict[str, Any] = {
    "color": VERMILION,
    "marker": "x",
    "label": "imputed",
    "linewidths": 1,
}


def plot_observed_and_imputed(
    X: Any,
    imputations: Any,
    column: Hashable,
    against: Hashable | None = None,
    *,
    missing_values: Any = np.nan,
    ax: Axes | None = None,
) -> Axes:
    """Compare a column's observed values with its imputed values.

    The two need not agree: they differ wherever missingness depends on other columns.
    Numbers are drawn as histograms or, with up to 12 missing values, as one strip of draws each.

    Parameters
    ----------
    X : array-like or data frame of shape (n_samples, n_features)
        The table with its missing values.
    imputations : table or list of tables
        Completed copies of X, such as `GibbsImputer.sample_imputations` gives.
    column : name or index
    against : name or index, optional
        A second column, for a scatter plot that shows draws that are implausible for their row.
        A point counts as imputed if either of its values is.
    missing_values : scalar, list or dict, default=np.nan
        Missing-value markers, besides NaN, None, NA, NaT and null.
    ax : matplotlib.axes.Axes, optional
        The target axes. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    table = wrap_table(X)
    schema = Schema.learn(table, missing_values=missing_values)
    column_indices = [
        schema.get_column_index(name) for name in (column, against) if name is not None
    ]
    columns = [schema.columns[j] for j in column_indices]
    missing_mask = schema.get_missing_mask(table)[:, column_indices].any(axis=1)
    column_description = " with ".join(repr(schema_column.name) for schema_column in columns)
    if missing_mask.all() or not missing_mask.any():
        absent_kind = "observed values" if missing_mask.all() else "missing values"
        raise ValueError(
            f"Column {column_description} has no {absent_kind}, so nothing can be compared."
        )
    if identifiers := [
        schema_column.name for schema_column in columns if schema_column.is_identifier
    ]:
        raise ValueError(f"Column {identifiers[0]!r} is an identifier, which is never imputed.")
    observed = schema.encode(table)[:, column_indices][~missing_mask]
    imputed_tables = open_imputations(table, imputations)
    imputed = np.array(
        [
            schema.encode(imputed_table)[:, column_indices][missing_mask]
            for imputed_table in imputed_tables
        ]
    )
    is_imputed = ~np.isnan(imputed).any(axis=(0, 2))  # A cell that does not apply stays missing.
    if not is_imputed.any():
        raise ValueError(
            "imputations must be copies of X in which the missing values of column "
            f"{column_description} are imputed."
        )
    imputed = imputed[:, is_imputed]
    row_indices = np.flatnonzero(missing_mask)[is_imputed]
    ax = get_or_create_axes(ax)
    if against is not None:
        _plot_pairs(ax, columns, observed, imputed.reshape(-1, 2))
    elif columns[0].labels:
        _plot_label_frequencies(ax, columns[0], observed[:, 0], imputed[..., 0])
    elif len(row_indices) <= _MAX_STRIP_COUNT:
        _plot_cell_strips(ax, columns[0], observed[:, 0], imputed[..., 0], row_indices)
    else:
        _plot_histograms(ax, columns[0], observed[:, 0], imputed[..., 0])
    for handle in ax.legend().legend_handles:
        if handle is not None:
            handle.set_alpha(max(handle.get_alpha() or 1, 0.5))
    return ax


def _plot_pairs(ax: Axes, columns: list[Column], observed: np.ndarray, imputed: np.ndarray) -> None:
    rng = np.random.default_rng(0)
    all_points = np.vstack([observed, imputed])
    for points, style in (observed, _OBSERVED_STYLE), (imputed, _IMPUTED_STYLE):
        if len(points) > _MAX_POINT_COUNT:
            style = style | {"label": f"{style['label']} ({_MAX_POINT_COUNT:,} of {len(points):,})"}
            points = rng.choice(points, _MAX_POINT_COUNT, replace=False)
        y, x = (
            _compute_coordinates(columns[j], points[:, j], all_points[:, j], rng) for j in range(2)
        )
        _draw_scatter(ax, x, y, style)
    configure_axis(ax.yaxis, columns[0])
    configure_axis(ax.xaxis, columns[1])


def _plot_cell_strips(
    ax: Axes, column: Column, observed: np.ndarray, imputed: np.ndarray, row_indices: np.ndarray
) -> None:
    rng = np.random.default_rng(0)
    strip_indices = np.tile(np.arange(1, len(row_indices) + 1), len(imputed))
    observed = np.sort(observed)[:: -(-len(observed) // _MAX_POINT_COUNT)]
    for values, strip_index, style in (
        (observed, 0, _OBSERVED_STYLE),
        (imputed.ravel(), strip_indices, _IMPUTED_STYLE),
    ):
        _draw_scatter(
            ax,
            decode_for_plot(column, values),
            strip_index + rng.uniform(-0.2, 0.2, len(values)),
            style,
        )
    set_tick_labels(ax.yaxis, ["observed", *row_indices])
    ax.set(ylim=(len(row_indices) + 0.5, -0.5), ylabel="row index of the missing value")
    configure_axis(ax.xaxis, column)


def _plot_histograms(ax: Axes, column: Column, observed: np.ndarray, imputed: np.ndarray) -> None:
    n_bins = int(np.clip(np.sqrt(2 * min(len(observed), imputed.size)), 6, _MAX_BAR_COUNT))
    edges = np.histogram_bin_edges(np.r_[observed, imputed.ravel()], n_bins)
    if column.is_integer:  # Bins that cover unequal numbers of integers would show spurious peaks.
        step = 1 if edges[-1] - edges[0] < _MAX_BAR_COUNT / 2 else np.ceil(edges[1] - edges[0])
        edges = np.arange(np.floor(edges[0]) - 0.5, edges[-1] + step, step)
    edge_positions = decode_for_plot(column, np.ceil(edges) if column.kind == "date" else edges)

    def draw_histogram(values: np.ndarray, **style: Any) -> None:
        ax.stairs(np.histogram(values, edges)[0] / values.size, edge_positions, **style)

    draw_histogram(observed, fill=True, color=PALE_BLUE, label="observed")
    for index, imputation in enumerate(imputed if len(imputed) > 1 else []):
        draw_histogram(
            imputation, color=VERMILION, alpha=0.25, label=None if index else "each imputation"
        )
    draw_histogram(imputed, color=VERMILION, linewidth=2, label="imputed")
    ax.set_ylabel("proportion")
    configure_axis(ax.xaxis, column)


def _plot_label_frequencies(
    ax: Axes, column: Column, observed: np.ndarray, imputed: np.ndarray
) -> None:
    observed_frequencies, *imputed_frequencies = (
        np.bincount(codes.astype(np.intp), minlength=len(column.labels)) / len(codes)
        for codes in (observed, *imputed)
    )
    displayed_codes = np.sort(np.argsort(-observed_frequencies, kind="stable")[:_MAX_BAR_COUNT])
    bar_positions = np.arange(len(displayed_codes))
    displayed_frequencies = np.array(imputed_frequencies)[:, displayed_codes]
    ax.bar(
        bar_positions - 0.2,
        observed_frequencies[displayed_codes],
        0.4,
        color=PALE_BLUE,
        label="observed",
    )
    ax.bar(
        bar_positions + 0.2,
        displayed_frequencies.mean(axis=0),
        0.4,
        color=VERMILION,
        label="imputed",
    )
    if len(displayed_frequencies) > 1 and imputed.shape[1] > _MAX_STRIP_COUNT:
        marker_positions = np.tile(bar_positions + 0.2, len(displayed_frequencies))
        ax.plot(
            marker_positions,
            displayed_frequencies.ravel(),
            "k.",
            alpha=0.4,
            label="each imputation",
        )
    set_tick_labels(
        ax.xaxis,
        [column.labels[code] for code in displayed_codes],
        rotation=90 * (len(displayed_codes) > 6),
    )
    truncation_suffix = (
        f" (the most frequent {len(displayed_codes)} of {len(observed_frequencies):,})"
        * (len(displayed_codes) < len(observed_frequencies))
    )
    ax.set_xlabel(f"{column.name}{truncation_suffix}", **LITERAL_TEXT_STYLE)
    ax.set_ylabel("proportion")


def _draw_scatter(ax: Axes, x: np.ndarray, y: np.ndarray, style: dict[str, Any]) -> None:
    opacity = float(np.clip(10 / np.sqrt(len(x)), 0.1, 0.7))
    z_order = 1 + opacity  # The sparser point set is drawn on top.
    ax.scatter(x, y, s=16, alpha=opacity, zorder=z_order, rasterized=len(x) > 2000, **style)


def _compute_coordinates(
    column: Column, values: np.ndarray, all_values: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return plot coordinates of `values`, with jitter for labels and small integer ranges."""
    if column.labels or (column.is_integer and np.ptp(all_values) < _MAX_BAR_COUNT):
        values = values + rng.uniform(-0.25, 0.25, len(values))
    return decode_for_plot(column, values)
