"""The constraint search and declared constraints.

false_positives  counts the tables without a constraint in which one is detected
power            is the fraction of planted constraints that are detected
coverage         pools analyses of derived and censored columns
cost             times the search beside `fit`, on the public tables in SKMBM_DATA
"""

import argparse
import os
import sys
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.analyses import estimate_means, fit_regression, join_estimates
from benchmarks.coverage import Study, simulate_coverage
from benchmarks.problems import TABLES
from benchmarks.results import RESULTS_DIRECTORY, ResultStore, print_table
from benchmarks.rule_tables import NULL_KINDS, PLANTED, make_null_table, make_planted_table
from benchmarks.timing import collect_timings
from skmbm import GibbsImputer
from skmbm.rules.search import find_rules
from skmbm.table import Schema
from tests.masking import mask_cells

N_ROWS = 400
N_IMPUTATIONS = 10
NULL_SHAPES = [(20, 5), (20, 200), (50, 10), (100, 40), (300, 10), (300, 200), (2000, 20)]
# n_rows, n_other_columns, missing_rate, n_outliers
POWER_SETTINGS = [(50, 5, 0, 0), (300, 5, 0, 0), (300, 20, 0.2, 3), (2000, 100, 0.2, 10)]
DETECTION_LIMIT = np.exp(stats.norm.ppf(0.25))
DERIVED_FUNCTIONS = {
    "square": lambda table: table["x"] ** 2,
    "product": lambda table: table["x"] * table["z"],
    "ratio": lambda table: table["x"] / table["z"],
}


def detect_rules(frame):
    schema = Schema.learn(frame)
    return find_rules(schema.encode(frame), schema.columns)


def is_planted_rule_detected(kind, setting, rng):
    n_rows, n_other_columns, missing_rate, n_outliers = setting
    frame, names = make_planted_table(kind, n_rows, n_other_columns, rng, missing_rate, n_outliers)
    return any(set(frame.columns[list(rule.columns)]) == names for rule in detect_rules(frame))


def report_false_positives(n_repeats=4):
    rng = np.random.default_rng(0)
    records = []
    cases = product(NULL_KINDS, NULL_SHAPES, (0, 0.4, 0.7), range(n_repeats))
    for kind, shape, correlation, _ in cases:
        if rules := detect_rules(make_null_table(kind, *shape, correlation, rng)):
            print(kind, shape, correlation, rules[:3], file=sys.stderr)
        records.append((kind, str(shape), correlation, bool(rules)))
    results = pd.DataFrame(records, columns=["kind", "shape", "correlation", "detected"])
    for key in "kind", "shape", "correlation":
        print_table(f"By {key}", results.groupby(key, sort=False).detected.agg(["sum", "size"]))
    print(f"\n{results.detected.sum()} of {len(results)} tables")
    counts = results.groupby("kind").detected.agg(["sum", "size"])
    return counts.rename(columns={"sum": "detected", "size": "tables"})


def report_power(n_repeats=20):
    rng = np.random.default_rng(0)
    power = {}
    for kind, setting in product(PLANTED, POWER_SETTINGS):
        label = "{} x {}, {:.0%} missing, {} outliers".format(*setting)
        detections = [is_planted_rule_detected(kind, setting, rng) for _ in range(n_repeats)]
        power.setdefault(label, {})[kind] = np.mean(detections)
    table = pd.DataFrame(power).rename_axis("kind")
    print_table("Fraction detected", table)
    return table.assign(repeats=n_repeats)


def create_censored_study():
    def simulate(replicate):
        rng = np.random.default_rng(replicate)
        x = rng.lognormal(size=N_ROWS)
        table = pd.DataFrame({"x": x, "y": 0.5 * np.log(x) + rng.normal(size=N_ROWS)})
        return table, table.assign(x=table.x.mask(x < DETECTION_LIMIT))

    def analyze(table):
        x, y = table.to_numpy().T
        slope = np.array(fit_regression(np.log(x), y))[:, -1]
        return join_estimates(estimate_means(np.c_[x, np.log(x)]), slope)

    true_values = pd.Series({"mean": np.exp(0.5), "mean of logs": 0, "slope on logs": 0.5})
    params = {"censored": {"x": (None, DETECTION_LIMIT)}}
    return Study(simulate, analyze, true_values, N_IMPUTATIONS, imputer_params=params)


def create_derived_study(function):
    def simulate(replicate):
        rng = np.random.default_rng(replicate)
        table = pd.DataFrame(np.exp(0.35 * rng.normal(size=(N_ROWS, 2))), columns=["x", "z"])
        table["d"] = function(table)
        table["y"] = table.x + table.z + table.d + rng.normal(0, 0.7, N_ROWS)
        X_missing = table.copy()
        X_missing.loc[rng.random(N_ROWS) < 0.3, ["x", "d"]] = np.nan
        return table, X_missing

    def analyze(table):
        return np.array(fit_regression(table[["x", "z", "d"]], table.y.to_numpy()))[:, -1:]

    params = {"derived": {"d": function}}
    return Study(simulate, analyze, pd.Series({"slope": 1}), N_IMPUTATIONS, imputer_params=params)


STUDIES = {"censored": create_censored_study()} | {
    f"derived {name}": create_derived_study(function)
    for name, function in DERIVED_FUNCTIONS.items()
}


def report_coverage(n_repeats=100):
    summaries = {
        name: simulate_coverage(study, n_repeats).set_index("estimand")
        for name, study in STUDIES.items()
    }
    table = pd.concat(summaries, names=["study"])[["coverage", "bias"]]
    print_table("Pooled 95% intervals", table)
    return table.assign(repeats=n_repeats)


def report_cost(n_repeats=2):
    seconds = {}
    for name, dataset in TABLES.items():
        frame = pd.read_csv(Path(os.environ["SKMBM_DATA"]) / dataset.file)
        frame = mask_cells(frame.sample(frac=1, random_state=0).head(2500), seed=1)
        schema = Schema.learn(frame)
        calls = {
            "fit": (GibbsImputer(rules=None, random_state=0).fit, frame),
            "search": (find_rules, schema.encode(frame), schema.columns),
        }
        seconds[name] = {
            step: min(collect_timings(*call, n_repeats=n_repeats)) for step, call in calls.items()
        }
    table = pd.DataFrame(seconds).T
    table.loc["all"] = table.sum()
    table = table.assign(ratio=table.search / table.fit).rename_axis("table")
    print_table("CPU seconds", table)
    return table


REPORTS = {
    "false_positives": report_false_positives,
    "power": report_power,
    "coverage": report_coverage,
    "cost": report_cost,
}


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("report", choices=list(REPORTS))
    parser.add_argument("--repeats", type=int, help="the default depends on the report")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY, help="output directory")
    args = parser.parse_args(argv)
    options = {} if args.repeats is None else {"n_repeats": args.repeats}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        table = REPORTS[args.report](**options)
    store = ResultStore(args.results, f"rules_{args.report}", table.index.names)
    store.save(*table.reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
