"""Pickles that follow a value's own and share its memo. They bring what copied code reaches only by introspection.

An optional one is left out if it is large or does not travel, which a part of the value's own pickle could not be.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

from . import modules
from .pack_state import SLOT_THRESHOLD, PackState, TooHeavy

KEY = 0  # Where `PackState.memo` holds the `Copied`.
END = b"!"  # Ends a stream that has follow-ups. A pickle ends with a full stop.
_REQUIRED, _OPTIONAL = b"R", b"O"
_LIMIT = SLOT_THRESHOLD - 1  # Bytes for an optional one. It never needs a slot, so dropping it leaves nothing behind.

refused: dict[object, None] = {}  # The keys of optional ones that were left out. They are not tried again.


class Step:
    """Is unpickled as ``fn(*args)``. It takes what a ``__reduce__`` returns."""

    def __init__(self, *reduction: Any) -> None:
        self._reduction = reduction

    def __reduce__(self) -> Any:
        return self._reduction


class Copied:
    """The classes and functions that have been pickled by value so far, and what is to follow them."""

    def __init__(self) -> None:
        self.classes: list[type] = []
        self.annotated: list[Any] = []  # Functions.
        self.mentions: set[str] = set()  # Of the names in `introspection.WORDS`.
        self.optional: list[tuple[object, Step]] = []  # Each with a key for `refused`.


def copied(packing: PackState) -> Copied:
    return packing.memo.get(KEY) or packing.memo.setdefault(KEY, Copied())  # type: ignore[no-any-return]


def write(pickler: Any, required: Iterator[Step], optional: Iterator[tuple[object, Step]]) -> None:
    """Add follow-ups to what a pickler has just dumped."""
    parts, packing = pickler.parts, pickler.packing
    before = len(parts)
    for step in required:
        parts.append(_REQUIRED)
        pickler.dump(step)
    for key, step in optional:
        if key not in refused and not _try(pickler, packing, step):
            modules.remember(refused, key, None)
    if len(parts) > before:
        parts.append(END)


def _try(pickler: Any, packing: PackState, step: Step) -> bool:
    parts, notes = pickler.parts, copied(packing)
    mark, pending, root = len(parts), len(notes.optional), [step]
    trial = pickler.packing = PackState(packing.mode, budget=_LIMIT, reply=packing.reply, remote=packing.remote)
    trial.memo, trial.amend = packing.memo, packing.amend
    parts.append(_OPTIONAL)
    with contextlib.suppress(Exception, TooHeavy):  # Only the trial's own budget can run out here.
        pickler.dump(root)
        if not trial.leases and sum([memoryview(part).nbytes for part in parts[mark:]]) <= _LIMIT:
            return True
    del parts[mark:], notes.optional[pending:]
    memo = pickler.memo.copy()  # Later pickles must not refer to what this one held, from its root on.
    first = memo.get(id(root), [len(memo)])[0]
    pickler.memo = {key: entry for key, entry in memo.items() if entry[0] < first}
    return False


class _Reader(io.RawIOBase):
    """Unlike ``BytesIO``, it does not start by copying a large stream."""

    def __init__(self, view: memoryview) -> None:
        self._rest = view

    def readinto(self, buffer: Any) -> int:
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


def load(data: bytes | memoryview, buffers: Any = None) -> Any:
    """Unpickle a stream that has follow-ups."""
    file = io.BytesIO(data) if isinstance(data, bytes) else _Reader(data)
    unpickler = pickle.Unpickler(file, buffers=buffers)
    value = unpickler.load()
    while (kind := file.read(1)) != END:
        try:
            unpickler.load()
        except Exception:
            if kind == _REQUIRED:
                raise
            break  # The rest may refer to what this one held.
    return value
