"""The `memory` parameter: a disk cache of the steps of a fit that bandwidths do not change."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import joblib
from sklearn.utils.validation import check_memory

from skmbm._runtime.parallel import Workers
from skmbm._runtime.source_hash import hash_sources
from skmbm._version import __version__


@dataclass(frozen=True)
class CachingWorkers(Workers):
    """`Workers` that carry the cache of `call_cached` to each step of a fit."""

    memory: Any = None


def attach_memory(workers: Workers, memory: Any) -> Workers:
    """Validate `memory`, and return `workers` with its cache, if it is not None."""
    if memory is None:
        return workers
    memory = check_memory(os.fspath(memory) if isinstance(memory, os.PathLike) else memory)
    return CachingWorkers(workers.n_jobs, workers.verbose, memory)


def call_cached[Result](workers: Workers, function: Callable[..., Result], *args: Any) -> Result:
    """Return ``function(*args)``, from the cache of `workers` if they have one.

    `function` must be a pure, module-level function. The key covers the package's source and
    all `args` except `Workers`, which never change a result.
    """
    if not isinstance(workers, CachingWorkers):
        return function(*args)
    key_args = [arg for arg in args if not isinstance(arg, Workers)]
    key = joblib.hash([__version__, hash_sources("skmbm"), function, key_args])
    run_cached = workers.memory.cache(_run_step, ignore=["step"])
    result: Result = run_cached(key, partial(function, *args))
    return result


def _run_step(key: str, step: Callable[[], Any]) -> Any:
    return step()
