"""Conversion of table networks to and from pgmpy, which handles BIF and other file formats."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from skmbm.evidence import FlatGraph
from skmbm.network.tables.network import TableNetwork
from skmbm.table import Schema, wrap_table

if TYPE_CHECKING:
    from pgmpy.models import DiscreteBayesianNetwork


def to_pgmpy(
    network: TableNetwork, names: Sequence[Hashable], labels: Sequence[list[Any]]
) -> DiscreteBayesianNetwork:
    """Return a ``DiscreteBayesianNetwork`` whose latent variables are the hidden nodes."""
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork

    model = DiscreteBayesianNetwork()
    model.add_nodes_from(names)
    model.latents = {names[node] for node in network.layout.hidden}
    for node, table in enumerate(network.tables):
        node_parents = network.layout.parents[node]
        model.add_edges_from([(names[parent], names[node]) for parent in node_parents])
        cpd = TabularCPD(
            names[node],
            table.shape[-1],
            table.reshape(-1, table.shape[-1]).T.copy(),
            evidence=[names[parent] for parent in node_parents],
            evidence_card=list(table.shape[:-1]),
            state_names={names[member]: labels[member] for member in (node, *node_parents)},
        )
        model.add_cpds(cpd)
    return model


def read_states(
    model: DiscreteBayesianNetwork, hidden: Collection[Hashable], missing_values: Any
) -> tuple[Schema, dict[Hashable, list[Any]]]:
    """Return a schema of the observed variables, and the states of the latent and `hidden` ones."""
    import pandas as pd
    from pgmpy.models import DiscreteBayesianNetwork

    if not isinstance(model, DiscreteBayesianNetwork):
        raise TypeError(
            f"from_pgmpy takes a pgmpy DiscreteBayesianNetwork, got {type(model).__name__}. For "
            "a file, pass DiscreteBayesianNetwork.load(path)."
        )
    model.check_model()
    states = {name: list(model.get_cpds(name).state_names[name]) for name in model.nodes}
    for name in set(hidden) - set(states):
        raise ValueError(f"hidden names {name!r}, which is not a node of the model.")
    latent = {name: states.pop(name) for name in list(states) if name in {*model.latents, *hidden}}
    rows = np.arange(max(map(len, states.values()), default=0))
    frame = pd.DataFrame(
        {n: pd.Categorical.from_codes(rows % len(s), s) for n, s in states.items()}
    )
    schema = Schema.learn(frame, categorical_features="all", missing_values=missing_values)
    columns = (
        replace(column, labels=tuple(sorted(column.labels, key=states[column.name].index)))
        for column in schema.columns
    )
    return replace(schema, columns=tuple(columns)), latent


def reorder_columns(schema: Schema, X: Any) -> Any:
    """Reorder the columns of data frame `X` to match `schema`, since files sort their nodes."""
    table = wrap_table(X)
    is_permuted = table.names != schema.names and Counter(table.names) == Counter(schema.names)
    return table.native[list(schema.names)] if is_permuted and table.library != "numpy" else X


def convert_label_types(schema: Schema, X: Any) -> Schema:
    """Return `schema` with labels of the types in `X`, since files store states as text."""
    table = wrap_table(X)
    columns = list(schema.columns)
    for j, column in enumerate(columns[: table.shape[1]]):
        column_values = table.get_column_data(j)
        if column_values.value_type not in ("nothing", "text") and all(
            type(s) is str for s in column.labels
        ):
            label_by_text = {str(label): label for label in column_values.to_codes().labels}
            labels = tuple(label_by_text.get(state, _parse_state(state)) for state in column.labels)
            columns[j] = replace(column, labels=labels)
    return replace(schema, columns=tuple(columns))


def _parse_state(state: str) -> Hashable:
    for numeric_type in int, float:
        with suppress(ValueError):
            return numeric_type(state)
    return {"true": True, "false": False}.get(state.lower(), state)


def read_tables(
    model: DiscreteBayesianNetwork,
    layout: FlatGraph,
    names: Sequence[Hashable],
    labels: Sequence[list[Any]],
) -> TableNetwork:
    """Return the model's tables, with the axes in the order of `layout` and of `labels`."""
    tables = []
    for node, node_parents in enumerate(layout.parents):
        cpd = model.get_cpds(names[node])
        family = (*node_parents, node)
        table = np.transpose(cpd.values, [cpd.variables.index(names[n]) for n in family])
        states = ([cpd.state_names[names[n]].index(label) for label in labels[n]] for n in family)
        tables.append(table[np.ix_(*states)].ravel())
    theta = np.concatenate(tables).astype(np.float64)
    network = TableNetwork.from_counts(layout, theta)
    # Keep rows whose sum differs from 1 only by the file's rounding, as pgmpy does.
    return replace(network, theta=theta) if np.abs(network.theta - theta).max() < 1e-6 else network
