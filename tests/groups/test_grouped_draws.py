"""Multiple imputations with `groups` and `time`, and the warning for undeclared groups."""

import warnings

import numpy as np
import pandas as pd
import pytest
from grouped_tables import add_missing_values, create_imputer, make_schools, make_visits
from scipy.special import softmax

from skmbm.groups import sampler_effects, training
from skmbm.groups.detection import compute_intraclass_correlation
from skmbm.groups.slope_likelihood import (
    _CONDITIONAL_NOISE_FRACTION,
    SlopeLikelihood,
    apply_slope_likelihoods,
)
from skmbm.table import wrap_table


def compute_icc(table, column):
    grouped = table.groupby("school")[column]
    return 1 - grouped.var().mean() / table[column].var()


def compute_autocorrelation(table, column):
    return table[column].corr(table.groupby("patient")[column].shift())


@pytest.fixture(scope="module")
def incomplete_schools():
    X_missing = add_missing_values(make_schools(60, 10), 0.3)
    X_missing.loc[X_missing["school"] < 12, ["budget", "region"]] = None
    return X_missing.sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def school_imputer(incomplete_schools):
    return create_imputer(groups="school").fit(incomplete_schools)


def test_draws_preserve_intraclass_correlation_and_constant_columns(
    school_imputer, incomplete_schools
):
    X_true = make_schools(60, 10)
    tables = school_imputer.sample_imputations(incomplete_schools, 6)
    assert np.mean([compute_icc(t, "score") for t in tables]) == pytest.approx(
        compute_icc(X_true, "score"), abs=0.02
    )
    agreement = [compute_icc(t.assign(a=1.0 * (t["track"] == "a")), "a") for t in (X_true, *tables)]
    assert np.mean(agreement[1:]) == pytest.approx(agreement[0], abs=0.05)
    for table in tables:
        assert (table.groupby("school")[["budget", "region"]].nunique() == 1).all().all()
        assert table.where(incomplete_schools.notna()).equals(incomplete_schools)
    budgets = np.array([table.groupby("school")["budget"].first() for table in tables])
    assert (budgets[:, 12:] == X_true.groupby("school")["budget"].first()[12:].to_numpy()).all()
    assert 0.5 < budgets[:, :12].std(axis=0, ddof=1).mean() < 1.5


def test_draws_preserve_autocorrelation():
    X_true = make_visits(persistence=0.8)
    X_missing = add_missing_values(X_true, 0.3).sample(frac=1, random_state=0)
    tables = (
        create_imputer(groups="patient", time="day").fit(X_missing).sample_imputations(X_missing, 5)
    )
    actual = np.mean([compute_autocorrelation(table.sort_index(), "level") for table in tables])
    assert actual == pytest.approx(compute_autocorrelation(X_true, "level"), abs=0.025)


def test_draws_for_new_group_follow_its_intercept(school_imputer):
    new_group = make_schools(1, 30, seed=3).assign(
        score=lambda table: table["score"] + 3, school=99
    )
    X_missing = new_group.assign(score=new_group["score"].mask(new_group.index < 15))
    draws = np.array(
        [table["score"][:15] for table in school_imputer.sample_imputations(X_missing, 6)]
    )
    assert np.sqrt(((draws - new_group["score"][:15].to_numpy()) ** 2).mean()) < 1.1  # 0.71 at best


def test_training_groups_are_not_duplicated(school_imputer, incomplete_schools):
    subset = incomplete_schools[incomplete_schools["school"] % 3 == 0]
    relabelled = subset.assign(school=subset["school"] + 100)
    for table in incomplete_schools, incomplete_schools[:50], subset, relabelled:
        matrix = school_imputer.schema_.encode(table)
        table_groups = school_imputer.model_._read_table_groups(wrap_table(table), matrix)
        rows, groups, _ = table_groups.prepend_stored_rows(matrix)
        assert len(rows) == 600
        assert len(np.unique(groups)) == 60


