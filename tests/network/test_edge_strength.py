"""Bootstrap frequencies of edges and directions, and their plot."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from network_cases import SPRINKLER_EDGES, make_sprinkler_data

from skmbm import BayesianNetwork
from skmbm.network.graph import find_compelled_edges
from skmbm.plot import plot_graph
from skmbm.plot.network import plot_edge_strength
from tests.masking import mask_cells

ROWS = mask_cells(make_sprinkler_data(600), 0.05)


@pytest.fixture(scope="module")
def strength():
    return BayesianNetwork(random_state=0).fit(ROWS).edge_strength(ROWS, 12)


def find_v_structures(adjacency):
    linked = adjacency | adjacency.T
    pairs = itertools.combinations(range(len(linked)), 2)
    return {
        (a, b, *np.flatnonzero(adjacency[:, a] & adjacency[:, b]))
        for a, b in pairs
        if not linked[a, b]
    }


@pytest.mark.parametrize("seed", range(12))
def test_compelled_edges_are_those_of_every_equivalent_graph(seed):
    rng = np.random.default_rng(seed)
    adjacency = np.tril(rng.random((5, 5)) < 0.6, -1)
    fixed_mask = adjacency & (rng.random((5, 5)) < 0.15)
    linked = adjacency | adjacency.T
    expected = adjacency.copy()
    for order in map(np.array, itertools.permutations(range(5))):
        other = linked & (order[:, None] > order)
        if find_v_structures(other) == find_v_structures(adjacency) and other[fixed_mask].all():
            expected &= other
    assert (find_compelled_edges(adjacency, fixed_mask) == expected).all()


def test_true_edges_are_strong_and_others_weak(strength):
    assert set(strength.edges(0.9)) == set(strength.edges(0.5)) == SPRINKLER_EDGES
    assert strength.direction["rain", "wet"] > 0.8
    assert strength.direction["rain", "wet"] + strength.direction["wet", "rain"] == pytest.approx(1)
    table = pd.DataFrame(strength.to_dict())
    assert list(table) == ["parent", "child", "strength", "direction"]
    assert table["strength"].is_monotonic_decreasing
    assert "rain -> wet" in repr(strength)


def test_reversible_edge_has_direction_one_half_unless_constrained():
    rows = ROWS[["wet", "slippery"]]
    unconstrained_strength = (
        BayesianNetwork([("wet", "slippery")], random_state=0).fit(rows).edge_strength(rows, 3)
    )
    assert unconstrained_strength.direction == {("wet", "slippery"): 0.5, ("slippery", "wet"): 0.5}
    constrained_model = BayesianNetwork(forbidden_edges=[("wet", "slippery")], random_state=0).fit(
        rows
    )
    assert constrained_model.edge_strength(rows, 3).direction["slippery", "wet"] == 1


def test_weak_edge_has_intermediate_strength_independent_of_n_jobs():
    rng = np.random.default_rng(0)
    a, noise = rng.random((2, 300))
    rows = np.c_[a < 0.5, noise < 0.5 + 0.12 * (a < 0.5)] * 1.0
    model = BayesianNetwork(random_state=0).fit(rows)
    actual = model.edge_strength(rows, 30)
    assert 0.1 < actual.strength[0, 1] < 0.95
    assert model.set_params(n_jobs=2).edge_strength(rows, 30) == actual
    assert model.edge_strength(rows, 30, sample_weight=np.full(300, 20)).strength[0, 1] == 1


def test_resample_duplicates_add_no_edges_between_independent_numeric_columns():
    rows = np.random.default_rng(0).normal(size=(200, 4))
    rows[:, 1] = rows[:, 0] ** 2 + 0.3 * rows[:, 1]
    actual = BayesianNetwork(random_state=0).fit(rows).edge_strength(rows, 10)
    assert actual.edges(0.4) == [(0, 1)]


def test_plots(strength):
    ax = plot_edge_strength(strength, threshold=0.5)
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert set(names) == {f"{a} → {b}" for a, b in SPRINKLER_EDGES}
    widths = np.reshape([bar.get_width() for bar in ax.patches], (2, -1)).sum(axis=0)
    assert widths == pytest.approx([strength.strength[edge] for edge in strength.edges()])
    assert len(plot_graph(strength).texts) == 5
    noise = BayesianNetwork().fit(ROWS[["coin"]]).edge_strength(ROWS[["coin"]], 2)
    assert not plot_edge_strength(noise).patches
    plt.close("all")
