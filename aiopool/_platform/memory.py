"""Shared memory, the mutex that lives in it, and how much memory there is."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import struct
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .system import LINUX, POSIX, cgroups, checked, libc, read_text

SHARED_MEMORY = "memfd arenas" if LINUX else "unlinked temporary files" if POSIX else "none (threads only)"

_PR_GET_DUMPABLE, _MFD_CLOEXEC = 3, 1  # From <linux/prctl.h> and <linux/memfd.h>.
_MAP_FIXED = 0x10  # The same on Linux, macOS and the BSDs.
_MAP_NORESERVE = 0x4000 if LINUX else 0
_MADV_POPULATE_WRITE = 23
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")  # Type, whence, start, length, pid.

if POSIX:
    import fcntl
    import resource

    # Some builds of CPython lack os.memfd_create, and the mmap module can neither map at a given address nor
    # do without a descriptor of its own.
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    libc.memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


# A lock in shared memory that the kernel frees if its holder dies

MUTEX_BYTES = 64  # More than any pthread_mutex_t.

if LINUX:
    _robust = (ctypes.c_long * 2)()  # A pthread_mutexattr_t.
    libc.pthread_mutexattr_init(_robust)
    libc.pthread_mutexattr_setpshared(_robust, 1)
    libc.pthread_mutexattr_setrobust(_robust, 1)


def make_mutex(address: int) -> None:
    if LINUX:
        libc.pthread_mutex_init(ctypes.c_void_p(address), _robust)


def mutex(address: int, fd: int, offset: int) -> tuple[Callable[[], object], Callable[[], object]]:
    """Return the lock and unlock calls of a mutex that is mapped at ``address`` from that place in a file."""
    if not LINUX:  # A file lock costs ten times as much.
        return partial(fcntl.lockf, fd, fcntl.LOCK_EX, 1, offset), partial(fcntl.lockf, fd, fcntl.LOCK_UN, 1, offset)
    pointer = ctypes.c_void_p(address)

    def lock() -> None:
        if libc.pthread_mutex_lock(pointer) == errno.EOWNERDEAD:
            libc.pthread_mutex_consistent(pointer)

    return lock, partial(libc.pthread_mutex_unlock, pointer)


# Shared memory


def anonymous_file(size: int) -> int:
    """Return the descriptor of a sparse file that has no name and goes with its last user."""
    if LINUX:
        fd = checked(libc.memfd_create(b"aiopool", _MFD_CLOEXEC))
    else:
        import tempfile

        fd, path = tempfile.mkstemp(prefix="aiopool")
        os.unlink(path)
    try:
        os.ftruncate(fd, size)
        # In a daemon that has closed its standard streams, a stray print would otherwise write into this file.
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(fd)


def map_file(fd: int, offset: int, size: int, *, at: int | None = None, copy_on_write: bool = False) -> int:
    """Map part of a file and return its address. With ``at``, it replaces what is mapped there."""
    flags = (mmap.MAP_PRIVATE | _MAP_NORESERVE if copy_on_write else mmap.MAP_SHARED) | (_MAP_FIXED if at else 0)
    return checked(libc.mmap(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset))


def unmap(address: int, size: int) -> None:
    checked(libc.munmap(address, size))


def map_blank(address: int, size: int) -> None:
    """Put private pages of zeros in the place of a mapping."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    checked(libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0))
    if LINUX:  # With a huge page, one touch would show on the pages beside it too.
        libc.madvise(address, size, mmap.MADV_NOHUGEPAGE)


