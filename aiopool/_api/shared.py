"""Arrays in shared memory."""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import Iterable
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _checks, _platform
from .._pickling import modules, shared_globals
from .._pickling.arrays import Array, shared_lease
from .._pickling.pack_state import LOOP_BUDGET
from .._shm import heap

Shape = SupportsIndex | Iterable[SupportsIndex]


def _new(shape: Any, dtype: Any, order: Any, zeroed: bool = False) -> Array:
    lengths = [_checks.integer("shape", length, 0) for length in (shape if np.iterable(shape) else [shape])]
    sample = np.empty(0, dtype)  # It settles what "U" or a subarray dtype means.
    if sample.dtype.hasobject:
        raise TypeError(f"dtype {sample.dtype} holds Python objects, which cannot live in shared memory")
    lengths += sample.shape[1:]
    if (nbytes := math.prod(lengths) * sample.itemsize) > sys.maxsize:
        raise MemoryError("No shared memory for this shape: it is larger than any address space.")
    if (memory := heap.for_imports(nbytes)) is not None:
        return np.ndarray(lengths, sample.dtype, memory, order=order)
    if not heap.sharing:
        return np.zeros(lengths, sample.dtype, order)
    if (user := modules.calling_frame()) is not None:
        shared_globals.note_sharer(user.f_globals.get("__name__"))
    lease, _ = heap.allocate(nbytes, shared=True, zeroed=zeroed)
    return np.ndarray(lengths, sample.dtype, lease, order=order)


def empty(shape: Shape, dtype: DTypeLike = float, order: Literal["C", "F"] = "C") -> Array:
    """Return an uninitialised array in shared memory. It and its views reach process jobs by reference.

    Its memory goes when the last view in any process does.

    Raises:
        MemoryError: there is no memory or no descriptor for it.
        TypeError: the dtype holds Python objects.
    """
    return _new(shape, dtype, order)


def zeros(shape: Shape, dtype: DTypeLike = float, order: Literal["C", "F"] = "C") -> Array:
    """Like `empty`, filled with zeros."""
    return _new(shape, dtype, order, zeroed=True)


async def share(array: ArrayLike, /) -> Array:
    """Return a copy of an array in shared memory, made off the event loop if it is large.

    Raises:
        MemoryError: there is no memory or no descriptor for it.
        TypeError: it holds Python objects, or has a mask that the copy would lose.
    """
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("share() would drop this array's mask. Share its .data and .mask, and join them in np.ma.array")
    source = np.asarray(array)
    # Made here and not on the thread: without the GIL, an object is freed only once the thread that made it runs.
    copy = _new(source.shape, source.dtype, "F" if source.flags.fnc else "C")
    if source.nbytes <= LOOP_BUDGET:
        np.copyto(copy, source)
    else:
        await asyncio.to_thread(_fill, copy, source)
    return copy


def _fill(copy: Array, source: Array) -> None:
    if heap.sharing:
        _platform.touch_pages(copy.ctypes.data, copy.nbytes)
    np.copyto(copy, source)


def is_shared(array: object, /) -> bool:
    """Return whether this is a view of an array from `empty`, `zeros` or `share`."""
    return isinstance(array, np.ndarray) and shared_lease(array) is not None
