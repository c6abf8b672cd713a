"""Keeps a fork from cutting through one of our late imports. The child would wait for that module's lock for ever."""

import os
import threading
import time

from . import _locks

_PATIENCE = 5.0  # Seconds. The import may itself be waiting for something that the forking thread holds.


class _Late:
    """Use it with ``with`` around an import inside a function. Imports never wait for each other here."""

    def __init__(self) -> None:
        self._gate = _locks.new()  # Held throughout a fork.
        self._importers: list[int] = []  # Thread ids, once for each level.

    def __enter__(self) -> None:
        if (me := threading.get_ident()) in self._importers:
            self._importers.append(me)
        else:
            with self._gate:
                self._importers.append(me)

    def __exit__(self, *exception: object) -> None:
        self._importers.remove(threading.get_ident())

    def guard_forks(self) -> None:
        """Handlers run newest first, so call it again after importing a module that takes a lock for a fork."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._pause, after_in_parent=self._gate.release, after_in_child=self._forget)

    def _pause(self) -> None:
        self._gate.acquire()
        deadline = time.monotonic() + _PATIENCE
        while set(self._importers) - {threading.get_ident()} and time.monotonic() < deadline:
            time.sleep(0.001)

    def _forget(self) -> None:
        self._importers = [thread for thread in self._importers if thread == threading.get_ident()]
        self._gate.release()


late = _Late()
late.guard_forks()
