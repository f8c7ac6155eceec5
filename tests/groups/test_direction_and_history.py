"""`direction`, and the training history of groups."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from grouped_tables import add_missing_values, create_imputer, make_schools, make_visits

from skmbm import GibbsImputer
from skmbm.table import wrap_table


def make_cohort(seed=0, group_count=20):
    """Return visits with a numeric and a categorical constant column."""
    visits = make_visits(group_count, seed=seed)
    patient = visits.index // 20
    return visits.assign(height=np.sin(patient), arm=np.array(["a", "b"])[patient % 2])


@pytest.fixture(scope="module")
def past_imputer():
    imputer = create_imputer(groups="patient", time="day", direction="past")
    return imputer.fit(add_missing_values(make_cohort()))


def collect_outputs(imputer, X, row_mask):
    tables = [imputer.transform(X), *imputer.transform_interval(X)]
    arrays = [imputer.transform_std(X), imputer.model_.query(X, "level").mean()]
    return [pd.DataFrame(output)[row_mask] for output in tables + arrays]


@pytest.mark.parametrize("seed", [0, 1])  # The training groups, and new groups.
def test_past_outputs_are_bit_identical_for_any_later_rows(past_imputer, seed):
    X = add_missing_values(make_cohort(seed, 4), 0.5, seed=3)
    X.loc[(X.day < 8) & (X.index < 40), ["height", "arm"]] = None
    is_early = (X.day < 8).to_numpy()
    X_changed = X.copy()
    X_changed.loc[~is_early, ["level", "other", "height", "state", "arm"]] = (
        90,
        np.nan,
        3,
        "low",
        "c",
    )
    for actual, expected in zip(
        collect_outputs(past_imputer, X_changed, is_early),
        collect_outputs(past_imputer, X, is_early),
        strict=True,
    ):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    pd.testing.assert_frame_equal(
        past_imputer.transform(X[is_early]), past_imputer.transform(X)[is_early], check_exact=True
    )
    if seed:
        np.testing.assert_array_equal(
            past_imputer.score_cells(X_changed)[is_early], past_imputer.score_cells(X)[is_early]
        )


@pytest.mark.parametrize(
    ("direction", "y", "expected"),
    [
        ("auto", None, [True, False]),
        ("auto", np.zeros(80), [False, False]),
        ("both", None, [True, True]),
    ],
)
def test_direction_selects_rows_that_read_later_rows(direction, y, expected):
    X = make_visits(1, 100)[["day", "level"]]
    X.loc[[40, 90], "level"] = np.nan
    imputer = create_imputer(time="day", direction=direction).fit(X[:80], y)
    for row, reads_later_rows in zip([40, 90], expected, strict=True):
        X_changed = X.assign(level=X.level + (X.day == row + 1))
        change = imputer.transform(X_changed).level[row] - imputer.transform(X).level[row]
        assert (change != 0) == reads_later_rows
    lower, upper = imputer.transform_interval(X)
    assert imputer.transform(X).level.between(lower.level, upper.level).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"direction": "future"}, "direction must be one of"), ({"direction": "past"}, "needs time=")],
)
def test_invalid_direction_raises(options, message):
    with pytest.raises(ValueError, match=message):
        GibbsImputer(**options).fit(make_schools(3))


def test_new_row_is_imputed_as_with_its_history(past_imputer):
    X_train = add_missing_values(make_cohort())
    X_new = X_train[X_train.day == 19].assign(day=20, level=np.nan, height=np.nan, state=None)
    expected = past_imputer.transform(pd.concat([X_train, X_new]))[len(X_train) :]
    imputer = pickle.loads(pickle.dumps(past_imputer))
    pd.testing.assert_frame_equal(imputer.transform(X_new), expected, check_exact=True)
    assert expected.height.equals(make_cohort().height[X_new.index])


def test_history_without_time_is_bounded_and_counted_once():
    X = add_missing_values(make_schools(10, 100)[["school", "ability", "score"]])
    imputer = create_imputer(groups="school").fit(X)
    assert len(imputer.model_._group_history.rows) == 640
    X_new = X[::100].assign(ability=0.0, score=np.nan)
    X_all = pd.concat([X, X_new])
    expected = imputer.transform(X_all).score[-10:]
    np.testing.assert_allclose(imputer.transform(X_new.astype(float)).score, expected, atol=0.2)
    relabelled = imputer.transform(X_all.assign(school=X_all.school + 10)).score[-10:]
    np.testing.assert_array_equal(relabelled, expected)


def test_new_row_does_not_replace_stored_rows_of_its_time():
    X = make_schools(20, 30)[["school", "ability", "score"]]
    X["day"] = 1.0 * (X.index % 30 == 0) - (X.index % 30 == 1)
    X_new = X[2::30].assign(score=np.nan)
    imputer = create_imputer(groups="school", time="day").fit(X.drop(X_new.index))
    assert len(imputer.model_._get_inference_model(wrap_table(X_new)).context.history_rows) == 580
    assert (imputer.transform(X_new).score - X.score[2::30]).std() < 0.75


def test_draws_warn_that_they_read_later_rows(past_imputer):
    with pytest.warns(UserWarning, match='direction="past" does not apply'):
        past_imputer.sample_imputations(make_cohort(), 1)


def test_random_walks_are_forecast_like_their_last_value():
    """A smaller error in the training rows would be a leak through the row-level model."""
    rng = np.random.default_rng(1)
    X_true = pd.DataFrame(rng.normal(size=(1500, 3)).cumsum(axis=0), columns=list("abc"))
    missing_mask = (np.arange(1500)[:, None] + [0, 7, 13]) % 20 > 15
    X = X_true.mask(missing_mask).assign(day=X_true.index)
    X_filled = create_imputer(time="day", direction="past").fit(X[:1000]).transform(X)
    for rows in slice(20, 1000), slice(1000, None):
        errors = [((table - X_true)[rows] ** 2).sum().sum() for table in (X_filled, X.ffill())]
        assert 0.95 < np.sqrt(errors[0] / errors[1]) < 1.15


def test_time_far_after_training_is_not_an_outlier(past_imputer):
    X = make_cohort()[:20].assign(day=lambda table: table.day + 1000 * (table.day >= 18))
    X.loc[18:, "level"] = 2.5, np.nan
    assert past_imputer.transform(X).level[19] > 1.8


@pytest.mark.parametrize("labels", [list("abcde"), pd.date_range("2020", periods=5), range(5)])
def test_groups_are_recognized_in_other_containers(labels):
    X = make_schools(5, 20)[["school", "score", "budget"]]
    X["school"] = pd.Index(labels)[X.school]
    imputer = create_imputer(groups="school").fit(X)
    X_new = X[::20].assign(budget=np.nan)
    polars_table = pl.DataFrame({name: X_new[name].tolist() for name in X_new})
    for table in X_new.astype({"school": "category"}), polars_table:
        np.testing.assert_array_equal(imputer.transform(table).budget, X.budget[::20])


def test_integer_groups_are_recognized_as_text():
    X = make_schools(5, 20)[["school", "score", "budget"]].eval("school = school - 2")
    imputer = create_imputer(groups="school").fit(X)
    X_new = X[::20].assign(budget=np.nan).astype({"school": str})
    np.testing.assert_array_equal(imputer.transform(X_new).budget, X.budget[::20])


def test_fills_without_time_ignore_row_order():
    X = make_schools(15, 8)[["school", "ability", "score"]]
    X = add_missing_values(X.assign(score=np.exp(X.score / 2)))
    imputer = create_imputer(groups="school").fit(X)
    np.testing.assert_allclose(imputer.transform(X[::-1])[::-1], imputer.transform(X), atol=1e-12)


def test_persistent_labels_are_forecast_like_their_last_value():
    rng = np.random.default_rng(0)
    states = np.array(list("xyz"))[rng.integers(3, size=900)[(rng.random(900) < 0.08).cumsum()]]
    X = pd.DataFrame({"day": np.arange(900), "x": rng.normal(size=900).cumsum(), "state": states})
    X["state"] = X.state.mask(X.day % 15 > 10)
    X_filled = create_imputer(time="day", direction="past").fit(X[:600]).transform(X)
    assert (X_filled.state != X.state.ffill()).mean() < 0.01


def test_shared_trend_of_long_series_does_not_leak():
    rng = np.random.default_rng(0)
    patient, day = np.divmod(np.arange(1200), 60)
    level = (rng.normal(size=60) + 0.2 * rng.normal(size=(20, 60))).cumsum(axis=1).ravel()
    X = pd.DataFrame({"patient": patient, "day": day, "level": level})
    X["level"] = X.level.mask((day > 0) & ((day + patient) % 12 > 7))
    X_filled = create_imputer(groups="patient", time="day", direction="past").fit_transform(X)
    assert (X_filled.level - level).std() > 0.85 * (X.level.ffill() - level).std()
