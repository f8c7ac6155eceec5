"""Validity of multiple imputation on real data: simulated studies of eight public tables.

Each table is a population, so its regression coefficients and means are known. A study samples 500
rows, masks about 28% of each incomplete column with a probability that depends on the outcome or on
a complete input, and pools 10 imputations with sandwich variances. `benchmarks.coverage` defines
the scores; `paired_bias` is stored as an absolute value.

`--speed` instead times a fit and 20 imputations beside mice, and `--scaling` times them on
simulated tables of several sizes.
"""

import subprocess
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats
from threadpoolctl import threadpool_limits

from benchmarks import coverage, peers, problems
from benchmarks.analyses import estimate_means, fit_regression, join_estimates
from benchmarks.results import (
    SKMBM,
    ResultStore,
    compute_geometric_mean,
    create_parser,
    print_table,
)
from benchmarks.timing import time_call
from skmbm import GibbsImputer
from tests.masking import mask_cells

N_ROWS = 500
N_IMPUTATIONS = 10
N_TIMED_IMPUTATIONS = 20
N_MICE_CHAINS = 2
SCALING_SHAPES = (1000, 10), (1000, 100), (10_000, 20), (100_000, 20)
SCORES = ["coverage", "complete_coverage", "paired_bias", "rmse_ratio", "width_ratio"]


class Design(NamedTuple):
    file: str
    outcome: str
    complete_input: str
    incomplete_inputs: list
    auxiliary_columns: list
    preprocess: Callable = lambda table: table


def add_logarithms(**columns):
    return lambda table: table.assign(**{new: np.log(table[old]) for new, old in columns.items()})


DESIGNS = {
    "california": Design(
        "california_housing.csv.gz",
        "value",
        "housing_median_age",
        ["median_income", "rooms", "people"],
        ["latitude", "longitude"],
        add_logarithms(value="median_house_value", rooms="total_rooms", people="population"),
    ),
    "adult": Design(
        "adult_10k.csv.gz",
        "income",
        "age",
        ["education_num", "hours_per_week", "sex", "married"],
        ["relationship"],
        lambda t: t.assign(
            married=np.where(t.marital_status.str.startswith("Married"), "yes", "no")
        ),
    ),
    "abalone": Design(
        "abalone.csv", "rings", "length", ["shell_weight", "shucked_weight", "sex"], ["diameter"]
    ),
    "power_plant": Design(
        "power_plant.csv.gz",
        "power_output",
        "ambient_pressure",
        ["ambient_temperature", "exhaust_vacuum", "relative_humidity"],
        [],
    ),
    "spambase": Design(
        "spambase.csv.gz",
        "spam",
        "capital_run_length_longest",
        ["word_freq_your", "word_freq_you", "char_freq_exclamation"],
        ["word_freq_free"],
        lambda t: np.log1p(t).assign(spam=np.where(t.spam, "yes", "no")),
    ),
    "sachs": Design("sachs.csv.gz", "Akt", "PKC", ["Erk", "PKA", "Mek"], ["Raf", "P38"], np.log),
    "ames": Design(
        "ames.csv.gz",
        "price",
        "Year_Built",
        ["area", "Overall_Qual", "Second_Flr_SF", "Fireplaces"],
        ["Garage_Cars"],
        add_logarithms(price="Sale_Price", area="Gr_Liv_Area"),
    ),
    "letter": Design(
        "letter.csv.gz",
        "f6",
        "f5",
        ["f9", "f10", "f13"],
        ["f7", "f11"],
        lambda t: t.iloc[:, 1:].set_axis([f"f{i}" for i in range(16)], axis=1),
    ),
}


class Population:
    """A table as a matrix: outcome, complete input, incomplete inputs, auxiliary columns."""

    def __init__(self, data_directory, design):
        table = design.preprocess(pd.read_csv(data_directory / design.file))
        names = [design.outcome, design.complete_input, *design.incomplete_inputs]
        table = problems.normalize_dtypes(table[names + design.auxiliary_columns].dropna())
        self.categorical_indices = np.flatnonzero(table.dtypes == "category").tolist()
        self.matrix = np.column_stack(
            [column if column.dtype == float else column.cat.codes for _, column in table.items()]
        )
        self.incomplete_indices = range(2, len(names))

    def simulate(self, replicate):
        """Return one study's rows, and their masked copy."""
        rng = np.random.default_rng([7, replicate])
        X_true = self.matrix[rng.integers(len(self.matrix), size=N_ROWS)]
        X_missing = X_true.copy()
        for i, column_index in enumerate(self.incomplete_indices):
            ranks = stats.rankdata(X_true[:, int(i % 3 == 2)])
            normal_scores = stats.zscore(special.ndtri(ranks / (N_ROWS + 1)))
            probabilities = special.expit(0.8 * (-1) ** i * normal_scores - 1.1)
            X_missing[rng.random(N_ROWS) < probabilities, column_index] = np.nan
        return X_true, X_missing

    def analyze(self, table):
        """Return the slopes and the incomplete columns' means, and their variances."""
        table = np.asarray(table, float)
        X = self._encode_columns(table, [1, *self.incomplete_indices])
        is_logistic = 0 in self.categorical_indices
        regression = fit_regression(X - X.mean(axis=0), table[:, 0], is_logistic, is_robust=True)
        means = estimate_means(self._encode_columns(table, self.incomplete_indices))
        return join_estimates(np.array(regression)[:, 1:], means)

    def to_study(self):
        true_values = pd.Series(self.analyze(self.matrix)[0])
        params = {"categorical_features": self.categorical_indices}
        return coverage.Study(
            self.simulate, self.analyze, true_values, N_IMPUTATIONS, N_ROWS, params
        )

    def _encode_columns(self, table, column_indices):
        blocks = [
            table[:, [j]] == np.arange(1, self.matrix[:, j].max() + 1)
            if j in self.categorical_indices
            else table[:, [j]]
            for j in column_indices
        ]
        return np.hstack(blocks, dtype=float)


