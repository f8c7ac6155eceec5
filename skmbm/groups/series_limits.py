"""Application of series rules to the fills, intervals and draws of one table."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from skmbm.groups.inference import GroupedInference, SortedRows
from skmbm.groups.series_rules import SeriesRule


class SeriesLimits(NamedTuple):
    """The rules of a model, evaluated on the sorted rows of one table and its history."""

    rules: Sequence[SeriesRule] = ()
    parts: Sequence[SortedRows] = ()
    values: Sequence[np.ndarray] = ()  # for each rule, its column in the table and the history
    limits: Sequence[np.ndarray] = ()  # for each rule, (2, rows); NaN where there is no limit
    fixed_columns: Collection[int] = ()  # their imputed values must not be adjusted

    @classmethod
    def from_table(
        cls,
        rules: Sequence[SeriesRule],
        model: GroupedInference,
        X: np.ndarray,
        bounds: np.ndarray,
        fixed_columns: Collection[int],
    ) -> SeriesLimits:
        """Compute the limits of the missing cells of the encoded `X`, within `bounds`."""
        history_rows = model.context.history_rows
        parts = list(model.sort_rows(X, len(X) + len(history_rows)))
        values = [np.append(X[:, rule.column], history_rows[:, rule.column]) for rule in rules]
        limits = np.empty((len(rules), 2, len(X)))
        for rule, column_values, column_limits in zip(rules, values, limits, strict=True):
            for part in parts:
                sorted_values = column_values[part.source_indices]
                if rule.column in fixed_columns and not part.is_causal:
                    # Its filled cells are inputs of rows that must not read later rows.
                    assert part.panel.keys.times is not None
                    sorted_values[part.panel.keys.times > model.context.causal_after] = np.nan
                column_limits[:, part.output_indices] = rule.compute_limits(
                    sorted_values, part.panel, part.is_causal
                )[:, part.output_mask].clip(*bounds[:, rule.column])
            column_limits[:, ~np.isnan(X[:, rule.column])] = np.nan
        return cls(rules, parts, values, list(limits), fixed_columns)

    def fill_determined_cells(self, X: np.ndarray, columns: Collection[int]) -> None:
        """Fill the cells of `columns` with equal limits in place; they then count as observed."""
        for rule, (lower, upper) in zip(self.rules, self.limits, strict=True):
            if rule.column in columns:
                np.copyto(X[:, rule.column], lower, where=lower == upper)

    def clear_determined_stds(self, stds: np.ndarray) -> np.ndarray:
        """Set the `stds` of the cells with equal limits to 0 in place, and return `stds`."""
        for rule, (lower, upper) in zip(self.rules, self.limits, strict=True):
            stds[lower == upper, rule.column] = 0.0
        return stds

    def clip_values(self, X_filled: np.ndarray) -> None:
        """Clip the imputed cells of `X_filled`, which may have leading axes, in place."""
        for rule, (lower, upper) in zip(self.rules, self.limits, strict=True):
            if rule.column not in self.fixed_columns:
                values = X_filled[..., rule.column]
                np.copyto(values, lower, where=values < lower)
                np.copyto(values, upper, where=values > upper)

    def adjust_draws(self, X_drawn: np.ndarray) -> np.ndarray:
        """Make `X_drawn` consistent with the limits and along each series in place; return it."""
        self.clip_values(X_drawn)
        for rule, values in zip(self.rules, self.values, strict=True):
            if rule.column in self.fixed_columns:
                continue
            draws = np.append(X_drawn[:, rule.column], values[len(X_drawn) :])
            for part in self.parts:
                # The history's missing cells have no draws.
                rows = np.flatnonzero(~np.isnan(draws[part.source_indices]))
                indices = part.source_indices[rows]
                draws[indices] = rule.adjust_draws(
                    draws[indices], values[indices], part.panel.take(rows)
                )
            X_drawn[:, rule.column] = draws[: len(X_drawn)]
        return X_drawn
