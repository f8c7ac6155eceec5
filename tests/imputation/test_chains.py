"""End-to-end tests of the sampler, on tables with known distributions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from skmbm import GibbsImputer
from skmbm.imputation import api
from skmbm.imputation.features import neighbour_residuals
from skmbm.imputation.problem_setup import build_problem, prepend_training_rows
from skmbm.imputation.sampler import ChainResult
from tests.masking import mask_cells


def fit_imputer(table, **options):
    # The sampler uses no expert of the blend, so the faster family suffices.
    return GibbsImputer(conditional="mixture", random_state=0, **options).fit(table)


def draw_imputations(table, n_imputations=10, **options):
    return fit_imputer(table, **options).sample_imputations(table, n_imputations)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_bound_truncates(rng):
    table = rng.normal(size=(1500, 2))
    table[:500, 1] = np.nan
    drawn = np.array(draw_imputations(table, min_value={1: 0.5}))[:, :500, 1]
    assert drawn.min() > 0.5
    assert drawn.mean() == pytest.approx(stats.truncnorm.mean(0.5, np.inf), abs=0.07)
    tail_draws = np.array(draw_imputations(np.exp(table), 2, min_value={1: 1000}))[:, :500, 1]
    assert (tail_draws > 1000).all()


def test_a_skewed_column_keeps_its_total_and_its_sign(rng):
    level = rng.normal(size=3000)
    costs = np.exp(level + rng.normal(size=3000))
    table = np.c_[np.r_[level, level], np.r_[costs, np.full(3000, np.nan)]]
    drawn = np.array(draw_imputations(table, 20))[:, 3000:, 1]
    assert drawn.min() > 0
    assert drawn.mean() / costs.mean() == pytest.approx(1, abs=0.05)


def test_a_factor_of_a_square_is_drawn_from_both_roots(rng):
    x, noise = rng.normal(size=(2, 1000))
    table = np.c_[np.where(np.arange(1000) < 400, np.nan, x), x**2 + 0.5 * noise]
    drawn = np.array(draw_imputations(table))[:, :400, 0][:, table[:400, 1] > 3]
    assert (np.abs(drawn) > 1).mean() > 0.98
    assert (drawn > 0).mean() == pytest.approx(0.5, abs=0.15)


def test_nearly_collinear_columns_that_are_mostly_missing(rng):
    level, z, *noise = rng.normal(size=(4, 2000))
    X_true = np.c_[level + z + 0.05 * noise[0], level + z + 0.05 * noise[1], z]
    tables = draw_imputations(mask_cells(X_true, 0.6, rng, columns=[0, 1]))
    assert np.mean([np.std(t[:, 0] - t[:, 1]) for t in tables]) == pytest.approx(0.071, abs=0.01)
    assert np.mean([np.polyfit(z, t[:, 0], 1)[0] for t in tables]) == pytest.approx(1, abs=0.09)


def test_rare_categories_and_category_pairs_that_never_occur(rng):
    shop = rng.integers(300, size=3000)
    effects = rng.normal(0, 10, 300)
    sex = rng.choice(["f", "m"], 3000)
    table = pd.DataFrame(
        {"shop": pd.Categorical(shop), "sales": effects[shop] + rng.normal(size=3000)}
    )
    table = table.assign(sex=sex, pregnant=np.where((sex == "f") & (shop % 2 == 0), "yes", "no"))
    X_missing = table.copy()
    X_missing.loc[:299, "sales"] = np.nan
    X_missing.loc[300:599, "shop"] = np.nan
    X_missing.loc[600:899, "pregnant"] = np.nan
    for drawn in draw_imputations(X_missing, 2, rules=None):
        assert (drawn.sales - table.sales)[:300].abs().median() < 1.5
        assert np.median(np.abs(effects[drawn.shop.astype(int)] - effects[shop])[300:600]) < 1.5
        assert (drawn.pregnant[sex == "m"] == "yes").sum() <= 1


def test_correlation_of_columns_never_observed_together_varies_between_imputations(rng):
    table = pd.DataFrame(rng.normal(size=(600, 3)), columns=["z", "first", "second"])
    table.loc[:299, "first"] = table.loc[300:, "second"] = np.nan
    with pytest.warns(UserWarning, match="'first' and 'second'"):
        tables = draw_imputations(table, 20)
    assert np.std([t["first"].corr(t.second) for t in tables]) > 0.35


def test_random_streams_differ_between_tables_and_are_invariant_to_units(rng):
    arms = rng.normal(size=(2, 200, 2))
    arms[:, :100, 1] = np.nan
    first, second, rescaled = (
        draw_imputations(t, 1)[0][:100, 1] for t in (*arms, arms[0] * 1000 + 5)
    )
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.35
    assert_allclose(rescaled, first * 1000 + 5, atol=0.1)


def test_an_outlier_affects_no_draw_and_an_empty_column_stays_empty(rng):
    table = rng.normal(size=(400, 1)) + 0.3 * rng.normal(size=(400, 3))
    table[:100, 1] = np.nan
    table[:, 2] = np.nan
    table[200, 1] = 1e7
    with pytest.warns(UserWarning, match="outlier"):
        (drawn,) = draw_imputations(table, 1)
    assert drawn[200, 1] == 1e7
    assert np.std(drawn[:100, 1] - table[:100, 0]) < 0.6
    assert np.isnan(drawn[:, 2]).all()


def test_neighbour_residuals_cover_the_rows_outside_their_test_sample(rng, monkeypatch):
    x, noise, unrelated = rng.normal(size=(3, 600))
    table = mask_cells(np.c_[x, np.sin(4 * x) + 0.1 * noise, unrelated], seed=rng)
    model = GibbsImputer(random_state=0).fit(table).model_
    problem = build_problem(
        model.core_, model.schema_.columns, model.rulebook_, table, model.core_.ranges.limits
    )
    expected = neighbour_residuals.fit_neighbour_residuals(problem, [1, 2])
    monkeypatch.setattr(neighbour_residuals, "_MAX_TEST_ROW_COUNT", 400)
    actual = neighbour_residuals.fit_neighbour_residuals(problem, [1, 2])
    assert list(actual) == list(expected) == [1]
    assert_allclose(actual[1].scores, expected[1].scores, rtol=0.1, atol=1e-6)


def test_all_rows_of_a_large_training_table_have_unit_weight(rng):
    table = rng.normal(size=(60_000, 2))
    table_model = GibbsImputer(conditional="linear", random_state=0).fit(table).model_.core_
    assert len(table_model.rows) < len(table)
    assert_array_equal(
        prepend_training_rows(table_model, table_model.rows, table)[1], np.ones(len(table))
    )
    assert not prepend_training_rows(table_model, table_model.rows, table + 1)[1][
        len(table_model.rows) :
    ].any()


def test_shifts_by_row_of_log_odds_and_inside_the_chain(rng):
    level = rng.normal(size=(2000, 1)) + 0.7 * rng.normal(size=(2000, 2))
    table = pd.DataFrame(level, columns=["early", "late"]).assign(
        cured=rng.choice(["no", "yes"], 2000)
    )
    table.loc[:999] = np.nan
    imputer = fit_imputer(table)
    arm = np.arange(2000) % 2
    (unshifted,) = imputer.sample_imputations(table, 1)
    shift = {"early": 2 * arm, "cured": {"yes": 1.5 * arm}}
    (shifted,), (shifted_inside,) = (
        imputer.sample_imputations(table, 1, shift=shift, shift_inside=shift_inside)
        for shift_inside in (False, True)
    )
    pd.testing.assert_frame_equal(shifted[::2], unshifted[::2])
    assert_allclose((shifted.early - unshifted.early)[1:1000:2], 2)
    assert (shifted.cured[1:1000:2] == "yes").mean() == pytest.approx(special.expit(1.5), abs=0.08)
    assert_array_equal(shifted.late, unshifted.late)
    assert shifted_inside.late[1:1000:2].mean() > 1
    for invalid_shift, message in (
        ({"early": [1, 2]}, "2,000 rows"),
        ({"cured": {"maybe": 1}}, "'maybe'"),
    ):
        with pytest.raises(ValueError, match=message):
            imputer.sample_imputations(table, shift=invalid_shift)


def test_convergence_warning_names_the_unconverged_column(rng):
    table = pd.DataFrame(rng.normal(size=(200, 2)), columns=["stuck", "free"])
    table.loc[:49] = np.nan
    imputer = fit_imputer(table)
    model = imputer.model_
    problem = build_problem(
        model.core_, model.schema_.columns, model.rulebook_, table.to_numpy(), imputer.bounds_
    )
    traces = 0.1 * rng.normal(size=(10, 5, 2)) + rng.normal(size=(10, 1, 1)) * [1, 0]
    with pytest.warns(UserWarning, match="did not converge for 'stuck':"):
        api._warn_if_not_converged(problem, [ChainResult(np.empty(0), trace) for trace in traces])


def test_diagnose_compares_observed_cells_with_their_redraws(rng):
    table = rng.normal(size=(1500, 1)) + rng.normal(size=(1500, 2))
    table[:300, 1] = np.nan
    model = fit_imputer(table).model_
    checks = model.diagnose(table, n_sweeps=12).imputations
    assert checks.traces[1].shape == (8, 12)
    assert np.isnan(checks.r_hat[0])  # This column is complete.
    assert checks.r_hat[1] < 1.2
    header, *lines = str(checks).splitlines()
    assert header.split() == ["column", "r_hat", "second_eigenvalue", "shift", "surprise"]
    assert len(lines) == 2
    assert_allclose(checks.surprise, 1, atol=0.2)
    assert_allclose(checks.shift, 0, atol=0.3)
    assert model.diagnose(table * [1, -1], n_sweeps=8).imputations.surprise.min() > 1.15
