"""One block of `map_blocks`: calling the function, trimming the halo, and storing the result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._transport.arrays import Array
from .bodies import settle


def cut(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(slice(None),) * (axis % array.ndim) + (slice(start, stop),)]


class Output:
    """Where results go. ``array`` is ``None`` until the first block has shown its dtype and other axes."""

    def __init__(self, array: Array | None, axis: int, length: int) -> None:
        self.array, self._axis, self._length = array, axis, length
        self._chosen = array is not None

    def make_like(self, result: Array) -> None:
        shape = list(result.shape)
        shape[self._axis] = self._length
        array = np.empty(shape, result.dtype)
        if isinstance(result, np.ma.MaskedArray):
            array = np.ma.masked_array(array, np.zeros(shape, bool))
            vars(array)["_fill_value"] = vars(result)["_fill_value"]  # The public setter would cast a default.
        self.array = array

    def store(self, start: int, result: Array) -> None:
        assert self.array is not None
        place = cut(self.array, self._axis, start, start + result.shape[self._axis])
        what = "out" if self._chosen else "the first block's result"
        if place.shape != result.shape:
            raise ValueError(
                f"fn returned shape {result.shape} for the block at {start}, but {what} needs {place.shape}"
            )
        # Rounding to a narrower float is what its owner asked for. Wrapping an integer or cutting a string is not.
        casting: Any = "same_kind" if self._chosen and place.dtype.kind in "fc" else "safe"
        if not np.can_cast(result.dtype, place.dtype, casting):
            raise TypeError(
                f"fn returned {result.dtype} for the block at {start}, which cannot be cast safely to the "
                f"{place.dtype} of {what}"
            )
        place[...] = result


def _join(pieces: list[Array], axis: int) -> Array:
    join: Callable[..., Array] = np.ma.concatenate if np.ma.isMaskedArray(pieces[0]) else np.concatenate
    return join(pieces, axis).astype(pieces[0].dtype, copy=False)  # Joining makes the byte order native.


def compute(
    fn: Callable[..., Any], axis: int, output: Output | None, start: int, stop: int, before: int, *inputs: Any
) -> tuple[int, Array] | None:
    """Run a block, whose inputs begin ``before`` rows ahead of ``start``. Returns its result unless that is stored."""
    slices = [_join(piece, axis) if type(piece) is list else piece for piece in inputs]
    result = np.asanyarray(settle(fn(*slices)))
    length = slices[0].shape[axis]
    if not -result.ndim <= axis < result.ndim or result.shape[axis] != length:
        raise ValueError(f"fn must return length {length} along axis {axis}, like its input, not shape {result.shape}")
    result = cut(result, axis, before, before + stop - start)
    if output is None or output.array is None:
        return start, result
    output.store(start, result)
    return None
