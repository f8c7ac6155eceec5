"""Several grouping columns, nested or crossed."""

import pickle

import numpy as np
import pandas as pd
import pytest
from grouped_tables import create_imputer

from skmbm import plot
from skmbm.groups.intercept_model import Grouping, InterceptModel, NestedLevels, sample_intercepts


def make_classes(school_count=30, seed=0):
    """Return the true and incomplete tables of schools of 4 classes, whose labels are reused."""
    rng = np.random.default_rng(seed)
    classroom = np.arange(school_count * 24) // 6
    school = classroom // 4
    budget, school_effect = rng.normal(size=(2, school_count))[:, school]
    size, class_effect = rng.normal(size=(2, school_count * 4))[:, classroom]
    score = budget + 2 * school_effect + 0.3 * class_effect + 0.5 * rng.normal(size=len(school))
    X_true = pd.DataFrame({"school": school, "classroom": classroom % 4, "score": score}).assign(
        budget=budget, size=size + 2 * school_effect, sector=np.where(budget > 0, "a", "b")
    )
    X_missing = X_true.copy()
    X_missing.loc[(classroom % 4 == 0) | (school < 4), ["budget", "sector"]] = None
    X_missing.loc[classroom % 5 == 1, "score"] = np.nan
    X_missing.loc[classroom % 7 == 2, "size"] = np.nan
    return X_true, X_missing


@pytest.fixture(scope="module")
def nested():
    X_true, X_missing = make_classes()
    return X_true, X_missing, create_imputer(groups=["school", "classroom"]).fit(X_missing)


def test_constant_columns_have_one_value_at_their_level(nested):
    X_true, X_missing, imputer = nested
    tables = imputer.sample_imputations(X_missing, 2)
    lower, upper = imputer.transform_interval(X_missing)
    for table in imputer.transform(X_missing), *tables:
        assert (table.groupby("school")[["budget", "sector"]].nunique() == 1).all().all()
        assert (table.groupby(["school", "classroom"])["size"].nunique() == 1).all()
        assert table["budget"][96:].equals(X_true["budget"][96:])
    assert upper.groupby("school")["budget"].std().max() < 1e-6
    np.testing.assert_allclose(lower["budget"][96:], X_true["budget"][96:], atol=1e-6)
    assert (upper["budget"] - lower["budget"])[:96].min() > 0.5
    assert tables[0]["budget"][0] != tables[1]["budget"][0]
    assert "Column 'budget' is constant within 'school'." in imputer.notes_


def test_fills_for_missing_classes_follow_their_school():
    X_true, X_missing = (table[["school", "classroom", "score"]] for table in make_classes())
    imputer = create_imputer(groups=["school", "classroom"]).fit(X_missing)
    missing_mask = X_missing["score"].isna()
    for table, expected in (X_missing, 0.62), (X_missing.assign(school=X_missing.school + 99), 2.3):
        error = (imputer.transform(table).score - X_true.score)[missing_mask].std()
        assert error < 1.15 * expected
        assert imputer.transform_std(table)[missing_mask, 2].mean() == pytest.approx(expected, 0.25)


def test_draws_for_missing_classes_follow_their_school(nested):
    X_true, X_missing, imputer = nested
    draws = pd.concat(imputer.sample_imputations(X_missing, 3))
    for column, max_error in ("score", 1.0), ("size", 1.9):
        errors = (draws[column] - X_true[column])[X_missing[column].isna()]
        assert np.sqrt((errors**2).mean()) < max_error


def test_new_class_gets_its_schools_training_value(nested):
    X_true, X_missing, imputer = nested
    imputer = pickle.loads(pickle.dumps(imputer))
    row = X_missing[240:241].assign(classroom=9)
    for actual in imputer.transform(row), imputer.sample_imputations(row, 1)[0]:
        assert actual["budget"].item() == X_true["budget"][240]


def test_crossed_levels_keep_both_effects():
    rng = np.random.default_rng(0)
    pupil = np.arange(800) // 4
    teacher = rng.integers(40, size=800)
    tenure, teacher_effect = rng.normal(size=(2, 40))[:, teacher]
    y_true = 2 * rng.normal(size=200)[pupil] + 2 * teacher_effect + 0.3 * rng.normal(size=800)
    table = pd.DataFrame({"pupil": pupil, "teacher": teacher, "y": y_true, "tenure": tenure})
    table.loc[(pupil % 2 == 0) & (table.index % 4 == 0), "y"] = np.nan
    table.loc[(teacher < 5) | (rng.random(800) < 0.3), "tenure"] = np.nan
    imputer = create_imputer(groups=["teacher", "pupil"]).fit(table)
    (drawn,) = imputer.sample_imputations(table, 1)
    assert (drawn["y"] - y_true)[table["y"].isna()].std() < 0.7  # 2.8 without the teachers.
    assert (imputer.transform(table)["y"] - y_true)[table["y"].isna()].std() < 0.55
    for actual in imputer.transform(table), imputer.transform_interval(table)[0], drawn:
        assert actual.groupby("teacher")["tenure"].std().max() < 1e-6
        np.testing.assert_allclose(actual["tenure"][teacher >= 5], tenure[teacher >= 5], atol=1e-6)


def test_visits_of_patients_in_sites():
    rng = np.random.default_rng(0)
    patient, visit = np.divmod(np.arange(720), 3)
    site = patient // 12
    beds = rng.normal(size=20)[site]
    y_true = 3 * rng.normal(size=(20, 3))[site, visit] + 0.5 * rng.normal(size=720)
    table = pd.DataFrame({"site": site, "patient": patient % 12, "visit": visit})
    table["beds"] = np.where(site < 3, np.nan, beds)
    table["y"] = np.where(rng.random(720) < 0.2, np.nan, y_true)
    imputer = create_imputer(groups=["site", "patient"], time="visit").fit(table)
    (drawn,) = imputer.sample_imputations(table, 1)
    assert (drawn["y"] - y_true)[table["y"].isna()].std() < 1.0
    assert (drawn.groupby("site")["beds"].nunique() == 1).all()
    assert "site 2, patient 5" in plot.plot_series(imputer, table, "y", (2, 5)).get_title("left")


