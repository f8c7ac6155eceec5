"""Structure learning on samples from known networks, beside bnlearn and pgmpy.

python -m benchmarks.network DATA [--tasks ...] [--methods ...]

"incomplete" has 20% of cells missing and "complete" none. "slow" compares structural EM with EM on
every neighbouring graph, "sachs" uses the real measurements, and "numbers" simulated curves. Only
skmbm is run unless --methods names a peer; bnlearn takes about 11 minutes. Times are CPU seconds,
so use one BLAS thread.
"""

import tempfile
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.preprocessing import scale

from benchmarks.network_samples import (
    compute_structural_distance,
    read_network,
    sample_train_and_test,
)
from benchmarks.peers import run_rscript
from benchmarks.results import SKMBM, ResultStore, create_parser
from benchmarks.structure import compute_additive_signal
from benchmarks.timing import time_call
from skmbm import BayesianNetwork
from skmbm.plot import plot_graph
from tests.masking import mask_cells

LARGE_NETWORKS = ("child", "alarm", "insurance")
EM_PER_GRAPH = f"{SKMBM} em-per-graph"
TASKS = {  # The networks, the missing rate, and the methods.
    "incomplete": (LARGE_NETWORKS, 0.2, (SKMBM, "bnlearn")),
    "complete": (LARGE_NETWORKS, 0.0, (SKMBM, "bnlearn", "pgmpy")),
    "slow": (("asia",), 0.2, (SKMBM, EM_PER_GRAPH)),
}
SEEDS = range(3)


def run_skmbm(train, test, seed, **options):
    BayesianNetwork(random_state=seed).fit(train.iloc[:50, :3])  # Loads the kernels.
    model, seconds = time_call(BayesianNetwork(random_state=seed, **options).fit, train)
    return seconds, model.score(test), model.edges_


def run_pgmpy(train, test):
    from pgmpy.causal_discovery import HillClimbSearch

    search = HillClimbSearch(scoring_method="bic-d", return_type="dag", show_progress=False)
    _, seconds = time_call(search.fit, train.astype("category"))
    edges = list(search.causal_graph_.edges)
    return seconds, BayesianNetwork(edges).fit(train).score(test), edges


def run_bnlearn(algorithm, train, test, seed):
    """Return the CPU seconds of R's search, the mean test log likelihood and the edges."""
    with tempfile.TemporaryDirectory() as directory:
        files = [f"{directory}/train.csv", f"{directory}/test.csv"]
        train.to_csv(files[0], index=False)
        test.to_csv(files[1], index=False)
        script = Path(__file__).with_name("network_bnlearn.R")
        output = run_rscript(script, algorithm, *files, str(seed))
    seconds, log_likelihood, edges = output.splitlines()
    return float(seconds), float(log_likelihood), [tuple(e.split(">")) for e in edges.split()]


def run_method(method, train, test, seed):
    if method == "bnlearn":
        return run_bnlearn(
            "structural.em" if train.isna().any(axis=None) else "hc", train, test, seed
        )
    if method == "pgmpy":
        return run_pgmpy(train, test)
    return run_skmbm(
        train, test, seed, **{"algorithm": "em-per-graph"} if method == EM_PER_GRAPH else {}
    )


def evaluate_sampled_networks(data_directory, task, methods, selected_names, seeds):
    names, missing_rate, supported_methods = TASKS[task]
    for name in [name for name in names if name in (selected_names or names)]:
        network = read_network(data_directory, name)
        for seed in seeds:
            train, test, true_log_likelihood = sample_train_and_test(network, seed, missing_rate)
            for method in set(methods) & set(supported_methods):
                seconds, log_likelihood, edges = run_method(method, train, test, seed)
                yield {
                    "task": task,
                    "network": name,
                    "method": method,
                    "seed": seed,
                    "seconds": seconds,
                    "shd": compute_structural_distance(edges, network.edges),
                    "loss": true_log_likelihood - log_likelihood,
                }


