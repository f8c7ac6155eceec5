"""Formatting of identities as human-readable formulas."""

import numpy as np

from skmbm.rules.identities import LinearIdentity, ProductIdentity
from skmbm.rules.search.significance import SearchTable
from skmbm.table.column import SECONDS_PER_DAY


def format_formula(table: SearchTable, rule: LinearIdentity | ProductIdentity, subject: int) -> str:
    """Format `rule`, solved for the term at index `subject`."""
    if isinstance(rule, LinearIdentity):
        return _format_linear_formula(table, rule, subject)
    return _format_product_formula(table, rule, subject)


def _format_linear_formula(table: SearchTable, rule: LinearIdentity, subject: int) -> str:
    """Format as "total = a + b" or "a + b = 100"; the coefficient at `subject` is -1."""
    kinds = np.array([table.columns[j].kind for j in rule.columns])
    coefficients = rule.coefficients
    names = [table.format_name(j) for j in rule.columns]
    if "number" not in kinds:  # Hide the internal units: days for dates, otherwise seconds.
        coefficients = coefficients / np.where(kinds == "date", SECONDS_PER_DAY, 1)
        coefficients = coefficients / -coefficients[subject]
    if (coefficients < 0).all():
        terms = [_format_term(-c, name) for c, name in zip(coefficients, names, strict=True)]
        return f"{' + '.join(terms)} = {-rule.constant + 0.0:.10g}"
    signed_terms = [
        (c, _format_term(abs(c), name)) for c, name in zip(coefficients, names, strict=True)
    ]
    del signed_terms[subject]
    signed_terms.sort(key=lambda pair: pair[0] < 0)
    signed_terms += [(-rule.constant, f"{abs(rule.constant):.10g}")] if rule.constant else []
    right_side = "".join(f" {'-' if c < 0 else '+'} {term}" for c, term in signed_terms)
    return f"{names[subject]} = {right_side.removeprefix(' + ')}"


def _format_product_formula(table: SearchTable, rule: ProductIdentity, subject: int) -> str:
    """Format as "bmi = 10000 * wgt / hgt**2"; the power at `subject` is -1."""
    numerator = list[str]()
    denominator = list[str]()
    for term_index, (j, power) in enumerate(zip(rule.columns, rule.powers.tolist(), strict=True)):
        if term_index != subject:
            factor = table.format_name(j) + (f"**{abs(power):.6g}" if abs(power) != 1 else "")
            (numerator if power > 0 else denominator).append(factor)
    if rule.factor > 1 and rule.factor % 1 == 0:
        denominator.append(f"{rule.factor:.10g}")
    elif rule.factor != 1:
        numerator.insert(0, f"{1 / rule.factor:.6g}")
    right_side = " / ".join([" * ".join(numerator) or "1", *denominator])
    return f"{table.format_name(rule.columns[subject])} = {right_side}"


def _format_term(magnitude: float, name: str) -> str:
    if np.isclose(magnitude, 1, rtol=1e-12, atol=0):
        return name
    is_short = float(f"{magnitude:.4g}") == magnitude
    return (
        f"{magnitude:.6g} * {name}"
        if is_short or magnitude > 1
        else f"{name} / {1 / magnitude:.6g}"
    )
