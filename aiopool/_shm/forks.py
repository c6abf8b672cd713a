"""Keeps a forked child's arrays intact: ordinary ones become copy-on-write, and the heap reuses none that it can see.

The process that forks, caller or worker, marks the slots of its arrays and takes a read lock on each arena's file.
The lock's range is not data: it is the time of the fork, in nanoseconds. The child maps the locked file, so the kernel
keeps the lock until that child and all its descendants have exited or called exec, whatever descriptors they close.
The heap holds a marked slot back while there is a lock on any moment between its allocation and its release.
"""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from threading import get_ident
from time import monotonic_ns

from .. import _platform
from . import segments
from .segments import Arena, Lease, forking

LOCKED, UNTRACKED = 1, 2  # Bits of a fork mark. Without a lock, nothing tells when the child has gone.


def _detach(visible: list[Lease]) -> None:
    ordinary: defaultdict[Arena, set[int]] = defaultdict(set)
    for lease in visible:
        if lease.exposed and not lease.arena.inherited:
            ordinary[lease.arena].add(lease.key)
    for arena, keys in ordinary.items():
        arena.detach(keys)


def _protect(locked: dict[Arena, int | None]) -> None:
    with segments.lock:
        visible = segments.in_users_hands()
        for lease in visible:
            if not (arena := lease.arena).inherited:  # An inherited arena came with its lock.
                arena.fork_marks[lease.key - arena.first_key] |= UNTRACKED if locked.get(arena) is None else LOCKED
        _detach(visible)


def _before() -> None:
    with segments.lock:
        own = [arena for arena in segments.arenas.copy().values() if not arena.inherited]
        locked = forking[get_ident()] = {arena: _platform.lock_from(arena.fd, monotonic_ns()) for arena in own}
    _protect(locked)


def _after_in_parent() -> None:
    locked, now = forking.get(get_ident(), {}), monotonic_ns()
    try:
        _protect(locked)  # Again, for arrays that other threads received just before the fork.
    finally:
        forking.pop(get_ident(), None)
        for fd in locked.values():
            if fd is not None:
                _platform.unlock_from(fd, now + 1)
                os.close(fd)


def _after_in_child() -> None:
    _detach(segments.in_users_hands())
    for arena in segments.arenas.values():
        arena.inherited = True
    for locked in forking.values():
        for fd in locked.values():
            if fd is not None:
                with contextlib.suppress(OSError):  # Then the descriptor keeps the lock.
                    _platform.map_file(fd, 0, 1)
                    os.close(fd)
    forking.clear()


if _platform.POSIX:
    os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child)
