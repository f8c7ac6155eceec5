"""Multiple imputation: the samplers, their selection, and the imputed values."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, ndtr
from sklearn.linear_model import LinearRegression

from benchmarks import problems
from skmbm import GibbsImputer, MarkovBlanketModel, pool
from skmbm.imputation.features.basis import ChainState, FeatureBasis
from skmbm.imputation.grids import NumericGrid, ValueLimits
from skmbm.imputation.outcomes.detection import find_interaction_regressions
from skmbm.imputation.regression import fit_forward_selection
from tests.masking import mask_cells


def simulate_table(kind, n_rows=600, seed=0):
    """Return a table of x, z and y, and a copy in which x and y are missing given z."""
    rng = np.random.default_rng(seed)
    x, z, noise = rng.normal(size=(3, n_rows))
    x = np.exp(0.7 * x) if kind == "skewed" else x
    signal = {"product": x * z / 2 + x, "wavy": 8 * np.sin(4 * x) * np.sign(z)}.get(kind, x + z)
    table = np.c_[x, z, signal + noise]
    return table, np.where(
        rng.random(table.shape) < expit(z - 1.2)[:, None] * [1, 0, 1], np.nan, table
    )


def fit_pooled_regression(tables):
    estimates = []
    variances = []
    for x, z, y in np.swapaxes(tables, 1, 2):
        terms = np.c_[np.ones_like(x), x, z, x * z]
        slopes, squares, *_ = np.linalg.lstsq(terms, y, rcond=None)
        estimates.append(slopes)
        variances.append(np.linalg.inv(terms.T @ terms).diagonal() * squares / (len(x) - 4))
    return pool(estimates, variances)


def test_pooled_intervals_cover_an_interaction():
    scores = []
    for seed in range(30):
        X_missing = simulate_table("product", 300, seed)[1]
        imputer = GibbsImputer(conditional="mixture", rules=None, random_state=seed).fit(X_missing)
        pooled = fit_pooled_regression(imputer.sample_imputations(X_missing, 8))
        scores.append((pooled.estimate - [0, 1, 0, 0.5]) / pooled.std_error)
    assert np.abs(np.mean(scores, axis=0)).max() < 3.5 / np.sqrt(30)
    assert np.std(scores) == pytest.approx(1, abs=3.5 / np.sqrt(2 * 120))


@pytest.mark.parametrize("conditional", ["auto", "linear", {2: "linear"}, {2: LinearRegression()}])
@pytest.mark.parametrize("n_training_rows", [60, 400])
def test_imputations_include_parameter_uncertainty(conditional, n_training_rows):
    table = simulate_table("linear", 1040)[0]
    table[40:, 2] = np.nan
    imputer = GibbsImputer(conditional=conditional, random_state=0).fit(table[:n_training_rows])
    means = [drawn[40:, 2].mean() for drawn in imputer.sample_imputations(table, 30)]
    # Noise alone would give 1 / sqrt(1000); the 40 observed rows give about 1 / sqrt(40).
    assert 0.6 < np.std(means) * np.sqrt(40) < 1.6


@pytest.fixture(scope="module")
def survey():
    rng = np.random.default_rng(0)
    level = rng.normal(size=500)
    frame = pd.DataFrame(
        {
            "level": level,
            "visits": pd.array(rng.poisson(np.exp(level / 2)), dtype="Int64"),
            "spent": np.maximum(level + rng.normal(size=500), 0) * 17.3,
            "region": pd.Categorical(np.where(level + rng.normal(size=500) > 0, "north", "south")),
        }
    )
    return mask_cells(frame, 0.25, rng)


@pytest.mark.parametrize("conditional", ["auto", "parzen"])
def test_draws_are_in_the_support_of_the_column(survey, conditional):
    imputer = GibbsImputer(conditional=conditional, max_value={"level": 1.0}, random_state=0)
    tables = imputer.fit(survey).sample_imputations(survey, 6)
    for drawn in tables:
        assert (drawn.dtypes == survey.dtypes).all()
        pd.testing.assert_frame_equal(drawn.mask(survey.isna()), survey)
        assert drawn.notna().all().all()
        assert drawn.level[survey.level.isna()].max() <= 1
        assert drawn.visits.min() == drawn.spent.min() == 0
    expected = ndtr(-survey.level[survey.spent.isna()].fillna(0)).mean()
    zeros = [drawn.spent[survey.spent.isna()] == 0 for drawn in tables]
    assert np.mean(zeros) == pytest.approx(expected, abs=0.1)


def test_sampled_rows_match_the_training_distribution(survey):
    sampled = MarkovBlanketModel(random_state=0).fit(pl.from_pandas(survey)).sample(3000)
    assert sampled.schema == pl.from_pandas(survey).schema
    assert (sampled["spent"] == 0).mean() == pytest.approx(
        (survey.spent.dropna() == 0).mean(), abs=0.06
    )
    expected = survey.level.corr(survey.spent)
    assert np.corrcoef(sampled["level"], sampled["spent"])[0, 1] == pytest.approx(expected, abs=0.1)


def test_a_shift_moves_only_that_columns_draws(survey):
    imputer = GibbsImputer(random_state=0).fit(survey)
    (unshifted,), (shifted,) = (
        imputer.sample_imputations(survey, 1, shift=s) for s in (None, {"level": 2, "visits": 0.5})
    )
    assert_allclose(shifted.level - unshifted.level, 2 * survey.level.isna())
    assert (shifted.visits - unshifted.visits)[survey.visits.isna()].mean() == pytest.approx(
        0.5, abs=0.16
    )
    pd.testing.assert_series_equal(shifted.spent, unshifted.spent)
    with pytest.raises(ValueError, match="'region': it holds labels"):
        imputer.sample_imputations(survey, shift={"region": 1})


def test_seeds_jobs_and_identical_rows():
    X_missing = simulate_table("linear", 100)[1]
    imputer = GibbsImputer(random_state=0).fit(X_missing)
    rows = np.tile([0.0, 0.0, np.nan], (50, 1))
    drawn = imputer.sample_imputations(rows, 12, random_state=1)
    assert np.unique(drawn, axis=0).shape == np.unique(drawn, axis=1).shape == (12, 50, 3)
    assert_array_equal(imputer.set_params(n_jobs=2).sample_imputations(rows, 12, 1), drawn)
    assert not np.array_equal(imputer.sample_imputations(rows, 12, 2), drawn)


@pytest.mark.parametrize("conditional", ["auto", "linear", "mixture", LinearRegression()])
def test_an_excluded_input_has_no_effect(conditional):
    table = simulate_table("linear", 200)[0]
    imputer = GibbsImputer(conditional=conditional, blankets={2: [0]}, random_state=0).fit(table)
    rows = table[:20] * [1, 1, np.nan]
    other_rows = table[:20] * [1, -3, np.nan]
    first, second = (imputer.sample_imputations(r, 1)[0][:, 2] for r in (rows, other_rows))
    assert_array_equal(first, second)
    other_rows[:5, 1] = np.nan
    assert_array_equal(imputer.transform(rows)[:, 2], imputer.transform(other_rows)[:, 2])
    assert np.polyfit(rows[:, 0], imputer.transform(rows)[:, 2], 1)[0] == pytest.approx(1, abs=0.4)


def test_imputations_of_the_geyser_keep_both_modes(data_directory):
    geyser = pd.read_csv(data_directory / "geyser.csv")[["waiting", "duration"]]
    rows = geyser[geyser.waiting > 75].assign(duration=np.nan)
    drawn = pd.concat(GibbsImputer(random_state=0).fit(geyser).sample_imputations(rows)).duration
    assert min((drawn < 2.5).mean(), (drawn > 3.5).mean()) > 0.3
    assert drawn.between(2.7, 3.3).mean() < 0.08


def make_checkerboard(n_rows=900):
    """Return a table whose y is a checkerboard in x and z, which a tilt cannot represent."""
    rng = np.random.default_rng(0)
    x, z = rng.uniform(0, 4, (2, n_rows))
    return np.c_[x, z, 4 * ((x // 1 + z // 1) % 2) + 0.3 * rng.normal(size=n_rows)], rng


def test_draws_follow_a_pattern_that_requires_neighbour_residuals():
    table, rng = make_checkerboard()
    X_missing = mask_cells(table, 0.25, rng, columns=[2])
    missing_mask = np.isnan(X_missing[:, 2])
    drawn = np.array(GibbsImputer(random_state=0).fit(X_missing).sample_imputations(X_missing, 10))
    errors = drawn[:, missing_mask, 2] - table[missing_mask, 2]
    assert np.mean(np.abs(errors) < 2) > 0.75  # Random guessing gives 0.5.
    between_draw_distance = np.abs(np.diff(drawn[:, missing_mask, 2], axis=0)).mean()
    # Calibration.
    assert np.abs(errors).mean() / between_draw_distance == pytest.approx(1, abs=0.25)


def test_jointly_missing_columns_keep_their_nonlinear_relation():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 1200))
    table = np.c_[x, z, np.abs(x) + 0.2 * rng.standard_t(4, 1200)]
    X_missing = np.where((np.arange(1200) < 400)[:, None] & [True, False, True], np.nan, table)
    x, _, y = (
        GibbsImputer(random_state=0).fit(X_missing).sample_imputations(X_missing, 1)[0][:400].T
    )
    assert np.corrcoef(np.abs(x), y)[0, 1] > 0.7  # It is 0.9 in the table.


@pytest.mark.parametrize(("curve", "is_product"), [(np.log, False), (np.square, True)])
def test_a_logarithm_is_not_detected_as_a_square(curve, is_product):
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 0.5, 600)
    table = np.c_[x, curve(x) + 0.5 * rng.normal(size=600)]
    weights = np.ones(600)
    grids = {j: NumericGrid.from_values(table[:, j], weights, ValueLimits()) for j in range(2)}
    state = ChainState.from_matrix(FeatureBasis.from_grids(grids, {}), table)
    usable_mask = np.ones(len(state.features), bool)
    regressions = find_interaction_regressions(state, np.ones((2, 600), bool), weights, usable_mask)
    assert any(1 in regression.model.response_columns for regression in regressions) == is_product


@pytest.mark.parametrize("seed", [6, 12, 29])
def test_no_tilt_dominates_the_response_likelihood_in_the_far_tail(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(np.exp(0.35 * rng.normal(size=(400, 2))), columns=["x", "z"])
    frame["square"] = frame.x**2
    frame["y"] = frame.x + frame.z + frame.square + rng.normal(0, 0.7, 400)
    observed_max = frame.x.max()
    frame.loc[rng.random(400) < 0.3, ["x", "square"]] = np.nan
    imputer = GibbsImputer(derived={"square": lambda cells: cells["x"] ** 2}, random_state=seed)
    assert (
        max(t.x.max() for t in imputer.fit(frame).sample_imputations(frame, 3)) < 1.3 * observed_max
    )


def test_an_atom_that_reweighting_makes_rare(data_directory):
    ionosphere = problems.read_table(data_directory, "ionosphere")
    table = problems.SCENARIOS["dependent"](ionosphere).X_missing
    (drawn,) = GibbsImputer(random_state=0).fit(table).sample_imputations(table, 1, 0)
    assert_allclose(drawn.std(), table.std(), rtol=0.35)


@pytest.mark.parametrize("conditional", ["auto", "linear"])
def test_a_category_without_observed_responses_gives_bounded_draws(conditional):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"site": np.repeat(list("abc"), [100, 100, 10]), "x": rng.normal(size=210)}
    )
    table["y"] = (table.x + rng.normal(size=210)).mask(table.site == "c")
    imputer = GibbsImputer(conditional=conditional, random_state=0).fit(table)
    means = [drawn.y[200:].mean() for drawn in imputer.sample_imputations(table, 30)]
    assert 0.4 < np.std(means) < 4  # The site's mean is unidentified; y has a std of 1.4.


def test_forward_selection_takes_no_input_twice_in_single_precision():
    rng = np.random.default_rng(0)
    for _ in range(50):
        indicators = (rng.integers(3, size=30) == np.arange(3)[:, None]).astype(np.float32)
        target = np.float32([0, 1, 5]) @ indicators
        selected, _, _, errors = fit_forward_selection(indicators, target, np.ones(30))
        assert len(selected) == 2
        assert_allclose(errors, 0, atol=1e-9)


def test_new_rows_stay_near_the_training_range_unless_a_given_cell_leaves_it(data_directory):
    housing = pd.read_csv(data_directory / "california_housing.csv.gz").iloc[::260, :4]
    model = MarkovBlanketModel(random_state=0).fit(housing)
    sampled = model.sample(3000)
    span = housing.max() - housing.min()
    assert ((sampled >= housing.min() - span / 2) & (sampled <= housing.max() + span / 2)).all(
        axis=None
    )
    collinear_table = np.linspace(0, 1, 100)[:, None] * [1, 2] + np.random.default_rng(0).normal(
        0, 0.01, (100, 2)
    )
    extrapolated = (
        MarkovBlanketModel(random_state=0).fit(collinear_table).sample(20, given={0: 5.0})
    )
    assert extrapolated[:, 1].mean() == pytest.approx(10, abs=0.3)


def test_a_small_atom_does_not_widen_the_draws_of_a_predictable_column():
    rng = np.random.default_rng(3)
    inputs = rng.lognormal(size=(1000, 2))
    y = inputs @ [1, 0.5] + 0.3 * rng.normal(size=1000)
    y = np.maximum(y, np.quantile(y, 0.03))
    missing_mask = rng.random(1000) < 0.1 + 0.4 * (inputs[:, 0] > np.quantile(inputs[:, 0], 0.7))
    X = np.c_[inputs, np.where(missing_mask, np.nan, y)]
    draws = np.array(GibbsImputer(random_state=0).fit(X).sample_imputations(X, 3))
    error = np.sqrt(np.mean((draws[:, missing_mask, 2] - y[missing_mask]) ** 2))
    assert error == pytest.approx(0.3 * np.sqrt(2), rel=0.15)
