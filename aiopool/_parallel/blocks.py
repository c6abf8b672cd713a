"""`map_blocks`: cutting arrays into blocks, and collecting what comes back."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _checks
from .._core.futures import off_loop
from .._pickling.arrays import Array, shared_lease
from .._pickling.pack_state import LOOP_BUDGET
from .._worker.kinds import kind_of
from .._worker.kinds.base import Piece
from .._worker.output import Output
from .._worker.slices import compute
from .block_inputs import Input, check_arrays
from .chunks import ChunkFeeder
from .group import Call
from .ranges import check_range, count_blocks, parallel_for

_BLOCK_BYTES = 1 << 20  # Of the largest input, so that numpy's temporaries stay in the cache.
_FEWEST_BLOCKS = 16  # A small array may still have a slow function.
_ROWS_PER_HALO = 8  # Keeps the rows that are computed twice to a quarter.
_NARROWEST = 128  # Elements. A thinner slice of the last axis wastes most of each cache line that it reads.


def _rows_per_block(inputs: list[Any], axis: int, halo: int) -> int:
    length = inputs[0].shape[axis]
    rows = _BLOCK_BYTES * length // max(1, *(kind_of(array).nbytes(array) for array in inputs))
    if inputs[0].ndim > 1 and axis % inputs[0].ndim == inputs[0].ndim - 1:
        rows = max(rows, _NARROWEST)
    rows = max(min(rows, count_blocks(length, _FEWEST_BLOCKS)), _ROWS_PER_HALO * halo, 1)
    while rows < length and 0 < length % rows <= halo:  # The last slice would be narrower than fn's stencil.
        rows += 1
    return int(rows)


def _store(output: Output, pieces: list[Piece]) -> None:
    for piece in pieces:
        if not output.begun:
            output.begin(piece)
        output.store(piece)


async def _collect(output: Output, pieces: list[Piece]) -> None:
    # Anything but a plain array has labels or attributes to compare, and an array of objects is filled when made.
    plain = all(type(piece.value) is np.ndarray and not piece.value.dtype.hasobject for piece in pieces)
    if plain and sum(piece.value.nbytes for piece in pieces) <= LOOP_BUDGET:
        _store(output, pieces)
    else:
        await off_loop(_store, output, pieces)


class _Direct:
    """The body for workers that share our memory. Results that beat the first block's wait for it to set the type."""

    def __init__(self, body: Callable[..., Any], output: Output, block: Callable[[int, int], Any]) -> None:
        self._body, self._output, self._block = body, output, block
        self._lock = threading.Lock()
        self._early: list[Piece] = []  # Under self._lock.

    def __call__(self, start: int, stop: int) -> None:
        output = self._output
        if (fields := self._body(*self._block(start, stop))) is None:
            return
        piece = Piece(*fields)
        with self._lock:
            if not output.begun and (start == 0 or output.chosen):
                output.begin(piece)
            if not output.begun:
                self._early.append(_detached(piece))
                return
            early, self._early = self._early, []
        _store(output, [_detached(piece) if output.keeps(piece) else piece, *early])


def _detached(piece: Piece) -> Piece:
    """Copy a result that has to wait, as fn may fill the same buffer for its next block."""
    return piece._replace(value=kind_of(piece.value).copy(piece.value))


async def map_blocks(
    call: Call, fn: Callable[..., Any], arrays: tuple[Any, ...], out: Any, axis: Any, halo: Any, block_size: Any
) -> Array | Any:
    axis, halo = _checks.integer("axis", axis), _checks.integer("halo", halo, 0)
    inputs = await check_arrays(arrays, out, axis)
    length, size = check_range(inputs[0].shape[axis], block_size)
    rows = size or _rows_per_block(inputs, axis, halo)
    if hasattr(out, "hardmask") and np.ma.getmask(out) is np.ma.nomask:
        await off_loop(setattr, out, "mask", False)  # Else each slice would make a mask that `out` does not see.
    sources = [Input(array, axis, halo) for array in inputs]
    for source in sources:
        await source.protect(call, sources, out, rows)
    output = Output(out, axis, length)
    run_block = functools.partial(compute, fn, axis, tuple(source.copying for source in sources))

    def block(start: int, stop: int) -> tuple[Any, ...]:
        return start, stop, min(start, halo), *[source.block(start, stop) for source in sources]

    if length and not call.copies:  # Workers can cut their own slices, so the loop has no part to play.
        direct = _Direct(functools.partial(run_block, output), output, block)
        await parallel_for(call, length, direct, (), None, rows, with_id=False)
    else:
        # Without `out`, even an empty input needs one call, to learn the output's dtype and other axes.
        blocks = (block(start, min(start + rows, length)) for start in range(0, length or int(out is None), rows))
        in_process = call.copies and call.backend.kind == "process"
        reaches_out = in_process and type(out) is np.ndarray and shared_lease(out) is not None
        # The workers get an Output of their own, as ours comes to hold a result.
        body = call.seeded(functools.partial(run_block, Output(out, axis, length) if reaches_out else None))
        async with ChunkFeeder(call, body, blocks, star=True, ordered=out is None) as feeder:
            feeder.group.track(length, lambda: min(feeder.done * rows, length))
            while (run := await feeder.take()) is not None:
                await _collect(output, [Piece(*fields) for fields in run[1] if fields is not None])
    return await off_loop(output.finish) if output.must_join else output.finish()
