"""Runs one chunk of items on a worker, for a `ChunkFeeder`."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from time import perf_counter
from types import CoroutineType
from typing import Any, NamedTuple

from .. import _platform
from .._errors import contain
from .._pickling import codec, guards
from .._pickling.exceptions import Raised
from . import context, forks
from .bodies import settle
from .protocol import ITEM
from .records import ATOMS, CHUNK_BYTES, UNFIT, Journal, only_atoms, open_records, recorders

_UNCOUNTED = ATOMS - {bytes}  # Results that cannot be large without taking time to make.


def _attend() -> None:
    if context.here.worker is not None:
        context.here.worker.attend()


guards.on_new = _attend
if _platform.POSIX:
    os.register_at_fork(after_in_child=_attend)


# These two travel as plain tuples, which pickle several times faster.
class Terms(NamedTuple):
    """What is the same for every chunk of a call."""

    star: bool  # Items are tuples of arguments.
    go_on: bool  # An item's error does not end the chunk.
    seconds: float  # How long a chunk may run.
    copies: bool  # Results are pickled.
    remote: bool  # The caller cannot map the worker's memory.
    name: str


class Reply(NamedTuple):
    """The outcome of a chunk. Items that have no result here have not run."""

    results: list[Any]
    failed: bool  # One of the results is a `Raised`.
    full: bool = False  # The chunk ended for lack of room.
    seconds: float = 0.0


class _Sealed(NamedTuple):
    """A reply whose first ``length`` results are records. Unpickling it opens them, off the loop if they are large."""

    reply: tuple[Any, ...]
    length: int
    name: str

    def __reduce__(self) -> Any:
        return _open, tuple(self)


def _open(fields: tuple[Any, ...], length: int, name: str) -> Reply:
    results, _, full, seconds = fields
    results[:length] = open_records(results[:length], name)
    return Reply(results, Raised in map(type, results), full, seconds)


def run_items(fn: Callable[..., Any], terms: Terms, items: list[Any], journal: Journal | None) -> tuple[Any, ...]:
    """Call ``fn`` on items until they, the time or the room run out. The caller receives a `Reply`'s fields."""
    star, go_on, seconds, copies, remote, name = terms
    results: list[Any] = []
    failed = full = False
    record = next(ways := recorders(journal is not None, remote))
    packed = 0  # How many results there are up to the last that is packed.
    # The deadline limits how much memory results can fill. But untouched zeros take no time to make, so count too.
    room, ndarray = CHUNK_BYTES, getattr(sys.modules.get("numpy"), "ndarray", None)
    worker, depth, began = context.worker(), forks.depth, perf_counter()
    page, position, deadline = worker.page, -1.0, began + seconds
    # A failed chunk is blamed on its last item, so the chunk must end with the item that changes a guarded copy.
    guarded = copies and bool(guards.current.guards or guards.standing)
    worker.attend_at = -math.inf if guarded else deadline
    try:
        for item in items if journal is None else journal.admit(items, results):
            if page is not None:
                page[ITEM] = position = position + 1.0  # Half the cost of an integer.
            try:
                value = fn(*item) if star else fn(item)
                if type(value) in _UNCOUNTED and perf_counter() < worker.attend_at:
                    results.append(value)
                    continue
                if (kind := type(value)) is bytes:
                    if (room := room - len(value)) > 0 and perf_counter() < worker.attend_at:
                        results.append(value)
                        continue
                elif kind is ndarray:
                    room -= value.nbytes
                elif kind is CoroutineType:
                    kind = type(value := settle(value))
            except BaseException as error:
                if context.cancelled():
                    raise
                value, kind, failed = Raised(contain(error)), Raised, True
            results.append(value)
            if (now := perf_counter()) > worker.attend_at:
                guarded = copies and bool(guards.current.guards or guards.standing)  # The item may have added one.
                worker.rng, worker.attend_at = None, -math.inf if guarded else deadline
                if forks.depth != depth:
                    forks.end_child(value.error if kind is Raised else None)
                if now > deadline or (guarded and (full := guards.any_changed())):
                    break
            if room <= 0:
                break
            if kind in ATOMS or (kind is tuple and only_atoms(map(type, value))):
                continue
            if failed and not go_on:
                break
            if copies and len(results) < len(items):
                while (entry := record(value)) is None:
                    record = next(ways)
                if full := entry is UNFIT:
                    break
                results[-1] = entry
                if type(entry) is tuple:
                    packed, data = len(results), entry[1]
                    if (room := room - (len(data) if type(data) is bytes else codec.pickle_length(data[0]))) <= 0:
                        break
        reply = results, failed, full or (journal is not None and journal.full), perf_counter() - began
        return _Sealed(reply, packed, name) if packed else reply
    finally:
        # An error's traceback holds this frame, and would keep them alive in a cycle.
        results = items = journal = value = entry = reply = record = None  # type: ignore[assignment]
