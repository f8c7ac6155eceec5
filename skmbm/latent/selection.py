"""Diagnostics of fitted modes, and selection of the number of classes."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist
from scipy.special import entr

from skmbm.latent.em import LatentEMState
from skmbm.latent.patterns import ResponsePatterns
from skmbm.latent.problem import score_mode
from skmbm.latent.search import LatentModeSearch

MAX_CLASS_COUNTS_NO_CHANGE = 2  # Class counts evaluated after the best one.
_MIN_CLASS_ROW_COUNT = 0.5
_DUPLICATE_TOLERANCE = 0.01


class LatentClassCandidate(NamedTuple):
    """A fit with one number of classes. The first of `scores` is the selection criterion."""

    mode: LatentEMState
    log_likelihood: float
    scores: dict[str, float]
    entropy: float
    empty_classes: np.ndarray
    duplicate_pairs: np.ndarray

    @property
    def n_classes(self) -> int:
        """The number of classes, empty ones included."""
        return self.mode.parameter_table.shape[1]

    @property
    def is_nondegenerate(self) -> bool:
        """Whether no class is empty or a duplicate."""
        return self.n_classes == 1 or len(self.empty_classes) + len(self.duplicate_pairs) == 0


def evaluate_mode(
    patterns: ResponsePatterns, mode: LatentEMState, prior: float, search: LatentModeSearch
) -> LatentClassCandidate:
    """Score `mode`, and find its empty and duplicate classes. A `prior` of 0 means no prior."""
    methods = ["cs-map", "bic-map"] if prior else ["bic-ml"]
    probabilities, log_likelihoods = patterns.compute_posteriors(mode.parameter_table)
    is_empty = patterns.weights @ probabilities < _MIN_CLASS_ROW_COUNT
    return LatentClassCandidate(
        mode=mode,
        log_likelihood=float(patterns.weights @ log_likelihoods),
        scores={
            name: score_mode(patterns, mode.parameter_table, name, prior, search)
            for name in methods
        },
        entropy=float(patterns.weights @ entr(probabilities).sum(axis=1)),
        empty_classes=np.flatnonzero(is_empty),
        duplicate_pairs=find_duplicate_pairs(mode.parameter_table, np.flatnonzero(~is_empty)),
    )


def find_duplicate_pairs(parameter_table: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the pairs among `classes` that agree on every parameter but their weights."""
    pairs = classes[np.column_stack(np.triu_indices(len(classes), 1))]
    return pairs[pdist(parameter_table[1:, classes].T, "chebyshev") < _DUPLICATE_TOLERANCE]


def find_collapsed_measurements(
    patterns: ResponsePatterns, parameter_table: np.ndarray
) -> np.ndarray:
    """Return a mask of the measurements in which a class has no variance above rounding."""
    sizes, _, scatters = patterns.run_e_step(parameter_table[:, None]).moments
    is_collapsed = (sizes >= _MIN_CLASS_ROW_COUNT) & (
        scatters <= sizes * patterns.min_std[:, None, None] ** 2
    )
    return is_collapsed.any(axis=(1, 2))


def search_class_counts(
    patterns: ResponsePatterns, class_counts: range, prior: float, search: LatentModeSearch
) -> tuple[list[LatentClassCandidate], LatentClassCandidate]:
    """Add classes until `MAX_CLASS_COUNTS_NO_CHANGE` counts do not improve; refine the best."""
    candidates: list[LatentClassCandidate] = []
    for n_classes in class_counts:
        previous_mode = candidates[-1].mode if candidates else None
        mode = search.find_coarse_mode(patterns, n_classes, prior, previous_mode)
        candidates.append(evaluate_mode(patterns, mode, prior, search))
        if n_classes - _select_best_candidate(candidates).n_classes >= MAX_CLASS_COUNTS_NO_CHANGE:
            break
    best = _select_best_candidate(candidates)
    refined_best = evaluate_mode(
        patterns, search.refine_mode(patterns, best.mode, prior), prior, search
    )
    candidates = [refined_best if candidate is best else candidate for candidate in candidates]
    return candidates, refined_best


def _select_best_candidate(candidates: list[LatentClassCandidate]) -> LatentClassCandidate:
    """Return the non-degenerate candidate with the best score.

    Permuting two empty or equal classes gives no new mode, so the k! correction overrates
    degenerate fits. On a small table or under a weak prior it would favour unboundedly many
    empty classes.
    """
    return max(
        candidates,
        key=lambda candidate: (candidate.is_nondegenerate, next(iter(candidate.scores.values()))),
    )


def build_score_table(
    candidates: list[LatentClassCandidate], patterns: ResponsePatterns, log_jacobian: float
) -> dict[str, np.ndarray]:
    """Return the fit statistics of `candidates` as columns."""
    rows = [_compute_fit_statistics(candidate, patterns, log_jacobian) for candidate in candidates]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _compute_fit_statistics(
    candidate: LatentClassCandidate, patterns: ResponsePatterns, log_jacobian: float
) -> dict[str, float]:
    n_classes = candidate.n_classes
    n_rows = max(patterns.n_rows, 1)
    n_parameters_per_class = (
        int(patterns.offsets[-1]) - len(patterns.offsets) + 1 + 2 * patterns.n_measurements
    )
    n_parameters = n_classes * (n_parameters_per_class + 1) - 1
    log_likelihood = candidate.log_likelihood + log_jacobian
    penalties = {
        "aic": 2,
        "bic": np.log(n_rows),
        "adjusted_bic": np.log((n_rows + 2) / 24),
        "caic": np.log(n_rows) + 1,
    }
    max_entropy = patterns.n_rows * np.log(n_classes)
    return {
        "n_classes": n_classes,
        **{name: score + log_jacobian for name, score in candidate.scores.items()},
        "log_likelihood": log_likelihood,
        "n_parameters": n_parameters,
        **{
            name: penalty * n_parameters - 2 * log_likelihood for name, penalty in penalties.items()
        },
        "entropy": candidate.entropy,
        "separation": 1 - candidate.entropy / max_entropy if max_entropy else np.nan,
        "n_empty": len(candidate.empty_classes),
        "n_duplicate_pairs": len(candidate.duplicate_pairs),
    }
