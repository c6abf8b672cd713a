"""The shared memory that this process has mapped, and who is using which part of it.

An arena is one sparse file cut into equal slots. A lease is this process's use of one slot. Arrays keep their
lease as their ``base``, so a slot is in use for exactly as long as some view of it is alive.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import errno
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _locks, _platform

_SLOT_BITS = 32  # A key is an arena's id, then the slot's index in this many bits.
_SMALLEST_SLOT = 64  # Bytes: a cache line.
_MOST_DETACHED = 256  # Slots of one arena that are remapped one by one. Each may cost two of Linux's 65,530 mappings.

# For the heap and every arena. Finalizers take it, so its holder must wait for no other lock.
lock = _locks.new()


def slot_size(nbytes: int) -> int:
    """Round up to a power of two. The pages beyond ``nbytes`` are never touched, so they cost nothing."""
    return 1 << (nbytes - 1).bit_length() if nbytes > _SMALLEST_SLOT else _SMALLEST_SLOT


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


def file_size(slot: int, count: int) -> int:
    """An arena's file holds its slots, then a byte for each: see `Arena.fork_marks`."""
    return (slot + 1) * count


class Arena:
    """A mapped file of ``count`` slots. It takes over ``fd``."""

    def __init__(self, number: int, fd: int, slot: int, count: int, on_free: Callable[[int], None]) -> None:
        self.number, self.slot, self.count = number, slot, count
        self._fd, self._file = fd, os.fstat(fd)
        self.first_key = number << _SLOT_BITS
        self.on_free = on_free  # Runs in a finalizer.
        self.pid = os.getpid()  # A forked child leaves the arena alone.
        self.inherited = False  # A quicker way to tell, except during a fork.
        self.private = False  # Under the lock. Even the slots without a lease are mapped copy-on-write.
        self._detached: set[int] = set()  # Under the lock. The leased slots that are mapped copy-on-write.
        try:
            self.address = _platform.map_file(fd, 0, file_size(slot, count))
        except OSError:
            os.close(fd)
            raise
        # By slot index. Any process that forks sets them, and the heap clears them.
        self.fork_marks = ctypes.cast(self.address + slot * count, ctypes.POINTER(ctypes.c_ubyte))
        arenas[number] = self
        _reindex()

    @property
    def fd(self) -> int:
        """The descriptor. It raises if that has been closed, as the number may now be another file's."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._fd), self._file):
                return self._fd
        raise OSError(
            errno.EBADF,
            "this process has closed the descriptor of a shared array, as a daemon does. "
            "Make the array after that, or copy it with aiopool.share",
        )

    def close(self) -> None:
        with lock:
            del arenas[self.number]
            _reindex()
            _platform.unmap(self.address, file_size(self.slot, self.count))
            os.close(self.fd)

    def offset(self, key: int) -> int:
        return (key - self.first_key) * self.slot

    def lease(self, key: int, shared: bool) -> Lease:
        address = self.address + (key - self.first_key) * self.slot
        lease: Lease = _lease_type(self.slot).from_address(address)
        lease.arena, lease.key, lease.address, lease.shared = self, key, address, shared
        # A callback and not __del__, during which another thread could still reach the lease and revive it.
        leases[key] = weakref.ref(lease, functools.partial(self._vacate, key))
        if self.private or key in self._detached:  # Checked last, so that `detach` sees the lease or we see its work.
            self._reset(key)
        return lease

    def detach(self, keys: set[int]) -> None:
        """Make leased slots copy-on-write, like ordinary memory, until their leases end. Call it under the lock."""
        keys = keys - self._detached
        if self.private or len(keys) + len(self._detached) <= _MOST_DETACHED:
            runs = [(key, key + 1) for key in keys]
        else:  # Take the free slots in too, so that neighbours merge into one mapping.
            self.private = True
            others = {key for key in leases.copy() if arena_of(key) == self.number and find(key) is not None} - keys
            edges = [self.first_key - 1, *sorted(others), self.first_key + self.count]
            runs = [(before + 1, after) for before, after in itertools.pairwise(edges) if after > before + 1]
        self._detached |= keys
        for start, stop in runs:
            self._remap(start, stop - start, copy_on_write=True)

    def discard(self, key: int, count: int = 1) -> bool:
        """Give the pages of free slots back to the system. Returns whether they now read as zeros."""
        if private := self.private:  # Only a shared mapping reaches the file's pages.
            self._remap(key, count, copy_on_write=False)
        discarded = _platform.discard_pages(self.address + self.offset(key), count * self.slot)
        if private:
            self._remap(key, count, copy_on_write=True)
        return discarded

    def _vacate(self, key: int, reference: object, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting():  # Any module's globals may be gone by now, this one's too.
            return
        # A child frees the objects of its parent's other threads before any fork hook can set `inherited`.
        if self.inherited or (forking and self.pid != os.getpid()):
            return
        if self.private or key in self._detached:
            self._reset(key)
        self.on_free(key)

    def _reset(self, key: int) -> None:
        """Drop this process's private changes to a slot whose lease has just begun or ended."""
        with lock:
            self._remap(key, 1, copy_on_write=self.private and find(key) is None)
            self._detached.discard(key)

    def _remap(self, key: int, count: int, copy_on_write: bool) -> None:
        offset = self.offset(key)
        _platform.map_file(self.fd, offset, count * self.slot, at=self.address + offset, copy_on_write=copy_on_write)


arenas: dict[int, Arena] = {}  # Changed under the allocator's lock.
leases: dict[int, weakref.ref[Lease]] = {}  # By key. The allocator removes dead entries.
forking: dict[int, dict[Arena, int | None]] = {}  # For each thread that is forking, its locks: see `forks`.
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
