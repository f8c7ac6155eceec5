"""Parsing and validation of the formulas in `analysis=`."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial, reduce
from graphlib import CycleError, TopologicalSorter
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from skmbm.imputation.outcomes.design import ColumnValues, Design, Term, collect_columns
from skmbm.imputation.outcomes.regression import OutcomeModel
from skmbm.table import Column
from skmbm.table.column import format_first_values


class _Categories(NamedTuple):
    """The result of `C` or `strata`. Contrasts are ignored, since they keep the span."""

    values: np.ndarray


class _ColumnLookup(Mapping):
    """Maps a column's name to `read(name)`, so that only the columns in use are decoded."""

    def __init__(self, names: Mapping[str, Any], read: Callable[[str], np.ndarray]) -> None:
        self._names = names
        self._read = read

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class FormulaFactor:
    """A column or a Python expression in a formula.

    Attributes
    ----------
    expression : str
    inputs : dict
        The index and the metadata of each column that it reads, by name.
    transform_state : dict
        What formulaic's transforms learned from the training rows, such as knots.
    levels : ndarray or None
        The sorted values of a categorical factor, which has an indicator for each.
    output_indices : slice
        The outputs that are kept.
    code_stride : int
        If not 0, the one output is the index of the level times this, as for strata.
    is_plain_python : bool
        Whether `expression` has no stateful transform and no quoted name, and so compiles once.
    """

    expression: str
    inputs: dict[str, tuple[int, Column]]
    transform_state: dict[str, Any] = field(default_factory=dict)
    levels: np.ndarray | None = None
    output_indices: slice = slice(None)
    code_stride: int = 0
    is_plain_python: bool = False

    @classmethod
    def fit(
        cls, expression: str, named_columns: dict[str, tuple[int, Column]], values: np.ndarray
    ) -> FormulaFactor:
        """Learn the inputs, state and levels on the complete (columns, rows) `values`."""
        inputs = {}

        def read_column(name: str) -> np.ndarray:
            j, column = inputs[name] = named_columns[name]
            if column.is_identifier or np.isnan(values[j]).all():
                raise ValueError(f"column {name!r} is not modelled")
            return _decode_column(column, values[j])

        factor = cls(expression, inputs)
        try:
            result = factor._evaluate_expression(_ColumnLookup(named_columns, read_column))
        except (NameError, KeyError) as error:
            name = error.name if isinstance(error, NameError) else error.args[0]
            raise ValueError(
                f"{name!r} is neither a column nor a transform. The columns are "
                f"{format_first_values(list(named_columns))}"
            ) from None
        array = result.values if isinstance(result, _Categories) else result
        if not inputs or array.shape[-1:] != values.shape[1:]:
            raise ValueError("it must compute a value for each row from the row's columns")
        return replace(
            factor,
            levels=np.unique(array) if isinstance(result, _Categories) else None,
            is_plain_python=not factor.transform_state and "`" not in expression,
        )

    @property
    def columns(self) -> tuple[int, ...]:
        """The columns that it reads."""
        return tuple(j for j, _ in self.inputs.values())

    def evaluate(self, values: ColumnValues) -> np.ndarray:
        """Return an array of shape (outputs, ...), with NaN where it is undefined."""
        arrays = np.broadcast_arrays(*(values[j] for j in self.columns))
        missing_mask = np.isnan(arrays).any(axis=0).ravel()
        result = self._evaluate_expression(
            {
                name: _decode_column(column, np.where(missing_mask, 0, array.ravel()))
                for (name, (_, column)), array in zip(self.inputs.items(), arrays, strict=True)
            }
        )
        if (levels := self.levels) is not None:
            # A candidate between two numeric levels takes the nearer one.
            edges = (levels[1:] + levels[:-1]) / 2 if levels.dtype == float else levels[:-1]
            codes = edges.searchsorted(result.values)[None]
            result = codes * self.code_stride if self.code_stride else codes == np.c_[: len(levels)]
        result = np.where(missing_mask | np.isinf(result), np.nan, result)[self.output_indices]
        return result.reshape(len(result), *arrays[0].shape)

    def format_name(self, column_names: Sequence[str]) -> str:
        """Return `expression`."""
        return self.expression

    def _evaluate_expression(self, data: Mapping[str, np.ndarray]) -> Any:
        """Return `_Categories`, or a float array of shape (outputs, rows)."""
        from formulaic.utils.stateful_transforms import stateful_eval

        if self.expression in data:
            result = data[self.expression]
            if self.inputs[self.expression][1].labels:
                return _to_categories(result)
        else:
            namespaces: list[Any] = [data, {"Q": data.__getitem__}, _load_transforms()]
            environment = ChainMap(*namespaces)
            with np.errstate(all="ignore"):
                result = (
                    eval(_compile_expression(self.expression), {}, environment)
                    if self.is_plain_python
                    else stateful_eval(
                        self.expression, environment, None, self.transform_state, None
                    )
                )
        if isinstance(result, _Categories):
            return result
        if isinstance(result, dict):
            return np.array(list(result.values()), float)
        array = np.asarray(result)
        if array.dtype.kind not in "fiu":
            return _to_categories(array)
        return np.atleast_2d(array.T).astype(float)


