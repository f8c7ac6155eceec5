import numpy as np
import pytest
from scipy import stats

from skmbm.table.profile import ColumnProfile


def test_weighted_moments_equal_those_of_repeated_cells():
    rng = np.random.default_rng(0)
    cells = np.r_[rng.lognormal(size=200), np.nan]
    weights = rng.integers(1, 4, len(cells))
    repeated = np.repeat(cells, weights)[: -weights[-1]]
    profile = ColumnProfile.from_cells(cells, weights)
    expected = repeated.mean(), repeated.std(), stats.skew(repeated)
    assert (profile.mean, profile.std, profile.skewness) == pytest.approx(expected)
    assert profile.is_skewed
    assert profile.log_scale_gain > 0.3


def test_an_atom_is_a_point_mass_that_dominates_the_other_values():
    rng = np.random.default_rng(0)
    zero_inflated = ColumnProfile.from_cells(np.maximum(rng.normal(size=300), 0))
    assert zero_inflated.atom == 0
    assert zero_inflated.is_point_mass.sum() == 1
    ratings = ColumnProfile.from_cells(rng.integers(5, size=300).astype(float))
    assert np.isnan(ratings.atom)
    assert ratings.is_point_mass.all()


@pytest.mark.parametrize("decimals", [-1, 0, 2])
def test_rounding_error_is_half_the_recorded_step(decimals):
    cells = np.random.default_rng(0).normal(500, 100, 100).round(decimals)
    assert ColumnProfile.from_cells(cells).rounding_error == pytest.approx(10.0**-decimals / 2)


def test_an_empty_column_has_neutral_statistics():
    profile = ColumnProfile.from_cells(np.full(3, np.nan))
    assert (profile.skewness, profile.rounding_error) == (0, 0)
    assert np.isnan([profile.atom, *profile.bounds]).all()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.arange(30) * 0.25, (0.25, 2)),
        (np.arange(30) * 500.0, (500, 0)),
        (np.array([1.25, 1200.0]), (0.01, 2)),
        (np.sqrt(np.arange(30.0)), (0, 0)),
    ],
)
def test_resolution_divides_every_value(values, expected):
    assert ColumnProfile.from_cells(values).resolution == expected


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [([1.25, 30.5], 0.005), ([1200, 3500], 50), (np.float32([0.1, 2.7]), 0.05), ([np.pi], 0)],
)
def test_rounding_error_of_few_values(values, expected_error):
    profile = ColumnProfile.from_cells(np.array(values, float))
    assert profile.rounding_error == pytest.approx(expected_error)
