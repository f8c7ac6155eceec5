"""Cancellation of long tasks in other threads when their caller exits, as on Ctrl-C."""

from concurrent.futures import CancelledError
from typing import Self


class CancellationToken:
    """Context manager for a parallel map whose tasks call `raise_if_cancelled` between kernels."""

    def __init__(self) -> None:
        self._is_cancelled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._is_cancelled = True

    def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if the context has exited."""
        if self._is_cancelled:
            raise CancelledError
