"""Long tables of scheduled visits: the wide layout, `by`, and reference-based imputation."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from skmbm import GibbsImputer
from skmbm.imputation.reference import STRATEGIES, VisitRegressions, regenerate_visits
from skmbm.imputation.subproblems import WideLayout

VISIT_COUNT = 4
MEANS = np.array([[0.0, 0.5, 1.0, 1.0], [0.0, 2.0, 0.5, 3.0]])  # placebo, drug
COVARIANCE = np.array(
    [[1.0, 0.7, 0.2, 0.6], [0.7, 1.5, 0.5, 0.9], [0.2, 0.5, 1.0, 0.7], [0.6, 0.9, 0.7, 2.0]]
)
DRUG_COVARIANCE = 0.5 * (np.eye(VISIT_COUNT) + 0.3)


def make_trial(patient_count, drug_covariance=COVARIANCE, seed=0):
    """Return the outcomes with dropout after high values, and their long table."""
    rng = np.random.default_rng(seed)
    arms = np.arange(patient_count) % 2
    roots = np.linalg.cholesky([COVARIANCE, drug_covariance])[arms]
    outcomes = MEANS[arms] + np.matvec(roots, rng.normal(size=(patient_count, VISIT_COUNT)))
    drops_out = rng.random((patient_count, VISIT_COUNT - 1)) < expit(outcomes[:, :-1] - 2)
    outcomes[:, 1:][np.logical_or.accumulate(drops_out, axis=1)] = np.nan
    patient, visit = np.divmod(np.arange(outcomes.size), VISIT_COUNT)
    arm = np.array(["placebo", "drug"])[arms[patient]]
    table = pd.DataFrame({"patient": patient, "visit": visit, "arm": arm, "y": outcomes.ravel()})
    return outcomes, table


def fit_imputer(table, **options):
    return GibbsImputer(groups="patient", time="visit", random_state=0, **options).fit(table)


def stack_outcomes(tables):
    return np.array([table["y"].to_numpy().reshape(-1, VISIT_COUNT) for table in tables])


def compute_exact_moments(values, strategy, covariance):
    """Return the mean and covariance of a drug patient's visits after the observed `values`."""
    count = len(values)
    placebo, drug = MEANS
    means = {
        None: drug,
        "jump_to_reference": np.r_[drug[:count], placebo[count:]],
        "copy_reference": placebo,
        "copy_increments": np.r_[drug[:count], placebo[count:] + (drug - placebo)[count - 1]],
    }[strategy]
    slopes = np.linalg.solve(covariance[:count, :count], covariance[:count, count:])
    return (
        means[count:] + (values - means[:count]) @ slopes,
        covariance[count:, count:] - covariance[count:, :count] @ slopes,
    )


@pytest.fixture(scope="module")
def small_trial():
    table = make_trial(200)[1]
    return table, fit_imputer(table)


@pytest.fixture(scope="module", params=[None, "arm"])
def large_trial(request):
    drug_covariance = DRUG_COVARIANCE if request.param else COVARIANCE
    outcomes, table = make_trial(8000, drug_covariance)
    imputer = fit_imputer(table, conditional="auto" if request.param else "linear")
    return outcomes, table, imputer, request.param, drug_covariance


@pytest.mark.parametrize("strategy", [None, *STRATEGIES])
def test_draws_match_exact_normal_conditionals(large_trial, strategy):
    outcomes, table, imputer, by, drug_covariance = large_trial
    options = {"reference": {"arm": "placebo"}, "strategy": strategy} if strategy else {}
    draws = stack_outcomes(imputer.sample_imputations(table, 4, by=by, **options))
    observed_counts = (~np.isnan(outcomes)).sum(axis=1)
    rows = np.flatnonzero((observed_counts == 2) & (np.arange(len(outcomes)) % 2 == 1))
    covariance = COVARIANCE if strategy else drug_covariance
    means, covariances = zip(
        *(compute_exact_moments(outcomes[row, :2], strategy, covariance) for row in rows),
        strict=True,
    )
    residuals = (draws[:, rows, 2:] - means).reshape(-1, 2)
    np.testing.assert_allclose(residuals.mean(axis=0), 0, atol=0.15)
    np.testing.assert_allclose(np.cov(residuals.T), covariances[0], atol=0.15)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("observed_count", [1, 2, 3])
