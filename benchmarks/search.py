"""Searches over `bandwidth_scale`: what `score` selects, and the time that `memory` saves.

    OMP_NUM_THREADS=1 python -m benchmarks.search DATA [--parts selection memory] [--tables ...]

selection  error of the fills at the scale with the best held-out score, over the grid's lowest
memory     CPU time of a search over nine scales on `concrete` with a new cache, over that without
"""

import tempfile

import numpy as np
from sklearn.model_selection import GridSearchCV

from benchmarks.metrics import score_imputed_cells
from benchmarks.problems import TABLES, make_problem, read_table
from benchmarks.results import ResultStore, create_parser
from benchmarks.timing import time_call
from skmbm import GibbsImputer, MarkovBlanketRegressor

SELECTION_ROW_COUNT = 1500
SELECTION_SCALES = [0.03, 0.1, 0.3, 1, 3, 10]
MEMORY_SCALES = [0.03, 0.1, 0.2, 0.3, 0.5, 1, 2, 3, 10]


def measure_selection_loss(table):
    """Hold out a third of the rows. A table without numbers is judged by its label error rate."""
    X_true, X_missing, n_train = make_problem(
        table, max_rows=SELECTION_ROW_COUNT, train_fraction=2 / 3
    )
    train = X_missing[:n_train]
    test = X_missing[n_train:]
    metric = "rmse" if X_true.select_dtypes("number").size else "error_rate"
    scores = []
    errors = []
    with tempfile.TemporaryDirectory() as cache_directory:
        imputer = GibbsImputer(memory=cache_directory, random_state=0)
        imputer.set_output(transform="pandas")
        for scale in SELECTION_SCALES:
            scores.append(imputer.set_params(bandwidth_scale=scale).fit(train).score(test))
            fills = imputer.transform(test)
            errors.append(score_imputed_cells(X_true[n_train:], fills, test.isna())[metric])
    best_index = np.argmax(scores)
    return {"scale": SELECTION_SCALES[best_index], "error_ratio": errors[best_index] / min(errors)}


def measure_cache_savings(model, X, y, n_train):
    """Return the ratios of the search's time and of its fits' time, with a cache and without."""
    model.fit(X[:100], y if y is None else y[:100]).score(X, y)  # Loads the kernels.
    split = np.split(np.arange(len(X)), [n_train])
    search = GridSearchCV(model, {"bandwidth_scale": MEMORY_SCALES}, cv=[split], refit=False)
    seconds = []
    with tempfile.TemporaryDirectory() as cache_directory:
        for memory in cache_directory, None:
            _, search_seconds = time_call(search.set_params(estimator__memory=memory).fit, X, y)
            seconds.append([search_seconds, search.cv_results_["mean_fit_time"].sum()])
    return dict(zip(("search_ratio", "fit_ratio"), np.divide(*seconds), strict=True))


def main(argv=None):
    args = create_parser(__doc__, parts=["selection", "memory"], tables=TABLES).parse_args(argv)
    if "selection" in args.parts:
        store = ResultStore(args.results, "search_selection", ["table"])
        for name in args.tables:
            table = read_table(args.data_directory, name)
            store.save({"table": name} | measure_selection_loss(table))
        store.print("Selected scale, and its error over the lowest")
    if "memory" in args.parts:
        store = ResultStore(args.results, "search_memory", ["estimator"])
        table = read_table(args.data_directory, "concrete")
        X_true, X_missing, n_train = make_problem(table, max_rows=len(table), train_fraction=0.8)
        rows = X_true.to_numpy()
        for model, X, y in [
            (GibbsImputer(random_state=0), X_missing.to_numpy(), None),
            (MarkovBlanketRegressor(random_state=0), rows[:, :-1], rows[:, -1]),
        ]:
            ratios = measure_cache_savings(model, X, y, n_train)
            store.save({"estimator": type(model).__name__} | ratios)
        store.print("Time with a cache over time without")


if __name__ == "__main__":
    main()
