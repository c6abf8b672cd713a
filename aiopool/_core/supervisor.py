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
        self.dozing = True  # No tick is due. Whoever adds work under an engine's lock then calls `rouse`.
        self.handlers: dict[int, Callable[[], object]] = {}  # By descriptor.
        self.running = True
        self.due = 0.0  # When the next tick should begin.
        self.thread: threading.Thread | None = None
        self._name, self._tick, self._finish = name, tick, finish
        self._errands: deque[Callable[[], object]] = deque()  # Any thread appends, finalizers too.

    def start(self) -> None:
        with contextlib.ExitStack() as opened:
            self.watchlist = _platform.Watchlist()
            opened.callback(self.watchlist.close)
            self._bell, self._clapper = (opened.enter_context(_platform.private(end)) for end in socket.socketpair())
            self._clapper.setblocking(False)
            self.watch(self._bell.fileno(), self._answer)
            thread = threading.Thread(target=self._run, name=f"{self._name}-supervisor", daemon=True)
            thread.start()
            self.thread, self._resources = thread, opened.pop_all()

    def watch(self, fd: int, handler: Callable[[], None]) -> None:
        self.handlers[fd] = handler
        self.watchlist.register(fd, _platform.READABLE)

    def unwatch(self, fd: int) -> None:
        if self.handlers.pop(fd, None) is not None:
            self.watchlist.unregister(fd)

    def rouse(self) -> None:
        self.dozing = False
        try:
            if self.thread is not None:
                self._clapper.send(b"!")
        except OSError:  # It is ringing already, or the pool has closed.
            pass

    def defer(self, errand: Callable[[], object]) -> None:
        """Run something on this thread. Takes no lock, so a finalizer may call it."""
        self._errands.append(errand)
        self.rouse()

    def _answer(self) -> None:
        self._bell.recv(4096)
        while self._errands:
            self._guard(self._errands.popleft())

    def _guard(self, step: Callable[[], object]) -> None:
        try:
            step()
        except BaseException:  # Every timeout and every death depends on this thread.
            _log.exception("Error on the supervisor's thread")

    def _round(self) -> None:
        # Doze before looking. Otherwise: 1. we find no work; 2. a caller adds some and sees us awake; 3. we doze.
        self.dozing = True
        busy = True
        try:
            busy = self._tick(perf_counter())
        finally:
            if busy:
                self.dozing = False

    def serve(self, timeout: float | None) -> None:
        """Wait once for the descriptors, and call their handlers."""
        ready = [(fd, self.handlers.get(fd)) for fd, _ in self.watchlist.poll(timeout, 64)]
        for fd, handler in ready:
            if handler is not None and self.handlers.get(fd) is handler:  # An earlier one may have reused the number.
                self._guard(handler)

    def _run(self) -> None:
        _platform.tune_thread("aiopool-watch", None, None)
        while self.running:
            if self.dozing:
                self.due = 0.0
            elif not self.due:
                self.due = perf_counter() + TICK
            self.serve(max(self.due - perf_counter(), 0) if self.due else None)
            if self.due and perf_counter() >= self.due:
                self._guard(self._round)
                self.due = 0.0
        try:
            self._finish()
        finally:
            self._errands.clear()
            self._resources.close()
