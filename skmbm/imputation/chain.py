"""The Gibbs sweep, which the pilot chain and the imputation chains share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from skmbm.imputation.conditionals.base import ColumnSampler
from skmbm.imputation.constraints.update import ConstrainedUpdate
from skmbm.imputation.features.auxiliary import AuxiliaryFeatures
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.shifts import SensitivityShift, revert_contradicted_rows


@dataclass
class GibbsChain:
    """A completed table, and the current conditional of each update."""

    state: ChainState
    updates: Sequence[ConstrainedUpdate]
    samplers: list[ColumnSampler]
    auxiliary_features: AuxiliaryFeatures
    rng: np.random.Generator

    def run_sweep(
        self,
        update_indices: Iterable[int],
        refit: Callable[[int], ColumnSampler],
        shifts: Mapping[int, SensitivityShift] | None = None,
    ) -> None:
        """For each index `i`, replace the conditional by `refit(i)` and draw its missing values."""
        refreshed_column = None
        for i in update_indices:
            update = self.updates[i]
            column = update.plan.column
            if column != refreshed_column:  # A column's updates cover disjoint rows.
                self.auxiliary_features.refresh_features(self.state, column, self.rng)
                refreshed_column = column
            self.samplers[i] = refit(i)
            update.draw_values(self.state, self.samplers[i], self.rng)
            update.broadcast_to_group(self.state)
            if shifts:
                self._apply_shift(i, shifts)

    def apply_shifts(self, shifts: Mapping[int, SensitivityShift]) -> None:
        """Apply each column's entry in `shifts` to its current draws."""
        for i in range(len(self.updates)):
            self._apply_shift(i, shifts)

    def _apply_shift(self, index: int, shifts: Mapping[int, SensitivityShift]) -> None:
        """Shift the draws of update `index`, and redraw the values that rules tie to them."""
        update = self.updates[index]
        shift = update.find_shift(self.state, shifts)
        if shift is None or not len(rows := update.rows[shift.amounts[update.rows].any(axis=1)]):
            return
        unshifted = self.state.values.take(rows, axis=1).T
        update.apply_shift(self.state, self.samplers[index], self.rng, shift)
        update.broadcast_to_group(self.state)
        if not update.rules:
            return
        changed_rows = rows
        if update.representative_rows is not None:
            changed_rows = np.flatnonzero(np.isin(update.representative_rows, rows))
        following = self.updates[index + 1 :], self.samplers[index + 1 :]
        for other, sampler in zip(*following, strict=True):
            if other.rules and len(outdated := other.find_outdated_rows(self.state, changed_rows)):
                other.draw_values(self.state, sampler, self.rng, rows=outdated)
                other.broadcast_to_group(self.state)
        revert_contradicted_rows(update.problem, self.state, rows, unshifted)
        update.broadcast_to_group(self.state)
