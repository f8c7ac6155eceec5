"""Marginal likelihood of multinomial models with missing values and hidden variables.

Every score applies to any discrete Bayesian network; a latent class model is the network
with one hidden parent. A model is described by NumPy arrays:

- `FlatGraph` stores the graph and indexes all probabilities in one flat vector ``theta``:
  the variables' tables concatenated, each of shape (*parent states, states) in C order.
  Counts and Dirichlet parameters (``prior``) are vectors with the same layout.
- `DiscreteEvidenceModel` is the protocol: ``layout``, the data as ``codes`` and
  ``n_rows``, and the methods ``run_e_step``, ``find_mode`` (EM to the best mode) and
  ``compute_information`` (the negative Hessian; use `compute_numerical_information` if
  there is no closed form).

`compute_log_evidence` evaluates any of `EVIDENCE_METHODS`. ``"mcmc"`` reads only
``layout`` and ``codes``, unless there is exactly one hidden variable, in which case it
checks its estimate against the mode. The approximations multiply by k! for each hidden
variable with k states, which assumes a prior that is symmetric in those states.
``"mcmc"`` integrates over all label permutations and needs no correction.
"""

from skmbm.evidence.hessian import NotPositiveDefiniteError, compute_numerical_information
from skmbm.evidence.model import DiscreteEvidenceModel, Evidence, FlatFamilies, FlatGraph
from skmbm.evidence.rows import find_distinct_rows, repeat_rows
from skmbm.evidence.scores import (
    EVIDENCE_METHODS,
    approximate_log_evidence,
    compute_complete_log_evidence,
    compute_log_evidence,
)

__all__ = [
    "EVIDENCE_METHODS",
    "DiscreteEvidenceModel",
    "Evidence",
    "FlatFamilies",
    "FlatGraph",
    "NotPositiveDefiniteError",
    "approximate_log_evidence",
    "compute_complete_log_evidence",
    "compute_log_evidence",
    "compute_numerical_information",
    "find_distinct_rows",
    "repeat_rows",
]
