"""Hands out slots of shared memory, recycles them, and gives idle memory back.

The process that owns the pools is the only allocator. Its workers ask it for slots, so a dead worker leaks none.
"""

from __future__ import annotations

import _thread
import ctypes
import errno
import math
import mmap
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import Any, Protocol

from .. import _locks, _platform
from . import forks, segments
from .segments import Arena, Lease

_SMALLEST_ARENA = 16 << 20  # Bytes of address space. Each further arena of a size doubles the number of its slots.
_CHECK_EVERY = 8 << 20  # Bytes of fresh pages. Beside that many, asking how much memory is left costs little.
_HEADROOM = 16 << 20  # Bytes that stay free, for those unchecked pages and for handling the MemoryError.
_MOST_WARM = 1 << 30  # Bytes of freed slots that keep their pages; a quarter of the free memory, if that is less.
_CLEARED_SIZE = 256 << 10  # Bytes. Up to here, clearing a used slot is cheaper than faulting in a new one.
_KEEP_WARM = 4.0  # Seconds that a freed slot keeps its pages. Fresh pages cost ten times a copy into warm ones.
_TRIM_INTERVAL = 0.5
_ADVICE: dict[object, str] = {errno.EMFILE: "Close some files or raise `ulimit -n`.", errno.EFBIG: "Raise `ulimit -f`."}


class Allocator(Protocol):
    def allocate(self, nbytes: int, *, shared: bool = False, zeroed: bool = False) -> tuple[Lease, bool]:
        """Return a slot, and whether its pages are already in memory."""

    def borrow(self, key: int, shared: bool) -> Lease:
        """Return a lease on a slot that a message names."""


class _FreeList:
    """The free slots of one arena."""

    def __init__(self, arena: Arena, kind: tuple[int, bool]) -> None:
        self.arena, self.kind = arena, kind
        self.unused = arena.first_key  # This slot and all after it have never been used.
        self.warm: deque[tuple[float, int]] = deque()  # When each was freed, in ns; oldest first.
        self.cold: list[int] = []  # Given back to the system, so they read as zeros.
        self.busy = 0
        self.untracked = False  # A forked child may see some slots for good. They are on no list, and never cleared.


