"""The imputation model of a table, which the imputer and the blanket model share."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm._runtime.random import draw_seed
from skmbm.estimators.base import TableEstimator
from skmbm.estimators.parameters import create_workers, get_column_index
from skmbm.groups.chain_rows import ChainGroups
from skmbm.imputation.api import compute_sampling_bounds, draw_imputations, draw_rows
from skmbm.imputation.description import ConditionalDescription, describe_columns
from skmbm.imputation.outcomes.formula import parse_analyses
from skmbm.imputation.partition import TrialOptions, impute_table
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.problem_setup import build_grouped_problem, build_problem
from skmbm.imputation.sample_weights import add_weight_variable
from skmbm.imputation.sampler import ImputationSampler
from skmbm.table import Schema, wrap_table
from skmbm.table.adapters.base import TableAdapter
from skmbm.table.column_data import ColumnData, to_object_array
from skmbm.table.containers import get_adapter_class

if TYPE_CHECKING:
    from skmbm.estimators.blanket_model import MarkovBlanketModel


class ConditionalDescriber(TableEstimator):
    """Describes the imputation model of an estimator that is or holds a blanket model."""

    random_state: Any

    @abstractmethod
    def _get_blanket_model(self) -> MarkovBlanketModel:
        """Return the fitted blanket model."""

    def describe_conditionals(
        self,
        X: Any,
        random_state: Any = None,
        *,
        analysis: str | Sequence[str] | None = None,
        by: Hashable | None = None,
    ) -> Any:
        """Describe the conditionals from which multiple imputation draws each incomplete column.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
        random_state, analysis, by
            As in `GibbsImputer.sample_imputations`. With equal arguments and an integer seed, the
            result describes the conditionals of that call.

        Returns
        -------
        table of the input's container type
            One row for each incomplete column, with "column", "n_missing", "method", "inputs" and
            "terms".
        """
        table = wrap_table(X)
        X_encoded = self._encode_table(table)
        random_state = self.random_state if random_state is None else random_state
        return _describe_conditionals(
            self._get_blanket_model(), table, X_encoded, random_state, analysis, by
        )


def build_imputation_problem(
    model: MarkovBlanketModel,
    table: TableAdapter,
    X_encoded: np.ndarray,
    analysis: Any,
    workers: Workers,
) -> tuple[ImputationProblem, ChainGroups | None]:
    """Return the problem that imputes `table`, and its groups if `model` has any."""
    analyses = parse_analyses(analysis, model.schema_.columns, model.core_.rows)
    weights = None
    if model._training_weights is not None:
        weights = model._training_weights.find_weights(model.core_.scaling, X_encoded)
    arguments = model.schema_.columns, model.rulebook_, X_encoded, model._ranges.limits
    if model._grouped is None:
        problem = build_problem(model._calendar or model.core_, *arguments, weights)
        chain_groups = None
    else:
        table_groups = model._read_table_groups(table, X_encoded)
        problem, chain_groups = build_grouped_problem(table_groups, *arguments, workers, weights)
    if weights is not None:
        problem = add_weight_variable(problem)
    return replace(problem, analyses=analyses), chain_groups


def draw_new_rows(model: MarkovBlanketModel, rows: np.ndarray, seed: int) -> np.ndarray:
    """Complete the encoded `rows`. Dates are drawn first if other columns read their calendar."""
    bounds = compute_sampling_bounds(model.core_.scaling, model._ranges.limits, rows)
    arguments = model.schema_.columns, model.rulebook_.adapt_for_sampling()
    if model._calendar and np.isnan(rows[:, model._calendar.encoder.date_columns]).any():
        drawn = draw_rows(build_problem(model.core_, *arguments, rows, bounds), seed)
        is_date = np.isin(np.arange(rows.shape[1]), model._calendar.encoder.date_columns)
        rows = np.where(is_date, drawn, rows)
    problem = build_problem(model._calendar or model.core_, *arguments, rows, bounds)
    drawn = draw_rows(problem, seed)[:, : rows.shape[1]]
    return model.rulebook_.clip_imputations(drawn, np.isnan(rows), model._declared_limits)


def find_complete_column(
    parameter: str, name: Hashable, schema: Schema, X_encoded: np.ndarray
) -> int:
    """Return the index of column `name`, which must be modelled and complete in `X_encoded`."""
    if not isinstance(name, Hashable):
        raise ValueError(f"{parameter} must be the name or index of one column, got {name!r}.")
    j = get_column_index(parameter, name, schema)
    column = schema.columns[j]
    if column.passthrough:
        raise ValueError(f"In {parameter}: column {column.name!r} is not modelled.")
    if missing_count := np.isnan(X_encoded[:, j]).sum():
        raise ValueError(
            f"In {parameter}: column {column.name!r} must be complete, but {missing_count:,} "
            "of its values are missing or were not seen in training."
        )
    return j


def _describe_conditionals(
    model: MarkovBlanketModel,
    table: TableAdapter,
    X_encoded: np.ndarray,
    random_state: Any,
    analysis: Any,
    by: Hashable | None,
) -> Any:
    schema = model.schema_
    workers = create_workers(model)
    seed = draw_seed(random_state)
    by_column = None if by is None else find_complete_column("by", by, schema, X_encoded)
    problem, chain_groups = build_imputation_problem(model, table, X_encoded, analysis, workers)
    samplers: list[ImputationSampler] = []
    draw = partial(
        draw_imputations, n_imputations=1, seed=seed, workers=workers, callback=samplers.append
    )
    (imputed,) = impute_table(problem, chain_groups, draw, {}, TrialOptions(by_column), seed)
    descriptions = describe_columns(problem, samplers, by_column)
    missing_mask = schema.get_missing_mask(table)
    columns = np.flatnonzero(missing_mask.any(axis=0))
    for j in set(columns.tolist()) - descriptions.keys():
        is_filled = not np.isnan(imputed[missing_mask[:, j], j]).all()
        method = "determined by the observed values" if is_filled else "not imputed"
        descriptions[j] = ConditionalDescription(method)
    fields = {
        "column": to_object_array([str(schema.names[j]) for j in columns]),
        "n_missing": missing_mask.sum(axis=0)[columns],
        **{
            name: to_object_array([getattr(descriptions[int(j)], name) for j in columns])
            for name in ConditionalDescription._fields
        },
    }
    empty_table = get_adapter_class(table.library).create_empty([], [])
    return empty_table.assemble_table(
        [empty_table.create_column(ColumnData.from_array(values)) for values in fields.values()],
        list(fields),
    )
