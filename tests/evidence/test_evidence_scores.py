import itertools
import math
import pickle

import numpy as np
import pytest
from scipy.special import logsumexp

from skmbm._runtime.parallel import Workers
from skmbm.evidence import (
    EVIDENCE_METHODS,
    Evidence,
    FlatGraph,
    NotPositiveDefiniteError,
    approximate_log_evidence,
    compute_complete_log_evidence,
    compute_log_evidence,
    compute_numerical_information,
)
from skmbm.evidence.monte_carlo import combine_runs
from skmbm.evidence.reference_mode import estimate_evidence_from_mode


class EnumerationModel:
    """A network that does exact inference by enumerating every completion of every row."""

    compute_information = compute_numerical_information

    def __init__(self, layout, codes):
        self.layout = layout
        self.codes = np.array(codes)
        self.n_rows = np.count_nonzero(self.codes.max(axis=1) >= 0)
        rows, self.multiplicities = np.unique(self.codes, axis=0, return_counts=True)
        self.completions = [self.enumerate_completions(row) for row in rows]

    def enumerate_completions(self, row):
        layout = self.layout
        choices = [[s] if s >= 0 else range(n) for s, n in zip(row, layout.n_states, strict=True)]
        states = np.array(list(itertools.product(*choices)))
        counts = np.zeros((len(states), layout.n_cells))
        for variable, parents in enumerate(layout.parents):
            family = [*parents, variable]
            cells = np.ravel_multi_index(states[:, family].T, layout.n_states[family])
            counts[np.arange(len(states)), layout.table_starts[variable] + cells] = 1
        return counts

    def run_e_step(self, theta):
        log_likelihood = 0.0
        counts = np.zeros_like(theta)
        for completions, multiplicity in zip(self.completions, self.multiplicities, strict=True):
            joint = np.prod(theta**completions, axis=1)
            log_likelihood += multiplicity * np.log(joint.sum())
            counts += multiplicity * joint @ completions / joint.sum()
        return log_likelihood, counts

    def find_mode(self, pseudo_counts):
        theta = self.layout.normalize_cells(np.random.default_rng(0).random(self.layout.n_cells))
        for _ in range(200):
            theta = self.layout.normalize_cells(self.run_e_step(theta)[1] + pseudo_counts)
        return theta

    def compute_exact_evidence(self, prior):
        counts = np.zeros((1, self.layout.n_cells))
        multiplicities = np.ones(1)
        for row in self.codes:
            completions = self.enumerate_completions(row)
            counts = (counts[:, None] + completions).reshape(-1, counts.shape[1])
            counts, index = np.unique(counts, axis=0, return_inverse=True)
            multiplicities = np.bincount(index.ravel(), np.repeat(multiplicities, len(completions)))
        return logsumexp(
            [compute_complete_log_evidence(self.layout, c, prior) for c in counts], b=multiplicities
        )


def make_two_hidden_model():
    layout = FlatGraph([2, 2, 3, 2, 2], [(1,), (), (0, 1), (4, 0), (1,)], hidden=[0, 1])
    rows = [[0, 0, 0], [2, 1, -1], [-1, 1, 1], [0, 0, 0], [2, 1, 1]]
    return EnumerationModel(layout, [[-1, -1, *row] for row in rows])


def make_incomplete_chain_model():
    layout = FlatGraph([2, 3, 2, 2], [(), (0,), (1,), (2, 0)])
    rows = [[0, -1, -1, 1], [1, 2, 0, 0], [-1, 2, -1, 0], [-1] * 4, [0, 0, -1, -1], [1, 2, 0, 0]]
    return EnumerationModel(layout, rows)


def make_large_joint_state_model():
    layout = FlatGraph([33, 33, 2], [(), (0,), (1,)])
    return EnumerationModel(layout, [[3, 5, 1], [3, 5, 1], [-1, -1, 1], [3, 7, 0], [4, 7, 0]])