class Heap:
    """Its fields are under `segments.lock`, except where they say otherwise."""

    def __init__(self) -> None:
        # By slot size and whether they are for shared arrays. Those are kept apart, since a fork remaps the others.
        self._free_lists: defaultdict[tuple[int, bool], list[_FreeList]] = defaultdict(list)
        self._by_number: dict[int, _FreeList] = {}
        self._next_number = max(segments.arenas, default=0) + 1
        self._reserved: Counter[tuple[int, bool]] = Counter()  # How many slots of each kind stay warm.
        self._freed: deque[int] = deque()  # Finalizers append; whoever holds the lock pops.
        self._allocated_at: dict[int, int] = {}  # By key.
        # The key and release time of freed slots that a forked child can see, by arena and the time of that fork.
        self._pinned: defaultdict[tuple[Arena, int], list[tuple[int, int]]] = defaultdict(list)
        self._warm_bytes = 0  # Finalizers add to it without the lock, so it is an estimate, which `trim` corrects.
        self._warm_limit = _MOST_WARM
        self._unchecked = _CHECK_EVERY  # Bytes of fresh pages handed out since the last look at free memory.
        self.sizes: dict[int, int] = {}  # The bytes asked for, by key.
        self.shared: set[int] = set()  # The keys of shared arrays. Read without the lock.

    def borrow(self, key: int, shared: bool) -> Lease:
        return segments.held(key)

    def allocate(self, nbytes: int, *, shared: bool = False, zeroed: bool = False) -> tuple[Lease, bool]:
        size = segments.slot_size(nbytes)
        with segments.lock:
            if self._freed:
                self._list_freed()
            for free_list in self._free_lists[size, shared]:
                arena = free_list.arena
                # Reusing the gaps of a private arena would split its one mapping into thousands.
                if free_list.warm and nbytes <= arena.slot and not arena.private:
                    warm, key = True, free_list.warm.pop()[1]
                    self._warm_bytes -= size
                    break
            else:
                free_list, key = self._take_cold((size, shared), nbytes)
                warm, arena = False, free_list.arena
            free_list.busy += 1
            self.sizes[key] = nbytes
            self._allocated_at[key] = monotonic_ns()
            if shared:
                self.shared.add(key)
            lease = arena.lease(key, shared)
        if zeroed and warm and nbytes > _CLEARED_SIZE:
            warm = not _platform.discard_pages(lease.address, arena.slot)
        if _platform.FAULTS_CAN_FAIL:
            _platform.reserve_pages(arena.fd, arena.offset(key), max(nbytes, 1))
        if zeroed and warm:
            ctypes.memset(lease.address, 0, nbytes)
        return lease, warm

    def _take_cold(self, kind: tuple[int, bool], nbytes: int) -> tuple[_FreeList, int]:
        self._unchecked += nbytes
        if self._unchecked >= _CHECK_EVERY:
            if nbytes > self.measure() or self._warm_bytes > self._warm_limit:
                self.unpin()
                self.trim(0)
                if nbytes > (free := self.measure()):
                    raise OSError(errno.ENOMEM, f"the machine or container has only {max(free, 0):,} bytes to spare")
            self._unchecked = 0
        for free_list in self._free_lists[kind]:
            if nbytes <= (arena := free_list.arena).slot and not arena.private:
                if free_list.cold:
                    return free_list, free_list.cold.pop()
                if free_list.unused < arena.first_key + arena.count:
                    break
        else:
            free_list = self._add_arena(kind, nbytes)
        free_list.unused += 1
        return free_list, free_list.unused - 1

    def _add_arena(self, kind: tuple[int, bool], nbytes: int) -> _FreeList:
        slot, growth = kind[0], 1
        if _platform.soft_limit("AS") < math.inf:  # Waste an eighth at most, in each slot and in unused slots.
            step = max(slot // 16, mmap.PAGESIZE)
            slot, growth = min(slot, max(step, nbytes + -nbytes % step)), 8
        in_use = sum(at.busy for at in self._free_lists[kind] if at.arena.slot == slot and not at.arena.private)
        count = max(_SMALLEST_ARENA // slot, in_use // growth, 1)
        for last_try in False, True:
            try:
                fd = _platform.anonymous_file(segments.file_size(slot, count))
                arena = Arena(self._next_number, fd, slot, count, partial(self._free, kind[0]))
                break
            except OSError:
                if last_try:
                    raise
                self.unpin()
                self.trim(0)  # Idle arenas hold address space and descriptors.
                count = max(count // 8, 1)
        free_list = self._by_number[arena.number] = _FreeList(arena, kind)
        self._free_lists[kind].append(free_list)
        self._next_number += 1
        return free_list

    def measure(self) -> int:
        """Return the free memory, counting slots that are not written yet as full. Sets the limit on warm slots."""
        with segments.lock:
            self._list_freed()
            resident = sum(os.fstat(at.arena.fd).st_blocks * 512 for at in self._by_number.values())
            unwritten = sum(self.sizes.values()) + self._warm_bytes - resident
        free = _platform.available_memory(max(unwritten, 0)) - _HEADROOM
        self._warm_limit = min(max((free + self._warm_bytes) // 4, _CHECK_EVERY), _MOST_WARM)
        return free

    def reserve(self, nbytes: int, count: int) -> None:
        """Fault in ``count`` slots and keep that many warm. A negative count ends the reservation."""
        with segments.lock:
            self._reserved[segments.slot_size(nbytes), False] += count
        for lease, _ in [allocate(nbytes) for _ in range(count)]:
            _platform.touch_pages(lease.address, nbytes)
        _start_trim_thread()

    def bytes_in_use(self) -> int:
        with segments.lock:
            self._list_freed()
            return sum(self.sizes.values())

    def _free(self, size: int, key: int) -> None:
        self._freed.append(key)
        self._warm_bytes += size
        # When memory is short, the program's next allocation cannot wait for the trim thread.
        if self._warm_limit < self._warm_bytes and self._warm_limit < _MOST_WARM and not _locks.is_ours(segments.lock):
            self.trim(0)
        _start_trim_thread()

    def _list_freed(self) -> None:
        while self._freed:
            key = self._freed.popleft()
            del segments.leases[key]
            self._release(key, monotonic_ns())

    def _release(self, key: int, freed_at: int) -> None:
        """Put a freed slot on its list, unless a forked child can see it."""
        free_list = self._by_number[segments.arena_of(key)]
        arena = free_list.arena
        mark = arena.fork_marks[key - arena.first_key]
        if mark & forks.UNTRACKED:
            free_list.untracked = True
        else:
            # A fork that is under way may not have marked this slot yet.
            if mark or (segments.forking and _platform.LINUX):
                if (forked_at := _platform.find_lock(arena.fd, self._allocated_at[key], freed_at)) is not None:
                    self._pinned[arena, forked_at].append((key, freed_at))
                    return
                arena.fork_marks[key - arena.first_key] = 0
            free_list.warm.append((freed_at, key))
        del self.sizes[key], self._allocated_at[key]
        self.shared.discard(key)
        free_list.busy -= 1

    def unpin(self) -> None:
        """Release the slots that were kept for forked children that have since ended."""
        with segments.lock:
            for arena, forked_at in list(self._pinned):
                if _platform.find_lock(arena.fd, forked_at, forked_at) is None:
                    for key, freed_at in self._pinned.pop((arena, forked_at)):
                        self._warm_bytes += arena.slot
                        self._release(key, freed_at)

    def trim(self, age: float) -> None:
        """Give back what has been free for ``age`` seconds, or all that is free if it is over the limit."""
        stale: list[tuple[_FreeList, int]] = []
        with segments.lock:
            self._list_freed()
            cutoff = monotonic_ns() - (age * 1e9 if age and self._warm_bytes <= self._warm_limit else 0)
            self._warm_bytes = 0
            for kind, free_lists in self._free_lists.items():
                spare = sum(len(free_list.warm) for free_list in free_lists) - self._reserved[kind]
                for free_list in free_lists:
                    while spare > 0 and free_list.warm and free_list.warm[0][0] <= cutoff:
                        stale.append((free_list, free_list.warm.popleft()[1]))
                        free_list.busy += 1
                        spare -= 1
                self._warm_bytes += max(spare, 0) * kind[0]
        # Freeing a gigabyte takes a tenth of a second, which the event loop must not spend waiting for the lock.
        gone = [free_list.arena.discard(key) for free_list, key in stale]
        with segments.lock:
            for (free_list, key), discarded in zip(stale, gone, strict=True):
                free_list.busy -= 1
                if discarded:
                    free_list.cold.append(key)
                else:  # Smaller than a page. It goes with its arena.
                    free_list.warm.appendleft((-math.inf, key))
            for free_list in list(self._by_number.values()):
                if not free_list.busy and (not free_list.warm or free_list.warm[-1][0] == -math.inf):
                    self._close(free_list)

    def _close(self, free_list: _FreeList) -> None:
        arena = free_list.arena
        self._free_lists[free_list.kind].remove(free_list)
        del self._by_number[arena.number]
        if not free_list.untracked:
            arena.discard(arena.first_key, arena.count)  # Workers may still have it mapped.
        arena.close()

    def needs_trim(self) -> bool:
        return bool(self._freed or self._pinned or self._warm_bytes > 0)


local = Heap()
allocator: Allocator = local  # A worker process replaces this with one that asks its owner.
# Whether `empty` and its kin give shared memory. Not in the fork server, whose arenas the pool would not know.
sharing = _platform.POSIX
# A worker process replaces this. During an import, it gives the memory for an array that cannot be the caller's.
for_imports: Callable[[int], Any] = lambda nbytes: None  # noqa: E731


def allocate(nbytes: int, *, shared: bool = False, zeroed: bool = False) -> tuple[Lease, bool]:
    """Return a slot and whether it is warm, or raise a `MemoryError` that says what ran out."""
    try:
        # Under `ulimit -v` slots fit closely, so the one that a worker was lent for its result may be too small.
        while (slot := allocator.allocate(nbytes, shared=shared, zeroed=zeroed))[0].arena.slot < nbytes:
            pass
        return slot
    except OSError as error:
        advice = _ADVICE.get(error.errno, "Free some arrays.")
        if error.errno == errno.ENOMEM and _platform.soft_limit("AS") < math.inf:
            advice = "Free some arrays or raise `ulimit -v`."
        raise MemoryError(f"No shared memory for a buffer of {nbytes:,} bytes: {error.strerror}. {advice}") from error


def allocate_uncounted(nbytes: int) -> Lease:
    """Return a slot for a pool's own records, which are not part of ``shared_bytes``."""
    lease = allocate(nbytes)[0]
    local.sizes[lease.key] = 0
    return lease


def allocate_to_fill(nbytes: int) -> Lease:
    """Return a slot that the caller is about to write from end to end."""
    lease, warm = allocate(nbytes)
    if not warm:
        _platform.touch_pages(lease.address, nbytes)
    return lease


# The trim thread exists only while there is memory to give back.

_trimming = _thread.allocate_lock()  # Held while it runs.


def _start_trim_thread() -> None:
    if not _trimming.locked() and _trimming.acquire(blocking=False):
        try:
            _thread.start_new_thread(_keep_trimming, ())  # Unlike threading.Thread, this is safe in a finalizer.
        except RuntimeError:  # The interpreter is exiting, or has no thread to spare.
            _trimming.release()


def _keep_trimming() -> None:
    try:
        while True:
            time.sleep(_TRIM_INTERVAL)
            local.unpin()
            local.measure()
            local.trim(_KEEP_WARM)
            if not local.needs_trim():
                break
    finally:
        _trimming.release()
    # Look again. Otherwise: 1. we find nothing; 2. a finalizer frees a slot and sees us running; 3. we leave.
    if local.needs_trim():
        _start_trim_thread()


def _after_fork_in_child() -> None:
    global local, allocator, sharing, _trimming
    sharing = True
    _trimming = _thread.allocate_lock()
    inherited = local.shared
    local = allocator = Heap()
    local.shared = inherited


if _platform.POSIX:
    os.register_at_fork(after_in_child=_after_fork_in_child)
