"""The response transforms of a tilt, and rejection sampling."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm.imputation.conditionals.base import ConditionalSpec
from skmbm.imputation.conditionals.mean_regression import MeanRegression
from skmbm.imputation.conditionals.transforms import (
    FractionTransform,
    ResidualTransform,
    ResponseTransform,
    select_transform,
)
from skmbm.imputation.constraints.restriction import Restriction, sample_by_rejection
from skmbm.imputation.features.basis import ChainState, FeatureBasis
from skmbm.imputation.grids import NumericGrid, ValueLimits


def get_restriction(state, rows):
    return Restriction(np.zeros(len(rows)), state.values[0, rows])


@pytest.mark.parametrize(
    ("noise_std", "is_summand", "expected_type"),
    [(1, False, ResponseTransform), (0.02, False, ResidualTransform), (1, True, FractionTransform)],
)
def test_the_selected_transform_is_invertible(noise_std, is_summand, expected_type):
    rng = np.random.default_rng(0)
    totals = rng.uniform(5, 10, 300)
    parts = totals / (1 + np.exp(noise_std * rng.normal(size=300)))
    table = np.c_[totals, parts]
    rows = np.arange(300)
    weights = np.ones(300)
    grids = {j: NumericGrid.from_values(table[:, j], weights, ValueLimits()) for j in range(2)}
    state = ChainState.from_matrix(FeatureBasis.from_grids(grids, {}), table)
    input_mask = state.basis.column_of_feature == 0
    spec = ConditionalSpec(1, ValueLimits(), rows, weights, input_mask, get_restriction, is_summand)
    spec, transform = select_transform(state, spec, has_children=False)
    assert type(transform) is expected_type
    restriction = get_restriction(state, rows)
    row_parameters = transform.compute_row_parameters(state, rows, restriction)
    transformed = transform.apply(row_parameters, parts)
    assert_allclose(transform.invert(row_parameters, transformed), parts, atol=1e-7)
    lower, upper = transform.apply_to_bounds(row_parameters, restriction)
    assert ((lower < transformed) & (transformed < upper)).all()
    assert transform.build_grid(state, spec).center == pytest.approx(transformed.mean())


def test_mean_regression_reads_logarithms_features_and_inapplicable_values():
    table = np.random.default_rng(0).lognormal(size=(40, 3))
    grids = {j: NumericGrid.from_values(table[:, j], np.ones(40), ValueLimits()) for j in range(3)}
    table[3] = np.nan
    state = ChainState.from_matrix(FeatureBasis.from_grids(grids, {}), table)
    inputs = np.array([2, 0]), np.array([0.5, 0]), np.array([6])
    regression = MeanRegression(True, *inputs, np.array([1.0, 2, 3]), 4, 0.1, (-99, 99))
    filled = np.where(np.isnan(table), [grid.center for grid in grids.values()], table)
    expected = np.log(filled[:, 2].clip(0.5)) + 2 * filled[:, 0] + 3.0 * state.features[6] + 4
    rows = np.arange(1, 40, 2)
    assert_allclose(regression.predict(state, rows), expected[rows], atol=1e-6)


def test_rejection_sampling_multiplies_the_density_by_the_acceptance_probability():
    rng = np.random.default_rng(0)
    values = np.empty(10_000)

    def propose(indices):
        values[indices] = rng.random(len(indices))
        return values[indices] * (indices > 0)

    assert_array_equal(sample_by_rejection(propose, len(values), rng), [0])
    assert values.mean() == pytest.approx(2 / 3, abs=0.01)  # The mean of the density 2x.
