"""The pool's end of one worker process: its state, its descriptors, and the memory that it holds."""

from __future__ import annotations

import contextlib
import enum
import errno
import itertools
import os
import socket
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from ... import _platform
from ..._core.jobs import Job
from ..._core.slots import WorkerSlot
from ..._env.caller_env import CallerEnv
from ..._shm import heap, segments
from ..._shm.segments import Lease
from ..._worker import protocol
from ..._worker.protocol import FRAME
from ..requests import PinnedBuffers
from .fork_server import ForkServer

_numbers = itertools.count(1)


class ProcessState(enum.Enum):
    ALIVE = enum.auto()
    EXITING = enum.auto()  # It has been asked to exit, or killed. It gets no more jobs.
    EXITED = enum.auto()  # Its descriptors are closed.


ALIVE, EXITING, EXITED = ProcessState


class WorkerProcess:
    """Every field is under the dispatcher's lock. Only its own methods change its state."""

    def __init__(self, slot: WorkerSlot, server: ForkServer) -> None:
        self.slot, self.server = slot, server
        self.number = next(_numbers)
        self.pid = 0  # Until its server has reported the fork.
        self.state = ALIVE
        self.since = self.born = perf_counter()  # When it entered that state.
        self.booted = False  # Its initializer has returned.
        self.hung_up = False  # Its socket has ended.
        self.reaped = False  # It is known to be dead. Closing goes by this, whatever then fails in its exit handler.
        self.obsolete = ""  # Why it is to be replaced before its next job.
        self.jobs_done = 0

        self.serial = 1  # Of the slot's job.
        self.next_serial = 1
        self.stuck_ticks = 0  # How many in a row have found it outside a job although it has one.
        self.pinned: dict[Job, PinnedBuffers] = {}

        self.env: CallerEnv | None = None  # What it was last told.
        self.code_version = server.code_version  # That of the modules that it has been told of.
        self.modules: set[str] = set()  # Those that it has imported.
        self.offered: set[int] = set()  # Tokens of the cached callables that it may have.
        self.loaded: set[int] = set()  # Those that it is known to have.
        self.watchlist: _platform.Watchlist | None = None  # Where its result pipe is watched.
        self._held: dict[int, Lease] = {}  # Slots of which it has a view.
        self._arenas: set[int] = set()
        self._unread = bytearray()  # The start of a frame.
        self._needed = 0  # Its whole length, if that is known.

        with contextlib.ExitStack() as opened:
            jobs, self.jobs = map(opened.enter_context, _platform.pipe())
            self.tickets_out, self.tickets_in = map(opened.enter_context, _platform.pipe())
            lifeline, self._lifeline = map(opened.enter_context, _platform.pipe())
            self.results, results = map(opened.enter_context, _platform.pipe())
            self.control, control = (opened.enter_context(_platform.private(end)) for end in socket.socketpair())
            self.results_fd, self.control_fd = self.results.fileno(), self.control.fileno()
            for fd in self.tickets_out.fileno(), self.results_fd:
                os.set_blocking(fd, False)
            self.control.setblocking(False)
            self.capacity = _platform.pipe_capacity(self.jobs)
            page = heap.allocate_uncounted(protocol.PAGE_BYTES)
            memoryview(page).cast("B")[: protocol.PAGE_BYTES] = bytes(protocol.PAGE_BYTES)
            self.page = memoryview(page).cast("B").cast("d")
            self._grant(page, True)
            ends = jobs, self.tickets_out, lifeline, results, control
            server.fork(self.number, slot.index, [end.fileno() for end in ends])
            # We keep the job pipe's read end, so that writing to a dead worker cannot raise SIGPIPE here.
            for end in lifeline, results, control:
                end.close()
            self._resources = opened.pop_all()

    def ask_to_exit(self) -> None:
        """It exits once it has read to the end of its job pipe."""
        self.mark_exiting()
        self.jobs.close()

    def kill(self) -> None:
        self.mark_exiting()
        if self.pid and self.state is EXITING:
            _platform.kill_group(self.pid)

    def mark_exiting(self) -> None:
        if self.state is ALIVE:
            self.state, self.since = EXITING, perf_counter()

    def mark_exited(self) -> None:
        """Let go of everything. On Linux, the end of the lifeline kills whatever is left of its process group."""
        assert self.state is EXITING
        self.state = EXITED
        self._resources.close()
        self.page = memoryview(bytes(protocol.PAGE_BYTES)).cast("d")
        self._held.clear()
        self.pinned.clear()

    def interrupt(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, protocol.INTERRUPT)

    def introduce(self, leases: Iterable[Lease]) -> None:
        """Send the descriptors of arenas that the worker has not seen."""
        for lease in leases:
            arena = lease.arena
            if arena.number not in self._arenas:
                for gone in self._arenas - segments.arenas.copy().keys():
                    protocol.send(self.control, protocol.RETIRED, gone)
                    self._arenas.remove(gone)
                protocol.send(self.control, protocol.ARENA, arena.number, arena.slot, arena.count, [arena.fd])
                self._arenas.add(arena.number)

    def allocate(self, nbytes: int, shared: bool, zeroed: bool) -> None:
        """Answer the worker's request for a slot."""
        try:
            self._grant(*heap.allocator.allocate(nbytes, shared=shared, zeroed=zeroed))
        except OSError as error:
            with contextlib.suppress(OSError):  # Then it has died.
                protocol.send(self.control, protocol.GRANTED, 0, 0, error.errno or errno.ENOMEM)

    def _grant(self, lease: Lease, warm: bool) -> None:
        self.introduce([lease])
        self._held[lease.key] = lease
        protocol.send(self.control, protocol.GRANTED, lease.key, warm)

    def update_holdings(self, changes: list[tuple[int, bool]]) -> None:
        for key, kept in changes:
            if kept:
                self._held[key] = segments.held(key)
            else:
                del self._held[key]

    def frames(self, data: bytes) -> Iterator[tuple[int, Any, float, float]]:
        """Yield the kind, body, start and end of each frame that ``data`` completes."""
        if self._unread:
            self._unread += data
            if len(self._unread) < self._needed:  # Copying what we have after every read would be quadratic.
                return
            data = bytes(self._unread)
            self._needed = 0
        at, length = 0, len(data)
        while at + FRAME.size <= length:
            size, kind, start, end = FRAME.unpack_from(data, at)
            if (limit := at + FRAME.size + size) > length:
                self._needed = limit - at
                break
            yield kind, data[at + FRAME.size : limit], start, end
            at = limit
        if at < length or self._unread:
            self._unread[:] = data[at:]
