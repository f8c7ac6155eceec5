"""`fit` and `transform` on a real cluster of worker processes."""

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.synthetic import make_nonlinear_table
from skmbm import GibbsImputer
from tests.masking import mask_cells

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("dask.distributed")
dd = pytest.importorskip("dask.dataframe")


@pytest.fixture(scope="module")
def frame():
    frame = pd.DataFrame(make_nonlinear_table(1200, 5), columns=list("abcde"))
    frame["side"] = pd.array(np.where(frame.a > 0, "up", "down"), dtype="string[pyarrow]")
    return mask_cells(frame, seed=1)


@pytest.fixture(scope="module")
def imputer(frame):
    imputer = GibbsImputer(random_state=0).set_output(transform="pandas")
    imputer.fit_transform(frame)  # The workers then load the kernels that this has compiled.
    return imputer


@pytest.fixture(scope="module")
def client(imputer):
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_fit_is_distributed_over_the_workers(client, frame, imputer):
    with joblib.parallel_config(backend="dask"):
        distributed_imputer = GibbsImputer(random_state=0).set_output(transform="pandas").fit(frame)
    task_counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert min(task_counts.values()) > 0
    pd.testing.assert_frame_equal(distributed_imputer.transform(frame), imputer.transform(frame))


def test_partitioned_transform_matches_a_single_process(client, frame, imputer, tmp_path):
    dd.from_pandas(frame, npartitions=5).to_parquet(tmp_path / "incomplete")
    partitions = dd.read_parquet(tmp_path / "incomplete")
    partitions.map_partitions(imputer.transform).to_parquet(tmp_path / "imputed")
    imputed = dd.read_parquet(tmp_path / "imputed").compute().rename_axis(None)
    pd.testing.assert_frame_equal(imputed, imputer.transform(frame), check_exact=True)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
@pytest.mark.parametrize("groups", [None, "site"])
def test_partitions_may_be_empty_or_differ_in_content(frame, backend, groups, tmp_path):
    row = np.arange(300)
    table = frame[:300].assign(
        large=pd.array(np.where(row < 200, row % 50, 2**60 + 977 * row), "Int64"),
        flag=pd.array(frame.b[:300] > 0, "boolean"),
        site=row // 7,
        row=row,
    )
    table.loc[[5, 250], "large"] = table.loc[150, "flag"] = None
    # The last partition is empty, and none has pandas dtype metadata.
    for partition_index in range(4):
        arrow = pa.Table.from_pandas(table[100 * partition_index :][:100], preserve_index=False)
        pq.write_table(arrow.replace_schema_metadata(), tmp_path / f"{partition_index}.parquet")
    with dask.config.set(scheduler="sync"):
        partitions = dd.read_parquet(tmp_path, dtype_backend=backend)
        full_frame = partitions.compute().reset_index(drop=True)
        options = {"groups": groups, "passthrough": ["row"], "keep_dtypes": True}
        imputer = (
            GibbsImputer(random_state=0, **options).set_output(transform="pandas").fit(full_frame)
        )
        partitions = partitions.shuffle(groups, shuffle_method="tasks") if groups else partitions
        partitions.map_partitions(imputer.transform).to_parquet(
            tmp_path / "imputed", write_index=False
        )
        imputed = dd.read_parquet(tmp_path / "imputed", dtype_backend=backend).compute()
    imputed = imputed.sort_values("row", ignore_index=True)
    pd.testing.assert_frame_equal(imputed, imputer.transform(full_frame))
    assert imputed.large[299] == 2**60 + 977 * 299
    assert imputed.notna().all(axis=None)
