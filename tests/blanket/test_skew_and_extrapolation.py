"""Mean calibration, outliers, ranges, trends, many labels and sizes, for each family."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from skmbm import GibbsImputer
from skmbm.models import defaults
from tests.masking import mask_cells

JOINT_FAMILIES = ["auto", "mixture", "linear"]
FAMILIES = [*JOINT_FAMILIES, "parzen"]


def create_imputer(conditional="auto", **options):
    return GibbsImputer(conditional=conditional, random_state=0, **options).set_output(
        transform="pandas"
    )


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("conditional", JOINT_FAMILIES)
@pytest.mark.parametrize("sign", [1, -1])
def test_imputation_preserves_overall_and_subgroup_means(conditional, sign, rng):
    group = rng.integers(2, size=9000)
    x = rng.normal(size=9000)
    log_std = np.array([0.5, 1.3])[group]
    nonzero_probability = np.array([0.9, 0.2])[group]
    y = (
        sign
        * np.exp(0.5 * x + log_std * rng.normal(size=9000))
        * (rng.random(9000) < nonzero_probability)
    )
    table = pd.DataFrame({"group": group > 0, "x": x, "z": rng.normal(size=9000), "y": y})
    imputed = (
        create_imputer(conditional).fit(table[:3000]).transform(table[3000:].assign(y=np.nan)).y
    )
    # Test and training rows are identically distributed, so the imputed mean must match the
    # training mean.
    assert imputed.mean() == pytest.approx(y[:3000].mean(), rel=0.04)
    assert_allclose(
        imputed.groupby(group[3000:]).mean(), table.y[:3000].groupby(group[:3000]).mean(), rtol=0.12
    )


def test_clipping_to_the_lower_bound_preserves_the_mean(rng):
    x = rng.normal(size=6000)
    table = pd.DataFrame({"x": x, "y": np.maximum(x - 1, 0) * rng.gamma(4, size=6000)})
    imputed = create_imputer(Ridge()).fit(table[:3000]).transform(table[:3000].assign(y=np.nan)).y
    assert imputed.min() == 0
    # Clipping alone adds 40%.
    assert imputed.mean() == pytest.approx(table.y[:3000].mean(), rel=0.02)


@pytest.mark.parametrize("conditional", FAMILIES)
def test_rare_large_values_that_a_label_explains_are_learned(conditional, rng):
    is_large = np.arange(2000) % 110 == 0
    y = np.where(is_large, rng.normal(250e3, 1e4, 2000), rng.gamma(2, 1e3, 2000))
    table = pd.DataFrame({"loss": is_large, "age": rng.uniform(18, 80, 2000), "y": y})
    imputer = create_imputer(conditional).fit(table)
    imputed = imputer.transform(table[:400].assign(y=np.nan)).y
    assert imputer.notes_ == []
    assert_allclose(imputed.groupby(is_large[:400]).mean(), [2e3, 250e3], rtol=0.1)


def test_outlier_is_reported_preserved_and_excluded_from_fit(rng):
    height = rng.normal(170, 8, 300)
    table = pd.DataFrame({"height": height, "weight": height - 100 + rng.normal(size=300)})
    table.loc[0] = [170_000, np.nan]
    table.loc[1, "weight"] = np.nan
    with pytest.warns(UserWarning, match="Column 'height': outlier 170000"):
        imputer = create_imputer().fit(table)
    imputed = imputer.transform(table)
    assert "170000" in imputer.notes_[0]
    assert imputed.height[0] == 170_000
    assert_allclose(imputed.weight[:2], [70, height[1] - 100], atol=2.5)


@pytest.mark.parametrize("conditional", ["auto", "linear"])
def test_rare_label_keeps_its_prior_under_row_subsampling(conditional, rng, monkeypatch):
    monkeypatch.setattr(defaults, "_MAX_ROW_COUNT", 5000)
    rare = np.arange(100_000) < 50
    x = rng.normal(size=(100_000, 2))
    table = pd.DataFrame({"a": x[:, 0] + 4.5 * rare, "b": x[:, 1], "rare": rare})
    model = create_imputer(conditional).fit(table).model_
    query_rows = pd.DataFrame({"a": [3.0, 3.94, 5.0], "b": 0.0, "rare": None})  # Even odds at 3.94.
    low, even, high = model.query(query_rows, "rare").pmf(True)
    assert low < 0.1 < 0.25 < even < 0.7 < high


@pytest.mark.parametrize("conditional", FAMILIES)
def test_rounded_duplicates_do_not_narrow_the_intervals(conditional, rng):
    rows, test_rows = rng.normal(size=(2, 400, 1)) + rng.normal(size=(2, 400, 4))
    model = create_imputer(conditional).fit(np.r_[rows, rows.round(2)]).model_
    lower, upper = model.query(test_rows, 0).interval(0.9)
    assert 0.85 < np.mean((lower < test_rows[:, 0]) & (test_rows[:, 0] < upper)) < 0.96


@pytest.mark.parametrize("conditional", [*FAMILIES, Ridge(1e-6)], ids=str)
def test_exact_linear_relation_extrapolates_across_zero(conditional, rng):
    celsius = rng.uniform(18, 22, 300)
    table = np.c_[celsius, 1.8 * celsius + 32]
    imputed = (
        create_imputer(conditional).fit(table).transform([[500, np.nan], [np.nan, 14]]).to_numpy()
    )
    assert_allclose(imputed, [[500, 932], [-10, 14]], atol=0.3)
    assert (
        create_imputer(conditional, min_value=0).fit(table).transform([[np.nan, 14]]).iloc[0, 0]
        == 0
    )


@pytest.mark.parametrize("conditional", FAMILIES)
def test_intervals_follow_a_noisy_trend_and_widen_with_distance(conditional, rng):
    x = rng.uniform(0, 10, 500)
    model = create_imputer(conditional).fit(np.c_[x, 3 * x + rng.normal(size=500)]).model_
    prediction = model.query([[10, np.nan], [15, np.nan], [40, np.nan]], 1)
    assert_allclose(prediction.mean(), [30, 45, 120], rtol=0.04)
    assert (np.diff(prediction.std()) > 0).all()


def test_saturating_curve_is_not_extrapolated_linearly(rng):
    x = rng.uniform(-3, 3, 600)
    prediction = (
        create_imputer()
        .fit(np.c_[x, np.tanh(3 * x) + rng.normal(0, 0.05, 600)])
        .model_.query([[9, np.nan]], 1)
    )
    assert abs(prediction.mean()[0] - 1) < min(1.5, prediction.std()[0])


@pytest.mark.parametrize("conditional", [*FAMILIES, Ridge()], ids=str)
def test_predictions_stay_within_column_ranges(conditional, rng):
    x, noise = rng.normal(size=(2, 500))
    table = pd.DataFrame(
        {
            "x": x,
            "cost": np.exp(x + noise) * (noise > 0),
            "dose": np.exp(2 * x + noise),
            "flag": (x + noise > 1) * 1.0,
        }
    )
    imputer = create_imputer(conditional).fit(table)
    query_rows = pd.DataFrame({"x": np.linspace(-4, 4, 9)}).reindex(columns=table.columns)
    for prediction in imputer.transform(query_rows), *imputer.transform_interval(query_rows, 0.99):
        assert (prediction.cost >= 0).all()
        assert (prediction.dose > 0).all()
        assert prediction.flag.between(0, 1).all()
    costs = imputer.model_.query(query_rows, "cost")
    assert not costs.pdf(-0.01).any()
    assert_allclose(costs.mean(), imputer.transform(query_rows).cost, atol=1e-4)
    unbounded_imputer = create_imputer(conditional, min_value=-np.inf).fit(table)
    assert unbounded_imputer.transform_interval(query_rows, 0.999)[0].cost.min() < 0


@pytest.mark.parametrize("conditional", JOINT_FAMILIES)
def test_every_label_shifts_its_rows(conditional, rng):
    effects = rng.normal(0, 10, 1200)
    shop = rng.integers(1200, size=7000)
    x = rng.normal(size=7000)
    table = pd.DataFrame(
        {"shop": pd.Categorical(shop), "x": x, "y": effects[shop] + 3 * x + rng.normal(size=7000)}
    )
    query_rows = table[:1000][np.isin(shop[:1000], shop[1000:])]
    imputer = create_imputer(conditional).fit(table[1000:])
    assert (imputer.transform(query_rows.assign(y=np.nan)).y - query_rows.y).std() < 1.4
    assert imputer.model_.query(query_rows[:200], "shop").logpmf(
        query_rows.shop[:200]
    ).mean() > 1 - np.log(1200)


@pytest.mark.parametrize(
    "shapes", [((500, 100), (500, 101)), ((3008, 4), (3009, 4)), ((1500, 4), (1501, 4))]
)
def test_one_more_row_or_column_does_not_change_the_error(shapes, rng):
    signal = np.sin(rng.normal(size=(3009, 2)) @ rng.normal(size=(2, 101)))
    table = signal + 0.1 * rng.normal(size=signal.shape)
    missing_mask = rng.random(signal.shape) < 0.1
    errors = []
    for n_rows, n_columns in shapes:
        X_missing = np.where(missing_mask, np.nan, table)[:n_rows, :n_columns]
        (height, width) = shapes[0]
        residuals = (
            create_imputer().fit_transform(X_missing).to_numpy() - table[:n_rows, :n_columns]
        )
        errors.append(np.sqrt(np.mean(residuals[:height, :width] ** 2)))
    assert errors[1] == pytest.approx(errors[0], rel=0.04)


def test_each_size_heuristic_changes_in_small_steps():
    rules = [
        (lambda n: defaults.choose_mixture_block_width(n), range(20, 2001), 0.07),
        (lambda n: defaults.choose_gaussian_block_width(n), range(20, 2001), 0.07),
        (
            lambda n: defaults.choose_visited_block_count(n, 188),
            range(50, 4000),
            0.045,
        ),  # One block in 24.
        (lambda n: defaults.choose_training_row_count(n, 3000, False), range(1, 2001), 0.02),
        (lambda n: sum(defaults.choose_em_batch_sizes(n, 10, 0.2)), range(50, 30_000, 7), 0.21),
    ]
    for rule, arguments, max_log_step in rules:
        assert np.abs(np.diff(np.log(list(map(rule, arguments))))).max() < max_log_step


def test_out_of_range_summand_does_not_bias_other_columns(rng):
    summands = rng.gamma(1, 1, (600, 3))
    X_true = np.c_[
        summands, summands.sum(axis=1), np.sqrt(summands[:, 0]) + rng.normal(0, 0.3, 600)
    ]
    imputer = create_imputer(rules=None).fit(mask_cells(X_true, 0.15, rng))
    out_of_range_value = summands[:, 1].max() + 1
    assert imputer.transform([[1, out_of_range_value, 1, out_of_range_value + 2, np.nan]]).iloc[
        0, 4
    ] == pytest.approx(1, abs=0.4)


def test_blockwise_gaussian_imputes_and_samples_like_the_full_gaussian(rng, monkeypatch):
    signal = rng.normal(size=(150, 2)) @ rng.normal(size=(2, 104))
    missing_mask = rng.random(signal.shape) < 0.1
    X_missing = np.where(missing_mask, np.nan, signal + 0.3 * rng.normal(size=signal.shape))
    monkeypatch.setattr(defaults, "_GAUSSIAN_BLOCK_WIDTH_LIMITS", (70, 40))
    monkeypatch.setattr(defaults, "_MAX_BLOCK_WIDTH", 30)
    imputer = create_imputer().fit(X_missing)
    assert (imputer.transform(X_missing).to_numpy() - signal)[missing_mask].std() < 0.15
    table_model = imputer.model_.core_
    draws = table_model.blanket.draw_completions(
        table_model.blanket.X_train, np.arange(150, dtype=np.uint64)[:, None]
    )
    assert (table_model.unstandardize_rows(draws[:, 0]) - signal)[
        missing_mask
    ].std() == pytest.approx(0.32, abs=0.06)
