"""Validation of user-declared edges, constraints and hidden variables, as node indices."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from graphlib import CycleError
from typing import Any, Self

import numpy as np

from skmbm._runtime.validation import check_integer
from skmbm.evidence.ancestors import sort_topologically
from skmbm.network.graph import GraphConstraints, Parents, to_parents
from skmbm.table import Column, Schema

MAX_STATES = 10_000
MAX_CELLS = 10_000_000  # Total over all tables.


@dataclass(frozen=True)
class NodeSchema:
    """The nodes: the columns of `schema`, then the `hidden` variables with their state counts.

    `ordinal_nodes` contains the indices of the numeric columns treated as categorical.
    """

    schema: Schema
    hidden: dict[Hashable, int]
    ordinal_nodes: tuple[int, ...]

    @classmethod
    def from_schema(cls, schema: Schema, hidden: Any, ordinal_nodes: tuple[int, ...] = ()) -> Self:
        """Validate the parameter `hidden`, and return the nodes of `schema` and `hidden`."""
        hidden = {} if hidden is None else hidden
        if not isinstance(hidden, Mapping):
            raise ValueError(
                "hidden must map each hidden variable's name to its number of states, such as "
                f'{{"cause": 2}}; got {hidden!r}.'
            )
        for name, size in hidden.items():
            if name in schema.names:
                raise ValueError(f"The hidden variable {name!r} has the name of a column.")
            check_integer(f"hidden[{name!r}]", size, 2, 1000)
        return cls(schema, {name: int(size) for name, size in hidden.items()}, ordinal_nodes)

    @property
    def names(self) -> list[Hashable]:
        """Every node's name."""
        return [*self.schema.names, *self.hidden]

    @property
    def hidden_indices(self) -> tuple[int, ...]:
        """The indices of the hidden nodes."""
        return tuple(range(len(self.schema.names), len(self.names)))

    @property
    def columns(self) -> list[Column]:
        """Every node as a column."""
        hidden = [Column(name, "label", tuple(range(n))) for name, n in self.hidden.items()]
        return [_as_node(column) for column in (*self.schema.columns, *hidden)]

    @property
    def n_states(self) -> np.ndarray:
        """Each node's number of categories, or 0 for a numeric node."""
        return np.array([len(column.labels) for column in self.columns], np.int64)

    @property
    def labels(self) -> dict[Hashable, np.ndarray]:
        """The labels of each categorical node."""
        return {c.name: c.get_label_array() for c in self.columns if c.labels}

    def get_index(self, name: Any) -> int:
        """Return the index of a hidden variable by `name`, or of a column by name or index."""
        if isinstance(name, Hashable) and name in self.hidden:
            return self.names.index(name)
        return self.schema.get_column_index(name)

    def to_node_codes(self, X: np.ndarray) -> np.ndarray:
        """Convert the encoded `X` to the codes of `columns`, with NaN for the hidden nodes."""
        for j, column in enumerate(self.schema.columns):
            if column.n_private:
                X[:, j] = np.minimum(X[:, j], len(column.public_labels))
        X[:, [column.is_empty for column in self.schema.columns]] = np.nan
        return np.pad(X, [(0, 0), (0, len(self.hidden))], constant_values=np.nan)

    def parse_graph(self, parameter_name: str, edges: Any) -> Parents:
        """Convert `edges` to parent tuples; raise `ValueError` if they form a cycle."""
        parents = to_parents(self._parse_adjacency(parameter_name, edges))
        try:
            sort_topologically(parents)
        except CycleError as error:
            cycle = " -> ".join(repr(self.names[node]) for node in error.args[1])
            raise ValueError(
                f"{parameter_name} has a cycle: {cycle}. Drop one of its edges."
            ) from None
        return parents

    def parse_structure(
        self, edges: Any, required: Any, forbidden: Any, max_parents: Any
    ) -> tuple[Parents, GraphConstraints | None]:
        """Return the graph of `edges`, or else the search's initial graph and constraints."""
        if edges is None:
            initial_parents = self.parse_graph("required_edges", required)
            return initial_parents, self._build_constraints(required, forbidden, max_parents)
        if any(limit is not None for limit in (required, forbidden, max_parents)):
            raise ValueError(
                "edges fixes the graph, so required_edges, forbidden_edges and max_parents must be "
                "None. To learn more edges, pass these as required_edges."
            )
        return self.parse_graph("edges", edges), None

    def _build_constraints(
        self, required: Any, forbidden: Any, max_parents: Any
    ) -> GraphConstraints:
        required_mask = self._parse_adjacency("required_edges", required)
        forbidden_mask = self._parse_adjacency("forbidden_edges", forbidden)
        for child, parent in np.argwhere(required_mask & forbidden_mask):
            edge = self.names[parent], self.names[child]
            raise ValueError(f"The edge {edge!r} is both required and forbidden.")
        limit = (
            len(required_mask)
            if max_parents is None
            else check_integer("max_parents", max_parents, 0)
        )
        for child in np.flatnonzero(required_mask.sum(axis=1) > limit):
            raise ValueError(
                f"{self.names[child]!r} has {required_mask[child].sum()} required parents, but "
                f"max_parents={limit}."
            )
        is_nonconstant = self.n_states != 1
        free_edge_mask = (
            np.outer(is_nonconstant, is_nonconstant)
            & ~forbidden_mask
            & ~np.eye(len(required_mask), dtype=bool)
        )
        return GraphConstraints(
            required_mask,
            required_mask | free_edge_mask,
            np.full(len(required_mask), min(limit, len(required_mask))),
        )

    def check_table_sizes(self, parents: Parents) -> None:
        """Raise `ValueError` if the tables of `parents` exceed `MAX_STATES` or `MAX_CELLS`."""
        sizes = self.n_states.tolist()
        if max(sizes) > MAX_STATES:
            raise ValueError(
                f"Column {self.names[np.argmax(sizes)]!r} has {max(sizes):,} labels, and the limit "
                f"is {MAX_STATES:,}. Drop it or merge its rare labels."
            )
        cell_counts = [
            math.prod(sizes[n] for n in (*node_parents, node))
            for node, node_parents in enumerate(parents)
        ]
        if sum(cell_counts) > MAX_CELLS:
            node = cell_counts.index(max(cell_counts))
            raise ValueError(
                f"The probability tables are too large for memory: the limit is {MAX_CELLS:,} "
                f"cells in all, and {self.names[node]!r} with its {len(parents[node])} parents "
                f"needs {cell_counts[node]:,}. Give it fewer parents, or merge labels."
            )

    def _parse_adjacency(self, parameter_name: str, edges: Any) -> np.ndarray:
        adjacency = np.zeros((len(self.names),) * 2, bool)
        edges = () if edges is None else edges
        for edge in edges if _is_collection(edges) else [edges]:
            if not _is_collection(edge) or len(endpoints := tuple(edge)) != 2:
                raise ValueError(f"{parameter_name} must list (parent, child) pairs; got {edge!r}.")
            try:
                parent, child = map(self.get_index, endpoints)
            except ValueError as error:
                raise ValueError(f"In {parameter_name}: {error}") from None
            adjacency[child, parent] = True
        return adjacency


def _as_node(column: Column) -> Column:
    """Give an empty column the single label 0, and merge an identifier's private labels."""
    if column.is_empty:
        return Column(column.name, "label", (0,), ordered=True)
    labels = (*column.public_labels, None) if column.n_private else column.labels
    return replace(column, labels=labels, ordered=bool(labels))  # Ordered labels keep their codes.


def _is_collection(value: Any) -> bool:
    # An iterator would be exhausted by the first fit.
    return isinstance(value, Iterable) and hasattr(value, "__len__") and not isinstance(value, str)
