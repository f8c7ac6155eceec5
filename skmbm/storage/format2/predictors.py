"""Conversions of the predictors' stackers and calibrations to the shared calibration records."""

import numpy as np

from skmbm.storage.records import TYPE_KEY, Record, drop_fields


def convert_stacked_ensemble(record: Record) -> Record:
    """Add no noise model; the calibration gives its term the factor 0."""
    return record | {"noise_model": None}


def convert_feature_preprocessor(record: Record) -> Record:
    """Add no calendar and no ratios."""
    return record | {"calendar": None, "ratios": None}


def convert_marginalized_ensemble(record: Record) -> Record:
    """Evaluate every draw with every fold model, which keeps the predictions."""
    return record | {"constant_fills": None}


def convert_target_model(record: Record) -> Record:
    """Add no models of novel rows."""
    return record | {"novel_models": ()}


def convert_regression_stacker(record: Record) -> Record:
    """Tabulate the power law `factor * offset ** exponent`, with a relative error below 2e-5."""
    knots = np.geomspace(1e-9, 1e3, 2000)
    return drop_fields(record, "factor", "exponent") | {
        "offset_knots": knots,
        "offset_factors": record["factor"] * knots ** (record["exponent"] - 1),
        "min_mean": -np.inf,
        "log_scale": None,
        "log_factors": np.zeros(len(record["learner_weights"])),
    }


def convert_regression_blend_calibration(record: Record) -> Record:
    """Move the variance parameters to a `VarianceCalibration`, and drop each field's last axis."""
    return {
        TYPE_KEY: record[TYPE_KEY],
        "ensemble_weight": record["ensemble_weight"].item(),
        "median_variance": record["median_variance"].item(),
        "variance_calibration": {
            TYPE_KEY: "VarianceCalibration",
            "factors": np.r_[record["variance_coefficients"][:, 0], 0.0],
            "exponents": np.zeros(0),
            "component_scales": np.array([0.25, 0.55, 1.0, 2.5]),  # Constants in format 2.
            "mixture_weights": record["mixture_weights"][:, 0],
            "width": record["scale_factor"].item(),
            "skew": 0.0,
        },
    }
