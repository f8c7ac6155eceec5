"""The Markov blanket model of an encoded table, with the rows and scaling of its fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.distributions import ValueRange
from skmbm.models import defaults
from skmbm.models.base import TrainingRows
from skmbm.models.blanket.bandwidths import get_parzen_conditional
from skmbm.models.blanket.chain_scores import score_parzen_cells
from skmbm.models.blanket.config import ModelConfig
from skmbm.models.blanket.model import BlanketModel
from skmbm.models.blanket.support import Support
from skmbm.models.blanket.table_inference import TableInference
from skmbm.table import Column
from skmbm.table.duplicates import find_duplicate_groups
from skmbm.table.ranges import estimate_ranges
from skmbm.table.sampling import sample_rows
from skmbm.table.standardization import MAX_QUERY_DISTANCE, Standardizer, TableScaler


@dataclass(frozen=True)
class TableModel(TableInference):
    """A model whose inputs and outputs are matrices encoded by `Schema`.

    Attributes
    ----------
    support : Support
    rows, weights : ndarray
        The encoded training rows, or a weighted sample. They reproduce the fit.
    source_row_indices : ndarray
        For each row of `blanket.X_train`, its index in the matrix passed to `fit`.
    notes : tuple of str
        Messages about data that the fit excluded or subsampled.
    """

    support: Support
    rows: np.ndarray
    weights: np.ndarray
    source_row_indices: np.ndarray
    notes: tuple[str, ...]

    @classmethod
    def fit(
        cls,
        X: np.ndarray,
        columns: Sequence[Column],
        build_config: Callable[[np.ndarray], ModelConfig],
        workers: Workers,
        weights: np.ndarray | None = None,
        subsample: bool = True,
    ) -> TableModel:
        """Fit to the encoded `X`, or to a sample of a tall `X` if `subsample`.

        `build_config` receives the indices of the modelled columns.
        """
        n_labels = np.array([len(column.labels) for column in columns])
        check_size_limits(columns)
        full_config = build_config(np.arange(len(columns)))
        max_rows = defaults.choose_training_row_count(
            len(columns), full_config.bandwidths.max_kernels, bool(full_config.targets)
        )
        n_weighted_rows = len(X) if weights is None else np.count_nonzero(weights)
        source_row_indices, weights = sample_rows(
            X,
            n_labels,
            max_rows if subsample else len(X),
            full_config.seed,
            weights,
            keep_all_labels=True,
        )
        rows = X[source_row_indices]
        scaling = TableScaler.fit(rows, columns)
        standardizer = Standardizer(scaling, scaling.modeled_columns)
        notes = scaling.format_outlier_messages(columns)
        if len(rows) < n_weighted_rows:
            notes.append(
                f"The Markov blanket model was fitted to a weighted sample of {len(rows):,} of the "
                f"{n_weighted_rows:,} rows, which keeps rare labels and extreme values."
            )
        X_standardized = standardizer.transform_training_rows(rows)
        keep_mask = ~np.isnan(X_standardized).all(axis=1)
        blanket = BlanketModel.fit(
            X_standardized[keep_mask],
            standardizer.layout,
            weights[keep_mask],
            build_config(standardizer.active_columns),
            workers,
        )
        notes += _format_kernel_notes(
            blanket, [columns[column_index] for column_index in standardizer.active_columns]
        )
        ranges = estimate_ranges(scaling, columns, rows)
        support = Support.fit(rows, columns, scaling, ranges.limits)
        return cls(
            standardizer,
            blanket,
            ranges,
            support,
            rows,
            weights,
            source_row_indices[keep_mask],
            tuple(notes),
        )

    def predict_loo_means(self, row_indices: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        """Return the leave-one-out means of the numeric `columns`, observed in the given `rows`."""
        X_train = self.blanket.X_train
        group_ids = find_duplicate_groups(X_train)
        fractions = np.bincount(group_ids, self.blanket.weights)[group_ids] / len(X_train)
        is_empty = np.isnan(self.standardizer.transform_training_rows(self.rows)).all(axis=1)
        indices = row_indices - is_empty.cumsum()[row_indices]
        training_rows = TrainingRows(X_train[indices], group_ids[indices] * 1.0, fractions[indices])
        query_mask = np.tile(np.isin(self.active_columns, columns), (len(indices), 1))
        means = self.blanket.joint.predict_loo(training_rows, query_mask).means
        return self.unstandardize_rows(np.where(query_mask, means, 0))[:, columns]

    def get_scoring_ranges(self, column: int) -> ValueRange:
        """Return the ranges that censor the scores of the non-constant `column`."""
        return self.unbounded_ranges if self._has_parzen_conditional(column) else self.ranges

    def _has_parzen_conditional(self, column: int) -> bool:
        conditional = self.blanket.get_conditional(self.standardizer.get_active_index(column))
        return get_parzen_conditional(conditional) is not None

    def compute_log_densities(self, X: np.ndarray, workers: Workers) -> np.ndarray:
        """Return each observed cell's log density given the other cells, else NaN."""
        scaling = self.scaling
        is_parzen = scaling.nonconstant_mask & scaling.layout.numeric_mask
        is_parzen[is_parzen] = [
            self._has_parzen_conditional(j) for j in np.flatnonzero(is_parzen).tolist()
        ]
        result = self._score_columns(X, ~is_parzen, workers)
        if is_parzen.any():
            z_scores = np.where(is_parzen, X - scaling.means, np.nan)
            with np.errstate(over="ignore"):
                z_scores /= scaling.scales
            values = z_scores[:, self.active_columns].clip(-MAX_QUERY_DISTANCE, MAX_QUERY_DISTANCE)
            scores = score_parzen_cells(self.blanket, self.standardize_rows(X), values, workers)
            result[:, is_parzen] = scores[:, is_parzen[self.active_columns]]
            result[:, is_parzen] -= np.log(scaling.scales[is_parzen])
        return result


def _format_kernel_notes(blanket: BlanketModel, columns: Sequence[Column]) -> list[str]:
    max_kernels = blanket.config.bandwidths.max_kernels
    counts = (~np.isnan(blanket.X_train)).sum(axis=0)
    return [
        f"The Parzen conditional of column {columns[column].name!r} has kernels on a sample of "
        f"about {max_kernels:,} of its rows; see max_kernels."
        for column, family, _ in blanket.config.column_configs
        if family == "parzen" and counts[column] > max_kernels
    ]


def check_size_limits(columns: Sequence[Column]) -> None:
    """Raise ValueError if there are too many `columns`, or labels, to model."""
    n_labels = np.array([0 if column.passthrough else len(column.labels) for column in columns])
    if len(columns) > defaults.MAX_COLUMNS:
        raise ValueError(
            f"The table has {len(columns):,} columns, and the limit of a Markov blanket model "
            f"is {defaults.MAX_COLUMNS:,}."
        )
    if n_labels.sum() > defaults.MAX_LABELS:
        name = columns[int(n_labels.argmax())].name
        raise ValueError(
            f"The table has {n_labels.sum():,} labels to model, and the limit is "
            f"{defaults.MAX_LABELS:,}. Column {name!r} has the most: "
            "drop it or merge its rare labels."
        )
