"""The on-disk cache of a kernel, which also loads from read-only directories."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core import caching


class _ReadOnlyLocatorMixin:
    def ensure_cache_path(self) -> None:
        """Accept the directory even if it is not writable."""


def _create_reader_class(locator_class: type) -> type:
    """Return a subclass of `FunctionCache` that uses the directory of `locator_class`."""
    locator = type("ReadOnlyLocator", (_ReadOnlyLocatorMixin, locator_class), {})
    impl = type("ReaderImpl", (caching.CompileResultCacheImpl,), {"_locator_classes": [locator]})
    return type("CacheReader", (caching.FunctionCache,), {"_impl_class": impl})


_READER_CLASSES = [
    _create_reader_class(locator_class)
    for locator_class in (
        caching.UserProvidedCacheLocator,
        caching.InTreeCacheLocator,
        caching.UserWideCacheLocator,
    )
]


class KernelCache(caching.NullCache):
    """Cache of `function` that saves to Numba's first writable directory and loads from any.

    Numba's own cache skips a directory that is not writable, such as one that another user
    populated while building a container.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the compiled code for the signature `sig`, or None if it is not cached."""
        for reader_class in _READER_CLASSES:
            # RuntimeError: the directory is not configured. OSError: it is not readable.
            with suppress(RuntimeError, OSError):
                if overload := reader_class(self._function).load_overload(sig, target_context):
                    return overload
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        """Save the compiled code `cres`; without a writable directory, each process compiles."""
        with suppress(RuntimeError, OSError):
            caching.FunctionCache(self._function).save_overload(sig, cres)
