"""Platform calls. Each Linux-only call stands beside what other POSIX systems get instead."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import mmap
import os
import select
import selectors
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from io import FileIO
from typing import Any, NamedTuple, Protocol, TypeVar

LINUX = sys.platform == "linux"
POSIX = os.name == "posix"
SHARED_MEMORY = "memfd arenas" if LINUX else "unlinked temporary files" if POSIX else "none (threads only)"

# From <linux/prctl.h> and <linux/memfd.h>.
_PR_SET_PDEATHSIG, _PR_GET_DUMPABLE, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 3, 15, 36
_MFD_CLOEXEC = 1
_MAP_FIXED = 0x10  # The same on Linux, macOS and the BSDs.
_MADV_POPULATE_WRITE = 23

if POSIX:
    import fcntl

    # Some builds of CPython lack os.memfd_create, and the mmap module can neither map at a given address nor
    # do without a descriptor of its own.
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    _libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    _libc.memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _read(path: str) -> str:
    """Return the text of a kernel file, or nothing where this system has no such file."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""


# Descriptors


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


def descriptor_limit() -> float:
    limit = os.sysconf("SC_OPEN_MAX") if POSIX else -1
    return math.inf if limit < 0 else limit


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

    def poll(self, timeout: float | None, maxevents: int) -> list[tuple[int, int]]:
        return [(key.fd, events) for key, events in self._selector.select(timeout)]

    def fileno(self) -> int:
        return int(self._selector.fileno())

    def close(self) -> None:
        self._selector.close()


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
        self.poll, self.fileno, self._close = poller.poll, poller.fileno, poller.close
        private(self)

    def close(self) -> None:
        self._close()


# A lock in shared memory that the kernel frees if its holder dies

MUTEX_BYTES = 64  # More than any pthread_mutex_t.

if LINUX:
    _robust = (ctypes.c_long * 2)()  # A pthread_mutexattr_t.
    _libc.pthread_mutexattr_init(_robust)
    _libc.pthread_mutexattr_setpshared(_robust, 1)
    _libc.pthread_mutexattr_setrobust(_robust, 1)


def make_mutex(address: int) -> None:
    if LINUX:
        _libc.pthread_mutex_init(ctypes.c_void_p(address), _robust)


def mutex(address: int, fd: int, offset: int) -> tuple[Callable[[], object], Callable[[], object]]:
    """Return the lock and unlock calls of a mutex that is mapped at ``address`` from that place in a file."""
    if not LINUX:  # A file lock costs ten times as much.
        return partial(fcntl.lockf, fd, fcntl.LOCK_EX, 1, offset), partial(fcntl.lockf, fd, fcntl.LOCK_UN, 1, offset)
    pointer = ctypes.c_void_p(address)

    def lock() -> None:
        if _libc.pthread_mutex_lock(pointer) == errno.EOWNERDEAD:
            _libc.pthread_mutex_consistent(pointer)

    return lock, partial(_libc.pthread_mutex_unlock, pointer)


# Shared memory


