"""The state and methods behind `groups`, `time`, `direction` and `periodic`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skmbm._runtime.random import draw_seed
from skmbm._runtime.validation import check_choice
from skmbm.diagnostics.cell_scores import InferenceModel
from skmbm.estimators.base import TableEstimator
from skmbm.estimators.parameters import get_fit_random_state
from skmbm.groups.chain_rows import TableGroups
from skmbm.groups.history import GroupHistory
from skmbm.groups.inference import GroupedInference, TableContext
from skmbm.groups.keys import KeyColumns, broadcast_group_labels
from skmbm.groups.level_inference import MultilevelInference
from skmbm.groups.levels import GroupHierarchy, GroupLevel, has_unique_times, parse_key_columns
from skmbm.groups.model import GroupedModel
from skmbm.groups.row_hashes import RowHashes, read_group_hashes
from skmbm.groups.series_limits import SeriesLimits
from skmbm.groups.series_rules import SeriesRule, find_series_rules
from skmbm.groups.training import GroupedTrainingData
from skmbm.models.blanket.calendar_model import CalendarInference
from skmbm.models.blanket.table_model import TableModel
from skmbm.rules import ConstraintSet, Rule
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.circular import CircularColumn, fit_circular_columns, wrap_model_inputs


class GroupedEstimator(TableEstimator):
    """Base class of `MarkovBlanketModel` that relates a table's rows to their groups and times."""

    groups: Hashable | list[Hashable] | None
    time: Hashable | None
    direction: str
    periodic: Mapping[Hashable, float] | None
    core_: TableModel
    rulebook_: ConstraintSet
    _keys = KeyColumns(None, None)
    _grouped_rows: GroupedTrainingData | None = None
    _grouped: GroupedModel | None = None
    _hierarchy: GroupHierarchy | None = None
    _group_history: GroupHistory | None = None
    _series_rules: Sequence[SeriesRule] = ()
    _circular_columns: Sequence[CircularColumn] = ()
    _calendar: CalendarInference | None = None
    _causal_after = np.inf  # Rows with a greater time read no later row.

    def _parse_keys(self, table: TableAdapter) -> list[int]:
        """Validate the parameters, clear the fitted groups, and return the grouping columns."""
        self._keys, group_columns = parse_key_columns(self.groups, self.time, table.names)
        direction = check_choice("direction", self.direction, ("auto", "past", "both"))
        if direction == "past" and self._keys.time is None:
            raise ValueError('direction="past" needs time=, the column that orders the rows.')
        self._grouped_rows = None
        self._hierarchy = None
        return group_columns

    def _fit_circular_columns(self, X_encoded: np.ndarray) -> None:
        self._circular_columns = fit_circular_columns(self.periodic, self.schema_, X_encoded)
        if any(circular.column == self._keys.time for circular in self._circular_columns):
            raise ValueError(f"time and periodic both name column {self.time!r}.")

    def _fit_groups(
        self,
        table: TableAdapter,
        X_encoded: np.ndarray,
        group_columns: list[int],
        constrained_columns: list[int],
        has_target: bool,
    ) -> np.ndarray:
        """Store the training groups, and return `X_encoded` with each level's constants filled."""
        self._keys.check_time(self.schema_)
        seed = draw_seed(get_fit_random_state(self))
        X_history = X_encoded  # Without values that are broadcast from later rows.
        if len(group_columns) > 1:
            X_encoded = X_encoded.copy()
            self._hierarchy = GroupHierarchy.fit(
                self.schema_, table, X_encoded, group_columns, self._keys.time, constrained_columns
            )
        group_hashes = self._read_group_hashes(table)
        key_column = self._keys.time
        if key_column is not None and not has_unique_times(
            group_hashes[0], X_encoded[:, key_column]
        ):
            key_column = None
        hashes = RowHashes.from_matrix(self._encode_validated(table), group_hashes, key_column)
        level_constants = [level.constant_columns for level in self._levels]
        self._group_history = GroupHistory.from_matrix(
            X_history, hashes, self._keys.time, key_column, level_constants
        )
        if self._keys.time is None or self.direction == "both":
            self._causal_after = np.inf
        elif self.direction == "past" or has_target:
            self._causal_after = -np.inf
        else:
            self._causal_after = float(np.nanmax(X_encoded[:, self._keys.time]))
        self._grouped_rows = GroupedTrainingData.from_matrix(
            X_encoded, self.schema_.names, hashes, self._keys.time, seed, constrained_columns
        )
        return X_encoded

    def _fit_series_rules(self, constrained_columns: list[int]) -> None:
        if self._grouped is None or self._keys.time is None:
            return
        excluded_columns = constrained_columns + [c.column for c in self._circular_columns]
        self._series_rules = find_series_rules(self._grouped, excluded_columns)

    def _describe_series_rules(self) -> list[Rule]:
        return [
            Rule((rule.column,), f"{self.schema_.names[rule.column]} {rule.describe()}")
            for rule in self._series_rules
        ]

    def _encode_table(self, X: Any) -> np.ndarray:
        return wrap_model_inputs(self._circular_columns, super()._encode_table(X))

    def _encode_validated(self, table: TableAdapter) -> np.ndarray:
        """Encode `table` without repeating the warnings about its column names."""
        return wrap_model_inputs(self._circular_columns, self.schema_.encode(table))

    def _compute_series_limits(
        self, table: TableAdapter, X_encoded: np.ndarray, bounds: np.ndarray, is_draw: bool = False
    ) -> SeriesLimits:
        """Return the limits from series rules. Cells of `X_encoded` that they fix may be filled."""
        rules = [rule for rule in self._series_rules if np.isnan(X_encoded[:, rule.column]).any()]
        if not rules:
            return SeriesLimits()
        model = self._get_inference_model(table, X_encoded)
        assert isinstance(model, GroupedInference)
        if is_draw:
            model = replace(model, context=model.context._replace(causal_after=np.inf))
        # Clipping would break a rule within the row.
        row_rules = *self.rulebook_.detected, *self.rulebook_.declared
        fixed_columns = {j for rule in row_rules for j in rule.columns}
        limits = SeriesLimits.from_table(rules, model, X_encoded, bounds, fixed_columns)
        # Later rows would read a filled cell, which the stored history does not have.
        filled_columns = range(X_encoded.shape[1]) if is_draw else fixed_columns
        limits.fill_determined_cells(X_encoded, filled_columns)
        return limits

    @property
    def _levels(self) -> Sequence[GroupLevel]:
        """The levels after the primary one."""
        return () if self._hierarchy is None else self._hierarchy.levels

    @property
    def _primary_columns(self) -> Sequence[int]:
        hierarchy = self._hierarchy
        return self._keys.passthrough_columns if hierarchy is None else hierarchy.primary_columns

    def _read_group_hashes(self, table: TableAdapter) -> list[np.ndarray]:
        key_columns = self._primary_columns, *(level.key_columns for level in self._levels)
        return [read_group_hashes(self.schema_, table, columns) for columns in key_columns]

    def _read_table_groups(self, table: TableAdapter, X_encoded: np.ndarray | None) -> TableGroups:
        """Identify the rows of `table`, which `X_encoded` encodes if it is given."""
        assert self._grouped is not None
        history = self._group_history or GroupHistory.create_empty(table.shape[1])
        # Series rules may have filled cells of `X_encoded`.
        if X_encoded is None or (self._series_rules and history.key_column is None):
            X_encoded = self._encode_validated(table)
        group_hashes = self._read_group_hashes(table)
        hashes = RowHashes.from_matrix(X_encoded, group_hashes, history.key_column)
        return TableGroups(self._grouped, history, self._levels, hashes)

    def _get_inference_model(
        self, table: TableAdapter, X_encoded: np.ndarray | None = None
    ) -> InferenceModel:
        """Return `core_`, combined with the calendar or with the groups of `table`."""
        if self._grouped is None:
            return self._calendar or self.core_
        model, history, _, hashes = self._read_table_groups(table, X_encoded)
        context = TableContext.from_hashes(hashes, history, self._causal_after)
        inference = GroupedInference.from_model(model, context)
        if self._hierarchy is None:
            return inference
        return MultilevelInference.from_primary(inference, self._hierarchy, hashes, history)

    def _fill_group_labels(self, table: TableAdapter) -> TableAdapter:
        """Impute group-constant labels that have no code from other rows of the group."""
        if self._grouped_rows is None:
            return table

        def find_group_values(codes: np.ndarray) -> np.ndarray:
            X_encoded = self._encode_validated(table)
            model = self._get_inference_model(table, X_encoded)
            assert isinstance(model, GroupedInference)
            padding = np.full(len(model.context.history_rows), np.nan)
            return model.find_group_values(X_encoded, np.append(codes, padding))

        return broadcast_group_labels(
            self.schema_, table, self._grouped_rows.constant_columns, find_group_values
        )
