"""Conversion of `derived`, `applies` and `censored` to rules, validated against the table."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from skmbm._runtime.warning import warn_caller
from skmbm.rules.constraint_set import ConstraintSet
from skmbm.rules.declared import (
    ApplicabilityRule,
    CensoringRule,
    DecodedColumns,
    DerivedRule,
    FunctionRule,
)
from skmbm.rules.detected import Rule
from skmbm.rules.search.significance import compute_max_violations
from skmbm.table import Schema
from skmbm.table.column import format_first_values
from skmbm.table.options import find_column_index
from skmbm.table.profile import ColumnProfile

_PROBE_ROW_COUNT = 200


def build_declared_constraints(
    schema: Schema, matrix: np.ndarray, derived: Any, applies: Any, censored: Any
) -> ConstraintSet:
    """Return the declared rules of the encoded training `matrix` as a constraint set."""
    probe_rows = _build_probe_rows(matrix) if derived or applies else matrix
    rules: list[Rule] = []
    for rule_type, parameter, declarations in (
        (ApplicabilityRule, "applies", applies),
        (DerivedRule, "derived", derived),
    ):
        for j, function in _iter_declarations(parameter, declarations, schema):
            rules.append(
                _build_function_rule(rule_type, parameter, function, j, schema, probe_rows)
            )
    rules += [
        _build_censoring_rule(j, bounds, schema)
        for j, bounds in _iter_declarations("censored", censored, schema)
    ]
    derived_columns = {rule.column for rule in rules if isinstance(rule, DerivedRule)}
    for rule in rules:
        if isinstance(rule, CensoringRule) and rule.column in derived_columns:
            raise ValueError(
                f"Column {schema.names[rule.column]!r} is both derived and censored. A value "
                "cannot be computed and also lie in an interval: drop one declaration."
            )
    passthrough_columns = tuple(j for j, column in enumerate(schema.columns) if column.passthrough)
    constraints = ConstraintSet((), _sort_topologically(rules, schema), passthrough_columns)
    matrix = constraints.fill_derived(matrix)
    return replace(
        constraints,
        declared=tuple(
            _validate_rule(rule, constraints, schema, matrix) for rule in constraints.declared
        ),
    )


def _iter_declarations(
    parameter: str, declarations: Any, schema: Schema
) -> Iterator[tuple[int, Any]]:
    if not isinstance(declarations, Mapping | None):
        raise ValueError(f"{parameter} must be None or a dict by column, got {declarations!r}.")
    declared_columns = set()
    for column, entry in (declarations or {}).items():
        j = find_column_index(column, schema.names, parameter)
        if schema.columns[j].passthrough or j in declared_columns:
            reason = (
                "named twice"
                if j in declared_columns
                else "also passed through, so it is never imputed"
            )
            raise ValueError(f"In {parameter}: column {schema.names[j]!r} is {reason}.")
        declared_columns.add(j)
        yield j, entry


def _build_probe_rows(matrix: np.ndarray) -> np.ndarray:
    """Return a few complete rows, used to record which columns a function reads."""
    probe_rows = np.zeros((min(_PROBE_ROW_COUNT, 2 * len(matrix)), matrix.shape[1]))
    for j, cells in enumerate(matrix.T):
        if len(observed := cells[~np.isnan(cells)]):
            probe_rows[:, j] = observed[
                np.linspace(0, len(observed) - 1, len(probe_rows)).astype(int)
            ]
    return probe_rows


def _build_function_rule(
    rule_type: type[FunctionRule],
    parameter: str,
    function: Any,
    j: int,
    schema: Schema,
    probe_rows: np.ndarray,
) -> FunctionRule:
    prefix = f"In {parameter}: the function for column {schema.names[j]!r}"
    if not callable(function):
        raise ValueError(f"{prefix} must be callable, got {function!r}.")
    mapping = DecodedColumns(probe_rows, dict(enumerate(schema.columns)))
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(function(mapping))
    except Exception as error:
        if isinstance(error, KeyError) and error.args and error.args[0] is mapping.unknown_name:
            raise ValueError(
                f"{prefix} reads column {mapping.unknown_name!r}, which does not exist. "
                f"The columns are {format_first_values(schema.names)}."
            ) from None
        raise ValueError(
            f"{prefix} failed with {error!r}. It is given a mapping from column names to NumPy "
            "arrays."
        ) from error
    sources = sorted(mapping.accessed_columns)
    if result.shape != (len(probe_rows),) or not sources:
        raise ValueError(f"{prefix} must read other columns, and return one value for each row.")
    if rule_type is ApplicabilityRule and result.dtype != bool:
        raise ValueError(f"{prefix} must return booleans, not {result.dtype} values.")
    if identifiers := [schema.names[k] for k in sources if schema.columns[k].labels == (None,)]:
        raise ValueError(
            f"{prefix} reads {format_first_values(identifiers)}, whose identifiers are not stored."
        )
    columns = (j, *sources)
    names = ", ".join(str(schema.names[k]) for k in sources)
    verb = "is derived from" if rule_type is DerivedRule else "applies depending on"
    column_specs = tuple(schema.columns[k] for k in columns)
    rule = rule_type(columns, f"{schema.names[j]} {verb} {names}", function, column_specs)
    if not _is_rowwise(rule, probe_rows, result):
        raise ValueError(
            f"{prefix} must compute each row from that row alone. Replace a statistic of a whole "
            "column, such as its mean, by its value."
        )
    if (
        isinstance(rule, DerivedRule)
        and column_specs[0].is_empty
        and result.dtype.kind not in "iufb"
    ):
        raise ValueError(f"{prefix} gives no numbers, so the column needs some observed values.")
    return rule


def _is_rowwise(rule: FunctionRule, probe_rows: np.ndarray, result: np.ndarray) -> bool:
    for rows in slice(0, 1), slice(len(probe_rows) // 2, None):
        subset_result = rule.call_function(probe_rows[rows])
        full_result = result[rows]
        if result.dtype.kind == "f":
            if not np.allclose(subset_result, full_result, rtol=1e-9, atol=1e-12, equal_nan=True):
                return False
        elif subset_result.tolist() != full_result.tolist():
            return False
    return True


def _build_censoring_rule(j: int, bounds: Any, schema: Schema) -> CensoringRule:
    column = schema.columns[j]
    prefix = f"In censored: column {schema.names[j]!r}"
    if column.labels or column.is_empty:
        raise ValueError(f"{prefix} must hold some numbers, dates or durations.")
    if (
        not isinstance(bounds, tuple | list)
        or len(bounds) != 2
        or all(bound is None for bound in bounds)
    ):
        raise ValueError(
            f"{prefix} needs a pair (lower, upper), each a number, None or the name of a column, "
            f"and not both None. Got {bounds!r}."
        )
    constant_bounds = [-np.inf, np.inf]
    limit_columns: list[int | None] = [None, None]
    for side, bound in enumerate(bounds):
        if isinstance(bound, str):
            limit_columns[side] = k = find_column_index(bound, schema.names, "censored")
            if schema.columns[k].kind != column.kind:
                raise ValueError(
                    f"{prefix} and its limit {bound!r} must hold the same kind of values."
                )
        elif not np.isnan(value := column.encode_value(bound)):
            constant_bounds[side] = value
    if constant_bounds[0] >= constant_bounds[1]:
        raise ValueError(f"{prefix} has a lower bound not below its upper bound: {bounds!r}.")
    lower, upper = (
        f"{word} {bound}" if bound is not None else ""
        for word, bound in zip(("at least", "at most"), bounds, strict=True)
    )
    text = f"a missing value in {column.name} is {' and '.join(filter(None, (lower, upper)))}"
    columns = (j, *(k for k in limit_columns if k is not None))
    return CensoringRule(
        columns,
        text,
        (constant_bounds[0], constant_bounds[1]),
        (limit_columns[0], limit_columns[1]),
    )


def _sort_topologically(rules: list[Rule], schema: Schema) -> tuple[Rule, ...]:
    """Sort `rules` so that each comes after the rules of the columns that it reads."""
    sorter = TopologicalSorter[int]()
    for rule in rules:
        sorter.add(*rule.columns)
    try:
        rank = {j: position for position, j in enumerate(sorter.static_order())}
    except CycleError as error:
        cycle: list[Hashable] = [schema.names[j] for j in reversed(error.args[1])]
        raise ValueError(
            f"The declarations form a cycle: {' needs '.join(map(repr, cycle))}. Declare a "
            "relation for one of its columns only; it also informs the others."
        ) from None
    return tuple(sorted(rules, key=lambda rule: rank[rule.columns[0]]))


def _validate_rule(
    rule: Rule, constraints: ConstraintSet, schema: Schema, matrix: np.ndarray
) -> Rule:
    """Return `rule` with its parameters fitted to `matrix`, or raise ValueError."""
    name = schema.names[rule.columns[0]]
    observed = ~np.isnan(matrix[:, rule.columns[0]])
    sources = format_first_values([schema.names[j] for j in rule.columns[1:]])
    if isinstance(rule, CensoringRule):
        lower, upper = rule.get_bounds(matrix)
        if rule.find_violations(matrix).any():
            raise ValueError(
                f"In censored: the lower bound of column {name!r} is above its upper bound in row "
                f"{rule.find_violations(matrix).argmax()}. The limits come from {sources}."
            )
        cells = matrix[:, rule.column]
        # A row without limits is exact, and so may be one with an interval of its own.
        is_inside = (lower < cells) & (cells < upper) & (np.isfinite(lower) | np.isfinite(upper))
        is_inside &= None in rule.limit_columns
        if 2 * (n_inside := is_inside.sum()) > observed.sum():
            raise ValueError(
                f"In censored: {n_inside:,} of the {observed.sum():,} observed values of column "
                f"{name!r} lie in the censoring interval. Give the interval that could not be "
                "measured: (None, limit) for a detection limit, and (limit, None) for top-coding."
            )
        _warn_substituted_values(name, cells[is_inside], observed.sum())
        return rule
    assert isinstance(rule, ApplicabilityRule | DerivedRule)
    rule = (
        _fit_missing_rate(rule, matrix)
        if isinstance(rule, ApplicabilityRule)
        else _fit_tolerance(rule, matrix)
    )
    violations = rule.find_violations(matrix)
    n_rows = (observed & rule.has_observed_sources(matrix)).sum()
    if isinstance(rule, DerivedRule):  # A label that never occurs in the column is a violation.
        violations |= (
            observed
            & rule.has_observed_sources(matrix)
            & np.isnan(rule.compute_values(matrix))
            & bool(rule.column_specs[0].labels)
        )
    if violations.sum() <= compute_max_violations(n_rows):
        return rule
    row = int(violations.argmax())
    column_spec = rule.column_specs[0]
    value = column_spec.decode(matrix[row, rule.column][None]).tolist()[0]
    if isinstance(rule, DerivedRule):
        raise ValueError(
            f"In derived: column {name!r} differs from its function of {sources} in "
            f"{violations.sum():,} of {n_rows:,} rows. Row {row} holds {value!r}, and the function "
            f"gives {rule.call_function(matrix[[row]]).tolist()[0]!r}."
        )
    raise ValueError(
        f"In applies: column {name!r} has a value in {violations.sum():,} rows where, judging by "
        f"{sources}, it does not apply. Row {row} holds {value!r}. If that value stands for "
        "'does not apply', list it in missing_values."
    )


def _warn_substituted_values(name: Hashable, inside_values: np.ndarray, n_observed: int) -> None:
    values, counts = np.unique(inside_values, return_counts=True)
    if len(values) and counts.max() > max(
        float(compute_max_violations(n_observed)), len(inside_values) / 2, 2
    ):
        warn_caller(
            f"In censored: column {name!r} holds {values[counts.argmax()]:g} in {counts.max():,} "
            "rows, inside the censoring interval. If that value is a code for the censored "
            "ones, list it in missing_values."
        )


def _fit_missing_rate(rule: ApplicabilityRule, matrix: np.ndarray) -> ApplicabilityRule:
    missing_mask = np.isnan(matrix[rule.evaluate_condition(matrix), rule.column])
    return replace(rule, missing_rate=float((missing_mask.sum() + 0.5) / (len(missing_mask) + 1)))


def _fit_tolerance(rule: DerivedRule, matrix: np.ndarray) -> DerivedRule:
    """Set the tolerance to the largest difference that rounding of any column explains."""
    if rule.column_specs[0].labels:
        return rule
    matrix = matrix[~np.isnan(matrix[:, rule.columns]).any(axis=1)]
    computed_values = rule.compute_values(matrix)
    observed_values = matrix[:, rule.column]
    # An integer-valued function needs no rounding, so its values must match exactly.
    if not (computed_values % 1 > 0).any():
        return rule
    errors = {
        j: min(ColumnProfile.from_cells(matrix[:, j]).rounding_error, 0.5) for j in rule.columns
    }
    rounding_bound = np.full(len(matrix), 2 * errors[rule.column])
    for j, column_spec in zip(rule.sources, rule.column_specs[1:], strict=True):
        if not column_spec.labels:
            perturbed_matrix = matrix.copy()
            perturbed_matrix[:, j] += errors[j]
            rounding_bound += np.nan_to_num(
                np.abs(rule.compute_values(perturbed_matrix) - computed_values)
            )
    differences = np.abs(observed_values - computed_values)
    return replace(rule, tolerance=float(differences[differences <= rounding_bound].max(initial=0)))
