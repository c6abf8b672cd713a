"""An engine's lock."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class DeferringLock:
    """A reentrant lock. What must not happen under it, such as running users' code, goes in ``afterwards``."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self.afterwards: list[tuple[Callable[[Any], object], Any]] = []

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        steps = self.afterwards
        if self._depth or not steps:
            self._lock.release()
            return
        self.afterwards = []
        self._lock.release()
        first = None
        for step, argument in steps:
            try:
                step(argument)
            except BaseException as problem:  # The other steps are other jobs' only way on.
                first = problem if first is None else first
        if first is not None:
            raise first

    def recover(self) -> None:
        """Release the lock if a `KeyboardInterrupt` has left it with the calling thread."""
        while self._lock._is_owned():  # type: ignore[attr-defined]
            self._depth = 0
            self._lock.release()