def make_mixture_model(n_rows):
    rng = np.random.default_rng(0)
    probabilities = np.array([[0.9, 0.8, 0.15, 0.85], [0.1, 0.25, 0.8, 0.2]])
    cells = rng.random((n_rows, 4)) < probabilities[rng.integers(2, size=n_rows)]
    layout = FlatGraph([2] * 5, [(), *[(0,)] * 4], hidden=[0])
    return EnumerationModel(layout, np.column_stack([np.full(n_rows, -1), cells]))


@pytest.mark.parametrize(
    "make_model", [make_two_hidden_model, make_incomplete_chain_model, make_large_joint_state_model]
)
def test_mcmc_agrees_with_enumeration(make_model):
    model = make_model()
    prior = np.random.default_rng(1).uniform(0.05, 0.6, model.layout.n_cells)
    estimate = compute_log_evidence(model, "mcmc", prior)
    assert 0 < estimate.std_error < 0.03
    assert abs(estimate - model.compute_exact_evidence(prior)) < 4 * estimate.std_error


@pytest.mark.parametrize("labels", [[0, 1, 0, 2, 1], [0, 1, 0, 1, 1], [3] * 5])
def test_runs_from_mode_count_every_labelling_once(labels):
    layout = FlatGraph([2, 4, 3, 2], [(), (0,), (1,), (1, 0)], hidden=[1])
    rows = [[0, -1, 0, 0], [1, -1, 2, 1], [0, -1, 1, 0], [-1, -1, 1, 1], [1, -1, 2, 0]]
    model = EnumerationModel(layout, rows)
    prior = np.full(layout.n_cells, 0.3)
    completed = np.maximum(rows, 0)
    completed[:, 1] = labels
    reference_counts = sum(model.enumerate_completions(row)[0] for row in completed)
    estimate = estimate_evidence_from_mode(
        layout, model.codes, prior, reference_counts, 0, 256, Workers()
    )
    assert abs(estimate - model.compute_exact_evidence(prior)) < 4 * estimate.std_error < 0.5


def test_complete_data_make_mcmc_and_cheeseman_stutz_exact():
    layout = FlatGraph([2, 3, 2], [(), (0,), (1, 0)])
    model = EnumerationModel(
        layout, np.random.default_rng(0).integers(layout.n_states, size=(60, 3))
    )
    expected = model.compute_exact_evidence(np.full(layout.n_cells, 0.5))
    for method in ["mcmc", "cs-map", "cs-ml"]:
        assert compute_log_evidence(model, method, 0.5) == pytest.approx(expected, abs=1e-8)


def test_bernoulli_scores_match_closed_forms():
    model = EnumerationModel(FlatGraph([2], [()]), [[0]] * 7 + [[1]] * 3 + [[-1]])
    assert compute_log_evidence(model, "mcmc", 1.0) == pytest.approx(
        -math.log(11 * math.comb(10, 3))
    )
    bic = 7 * math.log(0.7) + 3 * math.log(0.3) - math.log(10) / 2
    assert compute_log_evidence(model, "bic-ml", None) == pytest.approx(bic)
    p = 8 / 12
    q = 4 / 12
    bic = 7 * math.log(p) + 3 * math.log(q) - math.log(10) / 2
    assert compute_log_evidence(model, "bic-map", 1.0) == pytest.approx(bic)
    laplace = 8 * math.log(p) + 4 * math.log(q) + math.log(2 * math.pi / (12 * p * q)) / 2
    for method in ["laplace", "laplace-block", "laplace-diagonal"]:
        assert compute_log_evidence(model, method, 1.0) == pytest.approx(laplace)


def test_laplace_with_its_label_correction_approaches_mcmc():
    model = make_mixture_model(400)
    reference = compute_log_evidence(model, "mcmc", 1.0, n_particles=512)
    assert reference.std_error < 0.1
    assert abs(compute_log_evidence(model, "laplace", 1.0) - reference) < 0.4 < math.log(2)


