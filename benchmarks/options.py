"""Time of the estimators' options, through NumPy, pandas and polars, at two sizes.

The table is a simulated trial: patients in clinics, at five visits, with eight measurements of
which 15% are missing. Times are CPU seconds on one thread, with the fit. `growth` is the time on
5,000 rows over that on 500.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from threadpoolctl import threadpool_limits

import skmbm
from benchmarks.results import ResultStore, create_parser, print_table
from benchmarks.synthetic import make_nonlinear_table
from benchmarks.timing import time_call
from tests.masking import mask_cells

ROW_COUNTS = 500, 5000
VISIT_COUNT = 5
MEASUREMENTS = [f"x{j}" for j in range(8)]  # As NumPy columns are named in a formula.
FLAT = [*MEASUREMENTS, "arm"]
PANEL = [*FLAT, "patient", "visit"]
ARM, PATIENT, VISIT, CLINIC = range(len(MEASUREMENTS), len(PANEL) + 1)
CONVERTERS = {"numpy": pd.DataFrame.to_numpy, "pandas": pd.DataFrame, "polars": pl.from_pandas}


def make_trial(row_count):
    """Return the incomplete table, and a target."""
    patient, visit = np.divmod(np.arange(row_count), VISIT_COUNT)
    column_count = len(MEASUREMENTS) + 1
    values = make_nonlinear_table(row_count, column_count, seed=7)
    values += make_nonlinear_table(patient[-1] + 1, column_count, seed=8)[patient]
    table = mask_cells(pd.DataFrame(values[:, 1:], columns=MEASUREMENTS), 0.15)
    keys = {"arm": patient % 2, "patient": patient, "visit": visit, "clinic": patient // 10}
    return table.assign(**keys), values[:, 0]


def impute(X, y, **parameters):
    skmbm.GibbsImputer(random_state=0, **parameters).fit_transform(X)


def sample(X, y, parameters=None, is_weighted=False, **options):
    imputer = skmbm.GibbsImputer(random_state=0, **parameters or {})
    imputer.fit(X, sample_weight=np.exp(y / 4) if is_weighted else None)
    return imputer.sample_imputations(X, **options)


def describe_conditionals(X, y):
    skmbm.GibbsImputer(random_state=0).fit(X).describe_conditionals(X)


def predict(X, y, **parameters):
    regressor = skmbm.MarkovBlanketRegressor(random_state=0, **parameters)
    regressor.fit(X, y).predict(X, return_std=True)


SERIES = {"groups": PATIENT, "time": VISIT}
# The columns of each job, and its function.
JOBS = {
    "fit_transform": (FLAT, impute),
    "fit_transform, periodic": (FLAT, partial(impute, periodic={0: 30})),
    "fit_transform, groups and time": (PANEL, partial(impute, **SERIES)),
    "fit_transform, direction='past'": (PANEL, partial(impute, direction="past", **SERIES)),
    "fit_transform, two levels": (
        [*PANEL, "clinic"],
        partial(impute, groups=[CLINIC, PATIENT]),
    ),
    "sample_imputations": (FLAT, sample),
    "sample_imputations, analysis": (FLAT, partial(sample, analysis="x0 ~ x1 * x2")),
    "sample_imputations, by": (FLAT, partial(sample, by=ARM)),
    "sample_imputations, sample_weight": (FLAT, partial(sample, is_weighted=True)),
    "sample_imputations, reference": (
        PANEL,
        partial(sample, parameters=SERIES, reference={ARM: 0}),
    ),
    "describe_conditionals": (FLAT, describe_conditionals),
    "check_mcar": (FLAT, lambda X, y: skmbm.check_mcar(X)),
    "predict, return_std": (FLAT, predict),
    "predict, groups and time": (PANEL, partial(predict, **SERIES)),
}


def time_job(job, row_count, library):
    columns, function = JOBS[job]
    table, y = make_trial(row_count)
    return time_call(function, CONVERTERS[library](table[columns]), y)[1]


def main(argv=None):
    parser = create_parser(__doc__, reads_data=False, jobs=JOBS, libraries=CONVERTERS)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "options", ["job", "library", "rows"])
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for job in args.jobs:
            time_job(job, ROW_COUNTS[0], "numpy")  # Loads the kernels.
            store.save(
                *(
                    {"job": job, "library": library, "rows": row_count}
                    | {"seconds": time_job(job, row_count, library)}
                    for library in args.libraries
                    for row_count in ROW_COUNTS
                )
            )
            print(job, file=sys.stderr, flush=True)
    seconds = store.read().pivot(index="job", columns=["rows", "library"], values="seconds")
    small, large = (seconds[row_count].mean(axis=1) for row_count in ROW_COUNTS)
    print_table("Seconds", seconds.sort_index(axis=1).assign(growth=large / small))


if __name__ == "__main__":
    main()
