"""The one thread of a pool that watches clocks and descriptors. It sleeps for good when there is no work."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter

from .. import _platform

TICK = 0.01  # Seconds between rounds while there is work. It bounds how late a timeout or a take-back is.

_log = logging.getLogger("aiopool")


class Supervisor:
    def __init__(self, name: str, tick: Callable[[float], bool], finish: Callable[[], None]) -> None:
        """``tick(now)`` returns whether to tick again soon. ``finish`` is the last thing that the thread does."""
        self.asleep = True  # No tick is due. Whoever adds work under a dispatcher's lock then calls `wake`.
        self.handlers: dict[int, Callable[[], object]] = {}  # By descriptor.
        self.running = True
        self.due = 0.0  # When the next tick should begin.
        self.thread: threading.Thread | None = None
        self._name, self._tick, self._finish = name, tick, finish
        self._tasks: deque[Callable[[], object]] = deque()  # Any thread appends, finalizers too.

    def start(self) -> None:
        with contextlib.ExitStack() as opened:
            self.watchlist = _platform.Watchlist()
            opened.callback(self.watchlist.close)
            self._wakeups, self._waker = (opened.enter_context(_platform.private(end)) for end in socket.socketpair())
            self._waker.setblocking(False)
            self.watch(self._wakeups.fileno(), self._run_tasks)
            thread = threading.Thread(target=self._run, name=f"{self._name}-supervisor", daemon=True)
            thread.start()
            self.thread, self._resources = thread, opened.pop_all()

    def watch(self, fd: int, handler: Callable[[], None]) -> None:
        self.handlers[fd] = handler
        self.watchlist.register(fd, _platform.READABLE)

    def unwatch(self, fd: int) -> None:
        if self.handlers.pop(fd, None) is not None:
            self.watchlist.unregister(fd)

    def wake(self) -> None:
        self.asleep = False
        try:
            if self.thread is not None:
                self._waker.send(b"!")
        except OSError:  # It has wake-ups enough, or the pool has closed.
            pass

    def defer(self, task: Callable[[], object]) -> None:
        """Run something on this thread. Takes no lock, so a finalizer may call it."""
        self._tasks.append(task)
        self.wake()

    def _run_tasks(self) -> None:
        self._wakeups.recv(4096)
        while self._tasks:
            self.guard(self._tasks.popleft())

    def guard(self, step: Callable[[], object]) -> None:
        try:
            step()
        except BaseException:  # Every timeout and every death depends on this thread.
            _log.exception("Error on the supervisor's thread")

    def _round(self) -> None:
        # Set it before looking. Otherwise: 1. we find no work; 2. a caller adds some and sees us awake; 3. we sleep.
        self.asleep = True
        busy = True
        try:
            busy = self._tick(perf_counter())
        finally:
            if busy:
                self.asleep = False

    def serve(self, timeout: float | None) -> None:
        """Wait once for the descriptors, and call their handlers."""
        ready = [(fd, self.handlers.get(fd)) for fd, _ in self.watchlist.poll(timeout, 64)]
        for fd, handler in ready:
            if handler is not None and self.handlers.get(fd) is handler:  # An earlier one may have reused the number.
                self.guard(handler)

    def _run(self) -> None:
        _platform.tune_thread("aiopool-watch", None, None)
        while self.running:
            if self.asleep:
                self.due = 0.0
            elif not self.due:
                self.due = perf_counter() + TICK
            self.serve(max(self.due - perf_counter(), 0) if self.due else None)
            if self.due and perf_counter() >= self.due:
                self.guard(self._round)
                self.due = 0.0
        try:
            self._finish()
        finally:
            self._tasks.clear()
            self._resources.close()
