import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from skmbm import GibbsImputer

rng = np.random.default_rng(0)
DAYS = pd.date_range("2021-01-01", periods=280)
IS_WEEKEND = DAYS.day_of_week > 4
TRUTH = pd.DataFrame({"day": DAYS, "constant": 1.0, "x": rng.normal(size=280)})
TRUTH["visits"] = TRUTH.x + 4 * IS_WEEKEND + 0.5 * rng.normal(size=280)
TRUTH["staff"] = np.where(rng.random(280) < 0.1 + 0.8 * IS_WEEKEND, "few", "many")
TABLE = TRUTH.mask(rng.random(TRUTH.shape) < [0.05, 0.1, 0, 0.3, 0.5])
QUERY_MASK = TABLE.visits.isna() & TABLE.day.notna()


@pytest.fixture(scope="module")
def imputer():
    return GibbsImputer(random_state=0).set_output(transform="pandas").fit(TABLE)


def test_fills_read_the_weekday(imputer):
    filled = pickle.loads(pickle.dumps(imputer)).transform(TABLE)
    assert (filled.visits - TRUTH.visits)[QUERY_MASK].std() < 0.7
    assert (filled.staff == TRUTH.staff)[TABLE.staff.isna()].mean() > 0.8
    assert filled.notna().all(axis=None)
    assert any("weekday of 'day'" in note for note in imputer.notes_)


def test_outputs_agree(imputer):
    rows = TABLE[QUERY_MASK]
    distribution = imputer.model_.query(rows, "visits")
    assert_allclose(distribution.mean(), imputer.transform(rows).visits, atol=1e-3)
    assert_allclose(distribution.std(), imputer.transform_std(rows)[:, 3], rtol=0.02)


def test_scores_read_the_weekday_but_not_for_the_date_itself(imputer):
    rows = pd.concat([TRUTH[:1], TRUTH[:1].assign(day=DAYS[1])]).assign(staff=None)
    scores = imputer.score_cells(rows, relative=True)
    assert scores.shape == rows.shape
    assert scores[0, 3] > scores[1, 3] + 3
    assert_allclose(*imputer.model_.query(rows, "day").mean())


def test_dates_without_a_cycle_are_not_expanded():
    table = TABLE.assign(visits=TABLE.visits - 4 * IS_WEEKEND).drop(columns="staff")
    assert GibbsImputer(random_state=0).fit(table).notes_ == []


def test_draws_read_the_weekday(imputer):
    (draw,) = imputer.sample_imputations(TABLE, 1, shift={"visits": 10})
    errors = (draw.visits - TRUTH.visits)[QUERY_MASK]
    assert errors.std() < 1
    assert errors.mean() == pytest.approx(10, abs=0.4)


def test_new_rows_read_the_weekday_of_their_dates(imputer):
    rows = imputer.model_.sample(300)
    effects = (rows.visits - rows.x).groupby(rows.day.dt.day_of_week > 4).mean()
    assert_allclose(effects, [0, 4], atol=0.4)


def test_calendar_is_combined_with_rules_and_bounds():
    table = TABLE.assign(total=TRUTH.x + TRUTH.visits, end=DAYS + pd.Timedelta(days=3))
    table = table.mask((table.index % 5 == 0)[:, None] & table.columns.isin(["total", "end"]))
    imputer = GibbsImputer(max_value={"visits": 20}, random_state=0).fit(table)
    (draw,) = imputer.sample_imputations(table, 1, shift={"visits": 100})
    assert any("weekday" in note for note in imputer.notes_)
    assert_allclose(draw.total, draw.x + draw.visits, atol=1e-6)
    assert draw.visits.max() == 20
    assert draw.notna().all(axis=None)
