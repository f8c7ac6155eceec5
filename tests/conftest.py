import os
from pathlib import Path

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
# Each xdist worker would otherwise start a spinning BLAS thread on every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of public CSV files given by SKMBM_DATA, or skip the test."""
    directory = os.environ.get("SKMBM_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set SKMBM_DATA to a directory of public tables")
    return Path(directory)
