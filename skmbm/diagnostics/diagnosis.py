"""The diagnosis of a fitted model: chain statistics and held-out accuracy, by column."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.diagnostics.formatting import format_metric_table
from skmbm.diagnostics.holdout import create_holdout_folds, measure_accuracy
from skmbm.diagnostics.mixing import (
    create_overdispersed_states,
    measure_mixing,
    select_sparsest_rows,
)
from skmbm.diagnostics.redraws import Redraws
from skmbm.models.blanket.chain_config import ChainConfig
from skmbm.models.blanket.table_model import TableModel
from skmbm.table import Column

_MAX_ROW_COUNT = 20_000  # A larger X is subsampled.
_MAX_R_HAT = 1.2
_MAX_EIGENVALUE = 0.9
_MAX_ORDER_EFFECT = 0.2
_METRIC_FORMATS = {
    "r_hat": ".2f",
    "effective_size": ".0f",
    "second_eigenvalue": ".3f",
    "order_effect": ".2f",
    "n_hidden": ".0f",
    "error": ".3g",
    "baseline_error": ".3g",
    "coverage": ".2f",
}


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """Result of `MarkovBlanketModel.diagnose`. Each array has one entry for each column.

    An entry is NaN where there was nothing to measure, as in a constant column.

    Attributes
    ----------
    columns : tuple
        The columns' names.
    r_hat : ndarray
        Split R-hat, which approaches 1 as the chains converge. It and the next three are NaN for
        a column without missing values, unless the whole table is complete.
    effective_size : ndarray
        The effective sample size of the chains of one row.
    second_eigenvalue : ndarray
        Of one sweep, estimated from the column's autocorrelation. An error in the conditionals
        can grow by a factor that is proportional to 1 / (1 - this).
    order_effect : ndarray
        The largest change beyond Monte Carlo error, in standard deviations, in a cell's mean or
        its product with another when the columns are updated from right to left. It is 0 for
        conditionals that come from one joint distribution.
    n_hidden : ndarray
        The number of observed cells that were held out.
    error, baseline_error : ndarray
        Root mean squared error in those cells, or the misclassification rate, for the model and
        for the training mean or most frequent label.
    coverage : ndarray
        The fraction of held-out numeric values inside their central interval of probability
        `level`.
    level : float
    uses_chains : ndarray
        Whether the model's predictions for the column come from Gibbs chains.
    traces : dict
        For each column that was sampled, its values in one row, with shape (chains, sweeps).
    imputations : Redraws
        The corresponding diagnostics of the chains of `sample_imputations`. They run on first
        use. `plot_traces` takes the result too.
    """

    columns: tuple[Hashable, ...]
    r_hat: np.ndarray
    effective_size: np.ndarray
    second_eigenvalue: np.ndarray
    order_effect: np.ndarray
    n_hidden: np.ndarray
    error: np.ndarray
    baseline_error: np.ndarray
    coverage: np.ndarray
    level: float
    uses_chains: np.ndarray
    traces: dict[Hashable, np.ndarray]
    _diagnose_imputations: Callable[[], Redraws]

    @cached_property
    def imputations(self) -> Redraws:
        """The diagnostics of the chains of `sample_imputations`."""
        return self._diagnose_imputations()

    @property
    def unstable(self) -> list[Hashable]:
        """The columns with an R-hat over 1.2 or a second eigenvalue over 0.9."""
        return self._get_column_names(self._is_slow_mixing)

    @property
    def order_dependent(self) -> list[Hashable]:
        """The columns whose chains mix, with an order effect over 0.2."""
        return self._get_column_names(
            (self.order_effect > _MAX_ORDER_EFFECT) & ~self._is_slow_mixing
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the printed table by heading, as `pandas.DataFrame` takes it."""
        return {"column": list(self.columns)} | {
            name: getattr(self, name) for name in _METRIC_FORMATS
        }

    def __repr__(self) -> str:
        lines = [format_metric_table(self, _METRIC_FORMATS)]
        notes = {
            "Unstable, with chains that mix slowly": self.unstable,
            "Dependent on the update order": self.order_dependent,
        }
        lines.append(f"Coverage is of {100 * self.level:g}% intervals.")
        lines += [
            f"{note}: {', '.join(map(str, names))}." for note, names in notes.items() if names
        ]
        if any(notes.values()) and not self.uses_chains.any():
            lines.append("This model's predictions use no chains, so they are not affected.")
        lines.append("`imputations` has the diagnostics of multiple imputation.")
        return "\n".join(lines)

    @property
    def _is_slow_mixing(self) -> np.ndarray:
        return (self.r_hat > _MAX_R_HAT) | (self.second_eigenvalue > _MAX_EIGENVALUE)

    def _get_column_names(self, column_mask: np.ndarray) -> list[Hashable]:
        return [self.columns[j] for j in np.flatnonzero(column_mask)]


def diagnose_model(
    model: TableModel,
    columns: Sequence[Column],
    X: np.ndarray,
    chain_config: ChainConfig,
    level: float,
    workers: Workers,
    diagnose_imputations: Callable[[], Redraws],
) -> Diagnosis:
    """Compute the `Diagnosis` of `model` on the encoded rows `X`."""
    seed = model.blanket.config.seed
    active_columns = model.active_columns
    if len(X) > _MAX_ROW_COUNT:
        X = X[np.random.default_rng(seed).choice(len(X), _MAX_ROW_COUNT, replace=False)]
    folds = create_holdout_folds(model, X, workers)
    accuracy = measure_accuracy(folds, X, level, workers)

    rows = model.standardize_rows(X)
    if not np.isnan(rows).any():  # Only the held-out cells can then be sampled.
        rows = np.where(folds[0].holdout_mask, np.nan, rows)
    blanket = folds[0].model.blanket
    rows = rows[select_sparsest_rows(np.isnan(rows))]
    initial_states = create_overdispersed_states(rows, blanket.X_train, chain_config.n_chains, seed)
    conditionals = [
        blanket.get_conditional(active_index) for active_index in range(len(active_columns))
    ]
    mixing = measure_mixing(
        conditionals, initial_states, np.isnan(rows), chain_config, seed, workers
    )

    metrics = np.full((len(_METRIC_FORMATS), len(columns)), np.nan)
    metrics[:, active_columns] = [*mixing[:-1], *accuracy]
    metrics[:, ~model.scaling.nonconstant_mask] = np.nan
    metrics_by_name = dict(zip(_METRIC_FORMATS, metrics, strict=True))
    metrics_by_name["n_hidden"] = np.nan_to_num(metrics_by_name["n_hidden"]).astype(int)
    values = model.unstandardize_rows(np.nan_to_num(mixing.traces))
    traces = {
        column.name: _decode_trace(column, values[:, :, j])
        for j, column in enumerate(columns)
        if not np.isnan(metrics_by_name["r_hat"][j])
    }
    uses_chains = np.isin(
        np.arange(len(columns)),
        active_columns[[conditional.column for conditional in blanket.column_conditionals]],
    )
    names = tuple(column.name for column in columns)
    return Diagnosis(
        names,
        level=level,
        uses_chains=uses_chains,
        traces=traces,
        _diagnose_imputations=diagnose_imputations,
        **metrics_by_name,
    )


def _decode_trace(column: Column, values: np.ndarray) -> np.ndarray:
    return column.decode(values) if column.labels else values
