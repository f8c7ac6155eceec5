"""Networks of probability tables, tested through the estimator."""

import math
from itertools import pairwise
from unittest.mock import create_autospec

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from network_cases import SPRINKLER_EDGES, make_random_network, make_sprinkler_data
from numpy.testing import assert_allclose

from skmbm import BayesianNetwork
from skmbm.evidence import EVIDENCE_METHODS
from skmbm.network.tables import elimination
from skmbm.network.tables.network import TableNetwork
from tests.masking import mask_cells

SPRINKLER_ROWS = mask_cells(make_sprinkler_data(1500), 0.2)


def make_hidden_cause_data(n_rows, seed=0):
    """Sample five noisy indicators of a hidden cause, and a separate dependent column pair."""
    rng = np.random.default_rng(seed)
    cause, first = rng.random((2, n_rows)) < 0.4
    columns = {f"s{j}": cause ^ (rng.random(n_rows) < 0.15) for j in range(5)}
    frame = pd.DataFrame(columns | {"a": first, "b": first ^ (rng.random(n_rows) < 0.02)})
    return mask_cells(frame.astype(float), 0.1), cause


@pytest.mark.parametrize("name", ["asia", "sachs", "child", "alarm", "insurance"])
def test_queries_equal_variable_elimination(name, data_directory):
    from pgmpy.inference import VariableElimination
    from pgmpy.readwrite import BIFReader

    reference = BIFReader(str(data_directory / "networks" / f"{name}.bif")).get_model()
    model = BayesianNetwork.from_pgmpy(reference)
    engine = VariableElimination(reference)
    rows = mask_cells(model.sample(4, random_state=0), np.array([[0.3], [0.6], [0.85], [1.0]]))
    for column in rows:
        distribution = model.query(rows, column)
        for (_, row), actual in zip(rows.iterrows(), distribution.probabilities, strict=True):
            factor = engine.query([column], dict(row.drop(column).dropna()), show_progress=False)
            order = [factor.state_names[column].index(label) for label in distribution.labels]
            assert_allclose(actual, factor.values[order], rtol=0, atol=1e-8)


def test_round_trip_through_bif(tmp_path):
    from pgmpy.readwrite import BIFReader, BIFWriter

    model = BayesianNetwork(sorted(SPRINKLER_EDGES)).fit(SPRINKLER_ROWS)
    (tmp_path / "garden.bif").write_text(str(BIFWriter(model.to_pgmpy())))
    imported_model = BayesianNetwork.from_pgmpy(BIFReader(str(tmp_path / "garden.bif")).get_model())
    assert set(imported_model.edges_) == SPRINKLER_EDGES
    assert_allclose(
        imported_model.score_samples(SPRINKLER_ROWS[imported_model.feature_names_in_]),
        model.score_samples(SPRINKLER_ROWS),
    )
    with pytest.raises(TypeError, match="DiscreteBayesianNetwork"):
        BayesianNetwork.from_pgmpy("garden.bif")


@pytest.mark.parametrize("convert_frame", [pd.DataFrame, pl.from_pandas])
def test_network_read_from_bif_accepts_its_training_data(convert_frame):
    from pgmpy.readwrite import BIFReader, BIFWriter

    codes = make_random_network().nodes.sample(300, 0).astype(int)
    columns = {
        "wet": pd.array(codes[:, 0] == 1, "boolean"),
        "count": pd.array(np.take([-1, 2, 10], codes[:, 1]), "Int64"),
        "half": codes[:, 2] + 0.5,
        "grade": pd.Categorical.from_codes(codes[:, 3], ["low", "mid", "high"], ordered=True),
    }
    rows = convert_frame(mask_cells(pd.DataFrame(columns), 0.2))
    edges = [*pairwise(columns), ("cause", "wet"), ("cause", "grade")]
    model = BayesianNetwork(edges, hidden={"cause": 2}, n_init=1, tol=1e-3, random_state=0).fit(
        rows
    )
    pgmpy_model = BIFReader(string=str(BIFWriter(model.to_pgmpy()))).get_model()
    imported_model = BayesianNetwork.from_pgmpy(pgmpy_model, hidden={"cause": 2})
    assert imported_model.labels_by_column_["count"].tolist() == ["-1", "2", "10"]
    assert (
        imported_model.labels_by_column_["grade"].tolist()
        == model.labels_by_column_["grade"].tolist()
    )
    assert_allclose(imported_model.tables_["half"], model.tables_["half"])
    assert_allclose(imported_model.score_samples(rows), model.score_samples(rows))
    assert_allclose(
        imported_model.query(rows, "count").probabilities, model.query(rows, "count").probabilities
    )
    expected, actual = (
        m.set_output(transform="pandas").transform(rows) for m in (model, imported_model)
    )
    pd.testing.assert_frame_equal(actual[list(columns)], expected)
    assert np.isfinite(imported_model.score(imported_model.sample(5)))


