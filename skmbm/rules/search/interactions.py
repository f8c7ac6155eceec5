"""Detection of a column that is the product of a number and a 0/1 flag.

The search on logarithms cannot find it, since it omits the rows with a 0.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from skmbm.rules.identities import FlagProduct
from skmbm.rules.search.formulas import format_formula
from skmbm.rules.search.identity_checks import SEARCH_ROW_COUNT
from skmbm.rules.search.significance import SearchTable

# Of the rows with a nonzero number, under each value of the flag. Fewer can match by coincidence.
_MIN_ROW_COUNT = 15


def find_flag_products(table: SearchTable, candidate_columns: list[int]) -> Iterator[FlagProduct]:
    """Yield each identity `product = number * flag` that holds in all rows of `table`.

    The number and the product are among `candidate_columns`.
    """
    flags = [j for j in table.select_numeric_columns() if _is_flag(table, j)]
    rows = table.rows[:SEARCH_ROW_COUNT]
    cells = rows[:, candidate_columns]
    is_nonzero = (np.abs(cells) > 0).astype(np.float32)
    off_counts, on_counts = ((rows[:, flags] == value).T @ is_nonzero for value in (0, 1))
    products = set[int]()
    for flag_index, index in np.argwhere((off_counts == 0) & (on_counts >= _MIN_ROW_COUNT)):
        flag = flags[flag_index]
        product = candidate_columns[index]
        differences = np.abs(cells - cells[:, [index]])[rows[:, flag] == 1]
        is_equal = ~(differences > 0).any(axis=0) & (off_counts[flag_index] >= _MIN_ROW_COUNT)
        for number in np.compress(is_equal, candidate_columns).tolist():
            rule = FlagProduct(
                (number, flag, product), "", np.array([1.0, 1, -1]), 1.0, np.zeros(3)
            )
            if product not in products and _is_confirmed(table, rule):
                products.add(product)
                yield replace(rule, text=format_formula(table, rule, 2))


def _is_flag(table: SearchTable, column: int) -> bool:
    return np.array_equal(table.profiles[column].values, [0, 1])


def _is_confirmed(table: SearchTable, rule: FlagProduct) -> bool:
    cells = table.rows[:, rule.columns]
    matches = cells[(np.abs(cells) > 0).all(axis=1), 0]
    is_varied = len(matches) >= _MIN_ROW_COUNT and len(np.unique(matches)) > 2
    return is_varied and not rule.find_violations(table.rows).any()
