"""The pilot chain, which chooses each conditional's transform, terms and priors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from skmbm.imputation.chain import GibbsChain
from skmbm.imputation.conditionals.base import ColumnSampler
from skmbm.imputation.conditionals.estimator import EstimatorSampler
from skmbm.imputation.conditionals.factory import ConditionalFactory
from skmbm.imputation.conditionals.normal import NormalSampler
from skmbm.imputation.conditionals.search import TermSearch, compute_nonlinearity_score
from skmbm.imputation.conditionals.terms import TermList
from skmbm.imputation.conditionals.tilt import TiltBatch
from skmbm.imputation.conditionals.tilted import TiltSampler
from skmbm.imputation.conditionals.transforms import ResidualTransform
from skmbm.imputation.constraints.update import ConstrainedUpdate
from skmbm.imputation.features.basis import ChainState, FeatureKind
from skmbm.imputation.features.neighbour_residuals import NeighbourResiduals

CHILD_SWEEP_COUNT = 3  # Sweeps in which a child regression recovers from the initial draws.
_NONLINEARITY_THRESHOLD = 0.5
# Correlations of an input with its normal score; an exponential variable has the first.
_NORMALITY_RANGE = 0.9, 0.94


class PilotChain:
    """A chain whose conditionals are fitted without a bootstrap."""

    def __init__(self, factory: ConditionalFactory, updates: Sequence[ConstrainedUpdate]) -> None:
        self._factory = factory
        self._state = factory.state
        self._samplers = [factory.create_sampler(update) for update in updates]
        self._chain = GibbsChain(
            factory.state, updates, self._samplers, factory.auxiliary_features, factory.rng
        )
        self._searches: dict[int, TermSearch] = {}

    @property
    def has_children(self) -> bool:
        """Whether a conditional depends on its previous draws through a child regression."""
        return any(sampler.children for sampler in self._samplers)

    def fit_samplers(self, mixing_sweep_count: int) -> list[ColumnSampler]:
        """Return a sampler for each update. The chain mixes in `mixing_sweep_count` sweeps."""
        self._refine_mean_regressions(4 * mixing_sweep_count)
        self._select_input_conditionals()
        for i, sampler in self._get_tilt_samplers().items():
            self._searches[i] = self._factory.create_term_search(sampler)
        self._run_search_sweep(TermSearch.fit_linear_terms)
        is_nonlinear = self._select_conditionals()
        self._run_search_sweep(TermSearch.update_priors)
        for _ in range(mixing_sweep_count - 3):
            self._run_search_sweep(TermSearch.fit)
        if mixing_sweep_count > 2:
            self._run_search_sweep(TermSearch.extend_terms if is_nonlinear else TermSearch.fit)
        for i, sampler in self._get_tilt_samplers().items():
            self._samplers[i] = sampler.adjust_for_leverage(self._state)
        return self._samplers

    def _select_conditionals(self) -> bool:
        """Replace or extend each linear tilt, and return whether any is nonlinear."""
        factory = self._factory
        score_tests = {i: self._compute_score_tests(i) for i in self._searches}
        table_score = compute_nonlinearity_score(list(score_tests.values()))
        is_nonlinear = False
        for i, sampler in self._get_tilt_samplers().items():
            score = max(table_score, self._compute_input_nonlinearity(sampler))
            if self._state.is_group_level(sampler.spec.column):  # Its inputs are group means.
                score = compute_nonlinearity_score([score_tests[i]])
            is_nonlinear |= score > 0
            is_linear = score < _NONLINEARITY_THRESHOLD and not sampler.children
            needs_density = self._chain.updates[i].plan.inverse_rule is not None
            if (
                is_linear
                and not needs_density
                and (normal := factory.create_normal_candidate(sampler))
                and normal.has_normal_residuals(self._state)
            ):
                self._samplers[i] = normal
                del self._searches[i]
                continue
            spec = factory.reweight_by_missingness_odds(sampler.spec, score)
            self._samplers[i] = sampler = replace(sampler, spec=spec)
            can_extrapolate = not score or sampler.children
            if can_extrapolate and sampler.transform.is_identity:
                self._samplers[i] = sampler = sampler.extend_tails(self._state)
                self._searches[i] = factory.create_term_search(sampler)
                batch = sampler.build_training_batch(self._state, spec.weights)
                self._searches[i].fit_linear_terms(self._state, batch)
                if score:  # The new grid may have other statistics.
                    score_tests[i] = self._compute_score_tests(i)
            if score:
                self._searches[i].add_terms(*score_tests[i])
        return is_nonlinear

    def _run_search_sweep(self, step: Callable[[TermSearch, ChainState, TiltBatch], None]) -> None:
        """Run a sweep that applies `step` to each tilt's term search."""
        state = self._state
        rng = self._chain.rng

        def refit(i: int) -> ColumnSampler:
            sampler = self._samplers[i]
            if not isinstance(sampler, TiltSampler):
                return sampler.sample_parameters(state, rng)
            sampler = sampler.sample_child_parameters(state, rng)
            search = self._searches[i]
            step(search, state, sampler.build_training_batch(state, sampler.spec.weights))
            discriminant = sampler.sample_discriminant(state, rng)
            return replace(sampler, tilt=search.tilt, rare_discriminant=discriminant)

        indices = [
            i
            for i, sampler in enumerate(self._samplers)
            if not isinstance(sampler, EstimatorSampler)
        ]
        self._chain.run_sweep(indices, refit)

    def _refine_mean_regressions(self, max_sweep_count: int) -> None:
        """Redraw the columns that have a mean regression until their residuals converge.

        The initial draws add noise to a nearly exact relation, which takes sweeps to remove.
        """
        for _ in range(max_sweep_count):
            samplers = {
                i: (sampler, sampler.transform.regression)
                for i, sampler in self._get_tilt_samplers().items()
                if isinstance(sampler.transform, ResidualTransform)
            }
            self._chain.run_sweep(samplers, self._samplers.__getitem__)
            has_improved = False
            for i, (sampler, regression) in samplers.items():
                refitted = TiltSampler.from_spec(self._state, sampler.spec, sampler.children)
                if isinstance(refitted.transform, ResidualTransform):
                    unexplained_fraction = refitted.transform.regression.unexplained_fraction
                    has_improved |= unexplained_fraction < 0.8 * regression.unexplained_fraction
                    self._samplers[i] = refitted
            if not has_improved:
                break

    def _select_input_conditionals(self) -> None:
        """Give each input of an outcome regression a normal conditional, if that passes its tests.

        The tests read imputed rows too, so those must come from the conditional under test.
        """
        tilts = {i: sampler for i, sampler in self._get_tilt_samplers().items() if sampler.children}
        candidates = {
            i: normal
            for i, tilt in tilts.items()
            if (normal := self._factory.create_normal_candidate(tilt))
        }
        for i, normal in candidates.items():
            self._samplers[i] = normal
        self._refine_children([i for i, sampler in enumerate(self._samplers) if sampler.children])
        rejected_indices = []
        for i in candidates:
            normal = cast(NormalSampler, self._samplers[i])
            if normal.has_normal_residuals(self._state):
                self._samplers[i] = normal.drop_insignificant_skew(self._state)
            else:
                self._samplers[i] = tilts[i]
                rejected_indices.append(i)
        self._refine_children(rejected_indices)

    def _refine_children(self, indices: Sequence[int]) -> None:
        """Redraw the inputs of outcome regressions, whose slopes the initial draws attenuate."""

        def refit(i: int) -> ColumnSampler:
            sampler = self._samplers[i]
            if isinstance(sampler, TiltSampler):
                return sampler.sample_child_parameters(self._state, self._chain.rng)
            return sampler.sample_parameters(self._state, self._chain.rng)

        for _ in range(CHILD_SWEEP_COUNT):
            self._chain.run_sweep(indices, refit)

    def _compute_score_tests(self, i: int) -> tuple[TermList, np.ndarray]:
        sampler = self._samplers[i]
        assert isinstance(sampler, TiltSampler)
        batch = sampler.build_training_batch(self._state, sampler.spec.weights)
        return self._searches[i].compute_score_tests(self._state, batch)

    def _compute_input_nonlinearity(self, sampler: TiltSampler) -> float:
        """Return a score in [0, 1]: 1 with neighbour residuals, else by the least normal input."""
        basis = self._state.basis
        input_mask = sampler.spec.input_mask.copy()
        if input_mask[
            self._factory.get_provider_mask(sampler.spec.column, NeighbourResiduals)
        ].any():
            return 1.0
        for child in sampler.children:
            input_mask[np.isin(basis.column_of_feature, list(child.model.response_columns))] = False
        columns = basis.column_of_feature[input_mask & (basis.kinds == FeatureKind.LINEAR)].tolist()
        min_normality = min((basis.get_numeric_grid(j).normality for j in columns), default=1.0)
        return float(np.interp(min_normality, _NORMALITY_RANGE, [1, 0]))

    def _get_tilt_samplers(self) -> dict[int, TiltSampler]:
        return {
            i: sampler
            for i, sampler in enumerate(self._samplers)
            if isinstance(sampler, TiltSampler)
        }
