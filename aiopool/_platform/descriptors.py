"""Pipes and pollers, which a forked child must not keep open."""

from __future__ import annotations

import os
import select
import selectors
import sys
import weakref
from io import FileIO
from typing import Any, Protocol, TypeVar

from .system import LINUX, POSIX

if POSIX:
    import fcntl


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)
_private: weakref.WeakSet[_Closable] = weakref.WeakSet()


def private(resource: _C) -> _C:
    """Have a descriptor closed in forked children, where it would hide this process's death from its peer."""
    _private.add(resource)
    return resource


def _close_private() -> None:
    for resource in list(_private):
        resource.close()


if POSIX:
    os.register_at_fork(after_in_child=_close_private)


def open_descriptors() -> int:
    """Return how many this process has open, or 0 if there is no telling."""
    try:
        return len(os.listdir("/dev/fd"))
    except OSError:
        return 0


def pipe() -> tuple[FileIO, FileIO]:
    """Return the read and write ends of a new private pipe."""
    read, write = os.pipe()
    return private(FileIO(read, "r")), private(FileIO(write, "w"))


def pipe_capacity(end: FileIO) -> int:
    """Return how many bytes the pipe takes without blocking when it is empty."""
    return fcntl.fcntl(end, fcntl.F_GETPIPE_SZ) if LINUX else 16384


class SelectorPoller:
    """The part of ``select.epoll`` that the pool uses, on the best selector that the system has."""

    def __init__(self) -> None:
        self._selector: Any = selectors.DefaultSelector()
        self.register, self.unregister = self._selector.register, self._selector.unregister
        self.fileno, self.close = self._selector.fileno, self._selector.close

    def poll(self, timeout: float | None, maxevents: int) -> list[tuple[int, int]]:
        return [(key.fd, events) for key, events in self._selector.select(timeout)]


READABLE = selectors.EVENT_READ  # Equal to EPOLLIN.
if sys.platform == "linux":
    Poller = select.epoll
else:
    Poller = SelectorPoller


class Watchlist:
    """Owns a poller, so that a forked child can close it."""

    def __init__(self) -> None:
        poller = Poller()
        self.register, self.unregister = poller.register, poller.unregister
        self.poll, self.fileno, self.close = poller.poll, poller.fileno, poller.close
        private(self)
