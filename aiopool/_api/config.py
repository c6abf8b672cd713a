"""Turns a pool's options and its environment into settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any, TypedDict

from .. import _checks, _platform
from .._backends.config import Backend, Config
from .._backends.originals import Originals

_DEFAULT_KILL_GRACE = 0.25
_DEFAULT_MAX_PENDING = 1_000_000
_MOST_WORKERS = 10_000  # Each has a bit in the scheduler's masks, so memory grows with the square.
_WORKER_DESCRIPTORS = 7  # What a `WorkerProcess` keeps open.
_SPARE_DESCRIPTORS = 64  # For the pool's arenas and the program's own files.
_SMALLEST_STACK = 128 << 10  # Bytes. A worker's own frames need this much.


class PoolOptions(TypedDict, total=False):
    """The further keywords of `Pool`.

    Attributes:
        initializer: Called in each worker before its first job. If it fails, the waiting calls get its error.
        process_initializer: The same for worker processes only, after ``initializer``.
        preload: Modules that are imported once, before worker processes are forked.
        max_pending: How many calls may wait to start; more raise `Overloaded`. 1,000,000 by default.
        kill_grace: Seconds before a cancelled process job is interrupted, and again before it is killed. 0.25.
        max_jobs_per_worker: Replace a worker process after this many jobs.
        max_worker_memory: Replace a worker process that holds more private bytes than this after a job.
        low_latency: Spin for 100 µs before sleeping. By default processes do, and threads if there is no GIL.
        stack_size: Bytes of stack for each worker.
        cpus: The CPUs that workers may run on.
        numa_node: Run workers on this node's CPUs.
        nice: Added to the workers' nice value. By default 10 for processes and 0 for threads.
        max_intra_op_parallelism: BLAS and OpenMP threads in each worker process. 1 by default.
        force_serialization: Pickle thread jobs as for a process, to meet such errors under a debugger.
        context_vars: Context variables whose values follow a job into a process.
        executor: Runs the calls that have ``backend="executor"``. The pool never shuts it down.
    """

    initializer: Callable[[], object] | None
    process_initializer: Callable[[], object] | None
    preload: Iterable[str]
    max_pending: int
    kill_grace: float
    max_jobs_per_worker: int | None
    max_worker_memory: int | None
    low_latency: bool | None
    stack_size: int | None
    cpus: Iterable[int] | None
    numa_node: int | None
    nice: int | None
    max_intra_op_parallelism: int
    force_serialization: bool
    context_vars: Iterable[ContextVar[Any]]
    executor: Executor | None


def _from_environment(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {text!r}")
    return int(text) if text else None


def default_size(variable: str, cpus: frozenset[int] | None = None) -> tuple[int, str]:
    """Return the size of a backend that was given none, and where that number comes from."""
    if (size := _from_environment(variable)) is not None:
        return _checks.integer(variable, size, 0, _MOST_WORKERS), variable
    count, source = _platform.usable_cpus()
    if cpus is not None and len(cpus) < count:
        count, source = len(cpus), "pinned CPUs"
    if variable == "AIOPOOL_PROCESSES" and count * _WORKER_DESCRIPTORS > (half := _platform.descriptor_limit() / 2):
        count, source = max(int(half / _WORKER_DESCRIPTORS), 1), "ulimit -n"
    if (servers := _from_environment("WEB_CONCURRENCY") or 1) > 1:
        return max(count // servers, 1), f"{source} / WEB_CONCURRENCY"
    return count, source


def check_descriptors(processes: int) -> None:
    """Refuse a size that would take the descriptors which the program needs for its own files."""
    needed = processes * _WORKER_DESCRIPTORS + _SPARE_DESCRIPTORS
    if processes > 1 and needed > (limit := _platform.descriptor_limit()):
        raise ValueError(
            f"processes={processes} needs about {needed:,} descriptors, but this process may open {limit:,}. "
            "Raise `ulimit -n`, or use fewer processes"
        )


def local_sizes(config: Config) -> dict[Backend, tuple[int, str]]:
    def size(given: int | None, keyword: str) -> tuple[int, str]:
        return default_size(f"AIOPOOL_{keyword.upper()}", config.cpus) if given is None else (given, f"{keyword}=")

    return {"thread": size(config.threads, "threads"), "process": size(config.processes, "processes")}


def executor_size(executor: Executor | None) -> int:
    """Return how many jobs to keep in a borrowed executor at once."""
    if executor is None:
        return 0
    declared = getattr(executor, "max_workers", None) or getattr(executor, "_max_workers", None)
    return declared if isinstance(declared, int) else _platform.usable_cpus()[0]


def _items(name: str, value: Any, kind: type) -> tuple[Any, ...]:
    if value is None:
        return ()
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, not {value!r}")
    items = tuple(value)
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{name} must hold {kind.__name__} objects, not {item!r}")
    return items


def _pinned(cpus: Any, numa_node: Any) -> frozenset[int] | None:
    if cpus is None and numa_node is None:
        return None
    if not _platform.LINUX:
        raise ValueError("cpus and numa_node need Linux")
    chosen = allowed = _platform.allowed_cpus()
    if cpus is not None:
        chosen = {_checks.integer("each of cpus", cpu) for cpu in _items("cpus", cpus, object)}
        if not chosen or chosen - allowed:
            raise ValueError(
                f"cpus must be some of {sorted(allowed)}, which this process may use, not {sorted(chosen)}"
            )
    if numa_node is not None:
        chosen = chosen & _platform.numa_cpus(_checks.integer("numa_node", numa_node, 0))
        if not chosen:
            raise ValueError(f"numa_node {numa_node} does not exist, or has none of the CPUs that this pool may use")
    return frozenset(chosen)


def make_config(threads: Any, processes: Any, backend: Any, name: Any, options: PoolOptions) -> Config:
    for keyword in options.keys() - PoolOptions.__annotations__.keys():
        raise TypeError(f"Pool() got an unexpected keyword argument {keyword!r}")
    _checks.backend(backend)
    if not isinstance(name, str) or not name.isprintable():
        raise TypeError(f"name must be a printable str, not {name!r}")
    for keyword in "initializer", "process_initializer":
        if options.get(keyword) is not None:
            _checks.function(keyword, options.get(keyword))
    executor = options.get("executor")
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    if backend == "executor" and executor is None:
        raise ValueError('backend="executor" needs an executor= to run on')
    if (low_latency := options.get("low_latency")) not in (None, True, False):
        raise TypeError(f"low_latency must be True, False or None, not {low_latency!r}")
    kill_grace = _checks.optional_amount("kill_grace", options.get("kill_grace"))
    stack_size = _checks.optional_integer("stack_size", options.get("stack_size") or None, _SMALLEST_STACK)
    intra_op = options.get("max_intra_op_parallelism", 1)
    return Config(
        threads=_checks.optional_integer("threads", threads, 0, _MOST_WORKERS),
        processes=_checks.optional_integer("processes", processes, 0, _MOST_WORKERS),
        backend=backend,
        name=name,
        initializer=options.get("initializer"),
        process_initializer=options.get("process_initializer"),
        preload=_items("preload", options.get("preload"), str),
        max_pending=_checks.integer("max_pending", options.get("max_pending", _DEFAULT_MAX_PENDING), 0),
        kill_grace=_DEFAULT_KILL_GRACE if kill_grace is None else kill_grace,
        max_jobs_per_worker=_checks.optional_integer("max_jobs_per_worker", options.get("max_jobs_per_worker"), 1),
        max_worker_memory=_checks.optional_integer("max_worker_memory", options.get("max_worker_memory"), 1),
        low_latency=None if low_latency is None else bool(low_latency),
        stack_size=stack_size and -(-stack_size // 65536) * 65536,  # Some systems want whole pages.
        cpus=_pinned(options.get("cpus"), options.get("numa_node")),
        nice=_checks.optional_integer("nice", options.get("nice"), -20, 19),
        max_intra_op_parallelism=_checks.integer("max_intra_op_parallelism", intra_op, 1),
        force_serialization=bool(options.get("force_serialization")),
        context_vars=_items("context_vars", options.get("context_vars"), ContextVar),
        executor=executor,
        originals=Originals(),
    )
