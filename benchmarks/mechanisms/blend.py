"""Switches for the optional mechanisms of the mixture of experts."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from unittest.mock import patch

import numpy as np

from skmbm.models import gaussian_fit
from skmbm.models.blanket import auto, expert_fitting, mean_calibration
from skmbm.models.blanket.mean_calibration import MeanCalibration

SCOREBOARDS = ("fills", "totals", "predictions")


def _build_switch(owner: object, name: str, value: object) -> Callable[[], AbstractContextManager]:
    return partial(patch.object, owner, name, value)


SWITCHES: dict[str, Callable[[], AbstractContextManager]] = {
    "neighbour expert": _build_switch(
        auto, "build_expert_specs", lambda data, _: expert_fitting.build_expert_specs(data, None)
    ),
    "random effects": _build_switch(
        expert_fitting, "select_effect_columns", lambda *_: np.empty(0, np.intp)
    ),
    "sparse regressions": _build_switch(expert_fitting, "_build_sparse_specs", lambda _: []),
    "parameter variance": _build_switch(expert_fitting, "estimate_variance_factor", lambda *_: 1.0),
    "gate fitting": _build_switch(auto, "fit_softmax_gate", lambda _, prior, mask: prior.mean),
    "scale factors": _build_switch(
        auto, "estimate_scale_factors", lambda _, gate, layout: np.ones(len(gate.slopes))
    ),
    "mean calibration": _build_switch(
        MeanCalibration, "compute_shifts", lambda _, rows, *args: np.zeros(rows.shape)
    ),
    "prior shrinkage": _build_switch(mean_calibration, "_estimate_noise_fraction", lambda *_: 0.0),
    "sparse column refit": _build_switch(
        gaussian_fit, "_refit_sparse_columns", lambda gaussian, *_: gaussian
    ),
    "sparse column bias": _build_switch(
        expert_fitting, "_compute_gaussian_bias", lambda _: expert_fitting._GAUSSIAN_BIAS
    ),
}
