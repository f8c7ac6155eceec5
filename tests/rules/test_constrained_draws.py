"""The estimators' draws and new rows satisfy detected and declared rules."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm import GibbsImputer, MarkovBlanketModel
from tests.masking import mask_cells

ROW_COUNT = 400


def sample_tables(table, **options):
    model = MarkovBlanketModel(random_state=0, **options).fit(table)
    return *GibbsImputer(random_state=0, **options).fit(table).sample_imputations(
        table, 2
    ), model.sample(200)


def test_detected_rules():
    rng = np.random.default_rng(0)
    (a, b) = rng.poisson(8, (2, ROW_COUNT)) * 1.0
    town = rng.integers(20, size=ROW_COUNT)
    start = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(3000, size=ROW_COUNT), "D")
    table = pd.DataFrame({"a": a, "b": b, "total": a + b, "start": start}).assign(
        end=start + pd.to_timedelta(rng.geometric(0.3, ROW_COUNT), "D"),
        town=[f"t{t}" for t in town],
        region=[f"r{t % 10}" for t in town],
    )
    for t in sample_tables(mask_cells(table, 0.25, rng)):
        assert_array_equal(t.a + t.b, t.total)
        assert (t[["a", "b"]] % 1 == 0).all().all()
        assert (t.start <= t.end).all()
        assert (t.town.str[-1] == t.region.str[-1]).all()


def test_declared_rules():
    rng = np.random.default_rng(0)
    is_employed = rng.random(ROW_COUNT) < 0.6
    level = rng.lognormal(size=ROW_COUNT)
    table = pd.DataFrame(
        {"job": np.where(is_employed, "yes", "no"), "x": rng.normal(2, 1, ROW_COUNT)}
    )
    table = table.assign(
        hours=np.where(is_employed, rng.normal(35, 5, ROW_COUNT), np.nan), square=table.x**2
    )
    table = mask_cells(table, 0.2, rng)
    table["limit"] = rng.choice([0.3, 0.6], ROW_COUNT)
    table["level"] = np.where(level < table.limit, np.nan, level)
    *draws, new_rows = sample_tables(
        table,
        derived={"square": lambda d: d["x"] ** 2},
        applies={"hours": lambda d: d["job"] == "yes"},
        censored={"level": (None, "limit")},
        passthrough=["limit"],
    )
    for completed in *draws, new_rows:
        assert_allclose(completed.square, completed.x**2, rtol=1e-5)
        assert_array_equal(completed.hours.notna(), completed.job == "yes")
    for completed in draws:
        assert completed.level.between(0, table.limit)[table.level.isna()].all()
    assert new_rows.limit.isna().all()
    assert (new_rows.level < 0.3).mean() == pytest.approx((level < 0.3).mean(), abs=0.08)


def test_new_rows_are_not_restricted_to_censoring_interval():
    level = np.random.default_rng(0).lognormal(size=(ROW_COUNT, 2))
    table = np.where(level < [0.5, 0], np.nan, level)
    new_rows = MarkovBlanketModel(censored={0: (None, 0.5)}, random_state=0).fit(table).sample(1000)
    assert (new_rows[:, 0] < 0.5).mean() == pytest.approx(np.isnan(table[:, 0]).mean(), abs=0.07)
