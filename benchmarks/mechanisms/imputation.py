"""The optional mechanisms of the multiple-imputation sampler."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from unittest.mock import patch

from skmbm.imputation import sampler
from skmbm.imputation.conditionals import normal_regression, transforms
from skmbm.imputation.conditionals.factory import ConditionalFactory
from skmbm.imputation.conditionals.tilt import ExponentialTilt
from skmbm.imputation.conditionals.tilted import TiltSampler
from skmbm.imputation.features import auxiliary
from skmbm.imputation.outcomes import selection

SCOREBOARDS: tuple[str, ...] = ("studies", "totals")

SWITCHES: dict[str, Callable[[], AbstractContextManager]] = {
    "missingness odds": lambda: patch.object(
        ConditionalFactory, "reweight_by_missingness_odds", lambda self, spec, score: spec
    ),
    "residual transform": lambda: patch.object(
        transforms, "fit_mean_regression", return_value=SimpleNamespace(unexplained_fraction=1.0)
    ),
    "normal conditionals": lambda: patch.object(
        ConditionalFactory, "create_normal_candidate", return_value=None
    ),
    "product regressions": lambda: patch.object(sampler, "find_regressions", return_value=[]),
    "skewed input regressions": lambda: patch.object(
        selection, "propose_linear_regression", return_value=None
    ),
    "event regressions": lambda: patch.object(
        selection, "propose_event_regression", return_value=None
    ),
    "long tails": lambda: patch.object(TiltSampler, "extend_tails", lambda self, state: self),
    "leverage adjustment": lambda: patch.object(
        TiltSampler, "adjust_for_leverage", lambda self, state: self
    ),
    "random prior means": lambda: patch.object(
        ExponentialTilt, "sample_prior_means", return_value=0.0
    ),
    "slope shrinkage": lambda: patch.object(
        normal_regression,
        "shrink_whitened_slopes",
        lambda cholesky, estimates, noise, *args: (estimates, noise, 0.0),
    ),
    "contrasts": lambda: patch.object(auxiliary, "fit_contrasts", return_value={}),
    "neighbour residuals": lambda: patch.object(
        auxiliary, "fit_neighbour_residuals", return_value={}
    ),
    "rare category effects": lambda: patch.object(
        auxiliary, "fit_category_effects", return_value=[]
    ),
}
