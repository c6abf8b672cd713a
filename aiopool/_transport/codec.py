"""Packs any value for another process, and unpacks it there."""

from __future__ import annotations

import ctypes
import enum
import functools
import pickle
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

from .._errors import PoolError, SerializationError, caused, describe
from .._imports import late
from . import enums, exceptions, functions, heap, hints, identities, modules, segments, singletons, twins
from .parcel import SLOT_THRESHOLD, Mode, Parcel, Wire
from .segments import Lease

PIPE_LIMIT = 32 << 10  # Bytes. A longer pickle goes through shared memory.
_NAMELESS = 40  # Bytes. A shorter pickle has no room for the name of one of our modules.
NUMBERS = frozenset({NoneType, bool, int, float})
_Reducer = Callable[[Any, Parcel], Any]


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
            reducer = _choose_reducer(type(obj))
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
_reducers: dict[int, _Reducer | None] = {}  # By a class's id, so as not to keep it alive.


def _reduce_function(fn: FunctionType, parcel: Parcel) -> Any:
    if heap.local.shared and not parcel.reply:
        twins.check(fn)
    return functions.reduce_function(fn, parcel)


def _reduce_class(cls: type, parcel: Parcel) -> Any:
    reduced = identities.reduce_class(cls, parcel)
    if heap.local.shared and reduced is NotImplemented and not parcel.reply:
        twins.check(cls)
    return reduced


def _reduce_raised(raised: exceptions.Raised, parcel: Parcel) -> Any:
    def dumps(value: object) -> bytes:
        pickler = _Pickler(out_of_band=False)
        pickler.parcel = parcel
        pickler.dump(value)
        return b"".join(pickler.parts)

    return exceptions.reduce_raised(raised, dumps)


def _reduce_lease(lease: Lease, parcel: Parcel) -> Any:
    return segments.held, (parcel.refer(lease),)


_FAMILIES: list[tuple[type, _Reducer]] = [
    (FunctionType, _reduce_function),
    (type, _reduce_class),
    (BaseException, exceptions.reduce_exception),
    (exceptions.Raised, _reduce_raised),
    (ModuleType, modules.reduce_module),
    (ContextVar, identities.reduce_variable),
    (Lease, _reduce_lease),
    (enum.Enum, enums.reduce_member),
    *((kind, hints.reduce_hint) for kind in (*hints.KINDS, *hints.PARTS)),
    (functools.cached_property, functions.reduce_cached_property),
    (type(functools.cache(len)), functions.reduce_cached),
]


def teach(cls: type, reducer: _Reducer) -> None:
    """Give one of our own classes a reducer that sees the parcel."""
    _FAMILIES.append((cls, reducer))


def address_for_job(fn: Any) -> str | None:
    """Return the name under which a job's function can go without being pickled, if there is one."""
    if type(fn) is FunctionType:
        address = functions.address_for_job(fn)
        if address is not None and heap.local.shared:
            twins.check(fn)
        return address
    if type(fn) is BuiltinFunctionType and type(fn.__self__) is ModuleType:
        return _builtin_address(fn)
    return None


@functools.lru_cache(1024)
def _builtin_address(fn: BuiltinFunctionType) -> str | None:
    found = modules.importable(fn.__module__) and getattr(sys.modules[fn.__module__], fn.__name__, None) is fn
    return f"{fn.__module__}:{fn.__name__}" if found else None


def _borrow(reducer: Callable[[Any], Any], obj: object, parcel: Parcel) -> Any:
    return reducer(obj)


def _choose_reducer(cls: type) -> _Reducer | None:
    reducer = next((reducer for family, reducer in _FAMILIES if issubclass(cls, family)), None)
    if "numpy" in sys.modules and issubclass(cls, getattr(sys.modules["numpy"], "ndarray", ())):
        with late:
            from .arrays import reduce_array

        reducer = reduce_array
    elif "numpy" in sys.modules and issubclass(cls, getattr(sys.modules["numpy"], "void", ())):
        with late:
            from .arrays import reduce_row

        reducer = reduce_row
    if reducer is None and cls is not BuiltinFunctionType and modules.is_standard(cls.__module__):
        with late:
            import cloudpickle  # It knows some of Python's own types. For why it is late, see `protocol.INHERITED`.

        # A metaclass can make a class unhashable.
        if type(cls).__hash__ is not None and cls in cloudpickle.Pickler.dispatch_table:
            reducer = functools.partial(_borrow, cloudpickle.Pickler.dispatch_table[cls])
    if reducer is None and str(cls.__module__) in singletons.NAMES:
        reducer = singletons.reduce_singleton
    _reducers[id(cls)] = reducer
    weakref.finalize(cls, _reducers.pop, id(cls), None).atexit = False
    return reducer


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
        pickler.dump(value)
        stream: bytes | tuple[int, int] = parts[0]
        if len(parts) > 1 or len(stream) > limit:
            stream = _spill(parts, parcel, limit)
    finally:
        del pickler.parcel
        parts.clear()
        pickler.clear_memo()
    if type(stream) is bytes and len(stream) < 4096:  # Clearing a memo that has once been large stays slow.
        _idle.append(pickler)
    if parcel.leases:
        parcel.wire = stream, [(key, lease.shared) for key, lease in parcel.leases.items()], parcel.buffers
    else:
        parcel.wire = stream  # type: ignore[assignment]
    return parcel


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
        return pickle.loads(wire)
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
        return pickle.loads(data, buffers=views)
    finally:
        leases.clear()


def failure(action: str, problem: BaseException) -> PoolError:
    """Return the error for a value that could not be packed or unpacked."""
    return caused(SerializationError(f"Could not {action}: {describe(problem)}"), problem)
