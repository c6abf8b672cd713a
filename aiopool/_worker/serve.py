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
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from io import FileIO
from time import perf_counter
from types import CoroutineType, FrameType
from typing import Any

from .. import _platform
from .._env import call_settings
from .._env.caller_env import CallerEnv
from .._errors import contain, without_frames_of
from .._pickling import codec, copies, functions, generators, guards, modules
from .._pickling.exceptions import Raised, unwrap
from .._pickling.pack_state import PackState, Payload
from .._shm import heap, segments
from . import bodies, context, forks, importlib_bootstrap, own_globals, protocol, tracker
from .channel import Channel
from .job_env import JobEnv
from .protocol import CANCELLED, ITEM, LENGTH, RUNNING, STARTED, WANTED, Settings

_IMPORT_FILES = "<frozen importlib._bootstrap>", importlib_bootstrap.__file__
_TIDY_AFTER = 1000  # Milliseconds of idleness after which views that only cycles keep alive are collected.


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
        self._own_settings: list[call_settings.Step] = []  # What the initializer made, and each job starts from.
        self._interruptible = False
        self._spoiled = False  # It must be replaced after the job in hand.
        self._untidy = False  # A job has left a view alive since we last collected garbage.
        self.callables: dict[int, Callable[..., Any]] = {}
        modules.importing = self._off_the_clock
        signal.signal(protocol.INTERRUPT, self._interrupt)
        context.occupy_process(self)
        generators.reseed_globals()
        importlib_bootstrap.report = self._report_imports
        importlib_bootstrap.when_imported("decimal", self._job_env.follow_decimal)
        importlib_bootstrap.when_imported(tracker.MODULE, functools.partial(tracker.forward, self._channel))

    def close(self) -> None:
        super().close()
        self._job_env.flush()
        self._channel.close()
        for end in self._jobs, self._tickets:
            end.close()

    def cancelled(self) -> bool:
        return bool(self.page[CANCELLED] == self.page[RUNNING])

    def _report_imports(self, names: list[str]) -> None:
        if not self._channel.results.closed:
            self._channel.tell(protocol.IMPORTED, marshal.dumps(names))

    def wanted(self) -> bool:
        return bool(self.page[WANTED])

    def _interrupt(self, signum: int, frame: FrameType | None) -> None:
        if self._interruptible and self.cancelled():
            self._interruptible = False
            while frame is not None:  # A package that is cut off in mid-import can stay broken for every later job.
                self._spoiled |= frame.f_code.co_filename in _IMPORT_FILES
                frame = frame.f_back
            self._channel.exchange.interrupt()

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        started, began = self.page[STARTED], perf_counter()
        self.page[STARTED] = started + protocol.IMPORT_ALLOWANCE
        try:
            yield
        finally:
            self.page[STARTED] = started + perf_counter() - began

    def boot(self, initializers: Sequence[Callable[[], object]]) -> Any:
        """Returns the globals and class attributes that the initializers assigned."""
        importlib_bootstrap.flush()
        for name in self._settings.preload:  # Already done, unless the template failed to. Then this says why.
            modules.load(name)

        def call() -> None:
            for initializer in initializers:
                bodies.settle(initializer())

        try:
            with copies.keeping_assigned() as by_class:
                by_module = own_globals.initialize(call)
        finally:
            guards.after_setup()
        self._job_env.keep_changes()
        guards.standing += guards.current.guards
        self._own_settings = call_settings.read(copy_context())
        self._context = call_settings.without_settings(copy_context())
        return (by_module, by_class) if initializers else None

    def serve(self) -> None:
        own_globals.watch()
        while (message := self._receive()) is not None:
            serial, news, orders = message
            left = len(orders)
            for order in orders:
                left -= 1
                more = self._run(serial, news, order, left > 0)
                if not self._job_env.place.is_current():
                    self._job_env.restore()
                if not more:
                    break
                serial, news = serial + 1, None

    def _receive(self) -> Any:
        deadline = perf_counter() + self._settings.spin
        while not self._incoming.poll(0) and perf_counter() < deadline:
            os.sched_yield()
        if self._untidy and not self._incoming.poll(_TIDY_AFTER):
            self._untidy = False
            gc.collect()
            self._channel.report_holdings()
        data = b""
        while chunk := self._jobs.read(65536):
            data += chunk
            if len(data) >= LENGTH.size and len(data) == LENGTH.size + LENGTH.unpack_from(data)[0]:
                message = marshal.loads(data[LENGTH.size :])
                if len(message) == 2:  # Too long for the pipe: this is its slot and length.
                    message = marshal.loads(memoryview(self._channel.borrow(message[0], False)).cast("B")[: message[1]])
                return message
        return None

    def _run(self, serial: int, news: tuple[Payload, list[Any]] | None, order: Any, more: bool) -> bool:
        """Run one job and send its outcome. Returns whether we own the next job of the batch."""
        page, channel = self.page, self._channel
        start = page[STARTED] = perf_counter()
        page[ITEM] = -1.0
        page[RUNNING] = serial
        if news is not None:
            importlib_bootstrap.learn(news[1])
            self._job_env.adopt(CallerEnv(*codec.unpack(news[0])))
        succeeded, self.rng = True, None
        try:
            try:
                self._interruptible = True
                value = None if page[CANCELLED] == serial else self._context.copy().run(self._call, *order)
            finally:
                self._interruptible = False
        except BaseException as error:
            succeeded, value = False, Raised(contain(without_frames_of(globals(), error)))
        if channel.results.closed:  # The job forked, and we are the child.
            forks.end_child(value.error if type(value) is Raised else None)
        end = perf_counter()
        payload: Payload = b""
        if guards.current.guards or guards.standing:
            succeeded = not generators.failed(value := guards.judge(value))
        if value is not None:
            try:
                payload = codec.pack_plain(value) or codec.pack(value, PackState(reply=True)).payload
                if guards.standing:  # Packing reads the arrays in the result.
                    unwrap(guards.judge(None))
            except BaseException as problem:
                error_instead = codec.failure(f"pickle the job's result, a {type(value).__qualname__}", problem)
                succeeded, payload = (
                    False,
                    codec.pack(Raised(error_instead), PackState(reply=True, remote=True)).payload,
                )
            del value
        if own_globals.lent:
            own_globals.take_back()
        self._job_env.flush()
        limit = self._settings.max_memory
        retire = self._spoiled or channel.broken or (limit is not None and _memory_in_use() > limit)
        page[STARTED] = math.inf
        # Take the next ticket before sending this result. Otherwise: 1. the pool takes our tickets back; 2. it
        # reads this result and sends a new batch; 3. we take a ticket of that batch and run a job of the old one.
        more = more and not retire and bool(self._tickets.read(1))
        if succeeded and type(payload) is bytes and not (channel.changed or retire):
            channel.send(protocol.VALUE, payload, start, end)
        else:
            with channel.exchange:
                changes, sizes, channel.sizes = channel.holdings(), channel.sizes, []
                self._untidy |= any(key in channel.kept for key, _ in changes) or len(channel.kept) > 1
                outcome = succeeded, payload, changes, sizes, retire, page[ITEM]
                channel.send(protocol.OUTCOME, marshal.dumps(outcome), start, end)
        channel.spares = []
        return more

    def _call(self, target: str | int | None, arguments: Payload | list[Any], extras: Any) -> Any:
        try:
            if self._own_settings:
                call_settings.apply(self._own_settings)
            fn = None if extras is None else self._prepare(target, *extras)
            args: Any = arguments if isinstance(arguments, list) else codec.unpack(arguments)
            if target is None:
                fn, args = args
            elif fn is None:
                fn = functions.at_address(target) if isinstance(target, str) else self.callables[target]
        except context.Interrupted:
            raise
        except BaseException as problem:
            raise codec.failure("unpickle the job in its worker", problem) from problem
        value = fn(*args)
        return self.finish(value) if type(value) is CoroutineType else value

    def _prepare(self, token: Any, cached: Payload | None, keep: bool, spares: Any, steps: Payload | None) -> Any:
        self._channel.spares = spares
        if steps is not None:
            call_settings.apply(codec.unpack(steps))
        if cached is None or token in self.callables:
            return None
        if not keep:
            return codec.unpack(cached)
        fn = self.callables[token] = guards.keep(lambda: copies.snapshot(lambda: codec.unpack(cached)))
        return fn


def _memory_in_use() -> int:
    """Ordinary arrays that came through shared memory count as the worker's own, for as long as it keeps them."""
    return _platform.private_bytes() + sum(lease.arena.slot for lease in segments.in_users_hands() if not lease.shared)


def main(index: int, settings: Settings, fds: list[int]) -> None:
    worker = ProcessWorker(index, settings, fds)
    try:
        worker.serve()
    except BrokenPipeError:  # The pool gave us up for dead, as our template died before it could report the fork.
        os._exit(0)
    worker.close()
