"""How numpy arrays travel: shared ones by reference, all others as copies."""

from __future__ import annotations

import ctypes
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import segments
from .parcel import SLOT_THRESHOLD, Mode, Parcel
from .segments import Lease

Array = NDArray[Any]

_WRITEABLE = 0x400  # NPY_ARRAY_WRITEABLE. Asking by name warns on the results of np.broadcast_arrays.
_HOOKS = "__reduce__", "__reduce_ex__", "__setstate__"
_pointer_at = ctypes.c_size_t.from_address


def _address(array: Array) -> int:
    """Return ``array.ctypes.data`` in a tenth of the time. In numpy's ABI, it is the first field of an array."""
    return _pointer_at(id(array) + object.__basicsize__).value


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


def reduce_array(array: Array, parcel: Parcel) -> Any:
    if type(array) is not np.ndarray:
        return _reduce_subclass(array, parcel)
    dtype = array.dtype
    if dtype.hasobject:
        return _reduce_its_own_way(array, parcel)
    kind = dtype.char if dtype.isbuiltin == 1 else dtype  # A character pickles ten times faster.
    if array.base is not None and (lease := shared_lease(array)) is not None:
        writeable = bool(array.flags.num & _WRITEABLE)
        if not parcel.remote:
            parcel.writable |= writeable
            offset = _address(array) - lease.address if array.size else 0
            return _view, (parcel.refer(lease), offset, array.shape, array.strides, kind, writeable)
        if writeable and not parcel.reply:
            raise TypeError(
                "a writable shared array cannot go to this executor, as its writes could not come back. "
                "Pass a read-only view or a copy, and return the result, as map_blocks does"
            )

    parcel.spend(array.nbytes)
    order: Any = "F" if array.flags.fnc else "C"
    if array.nbytes < SLOT_THRESHOLD or parcel.remote:
        data = array.tobytes(order)
        return _inline, (data if parcel.mode is Mode.FROZEN else bytearray(data), array.shape, kind, order)
    lease = parcel.slot(array.nbytes)
    np.copyto(np.ndarray(array.shape, dtype, lease, order=order), array)
    return _copy, (lease.key, array.shape, kind, order, parcel.mode.value)


def reduce_row(row: Any, parcel: Parcel) -> Any:
    """One element of a structured array is a view, unlike any other scalar."""
    if not isinstance(row.base, np.ndarray) or shared_lease(row.base) is None:
        return NotImplemented
    return operator.getitem, (np.asarray(row), ())


def _reduce_its_own_way(array: Array, parcel: Parcel) -> Any:
    parcel.spend(array.nbytes)
    return (_freeze, (_Verbatim(array),)) if parcel.mode is Mode.FROZEN else NotImplemented


class _Verbatim:
    """Is unpickled as the array, by the array's own methods."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return self._array.__reduce_ex__(4)


def _reduce_subclass(array: Array, parcel: Parcel) -> Any:
    cls = type(array)
    plain = np.ndarray.view(array, np.ndarray)
    if array is np.ma.masked:
        return NotImplemented
    if isinstance(array, np.ma.MaskedArray) and (
        shared_lease(plain) is not None
        or all(getattr(cls, name) is getattr(np.ma.MaskedArray, name) for name in _HOOKS)
    ):
        parts: Any = array
        return _masked, (cls, parts.data, np.ma.getmask(array), parts._fill_value, parts.hardmask)
    if all(getattr(cls, name) is getattr(np.ndarray, name) for name in _HOOKS):
        # A memmap's attributes describe a mapping that the copy does not have.
        return _subclass, (cls, plain, {} if isinstance(array, np.memmap) else getattr(array, "__dict__", {}))
    if shared_lease(plain) is not None:  # Its own way of pickling would make a silent copy.
        return _subclass, (cls, plain, getattr(array, "__dict__", {}))
    return _reduce_its_own_way(array, parcel)


def _view(key: int, offset: int, shape: Any, strides: Any, dtype: Any, writeable: bool) -> Array:
    array: Array = np.ndarray(shape, dtype, segments.held(key), offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def _inline(data: bytes | bytearray, shape: Any, dtype: Any, order: Any) -> Array:
    return np.ndarray(shape, dtype, data, 0, None, order)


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
    return array


def _masked(cls: Any, data: Array, mask: Any, fill_value: Any, hard_mask: bool) -> Any:
    return np.ma.MaskedArray.__new__(cls, data, mask=mask, fill_value=fill_value, hard_mask=hard_mask)


def _subclass(cls: type[Array], plain: Array, attributes: dict[str, Any]) -> Array:
    array = plain.view(cls)
    if attributes:
        vars(array).update(attributes)
    return array
