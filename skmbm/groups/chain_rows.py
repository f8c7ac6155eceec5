"""The rows that imputation chains run on in a grouped model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm._runtime.random import hash_row_seeds
from skmbm.groups.constant_columns import fill_constant_columns
from skmbm.groups.history import GroupHistory
from skmbm.groups.inference import TableContext
from skmbm.groups.intercept_model import Grouping
from skmbm.groups.level_effects import LevelCodes
from skmbm.groups.levels import GroupLevel
from skmbm.groups.model import GroupedModel
from skmbm.groups.panel_index import sort_panel
from skmbm.groups.row_hashes import RowHashes, convert_hashes_to_codes, number_duplicates
from skmbm.groups.sampler_effects import EffectModels, GroupEffects
from skmbm.groups.schedule import VisitSchedule


@dataclass(frozen=True)
class ChainGroups:
    """The grouped `model`, and the group code of each row of an imputation problem."""

    model: GroupedModel
    groups: np.ndarray
    schedule: VisitSchedule | None  # with no absent row
    other_levels: Sequence[LevelCodes]
    workers: Workers

    @property
    def is_grouped(self) -> bool:
        """Whether there are several groups, as opposed to one series."""
        return bool(np.ptp(self.groups))

    @property
    def constant_columns(self) -> np.ndarray:
        """The columns that are constant at any level."""
        level_columns = (level.constant_columns for level in self.other_levels)
        return np.concatenate([self.model.training_data.constant_columns, *level_columns])

    @property
    def is_nested(self) -> bool:
        """Whether each group lies within one group of every other level."""
        groups = Grouping.from_labels(self.groups)
        return all(
            not np.ptp(labels) or groups.is_nested_in(Grouping.from_labels(labels))
            for labels, _ in self.other_levels
        )

    def take(self, row_mask: np.ndarray) -> ChainGroups:
        """Return the groups of the rows in `row_mask`."""
        schedule = self.schedule and self.schedule.take(row_mask)
        levels = [level._replace(labels=level.labels[row_mask]) for level in self.other_levels]
        return replace(self, groups=self.groups[row_mask], schedule=schedule, other_levels=levels)

    def build_context_factory(self, matrix: np.ndarray) -> Callable[[], GroupEffects]:
        """Return a factory of each chain's group and time effects on `matrix`."""
        effect_models = EffectModels.from_model(
            self.model, matrix, self.groups, self.other_levels, self.workers
        )
        return partial(GroupEffects, effect_models)


class TableGroups(NamedTuple):
    """The `hashes` of a table's rows, and what a fitted model has stored about their groups."""

    model: GroupedModel
    history: GroupHistory
    levels: Sequence[GroupLevel]
    hashes: RowHashes

    def prepend_stored_rows(
        self, matrix: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[LevelCodes]]:
        """Return `matrix` preceded by stored rows that it lacks, and all rows' groups by level.

        The stored rows of the table's groups are always added, and those of other groups if the
        table is small. Other groups get negative codes. Constant columns are broadcast.
        """
        training_data = self.model.training_data
        level_constants = [training_data.constant_columns]
        level_constants += [level.constant_columns for level in self.levels]
        for index, columns in reversed(list(enumerate(level_constants))):
            context = TableContext.from_hashes(self.hashes, self.history, np.inf, index)
            rows = np.vstack(
                [
                    fill_constant_columns(matrix, columns, context.groups[: len(matrix)]),
                    context.history_rows,
                ]
            )
            matrix = fill_constant_columns(rows, columns, context.groups)[: len(matrix)]
        training_indices = np.flatnonzero(self._select_training_rows(matrix))
        hashes = training_data.hashes.take(training_indices)
        history_indices = self.history.select_rows(self.hashes)
        history_indices = history_indices[
            ~np.isin(self.history.hashes.rows[history_indices], hashes.rows)
        ]
        hashes = hashes.concatenate(self.history.hashes.take(history_indices))
        hashes = hashes.concatenate(self.hashes)
        stored_rows = np.vstack(
            [training_data.rows[training_indices], self.history.rows[history_indices]]
        )
        level_codes = []
        for index, columns in enumerate(level_constants):
            level_hashes = hashes.get_level(index)
            is_in_table = _find_shared_groups(level_hashes, self.hashes.get_level(index))
            # The table's value replaces a stored one.
            stored_rows[np.ix_(is_in_table[: len(stored_rows)], columns)] = np.nan
            codes = convert_hashes_to_codes(level_hashes)
            if not index:
                other_rows = np.flatnonzero(~is_in_table[: len(training_indices)])
                codes[other_rows] = -1 - training_data.groups[training_indices[other_rows]]
            level_codes.append(LevelCodes(codes, columns))
        matrix = np.vstack([stored_rows, matrix])
        for codes, columns in reversed(level_codes):
            matrix = fill_constant_columns(matrix, columns, codes)
        return matrix, level_codes[0].labels, level_codes[1:]

    def _select_training_rows(self, matrix: np.ndarray) -> np.ndarray:
        """Return the mask of the model's training rows that are added to `matrix`."""
        training_data = self.model.training_data
        stored = training_data.hashes
        is_in_table = _find_shared_groups(stored.groups, self.hashes.groups)
        is_related = np.zeros(len(is_in_table), bool)
        for stored_level, level in zip(stored.levels.T, self.hashes.levels.T, strict=True):
            is_related |= _find_shared_groups(stored_level, level)
        rows, training_rows = map(
            self.model.table_model.standardize_rows, (matrix, training_data.rows)
        )
        is_small = ((~np.isnan(rows)).sum(axis=0) < (~np.isnan(training_rows)).sum(axis=0)).any()
        # The table may hold a training group under another label, or without one.
        is_copied = np.isin(
            _hash_groups(training_rows, training_data.groups),
            _hash_groups(rows, convert_hashes_to_codes(self.hashes.groups)),
        )[training_data.groups]
        is_replaced = np.isin(stored.rows, self.hashes.rows)
        return np.where(is_in_table, ~is_replaced, (is_related | is_small) & ~is_copied)


def _find_shared_groups(hashes: np.ndarray, other_hashes: np.ndarray) -> np.ndarray:
    return np.isin(hashes, other_hashes) & (hashes != 0)


def _hash_groups(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Hash each group's `rows`. Duplicate groups are distinguished by occurrence number."""
    order, panel = sort_panel(rows, groups)
    return number_duplicates(np.add.reduceat(hash_row_seeds(rows, 0)[order], panel.group_starts))
