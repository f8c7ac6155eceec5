import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmbm.table.duplicates import find_duplicate_groups, match_training_rows
from skmbm.table.holdout import assign_folds
from skmbm.table.outliers import find_outliers
from skmbm.table.profile import ColumnProfile
from skmbm.table.sampling import sample_rows
from tests.masking import mask_cells


def list_outliers(values, other_column=None, is_categorical=False):
    other_column = (
        np.random.default_rng(1).normal(size=len(values)) if other_column is None else other_column
    )
    X = np.c_[values, other_column]
    profile = ColumnProfile.from_cells(X[:, 0])
    return find_outliers(X, np.array([False, is_categorical]), 0, profile).tolist()


@pytest.mark.parametrize("n_rows", [9, 80, 5000])
@pytest.mark.parametrize("outlier", [170_000, -1e300])
def test_an_isolated_extreme_value_is_an_outlier(n_rows, outlier):
    assert list_outliers(
        np.r_[np.random.default_rng(0).normal(170, 8, n_rows), outlier, np.nan]
    ) == [outlier]


def test_a_shifted_decimal_point_and_several_distinct_outliers_are_detected():
    heights = np.random.default_rng(0).normal(170, 8, 500)
    assert list_outliers(np.r_[heights, 1700]) == [1700]
    assert list_outliers(np.r_[heights, 2e5, 3e9, -1e7]) == [2e5, 3e9, -1e7]


@pytest.mark.parametrize("large_values", [[1e7, 1e7], [1e7, 2e7, 3e7, 4e7], [2.4e5, 2.6e5], [6e4]])
def test_repeated_or_plausible_large_values_are_not_outliers(large_values):
    assert list_outliers(np.r_[np.random.default_rng(0).gamma(2, 1e3, 3000), large_values]) == []


def test_heavy_tailed_and_zero_inflated_columns_have_no_outliers():
    rng = np.random.default_rng(0)
    for n_rows in 10 * [30, 300, 3000]:
        assert list_outliers(rng.lognormal(0, 2, n_rows)) == []
        assert list_outliers(rng.lognormal(0, 1, n_rows) * (rng.random(n_rows) < 0.03)) == []
    assert list_outliers(np.r_[np.zeros(500), 0.05, 40]) == []


def test_a_value_explained_by_another_column_is_not_an_outlier():
    rng = np.random.default_rng(0)
    amounts = np.r_[rng.uniform(1, 2, 400), 5000]
    assert list_outliers(amounts) == [5000]
    assert list_outliers(amounts, 3 * amounts + rng.normal(size=401)) == []
    assert list_outliers(amounts, np.r_[rng.integers(2, size=400), 2], is_categorical=True) == []


PERTURBATIONS = {
    "exact": lambda rows, rng: rows,
    "rounded": lambda rows, rng: rows.round(2),
    "float32": lambda rows, rng: rows.astype("f4"),
    "jittered": lambda rows, rng: rows + rng.normal(0, 0.01, rows.shape),
    "incomplete": lambda rows, rng: mask_cells(rows.round(3), 0.1, rng),
}


@pytest.mark.parametrize("perturbation", PERTURBATIONS)
@pytest.mark.parametrize("n_rows", [60, 4000])
def test_near_duplicates_are_detected_in_any_units(perturbation, n_rows):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n_rows, 1)) + rng.normal(size=(n_rows, 6))
    table = np.r_[
        rows, PERTURBATIONS[perturbation](rows, rng), PERTURBATIONS[perturbation](rows[:20], rng)
    ]
    duplicate_group_ids = find_duplicate_groups(table)
    assert np.mean(duplicate_group_ids == np.arange(len(table)) % n_rows) > 0.97
    assert_array_equal(
        find_duplicate_groups(table * [1e9, 1, 1e-9, 1, 1, 1] + 0), duplicate_group_ids
    )


def test_query_rows_are_matched_as_by_a_slow_reference():
    rng = np.random.default_rng(0)
    X_complete = rng.normal(size=(200, 6))
    X = mask_cells(X_complete, 0.2, rng)
    rows = mask_cells(X_complete + rng.normal(0, 0.005, X.shape), 0.2, rng)
    differences = np.abs(rows[:, None] - X)
    match_counts = (differences >= 0).sum(axis=2) * ~(differences > 0.01).any(axis=2)
    is_matched = match_counts.max(axis=1) > np.maximum((~np.isnan(rows)).sum(axis=1) // 2, 1)
    assert 0.3 < is_matched.mean() < 0.9
    expected = np.where(is_matched, match_counts.argmax(axis=1), -1)
    assert_array_equal(match_training_rows(rows, X), expected)


def test_folds_are_balanced_and_keep_duplicates_together():
    X = np.random.default_rng(0).normal(size=(100, 3))
    assert_array_equal(np.bincount(assign_folds(X, 0, n_folds=4)), [25] * 4)
    folds = assign_folds(np.r_[X, X], 0)
    assert_array_equal(folds[:100], folds[100:])


@pytest.mark.parametrize("n_columns", [1, 2, 3, 8])
def test_independent_rows_are_not_duplicates(n_columns):
    rng = np.random.default_rng(0)
    for table in rng.normal(size=(2000, n_columns)), rng.lognormal(0, 2, (2000, n_columns)):
        assert len(np.unique(find_duplicate_groups(table))) > 0.97 * len(table)
    binary_table = rng.integers(2, size=(2000, 3)) * 1.0
    assert_array_equal(find_duplicate_groups(binary_table), np.arange(2000))


def test_sampling_retains_rare_values_at_their_true_proportion():
    rng = np.random.default_rng(0)
    n_rows = 200_000
    labels = np.where(np.arange(n_rows) < 40, 2, rng.integers(2, size=n_rows))
    is_large = rng.random(n_rows) < 1e-4
    sparse_column = np.where(rng.random(n_rows) < 2e-4, 1.0, np.nan)
    table = np.c_[labels, rng.exponential(size=n_rows) + 1e4 * is_large, sparse_column]
    row_indices, weights = sample_rows(
        table, np.array([3, 0, 0]), 8000, seed=0, keep_all_labels=True
    )
    assert len(row_indices) == 8000
    assert weights.sum() == pytest.approx(n_rows)
    assert np.isin(
        np.flatnonzero((labels == 2) | is_large | (sparse_column == 1)), row_indices
    ).all()
    assert_allclose(np.bincount(labels[row_indices], weights), np.bincount(labels), rtol=0.04)
    assert weights @ table[row_indices, 1] == pytest.approx(table[:, 1].sum(), rel=0.03)
    resampled = sample_rows(
        table[row_indices], np.array([3, 0, 0]), 8000, 0, weights, keep_all_labels=True
    )
    assert_array_equal(resampled, [np.arange(8000), weights])