def first_touched_page(address: int, size: int) -> int | None:
    """Return the number of the first page from `map_blank` that has been read or written."""
    pages = -(-size // mmap.PAGESIZE)
    states = ctypes.create_string_buffer(pages)
    libc.mincore(address, size, states)
    return None if states.raw == bytes(pages) else pages - len(states.raw.lstrip(b"\0"))


def same_bytes(address: int, other: int, size: int) -> bool:
    return not libc.memcmp(address, other, size)


class Mapping(NamedTuple):
    """What the kernel says of an address at which a file is mapped."""

    device: str
    inode: int
    offset: int
    writable: bool
    shared: bool
    path: str

    def reachable_path(self) -> str | None:
        """Return a path under which our workers can open the file, even if it has no name."""
        if not self.path.endswith(" (deleted)"):
            return self.path
        folder = f"/proc/{os.getpid()}/fd"
        for fd in os.listdir(folder) if libc.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1 else ():
            with contextlib.suppress(OSError):
                if os.stat(path := f"{folder}/{fd}").st_ino == self.inode and os.readlink(path) == self.path:
                    return path
        return None


def is_our_descriptor(path: str) -> bool:
    return path.startswith(f"/proc/{os.getpid()}/fd/")


def mapping_at(address: int) -> Mapping | None:
    """Only Linux tells."""
    for line in read_text("/proc/self/maps").splitlines():
        if address < int(line[line.index("-") + 1 : line.index(" ")], 16):
            span, access, offset, device, inode, *path = line.split(maxsplit=5)
            start = int(span.partition("-")[0], 16)
            if address >= start and int(inode):
                position = int(offset, 16) + address - start
                return Mapping(device, int(inode), position, "w" in access, "s" in access, "".join(path))
            break
    return None


def discard_pages(address: int, size: int) -> bool:
    """Give shared pages back to the system. Returns whether they now read as zeros."""
    return LINUX and size >= mmap.PAGESIZE and libc.madvise(address, size, mmap.MADV_REMOVE) == 0


def touch_pages(address: int, size: int) -> None:
    """Fault in pages that are about to be written, all at once. Only a hint."""
    if LINUX and size >= mmap.PAGESIZE:
        libc.madvise(address, size, _MADV_POPULATE_WRITE)


# A memfd has no size limit, so a page fault on it can only fail (with SIGBUS) under strict overcommit.
FAULTS_CAN_FAIL = not LINUX or read_text("/proc/sys/vm/overcommit_memory") == "2"


def reserve_pages(fd: int, offset: int, size: int) -> None:
    """Raise now if writing to this part of a file could raise SIGBUS later."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, offset, size)


# Read locks that belong to an open file, and last while any process has a descriptor or a mapping of it


def lock_from(fd: int, start: int) -> int | None:
    """Open a file anew, lock it from ``start`` on, and return the descriptor. Only Linux can, with one to spare."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        if LINUX:
            undo.callback(os.close, locked := os.open(f"/proc/self/fd/{fd}", os.O_RDWR))
            fcntl.fcntl(locked, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, start, 0, 0))
            undo.pop_all()
            return locked
    return None


def unlock_from(locked: int, start: int) -> None:
    fcntl.fcntl(locked, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, start, 0, 0))


def find_lock(fd: int, first: int, last: int) -> int | None:
    """Return the start of a lock from `lock_from` that overlaps this range."""
    query = _FLOCK.pack(fcntl.F_WRLCK, 0, first, last - first + 1, 0)
    kind, _, start, *_ = _FLOCK.unpack(fcntl.fcntl(fd, _F_OFD_GETLK, query))
    return None if kind == fcntl.F_UNLCK else int(start)


# How much memory there is


def _counters(path: str) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, read_text(path).splitlines())}


def available_memory(promised: int = 0) -> int:
    """Return the bytes that this process could still fill. A container must also have room for ``promised`` bytes."""
    system = _counters("/proc/meminfo")
    free = 1024 * (system["MemAvailable:"] + system["SwapFree:"]) if system else sys.maxsize // 4
    for at in cgroups("memory"):
        for limit_file, usage_file, prefix in ("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_"):
            if (limit := read_text(f"{at}/memory.{limit_file}")).isdigit() and int(limit) < sys.maxsize // 2:
                stat = _counters(f"{at}/memory.stat")  # Unlike "file" and "cache", these leave shared memory out.
                cache = sum(stat.get(prefix + name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
                free = min(free, int(limit) - int(read_text(f"{at}/memory.{usage_file}") or 0) + cache - promised)
    return free


def private_bytes() -> int:
    """Return this process's resident memory, less files and shared memory."""
    if LINUX:
        _, resident, shared, *_ = read_text("/proc/self/statm").split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
