"""The estimator contract, for table nodes and Parzen nodes."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from network_cases import make_sprinkler_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_checks

from skmbm import BayesianNetwork
from skmbm._runtime import parallel
from skmbm.network.tables import network
from tests.masking import mask_cells

CATEGORICAL_ROWS = mask_cells(make_sprinkler_data(120), 0.25)
MIXED_ROWS = CATEGORICAL_ROWS[["rain", "wet"]].assign(
    depth=mask_cells(
        (make_sprinkler_data(120)["wet"] == "yes") + np.random.default_rng(1).random(120), 0.25, 1
    )
)
parametrize_node_types = pytest.mark.parametrize(
    "rows", [CATEGORICAL_ROWS, MIXED_ROWS], ids=["tables", "parzen"]
)
FAST_ESTIMATOR = BayesianNetwork(max_parents=1, search_effort=0, trend=None, n_chains=2, n_sweeps=1)


@estimator_checks.parametrize_with_checks([FAST_ESTIMATOR])
def test_scikit_learn(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_set_output_transform_polars,
    ],
)
@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_names_and_set_output(check):
    check("BayesianNetwork", BayesianNetwork([(0, 1)], random_state=0))


@parametrize_node_types
def test_row_outputs_are_independent_of_batch_order_and_n_jobs(rows, monkeypatch):
    model = BayesianNetwork(n_chains=4, n_sweeps=2, random_state=0).fit(rows)

    def collect_outputs(model, rows):
        distribution = model.query(rows, rows.columns[-1])
        dispersion = distribution.std() if hasattr(distribution, "std") else distribution.entropy()
        return np.column_stack([model.transform(rows), model.score_samples(rows), dispersion])

    expected = collect_outputs(model, rows)
    assert_array_equal(
        collect_outputs(pickle.loads(pickle.dumps(model)), rows[::-1]), expected[::-1]
    )
    assert_array_equal(
        np.vstack([collect_outputs(model, rows[i : i + 1]) for i in range(6)]), expected[:6]
    )
    assert_array_equal(clone(model).set_params(n_jobs=2).fit_transform(rows), expected[:, :-2])
    monkeypatch.setattr(network, "_MIN_BLOCK_ROWS", 50)
    monkeypatch.setattr(parallel, "MAX_BATCH_CELL_COUNT", 2000 * 128)
    assert_array_equal(collect_outputs(model.set_params(n_jobs=2), rows), expected)


@parametrize_node_types
def test_observed_values_and_dtypes_are_preserved(rows):
    rows = rows.astype({"rain": "category"}).set_axis(rows.index[::-1])
    original = rows.copy()
    model = BayesianNetwork(random_state=0).set_output(transform="pandas")
    imputed = model.fit_transform(rows)
    pd.testing.assert_frame_equal(rows, original)
    pd.testing.assert_frame_equal(imputed.mask(rows.isna()), rows)
    assert imputed.notna().all(axis=None)
    assert model.sample(2).dtypes.equals(rows.dtypes)
    assert_array_equal(model.score_samples(pl.from_pandas(rows)), model.score_samples(rows))


@parametrize_node_types
def test_empty_constant_and_identifier_columns_have_no_effect(rows):
    extended_rows = rows.assign(
        empty=np.nan, constant=0.5, name=[f"row {i}" for i in range(len(rows))]
    )
    extended_rows.loc[0, "constant"] = np.nan
    model = BayesianNetwork(random_state=0).fit(extended_rows)
    assert [model.blankets_[name] for name in ("empty", "constant", "name")] == [[], [], []]
    assert model.transform(extended_rows)[0, -3:].tolist() == [0, 0.5, "row 0"]
    assert model.query(extended_rows, "constant").mode()[0] == 0.5
    assert model.sample(1)["constant"][0] == 0.5
    reference_model = BayesianNetwork(model.edges_, random_state=0).fit(rows)
    assert_allclose(model.score(extended_rows), reference_model.score(rows), atol=0.05)


@pytest.mark.parametrize("rows", [[[1.0, np.nan]], [[0.5, 1.5], [0.25, np.nan]], [[np.nan]] * 2])
@pytest.mark.parametrize("hidden", [None, {"h": 3}])
def test_tiny_tables(rows, hidden):
    model = BayesianNetwork(hidden=hidden, random_state=0).fit(rows)
    assert np.isfinite(model.transform(rows)).all()
    assert np.isfinite(model.score(rows))


def test_low_cardinality_integers_are_categorical():
    rows = np.random.default_rng(0).integers(3, size=(50, 2))
    assert BayesianNetwork([]).fit(rows).labels_by_column_[0].tolist() == [0, 1, 2]
    assert BayesianNetwork([], max_categories=2).fit(rows).tables_ is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"edges": [("rain", "wet"), ("wet", "coin"), ("coin", "rain")]},
            "cycle: .*'rain' -> 'wet'",
        ),
        ({"required_edges": [("rain", "rain")]}, "required_edges has a cycle"),
        ({"edges": [("rain", "snow")]}, "In edges: There is no column 'snow'"),
        ({"edges": ("rain", "wet")}, r"\(parent, child\) pairs"),
        ({"edges": [], "max_parents": 2}, "edges fixes the graph"),
        ({"required_edges": [(0, 1)], "forbidden_edges": [(0, 1)]}, "required and forbidden"),
        ({"required_edges": [(0, 1), (2, 1)], "max_parents": 1}, "'rain' has 2 required parents"),
        ({"hidden": {"rain": 2}}, "name of a column"),
        ({"hidden": ["h"]}, "number of states"),
        ({"hidden": {"h": 1}}, r"hidden\['h'\] must be an integer"),
        ({"prior": None}, "needs a prior"),
        ({"prior": 0}, "prior must be"),
        ({"edges": [], "criterion": "bic"}, "criterion would have no effect"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"sampler": "gibbs"}, "sampler must be one of"),
    ],
)
def test_invalid_parameters_raise(options, message):
    model = BayesianNetwork(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(CATEGORICAL_ROWS)
    with pytest.raises(NotFittedError):
        model.to_networkx()


def test_size_limits_raise():
    rows = np.random.default_rng(0).integers(10, size=(100, 101))
    with pytest.raises(ValueError, match=r"too large for memory.* 0 with its 100 parents"):
        BayesianNetwork([(j, 0) for j in range(1, 101)]).fit(rows)
    with pytest.raises(ValueError, match="up to 12 nodes"):
        BayesianNetwork(algorithm="em-per-graph").fit(rows)
    with pytest.raises(ValueError, match="up to 100 nodes"):
        BayesianNetwork().fit(rows + np.linspace(0, 1, 100)[:, None])
