"""`analysis=`: formulas, likelihoods, and the compatibility of the imputations."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from formulaic import model_matrix
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.duration.hazard_regression import PHReg

from benchmarks.analyses import fit_cox_model
from benchmarks.analysis_models import SCENARIOS
from skmbm import GibbsImputer
from skmbm.imputation.conditionals.grid_sampling import sample_on_grid
from skmbm.imputation.outcomes.design import Design
from skmbm.imputation.outcomes.formula import parse_analyses
from skmbm.imputation.outcomes.likelihoods import CoxLikelihood, LogisticLikelihood
from skmbm.table import Schema, wrap_table


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 3)), columns=["x", "z", "y"])
    return frame.assign(
        site=rng.choice(list("abc"), 200),
        dose=rng.integers(1, 4, 200),
        cured=rng.choice(["no", "yes"], 200),
        time=rng.exponential(size=200),
        event=rng.integers(2, size=200),
        **{"body mass": rng.lognormal(size=200)},
    )


def parse_table_analyses(analysis, frame):
    schema = Schema.learn(wrap_table(frame))
    rows = schema.encode(wrap_table(frame))
    return parse_analyses(analysis, schema.columns, rows), rows.T


def impute_table(frame, analysis, n_imputations=4, **parameters):
    imputer = GibbsImputer(**{"conditional": "mixture", "random_state": 0} | parameters)
    return imputer.fit(frame).sample_imputations(frame, n_imputations, analysis=analysis)


@pytest.mark.parametrize(
    "terms",
    [
        "x * z + I(x**2)",
        "bs(x, df=5) + cr(z, df=3)",
        "poly(x, 3) * site",
        "C(dose, Treatment(2)) * x + I(site == 'a') * z",
        "np.log(`body mass`) + x:site:cured",
    ],
)
def test_design_has_the_span_of_the_model_matrix(table, terms):
    (model,), values = parse_table_analyses(f"y ~ {terms}", table)
    design = Design.from_terms(model.terms, values)
    actual = np.c_[np.ones(200), design.build_matrix(values).T]
    expected = np.asarray(model_matrix(terms, table))
    rank = np.linalg.matrix_rank
    assert actual.shape[1] == rank(expected) == rank(np.c_[actual, expected], 1e-8)
    slopes = np.arange(actual.shape[1] - 1.0)
    candidates = [np.array([values[0] + 9, values[0]]), *values[1:]]
    assert_allclose(design.predict(slopes, candidates)[1], actual[:, 1:] @ slopes, atol=1e-8)


def test_families_and_order_of_several_formulas(table):
    formulas = ["Surv(time, event) ~ y + strata(site)", "y ~ cured", "cured ~ x", "y ~ Q('z')"]
    models, _ = parse_table_analyses(formulas, table)
    assert [(model.family, model.format_formula([])) for model in models] == [
        ("logistic", "cured ~ x"),
        ("linear", "y ~ cured + Q('z')"),
        ("Cox", "Surv(time, event) ~ y + strata(site)"),
    ]


@pytest.mark.parametrize("strata", ["strata(site, dose)", "strata(site) + strata(dose)"])
def test_each_stratum_has_one_code(table, strata):
    (model,), values = parse_table_analyses(f"Surv(time, event) ~ x + {strata}", table)
    codes = table.assign(code=model.evaluate_response(values)[2]).groupby(["site", "dose"]).code
    assert (codes.nunique() == 1).all()
    assert codes.first().nunique() == 9


@pytest.mark.parametrize(
    ("analysis", "message"),
    [
        ("y ~ x + age", "term 'age' .* 'age' is neither a column"),
        ("y ~ x:log(age)", r"term 'log\(age\)' .* 'age' is neither"),
        ("y ~ log(x)", r"term 'log\(x\)' .* not finite"),
        ("y ~ x + I(2 * x)", r"term 'I\(2 \* x\)' .* collinear"),
        ("y ~ C(x)", r"term 'C\(x\)' .* degrees of freedom"),
        ("y ~ x + x:y", "term 'x:y' .* reads the response"),
        ("site ~ x", "term 'site' .* two labels"),
        ("y ~ strata(site)", r"term 'strata\(site\)' .* Surv"),
        ("Surv(time, dose) ~ x", r"term 'Surv\(time, dose\)' .* event must be 1"),
        ("Surv(time, cured) ~ x", r"term 'Surv\(time, cured\)' .* has labels"),
        ("Surv(z, time, event) ~ x", "only right censoring"),
        ("x + z", "response ~ terms"),
        ("y ~ x + (", "cannot parse"),
        (["y ~ x", "x ~ y"], "inputs of each other"),
        (["y ~ x", "exp(y) ~ z"], "another response"),
        (3, "must be a formula"),
    ],
)
def test_invalid_formula_is_reported(table, analysis, message):
    with pytest.raises(ValueError, match=message):
        parse_table_analyses(analysis, table)


@pytest.mark.parametrize("family", ["logistic", "Cox"])
def test_posterior_draws_match_statsmodels(family):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2, 300))
    events = 1.0 * (rng.random(300) < expit(inputs[0]))
    if family == "logistic":
        likelihood, response = LogisticLikelihood, events[None]
        expected = sm.Logit(events, np.c_[inputs.T, np.ones(300)]).fit(disp=0)
    else:
        strata = np.arange(300) % 3
        times = np.ceil(5 * rng.exponential(size=300) * np.exp(strata - inputs[1]))
        likelihood, response = CoxLikelihood, np.array([times, events, strata])
        expected = PHReg(times, inputs.T, events, strata=strata).fit()
    slopes = [
        likelihood.sample_posterior(inputs, response, np.ones(300), np.zeros(2), rng).slopes
        for _ in range(150)
    ]
    scores = (slopes - expected.params[:2]) / expected.bse[:2]
    assert_allclose(scores.mean(axis=0), 0, atol=0.25)
    assert_allclose(scores.std(axis=0), 1, atol=0.2)


def test_an_input_that_is_constant_within_strata_does_not_affect_the_cox_likelihood():
    rng = np.random.default_rng(0)
    strata = np.arange(200.0) // 4
    inputs = np.array([rng.normal(size=200), strata / 10])
    response = np.array([rng.exponential(size=200) / np.exp(inputs[0]), np.ones(200), strata])
    results = []
    for initial_slopes in np.array([[0.0, 0.0], [0.0, 20.0]]):
        rng = np.random.default_rng(0)
        cox = CoxLikelihood.sample_posterior(inputs, response, np.ones(200), initial_slopes, rng)
        results.append(cox.evaluate(cox.slopes @ inputs, response))
    assert_allclose(*results, atol=0.1)


@pytest.mark.parametrize("std", [1.0, 0.02])
def test_grid_sampler_resolves_a_normal_density(std):
    bound = np.full(4000, 8.0)
    rng = np.random.default_rng(0)
    drawn = sample_on_grid(lambda x: -(((x - 1.1) / std) ** 2) / 2, -bound, bound, rng)
    assert_allclose([(drawn.mean() - 1.1) / std, drawn.std() / std], [0, 1], atol=0.07)


@pytest.mark.parametrize(
    ("family", "conditional"), [("linear", "mixture"), ("logistic", "linear"), ("Cox", "mixture")]
)
def test_imputations_keep_an_interaction(family, conditional):
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 1000))
    signal = 0.5 * x + x * z
    frame = pd.DataFrame({"x": x, "z": z, "y": signal + noise})
    formula, fit = "y ~ x * z", smf.ols
    if family == "logistic":
        frame["y"], fit = 1 * (rng.random(1000) < expit(signal)), smf.glm
    elif family == "Cox":
        frame = frame.assign(y=rng.exponential(size=1000) / np.exp(signal), event=noise < 1)

    def estimate_interaction(completed):
        if family == "Cox":
            return fit_cox_model(
                np.c_[completed.x, z, completed.x * z],
                1 * frame.event.to_numpy(),
                frame.y.to_numpy(),
            )[0][-1]
        options = {"family": sm.families.Binomial()} if family == "logistic" else {}
        return fit(formula, completed, **options).fit().params["x:z"]

    analysis = "Surv(y, event) ~ x * z" if family == "Cox" else formula
    incomplete = frame.assign(x=frame.x.mask(rng.random(1000) < 0.4))
    tables = impute_table(incomplete, analysis, 3, conditional=conditional)
    # Imputations that ignore the product give about 0.5.
    actual = np.mean([estimate_interaction(completed) for completed in tables])
    assert actual == pytest.approx(estimate_interaction(frame), abs=0.17)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_incomplete_factor_spline_response_and_auxiliary_column():
    rng = np.random.default_rng(1)
    x, auxiliary, noise = rng.normal(size=(3, 600))
    frame = pd.DataFrame({"x": x, "arm": rng.choice(list("abc"), 600), "auxiliary": auxiliary})
    frame["y"] = np.abs(x) + 2 * x * (frame.arm == "b") + auxiliary + 0.3 * noise
    formula = "y ~ bs(x, df=5) + x:arm"
    tables = impute_table(frame.mask(rng.random(frame.shape) < 0.15), formula, 2)
    for completed in tables:
        residual_variance = smf.ols(f"{formula} + auxiliary", completed).fit().scale
        assert residual_variance == pytest.approx(0.1, abs=0.04)


def test_terms_of_a_derived_column_inform_its_source():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(1, 2, (400, 2)), columns=["mass", "height"])
    frame["ratio"] = frame.mass / frame.height
    frame["y"] = 5 * (frame.ratio - 1) ** 2 + 0.1 * rng.normal(size=400)
    frame.loc[:120, ["mass", "ratio"]] = np.nan
    derived = {"ratio": lambda cells: cells["mass"] / cells["height"]}
    formula = "y ~ ratio + I(ratio**2)"
    (completed,) = impute_table(frame, formula, 1, derived=derived)
    assert smf.ols(formula, completed).fit().scale == pytest.approx(0.01, rel=0.4)


def test_unused_analysis_emits_a_warning(table):
    frame = table[["x", "z", "y"]].mask(np.eye(200, 3, dtype=bool))
    with pytest.warns(UserWarning, match="not used to draw 'x',"):
        impute_table(frame, "y ~ x * z", 1, blankets={"x": ["z"]})


@pytest.mark.parametrize("by", [None, "arm"])
@pytest.mark.filterwarnings("error")
def test_analysis_applies_to_each_visit_of_a_long_table(by):
    rng = np.random.default_rng(0)
    patient = np.arange(200).repeat(2)
    frame = pd.DataFrame({"id": patient, "visit": np.tile([1, 2], 200), "arm": patient % 2})
    frame["x"] = rng.normal(size=200)[patient]
    frame["y"] = frame.visit * np.abs(frame.x) + frame.arm + 0.2 * rng.normal(size=400)
    frame.loc[patient < 60, "x"] = np.nan
    formula = "y ~ arm + C(visit) * np.abs(x)"
    imputer = GibbsImputer(groups="id", time="visit", random_state=0).fit(frame)
    (completed,) = imputer.sample_imputations(frame, 1, analysis=formula, by=by)
    assert smf.ols(formula, completed).fit().scale == pytest.approx(0.04, rel=0.3)


@pytest.mark.parametrize(
    ("scenario", "family"), [("lognormal", "linear"), ("logistic", "logistic"), ("cox", "Cox")]
)
def test_search_proposes_the_outcome_model(scenario, family):
    X_missing = SCENARIOS[scenario].simulate(0)[1]
    imputer = GibbsImputer(conditional="mixture", rules=None, random_state=0).fit(X_missing)
    assert imputer.describe_conditionals(X_missing)[0, 2].endswith(f"a detected {family} model")


def test_a_detected_product_keeps_its_rivals():
    X_missing = SCENARIOS["product"].simulate(0, n_rows=600)[1]
    imputer = GibbsImputer(conditional="mixture", rules=None, random_state=0).fit(X_missing)
    terms = imputer.describe_conditionals(X_missing)[0, 4]
    assert "x0:x1" in terms or "x1:x0" in terms
    assert terms.count(":") > 1


def test_declared_inputs_are_not_shrunk():
    X_missing = SCENARIOS["auxiliary"].simulate(0)[1]
    X_missing[:, 1:] = SCENARIOS["auxiliary"].simulate(0)[0][:, 1:]
    imputer = GibbsImputer(conditional="linear", rules=None, random_state=0).fit(X_missing)
    formula = "x4 ~ " + " + ".join(f"x{j}" for j in range(20) if j != 4)
    assert "shrinkage" in imputer.describe_conditionals(X_missing)[0, 2]
    assert "shrinkage" not in imputer.describe_conditionals(X_missing, analysis=formula)[0, 2]


def test_a_spurious_product_does_not_mask_a_logistic_model():
    X_missing = SCENARIOS["logistic"].simulate(9)[1]
    imputer = GibbsImputer(conditional="mixture", random_state=0).fit(X_missing)
    assert "detected logistic model" in str(imputer.describe_conditionals(X_missing))


@pytest.mark.parametrize("factor", ["x", "z"])
def test_a_product_that_is_a_column_keeps_the_slopes(factor):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 3)), columns=["x", "z", "y"])
    frame["product"] = frame.x * frame[factor]
    frame["y"] += frame.x + frame["product"] / 2
    frame.loc[rng.random(1500) < expit(frame.y / 2 - 1), ["x", "product"]] = np.nan
    tables = impute_table(frame, None, 2)
    slopes = np.mean([smf.ols("y ~ x + product", t).fit().params[1:] for t in tables], axis=0)
    assert_allclose(slopes, [1, 0.5], atol=0.13)  # Four standard errors.
