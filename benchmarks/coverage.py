"""The coverage simulation: sample, mask, impute, analyze and pool, over many replicates.

An imputation method is a function `(study, samples)` that yields, for each `(X_true, X_missing)` in
`samples`, the completed tables and the seconds that they took. Replicate r is the same sample for
every method.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.timing import time_call
from skmbm import GibbsImputer, pool

COMPLETE_DATA = "complete_data"


class Study(NamedTuple):
    """A data-generating process and its analysis.

    `simulate(replicate)` returns `(X_true, X_missing)`. `analyze(table)` returns the estimates and
    variances in the order of `true_values`; a statistic with NaN variance gets no interval.
    """

    simulate: Callable
    analyze: Callable
    true_values: pd.Series
    n_imputations: int
    df_complete: float | None = None
    imputer_params: Mapping = {}
    imputation_params: Mapping = {}


def impute_with_skmbm(study, samples, first_seed=0):
    def impute(X_missing, seed):
        with warnings.catch_warnings(action="ignore"):
            imputer = GibbsImputer(random_state=seed, **study.imputer_params).fit(X_missing)
            return imputer.sample_imputations(
                X_missing, study.n_imputations, **study.imputation_params
            )

    return (
        time_call(impute, X_missing, seed)
        for seed, (_, X_missing) in enumerate(samples, first_seed)
    )


def use_complete_data(study, samples):
    """Yield the unmasked tables, which give the best attainable result."""
    return (([X_true], 0.0) for X_true, _ in samples)


def pool_analyses(study, tables):
    """Return the pooled estimates, standard errors, and lower and upper 95% bounds."""
    analyses = [study.analyze(table) for table in tables]
    if len(analyses) == 1:  # `pool` needs two; a duplicate adds no between-imputation variance.
        analyses *= 2
    estimates, variances = np.stack(analyses, axis=1)
    has_variance = ~np.isnan(variances[0])
    result = np.full((4, len(has_variance)), np.nan)
    result[0] = estimates.mean(axis=0)
    if has_variance.any():
        with warnings.catch_warnings(action="ignore"):
            pooled = pool(estimates[:, has_variance], variances[:, has_variance], study.df_complete)
        result[1:, has_variance] = pooled.std_error, *pooled.interval(0.95)
    return result


def simulate_coverage(study, n_repeats, impute=impute_with_skmbm):
    """Return one row per estimand of `study`, summarizing `n_repeats` replicates.

    coverage           fraction of pooled 95% intervals that contain the true value
    complete_coverage  the same for the unmasked samples
    bias               mean estimate minus the true value, in mean pooled standard errors
    difference         mean estimate minus the mean estimate from the unmasked samples
    paired_bias        `difference` in mean pooled standard errors
    width              mean interval width
    rmse_ratio, width_ratio   over the values for the unmasked samples
    seconds            median CPU time of one replicate's fit and imputations
    """
    samples = [study.simulate(replicate) for replicate in range(n_repeats)]
    true_values = study.true_values.to_numpy(float)

    def summarize(method):
        runs = [
            (pool_analyses(study, tables), seconds) for tables, seconds in method(study, samples)
        ]
        analyses, seconds = zip(*runs, strict=True)
        estimates, std_errors, lower, upper = np.stack(analyses, axis=1)
        is_covered = (lower <= true_values) & (true_values <= upper)
        return pd.DataFrame(
            {
                "estimate": estimates.mean(axis=0),
                "std_error": std_errors.mean(axis=0),
                "coverage": np.where(np.isnan(lower), np.nan, is_covered).mean(axis=0),
                "rmse": np.sqrt(((estimates - true_values) ** 2).mean(axis=0)),
                "width": (upper - lower).mean(axis=0),
                "seconds": np.median(seconds),
            }
        )

    imputed = summarize(impute)
    complete = summarize(use_complete_data)
    difference = imputed.estimate - complete.estimate
    return imputed.assign(
        estimand=study.true_values.index,
        repeats=n_repeats,
        complete_coverage=complete.coverage,
        bias=(imputed.estimate - true_values) / imputed.std_error,
        difference=difference,
        paired_bias=difference / imputed.std_error,
        rmse_ratio=imputed.rmse / complete.rmse,
        width_ratio=imputed.width / complete.width,
    )


def to_records(summary, columns, **keys):
    """Return the `columns` of a `simulate_coverage` result as dicts that start with `keys`."""
    return [keys | row for row in summary[["estimand", "repeats", *columns]].to_dict("records")]
