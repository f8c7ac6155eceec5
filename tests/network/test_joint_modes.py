"""Imputed labels are the jointly most probable ones, as found by enumeration."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm import BayesianNetwork, LatentClassModel

NAMES = list("pqrs")


def simulate_labels(rng, row_count=600):
    classes = rng.integers(4, size=row_count)
    cumulative = rng.dirichlet(np.full(3, 0.4), (4, len(NAMES))).cumsum(axis=2)
    codes = (rng.random((row_count, len(NAMES), 1)) > cumulative[classes, :, :2]).sum(axis=2)
    return pd.DataFrame(np.array(list("abc"))[codes], columns=NAMES)


@pytest.mark.parametrize(
    "model",
    [
        BayesianNetwork([("p", "q"), ("q", "r"), ("s", "r")]),
        BayesianNetwork([("cause", name) for name in NAMES], hidden={"cause": 4}, tol=1e-3),
        LatentClassModel(4, n_init=2),
    ],
    ids=["tables", "hidden", "latent"],
)
def test_fills_maximize_the_joint_probability(model):
    model.set_params(random_state=0).set_output(transform="pandas")
    model.fit(simulate_labels(np.random.default_rng(0)))
    combinations = pd.DataFrame(product("abc", repeat=len(NAMES)), columns=NAMES)
    query = pd.DataFrame(product([None, *"abc"], repeat=len(NAMES)), columns=NAMES)
    is_compatible = (
        (query.to_numpy()[:, None] == combinations.to_numpy()) | query.isna().to_numpy()[:, None]
    ).all(axis=2)
    expected = np.where(is_compatible, model.score_samples(combinations), -np.inf).max(axis=1)
    filled = model.transform(query)
    assert_allclose(model.score_samples(filled), expected)
    assert_array_equal(model.transform(query[::-7]), filled[::-7])
    marginal_modes = query.fillna(pd.DataFrame({n: model.query(query, n).mode() for n in NAMES}))
    assert (model.score_samples(marginal_modes) < expected - 0.1).any()


def test_network_with_numeric_nodes_fills_the_joint_mode():
    rng = np.random.default_rng(0)
    product_names = rng.choice(["tea", "pen", "ink", "pad"], 600, p=[0.4, 0.2, 0.2, 0.2])
    X = pd.DataFrame({"product": product_names, "weight": rng.normal(size=600)})
    X["aisle"] = np.where(product_names == "tea", "food", "office")
    model = BayesianNetwork([("aisle", "product")], random_state=0).set_output(transform="pandas")
    filled = model.fit(X).transform(X.head(5).assign(product=None, aisle=None))
    assert set(zip(filled["product"], filled.aisle, strict=True)) == {("tea", "food")}
