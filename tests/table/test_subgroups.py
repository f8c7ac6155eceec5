import warnings

import numpy as np
import pandas as pd
import pytest

from skmbm import GibbsImputer


def make_survey(row_count):
    rng = np.random.default_rng(0)
    survey = pd.DataFrame({"wave": rng.integers(1, 4, row_count), "x": rng.normal(size=row_count)})
    return survey.assign(income=survey.x + rng.normal(size=row_count))


def fit_without_warnings(table, **options):
    with warnings.catch_warnings(action="error"):
        GibbsImputer(conditional="linear", **options).fit(table)


def test_unobserved_subgroup_warns_unless_declared():
    survey = make_survey(120)
    survey.loc[survey.wave == 2, "income"] = np.nan
    with pytest.warns(UserWarning, match=r"'wave' is 2 observes 'income'.*columns\['wave'\] != 2"):
        GibbsImputer(conditional="linear").fit(survey)
    fit_without_warnings(survey, applies={"income": lambda columns: columns["wave"] != 2})


def test_sparse_column_and_rarely_observed_subgroup_do_not_warn():
    survey = make_survey(120)
    fit_without_warnings(survey.assign(income=survey.income.where(survey.wave == 1)[:12]))
    survey = make_survey(20_000)
    survey.loc[survey.index[survey.wave == 2][1:], "income"] = np.nan
    fit_without_warnings(survey)
