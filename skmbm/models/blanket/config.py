"""Model configuration by column index, and the fitting of each model family."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from skmbm._runtime.memory import call_cached
from skmbm._runtime.parallel import Workers
from skmbm._runtime.random import generate_seeds
from skmbm.calibration.extrapolation import ExtrapolatedConditional, LinearTrend
from skmbm.models.base import ExpertConditional, JointExpert
from skmbm.models.blanket.auto import fit_mixture_of_experts
from skmbm.models.blanket.bandwidths import scale_joint_bandwidths
from skmbm.models.blanket.calibrated_model import CalibratedJointModel
from skmbm.models.blanket.chain_config import ChainConfig
from skmbm.models.blanket.mean_calibration import calibrate_skewed_columns
from skmbm.models.conditional import Conditional
from skmbm.models.estimator_conditional import fit_additive_noise_conditional
from skmbm.models.gaussian_fit import fit_gaussian
from skmbm.models.parzen.bandwidth import BandwidthConfig, fit_parzen_conditional
from skmbm.models.parzen.totals import calibrate_total
from skmbm.models.random_effects import fit_random_effects, select_effect_columns
from skmbm.table.duplicates import find_duplicate_groups, find_float_duplicate_groups
from skmbm.table.layout import Layout

JOINT_FAMILIES = "auto", "linear", "mixture"
FAMILIES = *JOINT_FAMILIES, "parzen"


class ConditionalConfig(NamedTuple):
    """The configuration of one column's conditional."""

    column: int
    family: str | BaseEstimator  # one of FAMILIES, or a scikit-learn estimator
    inputs: np.ndarray


class ModelConfig(NamedTuple):
    """All inputs of a fit other than the data."""

    family: str  # of the joint model, which predicts every column that has no column conditional
    column_configs: tuple[ConditionalConfig, ...]
    bandwidths: BandwidthConfig
    chain_config: ChainConfig
    seed: int
    targets: tuple[int, ...] = ()  # columns whose default conditional a predictor refines


def fit_joint_family(
    X: np.ndarray,
    layout: Layout,
    weights: np.ndarray,
    family: str,
    bandwidths: BandwidthConfig,
    seed: int,
    workers: Workers,
    targets: tuple[int, ...] = (),
) -> tuple[CalibratedJointModel, CalibratedJointModel | None]:
    """Fit one of `JOINT_FAMILIES` to `X`; with `targets`, also return its holdout model."""
    settings = family, bandwidths._replace(scale=1.0), seed, workers, targets
    joint, holdout_joint = call_cached(workers, _fit_unscaled_joint, X, layout, weights, *settings)
    return (
        scale_joint_bandwidths(joint, bandwidths.scale),
        holdout_joint and scale_joint_bandwidths(holdout_joint, bandwidths.scale),
    )


def _fit_unscaled_joint(
    X: np.ndarray,
    layout: Layout,
    weights: np.ndarray,
    family: str,
    bandwidths: BandwidthConfig,
    seed: int,
    workers: Workers,
    targets: tuple[int, ...],
) -> tuple[CalibratedJointModel, CalibratedJointModel | None]:
    duplicate_group_ids = find_duplicate_groups(X)
    weights = weights / weights.mean()
    holdout_expert = None
    expert: JointExpert
    if family == "linear":
        columns = select_effect_columns(X, layout)
        fit = partial(fit_random_effects, columns=columns) if len(columns) else fit_gaussian
        expert = fit(X, layout, weights=weights)
        trend = LinearTrend.from_model(expert, X)
    else:
        neighbour_bandwidths = bandwidths if family == "auto" else None
        expert, holdout_expert, trend = fit_mixture_of_experts(
            X, layout, weights, duplicate_group_ids, neighbour_bandwidths, seed, workers, targets
        )
    mean_calibration = calibrate_skewed_columns(
        expert, X, weights, duplicate_group_ids, workers, targets
    )
    joint = CalibratedJointModel(layout, expert, mean_calibration, trend)
    return joint, replace(joint, expert=holdout_expert) if holdout_expert and targets else None


def fit_column_conditionals(
    X: np.ndarray,
    layout: Layout,
    weights: np.ndarray,
    config: ModelConfig,
    joint: CalibratedJointModel,
    workers: Workers,
) -> tuple[Conditional, ...]:
    """Fit the conditionals of `config.column_configs`.

    Missing inputs are sampled, since mean imputation would inflate the slopes.
    """
    if not config.column_configs:
        return ()
    X_completed = joint.sample_completions(X, generate_seeds(len(X), config.seed)[:, None])[:, 0]
    fit = partial(
        fit_column_conditional,
        X,
        X_completed,
        layout,
        config.bandwidths,
        config.seed,
        weights=weights,
        workers=replace(workers, n_jobs=1, verbose=0),
    )
    conditionals = workers.map(fit, config.column_configs, "conditionals")
    return tuple(
        ExtrapolatedConditional(conditional, joint.trend, column, 0, inputs)
        if family == "parzen" and layout.numeric_mask[column] and len(inputs) == X.shape[1] - 1
        else conditional
        for (column, family, inputs), conditional in zip(
            config.column_configs, conditionals, strict=True
        )
    )


def fit_column_conditional(
    X: np.ndarray,
    X_completed: np.ndarray,
    layout: Layout,
    bandwidths: BandwidthConfig,
    seed: int,
    column_config: ConditionalConfig,
    weights: np.ndarray | None = None,
    workers: Workers = Workers(),  # noqa: B008 (it is frozen)
) -> Conditional:
    """Fit one column's conditional; `X_completed` is `X` with missing values sampled."""
    (column, family, inputs) = column_config
    observed_mask = ~np.isnan(X[:, column_config.column])
    weights = np.ones(len(X)) if weights is None else weights / weights.mean()
    if family in ("auto", "linear", "mixture"):
        columns = np.union1d(inputs, [column])
        subset_args = X.take(columns, axis=1), layout.take(columns), weights
        expert, _ = fit_joint_family(
            *subset_args, family, bandwidths.take_columns(columns), seed, workers
        )
        return ExpertConditional(expert, columns, column, int(layout.n_labels[column]))
    if isinstance(family, str) or not len(inputs):
        weights_and_groups = weights[observed_mask], find_float_duplicate_groups(X)[observed_mask]
        conditional = fit_parzen_conditional(
            X_completed[observed_mask],
            layout,
            column,
            inputs,
            bandwidths,
            None,
            seed,
            *weights_and_groups,
            workers=workers,
        )
        return calibrate_total(conditional)
    return fit_additive_noise_conditional(
        X_completed[observed_mask], layout, column, inputs, family, seed, weights[observed_mask]
    )
