"""Imputations and messages for `derived`, `applies`, `censored` and `passthrough`."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from skmbm import GibbsImputer
from skmbm.rules.censoring import compute_tobit_loss
from tests.masking import mask_cells

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
nan = np.nan
ROW_COUNT = 600


def fit_imputer(table, **options):
    return GibbsImputer(random_state=0, **options).set_output(transform="pandas").fit(table)


def compute_dose(columns):
    return columns["x"] ** 2 + np.log(columns["w"])


def compute_band(columns):
    return np.where(columns["dose"] > 5, "high", "low")


@pytest.fixture(scope="module")
def doses():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(2, 0.6, ROW_COUNT), "w": rng.gamma(5, 1, ROW_COUNT)})
    table = table.assign(y=table.x + rng.normal(size=ROW_COUNT), dose=compute_dose(table))
    return table.assign(band=compute_band(table))


def test_derived_cells_are_computed_and_inform_their_sources(doses):
    X_missing = mask_cells(doses, 0.3, seed=1)
    imputer = fit_imputer(X_missing, derived={"band": compute_band, "dose": compute_dose})
    X_filled = imputer.transform(X_missing)
    assert_allclose(X_filled.dose, compute_dose(X_filled), atol=1e-8)
    assert (X_filled.band == compute_band(X_filled)).all()
    solvable = X_missing.x.isna() & X_missing.w.notna() & X_missing.dose.notna()
    assert_allclose(X_filled.x[solvable], doses.x[solvable], atol=1e-6)
    actual = pickle.loads(pickle.dumps(imputer)).transform(X_missing[5:25])
    pd.testing.assert_frame_equal(actual, X_filled[5:25], check_exact=True)


@pytest.mark.parametrize("missing_value", [nan, None])
def test_a_derived_column_may_be_empty_in_training(doses, missing_value):
    X_missing = mask_cells(doses[["x", "w", "y"]], 0.1, seed=1).assign(dose=missing_value)
    imputer = fit_imputer(X_missing, derived={"dose": compute_dose})
    for table in (
        imputer.transform(X_missing),
        imputer.transform_interval(X_missing.dropna(subset=["x", "w"]))[0],
    ):
        assert_allclose(table.dose, compute_dose(table))
    assert not any("dose" in note for note in imputer.notes_)


def test_rounded_derived_column_with_few_outliers_is_accepted(doses):
    table = doses.round({"x": 2, "w": 1, "dose": 1})
    table.loc[:3, "dose"] = 9.0
    assert_array_equal(
        fit_imputer(table, derived={"dose": compute_dose}).transform(table).dose, table.dose
    )


def test_functions_get_dates_and_labels_and_can_return_dates():
    start = pd.Timestamp("2020") + pd.to_timedelta(np.arange(60), "D")
    table = pd.DataFrame({"start": start, "plan": ["week", "month"] * 30})

    def compute_due_date(columns):
        return columns["start"] + np.where(columns["plan"] == "week", 7, 30).astype("m8[D]")

    table["due"] = compute_due_date(table)
    X_missing = table.assign(due=table.due.mask(table.index < 20))
    assert (
        fit_imputer(X_missing, derived={"due": compute_due_date}).transform(X_missing).due
        == table.due
    ).all()


@pytest.fixture(scope="module")
def survey():
    rng = np.random.default_rng(0)
    age = rng.integers(10, 70, ROW_COUNT)
    is_employed = (rng.random(ROW_COUNT) < 0.6) * 1.0
    hours = np.where(
        (is_employed == 1) & (age >= 16), 30 + age / 5 + rng.normal(0, 3, ROW_COUNT), nan
    )
    overtime = np.where(hours > 40, rng.choice(["paid", "unpaid"], ROW_COUNT), None)
    return pd.DataFrame({"age": age, "works": is_employed, "hours": hours, "overtime": overtime})


APPLICABILITY_CONDITIONS = {
    "overtime": lambda columns: columns["hours"] > 40,
    "hours": lambda columns: (columns["works"] == 1) & (columns["age"] >= 16),
}


def test_inapplicable_cells_stay_missing(survey):
    X_missing = mask_cells(survey, 0.2, seed=1)
    imputer = fit_imputer(X_missing, applies=APPLICABILITY_CONDITIONS)
    X_filled = imputer.transform(X_missing)
    for name, function in APPLICABILITY_CONDITIONS.items():
        assert_array_equal(X_filled[name].notna(), function(X_filled))
    assert X_filled[["age", "works"]].notna().all().all()
    assert abs(X_filled.hours.mean() - survey.hours.mean()) < 0.6
    # A missing value in hours is itself evidence that a person does not work.
    assert (X_filled.works == survey.works)[X_missing.works.isna()].mean() > 0.8
    is_unemployed = (X_missing.works == 0).to_numpy()
    assert np.isnan(imputer.transform_std(X_missing)[is_unemployed, 2]).all()
    assert imputer.transform_interval(X_missing)[1].hours[is_unemployed].isna().all()


def test_inapplicable_value_is_preserved_and_excluded_from_fit(survey):
    X_violating = survey.copy()
    row = survey.index[survey.works == 0][0]
    X_violating.loc[row, "hours"] = 99.0
    query = mask_cells(survey, 0.2, seed=1)
    first, second = (
        fit_imputer(table, applies=APPLICABILITY_CONDITIONS) for table in (survey, X_violating)
    )
    pd.testing.assert_frame_equal(first.transform(query), second.transform(query))
    assert second.transform(X_violating).hours[row] == 99


def test_not_applicable_code_becomes_missing(survey):
    coded = pl.from_pandas(survey[["age", "works", "hours"]].fillna(-7))
    imputer = fit_imputer(
        coded,
        applies={"hours": APPLICABILITY_CONDITIONS["hours"]},
        missing_values={"hours": [-7, -8]},
    )
    assert (
        imputer.set_output(transform="polars").transform(coded)["hours"].null_count()
        == survey.hours.isna().sum()
    )


def test_derived_total_can_read_inapplicable_term(survey):
    table = survey.assign(load=np.nan_to_num(survey.hours) + survey.age, weekly=nan)
    derived = {
        "load": lambda columns: np.nan_to_num(columns["hours"]) + columns["age"],
        "weekly": lambda columns: columns["hours"] / 5,
    }
    X_filled = fit_imputer(table, applies=APPLICABILITY_CONDITIONS, derived=derived).transform(
        table.assign(load=nan)
    )
    assert_allclose(X_filled.load, table.load)
    assert_allclose(X_filled.weekly, survey.hours / 5)


@pytest.fixture(scope="module")
def assay():
    rng = np.random.default_rng(0)
    z = rng.normal(size=2 * ROW_COUNT)
    level = np.exp(0.6 * z + 0.8 * rng.normal(size=2 * ROW_COUNT))
    return pd.DataFrame({"z": z, "level": level, "limit": rng.choice([0.3, 0.8], 2 * ROW_COUNT)})


def test_values_below_a_limit_that_differs_by_row(assay):
    is_censored = assay.level < assay.limit
    X_missing = assay.assign(level=assay.level.mask(is_censored))
    imputer = fit_imputer(X_missing, censored={"level": (None, "limit")}, passthrough=["limit"])
    X_filled = imputer.transform(X_missing)
    (lower, upper) = imputer.transform_interval(X_missing)
    assert ((lower.level > 0) & (upper.level <= assay.limit))[is_censored].all()
    assert X_filled.level[is_censored].mean() == pytest.approx(
        assay.level[is_censored].mean(), rel=0.07
    )
    assert (
        0.82
        < ((lower.level < assay.level) & (assay.level < upper.level))[is_censored].mean()
        < 0.97
    )
    errors = (X_filled.level - assay.level)[is_censored]
    assert imputer.transform_std(X_missing)[is_censored, 1].mean() == pytest.approx(
        errors.std(), rel=0.25
    )


def test_top_coding(assay):
    is_censored = assay.level > 3
    X_missing = assay.assign(level=assay.level.mask(is_censored))
    X_filled = (
        fit_imputer(X_missing, censored={"level": (3, None)})
        .transform(X_missing)
        .level[is_censored]
    )
    assert X_filled.min() > 3
    assert X_filled.mean() == pytest.approx(assay.level[is_censored].mean(), rel=0.15)


def test_the_censored_likelihood_and_its_gradient():
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(5), rng.normal(size=5)]
    parameters = np.array([0.3, -0.5, 0.2])
    bounds = np.array([[0.5, -np.inf, 1, -1, 9], [0.5, 0, np.inf, 2, 10]])
    normal = stats.norm(design @ parameters[:2], np.exp(0.2))
    likelihoods = np.where(
        bounds[0] == bounds[1], normal.pdf(bounds[0]), normal.sf(bounds[0]) - normal.sf(bounds[1])
    )
    loss, gradient = compute_tobit_loss(parameters, design, bounds)
    assert loss == pytest.approx(0.5**3 - np.log(likelihoods).sum())
    expected_gradient = optimize.approx_fprime(
        parameters, lambda p: compute_tobit_loss(p, design, bounds)[0]
    )
    assert_allclose(gradient, expected_gradient, rtol=1e-5)


def test_passthrough_columns_have_no_effect(doses):
    X_missing = mask_cells(doses[["x", "w", "y"]], 0.1, seed=1)
    X_passthrough = X_missing.assign(
        leak=doses.y.mask(doses.index < 5), note=["secret", "12"] * (ROW_COUNT // 2)
    )
    imputer = fit_imputer(X_passthrough, passthrough=["leak", "note"])
    X_filled = imputer.transform(X_passthrough)
    pd.testing.assert_frame_equal(
        X_filled[["x", "w", "y"]], fit_imputer(X_missing).transform(X_missing)
    )
    pd.testing.assert_frame_equal(X_filled[["leak", "note"]], X_passthrough[["leak", "note"]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": True}, "rules must be 'auto' or None"),
        ({"derived": [compute_dose]}, "derived must be None or a dict"),
        ({"derived": {"does": compute_dose}}, "In derived: There is no column 'does'"),
        ({"derived": {"dose": "x**2"}}, "'dose' must be callable"),
        (
            {"derived": {"dose": lambda columns: columns["z"]}},
            "'dose' reads column 'z', which does not exist",
        ),
        (
            {"derived": {"dose": lambda columns: columns.x}},
            "'dose' failed with AttributeError.*mapping",
        ),
        ({"derived": {"dose": lambda columns: 1.0}}, "'dose' must read other columns"),
        (
            {"derived": {"dose": lambda columns: columns["x"] - columns["x"].mean()}},
            "'dose'.*that row alone",
        ),
        (
            {"derived": {"dose": lambda columns: columns["x"] ** 2}},
            "'dose' differs from its function of 'x'",
        ),
        (
            {"derived": {"band": lambda columns: np.where(columns["x"] > 0, "a", "b")}},
            "'band' differs",
        ),
        ({"derived": {"dose": lambda columns: columns["dose"]}}, "cycle: 'dose' needs 'dose'"),
        (
            {
                "derived": {"dose": compute_dose},
                "applies": {"x": lambda columns: columns["dose"] > 0},
            },
            "cycle.*'x' needs 'dose'",
        ),
        ({"derived": {"dose": compute_dose}, "censored": {"dose": (None, 0)}}, "'dose' is both"),
        (
            {"derived": {"dose": compute_dose}, "passthrough": ["dose"]},
            "'dose' is also passed through",
        ),
        ({"derived": {"dose": compute_dose, 3: compute_dose}}, "'dose' is named twice"),
        ({"applies": {"y": lambda columns: columns["x"]}}, "'y' must return booleans"),
        (
            {"applies": {"y": lambda columns: columns["x"] > 2}},
            "'y' has a value in .* 'x'.*missing_values",
        ),
        ({"censored": {"x": 0.5}}, r"'x' needs a pair \(lower, upper\)"),
        ({"censored": {"x": (1, 0)}}, "'x' has a lower bound not below"),
        ({"censored": {"x": (0, None)}}, "'x' lie in the censoring interval"),
        ({"censored": {"x": (None, "limit")}}, "In censored: There is no column 'limit'"),
        ({"censored": {"x": (None, "band")}}, "'x' and its limit 'band'"),
        ({"censored": {"band": (None, 1)}}, "'band' must hold some numbers"),
        ({"passthrough": "x"}, "passthrough must be None, or a list"),
    ],
)
def test_invalid_declarations_raise(doses, options, message):
    with pytest.raises(ValueError, match=message):
        fit_imputer(doses, **options)


def test_substituted_censored_value_warns(assay):
    X_substituted = assay.assign(level=assay.level.mask(assay.level < 0.5, 0.25))[:200]
    with pytest.warns(UserWarning, match=r"'level' holds 0.25.*missing_values"):
        fit_imputer(X_substituted, censored={"level": (None, 0.5)})
