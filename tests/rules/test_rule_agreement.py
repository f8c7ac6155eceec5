"""Fills, standard deviations, intervals, queries, scores and draws obey the same rules."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm import GibbsImputer
from skmbm.imputation.constraints.plausibility import draw_plausible_values
from skmbm.imputation.constraints.restriction import Restriction
from tests.masking import mask_cells

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
nan = np.nan
ROW_COUNT = 300


def fit_imputer(table, **options):
    return GibbsImputer(random_state=0, **options).set_output(transform="pandas").fit(table)


def compute_coverage(imputer, X_missing, X_true, name):
    lower, upper = imputer.transform_interval(X_missing)
    return X_true[name].between(lower[name], upper[name])[X_missing[name].isna()].mean()


def make_table(seed):
    rng = np.random.default_rng(seed)
    distance = rng.lognormal(6, 0.4, ROW_COUNT).round()
    speed = rng.uniform(2, 6, ROW_COUNT)
    invited = rng.gamma(9, 20, ROW_COUNT).round(1)
    absent = rng.exponential(30, ROW_COUNT).round(1) * (rng.random(ROW_COUNT) < 0.6)
    change = rng.normal(0.5, 2, ROW_COUNT).round(2)
    return pd.DataFrame(
        {
            "distance": distance,
            "speed": speed.round(2),
            "duration": (distance / speed).round(1),
            "log_distance": np.log10(distance),
            "pace": pd.cut(speed.round(2), [0, 3, 4.5, 9], labels=list("abc")).astype(str),
            "present": invited,
            "invited": (invited + absent).round(1),
            "change": change,
            "square": change**2,
        }
    )


@pytest.fixture(scope="module")
def X_true():
    return make_table(seed=1)


@pytest.fixture(scope="module")
def X_missing(X_true):
    return mask_cells(X_true, 0.2, seed=0)


@pytest.fixture(scope="module")
def imputer(X_missing):
    return fit_imputer(X_missing)


@pytest.fixture(scope="module")
def X_filled(imputer, X_missing):
    return imputer.transform(X_missing)


@pytest.fixture(scope="module")
def draws(imputer, X_missing):
    return list(imputer.sample_imputations(X_missing, 2))


def test_listed_rules_hold_in_fills_and_draws(imputer, X_filled, draws):
    assert set(map(repr, imputer.rules_)) >= {
        "distance = speed * duration",
        "log_distance = log10(distance)",
        "speed determines pace",
        "present <= invited",
        "square = change**2",
    }
    for table in X_filled, *draws:
        matrix = imputer.schema_.encode(table)
        assert [rule for rule in imputer.rules_ if rule.find_violations(matrix).any()] == []


@pytest.mark.parametrize("name", ["speed", "duration", "invited", "present", "change"])
def test_intervals_cover(imputer, X_missing, X_true, name):
    assert compute_coverage(imputer, X_missing, X_true, name) > 0.78


@pytest.mark.parametrize("name", ["speed", "duration", "log_distance", "invited", "change"])
def test_query_equals_std_and_interval(imputer, X_missing, name):
    rows = X_missing[X_missing[name].isna()]
    distribution = imputer.model_.query(rows, name)
    stds = imputer.transform_std(rows)[:, rows.columns.get_loc(name)]
    assert_allclose(distribution.std(), stds, rtol=5e-3, atol=1e-12)
    intervals = [table[name] for table in imputer.transform_interval(rows)]
    is_comparable = rows.present.notna() | (name != "invited")  # Two intervals are then sorted.
    assert_allclose(*np.array([distribution.interval(0.9), intervals])[:, :, is_comparable])


def test_constrained_distribution_is_consistent(imputer, X_true):
    rows = X_true[:5].assign(duration=nan, distance=nan, log_distance=nan)
    for name in "speed", "invited":
        distribution = imputer.model_.query(rows, name)
        samples = distribution.rvs((1000, 1), random_state=0)
        points = distribution.ppf(0.8)
        assert_allclose((samples <= points).mean(axis=0), distribution.cdf(points), atol=0.05)
    assert (samples >= rows.present.to_numpy()).all()
    assert (samples == rows.present.to_numpy()).mean() > 0.15
    speed = imputer.model_.query(rows, "speed")
    grid = np.linspace(0, 9, 1801)[:, None]
    assert_allclose(np.trapezoid(speed.pdf(grid), grid, axis=0), 1, atol=0.05)


def test_queries_and_scores_of_determined_cells(imputer):
    rows = make_table(seed=2)[:20]
    assert_array_equal(imputer.model_.query(rows, "pace").pmf(rows.pace), 1)
    assert_allclose(imputer.model_.query(rows, "log_distance").mean(), rows.log_distance)
    scores = imputer.score_cells(rows)
    assert_array_equal(scores[:, 4], 0)
    assert imputer.score(rows) == pytest.approx(np.nanmean(scores))
    wrong_scores = imputer.score_cells(rows.assign(log_distance=rows.log_distance + 0.001))
    assert np.isfinite(wrong_scores[:, 3]).all()
    assert (wrong_scores[:, 3] < scores[:, 3] - 2).all()


def test_draws_keep_ties_signs_and_rounding_errors(X_missing, draws):
    is_open = X_missing.present.isna() | X_missing.invited.isna()
    tie_rate = np.mean([(t.present == t.invited)[is_open] for t in draws])
    assert tie_rate == pytest.approx(0.4, abs=0.12)
    has_two_roots = X_missing.change.isna() & X_missing.square.notna()
    assert 0.2 < np.mean([t.change[has_two_roots] < 0 for t in draws]) < 0.6
    is_solved = X_missing.duration.isna() & X_missing[["speed", "distance"]].notna().all(axis=1)
    assert (draws[0].duration != draws[1].duration)[is_solved].any()


def test_imprecise_term_of_rounded_identity_is_left_to_the_model():
    rng = np.random.default_rng(0)
    net = rng.normal(500, 90, ROW_COUNT).round(2)
    fee = rng.normal(1, 0.1, ROW_COUNT).round(2)
    X_true = pd.DataFrame({"net": net, "fee": fee, "gross": (net + fee).round(1)})
    X_missing = mask_cells(X_true, 0.15, rng)
    imputer = fit_imputer(X_missing)
    assert repr(imputer.rules_) == "[gross = net + fee]"
    assert compute_coverage(imputer, X_missing, X_true, "fee") > 0.78
    rows = X_missing.fee.isna() & X_missing[["net", "gross"]].notna().all(axis=1)
    for table in imputer.transform(X_missing), imputer.sample_imputations(X_missing, 1)[0]:
        assert (table.fee - X_true.fee)[rows].abs().max() <= 0.11


def test_rounded_solution_obeys_an_order_and_covers_its_grid():
    rng = np.random.default_rng(0)
    a, b = rng.gamma(5, 20, (2, ROW_COUNT))
    limit = (a + rng.exponential(20, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.5)).round(2)
    X_true = pd.DataFrame({"a": a, "b": b, "total": a + b, "limit": limit}).round(2)
    imputer = fit_imputer(X_true)
    rows = X_true.assign(a=nan)
    assert compute_coverage(imputer, rows, X_true, "a") > 0.85
    for table in imputer.transform(rows), *imputer.transform_interval(rows):
        assert (table.a <= table.limit).all()


def test_labels_agree_with_the_identity_of_their_values():
    rng = np.random.default_rng(0)
    shop = rng.integers(40, size=ROW_COUNT)
    table = pd.DataFrame({"shop": pd.Categorical(shop, ordered=True)})
    table["rent"] = rng.permutation(np.linspace(100, 900, 40))[shop]
    table["tip"] = rng.normal(10, 1, ROW_COUNT)
    table["cost"] = table.rent + table.tip
    imputer = fit_imputer(table)
    rows = table[:30].assign(shop=table.shop[:30].mask(np.ones(30, bool)), rent=nan, tip=nan)
    for result in imputer.transform(rows), imputer.sample_imputations(rows, 1)[0]:
        assert_allclose(result.tip, table.tip[:30])


def test_unobserved_key_gets_one_value():
    rng = np.random.default_rng(0)
    farm = rng.integers(30, size=ROW_COUNT)
    table = pd.DataFrame({"farm": [f"f{k}" for k in farm], "area": rng.gamma(5, 9, 30)[farm]})
    table["crop"] = table.area + rng.normal(0, 9, ROW_COUNT)
    table.loc[farm < 4, "area"] = nan
    imputer = fit_imputer(table)
    with pytest.warns(UserWarning, match="looks like a group"):
        draws = imputer.sample_imputations(table, 2)
    X_filled = imputer.transform(table)
    for result in X_filled, *draws:
        assert (result.groupby("farm").area.nunique() == 1).all()
    assert (draws[0].area != draws[1].area).any()
    row = table[farm == 0][:1]
    pd.testing.assert_frame_equal(imputer.transform(row), X_filled.loc[row.index])


@pytest.mark.parametrize("aggregate", ["sum", "mean"])
def test_total_of_observed_items_is_ignored_and_unchanged(aggregate):
    rng = np.random.default_rng(0)
    items = pd.DataFrame(rng.integers(4, 11, (ROW_COUNT, 4)) * 1.0, columns=list("abcd"))
    table = mask_cells(items, 0.08, rng)
    table["score"] = table.agg(aggregate, axis=1).round(2)
    with pytest.warns(UserWarning, match="'score' is computed from the observed items alone"):
        imputer = fit_imputer(table)
    assert imputer.rules_ == []
    assert any("'score'" in note for note in imputer.notes_)
    for result in imputer.transform(table), imputer.sample_imputations(table, 1)[0]:
        assert_array_equal(result.score, table.score)
        assert result[items.columns].stack().between(4, 10).all()
    assert (imputer.transform_std(table)[table.a.isna(), 0] > 1).all()


def test_exact_rows_beside_interval_censored_rows():
    rng = np.random.default_rng(0)
    income = rng.lognormal(4, 0.5, ROW_COUNT).round(1)
    is_banded = rng.random(ROW_COUNT) < 0.4
    low = np.where(is_banded, income // 25 * 25, nan)
    table = pd.DataFrame({"income": np.where(is_banded, nan, income), "low": low, "high": low + 25})
    table["rent"] = income + rng.normal(0, 20, ROW_COUNT)
    imputer = fit_imputer(table, censored={"income": ("low", "high")}, passthrough=["low", "high"])
    for result in imputer.transform(table), imputer.sample_imputations(table, 1)[0]:
        assert result.income.between(table.low, table.high)[is_banded].all()
    lower, upper = imputer.model_.query(table, "income").interval(0.9)
    assert_array_equal((lower >= table.low) & (upper <= table.high), is_banded)


def test_source_of_a_monotonic_derived_column_is_determined():
    x = np.random.default_rng(0).normal(size=100)
    table = pd.DataFrame({"x": x, "cube": x**3, "z": x[::-1], "square": x[::-1] ** 2})
    derived = {"cube": lambda d: d["x"] ** 3, "square": lambda d: d["z"] ** 2}
    stds = fit_imputer(table, derived=derived).transform_std(table[:9].assign(x=nan, z=nan))
    assert stds[:, 0].max() < 1e-6 < stds[:, 2].min()


def test_a_tie_is_never_certain(imputer, X_true):
    rows = X_true[:20].assign(present=nan, invited=X_true.present.min())
    assert (imputer.transform_std(rows)[:, rows.columns.get_loc("present")] > 0).all()


def test_grouped_draws_keep_ties(X_true):
    table = X_true[["present", "invited"]].assign(site=np.arange(ROW_COUNT) // 10)
    is_missing = np.arange(ROW_COUNT) % 3 == 0
    table["invited"] = table.invited.mask(is_missing)
    draws = pd.concat(
        t[is_missing] for t in fit_imputer(table, groups="site").sample_imputations(table, 3)
    )
    assert (draws.present <= draws.invited).all()
    assert (draws.present == draws.invited).mean() == pytest.approx(0.4, abs=0.12)


@pytest.mark.parametrize("conditional", ["auto", "linear"])
def test_integer_fills_and_draws_satisfy_identities(conditional):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.poisson([9, 6, 4], (200, 3)), columns=list("abc"))
    table = table.assign(total=table.sum(axis=1), square=table.b**2)
    table = mask_cells(table, 0.25, rng).astype("Int64")
    imputer = fit_imputer(table, keep_dtypes=True, conditional=conditional)
    X_filled = imputer.transform(table)
    for result in X_filled, *imputer.sample_imputations(table, 2):
        assert (result.dtypes == "Int64").all()
        assert_array_equal(result.a + result.b + result.c, result.total)
        assert_array_equal(result.b**2, result.square)
    pd.testing.assert_frame_equal(imputer.transform(table[5:60:3]), X_filled[5:60:3])


def test_model_labels_a_number_between_two_brackets():
    rng = np.random.default_rng(0)
    weight = np.r_[rng.uniform(0, 48, 150), rng.uniform(52, 100, 150)]
    table = pd.DataFrame({"weight": weight, "size": np.where(weight < 50, "small", "large")})
    table["ward"] = np.where((weight < 50) == (rng.random(300) < 0.9), "a", "b")
    imputer = fit_imputer(table)
    assert repr(imputer.rules_) == "[weight determines size]"
    query = pd.DataFrame({"weight": [49.9, 50.1, 47, 53], "size": None, "ward": list("baba")})
    probabilities = imputer.model_.query(query, "size").pmf("small")
    assert ((probabilities[:2] > 0.01) & (probabilities[:2] < 0.99)).all()
    assert_array_equal(probabilities[2:], [1, 0])
    assert_array_equal(imputer.transform(query)["size"] == "small", probabilities > 0.5)
    draws = pd.concat(imputer.sample_imputations(pd.concat([query] * 40), 2))["size"]
    assert [draws[row].nunique() for row in range(4)] == [2, 2, 1, 1]


def test_draws_extrapolate_only_where_observed_values_require_it():
    # Three rows observe y in [0, 10]. Row 4 has an extreme x, and row 5 a high lower bound.
    matrix = np.array([[0, 0], [1, 5], [2, 10], [1, nan], [9, nan], [1, nan]])
    scaling = SimpleNamespace(data_min=[0, 0], data_max=[2, 10])
    problem = SimpleNamespace(matrix=matrix, columns="xy", scaling=scaling)
    sampler = SimpleNamespace(
        spec=SimpleNamespace(column=1, rows=np.arange(3)),
        draw_values=lambda state, rows, restriction, rng: np.minimum(45.0, restriction.upper),
    )
    restriction = Restriction(np.array([0.0, 0.0, 30.0]), np.full(3, np.inf))
    actual = draw_plausible_values(problem, None, sampler, np.arange(3, 6), restriction, None)
    assert_array_equal(actual, [20, 45, 45])


def test_std_of_a_calibrated_skewed_column_equals_its_query():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    table = pd.DataFrame({"x": x, "y": 50 + np.exp(x + rng.normal(size=ROW_COUNT))})
    imputer = fit_imputer(table, rules=None)
    assert 1 in imputer.model_.core_.blanket.joint.mean_calibration.corrections
    rows = table[:40].assign(y=nan)
    assert_allclose(imputer.transform_std(rows)[:, 1], imputer.model_.query(rows, "y").std())


def test_no_cell_is_solved_from_an_outlier():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(50, 10, (200, 2)).round(1), columns=["a", "b"])
    table["total"] = table.a + table.b
    table.loc[0, ["a", "total"]] = nan, 99_999
    with pytest.warns(UserWarning, match="outlier 99999"):
        imputer = fit_imputer(table)
    assert repr(imputer.rules_) == "[total = a + b]"
    row = table[:1]
    draws = imputer.sample_imputations(row, 2)
    for result in imputer.transform(row), *imputer.transform_interval(row), *draws:
        assert result.a[0] < 100
        assert result.total[0] == 99_999
    assert imputer.model_.query(row, "a").std() == pytest.approx(imputer.transform_std(row)[0, 0])
    assert imputer.transform_std(row)[0, 0] > 1


def test_numeric_code_of_a_missing_number_keeps_its_mean():
    rng = np.random.default_rng(0)
    weight = rng.lognormal(1, 0.5, 200)
    table = pd.DataFrame({"weight": weight, "heavy": 1 * (weight > 3)})
    table["age"] = weight + rng.normal(0, 2, 200)
    table = mask_cells(table, 0.3, rng).astype({"heavy": "Int64"})
    imputer = fit_imputer(table)
    assert repr(imputer.rules_) == "[weight determines heavy]"
    rows = table[table.weight.isna() & table.heavy.isna()]
    assert_allclose(imputer.transform(rows), fit_imputer(table, rules=None).transform(rows))
    rounded = imputer.set_params(keep_dtypes=True).transform(rows)
    assert not imputer.rules_[0].find_violations(imputer.schema_.encode(rounded)).any()


def test_recoded_cells_leave_other_columns_as_without_rules():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.lognormal(size=150)})
    table["log_size"] = np.log(table["size"])
    table["price"] = table.log_size + rng.normal(size=150)
    table = mask_cells(table, 0.25, rng)
    imputer = fit_imputer(table)
    assert repr(imputer.rules_) == "[log_size = log(size)]"
    expected = fit_imputer(table, rules=None).transform(table)
    assert_array_equal(imputer.transform(table).price, expected.price)


def test_solved_cell_informs_fills_queries_and_scores_of_other_columns():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(0, 0.5, (150, 2)), columns=["a", "b"])
    table["ratio"] = table.a / table.b
    table["y"] = table.ratio + rng.normal(0, 0.1, 150)
    imputer = fit_imputer(table[20:])
    rows = table[:20].assign(ratio=nan)
    expected = imputer.transform(table[:20].assign(y=nan)).y
    assert_allclose(imputer.transform(rows.assign(y=nan)).y, expected, rtol=1e-5)
    assert_allclose(imputer.model_.query(rows, "y").mean(), expected, rtol=1e-4)
    scores = [imputer.score_cells(X)[:, 3] for X in (rows, table[:20])]
    assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize(("fee_std", "is_listed"), [(80, True), (2, False)])
def test_identity_with_exceptions_is_compared_with_the_model(fee_std, is_listed):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(900, [80, fee_std], (600, 2)).round(2), columns=["net", "fee"])
    table["gross"] = table.net + table.fee + 25 * (np.arange(600) < 9)
    imputer = fit_imputer(table)
    assert len(imputer.rules_) == is_listed
    assert any("is not used" in note for note in imputer.notes_) != is_listed
    errors = imputer.transform(table.assign(fee=nan)).fee - table.fee
    assert errors.std() < 1.1 * fee_std


def test_declared_bounds_override_rules_in_every_output(X_true):
    table = X_true[["present", "invited"]].assign(a=X_true.speed, b=X_true.duration / 50)
    table = mask_cells(table.assign(total=table.a + table.b), 0.25, seed=0)
    lower = pd.Series({"present": 200, "a": 3.5, "b": 3.5})
    imputer = fit_imputer(table, min_value=lower, max_value={"invited": 190})
    assert len(imputer.rules_) >= 2
    outputs = imputer.transform(table), *imputer.transform_interval(table)
    imputed = [t.where(table.isna()) for t in (*outputs, *imputer.sample_imputations(table, 1))]
    for result in *imputed, imputer.model_.sample(20):
        assert (result[lower.index].min() >= lower).all()
        assert result.invited.max() <= 190


@pytest.mark.filterwarnings("error:In shift")
def test_shift_of_a_logarithm_or_a_square_moves_its_argument(imputer, X_missing):
    shift = {"log_distance": 0.2, "square": 1.0}
    shifted = imputer.sample_imputations(X_missing, 1, shift=shift)[0]
    is_free = X_missing[["distance", "log_distance", "duration"]].isna().all(axis=1)
    assert_allclose(shifted.log_distance, np.log10(shifted.distance))
    assert_allclose(shifted.square, shifted.change**2, atol=1e-9)
    unshifted = imputer.sample_imputations(X_missing, 1, shift=dict.fromkeys(shift, 0.0))[0]
    changes = shifted[list(shift)] - unshifted[list(shift)]
    assert is_free.any()
    assert_allclose(changes.log_distance[is_free], 0.2, atol=0.01)
    assert_allclose(changes.square[X_missing.change.isna() & X_missing.square.isna()], 1)


def test_columns_computed_from_a_total_of_observed_items_are_ignored():
    rng = np.random.default_rng(0)
    items = pd.DataFrame(rng.integers(4, 11, (ROW_COUNT, 14)) * 1.0).add_prefix("q")
    table = mask_cells(items, 0.25, rng)  # About five rows are complete.
    table["total"] = table.sum(axis=1)
    table["grade"] = pd.cut(table.total, [0, 65, 80, 200])
    table["standard_score"] = (table.total - 70.5) / 8
    with pytest.warns(UserWarning, match="computed from the observed items alone"):
        imputer = fit_imputer(table)
    is_incomplete = table.isna().any(axis=1).to_numpy()
    assert np.isnan(imputer.model_.core_.rows[is_incomplete, -3:]).all()
    assert imputer.transform(table).grade.equals(table.grade)


def test_unobserved_key_takes_the_value_that_an_identity_gives():
    rng = np.random.default_rng(0)
    shop = np.arange(200) % 20
    table = pd.DataFrame({"shop": [f"s{k}" for k in shop], "rent": rng.normal(500, 90, 20)[shop]})
    table["tip"] = rng.normal(10, 1, 200)
    table["cost"] = table.rent + table.tip
    X_missing = table.copy()
    X_missing.loc[shop == 0, "rent"] = nan
    X_missing.loc[[20, 40], "tip"] = nan
    X_missing.loc[[60, 80, 100], "cost"] = nan
    with pytest.warns(UserWarning, match="observes 'rent'"):
        X_filled = fit_imputer(X_missing).transform(X_missing)
    assert_allclose(X_filled[["tip", "cost"]], table[["tip", "cost"]], rtol=1e-6)
