"""Turns jobs into the orders that a worker process reads, and its replies into outcomes."""

from __future__ import annotations

import contextlib
import marshal
from contextvars import Context
from types import MethodType
from typing import Any

from ..._core.jobs import CachedCallable, Job, label
from ..._env import call_settings, caller_env, code_versions
from ..._pickling import codec, reducers
from ..._pickling.pack_state import PackState, Payload
from ..._shm import heap
from ..._worker.protocol import LENGTH
from ..config import Config
from ..originals import Assigned
from .worker_process import PinnedBuffers, WorkerProcess

_MOST_SPARES = 1024  # Slots lent for one result.
_only_numbers = codec.NUMBERS.issuperset


class BatchBuilder:
    """A batch that is being packed, without the engine's lock."""

    __slots__ = (
        "amend",
        "budget",
        "cargo",
        "child",
        "code_version",
        "env",
        "modules",
        "orders",
        "variables",
    )

    def __init__(self, child: WorkerProcess, budget: float, config: Config, assigned: Assigned) -> None:
        self.child, self.budget, self.variables = child, budget, config.context_vars
        self.amend = (assigned.leave_out if assigned.names else None) if child.ready else config.originals.restore
        self.env = caller_env.current()
        self.code_version = child.code_version
        if self.env is not child.env:
            self.code_version, self.modules = code_versions.since(child.code_version)
        self.orders: list[tuple[Any, ...]] = []
        self.cargo: dict[Job, PinnedBuffers] = {}

    def add(self, job: Job, result_sizes: list[int] | None) -> None:
        fn, args = job.fn, job.args
        if type(fn) is MethodType:  # Its function may have an address, and then only its object needs pickling.
            fn, args = job.fn.__func__, (job.fn.__self__, *args)
        target: str | int | None
        cached: Payload | None = None
        keep = False
        if type(fn) is not CachedCallable:
            target = reducers.address_for_job(fn)
        else:
            packing = fn.pack(self.budget, amend=self.amend)
            target, keep, result_sizes = fn.token, fn.keep, result_sizes or fn.result_sizes
            if packing.leases or packing.writable:
                self._carry(job, packing)
            if target not in self.child.loaded:
                cached = packing.payload
        arguments: Payload | list[Any]
        if target is None:
            arguments = self._pack(job, (fn, args))
        else:
            arguments = [*args] if _only_numbers(map(type, args)) else self._pack(job, args)
        extras = None
        steps = self._settings(job.context) if job.context else None
        if cached is not None or result_sizes or steps:
            extras = (
                cached,
                keep,
                self._lend(job, result_sizes) if result_sizes else (),
                self._pack(job, steps) if steps else None,
            )
        self.orders.append((target, arguments, extras))

    def _settings(self, context: Context) -> list[call_settings.Step]:
        steps = call_settings.read(context)
        for variable in self.variables:
            if variable in context:
                steps.append((variable.set, context[variable]))
        return steps

    def _pack(self, job: Job, value: object) -> Payload:
        if (plain := codec.pack_plain(value)) is not None:
            self.budget -= len(plain)
            return plain
        packing = codec.pack(value, PackState(budget=self.budget, amend=self.amend))
        payload = packing.payload
        if type(payload) is bytes and not packing.writable:
            self.budget -= len(payload)
        else:
            self.budget -= packing.size
            self._carry(job, packing).size += packing.size
        return payload

    def _carry(self, job: Job, packing: PackState) -> PinnedBuffers:
        cargo = self.cargo.setdefault(job, PinnedBuffers())
        cargo.leases += packing.leases.values()
        cargo.writable |= packing.writable
        return cargo

    def _lend(self, job: Job, sizes: list[int]) -> list[tuple[int, int]]:
        """Set slots aside for a job's result, which saves its worker asking for them."""
        spares = PackState()
        with contextlib.suppress(MemoryError):
            for size in sizes[:_MOST_SPARES]:
                spares.refer(heap.allocate(size)[0])
        self._carry(job, spares)
        return list(zip(spares.leases, sizes, strict=False))

    def message(self, first: Job, count: int) -> bytes:
        """Return the first ``count`` orders as bytes that fit in the child's empty pipe."""
        child, news = self.child, None
        if self.env is not child.env:
            news = codec.pack(tuple(self.env), PackState(remote=True)).payload, self.modules
        data = marshal.dumps((child.serial, news, self.orders[:count]))
        if LENGTH.size + len(data) > child.capacity:
            packing = PackState()
            lease = packing.slot(len(data))
            self._carry(first, packing)
            data = marshal.dumps((lease.key, codec.write(lease, 0, data)))
        return LENGTH.pack(len(data)) + data


def read_reply(job: Job, payload: Payload) -> bool:
    """Unpack a job's result or error. Returns false if a result turned into an error on the way."""
    succeeded = job.error is None
    try:
        if succeeded:
            job.value = codec.unpack(payload)
        else:
            job.error = codec.unpack(payload).error
    except BaseException as problem:
        job.error = codec.failure(f"unpickle the result of {label(job)}", problem)
        return not succeeded
    return True
