"""Jobs, the options that they share, and the ways in which their outcomes are delivered."""

from __future__ import annotations

import asyncio
import functools
import itertools
import math
import threading
from collections.abc import Callable
from contextvars import Context
from time import perf_counter
from typing import TYPE_CHECKING, Any

from .._errors import PoolClosed
from .._pickling import codec
from .._pickling.pack_state import Amend, Mode, PackState, TooHeavy

if TYPE_CHECKING:
    from .engine import Engine
    from .queues import Queue
    from .slots import WorkerSlot

# Why a job was stopped, when nobody is to get an error for it.
CANCELLED = asyncio.CancelledError()


def counts_as_cancelled(reason: BaseException) -> bool:
    return reason is CANCELLED or isinstance(reason, PoolClosed)


class Spec:
    """A call's checked options. Calls with equal options share one."""

    def __init__(
        self,
        engine: Engine,
        waiting: set[Any],
        kill_grace: float,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        priority: int = 0,
        hint: int = 0,
        affinity: int | None = None,
        *,
        group: Group | None = None,
        runner: bool = False,
    ) -> None:
        self.engine = engine
        # Holds the jobs that have not started. Whoever removes a job from it owns that job, with or without the lock.
        self.waiting = waiting
        self.kill_grace, self.timeout, self.queue_timeout = kill_grace, timeout, queue_timeout
        self.finishes_if_cancelled = False  # Only its timeout, or the end of the pool, starts its grace.
        self.priority, self.affinity = priority, affinity
        self.hint = hint  # A mask of workers.
        self.pinned = False  # The hint is a wall.
        self.group, self.bulk = group, group is not None
        self.runner = runner  # Its jobs return (again, cost_model, times of steals), and yield when other work waits.
        # Its jobs can go to the back of their loop's queue without the lock.
        self.plain = not (priority or hint) and affinity is None and queue_timeout is None and group is None


class Job:
    """One call of a function on a worker.

    Its fields are set by `Engine.launch` or `prepare`. There is no ``__init__``, as that would cost a tenth of a job.
    """

    FIELDS = ("fn", "args", "spec", "context", "queue", "queued_at", "seat", "stop", "value", "error")
    if not TYPE_CHECKING:
        __slots__ = ()

    fn: Any
    args: Any
    spec: Spec
    context: Any  # The caller's. Jobs may share one, so run in a copy.
    queue: Queue[Job]
    queued_at: float
    seat: WorkerSlot | None  # Set once a worker has it, started or not.
    stop: BaseException | None  # Why it should stop. It outranks `value` and `error`.
    value: Any
    error: BaseException | None

    def prepare(self, fn: object, args: tuple[Any, ...], spec: Spec, context: Context) -> None:
        self.fn, self.args, self.spec, self.context, self.queued_at = fn, args, spec, context, perf_counter()
        self.seat = self.stop = self.value = self.error = None

    def is_waiting(self) -> bool:
        return self in self.spec.waiting

    def claim(self) -> bool:
        """Take a job that has not started. Of all who try, with or without the lock, exactly one succeeds."""
        try:
            self.spec.waiting.remove(self)
        except KeyError:
            return False
        return True

    def failed_at(self, item: int) -> None:
        """Note how far a worker process had got with a chunk."""

    def deliver(self) -> None:
        """Hand over the outcome, on the job's loop if it has one. A job that timed out gets a second call."""
        raise NotImplementedError

    def abandon(self) -> None:
        """The job's loop has closed."""


class LoopJob(asyncio.Future[Any], Job):
    """A job that is its own future, so that cancelling the one stops the other at once."""

    __slots__ = (*Job.FIELDS, "lingering")

    # Set by `cancel`. If the job can still write to the caller's arrays, a future for when it no longer can.
    lingering: asyncio.Future[None] | None

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        self.lingering = self.get_loop().create_future() if self.spec.engine.stop(self, CANCELLED) else None
        return super().cancel(msg)

    def deliver(self) -> None:
        if self.stop is not None:
            self._deliver_stop(self.stop)
            return
        if self.error is None:
            self.set_result(self.value)
        else:
            self.set_exception(self.error)
        self.fn = self.args = self.context = self.value = self.error = None

    def _deliver_stop(self, reason: BaseException) -> None:
        if not self.done():
            self.lingering = None
            if counts_as_cancelled(reason):
                super().cancel()
            else:
                self.set_exception(reason)
        elif self.cancelled() and self.lingering is not None and not self.lingering.done():
            self.lingering.set_result(None)
        if self.seat is None or self.seat.job is not self:
            self.args = self.value = self.error = None
        if self.seat is None:  # It may stand in its queue for a while yet.
            self.fn = self.context = None

    def abandon(self) -> None:
        self.lingering = None
        try:
            super().cancel()
        except RuntimeError:  # It is cancelled, but its callbacks have no loop to run on.
            pass


