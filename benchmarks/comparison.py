"""Accuracy and time of the default GibbsImputer against five peers, on 129 real tables.

    pip install -e ".[benchmark]" && python -m benchmarks.comparison

It needs no data directory and no R. Each table is cut to 400 random rows and 25 columns, and 15% of
its cells are masked. All methods get the same columns: those that the peers cannot use (the row
names, constants, and text with more than 20 labels) are dropped. Times are CPU seconds of
`fit_transform` on one thread. A bare `--methods` reports the stored results.
"""

import sys

import numpy as np
import pandas as pd

from benchmarks.imputation import fit_and_impute
from benchmarks.metrics import score_imputed_cells
from benchmarks.peers import PEERS
from benchmarks.problems import normalize_dtypes
from benchmarks.rdatasets_tables import TABLE_NAMES, load_tables
from benchmarks.results import (
    SKMBM,
    ResultStore,
    compute_geometric_mean,
    create_parser,
    print_table,
)
from skmbm import GibbsImputer

PEER_NAMES = ["knn", "iterative", "missforest", "extratrees", "miceforest"]
MAX_LABEL_COUNT = 20
SCORES = ["rmse", "error_rate"]


def load_comparable_tables(name):
    """Return the table `name` and its masked copy, with the columns that every method takes."""
    X_true, X_missing = load_tables(name)
    distinct_counts = X_missing.nunique().drop("rownames")
    is_numeric = distinct_counts.index.isin(X_true.select_dtypes("number").columns)
    is_usable = (distinct_counts > 1) & (is_numeric | (distinct_counts <= MAX_LABEL_COUNT))
    X_true = X_true[is_usable.index[is_usable]]
    # A forest returns boolean labels as numbers.
    X_true = X_true.astype(dict.fromkeys(X_true.select_dtypes(exclude="number"), "str"))
    X_missing = normalize_dtypes(X_true).where(X_missing[X_true.columns].notna())
    for column in X_missing.select_dtypes("category"):
        X_missing[column] = X_missing[column].cat.remove_unused_categories()
    return normalize_dtypes(X_true), X_missing


def evaluate_method(method, X_true, X_missing):
    """Return the scores and seconds of `method`; they are NaN if it raises."""
    arguments = X_missing, len(X_missing), 1
    try:
        if method == SKMBM:
            X_imputed, seconds = fit_and_impute(*arguments, imputer=GibbsImputer(random_state=0))
        else:
            X_imputed, seconds = PEERS[method](*arguments)
    except Exception as error:  # miceforest 6.0.5 raises on some tables.
        print(f"{method} failed: {error!r:.150}", file=sys.stderr)
        return dict.fromkeys([*SCORES, "seconds"], np.nan)
    scores = score_imputed_cells(X_true, X_imputed, X_missing.isna() & X_true.notna())
    return scores | {"seconds": seconds}


def summarize_results(results):
    """Return skmbm's result against each peer and against each table's best, by score."""
    by_method = results.pivot(index="table", columns="method")
    summary = {}
    for score in SCORES:
        peer_scores = by_method[score].drop(columns=SKMBM)
        peer_scores["best of each table"] = peer_scores.min(axis=1)
        skmbm_scores = by_method[score][SKMBM]
        differences = peer_scores.sub(skmbm_scores, axis=0)
        summary[score, "tables"] = differences.count()
        summary[score, "won"] = (differences > 0).sum() / differences.count()
        summary[score, "lost"] = (differences < 0).sum() / differences.count()
        # The median, since a table whose rules determine its cells has a ratio near 0.
        summary[score, "median ratio"] = peer_scores.rdiv(skmbm_scores, axis=0).median()
    speedups = by_method.seconds.drop(columns=SKMBM).div(by_method.seconds[SKMBM], axis=0)
    summary["speed-up", "geometric mean"] = compute_geometric_mean(speedups)
    summary["speed-up", "minimum"] = speedups.min()
    return pd.DataFrame(summary)


def main(argv=None):
    parser = create_parser(__doc__, reads_data=False, methods=[SKMBM, *PEER_NAMES])
    parser.add_argument("--tables", nargs="*", default=TABLE_NAMES, metavar="PACKAGE/TABLE")
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "comparison", ["table", "method"])
    for name in args.tables if args.methods else []:
        tables = load_comparable_tables(name)
        if SKMBM in args.methods:
            evaluate_method(SKMBM, *tables)  # Loads the kernels.
        store.save(
            *({"table": name, "method": m} | evaluate_method(m, *tables) for m in args.methods)
        )
        print(name, file=sys.stderr, flush=True)
    print_table("skmbm against each peer", summarize_results(store.read()))


if __name__ == "__main__":
    main()
