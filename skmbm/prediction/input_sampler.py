"""Completed copies of an input table, for an estimator that rejects missing values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing as take_rows  # Public and documented, despite its name.

from skmbm._runtime.parallel import split_row_blocks
from skmbm.models.blanket.support import Support
from skmbm.models.blanket.table_model import TableModel
from skmbm.table import Schema


@dataclass(frozen=True)
class InputSampler:
    """Fills missing values with samples, preserving the table's type and dtypes.

    Attributes
    ----------
    table_model : TableModel
        The model of the inputs followed by the targets.
    schema : Schema
        The schema of the inputs.
    support : Support
    """

    table_model: TableModel
    schema: Schema
    support: Support

    @classmethod
    def from_table_model(
        cls, table_model: TableModel, input_schema: Schema, full_schema: Schema
    ) -> InputSampler:
        """Bound integer columns by their training range, since they may be used as codes."""
        is_integer = np.array([column.is_integer for column in full_schema.columns])
        training_range = np.array([table_model.scaling.data_min, table_model.scaling.data_max])
        bounds = np.where(is_integer, training_range, table_model.support.bounds)
        return cls(table_model, input_schema, table_model.support._replace(bounds=bounds))

    def sample_completions(self, X: Any, encoded: np.ndarray, seeds: np.ndarray) -> Any:
        """Return a table with one completed copy of each row of `X` per entry of `seeds`."""
        rows = self.table_model.standardize_rows(encoded)
        batches = split_row_blocks(len(rows), self.table_model.blanket.batch_size)
        samples = np.concatenate(
            [
                self.table_model.blanket.draw_completions(rows[batch], seeds[batch])
                for batch in batches
            ]
        )
        completed = self.support.project_samples(
            self.table_model.unstandardize_rows(samples.reshape(seeds.size, -1))
        )
        X_repeated = take_rows(X, np.repeat(np.arange(len(rows)), seeds.shape[1]))
        completed_inputs = completed[:, : len(self.schema.columns)].copy()
        return self.schema.complete(X_repeated, completed_inputs, keep_dtypes=True)
