"""Packs jobs as the requests that `execute` runs, and unpacks their replies. Every backend that copies uses it."""

from __future__ import annotations

import contextlib
import gc
import math
from collections.abc import Container, Iterable
from contextvars import ContextVar
from types import MethodType
from typing import Any

from .._core.jobs import Job, label
from .._env import call_settings
from .._imports import late
from .._loops import running_loop
from .._pickling import codec, reducers
from .._pickling.exceptions import Raised
from .._pickling.pack_state import Amend, PackState, Payload
from .._shm import heap
from .._shm.segments import Lease
from .._worker.protocol import Extras, Request
from .cached import CachedCallable

_MOST_SPARES = 1024  # Slots lent for one result.
_SMALL = 4096  # Bytes of pickle: too few objects to start the collector.
_only_numbers = codec.NUMBERS.issuperset


class PinnedBuffers:
    """The shared memory that a job's request names, which has to stay until the job ends."""

    __slots__ = ("leases", "size", "writable")

    def __init__(self) -> None:
        self.leases: list[Lease] = []
        self.size = 0  # Bytes that were copied.
        self.writable = False  # The job can write to the caller's arrays.


class BatchBuilder:
    """Packs jobs for one worker. It runs users' code, so use it without the dispatcher's lock."""

    __slots__ = ("_amend", "_loaded", "_remote", "_variables", "budget", "pinned", "requests")

    def __init__(
        self,
        loaded: Container[int],  # The tokens of the cached callables that the worker has.
        variables: Iterable[ContextVar[Any]],  # Those that follow a job.
        budget: float = math.inf,  # Bytes that packing may copy.
        amend: Amend | None = None,
        remote: bool = False,
    ) -> None:
        self._loaded, self._variables, self.budget, self._amend, self._remote = loaded, variables, budget, amend, remote
        self.requests: list[Request] = []
        self.pinned: dict[Job, PinnedBuffers] = {}

    def add(self, job: Job, result_sizes: list[int] | None = None) -> None:
        fn, args = job.fn, job.args
        if type(fn) is MethodType:  # Its function may have an address, and then only its object needs pickling.
            fn, args = job.fn.__func__, (job.fn.__self__, *args)
        target: str | int | None
        cached: Payload | None = None
        keep = False
        if type(fn) is not CachedCallable:
            target = reducers.address_for_job(fn)
        else:
            packing = fn.pack(self.budget, self._remote, self._amend)
            target, keep, result_sizes = fn.token, fn.keep, None if self._remote else result_sizes or fn.result_sizes
            if packing.leases or packing.writable:
                self.pin(job, packing)
            if not keep or target not in self._loaded:
                cached = packing.payload
        arguments: Payload | list[Any]
        if target is None:
            arguments = self._pack(job, (fn, args))
        else:
            arguments = [*args] if _only_numbers(map(type, args)) else self._pack(job, args)
        steps = None
        if context := job.context:
            steps = call_settings.read(context)
            steps += [(variable.set, context[variable]) for variable in self._variables if variable in context]
        extras = None
        if cached is not None or result_sizes or steps:
            spares = self._lend(job, result_sizes) if result_sizes else ()
            extras = tuple(Extras(cached, keep, spares, self._pack(job, steps) if steps else None))
        self.requests.append((target, arguments, extras))

    def _pack(self, job: Job, value: object) -> Payload:
        packing = codec.pack(value, PackState(budget=self.budget, remote=self._remote, amend=self._amend))
        payload = packing.payload
        if type(payload) is bytes and not packing.writable:
            self.budget -= len(payload)
        else:
            self.budget -= packing.size
            self.pin(job, packing).size += packing.size
        return payload

    def pin(self, job: Job, packing: PackState) -> PinnedBuffers:
        pinned = self.pinned.setdefault(job, PinnedBuffers())
        pinned.leases += packing.leases.values()
        pinned.writable |= packing.writable
        return pinned

    def _lend(self, job: Job, sizes: list[int]) -> list[tuple[int, int]]:
        """Set slots aside for a job's result, which saves its worker asking for them."""
        spares = PackState()
        with contextlib.suppress(MemoryError):
            for size in sizes[:_MOST_SPARES]:
                spares.refer(heap.allocate(size)[0])
        self.pin(job, spares)
        return list(zip(spares.leases, sizes, strict=False))


def unsendable(job: Job, problem: BaseException) -> BaseException:
    return codec.failure(f"pickle and send the call of {label(job)}", problem)


def read_reply(job: Job, payload: Payload) -> tuple[Any, BaseException | None]:
    """Return a job's result and its error. The reply of one that has been stopped is not read."""
    if not payload or job.stop is not None:
        return None, None
    try:
        value = codec.unpack(payload) if type(payload) is bytes and len(payload) < _SMALL else _unpack_large(payload)
    except BaseException as problem:
        return None, codec.failure(f"unpickle the result of {label(job)}", problem)
    return (None, value.error) if type(value) is Raised else (value, None)


def _unpack_large(payload: Payload) -> Any:
    """Unpack with the collector paused. It would keep visiting the new objects, of which none is garbage."""
    # Only on a loop, where it is brief and none of the loop's tasks can switch the collector meanwhile.
    if running_loop() is None or not gc.isenabled():
        return codec.unpack(payload)
    with late:  # A child that was forked meanwhile would never collect.
        try:
            gc.disable()
            return codec.unpack(payload)
        finally:
            gc.enable()
