"""Plots show the correct values, and render user-supplied text literally."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skmbm import GibbsImputer, NumericDistribution, plot
from skmbm.distributions import GaussianMixtures
from tests.masking import mask_cells

INVALID_MATHTEXT = r"$\cost{$"


@pytest.fixture
def ax():
    figure, ax = plt.subplots(figsize=(3, 2), dpi=40)
    yield ax
    figure.canvas.draw()
    plt.close("all")


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(300, size=100), "D")
    table = pd.DataFrame(
        {INVALID_MATHTEXT: x, "kind": np.where(x > 0, INVALID_MATHTEXT, "b"), "day": days}
    )
    return mask_cells(table, 0.2, rng)


@pytest.fixture(scope="module")
def imputer(frame):
    return GibbsImputer(conditional="linear", random_state=0).fit(frame)


def test_missingness_groups_rows_by_pattern(ax):
    X = [[1, -9], [1, 2], [-9, -9], [3, -9], [2, 2], [4, -9]]
    assert plot.plot_missingness(X, missing_values=-9, ax=ax) is ax
    assert_array_equal(ax.images[0].get_array(), 3 * [[0, 1]] + 2 * [[0, 0]] + [[1, 1]])
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0 (1)", "1 (4)"]


def test_missingness_of_many_rows_preserves_column_missing_rates(ax):
    X = mask_cells(np.ones((5000, 70)), 0.1)
    image = plot.plot_missingness(X, ax=ax).images[0].get_array()
    assert len(image) == 1000
    assert_allclose(image.mean(axis=0), np.isnan(X).mean(axis=0))


def test_missingness_of_a_polars_frame_with_special_characters(frame, ax):
    plot.plot_missingness(pl.from_pandas(frame), ax=ax)
    assert ax.get_xticklabels()[0].get_text().startswith(INVALID_MATHTEXT)


@pytest.mark.parametrize("column", [INVALID_MATHTEXT, "day"])
def test_observed_and_imputed_numbers(frame, imputer, column, ax):
    tables = imputer.sample_imputations(frame, 3)
    assert plot.plot_observed_and_imputed(frame, tables, column, ax=ax) is ax
    observed, *per_imputation, pooled = (patch.get_data().values for patch in ax.patches)
    assert len(per_imputation) == 3
    assert_allclose([observed.sum(), pooled.sum()], 1)
    assert_allclose(np.mean(per_imputation, axis=0), pooled)


@pytest.mark.parametrize(
    ("column", "against"), [(INVALID_MATHTEXT, "day"), ("kind", INVALID_MATHTEXT), ("day", "kind")]
)
def test_points_are_imputed_if_either_value_is(frame, imputer, column, against, ax):
    tables = imputer.sample_imputations(frame, 3)
    plot.plot_observed_and_imputed(frame, tables, column, against, ax=ax)
    observed, imputed = (points.get_offsets() for points in ax.collections)
    missing_mask = frame[[column, against]].isna().any(axis=1)
    assert (len(observed), len(imputed)) == ((~missing_mask).sum(), 3 * missing_mask.sum())
    assert (ax.get_ylabel(), ax.get_xlabel()) == (column, against)
    if column == INVALID_MATHTEXT:
        assert_array_equal(
            imputed[:, 1], pd.concat(table[INVALID_MATHTEXT][missing_mask] for table in tables)
        )


def test_few_missing_values_get_one_strip_each_and_integer_ticks(ax):
    X = np.array([[1.0], [np.nan], [2], [3], [np.nan]])
    plot.plot_observed_and_imputed(
        X, [np.nan_to_num(X, nan=fill_value) for fill_value in (1, 3)], 0, ax=ax
    )
    assert [label.get_text() for label in ax.get_yticklabels()] == ["observed", "1", "4"]
    assert np.rint(ax.collections[1].get_offsets()).tolist() == [[1, 1], [1, 2], [3, 1], [3, 2]]
    assert not np.any(ax.get_xticks() % 1)


def test_observed_and_imputed_labels_of_one_table(frame, ax):
    plot.plot_observed_and_imputed(frame, frame.fillna({"kind": "b"}), "kind", ax=ax)
    frequencies = frame["kind"].value_counts(normalize=True)
    assert_allclose(
        [bar.get_height() for bar in ax.patches],
        [frequencies[INVALID_MATHTEXT], frequencies["b"], 0, 1],
    )


def test_tables_that_cannot_be_compared_are_rejected(frame):
    with pytest.raises(ValueError, match="missing values of column 'day' are imputed"):
        plot.plot_observed_and_imputed(frame, [frame], "day")
    with pytest.raises(ValueError, match="'day' has no missing values"):
        plot.plot_observed_and_imputed(frame.dropna(), [frame], "day")


def test_bands_are_the_quantiles_in_the_order_of_x(ax):
    x = np.array([2.0, 0.0, 1.0])
    normals = NumericDistribution.from_mixtures(
        GaussianMixtures(np.ones((3, 1)), x[:, None], np.ones(1))
    )
    assert plot.plot_conditional_density(x, normals, levels=[0.8], ax=ax) is ax
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("input", "value")
    expected = stats.norm.ppf([[0.5], [0.1], [0.9]], [0, 1, 2])
    assert_allclose([line.get_ydata() for line in ax.lines], expected, atol=1e-6)
    with pytest.raises(ValueError, match="it has 2 for 3 rows"):
        plot.plot_conditional_density(x[:2], normals)


def test_traces_have_a_line_for_each_chain(frame, imputer, ax):
    diagnosis = imputer.model_.diagnose(frame, n_chains=4, n_sweeps=8)
    assert plot.plot_traces(diagnosis, INVALID_MATHTEXT, ax=ax) is ax
    assert_array_equal([line.get_ydata() for line in ax.lines], diagnosis.traces[INVALID_MATHTEXT])
    label_axes = plot.plot_traces(diagnosis, "kind", ax=ax.twinx())
    assert [label.get_text() for label in label_axes.get_yticklabels()] == [INVALID_MATHTEXT, "b"]
    with pytest.raises(ValueError, match="No chain sampled a column 'age'"):
        plot.plot_traces(diagnosis, "age")


def test_the_blanket_graph(imputer, ax):
    plot.plot_graph(imputer.model_, ax=ax)
    assert {text.get_text() for text in ax.texts} == {INVALID_MATHTEXT, "kind", "day"}
    assert len(ax.lines) == 1
