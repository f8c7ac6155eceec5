"""Mixed categorical and numeric networks, on skewed, rare, rescaled and weighted data."""

import numpy as np
import pandas as pd
import pytest
from network_cases import SPRINKLER_EDGES, make_sprinkler_data
from numpy.testing import assert_allclose, assert_array_equal

from skmbm import BayesianNetwork
from skmbm.network.nodes import ProbabilityTable
from tests.masking import mask_cells


def make_mixed_sprinkler_data(n_rows):
    rows = make_sprinkler_data(n_rows)
    noise = np.random.default_rng(1).normal(size=n_rows)
    return rows.assign(puddle=3.0 * (rows["wet"] == "yes") + noise)


def make_dose_data(n_rows=600):
    rng = np.random.default_rng(0)
    dose = 2 * rng.integers(10, size=n_rows)
    cured = rng.random(n_rows) < dose / 20
    noise = rng.normal(size=(2, n_rows))
    return pd.DataFrame(
        {"weight": dose + noise[0], "dose": dose, "cured": cured, "response": 3 * dose + noise[1]}
    )


def test_categorical_nodes_keep_tables_in_a_mixed_network():
    rows = mask_cells(make_mixed_sprinkler_data(2000), 0.15)
    model = BayesianNetwork(random_state=0).fit(rows)
    assert set(model.edges_) == SPRINKLER_EDGES | {("wet", "puddle")}
    assert set(model.tables_) == set(make_sprinkler_data(1))
    assert_allclose(model.tables_["slippery"], [[0.9, 0.1], [0.2, 0.8]], atol=0.05)
    query_rows = rows[:2].assign(
        wet=None, slippery=None, rain=None, sprinkler=None, puddle=[-1.0, 4.0]
    )
    assert_allclose(
        model.query(query_rows, "slippery").pmf("yes"), model.tables_["slippery"][:, 1], 0.1
    )


def test_tables_count_every_row_and_are_unbiased_under_mar():
    rows = make_mixed_sprinkler_data(8000)[["wet", "slippery", "puddle"]]
    options = {"edges": [("wet", "slippery"), ("wet", "puddle")], "random_state": 0}
    model = BayesianNetwork(max_kernels=400, **options).fit(rows)
    categorical_model = BayesianNetwork([("wet", "slippery")]).fit(rows[["wet", "slippery"]])
    assert_allclose(model.tables_["slippery"], categorical_model.tables_["slippery"])
    assert "weighted sample of 400" in model.notes_[0]
    missing_mask = (rows["puddle"] > 1.5) & (np.arange(8000) % 2 == 0)  # Leaves 39% wet, of 54%.
    model.fit(rows.assign(wet=rows["wet"].mask(missing_mask)))
    assert_allclose(model.tables_["wet"], categorical_model.tables_["wet"], atol=0.03)


def test_fractional_states_interpolate_a_table():
    table = np.random.default_rng(0).dirichlet(np.ones(2), size=(3, 4))
    states = np.array([[0.25, 1, 0], [1.5, 2.25, 0], [7, -3, 0], [2, 3, 0]])
    corners = 0.5 * table[1, 2] + 0.25 * table[2, 2] + 0.25 * table[2, 3]
    expected = [0.75 * table[0, 1] + 0.25 * table[1, 1], corners, table[2, 0], table[2, 3]]
    assert_allclose(ProbabilityTable(table).compute_expectations(states), expected)


@pytest.mark.parametrize("columns", [["dose", "cured"], ["dose", "cured", "response"]])
def test_unseen_ordinal_value_is_interpolated(columns):
    model = BayesianNetwork([("dose", child) for child in columns[1:]]).fit(
        make_dose_data()[columns]
    )
    query_rows = pd.DataFrame({"dose": [16, 16.5, 18, 25], "cured": None, "response": np.nan})[
        columns
    ]
    at_16, interpolated, at_18, extrapolated = model.query(query_rows, "cured").pmf(True)
    assert_allclose([interpolated, extrapolated], [0.75 * at_16 + 0.25 * at_18, at_18])
    imputed = model.set_output(transform="pandas").transform(query_rows)
    assert_array_equal(imputed["dose"], query_rows["dose"])
    if "response" in columns:
        assert_allclose(imputed["response"], 3 * query_rows["dose"], atol=1.5)


def test_unseen_ordinal_value_is_evidence_about_its_parent():
    rows = make_dose_data()[["weight", "dose"]]
    model = BayesianNetwork([("weight", "dose")], n_chains=64, random_state=0).fit(rows)
    assert model.transform(pd.DataFrame({"weight": [np.nan], "dose": 5}))[0, 0] == pytest.approx(
        5, abs=0.7
    )
    categorical_model = BayesianNetwork(
        model.edges, categorical_features=["dose"], random_state=0
    ).fit(rows)
    distribution = categorical_model.query(
        pd.DataFrame({"weight": np.nan, "dose": [5, np.nan]}), "weight"
    )
    assert_array_equal(*distribution.mean())


@pytest.mark.parametrize("missing_rate", [0.0, 0.15])
def test_rescaling_columns_keeps_the_graph(missing_rate):
    rows = make_dose_data(250).astype(float)
    rows["cost"] = np.exp(rows["weight"] / 6 + np.random.default_rng(1).normal(0, 0.5, 250))
    rows = mask_cells(rows, missing_rate)
    model = BayesianNetwork(random_state=0)
    edges = model.fit(rows).edges_
    assert len(edges) >= 4
    assert model.fit(rows * [2.54, 0.1, 0.3, 1e-6, 1e4 / 3]).edges_ == edges


