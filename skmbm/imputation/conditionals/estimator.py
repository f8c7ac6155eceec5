"""The conditional of a column whose family is a Parzen window or a user's estimator."""

from dataclasses import dataclass, replace

import numpy as np

from skmbm._runtime.random import generate_seeds
from skmbm.imputation.conditionals.base import ConditionalSpec
from skmbm.imputation.constraints.restriction import Restriction, sample_by_rejection
from skmbm.imputation.features.basis import ChainState
from skmbm.imputation.grids import NumericGrid
from skmbm.models.blanket.config import ConditionalConfig, fit_column_conditional
from skmbm.models.blanket.table_model import TableModel
from skmbm.models.conditional import Conditional


@dataclass(frozen=True)
class EstimatorSampler:
    """A Parzen conditional or a user's estimator, fitted once in each chain to resampled rows."""

    spec: ConditionalSpec
    table_model: TableModel
    column_config: ConditionalConfig
    conditional: Conditional | None = None
    atom_span: tuple[float, float] = (0.0, 0.0)  # the range of draws mapped to the atom
    children: tuple[()] = ()

    def sample_parameters(self, state: ChainState, rng: np.random.Generator) -> EstimatorSampler:
        """Fit to a bootstrap sample of the rows that observe the column."""
        if self.conditional is not None:
            return self
        column, _, rows, weights, *_ = self.spec
        values = state.values[column]
        blanket = self.table_model.blanket
        row_indices = rng.choice(
            rows, min(len(rows), len(blanket.X_train)), p=weights / weights.sum()
        )
        if not np.ptp(values[row_indices]):  # A classifier and its folds need two distinct values.
            row_indices = np.r_[row_indices, rows[np.argsort(values[rows])[[0, -1]]]]
        table = self._standardize_rows(state, row_indices)
        seed = int(rng.integers(2**31))
        conditional = fit_column_conditional(
            table, table, blanket.layout, blanket.config.bandwidths, seed, self.column_config
        )
        grid = state.basis.grids[column]
        span = self.atom_span
        if isinstance(grid, NumericGrid) and not np.isnan(grid.atom) and not conditional.n_labels:
            draws = conditional.sample_values(table, generate_seeds(len(row_indices), seed))
            drawn = np.r_[-np.inf, np.sort(draws)[1:], np.inf]
            span = (
                drawn[(values[row_indices] < grid.atom).sum()],
                drawn[(values[row_indices] <= grid.atom).sum()],
            )
        return replace(self, conditional=conditional, atom_span=span)

    def draw_values(
        self,
        state: ChainState,
        rows: np.ndarray,
        restriction: Restriction,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw the column in `rows` by rejection sampling, subject to `restriction`."""
        conditional = self.conditional
        assert conditional is not None
        column = self.spec.column
        table = self._standardize_rows(state, rows)
        result = np.empty(len(rows))

        def propose(pending: np.ndarray) -> np.ndarray:
            seeds = rng.integers(2**64, size=len(pending), dtype=np.uint64)
            table[pending, self.column_config.column] = drawn = conditional.sample_values(
                table[pending], seeds
            )
            values = self.spec.limits.round(
                self.table_model.unstandardize_rows(table[pending])[:, column]
            )
            if self.atom_span[0] < self.atom_span[1]:
                is_atom = (self.atom_span[0] <= drawn) & (drawn < self.atom_span[1])
                values[is_atom] = getattr(state.basis.grids[column], "atom", np.nan)
            result[pending] = values
            lower, upper, log_odds = restriction.take(pending)
            probabilities = 1.0 * ((lower <= values) & (values <= upper))
            if log_odds is not None:
                relative_log_odds = log_odds[0] - log_odds[0].max(axis=1, keepdims=True)
                probabilities *= np.exp(relative_log_odds[log_odds[1], values.astype(np.intp)])
            return probabilities

        rejected = sample_by_rejection(propose, len(rows), rng)
        if restriction.log_odds is not None:
            log_odds_table, table_indices = restriction.log_odds
            result[rejected] = log_odds_table.argmax(axis=1)[table_indices[rejected]]
        return self.spec.limits.round_and_clip(result, *restriction[:2])

    def _standardize_rows(self, state: ChainState, rows: np.ndarray) -> np.ndarray:
        matrix = state.values[: len(self.table_model.scaling.means), rows].T
        return np.nan_to_num(self.table_model.standardize_rows(matrix))
