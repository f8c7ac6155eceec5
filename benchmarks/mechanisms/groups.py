"""The optional mechanisms of grouped models."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest.mock import patch

import numpy as np

from skmbm.groups import (
    design,
    error_process,
    mixed_regression,
    sampler_effects,
    stacking,
    univariate,
)
from skmbm.groups.label_stacking import LabelContext
from skmbm.groups.state_space import GroupProcess
from skmbm.imputation.subproblems import WideLayout

SCOREBOARDS: tuple[str, ...] = ("groups",)

SWITCHES: dict[str, Callable[[], AbstractContextManager]] = {
    "fitted group gate": lambda: patch.object(
        stacking, "fit_softmax_gate", lambda results, prior: prior.mean
    ),
    "disagreement penalty": lambda: patch.object(stacking, "_MAX_DISAGREEMENT_STD", np.inf),
    "volatility": lambda: patch.object(
        mixed_regression, "predict_volatility", lambda series, *_: np.zeros(len(series.observed))
    ),
    "label context": lambda: patch.object(
        LabelContext,
        "build_terms",
        lambda self, rows: list(np.zeros((2, len(rows), self.label_count))),
    ),
    "random slopes on inputs": lambda: patch.object(error_process, "_MAX_SLOPE_COUNT", 0),
    "seasons": lambda: patch.object(univariate, "_MAX_SEARCH_COUNT", 0),
    "drifting harmonics": lambda: patch.object(univariate, "_MAX_DRIFT_COUNT", 0),
    "trading days": lambda: patch.object(univariate, "find_day_length", lambda time_unit: 0.0),
    "level intercepts": lambda: patch.object(
        mixed_regression, "fit_level_intercepts", lambda residuals, panel: []
    ),
    "causal range correction": lambda: patch.object(
        GroupProcess, "correct_range", lambda self, row_count: self
    ),
    "lagged inputs": lambda: patch.object(
        design.MixedDesign,
        "_build_lagged_terms",
        lambda self, context, rows: [],
    ),
    "group interactions": lambda: patch.object(design, "_INTERACTION_INPUT_COUNT", 1),
    "group size terms": lambda: patch.object(
        sampler_effects, "_build_size_terms", lambda panel: np.empty((len(panel), 0))
    ),
    "wide layout": lambda: patch.object(WideLayout, "build_problem", lambda self: None),
    "visit terms": lambda: patch.object(
        sampler_effects, "build_visit_indicators", lambda panel: np.empty((len(panel), 0))
    ),
    "slope likelihoods": lambda: patch.object(
        sampler_effects, "link_slopes", lambda regressions, *_: (regressions, {})
    ),
}