def anonymous_file(size: int) -> int:
    """Return the descriptor of a sparse file that has no name and goes with its last user."""
    if LINUX:
        fd = _checked(_libc.memfd_create(b"aiopool", _MFD_CLOEXEC))
    else:
        import tempfile

        fd, path = tempfile.mkstemp(prefix="aiopool")
        os.unlink(path)
    try:
        os.ftruncate(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


def map_file(fd: int, offset: int, size: int, *, at: int | None = None, copy_on_write: bool = False) -> int:
    """Map part of a file and return its address. With ``at``, it replaces what is mapped there."""
    flags = (mmap.MAP_PRIVATE if copy_on_write else mmap.MAP_SHARED) | (_MAP_FIXED if at else 0)
    return _checked(_libc.mmap(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset))


def unmap(address: int, size: int) -> None:
    _checked(_libc.munmap(address, size))


def map_blank(address: int, size: int) -> None:
    """Put private pages of zeros in the place of a mapping."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    _checked(_libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0))
    if LINUX:  # With a huge page, one touch would show on the pages beside it too.
        _libc.madvise(address, size, mmap.MADV_NOHUGEPAGE)


def first_touched_page(address: int, size: int) -> int | None:
    """Return the number of the first page from `map_blank` that has been read or written."""
    pages = -(-size // mmap.PAGESIZE)
    states = ctypes.create_string_buffer(pages)
    _libc.mincore(address, size, states)
    return None if states.raw == bytes(pages) else pages - len(states.raw.lstrip(b"\0"))


def same_bytes(address: int, other: int, size: int) -> bool:
    return not _libc.memcmp(address, other, size)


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
        for fd in os.listdir(folder) if _libc.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1 else ():
            with contextlib.suppress(OSError):
                if os.stat(path := f"{folder}/{fd}").st_ino == self.inode and os.readlink(path) == self.path:
                    return path
        return None


def is_our_descriptor(path: str) -> bool:
    return path.startswith(f"/proc/{os.getpid()}/fd/")


def mapping_at(address: int) -> Mapping | None:
    """Only Linux tells."""
    for line in _read("/proc/self/maps").splitlines():
        if address < int(line[line.index("-") + 1 : line.index(" ")], 16):
            span, access, offset, device, inode, *path = line.split(maxsplit=5)
            start = int(span.partition("-")[0], 16)
            if address >= start and int(inode):
                position = int(offset, 16) + address - start
                return Mapping(device, int(inode), position, "w" in access, "s" in access, "".join(path))
            break
    return None


def mapped_file(address: int) -> tuple[str, int] | None:
    """Return the device and inode of the file that is mapped at an address, and the offset there."""
    mapping = mapping_at(address)
    return mapping and (f"{mapping.device} {mapping.inode}", mapping.offset)


def discard_pages(address: int, size: int) -> bool:
    """Give shared pages back to the system. Returns whether they now read as zeros."""
    return LINUX and size >= mmap.PAGESIZE and _libc.madvise(address, size, mmap.MADV_REMOVE) == 0


def touch_pages(address: int, size: int) -> None:
    """Fault in pages that are about to be written, all at once. Only a hint."""
    if LINUX and size >= mmap.PAGESIZE:
        _libc.madvise(address, size, _MADV_POPULATE_WRITE)


# A memfd has no size limit, so a page fault on it can only fail (with SIGBUS) under strict overcommit.
_FAULTS_CAN_FAIL = not LINUX or _read("/proc/sys/vm/overcommit_memory") == "2"


def reserve_pages(fd: int, offset: int, size: int) -> None:
    """Raise now if writing to this part of a file could raise SIGBUS later."""
    if _FAULTS_CAN_FAIL and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, offset, size)


def available_memory() -> float:
    """Return an upper bound on the bytes that this process could still fill."""
    fields = dict(line.split()[:2] for line in _read("/proc/meminfo").splitlines())
    free = 1024 * (int(fields["MemAvailable:"]) + int(fields["SwapFree:"])) if fields else math.inf
    limits = (_read(f"{at}/memory.max") or _read(f"{at}/memory.limit_in_bytes") for at in _cgroups("memory"))
    return min([free, *(int(limit) for limit in limits if limit.isdigit())])


def private_bytes() -> int:
    """Return this process's resident memory, less files and shared memory."""
    if LINUX:
        _, resident, shared, *_ = _read("/proc/self/statm").split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _locale_name() -> str:
    import locale

    return locale.setlocale(locale.LC_ALL)


# Gives something else after the locale has changed. glibc counts the changes, and that takes a tenth as long to read.
locale_version: Callable[[], object] = _locale_name
if LINUX and hasattr(_libc, "gnu_get_libc_version"):
    locale_version = partial(getattr, ctypes.c_int.in_dll(_libc, "_nl_msg_cat_cntr"), "value")


# CPUs


def _cgroups(controller: str, root: str = "") -> Iterator[str]:
    """Yield the folders of this process's cgroup and of its ancestors, for v1 and v2."""
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            names = {controllers, controller} if controllers else {""}  # Such as "cpu,cpuacct", and a link "cpu".
            parts = path.strip("/").split("/")
            # A container often sees its own group at the mount point, under the host's longer path.
            for name in names:
                yield from (os.path.join(f"{root}/sys/fs/cgroup", name, *parts[:n]) for n in range(len(parts) + 1))


def cpu_quota(root: str = "") -> float:
    """Return the tightest cgroup quota on this process, in CPUs."""
    tightest = math.inf
    for at in _cgroups("cpu", root):
        fields = _read(f"{at}/cpu.max").split() or [_read(f"{at}/cpu.cfs_{part}_us") for part in ("quota", "period")]
        if all(field.isdigit() for field in fields):
            tightest = min(tightest, int(fields[0]) / int(fields[1]))
    return tightest


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if LINUX else set(range(os.cpu_count() or 1))


def usable_cpus() -> tuple[int, str]:
    """Return how many CPUs this process may really use, and what says so."""
    count, quota = len(allowed_cpus()), cpu_quota()
    if quota < count:
        return math.ceil(quota), "cgroup quota"
    return count, "CPU affinity" if LINUX else "CPU count"


def numa_cpus(node: int) -> set[int]:
    """Return the CPUs of a NUMA node; none if there is no such node."""
    spans = (span.split("-") for span in _read(f"/sys/devices/system/node/node{node}/cpulist").split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def tune_thread(name: str, cpus: Collection[int] | None, nice: int | None) -> None:
    """Name, pin and deprioritise the calling thread. Threads and processes that it starts inherit this."""
    if LINUX:
        head, _, tail = name.rpartition("-")  # The kernel keeps 15 bytes, and the tail tells workers apart.
        short = head.encode()[: 14 - len(tail)].decode(errors="ignore")
        _libc.prctl(_PR_SET_NAME, f"{short}-{tail}".encode(), 0, 0, 0)
        if cpus:
            os.sched_setaffinity(0, cpus)
    # Only Linux keeps a nice value for each thread.
    if nice and (LINUX or (POSIX and threading.current_thread() is threading.main_thread())):
        os.nice(nice)


if LINUX:
    current_cpu: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu  # PyDLL keeps the GIL.


def move_away(taken: Collection[int]) -> None:
    """Move the calling thread to a CPU that it may use and that is not among these, without pinning it there."""
    allowed = os.sched_getaffinity(0)
    if free := allowed.difference(taken):
        os.sched_setaffinity(0, free)
        os.sched_setaffinity(0, allowed)


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def pause() -> None:
    """Let go of the GIL and of the CPU for a moment, without sleeping."""
    if POSIX:
        _libc.sched_yield()
    else:
        time.sleep(0)


def limit_stack(size: int) -> None:
    """Set how far the main thread's stack may grow. If that is a change, this program starts again."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if soft != size:
        resource.setrlimit(resource.RLIMIT_STACK, (size, hard))
        os.execv(sys.executable, sys.orig_argv)  # The kernel and Python 3.14 both read the limit only at the start.


def cpu_clock() -> int | None:
    """Return a clock that any thread can pass to ``time.clock_gettime`` for the calling thread's CPU time."""
    return time.pthread_getcpuclockid(threading.get_ident()) if LINUX else None


# Process lifetime


@cache
def started_at() -> float:
    """Return a time, as files have it, before which this program had not started. Only Linux tells."""
    if not (fields := _read("/proc/self/stat").rpartition(")")[2].split()):
        return 0.0
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return time.time() - age - 1


def same_descriptor(pid: int, fd: int) -> bool:
    """Return whether a descriptor is the same file here as in another process, or there is no telling."""
    try:
        return os.path.samestat(os.stat(f"/proc/{pid}/fd/{fd}"), os.fstat(fd))
    except OSError:
        return True


def signal_on_parent_death(signum: int) -> None:
    """Ask for a signal when the thread that started this process ends. Elsewhere, a socket's EOF has to do."""
    if LINUX:
        _libc.prctl(_PR_SET_PDEATHSIG, int(signum), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies."""
    if LINUX:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(lifeline: int) -> None:
    """Have the kernel kill this process group when the pipe's write end closes. It needs no GIL and no watcher."""
    if LINUX:
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def child_pids() -> list[int]:
    """Return this process's children, adopted ones included."""
    pids = filter(str.isdigit, os.listdir("/proc") if LINUX else ())
    me = [str(os.getpid())]
    return [int(pid) for pid in pids if _read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1:2] == me]


def kill_group(pid: int) -> None:
    """Kill a process group, if any of it is left."""
    try:
        os.killpg(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        pass
