"""The family score and its fast estimate by `InputScreen`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skmbm.models.parzen.family_score import FamilyScorer
from skmbm.models.parzen.screen import InputScreen

ROW_INDICES = np.arange(800)


def make_scorer(table, n_labels=(0, 0, 0, 3)):
    return FamilyScorer(table, np.array(n_labels), ROW_INDICES * 1.0, np.ones(800), seed=0)


def make_table():
    rng = np.random.default_rng(0)
    a, noise, other = rng.normal(size=(3, 800))
    return np.c_[a, 0.8 * a + 0.6 * noise, other, rng.integers(3, size=800)]


@pytest.mark.parametrize("trend", [False, True])
def test_score_gain_is_mutual_information_under_monotone_transforms(trend):
    def compute_gain(rows, inputs):
        fit = make_scorer(rows).fit
        return (
            fit(1, inputs, ROW_INDICES, 800, trend=trend).score - fit(1, (), ROW_INDICES, 800).score
        )

    assert compute_gain(make_table(), (0,)) == pytest.approx(-np.log(0.6), abs=0.06)
    assert abs(compute_gain(make_table(), (2, 3))) < 0.01
    transformed = np.c_[np.exp(3 * make_table()[:, :3]), make_table()[:, 3]]
    assert compute_gain(transformed, (0,)) == compute_gain(make_table(), (0,))


@pytest.mark.parametrize("mean_only", [False, True])
@pytest.mark.parametrize(("column_index", "inputs"), [(1, []), (1, [0, 3]), (3, [2])])
def test_toggled_information_matches_direct_computation(column_index, inputs, mean_only):
    screen = InputScreen(make_scorer(make_table()))
    toggled = screen.estimate_information(column_index, inputs, mean_only)
    for other in {0, 1, 2, 3} - {column_index}:
        expected = screen.estimate_information(
            column_index, sorted({*inputs} ^ {other}), mean_only
        )[column_index]
        assert_allclose(toggled[other], expected, atol=1e-9)


def test_screen_detects_heteroscedasticity_and_corrects_for_null_bias():
    rows = make_table()
    assert InputScreen(make_scorer(rows)).estimate_information(1, [], True)[0] == pytest.approx(
        0.51, abs=0.05
    )
    rows[:, 1] = np.random.default_rng(1).normal(size=800) * rows[:, 0] ** 2
    information = InputScreen(make_scorer(rows)).estimate_information(1, [])
    assert information[0] > 0.2
    assert np.abs(information[2:]).max() < 0.01
