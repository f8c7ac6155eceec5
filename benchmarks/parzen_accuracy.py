"""Accuracy of the Parzen conditionals.

    python -m benchmarks.parzen_accuracy DATA [--parts density totals] [--columns ...]

density  held-out log density against statsmodels' bandwidths, over three splits of each table
totals   the sum of the predictions of a skewed column over its true sum, as in `benchmarks.totals`
"""

import numpy as np
from scipy.optimize import fmin

from benchmarks.problems import TABLES, read_table
from benchmarks.results import ResultStore, create_parser
from benchmarks.totals import COLUMNS, N_FOLDS, load_table
from skmbm import GibbsImputer, ParzenConditionalDensity

DENSITY_TABLES = ["concrete", "boston", "california"]
N_TRAIN = 300
MAX_ROW_COUNT = 1030
N_SPLITS = 3


def fit_peer_bandwidths(rows):
    """Return the bandwidths of statsmodels' ``bw="cv_ml"``, for y in the last column of `rows`.

    It has the objective, the optimizer and the start of `KDEMultivariateConditional`, which takes
    a minute per fit, but the objective is vectorized.
    """
    n_rows, n_columns = rows.shape
    first, second = np.triu_indices(n_rows, 1)
    squares = (rows[first] - rows[second]) ** 2

    def sum_by_row(values):
        return np.bincount(first, values, n_rows) + np.bincount(second, values, n_rows)

    def compute_loss(bandwidths):
        costs = 0.5 / bandwidths**2
        input_weights = np.exp(-squares[:, :-1] @ costs[:-1])
        weights = input_weights * np.exp(-squares[:, -1] * costs[-1])
        with np.errstate(all="ignore"):
            return -np.log(sum_by_row(weights) / sum_by_row(input_weights) / bandwidths[-1]).sum()

    start = 1.06 * rows.std(axis=0) * n_rows ** (-1 / (4 + n_columns))
    return np.abs(fmin(compute_loss, start, maxiter=1000, maxfun=1000, disp=0, xtol=1e-3))


def compare_log_densities(table, target):
    """Return the mean log density of the standardized `target` in held-out rows, by method."""
    table = table[[*table.columns.drop(target), target]].dropna()
    scores = []
    for seed in range(N_SPLITS):
        rows = table.sample(frac=1, random_state=seed).to_numpy(float)[:MAX_ROW_COUNT]
        rows = (rows - rows[:N_TRAIN].mean(axis=0)) / rows[:N_TRAIN].std(axis=0)
        train, test = ((part[:, :-1], part[:, -1]) for part in np.split(rows, [N_TRAIN]))
        bandwidths = fit_peer_bandwidths(rows[:N_TRAIN])
        models = (
            ParzenConditionalDensity(random_state=0),
            ParzenConditionalDensity(bandwidth=bandwidths, trend=None, support="real"),
        )
        scores.append([model.fit(*train).score(*test) for model in models])
    return dict(zip(("skmbm", "statsmodels"), np.mean(scores, axis=0), strict=True))


def compute_sum_ratios(table, column):
    """Predict each third of `column` from the other rows, by both Parzen models."""
    y_true = table[column].astype(float)
    X = table.drop(columns=column)
    folds = np.random.default_rng(0).permutation(len(table)) % N_FOLDS
    sums = np.zeros(2)
    for fold in range(N_FOLDS):
        holdout_mask = folds == fold
        density = ParzenConditionalDensity(random_state=0)
        density.fit(X[~holdout_mask], y_true[~holdout_mask])
        X_missing = table.assign(**{column: y_true.mask(holdout_mask)})
        imputer = GibbsImputer(conditional={column: "parzen"}, random_state=0)
        fills = (
            imputer.set_output(transform="pandas").fit(X_missing).transform(X_missing[holdout_mask])
        )
        sums += density.predict(X[holdout_mask]).sum(), fills[column].sum()
    return dict(zip(("predictions", "fills"), sums / y_true.sum(), strict=True))


def main(argv=None):
    args = create_parser(__doc__, parts=["density", "totals"], columns=COLUMNS).parse_args(argv)
    if "density" in args.parts:
        store = ResultStore(args.results, "parzen_density", ["table"])
        for name in DENSITY_TABLES:
            table = read_table(args.data_directory, name)
            store.save({"table": name} | compare_log_densities(table, TABLES[name].target))
        store.print("Mean test log density")
    if "totals" in args.parts:
        store = ResultStore(args.results, "parzen_totals", ["column"])
        for column in args.columns:
            table = load_table(args.data_directory, column)
            store.save({"column": column} | compute_sum_ratios(table, column))
        store.print("Sums over the true sum")


if __name__ == "__main__":
    main()
