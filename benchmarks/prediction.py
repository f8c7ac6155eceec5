"""The default regressor and classifier against scikit-learn's tree ensembles, which take NaN.

Scenarios, all on full-size tables:

  missing     regression with 20% of inputs removed from training and test rows; three 75/25 splits
  complete    the same with nothing removed
  labels      classification with 20% of inputs removed, on top of the table's missing values
  likelihood  negative log likelihood of the target on complete rows; twenty 90/10 splits
  cost        CPU seconds to fit one split of `missing`, against both peers together; milliseconds
              for one incomplete row, against a random forest of 1,000 rows; pickled megabytes

Scores are means over the splits, and `coverage` is that of 90% intervals. Results are stored by
method: `--methods skmbm` reruns only skmbm, and a bare `--methods` only reports.
"""

import pickle
import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

from benchmarks.peers import encode_one_hot
from benchmarks.problems import TABLES, normalize_dtypes, read_table
from benchmarks.results import (
    SKMBM,
    ResultStore,
    compare_with_best_peer,
    compute_geometric_mean,
    create_parser,
    print_table,
)
from benchmarks.timing import collect_timings
from skmbm import MarkovBlanketClassifier, MarkovBlanketRegressor
from tests.masking import mask_cells

METHODS = [SKMBM, "boosting", "extratrees"]
REGRESSION_TABLES = [
    "boston",
    "concrete",
    "energy",
    "power_plant",
    "wine_red",
    "california",
    "abalone",
]
CLASSIFICATION_TABLES = ["titanic", "adult", "penguins", "house_votes"]


class Scenario(NamedTuple):
    score: str
    tables: list
    methods: list
    missing_rate: float = 0.0
    n_splits: int = 3
    test_fraction: float = 0.25


SCENARIOS = {
    "missing": Scenario("rmse", REGRESSION_TABLES, METHODS, missing_rate=0.2),
    "complete": Scenario("rmse", REGRESSION_TABLES, METHODS),
    "labels": Scenario("log_loss", CLASSIFICATION_TABLES, METHODS[:2], missing_rate=0.2),
    "likelihood": Scenario("nll", REGRESSION_TABLES[:4], [SKMBM], n_splits=20, test_fraction=0.1),
    "cost": Scenario("fit", REGRESSION_TABLES, [SKMBM], missing_rate=0.2, n_splits=1),
}


def split_table(table, target, scenario, seed):
    X = normalize_dtypes(table.drop(columns=target))
    X = mask_cells(X, scenario.missing_rate, seed)
    return train_test_split(X, table[target], test_size=scenario.test_fraction, random_state=seed)


def encode_features(X):
    """Return `X` as a matrix with one-hot labels, which are NaN where the label is missing."""
    blocks = [
        column if column.dtype == float else encode_one_hot(column) for _, column in X.items()
    ]
    return pd.concat(blocks, axis=1).to_numpy()


def evaluate_regressor(method, X, X_test, y, y_test):
    if method == SKMBM:
        model = MarkovBlanketRegressor(random_state=0)
    elif method == "boosting":
        model = ensemble.HistGradientBoostingRegressor(random_state=0)
    else:
        model = ensemble.ExtraTreesRegressor(random_state=0)
        X = encode_features(X)
        X_test = encode_features(X_test)
    y = y.to_numpy(float)
    y_test = y_test.to_numpy(float)
    scores = {"rmse": root_mean_squared_error(y_test, model.fit(X, y).predict(X_test))}
    if method == SKMBM:
        distribution = model.predict_distribution(X_test)
        lower, upper = distribution.interval(0.9)
        scores["coverage"] = np.mean((lower <= y_test) & (y_test <= upper))
        scores["nll"] = -distribution.logpdf(y_test).mean()
    return scores


def evaluate_classifier(method, X, X_test, y, y_test):
    if method == SKMBM:
        model = MarkovBlanketClassifier(random_state=0)
    else:
        model = ensemble.HistGradientBoostingClassifier(random_state=0)
    probabilities = model.fit(X, y).predict_proba(X_test)
    return {"log_loss": log_loss(y_test, probabilities, labels=model.classes_)}


def measure_min_seconds(function, *args, n_repeats=1):
    return min(collect_timings(function, *args, n_repeats=n_repeats))


def measure_costs(method, X, X_test, y, y_test):
    model = MarkovBlanketRegressor(random_state=0)
    X_encoded = encode_features(X)
    model.fit(X[:200], y[:200])  # Loads the kernels.
    row = X_test[X_test.isna().any(axis=1)][:1]
    forest = ensemble.RandomForestRegressor(random_state=0).fit(X_encoded[:1000], y[:1000])
    return {
        "fit": measure_min_seconds(model.fit, X, y),
        "peers_fit": measure_min_seconds(ensemble.HistGradientBoostingRegressor().fit, X, y)
        + measure_min_seconds(ensemble.ExtraTreesRegressor().fit, X_encoded, y),
        "row_ms": 1000 * measure_min_seconds(model.predict, row, n_repeats=30),
        "forest_row_ms": 1000
        * measure_min_seconds(forest.predict, encode_features(row), n_repeats=30),
        "megabytes": len(pickle.dumps(model)) / 1e6,
    }


def evaluate_method(method, table, target, scenario):
    evaluators = {"log_loss": evaluate_classifier, "fit": measure_costs}
    evaluate = evaluators.get(scenario.score, evaluate_regressor)
    scores = pd.DataFrame(
        evaluate(method, *split_table(table, target, scenario, seed))
        for seed in range(scenario.n_splits)
    )
    return scores.mean().to_dict() | {"std_error": scores[scenario.score].sem()}


def report_scenario(name, rows):
    score = SCENARIOS[name].score
    skmbm_rows = rows[rows.method == SKMBM].set_index("table")
    if len(skmbm_rows) == len(rows):
        print_table(
            f"{name}: {score}", skmbm_rows.select_dtypes("number").dropna(axis=1, how="all")
        )
        return
    table = compare_with_best_peer(rows, score).join(
        skmbm_rows.filter(["coverage"]).dropna(axis=1, how="all")
    )
    table.loc["geometric mean", "ratio"] = compute_geometric_mean(table.ratio)
    print_table(f"{name}: {score} against the best peer's", table)


def main(argv=None):
    tables = REGRESSION_TABLES + CLASSIFICATION_TABLES
    parser = create_parser(__doc__, scenarios=SCENARIOS, methods=METHODS, tables=tables)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "prediction", ["scenario", "table", "method"])
    names = args.scenarios
    for name in names:
        scenario = SCENARIOS[name]
        for table in (t for t in args.tables if t in scenario.tables):
            for method in (m for m in args.methods if m in scenario.methods):
                scores = evaluate_method(
                    method, read_table(args.data_directory, table), TABLES[table].target, scenario
                )
                store.save({"scenario": name, "table": table, "method": method} | scores)
                print(name, table, method, file=sys.stderr, flush=True)
    for name, rows in store.read().query("scenario in @names").groupby("scenario"):
        report_scenario(name, rows)


if __name__ == "__main__":
    main()
