import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm import GibbsImputer

pytestmark = pytest.mark.parametrize("shift_inside", [False, True])


def draw_shifted(table, shift, shift_inside, **options):
    imputer = GibbsImputer(random_state=0, **options).fit(table)
    return imputer.sample_imputations(table, 1, shift=shift, shift_inside=shift_inside)[0]


@pytest.fixture
def costs():
    rng = np.random.default_rng(0)
    cost = rng.lognormal(size=150)
    table = pd.DataFrame({"cost": cost, "price": cost + rng.exponential(size=150)})
    return table.mask(rng.random(table.shape) < 0.25)


def test_shift_passes_learned_bounds_and_orders(costs, shift_inside):
    draw = draw_shifted(costs, {"price": -100}, shift_inside)
    assert (draw.price[costs.price.isna()] < -70).all()
    assert np.isfinite(draw).all(axis=None)


def test_shift_stops_at_declared_bounds(costs, shift_inside):
    draw = draw_shifted(costs, {"price": -100}, shift_inside, min_value={"price": -1})
    assert_array_equal(draw.price[costs.price.isna()], -1)
    draw = draw_shifted(costs, {"cost": 100}, shift_inside, censored={"cost": (None, 0.05)})
    assert_allclose(draw.cost[costs.cost.isna()], 0.05)


def test_series_is_matched_by_index(costs, shift_inside):
    amounts = pd.Series(np.arange(150.0))
    expected = draw_shifted(costs, {"price": amounts.to_numpy()}, shift_inside)
    assert draw_shifted(costs, {"price": amounts[::-1]}, shift_inside).equals(expected)


def test_shift_keeps_derived_columns(shift_inside):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(10, 1, (200, 2)), columns=["width", "height"])
    table = table.assign(area=table.width * table.height, is_wide=1.0 * (table.width > 10))
    table = table.mask(rng.random(table.shape) < 0.3)
    derived = {"area": lambda c: c["width"] * c["height"], "is_wide": lambda c: c["width"] > 10}
    draw = draw_shifted(table, {"width": 5}, shift_inside, derived=derived)
    assert_allclose(draw.area, draw.width * draw.height, rtol=1e-4)
    assert_array_equal(draw.is_wide, draw.width > 10)
    is_free = table[["width", "height", "is_wide"]].isna().all(axis=1)
    assert draw.width[is_free].mean() > 13


@pytest.mark.parametrize("amount", [-15, 15])
def test_shift_keeps_applicability(shift_inside, amount):
    rng = np.random.default_rng(0)
    age = rng.normal(20, 8, 200)
    table = pd.DataFrame({"age": age, "wage": np.where(age > 18, rng.normal(9, 1, 200), np.nan)})
    table = table.mask(rng.random(table.shape) < 0.3)
    applies = {"wage": lambda columns: columns["age"] > 18}
    draw = draw_shifted(table, {"age": amount}, shift_inside, applies=applies)
    assert_array_equal(draw.wage.notna(), draw.age > 18)
    assert np.sign(amount) * (draw.age[table.isna().all(axis=1)].mean() - 18) > 5