@pytest.mark.parametrize("prior", [None, 4.0])
@pytest.mark.parametrize("hidden", [None, {"h": 3}])
@pytest.mark.filterwarnings("ignore:EM did not converge")
def test_em_never_lowers_its_objective(prior, hidden):
    rows = mask_cells(make_random_network().nodes.sample(300, 0), 0.4)
    edges = [*pairwise(range(6)), *([("h", 0), ("h", 3), ("h", 5)] if hidden else [])]
    model = BayesianNetwork(edges, hidden=hidden, prior=prior, tol=0, max_iter=40)
    model.set_params(n_init=2 if hidden else 10)
    gains = np.diff(model.set_params(random_state=0).fit(rows).objectives_)
    assert len(gains) > 10
    assert gains.min() > -1e-9
    assert gains.sum() > 0.1


def test_cheeseman_stutz_is_the_closed_form_on_complete_rows():
    rows = make_sprinkler_data(200)
    model = BayesianNetwork(sorted(SPRINKLER_EDGES), prior=3.0).fit(rows)
    expected = 0.0
    for node, parents in model.parents_.items():
        alpha = 3.0 / 2 ** (len(parents) + 1)
        for _, group in rows.groupby(parents) if parents else [(None, rows)]:
            expected += math.lgamma(2 * alpha) - math.lgamma(2 * alpha + len(group))
            expected += sum(
                math.lgamma(alpha + n) - math.lgamma(alpha) for n in group[node].value_counts()
            )
    assert_allclose(
        [model.log_evidence(rows, m) for m in ("cs-map", "cs-ml")], expected, rtol=1e-12
    )


def test_every_evidence_method_is_near_the_monte_carlo_value():
    rows = SPRINKLER_ROWS[:300]
    model = BayesianNetwork(sorted(SPRINKLER_EDGES), random_state=0).fit(rows)
    reference = model.log_evidence(rows, "mcmc", n_particles=64)
    errors = {
        method: abs(model.log_evidence(rows, method) - reference)
        for method in EVIDENCE_METHODS[:-1]
    }
    assert errors["laplace"] < 0.5 + 4 * reference.std_error
    assert max(errors.values()) < 6
    with pytest.raises(ValueError, match="needs a prior"):
        model.set_params(prior=None).log_evidence(rows)


def test_laplace_runs_two_e_steps_per_parameter(monkeypatch):
    rows = make_sprinkler_data(200)
    model = BayesianNetwork(sorted(SPRINKLER_EDGES), random_state=0).fit(rows)
    e_step = create_autospec(TableNetwork.run_e_step, side_effect=TableNetwork.run_e_step)
    monkeypatch.setattr(TableNetwork, "run_e_step", e_step)
    model.log_evidence(rows, "bic-map")
    baseline_count = e_step.call_count
    e_step.reset_mock()
    model.log_evidence(rows, "laplace-block")
    n_parameters = sum(table[..., 1:].size for table in model.tables_.values())
    assert e_step.call_count == baseline_count + 2 * n_parameters


@pytest.mark.parametrize(
    "options", [{}, {"criterion": "bic", "prior": None}, {"algorithm": "em-per-graph"}]
)
def test_structure_is_recovered(options):
    model = BayesianNetwork(random_state=0, **options).fit(SPRINKLER_ROWS)
    if "algorithm" in options:  # Single-edge moves may stop with one extra edge.
        assert set(map(frozenset, model.edges_)) >= set(map(frozenset, SPRINKLER_EDGES))
        assert len(model.edges_) <= 4
    else:
        assert set(model.edges_) == SPRINKLER_EDGES
        assert model.blankets_["rain"] == ["wet", "sprinkler"]
        assert_allclose(model.tables_["slippery"], [[0.9, 0.1], [0.2, 0.8]], atol=0.04)


