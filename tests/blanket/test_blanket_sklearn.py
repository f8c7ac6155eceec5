"""scikit-learn's estimator checks, and the same invariances on incomplete rows."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import estimator_checks, get_tags

from skmbm import GibbsImputer, MarkovBlanketModel
from tests.masking import mask_cells

FAMILIES = {
    "auto": {},
    "linear": {"conditional": "linear"},
    "mixture": {"conditional": "mixture"},
    "parzen": {"conditional": "parzen", "n_chains": 4, "order": "random"},
    "by_column": {
        "conditional": {0: "linear", 1: "parzen", 2: "mixture"},
        "blankets": {3: [0, 1]},
        "n_chains": 4,
    },
}


def make_incomplete_table(n_rows=120, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n_rows)
    table = np.c_[x, x**2, np.sin(2 * x), np.digitize(x, [-0.5, 0.5])]
    table[:, :3] += 0.2 * rng.normal(size=(n_rows, 3))
    return mask_cells(table, 0.25, rng)


@estimator_checks.parametrize_with_checks([GibbsImputer(), MarkovBlanketModel()])
def test_estimator_checks(estimator, check):
    assert not get_tags(estimator).non_deterministic
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_global_output_transform_pandas",
        "check_global_set_output_transform_polars",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_checks_outside_the_default_suite(check):
    getattr(estimator_checks, check)("GibbsImputer", GibbsImputer())


def test_the_model_checks_column_names():
    estimator_checks.check_dataframe_column_names_consistency("model", MarkovBlanketModel())


@pytest.mark.parametrize("options", FAMILIES.values(), ids=FAMILIES)
def test_imputation_is_invariant_to_row_order_and_batch(options):
    X = make_incomplete_table()
    options = options | {"categorical_features": [3], "random_state": 0}
    imputer = GibbsImputer(**options).fit(X)
    imputed = imputer.transform(X)
    order = np.random.default_rng(0).permutation(len(X))
    assert not np.isnan(imputed).any()
    assert_array_equal(imputer.transform(X[order]), imputed[order])
    assert_array_equal(imputer.transform(X[7:30]), imputed[7:30])
    assert_array_equal([imputer.transform(X[[i]])[0] for i in range(25)], imputed[:25])
    assert_array_equal(pickle.loads(pickle.dumps(imputer)).transform(X), imputed)
    assert_array_equal(GibbsImputer(n_jobs=2, **options).fit_transform(X), imputed)


def test_estimators_as_conditionals_are_invariant_too():
    X = make_incomplete_table()
    conditional = {0: Ridge(), 3: LogisticRegression()}
    imputer = GibbsImputer(conditional=conditional, categorical_features=[3], random_state=0)
    imputed = imputer.fit_transform(X)
    assert_allclose([imputer.transform(X[[i]])[0] for i in range(15)], imputed[:15], rtol=1e-9)
    assert not hasattr(conditional[0], "coef_")


def test_memory_mapped_model_matches_across_threads(tmp_path):
    X = make_incomplete_table()
    imputer = GibbsImputer(categorical_features=[3], random_state=0).fit(X)
    joblib.dump(imputer, tmp_path / "imputer")
    loaded = joblib.load(tmp_path / "imputer", mmap_mode="r")
    with ThreadPoolExecutor(4) as executor:
        for imputed in executor.map(loaded.transform, 8 * [X]):
            assert_array_equal(imputed, imputer.transform(X))
