"""Pickles a chunk's results one at a time, and names only once the classes and strings that they have in common.

Those are put in the memo before each pickle. The unpickler gets them as out-of-band buffers, which may be any objects.
"""

from __future__ import annotations

import pickle
from collections import Counter
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .._imports import late
from . import codec, functions
from .pack_state import SLOT_THRESHOLD, PackState, TooHeavy

_SAMPLES = 2  # Values that are compared, to find what all have in common.
_MOST_NAMES = 64  # Each costs every value a little, whether it is used or not.
_MEMOIZE_BUFFER = pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP


def _is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is FunctionType:
        return functions.address_of(value) is not None
    if kind is BuiltinFunctionType:
        return type(value.__self__) is ModuleType
    if kind.__module__ == "numpy.dtypes":
        return bool(value.isbuiltin == 1)
    return kind is str or isinstance(value, type) or value is functions.at_address


class Writer:
    """It takes only values that need no more than their own pickle: no shared memory, and no copied code."""

    def __init__(self, remote: bool) -> None:
        self._pickler = codec.Pickler()
        self._packing = self._pickler.packing = PackState(reply=True, remote=remote, budget=SLOT_THRESHOLD - 1)
        self._memo: Any = self._pickler.memo.copy()
        self._samples: list[list[object]] = []
        self._left = _SAMPLES

    def dumps(self, value: object) -> tuple[Any, ...] | None:
        """Return ``...`` and the value's pickle, then any names for later ones. After None, it is spent."""
        pickler, packing = self._pickler, self._packing
        try:
            pickler.dump(value)
        except (Exception, TooHeavy):
            return None
        if packing.leases or packing.memo:
            return None
        record: tuple[Any, ...] = ..., b"".join(pickler.parts)
        if self._left:
            record += self._learn()
        pickler.parts.clear()
        pickler.memo, packing.size = self._memo, 0
        return record

    def _learn(self) -> tuple[list[str | bytes], ...]:
        self._left -= 1
        self._samples.append([value for _, value in self._pickler.memo.copy().values()])
        if self._left:
            return ()
        counts = Counter(id(value) for sample in self._samples for value in sample)
        common = [value for value in self._samples[0] if counts[id(value)] == _SAMPLES and _is_constant(value)]
        common = sorted(common, key=lambda value: type(value) is str)[:_MOST_NAMES]
        holder = codec.Pickler()  # Another pickler's memo is copied far quicker than a dict.
        holder.memo = {id(value): (index, value) for index, value in enumerate(common)}
        self._memo = holder.memo
        self._samples.clear()
        return ([value if type(value) is str else codec.pack_reply(value) for value in common],)  # type: ignore[misc]


class Reader:
    """Give it a writer's records in their order."""

    def __init__(self) -> None:
        self._prefix = b""
        self._names: list[object] = []
        self._failures: dict[int, BaseException] = {}  # Of the names that could not be unpickled, by index.

    def loads(self, record: tuple[Any, ...]) -> Any:
        try:
            if self._failures:
                self._refuse_failed_names(record[1])
            return pickle.loads(self._prefix + record[1], buffers=self._names)
        finally:
            if len(record) > 2:
                self._learn(record[2])

    def _learn(self, names: list[Any]) -> None:
        self._prefix, self._names = _MEMOIZE_BUFFER * len(names), names
        for index, name in enumerate(names):
            try:
                names[index] = name if type(name) is str else codec.unpack(name)
            except BaseException as problem:
                self._failures[index] = problem

    def _refuse_failed_names(self, data: bytes) -> None:
        with late:
            import pickletools

        for opcode, index, _ in pickletools.genops(data):
            if opcode.name == "BINGET" and index in self._failures:
                raise self._failures[index]
