"""Parallel execution of independent tasks with joblib, with a progress bar."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs
from sklearn import config_context, get_config
from tqdm.auto import tqdm

# The array cells that one batch of rows may allocate: 16 MB of float64 per temporary array.
MAX_BATCH_CELL_COUNT = 2**21


@dataclass(frozen=True)
class Workers:
    """Task executor configured by an estimator's `n_jobs` and `verbose`.

    Tasks return their results, have no shared state and are not closures, so any joblib
    backend can run them. Callers partition work independently of `n_jobs`, so results do
    not depend on it.
    """

    n_jobs: int | None = None
    verbose: int = 0

    def map[Result](
        self, task: Callable[[Any], Result], items: Sequence[Any], description: str
    ) -> list[Result]:
        """Return ``task(item)`` for each item, in order."""
        # With `prefer="threads"`, joblib would ignore the `n_jobs` of an enclosing
        # `parallel_config`.
        n_jobs = effective_n_jobs(self.n_jobs) if len(items) > 1 else 1
        iterable = tqdm(items, description) if self.verbose else items
        if n_jobs == 1:  # Starting a pool would cost more than processing one row.
            return [task(item) for item in iterable]
        # scikit-learn's configuration is thread-local. Its own `Parallel` would also reset the
        # process-wide warning filters in each thread, which is a race.
        config = get_config()
        return Parallel(n_jobs, prefer="threads")(
            delayed(_run_with_config)(config, task, item) for item in iterable
        )


def _run_with_config[Result](
    config: dict[str, Any], task: Callable[[Any], Result], item: Any
) -> Result:
    with config_context(**config):
        return task(item)


def split_row_blocks(n_rows: int, block_size: int) -> list[slice]:
    """Split ``range(n_rows)`` into consecutive slices of at most `block_size` rows."""
    return [slice(start, min(start + block_size, n_rows)) for start in range(0, n_rows, block_size)]


def choose_batch_size(cells_per_row: int) -> int:
    """Return the number of rows that fit in one batch, if each allocates `cells_per_row`."""
    return max(1, MAX_BATCH_CELL_COUNT // max(1, int(cells_per_row)))


def split_row_batches(n_rows: int, cells_per_row: int) -> list[slice]:
    """Split ``range(n_rows)`` into slices whose temporary arrays have bounded size."""
    return split_row_blocks(n_rows, choose_batch_size(cells_per_row))
