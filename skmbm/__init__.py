"""Imputation, prediction and inference for tables with missing values."""

from skmbm._version import __version__
from skmbm.analysis import (
    PooledEstimate,
    check_mcar,
    describe_imputations,
    missing_patterns,
    pool,
    pool_chi2,
    pool_likelihood_ratio,
    stack_imputations,
)
from skmbm.diagnostics.diagnosis import Diagnosis
from skmbm.distributions import LabelDistribution, NumericDistribution
from skmbm.estimators.bayesian_network import BayesianNetwork
from skmbm.estimators.blanket_model import MarkovBlanketModel
from skmbm.estimators.classifier import MarkovBlanketClassifier
from skmbm.estimators.imputer import GibbsImputer
from skmbm.estimators.latent_class import LatentClassModel
from skmbm.estimators.parzen import ParzenConditionalDensity, ParzenDensity
from skmbm.estimators.regressor import MarkovBlanketRegressor
from skmbm.estimators.warm_up import warm_up
from skmbm.evidence import Evidence, NotPositiveDefiniteError
from skmbm.network.strength import EdgeStrength
from skmbm.storage import RefitWarning
from skmbm.storage.format1 import placeholders

placeholders.install()

__all__ = [
    "BayesianNetwork",
    "Diagnosis",
    "EdgeStrength",
    "Evidence",
    "GibbsImputer",
    "LabelDistribution",
    "LatentClassModel",
    "MarkovBlanketClassifier",
    "MarkovBlanketModel",
    "MarkovBlanketRegressor",
    "NotPositiveDefiniteError",
    "NumericDistribution",
    "ParzenConditionalDensity",
    "ParzenDensity",
    "PooledEstimate",
    "RefitWarning",
    "__version__",
    "check_mcar",
    "describe_imputations",
    "missing_patterns",
    "pool",
    "pool_chi2",
    "pool_likelihood_ratio",
    "stack_imputations",
    "warm_up",
]
