"""Whether arrays are the same data, in memory or in a file that they map."""

from __future__ import annotations

import mmap

import numpy as np

from .. import _platform
from .._pickling.arrays import Array
from .._worker.kinds import NDARRAYS

_MOST_WORK = 1000  # Candidates that numpy may try for an exact answer, which can take exponential time.


def _mapping(array: Array) -> mmap.mmap | None:
    owner: object = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


def _whereabouts(array: Array) -> tuple[str | None, int]:
    """Return the file that an array maps and where in it the array starts; or no file, and its address."""
    if _mapping(array) is not None and (mapped := _platform.mapping_at(array.ctypes.data)):
        return f"{mapped.device} {mapped.inode}", mapped.offset
    return None, array.ctypes.data


def _extent(array: Array) -> tuple[str | None, int, int]:
    file, start = _whereabouts(array)
    reach = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(step, 0) for step in reach), sum(max(step, 0) for step in reach)
    return file, start + low, start + high + array.itemsize


def _overlap_in_file(one: Array, other: Array) -> bool:
    """Return whether they are separate maps of the same bytes, which numpy does not see."""
    if (mapping := _mapping(one)) is None or (other_mapping := _mapping(other)) is None or mapping is other_mapping:
        return False
    (file, low, high), (other_file, other_low, other_high) = _extent(one), _extent(other)
    return file is not None and file == other_file and low < other_high and other_low < high


def _overlap_in_memory(one: Array, other: Array) -> bool:
    try:
        return np.shares_memory(one, other, max_work=_MOST_WORK)  # type: ignore[arg-type, unused-ignore]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def may_overlap(one: Array, other: Array) -> bool:
    return _overlap_in_memory(one, other) or _overlap_in_file(one, other)


def coincide(one: Array, other: Array) -> bool:
    """Return whether each element of one array lies where that of the other does."""
    return (one.shape, one.strides) == (other.shape, other.strides) and _whereabouts(one) == _whereabouts(other)


def rows_may_cross(one: Array, other: Array, axis: int) -> bool:
    """Return whether a row of one array may overlap a row of the other, or of itself, at another position."""
    if one is other and (one.flags.c_contiguous or one.flags.f_contiguous):
        return False
    if _overlap_in_file(one, other):
        return True
    if not _overlap_in_memory(one, other):
        return False
    if one.strides[axis] != other.strides[axis]:
        return True
    # With one stride, only the distance between two rows matters. So the first row can stand for all.
    length = one.shape[axis]
    return any(
        _overlap_in_memory(NDARRAYS.cut(a, axis, 0, 1), NDARRAYS.cut(b, axis, 1, length))
        for a, b in ((one, other), (other, one))
    )
