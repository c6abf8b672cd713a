"""How numpy arrays travel: shared ones by reference, all others as copies."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _platform
from .._shm import segments
from .._shm.segments import Lease
from . import guards, memmaps, read_only
from .followups import Step
from .pack_state import SLOT_THRESHOLD, Mode, PackState

Array = NDArray[Any]

_WRITEABLE = 0x400  # NPY_ARRAY_WRITEABLE. Asking by name warns on the results of np.broadcast_arrays.
_FROZEN = Mode.FROZEN  # It is looked up for every array.
_HOOKS = "__reduce__", "__reduce_ex__", "__setstate__"
# What a masked array keeps in its instance. The public ways to the first two would convert or copy them.
MASK, FILL_VALUE = "_mask", "_fill_value"
MASKED_FIELDS = {MASK, FILL_VALUE, "_hardmask", "_sharedmask", "_isfield", "_baseclass", "_optinfo", "_basedict"}
_pointer_at = ctypes.c_size_t.from_address


def _address(array: Array) -> int:
    """Return ``array.ctypes.data`` in a tenth of the time. In numpy's ABI, it is the first field of an array."""
    return _pointer_at(id(array) + object.__basicsize__).value


def is_writeable(array: Array) -> bool:
    return bool(array.flags.num & _WRITEABLE)


