"""The default predictors on later rows and on new groups, against CatBoost and LightGBM.

A table with a time trains on its first 60% and 80% of the times, and tests on the next 20%. A table
with groups trains twice on two thirds of them. skmbm gets no options. The peers get the calendar of
a date, and run with and without the time or the group column. Scenarios:

  regression      `loss` is the RMSE over the target's standard deviation, and `coverage` is that of
                  90% intervals
  classification  the class is whether the target exceeds its median. `loss` is the log loss, and
                  `overconfidence` the mean probability of the predicted class less the accuracy
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from benchmarks import boosters
from benchmarks.results import (
    SKMBM,
    ResultStore,
    compute_geometric_mean,
    create_parser,
    print_table,
)


class Dataset(NamedTuple):
    file: str
    target: str
    key: str
    is_time: bool
    dropped_columns: tuple[str, ...] = ()
    log_columns: tuple[str, ...] = ()


DATASETS = {
    "weather": Dataset("city_weather.csv", "next_day", "date", True),
    "electricity": Dataset("electricity.csv", "Demand", "time", True, ("step",)),
    "house_sales": Dataset(
        "txhousing.csv.gz",
        "sales",
        "date",
        True,
        ("year", "month", "volume", "inventory"),
        ("sales",),
    ),
    "life_by_year": Dataset("gapminder.csv", "lifeExp", "year", True, (), ("pop", "gdpPercap")),
    "wages_by_year": Dataset("males.csv.gz", "wage", "year", True),
    "new_countries": Dataset(
        "gapminder.csv", "lifeExp", "country", False, (), ("pop", "gdpPercap")
    ),
    "new_workers": Dataset("males.csv.gz", "wage", "nr", False),
    "new_patients": Dataset("pbcseq.csv", "bili", "id", False, ("futime", "status"), ("bili",)),
    "new_schools": Dataset("pupils.csv", "langPOST", "schoolNR", False),
}
METHODS = [SKMBM, "lightgbm", "catboost", "lightgbm_without_key", "catboost_without_key"]


def load_table(data_directory, name):
    """Return the inputs and the target, with parsed dates and categorical identifiers."""
    dataset = DATASETS[name]
    table = pd.read_csv(data_directory / dataset.file)
    if name == "weather":
        table = table.assign(date=pd.to_datetime(table.date)).sort_values("date")
        table["next_day"] = table.groupby("city")[table.select_dtypes("number").columns[0]].shift(
            -1
        )
    elif name == "electricity":
        table["time"] = pd.Timestamp("2014-01-01") + pd.to_timedelta(30 * table.index, "min")
    elif name == "house_sales":
        table["date"] = pd.to_datetime(table[["year", "month"]].assign(day=1))
    for column in {"nr", *([] if dataset.is_time else [dataset.key])}.intersection(table):
        table[column] = "g" + table[column].astype(str)
    table = table.assign(**{column: np.log(table[column]) for column in dataset.log_columns})
    table = table.drop(columns=list(dataset.dropped_columns)).dropna(subset=dataset.target)
    X = table.drop(columns=dataset.target)
    labels = X.select_dtypes(exclude=["number", "datetime"])
    return X.astype(dict.fromkeys(labels, "category")), table[dataset.target].astype(float)


def split_rows(keys, is_time):
    """Return pairs of training and test masks."""
    if is_time:
        ranks = keys.rank(method="dense", pct=True)
        return [(ranks <= end, ranks.between(end, end + 0.2, "right")) for end in (0.6, 0.8)]
    folds = np.random.default_rng(0).permutation(keys.nunique())[keys.cat.codes] % 3
    return [(folds != fold, folds == fold) for fold in range(2)]


def expand_date(X, key):
    """Replace a date by a number, and append its calendar."""
    if X[key].dtype.kind != "M":
        return X
    dates = X[key].dt
    calendar = {
        "weekday": dates.day_of_week,
        "hour": dates.hour + dates.minute / 60,
        "day_of_year": dates.day_of_year,
    }
    return X.assign(**calendar, **{key: (X[key] - X[key].min()).dt.total_seconds()})


def evaluate_method(method, scenario, dataset, X, y):
    if scenario == "classification":
        y = y > y.median()
    splits = split_rows(X[dataset.key], dataset.is_time)
    if method != SKMBM:
        X = expand_date(X, dataset.key)
    if method.endswith("_without_key"):
        X = X.drop(columns=dataset.key)
    model, X = boosters.create_model(method.removesuffix("_without_key"), boosters.Task(X, y, 0))
    return SCENARIOS[scenario](model, X, y, splits)


def evaluate_classifier(model, X, y, splits):
    y_true = np.concatenate([y[test_mask] for _, test_mask in splits])
    probabilities = np.concatenate(
        [model.fit(X[mask], y[mask]).predict_proba(X[test_mask]) for mask, test_mask in splits]
    )
    accuracy = np.mean(probabilities.argmax(axis=1) == y_true)
    overconfidence = probabilities.max(axis=1).mean() - accuracy
    return {"loss": log_loss(y_true, probabilities), "overconfidence": overconfidence}


def evaluate_regressor(model, X, y, splits):
    errors = []
    is_covered = []
    for training_mask, test_mask in splits:
        model.fit(X[training_mask], y[training_mask])
        errors.extend(model.predict(X[test_mask]) - y[test_mask])
        if hasattr(model, "predict_distribution"):
            is_covered.extend(
                y[test_mask].between(*model.predict_distribution(X[test_mask]).interval(0.9))
            )
    loss = np.sqrt(np.mean(np.square(errors))) / y.std()
    return {"loss": loss, "coverage": np.mean(is_covered) if is_covered else np.nan}


SCENARIOS = {"regression": evaluate_regressor, "classification": evaluate_classifier}


def report_ratios(title, rows, score):
    """Print skmbm's results, and its `score` over the best peer's."""
    is_skmbm = rows.method == SKMBM
    table = rows[is_skmbm].drop(columns="method").set_index("table")
    table["over_best_peer"] = table[score] / rows[~is_skmbm].groupby("table")[score].min()
    table.loc["mean"] = table.mean().to_dict() | dict(
        compute_geometric_mean(table[[score, "over_best_peer"]])
    )
    print_table(title, table)


def main(argv=None):
    parser = create_parser(__doc__, scenarios=SCENARIOS, methods=METHODS, tables=DATASETS)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "extrapolation", ["scenario", "table", "method"])
    for scenario, name, method in product(args.scenarios, args.tables, args.methods):
        table = load_table(args.data_directory, name)
        scores = evaluate_method(method, scenario, DATASETS[name], *table)
        store.save({"scenario": scenario, "table": name, "method": method} | scores)
    for scenario, rows in store.read().groupby("scenario"):
        report_ratios(scenario, rows.drop(columns="scenario").dropna(axis=1, how="all"), "loss")


if __name__ == "__main__":
    main()
