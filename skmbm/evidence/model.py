"""The model protocol that the evidence scores require, and their result type."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from skmbm.evidence.ancestors import flatten_families


class FlatGraph:
    """A discrete network's graph, and the index of each probability in a flat vector.

    Parameters
    ----------
    n_states : sequence of int
        The number of states of each variable, at least 1.
    parents : sequence of sequences of int
        Each variable's parents, in the order of its table's axes.
    hidden : sequence of int
        The variables that are never observed.

    Attributes
    ----------
    table_starts : ndarray
        The first cell index of each variable's table, followed by the number of cells.
    offsets : ndarray
        The first cell index of each multinomial (table row), followed by the number of cells.
    multinomials : ndarray
        The multinomial index of each cell.
    """

    def __init__(
        self,
        n_states: Sequence[int] | np.ndarray,
        parents: Sequence[Sequence[int]],
        hidden: Sequence[int] = (),
    ) -> None:
        self.n_states = np.array(n_states, dtype=np.int64)
        self.parents = tuple(tuple(map(int, parent_indices)) for parent_indices in parents)
        self.hidden = tuple(map(int, hidden))
        n_parent_configurations = [
            int(self.n_states[list(parent_indices)].prod()) for parent_indices in self.parents
        ]
        multinomial_sizes = np.repeat(self.n_states, n_parent_configurations)
        self.table_starts = np.concatenate(
            [[0], np.cumsum(self.n_states * n_parent_configurations)]
        )
        self.offsets = np.concatenate([[0], np.cumsum(multinomial_sizes)])
        self.multinomials = np.repeat(np.arange(len(multinomial_sizes)), multinomial_sizes)

    @property
    def n_cells(self) -> int:
        """The length of ``theta``."""
        return len(self.multinomials)

    @property
    def n_parameters(self) -> int:
        """The number of free parameters."""
        return self.n_cells - (len(self.offsets) - 1)

    @property
    def log_permutation_count(self) -> float:
        """The log number of label permutations of the hidden variables that have children."""
        with_children = set(self.hidden) & set().union(*self.parents)
        return sum(math.lgamma(self.n_states[variable] + 1) for variable in with_children)

    def sum_by_multinomial(self, values: np.ndarray) -> np.ndarray:
        """Sum the per-cell `values` within each multinomial."""
        return np.add.reduceat(values, self.offsets[:-1])

    def normalize_cells(self, values: np.ndarray) -> np.ndarray:
        """Scale the per-cell `values` to sum to 1 within each multinomial."""
        return values / self.sum_by_multinomial(values)[self.multinomials]


class FlatFamilies(NamedTuple):
    """A `FlatGraph` as int64 arrays, for kernels. `order` puts parents before their children.

    The family of variable ``v`` is ``members[starts[v]:starts[v + 1]]``: its parents, then itself.
    Their states select the cell ``table_starts[v] + strides[starts[v]:starts[v + 1]] @ states``.
    """

    n_states: np.ndarray
    order: np.ndarray
    starts: np.ndarray
    members: np.ndarray
    strides: np.ndarray
    table_starts: np.ndarray

    @classmethod
    def from_graph(cls, layout: FlatGraph) -> Self:
        """Flatten the families of `layout`."""
        order, starts, members = flatten_families(layout.parents)
        shapes = np.split(layout.n_states[members], starts[1:-1])
        strides = np.concatenate([shape.prod() // shape.cumprod() for shape in shapes])
        table_starts = layout.table_starts.astype(np.int64)
        return cls(layout.n_states.copy(), order, starts, members, strides, table_starts)


class DiscreteEvidenceModel(Protocol):
    """A network together with the rows to be scored."""

    @property
    def layout(self) -> FlatGraph:
        """The graph."""

    @property
    def n_rows(self) -> float:
        """The total weight of the rows that have an observed value."""

    @property
    def codes(self) -> np.ndarray:
        """Integer states of shape (rows, variables), -1 where missing or hidden."""

    def run_e_step(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log likelihood of the observed values at `theta`, and the expected counts.

        A missing value with no observed descendant may be omitted from the counts. It has no
        information, and omitting it makes the Cheeseman-Stutz score more accurate.
        """

    def find_mode(self, pseudo_counts: np.ndarray) -> np.ndarray:
        """Return the ``theta`` that maximises ``log likelihood + pseudo_counts @ log(theta)``.

        This is EM whose M step normalises ``counts + pseudo_counts``. Zero `pseudo_counts`
        give the maximum likelihood estimate.
        """

    def compute_information(self, theta: np.ndarray, cell_indices: np.ndarray) -> np.ndarray:
        """Return the negative Hessian of the log likelihood in the log odds of `cell_indices`."""


class Evidence(float):
    """A log marginal likelihood: a float with a Monte Carlo standard error.

    Attributes
    ----------
    std_error : float or None
        The standard error of ``"mcmc"``. The approximations have None: their error is unknown.
    """

    std_error: float | None

    def __new__(cls, value: float, std_error: float | None = None) -> Self:
        """Attach `std_error` to `value`."""
        evidence = super().__new__(cls, value)
        evidence.std_error = std_error
        return evidence

    def __repr__(self) -> str:
        if self.std_error is None:
            return super().__repr__()
        return f"Evidence({float(self)!r}, std_error={self.std_error:.2g})"

    def __str__(self) -> str:
        return str(float(self))
