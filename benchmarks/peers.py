"""The imputers that skmbm is compared with.

Each takes an incomplete table, the number of leading training rows, and a thread count. It returns
the imputed table and the duration in seconds. The mice peers are single-threaded, and need R with
mice and rpart, and RSCRIPT set if Rscript is not on the path.
"""

import io
import os
import subprocess
import warnings
from functools import partial, wraps

import pandas as pd
from sklearn import ensemble
from sklearn.impute import IterativeImputer, KNNImputer
from threadpoolctl import threadpool_limits

from benchmarks.timing import get_clock, time_call


def add_timing(impute):
    """Make `impute` run on `n_threads` threads and also return its duration."""

    @wraps(impute)
    def impute_timed(X_missing, n_train, n_threads, **options):
        with threadpool_limits(n_threads), warnings.catch_warnings(action="ignore"):
            clock = get_clock(n_threads)
            return time_call(impute, X_missing, n_train, n_threads, clock=clock, **options)

    return impute_timed


def encode_one_hot(column):
    """Return an indicator for each label of `column`, with NaN rows where it is missing."""
    return pd.get_dummies(column, dtype=float).mask(column.isna())


@add_timing
def impute_encoded(X_missing, n_train, n_threads, imputer_class):
    """Apply a numeric imputer to standardized numbers and one-hot labels."""
    numeric = X_missing[:n_train].select_dtypes("number")
    mean = numeric.mean()
    std = numeric.std().replace(0, 1)
    blocks = {
        name: ((column - mean[name]) / std[name]).to_frame()
        if name in numeric
        else encode_one_hot(column)
        for name, column in X_missing.items()
    }
    encoded = pd.concat(blocks, axis=1)
    matrix = encoded.to_numpy()
    imputer = imputer_class()
    if n_train < len(X_missing):
        encoded[:] = imputer.fit(matrix[:n_train]).transform(matrix)
    else:
        encoded[:] = imputer.fit_transform(matrix)
    return pd.DataFrame(
        {
            name: encoded[name].iloc[:, 0] * std[name] + mean[name]
            if name in numeric
            else encoded[name].idxmax(axis=1)
            for name in X_missing
        }
    )


@add_timing
def impute_with_forests(X_missing, n_train, n_threads, regressor, classifier, max_features):
    """Run missForest: five iterations of 50 trees per column, fitted on the training rows."""
    initial_values = {
        name: column.mean() if column.dtype == float else column.mode()[0]
        for name, column in X_missing[:n_train].items()
    }
    X_imputed = X_missing.fillna(initial_values)
    missing_counts = X_missing.isna().sum().sort_values()
    for _ in range(5):
        for name in missing_counts.index[missing_counts > 0]:
            y = X_missing[name]
            missing_mask = y.isna().to_numpy()
            training_mask = ~missing_mask & (X_missing.index < n_train)
            X = pd.get_dummies(X_imputed.drop(columns=name)).to_numpy(float)
            forest_class = regressor if y.dtype == float else classifier
            forest = forest_class(50, max_features=max_features, n_jobs=n_threads, random_state=0)
            forest.fit(X[training_mask], y[training_mask])
            X_imputed.loc[missing_mask, name] = forest.predict(X[missing_mask])
    return X_imputed


@add_timing
def _run_miceforest_kernel(X_missing, n_train, n_threads, kernel_class, **options):
    renamed = X_missing.set_axis([f"c{i}" for i in range(X_missing.shape[1])], axis=1)
    kernel = kernel_class(renamed[:n_train], random_state=0, **options)
    kernel.mice(5, num_threads=n_threads)
    parts = [kernel.complete_data()]
    if n_train < len(X_missing):
        new_rows = renamed[n_train:].reset_index(drop=True)
        parts.append(kernel.impute_new_data(new_rows, random_state=0).complete_data())
    return pd.concat(parts, ignore_index=True).set_axis(X_missing.columns, axis=1)


def impute_with_miceforest(*args, **options):
    from miceforest import ImputationKernel  # The import is not timed.

    return _run_miceforest_kernel(*args, kernel_class=ImputationKernel, **options)


def run_rscript(*arguments, stdin=None):
    """Run Rscript with `arguments` and the text `stdin`, and return its standard output."""
    command = [os.environ.get("RSCRIPT", "Rscript"), *arguments]
    return subprocess.check_output(command, input=stdin, text=True)


def run_mice_script(script, table):
    """Run the R code `script` with `table` as `d`, and return the frame that it names `result`."""
    script = f"""
        suppressMessages(library(mice))
        d <- read.csv(file('stdin'), na.strings='', stringsAsFactors=TRUE)
        {script}
        write.csv(result, row.names=FALSE)"""
    return pd.read_csv(io.StringIO(run_rscript("-e", script, stdin=table.to_csv(index=False))))


def format_mice_method(method):
    """Return the R literal for `method`; None selects mice's default for each column."""
    return "NULL" if method is None else repr(method)


def impute_with_mice(X_missing, n_train, n_threads, method, n_imputations=1):
    """Return mice's first imputation, timed inside R to exclude the interpreter's start-up."""
    script = f"""
        .seconds <- sum(system.time(imputed <- suppressWarnings(mice(
            d, m={n_imputations}, method={format_mice_method(method)}, seed=1, printFlag=FALSE,
            ignore=seq_len(nrow(d)) > {n_train}, remove.collinear=FALSE)))[1:2])
        result <- cbind(complete(imputed), .seconds)"""
    result = run_mice_script(script, X_missing)
    seconds = result.pop(".seconds")[0]
    return result.set_axis(X_missing.columns, axis=1), seconds


PEERS = {
    "knn": partial(impute_encoded, imputer_class=KNNImputer),
    "iterative": partial(impute_encoded, imputer_class=IterativeImputer),
    "missforest": partial(
        impute_with_forests,
        regressor=ensemble.RandomForestRegressor,
        classifier=ensemble.RandomForestClassifier,
        max_features="sqrt",
    ),
    "extratrees": partial(
        impute_with_forests,
        regressor=ensemble.ExtraTreesRegressor,
        classifier=ensemble.ExtraTreesClassifier,
        max_features=0.5,
    ),
    "miceforest": impute_with_miceforest,
    "mice_cart": partial(impute_with_mice, method="cart"),
    "mice_pmm": partial(impute_with_mice, method="pmm"),
}
