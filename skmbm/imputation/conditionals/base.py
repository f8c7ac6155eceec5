"""The interface of a column's conditional, and the specification from which it is fitted."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from skmbm.imputation.constraints.restriction import Restriction
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.grids import ValueLimits
from skmbm.imputation.outcomes.regression import OutcomeRegression


class ConditionalSpec(NamedTuple):
    """The training rows, inputs and constraints of one conditional."""

    column: int
    limits: ValueLimits
    rows: np.ndarray
    weights: np.ndarray
    input_mask: np.ndarray  # over the features
    get_restriction: Callable[[ChainState, np.ndarray], Restriction] | None  # for any rows
    is_summand: bool = False  # whether a sum constraint confines the value to an interval

    def get_training_restriction(self, state: ChainState) -> Restriction | None:
        """Return the restriction of `rows`, or None if no rule restricts the column."""
        return self.get_restriction(state, self.rows) if self.get_restriction else None

    def reweight(self, factors: np.ndarray) -> ConditionalSpec:
        """Multiply `weights` by `factors`, and scale them to the resulting effective row count."""
        keep_mask = factors > 0
        weights = (self.weights * factors)[keep_mask]
        weights *= weights @ self.weights[keep_mask] / (weights @ weights)
        return self._replace(rows=self.rows[keep_mask], weights=weights)


class ColumnSampler(Protocol):
    """A conditional with one value of its parameters."""

    @property
    def spec(self) -> ConditionalSpec:
        """The conditional's training specification."""

    @property
    def children(self) -> tuple[OutcomeRegression, ...]:
        """The regressions whose likelihoods multiply the conditional."""

    def sample_parameters(self, state: ChainState, rng: np.random.Generator) -> ColumnSampler:
        """Draw new parameters, given the complete table in `state`."""

    def draw_values(
        self,
        state: ChainState,
        rows: np.ndarray,
        restriction: Restriction,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw the column in `rows`, subject to `restriction`."""