def shared_lease(array: Array) -> Lease | None:
    """Return the lease that a view of a shared array lies in."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if owner is None:
        return None
    # as_strided, memoryviews and other libraries break the chain of bases, but not the address.
    lease: Any = owner if isinstance(owner, Lease) else segments.at_address(_address(array))
    return lease if lease is not None and lease.shared else None


def _by_reference(array: Array) -> bool:
    return shared_lease(array) is not None or memmaps.root_of(array) is not None


def reduce_array(array: Array, packing: PackState) -> Any:
    if type(array) is not np.ndarray:
        return _reduce_subclass(array, packing)
    dtype = array.dtype
    if dtype.hasobject:
        return _reduce_its_own_way(array, packing)
    kind = dtype.char if dtype.isbuiltin == 1 else dtype  # A character pickles ten times faster.
    if array.base is None:
        return _reduce_copy(array, kind, packing)
    if (lease := shared_lease(array)) is not None:
        if not packing.remote:
            return _view, (packing.refer(lease), *_place(array, lease.address, kind, packing))
        if is_writeable(array) and not packing.reply:
            raise TypeError(
                "a writable shared array cannot go to this executor, as its writes could not come back. "
                "Pass a read-only view or a copy, and return the result, as map_blocks does"
            )
    elif (root := memmaps.root_of(array)) is not None:
        if (reference := memmaps.refer(root, packing)) is not None:
            return _view, (reference, *_place(array, _address(root), kind, packing))
        if is_writeable(array) and not packing.reply and packing.mode is not _FROZEN:
            return _guard, (Step(*_reduce_copy(array, kind, packing)), read_only.lost_memmap_write)
    return _reduce_copy(array, kind, packing)


def _place(array: Array, start: int, kind: Any, packing: PackState) -> tuple[Any, ...]:
    """Describe a view that travels by reference, within memory that begins at ``start``."""
    writeable = is_writeable(array)
    packing.writable |= writeable
    return _address(array) - start if array.size else 0, array.shape, array.strides, kind, writeable


def _reduce_copy(array: Array, kind: Any, packing: PackState) -> Any:
    packing.spend(array.nbytes)
    order: Any = "F" if array.flags.fnc else "C"
    if frozen := packing.mode is _FROZEN:
        packing.froze_writable |= is_writeable(array)
    if array.nbytes < SLOT_THRESHOLD or packing.remote:
        return _inline_frozen if frozen else _inline, (bytearray(array.tobytes(order)), array.shape, kind, order)
    lease = packing.slot(array.nbytes)
    np.copyto(copy := np.ndarray(array.shape, array.dtype, lease, order=order), array)
    if frozen:
        packing.frozen += ((array, copy),)
    return _copy, (lease.key, array.shape, kind, order, packing.mode.value)


def check_unwritten(pairs: Iterable[tuple[Array, Array]]) -> None:
    """Raise if a read-only copy in a slot differs from its array. This runs once a call, not after each job."""
    for array, copy in pairs:
        if array.strides != copy.strides or not _platform.same_bytes(_address(array), _address(copy), copy.nbytes):
            expected = np.empty_like(copy)
            ctypes.memmove(_address(expected), _address(copy), copy.nbytes)  # For the padding between fields.
            np.copyto(expected, array)
            if not _platform.same_bytes(_address(expected), _address(copy), copy.nbytes):
                raise read_only.lost_write()


def reduce_row(row: Any, packing: PackState) -> Any:
    """One element of a structured array is a view, unlike any other scalar."""
    if not isinstance(row.base, np.ndarray) or not _by_reference(row.base):
        return NotImplemented
    return operator.getitem, (np.asarray(row), ())


def _reduce_its_own_way(array: Array, packing: PackState) -> Any:
    packing.spend(array.nbytes)
    if packing.mode is not Mode.FROZEN:
        return NotImplemented
    packing.froze_writable |= is_writeable(array)
    return _freeze, (Step(*array.__reduce_ex__(4)),)


def _reduce_subclass(array: Array, packing: PackState) -> Any:
    cls = type(array)
    plain = np.ndarray.view(array, np.ndarray)
    if array is np.ma.masked:
        return NotImplemented
    if isinstance(array, np.ma.MaskedArray) and (
        _by_reference(plain) or all(getattr(cls, name) is getattr(np.ma.MaskedArray, name) for name in _HOOKS)
    ):
        parts: Any = array
        frozen = packing.mode is Mode.FROZEN
        added = {name: value for name, value in vars(array).items() if name not in MASKED_FIELDS}
        added = {} if cls is np.ma.MaskedArray else added  # Its data brings those that it has of that.
        own = (added, None, None, _add_attributes) if added else ()
        return _masked, (cls, parts.data, np.ma.getmask(array), vars(array)[FILL_VALUE], parts.hardmask, frozen), *own
    if all(getattr(cls, name) is getattr(np.ndarray, name) for name in _HOOKS):
        # A memmap's attributes describe this process's mapping.
        return _subclass, (cls, plain, {} if isinstance(array, np.memmap) else getattr(array, "__dict__", {}))
    if _by_reference(plain):  # Its own way of pickling would make a silent copy.
        return _subclass, (cls, plain, getattr(array, "__dict__", {}))
    return _reduce_its_own_way(array, packing)


def _view(memory: Any, offset: int, shape: Any, strides: Any, dtype: Any, writeable: bool) -> Array:
    array: Array = np.ndarray(shape, dtype, segments.held(memory) if type(memory) is int else memory, offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def _inline(data: bytearray, shape: Any, dtype: Any, order: Any) -> Array:
    return np.ndarray(shape, dtype, data, 0, None, order)


def _inline_frozen(*description: Any) -> Array:
    return _freeze(_inline(*description))


def _copy(key: int, shape: Any, dtype: Any, order: Any, mode: int) -> Array:
    lease = segments.held(key)
    array: Array = np.ndarray(shape, dtype, lease, order=order)
    if mode == Mode.COPIED.value:
        return array.copy(order)
    lease.exposed = True
    if mode == Mode.FROZEN.value:
        array.flags.writeable = False
    return array


def _freeze(array: Array) -> Array:
    array.flags.writeable = False
    return _guard(array, read_only.lost_write)


def _guard(array: Array, error: Callable[[], Exception]) -> Array:
    guards.current.guards.append(guards.Comparison(np.ndarray.view(array, np.ndarray).tobytes, error))
    return array


def _masked(cls: Any, data: Array, mask: Any, fill_value: Any, hard_mask: bool, frozen: bool) -> Any:
    array = np.ma.MaskedArray.__new__(cls, data, mask=mask, fill_value=fill_value, hard_mask=hard_mask)
    if frozen and mask is np.ma.nomask:  # Masking an element would make a mask that only this copy has.
        guards.current.guards.append(guards.Comparison(lambda: np.ma.is_masked(array), read_only.lost_write))
    return array


def _subclass(cls: type[Array], plain: Array, attributes: dict[str, Any]) -> Array:
    array = plain.view(cls)
    if isinstance(array, np.memmap):
        array.__array_finalize__(memmaps.root_of(plain))
    if attributes:
        _add_attributes(array, attributes)
    return array


def _add_attributes(array: Array, attributes: dict[str, Any]) -> None:
    vars(array).update(attributes)
