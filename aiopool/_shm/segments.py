"""The shared memory that this process has mapped, and who is using which part of it.

An arena is one sparse file cut into equal slots. A lease is this process's use of one slot. Arrays keep their
lease as their ``base``, so a slot is in use for exactly as long as some view of it is alive.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _platform

_SLOT_BITS = 32  # A key is an arena's id, then the slot's index in this many bits.
_SMALLEST_SLOT = 64  # Bytes: a cache line.


def slot_size(nbytes: int) -> int:
    """Round up to a power of two. The pages beyond ``nbytes`` are never touched, so they cost nothing."""
    return max(_SMALLEST_SLOT, 1 << (nbytes - 1).bit_length())


def arena_of(key: int) -> int:
    return key >> _SLOT_BITS


if TYPE_CHECKING:
    _Buffer = bytearray  # What numpy's annotations accept. The real base is a ctypes array of the slot's size.
else:
    _Buffer = object


class Lease(_Buffer):
    """A buffer over one slot."""

    arena: Arena
    key: int
    address: int
    shared: bool  # Views of it travel by reference.
    exposed = False  # The user has it as an ordinary array, which must behave as private memory.

    def __repr__(self) -> str:
        return "<aiopool shared memory>"


@functools.cache
def _lease_type(size: int) -> Any:
    # Before Python 3.12, a ctypes array is the only way to give a class the buffer protocol.
    return type("Lease", (Lease, ctypes.c_ubyte * size), {})


class Arena:
    """A mapped file of ``count`` slots. It takes over ``fd``."""

    def __init__(self, number: int, fd: int, slot: int, count: int, on_free: Callable[[int], None]) -> None:
        self.number, self.fd, self.slot, self.count = number, fd, slot, count
        self.first_key = number << _SLOT_BITS
        self.on_free = on_free  # Runs in a finalizer, so it may take no lock.
        self._detached: set[int] = set()
        try:
            self.address = _platform.map_file(fd, 0, slot * count)
        except OSError:
            os.close(fd)
            raise
        arenas[number] = self
        _reindex()

    def close(self) -> None:
        del arenas[self.number]
        _reindex()
        _platform.unmap(self.address, self.slot * self.count)
        os.close(self.fd)

    def offset(self, key: int) -> int:
        return (key - self.first_key) * self.slot

    def lease(self, key: int, shared: bool) -> Lease:
        address = self.address + self.offset(key)
        lease: Lease = _lease_type(self.slot).from_address(address)
        lease.arena, lease.key, lease.address, lease.shared = self, key, address, shared
        # A callback and not __del__, during which another thread could still reach the lease and revive it.
        leases[key] = weakref.ref(lease, functools.partial(self._vacate, key))
        return lease

    def detach(self, key: int) -> None:
        """Make a leased slot copy-on-write, like ordinary memory, until its lease ends."""
        if key not in self._detached:
            self._detached.add(key)
            self._remap(key, copy_on_write=True)

    def _vacate(self, key: int, reference: object, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting():  # Any module's globals may be gone by now, this one's too.
            return
        if key in self._detached:
            self._remap(key, copy_on_write=False)
            self._detached.remove(key)
        self.on_free(key)

    def _remap(self, key: int, copy_on_write: bool) -> None:
        offset = self.offset(key)
        _platform.map_file(self.fd, offset, self.slot, at=self.address + offset, copy_on_write=copy_on_write)


arenas: dict[int, Arena] = {}  # Changed under the allocator's lock.
leases: dict[int, weakref.ref[Lease]] = {}  # By key. The allocator removes dead entries.
_by_address: tuple[list[int], list[Arena]] = ([], [])  # Replaced whole, so readers need no lock.


def _reindex() -> None:
    global _by_address
    ordered = sorted(arenas.values(), key=lambda arena: arena.address)
    _by_address = [arena.address for arena in ordered], ordered


def find(key: int) -> Lease | None:
    """Return the live lease on a slot."""
    reference = leases.get(key)
    return None if reference is None else reference()


def held(key: int) -> Lease:
    """Return a lease that the message being read keeps alive."""
    lease = find(key)
    assert lease is not None
    return lease


def at_address(address: int) -> Lease | None:
    starts, ordered = _by_address
    position = bisect.bisect(starts, address)
    if not position:
        return None
    arena = ordered[position - 1]
    index = (address - arena.address) // arena.slot
    return find(arena.first_key + index) if index < arena.count else None


def in_users_hands() -> list[Lease]:
    alive = (reference() for reference in leases.copy().values())
    return [lease for lease in alive if lease is not None and (lease.shared or lease.exposed)]
