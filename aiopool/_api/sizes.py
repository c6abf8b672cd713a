"""How many workers each backend of a pool has."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import Executor

from .. import _checks, _platform
from .._options import MOST_WORKERS, BackendName, Config

_WORKER_DESCRIPTORS = 7  # What a `WorkerProcess` keeps open.
_SPARE_DESCRIPTORS = 48  # For the pool's arenas and the program's own files.
_LOOP_DESCRIPTORS = 3  # What a thread's event loop keeps open.
_WORKER_BYTES = 8 << 20  # About what an idle worker process takes.
_THREAD_ADDRESS_SPACE = 72 << 20  # Bytes: a stack, and one of malloc's arenas.


def _from_environment(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {text!r}")
    return int(text) if text else None


def _capacities(processes: bool) -> dict[str, float]:
    """Return how many workers would use up each limit."""
    descriptors = _platform.soft_limit("NOFILE") - _SPARE_DESCRIPTORS
    both = {
        "ulimit -u or pids.max": _platform.task_limit() / 2,  # Threads and processes share it.
        "ulimit -n": descriptors / (_WORKER_DESCRIPTORS if processes else _LOOP_DESCRIPTORS),
    }
    if processes:
        return both | {"free memory": _platform.available_memory() / _WORKER_BYTES}
    return both | {"ulimit -v": _platform.soft_limit("AS") / _THREAD_ADDRESS_SPACE}


def default_size(variable: str, cpus: Iterable[int] | None = None) -> tuple[int, str]:
    """Return the size of a backend that was given none, and where that number comes from."""
    if (size := _from_environment(variable)) is not None:
        return _checks.integer(variable, size, 0, MOST_WORKERS), variable
    count, source = _platform.usable_cpus()
    if cpus is not None and (pinned := len({*cpus})) < count:
        count, source = pinned, "pinned CPUs"
    for limit, capacity in _capacities(variable == "AIOPOOL_PROCESSES").items():
        if count > capacity / 2:  # The other half is the program's.
            count, source = max(int(capacity / 2), 1), limit
    if (servers := _from_environment("WEB_CONCURRENCY") or 1) > 1:
        return max(count // servers, 1), f"{source} / WEB_CONCURRENCY"
    return count, source


def check_descriptors(processes: int) -> None:
    """Refuse a size that would take the descriptors which the program needs for its own files."""
    needed = processes * _WORKER_DESCRIPTORS + _SPARE_DESCRIPTORS
    if processes > 1 and needed > (free := _platform.soft_limit("NOFILE") - _platform.open_descriptors()):
        raise ValueError(
            f"processes={processes} needs about {needed:,} descriptors, but this process may open {free:,} more. "
            "Raise `ulimit -n`, or use fewer processes"
        )


def local_sizes(config: Config) -> dict[BackendName, tuple[int, str]]:
    def size(given: int | None, keyword: str) -> tuple[int, str]:
        return default_size(f"AIOPOOL_{keyword.upper()}", config["cpus"]) if given is None else (given, f"{keyword}=")

    return {"thread": size(config["threads"], "threads"), "process": size(config["processes"], "processes")}


def executor_size(executor: Executor | None) -> int:
    """Return how many jobs to keep in a borrowed executor at once."""
    if executor is None:
        return 0
    declared = getattr(executor, "max_workers", None) or getattr(executor, "_max_workers", None)
    return declared if isinstance(declared, int) else _platform.usable_cpus()[0]
