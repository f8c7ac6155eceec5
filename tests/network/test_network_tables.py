"""Inference, family scores and the search, against enumeration."""

import itertools

import numpy as np
import pytest
from network_cases import compute_joint, compute_marginal, make_random_network
from numpy.testing import assert_allclose
from scipy.special import xlogy

from skmbm._runtime.parallel import Workers
from skmbm.evidence import FlatGraph, compute_complete_log_evidence
from skmbm.network.gibbs import NetworkGibbsSampler
from skmbm.network.graph import GraphConstraints, iter_neighbour_graphs, to_parents
from skmbm.network.interactions import find_interacting_triples
from skmbm.network.search import OrderSearch
from skmbm.network.tables import elimination
from skmbm.network.tables.em import build_dirichlet_prior
from skmbm.network.tables.network import TableNetwork, WeightedRows, count_observed_families
from skmbm.network.tables.scores import StructureCriterion, TableScores
from tests.masking import mask_cells

NETWORK = make_random_network()
N_STATES = NETWORK.layout.n_states
OFFSETS = np.r_[0, N_STATES.cumsum()]
ROWS = mask_cells(NETWORK.nodes.sample(40, seed=1), 0.5)
JOINTS = [compute_joint(NETWORK, row) for row in ROWS]
MARGINALS = np.array([np.hstack([compute_marginal(p, [n]) for n in range(6)]) for p in JOINTS])
MISSING_MASK = np.isnan(ROWS).repeat(N_STATES, axis=1)
LOG_LIKELIHOODS = np.log([p.sum() for p in JOINTS])
SERIAL_WORKERS = Workers()


def make_empty_constraints(n):
    return GraphConstraints(np.zeros((n, n), bool), ~np.eye(n, dtype=bool), np.full(n, n))


def compute_expected_counts(family):
    return sum(compute_marginal(p, family) for p in JOINTS).ravel()


@pytest.fixture
def small_workspace(monkeypatch):
    monkeypatch.setattr(elimination, "MAX_ROW_CELLS", 8)


def test_marginals_and_likelihoods_are_exact():
    log_likelihoods, actual = NETWORK.compute_marginals(ROWS, OFFSETS, None, SERIAL_WORKERS)
    assert_allclose(log_likelihoods, LOG_LIKELIHOODS, atol=1e-12)
    assert_allclose(actual[MISSING_MASK], MARGINALS[MISSING_MASK], atol=1e-12)


def test_expected_counts_are_exact():
    rows = ROWS[~np.isnan(ROWS[:, 5])]  # No missing node is barren.
    _, counts = NETWORK.run_e_step(
        WeightedRows.from_matrix(np.vstack([rows, rows])), None, SERIAL_WORKERS
    )
    families = [NETWORK.nodes.get_family(node) for node in range(6)]
    expected = [
        sum(compute_marginal(compute_joint(NETWORK, row), f) for row in rows).ravel()
        for f in families
    ]
    assert_allclose(counts, 2 * np.hstack(expected), atol=1e-10)


@pytest.mark.parametrize("use_sampling", [False, True])
def test_completions_count_families_outside_the_graph(use_sampling, request):
    if use_sampling:
        request.getfixturevalue("small_workspace")
    rng = np.random.default_rng(0)
    n_completions_per_row = 400
    completed = NETWORK.sample_completions(
        WeightedRows.from_matrix(ROWS),
        n_completions_per_row,
        NetworkGibbsSampler(n_sweeps=2),
        SERIAL_WORKERS,
        rng,
    )
    other = FlatGraph(N_STATES, [(), (), (), (), (), (0, 2)])
    counts = (
        count_observed_families(other, completed)[other.table_starts[5] :] / n_completions_per_row
    )
    expected = compute_expected_counts([0, 2, 5])
    assert completed.weights.sum() == n_completions_per_row * len(ROWS)
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected / n_completions_per_row) + 1e-2).all()


@pytest.mark.usefixtures("small_workspace")
def test_rows_that_exceed_the_workspace_are_sampled():
    sampler = NetworkGibbsSampler(n_chains=400, n_sweeps=4)
    _, actual = NETWORK.compute_marginals(ROWS, OFFSETS, sampler, SERIAL_WORKERS)
    assert 1e-6 < np.abs(actual - MARGINALS)[MISSING_MASK].max() < 3 * 0.5 / np.sqrt(400)
    log_likelihoods, _ = NETWORK.compute_marginals(
        ROWS, 0 * OFFSETS, NetworkGibbsSampler(n_chains=64), SERIAL_WORKERS
    )
    assert_allclose(log_likelihoods, LOG_LIKELIHOODS, atol=0.15)


