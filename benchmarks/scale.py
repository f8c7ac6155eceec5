"""`fit_transform` on tall and wide tables with 20% of cells missing, beside a peer for each.

Each measurement runs in a new process, and `megabytes` is that process's peak, including the
interpreter and the input. One thread is timed in CPU time. `rmse` is in standard deviations, on at
most 100,000 rows. miceforest returns its point predictions. On the wide tables IterativeImputer
stops after two of its ten iterations, so its time there is a lower bound.
"""

import resource
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import pandas as pd
from sklearn.impute import IterativeImputer

from benchmarks.imputation import fit_and_impute
from benchmarks.metrics import score_imputed_cells
from benchmarks.peers import PEERS
from benchmarks.problems import normalize_dtypes, read_table
from benchmarks.results import SKMBM, ResultStore, create_parser
from benchmarks.synthetic import make_low_rank_table, make_nonlinear_table
from skmbm import GibbsImputer
from tests.masking import mask_cells

MAX_SCORED_ROWS = 100_000


def simulate_table(make_table, n_rows, n_columns, data_directory):
    return pd.DataFrame(make_table(n_rows, n_columns), copy=False)


def load_complete_rows(name, max_rows, data_directory):
    table = read_table(data_directory, name).dropna().sample(frac=1, random_state=0)
    return normalize_dtypes(table.iloc[:max_rows].reset_index(drop=True))


def load_ames(data_directory):
    return normalize_dtypes(pd.read_csv(data_directory / "ames.csv.gz"))


# The loader of each table, and its peer.
TABLES = {
    "nonlinear_10000x20": (partial(simulate_table, make_nonlinear_table, 10**4, 20), None),
    "nonlinear_100000x20": (partial(simulate_table, make_nonlinear_table, 10**5, 20), "miceforest"),
    "nonlinear_1000000x20": (partial(simulate_table, make_nonlinear_table, 10**6, 20), "iterative"),
    "letter_2500": (partial(load_complete_rows, "letter", 2500), None),
    "letter_all": (partial(load_complete_rows, "letter", None), "missforest"),
    "california_2500": (partial(load_complete_rows, "california", 2500), None),
    "california_all": (partial(load_complete_rows, "california", None), "missforest"),
    "low_rank_2000x500": (partial(simulate_table, make_low_rank_table, 2000, 500), "iterative_2"),
    "low_rank_100x1000": (partial(simulate_table, make_low_rank_table, 100, 1000), "iterative_2"),
    "ames": (load_ames, "missforest"),
}


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run_method(method, X_missing, n_threads):
    """Return the imputed table and the duration in seconds."""
    arguments = X_missing, len(X_missing), n_threads
    if method == SKMBM:
        GibbsImputer().fit_transform(X_missing.iloc[:30, :3])  # Loads the kernels.
        return fit_and_impute(*arguments, imputer=GibbsImputer(n_jobs=n_threads, random_state=0))
    if method.startswith("iterative"):
        imputer = IterativeImputer(max_iter=2 if method == "iterative_2" else 10)
        return fit_and_impute(*arguments, imputer=imputer)
    options = {"mean_match_candidates": 0} if method == "miceforest" else {}
    return PEERS[method](*arguments, **options)


def evaluate_method(method, table_name, n_threads, data_directory):
    table = TABLES[table_name][0](data_directory).rename(columns=str)
    X_true = table.head(MAX_SCORED_ROWS).copy()
    table = mask_cells(table, seed=1)  # Rebinding frees the unmasked table.
    with warnings.catch_warnings(action="ignore"):
        X_imputed, seconds = run_method(method, table, n_threads)
    costs = {"seconds": seconds, "megabytes": get_peak_megabytes()}
    scored_mask = table.head(len(X_true)).isna() & X_true.notna()
    return costs | score_imputed_cells(X_true, X_imputed.head(len(X_true)), scored_mask)


def main(argv=None):
    parser = create_parser(__doc__, tables=TABLES, methods=[SKMBM, "peer"])
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "scale", ["table", "method", "threads"])
    for table, selection in product(args.tables, args.methods):
        if method := SKMBM if selection == SKMBM else TABLES[table][1]:
            with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
                arguments = method, table, args.threads, args.data_directory
                row = executor.submit(evaluate_method, *arguments).result()
            store.save({"table": table, "method": method, "threads": args.threads} | row)
            print(table, method, row, file=sys.stderr, flush=True)
    store.print("Tall and wide tables")


if __name__ == "__main__":
    main()
