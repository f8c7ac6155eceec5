"""Figure 2 of Hofmann (2000): the error in Boston's house price as inputs are removed.

python -m benchmarks.figure2 DATA [--splits ...]

All three models are the paper's: Parzen kernels with no trend, and every column numeric. The
Markov blanket model draws 2,000 samples for each row. The Bayesian network gets as many chains as
fit in the same CPU time. With every input present the blanket model needs no samples, so there the
network gets the time that one missing input took. Use one BLAS thread.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split

from benchmarks.results import ResultStore, create_parser
from benchmarks.timing import time_call
from skmbm import BayesianNetwork, MarkovBlanketRegressor, ParzenDensity

TARGET = "MEDV"
REMOVED_INPUTS = ["DIS", "TAX", "CRIM", "RAD", "PTRATIO"]
SPLITS = [str(split) for split in range(10)]
N_CHAINS = 100
N_SWEEPS = 20
NETWORK_SWEEPS = {"slice": 4, "rejection": 2}
LINE_STYLES = {
    "Markov blanket model": "o-",
    "joint Parzen model": "s-.",
    "Bayesian network, slice sampler": "^--",
    "Bayesian network, rejection sampler": "v:",
}


def predict_within_budget(network, rows, budget, n_chains):
    """Predict with as many chains as take about `budget` seconds, starting from `n_chains`."""
    for _ in range(3):
        X_imputed, seconds = time_call(network.set_params(n_chains=n_chains).transform, rows)
        n_chains = max(1, round(n_chains * budget / seconds))
        if abs(seconds / budget - 1) < 0.2 or n_chains == network.n_chains:
            break
    return X_imputed[:, rows.columns.get_loc(TARGET)], seconds


def run_split(table, split, chain_counts):
    train, test = train_test_split(table, test_size=1 / 3, random_state=split)
    blanket = MarkovBlanketRegressor(
        conditional="parzen", n_chains=N_CHAINS, n_sweeps=N_SWEEPS, random_state=split
    ).fit(train.drop(columns=TARGET), train[TARGET])
    joint = ParzenDensity(support="real", random_state=split).fit(train)
    network = BayesianNetwork(trend=None, support="real", max_categories=0, random_state=split)
    network.fit(train)
    blanket.predict(test[:1].drop(columns=TARGET).assign(DIS=np.nan))  # Loads the kernels.
    for n_missing in reversed(range(len(REMOVED_INPUTS) + 1)):
        rows = test.assign(**dict.fromkeys([TARGET, *REMOVED_INPUTS[:n_missing]], np.nan))
        y_pred, seconds = time_call(blanket.predict, rows.drop(columns=TARGET))
        outcomes = [(y_pred, seconds, N_CHAINS * N_SWEEPS * (n_missing > 0))]
        if n_missing:
            budget = seconds
        outcomes.append((*time_call(lambda rows: joint.query(rows, TARGET).mean(), rows), 0))
        for sampler, n_sweeps in NETWORK_SWEEPS.items():
            network.set_params(sampler=sampler, n_sweeps=n_sweeps)
            outcome = predict_within_budget(
                network, rows, budget, chain_counts.get((sampler, n_missing), 1)
            )
            chain_counts[sampler, n_missing] = network.n_chains
            outcomes.append((*outcome, network.n_chains * n_sweeps))
        for model, (y_pred, seconds, samples) in zip(LINE_STYLES, outcomes, strict=True):
            error = np.mean((y_pred - test[TARGET]) ** 2) / test[TARGET].var(ddof=0)
            row = {"model": model, "missing": n_missing, "split": split}
            yield row | {"error": error, "seconds": seconds, "samples": samples}


def plot_errors(results, path):
    _, ax = plt.subplots(figsize=(6.4, 4.2), layout="constrained")
    for shift, (model, style) in enumerate(LINE_STYLES.items()):
        errors = results[results["model"] == model].groupby("missing")["error"]
        x = errors.mean().index + 0.04 * (shift - 1.5)
        ax.errorbar(x, errors.mean(), errors.sem(), fmt=style, capsize=2, label=model)
    ax.set(xlabel="missing inputs", ylabel="test mean squared error / variance", ylim=(0, None))
    ax.set_title(f"Boston house prices: mean and standard error of {errors.size().min()} splits")
    ax.legend(loc="lower right")
    ax.figure.savefig(path, dpi=110)


def main(argv=None):
    args = create_parser(__doc__, writes_figures=True, splits=SPLITS).parse_args(argv)
    warnings.simplefilter("ignore", ConvergenceWarning)  # The rejection sampler mixes poorly.
    table = pd.read_csv(args.data_directory / "boston.csv").astype(float)
    chain_counts = {}
    store = ResultStore(args.results, "figure2", ["model", "missing", "split"])
    for split in args.splits:
        store.save(*run_split(table, int(split), chain_counts))
    for column in "error", "seconds", "samples":
        print(column, store.read().pivot_table(column, "model", "missing").round(3), sep="\n")
    plot_errors(store.read(), args.figures / "figure2.png")


if __name__ == "__main__":
    main()
