"""A worker process's connections to its pool: frames out, and shared memory in."""

from __future__ import annotations

import errno
import marshal
import os
import socket
import threading
from collections import deque
from io import FileIO

from .._shm import segments
from .._shm.segments import Arena, Lease
from . import context, protocol
from .context import Interrupted


class Exchange:
    """A lock for talking to the pool. It also holds back an interrupt, which would cut a message in half."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._main = threading.get_ident()
        self._depth = 0  # Of the main thread, which is where signal handlers run.
        self._owed = False

    def __enter__(self) -> None:
        if threading.get_ident() == self._main:
            self._depth += 1
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        if threading.get_ident() == self._main:
            self._depth -= 1
            if self._owed and not self._depth:
                self._owed = False
                raise Interrupted

    def interrupt(self) -> None:
        if not self._depth:
            raise Interrupted
        self._owed = True


class Channel:
    """Sends frames, and stands in for the heap: the pool allocates, and is told which slots we still use."""

    def __init__(self, results: FileIO, control: socket.socket) -> None:
        self.results = results
        self.exchange = Exchange()
        self.writing = threading.RLock()
        self.broken = False  # An arena could not be mapped, so this process should be replaced.
        self.sizes: list[int] = []  # Of the slots that the current job's result has taken.
        self.changed: deque[int] = deque()  # Keys of leases that began or ended. Finalizers append.
        self.kept: set[int] = set()  # Under `exchange`. What the pool holds on our behalf.
        self._control = control

    def close(self) -> None:
        self.results.close()
        self._control.detach()  # It stays open until the process has ended, which is how the pool may learn of that.

    def send(self, kind: int, body: bytes, start: float = 0.0, end: float = 0.0) -> None:
        frame = protocol.FRAME.pack(len(body), kind, start, end) + body
        with self.writing:
            written = self.results.write(frame)
            while written < len(frame):
                written += self.results.write(frame[written:])

    def tell(self, kind: int, body: bytes) -> None:
        """Send a frame from a job's own code, on any thread."""
        with self.exchange:
            self.send(kind, body)

    def holdings(self) -> list[tuple[int, bool]]:
        """Return the slots that we have begun or ceased to hold. Send them before leaving `exchange`."""
        changes = []
        while self.changed:
            key = self.changed.popleft()
            alive = segments.find(key) is not None
            if not alive:
                segments.leases.pop(key, None)
            if alive != (key in self.kept):
                self.kept ^= {key}
                changes.append((key, alive))
        return changes

    def report_holdings(self) -> None:
        with self.exchange:
            if changes := self.holdings():
                self.send(protocol.HOLDINGS, marshal.dumps(changes))
                protocol.send(self._control, protocol.NUDGE)

    def borrow(self, key: int, shared: bool) -> Lease:
        with self.exchange:
            lease = segments.find(key)
            if lease is None:
                while (arena := segments.arenas.get(segments.arena_of(key))) is None:
                    if self.broken:
                        raise OSError(errno.EMFILE, "the worker has no descriptor or address space for shared memory")
                    self._receive()
                lease = arena.lease(key, shared)
                self.changed.append(key)
            return lease

    def allocate(self, nbytes: int, *, shared: bool = False, zeroed: bool = False) -> tuple[Lease, bool]:
        with self.exchange:
            if not shared:
                self.sizes.append(nbytes)
                for spare in (spares := context.worker().spares):
                    if segments.slot_size(nbytes) == segments.slot_size(spare[1]):
                        spares.remove(spare)
                        return self.borrow(spare[0], shared), True
            protocol.send(self._control, protocol.ALLOCATE, nbytes, shared, zeroed)
            return self.await_grant(shared)

    def await_grant(self, shared: bool) -> tuple[Lease, bool]:
        while (record := self._receive())[0] != protocol.GRANTED:
            pass
        _, key, warm, code = record
        if not key:
            raise OSError(code, os.strerror(code))
        self.kept.add(key)
        return self.borrow(key, shared), bool(warm)

    def _receive(self) -> tuple[int, ...]:
        message = protocol.receive(self._control)
        if message is None:
            raise OSError(errno.EPIPE, "the pool is gone")
        record, fds = message
        kind, number, slot, count = record
        if kind == protocol.ARENA:
            try:
                os.set_inheritable(fds[0], False)
                Arena(number, fds[0], slot, count, self.changed.append)
            except (IndexError, OSError):  # The kernel drops a descriptor for which there is no room.
                self.broken = True
        elif kind == protocol.RETIRED and number in segments.arenas:
            segments.arenas[number].close()
        return record