def test_regenerated_visits_equal_exact_moments(strategy, observed_count):
    root = np.linalg.cholesky(COVARIANCE)
    lag_coefficients = np.eye(VISIT_COUNT) - np.linalg.inv(root / root.diagonal()).T
    model = VisitRegressions(np.empty(0), np.triu(lag_coefficients, 1), root.diagonal())
    innovations = np.vstack([np.zeros(VISIT_COUNT), np.eye(VISIT_COUNT)])
    outcomes = np.tile([0.3, -1.0, 2.0, 0.7], (len(innovations), 1))
    dropout_mask = np.tile(np.arange(VISIT_COUNT) >= observed_count, (len(innovations), 1))
    actual = regenerate_visits(
        outcomes, dropout_mask, innovations, MEANS[1], MEANS[0], model, strategy
    )[:, observed_count:]
    mean, covariance = compute_exact_moments(outcomes[0, :observed_count], strategy, COVARIANCE)
    np.testing.assert_allclose(actual[0], mean)
    np.testing.assert_allclose((actual[1:] - mean).T @ (actual[1:] - mean), covariance)


def test_reference_changes_only_treated_dropouts_and_adds_shift(small_trial):
    table, imputer = small_trial
    is_dropout = table["y"].isna() & (table["arm"] == "drug")
    is_intermittent = (table["visit"] == 1) & table["y"].shift(-1).notna() & (table.index < 200)
    table = table.assign(y=table["y"].mask(is_intermittent))
    amounts = 2.0 * (table["arm"] == "drug")
    at_random, jumped, shifted = (
        imputer.sample_imputations(table, 2, **options)[1]["y"]
        for options in (
            {},
            {"reference": {"arm": "placebo"}},
            {"reference": {"arm": "placebo"}, "shift": {"y": amounts}},
        )
    )
    assert (jumped != at_random).equals(is_dropout)
    np.testing.assert_allclose(shifted - jumped, amounts * table["y"].isna(), atol=1e-9)


def test_reference_model_ignores_patients_of_weight_zero():
    outcomes, table = make_trial(400)
    is_excluded = (table["patient"] >= 200) & (table["arm"] == "placebo")
    table["y"] += 5 * (is_excluded & (table["visit"] == 3))
    imputer = GibbsImputer(groups="patient", time="visit", conditional="linear", random_state=0)
    imputer.fit(table, sample_weight=1.0 - is_excluded)
    tables = imputer.sample_imputations(table, 4, reference={"arm": "placebo"})
    actual = stack_outcomes(tables)[:, 1::2, 3][:, np.isnan(outcomes[1::2, 3])].mean()
    assert actual == pytest.approx(MEANS[0, 3], abs=0.7)  # 2.5 more without the weights.


def test_rules_hold_in_wide_layout_and_under_reference():
    table = make_trial(200)[1]
    rng = np.random.default_rng(1)
    table["y"] = (table["y"] + 10).round(2)
    table["baseline"] = table.groupby("patient")["y"].transform("first")
    table["change"] = table["y"] - table["baseline"]
    table["square"] = table["y"] ** 2
    table["is_drug"] = 1.0 * (table["arm"] == "drug")
    table["age"] = np.where(rng.random(200) < 0.2, np.nan, rng.normal(50, 9, 200)).repeat(4)
    table = table.sample(frac=1, random_state=0)
    imputer = fit_imputer(table, derived={"square": lambda t: t["y"] ** 2})
    last_means = []
    for options in {}, {"reference": {"arm": "placebo"}}, {"by": "arm"}:
        (actual,) = imputer.sample_imputations(table, 1, **options)
        assert actual.notna().all().all()
        assert actual.where(table.notna()).equals(table)
        assert (actual.groupby("patient")["age"].nunique() == 1).all()
        np.testing.assert_allclose(actual["change"], actual["y"] - actual["baseline"], atol=0.011)
        np.testing.assert_allclose(actual["square"], actual["y"] ** 2)
        last_means.append(actual.query("visit == 3 and arm == 'drug'")["y"].mean())
    assert last_means[1] < last_means[0] - 0.5


def test_absent_visits_warn(small_trial):
    table, imputer = small_trial
    attended = table.dropna()
    absent_count = len(table) - len(attended)
    with pytest.warns(UserWarning, match=f"no row for some .* 'visit' \\({absent_count} absent"):
        (actual,) = imputer.sample_imputations(attended, 1)
    assert actual.equals(attended)
    with warnings.catch_warnings(action="error"):
        imputer.sample_imputations(table, 1)


def test_unscheduled_rows_and_sparse_columns_keep_visit_means():
    table = make_trial(1000)[1].astype({"visit": float})
    table["lab"] = np.random.default_rng(1).normal(size=len(table))
    table["lab"] = table["lab"].where(table["visit"] % 3 == 0)
    for visit in 0.0, 0.5, np.nan:
        table.loc[len(table)] = 0, visit, "placebo", np.nan, np.nan
    draws = pd.concat(fit_imputer(table).sample_imputations(table, 2))
    assert draws.notna().all().all()
    actual = draws.query("arm == 'drug'").groupby("visit")["y"].mean()
    np.testing.assert_allclose(actual, MEANS[1], atol=0.17)


