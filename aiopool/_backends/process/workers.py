"""Starts, replaces and ends worker processes."""

from __future__ import annotations

import functools
import logging
import os
import signal
from collections import deque
from collections.abc import Callable
from time import perf_counter

from ... import _platform
from ..._core.dispatcher import Dispatcher
from ..._core.jobs import Part, label
from ..._core.slots import WorkerSlot
from ..._env import code_versions
from ..._errors import PoolError, WorkerDied, caused
from ..._options import Config
from ..._worker import protocol, system_jobs
from ..originals import Assigned
from .fork_server import ForkServer
from .loader import Loader
from .result_pipes import ResultPipes
from .worker_process import ALIVE, EXITED, EXITING, WorkerProcess

_EXIT_PATIENCE = 2.0  # Seconds that an exiting worker gets to flush its files and run its exit handlers.
# Requests that the fork server has yet to answer. If they filled its socket, we and it would each wait to send.
_FORKS_AHEAD = 16
_MOST_EARLY_DEATHS = 3  # Workers in a row that may die before they have done anything. Then their slot is left empty.
OLD_CODE = "it had imported a module that has since been reloaded"
_NO_SERVER = "its fork server has died"
_log = logging.getLogger("aiopool")


class Workers:
    """Its fields are under the dispatcher's lock, except the fork servers, which only the supervisor's thread uses."""

    def __init__(
        self, dispatcher: Dispatcher, config: Config, pipes: ResultPipes, on_copy_thread: Callable[..., None]
    ) -> None:
        self._dispatcher, self._config, self._pipes, self._on_copy_thread = dispatcher, config, pipes, on_copy_thread
        self._lock, self._supervisor = dispatcher.lock, dispatcher.supervisor
        self.current: list[WorkerProcess | None] = [None] * dispatcher.size  # By slot.
        self.modules: set[str] = set()  # Those that any worker has imported.
        self.assigned = Assigned()
        self.loader = Loader(dispatcher, self.current)
        self._alive: dict[int, WorkerProcess] = {}  # By number. Those that have left their slots are here too.
        self._early_deaths = [0] * dispatcher.size
        self._warned = False  # That a worker lasted for only one job.
        self._server: ForkServer | None = None
        self._old_servers: list[ForkServer] = []  # They fork no more, and end with their last worker.
        self._unforked: deque[WorkerSlot] = deque()  # They wait for the server to catch up.

    # Starting

    def start(self, slot: WorkerSlot) -> None:
        self._supervisor.defer(functools.partial(self._fork, slot))

    def _fork(self, slot: WorkerSlot) -> None:
        if self._dispatcher.closed:
            return
        if self._server is not None and self._server.unanswered >= _FORKS_AHEAD:
            self._unforked.append(slot)
            return
        try:
            process = WorkerProcess(slot, self._current_server())
        except Exception as problem:
            with self._lock:
                error = caused(PoolError(f"Could not start a worker process: {problem}"), problem)
                self._dispatcher.worker_gone(slot, replace=False, error=error)
            self._fork_next()
            return
        with self._lock:
            self.current[slot.index] = self._alive[process.number] = process
            self._pipes.add(process)
            self._supervisor.watch(process.control_fd, functools.partial(self._on_worker_message, process))
            initializers = [*filter(None, (self._config["initializer"], self._config["process_initializer"]))]
            on_end = functools.partial(self._on_booted, process)
            self._dispatcher.add_system_job(slot, system_jobs.boot, (initializers,), on_end)
            self.free(process)

    def _fork_next(self) -> None:
        if self._unforked:
            self.start(self._unforked.popleft())

    def _current_server(self) -> ForkServer:
        if (server := self._server) is not None and self._config["preload"]:
            code_versions.refresh()
            names = self.modules if server.proven else set(code_versions.reloads)
            if code_versions.reloaded(server.code_version, names):
                self._old_servers.append(server)
                self._server = None
        if self._server is None:
            self._server = ForkServer(self._config)
            self._supervisor.watch(self._server.fd, functools.partial(self._on_server_message, self._server))
        return self._server

    def _on_booted(self, process: WorkerProcess, boot: Part) -> None:
        with self._lock:
            if self.current[process.slot.index] is not process or self._dispatcher.closed:
                return
            if boot.failure is not None:
                self._retire(process, replace=False, error=boot.failure)
                return
            if self._config["preload"] and code_versions.reloaded(process.server.code_version, process.modules):
                process.obsolete = OLD_CODE  # The reload came after the fork, but before we knew what it had inherited.
            if boot.value is not None:
                self.assigned.report(*boot.value)
            process.booted = process.server.proven = True
            if process.state is ALIVE:
                self._dispatcher.worker_ready(process.slot)
                self.loader.load_all(process)
                self.free(process)

    def free(self, process: WorkerProcess) -> None:
        """Replace a worker that has answered for all its jobs, or let it have more."""
        if process.state is not ALIVE:
            return
        if process.obsolete and process.booted:
            self.replace(process)
        else:
            self._dispatcher.serve(process.slot, perf_counter())

    # Ending

    def replace(self, process: WorkerProcess) -> None:
        """Replace an obsolete worker, which has begun none of its slot's jobs."""
        wasteful = process.jobs_done == 1 and process.obsolete == protocol.OVER_MEMORY and not self._warned
        self._warned |= wasteful
        self._log_loss(process, f"is replaced after job {process.jobs_done}: {process.obsolete}", wasteful)
        self._retire(process, replace=True)

    def _log_loss(self, process: WorkerProcess, what: str, notable: bool) -> None:
        text = f"Worker {process.slot.name} (pid {process.pid}) {what}."
        self._lock.deferred.append((_log.warning if notable else _log.info, text))

    def _retire(self, process: WorkerProcess, replace: bool, error: BaseException | None = None) -> None:
        if process.jobs_done:
            self._early_deaths[process.slot.index] = 0
        process.ask_to_exit()
        self._pipes.watch(process, self._supervisor.watchlist)
        self.current[process.slot.index] = None
        self._dispatcher.worker_gone(process.slot, replace=replace, error=error)
        self._supervisor.wake()

    def kill(self, process: WorkerProcess) -> None:
        if self.current[process.slot.index] is process:
            self._dispatcher.worker_dying(process.slot)
        process.kill()
        self._supervisor.wake()

    def _on_worker_message(self, process: WorkerProcess) -> None:
        try:
            message = protocol.receive(process.control)
        except BlockingIOError:
            return
        with self._lock:
            if message is None:
                self._supervisor.unwatch(process.control_fd)
                process.hung_up = True
                if process.server.dead:
                    self._on_exit(process, None)
                elif process.state is ALIVE:
                    self.kill(process)  # In case it only closed its descriptors.
            elif message[0][0] == protocol.NUDGE:
                self._pipes.read(process, None)
            elif _platform.has_gil():
                self._allocate(process, *message[0][1:])
            else:  # Without the GIL, a lease that this thread made could not be freed while it sleeps.
                task = functools.partial(self._allocate, process, *message[0][1:])
                self._lock.deferred.append((self._on_copy_thread, task))

    def _allocate(self, process: WorkerProcess, nbytes: int, shared: int, zeroed: int) -> None:
        with self._lock:
            if process.state is not EXITED:
                process.allocate(nbytes, bool(shared), bool(zeroed))

    def _on_server_message(self, server: ForkServer) -> None:
        if (message := protocol.receive(server.channel)) is None:
            self._lose_server(server)
            return
        kind, number, value, code = message[0]
        if kind == protocol.FORKED:
            server.unanswered -= 1
            self._fork_next()
        with self._lock:
            process = self._alive[number]
            if kind == protocol.EXITED:
                self._on_exit(process, value)
            elif value:
                process.pid, server.forked = value, True
                if process.state is EXITING and not process.jobs.closed:  # It was to be killed before we knew how.
                    process.kill()
            else:
                self._on_exit(process, None, PoolError(f"Could not fork a worker process: {os.strerror(code)}"))

    def _forked_by(self, server: ForkServer) -> list[WorkerProcess]:
        return [process for process in self._alive.values() if process.server is server]

    def _lose_server(self, server: ForkServer) -> None:
        """Its workers finish the jobs in hand. Then they are replaced, as nobody could say how they ended."""
        self._supervisor.unwatch(server.fd)
        if server is self._server:
            self._server = None
        else:
            self._old_servers.remove(server)
        while self._unforked:
            self._fork_next()
        with self._lock:  # First, so that no job goes to one of them once the server's pid has gone.
            server.dead = True
            for process in self._forked_by(server):
                process.obsolete = _NO_SERVER
                if process.booted and process.pid and process.slot.job is None:
                    self.free(process)
        exitcode = server.end(_EXIT_PATIENCE)
        with self._lock:
            for process in self._forked_by(server):
                if process.hung_up or not process.pid:
                    self._on_exit(process, None if process.pid else exitcode)

    def _on_exit(self, process: WorkerProcess, exitcode: int | None, error: PoolError | None = None) -> None:
        """A worker has died. The job that it was running fails, and its others are queued again."""
        dispatcher, slot = self._dispatcher, process.slot
        process.mark_exiting()
        process.reaped = True
        while self._pipes.read(process, None):
            pass
        in_slot, began = self.current[slot.index] is process, process.page[protocol.SERIAL] == process.serial
        job = slot.job if in_slot else None
        # One that had not begun can go to another worker, unless it is this worker's own.
        if job is not None and not (began or dispatcher.is_system_job(job) or dispatcher.closed):
            job = None
        if job is not None:
            dispatcher.worker_dying(slot)
            death = _death(process, exitcode, f"while running {label(job)}. The job was not retried")
            dispatcher.fail(slot, death, int(process.page[protocol.ITEM]) if began else -1)
        self._pipes.remove(process)
        self._supervisor.unwatch(process.control_fd)
        del self._alive[process.number]
        process.mark_exited()
        if not in_slot:
            return
        self.current[slot.index] = None
        if not dispatcher.closed:
            self._log_loss(process, _describe_exit(exitcode), self.loader.has_handle(process))
        early = not process.booted or (job is None and not process.jobs_done and perf_counter() - process.born < 1)
        deaths = self._early_deaths[slot.index] + 1 if early else 0
        # Only a kill from outside says nothing about the next start.
        replace = deaths < _MOST_EARLY_DEATHS and (
            process.booted or (error is None and exitcode in (None, -signal.SIGKILL))
        )
        self._early_deaths[slot.index] = deaths if replace else 0
        if not process.booted:
            error = error or _death(process, exitcode, "while starting, in `preload` or `initializer`")
        dispatcher.worker_gone(slot, replace=replace, error=error)

    def tick(self, now: float) -> bool:
        for server in [server for server in self._old_servers if not self._forked_by(server)]:
            self._lose_server(server)
        with self._lock:
            awaited = [process for process in self._alive.values() if process.state is EXITING or not process.pid]
            for server in {process.server for process in awaited}:
                server.resume()
            for process in awaited:
                if process.state is EXITING and now - process.since > _EXIT_PATIENCE:
                    process.kill()
            return self.loader.tick(now) or bool(awaited)

    def close(self) -> None:
        servers = [*filter(None, (self._server, *self._old_servers))]
        with self._lock:
            for process in self._alive.values():
                if process.state is ALIVE and process.booted and process.slot.job is None:
                    process.ask_to_exit()
                elif not process.jobs.closed:
                    process.kill()
                self._pipes.watch(process, self._supervisor.watchlist)
        deadline = perf_counter() + _EXIT_PATIENCE
        for server in servers:
            server.resume()
        while any(process.pid for process in self._alive.values()) and (left := deadline - perf_counter()) > 0:
            self._supervisor.serve(left)
        for server in [server for server in servers if not server.dead]:
            self._supervisor.unwatch(server.fd)
            # A server that has never forked may be stuck in an import, and has nothing to clean up.
            server.end(_EXIT_PATIENCE if server.forked else 0.05)
        with self._lock:
            for process in list(self._alive.values()):
                if process.obsolete == _NO_SERVER:
                    process.kill()
                self._on_exit(process, -signal.SIGKILL)


def _describe_exit(exitcode: int | None) -> str:
    if exitcode is None or exitcode >= 0:
        return "ended" if exitcode is None else f"exited with status {exitcode}"
    return f"got {next((known.name for known in signal.Signals if known == -exitcode), f'signal {-exitcode}')}"


def _death(process: WorkerProcess, exitcode: int | None, when: str) -> WorkerDied:
    advice = " Check for an out-of-memory kill." if exitcode == -signal.SIGKILL else ""
    pid = process.pid or process.server.process.pid
    return WorkerDied(f"pid {pid} {_describe_exit(exitcode)} {when}.{advice}", pid, exitcode)
