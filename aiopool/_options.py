"""The keywords of pools and calls. Each is declared once: its type, its check and, unless that is None, its default."""

import functools
import numbers
import typing
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Annotated, Any, Literal, TypedDict

from . import _platform
from ._checks import amount, function, integer, worker_range

BackendName = Literal["thread", "process", "executor"]
MOST_WORKERS = 10_000  # Each has a bit in the scheduler's masks, so memory grows with the square.
_SMALLEST_STACK = 128 << 10  # Bytes. A worker's own frames need this much.
_Check = Callable[[str, Any], Any]  # Given an option's name and value, it returns what to keep or raises.


def backend_name(name: str, value: Any) -> Any:
    if not isinstance(value, str) or value not in typing.get_args(BackendName):
        raise ValueError(f"{name} must be 'thread', 'process' or 'executor', not {value!r}")
    return value


def _integer(least: int, most: int | None = None) -> _Check:
    return functools.partial(integer, least=least, most=most)


def _accept(description: str, test: Callable[[Any], bool], convert: Callable[[Any], Any] | None = None) -> _Check:
    def check(name: str, value: Any) -> Any:
        if not test(value):
            raise TypeError(f"{name} must be {description}, not {value!r}")
        return value if convert is None else convert(value)

    return check


_list = _accept("a list", lambda value: isinstance(value, Iterable) and not isinstance(value, str), tuple)
_flag = _accept("True, False or None", lambda value: value in (True, False), bool)
_executor = _accept("a concurrent.futures.Executor", lambda value: isinstance(value, Executor))
_printable = _accept("a printable str", lambda value: isinstance(value, str) and value.isprintable())
_progress = _accept("True or a callback(done, total)", lambda value: isinstance(value, bool) or callable(value))


def _list_of(kind: type) -> _Check:
    def check(name: str, value: Any) -> Any:
        for item in (items := _list(name, value)):
            if not isinstance(item, kind):
                raise TypeError(f"{name} must hold {kind.__name__} objects, not {item!r}")
        return items

    return check


