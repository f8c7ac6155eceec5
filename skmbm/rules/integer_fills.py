"""Point imputations that still satisfy the rules when integer columns are rounded."""

import numpy as np

from skmbm.rules.inference import ConstrainedInference


def fill_with_integers(
    inference: ConstrainedInference, matrix: np.ndarray, integer_mask: np.ndarray
) -> np.ndarray:
    """Impute `matrix`, such that rounding the columns in `integer_mask` violates no rule.

    Where it would, the term with the smallest scale is rounded and the row is imputed again, so
    that the larger terms absorb the change.
    """
    rules = *inference.constraints.detected, *inference.constraints.declared
    X_filled = inference.fill_missing_values(matrix.copy())
    for _ in range(integer_mask.sum()):
        X_rounded = np.where(integer_mask & np.isnan(matrix), np.rint(X_filled), X_filled)
        conflict_mask = np.zeros(matrix.shape, bool)
        for rule in rules:
            is_violated = rule.find_violations(X_rounded) & ~rule.find_violations(X_filled)
            conflict_mask[:, rule.columns] |= is_violated[:, None]
        conflict_mask &= np.abs(X_rounded - X_filled) > 0
        has_conflict = conflict_mask.any(axis=1)
        if not has_conflict.any():
            break
        scales = np.where(conflict_mask[has_conflict], inference.scaling.scales, np.inf)
        cells = np.flatnonzero(has_conflict), scales.argmin(axis=1)
        matrix = np.where(has_conflict[:, None], matrix, X_filled)
        matrix[cells] = X_rounded[cells]
        X_filled[has_conflict] = inference.fill_missing_values(matrix.copy())[has_conflict]
    return X_filled
