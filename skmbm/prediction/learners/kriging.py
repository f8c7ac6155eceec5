"""Gaussian process regression of the outputs, with a learned metric, in overlapping patches.

The covariance is exp(-d), where d² is the sum of the columns' squared differences. Codes add a
fixed amount where they differ, so rows that share a label or a repeated value can be close.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from skmbm._runtime.jit import compact_kernel
from skmbm._runtime.memory import call_cached
from skmbm._runtime.parallel import Workers, split_row_blocks
from skmbm._runtime.simd import allocate_aligned, exp, load, minimum, sqrt, store, zeros
from skmbm.models.parzen.bandwidth import BANDWIDTH_LIMITS
from skmbm.numerics.optimize import Adam
from skmbm.prediction import defaults
from skmbm.prediction.learners.base import CrossFit, LearnerDataset, LearnerFeatures
from skmbm.prediction.learners.matmul import multiply_padded, pad_to_lanes

_LEARNING_RATE = 0.33
# In steps. The other batches are nearest neighbours, which identify the short length scales that
# uniform batches cannot.
_UNIFORM_BATCH_INTERVAL = 6
# The medians of standard log-normal priors.
_PRIOR_FEATURE_SCALE = 0.5
_PRIOR_CODE_SCALE = 0.2
_PRIOR_NOISE_VARIANCE = 0.2
_MIN_NOISE_VARIANCE = 1e-3  # Keeps the float32 Cholesky factorization stable for duplicate rows.
_MIN_RELATIVE_SQUARED_SCALE = 1e-3  # Relative to the mean; columns below it are dropped.
_UNBOUNDED_CAP = np.float32(1e30)
_MAX_SQUARE = np.float32(200)  # Of a distance. Smaller covariances would lead to slow denormals.
_QUERY_BATCH_SIZE = 96  # Small enough for the covariances to stay in the cache.
_LLOYD_ITERATION_COUNT = 5


class KrigingMetric(NamedTuple):
    """Embeds rows such that d² is the sum over columns of min(difference², cap)."""

    features: np.ndarray  # indices into `inputs.values`
    coded_columns: np.ndarray  # indices into `inputs.codes`
    scales: np.ndarray  # (features + coded,)

    @property
    def caps(self) -> np.ndarray:
        """The cap on each squared difference: scale² for codes, else unbounded."""
        squared_scales = np.square(self.scales, dtype=np.float32)
        return np.where(
            np.arange(len(squared_scales)) < len(self.features), _UNBOUNDED_CAP, squared_scales
        )

    def embed_inputs(self, inputs: LearnerFeatures) -> np.ndarray:
        """Return `inputs` as scaled float32 points."""
        columns = inputs.values[:, self.features], inputs.codes[:, self.coded_columns]
        return np.ascontiguousarray(np.hstack(columns, dtype=np.float32) * self.scales)


@dataclass(frozen=True)
class Kriging:
    """Predicts each row from the patch with the nearest center.

    Attributes
    ----------
    metric : KrigingMetric
    clustering_scales : ndarray of shape (columns,)
        Multiply a point before it is compared with `centers`, to compress code ranges.
    centers : ndarray of shape (patches, columns)
    points : ndarray of shape (patches, points, columns)
    coefficients : ndarray of shape (patches, outputs, points)
    mean : ndarray of shape (outputs,)
    """

    metric: KrigingMetric
    clustering_scales: np.ndarray
    centers: np.ndarray
    points: np.ndarray
    coefficients: np.ndarray
    mean: np.ndarray

    def predict_scores(self, inputs: LearnerFeatures) -> np.ndarray:
        """Return the (rows, outputs) posterior means."""
        queries = self.metric.embed_inputs(inputs)
        caps = self.metric.caps
        patches = _compute_euclidean_squared_distances(
            self.centers, queries * self.clustering_scales
        ).argmin(axis=0)
        result = np.tile(self.mean, (len(queries), 1))
        for patch in np.unique(patches):
            patch_rows = np.flatnonzero(patches == patch)
            points = np.array(self.points[patch])
            for rows in (
                patch_rows[batch] for batch in split_row_blocks(len(patch_rows), _QUERY_BATCH_SIZE)
            ):
                weights = compute_pair_terms(points, queries[rows], caps, as_covariances=True)
                result[rows] += multiply_padded(self.coefficients[patch], weights).T[: len(rows)]
        return result


def fit_kriging(
    dataset: LearnerDataset,
    features: np.ndarray,
    coded_columns: np.ndarray,
    seed: int,
    fixed_metric: KrigingMetric | None = None,
    bandwidth_scale: float = 1.0,
    workers: Workers = Workers(),  # noqa: B008 (it is frozen)
) -> CrossFit:
    """Fit to the `features` and `coded_columns` of `dataset`, or to those of `fixed_metric`.

    `bandwidth_scale` multiplies the length scales, learned or fixed.
    """
    mean = np.average(dataset.y_true, 0, dataset.weights)
    dataset = dataset._replace(y_true=(dataset.y_true - mean).astype(np.float32))
    metric, noise_variance, rng = call_cached(
        workers, _fit_seeded_metric, dataset, features, coded_columns, fixed_metric, seed
    )
    min_bandwidth, max_bandwidth = BANDWIDTH_LIMITS
    scales = metric.scales / float(np.clip(bandwidth_scale, min_bandwidth, max_bandwidth))
    metric = metric._replace(scales=scales.clip(1 / max_bandwidth, 1 / min_bandwidth))
    points = metric.embed_inputs(dataset.inputs)
    caps = metric.caps
    spans = np.where(caps < _UNBOUNDED_CAP, np.ptp(points, axis=0) / (2 * metric.scales), 1)
    clustering_scales = (1 / np.maximum(spans, 1)).astype(np.float32)
    centers, patches = _find_patches(points * clustering_scales, rng)
    patches = np.take_along_axis(patches, np.argsort(-dataset.folds[patches], kind="stable"), 1)
    coefficients = np.array(
        [_solve_patch(points[rows], caps, noise_variance, dataset, rows) for rows in patches]
    )
    common_fields = metric, clustering_scales, centers, points[patches]
    final_model, *fold_models = (
        Kriging(*common_fields, model_coefficients.swapaxes(1, 2).copy(), mean.astype(np.float32))
        for model_coefficients in coefficients.swapaxes(0, 1)
    )
    return CrossFit(final_model, tuple(fold_models))


def compute_evidence_gradient(
    points: np.ndarray, caps: np.ndarray, noise_variances: np.ndarray, y_true: np.ndarray
) -> np.ndarray:
    """Return the gradient of the log evidence by each log scale and by the log noise.

    The covariance amplitude, common to all outputs, is set to its optimum.
    """
    squares = compute_pair_terms(points, points, caps).reshape(len(points), -1)[:, : len(points)]
    distances = np.sqrt(np.minimum(squares, _MAX_SQUARE))
    covariances = np.exp(-distances)
    inverse_factor = _invert_triangular(_compute_cholesky(covariances, noise_variances))
    inverse = inverse_factor.T @ inverse_factor
    duals = inverse @ y_true
    covariance_gradient = (
        duals @ (duals.T * (len(points) / (np.vdot(duals, y_true) + 1e-20))) - inverse
    )
    noise_gradient = np.diag(covariance_gradient) @ noise_variances / 2
    covariance_gradient *= covariances / np.maximum(distances, 1e-4)
    return np.append(-_sum_weighted_squares(points, caps, covariance_gradient) / 2, noise_gradient)


def _sum_weighted_squares(points: np.ndarray, caps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum each column's term of all squared distances, times the symmetric `weights`."""
    is_coded = caps < _UNBOUNDED_CAP
    # In float64, since the terms of duplicate rows have large weights and must cancel.
    values = points[:, ~is_coded].astype(np.float64)
    laplacian = np.diag(weights.sum(axis=1, dtype=np.float64)) - weights
    sums = [np.vdot(weights, codes != codes[:, None]) for codes in points.T[is_coded]]
    return np.r_[2 * (laplacian @ values * values).sum(axis=0), caps[is_coded] * sums]


