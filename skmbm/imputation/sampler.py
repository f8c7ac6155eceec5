"""The Gibbs sampler: a pilot chain that selects the conditionals, then one chain per table."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm._runtime.warning import warn_caller
from skmbm.imputation.chain import GibbsChain
from skmbm.imputation.conditionals.base import ColumnSampler
from skmbm.imputation.conditionals.estimator import EstimatorSampler
from skmbm.imputation.conditionals.factory import ConditionalFactory
from skmbm.imputation.conditionals.tilted import TiltSampler
from skmbm.imputation.constraints.feasibility import impute_censored_values, project_infeasible_rows
from skmbm.imputation.constraints.plan import plan_updates
from skmbm.imputation.constraints.update import ConstrainedUpdate
from skmbm.imputation.features.auxiliary import AuxiliaryFeatures
from skmbm.imputation.features.basis import ChainState, FeatureBasis
from skmbm.imputation.features.context import ChainContext
from skmbm.imputation.grids import CategoricalGrid, NumericGrid, ValueGrid
from skmbm.imputation.initialization import GaussianCopula
from skmbm.imputation.outcomes.design import collect_columns
from skmbm.imputation.outcomes.selection import find_regressions
from skmbm.imputation.pilot import CHILD_SWEEP_COUNT, PilotChain
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.shifts import SensitivityShift
from skmbm.rules import (
    ApplicabilityRule,
    CensoringRule,
)

_MAX_START_CORRELATION = 0.1  # Correlation with the initial state that may remain after one round.
_MAX_MIXING_SWEEP_COUNT = 15
_CENSORED_MIXING_SWEEP_COUNT = 6


class ChainResult(NamedTuple):
    """The output of one chain."""

    values: np.ndarray  # imputed values of the query rows, in row-major order
    traces: np.ndarray  # (sweeps, columns) the mean score of each column's draws


@dataclass(frozen=True)
class ImputationSampler:
    """The configuration that all chains have in common.

    Attributes
    ----------
    problem : ImputationProblem
    incomplete_state : ChainState
        The table with its missing values.
    copula : GaussianCopula
    updates : list of ConstrainedUpdate
    samplers : list of ColumnSampler
        The pilot chain's conditional for each update.
    update_groups : list of lists
        Indices of the updates whose columns are linked by rules. Each list keeps its order.
    auxiliary_features : AuxiliaryFeatures
    context_factory : callable or None
        Creates each chain's group and time effects.
    unpaired_mask : boolean ndarray of shape (columns, columns)
        Pairs of modelled columns that no training row observes together.
    mixing_sweep_count : int
        Number of sweeps after which a chain is nearly independent of its initial state.
    """

    problem: ImputationProblem
    incomplete_state: ChainState
    copula: GaussianCopula
    updates: list[ConstrainedUpdate]
    samplers: list[ColumnSampler]
    update_groups: list[list[int]]
    auxiliary_features: AuxiliaryFeatures
    context_factory: Callable[[], ChainContext] | None
    unpaired_mask: np.ndarray
    mixing_sweep_count: int

    @classmethod
    def fit(
        cls,
        problem: ImputationProblem,
        rng: np.random.Generator,
        shifted_columns: Sequence[int] = (),
        context_factory: Callable[[], ChainContext] | None = None,
    ) -> ImputationSampler:
        """Run the pilot chain."""
        matrix = impute_censored_values(problem, rng)
        training_mask = problem.weights > 0
        observed_mask = ~np.isnan(matrix) & training_mask[:, None]
        grids = {
            j: build_grid(
                problem, j, matrix[observed_mask[:, j], j], problem.weights[observed_mask[:, j]]
            )
            for j in problem.variables
        }
        unpaired_mask, mixing_sweep_count = _analyze_overlap(problem, observed_mask)
        copula = GaussianCopula.fit(
            grids, matrix, problem.weights, unpaired_mask, mixing_sweep_count
        )
        plan_groups = plan_updates(problem.missing_mask, problem.rules, grids, shifted_columns)
        context = context_factory() if context_factory else None
        updates = [
            ConstrainedUpdate.from_plan(problem, plan, rows, context)
            for plan_group in plan_groups
            for plan, rows in plan_group
        ]
        group_offsets = np.cumsum([0, *map(len, plan_groups)]).tolist()
        update_groups = [list(range(*span)) for span in itertools.pairwise(group_offsets)]
        incomplete_state = ChainState.from_matrix(FeatureBasis.from_grids(grids, {}), matrix)
        state = _initialize_state(problem, incomplete_state, updates, copula, rng)
        state.context = context
        sampled_columns = sorted({update.plan.column for update in updates})
        group_level_columns = {
            update.plan.column for update in updates if update.representative_rows is not None
        }
        regressions = find_regressions(problem, state, observed_mask, rng)
        auxiliary_features = AuxiliaryFeatures.fit(
            problem, state, observed_mask, sampled_columns, group_level_columns, regressions, rng
        )

        basis = FeatureBasis.from_grids(grids, auxiliary_features.feature_counts)
        state = ChainState.from_matrix(basis, state.values.T)
        state.context = context
        factory = ConditionalFactory(
            problem, state, observed_mask, auxiliary_features, regressions, rng
        )
        pilot = PilotChain(factory, updates)
        mixing_sweep_count = max(
            mixing_sweep_count,
            CHILD_SWEEP_COUNT * pilot.has_children,
            context.min_mixing_sweep_count if context else 0,
        )
        samplers = pilot.fit_samplers(mixing_sweep_count)
        _warn_if_incompatible(problem, updates, samplers)
        return cls(
            problem,
            ChainState.from_matrix(basis, matrix),
            copula,
            updates,
            samplers,
            update_groups,
            auxiliary_features,
            context_factory,
            unpaired_mask,
            mixing_sweep_count,
        )

    def run_chain(
        self,
        rng: np.random.Generator,
        n_sweeps: int,
        order: str = "fixed",
        shifts: Mapping[int, SensitivityShift] | None = None,
        shift_inside: bool = False,
        proper: bool = True,
    ) -> ChainResult:
        """Run one chain. If `proper` is False, it keeps the pilot chain's parameters.

        `shifts` apply only to the last draws or, if `shift_inside` is True, to all draws.
        """
        copula = self.copula.refit_bootstrap(rng) if proper else self.copula
        state = _initialize_state(self.problem, self.incomplete_state, self.updates, copula, rng)
        state.context = self.context_factory() if self.context_factory else None
        chain = GibbsChain(state, self.updates, list(self.samplers), self.auxiliary_features, rng)
        # Where only the initial states carry between-chain variance, the pilot chain's parameters
        # would remove it.
        refit_every_sweep = state.context is not None or self.unpaired_mask.any() or n_sweeps == 1

        def refit(sweep: int, i: int) -> ColumnSampler:
            sampler = chain.samplers[i]
            if isinstance(sampler, EstimatorSampler) or (proper and refit_every_sweep):
                return sampler.sample_parameters(state, rng)
            if not proper or not sweep:
                return sampler
            if not isinstance(sampler, TiltSampler):
                return sampler.sample_parameters(state, rng)
            # Refitting a tilt dominates the cost, so it runs every second sweep, from the pilot's.
            return self.samplers[i].sample_parameters(state, rng) if sweep % 2 else sampler

        traces = np.full((n_sweeps, len(state.values)), np.nan)
        for sweep in range(n_sweeps):
            update_order = self._get_update_order(order, rng)
            chain.run_sweep(update_order, partial(refit, sweep), shifts if shift_inside else None)
            if sweep in (1, n_sweeps - 1):
                project_infeasible_rows(self.problem, state)
            traces[sweep] = self._compute_trace_means(state)
        if shifts and not shift_inside:
            chain.apply_shifts(shifts)
        query_index = self.problem.query_slice, slice(len(self.problem.columns))
        return ChainResult(
            state.values.T[query_index][self.problem.missing_mask[query_index]], traces
        )

    def _get_update_order(self, order: str, rng: np.random.Generator) -> list[int]:
        group_indices = np.arange(len(self.update_groups))
        return [
            i
            for k in (group_indices if order == "fixed" else rng.permutation(group_indices))
            for i in self.update_groups[k]
        ]

    def _compute_trace_means(self, state: ChainState) -> np.ndarray:
        sums, counts = np.zeros((2, len(state.values)))
        for update in self.updates:
            column = update.plan.column
            sums[column] += np.add.reduce(
                state.features[state.basis.feature_slices[column].start].take(update.rows)
            )
            counts[column] += len(update.rows)
        return sums / np.where(counts > 0, counts, np.nan)


def _warn_if_incompatible(
    problem: ImputationProblem,
    updates: Sequence[ConstrainedUpdate],
    samplers: Sequence[ColumnSampler],
) -> None:
    """Warn of each input of an analysis model that is drawn without the model's likelihood."""
    names = problem.column_names
    for model in problem.analyses:
        term_columns = collect_columns(model.terms)
        columns = {
            names[j]
            for update, sampler in zip(updates, samplers, strict=True)
            if not update.plan.inverse_rule
            and model.response_columns.isdisjoint(update.updated_columns)
            and not any(child.model is model for child in sampler.children)
            for j in term_columns.intersection(update.updated_columns)
        }
        if columns:
            warn_caller(
                f"The analysis {model.format_formula(names)!r} is not used to draw "
                f"{', '.join(map(repr, sorted(columns)))}, so its nonlinear terms may be biased. "
                "It cannot be used for a column that is constant within groups, has a Parzen or "
                "estimator conditional, or that blankets or applies keep from reading its columns."
            )


