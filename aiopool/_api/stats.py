"""A snapshot of what a pool has done and is doing."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from .._core.counters import StatsByName
from .._core.dispatcher import Dispatcher
from .._core.jobs import Group, Job, name_of
from .._shm import heap
from .runtime import Runtime

_COUNTERS = ("completed", "failed", "cancelled", "rejected", "wait_time", "run_time")


class Counts(dict[str, Any]):
    """Counters, readable as attributes or as a plain dict that is ready for JSON. A many-item call counts once.

    Attributes:
        queued: Calls that are waiting to start.
        running: Workers that have a job.
        completed: Calls that returned.
        failed: Calls that raised, timed out or lost their worker.
        cancelled: Calls that were cancelled, by their caller or by closing.
        rejected: Calls that got `Overloaded`.
        steals: Jobs that ran on a worker other than those they were meant for. Not kept by function.
        restarts: Worker processes that were replaced. Not kept by function.
        wait_time: Seconds that calls waited to start, in all.
        run_time: Seconds that workers spent on jobs, in all.
    """

    queued: int
    running: int
    completed: int
    failed: int
    cancelled: int
    rejected: int
    steals: int
    restarts: int
    wait_time: float
    run_time: float

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(Counts.__annotations__, 0))

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Stats(Counts):
    """The `Counts` of a whole pool since it was last opened, and the same in parts.

    Attributes:
        shared_bytes: Shared memory in use, by all the pools and arrays of this process.
        by_backend: For ``"thread"``, ``"process"`` and ``"executor"``, once they have been used.
        by_worker: For ``"thread-0"``, ``"process-1"`` and so on. Calls that never started are in none of these.
        by_function: For ``"module.qualname"``. Past 1,000 names on a worker, the rest count as ``"(other)"``.
    """

    shared_bytes: int
    by_backend: dict[str, Counts]
    by_worker: dict[str, Counts]
    by_function: dict[str, Counts]


def snapshot(runtime: Runtime) -> Stats:
    stats = Stats()
    stats.update(shared_bytes=heap.local.bytes_in_use(), by_backend={}, by_worker={})
    functions: defaultdict[str, Counts] = defaultdict(Counts)
    for backend, dispatcher in runtime.dispatchers.items():
        stats.by_backend[backend] = Counts()
        _add_dispatcher(dispatcher, stats, stats.by_backend[backend], functions)
    stats["by_function"] = dict(functions)
    return stats


def _add_dispatcher(dispatcher: Dispatcher, stats: Stats, backend: Counts, functions: defaultdict[str, Counts]) -> None:
    def add(field: str, amount: float, *parts: Counts) -> None:
        for counts in (stats, backend, *parts):
            counts[field] += amount

    def add_table(table: StatsByName, *parts: Counts) -> None:
        for name, counted in table.copy().items():
            for field in _COUNTERS:
                if amount := getattr(counted, field):
                    add(field, amount, functions[name], *parts)

    with dispatcher.lock:
        waiting = dispatcher.waiting.copy()
        running = [_name(slot.job) for slot in dispatcher.slots]
    add_table(dispatcher.unstarted)
    for slot, name in zip(dispatcher.slots, running, strict=True):
        worker = stats.by_worker[slot.name] = Counts()
        add_table(slot.stats.functions, worker)
        add_table(slot.stats.groups, worker)
        add("steals", slot.stats.steals, worker)
        add("restarts", slot.stats.restarts, worker)
        if name is not None:
            add("running", 1, functions[name], worker)
    for name, count in Counter(map(_name, waiting)).items():
        if name is not None:
            add("queued", count, functions[name])


def _name(call: Job | Group | None) -> str | None:
    """Return the name that a call is counted under. The pool's own jobs have none, nor has a job that just ended."""
    if call is None:
        return None
    if (group := call if isinstance(call, Group) else call.spec.group) is not None:
        return group.name
    fn = call.fn  # type: ignore[union-attr]
    return None if fn is None else name_of(fn)
