"""Analysis of multiple imputations: missing patterns, pooling, tests and long format."""

from skmbm.analysis.description import describe_imputations
from skmbm.analysis.hypothesis_tests import pool_chi2, pool_likelihood_ratio
from skmbm.analysis.long_format import stack_imputations
from skmbm.analysis.mcar import check_mcar
from skmbm.analysis.missingness_patterns import missing_patterns
from skmbm.analysis.pooled import PooledEstimate
from skmbm.analysis.pooling import pool

__all__ = [
    "PooledEstimate",
    "check_mcar",
    "describe_imputations",
    "missing_patterns",
    "pool",
    "pool_chi2",
    "pool_likelihood_ratio",
    "stack_imputations",
]
