"""Detection of sums, products and ratios that hold up to the recorded precision."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import chain, product

import numpy as np

from skmbm.rules.detected import FLOAT_RELATIVE_TOLERANCE
from skmbm.rules.identities import Identity, LinearIdentity, ObservedTotal, ProductIdentity
from skmbm.rules.search.formulas import format_formula
from skmbm.rules.search.identity_checks import (
    SEARCH_ROW_COUNT,
    compute_violation_limit,
    find_shortest_constant,
    is_significant,
)
from skmbm.rules.search.interactions import find_flag_products
from skmbm.rules.search.logarithms import find_logarithms, find_power_pairs
from skmbm.rules.search.regression import (
    MAX_RESIDUAL_STD_RATIO,
    NearDependence,
    StepwiseRegressions,
)
from skmbm.rules.search.significance import SearchTable
from skmbm.rules.search.totals import classify_total

type RegressionIdentity = LinearIdentity | ProductIdentity
# Consecutive near misses that end the search, plus one per 20 columns. Other failures count twice.
_BASE_FAILURE_COUNT = 4
_MAX_FAILURE_COUNT = 16
_FIT_RELATIVE_ERROR = 1e-8  # The relative error of a least-squares fit to exact values.
_NEGLIGIBLE_ERROR = 1e-4  # Relative to the largest term's std; no trend is this precise.
_MIN_CONVERSION_CHANGE = 0.05  # The smallest difference of a unit conversion factor from 1.
_MAX_POWER = 4  # Higher powers only overfit a few distinct rows.
# A solution with a smaller rounding error, relative to its column's std, needs no model.
_MAX_SOLUTION_ERROR = 0.02


def find_identities(table: SearchTable, redundant: Collection[int]) -> list[Identity]:
    """Return linearly independent linear identities, and likewise product identities."""
    numeric_columns = [j for j in table.select_numeric_columns() if j not in redundant]
    factor_columns = [
        j
        for j in numeric_columns
        if table.columns[j].kind == "number" and table.distinct_counts[j] > 2
    ]
    logarithms = list(find_logarithms(table, factor_columns))
    # A logarithm nearly explains its argument, which masks the argument's other identities.
    arguments, log_columns = ({rule.columns[side] for rule in logarithms} for side in (0, 1))
    totals = _find_observed_sums(table, [j for j in numeric_columns if j not in log_columns])
    # Another identity would solve such a total in the rows where it must be ignored.
    total_columns = {rule.total for rule in totals}
    numeric_columns = [j for j in numeric_columns if j not in total_columns]
    factor_columns = [j for j in factor_columns if j not in total_columns | log_columns]
    # Over a narrow range a sum and a product approximate each other, so a set of columns gets one.
    identities: dict[frozenset[int], Identity] = {}

    def add_identity(identity: Identity) -> None:
        rival = identities.setdefault(frozenset(identity.columns), identity)
        if rival is not identity and _is_more_accurate(table, identity, rival):
            identities[frozenset(identity.columns)] = identity

    def search_columns(candidate_columns: list[int], use_log: bool) -> None:
        for identity in _iter_all_identities(table, candidate_columns, use_log):
            add_identity(identity)

    for excluded in [log_columns, arguments] if logarithms else [set()]:
        search_columns([j for j in numeric_columns if j not in excluded], use_log=False)
    copies = {
        rule.columns[-1]
        for rule in identities.values()
        if isinstance(rule, LinearIdentity) and len(rule.columns) == 2 and not rule.constant
    }
    linear_count = len(identities)
    search_columns(factor_columns, use_log=True)
    # Two proportional columns explain each other, which can mask the product that gives both.
    if copies and len(identities) == linear_count:
        search_columns([j for j in factor_columns if j not in copies], use_log=True)
    # Among many near misses, the stepwise search can stop before it reaches a power.
    for pair in find_power_pairs(table, factor_columns):
        if frozenset(pair) not in identities:
            for _, identity in _iter_identities(table, pair, use_log=True):
                add_identity(identity)
    for identity in chain(logarithms, find_flag_products(table, factor_columns)):
        add_identity(identity)
    found = [classify_total(table, _mark_ambiguous_terms(table, r)) for r in identities.values()]
    return [*totals, *found]


def _find_observed_sums(table: SearchTable, numeric_columns: list[int]) -> list[ObservedTotal]:
    """Return the complete columns that are sums of others once missing values count as 0.

    Unlike the general search, this needs no row in which all the items are observed.
    """
    is_complete = ~np.isnan(table.rows).any(axis=0)
    has_candidate = (is_complete & (table.distinct_counts > 2))[numeric_columns].any()
    if not has_candidate or is_complete[numeric_columns].all():
        return []
    zero_filled = SearchTable.from_rows(np.nan_to_num(table.rows), table.columns, table.row_indices)
    for identity in _iter_all_identities(zero_filled, numeric_columns, use_log=False):
        rule = classify_total(table, _mark_ambiguous_terms(table, identity))
        if isinstance(rule, ObservedTotal):
            other_columns = [j for j in numeric_columns if j != rule.total]
            return [rule, *_find_observed_sums(table, other_columns)]
    return []


def _iter_all_identities(
    table: SearchTable, candidate_columns: list[int], use_log: bool
) -> Iterator[Identity]:
    """Repeat `_iter_identities`, since one identity can mask another among the same columns."""
    while len(candidate_columns) > 1:
        identities = dict(_iter_identities(table, candidate_columns, use_log))
        yield from identities.values()
        if not identities:
            return
        candidate_columns = [j for j in candidate_columns if j not in identities]


def _mark_ambiguous_terms(table: SearchTable, identity: Identity) -> Identity:
    """Return `identity` with the fields that say when a solution is not unique."""
    if isinstance(identity, ProductIdentity):
        minima = np.array([table.profiles[j].values[0] for j in identity.columns])
        signed_terms = np.flatnonzero((identity.powers % 2 == 0) & (minima < 0))
        identity = replace(identity, signed_terms=tuple(signed_terms.tolist()))
    if not identity.is_rounded:
        return identity
    stds = np.array([table.profiles[j].std for j in identity.columns])
    return replace(identity, max_solution_errors=_MAX_SOLUTION_ERROR * stds)


def _is_more_accurate(table: SearchTable, identity: Identity, rival: Identity) -> bool:
    """Return whether `rival` is rounded, and `identity` has under half its median error."""
    rows = table.rows[~np.isnan(table.rows[:, identity.columns]).any(axis=1)]
    j = identity.columns[0]
    error, rival_error = (
        np.median(np.nan_to_num(np.abs(rule.solve(rows, j) - rows[:, j]), nan=np.inf))
        for rule in (identity, rival)
    )
    return rival.is_rounded and bool(2 * error < rival_error)


def _iter_identities(
    table: SearchTable, candidate_columns: list[int], use_log: bool
) -> Iterator[tuple[int, Identity]]:
    """Yield `(column, identity)`, where no earlier identity contains `column`."""
    cells = table.rows[:SEARCH_ROW_COUNT, candidate_columns]
    errors = np.array([table.profiles[j].rounding_error for j in candidate_columns])
    if use_log:
        cells = np.abs(np.where(cells == 0, np.nan, cells))
        errors = errors / np.fmin.reduce(cells, initial=np.inf)
        cells = np.log(cells)
    regressions = StepwiseRegressions.from_cells(cells)
    used_columns = set[int]()
    n_failures = 0
    for index in regressions.screen_columns(errors):
        if candidate_columns[index] in used_columns:
            continue
        dependence = regressions.find_dependence(index)
        rule = dependence and _confirm_identity(table, dependence, candidate_columns, use_log)
        if rule:
            used_columns.update(rule.columns)
            # A constant ratio of two columns is linear, so the linear search has covered it.
            is_ratio = isinstance(rule, ProductIdentity) and sorted(rule.powers) == [-1, 1]
            if not is_ratio:
                yield candidate_columns[index], rule
        is_near = (
            dependence is not None
            and dependence.residual_std < MAX_RESIDUAL_STD_RATIO * dependence.scale
        )
        n_failures = 0 if rule else n_failures + (1 if is_near else 2)
        if n_failures >= min(
            _BASE_FAILURE_COUNT + len(candidate_columns) // 20, _MAX_FAILURE_COUNT
        ):
            return


def _confirm_identity(
    table: SearchTable, dependence: NearDependence, candidate_columns: list[int], use_log: bool
) -> RegressionIdentity | None:
    """Return the simplest, tightest identity that rounding explains and the data support."""
    if dependence.residual_std > MAX_RESIDUAL_STD_RATIO * dependence.scale:
        return None
    columns = tuple(candidate_columns[index] for index in dependence.indices)
    cells = table.rows[:, columns]
    cells = cells[~np.isnan(cells).any(axis=1)]
    valid_cells = cells[(cells != 0).all(axis=1)] if use_log else cells
    errors = np.array([table.profiles[j].rounding_error for j in columns])
    typical_errors = np.sqrt(((errors / valid_cells) ** 2).mean(axis=0)) if use_log else errors
    effects = np.abs(dependence.coefficients) * typical_errors
    noise = _FIT_RELATIVE_ERROR * (
        1 if use_log else np.abs(dependence.coefficients) @ np.abs(cells).mean(axis=0)
    )
    if dependence.residual_std > np.linalg.norm(effects) + noise:
        return None
    subject = _choose_subject(dependence.coefficients, use_log)
    fit_identity = _fit_product_identity if use_log else _fit_linear_identity
    versions = [
        coefficients
        for coefficients in _simplify_coefficients(dependence, subject)
        if not (use_log and np.abs(coefficients).max() > _MAX_POWER)
    ]
    # An exact identity takes precedence over a rounded one with fewer digits.
    trials = [(coefficients, [np.zeros(len(columns))]) for coefficients in versions]
    is_precise = effects < _NEGLIGIBLE_ERROR * dependence.scale
    for coefficients in versions:
        # Coarse rounding in every column admits false positives, so it is allowed for simple
        # formulas only.
        allow_all_rounded = (
            len(columns) == 2 or _has_simple_coefficients(coefficients) or is_precise.all()
        )
        trials.append((coefficients, [*_iter_rounding_errors(errors, effects, allow_all_rounded)]))
    is_whole = np.array([table.columns[j].is_integer for j in columns])
    valid_rules = []
    for coefficients, error_versions in trials:
        for rounding_errors in error_versions:
            rule = fit_identity(valid_cells[:SEARCH_ROW_COUNT], coefficients, rounding_errors)
            is_rounded = rounding_errors > 0
            if (is_rounded & is_whole & ~is_precise).any() and not _explains_whole_numbers(
                rule, is_whole, is_rounded
            ):
                continue
            if rule.find_violations(cells).sum() <= compute_violation_limit(len(cells)):
                valid_rules.append(rule)
                if _count_digits(rule) <= 1:
                    break
        if valid_rules:
            break
    for rule in sorted(valid_rules, key=_count_digits):
        if is_significant(rule, cells, len(candidate_columns)):
            indexed_rule = replace(rule, columns=columns)
            return replace(indexed_rule, text=format_formula(table, indexed_rule, subject))
    return None


def _explains_whole_numbers(
    rule: RegressionIdentity, is_whole: np.ndarray, is_rounded: np.ndarray
) -> bool:
    """Test whether `rule` is evidence that whole numbers were rounded, and not merely a trend.

    Any smooth trend in a column with few values holds to half a unit, so the formula must be one
    that a person would write.
    """
    if isinstance(rule, ProductIdentity):
        return bool((2 * rule.powers % 1 == 0).all())
    coefficients = np.abs(rule.coefficients)
    if is_whole.all() and (coefficients == 1).all():
        # Only the separate rounding of several terms, as of percentages, leaves a remainder.
        return len(coefficients) > 2 and bool(is_rounded.all())
    if len(coefficients) == 2:  # A conversion of units, unlike two counters that drift apart.
        is_conversion = not rule.constant and np.ptp(coefficients) > _MIN_CONVERSION_CHANGE
        return is_conversion or _has_simple_coefficients(coefficients)
    # A weighted sum or mean, in which no rounding error is magnified.
    is_weighted_sum = not rule.constant and (coefficients[is_whole & is_rounded] <= 1).all()
    return _has_simple_coefficients(coefficients) and bool(
        is_weighted_sum or (coefficients == 1).all()
    )


def _choose_subject(coefficients: np.ndarray, use_log: bool) -> int:
    """Choose the term for the left-hand side: the total, or else the last."""
    magnitudes = np.abs(coefficients)
    is_eligible = (
        magnitudes < 1.05 * magnitudes.min() if use_log else np.ones(len(magnitudes), bool)
    )
    has_unique_sign = (
        np.abs(np.sign(coefficients).sum() - np.sign(coefficients)) == len(magnitudes) - 1
    )
    return int(
        np.flatnonzero(
            has_unique_sign if has_unique_sign.any() and is_eligible.all() else is_eligible
        )[-1]
    )


def _simplify_coefficients(dependence: NearDependence, subject: int) -> list[np.ndarray]:
    """Return coefficients with -1 at `subject`: strongly, mildly and not simplified."""
    slopes = dependence.coefficients / -dependence.coefficients[subject]
    errors = dependence.standard_errors / abs(dependence.coefficients[subject])
    errors = errors + np.abs(slopes) * (errors[subject] + _FIT_RELATIVE_ERROR)
    margins = np.maximum(12 * errors, 1e-3 * np.abs(slopes)), 3 * errors
    versions = [
        tuple(map(_find_simplest_number, slopes, margin, strict=True)) for margin in margins
    ]
    return [np.array(version) for version in dict.fromkeys([*versions, tuple(slopes)])]


def _find_simplest_number(value: float, margin: float) -> float:
    """Return the simplest number within `margin` of `value`, or else `value`."""

    def iter_fractions(*limits: int) -> Iterator[float]:
        for limit, power in product(limits, (1, -1)):
            if fraction := Fraction(value**power).limit_denominator(limit):
                yield float(fraction**power)

    candidates = chain(
        iter_fractions(1, 4), [float(f"{value:.2g}")], iter_fractions(12, 100, 10_000)
    )
    return next((number for number in candidates if abs(number - value) <= margin), value)


def _has_simple_coefficients(coefficients: np.ndarray) -> bool:
    """Test whether all `coefficients` are integers, reciprocals, or two-digit like 0.35."""
    magnitudes = np.abs(coefficients)
    ratios = np.maximum(magnitudes, 1 / magnitudes)
    has_two_digits = [float(f"{size:.2g}") == size for size in magnitudes]
    return bool((np.isclose(ratios, np.rint(ratios), rtol=1e-12) | has_two_digits).all())


def _count_digits(rule: RegressionIdentity) -> int:
    """Count the significant digits of the factor or its reciprocal; 2 for a nonzero constant."""
    if isinstance(rule, LinearIdentity):
        return 2 * bool(rule.constant)
    formatted = (f"{abs(number):.11e}" for number in (rule.factor, 1 / rule.factor))
    return min(len(text.split("e")[0].rstrip("0")) - 1 for text in formatted)


def _iter_rounding_errors(
    errors: np.ndarray, effects: np.ndarray, allow_all_rounded: bool
) -> Iterator[np.ndarray]:
    """Yield `errors` for one rounded column, one truncated, then all rounded."""
    order = np.argsort(effects)
    indices = order if len(order) <= 3 else order[[0, len(order) // 2, -1]]
    for factor in 1, 2:
        yield from (factor * errors * (np.arange(len(errors)) == index) for index in indices)
    if allow_all_rounded:
        yield errors


def _fit_linear_identity(
    cells: np.ndarray, coefficients: np.ndarray, errors: np.ndarray
) -> LinearIdentity:
    effects = np.abs(coefficients) * errors
    # Many rounding errors are never all maximal: use 3.5 standard deviations of their sum.
    tolerance = float(min(effects.sum(), 2 * np.sqrt((effects**2).sum()))) * (1 + 1e-9)
    noise = FLOAT_RELATIVE_TOLERANCE * float(np.median(np.abs(cells) @ np.abs(coefficients)))
    sums = cells @ coefficients
    constant = find_shortest_constant(sums, tolerance + noise)
    return LinearIdentity(
        tuple(range(len(errors))), "", coefficients, constant, tolerance + noise, tolerance > 0
    )


def _fit_product_identity(
    cells: np.ndarray, powers: np.ndarray, errors: np.ndarray
) -> ProductIdentity:
    with np.errstate(all="ignore"):
        products = np.nan_to_num(np.prod(cells**powers, axis=1), posinf=0, neginf=0)
    relative_error = np.median(np.abs(errors / cells) @ np.abs(powers)) + FLOAT_RELATIVE_TOLERANCE
    tolerance = relative_error * abs(np.median(products))
    direct = find_shortest_constant(products, tolerance)
    inverse = 1 / products[products != 0]
    if 0 < abs(direct) < 1:  # Such as 1 / 703.
        direct = 1 / (find_shortest_constant(inverse, relative_error / abs(direct)) or 1 / direct)
    return ProductIdentity(
        tuple(range(len(errors))), "", powers, direct or 1.0, errors * (1 + 1e-9)
    )
