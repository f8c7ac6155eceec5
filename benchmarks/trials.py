"""Coverage of the treatment effect at each visit of a trial with dropout.

Each trial has 200 patients in two arms, a baseline covariate, and four visits whose covariance is
not stationary. Dropout depends on the previous visit and on the arm, and about 35% miss the last
visit. The effect grows, fades or appears late. The analysis is a regression of each visit on the
arm and the baseline. `long` imputes with `groups` and `time`, `long_by_arm` adds `by`, and `wide`
imputes a table with one row per patient. `benchmarks.coverage` defines the scores.
"""

import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

from benchmarks import coverage
from benchmarks.analyses import fit_regression
from benchmarks.results import ResultStore, create_parser, print_table
from benchmarks.timing import time_call
from skmbm import GibbsImputer

N_IMPUTATIONS = 5
PATIENT_COUNT = 200
EFFECTS = {"grows": (0.2, 0.4, 0.7, 1.0), "fades": (1.0, 1.0, 1.0, 0.0), "late": (0, 0, 0, 1.0)}
COVARIANCE = np.array(
    [[1.0, 0.7, 0.4, 0.6], [0.7, 1.3, 0.7, 0.8], [0.4, 0.7, 1.0, 0.8], [0.6, 0.8, 0.8, 1.8]]
)
VISIT_COUNT = len(COVARIANCE)


def simulate_trial(effects, replicate):
    rng = np.random.default_rng([replicate, *np.rint(np.multiply(effects, 10)).astype(int)])
    arm = np.arange(PATIENT_COUNT) % 2
    baseline = rng.normal(size=PATIENT_COUNT)
    y = rng.multivariate_normal([0, 0.5, 0.6, 0.2], COVARIANCE, PATIENT_COUNT)
    y += np.outer(arm, effects) + np.outer(baseline, [0.7, 0.5, 0.4, 0.3])
    drops_out = rng.random(y.shape) < expit(0.6 * np.roll(y, 1, axis=1) - 2.6 + 0.3 * arm[:, None])
    drops_out[:, 0] = False
    patient, visit = np.divmod(np.arange(y.size), VISIT_COUNT)
    table = pd.DataFrame(
        {"patient": patient, "visit": visit, "arm": arm[patient], "baseline": baseline[patient]}
    ).assign(y=y.ravel())
    return table, table.assign(y=table.y.mask(np.logical_or.accumulate(drops_out, axis=1).ravel()))


def analyze_visits(table):
    """Return the estimates and variances of the arm's effect at each visit after the first."""
    values = table[["arm", "baseline", "y"]].to_numpy(float).reshape(-1, VISIT_COUNT, 3)
    fits = [fit_regression(values[:, k, :2], values[:, k, 2]) for k in range(1, VISIT_COUNT)]
    return np.array(fits)[:, :, 1].T


def create_study(effects):
    return coverage.Study(
        partial(simulate_trial, effects),
        analyze_visits,
        pd.Series(effects[1:], [f"visit {k + 1}" for k in range(1, VISIT_COUNT)]),
        N_IMPUTATIONS,
        df_complete=PATIENT_COUNT - 3,
        imputer_params={"groups": "patient", "time": "visit"},
    )


def impute_by_arm(study, samples):
    def impute(X_missing, seed):
        with warnings.catch_warnings(action="ignore"):
            imputer = GibbsImputer(random_state=seed, **study.imputer_params).fit(X_missing)
            return imputer.sample_imputations(X_missing, study.n_imputations, by="arm")

    return (time_call(impute, X_missing, seed) for seed, (_, X_missing) in enumerate(samples))


def impute_wide(study, samples):
    def pivot(table):
        covariates = table[["arm", "baseline"]].to_numpy()[::VISIT_COUNT]
        return np.c_[table.y.to_numpy().reshape(-1, VISIT_COUNT), covariates]

    wide_samples = [(None, pivot(X_missing)) for _, X_missing in samples]
    runs = coverage.impute_with_skmbm(study._replace(imputer_params={}), wide_samples)
    for (_, X_missing), (tables, seconds) in zip(samples, runs, strict=True):
        yield [X_missing.assign(y=table[:, :VISIT_COUNT].ravel()) for table in tables], seconds


METHODS = {"long": coverage.impute_with_skmbm, "long_by_arm": impute_by_arm, "wide": impute_wide}


def main(argv=None):
    parser = create_parser(__doc__, reads_data=False, studies=EFFECTS, methods=METHODS)
    parser.add_argument("--repeats", type=int, default=500)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "trials", ["study", "method", "estimand"])
    columns = ["bias", "std_error", "coverage", "complete_coverage", "seconds"]
    with threadpool_limits(1):
        for name, method in product(args.studies, args.methods):
            study = create_study(EFFECTS[name])
            summary = coverage.simulate_coverage(study, args.repeats, METHODS[method])
            store.save(*coverage.to_records(summary, columns, study=name, method=method))
    table = store.read().set_index(["study", "estimand", "method"]).sort_index()
    print_table("Pooled 95% intervals", table[["repeats", *columns]])


if __name__ == "__main__":
    main()
