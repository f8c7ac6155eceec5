"""Imputations, intervals and queries with `groups` and `time`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from grouped_tables import (
    add_missing_values,
    compute_error,
    create_imputer,
    make_schools,
    make_visits,
)
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from skmbm import GibbsImputer, MarkovBlanketModel
from skmbm.groups import training
from skmbm.groups.constant_columns import is_group_constant
from skmbm.groups.panel_index import GroupKeys, PanelIndex


@pytest.fixture(scope="module")
def school_imputer():
    return create_imputer(groups="school").fit(add_missing_values(make_schools()))


@pytest.fixture(scope="module")
def visit_imputer():
    return create_imputer(groups="patient", time="day").fit(add_missing_values(make_visits()))


def test_unseen_groups_are_imputed_from_their_rows(school_imputer):
    X_true = make_schools(seed=5)
    X_true["school"] += 2**60  # Adjacent ids that float64 cannot distinguish.
    X_missing = add_missing_values(X_true)
    X_filled = school_imputer.transform(X_missing)
    assert compute_error(X_true, X_missing, X_filled, "score") < 0.85  # 2.1 without groups
    assert compute_error(X_true, X_missing, X_filled, "track") < 0.2
    assert X_filled["school"].equals(X_true["school"])
    assert X_filled[["budget", "region"]].equals(X_true[["budget", "region"]])


def test_temporal_neighbours_inform_numbers_and_labels(visit_imputer):
    X_true = make_visits(seed=5)
    X_missing = add_missing_values(X_true)
    X_filled = visit_imputer.transform(X_missing)
    assert (
        compute_error(X_true, X_missing, X_filled, "level") < 0.27
    )  # The best possible is about 0.22.
    assert compute_error(X_true, X_missing, X_filled, "state") < 0.22


def test_missing_group_constant_gets_one_value(school_imputer):
    X_missing = add_missing_values(make_schools(seed=5))
    is_incomplete = X_missing["school"] < 20
    X_missing.loc[is_incomplete, ["budget", "region"]] = None
    X_missing.loc[is_incomplete, "school"] += 100  # New schools; the others have new budgets.
    X_filled = school_imputer.transform(X_missing)
    stds = school_imputer.transform_std(X_missing)[:, 4]
    assert (X_filled.groupby("school")[["budget", "region"]].nunique() == 1).all().all()
    assert (stds[is_incomplete] > 0.5).all()
    assert (stds[~is_incomplete] == 0).all()
    lower, upper = school_imputer.transform_interval(X_missing)
    np.testing.assert_allclose(
        lower["budget"][~is_incomplete], upper["budget"][~is_incomplete], atol=1e-7
    )
    assert (upper["budget"] - lower["budget"])[is_incomplete].min() > 1.5


def test_unseen_constant_label_is_broadcast(school_imputer):
    X_true = make_schools(seed=5).replace({"region": {"west": "east"}})
    assert school_imputer.transform(add_missing_values(X_true))["region"].equals(X_true["region"])


def test_constant_detection_requires_significance_and_tolerates_outlier():
    panel = PanelIndex(GroupKeys(np.arange(600) // 6, None))
    rng = np.random.default_rng(0)
    values = rng.normal(size=100).repeat(6)
    values[7] = 99.0
    assert is_group_constant(values, panel)
    assert not is_group_constant(1.0 * (np.arange(600) % 299 == 0), panel)  # a rare event
    assert not is_group_constant(values, PanelIndex(GroupKeys(np.arange(600), None)))


@pytest.mark.parametrize(
    ("imputer", "table"), [("school_imputer", make_schools), ("visit_imputer", make_visits)]
)
def test_imputation_is_independent_of_other_groups(request, imputer, table):
    imputer = request.getfixturevalue(imputer)
    X_missing = add_missing_values(table(12, seed=6), 0.3)
    X_missing.loc[X_missing.index[:30], X_missing.columns[-1]] = None
    expected = imputer.transform(X_missing)
    key = X_missing.columns[0]
    per_group = pd.concat(
        imputer.transform(rows) for _, rows in X_missing.groupby(key)
    ).sort_index()
    pd.testing.assert_frame_equal(per_group, expected, check_exact=True)
    shuffled = imputer.transform(X_missing.sample(frac=1, random_state=0)).sort_index()
    pd.testing.assert_frame_equal(shuffled, expected, rtol=1e-9)
    pd.testing.assert_frame_equal(
        imputer.set_params(n_jobs=2).transform(X_missing), expected, check_exact=True
    )
    imputer.set_params(n_jobs=None)


def test_tied_times_are_invariant_to_row_order(visit_imputer):
    X_missing = add_missing_values(make_visits(5, seed=7)).assign(
        day=lambda table: table["day"] // 3
    )
    shuffled = visit_imputer.transform(X_missing.sample(frac=1, random_state=0)).sort_index()
    pd.testing.assert_frame_equal(shuffled, visit_imputer.transform(X_missing), rtol=1e-9)


def test_interval_coverage_in_long_missing_runs(visit_imputer):
    X_true = make_visits(400, seed=8)
    X_missing = X_true.assign(level=X_true["level"].mask(X_true["day"].between(4, 15)))
    lower, upper = visit_imputer.transform_interval(X_missing)
    widths = upper["level"] - lower["level"]
    middle = X_true["day"] == 10
    assert 0.84 < X_true["level"].between(lower["level"], upper["level"])[middle].mean() < 0.96
    assert widths[middle].mean() > 1.4 * widths[X_true["day"] == 4].mean()


def test_one_series_with_irregular_dates():
    rng = np.random.default_rng(0)
    hours = rng.exponential(size=600).cumsum()
    timestamps = pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(hours, unit="h")
    X_true = pd.DataFrame({"when": timestamps, "x": np.sin(hours / 7) + np.sin(hours / 3.1)})
    X_missing = add_missing_values(X_true, complete_columns=["when"]).sample(frac=1, random_state=0)
    X_filled = create_imputer(time="when").fit_transform(X_missing).sort_index()
    interpolated = (
        X_missing.sort_index().set_index("when").interpolate("time").bfill().reset_index()
    )
    assert compute_error(X_true, X_missing, X_filled, "x") < 0.6 * compute_error(
        X_true, X_missing, interpolated, "x"
    )


def test_uninformative_keys_have_no_effect():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    table = pd.DataFrame({"x": x, "y": np.abs(x) + 0.1 * rng.normal(size=300)})
    X_missing = add_missing_values(table)
    grouped_result = create_imputer(groups="id").fit_transform(
        X_missing.assign(id=rng.integers(30, size=300))
    )
    np.testing.assert_allclose(
        grouped_result[["x", "y"]], create_imputer().fit_transform(X_missing), atol=1e-9
    )


def test_missing_keys(visit_imputer):
    X_missing = add_missing_values(make_visits(6, seed=9)).astype({"day": float})
    X_missing.loc[[3, 4], "patient"] = None
    X_missing.loc[[30, 31], "day"] = np.nan
    X_missing.loc[[3, 30], "level"] = np.nan
    X_filled = visit_imputer.transform(X_missing)
    stds = visit_imputer.transform_std(X_missing)[:, 2]
    assert X_filled.isna().sum().to_dict() == {
        "patient": 2,
        "day": 0,
        "level": 0,
        "other": 0,
        "state": 0,
    }
    assert X_filled.loc[[3]].equals(visit_imputer.transform(X_missing.loc[[3]]))
    assert stds[30] > 1.5 * np.median(stds[X_missing["level"].isna()])


def test_queries_and_scores_use_the_group(visit_imputer):
    model = visit_imputer.model_
    X_new = make_visits(seed=10)
    X_missing = add_missing_values(X_new)
    missing_mask = X_missing["level"].isna()
    distribution = model.query(X_missing, "level")
    np.testing.assert_allclose(
        distribution.mean()[missing_mask],
        visit_imputer.transform(X_missing)["level"][missing_mask],
        atol=0.02,
    )
    np.testing.assert_allclose(
        distribution.std()[missing_mask],
        visit_imputer.transform_std(X_missing)[missing_mask, 2],
        rtol=0.1,
    )
    X_perturbed = X_new.assign(level=X_new["level"] + 1.0 * (X_new.index == 7))
    assert model.query(X_perturbed, "level").mean()[7] == pytest.approx(
        model.query(X_new, "level").mean()[7]
    )
    X_singletons = X_new.assign(patient=[f"q{k}" for k in X_new.index])
    assert model.score(X_new) > model.score(X_singletons) + 0.5


def test_outlier_does_not_affect_its_neighbours(visit_imputer):
    X_missing = make_visits(3, seed=11)
    X_missing.loc[10, "level"] = 1e5
    X_missing.loc[11, "level"] = np.nan
    assert abs(visit_imputer.transform(X_missing).loc[11, "level"] - X_missing.loc[12, "level"]) < 1


@pytest.mark.parametrize(
    "table",
    [
        make_schools(1, 5),
        make_schools(2, 2),
        make_schools(30, 1),
        make_schools(8, 30)[["school", "score"]],
        make_schools(8, 30)[["school", "track"]],
        make_schools(20, 3)[["school", "budget"]],
        make_schools(8, 9).assign(ability=1.0, track="a"),
    ],
)
@pytest.mark.parametrize("has_time", [False, True])
def test_degenerate_tables_are_imputed(table, has_time):
    X_missing = add_missing_values(table.assign(day=table.index % 4 * has_time), 0.15)
    imputer = create_imputer(groups="school", time="day" if has_time else None).fit(X_missing)
    assert not imputer.transform_interval(X_missing)[0].isna().any().any()
    assert np.isfinite(imputer.score(X_missing))


def test_arrays_in_a_pipeline():
    table = make_schools(seed=3)
    X = add_missing_values(table)[["school", "ability", "score"]].to_numpy()
    pipeline = make_pipeline(GibbsImputer(groups=0, random_state=0), Ridge())
    assert pipeline.fit(X, table["score"]).score(X, table["score"]) > 0.96


def test_stored_model_is_refitted_from_subsample_of_large_table(monkeypatch):
    monkeypatch.setattr(training, "MAX_ROW_COUNT", 300)
    X_missing = add_missing_values(make_visits()).assign(arm=lambda table: table.index // 20 % 2)
    imputer = create_imputer(groups="patient", time="day").fit(X_missing)
    assert len(imputer.model_._grouped_rows.rows) == 300
    expected = imputer.transform(X_missing)
    assert pickle.loads(pickle.dumps(imputer)).transform(X_missing).equals(expected)
    imputer.model_._refit()
    assert imputer.transform(X_missing).equals(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "class"}, "In groups: There is no column 'class'"),
        ({"groups": np.arange(480)}, "name or position of one column"),
        ({"groups": "school", "time": "school"}, "both name column 'school'"),
        ({"time": "region"}, "'region' holds labels without an order"),
    ],
)
def test_invalid_keys_raise(options, message):
    with pytest.raises(ValueError, match=message):
        MarkovBlanketModel(**options).fit(make_schools())


def test_rare_labels_follow_their_neighbours():
    wards = np.random.default_rng(0).integers(90, size=150).repeat(4)
    X_true = make_visits()[["patient", "day", "level"]].assign(ward=[f"w{ward}" for ward in wards])
    X_missing = add_missing_values(X_true)
    X_filled = create_imputer(groups="patient", time="day").fit_transform(X_missing)
    # A quarter of the cells are ambiguous.
    assert compute_error(X_true, X_missing, X_filled, "ward") < 0.3


def test_imputations_preserve_total_of_skewed_series():
    X_true = (
        make_visits(150).drop(columns="state").assign(level=lambda table: np.exp(table["level"]))
    )
    X_missing = add_missing_values(X_true)
    errors = (
        create_imputer(groups="patient", time="day").fit_transform(X_missing)["level"]
        - X_true["level"]
    )
    errors = errors[X_missing["level"].isna()]
    assert abs(errors.mean()) < 3 * errors.sem()