def parse_analyses(
    analysis: Any, columns: Sequence[Column], rows: np.ndarray
) -> tuple[OutcomeModel, ...]:
    """Return one model for each outcome in `analysis`, after the models of its inputs.

    `rows` are the encoded training rows. Columns without string names are `x0`, `x1` and so on.
    """
    formulas = [analysis] if isinstance(analysis, str) else () if analysis is None else analysis
    if not isinstance(formulas, list | tuple) or not all(isinstance(f, str) for f in formulas):
        raise ValueError(
            f"analysis must be a formula such as 'y ~ x * z', or a list of them, got {analysis!r}."
        )
    models: dict[frozenset[int], OutcomeModel] = {}
    for formula in formulas:
        try:
            model = _parse_formula(formula, columns, rows)
        except ValueError as error:
            raise ValueError(f"In analysis {formula!r}: {error}.") from None
        # An outcome's likelihood must count once, so its formulas are merged.
        for key, other in models.items():
            if key & model.response_columns:
                if _get_expressions(other) != _get_expressions(model):
                    raise ValueError(
                        f"In analysis {formula!r}: an earlier formula models the same column with "
                        f"another response or other strata, {_get_expressions(other)}."
                    )
                model = model._replace(terms=other.terms + model.terms)
        models[model.response_columns] = model
    parents = {
        key: [other for other in models if other & collect_columns(model.terms)]
        for key, model in models.items()
    }
    try:
        return tuple(models[key] for key in TopologicalSorter(parents).static_order())
    except CycleError:
        raise ValueError(
            f"In analysis {analysis!r}: the responses are inputs of each other's formulas, so "
            "no joint distribution is implied. Impute for each formula separately."
        ) from None


def _parse_formula(formula: str, columns: Sequence[Column], rows: np.ndarray) -> OutcomeModel:
    # formulaic imports pandas, which `import skmbm` must not.
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    try:
        parsed: Any = Formula(formula)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"cannot parse it: {str(error).splitlines()[0].rstrip('.')}") from None
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, SimpleFormula) for side in sides):
        raise ValueError("expected the form 'response ~ terms'")
    if [len(term.factors) for term in parsed.lhs] != [1]:
        raise ValueError("expected one response; pass a list of formulas for several")
    named_columns = {
        column.name if isinstance(column.name, str) else f"x{j}": (j, column)
        for j, column in enumerate(columns)
    }
    values = _fill_from_observed_values(rows)

    def fit_factor(expression: str) -> FormulaFactor:
        with _prefix_term_errors(expression):
            factor = FormulaFactor.fit(expression, named_columns, values)
            is_observed = ~np.isnan(rows[:, factor.columns]).any(axis=1)
            if undefined_count := np.isnan(factor.evaluate(rows[is_observed].T)).any(axis=0).sum():
                raise ValueError(f"it is not finite in {undefined_count:,} training rows")
        return factor

    family, response = _resolve_family(fit_factor(parsed.lhs[0].factors[0].expr), values)
    strata = []
    terms = []
    code_stride = 1
    for parsed_term in parsed.rhs:
        if len(parsed_term.factors) == 1 and (name := str(parsed_term)).startswith("strata("):
            with _prefix_term_errors(name):
                if family != "Cox":
                    raise ValueError("strata require a response of the form Surv(time, event)")
                factor = FormulaFactor.fit(parsed_term.factors[0].expr, named_columns, values)
                if np.isnan(rows[:, factor.columns]).any():
                    raise ValueError("strata must be complete. Use C() for an incomplete factor")
                if not set(factor.columns).isdisjoint(response.columns):
                    raise ValueError("it reads the response")
            assert factor.levels is not None
            strata.append(replace(factor, code_stride=code_stride))
            code_stride *= len(factor.levels)
            continue
        factors = [
            fit_factor(f.expr) for f in parsed_term.factors if f.eval_method.value != "literal"
        ]
        with _prefix_term_errors(str(parsed_term)):
            if not Term(tuple(factors)).columns.isdisjoint(response.columns):
                raise ValueError("it reads the response")
        if factors:
            terms.append(Term(tuple(factors)))
    _check_identifiable(terms, values)
    return OutcomeModel(family, (response, *strata), tuple(terms), is_declared=True)


