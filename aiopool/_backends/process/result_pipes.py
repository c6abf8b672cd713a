"""Decides who reads each worker's results: the loop that sent its batch or, failing that, the supervisor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextvars import Context

from ... import _platform
from ..._core.jobs import Job
from ..._core.mailbox import LoopMailbox
from ..._core.scheduler import Scheduler
from ..._core.supervisor import Supervisor
from ..._worker.protocol import ANSWERED
from .worker_process import WorkerProcess


class _Reader:
    """The result pipes that one loop watches."""

    def __init__(self, mailbox: LoopMailbox) -> None:
        self.mailbox, self.watchlist = mailbox, _platform.Watchlist()
        self.active = True  # Set by the loop when it reads, and cleared by each tick.
        # The mailbox's `drains` when the loop left results unread. Until that rises, the loop is blocked.
        self.blocked_at = -1


class ResultPipes:
    """Use it under the dispatcher's lock. ``read(process, mailbox)`` reads a pipe, on that mailbox's loop if any."""

    def __init__(
        self,
        supervisor: Supervisor,
        scheduler: Scheduler[Job],
        read: Callable[[WorkerProcess, LoopMailbox | None], bool],
    ) -> None:
        self._supervisor, self._scheduler, self.read = supervisor, scheduler, read
        self._processes: dict[int, WorkerProcess] = {}  # By result pipe.
        self._readers: dict[LoopMailbox, _Reader] = {}
        self._latest: WorkerProcess | None = None  # Who was last sent a batch.

    def add(self, process: WorkerProcess) -> None:
        self._processes[process.results_fd] = process
        self._supervisor.handlers[process.results_fd] = functools.partial(self.read, process, None)

    def remove(self, process: WorkerProcess) -> None:
        self.watch(process, None)
        del self._supervisor.handlers[process.results_fd], self._processes[process.results_fd]

    def route(self, process: WorkerProcess, mailbox: LoopMailbox | None) -> None:
        """Have a loop read a process's results, if it can."""
        reader = self._readers.get(mailbox)  # type: ignore[arg-type]
        blocked = reader is None or reader.blocked_at == reader.mailbox.drains
        watchlist = self._supervisor.watchlist if blocked else reader.watchlist  # type: ignore[union-attr]
        if process.watchlist is not watchlist:
            self.watch(process, watchlist)
        self._latest = process

    def watch(self, process: WorkerProcess, watchlist: _platform.Watchlist | None) -> None:
        if process.watchlist is not None:
            with contextlib.suppress(FileNotFoundError, KeyError):  # Ctrl-C may have cut the last call short.
                process.watchlist.unregister(process.results_fd)
        process.watchlist = watchlist
        if watchlist is not None:
            watchlist.register(process.results_fd, _platform.READABLE)

    def add_loop(self, mailbox: LoopMailbox) -> None:
        if mailbox.loop is not None and (loop := mailbox.loop()) is not None:
            try:
                reader = self._readers[mailbox] = _Reader(mailbox)
            except OSError:  # Out of descriptors. The supervisor reads for this loop.
                return
            Context().run(loop.add_reader, reader.watchlist.fileno(), self._on_readable, reader)

    def remove_loop(self, mailbox: LoopMailbox) -> None:
        if (reader := self._readers.pop(mailbox, None)) is None:
            return
        self._take_over(reader)
        loop, watchlist = mailbox.loop and mailbox.loop(), reader.watchlist

        def close() -> None:
            loop.remove_reader(watchlist.fileno())  # type: ignore[union-attr]
            watchlist.close()

        try:
            loop.call_soon_threadsafe(close)  # type: ignore[union-attr]
        except (RuntimeError, AttributeError):  # The loop has closed, or is gone.
            watchlist.close()

    def tick(self) -> None:
        for reader in self._readers.values():
            if not reader.active and reader.watchlist.poll(0, 1):
                reader.blocked_at = reader.mailbox.drains
                self._take_over(reader)
            reader.active = False

    def _take_over(self, reader: _Reader) -> None:
        for process in self._processes.values():
            if process.watchlist is reader.watchlist:
                self.watch(process, self._supervisor.watchlist)

    def collect(self, mailbox: LoopMailbox) -> bool:
        """For `LoopMailbox.stay_awake`: read the latest batch's results, and return whether any has come."""
        if (process := self._latest) is None or process.slot.job is None:
            return True
        return process.page[ANSWERED] >= process.serial and self.read(process, mailbox)

    def _on_readable(self, reader: _Reader) -> None:
        """Runs on a loop, without the lock."""
        reader.active, only, scheduler = True, self._latest, self._scheduler
        # With one worker busy there is no need to ask which has answered.
        if only and scheduler.idle | only.slot.bit == scheduler.everyone and self.read(only, reader.mailbox):
            return
        for fd, _ in reader.watchlist.poll(0, 16):
            if (process := self._processes.get(fd)) is not None:
                self.read(process, reader.mailbox)
