"""The number of draws that an incomplete row gets, and their division among the fold models."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm import MarkovBlanketRegressor
from skmbm.models.blanket.model import BlanketModel
from skmbm.prediction.learners.base import BaggedLearner, LearnerFeatures
from skmbm.prediction.learners.loss import Loss


@pytest.fixture(scope="module")
def flag_model():
    """Input 0 is major, 1 irrelevant, and 2 a rare flag that input 3 nearly determines."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 4))
    X[:, 2] = X[:, 3] > 1.9
    y = X[:, 0] + 6 * X[:, 2] + rng.normal(0, 0.5, 1000)
    return MarkovBlanketRegressor(random_state=0).fit(X, y), X


def mask_columns(X, columns):
    return np.where(np.isin(np.arange(X.shape[1]), columns), np.nan, X)


@pytest.mark.parametrize(
    ("columns", "expected"), [([1], []), ([0], [24]), ([0, 1], [24]), ([0, 2], [32])]
)
def test_draw_count_depends_on_the_missing_inputs(flag_model, columns, expected):
    model, X = flag_model
    with patch.object(
        BlanketModel, "draw_completions", autospec=True, side_effect=BlanketModel.draw_completions
    ) as draw_completions:
        model.predict(mask_columns(X[:5], columns))
    assert [call.args[2].shape[1] for call in draw_completions.call_args_list] == expected


def test_rare_flag_is_inferred_and_not_replaced_by_its_mode(flag_model):
    model, X = flag_model
    rows = X[X[:, 3] > 2.2]
    assert np.mean(model.predict(mask_columns(rows, [2])) - rows[:, 0]) > 4


def test_rows_of_all_levels_do_not_depend_on_their_batch(flag_model):
    model, X = flag_model
    rows = np.vstack([mask_columns(X[[i]], c) for i, c in enumerate([[], [0], [1], [2], [0, 2]])])
    actual = np.hstack([model.predict(row[None], return_std=True) for row in rows])
    assert_array_equal(actual, model.predict(rows, return_std=True))
    assert_allclose(model.predict_distribution(rows).mean(), actual[0], atol=1e-6)


def test_many_minor_inputs_are_drawn_since_their_errors_may_add_coherently(flag_model):
    predictor = flag_model[0].predictor_
    ensemble = predictor.regression_models[4].marginalized_ensemble
    fills = ensemble.constant_fills._replace(root_losses=np.full(5, 0.04))
    levels = replace(ensemble, constant_fills=fills)._choose_levels(
        predictor.table_model.blanket, np.tri(5, k=-1, dtype=bool)
    )
    assert_array_equal(levels, [0, 0, 0, 1, 1])


@pytest.mark.parametrize(
    ("n_draws", "expected"), [(1, [2]), (2, [1, 3.5]), (5, range(5)), (6, [0, 1, 2, 3, 4, 4])]
)
def test_fold_models_are_divided_among_the_draws(n_draws, expected):
    learners = tuple(
        SimpleNamespace(predict_scores=lambda inputs, offset=offset: inputs.values + offset)
        for offset in range(5)
    )
    values = np.arange(3.0 * n_draws)[:, None]
    scores = BaggedLearner(learners, Loss(0)).predict_scores(
        LearnerFeatures(values, None, None), np.full(3, n_draws)
    )
    assert_allclose((scores - values).reshape(3, -1), np.tile(expected, (3, 1)))
