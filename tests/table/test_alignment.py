import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm import BayesianNetwork, GibbsImputer, LatentClassModel, ParzenDensity
from skmbm.table import Schema
from skmbm.table.alignment import align_rows

TABLE = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (60, 3)), columns=["u", "v", "w"])


def test_bounds_are_matched_by_label_also_after_a_copy():
    imputer = GibbsImputer(conditional="linear", max_value=pd.Series({"w": 9, "u": 7, "v": 8}))
    assert_array_equal(copy.deepcopy(imputer).fit(TABLE).bounds_[1], [7, 8, 9])
    assert_array_equal(imputer.fit(TABLE.to_numpy()).bounds_[1], [9, 7, 8])
    with pytest.raises(ValueError, match="In max_value: There is no column 'z'"):
        imputer.set_params(max_value=pd.Series({"z": 1})).fit(TABLE)


def test_masks_and_markers_are_matched_by_label():
    schema = Schema.learn(
        TABLE,
        categorical_features=pd.Series({"w": True, "v": False, "u": False}),
        missing_values=pd.Series({"v": 0}),
    )
    assert_array_equal(schema.n_labels, [0, 0, 3])
    assert [column.missing_markers for column in schema.columns] == [(), (0,), ()]


@pytest.mark.parametrize(
    "estimator",
    [GibbsImputer(conditional="linear"), ParzenDensity(), BayesianNetwork(), LatentClassModel(2)],
    ids=type,
)
def test_sample_weight_is_matched_by_index(estimator):
    weights = 1.0 + 5 * TABLE.u
    expected, actual = (
        estimator.set_params(random_state=0).fit(TABLE, sample_weight=w).score_samples(TABLE)
        for w in (weights.to_numpy(), weights.sort_values())
    )
    assert_allclose(actual, expected)


def test_series_with_other_labels_is_positional_or_rejected():
    table = TABLE.set_axis(TABLE.index + 100)
    assert_array_equal(align_rows(TABLE.u, table, strict=True), TABLE.u)
    assert_array_equal(align_rows(TABLE.u[::-1], table), TABLE.u[::-1])
    with pytest.raises(ValueError, match="each label of X's index"):
        align_rows(TABLE.u[::-1], table, strict=True)


def test_copy_keeps_a_series_attribute_of_a_subclass():
    imputer = GibbsImputer()
    imputer.summaries = [TABLE.mean().rename("mean").astype("Float32")]
    pd.testing.assert_series_equal(copy.deepcopy(imputer).summaries[0], imputer.summaries[0])
