"""The expected values come from cohort_reference.R, with survey 4.5, or from the literature."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from cohort_tables import make_cohort
from numpy.testing import assert_allclose
from scipy import stats

from skmbm import GibbsImputer, check_mcar, describe_imputations, stack_imputations
from tests.masking import mask_cells

X, TABLES = make_cohort()
QUARTILES = ["q1", "median", "q3"]


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_statistics_by_group_agree_with_r(convert):
    description = describe_imputations(map(convert, TABLES), by="stage", X=convert(X))
    frame = pd.DataFrame(description).query("variable == 'age' and group == 'stage = II'")
    actual = frame.assign(variance=frame["std"] ** 2)[["count", "mean", "variance", *QUARTILES]]
    expected = [37.16666667, 59.80318107, 95.79424198, 52.9375, 59.41666667, 66.9875]
    assert_allclose(actual.iloc[0], expected)
    assert frame.n_imputed.item() == X.age.isna().sum()
    text = pd.DataFrame(description.text).set_index("variable")
    assert text.loc["age, mean (SD)", "stage = II"] == "59.80 (9.79)"
    assert {"time, median [Q1, Q3]", "died = 1, n (%)"} < set(text.index)
    assert pl.DataFrame(description).shape == pd.DataFrame(description).shape


@pytest.mark.parametrize("by_name", [False, True])
def test_weighted_statistics_agree_with_survey(by_name):
    weights = 1.0 + np.arange(90) % 4
    tables = [table.assign(weight=weights) for table in TABLES] if by_name else TABLES
    frame = pd.DataFrame(describe_imputations(tables, weights="weight" if by_name else weights))
    expected = [60.8523916293, 92.91296994**0.5, 55.08333333, 61.15, 66.43333333]
    assert_allclose(frame[frame.variable == "age"][["mean", "std", *QUARTILES]].iloc[0], expected)
    assert_allclose(frame[frame.variable == "stage"].percent, [31.091181, 39.312407, 29.596413])
    assert "weight" not in set(frame.variable)


def test_rare_labels_dates_and_markup_in_a_description():
    tables = [table.assign(day=pd.Timestamp("2020")) for table in TABLES]
    tables[3].loc[0, "stage"] = "<b>"
    description = describe_imputations(tables, by="died", medians=["age"])
    frame = pd.DataFrame(description).query("level == '<b>' and group == 'Overall'")
    assert frame["count"].item() == pytest.approx(1 / 6)
    assert "stage = &lt;b&gt;, n (%)" in description._repr_html_()
    assert "age, median [Q1, Q3]" in str(description)
    assert "pass X to count all" in str(description)
    assert str(description).endswith("Omitted: day.")


def test_imputations_know_how_many_cells_were_imputed():
    tables = GibbsImputer(conditional="linear").fit(X).sample_imputations(X, 2, random_state=0)
    frame = pd.DataFrame(describe_imputations(pickle.loads(pickle.dumps(tables))))
    actual = frame.groupby("variable").n_imputed.first()
    assert actual.to_dict() == X.isna().sum().to_dict()


def test_polars_tables_of_mixed_dtypes_are_stacked():
    X_dated, *tables = (
        pl.from_pandas(t).with_columns(day=pl.date(2020, 1, 1)) for t in (X, *TABLES)
    )
    assert stack_imputations(X_dated, tables).height == 7 * len(X)


def test_littles_test_agrees_with_naniar(data_directory):
    # naniar's documentation of `mcar_test` gives these figures.
    test = check_mcar(pd.read_csv(data_directory / "airquality.csv"))
    assert (round(test.statistic, 1), test.df, round(test.p_value, 5)) == (35.1, 14, 0.00142)


def test_littles_test_of_one_incomplete_column_is_an_analysis_of_variance():
    frame = X[["pressure", "age"]]
    # With one degree of freedom, Little (1988) reduces to n times the squared correlation.
    expected = len(frame) * frame.pressure.corr(frame.age.isna()) ** 2
    assert check_mcar(frame)[:2] == pytest.approx((expected, 1), rel=1e-4)


def test_littles_test_has_its_level_and_detects_dependence():
    rng = np.random.default_rng(0)
    tables = [rng.normal(size=(150, 1)) + rng.normal(size=(150, 3)) for _ in range(40)]
    p_values = [check_mcar(mask_cells(table, 0.2, rng)).p_value for table in tables]
    assert stats.kstest(p_values, "uniform").pvalue > 0.05
    frame = TABLES[0].assign(age=TABLES[0].age.mask(TABLES[0].stage == "II"))
    assert check_mcar(frame.assign(stage=frame.stage.mask(frame.index < 3))).p_value < 1e-6


def test_littles_test_names_what_it_cannot_test():
    with pytest.raises(ValueError, match="two missing-value patterns"):
        check_mcar(TABLES[0])
    with pytest.raises(ValueError, match=r"'pressure', 'kPa' determine each other"):
        check_mcar(X.assign(kPa=X.pressure * 0.133))


def test_quartiles_keep_their_digits_beside_an_outlier_and_markers_count_as_imputed():
    tables = [table.assign(time=table.time.mask(table.index == 0, 1e4)) for table in TABLES]
    description = describe_imputations(tables, X=X.fillna({"age": -999}), missing_values=-999)
    text = pd.DataFrame(description.text).set_index("variable")
    assert text.loc["time, median [Q1, Q3]", "Overall"].startswith("0.3")
    assert text.loc["age, mean (SD)", "Imputed"] == str(X.age.isna().sum())
