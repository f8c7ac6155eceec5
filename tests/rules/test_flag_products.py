"""A column that is the product of a number and a 0/1 flag."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from skmbm import GibbsImputer
from tests.masking import mask_cells


def make_table(row_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=row_count), "arm": rng.integers(0, 2, row_count)})
    table["product"] = table.x * table.arm
    return table.assign(y=table.sum(axis=1) + rng.normal(size=row_count)).astype(float)


def fit_slopes(table):
    return np.linalg.lstsq(table.assign(y=1.0), table.y)[0][:3]


def test_fills_and_draws_obey_the_product_under_any_mask():
    X = mask_cells(make_table(300), 0.25)
    imputer = GibbsImputer(random_state=0).set_output(transform="pandas").fit(X)
    assert list(map(str, imputer.rules_)) == ["product = x * arm"]
    draws = list(imputer.sample_imputations(X, 2))
    for table in imputer.transform(X), *draws:
        assert_allclose(table["product"], table.x * table.arm, atol=1e-6, equal_nan=False)
    # Where the flag is 0, the product says nothing about the number.
    is_free = X.x.isna() & (X.arm == 0) & (X["product"] == 0)
    assert draws[0].x[is_free].std() > 0.5


@pytest.mark.parametrize("factor", ["x", "arm"])
def test_imputations_keep_the_slopes(factor):
    table = make_table(1500)
    X = table.copy()
    is_missing = np.random.default_rng(1).random(len(X)) < expit(table.y / 2 - 1)
    X.loc[is_missing, [factor, "product"]] = np.nan
    imputer = GibbsImputer(random_state=0).set_output(transform="pandas").fit(X)
    slopes = np.mean([fit_slopes(draw) for draw in imputer.sample_imputations(X, 3)], axis=0)
    assert_allclose(slopes, fit_slopes(table), atol=0.15)  # Over 0.3 off without the rule.


def test_a_column_that_is_only_zero_with_the_flag_is_not_a_product():
    table = make_table(200)
    table["product"] = table.arm * table.y
    imputer = GibbsImputer(random_state=0).fit(table.drop(columns="y"))
    assert not any("*" in str(rule) for rule in imputer.rules_)
