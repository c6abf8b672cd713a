"""Registered functions, which stay loaded on the workers."""

from __future__ import annotations

import asyncio
import concurrent.futures
import copy
import gc
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from .. import _checks, _locks
from .._backends.cached import CachedCallable
from .._core.dispatcher import Dispatcher
from .._core.futures import end_cancelled, off_loop
from .._errors import PoolError
from .._imports import late
from .._options import CallOptions
from .._parallel.group import Call, CallGroup
from .._pickling.pack_state import Mode
from .._worker.bodies import Bound
from .lifecycle import Lifecycle
from .reservations import Reservation

if TYPE_CHECKING:
    from .arrayspec import Declared

R = TypeVar("R")
_URGENT = 1 << 62  # A priority above any user's: loading must not wait out a backlog.


class _Footprint:
    """What a registration takes up in the workers and the heap. A finalizer holds it, so it refers to no handle."""

    def __init__(self, token: int, dispatcher: Dispatcher) -> None:
        self.token = token
        self.dispatcher: Dispatcher | None = dispatcher  # None once erased.
        self.reservation = Reservation()
        self.local: weakref.ref[Bound] | None = None  # Set if `setup` has run in this process.

    def erase(self) -> list[concurrent.futures.Future[None]]:
        """Returns a future for each worker that can drop its state at once. A busy one does so after its job."""
        self.reservation.end()
        local, self.local = self.local, None
        if local is not None:
            _drop_state(local())
        dispatcher, self.dispatcher = self.dispatcher, None
        return [] if dispatcher is None or dispatcher.inherited() else dispatcher.backend.forget(self.token, True)

    def erase_later(self) -> None:
        if self.dispatcher is not None:
            self.dispatcher.supervisor.defer(self.erase)


def _drop_state(bound: Bound | None) -> None:
    if bound is not None:
        vars(bound).clear()  # Jobs that have ended may still refer to it. One that runs has its own references.
    # Without the GIL, an object is freed by the thread that made it, which may sleep for good, or by a collection.
    if "t" in getattr(sys, "abiflags", ""):
        gc.collect()


class _Registration:
    """What a handle shares with those made by its `options`."""

    def __init__(self, pool: Lifecycle, call: Call, cached: CachedCallable, inputs: Any, outputs: Any) -> None:
        self.pool, self.name = pool, call.name
        self.inputs, self.outputs = _declare("inputs", inputs, call.name), _declare("outputs", outputs, call.name)
        self.lacking = cached.lacking
        self.lock = _locks.new()
        self.cached: CachedCallable | None = cached  # Under self.lock. None once released.
        self.has_setup = False
        self.calls = 0  # Under self.lock. Those in flight.
        self.footprint = _Footprint(cached.token, call.dispatcher)
        weakref.finalize(self, self.footprint.erase_later).atexit = False


def _declare(side: str, specs: Any, function: str) -> Declared | None:
    if specs is None:
        return None
    with late:
        from .arrayspec import Declared  # It imports numpy.

    return Declared(side, specs, function)


