"""Switches for the optional mechanisms of the default regressor and classifier."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from unittest.mock import patch

import numpy as np

from skmbm.calibration.extrapolation import BoundarySlopes
from skmbm.prediction import (
    blend_calibration,
    defaults,
    preprocessing,
    ratios,
    stackers,
    target_fitting,
    training_data,
)
from skmbm.prediction.log_scale import TargetLogScale

SCOREBOARDS = ("predictions", "totals")

SWITCHES: dict[str, Callable[[], AbstractContextManager]] = {
    "learner_stacking": partial(
        patch.multiple, stackers, _LOG_WEIGHT_PRIOR_STD=1e-9, _LOGIT_WEIGHT_PRIOR_STD=1e-9
    ),
    "learner_clipping": partial(patch.object, stackers, "_CLIP_RADIUS", 1e30),
    "target_mean_calibration": partial(
        patch.object, stackers, "_fit_offset_factors", lambda *_: (np.zeros(1), np.ones(1))
    ),
    "probability_smoothing": partial(patch.object, stackers, "_SMOOTHING_PSEUDO_COUNT", 0.0),
    "joint_mean_blend": partial(
        patch.object, blend_calibration, "fit_stacking_weights", lambda *_: np.array([1.0, 0.0])
    ),
    "joint_probability_blend": partial(
        patch.object,
        blend_calibration.ClassificationBlendCalibration,
        "predict_proba",
        lambda _, joint_proba, ensemble_proba: ensemble_proba,
    ),
    "boundary_slopes": partial(
        patch.object,
        BoundarySlopes,
        "predict_offsets",
        lambda _, trend, rows: np.zeros((2, len(rows))),
    ),
    "informative_missingness": partial(
        patch.object,
        training_data,
        "detect_informative_missingness",
        lambda missing_mask, *_: np.zeros(missing_mask.shape[1], bool),
    ),
    "calendar_inputs": partial(patch.object, preprocessing.CalendarInputs, "fit", lambda *_: None),
    "novel_row_models": partial(patch.object, training_data, "select_fold_keys", lambda *_: []),
    "mean_floor": partial(patch.object, stackers, "_fit_min_mean", lambda *_: -np.inf),
    "repeated_value_codes": partial(patch.object, preprocessing, "_UNIQUE_VALUE_THRESHOLD", np.inf),
    "repeated_training_draws": partial(
        patch.object, defaults, "choose_training_draw_count", lambda _: 1
    ),
    "ratio_features": partial(patch.object, ratios, "_MAX_PAIR_COUNT", 0),
    "target_log_scale": partial(patch.object, TargetLogScale, "fit", lambda *_: None),
    "fold_error_ratio": partial(
        patch.object, target_fitting, "estimate_fold_error_ratio", lambda _: 1.0
    ),
    "draw_strata": partial(patch.object, defaults, "choose_loss_thresholds", lambda _: -np.ones(1)),
}
