"""The default predictors against CatBoost and LightGBM, all untuned and on one thread.

Scenarios:

  tables   ten unmodified public tables; two thirds of the rows are for training
  labels   a column of 3,000 labels that each shift the target; LightGBM gets `TargetEncoder`
  million  a million rows of Friedman's first problem; the error is against the true mean
  classes  200 Gaussian classes, and a class of 0.1%; `bayes_loss` is that of the true probabilities
  trees    the ten tables again, with another library's boosting as the ensemble's tree learner

`loss` is the RMSE over the target's standard deviation, or the log loss. Times are CPU seconds.
`predict_incomplete` removes one input from every test row, each input in turn.
Results are stored by method: `--methods skmbm` reruns only skmbm, and a bare `--methods` reports.
"""

import pickle
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

from benchmarks.results import (
    SKMBM,
    ResultStore,
    compute_geometric_mean,
    create_parser,
    print_table,
)
from benchmarks.timing import time_call
from skmbm import MarkovBlanketClassifier, MarkovBlanketRegressor
from skmbm.prediction import ensemble
from skmbm.prediction.learners.base import CrossFit


class Dataset(NamedTuple):
    file: str
    target: str
    is_classification: bool = False
    max_rows: int | None = 9000


DATASETS = {
    "ames": Dataset("ames.csv.gz", "Sale_Price"),
    "california": Dataset("california_housing.csv.gz", "median_house_value", max_rows=None),
    "abalone": Dataset("abalone.csv", "rings"),
    "wine_red": Dataset("wine_red.csv", "quality"),
    "lectures": Dataset("lectures.csv.gz", "rating", max_rows=None),
    "males": Dataset("males.csv.gz", "wage"),
    "adult": Dataset("adult_10k.csv.gz", "income", True),
    "churn": Dataset("churn.csv.gz", "churn", True),
    "spambase": Dataset("spambase.csv.gz", "spam", True),
    "titanic": Dataset("titanic.csv", "survived", True),
}
SCENARIO_METHODS = {
    "tables": [SKMBM, "lightgbm", "catboost"],
    "labels": [SKMBM, "encoded_lightgbm"],
    "million": [SKMBM, "lightgbm"],
    "classes": [SKMBM],
    "trees": [SKMBM, "lightgbm_trees", "sklearn_trees"],
}


class Task(NamedTuple):
    X: pd.DataFrame
    y: pd.Series
    n_train: int
    true_probabilities: np.ndarray | None = None  # of the test rows

    @property
    def is_regression(self):
        return self.y.dtype == float


