"""How numpy arrays travel: shared ones by reference, all others as copies."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import segments
from .parcel import SLOT_THRESHOLD, Mode, Parcel
from .segments import Lease

Array = NDArray[Any]


def shared_lease(array: Array) -> Lease | None:
    """Return the lease that a view of a shared array lies in."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if owner is None:
        return None
    # as_strided, memoryviews and other libraries break the chain of bases, but not the address.
    lease: Any = owner if isinstance(owner, Lease) else segments.at_address(array.ctypes.data)
    return lease if lease is not None and lease.shared else None


def reduce_array(array: Array, parcel: Parcel) -> Any:
    if type(array) is not np.ndarray:
        return _reduce_subclass(array)
    dtype = array.dtype
    if dtype.hasobject:
        return (_frozen_objects, array.__reduce__()) if parcel.mode is Mode.FROZEN else NotImplemented
    kind = dtype.char if dtype.isbuiltin == 1 else dtype  # A character pickles ten times faster.
    if array.base is not None and (lease := shared_lease(array)) is not None:
        writeable = array.flags.writeable
        if not parcel.remote:
            parcel.writable |= writeable
            offset = array.ctypes.data - lease.address if array.size else 0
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


def _reduce_subclass(array: Array) -> Any:
    cls = type(array)
    plain = np.ndarray.view(array, np.ndarray)
    if isinstance(array, np.ma.MaskedArray):
        if array is np.ma.masked:
            return NotImplemented
        parts: Any = array
        return _masked, (cls, parts.data, np.ma.getmask(array), parts._fill_value, parts.hardmask)
    if cls.__reduce__ is np.ndarray.__reduce__ and cls.__reduce_ex__ is np.ndarray.__reduce_ex__:
        # A memmap's attributes describe a mapping that the copy does not have.
        return _subclass, (cls, plain, {} if isinstance(array, np.memmap) else getattr(array, "__dict__", {}))
    if shared_lease(plain) is not None:  # Its own way of pickling would make a silent copy.
        return _subclass, (cls, plain, getattr(array, "__dict__", {}))
    return NotImplemented


def _view(key: int, offset: int, shape: Any, strides: Any, dtype: Any, writeable: bool) -> Array:
    array: Array = np.ndarray(shape, dtype, segments.held(key), offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def _inline(data: bytes | bytearray, shape: Any, dtype: Any, order: Any) -> Array:
    return np.ndarray(shape, dtype, data, order=order)


def _copy(key: int, shape: Any, dtype: Any, order: Any, mode: int) -> Array:
    lease = segments.held(key)
    array: Array = np.ndarray(shape, dtype, lease, order=order)
    if mode == Mode.COPIED.value:
        return array.copy(order)
    lease.exposed = True
    if mode == Mode.FROZEN.value:
        array.flags.writeable = False
    return array


def _frozen_objects(make: Any, arguments: Any, state: Any) -> Array:
    array: Array = make(*arguments)
    array.__setstate__(state)
    array.flags.writeable = False
    return array


def _masked(cls: Any, data: Array, mask: Any, fill_value: Any, hard_mask: bool) -> Any:
    return np.ma.MaskedArray.__new__(cls, data, mask=mask, fill_value=fill_value, hard_mask=hard_mask)


def _subclass(cls: type[Array], plain: Array, attributes: dict[str, Any]) -> Array:
    array = plain.view(cls)
    if attributes:
        vars(array).update(attributes)
    return array
