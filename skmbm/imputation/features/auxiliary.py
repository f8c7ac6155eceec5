"""Auxiliary features: inputs of one conditional that are not expansions of a column."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.features.category_effects import fit_category_effects
from skmbm.imputation.features.contrasts import fit_contrasts
from skmbm.imputation.features.neighbour_residuals import fit_neighbour_residuals
from skmbm.imputation.outcomes.design import TermFeatures
from skmbm.imputation.outcomes.regression import OutcomeRegression
from skmbm.imputation.problem import ImputationProblem


class FeatureProvider(Protocol):
    """A source of auxiliary features for one column. All chains share it."""

    def is_usable(self, excluded_columns: Collection[int]) -> bool:
        """Return whether a conditional that must not read `excluded_columns` may use it."""

    def compute_features(self, state: ChainState, rng: np.random.Generator) -> np.ndarray:
        """Return (features, rows) of about unit scale. The feature count must not change."""


class ContextFeatures(NamedTuple):
    """The features that a chain's `context` samples from each row's group and time."""

    column: int
    n_columns: int  # of the table, without the variables of one-hot groups

    def is_usable(self, excluded_columns: Collection[int]) -> bool:
        """Return True: group and time effects are parameters of the chain."""
        return True

    def compute_features(self, state: ChainState, rng: np.random.Generator) -> np.ndarray:
        """Sample the features of `column`, given `state`."""
        assert state.context is not None
        return state.context.sample_features(state.values[: self.n_columns].T, self.column, rng).T


@dataclass(frozen=True)
class AuxiliaryFeatures:
    """For each column, its feature providers and the number of features from each."""

    providers: dict[int, list[FeatureProvider]]
    block_sizes: dict[int, list[int]]

    @classmethod
    def fit(
        cls,
        problem: ImputationProblem,
        state: ChainState,
        observed_mask: np.ndarray,
        columns: Sequence[int],
        group_level_columns: Collection[int],
        regressions: Sequence[OutcomeRegression],
        rng: np.random.Generator,
    ) -> AuxiliaryFeatures:
        """Fit the providers of `columns` on the initial completion `state`."""
        providers: dict[int, list[FeatureProvider]] = {j: [] for j in columns}
        row_level_columns = [j for j in columns if j not in group_level_columns]
        for j in row_level_columns:
            rows = np.flatnonzero(observed_mask[:, j])
            providers[j] += fit_category_effects(state, j, problem.variables[j], rows)
        for regression in regressions:
            features = TermFeatures(regression.nonlinear_design)
            for j in row_level_columns:
                input_mask = problem.variables[j].input_mask
                excluded_columns = [j, *(k for k in problem.variables if not input_mask[k])]
                is_input = j in regression.term_columns  # It has the likelihood instead.
                if features.design.terms and not is_input and features.is_usable(excluded_columns):
                    providers[j].append(features)
        for j, contrasts in fit_contrasts(problem, state, observed_mask, row_level_columns).items():
            providers[j].append(contrasts)
        for j, residuals in fit_neighbour_residuals(problem, columns).items():
            providers[j].append(residuals)
        for j in columns:
            if state.context is not None and j < len(problem.columns):
                providers[j].append(ContextFeatures(j, len(problem.columns)))
        block_sizes = {
            j: [len(provider.compute_features(state, rng)) for provider in providers[j]]
            for j in columns
        }
        return cls(providers, block_sizes)

    @property
    def feature_counts(self) -> dict[int, int]:
        """The total number of auxiliary features of each column."""
        return {j: sum(sizes) for j, sizes in self.block_sizes.items()}

    def select_features(
        self, state: ChainState, column: int, predicate: Callable[[FeatureProvider], bool]
    ) -> np.ndarray:
        """Return the mask of all features of `state` whose provider satisfies `predicate`."""
        mask = np.zeros(len(state.features), bool)
        is_selected = [predicate(provider) for provider in self.providers[column]]
        mask[state.basis.auxiliary_slices[column]] = np.repeat(
            is_selected, self.block_sizes[column]
        )
        return mask

    def refresh_features(self, state: ChainState, column: int, rng: np.random.Generator) -> None:
        """Recompute the auxiliary features of `column` in `state`."""
        start = state.basis.auxiliary_slices[column].start
        for provider, size in zip(self.providers[column], self.block_sizes[column], strict=True):
            state.features[start : start + size] = provider.compute_features(state, rng)
            start += size
