"""The CPU time of n_classes="auto" on 20,000 rows and 6 columns, at the defaults.

OMP_NUM_THREADS=1 python -m benchmarks.latent_auto DATA
"""

import warnings

import pandas as pd

from benchmarks.latent_speed import simulate_table, time_fit
from benchmarks.results import ResultStore, create_parser
from skmbm import LatentClassModel

N_ROWS = 20_000
N_COLUMNS = 6


def load_tables(data_directory):
    letter = pd.read_csv(data_directory / "letter.csv.gz").drop(columns="letter")
    housing = pd.read_csv(data_directory / "california_housing.csv.gz")
    return {
        "synthetic labels": simulate_table(N_ROWS, N_COLUMNS, 10, 0.1),
        "synthetic measurements": simulate_table(N_ROWS, N_COLUMNS, 0, 0.1),
        "letter": letter.iloc[:N_ROWS, :N_COLUMNS],
        "california_housing": housing.iloc[:N_ROWS, :N_COLUMNS],
    }


def main(argv=None):
    args = create_parser(__doc__).parse_args(argv)
    warnings.filterwarnings("ignore", "The score was still rising")
    LatentClassModel(2).fit(simulate_table(100, 5, 2, 0.1))  # Loads the kernels.
    store = ResultStore(args.results, "latent_auto", ["table"])
    for name, X in load_tables(args.data_directory).items():
        model = LatentClassModel(random_state=0)
        seconds, log_likelihood = time_fit(model, X)
        row = {"seconds": seconds, "n_classes": model.n_classes_, "log_likelihood": log_likelihood}
        store.save({"table": name} | row, float_format="%.2f")
    store.print("Choosing the number of classes")


if __name__ == "__main__":
    main()