def test_state_space_model_keeps_arm_by_visit_means(monkeypatch):
    monkeypatch.setattr(WideLayout, "build_problem", lambda self: None)
    rng = np.random.default_rng(0)
    table = make_trial(400)[1]
    expected = MEANS[table["patient"] % 2, table["visit"]]
    y_true = expected + rng.normal(size=400).repeat(4) + rng.normal(0, 0.3, 1600)
    table["y"] = np.where(rng.random(1600) < 0.3, np.nan, y_true)
    actual = stack_outcomes(fit_imputer(table).sample_imputations(table, 4)).mean(axis=0)
    errors = table.assign(error=actual.ravel() - y_true)[table["y"].isna()]
    assert errors.groupby(["arm", "visit"])["error"].mean().abs().max() < 0.2


def test_by_separates_slopes_and_keeps_row_order():
    rng = np.random.default_rng(0)
    arm = rng.choice(["a", "b", "c"], 600)
    x = rng.normal(size=600)
    y = np.where(arm == "c", 5.0, np.where(arm == "a", 3, -3) * x + 0.3 * rng.normal(size=600))
    table = pd.DataFrame({"arm": arm, "x": x, "y": np.where(rng.random(600) < 0.3, np.nan, y)})
    imputer = GibbsImputer(conditional="linear", random_state=0).fit(table)
    for rows in slice(None), slice(50):
        (actual,) = imputer.sample_imputations(table[rows], 1, by="arm")
        assert np.sqrt(np.mean((actual["y"] - y[rows]) ** 2)) < 0.3
        assert (actual["y"][actual["arm"] == "c"] == 5).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "y"}, "In by: column 'y' must be complete"),
        ({"by": "visit"}, "'visit' must be constant within groups"),
        ({"by": "patient"}, "'patient' is not modelled"),
        ({"by": ["arm"]}, "by must be the name or index of one column"),
        ({"strategy": "copy_reference"}, "strategy needs reference"),
        ({"reference": "placebo"}, "reference must be a dict"),
        ({"reference": {"arm": "control"}}, "'control' is not among its labels"),
        ({"reference": {"arm": "placebo"}, "strategy": "j2r"}, "jump_to_reference"),
        ({"reference": {"arm": "placebo"}, "shift_inside": True}, "shift_inside=True cannot"),
    ],
)
def test_invalid_options_raise(small_trial, options, message):
    table, imputer = small_trial
    with pytest.raises(ValueError, match=message):
        imputer.sample_imputations(table, 1, **options)


def test_reference_needs_schedule_and_numeric_outcome(small_trial):
    table = small_trial[0]
    options = {"reference": {"arm": "placebo"}}
    with pytest.raises(ValueError, match="long table of scheduled visits"):
        GibbsImputer(groups="patient").fit(table).sample_imputations(table, 1, **options)
    binary_table = table.assign(y=np.sign(table["y"]).clip(0))
    with pytest.raises(ValueError, match="'y' are categorical, binary"):
        fit_imputer(binary_table).sample_imputations(binary_table, 1, **options)


@pytest.mark.parametrize("options", [{}, {"reference": {"arm": "placebo"}}])
def test_a_change_from_baseline_is_shifted_or_reported(options):
    outcomes, table = make_trial(200)
    table["baseline"] = outcomes[:, 0].repeat(VISIT_COUNT)
    table["change"] = table.y - table.baseline
    imputer = fit_imputer(table)
    low, high = (
        imputer.sample_imputations(table, 1, shift={"change": amount}, **options)[0]
        for amount in (-1, 2)
    )
    np.testing.assert_allclose(high.y - low.y, 3 * table.y.isna(), atol=1e-9)
    imputer = fit_imputer(table, derived={"change": lambda c: c["y"] - c["baseline"]})
    with pytest.warns(UserWarning, match=r"missing values of 'change.*' are not shifted"):
        imputer.sample_imputations(table, 1, shift={"change": 2}, **options)


def test_a_completion_flag_emits_a_warning():
    outcomes, table = make_trial(200)
    table["completed"] = np.isfinite(outcomes[:, -1]).repeat(VISIT_COUNT)
    imputer = fit_imputer(table)
    with pytest.warns(UserWarning, match="'completed' is False observes 'y at visit=3'"):
        imputer.sample_imputations(table, 1)
