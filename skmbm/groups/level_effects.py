"""Random intercepts and constant columns at each level of grouping, for a chain of imputations.

A column has an `InterceptModel`, whose terms are its inputs and their group means.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from skmbm.groups.intercept_model import Grouping, InterceptModel, InterceptState
from skmbm.models.indicators import IndicatorEncoder, fit_indicators
from skmbm.table.standardization import TableScaler

_BURN_IN_ITERATION_COUNT = 3


class LevelCodes(NamedTuple):
    """The group of each row at one level, and the table's columns that are constant there."""

    labels: np.ndarray
    constant_columns: np.ndarray


@dataclass(frozen=True)
class LevelModels:
    """The `InterceptModel` of some columns, which all chains on one table share.

    Attributes
    ----------
    models : dict
    level_indices : dict
        For each column, the indices of the levels at which it has intercepts.
    representative_rows : dict
        For each constant column, modelled or not, the first row of each row's group.
    """

    models: dict[int, InterceptModel]
    level_indices: dict[int, list[int]]
    representative_rows: dict[int, np.ndarray]

    @classmethod
    def from_features(
        cls,
        features: np.ndarray,
        column_of_dimension: np.ndarray,
        levels: Sequence[LevelCodes],
        columns: Iterable[int],
    ) -> LevelModels:
        """Build the models of `columns`. One that is constant at several `levels` has the last."""
        groupings = [Grouping.from_labels(level.labels) for level in levels]
        column_units = {
            column: grouping
            for level, grouping in zip(levels, groupings, strict=True)
            for column in level.constant_columns.tolist()
        }
        rows = Grouping(np.arange(len(features)))
        models = {}
        level_indices = {}
        for column in columns:
            units = column_units.get(column, rows)
            indices = [k for k, grouping in enumerate(groupings) if units.is_nested_in(grouping)]
            level_indices[column] = indices
            models[column] = InterceptModel.from_features(
                features, column_of_dimension == column, units, [groupings[k] for k in indices]
            )
        representative_rows = {j: g.representative_rows for j, g in column_units.items()}
        return cls(models, level_indices, representative_rows)


class LevelEffects:
    """One chain's state for `LevelModels`."""

    def __init__(self, level_models: LevelModels) -> None:
        self.level_models = level_models
        self._states: dict[int, InterceptState] = {}

    def get_representative_rows(self, column: int) -> np.ndarray | None:
        """Return the first row of each row's group if `column` is constant, else None."""
        return self.level_models.representative_rows.get(column)

    def sample_offsets(
        self, features: np.ndarray, column: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the (rows, dimensions) effect on `column` of all levels except the first."""
        offsets = np.zeros((len(features), 1))
        if not (indices := self.level_models.level_indices.get(column)):
            return offsets
        model = self.level_models.models[column]
        effects = self._sample_effects(model.compute_inputs(features), features, column, rng)[1]
        for index, effect in zip(indices, effects, strict=True):
            offsets = offsets + effect[model.units.codes] * (index > 0)
        return offsets

    def sample_features(
        self, features: np.ndarray, column: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the mean of `column` given its intercepts and, if it is constant, its inputs."""
        if (model := self.level_models.models.get(column)) is None:
            return np.empty((len(features), 0))
        inputs = model.compute_inputs(features)
        blocks = [inputs if column in self.level_models.representative_rows else inputs[:, :0]]
        if model.levels:
            blocks.append(self._sample_effects(inputs, features, column, rng)[0])
        return np.hstack(blocks)[model.units.codes]

    def _sample_effects(
        self, inputs: np.ndarray, features: np.ndarray, column: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        model = self.level_models.models[column]
        targets = features[:, model.target_mask][model.units.first_rows]
        if column not in self._states:
            self._states[column] = model.create_state(variance=1.0)
            for _ in range(_BURN_IN_ITERATION_COUNT):
                model.sample_effects(inputs, targets, self._states[column], rng)
        return model.sample_effects(inputs, targets, self._states[column], rng)


class LevelContext:
    """The `ChainContext` of rows that are independent given their groups' intercepts."""

    min_mixing_sweep_count = 0

    def __init__(
        self, expand_rows: Callable[[np.ndarray], np.ndarray], level_models: LevelModels
    ) -> None:
        self._expand_rows = expand_rows
        self._effects = LevelEffects(level_models)

    @classmethod
    def build_factory(
        cls, matrix: np.ndarray, scaler: TableScaler, columns: np.ndarray, levels: list[LevelCodes]
    ) -> Callable[[], LevelContext]:
        """Return a factory of contexts for the modelled `columns` of the incomplete `matrix`."""
        rows = scaler.transform_query_rows(matrix)[:, columns]
        indicators = fit_indicators(rows, scaler.layout.take(columns))
        level_models = LevelModels.from_features(
            indicators.expand_rows(rows),
            columns[indicators.column_of_dimension],
            levels,
            columns[np.isnan(rows).any(axis=0)].tolist(),
        )
        return partial(cls, partial(_expand_rows, scaler, columns, indicators), level_models)

    def get_representative_rows(self, column: int) -> np.ndarray | None:
        """Return the first row of each row's group if `column` is constant, else None."""
        return self._effects.get_representative_rows(column)

    def sample_features(
        self, matrix: np.ndarray, column: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the (rows, inputs) auxiliary features for the conditional of `column`."""
        return self._effects.sample_features(self._expand_rows(matrix), column, rng)


def _expand_rows(
    scaler: TableScaler, columns: np.ndarray, indicators: IndicatorEncoder, matrix: np.ndarray
) -> np.ndarray:
    return indicators.expand_rows(scaler.transform_query_rows(matrix)[:, columns])
