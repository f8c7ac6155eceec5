"""The distribution of a numeric column in each row of a table."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from skmbm._runtime.parallel import split_row_batches, split_row_blocks
from skmbm.distributions import kernels
from skmbm.distributions.interval_mass import compute_log_masses
from skmbm.distributions.mixtures import CACHE_CELL_COUNT, GaussianMixtures, compute_mixture_moments
from skmbm.distributions.shapes import Size, broadcast_shape, reshape_to_points, sample_indices
from skmbm.distributions.value_range import CensoredMixtures, ValueRange


class NumericDistribution:
    """Per-row distribution of a numeric column, with the methods of SciPy's frozen ones.

    Arguments broadcast against ``(n_rows,)``: a scalar applies to all rows, an array of `n_rows`
    values has one for each, and a grid of shape ``(g, 1)`` gives a result of ``(g, n_rows)``.

    Parameters
    ----------
    components : callable
        Takes a slice of rows and returns their `GaussianMixtures`.
    n_rows : int
        Number of rows.
    block_rows : int
        Maximum rows per call of `components`. Each method calls it again, unless one block
        holds every row.
    bounds : ValueRange, optional
        The support of the column. Probability outside a limit is moved onto that limit. For
        a column of whole numbers, `cdf`, `ppf`, `interval` and `rvs` describe the rounded value.
    logarithmic : bool, default=False
        Whether the mixtures are those of the value's logarithm. They then take no `bounds`.
    """

    def __init__(
        self,
        components: Callable[[slice], GaussianMixtures],
        n_rows: int,
        block_rows: int,
        bounds: ValueRange | None = None,
        logarithmic: bool = False,
    ) -> None:
        self._components = components
        self._n_rows = n_rows
        self._block_rows = block_rows
        self._bounds = bounds if bounds is not None and np.isfinite(bounds.limits).any() else None
        # The limits of a binary column are its values, so it needs no rounding.
        self._is_rounded = bounds is not None and bool(bounds.is_integer and not bounds.is_binary)
        self._is_discrete = bounds is not None and bool(bounds.is_discrete)
        self._logarithmic = logarithmic
        self._cached_block: GaussianMixtures | None = None

    @classmethod
    def from_mixtures(
        cls, mixtures: GaussianMixtures, bounds: ValueRange | None = None, logarithmic: bool = False
    ) -> NumericDistribution:
        """Return the distribution that `mixtures` describes."""
        n_rows = len(mixtures.weights)
        return cls(partial(_take_rows, mixtures), n_rows, max(n_rows, 1), bounds, logarithmic)

    def __len__(self) -> int:
        return self._n_rows

    def __repr__(self) -> str:
        return f"<NumericDistribution of {len(self)} rows>"

    def mean(self) -> np.ndarray:
        """Return each row's mean."""
        result = np.empty(len(self))
        for rows, batch in self._iter_batches():
            result[rows] = (batch.latent.weights * batch.means).sum(axis=1).clip(*batch.limits)
        return result

    def var(self) -> np.ndarray:
        """Return each row's variance."""
        result = np.empty(len(self))
        for rows, (latent, means, variances, _) in self._iter_batches():
            result[rows] = compute_mixture_moments(latent.weights, means, variances)[1]
        return result

    def std(self) -> np.ndarray:
        """Return each row's standard deviation."""
        return np.sqrt(self.var())

    def median(self) -> np.ndarray:
        """Return each row's median."""
        return self.ppf(0.5)

    def logpdf(self, y: ArrayLike) -> np.ndarray:
        """Return the log density at `y`, which stays finite far into the tails.

        At a limit of the column's range, the density is the probability of that limit divided
        by the typical spacing of the column's values.
        """
        return self._evaluate(self._compute_logpdf, y)

    def logpdf_rounded(self, y: ArrayLike, step: float) -> np.ndarray:
        """Return the log of the mean density from ``y - step / 2`` to ``y + step / 2``.

        That is the score of a value rounded to `step`. A `step` of 0 gives `logpdf`.
        """
        return self._evaluate(partial(self._compute_rounded_logpdf, step), y)

    def pdf(self, y: ArrayLike) -> np.ndarray:
        """Return the density at `y`."""
        return np.exp(self.logpdf(y))

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Return the probability of a value of at most `y`."""
        return self._evaluate(self._compute_cdf, y)

    def ppf(self, q: ArrayLike) -> np.ndarray:
        """Return the quantile `q`, or NaN where `q` is outside [0, 1]."""
        return self._evaluate(self._compute_quantiles, special.ndtri(np.asarray(q, np.float64)))

    def interval(self, level: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds of the central interval of probability `level`.

        The interval of a whole-number or two-valued column holds at least that probability,
        and is extended to the mean if that lies outside.
        """
        level = np.atleast_1d(check_level(level))
        broadcast_shape(level.shape, len(self))
        z_score = special.ndtri((1 - level) / 2)
        lower, upper = self._evaluate(self._compute_quantiles, np.stack([z_score, -z_score]))
        if self._is_discrete:
            mean = self.mean()
            return np.minimum(lower, mean), np.maximum(upper, mean)
        return lower, upper

    def rvs(self, size: Size = None, random_state: Any = None) -> np.ndarray:
        """Draw values at random.

        Parameters
        ----------
        size : int or tuple of int, optional
            Shape of the result, broadcast against the rows: ``(100, 1)`` gives 100 draws for
            each row. By default there is one for each.
        random_state : int, Generator or RandomState, optional
            Source of randomness.
        """
        shape = broadcast_shape(size, len(self))
        uniforms, noise = stats.uniform.rvs(size=(2, *shape), random_state=random_state)
        uniforms = reshape_to_points(uniforms, len(self))
        draws = special.ndtri(reshape_to_points(noise, len(self)))
        for rows, batch in self._iter_batches():
            weights, means, scales = batch.latent
            component_indices = np.arange(len(weights)), sample_indices(weights, uniforms[:, rows])
            draws[:, rows] = self._from_latent(
                batch, means[component_indices] + scales[component_indices] * draws[:, rows]
            )
        return draws.reshape(shape)

    def _evaluate(
        self, function: Callable[[CensoredMixtures, np.ndarray], np.ndarray], argument: ArrayLike
    ) -> np.ndarray:
        argument = np.asarray(argument, np.float64)
        shape = broadcast_shape(argument.shape, len(self))
        points = reshape_to_points(np.broadcast_to(argument, shape), len(self))
        result = np.empty(points.shape)
        for rows, batch in self._iter_batches():
            for point_slice in split_row_batches(len(points), batch.means.size):
                is_missing = np.isnan(points[point_slice, rows])
                batch_points = np.where(is_missing, 0.0, points[point_slice, rows])
                values = function(batch, np.ascontiguousarray(batch_points))
                result[point_slice, rows] = np.where(is_missing, np.nan, values)
        return result.reshape(shape)

    def _compute_logpdf(self, batch: CensoredMixtures, y: np.ndarray) -> np.ndarray:
        lower, upper = batch.limits
        latent = self._to_latent(y)
        result = _call_kernel(kernels.compute_logpdf, batch.latent, latent)
        if self._logarithmic:
            return np.subtract(result, latent, np.full(y.shape, -np.inf), where=y > 0)
        is_at_bound = (y == lower) | (y == upper)
        if self._bounds is not None and is_at_bound.any():
            lower_mass = _call_kernel(kernels.compute_cdf, batch.latent, y)
            masses = np.where(y == lower, lower_mass, 1 - lower_mass).clip(min=kernels.MIN_WEIGHT)
            log_density_at_bound = np.logaddexp(result, np.log(masses / self._bounds.step))
            result = np.where(is_at_bound, log_density_at_bound, result)
        return np.where((y < lower) | (y > upper), -np.inf, result)

    def _compute_rounded_logpdf(
        self, step: float, batch: CensoredMixtures, y: np.ndarray
    ) -> np.ndarray:
        lower = y - step / 2
        upper = y + step / 2
        is_resolved = lower != upper  # False far from 0, where `step` is below the last bit.
        result = np.empty(y.shape) if is_resolved.all() else self._compute_logpdf(batch, y)
        if is_resolved.any():
            log_masses = np.empty(y.shape)
            compute_log_masses(
                *batch.latent,
                self._to_latent(np.where(lower < batch.limits[0], -np.inf, lower)),
                self._to_latent(np.where(upper >= batch.limits[1], np.inf, upper)),
                log_masses,
            )
            widths = np.where(is_resolved, upper - lower, 1.0)
            result = np.where(is_resolved, log_masses - np.log(widths), result)
        is_outside = (y < batch.limits[0]) | (y > batch.limits[1]) | (self._logarithmic & (y <= 0))
        return np.where(is_outside, -np.inf, result)

    def _compute_cdf(self, batch: CensoredMixtures, y: np.ndarray) -> np.ndarray:
        latent = np.floor(y) + 0.5 if self._is_rounded else self._to_latent(y)
        result = _call_kernel(kernels.compute_cdf, batch.latent, latent)
        lower, upper = self._get_extreme_values(batch)
        return np.where(y < lower, 0.0, np.where(y >= upper, 1.0, result))

    def _compute_quantiles(self, batch: CensoredMixtures, z_scores: np.ndarray) -> np.ndarray:
        buffer = np.empty((batch.means.shape[1], 3))
        return self._from_latent(
            batch, _call_kernel(kernels.compute_quantiles, batch.latent, z_scores, buffer)
        )

    def _to_latent(self, y: np.ndarray) -> np.ndarray:
        """Transform `y` to the scale of the mixtures."""
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(y, 0)) if self._logarithmic else y

    def _from_latent(self, batch: CensoredMixtures, latent: np.ndarray) -> np.ndarray:
        """Transform (points, rows) `latent` values of the mixtures to the column's scale."""
        if self._logarithmic:
            return np.exp(latent)
        values = np.rint(latent) + 0.0 if self._is_rounded else latent  # Adding 0 removes -0.
        return np.clip(values, *self._get_extreme_values(batch))

    def _get_extreme_values(self, batch: CensoredMixtures) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's lowest and highest possible value."""
        lower, upper = batch.limits
        return (np.ceil(lower), np.floor(upper)) if self._is_rounded else (lower, upper)

    def _iter_batches(self) -> Iterator[tuple[slice, CensoredMixtures]]:
        """Yield (row slice, mixtures) batches, as newly allocated float64 matrices."""
        for block in split_row_blocks(len(self), self._block_rows):
            mixtures = self._cached_block or self._components(block)
            if len(self) <= self._block_rows:
                self._cached_block = mixtures
            arrays = np.broadcast_arrays(*mixtures)
            n_rows, n_components = arrays[0].shape
            for rows in split_row_blocks(n_rows, max(1, CACHE_CELL_COUNT // n_components)):
                weights, means, scales = (np.array(a[rows], np.float64, order="C") for a in arrays)
                weights *= 1 / weights.sum(axis=1, keepdims=True)  # float32 sums are inexact.
                table_rows = slice(block.start + rows.start, block.start + rows.stop)
                yield table_rows, self._censor_mixtures(GaussianMixtures(weights, means, scales))

    def _censor_mixtures(self, mixtures: GaussianMixtures) -> CensoredMixtures:
        if self._bounds is not None:
            return self._bounds.censor_mixtures(mixtures)
        means = mixtures.means
        variances = mixtures.scales**2
        if self._logarithmic:
            means = np.exp(means + variances / 2)
            variances = np.expm1(variances) * means**2
        return CensoredMixtures(mixtures, means, variances, np.array([[-np.inf], [np.inf]]))


def check_level(level: ArrayLike) -> np.ndarray:
    """Return `level` as an array, or raise ValueError if it is outside [0, 1]."""
    levels = np.asarray(level, np.float64)
    if not np.all((levels >= 0) & (levels <= 1)):
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but it is {level!r}.")
    return levels


def _take_rows(mixtures: GaussianMixtures, rows: slice) -> GaussianMixtures:
    return GaussianMixtures(*(a[rows] if np.ndim(a) == 2 and len(a) > 1 else a for a in mixtures))


def _call_kernel(
    function: Callable[..., None], mixtures: GaussianMixtures, points: np.ndarray, *buffer: Any
) -> np.ndarray:
    out = np.empty_like(points)
    function(*mixtures, points, out, *buffer)
    return out
