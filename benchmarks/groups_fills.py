"""Imputation of tables with groups or time: error, coverage and cost, beside two baselines.

A tenth of the cells are masked at random, and another tenth in runs of six rows, which without time
are rows of one group. Scores are over the columns that vary within groups: `rmse` in standard
deviations, and the label `error_rate`. `coverage` is that of 90% intervals, and `run_coverage` the
same in the middle of runs. `no_groups` is skmbm with the group as a categorical column, and
`interpolate` is pandas within groups.

`--tall` instead times a million rows, as 10,000 groups and as one series, and a tenth of each.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from threadpoolctl import threadpool_limits

from benchmarks.metrics import score_imputed_cells, score_intervals
from benchmarks.results import SKMBM, ResultStore, create_parser
from benchmarks.timing import time_call
from skmbm import GibbsImputer
from tests.masking import mask_cells

RUN_LENGTH = 6
TABLES = {  # file, group column, time column, excluded columns
    "pupils": ("pupils.csv", "schoolNR", None, []),
    "exam": ("exam.csv", "school", None, []),
    "pbcseq": ("pbcseq.csv", "id", "day", ["chol"]),
    "males": ("males.csv.gz", "nr", "year", ["residence", "exper"]),
    "gapminder": ("gapminder.csv", "country", "year", []),
    "txhousing": ("txhousing.csv.gz", "city", "date", ["year", "month"]),
    "city_weather": ("city_weather.csv", "city", "date", []),
    "electricity": ("electricity.csv", None, "step", []),
}


class Panel(NamedTuple):
    """A sorted table and its masked copy; `X_true` has only the scored columns."""

    X_true: pd.DataFrame
    X_missing: pd.DataFrame
    groups: str | None
    time: str | None


def load_panel(data_directory, name, max_rows=None):
    file, groups, time, excluded_columns = TABLES[name]
    table = pd.read_csv(data_directory / file, parse_dates=["date"] * (name == "city_weather"))
    keys = [key for key in (groups, time) if key]
    table = table.drop(columns=excluded_columns).dropna().sort_values(keys)
    table = table.reset_index(drop=True)[:max_rows]
    cell_uniforms, run_uniforms = np.random.default_rng(0).random((2, *table.shape))
    run_mask = lfilter(np.ones(RUN_LENGTH), [1], run_uniforms < 0.1 / RUN_LENGTH, axis=0) > 0
    X_missing = table.mask(((cell_uniforms < 0.1) | run_mask) & ~table.columns.isin(keys))
    value_counts = table.groupby(groups).nunique().max() if groups else table.nunique()
    scored_columns = value_counts.index[value_counts > 1].difference(keys)
    return Panel(table[scored_columns], X_missing, groups, time)


def create_imputer(random_state=0, **params):
    return GibbsImputer(random_state=random_state, **params).set_output(transform="pandas")


def impute_with_groups(X_missing, groups, time):
    return create_imputer(groups=groups, time=time).fit_transform(X_missing)


def impute_without_groups(X_missing, groups, time):
    imputer = create_imputer(categorical_features=[groups] if groups else None)
    return imputer.fit_transform(X_missing)


def interpolate_within_groups(X_missing, groups, time):
    group_ids = X_missing[groups] if groups else np.zeros(len(X_missing))
    times = pd.to_numeric(X_missing[time]).to_numpy(float) if time else None

    def compute_mean_or_mode(cells):
        is_numeric = pd.api.types.is_numeric_dtype(cells)
        return cells.mean() if is_numeric else cells.mode()[0]

    def interpolate_group(cells):
        if (observed := cells.dropna()).empty:
            return cells
        if not time:
            return cells.fillna(compute_mean_or_mode(observed))
        if pd.api.types.is_numeric_dtype(cells):
            return np.interp(times[cells.index], times[observed.index], observed)
        return cells.ffill().bfill()

    X_imputed = X_missing.copy()
    for name, column in X_missing.loc[:, X_missing.isna().any()].items():
        interpolated = column.groupby(group_ids).transform(interpolate_group)
        X_imputed[name] = interpolated.fillna(compute_mean_or_mode(column))
    return X_imputed


METHODS = {
    SKMBM: impute_with_groups,
    "no_groups": impute_without_groups,
    "interpolate": interpolate_within_groups,
}


def evaluate_intervals(imputer, panel):
    """Score the fitted `imputer`'s intervals in numeric columns with over 10 distinct values."""
    numeric = panel.X_true.select_dtypes("number")
    continuous = numeric.loc[:, numeric.nunique() > 10]
    bounds = imputer.transform_interval(panel.X_missing)
    missing_mask = panel.X_missing.isna()
    run_interior_mask = missing_mask.astype(float).rolling(5, center=True).min() == 1
    run_coverage = score_intervals(continuous, bounds, run_interior_mask)["coverage"]
    return score_intervals(continuous, bounds, missing_mask) | {"run_coverage": run_coverage}


def evaluate_method(method, panel):
    X_true, X_missing, groups, time = panel
    METHODS[method](X_missing[:300], groups, time)  # Loads the kernels.
    X_imputed, seconds = time_call(METHODS[method], X_missing, groups, time)
    scores = {"seconds": seconds} | score_imputed_cells(X_true, X_imputed, X_missing.isna())
    if method == SKMBM:
        scores |= evaluate_intervals(create_imputer(groups=groups, time=time).fit(X_missing), panel)
    return scores


def make_tall_panel(n_rows, n_groups):
    rng = np.random.default_rng(0)
    group_ids, times = np.divmod(np.arange(n_rows), n_rows // n_groups)
    series = lfilter([0.3], [1, -0.95], rng.normal(size=(n_rows, 4)), axis=0)
    values = (series + rng.normal(size=(n_groups, 4))[group_ids]) @ np.triu(np.ones((4, 4)))
    table = mask_cells(pd.DataFrame(values, columns=list("abcd")), 0.1, rng)
    keys = {"t": times, "g": group_ids} if n_groups > 1 else {"t": times}
    return table.assign(**keys).sample(frac=1, random_state=0)


def time_tall_panel(n_rows, n_groups):
    table = make_tall_panel(n_rows, n_groups)
    keys = {"groups": "g" if n_groups > 1 else None, "time": "t"}
    create_imputer(**keys).fit_transform(table[:2000])  # Loads the kernels.
    row = {"rows": n_rows, "groups": n_groups}
    for method, params in (SKMBM, keys), ("no_groups", {}):
        _, row[method] = time_call(create_imputer(**params).fit_transform, table)
    return row


def main(argv=None):
    parser = create_parser(__doc__, tables=TABLES, methods=METHODS)
    parser.add_argument("--tall", action="store_true")
    args = parser.parse_args(argv)
    with threadpool_limits(1):
        if args.tall:
            store = ResultStore(args.results, "groups_tall", ["rows", "groups"])
            for shape in (10**5, 1000), (10**6, 10_000), (10**5, 1), (10**6, 1):
                store.save(time_tall_panel(*shape))
            store.print("CPU seconds of fit_transform")
        else:
            store = ResultStore(args.results, "groups_fills", ["table", "method"])
            for name, method in product(args.tables, args.methods):
                scores = evaluate_method(method, load_panel(args.data_directory, name))
                store.save({"table": name, "method": method} | scores)
            store.print("Imputations")


if __name__ == "__main__":
    main()
