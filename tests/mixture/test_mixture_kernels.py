"""The mixture kernels against a float64 NumPy reference, one component at a time."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from skmbm._runtime.random import derive_seeds, generate_seeds
from skmbm._runtime.simd import from_lanes, to_lanes
from skmbm.distributions import NumericDistribution
from skmbm.models.base import TrainingRows
from skmbm.models.defaults import choose_component_counts
from skmbm.models.mixture.em import (
    MixturePrior,
    build_mixture_parameters,
    compute_centered_moments,
    run_e_step,
)
from skmbm.models.mixture.ensemble import MixtureEnsemble, fit_mixture_ensemble, split_rows
from skmbm.models.mixture.leave_one_out import ComponentMasses
from skmbm.models.mixture.posterior import invert_submatrices, select_significant_components
from skmbm.models.warp import fit_warp
from skmbm.table.layout import Layout
from tests.masking import mask_cells

# The second member spans two SIMD vectors.
DOF = 10.0
MEMBER_OFFSETS = np.array([0, 3, 21])


def make_layout(*n_labels):
    n_labels = np.array(n_labels)
    return Layout(n_labels, np.full(len(n_labels), 1e-3), np.zeros(len(n_labels), bool))


class ReferenceMixtures:
    """Two mixtures of `size` numeric columns and one column of three labels."""

    def __init__(self, size):
        rng = np.random.default_rng(size)
        self.size = size
        self.weights = np.concatenate(
            [rng.dirichlet(np.full(n, 20)) for n in np.diff(MEMBER_OFFSETS)]
        )
        self.means = 0.3 * rng.normal(size=(21, size))
        roots = rng.normal(size=(21, size, size + 30)) / np.sqrt(size + 30)
        self.covariances = roots @ roots.swapaxes(1, 2)
        self.labels = rng.dirichlet(np.full(3, 5), 21).T
        mixtures = build_mixture_parameters(
            self.weights, self.means, self.covariances, self.labels, MEMBER_OFFSETS, DOF
        )
        warp = fit_warp(np.zeros((1, size)), np.zeros(size))
        self.ensemble = MixtureEnsemble(make_layout(*[0] * size, 3), warp, mixtures, MixturePrior())
        self.rows = np.c_[rng.normal(size=(30, size)), rng.integers(3, size=30)]
        self.rows = mask_cells(self.rows, 0.35, rng)
        self.rows[0] = np.nan

    def compute_posterior(self, row, min_responsibility=0.0):
        """Return responsibilities, completions, scales, precision and variance factors."""
        observed_mask = ~np.isnan(row[:-1])
        scores = np.log(self.weights)
        parts = []
        for k, (mean, cov) in enumerate(zip(self.means, self.covariances, strict=True)):
            inverse = np.linalg.inv(cov[observed_mask][:, observed_mask])
            offset = (row[:-1] - mean)[observed_mask]
            distance = offset @ inverse @ offset
            dof = DOF + observed_mask.sum()
            scores[k] += np.linalg.slogdet(inverse)[1] / 2 - dof / 2 * np.log1p(distance / DOF)
            scores[k] += 0 if np.isnan(row[-1]) else np.log(self.labels[int(row[-1]), k])
            gain = cov[:, observed_mask] @ inverse
            precision_factors = dof / (DOF + distance)
            parts.append(
                (
                    mean + gain @ offset,
                    cov - gain @ cov[observed_mask],
                    precision_factors,
                    dof / (dof - 2),
                )
            )
        responsibilities = np.concatenate(
            [special.softmax(s) for s in np.split(scores, MEMBER_OFFSETS[1:-1])]
        )
        return responsibilities * (responsibilities >= min_responsibility), *map(
            np.array, zip(*parts, strict=True)
        )

    def compute_moments(self, row, min_responsibility=0.0):
        responsibilities, means, scales, precision_factors, factor = self.compute_posterior(
            row, min_responsibility
        )
        responsibilities = responsibilities / responsibilities.sum()
        offsets = means - responsibilities @ means
        within = np.einsum("k,kij->ij", responsibilities * factor / precision_factors, scales)
        return responsibilities @ means, within + offsets.T * responsibilities @ offsets


@pytest.mark.parametrize("size", [1, 5, 19])
def test_moments_match_the_reference(size):
    reference = ReferenceMixtures(size)
    missing_mask = np.isnan(reference.rows)
    actual = reference.ensemble.predict_moments(reference.rows, missing_mask)
    for i, row in enumerate(reference.rows):
        (mean, covariance) = reference.compute_moments(row, 0.002)
        missing = np.flatnonzero(missing_mask[i, :-1])
        assert_allclose(actual.means[i, missing], mean[missing], atol=2e-3)
        assert_allclose(actual.variances[i, missing], covariance.diagonal()[missing], rtol=5e-3)
        if missing_mask[i, -1]:
            expected_probabilities = reference.labels @ reference.compute_posterior(row)[0] / 2
            assert_allclose(
                actual.probabilities[actual.starts[i, -1] :][:3], expected_probabilities, atol=1e-4
            )


@pytest.mark.parametrize("size", [3, 19])
def test_expected_statistics_match_the_reference(size):
    reference = ReferenceMixtures(size)
    ensemble = reference.ensemble
    weights = np.random.default_rng(0).exponential(size=30)
    rows = split_rows(reference.rows, ensemble.layout, ensemble.warp)
    statistics = run_e_step(ensemble.mixtures, rows, weights)
    means, scatter = compute_centered_moments(ensemble.mixtures, statistics)

    parts = zip(*(reference.compute_posterior(row, 0.005) for row in reference.rows), strict=True)
    responsibilities, completed, scales, precision_factors, _ = map(np.array, parts)
    responsibilities *= weights[:, None]
    precision_weights = responsibilities * precision_factors
    centers = (
        np.einsum("nk,nki->ki", precision_weights, completed)
        / precision_weights.sum(axis=0)[:, None]
    )
    offsets = completed - centers
    expected = np.einsum("nk,nki,nkj->kij", precision_weights, offsets, offsets)
    expected += np.einsum("nk,nkij->kij", responsibilities, scales)
    assert_allclose(statistics.counts, responsibilities.sum(axis=0), rtol=1e-3)
    assert_allclose(means, centers, atol=1e-3)
    assert_allclose(np.tril(scatter), np.tril(expected), atol=2e-3)
    expected_label_counts = (reference.rows[:, -1] == np.arange(3)[:, None]) @ responsibilities
    assert_allclose(statistics.label_counts[:, :21], expected_label_counts, atol=1e-3)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_submatrix_inverses_and_determinants_match_numpy(scale):
    roots = np.random.default_rng(0).normal(size=(16, 30, 60))
    matrices = scale * roots @ roots.swapaxes(1, 2)
    indices = np.arange(1, 30, 2, dtype=np.uint64)
    inverses = np.empty((1, 15, 15, 16), np.float32)
    log_scores = np.zeros((1, 16), np.float32)
    invert_submatrices(to_lanes(matrices), indices, inverses, log_scores)
    submatrices = matrices[:, indices][:, :, indices]
    expected = np.tril(np.linalg.inv(submatrices))
    assert_allclose(np.tril(from_lanes(inverses, 16)), expected, atol=1e-6 / scale)
    assert_allclose(log_scores[0], -np.linalg.slogdet(submatrices)[1] / 2, rtol=1e-5)


@pytest.mark.parametrize("n_blocks", [1, 4, 9])
def test_selected_components_are_those_above_the_threshold(n_blocks):
    responsibilities = np.random.default_rng(0).random((n_blocks, 16), np.float32)
    responsibilities[-1, -1] = 1
    selected = np.empty(responsibilities.size, np.uint32)
    count = select_significant_components(responsibilities, 0.7, selected)
    assert selected[:count].tolist() == np.flatnonzero(responsibilities > 0.7).tolist()


def test_draws_follow_the_conditional():
    reference = ReferenceMixtures(4)
    n = 40_000
    row = np.array([1.0, np.nan, np.nan, -0.5, np.nan])
    samples = reference.ensemble.sample_completions(row[None], generate_seeds(n, 0)[None])[0]
    mean, covariance = reference.compute_moments(row)
    assert (samples[:, [0, 3]] == row[[0, 3]]).all()
    assert_allclose(samples[:, 1:3].mean(axis=0), mean[1:3], atol=4 * 1.2 / np.sqrt(n))
    assert_allclose(np.cov(samples[:, 1:3].T), covariance[1:3, 1:3], atol=4 * 2 / np.sqrt(n))
    expected_probabilities = reference.labels @ reference.compute_posterior(row)[0] / 2
    assert_allclose(
        np.bincount(samples[:, 4].astype(int)) / n,
        expected_probabilities,
        atol=4 * 0.5 / np.sqrt(n),
    )


def remove_row(reference, row, counts):
    """Return `reference` with the contribution of `row` removed from each component."""
    responsibilities, completed, _, precision_factors, _ = reference.compute_posterior(row)
    reduced = deepcopy(reference)
    offsets = completed - reference.means
    for k, (responsibility, count, offset) in enumerate(
        zip(responsibilities, counts, offsets, strict=True)
    ):
        reduced.weights[k] *= 1 - responsibility / count
        reduced.means[k] -= responsibility * offset / (count - responsibility)
        removed_scatter = (
            responsibility
            * precision_factors[k]
            * count
            / (count - responsibility)
            * np.outer(offset, offset)
        )
        reduced.covariances[k] = (count * reference.covariances[k] - removed_scatter) / (
            count - responsibility
        )
        if not np.isnan(row[-1]):
            reduced.labels[int(row[-1]), k] -= responsibility / count
            reduced.labels[:, k] /= 1 - responsibility / count
    return reduced


def test_loo_predictions_match_explicit_row_removal():
    reference = ReferenceMixtures(5)
    counts = np.linspace(8, 20, 21)
    rows = reference.rows
    masses = to_lanes(counts / 100, padding=1.0)
    ensemble = replace(reference.ensemble, masses=ComponentMasses(masses, masses, masses[None]))
    query_mask = ~np.isnan(rows) & ensemble.layout.numeric_mask
    actual = ensemble.predict_loo(
        TrainingRows(rows, np.arange(30.0), np.full(30, 0.01)), query_mask
    )
    for i, j in np.argwhere(query_mask):
        query_row = np.where(np.arange(6) == j, np.nan, rows[i])
        mean, covariance = remove_row(reference, rows[i], counts).compute_moments(query_row, 0.002)
        assert actual.means[i, j] == pytest.approx(mean[j], abs=2e-3)
        assert actual.variances[i, j] == pytest.approx(covariance[j, j], rel=0.01)


def test_warped_distribution_matches_predicted_moments():
    table = np.random.default_rng(0).lognormal(size=(300, 1)) * [1, 1]
    table[:, 1] += np.random.default_rng(1).exponential(size=300)
    ensemble = fit_mixture_ensemble(
        stats.zscore(table), make_layout(0, 0), seed=0, warp_strength=0.6
    )
    rows = np.c_[np.linspace(-0.7, 2, 9), np.full(9, np.nan)]
    moments = ensemble.predict_moments(rows, np.isnan(rows))
    distribution = ensemble.predict_distribution(rows, 1)
    assert_allclose(
        NumericDistribution.from_mixtures(distribution).mean(), moments.means[:, 1], atol=1e-9
    )
    assert_allclose(
        NumericDistribution.from_mixtures(distribution).var(), moments.variances[:, 1], atol=1e-9
    )
    assert np.corrcoef(rows[:, 0], moments.means[:, 1])[0, 1] > 0.98


def test_zero_em_iterations_leave_the_ensemble_unchanged():
    table = np.random.default_rng(0).normal(size=(50, 2))
    ensemble = fit_mixture_ensemble(table, make_layout(0, 0), seed=0)
    assert ensemble.run_em(table, 0) is ensemble


def test_a_full_warp_gives_normal_scores():
    values = np.random.default_rng(0).lognormal(size=(5000, 1))
    warped = fit_warp(values, np.ones(1)).transform(values)[:, 0]
    assert_allclose(np.quantile(warped, [0.05, 0.5, 0.95]), [-1.645, 0, 1.645], atol=0.03)
    assert (np.diff(warped[values[:, 0].argsort()]) >= 0).all()


def test_warped_mixture_samples_an_atom_exactly():
    values = np.maximum(np.random.default_rng(0).normal(size=(1000, 2)), [0, -np.inf])
    ensemble = fit_mixture_ensemble(values, make_layout(0, 0), seed=0, warp_strength=0.6)
    seeds = derive_seeds(generate_seeds(1, 0)[:, None], np.arange(4000))
    samples = ensemble.sample_completions(np.full((1, 2), np.nan), seeds)[0, :, 0]
    assert np.mean(samples == 0) == pytest.approx(np.mean(values[:, 0] == 0), abs=0.04)


@pytest.mark.parametrize("shape", [(1, 1), (3, 90), (50, 14), (2500, 5), (10**6, 3)])
def test_every_member_has_components(shape):
    sizes = choose_component_counts(shape[0], make_layout(*[0] * shape[1]))
    assert sizes.min() >= 1
    assert sizes.sum() % 16 == 0
