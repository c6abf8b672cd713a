"""Which system this is, and the means by which the other modules here reach it."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

LINUX = sys.platform == "linux"
POSIX = os.name == "posix"
libc: Any = ctypes.CDLL(None, use_errno=True) if POSIX else None
if POSIX:
    import resource


def checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def read_text(path: str) -> str:
    """Return the text of a kernel file, or nothing where this system has no such file."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""


def soft_limit(name: str) -> float:
    """Return a limit that ``ulimit`` sets, such as "NOFILE" for ``RLIMIT_NOFILE``."""
    limit = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0] if POSIX else -1
    return math.inf if limit < 0 else limit


def cgroups(controller: str, root: str = "") -> Iterator[str]:
    """Yield the folders of this process's cgroup and of its ancestors, for v1 and v2."""
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            names = {controllers, controller} if controllers else {""}  # Such as "cpu,cpuacct", and a link "cpu".
            parts = path.strip("/").split("/")
            # A container often sees its own group at the mount point, under the host's longer path.
            for name in names:
                yield from (os.path.join(f"{root}/sys/fs/cgroup", name, *parts[:n]) for n in range(len(parts) + 1))
