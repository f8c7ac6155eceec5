"""Expert fitting. To add an expert, subclass `Expert` and extend `build_expert_specs`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.models import defaults
from skmbm.models.base import Expert
from skmbm.models.column_blocks import ColumnBlock, PartitionedExpert, choose_column_blocks
from skmbm.models.gaussian_fit import estimate_variance_factor, fit_shrunk_gaussian
from skmbm.models.mixture.ensemble import fit_mixture_ensemble
from skmbm.models.neighbours.costs import fit_neighbours
from skmbm.models.neighbours.search import build_kernel_store
from skmbm.models.parzen.bandwidth import BandwidthConfig
from skmbm.models.random_effects import fit_random_effects, select_effect_columns
from skmbm.models.sparse_regressions import fit_sparse_expert, select_sparse_regressions
from skmbm.table.layout import Layout
from skmbm.table.profile import ColumnProfile

_WARP_STRENGTH = (
    0.65  # Of the mixtures. A warp resolves atoms and skew, but bends linear relations.
)
# Prior gate biases, relative to that of the random effects.
_MIXTURE_BIAS = -0.2
_GAUSSIAN_BIAS = -1.0
_NEIGHBOURS_BIAS = 0.4
_SPARSE_BIAS_RANGE = -30.0, 3.0  # For a column without selected inputs, and the maximum.


@dataclass(frozen=True)
class ExpertTrainingData:
    """The data to which an expert is fitted.

    Attributes
    ----------
    X : ndarray of shape (rows, columns)
    layout : Layout
    weights, groups : ndarray of shape (rows,)
        The weights have mean 1. Duplicate rows have the same group.
    holdout_mask : boolean ndarray of shape (rows, columns)
        The cells excluded from the fit of a holdout expert.
    associations : ndarray of shape (columns, columns)
    seed : int
    targets : tuple of int
        The target columns of a predictor, which are the last columns.
    initial_imputations : ndarray of shape (rows, columns), or None
        Predictions of the first-stage holdout experts for missing and holdout cells.
    final_imputations : ndarray of shape (rows, columns), or None
        Predictions of the final first-stage experts for missing cells.
    workers : Workers
        Used by experts that need `initial_imputations`. First-stage experts are
        instead fitted in parallel with each other.
    """

    X: np.ndarray
    layout: Layout
    weights: np.ndarray
    groups: np.ndarray
    holdout_mask: np.ndarray
    associations: np.ndarray
    seed: int
    targets: tuple[int, ...] = ()
    initial_imputations: np.ndarray | None = None
    final_imputations: np.ndarray | None = None
    workers: Workers = Workers()  # noqa: RUF009 (it is frozen)

    @property
    def X_masked(self) -> np.ndarray:
        """`X` with the cells of `holdout_mask` set to NaN."""
        return np.where(self.holdout_mask, np.nan, self.X)

    def take_columns(self, columns: np.ndarray) -> ExpertTrainingData:
        """Return the training data restricted to `columns`."""
        X = self.X.take(columns, 1)
        holdout_mask = self.holdout_mask.take(columns, 1)
        return replace(self, X=X, holdout_mask=holdout_mask, layout=self.layout.take(columns))


# Returns the expert fitted without the holdout cells, and the expert fitted to all cells.
ExpertFitFunction = Callable[[ExpertTrainingData], tuple[Expert, Expert]]


class ExpertSpec(NamedTuple):
    """The specification of an unfitted expert."""

    fit: ExpertFitFunction
    bias: float | np.ndarray = 0.0  # prior gate bias: a scalar or one per column
    can_sample_rows: bool = False  # whether the mixture may use it to sample complete rows
    is_linear: bool = False  # whether it extrapolates outside the training range
    needs_initial_imputations: bool = False


def build_expert_specs(
    training_data: ExpertTrainingData, bandwidths: BandwidthConfig | None
) -> list[ExpertSpec]:
    """List the experts to fit, without the neighbour expert if `bandwidths` is None."""
    X = training_data.X
    layout = training_data.layout
    n_numeric = int(layout.numeric_mask.sum())
    # Only warped mixtures sample atoms exactly.
    profiles = map(ColumnProfile.from_cells, X.T[layout.numeric_mask])
    has_atoms = any(np.isfinite(profile.atom) for profile in profiles)
    specs = [ExpertSpec(_fit_mixture_expert, _MIXTURE_BIAS, can_sample_rows=True)]
    gaussian_spec = ExpertSpec(
        _fit_gaussian_expert,
        _compute_gaussian_bias(X),
        can_sample_rows=not has_atoms,
        is_linear=True,
    )
    if (block_size := defaults.choose_mixture_block_width(n_numeric)) < n_numeric:
        blocks = tuple(choose_column_blocks(training_data.associations, layout, block_size))
        specs = [
            ExpertSpec(partial(_fit_column_blocks, spec.fit, blocks), spec.bias)
            for spec in (*specs, gaussian_spec)
        ]
        gaussian_spec = gaussian_spec._replace(can_sample_rows=True)
    if (block_size := defaults.choose_gaussian_block_width(n_numeric)) < n_numeric:
        blocks = tuple(choose_column_blocks(training_data.associations, layout, block_size))
        gaussian_spec = gaussian_spec._replace(
            fit=partial(_fit_column_blocks, _fit_gaussian_expert, blocks)
        )
    specs.append(gaussian_spec)
    if len(columns := select_effect_columns(training_data.X_masked, layout)):
        fit = partial(_fit_random_effects_expert, columns)
        # A predictor draws many times per row, which the mixtures do as well and far faster.
        can_sample_rows = gaussian_spec.can_sample_rows and not training_data.targets
        specs.append(ExpertSpec(fit, can_sample_rows=can_sample_rows))
    specs += _build_sparse_specs(training_data)
    if bandwidths is not None:
        fit = partial(_fit_neighbour_expert, bandwidths)
        specs.append(ExpertSpec(fit, _NEIGHBOURS_BIAS, needs_initial_imputations=True))
    return specs


def _build_sparse_specs(training_data: ExpertTrainingData) -> list[ExpertSpec]:
    """Return the expert of a wide table's sparse regressions, if it has any.

    A column has too few holdout cells to weight that expert, so its log odds are its bias.
    A predictor gets none, since the selection would leak the targets of its validation fold.
    """
    X = training_data.X
    if training_data.targets or not defaults.is_wide_table(*X.shape):
        return []
    inputs, log_odds = select_sparse_regressions(
        X, training_data.layout, training_data.weights, training_data.seed
    )
    min_bias, max_bias = _SPARSE_BIAS_RANGE
    biases = np.where(log_odds > 0, np.minimum(log_odds + _GAUSSIAN_BIAS, max_bias), min_bias)
    return [ExpertSpec(partial(_fit_sparse_expert, inputs), biases)] if inputs else []


def _fit_sparse_expert(
    inputs: dict[int, np.ndarray], training_data: ExpertTrainingData
) -> tuple[Expert, Expert]:
    fit = partial(
        fit_sparse_expert, layout=training_data.layout, weights=training_data.weights, inputs=inputs
    )
    return fit(training_data.X_masked), fit(training_data.X)


def _fit_mixture_expert(training_data: ExpertTrainingData) -> tuple[Expert, Expert]:
    X = training_data.X
    weights = training_data.weights
    layout = training_data.layout
    holdout_expert = fit_mixture_ensemble(
        training_data.X_masked, layout, training_data.seed, _WARP_STRENGTH, weights=weights
    )
    return holdout_expert, holdout_expert.run_em(
        X, defaults.choose_refinement_count(len(X)), weights
    )


def _fit_gaussian_expert(training_data: ExpertTrainingData) -> tuple[Expert, Expert]:
    X = training_data.X
    holdout_fit, refit = fit_shrunk_gaussian(
        X, training_data.holdout_mask, training_data.layout, training_data.weights
    )
    factor = estimate_variance_factor(holdout_fit, X, training_data.holdout_mask)
    return replace(holdout_fit, variance_factor=factor), replace(refit, variance_factor=factor)


def _compute_gaussian_bias(X: np.ndarray) -> np.ndarray:
    """Raise the bias of sparse columns, since the mixtures are sized for typical ones."""
    counts = (~np.isnan(X)).sum(axis=0) + 1
    return _GAUSSIAN_BIAS + 2 * np.log(np.clip(counts.max() / (2 * counts), 1, 4))


def _fit_random_effects_expert(
    columns: np.ndarray, training_data: ExpertTrainingData
) -> tuple[Expert, Expert]:
    fit = partial(
        fit_random_effects,
        layout=training_data.layout,
        columns=columns,
        weights=training_data.weights,
    )
    holdout_expert = fit(training_data.X_masked)
    return holdout_expert, fit(training_data.X, start=holdout_expert)


def _fit_neighbour_expert(
    bandwidths: BandwidthConfig, training_data: ExpertTrainingData
) -> tuple[Expert, Expert]:
    initial_imputations = training_data.initial_imputations
    weights = training_data.weights
    groups = training_data.groups
    assert initial_imputations is not None
    assert training_data.final_imputations is not None
    settings = (
        training_data.associations,
        bandwidths,
        training_data.seed,
        training_data.workers,
        training_data.targets,
        _compute_relative_errors(training_data, initial_imputations),
    )
    holdout_expert = fit_neighbours(
        training_data.X_masked,
        initial_imputations,
        training_data.layout,
        weights,
        groups,
        *settings,
    )
    store = build_kernel_store(
        training_data.X, training_data.final_imputations, holdout_expert.warp, weights, groups
    )
    return holdout_expert, replace(holdout_expert, kernels=store)


def _compute_relative_errors(
    training_data: ExpertTrainingData, imputations: np.ndarray
) -> np.ndarray:
    """Return each column's absolute holdout error of `imputations`, over that of its mean or mode.

    A label's error is 0 or 1. A column without holdout cells gets 1/2.
    """
    rows, columns = np.nonzero(training_data.holdout_mask)
    values = training_data.X[rows, columns]
    max_errors = np.where(training_data.layout.numeric_mask, np.inf, 1)
    errors, constant_errors = (
        np.bincount(columns, np.minimum(np.abs(e), max_errors[columns]), len(max_errors))
        for e in (values - imputations[rows, columns], values)
    )
    return (errors + 0.5) / (constant_errors + 1)


def _fit_column_blocks(
    fit: ExpertFitFunction, blocks: tuple[ColumnBlock, ...], training_data: ExpertTrainingData
) -> tuple[Expert, Expert]:
    expert_pairs = [fit(training_data.take_columns(block.columns)) for block in blocks]
    holdout_expert, expert = (
        PartitionedExpert(training_data.layout, blocks, block_experts)
        for block_experts in zip(*expert_pairs, strict=True)
    )
    return holdout_expert, expert
