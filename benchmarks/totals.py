"""Whether imputations, draws and predictions preserve the sum of a skewed column.

The rows are split into three folds, and the column is masked in each fold in turn. A score is the
sum of the outputs over the column's true sum, so mean imputation gives 1. `minimum` is the smallest
draw or prediction.
"""

import numpy as np
import pandas as pd

from benchmarks.results import ResultStore, compute_geometric_mean, create_parser, print_table
from skmbm import GibbsImputer, MarkovBlanketRegressor

N_FOLDS = 3
AMES_COLUMNS = ["Gr_Liv_Area", "Lot_Area", "Misc_Val", "Year_Built", "Sale_Price", "Screen_Porch"]
# Each column's file, and a function that selects the rows and columns to use.
COLUMNS = {
    "capital_gain": (
        "adult_10k.csv.gz",
        lambda table: table[:6000].drop(columns=["native_country", "education"]),
    ),
    "capital_loss": ("adult_10k.csv.gz", lambda table: table[:6000].select_dtypes("number")),
    "PIP3": ("sachs.csv.gz", lambda table: table[::2]),
    "CRIM": ("boston.csv", lambda table: table),
    "char_freq_hash": ("spambase.csv.gz", lambda table: table.iloc[:, 45:]),
    "char_freq_dollar": ("spambase.csv.gz", lambda table: table.iloc[:, 45:]),
    "Misc_Val": ("ames.csv.gz", lambda table: table[AMES_COLUMNS]),
    "Screen_Porch": ("ames.csv.gz", lambda table: table[AMES_COLUMNS]),
    "alk_phos": ("pbcseq.csv", lambda table: table.drop(columns="id")),
}
OUTPUTS = ["fills", "draws", "predictions"]


def load_table(data_directory, column):
    """Return the rows of `column`'s table in which it is observed."""
    file, select = COLUMNS[column]
    return select(pd.read_csv(data_directory / file)).dropna(subset=column).reset_index(drop=True)


def compute_sum_ratios(table, column, n_draws=20, seed=0):
    y_true = table[column].astype(float)
    X = table.drop(columns=column)
    folds = np.random.default_rng(0).permutation(len(table)) % N_FOLDS
    fills = np.empty(len(table))
    predictions = np.empty(len(table))
    draws = np.empty((n_draws, len(table)))
    for fold in range(N_FOLDS):
        holdout_mask = folds == fold
        X_missing = table.assign(**{column: y_true.mask(holdout_mask)})
        imputer = GibbsImputer(random_state=seed).set_output(transform="pandas").fit(X_missing)
        fills[holdout_mask] = imputer.transform(X_missing[holdout_mask])[column]
        imputations = imputer.sample_imputations(X_missing, n_draws)
        draws[:, holdout_mask] = [imputation[column][holdout_mask] for imputation in imputations]
        regressor = MarkovBlanketRegressor(random_state=seed)
        regressor.fit(X[~holdout_mask], y_true[~holdout_mask])
        predictions[holdout_mask] = regressor.predict(X[holdout_mask])
    outputs = zip(OUTPUTS, (fills, draws, predictions), strict=True)
    ratios = {name: values.mean() / y_true.mean() for name, values in outputs}
    return ratios | {"minimum": min(draws.min(), predictions.min())}


def main(argv=None):
    args = create_parser(__doc__, columns=COLUMNS).parse_args(argv)
    store = ResultStore(args.results, "totals", ["column"])
    for column in args.columns:
        table = load_table(args.data_directory, column)
        store.save({"column": column} | compute_sum_ratios(table, column))
    results = store.read().set_index("column")
    results.loc["geometric mean"] = compute_geometric_mean(results[OUTPUTS])
    print_table("Sums over the true sum", results)


if __name__ == "__main__":
    main()
