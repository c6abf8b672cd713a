"""Packs any value for another process, and unpacks it there."""

from __future__ import annotations

import ctypes
import pickle
import sys
from types import NoneType, SimpleNamespace
from typing import Any

from .._errors import PoolError, SerializationError, caused, describe
from .._imports import late
from .._shm import heap, segments
from .._shm.segments import Lease
from . import copies, exceptions, followups, introspection, reducers
from .pack_state import SLOT_THRESHOLD, Mode, PackState, Payload

PIPE_LIMIT = 32 << 10  # Bytes. A longer pickle goes through shared memory.
_NAMES = pickle.STACK_GLOBAL[0]  # A pickle without this byte names no class or function.
NUMBERS = frozenset({NoneType, bool, int, float})


class Pickler(pickle.Pickler):
    """Making one costs more than pickling a small value, so they are reused."""

    packing: PackState

    def __init__(self, out_of_band: bool = True) -> None:
        self.parts: list[Any] = []  # Large bytes objects arrive here as they are, uncopied.
        sink = SimpleNamespace(write=self.parts.append)
        super().__init__(sink, 5, buffer_callback=self._in_band if out_of_band else None)

    def reducer_override(self, obj: Any) -> Any:
        try:
            reducer = _reducers[id(type(obj))]
        except KeyError:
            reducer = reducers.choose(type(obj))
        return NotImplemented if reducer is None else reducer(obj, self.packing)

    def _in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """Move the large buffers of Arrow and other protocol 5 types through shared memory."""
        packing, data = self.packing, buffer.raw()
        packing.spend(data.nbytes)
        if data.nbytes < SLOT_THRESHOLD or packing.remote or packing.mode is Mode.COPIED:
            return True
        lease = packing.slot(data.nbytes)
        write(lease, 0, data)
        packing.buffers.append((lease.key, -data.nbytes if packing.mode is Mode.FROZEN else data.nbytes))
        return False


_idle: list[Pickler] = []
_reducers = reducers.chosen


def _reduce_raised(raised: exceptions.Raised, packing: PackState) -> Any:
    def dumps(value: object) -> bytes:
        pickler = Pickler(out_of_band=False)
        pickler.packing = packing
        pickler.dump(value)
        return b"".join(pickler.parts)

    return exceptions.reduce_raised(raised, dumps)


reducers.teach(exceptions.Raised, _reduce_raised)


def write(lease: Lease, offset: int, data: Any) -> int:
    """Copy bytes into a slot, and return the offset after them."""
    view = pickle.PickleBuffer(data).raw()
    if type(data) is bytes:
        ctypes.memmove(lease.address + offset, data, len(data))  # This lets go of the GIL.
    elif "numpy" in sys.modules:  # So does this.
        numpy = sys.modules["numpy"]
        numpy.frombuffer(lease, "B", view.nbytes, offset)[:] = numpy.frombuffer(view, "B")
    else:
        memoryview(lease).cast("B")[offset : offset + view.nbytes] = view
    return offset + view.nbytes


def pack_reply(value: object) -> Payload:
    """Pack a result in a worker process, whose pool holds the shared memory that it takes."""
    return pickle.dumps(value, 5) if type(value) in NUMBERS else pack(value, PackState(reply=True)).payload


def pack(value: object, packing: PackState, limit: int = PIPE_LIMIT) -> PackState:
    """Fill ``packing`` with ``value``. At most ``limit`` bytes of the pickle stay in its payload.

    Raises:
        TooHeavy: it needs more copying than the packing's budget allows.
    """
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = Pickler()
    pickler.packing, parts = packing, pickler.parts
    try:
        try:
            pickler.dump(value)
            if (copied := packing.memo.get(followups.KEY)) and (copied.optional or copied.mentions):
                followups.write(pickler, introspection.required(copied), introspection.optional(copied))
        except Exception as problem:
            _blame_class(problem, packing)
            raise
        stream: bytes | tuple[int, int] = parts[0]
        if len(parts) > 1 or len(stream) > limit:
            stream = _spill(parts, packing, limit)
    finally:
        del pickler.packing
        packing.memo.pop(followups.KEY, None)
        parts.clear()
        pickler.clear_memo()
    if type(stream) is bytes and len(stream) < 4096:  # Clearing a memo that has once been large stays slow.
        _idle.append(pickler)
    if packing.leases:
        packing.payload = stream, [(key, lease.shared) for key, lease in packing.leases.items()], packing.buffers
    else:
        packing.payload = stream  # type: ignore[assignment]
    return packing


def _blame_class(problem: Exception, packing: PackState) -> None:
    """Raise an error that names the copied class that has this problem, if one has. Pickle does not say."""
    for cls in reversed(followups.copied(packing).classes):
        pickler = Pickler()
        pickler.packing = PackState(
            packing.mode, budget=packing.budget, reply=packing.reply, remote=packing.remote, amend=packing.amend
        )
        try:
            pickler.dump(cls)
        except Exception as again:
            if describe(again) == describe(problem):
                raise copies.refusal(cls.__qualname__, problem) from problem


def _spill(parts: list[Any], packing: PackState, limit: int) -> bytes | tuple[int, int]:
    length = sum(memoryview(part).nbytes for part in parts)
    packing.spend(length)
    if packing.remote or length <= limit:
        return b"".join(parts)
    lease, offset = packing.slot(length), 0
    for part in parts:
        offset = write(lease, offset, part)
    return lease.key, length


def hold(payload: Payload) -> list[Lease]:
    """Return leases on the shared memory that a payload names."""
    return [] if isinstance(payload, bytes) else [heap.allocator.borrow(key, shared) for key, shared in payload[1]]


def pickle_length(payload: Payload) -> int:
    stream = payload if isinstance(payload, bytes) else payload[0]
    return len(stream) if isinstance(stream, bytes) else stream[1]


def unpack(payload: Payload) -> Any:
    if type(payload) is bytes and _NAMES not in payload:
        return pickle.loads(payload)
    with late:  # Pickle imports what it names.
        return _unpack(payload)


def _unpack(payload: Payload) -> Any:
    if isinstance(payload, bytes):
        return followups.load(payload) if payload[-1:] == followups.END else pickle.loads(payload)
    leases = hold(payload)
    stream, _, buffers = payload
    views = []
    for key, length in buffers:  # A negative length marks a buffer that other workers read too.
        lease = segments.held(key)
        lease.exposed = True
        view = memoryview(lease).cast("B")[: abs(length)]
        views.append(view if length > 0 else view.toreadonly())
    data = stream if isinstance(stream, bytes) else memoryview(segments.held(stream[0])).cast("B")[: stream[1]]
    try:
        return followups.load(data, views) if data[-1:] == followups.END else pickle.loads(data, buffers=views)
    finally:
        leases.clear()


def failure(action: str, problem: BaseException) -> PoolError:
    """Return the error for a value that could not be packed or unpacked."""
    if type(problem) is SerializationError:
        return problem
    return caused(SerializationError(f"Could not {action}: {describe(problem)}"), problem)
