"""Point imputations, standard deviations and intervals satisfy the detected rules."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm import GibbsImputer
from skmbm.rules import Identity
from tests.masking import mask_cells

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
nan = np.nan
ROW_COUNT = 500


def fit_imputer(table, **options):
    return GibbsImputer(random_state=0, **options).set_output(transform="pandas").fit(table)


@pytest.fixture(scope="module")
def X_true():
    rng = np.random.default_rng(0)
    z = rng.normal(size=ROW_COUNT)
    town = rng.integers(30, size=ROW_COUNT)
    a, b = rng.poisson(np.exp(2 + z / 2), (2, ROW_COUNT))
    height = (170 + 8 * z).round()
    weight = (70 * np.exp(z / 8 + rng.normal(0, 0.1, ROW_COUNT))).round(1)
    start = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(3000, size=ROW_COUNT), "D")
    is_employed = rng.random(ROW_COUNT) < 0.5
    table = pd.DataFrame({"a": a, "b": b, "c": rng.poisson(0.5, ROW_COUNT), "height": height})
    return table.assign(
        total=table.a + table.b + table.c,
        weight=weight,
        bmi=(1e4 * weight / height**2).round(2),
        start=start,
        end=start + pd.to_timedelta(rng.geometric(0.3, ROW_COUNT) - 1, "D"),
        town=[f"t{t}" for t in town],
        region=[f"r{t % 6}" for t in town],
        country=[f"c{t % 2}" for t in town],
        job=np.where(is_employed, "yes", "no"),
        hours=is_employed * rng.integers(10, 50, ROW_COUNT),
        **pd.get_dummies(np.digitize(z + rng.normal(size=ROW_COUNT), [-1, 1]), "k", dtype=float),
        **pd.get_dummies(rng.integers(3, size=ROW_COUNT), "flag").astype("boolean"),
    )


@pytest.fixture(scope="module")
def imputer(X_true):
    return fit_imputer(mask_cells(X_true, 0.1, seed=1))


@pytest.fixture(scope="module")
def X_missing(X_true):
    return mask_cells(X_true, 0.45, seed=2)


@pytest.fixture(scope="module")
def X_filled(imputer, X_missing):
    return imputer.transform(X_missing)


def test_the_rules_are_listed(imputer):
    assert set(map(repr, imputer.rules_)) >= {
        "total = a + b + c",
        "bmi = 10000 * weight / height**2",
        "start <= end",
        "town determines region",
        "job = 'no' forces hours = 0",
        "exactly one of k_0, k_1, k_2",
    }


def test_imputed_rows_satisfy_every_rule(X_filled, X_missing):
    assert X_filled.notna().all().all()
    assert ((X_filled == X_missing) | X_missing.isna()).all().all()
    assert_allclose(X_filled.a + X_filled.b + X_filled.c, X_filled.total, atol=1e-9)
    assert X_filled[["a", "b", "c"]].min().min() >= 0
    assert_allclose(1e4 * X_filled.weight / X_filled.height**2, X_filled.bmi, atol=0.00501)
    assert (X_filled.start <= X_filled.end).all()
    town = X_filled.town.str[1:].astype(int)
    assert (
        X_filled.region + X_filled.country
        == "r" + (town % 6).astype(str) + "c" + (town % 2).astype(str)
    ).all()
    assert (X_filled.hours[X_filled.job == "no"] == 0).all()
    for group in "k_", "flag_":
        cells = X_filled.filter(like=group).astype(float)
        assert ((cells.sum(axis=1) == 1) & (cells.max(axis=1) == 1)).all()


def test_determined_cell_is_exact_with_zero_std(imputer, X_true):
    rows = X_true[:40].assign(b=nan, region=None, k_1=nan)
    for result in imputer.transform(rows), *imputer.transform_interval(rows):
        assert (result == X_true[:40]).all().all()
    assert (imputer.transform_std(rows)[:, 1] == 0).all()


def test_intervals_stay_within_feasible_range(imputer, X_missing, X_true):
    lower, upper = imputer.transform_interval(X_missing)
    assert (lower.end >= X_missing.start)[X_missing.start.notna()].all()
    assert (upper.start <= X_missing.end)[X_missing.end.notna()].all()
    assert (lower.start <= lower.end).all()
    upper_limit = X_missing.total - X_missing.b.fillna(0) - X_missing.c.fillna(0)
    assert (upper.a <= upper_limit)[upper_limit.notna()].all()
    missing_mask = X_missing.a.isna()
    assert ((lower.a - 0.5 <= X_true.a) & (X_true.a <= upper.a + 0.5))[missing_mask].mean() > 0.85
    assert not (imputer.transform_std(X_missing)[:, 0] > upper_limit / 2 + 1e-9).any()


def test_imputation_is_rowwise_and_unchanged_by_pickling(imputer, X_missing, X_filled):
    restored = pickle.loads(pickle.dumps(imputer))
    assert repr(restored.rules_) == repr(imputer.rules_)
    for rows in slice(0, 1), slice(7, 8), slice(20, 60):
        pd.testing.assert_frame_equal(
            restored.transform(X_missing[rows]), X_filled[rows], check_exact=True
        )


def test_violating_row_is_imputed_and_keeps_observed_values(imputer, X_true):
    row = X_true[:1].assign(a=50, total=10, b=nan, c=nan, town="t1", region="r2", country=None)
    row = row.assign(k_0=1.0, k_1=1.0, k_2=nan, height=nan, bmi=0.0)
    X_filled = imputer.transform(row)
    assert X_filled.notna().all().all()
    assert ((X_filled == row) | row.isna()).all().all()
    assert X_filled[["b", "c", "height"]].min().min() >= 0


def test_rules_reduce_imputation_error(imputer, X_missing, X_true, X_filled):
    training = mask_cells(X_true, 0.1, seed=1)
    unconstrained = fit_imputer(training, rules=None)
    assert unconstrained.rules_ == []
    names = ["a", "b", "total", "height", "weight", "bmi"]
    errors = [
        ((t[names] - X_true[names]) / X_true[names].std()) ** 2
        for t in (X_filled, unconstrained.transform(X_missing))
    ]
    assert errors[0].mean().mean() < errors[1].mean().mean()


def test_exact_rule_overrides_learned_bound_but_not_declared_bound():
    cost, profit = np.random.default_rng(0).gamma(3, 10, (2, 200)).round(2)
    table = np.c_[cost, profit, cost + profit]
    row = [[30, nan, 25]]
    assert_allclose(fit_imputer(table).transform(row), [[30, -5, 25]])
    assert_array_equal(fit_imputer(table, min_value=0).transform(row), [[30, 0, 25]])


def make_grid(rng):
    a, b, c, d = rng.gamma(1, 9, (4, ROW_COUNT)).round(1)
    return np.c_[a, b, c, d, a + b, c + d, a + c, b + d, a + b + c + d]


def make_invoices(rng):
    count = rng.poisson(2, ROW_COUNT)
    price = rng.lognormal(2, 1, ROW_COUNT).round(2)
    tax = (0.2 * count * price).round(2)
    return np.c_[count, price, count * price, tax, count * price + tax]


def make_percentages(rng):
    weights = rng.lognormal(size=(ROW_COUNT, 4))
    return (100 * weights / weights.sum(axis=1, keepdims=True)).round()


@pytest.mark.parametrize(
    ("make_table", "n_rules"), [(make_grid, 5), (make_invoices, 3), (make_percentages, 1)]
)
def test_overlapping_and_rounded_identities(make_table, n_rules):
    rng = np.random.default_rng(0)
    table = make_table(rng)
    table = mask_cells(table, 0.3, rng)
    imputer = fit_imputer(table)
    X_filled = imputer.transform(table).to_numpy()
    assert sum(isinstance(rule, Identity) for rule in imputer.rules_) == n_rules
    assert not any(rule.find_violations(X_filled).any() for rule in imputer.rules_)


def test_imputed_dates_and_durations_satisfy_identity(X_true):
    table = X_true[["start", "end", "a"]].assign(stay=X_true.end - X_true.start)
    X_filled = fit_imputer(table).transform(mask_cells(table, 0.5, seed=0))
    assert (X_filled.end - X_filled.start - X_filled.stay).abs().max() < pd.Timedelta(1, "ms")


def test_boys(data_directory):
    boys = pd.read_csv(data_directory / "boys.csv")
    X_filled = fit_imputer(boys).transform(boys)[boys[["hgt", "wgt", "bmi"]].isna().any(axis=1)]
    assert_allclose(X_filled.bmi, X_filled.wgt / (X_filled.hgt / 100) ** 2, rtol=1e-9)
