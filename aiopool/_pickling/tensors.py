"""Sends a CPU torch tensor as the array under it would go. Torch's own reducers handle all but the memory."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from . import arrays, memmaps, modules
from .pack_state import SLOT_THRESHOLD, Mode, PackState


def _bytes_at(address: int, nbytes: int, owner: object) -> Any:
    buffer: Any = (ctypes.c_ubyte * nbytes).from_address(address)
    buffer.owner = owner
    return buffer


def _as_array(storage: Any) -> tuple[arrays.Array, bool]:
    """Return a storage's bytes, and whether those are a shared array's or a file's."""
    address, nbytes = storage.data_ptr(), storage.nbytes()
    array = np.frombuffer(_bytes_at(address, nbytes, storage), np.uint8)
    if arrays.shared_lease(array) is not None:
        return array, True
    # Torch hides the array that a tensor was made from, so only the system can tell whether that maps a file.
    if (not storage.resizable() or storage.is_shared()) and (mapped := memmaps.map_again(address, nbytes)) is not None:
        return mapped, True
    return array, False


def reduce_tensor(tensor: Any, packing: PackState) -> Any:
    """A part of an ordinary tensor goes without the rest."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return NotImplemented
    if tensor.requires_grad or tensor.is_nested or vars(tensor):
        return NotImplemented
    storage = tensor.untyped_storage()
    if tensor.nbytes >= storage.nbytes() or storage.is_shared() or _as_array(storage)[1]:
        return NotImplemented
    packing.spend(tensor.nbytes)
    return tensor.clone().__reduce_ex__(5)


def reduce_storage(storage: Any, packing: PackState) -> Any:
    untyped = getattr(storage, "_untyped_storage", storage)  # Each public attribute of a TypedStorage warns.
    if untyped.device.type != "cpu" or not untyped.nbytes():
        return NotImplemented
    if untyped is not storage:
        return _typed, (untyped, storage.dtype)
    array, by_reference = _as_array(storage)
    return _untyped, (array, not by_reference and packing.mode is not Mode.FROZEN and array.nbytes < SLOT_THRESHOLD)


def _untyped(array: arrays.Array, adopt: bool) -> Any:
    torch: Any = modules.load("torch")
    # Torch has no read-only tensors, and warns of a buffer that says it is.
    storage = torch.frombuffer(_bytes_at(array.ctypes.data, array.nbytes, array), dtype=torch.uint8).untyped_storage()
    return storage.clone() if adopt else storage  # Only memory of torch's own can be resized.


def _typed(untyped: Any, dtype: Any) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