def _affinity(name: str, value: object) -> int:
    try:
        if isinstance(value, str | bytes | tuple | numbers.Integral):
            return hash(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be a str, bytes, int or hashable tuple, not {value!r}")


def _stack_size(name: str, value: Any) -> int | None:
    return -(-integer(name, value, _SMALLEST_STACK, 1 << 40) // 65536) * 65536 if value else None  # Whole pages.


def _cpus(name: str, value: Any) -> frozenset[int]:
    chosen, allowed = frozenset(integer("each of cpus", cpu) for cpu in _list(name, value)), _platform.allowed_cpus()
    if not chosen or chosen - allowed:
        raise ValueError(f"cpus must be some of {sorted(allowed)}, which this process may use, not {sorted(chosen)}")
    return chosen


class CallOptions(TypedDict, total=False):
    """The keywords of every call. The function's own keywords go through ``functools.partial``.

    Attributes:
        backend: ``"thread"``, ``"process"`` or ``"executor"``. By default, the pool's.
        timeout: Seconds of running, for each item of ``map`` or else for the call. Then the work is cancelled and
            `JobTimeout` is raised.
        queue_timeout: Seconds that the call may wait to start. Then it raises `Overloaded` and never runs.
        priority: Higher goes first, among one loop's jobs. 0 by default.
        hint: ``(start, limit)``: prefer those workers.
        affinity: Calls with equal values prefer the same worker.
        kill_grace: Overrides the pool's. ``math.inf`` lets a cancelled job finish.
    """

    backend: Annotated[BackendName | None, backend_name]
    timeout: Annotated[float | None, amount]
    queue_timeout: Annotated[float | None, amount]
    priority: Annotated[int, integer, 0]
    hint: Annotated[tuple[int, int] | None, worker_range]
    affinity: Annotated[str | bytes | int | tuple[Any, ...] | None, _affinity]
    kill_grace: Annotated[float | None, amount]


class ManyOptions(CallOptions, total=False):
    """The keywords of the many-item calls, beside those of `CallOptions`.

    Attributes:
        max_parallelism: The most workers that the call uses at once.
        progress: ``True`` for a tqdm bar, or a ``callback(done, total)`` that runs on the caller's loop up to twenty
            times a second and last with ``done == total``. ``total`` is ``None`` while it is unknown.
        seed: Makes `rng` depend on this number and on the item's or block's position alone, and so the blocks too.
    """

    max_parallelism: Annotated[int | None, _integer(1)]
    progress: Annotated[bool | Callable[[int, Any], object] | None, _progress]
    seed: Annotated[int | None, _integer(0)]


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
        nice: Added to the workers' nice value. By default they get their fair share of the CPU.
        max_intra_op_parallelism: BLAS and OpenMP threads in each worker process. 1 by default.
        force_serialization: Pickle thread jobs as for a process, to meet such errors under a debugger.
        context_vars: Context variables whose values follow a job into a process.
        executor: Runs the calls that have ``backend="executor"``. The pool never shuts it down.
    """

    initializer: Annotated[Callable[[], object] | None, function]
    process_initializer: Annotated[Callable[[], object] | None, function]
    preload: Annotated[Iterable[str], _list_of(str), ()]
    max_pending: Annotated[int, _integer(0), 1_000_000]
    kill_grace: Annotated[float, amount, 0.25]
    max_jobs_per_worker: Annotated[int | None, _integer(1)]
    max_worker_memory: Annotated[int | None, _integer(1)]
    low_latency: Annotated[bool | None, _flag]
    stack_size: Annotated[int | None, _stack_size]
    cpus: Annotated[Iterable[int] | None, _cpus]
    numa_node: Annotated[int | None, _integer(0)]
    nice: Annotated[int | None, _integer(-20, 19)]
    max_intra_op_parallelism: Annotated[int, _integer(1), 1]
    force_serialization: Annotated[bool, lambda name, value: bool(value), False]
    context_vars: Annotated[Iterable[ContextVar[Any]], _list_of(ContextVar), ()]
    executor: Annotated[Executor | None, _executor]


class Config(PoolOptions):
    """All of a pool's settings, once checked. Every key is there, and ``cpus`` takes ``numa_node`` into account."""

    threads: Annotated[int | None, _integer(0, MOST_WORKERS)]
    processes: Annotated[int | None, _integer(0, MOST_WORKERS)]
    backend: Annotated[BackendName, backend_name, "thread"]
    name: Annotated[str, _printable, "aiopool"]


@functools.cache
def _declared(kind: Any) -> tuple[dict[str, _Check], dict[str, Any]]:
    marks: dict[str, Any] = {name: (*hint.__metadata__, None) for name, hint in kind.__annotations__.items()}
    return {name: mark[0] for name, mark in marks.items()}, {name: mark[1] for name, mark in marks.items()}


def _check(kind: Any, given: Mapping[str, Any]) -> Any:
    """Return every option of a kind: the given ones checked, and the defaults of the rest."""
    checks, defaults = _declared(kind)
    return defaults | {name: checks[name](name, value) for name, value in given.items() if value is not None}


def check_call(given: Mapping[str, Any], many: bool = False) -> Any:
    """Check what can be checked without a pool."""
    kind = ManyOptions if many else CallOptions
    for keyword in given.keys() - _declared(kind)[0].keys():
        if keyword in ManyOptions.__annotations__:
            raise TypeError(f"{keyword!r} is an option of many-item calls only. If it is for fn, use functools.partial")
        raise TypeError(f"unknown option {keyword!r}. To pass keywords to fn, use functools.partial(fn, {keyword}=...)")
    return _check(kind, given)


def check_pool(given: Mapping[str, Any]) -> Config:
    for keyword in given.keys() - Config.__annotations__.keys():
        raise TypeError(f"Pool() got an unexpected keyword argument {keyword!r}")
    config: Config = _check(Config, given)
    _printable("name", given["name"])  # For it, None does not mean the default.
    if config["backend"] == "executor" and config["executor"] is None:
        raise ValueError('backend="executor" needs an executor= to run on')
    node = config["numa_node"]
    if (config["cpus"] or node is not None) and not _platform.LINUX:
        raise ValueError("cpus and numa_node need Linux")
    if node is not None:
        config["cpus"] = frozenset(config["cpus"] or _platform.allowed_cpus()) & _platform.numa_cpus(node)
        if not config["cpus"]:
            raise ValueError(f"numa_node {node} does not exist, or has none of the CPUs that this pool may use")
    return config
