"""A job and its states. Only the methods of `Job` change a job's state.

QUEUED ──claim, start──────────────▶ RUNNING ──finish──▶ ENDED
 │ ▲ └───reserve──▶ BATCHED ──start──▶ ▲ │                 ▲
 │ └─────requeue───────┴─────────────────┘                 │
 └───────drop──────────────────────────────────────────────┘

A request to stop is no state: a job that gets one goes on through these, and its caller gets the reason.
"""

from __future__ import annotations

import asyncio
import enum
import functools
import math
from collections.abc import Callable
from contextvars import Context
from time import perf_counter
from typing import TYPE_CHECKING, Any

from .._errors import PoolClosed
from .queues import Queue


class State(enum.Enum):
    QUEUED = enum.auto()  # Also a new job, until the dispatcher has taken it.
    BATCHED = enum.auto()  # A worker has it behind another job. It may still be taken back.
    RUNNING = enum.auto()  # It is a worker's next or current job, or its result is on the way.
    ENDED = enum.auto()


QUEUED, BATCHED, RUNNING, ENDED = State  # Globals are quicker to read than an enum's members.
CANCELLED = asyncio.CancelledError()  # The reason to stop a job, when nobody is to get an error for it.


def counts_as_cancelled(reason: BaseException) -> bool:
    return reason is CANCELLED or isinstance(reason, PoolClosed)


class WorkerSet:
    """A set of workers that can change while jobs wait."""

    def __init__(self) -> None:
        self.mask = 0  # Under the dispatcher's lock.


_NOBODY = WorkerSet()


class Spec:
    """What decides when and where a job runs. Calls with equal options share one."""

    def __init__(self, waiting: set[Any], options: dict[str, Any], group: Group | None = None) -> None:
        # The jobs that are QUEUED or BATCHED. Removing one is atomic, so `claim` and `drop` cannot both succeed.
        self.waiting = waiting
        self.timeout: float | None = options["timeout"]
        self.queue_timeout: float | None = options["queue_timeout"]
        self.kill_grace: float = options["kill_grace"]
        self.priority: int = options["priority"]
        self.affinity: int | None = options["affinity"]
        self.hint: int = options["hint"]  # A mask of workers.
        self.pinned = False  # No worker outside the hint may run its jobs.
        self.excluded = _NOBODY  # Workers that get its jobs only if no other may.
        self.finishes_if_cancelled = False  # Only its timeout, or the end of the pool, starts its grace.
        self.group, self.bulk = group, group is not None
        self.runner = False  # Its jobs yield when other work waits. They return (again, cost model, times of steals).
        # Its jobs can go to the back of their loop's queue without the lock.
        placed = self.priority or self.hint or self.affinity is not None
        self.plain = not (placed or self.bulk or self.queue_timeout is not None)


