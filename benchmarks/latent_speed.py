"""Maximum likelihood fits beside StepMix and poLCA, in CPU time on one thread.

    OMP_NUM_THREADS=1 python -m benchmarks.latent_speed [--tables ...] [--rows ...] [--methods ...]

All take the same number of random starts. The peers stop at skmbm's relative tolerance, which is
looser than their defaults, and poLCA skips its standard errors. It needs R with poLCA, and RSCRIPT
set if Rscript is not on the path.
"""

import itertools

import numpy as np
import pandas as pd

from benchmarks.peers import run_rscript
from benchmarks.results import SKMBM, ResultStore, create_parser, print_table
from benchmarks.timing import time_call
from skmbm import LatentClassModel
from tests.masking import mask_cells

N_CLASSES = 4
N_STARTS = 5
TOLERANCE = 1e-9
# Columns, labels per column (0 for numeric columns), missing rate.
TABLES = {"binary": (20, 2, 0.0), "incomplete": (12, 4, 0.1), "normal": (6, 0, 0.1)}
ROWS = ["1000", "100000"]


def simulate_table(n_rows, n_columns, n_labels, missing_rate):
    rng = np.random.default_rng(0)
    if not n_labels:
        means = 1.5 * rng.normal(size=(N_CLASSES, n_columns))
        values = rng.normal(means[rng.integers(N_CLASSES, size=n_rows)])
        return mask_cells(values, missing_rate, rng)
    profiles = rng.dirichlet(np.ones(n_labels), (N_CLASSES, n_columns))
    classes = rng.choice(N_CLASSES, n_rows, p=rng.dirichlet(np.ones(N_CLASSES)))
    codes = (rng.random((n_rows, n_columns, 1)) > profiles.cumsum(axis=2)[classes]).sum(axis=2)
    return mask_cells(codes, missing_rate, rng)


def time_fit(model, X):
    """Return the CPU seconds of the fit and the log likelihood of `X`."""
    _, seconds = time_call(model.fit, X)
    return seconds, model.score(X) * len(X)


def fit_skmbm(X, seed):
    return time_fit(LatentClassModel(N_CLASSES, prior=None, n_init=N_STARTS, random_state=seed), X)


def fit_stepmix(X, seed):
    from stepmix.stepmix import StepMix

    measurement = (
        "continuous" if np.nanmin(X) < 0 else "binary" if np.nanmax(X) == 1 else "categorical"
    )
    measurement += "_nan" * bool(np.isnan(X).any())
    options = {"n_init": N_STARTS, "rel_tol": TOLERANCE, "progress_bar": 0, "random_state": seed}
    return time_fit(StepMix(N_CLASSES, measurement=measurement, **options), X)


def fit_polca(X, seed):
    """Timed inside R, so that starting R and reading the table are not counted."""
    script = f"""
        suppressMessages(library(poLCA)); set.seed({seed})
        d <- read.csv(file('stdin'))
        f <- as.formula(paste0('cbind(', paste(names(d), collapse=','), ') ~ 1'))
        seconds <- sum(system.time(fit <- poLCA(
            f, d, {N_CLASSES}, nrep={N_STARTS}, tol={TOLERANCE * -fit_skmbm(X, seed)[1]},
            na.rm=FALSE, calc.se=FALSE, verbose=FALSE))[1:2])
        cat(seconds, format(fit$llik, digits=15))"""
    table = pd.DataFrame(X + 1).to_csv(index=False, float_format="%d")
    return tuple(map(float, run_rscript("-e", script, stdin=table).split()))


METHODS = {SKMBM: fit_skmbm, "StepMix": fit_stepmix, "poLCA": fit_polca}


def main(argv=None):
    parser = create_parser(__doc__, reads_data=False, tables=TABLES, rows=ROWS, methods=METHODS)
    args = parser.parse_args(argv)
    keys = ["table", "rows", "method"]
    store = ResultStore(args.results, "latent_speed", keys)
    fit_skmbm(simulate_table(100, 5, 2, 0.1), 0)  # Loads the kernels.
    for table, n_rows, method in itertools.product(
        args.tables,
        map(int, args.rows),
        args.methods,
    ):
        if (table, method) == ("normal", "poLCA"):  # poLCA accepts only categorical columns.
            continue
        X = simulate_table(n_rows, *TABLES[table])
        runs = [METHODS[method](X, seed) for seed in range(3 if n_rows <= 1000 else 1)]
        seconds, log_likelihood = np.median(runs, axis=0)
        row = dict(zip(keys, (table, n_rows, method), strict=True))
        row |= {"seconds": seconds, "log_likelihood": log_likelihood}
        store.save(row, float_format="%.4f")
    results = store.read().set_index(keys).unstack()
    seconds = results["seconds"]
    speedup = seconds.drop(columns=SKMBM).min(axis=1) / seconds[SKMBM]
    print_table("Seconds", seconds.assign(speedup=speedup))
    print_table("Log likelihood", results["log_likelihood"])


if __name__ == "__main__":
    main()
