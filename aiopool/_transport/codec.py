"""Packs any value for another process, and unpacks it there."""

from __future__ import annotations

import ctypes
import pickle
import sys
from types import NoneType, SimpleNamespace
from typing import Any

from .._errors import PoolError, SerializationError, caused, describe
from .._imports import late
from . import copies, exceptions, followups, heap, introspection, reducers, segments
from .parcel import SLOT_THRESHOLD, Mode, Parcel, Wire
from .segments import Lease

PIPE_LIMIT = 32 << 10  # Bytes. A longer pickle goes through shared memory.
_NAMELESS = 40  # Bytes. A shorter pickle has no room for the name of one of our modules.
NUMBERS = frozenset({NoneType, bool, int, float})


class _Pickler(pickle.Pickler):
    """Making one costs more than pickling a small value, so they are reused."""

    parcel: Parcel

    def __init__(self, out_of_band: bool = True) -> None:
        self.parts: list[Any] = []  # Large bytes objects arrive here as they are, uncopied.
        sink = SimpleNamespace(write=self.parts.append)
        super().__init__(sink, 5, buffer_callback=self._in_band if out_of_band else None)

    def reducer_override(self, obj: Any) -> Any:
        try:
            reducer = _reducers[id(type(obj))]
        except KeyError:
            reducer = reducers.choose(type(obj))
        return NotImplemented if reducer is None else reducer(obj, self.parcel)

    def _in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """Move the large buffers of Arrow and other protocol 5 types through shared memory."""
        parcel, data = self.parcel, buffer.raw()
        parcel.spend(data.nbytes)
        if data.nbytes < SLOT_THRESHOLD or parcel.remote or parcel.mode is Mode.COPIED:
            return True
        lease = parcel.slot(data.nbytes)
        write(lease, 0, data)
        parcel.buffers.append((lease.key, -data.nbytes if parcel.mode is Mode.FROZEN else data.nbytes))
        return False


_idle: list[_Pickler] = []
_reducers = reducers.chosen


def _reduce_raised(raised: exceptions.Raised, parcel: Parcel) -> Any:
    def dumps(value: object) -> bytes:
        pickler = _Pickler(out_of_band=False)
        pickler.parcel = parcel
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


def pack_plain(value: Any) -> bytes | None:
    """Return the pickle of a number, a short string or a short tuple of such, in a fifth of `pack`'s time."""
    return pickle.dumps(value, 5) if type(value) in NUMBERS or _is_plain(value) else None


def _is_plain(value: Any, depth: int = 2) -> bool:
    kind = type(value)
    if kind is not tuple or len(value) > 8 or not depth:
        return (kind is str or kind is bytes) and len(value) < 2048
    for item in value:  # noqa: SIM110 (`all` over a generator takes twice as long)
        if type(item) not in NUMBERS and not _is_plain(item, depth - 1):
            return False
    return True


def pack(value: object, parcel: Parcel, limit: int = PIPE_LIMIT) -> Parcel:
    """Fill ``parcel`` with ``value``. At most ``limit`` bytes of the pickle stay in its wire.

    Raises:
        TooHeavy: it needs more copying than the parcel's budget allows.
    """
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = _Pickler()
    pickler.parcel, parts = parcel, pickler.parts
    try:
        try:
            pickler.dump(value)
            if (copied := parcel.memo.get(followups.KEY)) and (copied.optional or copied.mentions):
                followups.write(pickler, introspection.required(copied), introspection.optional(copied))
        except Exception as problem:
            _blame_class(problem, parcel)
            raise
        stream: bytes | tuple[int, int] = parts[0]
        if len(parts) > 1 or len(stream) > limit:
            stream = _spill(parts, parcel, limit)
    finally:
        del pickler.parcel
        parcel.memo.pop(followups.KEY, None)
        parts.clear()
        pickler.clear_memo()
    if type(stream) is bytes and len(stream) < 4096:  # Clearing a memo that has once been large stays slow.
        _idle.append(pickler)
    if parcel.leases:
        parcel.wire = stream, [(key, lease.shared) for key, lease in parcel.leases.items()], parcel.buffers
    else:
        parcel.wire = stream  # type: ignore[assignment]
    return parcel


def _blame_class(problem: Exception, parcel: Parcel) -> None:
    """Raise an error that names the copied class that has this problem, if one has. Pickle does not say."""
    for cls in reversed(followups.copied(parcel).classes):
        pickler = _Pickler()
        pickler.parcel = Parcel(
            parcel.mode, budget=parcel.budget, reply=parcel.reply, remote=parcel.remote, amend=parcel.amend
        )
        try:
            pickler.dump(cls)
        except Exception as again:
            if describe(again) == describe(problem):
                raise copies.refusal(cls.__qualname__, problem) from problem


def _spill(parts: list[Any], parcel: Parcel, limit: int) -> bytes | tuple[int, int]:
    length = sum(memoryview(part).nbytes for part in parts)
    parcel.spend(length)
    if parcel.remote or length <= limit:
        return b"".join(parts)
    lease, offset = parcel.slot(length), 0
    for part in parts:
        offset = write(lease, offset, part)
    return lease.key, length


def hold(wire: Wire) -> list[Lease]:
    """Return leases on the shared memory that a wire names."""
    return [] if isinstance(wire, bytes) else [heap.allocator.borrow(key, shared) for key, shared in wire[1]]


def pickle_length(wire: Wire) -> int:
    stream = wire if isinstance(wire, bytes) else wire[0]
    return len(stream) if isinstance(stream, bytes) else stream[1]


def unpack(wire: Wire) -> Any:
    if isinstance(wire, bytes) and len(wire) < _NAMELESS:
        return pickle.loads(wire)
    with late:  # Pickle imports what it names.
        return _unpack(wire)


def _unpack(wire: Wire) -> Any:
    if isinstance(wire, bytes):
        return followups.load(wire) if wire[-1:] == followups.END else pickle.loads(wire)
    leases = hold(wire)
    stream, _, buffers = wire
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