class Job:
    """One call of a function on a worker. Its transitions are made under the dispatcher's lock, unless they say so."""

    FIELDS = ("fn", "args", "spec", "context", "queue", "queued_at", "state", "worker", "stop", "value", "error")
    if not TYPE_CHECKING:
        __slots__ = ()  # Subclasses have them, as some are futures too.

    fn: Any
    args: Any
    spec: Spec
    context: Any  # The caller's. Jobs may share one, so run in a copy.
    queue: Queue[Job]  # Set by the dispatcher.
    queued_at: float
    state: State
    worker: int | None  # The one that has it or has run it.
    stop: BaseException | None  # Why it should stop. It outranks `value` and `error`.
    value: Any  # Set by `finish`, like the next.
    error: BaseException | None

    def prepare(self, fn: object, args: tuple[Any, ...], spec: Spec, context: Context) -> None:
        """Stands in for ``__init__``, which is the future's."""
        self.fn = fn
        self.args = args
        self.spec = spec
        self.context = context
        self.queued_at = perf_counter()
        self.state = QUEUED
        self.worker = self.stop = None

    def claim(self, worker: int) -> bool:
        """Start a job that came out of a queue, unless it has been dropped. It needs no lock."""
        try:
            self.spec.waiting.remove(self)
        except KeyError:
            return False
        self.worker = worker
        self.state = RUNNING
        return True

    def reserve(self, worker: int) -> None:
        assert self.state is QUEUED
        self.worker = worker
        self.state = BATCHED

    def start(self, worker: int) -> None:
        """Start a job that nobody else can claim: a new one, or the next of a batch."""
        assert self.state is QUEUED or self.state is BATCHED
        self.spec.waiting.discard(self)
        self.worker = worker
        self.state = RUNNING

    def requeue(self) -> None:
        """Wait again. The job's function has not begun, or it is a runner that has yielded."""
        assert self.state is BATCHED or self.state is RUNNING
        self.worker = None
        self.state = QUEUED
        self.spec.waiting.add(self)

    def request_stop(self, reason: BaseException) -> bool:
        """Return whether this is the first reason, which is the one that counts."""
        if first := self.stop is None:
            self.stop = reason
        return first

    def drop(self, reason: BaseException) -> bool:
        """End a job if it is queued, and return whether it was. It stays in its queue, where `claim` will fail."""
        if self.state is not QUEUED:
            return False
        try:
            self.spec.waiting.remove(self)
        except KeyError:
            return False
        self.request_stop(reason)
        self.value = self.error = None
        self.state = ENDED
        return True

    def finish(self, value: Any, error: BaseException | None) -> None:
        """It needs no lock, as a running job is its worker's."""
        assert self.state is RUNNING
        self.value = value
        self.error = error
        self.state = ENDED

    def is_waiting(self) -> bool:
        return self in self.spec.waiting

    @property
    def failure(self) -> BaseException | None:
        return self.error if self.stop is None else self.stop

    def failed_at(self, item: int) -> None:
        """Note how far a worker process had got with a chunk."""

    def deliver(self) -> None:
        """Hand over the outcome, on the job's loop if any. A timeout or a closing pool calls it early, and again."""
        raise NotImplementedError

    def abandon(self) -> None:
        """The job's loop has closed."""


class Part(Job):
    """A job of a many-item call or of the pool itself. It is delivered to a callback, once it has really ended."""

    __slots__ = (*Job.FIELDS, "__weakref__", "item", "on_end", "tag")

    def __init__(self, on_end: Callable[[Part], None], tag: Any = None) -> None:
        self.on_end, self.tag = on_end, tag
        self.item: int | None = None  # If it is a chunk that has failed in a process: the last item that began, or -1.

    def failed_at(self, item: int) -> None:
        self.item = item

    def deliver(self) -> None:
        if self.spec.group is not None:
            self.spec.group.parts.discard(self)
        self.on_end(self)
        self.fn = self.args = None  # It may stand in a queue for a while yet.


class Group:
    """The parts of one many-item call. Its fields are under the dispatcher's lock."""

    def __init__(self, name: str | None, timeout: float | None = None, queue_timeout: float | None = None) -> None:
        self.name = name  # None for the pool's own work, which is not counted.
        self.timeout = timeout  # For the call as a whole.
        self.queue_timeout = math.inf if queue_timeout is None else queue_timeout
        self.expires = math.inf  # That long after its first part was queued.
        self.parts: set[Job] = set()  # Those not yet delivered. Its loop removes them, so copy it to iterate.
        self.first_worker: int | None = None  # Where its first part started.
        self.timed_from = math.inf
        self.stop: BaseException | None = None
        self.mailbox: object = None
        self.holds_pool = True  # Written by its loop. `aclose` waits for it even while it has no parts.
        self.code_version = 0  # Written by the backend: that of the caller's modules when the first part was sent.
        self.weight = 0  # Written by the backend: bytes that the latest part carried there and back.

    def start_clock(self, now: float) -> None:
        self.timed_from = min(self.timed_from, now)


def name_of(fn: Any) -> str:
    """Return the name under which a callable appears in errors, statistics and traces."""
    try:
        return f"{fn.__module__}.{fn.__qualname__}"
    except Exception:
        return name_of(fn.func if isinstance(fn, functools.partial) else type(fn))


def label(job: Job) -> str:
    group = job.spec.group
    return name_of(job.fn) if group is None else group.name or "the pool's own set-up"
