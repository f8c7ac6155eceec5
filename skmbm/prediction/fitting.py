"""Fitting of the target models for the last columns of a Markov blanket model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.distributions import ValueRange
from skmbm.models.blanket.table_model import TableModel
from skmbm.prediction.fold_keys import DeclaredKeys
from skmbm.prediction.inference import BlanketTargetPredictor
from skmbm.prediction.target_fitting import fit_target_model
from skmbm.prediction.target_model import ClassificationTargetModel, RegressionTargetModel
from skmbm.prediction.training_data import TargetTrainingData
from skmbm.table import Column


def build_training_sets(
    table_model: TableModel,
    n_inputs: int,
    ranges: ValueRange,
    X: np.ndarray,
    weights: np.ndarray,
    columns: Sequence[Column],
    declared_keys: DeclaredKeys,
) -> list[TargetTrainingData]:
    """Build the training data of each default-conditional target, if there are inputs."""
    inputs = np.flatnonzero(table_model.active_columns < n_inputs)
    scaling = table_model.scaling
    training_sets = []
    for column in table_model.blanket.config.targets if len(inputs) else ():
        target = table_model.active_columns[column]
        lower_bound = min(ranges.limits[0, target], scaling.data_min[target])
        lower_bound = float((lower_bound - scaling.means[target]) / scaling.scales[target])
        training_sets.append(
            TargetTrainingData.from_table_model(
                table_model, inputs, column, lower_bound, X, weights, columns, declared_keys
            )
        )
    return training_sets


def fit_target_predictor(
    table_model: TableModel, training_sets: list[TargetTrainingData], workers: Workers
) -> BlanketTargetPredictor:
    """Fit one model per training set. The result omits the holdout joint model."""
    blanket, holdout_blanket = table_model.blanket.split_holdout_model()
    regression_models = {}
    classification_models = {}
    passthrough_missing_mask = np.zeros(len(table_model.active_columns), bool)
    for training_data in training_sets:
        target = int(table_model.active_columns[training_data.column])
        passthrough_missing_mask = passthrough_missing_mask | training_data.passthrough_missing_mask
        match fit_target_model(training_data, holdout_blanket, workers):
            case RegressionTargetModel() as regression_model:
                regression_models[target] = regression_model
            case ClassificationTargetModel() as classification_model:
                classification_models[target] = classification_model
    return BlanketTargetPredictor(
        replace(table_model, blanket=blanket),
        regression_models,
        classification_models,
        table_model.active_columns[passthrough_missing_mask],
    )
