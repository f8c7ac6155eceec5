"""The expected values come from cohort_reference.R, with mice 3.19.0 and mitml 0.4-5."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from cohort_tables import make_cohort
from numpy.testing import assert_allclose

from skmbm import pool

pytestmark = pytest.mark.filterwarnings("ignore:Starting with pandas")

_, TABLES = make_cohort()
STAGES = ["stage[T.II]", "stage[T.III]"]
MICE_COX = {
    "estimate": [1.820756817, 2.839209836, 1.036384557],
    "std_error": [0.55208313027, 0.54078249209, 0.02001477959],
    "df": [11.80672796, 16.31650899, 21.14755513],
    "p_value": [0.29939311493, 0.07122425286, 0.08851519022],
    "2.5%": [0.5456262361, 0.9038632650, 0.9941501107],
    "97.5%": [6.075872396, 8.918508811, 1.080413248],
}


def pool_linear_models(formula="pressure ~ stage + age", tables=TABLES, **options):
    return pool((smf.ols(formula, table).fit() for table in tables), **options)


def fit_cox(table, **options):
    return smf.phreg("time ~ stage + age", table, status=table.died, ties="efron").fit(**options)


def make_lifelines_stub(table, robust=False):
    """Return a stub of a fitted CoxPHFitter, whose covariance also ignores `robust`."""
    fit = fit_cox(table)
    names = fit.model.exog_names
    errors = fit_cox(table, groups=table.index).bse if robust else fit.bse
    return SimpleNamespace(
        params_=pd.Series(fit.params, names),
        variance_matrix_=pd.DataFrame(fit.cov_params(), names, names),
        standard_errors_=pd.Series(errors, names),
        event_observed=table.died.astype(bool),
        robust=robust,
        cluster_col=None,
    )


def fit_lifelines_cox(table, **options):
    fitter = pytest.importorskip("lifelines").CoxPHFitter()
    return fitter.fit(table, "time", "died", formula="stage + age", **options)


def get_test_values(test):
    return [test.statistic, *test.df, test.p_value]


@pytest.mark.parametrize("fit", [fit_cox, make_lifelines_stub, fit_lifelines_cox])
def test_hazard_ratios_agree_with_mice(fit):
    pooled = pool(map(fit, TABLES))
    assert pooled.names == (*STAGES, "age")
    summary = pooled.summary(exponentiate=True)
    for title, expected in MICE_COX.items():
        assert_allclose(summary[title], expected, rtol=1e-4)
    assert_allclose(
        get_test_values(pooled.test("stage")), [1.842465, 2, 16.647775, 0.189305], rtol=1e-4
    )


@pytest.mark.parametrize("fit", [make_lifelines_stub, fit_lifelines_cox])
def test_robust_errors_of_lifelines_are_used_and_its_model_based_covariance_is_not(fit):
    fits = [fit(table, robust=True) for table in TABLES]
    pooled = pool(fits)
    assert_allclose(pooled.within, np.mean([fit.standard_errors_**2 for fit in fits], axis=0))
    assert pooled.covariance is None
    assert pooled.test("age").statistic == pytest.approx(
        (pooled["age"].estimate / pooled["age"].std_error) ** 2
    )
    with pytest.raises(ValueError, match="needs their covariances"):
        pooled.test("stage")
    with pytest.raises(ValueError, match="new fitter for each table"):
        pool([fits[0]] * 2)


def test_other_lifelines_models():
    lifelines = pytest.importorskip("lifelines")
    assert pool(fit_lifelines_cox(t, cluster_col="clinic") for t in TABLES).df_complete == 15 - 3
    fitter = lifelines.WeibullAFTFitter()  # A generator may reuse one fitter.
    pooled = pool(fitter.fit(table, "time", "died", formula="stage + age") for table in TABLES[:2])
    assert_allclose(pooled.estimates[1], fitter.params_)
    assert (pooled.df_complete, pooled.test("stage").df[0]) == (90 - 5, 2)
    assert pooled.between.all()


def test_clusters_set_the_degrees_of_freedom():
    gee = pool(smf.gee("pressure ~ age", "clinic", table).fit() for table in TABLES)
    assert gee.df_complete == 15 - 2
    assert pool(fit_cox(table, groups=table.clinic) for table in TABLES).df_complete == 15 - 3


def test_odds_ratios_agree_with_mice():
    pooled = pool(smf.logit("died ~ stage + age", table).fit(disp=False) for table in TABLES)
    summary = pooled.summary(exponentiate=True)
    assert_allclose(summary["estimate"], [0.4237571, 1.2055125, 1.8161571, 1.004922], rtol=1e-6)
    assert_allclose(summary["97.5%"], [10.661796, 5.037625, 6.278031, 1.053808], rtol=1e-3)


def test_variance_components_agree_with_mitml():
    fits = (smf.mixedlm("pressure ~ age", table, groups="clinic").fit() for table in TABLES)
    pooled = pool(fits)
    assert_allclose(pooled.estimate, [108.32934, 0.25055373, 169.19423], rtol=1e-3)
    assert_allclose(pooled.std_error[:2], [9.836478, 0.15110861], rtol=1e-2)
    assert pooled.residual_variance == pytest.approx(105.62237, rel=1e-3)
    assert pooled.summary(exponentiate=True)["estimate"][2] == pooled["clinic Var"].estimate
    lower, upper = pooled["clinic Var"].interval(0.9999)
    assert lower * upper == pytest.approx(pooled.estimate[2] ** 2)
    assert np.isnan(pooled.p_value).tolist() == [False, False, True]
    with pytest.raises(ValueError, match="variance of a random effect"):
        pooled.test("clinic Var")


@pytest.mark.filterwarnings("ignore:Every imputation")
@pytest.mark.parametrize("as_component", [False, True])
def test_a_variance_has_the_standard_error_of_the_balanced_analysis_of_variance(as_component):
    table = TABLES[0]
    options = {"vc_formula": {"own": "1"}} if as_component else {}
    fit = smf.mixedlm("pressure ~ 1", table, groups="clinic", **options).fit(gtol=1e-9)
    clinics = table.groupby("clinic").pressure
    between = 6 * clinics.mean().var()
    within = clinics.var().mean()
    component = pool([fit, fit])[1]
    assert component.estimate == pytest.approx((between - within) / 6, rel=1e-4)
    assert component.variance == pytest.approx(2 * (between**2 / 14 + within**2 / 75) / 36, 1e-3)


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("stage", {}, [0.3478445872, 2, 57.89242702, 0.707674406]),
        (["stage", "age"], {}, [1.351932778, 3, 60.45305948, 0.2660778944]),
        ("age", {}, [3.382986723, 1, 9.357599259, 0.09775765753]),
        (STAGES, {"df_complete": np.inf}, [0.3478445872, 2, 210.0691316, 0.7066146052]),
        (
            [1, -2],
            {"df_complete": np.inf, "tables": TABLES[:3]},
            [0.5666067729, 2, 121.6368879, 0.5689380679],
        ),
    ],
)
def test_wald_tests_agree_with_mice(names, options, expected):
    assert_allclose(get_test_values(pool_linear_models(**options).test(names)), expected, rtol=1e-8)


def test_where_reiters_formula_fails_one_term_is_tested_as_in_the_table():
    pooled = pool_linear_models(tables=TABLES[:4])
    assert pooled.test("age").p_value == pytest.approx(pooled["age"].p_value)
    assert 0 < pool_linear_models(df_complete=4).test("stage").df[1] < 4


def test_r_squared_and_covariance_agree_with_mice():
    pooled = pool_linear_models()
    assert_allclose(pooled.r_squared(), [0.05812299899, 0.000262477756, 0.1960327242], rtol=1e-3)
    # mice squares the lower bound, and so loses its sign.
    assert_allclose(pooled.r_squared(True), [0.01907440728, -0.02748341, 0.17476282], rtol=1e-3)
    assert pooled.r_squared(level=0.99).lower == 0
    assert_allclose(pooled.covariance[1], [-11.91134806, 20.27895144, 10.3419318, 0.0102791491])
    with pytest.raises(ValueError, match="needs fitted linear models"):
        pool(map(fit_cox, TABLES)).r_squared()


def test_imputations_needed_follows_the_quadratic_rule():
    odds = 0.2966286346 / (1 - 0.2966286346) * np.exp(1.96 * np.sqrt(2 / 6))  # mice's largest fmi
    assert (
        pool_linear_models().imputations_needed()
        == np.ceil(1 + 200 * (odds / (1 + odds)) ** 2)
        == 66
    )
    assert pool_linear_models().imputations_needed(relative_error=0.1) == 18


def test_terms_are_found_by_name_and_by_factor():
    pooled = pool_linear_models("pressure ~ C(stage, Treatment('II')) * age")
    assert pooled["stage"].names == pooled.names[1:3]
    assert pooled["stage:age"].names == pooled.names[4:]
    assert isinstance(pooled["age"].estimate, float)
    assert pooled["age"].interval() == tuple(bound[3] for bound in pooled.interval())
    assert_allclose(pooled[["age", 0]].covariance, pooled.covariance[np.ix_([3, 0], [3, 0])])
    assert "age" in pooled
    bands = "pd.cut(age, [0, 55, 65, 99])"
    assert pool_linear_models(f"pressure ~ {bands} * stage").test(bands).df[0] == 2
    with pytest.raises(KeyError, match=r"no term .*sex.*The terms are .*Intercept"):
        pooled.test("sex")


def test_a_summary_is_text_html_and_columns():
    markup_tables = [table.assign(stage=table.stage.replace("II", "<b>$1")) for table in TABLES]
    summary = pool_linear_models("pressure ~ 0 + stage", markup_tables).summary(level=0.9)
    assert str(summary).splitlines()[-1].startswith("R-squared 0.0")
    assert "<th>stage[&lt;b&gt;$1]</th>" in summary._repr_html_()
    for frame in pd.DataFrame(summary), pl.DataFrame(summary):
        assert list(frame["5%"]) == summary["5%"]


@pytest.mark.parametrize(
    ("absent", "message_pattern"), [("III", r"^'stage\[T.III\]'"), ("I", "^'Intercept'")]
)
def test_error_names_a_category_absent_from_one_table(absent, message_pattern):
    tables = [table.astype({"stage": "category"}) for table in TABLES]
    tables[2].loc[tables[2].stage == absent, "stage"] = "II"
    with pytest.raises(
        ValueError, match=f"{message_pattern}.* in imputation 2 .*category is absent"
    ):
        pool_linear_models(tables=tables)


def test_terms_on_very_different_scales_are_not_reported_as_collinear():
    pooled = pool_linear_models("pressure ~ I(age + 2000) + I((age + 2000) ** 2)")
    assert pooled.test([1, 2]).statistic == pytest.approx(
        pool_linear_models("pressure ~ age + I(age ** 2)").test([1, 2]).statistic, rel=1e-3
    )
