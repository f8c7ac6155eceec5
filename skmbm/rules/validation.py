"""Comparison of detected identities with the model that they would overrule.

An identity without exceptions cannot lose. One with exceptions moves a row's whole discrepancy into
the solved cell, magnified if that term is small.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from skmbm.rules.constraint_set import ConstraintSet
from skmbm.rules.identities import Identity, ObservedTotal

# Of the squared errors. A smaller loss is the price of exact values in all the other rows.
_MAX_ERROR_RATIO = 1.5
_IGNORED_ROW_COUNT = 2  # The worst rows are not compared: isolated entry errors remove no rule.
_MAX_SAMPLED_ROW_COUNT = 200  # Of the rows that satisfy an identity.

# Maps row indices and columns to the model's leave-one-out means, of shape (rows, columns).
type LooPredictor = Callable[[np.ndarray, Sequence[int]], np.ndarray]


def drop_harmful_identities(
    constraints: ConstraintSet,
    rows: np.ndarray,
    weights: np.ndarray,
    predict_loo: LooPredictor,
) -> tuple[ConstraintSet, list[str]]:
    """Drop each identity that fills a column of `rows` worse than the model; return notes too."""
    harmful = [
        rule
        for rule in constraints.get_rules(Identity)
        if not isinstance(rule, ObservedTotal) and _is_harmful(rule, rows, weights, predict_loo)
    ]
    notes = [
        f"The identity {rule.text} is not used: it fails in {rule.find_violations(rows).sum():,} "
        "rows, so its solutions have a larger error than the model's fills."
        for rule in harmful
    ]
    detected = tuple(rule for rule in constraints.detected if rule not in harmful)
    return replace(constraints, detected=detected), notes


def _is_harmful(
    identity: Identity, rows: np.ndarray, weights: np.ndarray, predict_loo: LooPredictor
) -> bool:
    """Test whether `identity` raises the leave-one-out error of any of its terms."""
    is_violated = identity.find_violations(rows)
    if is_violated.sum() <= _IGNORED_ROW_COUNT:
        return False
    satisfied = np.flatnonzero(~np.isnan(rows[:, identity.columns]).any(axis=1) & ~is_violated)
    step = len(satisfied) // _MAX_SAMPLED_ROW_COUNT + 1
    indices = np.r_[np.flatnonzero(is_violated), satisfied[::step]]
    weights = weights[indices] * np.where(is_violated[indices], 1, step)
    block = rows[indices]
    for j, means in zip(identity.columns, predict_loo(indices, identity.columns).T, strict=True):
        lower, upper = identity.solve_bounds(block, j)
        solutions = np.fmin(np.fmax(means, lower), upper)
        rule_losses, model_losses = weights * (np.array([solutions, means]) - block[:, j]) ** 2
        compared = np.argsort(rule_losses - model_losses)[:-_IGNORED_ROW_COUNT]
        if rule_losses[compared].sum() > _MAX_ERROR_RATIO * model_losses[compared].sum():
            return True
    return False
