"""Hands out slots of shared memory, recycles them, and gives idle memory back.

The process that owns the pools is the only allocator. Its workers ask it for slots, so a dead worker leaks none.
"""

from __future__ import annotations

import _thread
import ctypes
import errno
import math
import os
import select
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Protocol

from .. import _platform
from . import segments
from .segments import Arena, Lease

_SMALLEST_ARENA = 16 << 20  # Bytes of address space. Each further arena of a size doubles the number of its slots.
_CHECKED_SIZE = 32 << 20  # Bytes. From here on, asking how much memory is left costs little beside the pages.
_CLEARED_SIZE = 256 << 10  # Bytes. Up to here, clearing a used slot is cheaper than faulting in a new one.
_KEEP_WARM = 4.0  # Seconds that a freed slot keeps its pages. Fresh pages cost ten times a copy into warm ones.
_TRIM_INTERVAL = 0.5


class Allocator(Protocol):
    def allocate(self, nbytes: int, *, shared: bool = False, zeroed: bool = False) -> tuple[Lease, bool]:
        """Return a slot, and whether its pages are already in memory."""

    def borrow(self, key: int, shared: bool) -> Lease:
        """Return a lease on a slot that a message names."""


class _FreeList:
    """The free slots of one arena."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.unused = arena.first_key  # This slot and all after it have never been used.
        self.warm: deque[tuple[float, int]] = deque()  # When each was freed, oldest first.
        self.cold: list[int] = []  # Given back to the system, so they read as zeros.
        self.busy = 0


class Heap:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._free_lists: dict[int, list[_FreeList]] = {}  # Under the lock. By slot size.
        self._by_number: dict[int, _FreeList] = {}  # Under the lock.
        self._next_number = max(segments.arenas, default=0) + 1  # Under the lock.
        self._reserved: Counter[int] = Counter()  # Under the lock. How many slots of each size stay warm.
        self._freed: deque[int] = deque()  # Finalizers append; whoever holds the lock pops.
        self.sizes: dict[int, int] = {}  # Under the lock. The bytes asked for, by key.
        self.shared: set[int] = set()  # Changed under the lock. The keys of shared arrays.

    def borrow(self, key: int, shared: bool) -> Lease:
        return segments.held(key)

    def allocate(self, nbytes: int, *, shared: bool = False, zeroed: bool = False) -> tuple[Lease, bool]:
        size = segments.slot_size(nbytes)
        with self._lock:
            self._list_freed()
            free_lists = self._free_lists.setdefault(size, [])
            for free_list in free_lists:
                if warm := bool(free_list.warm):
                    key = free_list.warm.pop()[1]
                    break
            else:
                warm = False
                free_list, key = self._take_cold(free_lists, size, nbytes)
            free_list.busy += 1
            self.sizes[key] = nbytes
            if shared:
                self.shared.add(key)
            lease = free_list.arena.lease(key, shared)
        if zeroed and warm and nbytes > _CLEARED_SIZE:
            warm = not _platform.discard_pages(lease.address, size)
        _platform.reserve_pages(free_list.arena.fd, free_list.arena.offset(key), max(nbytes, 1))
        if zeroed and warm:
            ctypes.memset(lease.address, 0, nbytes)
        return lease, warm

    def _take_cold(self, free_lists: list[_FreeList], size: int, nbytes: int) -> tuple[_FreeList, int]:
        if nbytes >= _CHECKED_SIZE and nbytes > _platform.available_memory():
            self.trim(0)
            if nbytes > _platform.available_memory():
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        for free_list in free_lists:
            if free_list.cold:
                return free_list, free_list.cold.pop()
            if free_list.unused < free_list.arena.first_key + free_list.arena.count:
                break
        else:
            count = max(_SMALLEST_ARENA // size, sum(free_list.arena.count for free_list in free_lists), 1)
            free_list = _FreeList(
                Arena(self._next_number, _platform.anonymous_file(size * count), size, count, self._free)
            )
            free_lists.append(free_list)
            self._by_number[self._next_number] = free_list
            self._next_number += 1
        free_list.unused += 1
        return free_list, free_list.unused - 1

    def reserve(self, nbytes: int, count: int) -> None:
        """Fault in ``count`` slots and keep that many warm. A negative count ends the reservation."""
        with self._lock:
            self._reserved[segments.slot_size(nbytes)] += count
        for lease, _ in [self.allocate(nbytes) for _ in range(count)]:
            _platform.touch_pages(lease.address, nbytes)
        _start_trim_thread()

    def bytes_in_use(self) -> int:
        with self._lock:
            self._list_freed()
            return sum(self.sizes.values())

    def _free(self, key: int) -> None:
        self._freed.append(key)
        _start_trim_thread()

    def _list_freed(self) -> None:
        while self._freed:
            key = self._freed.popleft()
            del segments.leases[key], self.sizes[key]
            self.shared.discard(key)
            free_list = self._by_number[segments.arena_of(key)]
            free_list.busy -= 1
            free_list.warm.append((time.monotonic(), key))

    def trim(self, age: float) -> bool:
        """Give back what has been free for ``age`` seconds. Returns whether there will be more to give."""
        stale: list[tuple[_FreeList, int]] = []
        more = False
        with self._lock:
            self._list_freed()
            cutoff = time.monotonic() - age
            for size, free_lists in self._free_lists.items():
                spare = sum(len(free_list.warm) for free_list in free_lists) - self._reserved[size]
                for free_list in free_lists:
                    while spare > 0 and free_list.warm and free_list.warm[0][0] <= cutoff:
                        stale.append((free_list, free_list.warm.popleft()[1]))
                        free_list.busy += 1
                        spare -= 1
                    more |= spare > 0 and bool(free_list.warm) and free_list.warm[-1][0] > -math.inf
        # Freeing a gigabyte takes a tenth of a second, which the event loop must not spend waiting for the lock.
        gone = [_platform.discard_pages(at.arena.address + at.arena.offset(key), at.arena.slot) for at, key in stale]
        with self._lock:
            for (free_list, key), discarded in zip(stale, gone, strict=True):
                free_list.busy -= 1
                if discarded:
                    free_list.cold.append(key)
                else:  # Smaller than a page. It goes with its arena.
                    free_list.warm.appendleft((-math.inf, key))
            for free_list in list(self._by_number.values()):
                if not free_list.busy and (not free_list.warm or free_list.warm[-1][0] == -math.inf):
                    self._close(free_list)
        return more

    def _close(self, free_list: _FreeList) -> None:
        arena = free_list.arena
        self._free_lists[arena.slot].remove(free_list)
        del self._by_number[arena.number]
        _platform.discard_pages(arena.address, arena.slot * arena.count)  # Workers may still have it mapped.
        arena.close()

    def has_freed(self) -> bool:
        return bool(self._freed)


local = Heap()
allocator: Allocator = local  # A worker process replaces this with one that asks its owner.
# Whether `empty` and its kin give shared memory. A template has none: its workers could not tell it from the pool's.
sharing = _platform.POSIX
# A worker process replaces this. During an import, it gives the memory for an array that cannot be the caller's.
for_imports: Callable[[int], Any] = lambda nbytes: None  # noqa: E731


def allocate(nbytes: int, *, shared: bool = False, zeroed: bool = False) -> tuple[Lease, bool]:
    """Return a slot and whether it is warm, or raise a `MemoryError` that says what ran out."""
    try:
        return allocator.allocate(nbytes, shared=shared, zeroed=zeroed)
    except OSError as error:
        advice = "Close some files or raise `ulimit -n`." if error.errno == errno.EMFILE else "Free some arrays."
        raise MemoryError(f"No shared memory for a buffer of {nbytes:,} bytes: {error.strerror}. {advice}") from error


def allocate_uncounted(nbytes: int) -> Lease:
    """Return a slot for a pool's own records, which are not part of ``shared_bytes``."""
    lease = allocate(nbytes)[0]
    local.sizes[lease.key] = 0
    return lease


