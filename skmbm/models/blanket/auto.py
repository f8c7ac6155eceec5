"""Fitting for ``conditional="auto"``: fit experts with a holdout, fit the gate, and refit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from skmbm._runtime.memory import call_cached
from skmbm._runtime.parallel import Workers
from skmbm.calibration.extrapolation import LinearTrend
from skmbm.calibration.stacking import GatePrior, ValidationResults, fit_softmax_gate
from skmbm.models.base import Expert, JointExpert
from skmbm.models.blanket.expert_fitting import ExpertSpec, ExpertTrainingData, build_expert_specs
from skmbm.models.blanket.gate import (
    build_gate_prior,
    compute_mean_weights,
    estimate_scale_factors,
    validate_experts,
)
from skmbm.models.blanket.mixture_of_experts import MixtureOfExperts
from skmbm.models.defaults import split_prediction_batches
from skmbm.models.indicators import compute_associations
from skmbm.models.parzen.bandwidth import BandwidthConfig
from skmbm.table.holdout import hold_out_targets, sample_holdout_mask
from skmbm.table.layout import Layout

HoldoutBlock = tuple[np.ndarray, np.ndarray, np.ndarray]  # (X_masked, X_true, holdout_mask)
_MAX_VALIDATED_LABEL_COUNT = 100


def fit_mixture_of_experts(
    X: np.ndarray,
    layout: Layout,
    weights: np.ndarray,
    duplicate_group_ids: np.ndarray,
    bandwidths: BandwidthConfig | None,
    seed: int,
    workers: Workers,
    targets: tuple[int, ...] = (),
) -> tuple[MixtureOfExperts, MixtureOfExperts, LinearTrend]:
    """Return the mixture of experts, its holdout model, and the linear trend.

    The trend extrapolates outside the training range. The holdout model is fitted
    without the holdout cells, which include `targets` in the rows of fold 0.
    `duplicate_group_ids` holds the index of each row's first duplicate. The
    nearest-neighbour expert is omitted if `bandwidths` is None.
    """
    holdout_mask = hold_out_targets(
        X,
        sample_holdout_mask(X, seed, duplicate_group_ids, weights),
        targets,
        seed,
        duplicate_group_ids,
    )
    if targets:  # A predictor never queries high-cardinality inputs, which cost most to validate.
        holdout_mask[:, : targets[0]] &= layout.n_labels[: targets[0]] <= _MAX_VALIDATED_LABEL_COUNT
    association_matrix = compute_associations(X, layout)
    training_data = ExpertTrainingData(
        X,
        layout,
        weights,
        duplicate_group_ids * 1.0,
        holdout_mask,
        association_matrix,
        seed,
        targets,
    )
    specs = build_expert_specs(training_data, bandwidths)
    holdout_experts, experts, validation_results = _fit_and_validate_experts(
        specs, training_data, workers
    )

    gate = fit_softmax_gate(validation_results, _build_prior(specs, layout), layout.numeric_mask)
    scale_factors = estimate_scale_factors(validation_results, gate, layout)
    total_weights = compute_mean_weights(gate, validation_results).sum(axis=1)
    sampler_index = int(np.argmax(total_weights * [spec.can_sample_rows for spec in specs]))
    mixture, holdout_mixture = (
        MixtureOfExperts(
            layout,
            tuple(expert.scale_variances(scale_factors) for expert in expert_group),
            gate,
            sampler_index,
        )
        for expert_group in (experts, holdout_experts)
    )
    linear_index = next(i for i, spec in enumerate(specs) if spec.is_linear)
    linear_expert = experts[linear_index]
    assert isinstance(linear_expert, JointExpert)
    columns, errors, uncertainties = validation_results
    blended_errors = gate.blend_outcomes(validation_results)[1]
    trend = LinearTrend.from_holdout_errors(
        linear_expert, X, columns, errors[linear_index], uncertainties[linear_index], blended_errors
    )
    return mixture, holdout_mixture, trend


def _fit_and_validate_experts(
    specs: list[ExpertSpec], training_data: ExpertTrainingData, workers: Workers
) -> tuple[list[Expert], list[Expert], ValidationResults]:
    """Return the holdout experts, the final experts, and the validation results.

    The `specs` that need initial imputations must come last.
    """
    first_stage_specs = [spec for spec in specs if not spec.needs_initial_imputations]
    expert_pairs, imputations, validation_results = call_cached(
        workers, _fit_first_stage, first_stage_specs, training_data, workers
    )
    blocks = _split_holdout_blocks(training_data)
    training_data = replace(
        training_data,
        initial_imputations=imputations[0],
        final_imputations=imputations[1],
        workers=workers,
    )
    for spec in specs[len(first_stage_specs) :]:
        expert_pairs.append(spec.fit(training_data))
        block_results = workers.map(
            partial(_validate_block, expert_pairs[-1][0]), blocks, "hidden cells"
        )
        validation_results = validation_results.concatenate_experts(
            ValidationResults.from_blocks(block_results)
        )
    return (
        [holdout_expert for holdout_expert, _ in expert_pairs],
        [expert for _, expert in expert_pairs],
        validation_results,
    )


def _fit_first_stage(
    specs: list[ExpertSpec], training_data: ExpertTrainingData, workers: Workers
) -> tuple[list[tuple[Expert, Expert]], np.ndarray, ValidationResults]:
    """Return the (holdout, final) experts without kernels, both imputations, and the validation."""
    expert_pairs = workers.map(partial(_fit_expert, training_data), specs, "mixtures")
    layout = training_data.layout
    blocks = _split_holdout_blocks(training_data)
    gate = _build_prior(specs, layout).mean
    holdout_mixture, mixture = (
        MixtureOfExperts(layout, group, gate, 0) for group in zip(*expert_pairs, strict=True)
    )
    imputations, block_results = zip(
        *workers.map(
            partial(_impute_and_validate_block, holdout_mixture, mixture), blocks, "hidden cells"
        ),
        strict=True,
    )
    validation_results = ValidationResults.from_blocks(block_results)
    return expert_pairs, np.concatenate(imputations, axis=1), validation_results


def _split_holdout_blocks(training_data: ExpertTrainingData) -> list[HoldoutBlock]:
    X_masked = training_data.X_masked
    row_slices = split_prediction_batches(np.isnan(X_masked), training_data.layout.n_labels)
    return [
        (X_masked[row_slice], training_data.X[row_slice], training_data.holdout_mask[row_slice])
        for row_slice in row_slices
    ]


def _build_prior(specs: Sequence[ExpertSpec], layout: Layout) -> GatePrior:
    return build_gate_prior(np.array([np.full(len(layout.n_labels), spec.bias) for spec in specs]))


def _fit_expert(training_data: ExpertTrainingData, spec: ExpertSpec) -> tuple[Expert, Expert]:
    return spec.fit(training_data)


def _impute_and_validate_block(
    holdout_mixture: MixtureOfExperts, mixture: MixtureOfExperts, block: HoldoutBlock
) -> tuple[np.ndarray, ValidationResults]:
    """Return the imputations of both mixtures, as (2, rows, columns), and the first's results."""
    X_masked, X_true, holdout_mask = block
    missing_mask = np.isnan(X_masked)
    experts = holdout_mixture.experts
    expert_moments = [expert.predict_moments(X_masked, missing_mask) for expert in experts]
    moments = holdout_mixture.combine_moments(expert_moments, missing_mask)
    imputations = np.stack([moments.get_point_estimates(mixture.layout)] * 2)
    if (is_incomplete := np.isnan(X_true).any(axis=1)).any():
        rows = X_true[is_incomplete]
        moments = mixture.predict_moments(rows, np.isnan(rows))
        imputations[1, is_incomplete] = moments.get_point_estimates(mixture.layout)
    return imputations, validate_experts(experts, expert_moments, X_true, holdout_mask)


def _validate_block(holdout_expert: Expert, block: HoldoutBlock) -> ValidationResults:
    X_masked, X_true, holdout_mask = block
    return validate_experts(
        [holdout_expert],
        [holdout_expert.predict_moments(X_masked, holdout_mask)],
        X_true,
        holdout_mask,
    )
