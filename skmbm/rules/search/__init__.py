"""Detection of a training table's rules, each with a significance test."""

from collections.abc import Collection, Sequence

import numpy as np

from skmbm.rules.detected import FunctionalDependency, OneHotRule, Rule
from skmbm.rules.search.brackets import find_brackets
from skmbm.rules.search.dependencies import find_functional_dependencies
from skmbm.rules.search.identities import find_identities
from skmbm.rules.search.one_hot import find_one_hot_groups
from skmbm.rules.search.orders import find_orders
from skmbm.rules.search.significance import MAX_ROW_COUNT, SearchTable
from skmbm.table.column import Column


def find_rules(
    matrix: np.ndarray, columns: Sequence[Column], excluded_columns: Collection[int] = ()
) -> tuple[Rule, ...]:
    """Return the rules in the encoded `matrix` that involve no `excluded_columns`."""
    rules = _search_rules(matrix, columns, excluded_columns)
    # The source of a bracket is a measurement, not a group.
    sources = {rule.source for rule in rules if type(rule) is FunctionalDependency}
    for key in sorted(sources.union(excluded_columns)) if rules else ():
        unsupported_rules = _find_pseudoreplicated_rules(rules, matrix, columns, key)
        rules = [rule for rule in rules if rule not in unsupported_rules]
    return tuple(rules)


def _find_pseudoreplicated_rules(
    rules: list[Rule], matrix: np.ndarray, columns: Sequence[Column], key: int
) -> list[Rule]:
    """Return the `rules` between attributes of `key` that one row per key does not support.

    Ninety pupils give no more evidence for a rule about schools than their three schools do.
    """
    observed_rows = np.flatnonzero(~np.isnan(matrix[:MAX_ROW_COUNT, key]))
    keys, key_indices = np.unique(matrix[observed_rows, key], return_inverse=True)
    if not 1 < len(keys) <= len(observed_rows) / 2:
        return []
    attributes = np.full((len(keys), len(columns)), np.nan)
    for j in {j for rule in rules if key not in rule.columns for j in rule.columns}:
        observed_mask = ~np.isnan(cells := matrix[observed_rows, j])
        attributes[key_indices[observed_mask], j] = cells[observed_mask]
        n_differing = (attributes[key_indices[observed_mask], j] != cells[observed_mask]).sum()
        if n_differing > 0.05 * (observed_mask.sum() - len(keys)):
            attributes[:, j] = np.nan
    is_constant = ~np.isnan(attributes).all(axis=0)
    candidate_rules = [
        rule
        for rule in rules
        if is_constant[list(rule.columns)].all()
        # An alias of the key, such as a town's postcode, is not treated as an attribute.
        and not (isinstance(rule, FunctionalDependency) and len(rule.keys) >= 0.9 * len(keys))
    ]
    confirmed_columns = (
        {rule.columns for rule in _search_rules(attributes, columns, ())}
        if candidate_rules
        else set()
    )
    return [rule for rule in candidate_rules if rule.columns not in confirmed_columns]


def _search_rules(
    matrix: np.ndarray, columns: Sequence[Column], excluded_columns: Collection[int]
) -> list[Rule]:
    table = SearchTable.from_matrix(matrix, columns, excluded_columns)
    groups: list[OneHotRule] = find_one_hot_groups(table)
    # One column of an exhaustive group follows from the others, and would be detected again.
    redundant = {group.columns[0] for group in groups if group.exhaustive}
    rules: list[Rule] = [*groups, *find_identities(table, redundant)]
    orders = find_orders(table, _build_linked_mask(rules, len(columns)))
    linked_mask = _build_linked_mask([*rules, *orders], len(columns))
    dependencies = find_functional_dependencies(table, linked_mask)
    # Brackets replace only a table from whole numbers to labels, which says nothing of a mean.
    lookups = [
        rule
        for rule in dependencies
        if columns[rule.source].labels or not (rule.is_total and columns[rule.target].labels)
    ]
    brackets = list(find_brackets(table, _build_linked_mask([*rules, *lookups], len(columns))))
    is_bracketed = _build_linked_mask(brackets, len(columns))
    return [
        *rules,
        *(r for r in orders if not is_bracketed[r.columns]),  # Such as decade <= age.
        *lookups,
        *(r for r in dependencies if r not in lookups and not is_bracketed[r.columns]),
        *brackets,
    ]


def _build_linked_mask(rules: Sequence[Rule], column_count: int) -> np.ndarray:
    """Return the mask of the column pairs that share one of `rules`."""
    linked_mask = np.eye(column_count, dtype=bool)
    for rule in rules:
        linked_mask[np.ix_(rule.columns, rule.columns)] = True
    return linked_mask
