"""The Numba decorator that all kernels use."""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import numba
import numpy as np
from numba.core import event
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

from skmbm._runtime.compiler import CalleeCompiler, CompactCompiler, EntryCompiler
from skmbm._runtime.kernel_cache import KernelCache
from skmbm._runtime.source_hash import hash_sources

# All fast-math flags except those that let the compiler remove NaN and infinity checks.
_FAST_MATH_FLAGS = {"nsz", "arcp", "contract", "reassoc"}
_OPTIONS = {
    "nopython": True,
    "nogil": True,
    "fastmath": _FAST_MATH_FLAGS,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    # A callee that is not inlined is optimised again in each caller, so its copies round
    # differently, and which copy runs depends on whether the process compiled or loaded them.
    "forceinline": True,
}
# Numba's rewrites serve array expressions, which allocate, and take 6% of the compile time.
_NON_ALLOCATING_OPTIONS = {"_nrt": False, "no_rewrites": True}


class _KernelDispatcher(CPUDispatcher):
    """A kernel that other kernels see as a separate version, without a Python wrapper."""

    @cached_property
    def _callee(self) -> Any:
        options = self.targetoptions | {"no_cpython_wrapper": True}
        return CPUDispatcher(self.py_func, targetoptions=options, pipeline_class=CalleeCompiler)

    @property
    def _numba_type_(self) -> Any:
        return self._callee._numba_type_


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, as a serial kernel that releases the GIL.

    It has no reference counting, so it cannot allocate or return an array, assign one array to a
    slice of another, or call an `allocating_kernel`. Numba reports that as "NRT required".
    """
    return _create_dispatcher(function, _OPTIONS | _NON_ALLOCATING_OPTIONS, EntryCompiler)


def compact_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` like `kernel`, but neither unroll nor vectorize its or its callees' loops.

    That compiles faster, and suits short loops, scalar code and explicit SIMD vectors.
    """
    return _create_dispatcher(function, _OPTIONS | _NON_ALLOCATING_OPTIONS, CompactCompiler)


def allocating_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` like `kernel`, but with reference counting, which compiles more slowly."""
    return _create_dispatcher(function, _OPTIONS, Compiler)


def _create_dispatcher(
    function: Callable[..., Any], options: dict[str, Any], compiler_class: type
) -> Callable[..., Any]:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return _raise_jit_disabled
    # Numba's cache tracks only the kernel's file, but names its cache files after `__qualname__`.
    function.__qualname__ += f"_{hash_sources(function.__module__)}"
    dispatcher: Any = _KernelDispatcher(
        function, targetoptions=options, pipeline_class=compiler_class
    )
    dispatcher._cache = KernelCache(function)
    return dispatcher


def _raise_jit_disabled(*args: Any) -> NoReturn:
    raise RuntimeError(
        "skmbm cannot run with NUMBA_DISABLE_JIT set, since its kernels use vector instructions "
        "that only Numba's compiler provides. Unset it for this process."
    )


def ensure_writable(record: Any) -> Any:
    """Return `record` with read-only arrays copied, since they would trigger recompilation.

    A model loaded by joblib or Dask can contain read-only arrays.
    """
    if not _has_read_only_array((record,)):
        return record
    if isinstance(record, tuple):
        return getattr(record, "_make", tuple)(map(ensure_writable, record))
    return record.copy()


def _has_read_only_array(items: tuple) -> bool:
    for item in items:
        if isinstance(item, np.ndarray):
            if not item.flags.writeable:
                return True
        elif isinstance(item, tuple) and _has_read_only_array(item):
            return True
    return False


class _CompileNotice(event.Listener):
    """Listener that prints one message to stderr when the first skmbm kernel compiles."""

    is_printed = False

    def on_start(self, start_event: event.Event) -> None:
        # The listener receives the compilations of all libraries in the process.
        cache = getattr(start_event.data["dispatcher"], "_cache", None)
        if isinstance(cache, KernelCache) and not self.is_printed:
            self.is_printed = True
            print("skmbm: compiling kernels for this machine (first use only)", file=sys.stderr)

    def on_end(self, end_event: event.Event) -> None:
        pass


_NOTICE = _CompileNotice()
event.register("numba:compile", _NOTICE)
