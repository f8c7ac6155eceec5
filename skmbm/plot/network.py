"""Graph plots: a layered layout for DAGs, and a distance-based layout otherwise."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.optimize import isotonic_regression

from skmbm.plot._axes import (
    BLUE,
    LITERAL_TEXT_STYLE,
    MAX_NAMED_ITEM_COUNT,
    PALE_BLUE,
    add_top_legend,
    get_or_create_axes,
    set_tick_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from skmbm.network.strength import EdgeStrength

_LAYOUT_ITERATION_COUNT = 24
_CHARACTERS_PER_INCH = 12

NodePositions = dict[Hashable, tuple[float, float]]
EdgeRoutes = dict[tuple[Hashable, Hashable], list[Hashable]]


def plot_graph(model: Any, *, highlight: Iterable[Hashable] = (), ax: Axes | None = None) -> Axes:
    """Draw a model's graph.

    A directed acyclic graph is drawn in layers, with every arrow pointing down. A node whose
    attribute "hidden" is true gets a dashed outline, and an edge's "weight" sets its thickness.

    Parameters
    ----------
    model : fitted estimator or other object with ``to_networkx``, or networkx graph
    highlight : iterable of node names, default=()
        Nodes to colour, such as one node's Markov blanket.
    ax : matplotlib.axes.Axes, optional
        The target axes. The default is a new figure of a size that suits the graph.

    Returns
    -------
    matplotlib.axes.Axes
    """
    import networkx as nx

    graph = model if isinstance(model, nx.Graph) else model.to_networkx()
    if not 0 < len(graph) <= MAX_NAMED_ITEM_COUNT:
        raise ValueError(
            f"The graph has {len(graph):,} nodes, and a plot takes 1 to {MAX_NAMED_ITEM_COUNT}. "
            "Pass a part of it, such as model.to_networkx().subgraph(names)."
        )
    highlighted_nodes = set([highlight] if isinstance(highlight, str) else highlight)
    if unknown_nodes := highlighted_nodes - set(graph):
        raise ValueError(
            f"highlight names {unknown_nodes.pop()!r}, which is not a node of the graph."
        )
    positions, routes = (
        _compute_layered_layout(graph)
        if nx.is_directed_acyclic_graph(graph)
        else _compute_distance_layout(graph)
    )
    points = np.array(list(positions.values()))
    margin = np.array([max(_estimate_label_width(node) for node in graph) / 2, 0.3])
    lower = points.min(axis=0) - margin
    upper = points.max(axis=0) + margin
    width, height = np.clip(upper - lower, 2, 40)
    ax = get_or_create_axes(ax, (width, height))
    ax.set(xlim=(lower[0], upper[0]), ylim=(lower[1], upper[1]))
    ax.set_axis_off()
    _draw_graph(ax, graph, positions, routes, highlighted_nodes)
    return ax


def plot_edge_strength(
    strength: EdgeStrength, *, threshold: float = 0.1, ax: Axes | None = None
) -> Axes:
    """Draw a bar for each link: the fraction of resamples that contain it, split by its direction.

    For the graph of the strong links, pass the same object to `plot_graph`.

    Parameters
    ----------
    strength : EdgeStrength
        From `BayesianNetwork.edge_strength`.
    threshold : float, default=0.1
        Weaker links are omitted.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    edges = strength.edges(threshold)
    ax = get_or_create_axes(ax, (6.4, min(1.4 + 0.22 * len(edges), 24)))
    strengths = np.array([strength.strength[edge] for edge in edges])
    forward_strengths = strengths * [strength.direction[edge] for edge in edges]
    positions = np.arange(len(edges))
    ax.barh(positions, forward_strengths, color=BLUE, label="as named")
    hatch_style: dict[str, Any] = {
        "color": PALE_BLUE,
        "edgecolor": BLUE,
        "hatch": "///",
        "linewidth": 0,
    }
    ax.barh(
        positions,
        strengths - forward_strengths,
        left=forward_strengths,
        label="reversed",
        **hatch_style,
    )
    ax.set(xlim=(0, 1), ylim=(max(len(edges), 1) - 0.4, -0.6), yticks=[], ylabel="edge")
    ax.set_xlabel(f"fraction of {strength.n_resamples:,} resamples")
    if edges:
        set_tick_labels(ax.yaxis, [f"{parent} → {child}" for parent, child in edges])
        add_top_legend(ax, 2)
    return ax


