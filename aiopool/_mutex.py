"""A lock in shared memory that the kernel frees if its holder dies."""

from __future__ import annotations

import ctypes
import errno
import functools
from collections.abc import Callable

from . import _os

MUTEX_BYTES = 64  # More than any pthread_mutex_t.

if _os.LINUX:
    _libc = ctypes.CDLL(None)
    _robust = (ctypes.c_long * 2)()  # A pthread_mutexattr_t.
    _libc.pthread_mutexattr_init(_robust)
    _libc.pthread_mutexattr_setpshared(_robust, 1)
    _libc.pthread_mutexattr_setrobust(_robust, 1)


def make_mutex(address: int) -> None:
    if _os.LINUX:
        _libc.pthread_mutex_init(ctypes.c_void_p(address), _robust)


def mutex(address: int, fd: int, offset: int) -> tuple[Callable[[], object], Callable[[], object]]:
    """Return the lock and unlock calls of a mutex that is mapped at ``address`` from that place in a file."""
    if not _os.LINUX:  # A file lock costs ten times as much.
        return functools.partial(_os.lock_byte, fd, offset), functools.partial(_os.unlock_byte, fd, offset)
    pointer = ctypes.c_void_p(address)

    def lock() -> None:
        if _libc.pthread_mutex_lock(pointer) == errno.EOWNERDEAD:
            _libc.pthread_mutex_consistent(pointer)

    return lock, functools.partial(_libc.pthread_mutex_unlock, pointer)