def _resolve_family(response: FormulaFactor, values: np.ndarray) -> tuple[str, FormulaFactor]:
    """Return the family that `response` implies, and the factor that its likelihood reads."""
    outputs = response.evaluate(values)
    distinct_values = np.unique(outputs[-1, ~np.isnan(outputs[-1])])
    with _prefix_term_errors(response.expression):
        if response.expression.startswith("Surv("):
            if not np.isin(distinct_values, [0, 1]).all() or not distinct_values.any():
                raise ValueError(
                    "the event must be 1 or True, and censoring 0 or False, with at least one "
                    "event. Write a comparison for other codes, as in Surv(time, status == 2)"
                )
            return "Cox", response
        if len(distinct_values) < 2:
            raise ValueError("the response is constant")
        if len(outputs) != (1 if response.levels is None else 2):
            raise ValueError(
                f"the response must be one number or have two labels, but has {len(outputs)}"
            )
    if len(distinct_values) > 2:
        return "linear", response
    if response.levels is None:
        if not np.array_equal(distinct_values, [0, 1]):
            return "linear", response
        return "logistic", response
    return "logistic", replace(response, output_indices=slice(1, None))


def _check_identifiable(terms: Sequence[Term], values: np.ndarray) -> None:
    """Raise ValueError for the first of `terms` whose coefficients the rows cannot determine."""
    n_rows = values.shape[1]
    n_coefficients = 1
    for term in terms:
        sizes = [len(factor.evaluate(values[:, :1])) for factor in term.factors]
        n_coefficients += np.prod([max(size - 1, 1) for size in sizes])
        if n_coefficients >= n_rows:
            with _prefix_term_errors(term.format_name([])):
                raise ValueError(f"it leaves no residual degrees of freedom in {n_rows:,} rows")
    for term, keep_mask in zip(terms, Design.from_terms(terms, values).keep_masks, strict=True):
        if not keep_mask.any():
            with _prefix_term_errors(term.format_name([])):
                raise ValueError("it is constant, or collinear with the previous terms")


@contextmanager
def _prefix_term_errors(name: str) -> Iterator[None]:
    """Raise any error of the user's expression as a ValueError that names the term."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"term {name!r} cannot be fitted: {str(error).rstrip('.')}") from None


def _get_expressions(model: OutcomeModel) -> list[str]:
    return [factor.format_name([]) for factor in model.response]


def _fill_from_observed_values(rows: np.ndarray) -> np.ndarray:
    """Return (columns, rows) values in which each column's observed values fill its NaNs."""
    values = rows.T.copy()
    for column_values in values:
        missing_mask = np.isnan(column_values)
        if not missing_mask.all():
            column_values[missing_mask] = np.resize(
                column_values[~missing_mask], missing_mask.sum()
            )
    return values


@cache
def _load_transforms() -> dict[str, Any]:
    """Return the functions that a formula can call."""
    from formulaic.transforms import TRANSFORMS, basis_spline

    spline: Any = partial(basis_spline, extrapolation="extend")  # Draws pass the bounds.
    spline.__dict__.update(basis_spline.__dict__)
    return TRANSFORMS | {
        "bs": spline,
        "C": lambda values, *args, **kwargs: _to_categories(values),
        "strata": _combine_strata,
        "Surv": _build_survival_response,
    }


@lru_cache
def _compile_expression(expression: str) -> CodeType:
    return compile(expression, "<analysis>", "eval")


def _decode_column(column: Column, values: np.ndarray) -> np.ndarray:
    """Return labels for codes. Dates and durations stay numbers, as they are encoded."""
    return column.decode(values) if column.labels else values


def _to_categories(values: Any) -> _Categories:
    array = np.asarray(values)
    return _Categories(array.astype(float if array.dtype.kind in "fiub" else str))


def _build_survival_response(
    time: np.ndarray, event: np.ndarray | None = None, *others: Any
) -> dict[str, np.ndarray]:
    if event is None or others:
        raise ValueError("expected Surv(time, event), since only right censoring is supported")
    if np.asarray(event).dtype.kind not in "fiub":
        raise ValueError("the event has labels. Compare it, as in Surv(time, status == 'dead')")
    return {"time": time, "event": event}


def _combine_strata(*arrays: np.ndarray) -> _Categories:
    return _to_categories(reduce(lambda a, b: a.astype(str) + "\x1f" + b.astype(str), arrays))
