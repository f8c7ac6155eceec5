"""Coverage of weighted means and slopes under informative sampling from real populations.

Rows are drawn with a probability that rises fourfold with a design variable, which correlates with
the outcome and is not in the sample. It also drives nonresponse in the outcome and one input.
The method `weighted` passes the inverse probabilities to `fit`, and `unweighted` does not; both
analyses are weighted, with sandwich variances. `benchmarks.coverage` defines the scores.
"""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import rankdata, zscore

from benchmarks.coverage import Study, simulate_coverage, to_records
from benchmarks.results import ResultStore, create_parser
from benchmarks.timing import time_call
from skmbm import GibbsImputer

N_ROWS = 500
N_IMPUTATIONS = 5
# The file, and its outcome, incomplete input and complete input.
POPULATIONS = {
    "abalone": ("abalone.csv", ["rings", "shell_weight", "length"]),
    "power_plant": (
        "power_plant.csv.gz",
        ["power_output", "ambient_temperature", "relative_humidity"],
    ),
}


def simulate_sample(population, replicate):
    """Return sampled rows whose last column is the weight, and their masked copy."""
    noise = np.random.default_rng(0).normal(size=len(population))
    ranks = rankdata(zscore(population[:, 0]) + noise) / len(population)
    probabilities = 4**ranks / (4**ranks).sum()
    rng = np.random.default_rng([1, replicate])
    rows = rng.choice(len(population), N_ROWS, p=probabilities)
    X_true = np.c_[population[rows], 1 / probabilities[rows]]
    X_missing = X_true.copy()
    X_missing[:, :2][rng.random((N_ROWS, 2)) < expit(-2.5 * ranks[rows, None] + 0.3)] = np.nan
    return X_true, X_missing


def fit_weighted_regression(design, y, weights):
    """Return the coefficients and their sandwich variances."""
    projection = np.linalg.solve((design.T * weights) @ design, design.T * weights)
    coefficients = projection @ y
    return np.array([coefficients, projection**2 @ (y - design @ coefficients) ** 2])


def analyze_sample(table):
    y, x, z, weights = table.T
    ones = np.ones((len(y), 1))
    means = [fit_weighted_regression(ones, column, weights) for column in (y, x)]
    return np.hstack([*means, fit_weighted_regression(np.c_[ones, x, z], y, weights)[:, 1:]])


def impute_samples(method, study, samples):
    def impute(X_missing, seed):
        X, weights = X_missing[:, :-1], X_missing[:, -1]
        imputer = GibbsImputer(random_state=seed, **study.imputer_params)
        imputer.fit(X, sample_weight=weights if method == "weighted" else None)
        return [np.c_[t, weights] for t in imputer.sample_imputations(X, study.n_imputations)]

    return (time_call(impute, X_missing, seed) for seed, (_, X_missing) in enumerate(samples))


def main(argv=None):
    parser = create_parser(__doc__, populations=POPULATIONS, methods=["weighted", "unweighted"])
    parser.add_argument("--repeats", type=int, default=500)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "surveys", ["population", "method", "estimand"])
    for name, method in product(args.populations, args.methods):
        file, columns = POPULATIONS[name]
        population = pd.read_csv(args.data_directory / file)[columns].to_numpy(float)
        true_values = pd.Series(
            analyze_sample(np.c_[population, np.ones(len(population))])[0],
            ["outcome mean", "input mean", "incomplete slope", "complete slope"],
        )
        simulate = partial(simulate_sample, population)
        study = Study(simulate, analyze_sample, true_values, N_IMPUTATIONS, N_ROWS)
        summary = simulate_coverage(study, args.repeats, partial(impute_samples, method))
        scores = ["coverage", "complete_coverage", "bias", "seconds"]
        store.save(*to_records(summary, scores, population=name, method=method))
    store.print("Pooled 95% intervals")


if __name__ == "__main__":
    main()