def allocate_to_fill(nbytes: int, *, shared: bool = False) -> Lease:
    """Return a slot that the caller is about to write from end to end."""
    lease, warm = allocate(nbytes, shared=shared)
    if not warm:
        _platform.touch_pages(lease.address, nbytes)
    return lease


# The janitor is a thread that exists only while there is memory to give back.

_on_duty = _thread.allocate_lock()
_pins: dict[int, list[Lease]] = {}  # What forked children can see, by a pipe that ends when they do.


def _start_trim_thread() -> None:
    if _on_duty.acquire(blocking=False):
        try:
            _thread.start_new_thread(_sweep, ())  # Unlike threading.Thread, this is safe in a finalizer.
        except RuntimeError:  # The interpreter is exiting, or has no thread to spare.
            _on_duty.release()


def _sweep() -> None:
    while True:
        time.sleep(_TRIM_INTERVAL)
        unpin()
        if not local.trim(_KEEP_WARM) and not _pins:
            break
    _on_duty.release()
    # Look again. Otherwise: 1. we find nothing; 2. a finalizer frees a slot and sees us on duty; 3. we leave.
    if local.has_freed() or _pins:
        _start_trim_thread()


def unpin() -> None:
    """Let go of what was kept for forked children that have since ended."""
    if not _pins:
        return
    with _unpinning:
        watch = select.poll()
        for fd in _pins.copy():
            watch.register(fd, select.POLLIN)
        for fd, _ in watch.poll(0):
            del _pins[fd]
            os.close(fd)


_unpinning = threading.Lock()
_forking = threading.local()


def _before_fork() -> None:
    """Keep the child's arrays as they are: not recycled under it, and ordinary ones private to each side."""
    _forking.write_end = None
    visible = segments.in_users_hands()
    for lease in visible:
        if lease.exposed:
            lease.arena.detach(lease.key)
    if visible:
        read_end, _forking.write_end = os.pipe()
        _pins[read_end] = visible


def _after_fork_in_parent() -> None:
    if _forking.write_end is not None:
        os.close(_forking.write_end)
        _start_trim_thread()


def _after_fork_in_child() -> None:
    global local, allocator, sharing, _on_duty, _unpinning
    sharing = True
    for arena in segments.arenas.values():
        arena.on_free = lambda key: None
    for fd in _pins:
        os.close(fd)
    _pins.clear()
    _on_duty, _unpinning = _thread.allocate_lock(), threading.Lock()
    inherited = local.shared
    local = allocator = Heap()
    local.shared = inherited


if _platform.POSIX:
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
