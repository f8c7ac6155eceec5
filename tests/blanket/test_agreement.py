"""All outputs of one fitted imputer obey the same bounds, under every pair of options."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm import GibbsImputer, LatentClassModel

OPTION_VALUES = {
    "conditional": ["auto", "linear", {"score": "parzen"}],
    "min_value": [None, {"level": -0.5, "count": 1}],
    "max_value": [None, {"level": 1.0, "score": 90}],
    "groups": [None, "site"],
    "blankets": [None, {"level": ["score", "arm"]}],
    "rules": ["auto", None],
}
NUMERIC_COLUMNS = ["level", "score", "count", "item", "dose"]


def build_pairwise_options():
    """Return option sets that contain each pair of `OPTION_VALUES`, chosen greedily."""
    index_sets = product(*(range(len(values)) for values in OPTION_VALUES.values()))
    pairs = {indices: set(combinations(enumerate(indices), 2)) for indices in index_sets}
    uncovered_pairs = set().union(*pairs.values())
    option_sets = []
    while uncovered_pairs:
        best = max(pairs, key=lambda indices: len(pairs[indices] & uncovered_pairs))
        uncovered_pairs -= pairs[best]
        names = zip(OPTION_VALUES, best, strict=True)
        option_sets.append({name: OPTION_VALUES[name][index] for name, index in names})
    return option_sets


def simulate_table(seed, row_count=120):
    """Return a complete table and a masked copy, with a column of each kind of range."""
    rng = np.random.default_rng(seed)
    site = np.arange(row_count) % 8
    factor = rng.normal(size=row_count) + 0.5 * rng.normal(size=8)[site]
    noisy = factor + 0.6 * rng.normal(size=(5, row_count))
    columns = {
        "level": noisy[0],
        "score": np.clip(80 + 15 * noisy[1], 0, 100),
        "count": rng.poisson(np.exp(0.5 * noisy[2])),
        "item": np.clip(np.rint(3 + noisy[3]), 1, 5),
        "dose": np.where(noisy[4] > 1.2, 7.5, 2.5),
        "arm": rng.choice(["a", "b"], row_count),
    }
    X_true = pd.DataFrame(columns)
    X_missing = X_true.mask(rng.random(X_true.shape) < 0.15)
    return X_true.assign(site=site), X_missing.assign(site=site)


def fit_imputer(X, **options):
    return GibbsImputer(random_state=0, **options).set_output(transform="pandas").fit(X)


@pytest.mark.filterwarnings("ignore:.*looks like a group", "ignore:.*ignores n_chains")
@pytest.mark.parametrize(("seed", "options"), list(enumerate(build_pairwise_options())))
def test_outputs_agree_under_each_pair_of_options(seed, options):
    X = simulate_table(seed)[1]
    imputer = fit_imputer(X, n_chains=4, **options)
    filled = imputer.transform(X)
    stds = pd.DataFrame(imputer.transform_std(X), columns=X.columns)
    lower, upper = imputer.transform_interval(X, 0.9)
    draws = imputer.sample_imputations(X, 1)[0]
    bounds = pd.DataFrame(imputer.bounds_, columns=X.columns)
    assert bounds.score[1] <= 100
    assert bounds.dose.tolist() == [2.5, 7.5]
    for name in NUMERIC_COLUMNS:
        rows = X[name].isna().to_numpy()
        distribution = imputer.model_.query(X, name)
        query_draws = distribution.rvs((20, 1), random_state=0)[:, rows]
        outputs = np.vstack([*(t[name][rows] for t in (filled, lower, upper, draws)), query_draws])
        assert_array_equal(outputs, outputs.clip(*bounds[name]), name)
        tolerance = {"rtol": 0, "atol": 0.01 * X[name].std(), "err_msg": name}
        assert_allclose(distribution.mean()[rows], filled[name][rows], **tolerance)
        assert_allclose(distribution.std()[rows], stds[name][rows], **tolerance)
        assert_allclose(np.array(distribution.interval(0.9))[:, rows], outputs[1:3], **tolerance)
        if name in ("count", "item", "dose"):
            assert not (outputs[3:] % (2.5 if name == "dose" else 1)).any()
            assert_array_equal(outputs[0], outputs[0].clip(*outputs[1:3]))


def test_scores_and_new_rows_obey_learned_and_declared_bounds():
    X = simulate_table(0)[1].drop(columns="site")
    X["score"] = (X.score + 5).clip(upper=100)  # Draws reproduce an atom of over 10% of the cells.
    imputer = fit_imputer(X, conditional="linear", min_value={"level": -0.5})
    new_rows = imputer.model_.sample(100)
    assert new_rows.level.min() >= -0.5
    assert new_rows.score.max() == 100
    # These rows are far from any training row, which `score_cells` would hold out.
    query = new_rows.head(3).assign(level=[0, -0.6, 0], score=[50, 50, 101], count=7)
    scores = imputer.score_cells(query)
    assert_array_equal(np.argwhere(scores < -60), [[1, 0], [2, 1]])
    assert_array_equal(imputer.model_.score_cells(query), scores)
    assert imputer.score(query) == pytest.approx(scores.mean())


def test_intervals_of_discrete_columns_cover_their_level():
    X_true, X = simulate_table(0, 1000)
    for table in X_true, X:  # The other columns determine this one up to rounding.
        table["decile"] = (X_true.level * 3).round().where(table["count"].notna())
    lower, upper = fit_imputer(X, rules=None).transform_interval(X, 0.8)
    for name in "count", "item", "dose", "decile":
        assert X_true[name].between(lower[name], upper[name])[X[name].isna()].mean() >= 0.8


def test_intervals_cover_with_few_rows_per_collinear_column():
    rng = np.random.default_rng(0)
    X_true = rng.normal(size=(500, 24)) @ (rng.normal(size=(24, 24)) * 0.8 ** np.arange(24)).T
    X = np.where(rng.random(X_true.shape) < 0.1, np.nan, X_true)
    lower, upper = GibbsImputer(random_state=0, rules=None).fit(X[:100]).transform_interval(X[100:])
    is_covered = (lower <= X_true[100:]) & (X_true[100:] <= upper)
    assert 0.86 < is_covered[np.isnan(X[100:])].mean() < 0.97


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([30, 60, 80, 60, 30], [1, 5]),  # a rating scale
        ([200, 60, 18, 5], [1, np.inf]),  # a geometric tail, whose next value may be absent
        ([2, *[1] * 600, 6], [0.5, 602]),  # clipping of 1% of the cells
        ([99, 1], [1, 2]),
        ([2, 1], [0.0047, np.inf]),
    ],
)
def test_only_recurring_extremes_are_bounds(counts, expected):
    values = np.repeat(np.arange(1.0, len(counts) + 1), counts)
    imputer = GibbsImputer(conditional="linear").fit(values[:, None])
    assert_allclose(imputer.bounds_[:, 0], expected, atol=1e-4)


def test_last_date_of_a_study_is_a_bound_but_a_recurring_date_is_not():
    days = np.random.default_rng(0).integers(400, size=200)
    dates = {"exit": days.clip(max=250), "visit": days % 10}
    X = pd.DataFrame(dates).apply(pd.to_datetime, unit="D")
    imputer = fit_imputer(X, conditional="linear", rules=None)
    upper = imputer.transform_interval(X.mask(np.ones(X.shape, bool)), 0.999)[1].max()
    assert upper.exit == X.exit.max()
    assert upper.visit > X.visit.max()


def test_values_that_all_recur_are_not_bounds():
    group_values = np.random.default_rng(0).normal(size=20)
    imputer = GibbsImputer(conditional="linear").fit(group_values.repeat(10)[:, None])
    assert np.isinf(imputer.bounds_).all()


def test_latent_classes_obey_recurring_extremes():
    X = simulate_table(0)[1][NUMERIC_COLUMNS]
    model = LatentClassModel(2, random_state=0).fit(X)
    new_rows = model.sample(2000)
    assert new_rows.score.max() == model.query(X, "score").ppf(0.999).max() == 100
    assert set(new_rows.dose) == {2.5, 7.5}
    assert new_rows.dose.mean() == pytest.approx(X.dose.mean(), abs=0.25)