class Part(Job):
    """A job of a many-item call or of the pool itself, delivered to a callback once it has really ended."""

    __slots__ = (*Job.FIELDS, "__weakref__", "item", "on_end", "tag")

    on_end: Callable[[Part], None]
    tag: Any
    item: int | None  # If it is a chunk that has failed in a process: the last item that began, or -1.

    def failed_at(self, item: int) -> None:
        self.item = item

    def deliver(self) -> None:
        if self.spec.group is not None:
            self.spec.group.parts.discard(self)
        self.on_end(self)
        self.fn = self.args = None  # It may stand in a queue for a while yet.

    @property
    def failure(self) -> BaseException | None:
        return self.error if self.stop is None else self.stop


class Group:
    """What an engine knows about a many-item call."""

    def __init__(self, name: str | None, timeout: float | None = None, queue_timeout: float | None = None) -> None:
        self.name = name  # None for the pool's own errands, which are not counted.
        self.timeout = timeout  # For the call as a whole.
        self.queue_timeout = math.inf if queue_timeout is None else queue_timeout
        self.expires = math.inf  # Under the engine's lock. That long after its first part was queued.
        self.parts: set[Job] = set()  # Those not yet delivered. Copy it to iterate.
        self.began = 0.0  # Under the engine's lock. When its first part started.
        self.seat: WorkerSlot | None = None  # Where that was.
        self.timed_from = math.inf  # Under the engine's lock. The same, unless an executor kept that part waiting.
        self.stop: BaseException | None = None  # Under the engine's lock.
        self.code_version = 0  # That of the modules when its first part went to a worker process.
        self.weight = 0  # Bytes that the latest part carried there and back.
        self.holds_pool = True  # `aclose` waits for it even while it has no parts.
        self.owner: object = None


_tokens = itertools.count(1)
_RESEND_LIMIT = 8 << 10  # Bytes of pickle. Up to here, unpacking with every job is cheaper than a round of forgetting.


class CachedCallable:
    """A callable that many jobs share. It is packed once, and if it is large each worker keeps it."""

    def __init__(self, target: Callable[..., Any], name: str, mode: Mode, *, registered: bool = False) -> None:
        self.target, self.mode, self.registered = target, mode, registered
        self.__module__, _, self.__qualname__ = name.rpartition(".")
        self.token = next(_tokens)
        self.keep = registered
        self.packing: PackState | None = None  # Under self._lock.
        self.result_sizes: list[int] = []  # Of the arrays that each call is declared to return.
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        return self.target(*args)

    def pack(self, budget: float = math.inf, remote: bool = False, amend: Amend | None = None) -> PackState:
        if self.packing is None:
            if not self._lock.acquire(blocking=budget == math.inf):
                raise TooHeavy
            try:
                if self.packing is None:
                    packing = PackState(self.mode, budget=budget, remote=remote, amend=amend)
                    packing.snapshot = self.registered
                    codec.pack(self.target, packing, _RESEND_LIMIT)
                    copies = packing.size if self.mode is Mode.COPIED else 0
                    self.keep |= max(codec.pickle_length(packing.payload), copies) > _RESEND_LIMIT
                    for lease in packing.leases.values() if self.registered else ():
                        lease.exposed = not lease.shared  # A forked child can still call the handle.
                    self.packing = packing
            finally:
                self._lock.release()
        return self.packing


def name_of(fn: Any) -> str:
    """Return the name under which a callable appears in errors, statistics and traces."""
    try:
        return f"{fn.__module__}.{fn.__qualname__}"
    except Exception:
        return name_of(fn.func if isinstance(fn, functools.partial) else type(fn))


def label(job: Job) -> str:
    group = job.spec.group
    return name_of(job.fn) if group is None else group.name or "the pool's own set-up"
