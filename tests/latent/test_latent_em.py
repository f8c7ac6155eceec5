import itertools
from concurrent.futures import CancelledError

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import logsumexp, softmax

from skmbm._runtime import parallel
from skmbm._runtime.cancellation import CancellationToken
from skmbm._runtime.parallel import Workers
from skmbm.evidence import (
    compute_complete_log_evidence,
    compute_log_evidence,
    compute_numerical_information,
)
from skmbm.evidence.hessian import get_free_cell_indices
from skmbm.evidence.monte_carlo import estimate_evidence_from_prior
from skmbm.latent import normals
from skmbm.latent.em import LatentEMState, build_parameter_tables, run_accelerated_em, run_em_step
from skmbm.latent.patterns import ResponsePatterns, compute_posteriors, to_slots
from skmbm.latent.problem import LatentProblem
from skmbm.latent.search import LatentModeSearch
from skmbm.latent.selection import find_duplicate_pairs
from tests.masking import mask_cells

N_LABELS = np.array([2, 3, 1, 4])
SEARCH = LatentModeSearch(n_init=5, max_iter=500, tol=1e-12, seed=0)


def make_random_codes(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(N_LABELS, size=(n_rows, len(N_LABELS))).astype(float)
    return mask_cells(codes, 0.2, rng)


def make_random_tables(patterns, *shape):
    counts = np.random.default_rng(1).uniform(0.1, 1, (patterns.offsets[-1], *shape))
    means = np.random.default_rng(2).normal(size=(patterns.n_measurements, *shape))
    return build_parameter_tables(patterns, counts, means, 0.3 + means**2)


def make_random_values(n_rows, n_columns):
    rng = np.random.default_rng(3)
    values = rng.normal(size=(n_rows, n_columns)) + rng.integers(-1, 2, size=(n_rows, 1))
    return mask_cells(values, 0.2, rng)


def encode_one_hot(codes):
    labels = [codes[:, [j]] == np.arange(n) for j, n in enumerate(N_LABELS)]
    return np.column_stack([np.ones(len(codes)), *labels])


@pytest.mark.parametrize("n_measurements", [0, 2])
def test_e_step_matches_dense_algebra(monkeypatch, n_measurements):
    monkeypatch.setattr(parallel, "MAX_BATCH_CELL_COUNT", 100)  # Several calls of the kernels.
    codes = make_random_codes(900)
    codes = codes[~np.isnan(codes).all(axis=1)]
    values = np.round(make_random_values(len(codes), n_measurements))
    patterns = ResponsePatterns.from_rows(codes, N_LABELS, values)
    assert len(patterns.slots) < patterns.weights.sum() == len(codes)
    tables = make_random_tables(patterns, 4, 3)
    log_likelihoods, counts, moments = patterns.run_e_step(tables)
    for model_index in range(4):
        probabilities, means, std_devs = np.split(tables[:, model_index], [11, 11 + n_measurements])
        joint = encode_one_hot(codes) @ np.log(probabilities)
        joint += np.nansum(stats.norm.logpdf(values[:, :, None], means, std_devs), axis=1)
        responsibilities, row_log_likelihoods = compute_posteriors(
            tables[:, model_index], to_slots(codes, N_LABELS)[0], values
        )
        np.testing.assert_allclose(responsibilities, softmax(joint, axis=1), atol=1e-13)
        np.testing.assert_allclose(row_log_likelihoods, logsumexp(joint, axis=1), atol=1e-12)
        assert log_likelihoods[model_index] == pytest.approx(row_log_likelihoods.sum())
        np.testing.assert_allclose(
            counts[:, model_index], encode_one_hot(codes).T @ responsibilities
        )
        sizes, class_means, scatters = (moment[:, model_index] for moment in moments)
        for power, actual in enumerate(
            [sizes, sizes * class_means, scatters + sizes * class_means**2]
        ):
            powers = np.where(np.isnan(values), 0, values**power)
            np.testing.assert_allclose(actual, powers.T @ responsibilities)


@pytest.mark.parametrize("n_measurements", [0, 2])
@pytest.mark.parametrize("prior", [0.0, 0.5])
def test_accelerated_em_is_monotone_and_converges_to_a_fixed_point(prior, n_measurements):
    values = make_random_values(200, n_measurements)
    min_std = np.full(n_measurements, 0.01)
    patterns = ResponsePatterns.from_rows(make_random_codes(200), N_LABELS, values, min_std)
    initial_states = [LatentEMState(make_random_tables(patterns, 1, 3)[:, 0])]
    objectives = [
        run_accelerated_em(patterns, initial_states, prior, 0, cycles)[0].objective
        for cycles in range(25)
    ]
    assert np.diff(objectives).min() > -1e-9
    (mode,) = run_accelerated_em(patterns, initial_states, prior, 1e-14, 2000)
    assert mode.converged
    updated_table = run_em_step(patterns, mode.parameter_table[:, None], prior)[1][:, 0]
    np.testing.assert_allclose(updated_table, mode.parameter_table, atol=1e-5)


def test_hessian_matches_finite_differences():
    problem = LatentProblem(ResponsePatterns.from_rows(make_random_codes(80), N_LABELS), 3, SEARCH)
    theta = problem.flatten_table(make_random_tables(problem.patterns, 1, 3)[:, 0])
    parameter_indices = get_free_cell_indices(problem.layout, theta)
    information = problem.compute_information(theta, parameter_indices)
    assert len(parameter_indices) == problem.layout.n_parameters == 2 + 3 * 6
    expected = compute_numerical_information(problem, theta, parameter_indices)
    np.testing.assert_allclose(information, expected, atol=1e-6)
    block = problem.compute_information(theta, parameter_indices[5:9])
    np.testing.assert_allclose(block, information[5:9, 5:9], atol=1e-12)

    def compute_log_likelihood(step):
        perturbed = theta.copy()
        perturbed[parameter_indices] *= np.exp(step)
        return problem.run_e_step(problem.layout.normalize_cells(perturbed))[0]

    for u, v in 1e-4 * np.random.default_rng(0).normal(size=(10, 2, len(parameter_indices))):
        corners = [a * b * compute_log_likelihood(a * u + b * v) for a in (1, -1) for b in (1, -1)]
        assert -sum(corners) / 4 == pytest.approx(u @ information @ v, rel=1e-4, abs=1e-12)


def test_hessian_blocks_reuse_one_e_step_at_each_point(monkeypatch):
    problem = LatentProblem(ResponsePatterns.from_rows(make_random_codes(80), N_LABELS), 3, SEARCH)
    theta = problem.flatten_table(make_random_tables(problem.patterns, 1, 3)[:, 0])
    parameter_indices = get_free_cell_indices(problem.layout, theta)
    calls = []
    expect = problem.run_e_step
    monkeypatch.setattr(problem, "run_e_step", lambda theta: calls.append(1) or expect(theta))
    problem.compute_information(theta, parameter_indices[:3])
    problem.compute_information(theta, parameter_indices[3:])
    assert len(calls) == 1
    theta[:] = problem.layout.normalize_cells(theta**2)
    expected = compute_numerical_information(problem, theta, parameter_indices)
    np.testing.assert_allclose(
        problem.compute_information(theta, parameter_indices), expected, atol=1e-6
    )


def compute_exact_evidence(problem, codes, n_classes, prior):
    alphas = np.full(problem.layout.n_cells, prior)
    indicators = encode_one_hot(codes).T
    assignments = itertools.product(np.eye(n_classes), repeat=len(codes))
    counts = (
        problem.flatten_table(indicators @ np.array(assignment)) for assignment in assignments
    )
    return logsumexp(
        [compute_complete_log_evidence(problem.layout, assignment, alphas) for assignment in counts]
    )


@pytest.mark.parametrize(("n_classes", "n_rows", "prior"), [(2, 12, 1.0), (3, 8, 0.1), (4, 6, 2.0)])
def test_mcmc_matches_enumeration_of_class_assignments(n_classes, n_rows, prior):
    codes = make_random_codes(n_rows, seed=n_classes)
    codes[1] = codes[0]
    problem = LatentProblem(ResponsePatterns.from_rows(codes, N_LABELS), n_classes, SEARCH)
    estimate = compute_log_evidence(problem, "mcmc", prior)
    assert estimate.std_error < 0.02
    assert (
        abs(estimate - compute_exact_evidence(problem, codes, n_classes, prior))
        < 4 * estimate.std_error
    )


def test_mcmc_finds_a_class_unreachable_by_single_row_updates():
    codes = np.zeros((120, 80))
    n_classes = 3
    codes[60:, :6] = 1  # Each class must estimate 74 constant columns separately.
    problem = LatentProblem(
        ResponsePatterns.from_rows(codes, np.full(80, 2)),
        n_classes,
        LatentModeSearch(20, 500, 1e-9, 0),
    )
    prior = np.ones(problem.layout.n_cells)
    split = np.zeros((161, n_classes))
    for class_index, row in enumerate(problem.patterns.slots):
        split[row, class_index] = 60
    expected = compute_complete_log_evidence(problem.layout, problem.flatten_table(split), prior)
    expected += np.log(n_classes * (n_classes - 1))  # All other assignments are negligible.
    assert (
        estimate_evidence_from_prior(problem.layout, problem.codes, prior, 0, 8, Workers())
        < expected - 50
    )
    assert compute_log_evidence(problem, "mcmc", 1.0, n_particles=8) == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.parametrize("method", ["cs-map", "cs-ml", "mcmc"])
def test_one_class_evidence_is_exact_with_missing_values(method):
    codes = make_random_codes(50)
    label_counts = [np.full(n, 0.7) for n in N_LABELS]
    expected = 0.0
    for row, column in np.argwhere(~np.isnan(codes)):  # Polya's urn.
        expected += np.log(
            label_counts[column][int(codes[row, column])] / label_counts[column].sum()
        )
        label_counts[column][int(codes[row, column])] += 1
    problem = LatentProblem(ResponsePatterns.from_rows(codes, N_LABELS), 1, SEARCH)
    assert compute_log_evidence(problem, method, 0.7) == pytest.approx(expected, abs=1e-9)


def test_the_normals_penalty_matches_the_integral_over_their_prior():
    values = np.array([0.3, -0.2, 0.9, 0.5])
    mean = 0.4
    std_dev = 0.5
    prior = 2.0
    sums = np.array([[np.sum(values**power)] for power in range(3)])
    penalty = normals.compute_cheeseman_stutz_penalty(
        normals.ClassMoments.from_sums(sums, 0), mean, std_dev, prior
    )
    standardized_means = np.linspace(-80, 80, 1601)[:, None]
    log_stds = np.linspace(-7, 6, 261)
    density = np.exp(
        normals.compute_log_prior(standardized_means * np.exp(log_stds), np.exp(log_stds), prior)
    )
    likelihood = stats.norm.pdf(
        values[:, None, None], standardized_means * np.exp(log_stds), np.exp(log_stds)
    )
    joint, total = (
        integrate.trapezoid(integrand).sum()
        for integrand in (density * likelihood.prod(0), density)
    )
    at_mode = stats.norm.logpdf(values, mean, std_dev).sum()
    assert at_mode - penalty == pytest.approx(np.log(joint / total), abs=1e-4)


def test_pattern_sampling_preserves_large_weights_and_the_total_weight():
    weights = np.r_[1000, np.ones(999)]
    patterns = ResponsePatterns.from_rows(
        np.arange(1000.0)[:, None], np.array([1000]), weights=weights
    )
    sample = patterns.sample_systematic(100, np.random.default_rng(0))
    assert sample.n_rows == pytest.approx(patterns.n_rows)
    assert sample.weights[sample.slots[:, 1] == 1] == pytest.approx([1000], abs=20)


def test_duplicate_classes_are_detected_by_profile_not_weight():
    table = np.array([[0.5, 0.3, 0.1, 0.1], [0.2, 0.9, 0.205, 0.9], [0.8, 0.1, 0.795, 0.1]])
    assert find_duplicate_pairs(table, np.arange(3)).tolist() == [[0, 2]]


def test_em_stops_when_cancelled():
    patterns = ResponsePatterns.from_rows(make_random_codes(20), N_LABELS)
    with CancellationToken() as stop:
        pass
    with pytest.raises(CancelledError):
        run_accelerated_em(
            patterns, [LatentEMState(make_random_tables(patterns, 1, 2)[:, 0])], 1.0, 0, 10, stop
        )
