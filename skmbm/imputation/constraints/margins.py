"""The margin of an order as a variable of its own, so that draws can tie with their bound."""

import numpy as np

from skmbm.imputation.grids import ValueLimits
from skmbm.rules import ConstraintSet, FunctionalDependency, LinearIdentity, OrderRule
from skmbm.rules.detected import FLOAT_RELATIVE_TOLERANCE


def find_tied_orders(constraints: ConstraintSet) -> list[OrderRule]:
    """Return the orders with ties whose columns may be solved from their margin."""
    fixed_columns = {rule.columns[0] for rule in constraints.declared}
    fixed_columns |= {rule.target for rule in constraints.get_rules(FunctionalDependency)}
    return [
        order
        for order in constraints.get_rules(OrderRule)
        if order.has_ties and fixed_columns.isdisjoint(order.columns)
    ]


def build_margin(
    order: OrderRule, matrix: np.ndarray, lower_limits: ValueLimits, upper_limits: ValueLimits
) -> tuple[np.ndarray, ValueLimits, LinearIdentity]:
    """Return the margins of `order`, their limits, and their identity as the next column."""
    margins = np.maximum(-order.residuals(matrix), 0)
    limits = ValueLimits(0, np.inf)
    if lower_limits.step and upper_limits.step:
        decimals = max(lower_limits.decimals, upper_limits.decimals)
        limits = ValueLimits(0, np.inf, 10.0**-decimals, decimals)
    # A solved value is rounded to the precision of its column.
    tolerance = max(lower_limits.step, upper_limits.step) / 2 + FLOAT_RELATIVE_TOLERANCE
    coefficients = np.array([1.0, -1.0, 1.0])
    identity = LinearIdentity((*order.columns, matrix.shape[1]), "", coefficients, 0.0, tolerance)
    return limits.round(margins), limits, identity