def _initialize_state(
    problem: ImputationProblem,
    incomplete_state: ChainState,
    updates: Sequence[ConstrainedUpdate],
    copula: GaussianCopula,
    rng: np.random.Generator,
) -> ChainState:
    """Complete a copy of `incomplete_state` with a draw from `copula`."""
    state = incomplete_state.copy()
    missing_mask = problem.missing_mask
    for column, values in copula.draw_missing_values(rng).items():
        rows = np.isnan(incomplete_state.values[column]).nonzero()[0]
        is_drawn = missing_mask[:, column][rows]
        state.set_values(column, rows[is_drawn], values[is_drawn])
    for update in updates:
        if update.rules:
            update.assign_values(state, update.rows, state.values[update.plan.column, update.rows])
        update.broadcast_to_group(state)
    return state


def build_grid(
    problem: ImputationProblem, column: int, values: np.ndarray, weights: np.ndarray
) -> ValueGrid:
    """Return the base distribution of `column`, from its observed `values` and their `weights`."""
    variable = problem.variables[column]
    if variable.n_categories and not variable.ordered:
        return CategoricalGrid.from_codes(values, weights, variable.n_categories)
    return NumericGrid.from_values(values, weights, variable.limits)


def _analyze_overlap(
    problem: ImputationProblem, observed_mask: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the mask of pairs never observed together, and the mixing time in sweeps.

    A fraction of a conditional's training inputs are draws of the previous sweep, so the
    autocorrelation between sweeps is approximately that fraction. The mixing time is rounded down,
    since a chain starts near its stationary distribution and lacks only the parameters' variance.
    """
    modeled_mask = np.isin(np.arange(observed_mask.shape[1]), list(problem.variables))
    observed_indicators, missing_indicators = (
        mask.astype(np.float32) for mask in (observed_mask, problem.missing_mask)
    )
    joint_counts = observed_indicators.T @ observed_indicators
    observed_missing_counts = observed_indicators.T @ missing_indicators
    unpaired_mask = (
        (joint_counts == 0)
        & (observed_missing_counts + observed_missing_counts.T > 0)
        & modeled_mask
        & modeled_mask[:, None]
    )
    # A missing value may be an inapplicable one.
    for rule in problem.constraints.get_rules(ApplicabilityRule):
        unpaired_mask[rule.column] = unpaired_mask[:, rule.column] = False
    has_missing = problem.missing_mask.any(axis=0) & modeled_mask
    imputed_fractions = (observed_missing_counts / (joint_counts + observed_missing_counts + 3))[
        np.ix_(has_missing, has_missing)
    ][~unpaired_mask[np.ix_(has_missing, has_missing)]]
    if has_missing.sum() < 2 and not problem.rules:
        return unpaired_mask, 0
    mixing_sweep_count = np.log(_MAX_START_CORRELATION) / np.log(
        max(imputed_fractions.max(initial=0), 1e-3)
    )
    min_sweep_count = (
        _CENSORED_MIXING_SWEEP_COUNT if problem.constraints.get_rules(CensoringRule) else 1
    )
    return unpaired_mask, int(np.clip(mixing_sweep_count, min_sweep_count, _MAX_MIXING_SWEEP_COUNT))