def _fit_seeded_metric(
    dataset: LearnerDataset,
    features: np.ndarray,
    coded_columns: np.ndarray,
    fixed_metric: KrigingMetric | None,
    seed: int,
) -> tuple[KrigingMetric, float, np.random.Generator]:
    """Return the result of `_fit_metric` and its generator, whose state a cache must restore."""
    rng = np.random.default_rng(seed)
    features, coded_columns, scales = fixed_metric or (features, coded_columns, None)
    return *_fit_metric(dataset, features, coded_columns, scales, rng), rng


def _fit_metric(
    dataset: LearnerDataset,
    features: np.ndarray,
    coded_columns: np.ndarray,
    fixed_scales: np.ndarray | None,
    rng: np.random.Generator,
) -> tuple[KrigingMetric, float]:
    """Maximize the evidence with Adam, mostly on batches of nearest neighbours.

    With `fixed_scales`, only the noise variance is fitted.
    """
    n_rows = len(dataset.y_true)
    n_steps, batch_size = defaults.choose_metric_schedule(n_rows)
    prior_scales = np.repeat(
        [_PRIOR_FEATURE_SCALE, _PRIOR_CODE_SCALE], [len(features), len(coded_columns)]
    )
    prior_mean = np.log(
        np.append(prior_scales / np.sqrt(max(len(features), 1)), _PRIOR_NOISE_VARIANCE)
    )
    log_parameters = prior_mean.copy()
    adam = Adam(log_parameters, decays=(0.7, 0.95))
    unscaled = KrigingMetric(
        features, coded_columns, np.ones(len(prior_scales), np.float32)
    ).embed_inputs(dataset.inputs)
    for step in range(n_steps):
        scales = np.exp(log_parameters[:-1]) if fixed_scales is None else fixed_scales
        metric = KrigingMetric(features, coded_columns, scales.astype(np.float32))
        points = unscaled * metric.scales
        keys = rng.random(n_rows)
        if step % _UNIFORM_BATCH_INTERVAL and n_rows > batch_size:
            center = points[[keys.argmin()]]
            keys = compute_pair_terms(center, points, metric.caps).ravel()[:n_rows]
        rows = keys.argpartition(batch_size - 1)[:batch_size]
        noise_variances = np.exp(log_parameters[-1]) / dataset.weights[rows] + _MIN_NOISE_VARIANCE
        gradient = compute_evidence_gradient(
            points[rows], metric.caps, noise_variances, dataset.y_true[rows]
        )
        gradient -= (log_parameters - prior_mean) * batch_size / n_rows
        adam.update(gradient)
        warmup_factor = 1 - adam.decays[0] ** adam.step_count  # The first gradients are noisy.
        learning_rate = _LEARNING_RATE * warmup_factor * (1 - 0.8 * step / n_steps)
        log_parameters += learning_rate * adam.mean / (np.sqrt(adam.mean_square) + 0.1)
    if fixed_scales is not None:
        return metric, float(np.exp(log_parameters[-1]))
    scales = np.exp(log_parameters[:-1]).astype(np.float32)
    keep_mask = scales**2 >= _MIN_RELATIVE_SQUARED_SCALE * np.mean(scales**2)
    selected_columns = (
        features[keep_mask[: len(features)]],
        coded_columns[keep_mask[len(features) :]],
    )
    return KrigingMetric(*selected_columns, scales[keep_mask]), float(np.exp(log_parameters[-1]))


