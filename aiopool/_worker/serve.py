"""The job loop of a worker process."""

from __future__ import annotations

import contextlib
import functools
import gc
import marshal
import math
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from io import FileIO
from time import perf_counter
from types import FrameType
from typing import Any

from .. import _platform
from .._env import call_settings
from .._env.caller_env import CallerEnv
from .._pickling import codec, copies, generators, guards, modules
from .._pickling.pack_state import Payload
from .._shm import heap, segments
from . import bodies, context, forks, importlib_bootstrap, own_globals, protocol, signals
from .channel import Channel
from .execute import execute
from .forwarding import forward_tracking
from .job_env import JobEnv
from .protocol import ANSWERED, ITEM, LENGTH, SERIAL, STARTED, STOP, WANTED, Outcome, Request, Settings

_IMPORT_FILES = "<frozen importlib._bootstrap>", importlib_bootstrap.__file__
_TIDY_AFTER = 1000  # Milliseconds of idleness.


class ProcessWorker(context.Worker):
    def __init__(self, index: int, settings: Settings, fds: list[int]) -> None:
        super().__init__(index, context.EVERY_POOL)
        for fd in fds:
            os.set_inheritable(fd, False)
        self._jobs, self._tickets = (_platform.private(FileIO(fd, "r")) for fd in fds[:2])
        _platform.die_with(fds[2])
        _platform.tune_thread(f"{settings.name}-p{index}", None, None)
        self._settings = settings
        results, control = _platform.private(FileIO(fds[3], "w")), _platform.private(socket.socket(fileno=fds[4]))
        self._channel = heap.allocator = Channel(results, control)
        self.page = memoryview(self._channel.await_grant(False)[0]).cast("B").cast("d")
        self._job_env = JobEnv(self._channel, settings)
        self._incoming = select.poll()
        self._incoming.register(self._jobs, select.POLLIN)
        self._context = copy_context()  # What every job starts from.
        self._spoiled = False  # It must be replaced after the job in hand.
        self._untidy = False  # A job has left a view of shared memory alive.
        self.callables = {}
        modules.importing = self._off_the_clock
        signal.signal(protocol.INTERRUPT, self._interrupt)
        signals.default_in_children()
        context.occupy_process(self)
        generators.reseed_globals()
        importlib_bootstrap.report = self._report_imports
        importlib_bootstrap.when_imported("decimal", self._job_env.follow_decimal)
        track = functools.partial(forward_tracking, self._channel)
        importlib_bootstrap.when_imported("multiprocessing.resource_tracker", track)

    def close(self) -> None:
        super().close()
        self._job_env.flush()
        self._channel.close()
        for end in self._jobs, self._tickets:
            end.close()

    def cancelled(self) -> bool:
        return bool(self.page[STOP] == self.page[SERIAL])

    def _report_imports(self, names: list[str]) -> None:
        if not self._channel.results.closed:
            self._channel.tell(protocol.IMPORTED, marshal.dumps(names))

    def wanted(self) -> bool:
        return bool(self.page[WANTED])

    def _interrupt(self, signum: int, frame: FrameType | None) -> None:
        if self.interruptible and self.cancelled():
            self.interruptible = False
            while frame is not None:  # A package that is cut off in mid-import can stay broken for every later job.
                self._spoiled |= frame.f_code.co_filename in _IMPORT_FILES
                frame = frame.f_back
            self._channel.exchange.interrupt()

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        started, began = self.page[STARTED], perf_counter()
        self.page[STARTED] = min(started, began) + protocol.IMPORT_ALLOWANCE
        try:
            yield
        finally:
            self.page[STARTED] = started + perf_counter() - began

    def boot(self, initializers: Sequence[Callable[[], object]]) -> Any:
        """Returns the globals and class attributes that the initializers assigned."""
        importlib_bootstrap.flush()
        for name in self._settings.preload:  # Already done, unless the fork server failed to. Then this says why.
            modules.load(name)

        def call() -> None:
            for initializer in initializers:
                with forks.ParentOnly():
                    bodies.settle(initializer())

        try:
            with copies.keeping_assigned() as by_class:
                by_module = own_globals.initialize(call)
        finally:
            guards.after_setup()
        self._job_env.keep_changes()
        signals.undo.clear()
        guards.standing += guards.current.guards
        self.own_settings = call_settings.read(copy_context())
        self._context = call_settings.without_settings(copy_context())
        return (by_module, by_class) if initializers else None

    def serve(self) -> None:
        own_globals.watch()
        while (message := self._receive()) is not None:
            serial, news, requests = message
            left = len(requests)
            for request in requests:
                left -= 1
                more = self._run(serial, news, request, left > 0)
                if not self._job_env.settings.is_current():
                    self._job_env.restore()
                if not more:
                    break
                serial, news = serial + 1, None

    def _receive(self) -> Any:
        deadline = perf_counter() + self._settings.spin
        while not self._incoming.poll(0) and perf_counter() < deadline:
            os.sched_yield()
        if self._untidy:
            self._tidy()
        data = b""
        while chunk := self._jobs.read(65536):
            data += chunk
            if len(data) >= LENGTH.size and len(data) == LENGTH.size + LENGTH.unpack_from(data)[0]:
                message = marshal.loads(data[LENGTH.size :])
                if len(message) == 2:  # Too long for the pipe: this is its slot and length.
                    message = marshal.loads(memoryview(self._channel.borrow(message[0], False)).cast("B")[: message[1]])
                return message
        return None

    def _tidy(self) -> None:
        """While idle, report the views that only cycles kept alive, and those that a job's threads drop later."""
        threads = 0
        while self._untidy and not self._incoming.poll(_TIDY_AFTER):
            if threads != (threads := threading.active_count()):
                with self._off_the_clock():
                    gc.collect()
            self._channel.report_holdings()
            self._untidy = threads > 1 and len(self._channel.kept) > 1

    def _run(self, serial: int, news: tuple[Payload, list[Any]] | None, request: Request, more: bool) -> bool:
        """Run one job and send its outcome. Returns whether we own the next job of the batch."""
        page, channel = self.page, self._channel
        start = page[STARTED] = perf_counter()
        page[ITEM] = -1.0
        page[SERIAL] = serial
        if news is not None:
            importlib_bootstrap.learn(news[1])
            self._job_env.adopt(CallerEnv(*codec.unpack(news[0])))
        succeeded, payload, end = execute(self, self._context.copy(), request, codec.pack_reply)
        if signals.undo:
            signals.restore()
        if own_globals.lent:
            own_globals.take_back()
        self._job_env.flush()
        replace = ""
        if self._spoiled or channel.broken:
            replace = "an import was interrupted" if self._spoiled else "it could not map shared memory"
        elif (limit := self._settings.max_memory) is not None and _memory_in_use() > limit:
            replace = protocol.OVER_MEMORY
        page[STARTED] = math.inf
        # Take the next ticket before sending this result. Otherwise: 1. the pool takes our tickets back; 2. it
        # reads this result and sends a new batch; 3. we take a ticket of that batch and run a job of the old one.
        more = more and not replace and bool(self._tickets.read(1))
        if succeeded and type(payload) is bytes and not (channel.changed or replace):
            channel.send(protocol.VALUE, payload, start, end)
        else:
            with channel.exchange:
                changes, sizes, channel.sizes = channel.holdings(), channel.sizes, []
                self._untidy |= any(key in channel.kept for key, _ in changes) or len(channel.kept) > 1
                outcome = tuple(Outcome(succeeded, payload, changes, sizes, replace, page[ITEM]))
                channel.send(protocol.OUTCOME, marshal.dumps(outcome), start, end)
        page[ANSWERED] = serial
        self.spares = ()
        return more


def _memory_in_use() -> int:
    """Ordinary arrays that came through shared memory count as the worker's own, for as long as it keeps them."""
    return _platform.private_bytes() + sum(lease.arena.slot for lease in segments.in_users_hands() if not lease.shared)


def main(index: int, settings: Settings, fds: list[int]) -> None:
    worker = ProcessWorker(index, settings, fds)
    try:
        worker.serve()
    except BrokenPipeError:  # The pool gave us up for dead, as our fork server died before it could report the fork.
        os._exit(0)
    worker.close()
