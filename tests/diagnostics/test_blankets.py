"""The learned blankets and the Markov network."""

import pickle

import numpy as np
import pandas as pd
import pytest

from benchmarks.structure import simulate_directed_network
from skmbm import MarkovBlanketModel
from tests.masking import mask_cells


def make_chain_table(n_rows=400):
    """Return the chain a - b - c - kind, with a and b uncorrelated, and two isolated columns."""
    a, *noise = np.random.default_rng(0).normal(size=(5, n_rows))
    b = np.abs(a) + 0.2 * noise[0]
    c = b + 0.3 * noise[1]
    kind = np.where(c + 0.3 * noise[2] > 0.8, "high", "low")
    return pd.DataFrame({"a": a, "b": b, "c": c, "kind": kind, "noise": noise[3], "same": 1})


def get_edges(model):
    return {tuple(sorted(edge)) for edge in model.to_networkx().edges}


def fit_model(X, **options):
    return MarkovBlanketModel(random_state=0, **options).fit(X)


@pytest.mark.parametrize("corruption", ["none", "missing", "duplicates"])
def test_a_nonlinear_chain_is_found(corruption):
    X = pd.concat(2 * [make_chain_table()]) if corruption == "duplicates" else make_chain_table()
    X = mask_cells(X, 0.15 * (corruption == "missing"), seed=1)
    model = fit_model(X)
    assert get_edges(model) == {("a", "b"), ("b", "c"), ("c", "kind")}
    assert list(model.to_networkx()) == list(model.blankets_) == list(X)
    assert model.blankets_["c"] == ["b", "kind"]
    assert model.blankets_["noise"] == model.blankets_["same"] == []


def test_a_simulated_network_with_shared_children_is_found():
    table, expected = simulate_directed_network(
        np.random.default_rng(0), 6, second_parent_probability=0.5
    )
    actual = get_edges(fit_model(table[:600], conditional="linear"))
    assert 2 * len(actual & expected) / (len(actual) + len(expected)) >= 0.9


def test_the_weight_of_an_edge_is_its_mutual_information():
    X = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 600)
    weight = fit_model(X, conditional="linear").to_networkx().edges[0, 1]["weight"]
    assert weight == pytest.approx(-np.log(1 - 0.64) / 2, abs=0.1)


def test_screening_of_many_columns_detects_nonlinear_relations():
    X = np.random.default_rng(0).normal(size=(70, 27))
    X[:, 26] = X[:, 25] ** 2 + 0.1 * X[:, 26]
    actual = get_edges(fit_model(X, conditional="linear"))
    assert (25, 26) in actual
    assert len(actual) <= 3


def test_permitted_inputs_are_respected():
    blankets = fit_model(make_chain_table(), blankets={"c": ["a", "noise"], "kind": []}).blankets_
    assert (blankets["c"], blankets["kind"]) == (["a"], [])
    assert sorted(blankets["b"]) == ["a", "c"]


def test_blankets_are_computed_lazily_and_reset_by_fit():
    model = MarkovBlanketModel(conditional="linear", random_state=0)
    assert not hasattr(model, "blankets_")
    model.fit(make_chain_table(100))._repr_html_()
    assert "_input_relevance" not in vars(model)
    model.blankets_["b"].clear()
    assert pickle.loads(pickle.dumps(model)).blankets_["b"] == model.blankets_["b"] != []
    assert model.fit(make_chain_table(100)[["noise"]]).blankets_ == {"noise": []}
    assert model.fit([[1, 2], [2, 3]]).blankets_ == {0: [], 1: []}
