"""Validated parameters of `BayesianNetwork`."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm._runtime.validation import check_choice, check_integer, check_number
from skmbm.models.parzen.space import SUPPORTS
from skmbm.network.declarations import NodeSchema
from skmbm.network.gibbs import NetworkGibbsSampler
from skmbm.network.tables.em import TableEM
from skmbm.network.tables.network import WeightedRows

_SEARCH_PARAMETERS = {"search_effort", "algorithm", "criterion"}
_PARZEN_PARAMETERS = {"trend", "support", "max_kernels", "sampler"}


@dataclass(frozen=True)
class NetworkConfig:
    """See `BayesianNetwork` for the meaning of each field."""

    search_effort: float
    algorithm: str
    criterion: str
    prior: float | None
    n_init: int
    max_iter: int
    tol: float
    trend: str | None
    support: str
    max_kernels: int
    sampler: NetworkGibbsSampler
    workers: Workers

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], seed: int, workers: Workers) -> Self:
        """Validate the estimator's `parameters`."""

        def get_choice(name: str, *choices: str | None) -> Any:
            return check_choice(name, parameters[name], choices)

        def get_count(name: str, maximum: int | None = None) -> int:
            return check_integer(name, parameters[name], 1, maximum)

        prior = parameters["prior"]
        max_tries = get_count("max_tries")
        uses_rejection = get_choice("sampler", "slice", "rejection") == "rejection"
        return cls(
            check_number("search_effort", parameters["search_effort"], 0),
            get_choice("algorithm", "structural-em", "em-per-graph"),
            get_choice("criterion", "bdeu", "bic"),
            None if prior is None else check_number("prior", prior, 1e-9, 1e9),
            get_count("n_init"),
            get_count("max_iter"),
            check_number("tol", parameters["tol"], 0),
            get_choice("trend", "auto", "linear", None),
            get_choice("support", *SUPPORTS),
            sys.maxsize if parameters["max_kernels"] is None else get_count("max_kernels"),
            NetworkGibbsSampler(
                seed,
                get_count("n_chains", 10_000),
                get_count("n_sweeps"),
                max_tries if uses_rejection else None,
            ),
            workers,
        )

    @property
    def inference_args(self) -> tuple[NetworkGibbsSampler, Workers]:
        """The sampler and workers that the inference methods of a fitted model take."""
        return self.sampler, self.workers

    def create_em(self, X: np.ndarray, weights: np.ndarray | None) -> TableEM:
        """Return a `TableEM` for the rows `X` with `weights`."""
        # Noise averages out over the rows, so the E step needs little sampling in each.
        sampler = replace(self.sampler, n_chains=4, n_sweeps=2)
        silent_workers = replace(self.workers, verbose=0)
        rows = WeightedRows.from_matrix(X, weights)
        return TableEM(rows, self.max_iter, self.tol, self.n_init, sampler, silent_workers)


def check_no_search_parameters(non_default_names: Collection[str]) -> None:
    """Raise `ValueError` if `non_default_names` has a search parameter, given a fixed graph."""
    for name in sorted(_SEARCH_PARAMETERS.intersection(non_default_names)):
        raise ValueError(
            f"edges fixes the graph, so {name} would have no effect. Leave it at its default or, "
            "to learn more edges, pass these as required_edges."
        )


def describe_unused_parameters(
    non_default_names: Collection[str], sampler: str, nodes: NodeSchema
) -> list[str]:
    """Return a message for each parameter in `non_default_names` that has no effect."""
    is_categorical = nodes.n_states > 0
    requirements = {
        "a numeric column": (not is_categorical.all(), _PARZEN_PARAMETERS),
        "a categorical node": (is_categorical.any(), {"prior", "criterion"}),
        "two categorical columns, or no numeric column": (
            is_categorical.all() or is_categorical[: len(nodes.schema.names)].sum() > 1,
            {"algorithm", "max_iter", "tol"},
        ),
        "a hidden variable and no numeric column": (
            is_categorical.all() and bool(nodes.hidden),
            {"n_init"},
        ),
        'sampler="rejection"': (sampler == "rejection", {"max_tries"}),
    }
    return [
        f"{name} has no effect here, since it needs {requirement}."
        for requirement, (is_met, names) in requirements.items()
        for name in sorted(names.intersection(non_default_names))
        if not is_met
    ]
