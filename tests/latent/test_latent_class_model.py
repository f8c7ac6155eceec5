import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from skmbm import LatentClassModel, NotPositiveDefiniteError
from skmbm.evidence import EVIDENCE_METHODS
from skmbm.plot import plot_class_scores
from tests.masking import mask_cells

PROBABILITIES = np.array([[0.9] * 9, [0.1] * 9, [0.9, 0.1] * 4 + [0.9]])
WEIGHTS = [0.5, 0.3, 0.2]


def make_survey(n_rows=600, missing_rate=0.1):
    rng = np.random.default_rng(0)
    classes = rng.choice(3, n_rows, p=WEIGHTS)
    X = (rng.random((n_rows, 9)) < PROBABILITIES[classes]).astype(float)
    return mask_cells(X, missing_rate, rng), classes


def to_text_columns(X, labels=("no", "yes")):
    return {f"q{j}": [None if x != x else labels[int(x)] for x in X[:, j]] for j in range(9)}


def fit_model(X, *args, **parameters):
    return LatentClassModel(*args, random_state=0, **parameters).fit(X)


@pytest.fixture(scope="module")
def model():
    return fit_model(make_survey()[0])


@pytest.mark.filterwarnings("ignore:Columns whose values hardly repeat")
@parametrize_with_checks([LatentClassModel(n_init=5), LatentClassModel(2, prior=None, n_init=2)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_true_classes_are_recovered(model):
    X, classes = make_survey()
    assert model.n_classes_ == 3
    assert model.scores_["n_classes"].tolist() == [1, 2, 3, 4, 5]
    assert model.scores_["cs-map"].argmax() == 2
    assert adjusted_rand_score(classes, model.predict(X)) > 0.9
    np.testing.assert_allclose(model.weights_, WEIGHTS, atol=0.06)
    np.testing.assert_allclose(
        [p[:, 1] for p in model.profiles_.values()], PROBABILITIES.T, atol=0.1
    )
    assert model.log_likelihood_ == pytest.approx(model.score(X) * len(X))
    assert 0.85 < model.separation_ < 1
    assert model.empty_classes_.size == model.duplicate_classes_.size == 0


def test_bic_selects_the_class_count_without_a_prior():
    model = fit_model(make_survey()[0], prior=None, n_init=5)
    assert model.n_classes_ == model.scores_["bic-ml"].argmax() + 1 == 3


@pytest.mark.parametrize(
    ("name", "n_classes", "polca_log_likelihood"),
    [
        ("carcinoma", 2, -317.2568),
        ("carcinoma", 3, -293.7050),
        ("carcinoma", 4, -289.2858),
        ("house_votes_84", 2, -3104.698),
        ("house_votes_84", 3, -2960.44),
    ],
)
def test_maximum_likelihood_reaches_polca(data_directory, name, n_classes, polca_log_likelihood):
    table = pd.read_csv(data_directory / f"{name}.csv").drop(columns="party", errors="ignore")
    for seed in range(3):
        model = LatentClassModel(n_classes, prior=None, random_state=seed).fit(table)
        assert polca_log_likelihood - 0.01 < model.log_likelihood_ < polca_log_likelihood + 2


def test_every_score_is_near_the_monte_carlo_estimate(model):
    X, _ = make_survey()
    pickled_before = pickle.dumps(model)
    scores = {method: model.log_evidence(X, method, n_particles=64) for method in EVIDENCE_METHODS}
    assert abs(scores["laplace"] - scores["mcmc"]) < 4 * scores["mcmc"].std_error + 0.3 < 2
    assert all(abs(score - scores["mcmc"]) < 0.01 * -scores["mcmc"] for score in scores.values())
    assert scores["cs-map"] == model.scores_["cs-map"][2]
    assert scores["bic-ml"] > scores["bic-map"]
    assert pickle.dumps(model) == pickled_before


def test_evidence_is_optimized_on_the_given_rows(model):
    rows = make_survey()[0][:100]
    assert model.log_evidence(rows) == pytest.approx(fit_model(rows, 3).scores_["cs-map"][0])


def test_laplace_evidence_raises_at_a_saddle_point():
    X = make_survey()[0]
    model = fit_model(X, 8, n_init=1, tol=0.5)  # Stops far from any mode.
    with pytest.raises(NotPositiveDefiniteError):
        model.log_evidence(X, "laplace")


def test_empty_and_duplicate_classes_are_reported_and_never_chosen():
    X = np.repeat([[0] * 30, [1] * 30], 10, axis=0)
    assert fit_model(X, 4).empty_classes_.tolist() == [2, 3]
    weak_prior_model = fit_model(X, prior=0.01)
    assert weak_prior_model.n_classes_ == 2
    assert weak_prior_model.scores_["cs-map"][3] > weak_prior_model.scores_["cs-map"][1]
    assert fit_model([[0], [1]] * 20, 2).duplicate_classes_.tolist() == [[0, 1]]


def test_query_and_transform_follow_from_the_joint_probability(model):
    X = make_survey()[0][:50]
    X_zero = X.copy()
    X_one = X.copy()
    X_zero[:, 4] = 0
    X_one[:, 4] = 1
    odds = np.exp(model.score_samples(X_one) - model.score_samples(X_zero))
    np.testing.assert_allclose(model.query(X, 4).pmf(1), odds / (1 + odds))
    filled = model.transform(X)
    missing_mask = np.isnan(X)
    np.testing.assert_array_equal(filled[~missing_mask], X[~missing_mask])
    np.testing.assert_array_equal(filled[missing_mask[:, 4], 4], odds[missing_mask[:, 4]] > 1)
    assert not np.isnan(filled).any()


def test_samples_follow_the_model(model):
    rows = model.sample(40_000, random_state=1)
    patterns, counts = np.unique(rows, axis=0, return_counts=True)
    expected = len(rows) * np.exp(model.score_samples(patterns))
    is_frequent = expected > 30
    assert np.abs((counts - expected) / np.sqrt(expected))[is_frequent].max() < 4.5
    np.testing.assert_array_equal(model.sample(5), model.sample(5))


def test_row_output_is_invariant_to_batch_and_thread_count(model):
    X = make_survey()[0]
    parallel_model = fit_model(X, n_jobs=2)
    for method in ["predict_proba", "score_samples", "transform"]:
        expected = getattr(model, method)(X)
        np.testing.assert_array_equal(getattr(parallel_model, method)(X[::-1]), expected[::-1])
        np.testing.assert_array_equal(getattr(model, method)(X[7:8]), expected[7:8])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("labels", [("no", "yes"), ("z", "a")])
def test_frames_and_renamed_labels_give_the_same_model(model, frame, labels):
    X = make_survey()[0]
    table = frame(to_text_columns(X, labels))
    other_model = fit_model(table)
    np.testing.assert_allclose(other_model.scores_["cs-map"], model.scores_["cs-map"], rtol=1e-9)
    np.testing.assert_allclose(other_model.predict_proba(table), model.predict_proba(X), atol=1e-6)
    assert other_model.labels_by_column_["q0"].tolist() == sorted(labels)
    np.testing.assert_array_equal(other_model.transform(table) == labels[1], model.transform(X))
    assert isinstance(other_model.sample(3), frame)


def test_markers_and_unseen_labels_are_treated_as_missing(model):
    X = make_survey()[0]
    X_marked = np.nan_to_num(X, nan=-9).astype(int)
    assert fit_model(X_marked, 3, missing_values=-9).log_likelihood_ == model.log_likelihood_
    np.testing.assert_array_equal(model.predict_proba(X_marked), model.predict_proba(X))
    np.testing.assert_array_equal(model.transform(X_marked), X_marked)


def test_uninformative_rows_and_columns_are_ignored_and_not_imputed(model):
    table = pd.DataFrame(to_text_columns(make_survey()[0]))
    uninformative_columns = {
        "name": [f"n{i}" for i in range(600)],
        "serial": range(600),
        "blank": np.nan,
    }
    table = table.assign(**uninformative_columns).reindex(range(610))
    with pytest.warns(UserWarning, match="never filled: 'name', 'serial'"):
        other_model = fit_model(table).set_output(transform="pandas")
    assert other_model.ignored_columns_ == list(uninformative_columns)
    assert all(repr(name) in " ".join(other_model.notes_) for name in uninformative_columns)
    assert model.notes_ == []
    # The schema's note on "name" describes other models, and its note on "blank" still applies.
    identifier_note, empty_column_note = other_model.schema_.notes[::2]
    assert "'name'" in identifier_note
    assert identifier_note not in other_model.notes_
    assert empty_column_note in other_model.notes_
    for score in ["cs-map", "bic", "separation"]:
        np.testing.assert_allclose(other_model.scores_[score], model.scores_[score])
    np.testing.assert_allclose(other_model.predict_proba(table)[-1], other_model.weights_)
    pd.testing.assert_frame_equal(
        other_model.transform(table)[list(uninformative_columns)],
        table[list(uninformative_columns)],
    )
    assert other_model.sample(4).isna().sum().tolist() == [0] * 9 + [4] * 3
    with pytest.raises(ValueError, match="'blank' is not modelled"):
        other_model.query(table, "blank")


def test_frequent_labels_of_an_identifier_are_modeled_and_unique_ones_stay_private():
    X, classes = make_survey()
    employers = [
        f"firm {row}" if class_index else "state" for row, class_index in enumerate(classes)
    ]
    table = pd.DataFrame(to_text_columns(X)).assign(employer=employers)
    table.loc[::3, "employer"] = None
    model = fit_model(table, 3).set_output(transform="pandas")
    assert model.labels_by_column_["employer"].tolist() == ["state", None]
    np.testing.assert_allclose(model.profiles_["employer"][:, 0], [1, 0, 0], atol=0.05)
    assert set(model.transform(table).employer[::3].dropna()) == {"state"}
    assert set(model.sample(50).employer.dropna()) == {"state"}


@pytest.mark.parametrize("dtype", [pl.Int64, pl.String, pl.Date, pl.Null])
def test_an_empty_column_of_any_type_is_sampled_as_empty(dtype):
    table = pl.DataFrame(to_text_columns(make_survey(50)[0])).with_columns(
        blank=pl.lit(None, dtype)
    )
    assert fit_model(table, 2).sample(3)["blank"].null_count() == 3


def test_a_generator_seeds_fits_and_samples():
    X = make_survey(50)[0]
    first, second = (LatentClassModel(2, random_state=np.random.default_rng(0)) for _ in range(2))
    np.testing.assert_array_equal(first.fit(X).sample(5), second.fit(X).sample(5))


@pytest.mark.parametrize("prior", [1.0, None])
@pytest.mark.parametrize("n_classes", ["auto", 4])
@pytest.mark.parametrize(
    "X",
    [
        [[1.0]],
        [[np.nan, np.nan]],
        [[0, 5], [1, 5], [np.nan, 5]],
        np.random.default_rng(0).integers(3, size=(6, 700)),  # 3**-700 underflows.
    ],
    ids=["one cell", "nothing observed", "three rows", "wide"],
)
def test_degenerate_tables_give_finite_outputs(X, n_classes, prior):
    model = fit_model(X, n_classes, prior=prior, n_init=2)
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)
    assert (np.isfinite(model.transform(X)) == np.isfinite(X).any(axis=0)).all()
    for method in ["cs-ml", "laplace-diagonal", "mcmc"] if prior else ["bic-ml"]:
        assert np.isfinite(model.log_evidence(X, method, n_particles=8))


def test_a_row_with_zero_likelihood_is_assigned_a_class():
    model = fit_model(np.repeat([[0] * 20, [1] * 20], 10, axis=0), 2, prior=None)
    assert model.predict([[0] * 19 + [1]]) == model.predict([[0] * 20])


def test_warnings(model):
    X = make_survey()[0]
    with pytest.warns(UserWarning, match="still rising at max_classes=2"):
        fit_model(X, max_classes=2)
    with pytest.warns(ConvergenceWarning):
        assert fit_model(X, 4, max_iter=1).n_iter_ == 1
    with pytest.warns(ConvergenceWarning, match="Raise n_particles from 2") as caught_warnings:
        assert model.log_evidence(X, "mcmc", n_particles=2).std_error > 1
    assert caught_warnings[0].filename == __file__


@pytest.mark.parametrize(
    "invalid_parameters",
    [
        {"n_classes": 0},
        {"n_classes": "best"},
        {"n_classes": 10**6},
        {"max_classes": 0},
        {"prior": 0},
        {"n_init": 0},
        {"max_iter": 1.5},
        {"tol": -1},
        {"n_jobs": 0},
        {"categorical_features": "some"},
    ],
)
def test_invalid_parameters_raise_and_leave_the_model_unfitted(invalid_parameters):
    model = LatentClassModel(**invalid_parameters)
    with pytest.raises(ValueError, match=next(iter(invalid_parameters))):
        model.fit([[0], [1]])
    with pytest.raises(NotFittedError):
        model.sample()


def test_too_many_labels_raise():
    with pytest.raises(ValueError, match="Column 'town' has the most labels"):
        fit_model(
            pd.DataFrame({"sex": [0, 1] * 4500, "town": [*range(3000)] * 3}),
            1000,
            categorical_features="all",
        )


def test_plot_shows_the_scores_and_the_selected_class_count(model):
    ax = plot_class_scores(model)
    lines = {line.get_label(): line for line in ax.lines}
    np.testing.assert_array_equal(lines["cs-map"].get_ydata(), model.scores_["cs-map"])
    assert lines["chosen"].get_xdata()[0] == 3
    table = {"n_classes": [1, 2], "mcmc": [-9.0, -7.0], "std_error": [0.0, 0.1]}
    assert plot_class_scores(table, ax=ax) is ax
    assert ax.containers[0].has_yerr
