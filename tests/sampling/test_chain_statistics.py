"""Chain statistics against their closed-form values."""

import numpy as np
import pytest
from exact_models import (
    LinearConditional,
    TabularConditional,
    build_gaussian_conditionals,
    build_sweep_matrix,
    compute_stationary_distribution,
)

from skmbm._runtime.parallel import Workers
from skmbm.diagnostics.mixing import measure_mixing, select_sparsest_rows
from skmbm.imputation import chain_statistics
from skmbm.models.blanket.chain_config import ChainConfig


def run_mixing_diagnostics(conditionals, n_chains=100, n_sweeps=200):
    initial_states = np.tile(np.arange(n_chains)[:, None] % 2.0, (1, 1, len(conditionals)))
    missing_mask = np.ones((1, len(conditionals)), bool)
    chain_config = ChainConfig(n_chains, n_sweeps, "fixed")
    return measure_mixing(conditionals, initial_states, missing_mask, chain_config, 0, Workers())


@pytest.mark.parametrize("a", [0.0, 0.6, 0.9])
def test_the_linear_pair_has_the_eigenvalue_a_squared(a):
    actual = run_mixing_diagnostics(
        [LinearConditional(0, [0, a], 1.0), LinearConditional(1, [a, 0], 1.0)]
    )
    assert actual.second_eigenvalue == pytest.approx(a**2, abs=0.04)
    assert actual.effective_size == pytest.approx(20_000 * (1 - a**2) / (1 + a**2), rel=0.2)
    assert actual.r_hat.max() < 1.07
    assert not actual.order_effect.any()


def test_a_discrete_chain_has_the_eigenvalue_of_its_matrix():
    joint = np.array([[8, 1, 0.5], [0.5, 2, 6]])
    conditionals = [TabularConditional(0, joint), TabularConditional(1, joint)]
    expected = np.sort(np.abs(np.linalg.eigvals(build_sweep_matrix(conditionals, (2, 3)))))[-2]
    assert run_mixing_diagnostics(conditionals).second_eigenvalue == pytest.approx(
        expected, abs=0.04
    )


def test_the_order_effect_of_an_inconsistent_pair_is_the_change_in_its_correlation():
    correlated_joint = np.array([[4.0, 1], [1, 4]])
    conditionals = [TabularConditional(0, correlated_joint), TabularConditional(1, np.ones((2, 2)))]
    forward, backward = (
        compute_stationary_distribution(build_sweep_matrix(c, (2, 2)))
        for c in (conditionals, conditionals[::-1])
    )
    expected = abs((forward - backward) @ [1, -1, -1, 1])
    assert run_mixing_diagnostics(conditionals).order_effect == pytest.approx(
        expected - 0.03, abs=0.03
    )


def test_consistent_conditionals_show_no_order_effect():
    actual = run_mixing_diagnostics(
        build_gaussian_conditionals(0.5 * np.eye(5) + 0.5), n_chains=8, n_sweeps=40
    )
    assert actual.order_effect.max() < 0.1


def test_r_hat_detects_separated_or_drifting_chains():
    noise = np.random.default_rng(0).normal(size=(3, 8, 100))
    offset_rows = noise + np.arange(3)[:, None, None]
    offset_chains = noise + np.arange(8)[:, None]
    assert chain_statistics.compute_split_r_hat(offset_rows) == pytest.approx(1, abs=0.02)
    assert chain_statistics.compute_split_r_hat(offset_chains) == pytest.approx(
        np.sqrt(1 + 5.6), rel=0.05
    )
    assert chain_statistics.compute_split_r_hat(noise + np.linspace(0, 5, 100)) > 1.3
    assert chain_statistics.compute_effective_sample_size(offset_chains) < 15


def test_constant_chains_count_as_mixed_only_if_they_are_equal():
    equal_constants = np.ones((1, 4, 20))
    distinct_constants = np.ones((1, 4, 20)) * np.arange(4)[:, None]
    assert (
        chain_statistics.compute_split_r_hat(equal_constants),
        chain_statistics.estimate_second_eigenvalue(equal_constants),
    ) == (1, 0)
    assert chain_statistics.compute_split_r_hat(distinct_constants) > 100
    assert chain_statistics.estimate_second_eigenvalue(distinct_constants) == 1


def test_selected_rows_cover_every_incomplete_column():
    missing_mask = np.array(5 * [[1, 0, 0, 0]] + 5 * [[1, 1, 0, 0]] + [[0, 0, 1, 0]], bool)
    assert select_sparsest_rows(missing_mask).tolist() == [5, 6, 7, 10]