def evaluate_sachs(data_directory):
    """Compare the graphs of the logarithms and of their tertiles with the consensus network."""
    logs = np.log(pd.read_csv(data_directory / "sachs.csv.gz"))
    true_edges = set(
        pd.read_csv(data_directory / "sachs_edges.csv").itertuples(index=False, name=None)
    )
    tables = {"logarithms": logs, "tertiles": logs.apply(pd.qcut, q=3, labels=False)}
    for form, table in tables.items():
        for seed in SEEDS:
            model, seconds = time_call(BayesianNetwork(random_state=seed).fit, table)
            yield {
                "form": form,
                "seed": seed,
                "seconds": seconds,
                "edges": len(model.edges_),
                "true_links": sum(
                    (a, b) in true_edges or (b, a) in true_edges for a, b in model.edges_
                ),
                "true_directions": len(true_edges & set(model.edges_)),
            }


def evaluate_numeric_networks():
    """Learn graphs of sums of curves, whose true links are known, from 500 rows."""
    BayesianNetwork().fit(np.random.default_rng(0).normal(size=(50, 3)))  # Loads the kernels.
    for (n_nodes, missing_rate), seed in product([(10, 0), (10, 0.2), (100, 0)], SEEDS):
        rng = np.random.default_rng(seed)
        columns = [rng.normal(size=500)]
        true_edges = set()
        for child in range(1, n_nodes):
            parents = rng.permutation(child)[: 1 + (rng.random() < 0.4)].tolist()
            signal = scale(compute_additive_signal(rng, [columns[parent] for parent in parents]))
            columns.append(scale(signal + 0.5 * rng.normal(size=500)))
            true_edges |= {frozenset((parent, child)) for parent in parents}
        table = pd.DataFrame(np.column_stack(columns)).sample(frac=1, axis=1, random_state=seed)
        table = mask_cells(table, missing_rate, rng)
        model, seconds = time_call(BayesianNetwork(random_state=seed).fit, table)
        learned_links = set(map(frozenset, model.edges_))
        counts = {
            "links": len(true_edges),
            "missed": len(true_edges - learned_links),
            "extra": len(learned_links - true_edges),
        }
        yield {"nodes": n_nodes, "missing": missing_rate, "seed": seed, "seconds": seconds} | counts


def plot_alarm_graph(data_directory, path):
    train, _, _ = sample_train_and_test(read_network(data_directory, "alarm"), 0)
    model = BayesianNetwork(random_state=0).fit(train)
    ax = plot_graph(model, highlight=model.blankets_["HR"])
    ax.figure.savefig(path, dpi=80)


def main(argv=None):
    methods = [SKMBM, EM_PER_GRAPH, "bnlearn", "pgmpy"]
    tasks = [*TASKS, "sachs", "numbers"]
    parser = create_parser(__doc__, writes_figures=True, tasks=tasks, methods=methods)
    parser.set_defaults(methods=[SKMBM, EM_PER_GRAPH])
    parser.add_argument("--networks", nargs="*", help="default: all networks of each task")
    parser.add_argument("--seeds", nargs="*", type=int, default=SEEDS)
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore", FutureWarning)
    store = ResultStore(args.results, "network", ["task", "network", "method", "seed"])
    sachs_store = ResultStore(args.results, "network_sachs", ["form", "seed"])
    numeric_store = ResultStore(args.results, "network_numbers", ["nodes", "missing", "seed"])
    for task in args.tasks:
        if task == "numbers":
            numeric_store.save(*evaluate_numeric_networks())
            continue
        if task == "sachs":
            sachs_store.save(*evaluate_sachs(args.data_directory))
            continue
        for row in evaluate_sampled_networks(
            args.data_directory, task, args.methods, args.networks, args.seeds
        ):
            store.save(row)
        if task == "incomplete" and SKMBM in args.methods:
            plot_alarm_graph(args.data_directory, args.figures / "network_alarm.png")
    by_method = store.read().groupby(["task", "network", "method"])
    summary = by_method.agg({"seconds": "mean", "shd": ["mean", "max"], "loss": ["mean", "max"]})
    print(
        summary.round(3), sachs_store.read().groupby("form").mean().drop(columns="seed"), sep="\n\n"
    )
    print(numeric_store.read().groupby(["nodes", "missing"]).mean().drop(columns="seed"))


if __name__ == "__main__":
    main()
