"""What all many-item calls share: admission as one call, parts on workers, and an end that leaves none running."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, Protocol, Self

from .._backends.cached import CachedCallable
from .._core.dispatcher import Dispatcher
from .._core.futures import CallSpec, wait_out
from .._core.jobs import CANCELLED, Group, Part, Spec, name_of
from .._loops import running_loop
from .._pickling.pack_state import Mode
from .._worker.nested import run_inline
from .._worker.random_numbers import seeded_block
from .progress import Progress

WITHDRAWN = asyncio.CancelledError()


class Host(Protocol):
    """What a many-item call needs of its pool."""

    histories: dict[object, Any]  # What `parallel_for` has learned about each body.
    tables: dict[object, Any]  # Its tables that are not in use. Whoever pops one owns it.

    def nested(self) -> bool: ...
    def admit(self, dispatcher: Dispatcher, name: str) -> None: ...


class Call:
    """A many-item call whose arguments have been checked, and which has not begun."""

    def __init__(self, host: Host, fn: Any, spec: CallSpec) -> None:
        options = spec.options
        self.limit, self.progress, self.seed = options["max_parallelism"], options["progress"], options["seed"]
        self.host, self.spec, self.name = host, spec, name_of(fn)
        self.dispatcher, self.backend = spec.dispatcher, spec.dispatcher.backend
        self.inline = host.nested()
        self.copies = self.backend.copies and not self.inline  # Workers get copies, not the caller's objects.
        self.frozen: CachedCallable | None = None  # Its body, if workers get the ordinary arrays in that read-only.

    def seeded(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """Return a body, whose first argument is a block's start, with the call's seed."""
        return body if self.seed is None else functools.partial(seeded_block, body, self.seed)


class CallGroup(Group):
    """The parts of one call. Use it with ``async with``, on the caller's loop."""

    def __init__(self, call: Call, *, timeout_each: bool = False, counted: bool = True) -> None:
        spec, dispatcher = call.spec, call.dispatcher
        super().__init__(call.name if counted else None, None if timeout_each else spec.timeout, spec.queue_timeout)
        self._call, self._dispatcher = call, dispatcher
        self._loop = asyncio.get_running_loop()
        self.context = copy_context()
        self._woken: asyncio.Future[None] | None = None
        self._ending = False
        self._progress: Progress | None = None
        self._cached: CachedCallable | None = None
        self.failure: BaseException | None = None
        limits = {"timeout": spec.timeout if timeout_each else None, "queue_timeout": None}
        self.spec = Spec(set(), spec.options | limits, self)
        self.width = 1  # How many workers it can use at once.
        if not call.inline:
            call.host.admit(dispatcher, call.name)
            self._mailbox = dispatcher.mailbox(self._loop)
            self.width = min(self._mailbox.main.allowed.bit_count(), call.limit or dispatcher.size)

    async def __aenter__(self) -> Self:
        if not self._call.inline:
            self._dispatcher.open_group(self, self._mailbox)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if running_loop() is not self._loop:  # Its loop has closed, and its coroutine is being collected.
            if self._cached is not None and self._cached.keep:  # A finalizer may take no lock.
                forget = functools.partial(self._call.backend.forget, self._cached.token, False)
                self._dispatcher.supervisor.defer(forget)
            return
        left_early = isinstance(error, asyncio.CancelledError | GeneratorExit)
        try:
            if self.parts:
                self._dispatcher.stop_group(self, CANCELLED)
                self._ending = True
                await wait_out(self.changed(), functools.partial(self._dispatcher.is_running, self.parts))
        finally:
            self._dispatcher.close_group(self, CANCELLED if left_early else error)
            self.stop = None if self.stop is None else CANCELLED  # An error's traceback refers to us too.
            if self._cached is not None and self._cached.keep:
                self._call.backend.forget(self._cached.token, False)
            progress = self._progress
            self.failure = self._cached = self._progress = None
            del self.spec  # It refers to us, and that cycle would keep the arguments alive.
            if progress is not None:
                progress.close(complete=error is None)

    def share(self, target: Callable[..., Any], mode: Mode) -> Callable[..., Any]:
        """Return a callable for this call's parts that is packed only once."""
        if not self._call.copies:
            return target
        self._cached = CachedCallable(target, self._call.name, mode)
        if mode is Mode.FROZEN:
            self._call.frozen = self._cached
        return self._cached

    def track(self, total: int | None, count: Callable[[], int]) -> None:
        if self._call.progress:
            self._progress = Progress(self._call.progress, total, count, self.fail)

    def add(self, fn: object, args: tuple[Any, ...], on_end: Callable[[Part], None], tag: object = None) -> Part:
        part = Part(on_end, tag)
        part.prepare(fn, args, self.spec, self.context.copy())
        if not self._call.inline:
            self._dispatcher.enqueue(part, self._mailbox)
            return part
        part.start(0)
        part.finish(*run_inline(fn, args))  # type: ignore[arg-type]
        self._loop.call_soon(part.deliver)
        return part

    def cancel(self, part: Part) -> None:
        if not self._call.inline:
            self._dispatcher.stop(part, CANCELLED)

    def withdraw_queued(self) -> None:
        """Take back the parts that have not started. They end with `WITHDRAWN`."""
        self._dispatcher.drop_queued(self, WITHDRAWN)

    def fail(self, error: BaseException) -> None:
        """End the call with this error, unless it has one already."""
        if self.failure is None:
            self.failure = error
            self._dispatcher.stop_group(self, CANCELLED)
        self.wake()

    def wake(self) -> None:
        if self._woken is not None and not self._woken.done() and not (self._ending and self.parts):
            self._woken.set_result(None)

    def changed(self) -> asyncio.Future[None]:
        """Return a future for the next call of `wake`. Once the call is ending, only its last part wakes."""
        if self._woken is None or self._woken.done():
            self._woken = self._loop.create_future()
        return self._woken