@pytest.mark.parametrize("max_row_count", [600, 200])  # Most groups are then only in the history.
def test_draws_for_new_rows_continue_their_training_groups(max_row_count, monkeypatch):
    monkeypatch.setattr(training, "MAX_ROW_COUNT", max_row_count)
    X_true = make_schools(50, 11).drop(columns="track")
    is_new = X_true.index % 11 == 0
    imputer = create_imputer(groups="school").fit(X_true[~is_new])
    X_missing = X_true[is_new].assign(score=np.nan, budget=np.nan, region=None)
    (X_drawn,) = imputer.sample_imputations(X_missing, 1)
    assert (
        X_drawn[["budget", "region"]].to_numpy().tolist()
        == X_true[is_new][["budget", "region"]].to_numpy().tolist()
    )
    assert (X_drawn.score - X_true.score[is_new]).std() < 1.1  # 3.2 without the schools.


def test_shift_is_per_row_and_draws_are_invariant_to_n_jobs(school_imputer, incomplete_schools):
    amounts = 100.0 * (incomplete_schools["school"].to_numpy() == 20)
    unshifted = school_imputer.sample_imputations(incomplete_schools, 2)
    shifted = school_imputer.sample_imputations(incomplete_schools, 2, shift={"score": amounts})
    differences = shifted[0]["score"] - unshifted[0]["score"]
    np.testing.assert_allclose(differences, amounts * incomplete_schools["score"].isna(), atol=1e-9)
    parallel = school_imputer.set_params(n_jobs=2).sample_imputations(incomplete_schools, 2)
    school_imputer.set_params(n_jobs=None)
    assert parallel[1].equals(unshifted[1])


@pytest.mark.parametrize(
    "table", [make_schools(1, 6), make_schools(2, 3), make_schools(25, 1), make_schools(6, 8)]
)
def test_small_tables_with_missing_keys(table):
    X_missing = add_missing_values(table.assign(day=1.0 * table.index), 0.15, complete_columns=())
    draws = (
        create_imputer(groups="school", time="day")
        .fit(X_missing)
        .sample_imputations(X_missing, 2)[0]
    )
    assert not draws.drop(columns="school").isna().any().any()
    assert draws["school"].equals(X_missing["school"])


@pytest.mark.parametrize("as_text", [False, True])
def test_undeclared_group_column_warns(as_text):
    X_missing = add_missing_values(make_schools()[["school", "ability", "score"]])
    X_missing["school"] = X_missing["school"].map("s{}".format) if as_text else X_missing["school"]
    with pytest.warns(UserWarning, match="'school' looks like a group.*groups='school'"):
        create_imputer().fit(X_missing).sample_imputations(X_missing, 1)


def test_measurements_and_uninformative_ids_do_not_warn():
    rng = np.random.default_rng(0)
    age = rng.integers(20, 70, 600)
    table = pd.DataFrame({"age": age, "batch": np.arange(600) % 40})
    X_missing = add_missing_values(
        table.assign(y=np.abs(age - 45) + rng.normal(size=600)), complete_columns=table.columns
    )
    with warnings.catch_warnings(action="error"):
        create_imputer().fit(X_missing).sample_imputations(X_missing, 1)


def test_geometric_count_is_not_detected_as_group():
    rng = np.random.default_rng(0)
    length = rng.geometric(0.04, 2000)
    y = 0.6 * rng.normal(size=length.max() + 1)[length] + rng.normal(size=2000)
    X_missing = add_missing_values(
        pd.DataFrame({"length": length, "y": y}), complete_columns=["length"]
    )
    with warnings.catch_warnings(action="error"):
        create_imputer().fit(X_missing).sample_imputations(X_missing, 1)


def test_intraclass_score_is_standard_normal_under_null():
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 4
    values = rng.normal(size=(200, 400))
    scores = np.array([compute_intraclass_correlation(sample, groups)[1] for sample in values])
    assert 1.5 < scores.max() < 4
    clustered = values[0] + rng.normal(size=100)[groups]
    assert compute_intraclass_correlation(clustered, groups)[0] == pytest.approx(0.5, abs=0.12)


