"""`describe_conditionals`, and survey weights in multiple imputation."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from skmbm import GibbsImputer, MarkovBlanketModel
from skmbm.models import defaults

FAST_PARAMETERS = {"conditional": "mixture", "random_state": 0}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 2)), columns=["x", "z"])
    frame["y"] = frame.x * frame.z + 0.5 * rng.normal(size=200)
    frame["label"] = rng.choice(list("abc"), 200)
    frame["constant"] = 1.0
    return frame.mask(rng.random(frame.shape) < [0.2, 0, 0.2, 0.2, 0.2])


@pytest.mark.parametrize("analysis", [None, "y ~ x * z"])
def test_description_names_each_incomplete_columns_model(table, analysis):
    imputer = GibbsImputer(blankets={"label": ["z"]}, **FAST_PARAMETERS).fit(table)
    description = imputer.describe_conditionals(table, analysis=analysis).set_index("column")
    assert description.n_missing.to_dict() == table.drop(columns="z").isna().sum().to_dict()
    origin = "declared" if analysis else "detected"
    assert description.method["x"].endswith(f"likelihood of a {origin} linear model")
    assert description.inputs["x"] == "z, y, label"
    assert "x:z" in description.terms["y"] or "z:x" in description.terms["y"]
    assert description.loc["label"].tolist()[1:3] == ["multinomial logit", "z"]
    assert description.method["constant"] == "determined by the observed values"


@pytest.mark.parametrize("convert", [pl.from_pandas, np.asarray])
def test_description_has_the_container_of_the_input(table, convert):
    X = convert(table[["x", "z"]])
    model = MarkovBlanketModel(conditional="linear").fit(X)
    description = model.describe_conditionals(X)
    assert type(description) is type(X)
    assert description.shape == (1, 5)
    assert description[0, 2] == "normal regression"
    assert model.describe_conditionals(convert(table[["x", "z"]].dropna())).shape == (0, 5)


def test_weighted_long_table_is_described_by_visit_and_stratum():
    rng = np.random.default_rng(0)
    patient = np.arange(120).repeat(2)
    frame = pd.DataFrame({"id": patient, "visit": np.tile([1, 2], 120)})
    frame["arm"] = np.where(patient % 2, "drug", "placebo")
    frame["y"] = rng.normal(size=240) + rng.normal(size=120)[patient]
    frame.loc[(frame.visit == 2) & (patient < 30), "y"] = np.nan
    imputer = GibbsImputer(groups="id", time="visit", **FAST_PARAMETERS)
    imputer.fit(frame, sample_weight=1 + patient % 3)
    (description,) = imputer.describe_conditionals(frame, by="arm").itertuples()
    assert "[y at visit=2, arm=placebo] y at visit=1, log(sample_weight)" in description.inputs


def simulate_survey(n_rows=1200):
    """Return a sample whose outcome and nonresponse depend on a stratum that it omits."""
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, n_rows))
    is_undersampled = rng.random(n_rows) < 0.3
    X_true = np.c_[x, x + 3 * is_undersampled + noise]
    X_missing = X_true.copy()
    X_missing[rng.random(n_rows) < expit(2 * is_undersampled - 2), 1] = np.nan
    return X_true, X_missing, np.where(is_undersampled, 5000.0, 1000.0)


@pytest.mark.parametrize("max_row_count", [10_000, 300])
def test_weights_inform_imputations_of_the_training_table(max_row_count, monkeypatch):
    monkeypatch.setattr(defaults, "choose_training_row_count", lambda *args: max_row_count)
    X_true, X_missing, weights = simulate_survey()
    imputer = GibbsImputer(**FAST_PARAMETERS).fit(X_missing, sample_weight=weights)
    imputer = pickle.loads(pickle.dumps(imputer))
    tables = np.array(imputer.sample_imputations(X_missing[::-1], 4))[:, ::-1]
    # Without the weights, the mean is 0.8 too low.
    actual, expected = (np.average(X, -2, weights) for X in (tables.mean(axis=0), X_true))
    assert_allclose(actual, expected, atol=0.1)


def test_weights_apply_to_point_imputations_and_new_rows():
    X_true, _, weights = simulate_survey()
    imputer = GibbsImputer(**FAST_PARAMETERS).fit(X_true, sample_weight=weights)
    rows = np.tile([0.0, np.nan], (300, 1))
    expected = np.average(X_true[:, 1] - X_true[:, 0], weights=weights)  # 0.9 without weights
    assert imputer.transform(rows)[0, 1] == pytest.approx(expected, abs=0.3)
    with pytest.warns(UserWarning, match="their own weights cannot inform their imputations"):
        tables = imputer.sample_imputations(rows)
    assert np.mean(tables, (0, 1))[1] == pytest.approx(expected, abs=0.3)


def test_reordered_duplicates_with_different_weights_emit_a_warning():
    _, X_missing, weights = simulate_survey(200)
    X_missing = X_missing.round()
    imputer = GibbsImputer(**FAST_PARAMETERS).fit(X_missing, sample_weight=weights)
    with warnings.catch_warnings(action="error"):
        imputer.sample_imputations(X_missing, 1)
    with pytest.warns(UserWarning, match="each other's weights"):
        imputer.sample_imputations(X_missing[::-1], 1)


def test_rows_of_weight_zero_are_imputed_and_do_not_train():
    X_missing = simulate_survey(200)[1]
    X_missing[100:, 1] += 50
    imputer = GibbsImputer(**FAST_PARAMETERS).fit(X_missing, sample_weight=np.arange(200) < 100)
    (completed,) = imputer.sample_imputations(X_missing, 1)
    missing_mask = np.isnan(X_missing)
    assert completed[missing_mask].max() < 15
    assert_array_equal(completed[~missing_mask], X_missing[~missing_mask])
    with pytest.raises(ValueError, match="sample_weight must hold finite"):
        imputer.fit(X_missing, sample_weight=-np.ones(200))


def test_stratum_uncertainty_is_independent_of_the_other_strata_weights():
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(300) % 2, rng.normal(size=300)]
    X[:150, 1] = np.nan
    imputer = GibbsImputer(conditional="linear", random_state=0)
    imputer.fit(X, sample_weight=np.where(X[:, 0], 100.0, 1.0))
    means = np.array(imputer.sample_imputations(X, 40, by=0))[:, :150:2, 1].mean(axis=1)
    # The standard error of this standard deviation is 11%.
    assert means.std() == pytest.approx(np.sqrt(2 / 75), rel=0.4)