def _find_patches(points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return k-means centers, and for each the rows of its cluster and the nearest others."""
    n_patches, patch_size = defaults.choose_patch_shape(len(points))
    centers = points[rng.choice(len(points), n_patches, replace=False)]
    for _ in range(_LLOYD_ITERATION_COUNT):
        nearest = _compute_euclidean_squared_distances(centers, points).argmin(axis=0)
        centers = np.array([points[nearest == patch].mean(axis=0) for patch in np.unique(nearest)])
    distances = np.sqrt(_compute_euclidean_squared_distances(centers, points))
    margins = distances - distances.min(axis=0)
    return centers, margins.argpartition(patch_size - 1, axis=1)[:, :patch_size]


def _solve_patch(
    points: np.ndarray,
    caps: np.ndarray,
    noise_variance: float,
    dataset: LearnerDataset,
    rows: np.ndarray,
) -> np.ndarray:
    """Return (1 + fold models, points, outputs) coefficients, 0 in each excluded fold.

    `rows` must be sorted by decreasing fold.
    """
    noise_variances = noise_variance / dataset.weights[rows] + _MIN_NOISE_VARIANCE
    folds = dataset.folds[rows]
    factor = _compute_cholesky(
        compute_pair_terms(points, points, caps, as_covariances=True), noise_variances
    )
    whitened = [lapack.strtrs(factor, dataset.y_true[rows], lower=True)[0]]
    # Excluding rows projects their columns of the inverse factor out of the whitened targets. These
    # rows come last, so their columns are 0 above the last block.
    holdout_start = np.count_nonzero(folds >= dataset.n_fold_models)
    inverse_factor = _invert_triangular(factor[holdout_start:, holdout_start:])
    for fold in range(dataset.n_fold_models):
        fold_columns = inverse_factor[:, folds[holdout_start:] == fold]
        projected = whitened[0].copy()
        projected[holdout_start:] -= fold_columns @ np.linalg.solve(
            fold_columns.T @ fold_columns, fold_columns.T @ projected[holdout_start:]
        )
        whitened.append(projected)
    coefficients = lapack.strtrs(factor, np.hstack(whitened), lower=True, trans=1)[0]
    training_mask = folds != np.arange(-1, dataset.n_fold_models)[:, None]
    return np.array(np.hsplit(coefficients, len(whitened))) * training_mask[..., None]


def _compute_cholesky(covariances: np.ndarray, noise_variances: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of padded `covariances` plus `noise_variances`."""
    matrix = covariances.reshape(len(noise_variances), -1)[:, : len(noise_variances)].copy()
    matrix[np.diag_indices(len(noise_variances))] += noise_variances
    return np.asarray(lapack.spotrf(matrix.T, lower=True, overwrite_a=True)[0])


def _invert_triangular(factor: np.ndarray) -> np.ndarray:
    return np.asarray(lapack.strtri(factor, lower=True)[0]) if len(factor) else factor


def _compute_euclidean_squared_distances(centers: np.ndarray, points: np.ndarray) -> np.ndarray:
    distances_squared = compute_pair_terms(
        np.array(centers), points, np.full(points.shape[1], _UNBOUNDED_CAP)
    )
    return distances_squared.reshape(len(centers), -1)[:, : len(points)]


def compute_pair_terms(
    points: np.ndarray, queries: np.ndarray, caps: np.ndarray, as_covariances: bool = False
) -> np.ndarray:
    """Return (points, blocks, lanes) squared distances or covariances; the lanes hold queries."""
    padded_queries = pad_to_lanes(queries.T)
    result = allocate_aligned((len(points), *padded_queries.shape[1:]))
    n_uncapped = np.count_nonzero(caps == _UNBOUNDED_CAP)
    _fill_pair_terms(points, padded_queries, caps, int(n_uncapped), as_covariances, result)
    return result


@compact_kernel
def _fill_pair_terms(
    points: np.ndarray,
    padded_queries: np.ndarray,
    caps: np.ndarray,
    n_uncapped: int,
    as_covariances: bool,
    out: np.ndarray,
) -> None:
    """Write the result of `compute_pair_terms`; the `n_uncapped` columns come first."""
    last_point = np.uint64(len(points) - 1)
    # Four points share each load of the queries. The last point may repeat.
    for i in range(np.uint64(0), np.uint64(len(points)), np.uint64(4)):
        j = i + np.uint64(i < last_point)
        k = j + np.uint64(j < last_point)
        m = k + np.uint64(k < last_point)
        for block in range(out.shape[1]):
            sums_i = sums_j = sums_k = sums_m = zeros(out)
            for column in range(np.uint64(n_uncapped)):
                queries = load(padded_queries, (column, block))
                differences = queries - points[i, column]
                sums_i += differences * differences
                differences = queries - points[j, column]
                sums_j += differences * differences
                differences = queries - points[k, column]
                sums_k += differences * differences
                differences = queries - points[m, column]
                sums_m += differences * differences
            store(out, (i, block), sums_i)
            store(out, (j, block), sums_j)
            store(out, (k, block), sums_k)
            store(out, (m, block), sums_m)
    for i in range(np.uint64(len(points))):
        for block in range(out.shape[1]):
            sums = load(out, (i, block))
            for column in range(np.uint64(n_uncapped), np.uint64(len(caps))):
                differences = load(padded_queries, (column, block)) - points[i, column]
                sums += minimum(differences * differences, caps[column])
            if as_covariances:
                sums = exp(0.0 - sqrt(minimum(sums, _MAX_SQUARE)))
            store(out, (i, block), sums)
