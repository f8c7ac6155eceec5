"""Parametric EM for a network of tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from skmbm._runtime.parallel import Workers
from skmbm.evidence import FlatGraph, compute_numerical_information, repeat_rows
from skmbm.network.gibbs import NetworkGibbsSampler
from skmbm.network.tables.network import TableNetwork, WeightedRows, count_observed_families

_SCREENING_ITERATIONS = 25


class EMResult(NamedTuple):
    """The final network of an EM run, and the objective at each iteration."""

    network: TableNetwork
    objectives: list[float]
    converged: bool


def build_dirichlet_prior(layout: FlatGraph, prior: float | None) -> np.ndarray:
    """Distribute the equivalent sample size `prior` uniformly over each table, as in BDeu."""
    table_sizes = np.diff(layout.table_starts)
    return np.repeat((prior or 0.0) / table_sizes, table_sizes)


@dataclass(frozen=True)
class TableEM:
    """Training rows and the EM parameters for fitting probability tables to them.

    The objective is ``log likelihood + pseudo_counts @ log(theta)``: the log posterior in the
    natural parameters. EM stops when an iteration improves it by less than `tol` per row.
    """

    rows: WeightedRows
    max_iter: int
    tol: float
    n_init: int
    sampler: NetworkGibbsSampler
    workers: Workers

    def run_e_step(self, network: TableNetwork) -> tuple[float, np.ndarray]:
        """Return the log likelihood and the expected counts."""
        return network.run_e_step(self.rows, self.sampler, self.workers)

    def run_em(
        self, network: TableNetwork, pseudo_counts: np.ndarray, max_iter: int | None = None
    ) -> EMResult:
        """Run EM from `network`."""
        objectives = []
        min_improvement = self.tol * self.rows.weights.sum()
        for _ in range(min(max_iter or self.max_iter, self.max_iter)):
            log_likelihood, counts = self.run_e_step(network)
            objectives.append(log_likelihood + xlogy(pseudo_counts, network.theta).sum())
            network = network.replace_tables(counts + pseudo_counts)
            if self.rows.codes.min() >= 0 or (
                len(objectives) > 1 and objectives[-1] - objectives[-2] < min_improvement
            ):
                return EMResult(network, objectives, converged=True)
        return EMResult(network, objectives, converged=False)

    def fit(
        self, layout: FlatGraph, pseudo_counts: np.ndarray, rng: np.random.Generator
    ) -> EMResult:
        """Run EM from the observed counts, or with hidden nodes from the best of several starts."""
        initial_networks = self.generate_initial_networks(layout, rng)
        if not layout.hidden:
            return self.run_em(next(initial_networks), pseudo_counts)
        screened = (
            self.run_em(initial_network, pseudo_counts, _SCREENING_ITERATIONS)
            for initial_network in initial_networks
        )
        return self.run_em(
            max(screened, key=lambda result: result.objectives[-1]).network, pseudo_counts
        )

    def generate_initial_networks(
        self, layout: FlatGraph, rng: np.random.Generator
    ) -> Iterator[TableNetwork]:
        """Yield `n_init` networks from the observed counts, random in hidden nodes' families."""
        counts = count_observed_families(layout, self.rows) + build_dirichlet_prior(layout, 1.0)
        network = TableNetwork.from_counts(layout, counts)
        has_hidden_member = [
            not {node, *node_parents}.isdisjoint(layout.hidden)
            for node, node_parents in enumerate(layout.parents)
        ]
        hidden_cell_mask = np.repeat(has_hidden_member, np.diff(layout.table_starts))
        for _ in range(self.n_init):
            yield network.replace_tables(
                np.where(hidden_cell_mask, rng.gamma(2.0, size=len(counts)), counts)
            )


@dataclass(frozen=True)
class TableEvidenceModel:
    """A fitted network with rows to score, implementing `DiscreteEvidenceModel`.

    With `require_exact`, an E step raises `ValueError` if it would have to sample.
    """

    network: TableNetwork
    em: TableEM
    require_exact: bool = False

    @property
    def layout(self) -> FlatGraph:
        """The graph."""
        return self.network.layout

    @property
    def codes(self) -> np.ndarray:
        """The rows, each repeated according to its weight."""
        return repeat_rows(*self.em.rows, '"mcmc"')

    @property
    def n_rows(self) -> float:
        """The total weight of the rows with an observed value."""
        return float(self.em.rows.weights[self.em.rows.codes.max(axis=1) >= 0].sum())

    def run_e_step(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log likelihood and the expected counts."""
        sampler = None if self.require_exact else self.em.sampler
        return self.network.replace_tables(theta).run_e_step(self.em.rows, sampler, self.em.workers)

    def find_mode(self, pseudo_counts: np.ndarray) -> np.ndarray:
        """Return the better of two modes: from a new initialisation, or from the fitted tables."""
        results = [
            self.em.fit(self.layout, pseudo_counts, np.random.default_rng(self.em.sampler.seed))
        ]
        if self.layout.hidden:
            results.append(
                self.em.run_em(
                    self.network.replace_tables(self.network.theta + 1e-6), pseudo_counts
                )
            )
        return max(results, key=lambda result: result.objectives[-1]).network.theta

    def compute_information(self, theta: np.ndarray, cell_indices: np.ndarray) -> np.ndarray:
        """Return the negative Hessian of the log likelihood in the log odds of `cell_indices`."""
        return compute_numerical_information(replace(self, require_exact=True), theta, cell_indices)
