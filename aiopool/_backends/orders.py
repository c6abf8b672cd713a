"""Turns jobs into the orders that a worker process reads, and its replies into outcomes."""

from __future__ import annotations

import contextlib
import marshal
from contextvars import Context
from types import MethodType
from typing import Any

from .._transport import call_settings, code_versions, codec, heap, reducers, surroundings
from .._transport.parcel import Parcel, Wire
from .._transport.protocol import LENGTH
from .child import Cargo, Child
from .config import Config
from .jobs import Job, Resident, label
from .originals import Assigned

_MOST_SPARES = 1024  # Slots lent for one result.
_only_numbers = codec.NUMBERS.issuperset


class Shipment:
    """A batch that is being packed, without the engine's lock."""

    __slots__ = (
        "amend",
        "budget",
        "cargo",
        "child",
        "code_version",
        "modules",
        "orders",
        "surroundings",
        "variables",
    )

    def __init__(self, child: Child, budget: float, config: Config, assigned: Assigned) -> None:
        self.child, self.budget, self.variables = child, budget, config.context_vars
        self.amend = (assigned.leave_out if assigned.names else None) if child.ready else config.originals.restore
        self.surroundings = surroundings.current()
        self.code_version = child.code_version
        if self.surroundings is not child.surroundings:
            self.code_version, self.modules = code_versions.since(child.code_version)
        self.orders: list[tuple[Any, ...]] = []
        self.cargo: dict[Job, Cargo] = {}

    def add(self, job: Job, result_sizes: list[int] | None) -> None:
        fn, args = job.fn, job.args
        if type(fn) is MethodType:  # Its function may have an address, and then only its object needs pickling.
            fn, args = job.fn.__func__, (job.fn.__self__, *args)
        target: str | int | None
        resident: Wire | None = None
        keep = False
        if type(fn) is not Resident:
            target = reducers.address_for_job(fn)
        else:
            parcel = fn.pack(self.budget, amend=self.amend)
            target, keep, result_sizes = fn.token, fn.keep, result_sizes or fn.result_sizes
            if parcel.leases or parcel.writable:
                self._carry(job, parcel)
            if target not in self.child.loaded:
                resident = parcel.wire
        arguments: Wire | list[Any]
        if target is None:
            arguments = self._pack(job, (fn, args))
        else:
            arguments = [*args] if _only_numbers(map(type, args)) else self._pack(job, args)
        extras = None
        steps = self._settings(job.context) if job.context else None
        if resident is not None or result_sizes or steps:
            extras = (
                resident,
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

    def _pack(self, job: Job, value: object) -> Wire:
        if (plain := codec.pack_plain(value)) is not None:
            self.budget -= len(plain)
            return plain
        parcel = codec.pack(value, Parcel(budget=self.budget, amend=self.amend))
        wire = parcel.wire
        if type(wire) is bytes and not parcel.writable:
            self.budget -= len(wire)
        else:
            self.budget -= parcel.size
            self._carry(job, parcel).size += parcel.size
        return wire

    def _carry(self, job: Job, parcel: Parcel) -> Cargo:
        cargo = self.cargo.setdefault(job, Cargo())
        cargo.leases += parcel.leases.values()
        cargo.writable |= parcel.writable
        return cargo

    def _lend(self, job: Job, sizes: list[int]) -> list[tuple[int, int]]:
        """Set slots aside for a job's result, which saves its worker asking for them."""
        spares = Parcel()
        with contextlib.suppress(MemoryError):
            for size in sizes[:_MOST_SPARES]:
                spares.refer(heap.allocate(size)[0])
        self._carry(job, spares)
        return list(zip(spares.leases, sizes, strict=False))

    def message(self, first: Job, count: int) -> bytes:
        """Return the first ``count`` orders as bytes that fit in the child's empty pipe."""
        child, news = self.child, None
        if self.surroundings is not child.surroundings:
            news = codec.pack(tuple(self.surroundings), Parcel(remote=True)).wire, self.modules
        data = marshal.dumps((child.serial, news, self.orders[:count]))
        if LENGTH.size + len(data) > child.capacity:
            parcel = Parcel()
            lease = parcel.slot(len(data))
            self._carry(first, parcel)
            data = marshal.dumps((lease.key, codec.write(lease, 0, data)))
        return LENGTH.pack(len(data)) + data


def read_reply(job: Job, wire: Wire) -> bool:
    """Unpack a job's result or error. Returns false if a result turned into an error on the way."""
    succeeded = job.error is None
    try:
        if succeeded:
            job.value = codec.unpack(wire)
        else:
            job.error = codec.unpack(wire).error
    except BaseException as problem:
        job.error = codec.failure(f"unpickle the result of {label(job)}", problem)
        return not succeeded
    return True
