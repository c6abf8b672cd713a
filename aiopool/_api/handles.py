"""Registered functions, which stay loaded on the workers."""

from __future__ import annotations

import asyncio
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from .._backends.engine import Engine
from .._backends.jobs import Part, Resident, Spec
from .._errors import PoolError
from .._transport import heap
from .._transport.parcel import SLOT_THRESHOLD, Mode
from .._worker.bodies import Bound
from . import checks
from .gang import Call, Gang
from .options import CallOptions
from .waiting import off_loop, see_out

if TYPE_CHECKING:
    from .arrayspec import ArraySpec
    from .pool import Pool

R = TypeVar("R")
_URGENT = 1 << 62  # A priority above any user's: loading must not wait out a backlog.


class _Loaded:
    """What a handle shares with those made by its `options`."""

    def __init__(self, pool: Pool, resident: Resident) -> None:
        self.pool, self.name = pool, f"{resident.__module__}.{resident.__qualname__}"
        self.resident: Resident | None = resident  # Under self.lock. None once released.
        self.calls = 0  # Under self.lock. Those in flight.
        self.lock = threading.Lock()
        self.inputs: list[ArraySpec] | None = None
        self.outputs: list[ArraySpec] | None = None
        self.traces = _Traces(resident.token)
        weakref.finalize(self, self.traces.erase_later).atexit = False


class _Traces:
    """What a registration leaves in the workers and the heap."""

    def __init__(self, token: int) -> None:
        self.token = token
        self.engine: Engine | None = None
        self.reserved: list[tuple[int, int]] = []  # Bytes, and how many slots.

    def reserve(self, sizes: list[int], count: int) -> None:
        for size in sizes:
            self.reserved.append((size, count))
            heap.local.reserve(size, count)

    def erase(self) -> list[Any]:
        while self.reserved:
            size, count = self.reserved.pop()
            heap.local.reserve(size, -count)
        engine, self.engine = self.engine, None
        return [] if engine is None else engine.forget(self.token, True)

    def erase_later(self) -> None:
        if self.engine is not None:
            self.engine.supervisor.defer(self.erase)


class Handle(Generic[R]):
    """A function that `Pool.register` has put on the workers. ``async with`` releases it at the end."""

    def __init__(self, loaded: _Loaded, options: CallOptions) -> None:
        self._loaded, self._options = loaded, options
        self._spec: Spec = loaded.pool._runtime.spec(options)

    async def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        """Return ``fn([state,] *bound_args, *args, **kwargs)``. It fails and is cancelled like `Pool.schedule`.

        Raises:
            PoolError: the handle has been released.
        """
        loaded, spec = self._loaded, self._spec
        if loaded.inputs is not None:
            from .arrayspec import check_arrays

            check_arrays("inputs", loaded.inputs, (*args, *kwargs.values()))
        with loaded.lock:
            if (resident := loaded.resident) is None:
                raise PoolError(f"The handle of {loaded.name} has been released. Register the function again.")
            loaded.calls += 1
        job = None
        try:
            if spec.engine.host is not loaded.pool._runtime:  # The pool has been reopened, or we have forked.
                spec = self._spec = loaded.pool._runtime.spec(self._options)
                loaded.traces.engine = spec.engine
                spec.engine.remember(resident)
            job = spec.engine.launch(resident, (args, kwargs) if kwargs else (args,), spec)
            try:
                result: R = await job
            except asyncio.CancelledError as cancellation:
                await see_out(job, cancellation)
        finally:
            del job, resident
            with loaded.lock:
                loaded.calls -= 1
                last = loaded.resident is None and not loaded.calls
            if last:
                loaded.traces.erase()
        if loaded.outputs is not None:
            from .arrayspec import check_arrays

            values = result.values() if isinstance(result, dict) else result
            check_arrays("outputs", loaded.outputs, values if isinstance(result, dict | tuple | list) else [result])  # type: ignore[arg-type]
        return result

    def options(self, **options: Unpack[CallOptions]) -> Handle[R]:
        """Return a handle to the same loaded function, whose calls have these options too."""
        if options.get("backend") not in (None, self._options["backend"]):
            raise ValueError(
                f"This handle is loaded on backend={self._options['backend']!r}. Register it again to move"
            )
        return Handle(self._loaded, {**self._options, **options, "backend": self._options["backend"]})

    async def release(self) -> None:
        """Free the function's state, once the calls in flight have ended. It may be called more than once."""
        loaded = self._loaded
        with loaded.lock:
            loaded.resident = None
            idle = not loaded.calls
        for forgotten in loaded.traces.erase() if idle else ():
            await asyncio.wrap_future(forgotten)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.release()


async def register(
    pool: Pool,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    setup: Any,
    inputs: Any,
    outputs: Any,
    options: CallOptions,
) -> Handle[Any]:
    checks.function("fn", fn)
    if setup is not None:
        checks.function("setup", setup)
        if options.get("kill_grace") is None:
            options = {**options, "kill_grace": math.inf}
    options = {**options, "backend": options.get("backend") or pool._runtime.config.backend}
    pool._runtime.spec(options)
    call = Call(pool._runtime, fn, (), {"backend": options["backend"], "priority": _URGENT}, many=False)
    resident = Resident(Bound(fn, args, setup), call.name, Mode.COPIED, registered=True)
    loaded = _Loaded(pool, resident)
    sizes = []
    if inputs is not None or outputs is not None:
        from .arrayspec import check_specs

        loaded.inputs = None if inputs is None else check_specs("inputs", inputs)
        loaded.outputs = None if outputs is None else check_specs("outputs", outputs)
        resident.result_sizes = [spec.nbytes for spec in loaded.outputs or () if spec.nbytes >= SLOT_THRESHOLD]
        sizes = resident.result_sizes + [spec.nbytes for spec in loaded.inputs or () if spec.nbytes >= SLOT_THRESHOLD]
    loaded.traces.engine = call.engine
    try:
        await _load(call, resident)
        if sizes and call.copies and call.engine.kind == "process":
            await off_loop(loaded.traces.reserve, sizes, call.engine.size)
    except BaseException:
        loaded.traces.erase()
        raise
    call.engine.remember(resident)
    return Handle(loaded, options)


async def _load(call: Call, resident: Resident) -> None:
    """Load on one worker at a time, so that the others keep serving."""
    apart = call.copies and call.engine.kind != "thread"  # Threads share one copy.
    async with Gang(call, counted=False) as gang:
        for worker in range(call.engine.size) if apart else [None]:
            if worker is not None:
                gang.spec.hint, gang.spec.pinned = 1 << worker, True
            ended: list[Part] = []
            gang.add(resident, (None,), functools.partial(_note, gang, ended))
            while not ended:
                await gang.changed()
            if ended[0].failure is not None:
                raise ended[0].failure


def _note(gang: Gang, ended: list[Part], part: Part) -> None:
    ended.append(part)
    gang.wake()
