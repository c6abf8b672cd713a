"""How many CPUs there are, and where and how a thread runs on them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from .system import LINUX, POSIX, cgroups, libc, read_text

_PR_SET_NAME = 15  # From <linux/prctl.h>.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "riscv64": 274}  # The system call. sched_getattr is the next.
_LONG_SLICE = 10_000_000  # Nanoseconds.
_OMP_PAUSE_SOFT = 1


def cpu_quota(root: str = "") -> float:
    """Return the tightest cgroup quota on this process, in CPUs."""
    tightest = math.inf
    for at in cgroups("cpu", root):
        fields = read_text(f"{at}/cpu.max").split() or [
            read_text(f"{at}/cpu.cfs_{part}_us") for part in ("quota", "period")
        ]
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
    spans = (span.split("-") for span in read_text(f"/sys/devices/system/node/node{node}/cpulist").split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def tune_thread(name: str, cpus: Iterable[int] | None, nice: int | None) -> None:
    """Name, pin and deprioritise the calling thread. Threads and processes that it starts inherit this."""
    if LINUX:
        head, _, tail = name.rpartition("-")  # The kernel keeps 15 bytes, and the tail tells workers apart.
        short = head.encode()[: 14 - len(tail)].decode(errors="ignore")
        libc.prctl(_PR_SET_NAME, f"{short}-{tail}".encode(), 0, 0, 0)
        if cpus:
            os.sched_setaffinity(0, cpus)
    # Only Linux keeps a nice value for each thread.
    if nice and (LINUX or (POSIX and threading.current_thread() is threading.main_thread())):
        os.nice(nice)


def give_way_to_wakeups() -> None:
    """Have a thread that wakes, such as an event loop's, take the CPU from this process at once. Children inherit it.

    A long time slice does that and costs none of our share. Kernels before 6.12 ignore it, and get a small nice value.
    """
    if LINUX and (call := _SCHED_SETATTR.get(os.uname().machine)) and sys.maxsize > 1 << 32:
        fields = (ctypes.c_uint64 * 6)()  # A sched_attr, whose fourth word is the slice.
        if not libc.syscall(call + 1, 0, fields, ctypes.sizeof(fields), 0):
            fields[3] = _LONG_SLICE
            libc.syscall(call, 0, fields, 0)
            fields[3] = 0
            if not libc.syscall(call + 1, 0, fields, ctypes.sizeof(fields), 0) and fields[3] == _LONG_SLICE:
                return
    with contextlib.suppress(OSError):
        os.nice(2)


def stop_openmp_threads() -> None:
    """GNU's OpenMP waits for ever for threads that a fork has left behind. It starts new ones if these have ended."""
    for path in {line.split(maxsplit=5)[-1] for line in read_text("/proc/self/maps").splitlines() if "libgomp" in line}:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


current_cpu: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu if LINUX else lambda: 0  # PyDLL keeps the GIL.


@functools.cache
def can_move_threads() -> bool:
    """Return whether `pinned` is safe. A seccomp filter may answer it by killing the process."""
    return LINUX and "Seccomp:\t2" not in read_text("/proc/self/status")


@contextlib.contextmanager
def pinned(choose: Callable[[set[int]], set[int]]) -> Iterator[None]:
    """Keep the calling thread on the CPUs that ``choose`` picks among those it may use, if any. Only a hint."""
    allowed = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, choose(allowed))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, allowed)


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def pause() -> None:
    """Let go of the GIL and of the CPU for a moment, without sleeping."""
    if POSIX:
        libc.sched_yield()
    else:
        time.sleep(0)


def cpu_clock() -> int | None:
    """Return a clock that any thread can pass to ``time.clock_gettime`` for the calling thread's CPU time."""
    return time.pthread_getcpuclockid(threading.get_ident()) if LINUX else None