class Handle(Generic[R]):
    """A function that `Pool.register` has put on the workers. ``async with`` releases it at the end."""

    def __init__(self, registration: _Registration, options: CallOptions) -> None:
        self._registration, self._options = registration, options
        self._make_spec()

    def _make_spec(self) -> None:
        registration = self._registration
        runtime = registration.pool._runtime
        spec = copy.copy(runtime.spec(self._options))
        spec.finishes_if_cancelled = registration.has_setup and self._options.get("kill_grace") is None
        spec.excluded = registration.lacking
        self._route = runtime, spec  # One field, as other threads may be calling.

    def __repr__(self) -> str:
        released = " released" if self._registration.cached is None else ""
        return f"<aiopool.Handle {self._registration.name} backend={self._options['backend']!r}{released}>"

    async def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        """Return ``fn([state,] *bound_args, *args, **kwargs)``. It fails and is cancelled like `Pool.schedule`.

        Raises:
            PoolError: the handle has been released.
            TypeError: the number or the dtypes of the arrays do not match ``inputs`` or ``outputs``.
            ValueError: their shapes do not.
        """
        registration = self._registration
        if registration.inputs is not None:
            registration.inputs.check((*args, *kwargs.values()))
        with registration.lock:
            if (cached := registration.cached) is None:
                raise PoolError(f"The handle of {registration.name} has been released. Register the function again.")
            registration.calls += 1
        job = None
        try:
            if self._route[0] is not registration.pool._current:
                self._follow_pool(cached)
            runtime, spec = self._route
            job = runtime.submit(cached, (args, kwargs) if kwargs else (args,), self._options, spec)
            result: R = await job
        except asyncio.CancelledError as cancellation:
            assert job is not None
            await end_cancelled(job, cancellation)
        finally:
            del job, cached  # An exception's traceback holds this frame, which must not keep the state alive.
            with registration.lock:
                registration.calls -= 1
                last = registration.cached is None and not registration.calls
            if last:
                registration.footprint.erase()
        if registration.outputs is not None:
            registration.outputs.check(result)
        return result

    def _follow_pool(self, cached: CachedCallable) -> None:
        """Move to the workers that the pool has since it was reopened, or since this process was forked."""
        self._make_spec()
        dispatcher = self._registration.footprint.dispatcher = self._route[1].dispatcher
        dispatcher.backend.remember(cached, everywhere=True)

    def options(self, **options: Unpack[CallOptions]) -> Handle[R]:
        """Return a handle to the same loaded function, whose calls have these options too."""
        backend = self._options["backend"]
        if options.get("backend") not in (None, backend):
            raise ValueError(f"This handle is loaded on backend={backend!r}. Register the function again to move it.")
        handle: Handle[R] = Handle(self._registration, {**self._options, **options, "backend": backend})
        # It has to notice a reopened pool, even if it is the only handle that is ever called there.
        if (cached := self._registration.cached) is not None and handle._route[0] is not self._route[0]:
            self._follow_pool(cached)
        return handle

    async def release(self) -> None:
        """Free the function's state, once the calls in flight have ended. It may be called more than once."""
        registration = self._registration
        with registration.lock:
            registration.cached = None
            idle = not registration.calls
        for forgotten in registration.footprint.erase() if idle else ():
            await asyncio.wrap_future(forgotten)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.release()


async def register(
    pool: Lifecycle,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    setup: Any,
    inputs: Any,
    outputs: Any,
    options: CallOptions,
) -> Handle[Any]:
    runtime = pool._runtime
    options = {**options, "backend": runtime.spec(options).options["backend"] or runtime.config["backend"]}
    if setup is not None:
        _checks.function("setup", setup)
    call = runtime.call(fn, {"backend": options["backend"], "priority": _URGENT})
    bound = Bound(fn, args, setup)
    cached = CachedCallable(bound, call.name, Mode.COPIED, registered=True)
    registration = _Registration(pool, call, cached, inputs, outputs)
    registration.has_setup = setup is not None
    if setup is not None and not call.copies:
        registration.footprint.local = weakref.ref(bound)
    sizes = [size for side in (registration.inputs, registration.outputs) if side for size in side.slot_sizes]
    if registration.outputs is not None:
        cached.result_sizes = registration.outputs.slot_sizes
    try:
        await _load(call, cached)
        if sizes and call.copies and call.backend.kind == "process":
            await off_loop(registration.footprint.reservation.make, runtime, sizes, call.dispatcher.size)
    except BaseException:
        registration.cached = None
        registration.footprint.erase()
        raise
    return Handle(registration, options)


async def _load(call: Call, cached: CachedCallable) -> None:
    """Load on one worker at a time, so that the others keep serving."""
    apart = call.copies and call.backend.kind != "thread"  # Threads share one copy.
    async with CallGroup(call, counted=False) as group:
        for worker in range(call.dispatcher.size) if apart else [None]:
            if worker is not None:
                group.spec.hint, group.spec.pinned = 1 << worker, True
            loading = group.add(cached, (None,), lambda part: group.wake())
            await group.changed()
            if loading.failure is not None:
                raise loading.failure
            # From the first success on, so that a worker which is replaced while the others load has it too.
            call.backend.remember(cached, everywhere=worker == call.dispatcher.size - 1)
