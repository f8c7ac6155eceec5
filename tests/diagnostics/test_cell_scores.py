import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skmbm import GibbsImputer, MarkovBlanketModel


def make_table(n_rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n_rows)
    return pd.DataFrame(
        {
            "x": x,
            "y": 100 * (x + 0.2 * rng.normal(size=n_rows)),
            "cost": rng.exponential(size=n_rows),
            "noise": rng.normal(size=n_rows),
            "side": np.where(x > 0, "up", "down"),
            "fixed": 1.5,
        }
    )


X = make_table(300, 0)
X_TEST = make_table(300, 1)


@pytest.fixture(scope="module")
def model():
    return MarkovBlanketModel(random_state=0).fit(X)


def test_scores_are_the_true_log_densities_of_a_normal_table():
    rows = make_table(4000, 2)[["x", "y"]]
    model = GibbsImputer(conditional="linear").fit(rows)
    query_rows = X_TEST[["x", "y"]]
    conditional = stats.norm.logpdf(query_rows.y, 100 * query_rows.x, 20)
    marginal = stats.norm.logpdf(query_rows.y, 0, np.hypot(100, 20))
    assert np.abs(model.score_cells(query_rows)[:, 1] - conditional).mean() < 0.05
    relative = model.score_cells(query_rows, relative=True)
    assert np.abs(relative[:, 1] - conditional + marginal).mean() < 0.05
    assert_allclose(
        np.exp(-model.score_samples(query_rows, relative=True)), np.exp(-relative).mean(1)
    )


def test_cell_scores_match_score_and_are_nan_for_missing_values(model):
    query_rows = X_TEST[X_TEST.cost > 0.1].mask(lambda rows: rows == rows.iloc[0])
    cell_scores = model.score_cells(query_rows)
    assert_array_equal(np.isnan(cell_scores), query_rows.isna())
    assert np.nanmean(cell_scores) == pytest.approx(model.score(query_rows), abs=0.01)
    assert_allclose(model.score_samples(query_rows), np.nansum(cell_scores, axis=1))
    assert model.score_samples(query_rows[:1], relative=True) == 0


def test_training_rows_and_duplicates_score_like_test_rows():
    X_duplicated = pd.concat([X, X.round(4)])
    model = MarkovBlanketModel(conditional="parzen", bandwidth=0.1, random_state=0).fit(
        X_duplicated
    )
    test_median = np.median(model.score_samples(X_TEST))
    assert 5 * model.score(X) > test_median + 3
    for training_rows in X, X.round(3):
        assert np.median(model.score_samples(training_rows)) < test_median + 1


def test_row_scores_are_invariant_to_the_batch(model):
    rows = pd.concat([X[:6], X_TEST[:3]])
    expected = model.score_cells(rows, relative=True)
    for row in 0, 7:
        assert_array_equal(model.score_cells(rows[row : row + 1], relative=True)[0], expected[row])


@pytest.mark.filterwarnings("ignore:.*outlier .* is outside the range")
@pytest.mark.parametrize("relative", [False, True])
def test_corrupted_training_cells_score_lowest(relative):
    X_corrupted = X.copy()
    high = X.x.nlargest(30).index[-1]
    low = X.x.nsmallest(30).index[-1]
    X_corrupted.loc[[high, low], "y"] = X.y[[low, high]].to_numpy()
    X_corrupted.loc[5, "noise"] = 1e6
    model = GibbsImputer(random_state=0).fit(X_corrupted)
    cell_scores = np.nan_to_num(model.score_cells(X_corrupted, relative=relative))
    assert np.unravel_index(cell_scores.argmin(), cell_scores.shape) == (5, 3)
    assert set(cell_scores[:, 1].argsort()[:2]) == {high, low}
    assert set(model.score_samples(X_corrupted, relative=relative).argsort()[:3]) == {5, high, low}


@pytest.mark.parametrize("relative", [False, True])
def test_out_of_range_values_score_low_but_finite(model, relative):
    query_rows = X_TEST[:3].copy()
    query_rows.loc[0, "cost"] = -0.01
    query_rows.loc[1, "fixed"] = 2.5
    query_rows.loc[2, "side"] = "left"
    cell_scores = model.score_cells(query_rows, relative=relative)
    assert -100 < cell_scores[0, 2] < -60
    assert -100 < cell_scores[1, 5] < -60
    assert -100 < cell_scores[2, 4] < -5


def test_frequently_duplicated_row_is_not_anomalous():
    rows = X[["x", "y", "cost"]].mul(np.arange(300) % 2, axis=0)
    scores = MarkovBlanketModel(random_state=0).fit(rows).score_samples(rows)
    assert scores[0] > np.median(scores[1::2])


def test_value_inconsistent_with_its_group_is_detected():
    rng = np.random.default_rng(0)
    site = np.arange(240) // 12
    rows = pd.DataFrame({"site": site, "level": site + 0.2 * rng.normal(size=240), "x": X.x[:240]})
    rows.loc[100, "level"] = 13
    cell_scores = (
        GibbsImputer(groups="site", random_state=0).fit(rows).score_cells(rows, relative=True)
    )
    assert np.isnan(cell_scores[:, 0]).all()
    assert cell_scores[:, 1].argmin() == 100


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_query_may_omit_columns(model, frame):
    partial_columns = {"side": ["up", "down"], "x": [0.5, None]}
    full_frame = pd.DataFrame(partial_columns).reindex(columns=X.columns)
    assert_array_equal(
        model.query(frame(partial_columns), "y").mean(), model.query(full_frame, "y").mean()
    )
    with pytest.raises(ValueError, match="training did not have: 'z'"):
        model.query(frame({"z": [1.0]}), "y")


def test_sample_conditions_on_given_values(model):
    rows = model.sample(400, given={"x": np.repeat([-1.0, 1.0], 200), "cost": 2})
    assert (rows.x.abs() == 1).all()
    assert (rows.cost == 2).all()
    assert_allclose(rows.y.groupby(rows.x).agg(["mean", "std"]), [[-100, 20], [100, 20]], atol=7)
    rows = model.sample(400, given={"side": "up"})
    assert rows.y.mean() == pytest.approx(X.y[X.side == "up"].mean(), abs=4 * 62 / np.sqrt(400))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"side": "left"}, "'left' is not among its labels"),
        ({"z": 1}, "In given: There is no column 'z'"),
        ({"x": [1, 2]}, "one for each of the 3 rows"),
        ({"x": np.inf}, "infinite"),
        ({"count": 2.5}, "'count' cannot hold 2.5"),
        ({"id": 1}, "'id' is not modelled"),
        ([1], "must be None or a dict"),
    ],
)
def test_invalid_given_values_are_reported(given, message):
    rows = X[:40].assign(count=np.arange(40) % 7, id=range(40))
    model = MarkovBlanketModel(conditional="linear", passthrough=["id"]).fit(rows)
    with pytest.raises(ValueError, match=message):
        model.sample(3, given=given)
