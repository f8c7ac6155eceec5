"""Scores of rounded values, and the totals and tails of Parzen conditionals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from skmbm import (
    BayesianNetwork,
    GibbsImputer,
    LatentClassModel,
    ParzenConditionalDensity,
    ParzenDensity,
)
from skmbm._runtime.parallel import Workers
from skmbm.distributions import GaussianMixtures, NumericDistribution
from skmbm.models.parzen import densities
from skmbm.table.rounding import estimate_rounding_step
from tests.masking import mask_cells

RNG = np.random.default_rng(0)
CONTINUOUS = RNG.normal(size=(120, 1)) + 0.5 * RNG.normal(size=(120, 3))
STEP = 2.5
ROUNDED = np.c_[CONTINUOUS[:, :2], STEP * np.round(CONTINUOUS[:, 2])]
COUNTS = np.c_[CONTINUOUS[:, :2], STEP * np.ceil(np.exp(CONTINUOUS[:, 2]))]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([0, 4, 10, np.nan, 10], 2),
        (np.float32([0.62, 0.64, 0.69, 0.98]), 0.01),
        ((np.array([3, 4, 9, 200]) - 1 / 3) * np.pi, np.pi),
        ([0.1 + 0.2, 0.3, 0.8], 0.5),
        (CONTINUOUS[:, 0], 0),
        ([7, 7], 0),
        ([np.nan], 0),
    ],
)
def test_rounding_step(cells, expected):
    assert estimate_rounding_step(np.array(cells, float)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("step", [1e-6, 0.05, 1.0, 50.0])
def test_rounded_density_matches_normal_tail_probabilities(step):
    weights, means, scales = np.array([[0.3, 0.7], [0.0, -2.0], [1.0, 0.1]])
    y = np.array([[0.0], [0.7], [9.0], [40.0], [200.0]])
    near, far = (stats.norm.logsf(y + end * step, means, scales) for end in (-0.5, 0.5))
    expected = np.logaddexp.reduce(near + np.log(-np.expm1(far - near) * weights / step), axis=1)
    for sign in 1, -1:
        mixtures = GaussianMixtures(weights[None], sign * means, scales)
        actual = NumericDistribution.from_mixtures(mixtures).logpdf_rounded(sign * y, step)
        assert_allclose(actual[:, 0], expected, atol=1e-5)


def score_last_column(model, rows):
    """Return the log density of the last column of `rows`, given the others."""
    if isinstance(model, GibbsImputer):
        table_model = model.model_.core_
        is_outside = table_model.find_out_of_range(rows, 2, table_model.get_scoring_ranges(2))
        return table_model.compute_log_densities(rows, Workers())[~is_outside, -1]
    if isinstance(model, ParzenConditionalDensity):
        return model.log_density(rows[:, :-1], rows[:, -1])
    return model.score_samples(rows) - model.score_samples(rows * [1, 1, np.nan])


@pytest.mark.parametrize("table", [ROUNDED, COUNTS], ids=["linear", "logarithmic"])
@pytest.mark.parametrize(
    "model",
    [
        GibbsImputer(bandwidth_scale=0.05),
        GibbsImputer(conditional="parzen", n_chains=2),
        GibbsImputer(conditional="parzen", n_chains=2, bandwidth_scale=0.05),
        ParzenConditionalDensity(bandwidth_scale=0.05),
        ParzenDensity(bandwidth_scale=0.3),
        BayesianNetwork(max_categories=0),
        LatentClassModel(2, categorical_features=[]),
    ],
    ids=repr,
)
def test_probabilities_of_all_rounded_values_sum_to_one(model, table):
    model.set_params(random_state=0)
    if isinstance(model, ParzenConditionalDensity):
        model.fit(table[:, :-1], table[:, -1])
    else:
        model.fit(table)
    values = STEP * np.arange(-20, 60)
    rows = np.column_stack(np.broadcast_arrays(0.3, 0.4, values))
    if isinstance(model, BayesianNetwork):
        rows[:, :2] = np.nan
    # A log scale has some mass below the interval of the smallest value.
    min_total = 0.9 if table is COUNTS else 0.995
    assert min_total < STEP * np.exp(score_last_column(model, rows)).sum() < 1.005


def test_parzen_scores_match_queries_with_missing_and_extrapolated_inputs():
    model = GibbsImputer(conditional="parzen", n_chains=4, random_state=0).fit(ROUNDED[:100])
    rows = mask_cells(ROUNDED[100:] * [3, 1, 1], 0.2)
    table_model = model.model_.core_
    scores = table_model.compute_log_densities(rows, Workers())
    for column, step in (1, 0), (2, STEP):
        distribution = table_model.predict_numeric(rows, column, table_model.unbounded_ranges)
        expected = distribution.logpdf_rounded(rows[:, column], step)
        assert_allclose(scores[:, column], expected, rtol=0.02)  # A query merges components.


def test_real_support_scores_point_densities():
    model = ParzenDensity(bandwidth=0.1, support="real").fit(ROUNDED[:, 2:])
    expected = stats.norm.pdf(0, ROUNDED[:, 2], 0.1 * ROUNDED[:, 2].std()).mean()
    assert model.score([[0]]) == pytest.approx(np.log(expected), abs=1e-5)


@pytest.mark.parametrize("offset", [0, 2], ids=["logarithmic", "zeros"])
def test_calibration_restores_the_total_of_a_skewed_target(offset, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 4))
    y = np.maximum(np.exp(0.5 * np.abs(X).sum(axis=1)) - 2 * offset, 0)

    def compute_total_ratio():
        model = ParzenConditionalDensity(trend=None).fit(X[:600], y[:600])
        return model.predict(X[600:]).mean() / y[600:].mean()

    calibrated_ratio = compute_total_ratio()
    monkeypatch.setattr(densities, "calibrate_total", lambda conditional, _: conditional)
    assert abs(calibrated_ratio - 1) < 0.6 * abs(compute_total_ratio() - 1)


def test_adaptive_tail_widens_predictions_far_from_the_training_rows():
    x = np.random.default_rng(0).uniform(-3, 3, size=(200, 1))
    y = np.cos(2 * x[:, 0]) + 0.1 * np.random.default_rng(1).normal(size=200)
    near_std, far_std = ParzenConditionalDensity().fit(x, y).predict_distribution([[0], [4]]).std()
    assert far_std > 1.5 * near_std


def test_score_of_a_value_on_a_limit_is_its_probability_in_queries():
    table = np.c_[CONTINUOUS[:, :2], np.maximum(CONTINUOUS[:, 2], 0).round(2)]
    model = GibbsImputer(random_state=0).fit(table[:90])
    rows = table[90:][table[90:, 2] == 0]
    expected = model.model_.query(rows, 2).cdf(0.005)
    assert_allclose(0.01 * np.exp(score_last_column(model, rows)), expected, rtol=1e-6)


def test_one_outlier_has_a_bounded_effect_on_the_score():
    model = GibbsImputer(random_state=0).fit(CONTINUOUS)
    row = np.array([[np.nan, np.nan, 300.0]])
    assert model.score_cells(row)[0, 2] < -1000
    assert model.score(row) == pytest.approx(np.log(1e-30 / CONTINUOUS[:, 2].std()), abs=0.01)
