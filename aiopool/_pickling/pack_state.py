"""A packed value, and the state of packing one."""

from __future__ import annotations

import enum
import mmap
from collections.abc import Callable
from typing import Any

from .._shm import heap
from .._shm.segments import Lease

LOOP_BUDGET = 256 << 10  # Bytes that an event loop may copy for one value. More goes to a thread.
# Bytes. From here on, a slot of shared memory is cheaper than the pipe. A fork remaps it, so it is whole pages.
SLOT_THRESHOLD = max(32 << 10, mmap.PAGESIZE)

# What crosses the pipe: a pickle, or (pickle or its slot and length, slots used, out-of-band buffers).
Payload = bytes | tuple[bytes | tuple[int, int], list[tuple[int, bool]], list[tuple[int, int]]]
Owner = str | int  # The name of a module, or the id of a class.
# Changes the globals or class attributes that are about to be copied, as those of an initializer stay where they are.
Amend = Callable[[Owner, dict[str, Any]], None]


class Mode(enum.Enum):
    """How the receivers get ordinary arrays."""

    ONCE = enum.auto()  # There is one receiver, which keeps the buffer.
    FROZEN = enum.auto()  # All receivers share one read-only buffer.
    COPIED = enum.auto()  # Each receiver copies the buffer.


class TooHeavy(BaseException):
    """Packing would copy more than an event loop may. It has to start again on a thread."""


class PackState:
    """A value on its way to another process. The shared memory that it names stays put while the packing lives."""

    __slots__ = (
        "amend",
        "budget",
        "buffers",
        "froze_writable",
        "frozen",
        "leases",
        "memo",
        "mode",
        "payload",
        "remote",
        "reply",
        "size",
        "snapshot",
        "writable",
    )

    payload: Payload

    def __init__(
        self,
        mode: Mode = Mode.ONCE,
        *,
        budget: float = float("inf"),
        reply: bool = False,
        remote: bool = False,
        amend: Amend | None = None,
    ) -> None:
        self.mode = mode
        self.budget = budget  # Bytes that packing may copy.
        self.reply = reply  # It goes from a worker to the caller.
        self.remote = remote  # The receiver cannot map our memory.
        self.amend = amend
        self.snapshot = False  # It is a handle's, and keeps its globals while other calls bring newer ones.
        self.size = 0  # Bytes copied so far.
        self.writable = False  # The receiver will be able to write to the sender's arrays.
        self.froze_writable = False  # An array that the sender can write to will arrive read-only.
        self.frozen: tuple[tuple[Any, Any], ...] = ()  # Each array whose read-only copy is in a slot, and that copy.
        self.leases: dict[int, Lease] = {}
        self.buffers: list[tuple[int, int]] = []
        self.memo: dict[int, Any] = {}  # Stand-ins for the scopes and cells that functions share, by id.

    def spend(self, nbytes: int) -> None:
        self.size += nbytes
        if self.size > self.budget:
            raise TooHeavy

    def refer(self, lease: Lease) -> int:
        self.leases[lease.key] = lease
        return lease.key

    def slot(self, nbytes: int) -> Lease:
        """Return a slot of this packing's own, ready to be filled."""
        lease = heap.allocate_to_fill(nbytes)
        self.refer(lease)
        return lease
