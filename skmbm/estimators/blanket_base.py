"""The parameters that the Markov blanket estimators share."""

from typing import Any

import numpy as np

from skmbm.estimators.base import TableEstimator
from skmbm.estimators.parameters import (
    DEFAULT_CHAIN_COUNT,
)
from skmbm.models.blanket.table_model import check_size_limits
from skmbm.models.parzen.bandwidth import MAX_KERNELS


class BlanketEstimator(TableEstimator):
    """Base class that stores the parameters documented in `MarkovBlanketModel`."""

    def __init__(
        self,
        *,
        conditional: Any = "auto",
        bandwidth: Any = "loo",
        bandwidth_scale: float = 1.0,
        max_kernels: int | None = MAX_KERNELS,
        blankets: Any = None,
        n_chains: int = DEFAULT_CHAIN_COUNT,
        n_sweeps: int = 2,
        order: str = "fixed",
        categorical_features: Any = "from_dtype",
        missing_values: Any = np.nan,
        memory: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.conditional = conditional
        self.bandwidth = bandwidth
        self.bandwidth_scale = bandwidth_scale
        self.max_kernels = max_kernels
        self.blankets = blankets
        self.n_chains = n_chains
        self.n_sweeps = n_sweeps
        self.order = order
        self.categorical_features = categorical_features
        self.missing_values = missing_values
        self.memory = memory
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _fit_schema(self, X: Any, **overrides: Any) -> np.ndarray:
        X_encoded = super()._fit_schema(X, **overrides)
        check_size_limits(self.schema_.columns)
        return X_encoded