def test_a_long_row_does_not_underflow():
    layout = FlatGraph([2] * 1501, [(), *[(0,)] * 1500])
    network = TableNetwork.from_counts(
        layout, np.r_[1.0, 1.0, np.tile([0.99, 0.01, 0.01, 0.99], 1500)]
    )
    row = np.r_[np.nan, np.arange(1500) % 2][None]
    log_likelihoods, actual = network.compute_marginals(
        row, np.r_[0, [2] * 1501], None, SERIAL_WORKERS
    )
    assert_allclose(log_likelihoods, 750 * np.log(0.99 * 0.01))
    assert_allclose(actual, 0.5)


def compute_reference_score(rows, n_completions_per_row, node, parents, criterion):
    layout = FlatGraph(N_STATES[[*parents, node]], [*[()] * len(parents), range(len(parents))])
    counts = (
        count_observed_families(layout, WeightedRows(rows.codes[:, [*parents, node]], rows.weights))
        / n_completions_per_row
    )
    counts[: layout.table_starts[-2]] = 0
    if criterion.prior:
        return compute_complete_log_evidence(
            layout, counts, build_dirichlet_prior(layout, criterion.prior)
        )
    totals = layout.sum_by_multinomial(counts)
    n_free = N_STATES[parents].prod() * (N_STATES[node] - 1)
    return (
        xlogy(counts, counts).sum()
        - xlogy(totals, totals).sum()
        - criterion.penalty * n_free
        - criterion.edge_cost * len(parents)
    )


@pytest.mark.parametrize(
    "criterion", [StructureCriterion(3.0, 0.0), StructureCriterion(0.0, 2.5, 1.5)]
)
@pytest.mark.parametrize(("node", "parents"), [(0, []), (3, [1]), (2, [0, 3, 5])])
def test_family_scores(criterion, node, parents):
    rows = WeightedRows.from_matrix(NETWORK.nodes.sample(3000, seed=2))
    score, toggled = TableScores(*rows, 4, N_STATES, criterion)(node, parents)
    assert_allclose(score, compute_reference_score(rows, 4, node, parents, criterion))
    for other in set(range(6)) - {node}:
        changed = sorted(set(parents) ^ {other})
        assert_allclose(toggled[other], compute_reference_score(rows, 4, node, changed, criterion))


@pytest.mark.parametrize("seed", range(4))
def test_search_finds_the_best_graph(seed):
    rows = WeightedRows.from_matrix(make_random_network(seed=seed).nodes.sample(2000, seed))
    scores = TableScores(*rows, 1, N_STATES, StructureCriterion(1.0, 0.0))
    best_scores = {(): 0.0}  # By set of nodes: the best graph among them, by dynamic programming.
    for nodes in (c for size in range(1, 7) for c in itertools.combinations(range(6), size)):
        options = []
        for last in nodes:
            rest = tuple(n for n in nodes if n != last)
            subsets = (s for size in range(4) for s in itertools.combinations(rest, size))
            options.append(best_scores[rest] + max(scores(last, list(s))[0] for s in subsets))
        best_scores[nodes] = max(options)
    search = OrderSearch(scores, make_empty_constraints(6), ((),) * 6, np.random.default_rng(0))
    search.optimize_graph(48)
    assert search.score >= best_scores[tuple(range(6))] - 1e-6


def test_neighbours_are_acyclic_single_changes():
    chain = to_parents(np.eye(3, k=-1, dtype=bool))
    assert set(iter_neighbour_graphs(chain, make_empty_constraints(3))) == {
        ((), (), (1,)),
        ((), (0,), ()),
        ((1,), (), (1,)),
        ((), (0, 2), ()),
        ((), (0,), (0, 1)),
    }


def test_fractional_weights_have_small_quantization_error():
    codes, weights = WeightedRows.from_matrix(NETWORK.nodes.sample(3000, seed=2))
    rows = WeightedRows(codes, weights * 0.37)
    criterion = StructureCriterion(3.0, 0.0)
    score, _ = TableScores(*rows, 1, N_STATES, criterion)(3, [1])
    assert_allclose(score, compute_reference_score(rows, 1, 3, [1], criterion), rtol=1e-3)


def test_true_interaction_ranks_first_among_skewed_columns():
    rng = np.random.default_rng(0)
    codes = np.minimum(rng.geometric(0.6, size=(1000, 25)), 5) - 1
    codes[:, 7] = (codes[:, 2] == 0) ^ (codes[:, 11] == 0) ^ (rng.random(1000) < 0.2)
    codes[rng.random(codes.shape) < 0.2] = -1
    actual = find_interacting_triples(codes, np.ones(1000), rng)
    assert actual[0] == (2, 7, 11)
    assert len(actual) <= 5  # Of 2,300.
