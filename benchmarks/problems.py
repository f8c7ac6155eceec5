"""Imputation problems built from a directory of CSV files."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.metrics import compute_energy_distance, score_imputed_cells
from tests.masking import mask_cells


class Dataset(NamedTuple):
    file: str
    target: str
    numeric_only: bool = False
    text_columns: tuple = ()


TABLES = {
    "boston": Dataset("boston.csv", "MEDV", True),
    "concrete": Dataset("concrete.csv", "compressive_strength", True),
    "wine_red": Dataset("wine_red.csv", "quality", True),
    "energy": Dataset("energy.csv", "heating_load", True),
    "power_plant": Dataset("power_plant.csv.gz", "power_output", True),
    "california": Dataset("california_housing.csv.gz", "median_house_value", True),
    "letter": Dataset("letter.csv.gz", "letter", True),
    "ionosphere": Dataset("ionosphere.csv", "class", True),
    "spambase": Dataset("spambase.csv.gz", "spam", True),
    "abalone": Dataset("abalone.csv", "rings"),
    "penguins": Dataset("penguins.csv", "species"),
    "titanic": Dataset("titanic.csv", "survived", text_columns=("name", "ticket", "cabin")),
    "adult": Dataset("adult_10k.csv.gz", "income"),
    "house_votes": Dataset("house_votes_84.csv", "party"),
}


class Problem(NamedTuple):
    """A complete table and its masked copy. Methods are fitted on the first `n_train` rows."""

    X_true: pd.DataFrame
    X_missing: pd.DataFrame
    n_train: int

    @property
    def scored_rows(self):
        """The held-out rows, or all rows if none is held out."""
        return slice(self.n_train if self.n_train < len(self.X_true) else 0, None)


def read_table(data_directory, name):
    dataset = TABLES[name]
    table = pd.read_csv(data_directory / dataset.file).drop(columns=list(dataset.text_columns))
    return table.select_dtypes("number") if dataset.numeric_only else table


def normalize_dtypes(table):
    """Cast numeric columns to float and all others to category."""
    numeric_columns = table.select_dtypes("number").columns
    return table.astype({name: float if name in numeric_columns else "category" for name in table})


def compute_mar_probabilities(X_true, rate):
    """Return missingness probabilities that depend on a fully observed third of the columns."""
    rng = np.random.default_rng(2)
    n_columns = X_true.shape[1]
    observed_indices = rng.permutation(n_columns)[: max(1, n_columns // 3)]
    codes = X_true.iloc[:, observed_indices].apply(lambda v: pd.factorize(v, sort=True)[0])
    ranks = codes.rank().to_numpy()
    logits = (ranks - ranks.mean(axis=0)) / ranks.std(axis=0)
    logits = logits @ rng.normal(size=(len(observed_indices), n_columns))
    probabilities = expit(1.5 * logits / logits.std(axis=0) - 1)
    probabilities[:, observed_indices] = 0
    return probabilities * rate / probabilities.mean()


def make_problem(table, rate=0.2, max_rows=1000, is_mar=False, train_fraction=1.0):
    """Return the complete rows of `table`, and a copy with a fraction `rate` of cells masked."""
    table = table.dropna().sample(frac=1, random_state=0).head(max_rows).reset_index(drop=True)
    X_true = normalize_dtypes(table.loc[:, table.nunique() > 1])
    probabilities = compute_mar_probabilities(X_true, rate) if is_mar else rate
    X_missing = mask_cells(X_true, probabilities, seed=1)
    return Problem(X_true, X_missing, round(train_fraction * len(X_true)))


SCENARIOS = {
    "default": partial(make_problem, max_rows=2500),
    "missing_5": partial(make_problem, rate=0.05),
    "missing_50": partial(make_problem, rate=0.5),
    "dependent": partial(make_problem, is_mar=True),
    "rows_50": partial(make_problem, max_rows=50),
    "rows_100": partial(make_problem, max_rows=100),
    "rows_200": partial(make_problem, max_rows=200),
    "new_rows": partial(make_problem, train_fraction=0.7),
}


def score_imputation(problem, X_imputed):
    """Return the RMSE, the label error rate and the energy distance over the scored rows."""
    if n_missing := X_imputed.isna().sum().sum():
        raise ValueError(f"X_imputed has {n_missing} missing cells.")
    std = problem.X_true.select_dtypes("number").std(ddof=0)
    X_true, missing_mask, X_imputed = (
        table.iloc[problem.scored_rows]
        for table in (problem.X_true, problem.X_missing.isna(), X_imputed)
    )
    scores = score_imputed_cells(X_true, X_imputed, missing_mask, std)
    return scores | {"energy": compute_energy_distance(X_true, X_imputed, std)}
