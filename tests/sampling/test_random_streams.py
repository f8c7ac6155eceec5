"""The counter-based random numbers against known distributions."""

import numpy as np
from numpy.testing import assert_array_equal
from scipy import stats

from skmbm._runtime import random as _random
from skmbm.distributions import GaussianMixtures, NumericDistribution

N_SAMPLES = 20_000
SEEDS = _random.generate_seeds(N_SAMPLES, 0)


def test_streams_are_uniform_and_uncorrelated():
    grid = np.c_[np.arange(N_SAMPLES) // 200, np.arange(N_SAMPLES) % 200] / 50
    streams = [
        _random.draw_uniforms(SEEDS),
        _random.draw_uniforms(SEEDS, 1),
        _random.draw_uniforms(np.roll(SEEDS, 1)),
        _random.draw_uniforms(_random.derive_seeds(SEEDS, 0)),
        _random.draw_uniforms(_random.generate_seeds(N_SAMPLES, 1)),
        _random.draw_uniforms(_random.hash_row_seeds(grid, 0)),
        [_random.draw_uniform(seed, 0) for seed in SEEDS],
        stats.norm.cdf([_random.draw_normal(seed, 1) for seed in SEEDS]),
    ]
    assert min(stats.kstest(stream, "uniform").pvalue for stream in streams) > 1e-4
    assert np.abs(np.corrcoef(streams) - np.eye(len(streams))).max() < 4 / np.sqrt(N_SAMPLES)


def test_a_row_seed_depends_on_its_values_their_indices_and_the_seed():
    rows = np.array([[1, 2], [2, 1], [1, np.nan], [np.nan, 1], [1, 0], [1, 2 + 1e-12]])
    seeds = _random.hash_row_seeds(rows, 0)
    assert len(set(seeds)) == 5
    assert seeds[0] == seeds[-1] != _random.hash_row_seeds(rows, 1)[0]
    assert_array_equal(_random.hash_row_seeds(rows[::-1], 0), seeds[::-1])


def test_labels_are_drawn_by_their_weights():
    weights = np.array([0, 2, 0, 1, 5, 0], np.float32)
    scalar_draws = [
        _random.select_weighted_index(weights, fraction)
        for fraction in _random.draw_uniforms(SEEDS, 3)
    ]
    for labels in scalar_draws, _random.draw_labels(np.tile(weights, (N_SAMPLES, 1)), SEEDS):
        counts = np.bincount(labels, minlength=6)
        assert not counts[weights == 0].any()
        assert (
            stats.chisquare(counts[weights > 0], N_SAMPLES * weights[weights > 0] / 8).pvalue
            > 0.001
        )


def test_numbers_are_drawn_from_their_mixture():
    mixtures = GaussianMixtures(
        np.tile([0.3, 0.7], (N_SAMPLES, 1)), np.array([-2, 1]), np.array([0.5, 2])
    )
    cdf_values = NumericDistribution.from_mixtures(mixtures).cdf(
        _random.draw_from_mixtures(mixtures, SEEDS)
    )
    assert stats.kstest(cdf_values, "uniform").pvalue > 0.001
