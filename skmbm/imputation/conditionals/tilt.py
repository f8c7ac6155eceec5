"""An exponential tilt of a base distribution, and its fit by penalised maximum likelihood.

    p(bin k | row) ∝ mass[k] · exp(intercept[k] + Σ_t θ[t] · f[a_t] · f[b_t] · statistic[s_t, k])

where f holds the row's features. At the fit, each term has the same sum over the training rows as
its expectation, which is why draws preserve the moments that analyses use.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skmbm._runtime.simd import LANE_COUNT
from skmbm.imputation.conditionals.information import (
    compute_information,
    compute_label_information,
    compute_leverages,
    find_runs,
)
from skmbm.imputation.conditionals.quasi_newton import update_direction
from skmbm.imputation.conditionals.softmax import evaluate_softmax, gather_features
from skmbm.imputation.grids import CategoricalGrid, ValueGrid
from skmbm.numerics.linear import invert_regularized

_BIN_INTERCEPT_PRECISION = 1.0
_EMPTY_BLOCKS = np.empty((0, 1, LANE_COUNT), np.float32)
_BLOCKS_PER_CHUNK = 256  # Of the information's sums, so that their temporaries stay in the cache.
_LANE_ONES = np.ones(LANE_COUNT, np.float32)
_MAX_EVALUATION_COUNT = 50
_MAX_STALE_HESSIAN_STEPS = 4  # They cost about as much as one new Hessian.
_TOLERANCE_PER_TERM = 0.1  # Of a refit, in nats; a bootstrap changes the objective by 0.5.
# Times the root of the gain per row. A full step overshoots in the rows with extreme inputs.
_REFIT_DAMPING = 3.0
# In standard errors. An outlier's probability converges with little gain, but inflates the sum.
_SUM_TOLERANCE = 0.1


def to_simd_blocks(array: np.ndarray) -> np.ndarray:
    """Pad the last axis of `array` with zeros, and split it into SIMD blocks."""
    *shape, n_rows = array.shape
    n_blocks = -(-n_rows // LANE_COUNT)
    padded = np.zeros((*shape, n_blocks * LANE_COUNT), np.float32)
    padded[..., :n_rows] = array
    return padded.reshape(*shape, n_blocks, LANE_COUNT)


def flatten_simd_blocks(blocks: np.ndarray) -> np.ndarray:
    """Return a view of `blocks` with the block and lane axes merged."""
    return blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * LANE_COUNT)


class TiltBatch(NamedTuple):
    """Training rows. The float arrays are in SIMD blocks, with zero weight in the padding."""

    rows: np.ndarray  # indices into the feature matrix
    bins: np.ndarray
    targets: np.ndarray  # (statistics, blocks)
    weights: np.ndarray  # (blocks,)
    offsets: np.ndarray  # (bins, blocks) per-row log weights; may have zero bins

    @classmethod
    def from_values(
        cls,
        grid: ValueGrid,
        rows: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray,
        offsets: np.ndarray | None = None,
    ) -> TiltBatch:
        """Bin the observed `values` of `rows`. `offsets` are in SIMD blocks."""
        shape = len(grid.statistics) + 1, -(-len(rows) // LANE_COUNT), LANE_COUNT
        blocks = np.zeros(shape, np.float32)
        padded = flatten_simd_blocks(blocks)
        bins = grid.write_statistics(values, padded[:-1])
        padded[-1, : len(rows)] = weights
        return cls(
            rows, bins, blocks[:-1], blocks[-1], _EMPTY_BLOCKS if offsets is None else offsets
        )


@dataclass(frozen=True)
class ExponentialTilt:
    """The terms of a tilt, their prior and their coefficients.

    Attributes
    ----------
    grid : ValueGrid
    used_features : ndarray
        The features that the terms use.
    terms : ndarray of shape (terms, 3)
        Two indices into `used_features`, and a statistic. The first term is (0, 0, 0). Fits are
        fastest if the terms of each statistic are adjacent.
    precisions : ndarray of shape (terms + bins,)
        Of independent normal priors.
    coefficients : ndarray of shape (terms + bins,)
        Of the terms, and then the bin intercepts.
    covariance : ndarray
        The inverse Hessian of the log posterior at a recent fit, reused by the next fit.
    log_masses : ndarray of shape (terms + bins,)
        Zeros, and then the log mass of each bin.
    runs : ndarray of shape (runs, 3)
        As `find_runs` returns them.
    """

    grid: ValueGrid
    used_features: np.ndarray
    terms: np.ndarray
    precisions: np.ndarray
    coefficients: np.ndarray
    covariance: np.ndarray
    log_masses: np.ndarray
    runs: np.ndarray

    @classmethod
    def from_terms(
        cls, grid: ValueGrid, terms: np.ndarray, precisions: np.ndarray, coefficients: np.ndarray
    ) -> ExponentialTilt:
        """Create a tilt from `terms` that index the full feature matrix."""
        used_features, local_indices = np.unique(terms[:, :2], return_inverse=True)
        local_terms = np.column_stack([local_indices.reshape(-1, 2), terms[:, 2]])
        precisions = np.append(precisions, np.full(len(grid.masses), _BIN_INTERCEPT_PRECISION))
        log_masses = np.append(np.zeros(len(terms)), np.log(grid.masses))
        runs = np.array(find_runs(terms[:, 2]), np.uint64)
        arrays = precisions, coefficients, np.empty((0, 0)), log_masses, runs
        return cls(grid, used_features, local_terms, *arrays)

    @classmethod
    def from_grid(cls, grid: ValueGrid) -> ExponentialTilt:
        """Return the untilted base distribution `grid`."""
        return cls.from_terms(
            grid, np.zeros((1, 3), np.intp), np.ones(1), np.zeros(1 + len(grid.masses))
        )

    def gather_inputs(self, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the used `features` of `rows`, as a SIMD array of shape (blocks, features)."""
        shape = -(-len(rows) // LANE_COUNT), len(self.used_features), LANE_COUNT
        inputs = np.empty(shape, np.float32)
        gather_features(features, self.used_features, rows, inputs)
        return inputs

    def draw_bins(
        self, inputs: np.ndarray, uniforms: np.ndarray, offsets: np.ndarray | None = None
    ) -> np.ndarray:
        """Draw a bin for each row, by inverting its CDF at `uniforms`, given SIMD `offsets`."""
        drawn = to_simd_blocks(uniforms)
        offsets = _EMPTY_BLOCKS if offsets is None else offsets
        self._evaluate_softmax(inputs, offsets, _EMPTY_BLOCKS, drawn, 1)
        return drawn.ravel()[: len(uniforms)].astype(np.intp)

    def predict_proba(self, inputs: np.ndarray, batch: TiltBatch) -> np.ndarray:
        """Return the probability of each bin in each row, with shape (bins, padded rows)."""
        arrays = batch.offsets, batch.targets, batch.weights
        masses = flatten_simd_blocks(self._evaluate_softmax(inputs, *arrays, len(batch.weights)))
        masses *= 1 / masses.sum(axis=0)
        return masses

    def sample_prior_means(self, rng: np.random.Generator) -> np.ndarray:
        """Draw means for the priors, with which a bootstrap refit has the posterior's variance.

        A bootstrap alone does not move a shrunken term, or a tail without data. The variance is at
        most 1, since a flat prior would otherwise shift a coefficient that no row determines.
        """
        return rng.standard_normal(len(self.precisions)) / np.sqrt(np.maximum(self.precisions, 1))

    def fit_coefficients(
        self, inputs: np.ndarray, batch: TiltBatch, tolerance: float
    ) -> ExponentialTilt:
        """Maximise the log posterior to within `tolerance` nats, and update `covariance`."""
        coefficients, covariance, updates = self._maximize_posterior(inputs, batch, tolerance)
        change = updates[:, 0].T @ updates[:, 1]
        return replace(self, coefficients=coefficients, covariance=covariance + change + change.T)

    def refit_coefficients(
        self,
        inputs: np.ndarray,
        batch: TiltBatch,
        prior_means: np.ndarray | float,
        variance_fraction: float = 1.0,
    ) -> ExponentialTilt:
        """Move a fitted tilt to the mode for a bootstrap `batch` and for `prior_means`.

        The variance of the grid is `variance_fraction` of the column's, in whose units the sum must
        be matched.
        """
        tolerance = _TOLERANCE_PER_TERM * len(self.terms)
        damping = _REFIT_DAMPING / math.sqrt(max(len(batch.rows), 1))
        coefficients, covariance, _ = self._maximize_posterior(
            inputs, batch, tolerance, prior_means, variance_fraction, damping
        )
        return replace(self, coefficients=coefficients, covariance=covariance)

    def compute_information(self, inputs: np.ndarray, batch: TiltBatch) -> np.ndarray:
        """Return Fisher's information about the coefficients."""
        has_labels = isinstance(self.grid, CategoricalGrid) and len(self.grid.statistics) > 1
        compute = compute_label_information if has_labels else compute_information
        information = np.zeros((len(self.coefficients),) * 2)
        for products, *arrays in self._iter_chunks(inputs, batch):
            information += compute(products, self.terms[:, 2], self.grid.statistics, *arrays)
        return information

    def compute_leverages(self, inputs: np.ndarray, batch: TiltBatch) -> np.ndarray:
        """Return each row's leverage in the fit of the non-constant terms."""
        varying = np.flatnonzero(self.used_features[self.terms[:, 0]] > 0)
        covariance = self.covariance[varying][:, varying].astype(np.float32)
        chunks = [
            (products[varying], *arrays) for products, *arrays in self._iter_chunks(inputs, batch)
        ]
        means = sum(products @ weights for products, _, weights in chunks) / batch.weights.sum()
        terms = self.terms[varying, 2], self.grid.statistics
        leverages = [
            compute_leverages(products - means[:, None], *terms, probabilities, weights, covariance)
            for products, probabilities, weights in chunks
        ]
        return np.concatenate(leverages)[: len(batch.rows)]

    def _iter_chunks(
        self, inputs: np.ndarray, batch: TiltBatch
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the terms' products, the probabilities and the weights of consecutive rows."""
        for start in range(0, len(inputs), _BLOCKS_PER_CHUNK):
            blocks = slice(start, start + _BLOCKS_PER_CHUNK)
            chunk = batch._replace(
                targets=batch.targets[:, blocks].copy(),
                weights=batch.weights[blocks],
                offsets=batch.offsets[:, blocks].copy(),
            )
            probabilities = self.predict_proba(inputs[blocks], chunk)
            yield self._compute_products(inputs[blocks]), probabilities, chunk.weights.ravel()

    def _maximize_posterior(
        self,
        inputs: np.ndarray,
        batch: TiltBatch,
        tolerance: float,
        prior_means: np.ndarray | float = 0.0,
        variance_fraction: float = 1.0,
        damping: float = 0.0,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run BFGS, with a new Hessian only where it stalls.

        It stops after a step whose predicted gain is below `tolerance` nats. Returns the mode, the
        last inverse Hessian that was computed, and its updates as in `update_direction`.
        """
        weights = batch.weights.ravel()[: len(batch.bins)]
        counts = np.bincount(batch.bins + len(self.terms), weights, len(self.coefficients))
        sum_tolerance = _SUM_TOLERANCE * math.sqrt(counts.sum() / variance_fraction) + 1e-2
        linear_terms = counts + self.precisions * prior_means
        data = self.grid.grouped_statistics, batch.offsets, batch.targets, batch.weights
        _, sums, _ = buffers = self._allocate_buffers(1)
        vectors = np.zeros((4, len(counts)))
        point, step, gradient, direction = vectors
        point += self.coefficients
        updates = np.empty((_MAX_EVALUATION_COUNT + 1, 2, len(counts)))
        update_count = 0
        covariance = self.covariance
        log_posterior = -np.inf
        gain = np.inf
        for _ in range(_MAX_EVALUATION_COUNT):
            trial = point + step
            shifted = (trial + self.log_masses).astype(np.float32)
            value = evaluate_softmax(inputs, self.terms, self.runs, shifted, *data, *buffers)
            new_gradient = linear_terms - self.precisions * trial
            value += (linear_terms + new_gradient) @ trial / 2
            if not value > log_posterior - 1e-2:
                # Backtrack to the maximum of the interpolating parabola.
                slope = step @ gradient
                factor = slope / 2 / (log_posterior + slope - value)
                step *= min(factor, 0.5) if factor > 0.1 else 0.1
                continue
            new_gradient += sums @ _LANE_ONES
            log_posterior = value
            previous_gain = gain
            update_count += 1
            if len(covariance):
                arguments = new_gradient, covariance @ new_gradient, updates[:update_count]
                gain = update_direction(vectors, *arguments, damping)
            if gain < min(tolerance, previous_gain) and (
                update_count > 1 and abs(gradient[0]) < sum_tolerance
            ):
                point += direction / 2
                break
            is_stalled = gain > max(previous_gain / 2, tolerance)
            if not len(covariance) or (is_stalled and update_count > _MAX_STALE_HESSIAN_STEPS + 1):
                information = replace(self, coefficients=trial).compute_information(inputs, batch)
                covariance = invert_regularized(information, self.precisions)
                step[:] = 0
                update_count = 1
                arguments = new_gradient, covariance @ new_gradient, updates[:update_count]
                gain = update_direction(vectors, *arguments, damping)
        return point.copy(), covariance, updates[:update_count]

    def _compute_products(self, inputs: np.ndarray) -> np.ndarray:
        """Return the (terms, padded rows) product of each term's two features."""
        inputs = inputs.swapaxes(0, 1)
        products = inputs[self.terms[:, 0]]
        pair_indices = self.used_features[self.terms[:, 1]].nonzero()[0]  # Feature 0 is 1.
        products[pair_indices] *= inputs[self.terms[pair_indices, 1]]
        return flatten_simd_blocks(products)

    @cached_property
    def _shifted_coefficients(self) -> np.ndarray:
        return (self.coefficients + self.log_masses).astype(np.float32)

    def _evaluate_softmax(
        self,
        inputs: np.ndarray,
        offsets: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        n_blocks: int,
    ) -> np.ndarray:
        """Run `evaluate_softmax`, and return its `n_blocks` blocks of probabilities."""
        arrays = self.grid.grouped_statistics, offsets, targets, weights
        buffers = self._allocate_buffers(n_blocks)
        evaluate_softmax(
            inputs, self.terms, self.runs, self._shifted_coefficients, *arrays, *buffers
        )
        return buffers[0]

    def _allocate_buffers(self, n_blocks: int) -> tuple[np.ndarray, ...]:
        """Return the `probabilities`, `sums` and `buffer` of `evaluate_softmax`."""
        n_groups, n_bins, group_size = self.grid.grouped_statistics.shape
        return (
            np.empty((n_bins, n_blocks, LANE_COUNT), np.float32),
            np.empty((len(self.coefficients), LANE_COUNT), np.float32),
            np.empty((n_groups * group_size, LANE_COUNT), np.float32),
        )
