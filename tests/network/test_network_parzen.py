"""Networks of Parzen conditionals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning

from skmbm import BayesianNetwork
from tests.masking import mask_cells

GRID = np.linspace(-6, 9, 241)
GRID_STEP = GRID[1] - GRID[0]


def make_chain_data(n_rows, seed=0):
    """Sample a -> b -> c, where b is independent of the sign of a."""
    a, *noise = np.random.default_rng(seed).standard_normal((3, n_rows))
    b = 1.5 * np.abs(a) + 0.3 * noise[0]
    return pd.DataFrame({"a": a, "b": b, "c": b + 0.4 * noise[1]})


def fit_chain(**options):
    return BayesianNetwork([("a", "b"), ("b", "c")], random_state=0, **options).fit(
        make_chain_data(100)
    )


def evaluate_log_joint_on_grid(model, c):
    """Return log p(a, b, c) on the grid, from complete rows, which need no sampling."""
    a, b = np.meshgrid(GRID, GRID, indexing="ij")
    rows = pd.DataFrame({"a": a.ravel(), "b": b.ravel(), "c": c})
    return model.score_samples(rows).reshape(a.shape)


@pytest.mark.parametrize("trend", [None, "linear"])
@pytest.mark.parametrize("sampler", ["slice", "rejection"])
def test_samplers_match_quadrature(sampler, trend):
    model = fit_chain(sampler=sampler, trend=trend, n_chains=400, n_sweeps=8)
    row = pd.DataFrame({"a": [np.nan], "b": np.nan, "c": 2.0})
    log_joint = evaluate_log_joint_on_grid(model, 2.0)
    log_total = logsumexp(log_joint)
    assert_allclose(model.score_samples(row), log_total + 2 * np.log(GRID_STEP), atol=0.05)
    for axis, name in enumerate("ab"):
        masses = np.exp(log_joint - log_total).sum(axis=1 - axis)
        mean = masses @ GRID
        std_error = np.sqrt(masses @ (GRID - mean) ** 2 / 400)
        assert abs(model.transform(row)[0, axis] - mean) < 3 * std_error
        actual = model.query(row, name).cdf(GRID[:, None] + GRID_STEP / 2)[:, 0]
        assert np.abs(actual - masses.cumsum()).max() < 3 * 0.5 / np.sqrt(400)
    low, middle, high = model.query(row, "a").pdf([[-1.2], [0.0], [1.2]])
    assert min(low, high) > 5 * middle


def test_density_integrates_to_one():
    model = fit_chain(max_kernels=None)
    rows = pd.DataFrame(
        {"a": np.repeat(GRID, len(GRID)), "b": np.tile(GRID, len(GRID)), "c": np.nan}
    )
    assert_allclose(np.exp(model.score_samples(rows)).sum() * GRID_STEP**2, 1, atol=0.01)


def test_slice_sampling_moves_where_rejection_stalls():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((200, 1)) + 0.02 * rng.standard_normal((200, 5))
    model = BayesianNetwork([(0, j) for j in range(1, 5)], random_state=0).fit(rows)
    row = [[np.nan, 0.45, 0.55, 0.45, 0.55]]
    grid = np.linspace(0.3, 0.7, 400)
    masses = np.exp(model.score_samples(np.column_stack([grid, np.tile(row[0][1:], (400, 1))])))
    assert_allclose(model.transform(row)[0, 0], masses @ grid / masses.sum(), atol=0.005)
    with pytest.warns(ConvergenceWarning, match="max_tries=100"):
        model.set_params(sampler="rejection").transform(row)


def test_posterior_of_narrow_modes_preserves_their_weights():
    rng = np.random.default_rng(0)
    values = rng.choice([0.0, 1.0, 10.0], 300, p=[0.2, 0.5, 0.3]) + 1e-3 * rng.standard_normal(300)
    model = BayesianNetwork([], random_state=0).fit(values[:, None])
    actual = model.query([[np.nan]], 0).cdf([[0.5], [5.0]])[:, 0]
    assert_allclose(actual, [np.mean(values < 0.5), np.mean(values < 5)], atol=3 * 0.5 / 128**0.5)


@pytest.mark.parametrize("missing_rate", [0.0, 0.2])
def test_a_mixed_structure_is_recovered(missing_rate):
    rng = np.random.default_rng(1)
    rows = make_chain_data(350).assign(noise=rng.standard_normal(350))
    rows["sign"] = np.where(rows["a"] + 0.3 * rng.standard_normal(350) > 0, "up", "down")
    model = BayesianNetwork(random_state=0).fit(mask_cells(rows, missing_rate))
    assert set(map(frozenset, model.edges_)) == set(map(frozenset, ["ab", "bc", ("a", "sign")]))
    query_rows = rows[:2].assign(a=[-1.5, 1.5], b=np.nan, c=np.nan, sign=None)
    imputed = model.set_output(transform="pandas").transform(query_rows)
    assert (
        imputed["sign"].tolist()
        == model.query(query_rows, "sign").mode().tolist()
        == ["down", "up"]
    )
    assert_allclose(imputed["c"], 2.25, atol=0.4)
    samples = model.sample(2000)
    assert samples["b"].corr(samples["a"].abs()) > 0.75
    with pytest.raises(ValueError, match="column 'a' holds numbers"):
        model.log_evidence(rows)


def test_rows_that_tie_in_one_family_are_not_duplicates():
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(200) < 0.7, 0, rng.integers(30, size=200))
    rows = np.column_stack([labels, rng.standard_normal(200)])
    model = BayesianNetwork([], categorical_features=[0], random_state=0).fit(rows)
    assert model.query(rows[:1], 0).pmf(0)[0] > 0.4  # Excluding ties gives about 1 / 30.


@pytest.mark.parametrize("has_fixed_edges", [True, False])
def test_hidden_parent_of_numeric_nodes_is_recovered(has_fixed_edges):
    rng = np.random.default_rng(0)
    cause = rng.random(200) < 0.4
    rows = 2.5 * cause[:, None] + rng.standard_normal((200, 4))
    edges = [("h", j) for j in range(4)]
    with config_context(transform_output="pandas"):
        model = BayesianNetwork(
            edges if has_fixed_edges else None, hidden={"h": 2}, random_state=0
        ).fit(rows)
    agreement = (model.query(rows, "h").mode() == cause).mean()
    assert max(agreement, 1 - agreement) > 0.95
    assert set(model.edges_) >= set(edges)
