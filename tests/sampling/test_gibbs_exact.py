"""Gibbs chains against exact distributions, for consistent and inconsistent models."""

import itertools

import numpy as np
import pandas as pd
import pytest
from exact_models import (
    TabularConditional,
    build_gaussian_conditionals,
    build_sweep_matrix,
    build_transition_matrix,
    compute_stationary_distribution,
    count_states,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skmbm import MarkovBlanketModel
from skmbm._runtime.random import derive_seeds, generate_seeds
from skmbm.models.blanket.chain_config import ChainConfig
from skmbm.models.blanket.gibbs import UPDATE_ORDERS, iter_updates, run_sweep

N_CHAINS = 4000
SHAPE = 2, 3, 2
COVARIANCE = np.array([[1, 0.7, 0.5], [0.7, 1, 0.3], [0.5, 0.3, 1]])


def draw_joint_table(seed):
    return np.random.default_rng(seed).dirichlet(np.full(12, 2.0)).reshape(SHAPE)


def run_chains(conditionals, initial_state, missing_mask, order, n_sweeps=20):
    """Return the last states of `N_CHAINS` chains started at `initial_state`."""
    initial_states = np.tile(np.array(initial_state, float), (1, N_CHAINS, 1))
    chain_config = ChainConfig(N_CHAINS, n_sweeps, order)
    return chain_config.run_chains(
        conditionals, initial_states, np.array([missing_mask]), generate_seeds(N_CHAINS, 0)[None]
    )[0, :, -1]


def matches_distribution(states, probabilities):
    return stats.chisquare(count_states(states, SHAPE), len(states) * probabilities).pvalue > 0.001


@pytest.mark.parametrize("order", UPDATE_ORDERS)
def test_a_gaussian_is_recovered_from_a_distant_initial_state(order):
    states = run_chains(
        build_gaussian_conditionals(COVARIANCE), [50, -50, 2], [True, True, False], order
    )
    slopes = COVARIANCE[:2, 2]
    cholesky = np.linalg.cholesky(COVARIANCE[:2, :2] - np.outer(slopes, slopes))
    whitened = np.linalg.solve(cholesky, (states[:, :2] - 2 * slopes).T)
    assert_array_equal(states[:, 2], 2)
    assert min(stats.kstest(axis, "norm").pvalue for axis in whitened) > 0.001
    assert abs(np.corrcoef(whitened)[0, 1]) < 3.5 / np.sqrt(N_CHAINS)


@pytest.mark.parametrize("order", UPDATE_ORDERS)
def test_a_discrete_table_is_recovered_from_its_least_likely_state(order):
    joint = draw_joint_table(0)
    conditionals = [TabularConditional(j, joint) for j in range(3)]
    initial_state = np.unravel_index(joint.argmin(), SHAPE)
    assert_allclose(
        compute_stationary_distribution(build_sweep_matrix(conditionals, SHAPE)), joint.ravel()
    )
    assert matches_distribution(
        run_chains(conditionals, initial_state, [True] * 3, order), joint.ravel()
    )


def test_inconsistent_conditionals_have_one_stationary_distribution_per_update():
    """Eq. 4 of Hofmann (2000)."""
    conditionals = [TabularConditional(j, draw_joint_table(j)) for j in range(3)]
    states = run_chains(conditionals, [0] * 3, [True] * 3, "fixed")
    expected = []
    distribution = compute_stationary_distribution(build_sweep_matrix(conditionals, SHAPE))
    for conditional, _ in iter_updates(
        conditionals, states, np.ones((N_CHAINS, 3), bool), generate_seeds(N_CHAINS, 1)
    ):
        distribution = distribution @ build_transition_matrix(conditional, SHAPE)
        expected.append(distribution)
        assert matches_distribution(states, distribution)
    assert not matches_distribution(states, expected[0])


def test_a_random_order_averages_the_sweeps_of_all_orders():
    conditionals = [TabularConditional(j, draw_joint_table(j)) for j in range(3)]
    matrices = [build_sweep_matrix(order, SHAPE) for order in itertools.permutations(conditionals)]
    states = run_chains(conditionals, [0] * 3, [True] * 3, "random")
    assert matches_distribution(states, compute_stationary_distribution(np.mean(matrices, axis=0)))
    assert not matches_distribution(states, compute_stationary_distribution(matrices[0]))


def test_a_slow_chain_magnifies_errors_in_its_conditionals():
    """Eq. 5: the stationary error is proportional to the sweep's error / (1 - lambda_2)."""
    constants = []
    for coupling in 3, 30, 300:
        joint = np.array([[coupling, 1.0], [1, coupling]])
        true_matrix = build_sweep_matrix(
            [TabularConditional(0, joint), TabularConditional(1, joint)], (2, 2)
        )
        model = build_sweep_matrix(
            [TabularConditional(0, joint * [[1.01], [1]]), TabularConditional(1, joint)], (2, 2)
        )
        second_eigenvalue = np.sort(np.abs(np.linalg.eigvals(true_matrix)))[-2]
        stationary_error = np.linalg.norm(
            compute_stationary_distribution(model) - compute_stationary_distribution(true_matrix)
        )
        constants.append(
            stationary_error * (1 - second_eigenvalue) / np.linalg.norm(model - true_matrix, 2)
        )
    assert 0.3 < min(constants) <= max(constants) < 1


@pytest.mark.parametrize("order", UPDATE_ORDERS)
def test_a_chain_does_not_depend_on_its_batch(order):
    conditionals = build_gaussian_conditionals(COVARIANCE)
    seeds = generate_seeds(30, 0)
    missing_mask = np.random.default_rng(0).random((30, 3)) < 0.6
    batch_states = np.ones((30, 3))
    run_sweep(conditionals, batch_states, missing_mask, seeds, order)
    assert_array_equal(batch_states != 1, missing_mask)
    for i in range(30):
        run_sweep(
            conditionals, single_state := np.ones((1, 3)), missing_mask[[i]], seeds[[i]], order
        )
        assert_allclose(single_state[0], batch_states[i], rtol=1e-12)


def test_fitted_parzen_chains_converge_to_the_gaussian_conditional():
    table = np.random.default_rng(0).multivariate_normal(np.zeros(3), COVARIANCE, 800)
    model = MarkovBlanketModel(conditional="parzen", n_chains=256, random_state=0).fit(table)
    row = np.array([[np.nan, np.nan, 1.0]])
    prediction = model.query(row, 0)
    blanket = model.core_.blanket
    assert prediction.mean()[0] == pytest.approx(0.5, abs=0.2)  # Kernels shrink towards the mean.
    assert prediction.std()[0] == pytest.approx(np.sqrt(0.75), abs=0.12)
    initial_state = np.r_[9, -9, model.core_.standardize_rows(row)[0, 2]]
    seeds = derive_seeds(generate_seeds(1, 0)[:, None], np.arange(500))
    states = ChainConfig(500, 12, "fixed").run_chains(
        blanket.column_conditionals, np.tile(initial_state, (1, 500, 1)), np.isnan(row), seeds
    )
    assert model.core_.unstandardize_rows(states)[0, :, -1, 0].mean() == pytest.approx(
        prediction.mean(), abs=0.15
    )


@pytest.mark.parametrize("conditional", ["parzen", "auto"])
def test_the_geyser_stays_bimodal(data_directory, conditional):
    table = pd.read_csv(data_directory / "geyser.csv")
    model = MarkovBlanketModel(conditional=conditional, random_state=0).fit(table)
    rows = pd.DataFrame({"waiting": [82.0, np.nan], "duration": np.nan})
    short, between, long = model.query(rows, "duration").pdf([[2], [3], [4]])
    assert (between < 0.5 * np.minimum(short, long)).all()