def test_joint_draw_matches_dense_posterior():
    rng = np.random.default_rng(0)
    levels = [Grouping(np.arange(12) // 4), Grouping(np.arange(12) % 2)]
    features = rng.normal(size=(12, 2))
    model = NestedLevels.from_levels(levels, [0, 1], np.ones(12, bool))
    stds = np.array([0.7, 1.5, 0.5])
    targets = np.tile(features[:, 1:], 20_000)
    coefficients, intercepts = model.sample_posterior(features[:, :1], targets, stds, rng)
    draws = np.vstack([coefficients, *intercepts])
    design = np.c_[features[:, 0], model.indicators.T.toarray()]
    prior_precisions = np.repeat([1, 0.7, 1.5], [1, 3, 2]) ** -2.0
    covariance = np.linalg.inv(design.T @ design / 0.25 + np.diag(prior_precisions))
    expected = covariance @ design.T @ features[:, 1] / 0.25
    np.testing.assert_allclose(draws.mean(axis=1), expected, atol=0.02)
    np.testing.assert_allclose(np.cov(draws), covariance, atol=0.01)


def test_crossed_levels_are_drawn_in_separate_chains():
    rng = np.random.default_rng(0)
    pupil = np.arange(2400) // 4
    school = pupil // 10
    teacher = 3 * school + rng.integers(3, size=2400)
    levels = [Grouping.from_labels(labels) for labels in (school, teacher, pupil)]
    expected = [1.0, 0.5, 0.7, 0.4]
    effects = [
        rng.normal(0, std, 2400)[level.codes] for std, level in zip(expected, levels, strict=False)
    ]
    targets = (sum(effects) + rng.normal(0, expected[-1], 2400))[:, None]
    model = InterceptModel.from_features(
        targets, np.ones(1, bool), Grouping(np.arange(2400)), levels
    )
    assert [chain.level_indices for chain in model.chains] == [[0, 1], [0, 2]]
    state = model.create_state(1.0)
    for _ in range(6):
        model.sample_effects(np.empty((2400, 0)), targets, state, rng)
    np.testing.assert_allclose(state.stds, expected, rtol=0.3)


def test_intercept_std_is_recovered():
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 6, 4000)
    sums = counts * rng.normal(0, 0.4, 4000) + 0.8 * np.sqrt(counts) * rng.normal(size=4000)
    std, intercepts = sample_intercepts(sums[:, None], counts, 0.8, rng)
    assert std == pytest.approx(0.4, abs=0.04)
    assert intercepts.std() == pytest.approx(0.4, abs=0.04)


@pytest.mark.parametrize(
    ("groups", "message"),
    [([], "0 entries"), (["school", "school"], "distinct"), (["school", "town"], "town")],
)
def test_invalid_groups_raise(nested, groups, message):
    with pytest.raises(ValueError, match=message):
        create_imputer(groups=groups).fit(nested[1])


def test_draws_of_a_constant_column_in_few_groups_have_the_posterior_variance():
    rng = np.random.default_rng(0)
    school = np.arange(240) // 8
    budgets = rng.normal(size=30)
    X = pd.DataFrame({"school": school, "budget": np.where(school < 18, budgets[school], np.nan)})
    X[["a", "b", "c"]] = rng.normal(size=(30, 3))[school] + rng.normal(size=(240, 3))
    tables = create_imputer(groups="school").fit(X).sample_imputations(X, 40)
    draws = np.array([table.budget[18 * 8 :: 8] for table in tables])
    # Three uninformative inputs in 18 groups inflate the variance by about a half.
    assert 1.1 < draws.var(axis=0, ddof=1).mean() / budgets[:18].var(ddof=1) < 2.5


def test_constant_column_is_not_the_response_of_a_detected_regression():
    rng = np.random.default_rng(3)
    school = np.arange(480) // 8
    means = rng.normal(size=(60, 3))
    X = pd.DataFrame(means[school, :2] + rng.normal(0, 0.3, (480, 2)), columns=["a", "b"])
    X["budget"] = (0.3 * means[:, 0] * means[:, 1] + means[:, 2])[school]
    X = X.assign(school=school, a=X.a.mask(rng.random(480) < 0.2))
    terms = create_imputer(groups="school").fit(X).describe_conditionals(X).terms
    assert "likelihood(budget" not in " ".join(terms)


def test_new_rows_read_no_later_row_through_the_training_rows():
    rng = np.random.default_rng(0)
    patient, day = np.divmod(np.arange(60 * 6), 6)
    X = pd.DataFrame({"site": patient // 3, "patient": patient, "day": day})
    budgets = rng.normal(size=20)[X.site]
    X["score"] = 2 * budgets + rng.normal(size=60)[patient] + rng.normal(size=len(X))
    X["budget"] = np.where(X.site < 2, np.nan, budgets)
    imputer = create_imputer(groups=["site", "patient"], time="day").fit(X[day < 4])
    X_changed = X.assign(score=X.score + 5 * (day == 5))
    X_changed.loc[(day == 5) & (X.site == 0), "budget"] = 3.0
    for actual, expected in zip(
        (imputer.transform(X_changed), *imputer.transform_interval(X_changed)),
        (imputer.transform(X), *imputer.transform_interval(X)),
        strict=True,
    ):
        pd.testing.assert_frame_equal(actual[day == 4], expected[day == 4], check_exact=True)
