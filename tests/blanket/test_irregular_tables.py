"""`GibbsImputer` on degenerate, mixed-type and real-world tables."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.synthetic import make_low_rank_table, make_nonlinear_table
from skmbm import GibbsImputer
from tests.masking import mask_cells

X_TRUE = make_nonlinear_table(250, 6)
MISSING_MASK = np.isnan(mask_cells(X_TRUE, seed=1))
X_MISSING = np.where(MISSING_MASK, np.nan, X_TRUE)


def impute_table(table, **options):
    return GibbsImputer(random_state=0, **options).fit_transform(table)


def compute_rmse(imputed, X_true=X_TRUE, missing_mask=MISSING_MASK):
    return np.sqrt(np.mean((imputed - X_true)[missing_mask] ** 2))


@pytest.fixture(scope="module")
def baseline_imputation():
    return impute_table(X_MISSING)


def test_constant_empty_and_identifier_columns_change_nothing(baseline_imputation):
    frame = pd.DataFrame(X_MISSING).assign(
        constant=np.where(MISSING_MASK[:, 0], np.nan, 7.1),
        empty=np.nan,
        single=[4.0] + [np.nan] * 249,
        name=[f"passenger {i}" for i in range(250)],
    )
    imputed = impute_table(frame.rename(columns=str))
    assert_array_equal(imputed[:, :6].astype(float), baseline_imputation)
    assert (imputed[:, 6:9] == [7.1, 0, 4]).all()


@pytest.mark.parametrize("factor", [1, 2])
def test_an_exactly_collinear_column_is_recovered(factor):
    observed_mask = ~MISSING_MASK[:, 0]
    holdout_mask = observed_mask & (np.arange(250) % 4 == 0)
    imputed = impute_table(np.c_[X_MISSING, np.where(holdout_mask, np.nan, factor * X_TRUE[:, 0])])
    assert_allclose(imputed[holdout_mask, 6], factor * X_TRUE[holdout_mask, 0], atol=0.02 * factor)


@pytest.mark.parametrize("conditional", ["auto", "parzen", "linear"])
@pytest.mark.parametrize("shape", [(250, 1), (3, 6), (2, 2), (1, 3), (4, 1)])
def test_tiny_tables(shape, conditional):
    table = X_MISSING[: shape[0], : shape[1]].copy()
    table[-1, 0] = np.nan
    imputer = GibbsImputer(conditional=conditional, random_state=0).fit(table)
    for imputed in imputer.transform(table), *imputer.sample_imputations(table, 2):
        observed_columns = ~np.isnan(table).all(axis=0)
        max_distance = 2 * np.ptp(X_TRUE, axis=0)[: shape[1]][observed_columns]
        assert (
            np.abs(imputed[:, observed_columns] - np.nanmean(table[:, observed_columns], axis=0))
            <= max_distance
        ).all()
        assert_array_equal(imputed[~np.isnan(table)], table[~np.isnan(table)])
    assert np.isfinite(imputer.score(table))


def test_all_missing_row_is_imputed_with_the_means():
    imputed = impute_table(np.r_[X_MISSING, np.full((1, 6), np.nan)])
    assert_allclose(imputed[-1], X_TRUE.mean(axis=0), atol=0.15)


def test_more_columns_than_rows_and_a_row_with_hundreds_of_missing_values():
    X_true = make_low_rank_table(50, 260, rank=3)
    missing_mask = np.isnan(mask_cells(X_true, seed=1))
    missing_mask[0, 10:] = True
    assert (
        compute_rmse(impute_table(np.where(missing_mask, np.nan, X_true)), X_true, missing_mask)
        < 0.6
    )  # The noise is 0.5.


def test_duplicated_rows_do_not_reduce_accuracy(baseline_imputation):
    imputer = GibbsImputer(random_state=0).fit(np.r_[X_MISSING, X_MISSING])
    assert compute_rmse(imputer.transform(X_MISSING)) < 1.06 * compute_rmse(baseline_imputation)
    lower, upper = imputer.transform_interval(X_MISSING)
    assert np.mean(((lower <= X_TRUE) & (upper >= X_TRUE))[MISSING_MASK]) > 0.83


def test_imputation_is_equivariant_to_scale_and_offset(baseline_imputation):
    scales = np.array([1e-9, 1e12, 1, 1, 1e-9, 3])
    offsets = np.array([0, 0, 1e9, -1e9, 0, 0])
    assert_allclose(
        (impute_table(X_MISSING * scales + offsets) - offsets) / scales,
        baseline_imputation,
        atol=0.02,
    )


def test_imputation_is_invariant_to_label_and_column_names():
    codes = np.where(MISSING_MASK[:, 5], 3, np.digitize(X_TRUE[:, 5], [-0.5, 0.5]))
    first_labels = np.array(["a", "b", "c", None])
    second_labels = np.array(["z", "m", "q", None])
    expected = impute_table(
        pd.DataFrame(X_MISSING[:, :3], columns=list("abc")).assign(d=first_labels[codes])
    )
    actual = impute_table(
        pd.DataFrame(X_MISSING[:, :3], columns=list("zyx")).assign(a=second_labels[codes])
    )
    assert_array_equal(expected[:, :3], actual[:, :3])
    assert [
        dict(zip(first_labels, second_labels, strict=True))[v] for v in expected[:, 3]
    ] == actual[:, 3].tolist()


@pytest.mark.parametrize("outlier", [1e6, -1e300])
@pytest.mark.filterwarnings("ignore:.*(is outside the range|training ranges away)")
def test_one_outlier_does_not_affect_other_rows(baseline_imputation, outlier):
    X_corrupted = X_MISSING.copy()
    other_rows_mask = MISSING_MASK & (np.arange(250) > 0)[:, None]
    X_corrupted[0] = [outlier, *[np.nan] * 5]
    for X_train in X_corrupted, X_MISSING:
        imputed = GibbsImputer(random_state=0).fit(X_train).transform(X_corrupted)
        assert np.isfinite(imputed).all()
        assert compute_rmse(imputed, missing_mask=other_rows_mask) < 1.05 * compute_rmse(
            baseline_imputation, missing_mask=other_rows_mask
        )


@pytest.mark.parametrize("conditional", ["auto", "linear"])
def test_a_column_that_was_never_negative_stays_so(conditional):
    x = np.linspace(0, 10, 100)
    imputer = GibbsImputer(conditional=conditional, random_state=0).fit(np.c_[x, x + np.cos(x)])
    rows = np.array([[-8, np.nan]])
    assert min(imputer.transform(rows)[0, 1], imputer.sample_imputations(rows, 1)[0][0, 1]) >= 0


def test_dates_durations_and_unseen_labels():
    days = np.arange(120)
    frame = pd.DataFrame(
        {
            "day": days,
            "date": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
            "wait": pd.to_timedelta(2 * days, "h"),
            "half": np.where(days < 60, "first", "second"),
        }
    )
    imputer = GibbsImputer(random_state=0).set_output(transform="pandas").fit(frame)
    rows = frame.iloc[[30, 30]].assign(date=pd.NaT, wait=pd.NaT, half=["third", None])
    imputed = imputer.transform(rows)
    assert imputed.half.tolist() == ["third", "first"]
    assert imputed.date.iloc[0] == imputed.date.iloc[1]
    assert abs(imputed.date.iloc[0] - frame.date[30]) <= pd.Timedelta(1, "D")
    assert abs(imputed.wait.iloc[0] - frame.wait[30]) < pd.Timedelta(2, "h")


CELL_STRATEGIES = {
    "float64": st.floats(-1e15, 1e15) | st.sampled_from([0.0, 1.0]),
    "Float32": st.floats(-1e3, 1e3, width=32),
    "Int64": st.integers(-3, 3) | st.integers(-(2**62), 2**62),
    "boolean": st.booleans(),
    "string": st.sampled_from(["a", "b", "c c", "é"]),
    "category": st.sampled_from(["low", "mid", "high"]),
    "datetime64[us]": st.dates(pd.Timestamp("1900").date(), pd.Timestamp("2100").date()),
}


@st.composite
def generate_frames(draw):
    n_rows = draw(st.integers(1, 40))
    columns = {}
    for j, dtype in enumerate(
        draw(st.lists(st.sampled_from(list(CELL_STRATEGIES)), min_size=1, max_size=5))
    ):
        cells = st.one_of(CELL_STRATEGIES[dtype], CELL_STRATEGIES[dtype], st.none())
        columns[f"c{j}"] = pd.Series(
            draw(st.lists(cells, min_size=n_rows, max_size=n_rows)), dtype=dtype
        )
    return pd.DataFrame(columns)


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(generate_frames(), st.sampled_from(["auto", "auto", "linear", "parzen"]))
def test_any_frame_is_completed_with_observed_values_unchanged(frame, conditional):
    original_frame = frame.copy()
    chain_options = {"n_chains": 2} if conditional == "parzen" else {}
    imputer = GibbsImputer(conditional=conditional, random_state=0, **chain_options).fit(frame)
    imputed = imputer.set_output(transform="pandas").transform(frame)
    for result in imputed, *imputer.sample_imputations(frame, 1):
        for name, column in frame.items():
            assert result[name].notna().all() or column.isna().all()
            assert result[name][column.notna()].tolist() == column.dropna().tolist()
    pd.testing.assert_frame_equal(frame, original_frame)


def test_public_tables_match_between_pandas_and_polars(data_directory):
    for path in sorted(data_directory.glob("*.csv*")):
        pandas_frame = pd.read_csv(path, nrows=100).iloc[:, :15]
        polars_frame = pl.read_csv(path, n_rows=100, infer_schema_length=None)[:100, :15]
        nonempty_columns = (
            pandas_frame.notna().any().tolist()
        )  # polars infers an all-missing column as text, which is not imputed.
        pandas_frame = pandas_frame.loc[:, nonempty_columns]
        polars_frame = polars_frame[:, nonempty_columns]
        imputer = GibbsImputer(random_state=0).set_output(transform="pandas")
        expected = imputer.fit_transform(pandas_frame)
        actual = imputer.fit_transform(polars_frame)
        assert expected.select_dtypes("number").notna().all().all(), path.name
        pd.testing.assert_frame_equal(expected, actual, check_dtype=False, rtol=1e-3, obj=path.name)


def test_values_whose_squares_overflow_are_rejected():
    table = np.where(MISSING_MASK & (np.arange(6) == 2), np.finfo(float).min, X_TRUE)
    with pytest.raises(ValueError, match=r"Column 2: .* limit .* missing_values"):
        impute_table(table)
    assert (
        compute_rmse(
            impute_table(table, missing_values=table.min()), missing_mask=table == table.min()
        )
        < 0.8
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bandwidth", [1e-300, 1e300])
@pytest.mark.parametrize(
    "names", [["bandwidth"], ["bandwidth_scale"], ["bandwidth", "bandwidth_scale"]]
)
def test_extreme_bandwidths_give_finite_imputations(names, bandwidth):
    assert (
        compute_rmse(impute_table(X_MISSING, max_kernels=50, **dict.fromkeys(names, bandwidth)))
        < 0.9
    )  # Mean imputation has an RMSE of 1.


def test_imbalanced_binary_column_samples_only_its_two_values():
    flag = np.where(np.arange(30) < 10, np.nan, 1 + (np.arange(30) >= 26))
    table = np.c_[flag, X_TRUE[:30, :2]]
    draws = np.array(GibbsImputer(random_state=0).fit(table).sample_imputations(table, 30))
    assert set(draws[:, :, 0].ravel()) == {1, 2}


def test_dates_sampled_from_two_rows_stay_in_the_valid_range():
    days = pd.Series(["2000-01-01", *[None] * 5, "2001-01-01"], dtype="datetime64[us]")
    frame = pd.DataFrame({"day": days, "flag": [None, False, False, None, None, True, False]})
    imputer = GibbsImputer(conditional="linear", random_state=0).fit(frame)
    assert pd.concat(imputer.sample_imputations(frame, 20)).day.dt.year.between(1, 9999).all()
