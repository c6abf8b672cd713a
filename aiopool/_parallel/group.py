"""What all many-item calls share: admission as one call, parts on workers, and an end that leaves none running."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Mapping
from contextvars import copy_context
from typing import Any, Self

from .. import _checks
from .._api import options
from .._api.runtime import Runtime
from .._core.jobs import CANCELLED, CachedCallable, Group, Part, Spec, name_of
from .._core.waiting import wait_out
from .._pickling.exceptions import Raised
from .._pickling.pack_state import Mode
from .._worker.inline import run_inline
from .._worker.random_numbers import seeded_block
from .progress import Progress

WITHDRAWN = asyncio.CancelledError()


class Call:
    """A many-item call whose arguments have been checked, and which has not begun."""

    def __init__(self, runtime: Runtime, fn: Any, given: Mapping[str, Any]) -> None:
        _checks.function("fn", fn)
        rest, self.limit, self.progress, self.seed = options.split(given)
        self.runtime, self.spec, self.name = runtime, runtime.spec(rest), name_of(fn)
        self.engine = self.spec.engine
        self.inline = runtime.nested()
        self.copies = self.engine.copies and not self.inline  # Workers get copies, not the caller's objects.
        self.frozen: CachedCallable | None = None  # Its body, if workers get the ordinary arrays in that read-only.

    def seeded(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """Return a body, whose first argument is a block's start, with the call's seed."""
        return body if self.seed is None else functools.partial(seeded_block, body, self.seed)


class CallGroup(Group):
    """The parts of one call. Use it with ``async with``, on the caller's loop."""

    def __init__(self, call: Call, *, runner: bool = False, timeout_each: bool = False, counted: bool = True) -> None:
        spec, engine = call.spec, call.engine
        super().__init__(call.name if counted else None, None if timeout_each else spec.timeout, spec.queue_timeout)
        self._call, self._engine = call, engine
        self._loop = asyncio.get_running_loop()
        self.context = copy_context()
        self._woken: asyncio.Future[None] | None = None
        self._progress: Progress | None = None
        self._cached: CachedCallable | None = None
        self.failure: BaseException | None = None
        each = spec.timeout if timeout_each else None
        placement = spec.priority, spec.hint, spec.affinity
        self.spec = Spec(engine, set(), spec.kill_grace, each, None, *placement, group=self, runner=runner)
        self.width = 1  # How many workers it can use at once.
        if not call.inline:
            call.runtime.admit(engine, call.name)
            self._port = engine.port(self._loop)
            self.width = min(self._port.main.allowed.bit_count(), call.limit or engine.size)

    async def __aenter__(self) -> Self:
        if not self._call.inline:
            self._engine.open_group(self, self._port)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if asyncio._get_running_loop() is not self._loop:  # Its loop has closed, and its coroutine is being collected.
            return
        left_early = isinstance(error, asyncio.CancelledError | GeneratorExit)
        try:
            if self.parts:
                self._engine.stop_group(self, CANCELLED)
                await self._until_idle()
        finally:
            self._engine.close_group(self, CANCELLED if left_early else error)
            self.stop = None if self.stop is None else CANCELLED  # An error's traceback refers to us too.
            if self._cached is not None and self._cached.keep:
                self._engine.forget(self._cached.token, False)
            progress = self._progress
            self.failure = self._cached = self._progress = None
            del self.spec  # It refers to us, and that cycle would keep the arguments alive.
            if progress is not None:
                progress.close(complete=error is None)

    async def _until_idle(self) -> None:
        cancellation = None
        while self.parts:
            try:
                await wait_out(self.changed())
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation is not None:
            raise cancellation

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
        part = Part()
        part.prepare(fn, args, self.spec, self.context.copy())
        part.on_end, part.tag, part.item = on_end, tag, None
        if not self._call.inline:
            self._engine.enqueue(part, self._port)
            return part
        part.value = run_inline(part.fn, args)
        if type(part.value) is Raised:
            part.error = part.value.error
        self._loop.call_soon(part.deliver)
        return part

    def cancel(self, part: Part) -> None:
        if not self._call.inline:
            self._engine.stop(part, CANCELLED)

    def withdraw_queued(self) -> None:
        """Take back the parts that have not started. They end with `WITHDRAWN`."""
        self._engine.withdraw_queued(self, WITHDRAWN)

    def fail(self, error: BaseException) -> None:
        """End the call with this error, unless it has one already."""
        if self.failure is None:
            self.failure = error
            self._engine.stop_group(self, CANCELLED)
        self.wake()

    def wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def changed(self) -> asyncio.Future[None]:
        """Return a future for the next call of `wake`."""
        if self._woken is None or self._woken.done():
            self._woken = self._loop.create_future()
        return self._woken
