"""Time and peak memory of every public method, through NumPy, pandas and polars.

Each estimator is fitted to a table of each shape, 10% of it missing. The other methods get up to
1,000 of its rows (`diagnose` and the structure, only the small table). Times are CPU
milliseconds on one thread. `megabytes` is the peak growth of the process in a call (Linux only).
The peer is the fastest common tool for the job, on the NumPy table; it may solve a simpler
problem, and gets a mean-imputed table if it rejects missing values.
"""

import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from sklearn import ensemble
from sklearn.impute import IterativeImputer, SimpleImputer
from sklearn.neighbors import KernelDensity
from threadpoolctl import threadpool_limits

import skmbm
from benchmarks.results import ResultStore, create_parser
from benchmarks.synthetic import make_nonlinear_table
from benchmarks.timing import time_call
from tests.masking import mask_cells

SHAPES = {"small": (300, 6), "tall": (20_000, 6), "wide": (300, 60), "labels": (2000, 6)}
LIBRARIES = ["numpy", "pandas", "polars"]
QUERY_ROWS = 1000

CALLS = {
    "transform": lambda model, X, y: model.transform(X),
    "transform_std": lambda model, X, y: model.transform_std(X),
    "transform_interval": lambda model, X, y: model.transform_interval(X),
    "sample_imputations": lambda model, X, y: model.sample_imputations(X),
    "predict": lambda model, X, y: model.predict(X),
    "predict_proba": lambda model, X, y: model.predict_proba(X),
    "predict_distribution": lambda model, X, y: model.predict_distribution(X).interval(0.9),
    "query": lambda model, X, y: model.query(X, 0).rvs(),
    "log_density": lambda model, X, y: model.log_density(X, y),
    "score_samples": lambda model, X, y: model.score_samples(X),
    "score": lambda model, X, y: model.score(X, y),
    "sample": lambda model, X, y: model.sample(len(y)),
    "log_evidence": lambda model, X, y: model.log_evidence(X, "cs-map"),
    "diagnose": lambda model, X, y: model.diagnose(X),
    "to_networkx": lambda model, X, y: model.to_networkx(),
}
PEERS = {
    "GibbsImputer": IterativeImputer,
    "MarkovBlanketModel": None,
    "MarkovBlanketRegressor": ensemble.HistGradientBoostingRegressor,
    "MarkovBlanketClassifier": ensemble.HistGradientBoostingClassifier,
    "ParzenConditionalDensity": None,
    "ParzenDensity": KernelDensity,
    "LatentClassModel": None,
    "BayesianNetwork": None,
}


def make_table(shape, estimator):
    """Return the table, its target, and the indices of its categorical columns."""
    n_rows, n_columns = SHAPES[shape]
    table = make_nonlinear_table(n_rows, n_columns + 1, seed=5)
    X = table[:, 1:]
    y = table[:, 0]
    category_counts = np.zeros(n_columns, int)
    category_counts[:] = 3 if estimator in ("LatentClassModel", "BayesianNetwork") else 0
    category_counts[-2:] = 100 if shape == "labels" else category_counts[0]
    for j in np.flatnonzero(category_counts):
        X[:, j] = X[:, j].argsort().argsort() * category_counts[j] // n_rows
    X = mask_cells(X, 0.1, seed=1)
    return X, y > 0 if estimator.endswith("Classifier") else y, np.flatnonzero(category_counts)


def convert_table(library, X, categorical_indices):
    if library == "numpy":
        return X
    frame = pd.DataFrame(X).rename(columns=str)
    for j in categorical_indices:
        frame[str(j)] = frame[str(j)].map("level {:.0f}".format, na_action="ignore")
    return frame if library == "pandas" else pl.from_pandas(frame)


def read_memory_status(field):
    """Return `field` of this process's status, in megabytes."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def profile_call(call, *arguments):
    """Return the CPU milliseconds of the call, and its peak memory growth in megabytes."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = read_memory_status("VmRSS")
    _, seconds = time_call(call, *arguments)
    return 1000 * seconds, read_memory_status("VmHWM") - before


def profile_methods(model, X, y, skipped_methods):
    profiles = {"fit": profile_call(model.fit, X, y)}
    for name, call in CALLS.items():
        if hasattr(model, name) and name not in skipped_methods:
            profiles[name] = profile_call(call, model, X[:QUERY_ROWS], y[:QUERY_ROWS])
    return profiles


def profile_estimator(estimator, shape, libraries=LIBRARIES):
    X, y, categorical_indices = make_table(shape, estimator)
    is_slow = estimator == "MarkovBlanketModel" and shape != "small"
    skipped_methods = ("diagnose", "to_networkx") if is_slow else ()
    profiles = {}
    for library in libraries:
        model = getattr(skmbm, estimator)(random_state=0)
        if library == "numpy" and "categorical_features" in model.get_params():
            model.set_params(categorical_features=categorical_indices)
        profiles[library] = profile_methods(
            model, convert_table(library, X, categorical_indices), y, skipped_methods
        )
    peer = PEERS[estimator]
    peer_profiles = {}
    if peer:
        table = SimpleImputer().fit_transform(X) if peer is KernelDensity else X
        peer_profiles = profile_methods(peer(), table, y, ())
    return [
        {"estimator": estimator, "method": method, "shape": shape}
        | {library: profiles[library][method][0] for library in libraries}
        | {"megabytes": max(profiles[library][method][1] for library in libraries)}
        | (
            {"peer": peer.__name__, "peer_ms": peer_profiles[method][0]}
            if method in peer_profiles
            else {}
        )
        for method in profiles["numpy"]
    ]


def main(argv=None):
    args = create_parser(__doc__, reads_data=False, estimators=PEERS, shapes=SHAPES).parse_args(
        argv
    )
    store = ResultStore(args.results, "methods", ["estimator", "method", "shape"])
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for estimator in args.estimators:
            profile_estimator(estimator, "small", ["numpy"])  # Loads the kernels.
            for shape in args.shapes:
                store.save(*profile_estimator(estimator, shape))
                print(estimator, shape, file=sys.stderr, flush=True)
    store.print("Milliseconds")


if __name__ == "__main__":
    main()
