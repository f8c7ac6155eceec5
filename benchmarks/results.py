"""Command line and CSV storage, which let one method be rerun without the others."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

RESULTS_DIRECTORY = Path(__file__).parent / "results"
FIGURES_DIRECTORY = Path(__file__).parent.parent / "docs" / "figures"
SKMBM = "skmbm"


class ResultStore:
    """The file `name`.csv in `directory`, with one row for each combination of `keys`."""

    def __init__(self, directory, name, keys):
        self.path = Path(directory) / f"{name}.csv"
        self.keys = list(keys)

    def read(self):
        return pd.read_csv(self.path) if self.path.exists() else pd.DataFrame(columns=self.keys)

    def save(self, *rows, float_format="%.5g"):
        """Add the dicts `rows`, replacing stored rows that have the same keys."""
        table = pd.DataFrame([*self.read().to_dict("records"), *rows])
        if table.empty:
            return
        table = table.drop_duplicates(self.keys, keep="last").sort_values(self.keys)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(self.path, index=False, float_format=float_format)

    def print(self, title):
        print_table(title, self.read().set_index(self.keys))


def create_parser(description, *, reads_data=True, writes_figures=False, **choices):
    """Return a parser with the directory arguments and a list option for each of `choices`.

    A list option defaults to all of its choices. Given without values it is empty, so nothing runs
    and the stored results are reported.
    """
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if reads_data:
        parser.add_argument("data_directory", type=Path, help="directory of the input CSV files")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY, help="output directory")
    if writes_figures:
        parser.add_argument(
            "--figures", type=Path, default=FIGURES_DIRECTORY, help="directory for plots"
        )
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="*", choices=list(values), default=list(values))
    return parser


def compare_with_best_peer(results, score):
    """Return by table: skmbm's `score`, the lowest peer score, their ratio, and that peer."""
    by_method = results.pivot(index="table", columns="method", values=score)
    peer_scores = by_method.drop(columns=SKMBM, errors="ignore").dropna(how="all")
    if peer_scores.empty:
        return pd.DataFrame(columns=[SKMBM, "best", "ratio", "peer"])
    skmbm_scores = by_method.reindex(peer_scores.index).get(SKMBM, np.nan)
    best_scores = peer_scores.min(axis=1)
    return pd.DataFrame(
        {
            SKMBM: skmbm_scores,
            "best": best_scores,
            "ratio": skmbm_scores / best_scores,
            "peer": peer_scores.idxmin(axis=1),
        }
    )


def compute_geometric_mean(values):
    """Return the geometric mean of a series, or of each column of a frame, skipping NaN."""
    with np.errstate(divide="ignore"):
        return np.exp(np.log(values.astype(float)).mean())


def print_table(title, table):
    print(f"\n{title}\n{table.to_string(float_format='{:.3f}'.format, na_rep='-')}", flush=True)
