"""The expected values come from pool.scalar and pool in R's mice 3.19.0."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from skmbm import pool

ESTIMATES = [1.2, 0.9, 1.4, 1.1, 1.0]
VARIANCES = [0.04, 0.05, 0.045, 0.06, 0.05]
TABLES = [
    pd.DataFrame({"x": np.arange(1.0, 9), "y": [1.1, 2.3, a, 3.8, 5.4, 5.9, b, 8.2]})
    for a, b in [(2.5, 6), (4, 7.5), (3, 9)]
]
FITS = [smf.ols("y ~ x", table).fit() for table in TABLES]


@pytest.mark.parametrize(
    ("estimates", "variances", "df_complete", "expected"),
    [
        (ESTIMATES, VARIANCES, 48, [1.12, 0.0934, 10.22212464105, 0.55473040049]),
        (ESTIMATES, VARIANCES, None, [1.12, 0.0934, 17.700592484376, 0.526061713208]),
        ([2] * 5, VARIANCES, 48, [2, 0.049, 46.11764705882, 0.04071856287]),
        ([2] * 5, VARIANCES, np.inf, [2, 0.049, np.inf, 0]),
        ([-3, 10], [1, 2], np.int64(5), [3.5, 128.25, 0.0420579015666, 0.9959935635321]),
    ],
)
@pytest.mark.filterwarnings("ignore:Every imputation")
def test_scalars_agree_with_mice(estimates, variances, df_complete, expected):
    pooled = pool(estimates, variances, df_complete)
    actual = [pooled.estimate, pooled.variance, pooled.df, pooled.fmi]
    assert_allclose(actual, expected, rtol=1e-9)
    assert all(isinstance(v, float) for v in [*actual, pooled.p_value, *pooled.interval(0.9)])


def test_linear_models_agree_with_mice():
    pooled = pickle.loads(pickle.dumps(pool(FITS)))
    assert pooled.names == ("Intercept", "x")
    assert_allclose(pooled.estimate, [0.0904761904762, 1.0178571428571])
    assert_allclose(pooled.std_error, [0.513018583380, 0.128554893117])
    assert_allclose(pooled.df, [2.73691113722, 1.49533103599])
    assert_allclose(pooled.fmi, [0.556269492154, 0.763843490439])
    assert_allclose(pooled.p_value, [0.8722405604693, 0.0336786965352])
    assert_allclose(pooled.interval(), [[-1.63465561231, 0.24099429120], [1.815607993, 1.79471999]])


def test_logistic_models_on_arrays_agree_with_mice():
    X = sm.add_constant(np.arange(1.0, 9))
    outcomes = [np.array([0, 1, a, 0, 1, 0, b, 1]) for a, b in [(0, 1), (1, 1), (0, 0)]]
    pooled = pool(sm.Logit(y, X).fit(disp=False) for y in outcomes)
    assert pooled.names == ("const", "x1")
    assert_allclose(pooled.estimate, [-1.274606184344, 0.285513029631], rtol=1e-6)
    assert_allclose(pooled.df, [3.74451628018, 3.63325038830], rtol=1e-4)


def test_every_input_format_gives_the_same_result():
    estimates = [f.params for f in FITS]
    matrices = [f.cov_params() for f in FITS]
    variances = [f.bse**2 for f in FITS]
    expected = pool(FITS)
    frames = pd.DataFrame(estimates), pd.DataFrame(variances)
    for arguments in [
        (estimates, matrices),
        (estimates, variances),
        frames,
        map(pl.DataFrame, frames),
    ]:
        assert repr(pool(*arguments, df_complete=6)) == repr(expected)
    assert_allclose(pool(np.array(estimates), np.array(matrices), 6).fmi, expected.fmi)
    assert pool(estimates, variances).covariance is None
    assert np.all(pool(FITS, df_complete=1000).df > expected.df)


def test_the_covariance_gives_the_variance_of_a_contrast():
    contrast = np.array([2.0, -3.0])
    direct = pool(
        [contrast @ f.params for f in FITS], [contrast @ f.cov_params() @ contrast for f in FITS]
    )
    assert_allclose(contrast @ pool(FITS).covariance @ contrast, direct.variance)


@pytest.mark.filterwarnings("ignore:Every imputation")
def test_multinomial_estimates_are_aligned_with_their_errors():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=90), "y": rng.integers(3, size=90)})
    fit = smf.mnlogit("y ~ x", table).fit(disp=False)
    pooled = pool([fit, fit])
    assert_allclose(pooled.estimate / pooled.std_error, fit.tvalues.to_numpy().T.ravel())
    assert pooled.names[1] == ("1", "x")


def test_clustered_errors_keep_their_degrees_of_freedom():
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": np.arange(8) // 2}}
    fits = [smf.ols("y ~ x", table).fit(**clustered) for table in TABLES]
    assert_allclose(pool(fits).df, pool(fits, df_complete=3).df)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("variance", [0, 1e-30, 1e-9])
@pytest.mark.parametrize("df_complete", [None, 10])
def test_without_sampling_variance_the_between_variance_gives_the_interval(variance, df_complete):
    pooled = pool([1, 2, 3], [variance] * 3, df_complete)
    assert_allclose(pooled.interval(), stats.t.interval(0.95, 2, 2, np.sqrt(4 / 3)))


def test_identical_tables_emit_a_warning():
    with pytest.warns(UserWarning, match="tables are copies") as caught_warnings:
        assert pool([FITS[0]] * 3).test("x").statistic == pytest.approx(FITS[0].fvalue)
    assert caught_warnings[0].filename == __file__
    with pytest.warns(UserWarning, match="tables are copies"):
        assert_allclose(pool([0.1] * 3, [0] * 3, 10).interval(), [0.1, 0.1])


def test_zero_variance_in_one_table_emits_a_warning():
    with pytest.warns(UserWarning, match="zero for term 'b' in imputation 1"):
        pool([{"a": 1, "b": 2}, {"a": 2, "b": 0}], [[1, 1], [1, 1e-33]])


def test_the_printed_table():
    assert str(pool(FITS)).splitlines() == [
        "Pooled over 3 imputations",
        "           estimate  std_error      df  p_value     2.5%   97.5%    fmi",
        "Intercept  0.090476    0.51302  2.7369    0.872  -1.6347  1.8156  0.556",
        "x            1.0179    0.12855  1.4953   0.0337  0.24099  1.7947  0.764",
    ]
    assert_allclose(
        pd.DataFrame(pool(ESTIMATES, VARIANCES).to_dict(0.9))["5%"],
        pool(ESTIMATES, VARIANCES).interval(0.9)[0],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1.0, 0.1), "at least 2 imputations, but it got 1"),
        (([], []), "at least 2 imputations, but it got 0"),
        ((FITS[0],), "at least 2 imputations"),
        ((ESTIMATES,), "needs fitted statsmodels results.* float"),
        (([f.model for f in FITS],), r"model.fit\(\), but it got a OLS"),
        ((ESTIMATES, VARIANCES[:4]), r"shape \(5,\) and variances has shape \(4,\)"),
        (([[1, 2], [1]], VARIANCES), "equally many for each imputation"),
        (([1, np.nan], [1, 1]), "estimate is not a finite number in imputation 1"),
        (([1, 2], [np.inf, 1]), "variance is not a finite number in imputation 0"),
        (([f.params for f in FITS], [[1, -1]] * 3), "negative for term 'x' in imputation 0"),
        (([FITS[0], smf.ols("x ~ y", TABLES[0]).fit()],), r"same terms.*models\[1\] has .*'y'"),
        (([f.params for f in FITS], [f.bse[::-1] for f in FITS]), "same order"),
        ((ESTIMATES, VARIANCES, 0), "df_complete must be a positive number"),
        ((ESTIMATES, VARIANCES, "48"), "df_complete must be a positive number"),
    ],
)
def test_invalid_input_raises_a_descriptive_error(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pool(*arguments)


def test_a_percentage_is_not_a_level():
    with pytest.raises(ValueError, match="level must be between 0 and 1"):
        pool(ESTIMATES, VARIANCES).interval(95)
