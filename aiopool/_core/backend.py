"""What a dispatcher asks of the workers behind it."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any, Protocol

from .jobs import Job
from .mailbox import LoopMailbox
from .slots import WorkerSlot


class Backend(Protocol):
    """Runs jobs, and decides nothing about which. It reads slots, and reports through the dispatcher's methods.

    All but `tick`, `close`, `remember` and `forget` are called under the dispatcher's lock, and must not block. A
    backend needs only the methods that raise `NotImplementedError` here.
    """

    kind: str
    copies: bool = False  # Workers get copies of a job's arguments.
    claims_ranges: bool = True  # Workers can share a table of ranges.
    chunk_time: float = 0.002  # Seconds of work in a chunk of `map`: fifty times what it costs to send one.
    batch_limit: int = 1  # The most jobs that `send` takes at once.

    def start(self, slot: WorkerSlot) -> None:
        """Begin to start a worker. That ends in `Dispatcher.worker_ready` or `worker_gone`."""
        raise NotImplementedError

    def send(self, slot: WorkerSlot, job: Job) -> None:
        """Have a free worker run the slot's job, and then its batch."""
        raise NotImplementedError

    def take_back(self, slot: WorkerSlot) -> int:
        """Keep the rest of a batch from starting. Returns how many jobs, from its end, now never will."""
        return 0

    def running(self, slot: WorkerSlot, now: float) -> tuple[Job, float] | None:
        """Return the job that has reached the worker, and the time from which its timeout counts."""
        raise NotImplementedError

    def ask_to_yield(self, slot: WorkerSlot) -> None:
        """Have a runner return after its block."""
        raise NotImplementedError

    def signal_stop(self, slot: WorkerSlot, job: Job) -> bool:
        """Have `cancelled` say so in the slot's last job. Returns whether its caller has to wait for it to end."""
        return False

    def interrupt(self, slot: WorkerSlot, job: Job) -> bool:
        """The job's grace is over. Returns false to be asked again."""
        raise NotImplementedError

    def kill(self, slot: WorkerSlot) -> None:
        """Its second grace is over too."""

    def add_loop(self, mailbox: LoopMailbox) -> None:
        """A loop has begun to use the pool. This runs on that loop."""

    def remove_loop(self, mailbox: LoopMailbox) -> None:
        """That loop has no more work here."""

    def remember(self, cached: Any, everywhere: bool) -> None:
        """Have new workers load a handle's `CachedCallable` before they take its calls, or all those that lack it."""

    def forget(self, token: int, collect: bool) -> list[Future[None]]:
        """Have the workers drop a `CachedCallable`. Returns futures for those that can do so at once."""
        return []

    def tick(self, now: float, busy: bool) -> bool:
        """Follows each of the dispatcher's ticks, on the supervisor's thread. Returns whether to tick again."""
        return busy

    def close(self) -> None:
        """End the workers and wait for that, on the supervisor's thread."""
        raise NotImplementedError
