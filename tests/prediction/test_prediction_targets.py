"""Supported types of targets, parameters and wrapped estimators."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from skmbm import MarkovBlanketClassifier, MarkovBlanketRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 3))
Y = X[:, 0] + 0.5 * X[:, 1] + 0.1 * RNG.normal(size=120)
X_MISSING = np.where(RNG.random(X.shape) < 0.2, np.nan, X)
FRAME = pd.DataFrame(
    {"size": 1e3 + 50 * X[:, 0], "rooms": (3 + X[:, 1]).round().astype(int)}
    | {"town": np.where(X[:, 0] + X[:, 2] > 0, "north", "south")},
    index=RNG.integers(50, size=120),
)


def make_regressor(*args, **options):
    return MarkovBlanketRegressor(*args, random_state=0, **options)


def make_classifier(*args, **options):
    return MarkovBlanketClassifier(*args, random_state=0, **options)


@pytest.mark.parametrize(
    ("table", "y", "name"),
    [
        (FRAME, pd.Series(Y, name="price"), "price"),
        (FRAME, pd.Series(Y, name="size"), "size_1"),
        (FRAME, list(Y), "target"),
        (pl.DataFrame(FRAME.to_dict("list")), pl.Series(Y), "target"),
        (pd.DataFrame(X, columns=[3, 1, 4]), pd.Series(Y, name=1), 5),
        (X, pd.Series(Y, name="price"), 3),
    ],
)
def test_target_column_gets_a_unique_name(table, y, name):
    model = make_regressor().fit(table, y)
    assert model.model_.schema_.names[3:] == (name,)
    assert model.score(table, y) > 0.9
    assert model.model_.query(model.model_.sample(5), name).mean().shape == (5,)


@pytest.mark.parametrize(
    "y",
    [
        Y > 0,
        np.where(Y > 0, 2**60 + 1, 2**60),
        np.where(Y > 0, "10", "9"),
        np.where(Y > 0, 1.0, -1.0),
        pd.Series(pd.Categorical(np.where(Y > 0, "high", "low"), ["low", "no", "high"], True)),
        pd.Series(np.where(Y > 0, 3, 1), dtype="category"),
        pd.Series(Y > 0, dtype="boolean"),
        pl.Series(np.where(Y > 0, "b", "a")),
    ],
)
@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
def test_classes_are_sorted_and_keep_their_original_values(y, estimator):
    values = y.tolist() if hasattr(y, "tolist") else y.to_list()
    model = make_classifier(estimator).fit(X_MISSING, y)
    assert model.classes_.tolist() == sorted(set(values))
    assert np.mean([a == b for a, b in zip(model.predict(X).tolist(), values, strict=True)]) > 0.85
    assert_array_equal(
        model.classes_[model.predict_proba(X_MISSING).argmax(1)], model.predict(X_MISSING)
    )


def test_classes_that_look_like_identifiers_are_kept():
    labels = [f"id{i // 2 if i < 10 else i}" for i in range(120)]
    assert make_classifier().fit(X, labels).predict_proba(X_MISSING).shape == (120, 115)


@pytest.mark.parametrize("table", [X_MISSING, np.ones((120, 2))])
def test_constant_targets(table):
    model = make_regressor().fit(table, np.full(120, 7.0))
    assert_array_equal(model.predict(table), 7)
    assert_allclose(model.predict_distribution(table).interval(0.9), 7)
    assert_array_equal(make_classifier().fit(table, ["a"] * 120).predict_proba(table), 1)


def test_constant_inputs_predict_the_target_mean():
    model = make_regressor().fit(np.ones((120, 2)), Y)
    assert_allclose(model.predict([[1, np.nan]]), Y.mean(), atol=0.15)


@pytest.mark.parametrize("n_rows", [2, 3, 12, 40])
def test_few_rows(n_rows):
    model = make_regressor().fit(X_MISSING[:n_rows], Y[:n_rows])
    assert np.isfinite(model.predict_distribution(X_MISSING).logpdf(Y)).all()
    assert_allclose(
        make_classifier().fit(X_MISSING[:n_rows], Y[:n_rows] > 0).predict_proba(X).sum(1), 1
    )


def test_predictions_are_equivariant_to_scaling():
    expected = make_regressor().fit(X, Y).predict(X_MISSING)
    rescaled = make_regressor().fit(X * 1e-9, Y * 1e12 + 1e13).predict(X_MISSING * 1e-9)
    assert_allclose((rescaled - 1e13) / 1e12, expected, atol=0.05)


@pytest.mark.parametrize("estimator", [None, Ridge()])
def test_outliers_do_not_affect_other_rows(estimator):
    with pytest.warns(UserWarning, match="outlier"):
        model = make_regressor(estimator).fit(np.vstack([X, [1e9, 0, 0], X[0]]), np.r_[Y, 0, -1e9])
    assert model.score(X, Y) > 0.95
    assert sum("outlier" in note for note in model.notes_) == 2
    with pytest.warns(UserWarning, match="training ranges away"):
        assert np.isfinite(model.predict_distribution([[1e100, np.nan, -1e30]]).interval(0.9)).all()


def test_mean_of_a_skewed_target_is_preserved():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 2000))
    y = np.exp(0.7 * (x + noise))
    assert make_regressor().fit(x[:, None], y).predict(x[:, None]).mean() == pytest.approx(
        y.mean(), 0.06
    )


@pytest.mark.parametrize("estimator", [None, Ridge()])
def test_multiple_targets_with_missing_values(estimator):
    targets = pd.DataFrame({"a": Y, "b": 10 * X[:, 2]})
    model = make_regressor(estimator).fit(X_MISSING, targets.mask(np.eye(120, 2, dtype=bool)))
    means = [distribution.mean() for distribution in model.predict_distribution(X_MISSING)]
    assert model.score(X, targets) > 0.9
    assert_allclose(np.transpose(means), model.predict(X_MISSING), atol=1e-3)


@pytest.mark.parametrize("estimator", [None, RandomForestClassifier(10)])
def test_multiple_categorical_targets(estimator):
    targets = np.c_[Y > 0, np.digitize(X[:, 2], [-0.5, 0.5])]
    model = make_classifier(estimator).fit(X, targets)
    assert [probabilities.shape for probabilities in model.predict_proba(X_MISSING)] == [
        (120, 2),
        (120, 3),
    ]
    assert np.mean(model.predict(X) == targets) > 0.9


def test_parameters_refer_to_the_inputs():
    table = np.c_[np.nan_to_num(X_MISSING[:, :2], nan=-1), X[:, 2] > 0]
    options = {"conditional": {-1: "linear"}, "blankets": {3: [0, -2]}, "bandwidth": [1, 2, 3]}
    model = make_regressor(missing_values=-1, categorical_features=[-1], **options)
    blanket_model = model.fit(table, np.where(Y > 0, 1, -1)).model_
    assert blanket_model.schema_.n_labels.tolist() == [0, 0, 2, 0]
    assert [
        (conditional.column, conditional.inputs.tolist())
        for conditional in blanket_model.core_.blanket.column_conditionals
    ] == [
        (2, [0, 1, 3]),
        (3, [0, 1]),
    ]
    assert model.predict([[-2, -2, 0]]) < -0.5  # -1 in the target is not a missing value.
    assert_array_equal(model.predict([[-1, 1, 0]]), model.predict([[np.nan, 1, 0]]))
    assert not make_regressor(categorical_features="all").fit(X > 0, Y).model_.schema_.n_labels[-1]


def test_linear_family_equals_least_squares():
    model = make_regressor(conditional="linear").fit(X, np.sin(2 * Y))
    assert_allclose(
        model.predict(X), LinearRegression().fit(X, np.sin(2 * Y)).predict(X), atol=1e-3
    )


@pytest.mark.parametrize("conditional", ["parzen", "mixture", {3: "parzen"}])
def test_explicit_family_predicts_without_the_ensemble(conditional):
    model = make_regressor(conditional=conditional).fit(X, Y)
    assert_allclose(model.predict(X), model.model_.query(np.c_[X, Y], 3).mean(), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (make_regressor(), np.where(Y > 0, "a", "b"), "'y'.* must hold numbers"),
        (make_regressor(), pd.Series(np.r_[np.inf, Y[1:]], name="price"), "'price'.* infinity"),
        (make_regressor(), np.full(120, np.nan), "every value of the target is missing"),
        (make_regressor(), Y[1:], "120 rows, but y has 119"),
        (make_classifier(), Y, "continuous"),
        (make_regressor(LogisticRegression()), Y, "scikit-learn regressor"),
        (make_regressor(Ridge), Y, "scikit-learn regressor"),
        (make_classifier("forest"), Y > 0, "scikit-learn classifier"),
        (make_regressor(blankets={"z": [0]}), Y, "blankets.* no column 'z'"),
        (make_regressor(Ridge(alpha=-1)), Y, "alpha"),
    ],
)
def test_fit_errors_name_the_cause_and_leave_the_model_unfitted(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame])
def test_pipeline_receives_the_original_table_type(convert):
    columns = (StandardScaler(), ["size", "rooms"]), (OneHotEncoder(), ["town"])
    pipeline = make_pipeline(make_column_transformer(*columns), Ridge())
    table = convert(FRAME.to_dict("list"))
    model = make_regressor(pipeline).fit(table, Y)
    reference = clone(pipeline).fit(table, Y)
    assert_array_equal(model.predict(table), reference.predict(table))
    table_missing = FRAME.astype(object).mask(np.isnan(X_MISSING), None)
    table_missing = convert(table_missing.to_dict("list"))
    is_complete = ~np.isnan(X_MISSING).any(axis=1)
    assert_allclose(
        model.predict(table_missing)[is_complete], reference.predict(table)[is_complete], rtol=1e-12
    )
    assert model.fit(table_missing, Y).score(table_missing, Y) > 0.6
    assert not hasattr(pipeline[-1], "coef_")


def test_an_estimator_is_averaged_over_the_missing_input():
    x = np.random.default_rng(0).normal(size=(1500, 1))
    model = make_classifier(LogisticRegression(), n_chains=2000).fit(x, x[:, 0] > 1)
    assert model.predict_proba([[np.nan]])[0, 1] == pytest.approx(0.159, abs=0.04)


def test_wrapped_classifier_decision_rule_is_preserved():
    thresholded = FixedThresholdClassifier(LogisticRegression(), threshold=0.95)
    for estimator in thresholded, LinearSVC():
        model = make_classifier(estimator).fit(X, Y > 0)
        assert_array_equal(model.predict(X), clone(estimator).fit(X, Y > 0).predict(X))
        assert model.score(X_MISSING, Y > 0) > 0.6
    assert not hasattr(model, "predict_proba")


def test_estimator_receives_no_missing_value_markers_or_masks():
    codes = np.rint(10 * X).astype(int)
    expected = (
        make_regressor(Ridge()).fit(codes, Y).predict(np.where(np.isnan(X_MISSING), np.nan, codes))
    )
    model = make_regressor(Ridge(), missing_values=-999).fit(codes, Y)
    assert_allclose(model.predict(np.where(np.isnan(X_MISSING), -999, codes)), expected)
    assert_allclose(model.predict(np.ma.masked_array(codes, np.isnan(X_MISSING))), expected)


@pytest.mark.parametrize(
    "estimator", [None, make_pipeline(make_column_transformer(("passthrough", [0, 1])), Ridge())]
)
def test_rows_with_a_missing_target_do_not_reduce_accuracy(estimator):
    y = X[:, 0] + X[:, 1]
    is_target_missing = np.arange(120) >= 40
    table = FRAME.assign(size=X[:, 0], rooms=X[:, 1], town=FRAME.town.where(is_target_missing))
    assert (
        make_regressor(estimator).fit(table, np.where(is_target_missing, np.nan, y)).score(table, y)
        > 0.99
    )


def test_missing_values_marker_does_not_apply_to_the_target_in_queries():
    X = np.random.default_rng(0).random((200, 2))
    classifier = MarkovBlanketClassifier(missing_values=0, random_state=0).fit(
        X, 1 * (X[:, 0] > 0.5)
    )
    means = classifier.model_.query([[0.0, 0, 0], [0, 0, 1]], 0).mean()
    assert_allclose(means, [0.25, 0.75], atol=0.08)


def test_sampled_float_target_is_not_rounded_with_integer_inputs():
    rng = np.random.default_rng(0)
    regressor = MarkovBlanketRegressor(conditional="linear", random_state=0)
    rows = regressor.fit(rng.integers(5, size=(60, 2)), rng.random(60)).model_.sample(20)
    assert not (rows[:, :2] % 1).any()
    assert (rows[:, 2] % 1 > 0).mean() > 0.5


def test_wrapped_classifier_accepts_missing_targets():
    X = np.random.default_rng(0).normal(size=(40, 2))
    model = MarkovBlanketClassifier(DecisionTreeClassifier(), conditional="linear")
    object_labels = [None, *(X[1:, 0] > 0).tolist()]
    assert model.fit(X, object_labels).predict(X[1:]).tolist() == object_labels[1:]

    y = 1.0 * (X > 0)
    y[0] = -1, np.nan  # Class -1 is absent from the estimator's training data.
    first_target_proba, _ = model.fit(X, y).predict_proba(X[1:])
    assert_allclose(first_target_proba, y[1:, :1] == [-1, 0, 1])


def test_cross_validation_failure_has_an_explanatory_message():
    X = np.r_[2, np.arange(39) % 2][:, None]
    pipeline = make_pipeline(OneHotEncoder(), DummyRegressor())
    with pytest.raises(ValueError, match="noise by cross-validation"):
        MarkovBlanketRegressor(pipeline, conditional="linear").fit(X, np.arange(40.0))