def test_purely_interacting_numeric_parents_are_found():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 8))
    rows[:, 4] = np.abs(rows[:, 4] + 3) * np.sign(rows[:, 1] * rows[:, 6])
    model = BayesianNetwork(random_state=0).fit(mask_cells(rows, 0.05))
    assert set(model.blankets_[4]) == {1, 6}


def test_skewed_and_zero_inflated_columns_keep_their_bounds_and_means():
    rng = np.random.default_rng(0)
    z, income, cost = rng.normal(size=(3, 600))
    paid = rng.random(600) < 0.3
    rows = pd.DataFrame({"income": np.exp(z + 0.5 * income), "z": z, "cost": np.exp(cost) * paid})
    model = BayesianNetwork([("income", "z"), ("z", "cost")], random_state=0).fit(rows)
    samples = model.sample(20_000)
    assert (samples["income"].min() > 0, samples["cost"].min()) == (True, 0)
    assert_allclose(samples[["income", "cost"]].mean(), rows[["income", "cost"]].mean(), rtol=0.08)
    query_rows = rows[:150].assign(income=np.nan, cost=np.nan)
    imputed = model.transform(query_rows)
    distribution = model.query(query_rows, "income")
    expected_mean = np.exp(z[:150] + 0.125).mean()
    assert_allclose([imputed[:, 0].mean(), distribution.mean().mean()], expected_mean, rtol=0.1)
    assert distribution.ppf(0.001).min() > 0
    assert min(imputed[:, 2].min(), model.query(query_rows[:5], "cost").ppf(0.001).min()) == 0
    grid = np.geomspace(1e-3, 1e3, 500)
    densities = np.exp(
        model.score_samples(pd.DataFrame({"income": grid, "z": np.nan, "cost": np.nan}))
    )
    assert np.trapezoid(densities, grid) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("columns", [list(make_sprinkler_data(1)), ["wet", "rain", "puddle"]])
def test_a_weight_of_two_counts_as_two_rows(columns):
    rows = mask_cells(make_mixed_sprinkler_data(200)[columns], 0.1)
    repeat_counts = np.random.default_rng(0).integers(4, size=200)
    weighted = BayesianNetwork(random_state=0).fit(rows, sample_weight=repeat_counts)
    repeated = BayesianNetwork(random_state=0).fit(rows.loc[rows.index.repeat(repeat_counts)])
    assert weighted.edges_ == repeated.edges_ != []
    assert_allclose(weighted.score_samples(rows), repeated.score_samples(rows))


@pytest.mark.parametrize("factor", [0.37, 1e7 / 3])
def test_fractional_and_huge_weights(factor):
    counts = mask_cells(make_sprinkler_data(4000), 0.1).value_counts(dropna=False)
    rows = counts.index.to_frame(index=False)
    model = BayesianNetwork(max_parents=2, random_state=0).fit(rows, sample_weight=factor * counts)
    assert set(map(frozenset, model.edges_)) >= set(map(frozenset, SPRINKLER_EDGES))
    assert model.query(rows[:1].assign(**dict.fromkeys(rows)), "rain").pmf("yes")[
        0
    ] == pytest.approx(0.3, abs=0.03)


def test_common_labels_among_unique_ones_inform_a_table():
    rng = np.random.default_rng(0)
    student = rng.random(600) < 0.3
    employer = np.where(student, "student", [f"firm {i // 2 if i < 40 else i}" for i in range(600)])
    rows = pd.DataFrame({"employer": employer, "young": student ^ (rng.random(600) < 0.1)})
    model = BayesianNetwork(random_state=0).fit(rows)
    query_rows = pd.DataFrame({"employer": ["student", "firm 3", "firm 599"], "young": None})
    assert_allclose(model.query(query_rows, "young").pmf(True), [0.9, 0.1, 0.1], atol=0.06)


@pytest.mark.parametrize(
    ("columns", "name", "value"),
    [
        (["wet", "rain"], "trend", None),
        (["wet", "rain"], "n_init", 3),
        (["puddle"], "prior", 1.0),
        (["wet", "puddle"], "tol", 1e-3),
        (["puddle"], "max_tries", 5),
    ],
)
def test_unused_parameter_warns(columns, name, value):
    with pytest.warns(UserWarning, match=f"{name} has no effect"):
        BayesianNetwork(**{name: value}).fit(make_mixed_sprinkler_data(30)[columns])


def test_rare_category_gets_its_edge_when_rows_are_subsampled():
    rng = np.random.default_rng(0)
    rare = np.arange(50_000) < 40
    rows = pd.DataFrame({"x": rng.normal(size=50_000) + 5 * rare, "rare": rare})
    model = BayesianNetwork(random_state=0).fit(rows.assign(noise=rng.normal(size=50_000)))
    assert (model.blankets_["rare"], model.blankets_["noise"]) == (["x"], [])
    query_rows = pd.DataFrame({"x": [np.nan, 5.5], "rare": None, "noise": np.nan})
    prior, posterior = model.query(query_rows, "rare").pmf(True)
    assert posterior > 0.8
    assert prior < 0.01
