"""The expected values come from cohort_reference.R: mice 3.19.0, mitml 0.4-5 and survey 4.5."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
import svy
from cohort_tables import make_cohort
from numpy.testing import assert_allclose
from scipy import special, stats

from skmbm import pool, pool_chi2, pool_likelihood_ratio

pytestmark = pytest.mark.filterwarnings("ignore:Starting with pandas")

_, TABLES = make_cohort()
NEW_ROW = pd.DataFrame({"age": [70]}, index=["at 70"])


def fit_linear(formula):
    return [smf.ols(formula, table).fit() for table in TABLES]


def fit_logistic(formula):
    return [smf.logit(formula, table).fit(disp=False) for table in TABLES]


def get_rubin_values(pooled):
    return np.ravel([pooled.estimate, pooled.variance, pooled.df, pooled.fmi])


def get_test_values(test):
    return [test.statistic, *test.df, test.p_value]


def test_marginal_effects_agree_with_mice():
    pooled = pool(fit.get_margeff() for fit in fit_logistic("died ~ age"))
    assert pooled.names == ("age",)
    expected = [9.750379431e-4, 3.059655471e-5, 68.42228409, 0.1198092399]
    assert_allclose(get_rubin_values(pooled), expected, rtol=1e-5)


def test_multinomial_marginal_effects_keep_their_labels():
    fits = [smf.mnlogit("I(clinic % 3) ~ age + died", t).fit(disp=False) for t in TABLES[:2]]
    frames = [fit.get_margeff().summary_frame() for fit in fits]
    pooled = pool(fit.get_margeff() for fit in fits)
    assert pooled.names == tuple(frames[0].index)
    assert_allclose(pooled.estimates, [frame["dy/dx"] for frame in frames])
    assert_allclose(pooled.variances, [frame["Std. Err."] ** 2 for frame in frames])


@pytest.mark.parametrize(
    "contrast",
    [
        "stage[T.III] - stage[T.II]",
        "-(2 * stage[T.II] - stage[T.III] * 2) / 2",
        {"stage[T.III]": 1, "stage[T.II]": -1},
        pd.Series({"stage[T.III]": 1, "stage[T.II]": -1}),
        [0, -1, 1, 0],
        np.array([[0, -1, 1, 0]]),
    ],
)
def test_contrasts_agree_with_mice(contrast):
    fits = fit_linear("pressure ~ stage + age")
    expected = [-0.9073888566, 21.9940905237, 51.7292721997, 0.1912965945]
    assert_allclose(get_rubin_values(pool(fits).estimate_contrast(contrast)), expected)
    assert_allclose(get_rubin_values(pool(f.t_test([0, -1, 1, 0]) for f in fits)), expected)


def test_several_contrasts_can_be_tested_together_and_bad_ones_are_named():
    pooled = pool(fit_linear("pressure ~ stage * age"))
    both = pooled.estimate_contrast(["age + stage[T.II]:age", "age"])
    assert both.test([0, 1]).statistic == pytest.approx(
        pooled.test(["age", "stage[T.II]:age"]).statistic
    )
    for text in "age * age", "age - sex", "age +", "1 / age":
        with pytest.raises(ValueError, match="not a linear combination"):
            pooled.estimate_contrast(text)
    with pytest.raises(KeyError, match="no term 'sex'"):
        pooled.estimate_contrast({"sex": 1})
    with pytest.raises(ValueError, match="needs their covariances"):
        pool([[1, 2], [2, 3]], [[1, 1], [1, 1]]).estimate_contrast([1, -1])


def test_a_t_test_keeps_its_hypothesis():
    fits = fit_linear("pressure ~ age")
    pooled = pool(fit.t_test("age = 1") for fit in fits)
    assert_allclose(pooled.estimate, pool(fits)["age"].estimate)
    assert_allclose(pooled.p_value, pool(fits).estimate_contrast("age - 1").p_value)
    means = pool(stats.ttest_1samp(table.age, 60) for table in TABLES)
    differences = pool(stats.ttest_1samp(table.age - 60, 0) for table in TABLES)
    assert (means.estimate - 60, means.p_value) == pytest.approx(
        (differences.estimate, differences.p_value)
    )


def test_predictions_agree_with_mice():
    pooled = pool(fit.get_prediction(NEW_ROW) for fit in fit_linear("pressure ~ age"))
    assert pooled.names == ("at 70",)
    expected = [126.837465253, 6.547577482, 52.265129439, 0.192554613]
    assert_allclose(get_rubin_values(pooled), expected)


@pytest.mark.parametrize("is_glm", [False, True])
def test_the_interval_of_a_predicted_probability_stays_between_0_and_1(is_glm):
    binomial = sm.families.Binomial()
    fits = fit_logistic("died ~ age")
    fits = [smf.glm("died ~ age", t, family=binomial).fit() for t in TABLES] if is_glm else fits
    pooled = pool(fit.get_prediction(pd.DataFrame({"age": [-30, 150]})) for fit in fits)
    lower, upper = pooled.interval()
    assert (pooled.estimate - 2 * pooled.std_error).min() < 0 < lower.min() < upper.max() < 1


def test_scipy_results_agree_with_mice():
    tests = (stats.ttest_ind(t.age[t.died == 0], t.age[t.died == 1]) for t in TABLES)
    expected = [-0.3718623482, 4.9390583681, 71.3439078619, 0.1070078904]
    assert_allclose(get_rubin_values(pool(tests)), expected)
    pooled = pool(stats.pearsonr(table.age, table.pressure) for table in TABLES)
    margin = stats.t.isf(0.025, 67.41188893412) * 0.01579625866**0.5
    expected = np.tanh(0.21641768179 + np.array([0, -margin, margin]))
    assert_allclose([pooled.estimate, *pooled.interval()], expected)
    assert pooled.p_value == pytest.approx(2 * stats.t.sf(0.21641768 / 0.01579626**0.5, 67.41189))


def test_rank_correlations_and_one_sided_tests():
    pooled = pool(stats.spearmanr(table.age, table.pressure) for table in TABLES)
    of_ranks = pool(stats.pearsonr(table.age.rank(), table.pressure.rank()) for table in TABLES)
    assert (pooled.estimate, pooled.within) == pytest.approx(
        (of_ranks.estimate, 1.06 * of_ranks.within)
    )
    with pytest.raises(ValueError, match="does not determine its standard error"):
        pool(stats.kendalltau(table.age, table.pressure) for table in TABLES)
    for test in stats.ttest_ind, stats.pearsonr:
        with pytest.raises(ValueError, match="two-sided"):
            pool(test(table.age, table.pressure, alternative="less") for table in TABLES)


def test_kaplan_meier_curves_agree_with_survfit_and_mice():
    fitter = pytest.importorskip("lifelines").KaplanMeierFitter
    late = [table[table.stage == "III"] for table in TABLES]
    curves = [fitter().fit(table.time, table.died, timeline=[0.5]) for table in late]
    expected = [0.4100649387, 0.0190010125, 144.1218981439, 0.1973222957]
    assert_allclose(get_rubin_values(pool(curves)), expected)
    margin = stats.t.isf(0.025, 145.3387276693) * 0.1447306097**0.5
    expected = np.exp(-np.exp(-0.1160577556 + np.array([0, margin, -margin])))
    pooled = pool(curves, transform="cloglog")
    assert_allclose(np.ravel([pooled.estimate, *pooled.interval()]), expected)
    from_start = pool(fitter().fit(table.time, table.died, timeline=[0, 0.5]) for table in late)
    assert from_start.interval()[0][0] == 1
    with pytest.raises(ValueError, match="timeline=times"):
        pool(fitter().fit(table.time, table.died) for table in late)


def test_a_proportion_is_pooled_on_the_logit_scale():
    proportions = np.array([(table.stage == "III").mean() for table in TABLES])
    pooled = pool(proportions, proportions * (1 - proportions) / 90, transform="logit")
    margin = stats.t.isf(0.025, 155.08558718466) * 0.06919969955**0.5
    expected = special.expit(-1.00419713486 + np.array([0, -margin, margin]))
    assert_allclose([pooled.estimate, *pooled.interval()], expected)
    with pytest.raises(ValueError, match=r"between 0 and 1.* 1\.2 in imputation 1"):
        pool([0.5, 1.2], [0.1, 0.1], transform="logit")


@pytest.mark.parametrize(
    ("transform", "link"), [("log", np.log), ("cloglog", sm.families.links.CLogLog())]
)
def test_a_transform_equals_pooling_on_its_scale(transform, link):
    estimates = np.array([0.02, 0.05, 0.01])
    slopes = (link(estimates + 1e-8) - link(estimates - 1e-8)) / 2e-8
    pooled = pool(estimates, np.full(3, 1e-3), transform=transform)
    expected = pool(link(estimates), 1e-3 * slopes**2)
    assert_allclose(link(np.array(pooled.interval())), expected.interval(), rtol=1e-6)
    assert_allclose(pooled.p_value, expected.p_value if transform == "log" else np.nan, rtol=1e-5)


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame, dict])
def test_rows_of_a_table_of_estimates_are_matched_by_their_keys(frame_class):
    columns = {"term": ["a", "a", "b"], "contrast": ["1 - 0", "2 - 0", "dY/dX"]}
    first = columns | {"estimate": [1.0, 2.0, 3.0], "std_error": [1.0, 2.0, 3.0]}
    second = {k: v[::-1] for k, v in (first | {"estimate": [3.0, 4.0, 5.0]}).items()}
    pooled = pool([frame_class(first), frame_class(second)])
    assert pooled.names == (("a", "1 - 0"), ("a", "2 - 0"), ("b", "dY/dX"))
    assert (pooled.estimate.tolist(), pooled.within.tolist()) == ([2, 3, 4], [1, 4, 9])
    with pytest.raises(ValueError, match=r"needs a column 'estimate'.*'term'"):
        pool([frame_class(columns)] * 2)


def test_survey_estimates_agree_with_mitools():
    design = svy.Design(stratum="region", psu="clinic", wgt="weight")
    frames = (
        t.assign(weight=1.0 + t.index % 4, region=t.clinic % 3, old=1.0 * (t.age > 65))
        for t in TABLES
    )
    samples = [svy.Sample(pl.from_pandas(frame), design) for frame in frames]
    prevalence = pool(sample.estimation.mean("old") for sample in samples)
    assert_allclose([prevalence.estimate, prevalence.std_error], [[0.2563527653], [0.06470460944]])
    regression = pool(sample.glm.fit(y="pressure", x=["age"]) for sample in samples)
    assert_allclose(regression.estimate, [97.9443168811, 0.4315456493], rtol=1e-6)
    assert_allclose(regression.std_error, [12.9430589942, 0.2030632811], rtol=1e-6)
    assert (prevalence.df_complete, regression.df_complete) == (12, 11)


def test_d2_agrees_with_mitml():
    test = pool_chi2([7.1, 5.3, 9.8, 6.4, 8.0], 2)
    assert_allclose(get_test_values(test)[:3], [3.1196345781, 2, 240.6391561126])
    assert pool_chi2([4.0, 4.0], 3).p_value == pytest.approx(stats.chi2.sf(4, 3))
    with pytest.raises(ValueError, match="non-negative"):
        pool_chi2([1.0, -1.0], 1)


def test_d3_agrees_with_mitml_and_mice():
    formulas = "pressure ~ stage + age", "pressure ~ age"
    expected = [0.3418278445, 2, 172.6422102, 0.7109502566]
    assert_allclose(get_test_values(pool_likelihood_ratio(*map(fit_linear, formulas))), expected)
    glms = ([smf.glm(formula, table).fit() for table in TABLES] for formula in formulas)
    assert_allclose(get_test_values(pool_likelihood_ratio(*glms)), expected)
    test = pool_likelihood_ratio(fit_logistic("died ~ stage + age"), fit_logistic("died ~ 1"))
    # mitml has no logistic D3, and mice's linear one differs from mitml's by 1% too.
    assert_allclose(get_test_values(test), [0.3061974177, 3, 152.6173561115, 0.8208815783], 0.01)
    with pytest.raises(ValueError, match="more parameters than reduced"):
        pool_likelihood_ratio(*map(fit_linear, formulas[::-1]))
    with pytest.raises(ValueError, match="different responses"):
        pool_likelihood_ratio(fit_linear(formulas[0]), fit_linear("time ~ age"))


def test_d3_of_mixed_models_agrees_with_mitml():
    def fit_mixed(formula, reml=False):
        return [smf.mixedlm(formula, table, groups="clinic").fit(reml=reml) for table in TABLES]

    reduced = fit_mixed("pressure ~ 1")
    test = pool_likelihood_ratio(fit_mixed("pressure ~ stage + age"), reduced)
    assert_allclose(get_test_values(test), [1.297158114, 3, 83.90896696, 0.2808300155], rtol=1e-4)
    with pytest.raises(ValueError, match="reml=False"):
        pool_likelihood_ratio(fit_mixed("pressure ~ age", reml=True), reduced)


def test_a_column_selects_its_splines_and_interactions():
    spline = "bs(age, knots=[60], lower_bound=30, upper_bound=90)"
    pooled = pool(fit_linear(f"pressure ~ {spline} + stage + died:np.log(age) + time"))
    assert pooled.test("age") == pooled.test(
        [name for name in pooled.names if "age)" in name or "(age" in name]
    )
    assert pooled.test("age").df[0] == 5
    pooled = pool(fit_linear("pressure ~ age * stage + I(age ** 2)"))
    assert [pooled.test(key).df[0] for key in ("age", ["age"], "stage", "age:stage")] == [
        4,
        1,
        4,
        2,
    ]


@pytest.mark.parametrize(("re_formula", "expected_slope_df"), [("1", 90 - 6), ("age", 15 - 2)])
def test_cluster_level_terms_count_clusters(re_formula, expected_slope_df):
    tables = [t.assign(arm=t.clinic % 2, age=(t.age - 60) / 10) for t in TABLES[:2]]
    with warnings.catch_warnings(action="ignore"):  # The slope's variance is near 0.
        pooled = pool(
            smf.mixedlm("pressure ~ arm * age", t, re_formula, groups="clinic").fit()
            for t in tables
        )
    assert pooled["arm"].df < pooled["arm"].df_complete == 15 - 2
    assert pooled["arm:age"].df_complete == expected_slope_df


@pytest.mark.parametrize("engine", ["patsy", "formulaic"])
@pytest.mark.parametrize("factor", ["bs(age, df=4)", "scale(age)"])
def test_bases_that_differ_between_tables_are_named(factor, engine, monkeypatch):
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", engine)
    with pytest.warns(UserWarning, match=r"learned different knots.*lower_bound") as caught:
        pool(fit_linear(f"pressure ~ {factor} + scale(time) + stage"))
    assert str(caught[0].message).startswith(f"{factor!r} learned")


def test_survey_weights_as_frequencies_are_reported():
    weights = np.full(90, 5000)
    with pytest.warns(UserWarning, match=r"near 1 for .*'age'.*freq_weights"):
        pool(smf.glm("pressure ~ age", table, freq_weights=weights).fit() for table in TABLES)


@pytest.mark.parametrize("as_array", [False, True])
def test_parameters_of_several_equations_follow_their_covariance(as_array):
    frames = [table[["age", "pressure"]] for table in TABLES]
    fits = [sm.tsa.VAR(frame.to_numpy() if as_array else frame).fit(1) for frame in frames]
    pooled = pool(fits)
    assert_allclose(pooled.estimates[0] / pooled.variances[0] ** 0.5, np.ravel(fits[0].tvalues))


def test_a_table_keeps_the_range_of_its_own_intervals_and_its_named_index():
    extremes = pd.DataFrame({"age": [-30, 150]})
    predictions = [fit.get_prediction(extremes) for fit in fit_logistic("died ~ age")]
    pooled = pool((prediction.summary_frame() for prediction in predictions), df_complete=88)
    assert_allclose(pooled.interval(), pool(predictions).interval())
    means = (t.groupby("died").age.agg(["count", "mean", "sem"]) for t in TABLES)
    assert pool(means).names == (0, 1)


def test_d2_converts_f_statistics_and_d3_needs_nested_models():
    fits = fit_linear("pressure ~ stage + age")
    f_tests, chi2_tests = (
        [fit.wald_test(np.eye(4)[1:3], use_f=use_f, scalar=True) for fit in fits]
        for use_f in (True, False)
    )
    assert pool_chi2(f_tests, 2).statistic == pytest.approx(pool_chi2(chi2_tests, 2).statistic)
    with pytest.raises(ValueError, match="must span those of reduced"):
        pool_likelihood_ratio(fits, fit_linear("pressure ~ time"))
