"""`map_blocks`: cutting arrays into blocks, and collecting what comes back."""

from __future__ import annotations

import functools
import mmap
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _os
from .._transport.arrays import Array, shared_lease
from .._transport.parcel import LOOP_BUDGET
from .._worker.slices import Output, compute, cut
from . import checks
from .gang import Call
from .ranges import check_range, count_blocks, parallel_for
from .stream import Stream
from .waiting import off_loop

_BLOCK_BYTES = 1 << 20  # Of the largest input, so that numpy's temporaries stay in the cache.
_FEWEST_BLOCKS = 16  # A small array may still have a slow function.
_ROWS_PER_HALO = 8  # Keeps the rows that are computed twice to a quarter.
_NARROWEST = 128  # Elements. A thinner slice of the last axis wastes most of each cache line that it reads.


def _check(arrays: tuple[Any, ...], out: Any, axis: int) -> list[Array]:
    if not arrays:
        raise TypeError("map_blocks() needs at least one array after fn")
    if out is not None and not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a numpy array, not a {type(out).__qualname__}")
    if out is not None and not out.flags.writeable:
        raise ValueError("out is read-only")
    inputs = [np.asanyarray(array) for array in arrays]
    named = {f"arrays[{position}]": array for position, array in enumerate(inputs)}
    for name, array in (named if out is None else named | {"out": out}).items():
        if not -array.ndim <= axis < array.ndim:
            raise ValueError(f"axis {axis} is out of range for {name}, whose shape is {array.shape}")
        if array.shape[axis] != inputs[0].shape[axis]:
            lengths = f"{name} has length {array.shape[axis]} but arrays[0] has {inputs[0].shape[axis]}"
            raise ValueError(f"{lengths}, along axis {axis}")
    return inputs


def _rows_per_block(inputs: list[Array], axis: int, halo: int) -> int:
    length = inputs[0].shape[axis]
    rows = _BLOCK_BYTES * length // max(1, *(array.nbytes for array in inputs))
    if inputs[0].ndim > 1 and axis % inputs[0].ndim == inputs[0].ndim - 1:
        rows = max(rows, _NARROWEST)
    rows = max(min(rows, count_blocks(length, _FEWEST_BLOCKS)), _ROWS_PER_HALO * halo, 1)
    while rows < length and 0 < length % rows <= halo:  # The last slice would be narrower than fn's stencil.
        rows += 1
    return rows


def _whereabouts(array: Array) -> tuple[str | None, int]:
    """Return the file that an array maps and where in it the array starts; or no file, and its address."""
    owner: object = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return (owner is not None and _os.mapped_file(array.ctypes.data)) or (None, array.ctypes.data)


def _may_overlap(array: Array, out: Array) -> bool:
    """Like ``np.may_share_memory``, which does not see that two maps of one file are the same data."""

    def extent(view: Array) -> tuple[str | None, int, int]:
        file, start = _whereabouts(view)
        reach = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
        return (
            file,
            start + sum(min(step, 0) for step in reach),
            start + sum(max(step, 0) for step in reach) + view.itemsize,
        )

    (file, low, high), (out_file, out_low, out_high) = extent(array), extent(out)
    return np.may_share_memory(array, out) or (
        file is not None and file == out_file and low < out_high and out_low < high
    )


class _Input:
    """An input as it was when the call began, even where ``out`` overwrites it."""

    def __init__(self, array: Array, axis: int, halo: int) -> None:
        self._array, self._axis, self._halo = array, axis, halo
        self._edges: dict[int, tuple[Array, Array]] | None = None  # Copies of the rows around each block's start.

    def protect(self, out: Array, rows: int) -> None:
        array, axis, halo = self._array, self._axis, self._halo
        if (_whereabouts(array), array.shape, array.strides) != (_whereabouts(out), out.shape, out.strides):
            self._array = array.copy()
        elif halo:  # A block overwrites only its own rows, so only what its neighbours read of them needs keeping.
            self._edges = {
                edge: (cut(array, axis, max(edge - halo, 0), edge).copy(), cut(array, axis, edge, edge + halo).copy())
                for edge in (*range(0, array.shape[axis], rows), array.shape[axis])
            }

    def block(self, start: int, stop: int) -> Array | list[Array]:
        if self._edges is None:
            return cut(self._array, self._axis, max(start - self._halo, 0), stop + self._halo)
        return [self._edges[start][0], cut(self._array, self._axis, start, stop), self._edges[stop][1]]


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _store(output: Output, results: list[tuple[int, Array]]) -> None:
    for start, result in results:
        output.store(start, result)


async def _collect(output: Output, results: list[tuple[int, Array]]) -> None:
    if output.array is None:
        output.make_like(results[0][1])
    if sum(result.nbytes for _, result in results) > LOOP_BUDGET:
        await off_loop(_store, output, results)
    else:
        _store(output, results)


class _Direct:
    """The body for workers that share our memory. Results that beat the first block's wait for it to set the dtype."""

    def __init__(self, fn: Callable[..., Any], axis: int, output: Output, block: Callable[[int, int], Any]) -> None:
        self._fn, self._axis, self._output, self._block = fn, axis, output, block
        self._lock = threading.Lock()
        self._early: list[tuple[int, Array]] = []  # Under self._lock.

    def __call__(self, start: int, stop: int) -> None:
        output = self._output
        if (result := compute(self._fn, self._axis, output, *self._block(start, stop))) is None:
            return
        with self._lock:
            if start == 0:
                output.make_like(result[1])
            if output.array is None:
                self._early.append((start, result[1].copy()))  # fn may fill the same buffer for our next block.
                return
            results, self._early = [result, *self._early], []
        _store(output, results)


async def map_blocks(
    call: Call, fn: Callable[..., Any], arrays: tuple[Any, ...], out: Any, axis: Any, halo: Any, block_size: Any
) -> Array:
    axis, halo = checks.integer("axis", axis), checks.integer("halo", halo, 0)
    inputs = _check(arrays, out, axis)
    length, size = check_range(inputs[0].shape[axis], block_size)
    rows = size or _rows_per_block(inputs, axis, halo)
    in_process = call.copies and call.engine.kind == "process"
    sources = [_Input(_read_only(array) if call.copies else array, axis, halo) for array in inputs]
    output = Output(out, axis, length)
    for array, source in zip(inputs, sources, strict=True):
        if out is not None and _may_overlap(array, out):
            await off_loop(source.protect, out, rows)

    def block(start: int, stop: int) -> tuple[Any, ...]:
        return start, stop, min(start, halo), *[source.block(start, stop) for source in sources]

    if length and not call.copies:  # Workers can cut their own slices, so the loop has no part to play.
        await parallel_for(call, length, _Direct(fn, axis, output, block), (), None, rows, with_id=False)
    else:
        # Without `out`, even an empty input needs one call, to learn the output's dtype and other axes.
        blocks = (block(start, min(start + rows, length)) for start in range(0, length or int(out is None), rows))
        reaches_out = in_process and out is not None and shared_lease(out) is not None and not np.ma.isMaskedArray(out)
        body = functools.partial(compute, fn, axis, output if reaches_out else None)
        async with Stream(call, body, blocks, star=True, ordered=out is None) as stream:
            stream.gang.track(length, lambda: min(stream.done * rows, length))
            while (run := await stream.take()) is not None:
                await _collect(output, [result for result in run[1] if result is not None])
    assert output.array is not None
    return output.array
