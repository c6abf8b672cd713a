"""A callable that many jobs share: a handle's, or the body of a many-item call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from .. import _locks
from .._core.jobs import WorkerSet
from .._pickling import codec
from .._pickling.pack_state import Amend, Mode, PackState, TooHeavy

_tokens = itertools.count(1)
_RESEND_LIMIT = 8 << 10  # Bytes of pickle. Up to here, unpacking with every job is cheaper than a round of forgetting.


class CachedCallable:
    """It is packed once. If it is large or a handle's, each worker keeps it under its token."""

    def __init__(self, target: Callable[..., Any], name: str, mode: Mode, *, registered: bool = False) -> None:
        self.target, self.mode, self.registered = target, mode, registered
        self.__module__, _, self.__qualname__ = name.rpartition(".")
        self.token = next(_tokens)
        self.keep = registered
        self.packing: PackState | None = None  # Set under self._lock.
        self.result_sizes: list[int] = []  # Of the arrays that each call is declared to return.
        self.lacking = WorkerSet()  # Worker processes that are loading it, or have failed to.
        self._lock = _locks.new()

    def __call__(self, *args: Any) -> Any:
        return self.target(*args)

    def pack(self, budget: float, remote: bool, amend: Amend | None) -> PackState:
        if self.packing is None:
            if not self._lock.acquire(blocking=budget == math.inf):
                raise TooHeavy
            try:
                if self.packing is None:
                    packing = PackState(self.mode, budget=budget, remote=remote, amend=amend)
                    packing.snapshot = self.registered
                    codec.pack(self.target, packing, _RESEND_LIMIT)
                    copies = packing.size if self.mode is Mode.COPIED else 0
                    self.keep |= max(codec.pickle_length(packing.payload), copies) > _RESEND_LIMIT
                    for lease in packing.leases.values() if self.registered else ():
                        lease.exposed = not lease.shared  # A forked child can still call the handle.
                    self.packing = packing
            finally:
                self._lock.release()
        return self.packing
