"""Locks that stay usable after a fork or a `KeyboardInterrupt`, both of which can leave a lock held for good."""

from __future__ import annotations

import _thread
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_locks: set[weakref.ref[Any]] = set()


def new() -> threading.RLock:
    """Return a reentrant lock. A forked child finds it free, unless the forking thread held it."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


class DeferringLock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock. What must not happen under it, such as running users' code, is appended to ``deferred``."""

    def __init__(self) -> None:
        # Under the lock. The thread that next leaves its outermost `with` calls each function on its argument.
        self.deferred: list[tuple[Callable[[Any], object], Any]] = []
        _locks.add(weakref.ref(self, _locks.discard))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not (steps := self.deferred):
            self.release()
            return
        self.deferred = []
        self.release()
        if self._is_owned():  # type: ignore[attr-defined]
            self.deferred = steps
            return
        first = None
        for step, argument in steps:
            try:
                step(argument)
            except BaseException as problem:  # Other jobs depend on the remaining steps.
                first = problem if first is None else first
        if first is not None:
            raise first


def is_ours(lock: Any) -> bool:
    """Return whether the calling thread holds a reentrant lock."""
    return bool(lock._is_owned())


def _held(by_this_thread: bool) -> list[Any]:
    alive = filter(None, [reference() for reference in _locks.copy()])
    return [lock for lock in alive if is_ours(lock) == by_this_thread]


def release_abandoned() -> None:
    """Release what an interrupt has left with the calling thread. Call it where that thread should hold no lock."""
    while abandoned := _held(by_this_thread=True):
        for lock in abandoned:
            lock.release()


def _after_fork() -> None:
    for lock in _held(by_this_thread=False):
        lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
