"""Accuracy and speed of the default GibbsImputer against seven peers, on 14 real tables.

A ratio is skmbm's score over the best peer's for that table and score, so lower is better. `rmse`
and `error_rate` score the point imputations; skmbm's `energy` is the mean over five draws. Results
are stored by method: `--methods skmbm` reruns only skmbm, and a bare `--methods` only reports.

`--speed` times skmbm, miceforest and missforest (or `--methods`) on the default scenario, and plots
error against time. One thread is timed in CPU time.
"""

import sys
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.metrics import score_intervals
from benchmarks.peers import PEERS, add_timing
from benchmarks.problems import SCENARIOS, TABLES, read_table, score_imputation
from benchmarks.results import (
    SKMBM,
    ResultStore,
    compare_with_best_peer,
    compute_geometric_mean,
    create_parser,
    print_table,
)
from skmbm import GibbsImputer

SCORES = ["rmse", "error_rate", "energy"]
SCENARIO_PEERS = ["iterative", "missforest", "extratrees"]
SPEED_PEERS = ["miceforest", "missforest"]


@add_timing
def fit_and_impute(X_missing, n_train, n_threads, imputer):
    imputer.set_output(transform="pandas")
    if n_train < len(X_missing):
        return imputer.fit(X_missing[:n_train]).transform(X_missing)
    return imputer.fit_transform(X_missing)


def evaluate_intervals(imputer, problem, n_rows=200):
    """Score the 90% intervals of the missing numbers in the last `n_rows` rows."""
    X_missing = problem.X_missing.tail(n_rows)
    X_true = problem.X_true.select_dtypes("number").tail(n_rows)
    return score_intervals(X_true, imputer.transform_interval(X_missing), X_missing.isna())


def evaluate_draws(imputer, problem, n_imputations=5):
    """Return the mean energy distance of `n_imputations` draws."""
    draws = imputer.sample_imputations(problem.X_missing, n_imputations, random_state=0)
    return {"energy": np.mean([score_imputation(problem, draw)["energy"] for draw in draws])}


def evaluate_method(method, problem, n_threads):
    """Return the scores and seconds of `method`; they are NaN for a peer that raises."""
    arguments = problem.X_missing, problem.n_train, n_threads
    if method == SKMBM:
        imputer = GibbsImputer(n_jobs=n_threads, random_state=0)
        X_imputed, seconds = fit_and_impute(*arguments, imputer=imputer)
        scores = score_imputation(problem, X_imputed) | evaluate_draws(imputer, problem)
        return scores | evaluate_intervals(imputer, problem), seconds
    try:
        X_imputed, seconds = PEERS[method](*arguments)
        return score_imputation(problem, X_imputed), seconds
    except Exception as error:  # miceforest 6.0.5 raises on rare labels, as in `adult`.
        print(f"{method} failed: {error!r:.150}", file=sys.stderr)
        return dict.fromkeys(SCORES, np.nan), np.nan


def report_accuracy(results):
    means = {}
    for scenario, rows in results.groupby("scenario"):
        comparisons = {score: compare_with_best_peer(rows, score) for score in SCORES}
        ratios = pd.DataFrame({score: table.ratio for score, table in comparisons.items()})
        means[scenario] = compute_geometric_mean(ratios)
        better_peers = pd.DataFrame(
            {score: table.peer.where(table.ratio > 1) for score, table in comparisons.items()}
        )
        ratios = ratios.join(rows[rows.method == SKMBM].set_index("table").filter(["coverage"]))
        ratios["better peer"] = [
            ", ".join(f"{score}: {peer}" for score, peer in row.dropna().items())
            for _, row in better_peers.iterrows()
        ]
        peer_names = ", ".join(sorted(set(rows.method) - {SKMBM}))
        print_table(f"{scenario}: ratios to the best of {peer_names}", ratios)
    print_table("Geometric means", pd.DataFrame(means).T)


def report_speed(timings):
    seconds = timings.pivot(index="table", columns="method", values="seconds")
    print_table("Seconds", seconds)
    if SKMBM in seconds:
        ratios = seconds.drop(columns=SKMBM).div(seconds[SKMBM], axis=0)
        summary = {"geometric mean": compute_geometric_mean(ratios), "minimum": ratios.min()}
        print_table("Peer time over skmbm time", pd.concat([ratios, pd.DataFrame(summary).T]))


def plot_error_against_time(timings, path):
    import matplotlib.pyplot as plt

    by_method = timings.pivot(index="table", columns="method")
    rmse = by_method.rmse.dropna()  # Tables with numeric columns on which no method failed.
    best_peer_rmse = rmse.drop(columns=SKMBM, errors="ignore").min(axis=1)
    errors = compute_geometric_mean(rmse.div(best_peer_rmse, axis=0))
    seconds = compute_geometric_mean(by_method.seconds.loc[rmse.index])
    figure, ax = plt.subplots(figsize=(6.4, 4), layout="constrained")
    # The two forests nearly coincide, so the faster one is labeled on its left.
    faster_forest = seconds.filter(["extratrees", "missforest"]).nsmallest(1).index
    ax.axhline(1, color="0.8", linewidth=1, zorder=0)
    for method in errors.index:
        color = "C3" if method == SKMBM else "0.3"
        point = (seconds[method], errors[method])
        ax.scatter(*point, color=color)
        is_left = method in faster_forest
        ax.annotate(
            f"{method} (one draw)" if method.startswith("mice") else method,
            point,
            (-6 if is_left else 6, 0),
            textcoords="offset points",
            ha="right" if is_left else "left",
            va="center",
            color=color,
        )
    ax.set(
        xscale="log",
        xlabel=f"seconds to fit and impute (threads: {timings.threads.iloc[0]})",
        ylabel="RMSE over the best peer's on each table",
        title=f"Geometric means over {len(rmse)} real tables, 20% of cells missing",
    )
    ax.set_xlim(seconds.min() / 2, seconds.max() * 5)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)
    plt.close(figure)


def main(argv=None):
    parser = create_parser(
        __doc__, writes_figures=True, scenarios=SCENARIOS, methods=[SKMBM, *PEERS], tables=TABLES
    )
    parser.set_defaults(methods=None)  # The default depends on the scenario.
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args(argv)
    accuracy_store = ResultStore(args.results, "imputation", ["scenario", "table", "method"])
    speed_store = ResultStore(args.results, "imputation_speed", ["threads", "table", "method"])
    scenarios = ["default"] if args.speed else args.scenarios

    for scenario, table in product(scenarios, args.tables):
        problem = SCENARIOS[scenario](read_table(args.data_directory, table))
        peers = SPEED_PEERS if args.speed else PEERS if scenario == "default" else SCENARIO_PEERS
        for method in [SKMBM, *peers] if args.methods is None else args.methods:
            if args.speed and method == SKMBM:
                evaluate_method(method, problem, args.threads)  # Loads the kernels.
            scores, seconds = evaluate_method(method, problem, args.threads)
            key = {"table": table, "method": method}
            accuracy_store.save({"scenario": scenario} | key | scores)
            if args.speed:
                timing = {"rmse": scores["rmse"], "seconds": seconds}
                speed_store.save({"threads": args.threads} | key | timing)
            print(f"{scenario} {table} {method}: {seconds:.2f} s", file=sys.stderr, flush=True)

    if args.speed:
        timings = speed_store.read().query("threads == @args.threads")
        report_speed(timings)
        plot_error_against_time(timings, args.figures / "error_against_time.png")
    else:
        report_accuracy(accuracy_store.read().query("scenario in @scenarios"))


if __name__ == "__main__":
    main()
