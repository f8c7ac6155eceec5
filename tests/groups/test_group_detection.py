import warnings

import numpy as np
import pandas as pd
import pytest

from skmbm.groups.detection import warn_undeclared_groups
from skmbm.table import Schema


def detect_groups(table):
    schema = Schema.learn(table)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_undeclared_groups(schema.encode(table), schema.columns)
    return [str(warning.message).split("'")[1] for warning in caught]


def test_measurement_with_a_bell_shaped_histogram_is_not_a_group():
    rng = np.random.default_rng(0)
    pulse = rng.normal(70, 8, 900).astype(int)
    table = pd.DataFrame({"pulse": pulse, "y": rng.normal(size=200)[pulse] + rng.normal(size=900)})
    assert detect_groups(table) == []
    assert detect_groups(table.assign(pulse=rng.permutation(200)[pulse])) == ["pulse"]


@pytest.mark.parametrize(("name", "expected"), [("Hospital_ID", ["Hospital_ID"]), ("arm", [])])
def test_few_groups_are_recognised_by_the_column_name(name, expected):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 4, 400)
    table = pd.DataFrame({name: np.array(list("abcd"))[codes], "y": codes + rng.normal(size=400)})
    assert detect_groups(table) == expected
