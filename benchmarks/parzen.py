"""Speed of the Parzen conditionals, in CPU time on one thread.

    OMP_NUM_THREADS=1 python -m benchmarks.parzen DATA [--parts widths peer growth peak]

widths  fits the bandwidths on 300 rows of `concrete`, and scores the other rows
peer    does likewise with statsmodels, which takes a minute
growth  times an optimizer iteration and an imputed cell against the number of training rows
peak    compares the arithmetic throughput of the kernel weights with the processor's peak
"""

import numpy as np
import pandas as pd

from benchmarks.problems import read_table
from benchmarks.results import ResultStore, create_parser, print_table
from benchmarks.timing import collect_timings, time_call
from skmbm import GibbsImputer, ParzenConditionalDensity
from skmbm._runtime.jit import kernel
from skmbm._runtime.simd import LANE_COUNT, load, store
from skmbm.models.parzen.bandwidth import BandwidthConfig, build_loo_objective, fit_joint_kernels
from skmbm.table.layout import Layout
from tests.masking import mask_cells

N_TRAIN = 300
# Operations for one kernel: on each axis, and in the normalization and the two moments.
AXIS_FLOPS = 4
OTHER_FLOPS = 25


def measure_median_seconds(function, n_repeats=5):
    """Return the median CPU time of `n_repeats` calls, after one that loads the kernels."""
    return float(np.median(collect_timings(function, n_repeats=n_repeats + 1)[1:]))


def load_concrete(data_directory):
    """Return the standardized (X, y) of the training rows and of the test rows."""
    rows = read_table(data_directory, "concrete").sample(frac=1, random_state=0).to_numpy(float)
    rows = (rows - rows[:N_TRAIN].mean(axis=0)) / rows[:N_TRAIN].std(axis=0)
    return [(part[:, :-1], part[:, -1]) for part in (rows[:N_TRAIN], rows[N_TRAIN:])]


def evaluate_skmbm_bandwidths(train, test, trend):
    model = ParzenConditionalDensity(trend=trend)
    seconds = measure_median_seconds(lambda: model.fit(*train))
    return {"method": f"skmbm, trend={trend}", "seconds": seconds, "score": model.score(*test)}


def evaluate_peer_bandwidths(train, test):
    from statsmodels.nonparametric.kernel_density import KDEMultivariateConditional

    X, y = train
    peer, seconds = time_call(KDEMultivariateConditional, y, X, "c", "c" * X.shape[1], bw="cv_ml")
    # Its pdf underflows far from the training rows, so its bandwidths are scored in log space.
    equivalent_model = ParzenConditionalDensity(
        bandwidth=np.abs(np.roll(peer.bw, -1)), trend=None, support="real"
    )
    return {
        "method": "statsmodels",
        "seconds": seconds,
        "score": equivalent_model.fit(X, y).score(*test),
    }


def create_numeric_layout(n_columns):
    return Layout(np.zeros(n_columns, int), np.full(n_columns, 0.01), np.zeros(n_columns, bool))


def time_by_row_count(data_directory, n_rows):
    table = read_table(data_directory, "california").sample(frac=1, random_state=0).to_numpy(float)
    train = table[:n_rows]
    columns = np.arange(table.shape[1])
    rows = (train - train.mean(axis=0)) / train.std(axis=0)
    objective = build_loo_objective(
        rows, columns, create_numeric_layout(len(columns)), columns[-1], BandwidthConfig(), 0
    )
    result = {
        "rows": n_rows,
        "iteration, ms": 1e3 * measure_median_seconds(lambda: objective(-np.ones(len(columns)))),
    }
    X_missing = mask_cells(table[-300:])
    for conditional in "parzen", "auto":
        imputer = GibbsImputer(conditional=conditional, random_state=0).fit(train)
        seconds = measure_median_seconds(
            lambda imputer=imputer: imputer.transform(X_missing), n_repeats=3
        )
        result[f"{conditional} cell, us"] = 1e6 * seconds / np.isnan(X_missing).sum()
    return result


@kernel
def run_multiply_adds(values, n_iterations):
    """Run only independent fused multiply-adds on registers."""
    a = load(values, 0)
    b = load(values, 1)
    c = load(values, 2)
    d = load(values, 3)
    e = load(values, 4)
    f = load(values, 5)
    for _ in range(n_iterations):
        a = a * 0.5 + 1.0
        b = b * 0.5 + 1.0
        c = c * 0.5 + 1.0
        d = d * 0.5 + 1.0
        e = e * 0.5 + 1.0
        f = f * 0.5 + 1.0
    store(values, 0, a + b + c + d + e + f)


def measure_peak_flops(n_iterations=10**7):
    values = np.ones((6, LANE_COUNT), np.float32)
    return (
        2
        * values.size
        * n_iterations
        / measure_median_seconds(lambda: run_multiply_adds(values, n_iterations))
    )


def measure_throughput(n_axes, n_kernels=3000, n_queries=10_000):
    peak_flops = measure_peak_flops()
    rows = np.random.default_rng(0).normal(size=(n_queries, n_axes))
    kernels = fit_joint_kernels(
        rows[:n_kernels], create_numeric_layout(n_axes), BandwidthConfig(np.ones(n_axes)), 0
    )
    seconds_per_weight = measure_median_seconds(lambda: kernels.compute_weights(rows, n_axes)) / (
        n_queries * n_kernels
    )
    achieved_flops = (AXIS_FLOPS * n_axes + OTHER_FLOPS) / seconds_per_weight
    rates = {
        "ns per weight": 1e9 * seconds_per_weight,
        "GFLOP/s": achieved_flops / 1e9,
        "peak": peak_flops / 1e9,
    }
    return {"axes": n_axes, **rates, "fraction of peak": achieved_flops / peak_flops}


def main(argv=None):
    parts = "widths", "peer", "growth", "peak"
    args = create_parser(__doc__, parts=parts).parse_args(argv)
    parts = args.parts
    store = ResultStore(args.results, "parzen", ["method"])
    train, test = load_concrete(args.data_directory)
    if "peer" in parts:
        store.save(evaluate_peer_bandwidths(train, test))
    if "widths" in parts:
        store.save(*(evaluate_skmbm_bandwidths(train, test, trend) for trend in (None, "auto")))
    table = store.read().set_index("method")
    if "statsmodels" in table.index:
        table["times faster"] = table.seconds["statsmodels"] / table.seconds
    print_table("Bandwidths for 300 rows of concrete; score is the mean test log density", table)
    if "growth" in parts:
        rows = [
            time_by_row_count(args.data_directory, n_rows)
            for n_rows in (1000, 3000, 10_000, 20_000)
        ]
        print_table(
            "Time against training rows of california", pd.DataFrame(rows).set_index("rows")
        )
    if "peak" in parts:
        print_table(
            "Weights of 3,000 kernels",
            pd.DataFrame(map(measure_throughput, (4, 8, 32))).set_index("axes"),
        )


if __name__ == "__main__":
    main()