def _draw_graph(
    ax: Axes,
    graph: Any,
    positions: NodePositions,
    routes: EdgeRoutes,
    highlighted_nodes: set[Hashable],
) -> None:
    from matplotlib.patches import FancyArrowPatch

    boxes = {}
    for node, is_hidden in graph.nodes(data="hidden"):
        face_color = "white" if is_hidden else PALE_BLUE
        box = {
            "boxstyle": "round,pad=0.35",
            "facecolor": "#ffd9a0" if node in highlighted_nodes else face_color,
            "edgecolor": "0.3",
            "linestyle": "--" if is_hidden else "-",
        }
        style: dict[str, Any] = {"ha": "center", "va": "center", "size": 9} | LITERAL_TEXT_STYLE
        text = ax.text(*positions[node], str(node), bbox=box, zorder=2, **style)
        boxes[node] = text.get_bbox_patch()
    max_weight = max(
        (abs(weight) for *_, weight in graph.edges(data="weight", default=0)), default=0
    )
    for edge, route in routes.items():
        weight = graph.edges[edge].get("weight")
        width = 0.4 + 2.6 * abs(weight) / max_weight if max_weight and weight is not None else 1.0
        style = {"color": "0.35", "linewidth": width}
        if not graph.is_directed():
            ax.plot(*zip(*map(positions.get, route), strict=True), zorder=1, **style)
            continue
        for start, end in pairwise(route):
            # Draw after the boxes, whose size is computed only at draw time.
            style |= {"patchA": boxes.get(start), "patchB": boxes.get(end), "zorder": 3}
            style |= {"shrinkA": 0, "shrinkB": 0, "mutation_scale": 11}
            arrow_style = "-|>" if end in boxes else "-"
            ax.add_artist(
                FancyArrowPatch(positions[start], positions[end], arrowstyle=arrow_style, **style)
            )


def _estimate_label_width(node: Hashable) -> float:
    """Return the width in inches of the label of `node`, including its padding."""
    return len(str(node)) / _CHARACTERS_PER_INCH + 0.35


def _compute_distance_layout(graph: Any) -> tuple[NodePositions, EdgeRoutes]:
    """Return positions in inches whose distances follow the path lengths in `graph`."""
    import networkx as nx

    path_lengths = dict(nx.shortest_path_length(graph.to_undirected()))
    # Between connected components.
    component_distance = 1 + max(
        max(lengths_from_node.values()) for lengths_from_node in path_lengths.values()
    )
    target_distances = {
        a: {b: path_lengths[a].get(b, component_distance) for b in graph} for a in graph
    }
    initial_positions = nx.kamada_kawai_layout(
        graph, dist=target_distances, scale=0.8 * np.sqrt(len(graph))
    )
    x_scale = max(1.0, np.mean([_estimate_label_width(node) for node in graph]) * 1.2)
    points = np.array([initial_positions[node] for node in graph]) * [x_scale, 0.8]
    sizes = np.array([[_estimate_label_width(node), 0.45] for node in graph])
    for _ in range(_LAYOUT_ITERATION_COUNT):  # Apply a repulsive force between overlapping labels.
        offsets = points[:, None] - points
        lengths = np.linalg.norm(offsets / (sizes[:, None] + sizes) * 2, axis=2, keepdims=True)
        points += (offsets * np.maximum(1 / np.maximum(lengths, 0.1) - 1, 0)).sum(axis=1) / 3
    positions = {node: (x, y) for node, (x, y) in zip(graph, points, strict=True)}
    return positions, {edge: list(edge) for edge in graph.edges}


def _compute_layered_layout(graph: Any) -> tuple[NodePositions, EdgeRoutes]:
    """Return layered positions in inches; an edge has a dummy node in each crossed layer."""
    import networkx as nx

    depths = {n: d for d, nodes in enumerate(nx.topological_generations(graph)) for n in nodes}
    for node in reversed(list(depths)):
        if graph.out_degree(node) > graph.in_degree(node):  # Moving it down shortens the edges.
            depths[node] = min(depths[child] for child in graph.succ[node]) - 1
    widths = {node: _estimate_label_width(node) for node in graph}
    routes: EdgeRoutes = {}
    routing_graph = nx.empty_graph(graph.nodes)
    for parent, child in graph.edges:
        dummy_nodes: dict[Hashable, int] = {
            object(): d for d in range(depths[parent] + 1, depths[child])
        }
        depths |= dummy_nodes
        widths |= dict.fromkeys(dummy_nodes, 0.15)
        routes[parent, child] = [parent, *dummy_nodes, child]
        nx.add_path(routing_graph, routes[parent, child])
    x = {node: 0.01 * rank for rank, node in enumerate(nx.dfs_preorder_nodes(routing_graph))}
    layers = [[node for node in x if depths[node] == d] for d in sorted(set(depths.values()))]
    for iteration in range(_LAYOUT_ITERATION_COUNT):
        step = (-1) ** iteration
        for layer in layers[::step]:
            barycenters = {}
            for node in layer:
                # One-sided sweeps reduce crossings; the final two-sided sweeps straighten edges.
                previous_layer_neighbours = [
                    n for n in routing_graph[node] if depths[n] + step == depths[node]
                ]
                reference_nodes = (
                    previous_layer_neighbours
                    if iteration < _LAYOUT_ITERATION_COUNT - 6
                    else list(routing_graph[node])
                )
                barycenters[node] = np.mean([x[other] for other in reference_nodes or [node]])
            layer.sort(key=barycenters.__getitem__)
            layer_widths = np.array([widths[node] for node in layer])
            packed_positions = layer_widths.cumsum() - layer_widths / 2
            shifts = isotonic_regression([barycenters[node] for node in layer] - packed_positions).x
            x.update(zip(layer, packed_positions + shifts, strict=True))
    return {node: (x[node], -0.7 * depths[node]) for node in x}, routes
