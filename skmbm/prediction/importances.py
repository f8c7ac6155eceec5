"""Permutation importances of a predictor's inputs."""

from collections.abc import Callable

import numpy as np

from skmbm._runtime.random import derive_seeds, generate_seeds
from skmbm.models.blanket.table_model import TableModel

_SAMPLE_ROW_COUNT = 500


def compute_permutation_importances(
    predict: Callable[[np.ndarray], np.ndarray],
    table_model: TableModel,
    n_inputs: int,
    passthrough_missing_columns: np.ndarray,
) -> np.ndarray:
    """Return each input's fraction of the squared prediction change under permutation.

    `predict` maps encoded inputs to (rows, outputs). The rows are sampled from
    `table_model.rows` and completed once, except in `passthrough_missing_columns`.
    """
    seed = table_model.blanket.config.seed
    rng = np.random.default_rng(seed)
    probabilities = table_model.weights / table_model.weights.sum()
    X_sample = table_model.rows[rng.choice(len(probabilities), _SAMPLE_ROW_COUNT, p=probabilities)]
    seeds = derive_seeds(generate_seeds(_SAMPLE_ROW_COUNT, seed)[:, None], 0)
    draws = table_model.blanket.draw_completions(table_model.standardize_rows(X_sample), seeds)
    samples = table_model.support.project_samples(table_model.unstandardize_rows(draws[:, 0]))
    samples[:, passthrough_missing_columns] = np.nan
    rows = np.where(np.isnan(X_sample), samples, X_sample)[:, :n_inputs]
    baseline = predict(rows)
    squared_changes = np.zeros(n_inputs)
    for column in table_model.active_columns[table_model.active_columns < n_inputs]:
        shuffled = rows.copy()
        shuffled[:, column] = np.roll(rows[:, column], 1)
        squared_changes[column] = np.sum((predict(shuffled) - baseline) ** 2)
    return squared_changes / (squared_changes.sum() or 1.0)
