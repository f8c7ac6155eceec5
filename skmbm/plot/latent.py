"""Plots of latent class scores and profiles."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

from skmbm.evidence import EVIDENCE_METHODS
from skmbm.plot._axes import (
    MAX_NAMED_ITEM_COUNT,
    add_top_legend,
    choose_figure_size,
    get_or_create_axes,
    get_series_style,
    set_integer_ticks,
    set_slanted_tick_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from skmbm.estimators.latent_class import LatentClassModel
    from skmbm.latent.standard_errors import StandardErrors

_Z_SCORE_95 = 1.96


def plot_class_scores(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw each score against the number of classes.

    Parameters
    ----------
    model : LatentClassModel or mapping
        A fitted model, whose choice is marked. Or a table like its ``scores_``: "n_classes", a
        column for any method of ``log_evidence``, and optionally the "std_error" of "mcmc", which
        is drawn as bars of twice its size.
    ax : matplotlib.axes.Axes, optional
        The target axes. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    is_estimator = hasattr(model, "fit")
    if is_estimator:
        check_is_fitted(model)
    scores: Mapping[str, Any] = model.scores_ if is_estimator else model
    ax = get_or_create_axes(ax)
    class_counts = scores["n_classes"]
    for index, method in enumerate(EVIDENCE_METHODS):
        if method not in scores:
            continue
        if method == "mcmc":
            errors = 2 * np.asarray(scores["std_error"]) if "std_error" in scores else None
            ax.errorbar(
                class_counts, scores[method], errors, color="black", linewidth=2, label=method
            )
        else:
            style = get_series_style(index)
            style["linestyle"] = "--" if method.endswith("-ml") else "-"
            ax.plot(class_counts, scores[method], markersize=4, label=method, **style)
    if is_estimator:
        ax.axvline(model.n_classes_, color="grey", linestyle=":", label="chosen")
    set_integer_ticks(ax.xaxis)
    ax.set(xlabel="number of classes", ylabel="log marginal likelihood")
    ax.legend()
    return ax


def plot_class_profiles(
    model: LatentClassModel,
    columns: Sequence[Hashable] | None = None,
    *,
    errors: StandardErrors | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one line for each class, through its probabilities of labels and its means.

    A column with two labels shows only the second. Means are drawn in standard deviations from
    the overall mean; beside labels they come last, and have the axis on the right.

    Parameters
    ----------
    model : fitted LatentClassModel
    columns : sequence of names or indices, optional
        The columns to draw. The default is all that the model uses.
    errors : StandardErrors, optional
        The result of ``model.standard_errors``, to be drawn as 95% intervals.
    ax : matplotlib.axes.Axes, optional
        The target axes. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_is_fitted(model)
    schema = model.schema_
    selected_columns = (
        schema.names if columns is None else [columns] if isinstance(columns, str) else columns
    )
    names = [schema.names[schema.get_column_index(column)] for column in selected_columns]
    points_by_axis = {
        "probability": _build_label_points(model, names, errors),
        "mean, in standard deviations": _build_mean_points(model, names, errors),
    }
    ticks = [point.name for points in points_by_axis.values() for point in points]
    if not 0 < len(ticks) <= MAX_NAMED_ITEM_COUNT:
        raise ValueError(
            f"The columns have {len(ticks):,} labels and means to draw, and a plot takes 1 to "
            f"{MAX_NAMED_ITEM_COUNT}. Choose others with `columns`."
        )
    ax = get_or_create_axes(ax, choose_figure_size(len(ticks), margin=3))
    start_index = 0
    for title, points in points_by_axis.items():
        if points:
            target_axes = ax.twinx() if start_index else ax
            _draw_profiles(
                target_axes, start_index, points, model.weights_, draw_error_bars=errors is not None
            )
            target_axes.set_ylabel(title)
            start_index += len(points)
    if points_by_axis["probability"]:
        ax.set_ylim(-0.03, 1.03)
    if all(points_by_axis.values()):
        ax.axvline(len(points_by_axis["probability"]) - 0.5, color="grey", linewidth=0.8)
    set_slanted_tick_labels(ax, ticks)
    ax.set(xlabel="column", xlim=(-0.5, len(ticks) - 0.5))
    add_top_legend(ax, min(model.n_classes_, 4))
    return ax


class _ProfilePoint(NamedTuple):
    """One x-axis position, with each class's value and standard error."""

    name: str
    values: np.ndarray
    errors: np.ndarray


def _build_label_points(
    model: LatentClassModel, names: list[Hashable], errors: StandardErrors | None
) -> list[_ProfilePoint]:
    points = []
    for name in filter(model.profiles_.__contains__, names):
        labels = model.labels_by_column_[name]
        profile = model.profiles_[name]
        std_errors = np.zeros_like(profile) if errors is None else errors.profiles[name]
        for j in range(len(labels) <= 2, len(labels)):
            points.append(_ProfilePoint(f"{name}: {labels[j]}", profile[:, j], std_errors[:, j]))
    return points


def _build_mean_points(
    model: LatentClassModel, names: list[Hashable], errors: StandardErrors | None
) -> list[_ProfilePoint]:
    points = []
    for name in filter(model.means_.__contains__, names):
        offsets = model.means_[name] - model.weights_ @ model.means_[name]
        overall_std = np.sqrt(model.weights_ @ (offsets**2 + model.std_devs_[name] ** 2))
        std_errors = np.zeros_like(offsets) if errors is None else errors.means[name]
        points.append(_ProfilePoint(str(name), offsets / overall_std, std_errors / overall_std))
    return points


def _draw_profiles(
    ax: Axes,
    start_index: int,
    points: list[_ProfilePoint],
    weights: np.ndarray,
    draw_error_bars: bool,
) -> None:
    for k, weight in enumerate(weights):
        # Offset the error bars, which would otherwise overlap.
        x = (
            start_index
            + np.arange(len(points))
            + draw_error_bars * 0.3 * ((k + 0.5) / len(weights) - 0.5)
        )
        values = [point.values[k] for point in points]
        style = get_series_style(k)
        ax.plot(x, values, label=f"class {k} ({weight:.1%})", **style)
        if draw_error_bars:
            margins = [_Z_SCORE_95 * point.errors[k] for point in points]
            ax.errorbar(x, values, margins, fmt="none", color=style["color"], linewidth=1)