def test_structure_is_recovered_without_exact_inference(monkeypatch):
    monkeypatch.setattr(elimination, "MAX_ROW_CELLS", 6)
    model = BayesianNetwork(random_state=0).fit(SPRINKLER_ROWS)
    assert set(model.edges_) == SPRINKLER_EDGES
    with pytest.raises(ValueError, match="need exact inference"):
        model.log_evidence(SPRINKLER_ROWS, "laplace")


@pytest.mark.parametrize("algorithm", ["structural-em", "em-per-graph"])
def test_constraints_hold(algorithm):
    model = BayesianNetwork(
        required_edges=[("coin", "rain")],
        forbidden_edges=[("wet", "slippery"), ("slippery", "wet")],
        max_parents=1,
        algorithm=algorithm,
        random_state=0,
    ).fit(SPRINKLER_ROWS)
    assert ("coin", "rain") in model.edges_
    assert {"wet", "slippery"} not in list(map(set, model.edges_))
    assert max(map(len, model.parents_.values())) == 1
    assert nx.is_directed_acyclic_graph(model.to_networkx())


def test_simulated_hidden_parent_is_recovered():
    rows, cause = make_hidden_cause_data(1500)
    model = BayesianNetwork(hidden={"cause": 2}, random_state=0).fit(rows)
    true_edges = [("cause", f"s{j}") for j in range(5)] + [("a", "b")]
    assert set(map(frozenset, model.edges_)) == set(map(frozenset, true_edges))
    agreement = (model.query(rows, "cause").mode() == cause).mean()
    assert max(agreement, 1 - agreement) > 0.93
    assert model.log_evidence(rows) > BayesianNetwork(random_state=0).fit(rows).log_evidence(rows)
    assert model.sample(3).shape == model.transform(rows[:3]).shape == (3, 7)
    assert model.to_networkx().nodes["cause"] == {"hidden": True}
    imported_model = BayesianNetwork.from_pgmpy(model.to_pgmpy())
    assert_allclose(imported_model.score_samples(rows), model.score_samples(rows))


def test_samples_follow_the_model():
    model = BayesianNetwork(sorted(SPRINKLER_EDGES)).fit(SPRINKLER_ROWS)
    counts = model.sample(20_000, random_state=0).value_counts()
    expected = 20_000 * np.exp(model.score_samples(counts.index.to_frame(index=False)))
    assert (np.abs(counts - expected) < 4.5 * np.sqrt(expected)).all()


def test_zero_probability_evidence_raises():
    model = BayesianNetwork([(0, 1), (1, 2)], prior=None).fit([[0, 0, 0], [1, 1, 1]])
    rows = [[1, 1, 1], [1, 1, np.nan], [0, 1, np.nan]]
    assert_allclose(model.score_samples(rows), [np.log(0.5), np.log(0.5), -np.inf])
    for call in model.transform, lambda rows: model.query(rows, 2):
        with pytest.raises(ValueError, match=r"row 2 .* probability zero"):
            call(rows)


def test_a_few_rows_of_noise_get_few_edges():
    rows = np.random.default_rng(0).integers(3, size=(30, 40))
    assert len(BayesianNetwork(random_state=0).fit(rows).edges_) < 20


def test_fit_is_accurate_with_half_the_values_missing(data_directory):
    from pgmpy.readwrite import BIFReader

    reference = BayesianNetwork.from_pgmpy(
        BIFReader(str(data_directory / "networks/child.bif")).get_model()
    )
    model = BayesianNetwork(random_state=0).fit(
        mask_cells(reference.sample(5000, random_state=0), 0.5)
    )
    test_rows = reference.sample(5000, random_state=1)
    assert reference.score(test_rows) - model.score(test_rows) < 0.3


@pytest.mark.parametrize(("n_states", "missing_rate"), [(2, 0.0), (2, 0.2), (3, 0.2)])
def test_purely_interacting_parents_are_found(n_states, missing_rate):
    rng = np.random.default_rng(0)
    rows = rng.integers(n_states, size=(1500, 30))
    rows[:, 1:10] = np.where(rng.random((1500, 9)) < 0.7, rows[:, :1], rows[:, 1:10])
    rows[:, 20] = (rows[:, 3] + rows[:, 25] + (rng.random(1500) < 0.15)) % n_states
    model = BayesianNetwork(random_state=0).fit(mask_cells(rows, missing_rate))
    assert set(model.blankets_[20]) >= {3, 25}
    assert len(model.edges_) <= 11 + 2  # One or two of the 435 pairs may be false positives.
