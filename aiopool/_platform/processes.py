"""A process's own settings, and its lifetime."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import cache, partial

from .system import LINUX, POSIX, cgroups, libc, read_text, soft_limit

if POSIX:
    import fcntl
    import resource

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36  # From <linux/prctl.h>.


def _locale_name() -> str:
    import locale

    return locale.setlocale(locale.LC_ALL)


# Gives something else after the locale has changed. glibc counts the changes, and that takes a tenth as long to read.
locale_version: Callable[[], object] = _locale_name
if LINUX and hasattr(libc, "gnu_get_libc_version"):
    locale_version = partial(getattr, ctypes.c_int.in_dll(libc, "_nl_msg_cat_cntr"), "value")


def task_limit() -> float:
    """Return how many threads and processes this user or container may have."""
    limits = (read_text(f"{at}/pids.max") for at in cgroups("pids"))
    return min([soft_limit("NPROC"), *map(int, filter(str.isdigit, limits))])


def limit_stack(size: int) -> None:
    """Set how far the main thread's stack may grow. If that is a change, this program starts again."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if soft != size:
        resource.setrlimit(resource.RLIMIT_STACK, (size, hard))
        os.execv(sys.executable, sys.orig_argv)  # The kernel and Python 3.14 both read the limit only at the start.


@cache
def started_at() -> float:
    """Return a time, as files have it, before which this program had not started. Only Linux tells."""
    if not (fields := read_text("/proc/self/stat").rpartition(")")[2].split()):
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
        libc.prctl(_PR_SET_PDEATHSIG, int(signum), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies."""
    if LINUX:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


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
    return [int(pid) for pid in pids if read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()[1:2] == me]


def kill_group(pid: int) -> None:
    """Kill a process group, if any of it is left."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
