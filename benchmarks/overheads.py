"""Fixed costs: single rows, a second core, start-up and Ctrl-C.

These are wall-clock times, so run them on an idle machine.
"""

import _thread
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from benchmarks.parzen import create_numeric_layout, measure_peak_flops
from benchmarks.results import ResultStore, create_parser
from benchmarks.synthetic import make_nonlinear_table
from benchmarks.timing import collect_timings
from skmbm import GibbsImputer, MarkovBlanketRegressor
from skmbm.models.mixture.em import run_e_step
from skmbm.models.mixture.ensemble import fit_mixture_ensemble, split_rows
from tests.masking import mask_cells

ROOT_DIRECTORY = Path(__file__).parent.parent
COMPILE_TIME_SCRIPT = """
import sys
from numba.core import event
import skmbm
with event.install_timer("numba:compiler_lock", lambda s: print(s, file=sys.stderr)):
    exec(sys.argv[1])
"""


def make_incomplete_table(n_rows, n_columns):
    table = make_nonlinear_table(n_rows, n_columns + 1, seed=3)
    return mask_cells(table[:, 1:], seed=1), table[:, 0]


def measure_wall_seconds(call, n_repeats=1):
    return min(collect_timings(call, n_repeats=n_repeats, clock=time.perf_counter))


def time_single_row():
    X, y = make_incomplete_table(2000, 12)
    X[0, :3] = np.nan
    measurements = {}
    for library, table in {"numpy": X, "pandas": pd.DataFrame(X).rename(columns=str)}.items():
        calls = {
            "forest predict": RandomForestRegressor(max_features=2).fit(table, y).predict,
            "transform": GibbsImputer().fit(table).transform,
            "predict": MarkovBlanketRegressor().fit(table, y).predict,
        }
        for name, call in calls.items():
            times = collect_timings(call, table[:1], n_repeats=100, clock=time.perf_counter)
            measurements[f"{name}, {library}, ms"] = 1000 * np.median(times)
    return measurements


def time_complete_rows():
    table = make_nonlinear_table(10**6, 20)
    imputer = GibbsImputer().fit(table[:300])
    calls = {"copy, ms": table.copy, "transform, ms": partial(imputer.transform, table)}
    return {name: 1000 * measure_wall_seconds(call, 5) for name, call in calls.items()}


def time_threads():
    X = make_incomplete_table(50_000, 20)[0]
    measurements = {}
    GibbsImputer().fit_transform(X[:100])
    for n_jobs in 1, 2:
        imputer = GibbsImputer(n_jobs=n_jobs, random_state=0)
        with threadpool_limits(1):
            measurements[f"n_jobs={n_jobs}, s"] = measure_wall_seconds(
                partial(imputer.fit_transform, X)
            )
    return measurements | {"pickle, MB": len(pickle.dumps(imputer)) / 1e6}


def time_nested_parallelism():
    X, y = make_incomplete_table(3000, 10)
    measurements = {}
    grid = {"ridge__alpha": [0.1, 1]}
    for name, outer_jobs, inner_jobs in [
        ("warm-up", 2, None),
        ("serial", 1, None),
        ("outer", 2, None),
        ("both", 2, 2),
    ]:
        pipeline = make_pipeline(GibbsImputer(n_jobs=inner_jobs), Ridge())
        search = GridSearchCV(pipeline, grid, cv=3, n_jobs=outer_jobs, refit=False)
        measurements[f"{name}, s"] = measure_wall_seconds(partial(search.fit, X, y))
    return measurements


def time_compilation():
    """Return the seconds that Numba spends compiling the README's example, or loading kernels."""
    example = re.search(r"```python\n(.*?)```", (ROOT_DIRECTORY / "README.md").read_text(), re.S)[1]
    with tempfile.TemporaryDirectory() as directory:
        # Kernels load from the package's own directory too, so a copy without them is imported.
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT_DIRECTORY / "skmbm", Path(directory) / "skmbm", ignore=ignore)
        run = partial(
            subprocess.run,
            [sys.executable, "-c", COMPILE_TIME_SCRIPT, example],
            cwd=directory,
            env=os.environ | {"NUMBA_CACHE_DIR": directory},
            capture_output=True,
            check=True,
        )
        return {name: float(run().stderr.split()[-1]) for name in ("first run, s", "later runs, s")}


def time_interrupts():
    """Return the maximum latency from Ctrl-C to the return of a long call, over several delays."""
    X = make_incomplete_table(300_000, 20)[0]
    latencies = []
    imputer = GibbsImputer().fit(X[:3000])
    imputer.sample_imputations(X[:10], 1)
    calls = [
        GibbsImputer().fit,
        imputer.transform,
        imputer.sample_imputations,
        GibbsImputer(n_jobs=2).fit,
    ]
    for call in calls:
        for delay in 0.3, 1.5:
            threading.Timer(delay, _thread.interrupt_main).start()
            start = time.perf_counter()
            try:
                call(X)
            except KeyboardInterrupt:
                latencies.append(time.perf_counter() - start - delay)
    return {"longest wait, s": max(latencies)}


def measure_e_step_throughput():
    """Count the operations that condition each row on each component, excluding the sums."""
    measurements = {}
    peak_flops = measure_peak_flops()
    for n_columns in 8, 20, 50:
        X = make_incomplete_table(3000, n_columns)[0]
        layout = create_numeric_layout(n_columns)
        ensemble = fit_mixture_ensemble(X, layout, 0, component_counts=np.array([64, 64]))
        rows = split_rows(X, layout, ensemble.warp)
        n_missing = np.isnan(X).sum(axis=1)
        n_observed = n_columns - n_missing
        flops = 128 * np.sum(
            n_observed**2
            + 2 * n_observed * n_missing
            + n_missing**3
            + 4 * n_missing**2
            + 4 * n_columns
            + 40
        )
        call = partial(run_e_step, ensemble.mixtures, rows, np.ones(len(X)))
        measurements[f"fraction of peak, {n_columns} columns"] = (
            flops / measure_wall_seconds(call, 3) / peak_flops
        )
    return measurements


PARTS = {
    "one_row": time_single_row,
    "complete_rows": time_complete_rows,
    "cores": time_threads,
    "nesting": time_nested_parallelism,
    "start_up": time_compilation,
    "e_step": measure_e_step_throughput,
    "interrupt": time_interrupts,
}


def main(argv=None):
    args = create_parser(__doc__, reads_data=False, parts=PARTS).parse_args(argv)
    store = ResultStore(args.results, "overheads", ["part", "figure"])
    for part in args.parts:
        rows = PARTS[part]().items()
        store.save(*({"part": part, "figure": name, "value": value} for name, value in rows))
    store.print("Overheads")


if __name__ == "__main__":
    main()
