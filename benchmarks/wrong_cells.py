"""Average precision in finding cells that were swapped between rows, and the rows that hold them.

    OMP_NUM_THREADS=1 python -m benchmarks.wrong_cells DATA [--tables ...] [--rows N]

Every method is fitted to the corrupted table and scores that same table, at its defaults. A swap of
equal values is no error. The peers get standardized numeric columns and one-hot labels.
"""

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import scale

from benchmarks.problems import TABLES, make_problem, read_table
from benchmarks.results import ResultStore, compute_geometric_mean, create_parser, print_table
from benchmarks.timing import time_call
from skmbm import MarkovBlanketModel
from skmbm.diagnostics.cell_scores import score_rows

SWAPPED_FRACTION = 0.02


def corrupt_table(X_true):
    """Return the table with some cells of each column permuted, and the mask of changed cells."""
    rng = np.random.default_rng(0)
    X_corrupted = X_true.copy()
    for j in range(X_true.shape[1]):
        rows = rng.choice(len(X_true), round(SWAPPED_FRACTION * len(X_true)), replace=False)
        X_corrupted.iloc[rows, j] = X_true.iloc[np.roll(rows, 1), j].to_numpy()
    return X_corrupted, (X_corrupted != X_true).to_numpy()


def evaluate_detectors(X_true):
    X, error_mask = corrupt_table(X_true)
    model = MarkovBlanketModel(random_state=0)
    cells, seconds = time_call(lambda: model.fit(X).score_cells(X))
    relative = model.score_cells(X, relative=True)
    numeric = X.select_dtypes("number")
    encoded = pd.get_dummies(X.assign(**{c: scale(numeric[c]) for c in numeric}), dtype=float)
    scores_by_method = {
        "rows": score_rows(cells, relative=False),  # As score_samples does, without more fits.
        "rows, relative": score_rows(relative, relative=True),
        "IsolationForest": IsolationForest(random_state=0).fit(encoded).score_samples(encoded),
        "LocalOutlierFactor": LocalOutlierFactor().fit(encoded).negative_outlier_factor_,
    }
    return {
        "wrong cells": error_mask.mean(),
        "cells": average_precision_score(error_mask.ravel(), -np.nan_to_num(cells).ravel()),
        "cells, relative": average_precision_score(
            error_mask.ravel(), -np.nan_to_num(relative).ravel()
        ),
        "wrong rows": error_mask.any(axis=1).mean(),
        **{
            name: average_precision_score(error_mask.any(axis=1), -row_scores)
            for name, row_scores in scores_by_method.items()
        },
        "seconds": seconds,
    }


def main(argv=None):
    parser = create_parser(__doc__, tables=TABLES)
    parser.add_argument("--rows", type=int, default=2500, help="maximum number of rows per table")
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "wrong_cells", ["table"])
    for name in args.tables:
        X_true = make_problem(read_table(args.data_directory, name), 0, args.rows).X_true
        store.save({"table": name} | evaluate_detectors(X_true), float_format="%.3f")
    table = store.read().set_index("table")
    table.loc["geometric mean"] = compute_geometric_mean(table)
    print_table("Average precision", table)


if __name__ == "__main__":
    main()
