"""The pool's end of one worker process: its descriptors, its batch, and the memory that it holds."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import socket
from collections import deque
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ... import _platform
from ..._core.jobs import Job
from ..._core.slots import WorkerSlot
from ..._env.caller_env import CallerEnv
from ..._shm import heap, segments
from ..._shm.segments import Lease
from ..._worker import protocol
from ..._worker.protocol import FRAME

if TYPE_CHECKING:
    from .fork_server import ForkServer

_numbers = itertools.count(1)


class PinnedBuffers:
    """What a job that has been sent keeps in place until it ends."""

    __slots__ = ("leases", "size", "writable")

    def __init__(self) -> None:
        self.leases: list[Lease] = []
        self.size = 0
        self.writable = False


class ProcessSeat(WorkerSlot):
    def __init__(self, index: int) -> None:
        super().__init__("process", index)
        self.child: WorkerProcess | None = None
        self.strikes = 0  # Workers in a row that died before they had done anything.


class WorkerProcess:
    """Every field is under the engine's lock."""

    def __init__(self, seat: ProcessSeat, server: ForkServer) -> None:
        self.seat, self.server = seat, server
        self.number = next(_numbers)
        self.pid = 0
        self.born = perf_counter()
        self.ready = False  # Its initializer has returned.
        self.leaving = 0.0  # When it was retired or killed. It gets no more jobs.
        self.hung_up = False  # Its socket has ended.
        self.buried = False
        self.worn_out = False  # It has asked to be replaced.
        self.outdated = False  # It has imported a module that the caller has since reloaded.
        self.jobs_done = 0

        self.batch: deque[Job] = deque()  # Unanswered jobs. All but the first of a batch need a ticket to start.
        self.serial = 1  # Of batch[0].
        self.next_serial = 1
        self.sent_at = 0.0  # 0 while the batch is being packed.
        self.expected = 0.0  # Seconds that the batch should take.
        self.cargo: dict[Job, PinnedBuffers] = {}
        self.chores: deque[Job] = deque()  # The pool's own jobs, which go before all others.

        self.env: CallerEnv | None = None  # What it was last told.
        self.code_version = server.code_version  # That of the modules that it has been told of.
        self.modules: set[str] = set()  # Those that it has imported.
        self.offered: set[int] = set()  # Residents that it may have.
        self.loaded: set[int] = set()  # Residents that it is known to have.
        self.held: dict[int, Lease] = {}  # Slots of which it has a view.
        self.watchlist: _platform.Watchlist | None = None  # Where its result pipe is watched.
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
            server.fork(self, [end.fileno() for end in (jobs, self.tickets_out, lifeline, results, control)])
            # We keep the job pipe's read end, so that writing to a dead worker cannot raise SIGPIPE here.
            for end in lifeline, results, control:
                end.close()
            self._resources = opened.pop_all()

    def close(self) -> None:
        """Let go of everything. On Linux, the end of the lifeline kills whatever is left of its process group."""
        self.buried = True
        self._resources.close()
        self.page = memoryview(bytes(protocol.PAGE_BYTES)).cast("d")
        self.held.clear()
        self.cargo.clear()

    def kill(self) -> None:
        self.leaving = self.leaving or perf_counter()
        if self.pid and not self.buried:
            _platform.kill_group(self.pid)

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
        self.held[lease.key] = lease
        protocol.send(self.control, protocol.GRANTED, lease.key, warm)

    def update_holdings(self, changes: list[tuple[int, bool]]) -> None:
        for key, kept in changes:
            if kept:
                self.held[key] = segments.held(key)
            else:
                del self.held[key]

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
