"""The inputs of `map_blocks`: checking them, and keeping each block's slices safe from other blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.futures import off_loop
from .._pickling.arrays import Array, is_writeable, shared_lease
from .._pickling.pack_state import LOOP_BUDGET
from .._worker.kinds import CONVERTED, NDARRAYS, kind_of
from .._worker.kinds.base import LabelledKind
from .._worker.slices import ALWAYS, IF_READ_ONLY, NEVER
from .group import Call
from .overlap import coincide, may_overlap, rows_may_cross


def _bytes_as_array(value: Any) -> int:
    """Estimate the size of a nested list from its first items."""
    count = 1
    for _ in range(64):  # numpy's most dimensions. A list may hold itself.
        if not isinstance(value, list | tuple | range) or not value:
            break
        count, value = count * len(value), value[0]
    return count * (4 * len(value) if isinstance(value, str | bytes) else int(getattr(value, "nbytes", 8)))


async def check_arrays(arrays: tuple[Any, ...], out: Any, axis: int) -> list[Any]:
    """Return the inputs, with lists as ndarrays."""
    if not arrays:
        raise TypeError("map_blocks() needs at least one array after fn")
    if out is not None and not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a numpy array, not a {type(out).__qualname__}. Leave it out to get a new result")
    if out is not None and not out.flags.writeable:
        raise ValueError("out is read-only")
    named: dict[str, Any] = {}
    labelled: dict[LabelledKind, dict[str, Any]] = {}
    for position, array in enumerate(arrays):
        name = f"arrays[{position}]"
        if isinstance(array, CONVERTED):
            large = _bytes_as_array(array) > LOOP_BUDGET
            array = await off_loop(np.asarray, array) if large else np.asarray(array)
        elif isinstance(kind := kind_of(array, name), LabelledKind):
            labelled.setdefault(kind, {})[name] = array
        named[name] = array
    inputs = list(named.values())
    for name, array in (named if out is None else named | {"out": out}).items():
        if not -array.ndim <= axis < array.ndim:
            raise ValueError(f"axis {axis} is out of range for {name}, whose shape is {array.shape}")
        if array.shape[axis] != inputs[0].shape[axis]:
            lengths = f"{name} has length {array.shape[axis]} but arrays[0] has {inputs[0].shape[axis]}"
            raise ValueError(f"{lengths}, along axis {axis}")
    for kind, group in labelled.items():
        if len(group) > 1:
            await off_loop(kind.check_aligned, group, axis)
    return inputs


class Input:
    """An input as it was when the call began, whatever ``fn`` does to its slices, even if ``out`` overwrites it."""

    def __init__(self, array: Any, axis: int, halo: int) -> None:
        self._array, self._axis, self._halo = array, axis, halo
        self._kind = kind_of(array)
        self._cut, self._buffers = self._kind.cut, self._kind.buffers(array)
        self._edges: dict[int, tuple[Array, Array]] | None = None  # Copies of the rows around each block's start.
        self.copying = NEVER

    async def protect(self, call: Call, inputs: list[Input], out: Array | None, rows: int) -> None:
        """Decide on `copying`, and save what ``out`` would overwrite too soon."""
        out_buffers = [] if out is None else NDARRAYS.buffers(out)
        overwritten = any(may_overlap(ours, theirs) for ours in self._buffers for theirs in out_buffers)
        shared = [call.copies and shared_lease(buffer) is not None for buffer in self._buffers]
        if self._kind is not NDARRAYS:
            self.copying = ALWAYS  # Even without a halo, all slices share the labels of the other axes.
            refused = any(shared) and call.backend.kind == "executor"  # It takes no writable shared array.
            if overwritten or refused:
                await off_loop(self._copy_whole)
            return
        if call.copies and not (call.backend.kind == "process" and all(shared)):
            # What travels by reference, as a memmap does, arrives read-only; what arrives writable is a copy already.
            self._array = NDARRAYS.read_only(self._array)
            self.copying = IF_READ_ONLY
        elif any(map(is_writeable, self._buffers)) and self._seen_by_other_blocks(inputs):
            self.copying = ALWAYS  # The workers see the caller's own memory.
        if overwritten:
            await off_loop(self._save_from, out_buffers, rows)

    def block(self, start: int, stop: int) -> Any:
        cut = self._cut
        if self._edges is None:
            return cut(self._array, self._axis, max(start - self._halo, 0), stop + self._halo)
        return [self._edges[start][0], cut(self._array, self._axis, start, stop), self._edges[stop][1]]

    def _seen_by_other_blocks(self, inputs: list[Input]) -> bool:
        return self._halo > 0 or any(
            rows_may_cross(ours, theirs, self._axis) if other._kind is NDARRAYS else may_overlap(ours, theirs)
            for ours in self._buffers
            for other in inputs
            for theirs in other._buffers
        )

    def _copy_whole(self) -> None:
        self._array = self._kind.copy(self._array)

    def _save_from(self, out_buffers: list[Array], rows: int) -> None:
        array, axis, halo = self._array, self._axis, self._halo
        pairs = [(ours, theirs) for ours in self._buffers for theirs in out_buffers if may_overlap(ours, theirs)]
        if not all(coincide(*pair) for pair in pairs):
            self._copy_whole()
        elif halo and type(array) is not np.ndarray and NDARRAYS.follows_rows(array, axis):
            self._copy_whole()  # Its slices could not be put together from parts.
        elif halo:  # A block overwrites only its own rows, so only what its neighbours read of them needs keeping.

            def saved(start: int, stop: int) -> Array:
                return NDARRAYS.copy(NDARRAYS.cut(array, axis, max(start, 0), stop))

            edges = *range(0, array.shape[axis], rows), array.shape[axis]
            self._edges = {edge: (saved(edge - halo, edge), saved(edge, edge + halo)) for edge in edges}