def test_imputations_and_draws_satisfy_rules():
    X_true = make_visits(seed=2).drop(columns="state").round(2)
    X_true = X_true.assign(
        total=lambda t: t["level"] + t["other"],
        square=lambda t: t["level"] ** 2,
        works=lambda t: t.index % 7 > 1,
        hours=lambda t: (30 + 5 * t["other"] + np.sin(t.index)).where(t["works"]),
        note=lambda t: t["patient"].str[-1].mask(t.index % 9 == 0),
    )
    X_missing = add_missing_values(X_true, complete_columns=["patient", "day", "works", "note"])
    imputer = create_imputer(
        groups="patient",
        time="day",
        derived={"square": lambda t: t["level"] ** 2},
        applies={"hours": lambda t: t["works"] == 1},
        passthrough=["note"],
    ).fit(X_missing)
    assert len(imputer.rules_) == 1
    assert not [note for note in imputer.notes_ if "constant" in note]
    for table in imputer.transform(X_missing), *imputer.sample_imputations(X_missing, 2):
        np.testing.assert_allclose(table["total"], table["level"] + table["other"], atol=0.011)
        np.testing.assert_allclose(table["square"], table["level"] ** 2, atol=0.05)
        assert table["hours"].notna().equals(X_true["works"])
        assert table["note"].equals(X_missing["note"])


def test_random_slope_variance_is_preserved_with_missing_input():
    rng = np.random.default_rng(0)
    school = np.arange(3000) // 30
    x, noise = rng.normal(size=(2, 3000))
    y = (0.5 + 0.6 * rng.normal(size=100))[school] * x + 0.5 * noise
    X_true = pd.DataFrame({"school": school, "x": x, "y": y})
    X_missing = add_missing_values(X_true, 0.3)

    def compute_slope_std(table):
        return np.std([np.polyfit(g["x"], g["y"], 1)[0] for _, g in table.groupby("school")])

    tables = create_imputer(groups="school").fit(X_missing).sample_imputations(X_missing, 3)
    actual = np.mean([compute_slope_std(table) for table in tables])
    assert actual == pytest.approx(compute_slope_std(X_true), rel=0.08)


def test_slope_likelihood_matches_bayes_rule():
    n = 40_000
    rng = np.random.default_rng(1)
    grid = np.linspace(-6, 6, 2001)
    likelihood = SlopeLikelihood(np.full(n, 1.2), 0.5, np.full(n, -0.3), np.full(n, 0.4))
    ratio = ((1.2 - 0.5 * grid) ** 2 - (1.2 - 0.2 * grid) ** 2) / 0.8
    weights = softmax(ratio - (grid - 0.1) ** 2 / (2 * 0.7))
    actual = apply_slope_likelihoods(np.full(n, 0.1), 0.7, np.full(n, np.nan), [likelihood], rng)
    assert actual.mean() == pytest.approx(weights @ grid, abs=4 * actual.std() / np.sqrt(n))
    assert actual.var() + _CONDITIONAL_NOISE_FRACTION * 0.7 == pytest.approx(
        np.cov(grid, aweights=weights, ddof=0), rel=0.02
    )


def test_large_table_samples_coefficients_from_subsample(
    school_imputer, incomplete_schools, monkeypatch
):
    monkeypatch.setattr(sampler_effects, "MAX_ROW_COUNT", 300)
    actual = [
        compute_icc(table, "score")
        for table in school_imputer.sample_imputations(incomplete_schools, 3)
    ]
    assert np.mean(actual) == pytest.approx(compute_icc(make_schools(60, 10), "score"), abs=0.025)


def test_group_value_is_not_broadcast_to_inapplicable_cells():
    X_true = make_schools(20, 6).assign(has_budget=lambda table: table.index % 3 > 0)
    X_missing = add_missing_values(
        X_true.assign(budget=X_true["budget"].where(X_true["has_budget"])),
        complete_columns=["school", "has_budget"],
    )
    imputer = create_imputer(
        groups="school", applies={"budget": lambda t: t["has_budget"] == 1}
    ).fit(X_missing)
    for table in imputer.transform(X_missing), imputer.sample_imputations(X_missing, 1)[0]:
        assert table["budget"].notna().equals(X_true["has_budget"])
        assert table.groupby("school")["budget"].std().median() < 0.2
