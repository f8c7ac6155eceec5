"""Impute a partitioned Parquet data set on a local Dask cluster of two worker processes.

It has 8 columns, 5% of its cells missing. The imputer is fitted on partition 0.
"""

import tempfile
import time
from pathlib import Path

import dask.dataframe as dd
import joblib
import pandas as pd
from dask.distributed import Client, LocalCluster

from benchmarks.results import ResultStore, create_parser
from benchmarks.scale import get_peak_megabytes
from benchmarks.synthetic import make_nonlinear_table
from benchmarks.timing import time_call
from skmbm import GibbsImputer
from tests.masking import mask_cells

PARTITION_ROWS = 250_000


def make_partition(index):
    frame = pd.DataFrame(
        make_nonlinear_table(PARTITION_ROWS, 8, seed=index), columns=list("abcdefgh")
    )
    return mask_cells(frame, 0.05, seed=[1, index])


def time_partitioned_imputation(n_rows, directory, client):
    n_partitions = n_rows // PARTITION_ROWS
    first_partition = make_partition(0)
    dd.from_map(make_partition, range(n_partitions), meta=first_partition[:0]).to_parquet(
        directory / "input"
    )
    imputer = GibbsImputer(random_state=0).set_output(transform="pandas")
    with joblib.parallel_config(backend="dask"):
        _, fit_seconds = time_call(imputer.fit, first_partition, clock=time.perf_counter)
    partitions = dd.read_parquet(directory / "input")
    imputed = partitions.map_partitions(imputer.transform, meta=first_partition[:0])
    _, fill_seconds = time_call(imputed.to_parquet, directory / "output", clock=time.perf_counter)
    last_partition = pd.read_parquet(directory / "output" / f"part.{n_partitions - 1}.parquet")
    expected = imputer.transform(make_partition(n_partitions - 1)[:20_000])
    return {
        "rows": n_rows,
        "fit_seconds": fit_seconds,
        "fill_seconds": fill_seconds,
        "worker_megabytes": max(client.run(get_peak_megabytes).values()),
        "same_as_one_process": (last_partition[:20_000].to_numpy() == expected.to_numpy()).all(),
    }


def main(argv=None):
    parser = create_parser(__doc__, reads_data=False)
    parser.add_argument("--rows", type=int, default=10_000_000)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "partitions", ["rows"])
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(host="127.0.0.1", **options) as cluster,
        Client(cluster) as client,
    ):
        store.save(time_partitioned_imputation(args.rows, Path(directory), client))
    store.print("Partitioned data set")


if __name__ == "__main__":
    main()
