"""The `bandwidth_` attribute of the Markov blanket estimators."""

from typing import Any

import numpy as np

from skmbm.models.blanket.bandwidths import collect_input_bandwidths, pool_bandwidths
from skmbm.models.blanket.table_model import TableModel
from skmbm.prediction.bandwidths import FeatureSources
from skmbm.prediction.inference import BlanketTargetPredictor
from skmbm.prediction.learners.kriging import Kriging


def read_table_bandwidths(table_model: TableModel) -> np.ndarray:
    """Return each column's bandwidth as an input, pooled over the other columns' conditionals."""
    blanket = table_model.blanket
    bandwidths = collect_input_bandwidths(blanket.joint, blanket.column_conditionals)
    return _pool_by_column(table_model, bandwidths)


def read_predictor_bandwidths(
    table_model: TableModel, predictor: Any, n_outputs: int
) -> np.ndarray:
    """Return each column's bandwidth in the models of the last `n_outputs` columns."""
    blanket = table_model.blanket
    bandwidths = collect_input_bandwidths(blanket.joint, blanket.column_conditionals)
    if isinstance(predictor, BlanketTargetPredictor):
        target_models = predictor.regression_models | predictor.classification_models
        for target_model in target_models.values():
            ensemble = target_model.marginalized_ensemble.ensemble
            sources = FeatureSources.from_encoders(ensemble.preprocessor, ensemble.encoder)
            kriging = next(learner for learner in ensemble.learners if isinstance(learner, Kriging))
            bandwidths[target_model.column] = sources.read_bandwidths(
                kriging.metric, len(bandwidths)
            )
    is_target = table_model.active_columns >= len(table_model.scaling.means) - n_outputs
    return _pool_by_column(table_model, bandwidths[is_target])


def _pool_by_column(table_model: TableModel, bandwidths: np.ndarray) -> np.ndarray:
    scale = table_model.blanket.config.bandwidths.scale
    n_columns = len(table_model.scaling.means)
    return pool_bandwidths(bandwidths, table_model.active_columns, n_columns, scale)