def impute_with_mice(method, study, samples):
    factor_indices = ", ".join(str(j + 1) for j in study.imputer_params["categorical_features"])
    script = f"""
        set.seed(1)
        for (j in c({factor_indices})) d[[j]] <- factor(d[[j]])
        impute <- function(part) complete(mice(part, m={study.n_imputations},
            method={peers.format_mice_method(method)}, printFlag=FALSE), 'long')[names(d)]
        parts <- split(d, (seq_len(nrow(d)) - 1) %/% {N_ROWS})
        result <- do.call(rbind, lapply(parts, impute))"""
    stacked = pd.DataFrame(np.vstack([X_missing for _, X_missing in samples])).add_prefix("c")
    completed = peers.run_mice_script(script, stacked).to_numpy(float)
    for tables in completed.reshape(len(samples), study.n_imputations, N_ROWS, -1):
        yield tables, np.nan


METHODS = {
    SKMBM: coverage.impute_with_skmbm,
    coverage.COMPLETE_DATA: coverage.use_complete_data,
    "mice_defaults": partial(impute_with_mice, None),
    "mice_cart": partial(impute_with_mice, "cart"),
    "mice_rf": partial(impute_with_mice, "rf"),
}


def report_results(results):
    results = results.assign(shortfall=results.complete_coverage - results.coverage)
    aggregations = {
        "repeats": "min",
        "coverage": "mean",
        "shortfall": "max",
        "paired_bias": ["mean", "max"],
        "rmse_ratio": compute_geometric_mean,
        "width_ratio": compute_geometric_mean,
    }
    print_table("Over all estimands", results.groupby("method").agg(aggregations))


def time_skmbm(X_missing, n_imputations=N_TIMED_IMPUTATIONS):
    """Return the CPU seconds of the fit and of the draws."""
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        imputer, fit_seconds = time_call(GibbsImputer(random_state=0).fit, X_missing)
        _, draw_seconds = time_call(imputer.sample_imputations, X_missing, n_imputations)
    return {"fit": fit_seconds, "draws": draw_seconds}


def compare_speed(data_directory, table_names, store):
    for name in table_names:
        table = problems.read_table(data_directory, name)
        X_missing = problems.SCENARIOS["default"](table).X_missing
        time_skmbm(X_missing[:200], 1)  # Loads the kernels.
        row = time_skmbm(X_missing)
        # mice runs its chains sequentially, so its time is proportional to their number.
        try:
            _, seconds = peers.impute_with_mice(X_missing, len(X_missing), 1, None, N_MICE_CHAINS)
        except subprocess.CalledProcessError:  # The defaults reject the labels of `adult`.
            seconds = np.nan
        row["mice_defaults"] = seconds * N_TIMED_IMPUTATIONS / N_MICE_CHAINS
        store.save({"table": name} | row)
    table = store.read().set_index("table")
    ratios = table[["mice_defaults"]].div(table.fit + table.draws, axis=0)
    table = table.join(ratios.add_suffix(" / skmbm"))
    table.loc["geometric mean"] = compute_geometric_mean(table)
    print_table("Seconds for 20 imputations", table)


def time_by_size():
    timings = {}
    for n_rows, n_columns in SCALING_SHAPES:
        rng = np.random.default_rng(0)
        table = rng.normal(size=(n_rows, 3)) @ rng.normal(size=(3, n_columns)) / 2
        table += rng.normal(size=table.shape)
        table[:, ::2] = np.exp(table[:, ::2] / 2)
        X_missing = mask_cells(table, seed=rng)
        time_skmbm(X_missing[:200, :10], 1)  # Loads the kernels.
        timings[f"{n_rows:,} x {n_columns}"] = time_skmbm(X_missing)
    print_table("Seconds for 20 imputations", pd.DataFrame(timings).T)


def main(argv=None):
    parser = create_parser(__doc__, studies=DESIGNS, methods=METHODS, tables=problems.TABLES)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--scaling", action="store_true")
    args = parser.parse_args(argv)
    if args.speed:
        store = ResultStore(args.results, "studies_speed", ["table"])
        compare_speed(args.data_directory, args.tables, store)
    elif args.scaling:
        time_by_size()
    else:
        store = ResultStore(args.results, "studies", ["method", "study", "estimand"])
        for name, method in product(args.studies, args.methods):
            study = Population(args.data_directory, DESIGNS[name]).to_study()
            summary = coverage.simulate_coverage(study, args.repeats, METHODS[method])
            summary["paired_bias"] = summary.paired_bias.abs()
            store.save(*coverage.to_records(summary, SCORES, method=method, study=name))
        report_results(store.read())


if __name__ == "__main__":
    main()
