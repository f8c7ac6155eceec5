"""The step to which a column's values were rounded, in any units."""

import numpy as np

_REMAINDER_TOLERANCE = 2e-3  # In steps. It admits values that were stored as float32.
_MIN_RELATIVE_STEP = 1e-6  # Of the range. A finer step has no effect on any score.


def estimate_rounding_step(cells: np.ndarray) -> float:
    """Return the largest step that divides all differences of `cells`, or 0 if there is none.

    Euclid's algorithm needs no decimal digits, so the step follows a change of units or origin.
    NaN marks a missing value.
    """
    differences = np.diff(np.unique(cells[~np.isnan(cells)]))
    min_step = _MIN_RELATIVE_STEP * differences.sum()
    differences = candidates = differences[differences > min_step]
    while len(candidates) and (step := candidates.min()) > min_step:
        multiples = np.rint(differences / step)
        remainders = np.abs(differences - multiples * step)
        candidates = remainders[remainders > _REMAINDER_TOLERANCE * step]
        if not len(candidates):
            return float(differences.sum() / multiples.sum())
    return 0.0
