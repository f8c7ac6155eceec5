"""Predictions that read the weekday, hour and season of a table's dates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import chdtrc

from skmbm._runtime.parallel import Workers
from skmbm.models.blanket.table_inference import BatchPredictor, MomentConverter, TableInference
from skmbm.models.blanket.table_model import TableModel
from skmbm.models.defaults import MAX_COLUMNS
from skmbm.numerics.linear import invert_regularized
from skmbm.table import Column
from skmbm.table.calendar import CalendarEncoder

_SIGNIFICANCE_LEVEL = 1e-3  # For each cycle, over all columns.
_MIN_EXPLAINED_FRACTION = 0.01  # A weaker cycle is not worth a second fit.


@dataclass(frozen=True)
class CalendarInference(TableInference):
    """Inference on encoded rows by a model that also has their calendar features as columns.

    The inherited fields are those of the model without the calendar.

    Attributes
    ----------
    encoder : CalendarEncoder
    model : TableModel
        Fitted to the same rows, followed by the features of `encoder`.
    """

    encoder: CalendarEncoder
    model: TableModel

    @classmethod
    def fit(
        cls, table_model: TableModel, columns: Sequence[Column], workers: Workers
    ) -> CalendarInference | None:
        """Extend `table_model` by the cycles on which a column depends, or return None."""
        config = table_model.blanket.config
        # These settings specify the model or its inputs.
        if (
            config.column_configs
            or config.family == "linear"
            or config.bandwidths.fixed is not None
        ):
            return None
        encoder = _select_cycles(table_model, columns)
        all_columns = (*columns, *encoder.build_columns(columns))
        if not len(columns) < len(all_columns) <= MAX_COLUMNS:
            return None
        rows = np.c_[table_model.rows, encoder.transform(table_model.rows)]
        model = TableModel.fit(
            rows, all_columns, lambda _: config, workers, table_model.weights, subsample=False
        )
        return cls(
            table_model.standardizer, table_model.blanket, table_model.ranges, encoder, model
        )

    def append_calendar(self, X: np.ndarray) -> np.ndarray:
        """Return the encoded `X` followed by its calendar features."""
        return np.c_[X, self.encoder.transform(X)]

    def format_note(self, columns: Sequence[Column]) -> str:
        """Return a note that names the cycles."""
        pairs = zip(self.encoder.date_columns, self.encoder.cycles, strict=True)
        cycles = ", ".join(f"the {cycle} of {columns[j].name!r}" for j, cycle in pairs)
        return f"The other columns are predicted from {cycles} too."

    def _assign_moments(
        self, X: np.ndarray, column_mask: np.ndarray, convert: MomentConverter, workers: Workers
    ) -> None:
        X_extended = self.append_calendar(X)
        extended_mask = np.pad(column_mask, (0, len(self.model.active_columns) - len(column_mask)))
        convert = partial(_convert_first_columns, convert, X.shape[1], len(column_mask))
        self.model._assign_moments(X_extended, extended_mask, convert, workers)
        X[:] = X_extended[:, : X.shape[1]]

    def _predict_distribution(
        self, X: np.ndarray, column: int, row_indices: np.ndarray, workers: Workers
    ) -> BatchPredictor:
        rows = X[row_indices]
        rows[:, column] = np.nan  # A date must not be predicted from its own calendar.
        return self.model._predict_distribution(
            self.append_calendar(rows), column, np.arange(len(rows)), workers
        )


def _convert_first_columns(
    convert: MomentConverter,
    column_count: int,
    active_count: int,
    X: np.ndarray,
    points: np.ndarray,
    variances: np.ndarray,
) -> np.ndarray:
    values = convert(X[:, :column_count], points[:, :active_count], variances[:, :active_count])
    return np.c_[values, X[:, column_count:]]


def _select_cycles(table_model: TableModel, columns: Sequence[Column]) -> CalendarEncoder:
    """Return the encoder of the cycles that explain part of a column, beyond a trend."""
    candidates = CalendarEncoder.fit(table_model.rows, columns)
    if not candidates.cycles or not (responses := _build_responses(table_model, columns)).size:
        return CalendarEncoder()
    selected = []
    for column, units_per_day, cycle in zip(*candidates, strict=True):
        encoder = CalendarEncoder((column,), (units_per_day,), (cycle,))
        times = table_model.rows[:, column]
        has_time = ~np.isnan(times)
        features = encoder.transform(table_model.rows[has_time])
        if cycle == "weekday":
            features = 1.0 * (features == np.unique(features)[1:])
        if _has_effect(features, times[has_time], responses[has_time]):
            selected.append((column, units_per_day, cycle))
    return CalendarEncoder(*zip(*selected, strict=True))


def _build_responses(table_model: TableModel, columns: Sequence[Column]) -> np.ndarray:
    """Return the columns other than dates, and their residuals on each other; 0 if missing."""
    rows = table_model.standardizer.transform_training_rows(table_model.rows)
    blocks = [np.zeros((len(rows), 0))]
    for values, j in zip(rows.T, table_model.active_columns, strict=True):
        if columns[j].labels:  # Indicators of the most frequent labels, up to one for each weekday.
            counts = np.bincount(values[~np.isnan(values)].astype(np.intp))
            codes = np.argsort(-counts, kind="stable")[: min(len(counts) - 1, 7)]
            indicators = np.where(np.isnan(values[:, None]), np.nan, values[:, None] == codes)
            blocks.append(indicators - counts[codes] / counts.sum())
        elif not columns[j].is_date:
            blocks.append(values[:, None])
    responses = np.hstack(blocks)
    centered = np.nan_to_num(responses)
    if not 0 < 2 * centered.shape[1] < len(rows):
        return centered
    residuals = centered @ invert_regularized(centered.T @ centered, 1.0)
    return np.c_[centered, np.where(np.isnan(responses), 0, residuals)]


def _has_effect(features: np.ndarray, times: np.ndarray, responses: np.ndarray) -> bool:
    """Test whether `features` explain any column of `responses`, given a trend in `times`."""
    design = np.c_[np.ones(len(times)), (times - times.mean()) / times.std(), features]
    basis = np.linalg.qr(design).Q
    effects = basis.T @ responses
    explained = (effects[2:] ** 2).sum(axis=0)
    total = (responses**2).sum(axis=0) - (effects[:2] ** 2).sum(axis=0)
    fraction = (explained / np.where(total > 0, total, np.inf)).max()
    p_value = chdtrc(features.shape[1], len(times) * fraction) * responses.shape[1]
    return bool(fraction > _MIN_EXPLAINED_FRACTION and p_value < _SIGNIFICANCE_LEVEL)
