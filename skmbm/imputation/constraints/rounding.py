"""The rounding error of cells that are solved from an identity before the chains run."""

from collections.abc import Iterable, Iterator

import numpy as np

from skmbm.imputation.problem import ImputationProblem


def add_rounding_errors(
    problem: ImputationProblem,
    X_encoded: np.ndarray,
    bounds: np.ndarray,
    imputations: Iterable[np.ndarray],
    seed: int,
) -> Iterator[np.ndarray]:
    """Yield `imputations` of `X_encoded`, with each such cell drawn uniformly within its error.

    A draw is rounded to its column's precision, and discarded if it violates a rule.
    """
    constraints = problem.constraints
    if not constraints.detected:
        yield from imputations
        return
    matrix = constraints.prepare_rows(X_encoded)
    _, errors = constraints.propagate_constraints(
        matrix, bounds, False, problem.columns[: matrix.shape[1]]
    )
    columns = [j for j in np.flatnonzero(errors.any(axis=0)).tolist() if j in problem.variables]
    rng = np.random.default_rng(seed)
    for X_imputed in imputations:
        for j in columns:
            rows = np.flatnonzero(errors[:, j])
            block = X_imputed[rows]
            noise = errors[rows, j] * rng.uniform(-1, 1, len(rows))
            block[:, j] = problem.variables[j].limits.round(block[:, j] + noise)
            is_valid = (bounds[0, j] <= block[:, j]) & (block[:, j] <= bounds[1, j])
            for rule in *constraints.detected, *constraints.declared:
                if j in rule.columns:
                    is_valid &= ~rule.find_violations(block)
            X_imputed[rows[is_valid], j] = block[is_valid, j]
        yield X_imputed