def test_dropping_hessian_entries_lowers_the_score():
    layout = FlatGraph([3, 3, 2], [(), (0,), (1,)])
    codes = np.random.default_rng(0).integers(-1, layout.n_states, size=(60, 3))
    model = EnumerationModel(layout, codes)
    full, block, diagonal = (
        compute_log_evidence(model, method, 1.0) for method in EVIDENCE_METHODS[:3]
    )
    assert full > block > diagonal  # The inequalities of Fischer and Hadamard.


def test_each_hidden_variable_with_children_has_its_factorial():
    layout = FlatGraph([3, 4, 2, 5], [(), (), (0, 1), (2,)], hidden=[0, 1, 3])
    assert layout.log_permutation_count == pytest.approx(math.log(6 * 24))
    assert layout.n_parameters == 2 + 3 + 12 + 8


def test_saddle_point_raises_not_positive_definite_error():
    model = make_mixture_model(400)
    prior = np.ones(model.layout.n_cells)
    theta = model.layout.normalize_cells(prior)
    for _ in range(5):  # Equal classes stay equal under EM.
        theta = model.layout.normalize_cells(model.run_e_step(theta)[1] + prior)
    with pytest.raises(NotPositiveDefiniteError, match="not positive definite") as exc_info:
        approximate_log_evidence(model, "laplace", theta, prior)
    assert str(pickle.loads(pickle.dumps(exc_info.value))) == str(exc_info.value)


def test_standard_errors_match_the_actual_errors():
    model = make_two_hidden_model()
    expected = model.compute_exact_evidence(np.full(model.layout.n_cells, 0.2))
    estimates = [
        compute_log_evidence(model, "mcmc", 0.2, seed=seed, n_particles=16) for seed in range(60)
    ]
    z = np.array([(estimate - expected) / estimate.std_error for estimate in estimates])
    assert abs(z.mean()) < 0.6  # Student's t with 7 degrees of freedom has std 1.18.
    assert 0.75 < z.std() < 1.7


def test_low_outlier_run_has_little_effect_and_high_outlier_inflates_std_error():
    with_low_outlier = combine_runs(np.array([-50.0, *[0.0] * 7]))
    assert abs(with_low_outlier) < 0.2
    assert with_low_outlier.std_error < 0.2
    assert combine_runs(np.array([0.0, *[-np.inf] * 7])).std_error == np.inf
    assert combine_runs(np.array([10.0, *[0.0] * 7])).std_error > 5


def test_mcmc_depends_on_the_seed_but_not_on_the_workers():
    model = make_two_hidden_model()
    first = compute_log_evidence(model, "mcmc", 1.0, seed=1)
    assert first == compute_log_evidence(model, "mcmc", 1.0, seed=1, workers=Workers(2))
    assert first != compute_log_evidence(model, "mcmc", 1.0, seed=2)


@pytest.mark.parametrize("method", [method for method in EVIDENCE_METHODS if method != "bic-ml"])
def test_methods_that_need_a_prior_reject_none(method):
    with pytest.raises(ValueError, match="needs a prior"):
        compute_log_evidence(make_two_hidden_model(), method, None)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="method must be one of"):
        compute_log_evidence(make_two_hidden_model(), "bic", 1.0)
    with pytest.raises(ValueError, match="n_particles must be"):
        compute_log_evidence(make_two_hidden_model(), "mcmc", 1.0, n_particles=1)
    with pytest.raises(ValueError, match="GiB"):
        compute_log_evidence(make_two_hidden_model(), "mcmc", 1.0, n_particles=10**9)
    with pytest.raises(ValueError, match="limit is 5,000"):
        compute_log_evidence(
            EnumerationModel(FlatGraph([80, 80], [(), (0,)]), [[0, 0]]), "laplace", 1.0
        )


def test_evidence_is_a_float_that_pickles_its_std_error():
    evidence = pickle.loads(pickle.dumps(Evidence(-2.5, 0.1)))
    assert (evidence + 1, evidence.std_error, str(evidence)) == (-1.5, 0.1, "-2.5")
