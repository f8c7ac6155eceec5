"""Rows in which a detected rule has no finite solution for the missing value."""

import numpy as np
import pandas as pd
import pytest

from skmbm import GibbsImputer
from tests.masking import mask_cells

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_logarithm_table(rng):
    gain = rng.lognormal(size=200).round(4)
    table = pd.DataFrame({"gain": gain, "log_gain": np.log10(gain).round(5)})
    return table, [[-0.2, np.nan], [0, np.nan], [np.nan, 400]]


def make_ratio_table(rng):
    table = pd.DataFrame(rng.lognormal(3, 1, (200, 2)).round(2), columns=["cost", "count"])
    table["price"] = (table["cost"] / table["count"]).round(4)
    return table, [[5, 0, np.nan], [0, 0, np.nan], [5, np.nan, 0], [np.nan, 0, np.nan]]


@pytest.mark.parametrize("make_table", [make_logarithm_table, make_ratio_table])
def test_outputs_are_finite_where_a_rule_has_no_solution(make_table):
    table, rows = make_table(np.random.default_rng(0))
    imputer = GibbsImputer(random_state=0).fit(mask_cells(table, 0.1))
    assert len(imputer.rules_) == 1
    X = pd.DataFrame(rows, columns=table.columns)
    outputs = [
        imputer.transform(X),
        imputer.transform_std(X),
        *imputer.transform_interval(X),
        *imputer.sample_imputations(X, 2),
    ]
    assert np.isfinite(np.array(outputs, float)).all()
    assert np.isfinite(imputer.score(pd.concat([X, table[:20]])))