def load_task(data_directory, name, max_rows=None):
    dataset = DATASETS[name]
    table = pd.read_csv(data_directory / dataset.file).dropna(subset=dataset.target)
    table = table.sample(frac=1, random_state=0).iloc[: dataset.max_rows].iloc[:max_rows]
    X = table.drop(columns=[dataset.target, "name"], errors="ignore")
    if "nr" in X:  # The person identifier of `males` is categorical.
        X["nr"] = "p" + X.nr.astype(str)
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    y = table[dataset.target].astype(str if dataset.is_classification else float)
    return Task(X, y, 2 * len(X) // 3)


def make_many_labels_task(rng):
    X = pd.DataFrame(rng.normal(size=(40_000, 4)))
    shops = rng.integers(3000, size=40_000)
    y = rng.normal(size=3000)[shops] + np.sin(2 * X[0]) + X[1] * X[2] + rng.normal(0, 0.5, 40_000)
    return Task(X.add_prefix("x").assign(shop=pd.Categorical(shops)), y, 30_000)


def make_friedman_task(rng):
    X = pd.DataFrame(rng.random((1_020_000, 10)))
    y = 10 * np.sin(np.pi * X[0] * X[1]) + 20 * (X[2] - 0.5) ** 2 + 10 * X[3] + 5 * X[4]
    return Task(X, y + np.r_[rng.normal(size=1_000_000), np.zeros(20_000)], 1_000_000)


def make_many_classes_task(rng):
    centers = rng.normal(0, 1.2, (200, 8))
    y = rng.integers(200, size=25_000)
    X = centers[y] + rng.normal(size=(25_000, 8))
    probabilities = softmax(X[20_000:] @ centers.T - (centers**2).sum(axis=1) / 2, axis=1)
    return Task(pd.DataFrame(X), pd.Series(y), 20_000, probabilities)


def make_rare_class_task(rng):
    X = rng.normal(size=(300_000, 5))
    probabilities = expit(1.5 * X[:, 0] + 0.8 * X[:, 1] - 8.3)
    y = pd.Series(1 * (rng.random(300_000) < probabilities))
    return Task(pd.DataFrame(X), y, 100_000, np.c_[1 - probabilities, probabilities][100_000:])


SIMULATED_TASKS = {
    "labels": {"many_labels": make_many_labels_task},
    "million": {"million_rows": make_friedman_task},
    "classes": {"many_classes": make_many_classes_task, "rare_class": make_rare_class_task},
}


class PeerBooster(NamedTuple):
    """Adapts another library's regressor or binary classifier to the `Learner` protocol."""

    model: object
    n_features: int
    loss: object

    def predict_scores(self, inputs):
        X = inputs.values[:, : self.n_features]
        means = self.model.predict_proba(X)[:, 1] if self.loss.n_labels else self.model.predict(X)
        return self.loss.apply_link(means[:, None])


def fit_peer_boosting(method, dataset, n_features, seed):
    """Replace `fit_boosting`: the same fold models, each stopped early on its excluded fold."""
    import lightgbm

    features = dataset.inputs.values
    n_features = len(np.unique(features[:1000, :n_features], axis=1).T)  # Drops duplicate columns.
    X = features[:, :n_features]
    y = dataset.y_true[:, 0]
    is_classification = bool(dataset.loss.n_labels)
    fold_models = []
    for fold in range(dataset.n_fold_models):
        holdout_mask = dataset.folds == fold
        if method == "lightgbm_trees":
            model_class = lightgbm.LGBMClassifier if is_classification else lightgbm.LGBMRegressor
            model = model_class(n_estimators=400, colsample_bytree=0.5, n_jobs=1, verbose=-1)
            fit_params = {
                "eval_set": [(X[holdout_mask], y[holdout_mask])],
                "callbacks": [lightgbm.early_stopping(30, verbose=False)],
            }
        else:
            model_class = (
                HistGradientBoostingClassifier
                if is_classification
                else HistGradientBoostingRegressor
            )
            model = model_class(
                max_iter=400, max_features=0.5, early_stopping=True, n_iter_no_change=30
            )
            fit_params = {"X_val": X[holdout_mask], "y_val": y[holdout_mask]}
        model.set_params(random_state=seed)
        model.fit(X[~holdout_mask], y[~holdout_mask], dataset.weights[~holdout_mask], **fit_params)
        fold_models.append(PeerBooster(model, n_features, dataset.loss))
    return CrossFit.from_fold_models(tuple(fold_models), dataset.loss)


def create_model(method, task):
    """Return the unfitted `method`, and `task.X` in the encoding that it accepts."""
    X = task.X
    categorical_columns = list(X.select_dtypes("category"))
    if method == "catboost":
        from catboost import CatBoostClassifier, CatBoostRegressor

        model = (CatBoostRegressor if task.is_regression else CatBoostClassifier)(
            cat_features=categorical_columns, thread_count=1, verbose=0, allow_writing_files=False
        )
        return model, X.assign(**{name: X[name].cat.codes for name in categorical_columns})
    if method.endswith("lightgbm"):
        from lightgbm import LGBMClassifier, LGBMRegressor

        model = (LGBMRegressor if task.is_regression else LGBMClassifier)(n_jobs=1, verbose=-1)
        encoder = make_column_transformer(
            (TargetEncoder(), categorical_columns), remainder="passthrough"
        )
        return model if method == "lightgbm" else make_pipeline(encoder, model), X
    model_class = MarkovBlanketRegressor if task.is_regression else MarkovBlanketClassifier
    return model_class(random_state=0), X


def score_predictions(task, y_pred):
    """Score the test rows' `y_pred`: means in regression, otherwise class probabilities."""
    y_test = task.y.iloc[task.n_train :]
    if task.is_regression:
        return {"loss": root_mean_squared_error(y_test, y_pred) / task.y.std()}
    scores = {"loss": log_loss(y_test, y_pred)}
    if task.true_probabilities is not None:
        # True over predicted probability of each row's most probable class other than class 0.
        top_class = np.arange(len(y_pred)), y_pred[:, 1:].argmax(axis=1) + 1
        scores["bayes_loss"] = log_loss(y_test, task.true_probabilities)
        scores["calibration"] = task.true_probabilities[top_class].sum() / y_pred[top_class].sum()
    return scores


def evaluate_method(method, task):
    model, X = create_model(method, task)
    replace_trees = patch.object(ensemble, "fit_boosting", partial(fit_peer_boosting, method))
    with replace_trees if method.endswith("_trees") else nullcontext():
        _, fit_seconds = time_call(model.fit, X.iloc[: task.n_train], task.y.iloc[: task.n_train])
    predict = model.predict if task.is_regression else model.predict_proba
    y_pred, predict_seconds = time_call(predict, X.iloc[task.n_train :])
    megabytes = len(pickle.dumps(model)) / 1e6
    costs = {"fit": fit_seconds, "predict": predict_seconds, "megabytes": megabytes}
    if method != "catboost":  # It accepts no missing label.
        row_indices, column_indices = np.indices(X.shape)
        X_missing = X.mask(row_indices % X.shape[1] == column_indices).iloc[task.n_train :]
        costs["predict_incomplete"] = time_call(predict, X_missing)[1]
    return costs | score_predictions(task, y_pred)


def report_scenario(scenario, rows):
    table = rows.drop(columns="scenario").dropna(axis=1, how="all").set_index(["table", "method"])
    if scenario in SIMULATED_TASKS:
        print_table(scenario, table)
        return
    by_method = table.unstack().reindex(DATASETS).dropna(how="all")
    ratios = pd.DataFrame(index=by_method.index)
    for score, method in by_method.drop(columns=SKMBM, level="method").dropna(axis=1, how="all"):
        ratios[f"{score} / {method}"] = by_method[score, SKMBM] / by_method[score, method]
    ratios["loss / best"] = by_method.loss[SKMBM] / by_method.loss.drop(columns=SKMBM).min(axis=1)
    is_classification = np.array([DATASETS[name].is_classification for name in ratios.index])
    subsets = {
        "regression": ratios[~is_classification],
        "classification": ratios[is_classification],
        "all": ratios,
    }
    means = pd.DataFrame({name: compute_geometric_mean(subset) for name, subset in subsets.items()})
    print_table(f"{scenario}: skmbm over the peer", pd.concat([ratios, means.T]))


def main(argv=None):
    methods = sorted(set().union(*SCENARIO_METHODS.values()))
    parser = create_parser(__doc__, scenarios=SCENARIO_METHODS, methods=methods, tables=DATASETS)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "boosters", ["scenario", "table", "method"])
    for name in "wine_red", "titanic":  # Loads the kernels.
        evaluate_method(SKMBM, load_task(args.data_directory, name))
    for scenario in args.scenarios:
        if generators := SIMULATED_TASKS.get(scenario):
            tasks = {name: make(np.random.default_rng(0)) for name, make in generators.items()}
        else:
            tasks = {name: load_task(args.data_directory, name) for name in args.tables}
        for name, method in product(tasks, args.methods):
            if method in SCENARIO_METHODS[scenario]:
                key = {"scenario": scenario, "table": name, "method": method}
                store.save(key | evaluate_method(method, tasks[name]))
        report_scenario(scenario, store.read().query("scenario == @scenario"))


if __name__ == "__main__":
    main()
