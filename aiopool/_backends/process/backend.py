"""The process backend's workers: starting, replacing and ending them."""

from __future__ import annotations

import concurrent.futures
import functools
import os
import signal
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import Context
from time import perf_counter
from typing import Any

from ... import _platform
from ..._core.engine import Host
from ..._core.jobs import CachedCallable, Group, Job, Part, Spec, label
from ..._core.roster import promise
from ..._core.slots import State
from ..._env import code_versions
from ..._errors import PoolError, SerializationError, WorkerDied, caused
from ..._worker import protocol, system_jobs
from ..._worker.protocol import RUNNING
from .batches import BatchEngine
from .fork_server import ForkServer
from .worker_process import ProcessSeat, WorkerProcess

_EXIT_PATIENCE = 2.0  # Seconds that a retired worker gets to flush its files and run its exit handlers.
# Requests that the template has yet to answer. If they filled its socket, we and it would each wait to send.
_FORKS_AHEAD = 16
_STRIKES = 3  # Workers in a row that may die young before their seat is left empty.


class ProcessEngine(BatchEngine):
    def __init__(self, host: Host, size: int) -> None:
        super().__init__(host, size)
        self._server: ForkServer | None = None  # Only the supervisor's thread uses it.
        self._old_nurseries: list[ForkServer] = []  # The same. They fork no more, and end with their last worker.
        self._unspawned: deque[ProcessSeat] = deque()  # The same. They wait for the template to catch up.
        self._chore_spec = Spec(self, set(), self.config.kill_grace, group=Group(None))
        self._chore_queue = self.port(None).main
        self._registered: weakref.WeakValueDictionary[int, CachedCallable] = weakref.WeakValueDictionary()

    # Starting

    def _start_worker(self, seat: ProcessSeat) -> None:
        self.supervisor.defer(functools.partial(self._spawn, seat))

    def _spawn(self, seat: ProcessSeat) -> None:
        if self.ended:
            return
        if self._server is not None and self._server.unanswered >= _FORKS_AHEAD:
            self._unspawned.append(seat)
            return
        try:
            if self._server is not None and self._preloaded_old_code(self._server):
                self._old_nurseries.append(self._server)
                self._server = None
            if self._server is None:
                self._server = ForkServer(self.config)
                self.supervisor.watch(self._server.fd, functools.partial(self._hear_nursery, self._server))
            child = WorkerProcess(seat, self._server)
        except Exception as problem:
            with self.lock:
                self._worker_lost(seat, caused(PoolError(f"Could not start a worker process: {problem}"), problem))
            self._spawn_next()
            return
        with self.lock:
            seat.child = self._by_fd[child.results_fd] = child
            self.supervisor.handlers[child.results_fd] = functools.partial(self._collect, child)
            self.supervisor.watch(child.control_fd, functools.partial(self._hear_child, child))
            initializers = [*filter(None, (self.config.initializer, self.config.process_initializer))]
            self._add_chore(child, system_jobs.boot, (initializers,), functools.partial(self._booted, child))
            self._release(child, perf_counter())

    def _spawn_next(self) -> None:
        if self._unspawned:
            self._start_worker(self._unspawned.popleft())

    def _preloaded_old_code(self, server: ForkServer) -> bool:
        code_versions.refresh()
        names = self._modules if server.proven else set(code_versions.reloads)
        return bool(self.config.preload and code_versions.reloaded(server.code_version, names))

    def _booted(self, child: WorkerProcess, boot: Part) -> None:
        with self.lock:
            seat, failure = child.seat, boot.failure
            if seat.child is not child or self.ended:
                return
            if failure is not None:
                self._retire(child, replace=False)
                self._worker_lost(seat, failure)
                return
            if self.config.preload and code_versions.reloaded(child.server.code_version, child.modules):
                child.outdated = True  # The reload came after the fork, but before we knew what it had inherited.
            if boot.value is not None:
                self._assigned.report(*boot.value)
            child.ready = child.server.proven = True
            self.roster.arrived(seat)
            for cached in self._registered.values():
                self._add_chore(child, cached, (None,), self._reloaded)
            self._release(child, perf_counter())

    def _reloaded(self, load: Part) -> None:
        if isinstance(load.failure, WorkerDied):  # Leave it to the handle's own calls, or no worker would ever start.
            with self.lock:
                self._registered.pop(load.fn.token, None)

    # Chores

    def _add_chore(
        self, child: WorkerProcess, fn: object, args: tuple[Any, ...], on_end: Callable[[Part], None]
    ) -> None:
        chore = Part()
        chore.prepare(fn, args, self._chore_spec, Context())
        chore.queue, chore.on_end = self._chore_queue, on_end
        child.chores.append(chore)

    def remember(self, cached: CachedCallable) -> None:
        with self.lock:
            self._registered[cached.token] = cached

    def forget(self, token: int, collect: bool) -> list[concurrent.futures.Future[None]]:
        prompt = []
        with self.lock:
            self._registered.pop(token, None)
            for seat in self.seats:
                child = seat.child
                if child is None or child.leaving or self.ended:
                    continue
                child.chores = deque(job for job in child.chores if not _loads(job, token))
                if token not in child.offered and not any(_loads(job, token) for job in child.batch):
                    continue
                done = promise()
                on_end = functools.partial(self._forgotten, child, token, done)
                self._add_chore(child, system_jobs.forget, (token, collect), on_end)
                if self.scheduler.idle & seat.bit:
                    self.scheduler.withdraw(seat.index)
                    self._release(child, perf_counter())
                    self.supervisor.rouse()
                    prompt.append(done)
        return prompt

    def _forgotten(self, child: WorkerProcess, token: int, done: concurrent.futures.Future[None], chore: Part) -> None:
        with self.lock:
            child.offered.discard(token)
            child.loaded.discard(token)
        done.set_result(None)

    def _release(self, child: WorkerProcess, now: float) -> None:
        seat, most = child.seat, self.config.max_jobs_per_worker
        if seat.child is child:
            self._vacate(seat)
        if child.leaving or self.ended:
            return
        if child.ready and (child.server.dead or (child.jobs_done and child.worn_out) or child.jobs_done == most):
            self._retire(child, replace=True)
        elif child.chores:
            chore = child.chores.popleft()
            self._begin(seat, chore, now)
            self._hand_over(seat, chore, now)
        elif child.ready:
            self._serve(seat, now)
            if self.scheduler.idle and (self._batched or self.scheduler.ready):
                self._steal(seat, now)

    def _vacate(self, seat: ProcessSeat) -> None:
        seat.job = seat.stopped = None
        self._batched &= ~seat.bit
        self._runners &= ~seat.bit

    # Ending

    def _retire(self, child: WorkerProcess, replace: bool) -> None:
        """Have a child that has no job exit by itself."""
        child.leaving = perf_counter()
        child.jobs.close()
        self._route(child, self.supervisor.watchlist)
        self._unseat(child, replace)
        self.supervisor.rouse()

    def _has_callers_code(self, child: WorkerProcess, job: Job, version: int) -> bool:
        """Replace a worker that has imported a module which the caller has since reloaded, and return false."""
        group = job.spec.group
        in_call = group is not None and group.name is not None and group.code_version != version
        if group and in_call and (names := code_versions.reloaded(group.code_version, self._modules)):
            raise SerializationError(
                f"{names[0]} was reloaded during the call of {group.name}, which would have run two versions of it."
            )
        if version != child.code_version and code_versions.reloaded(child.code_version, child.modules):
            child.outdated = True
        if child.outdated and child.ready and job.spec is not self._chore_spec:
            with self.lock:
                if not child.buried:
                    self._requeue_batch(child)
                if child.seat.child is child:
                    self._retire(child, replace=True)
            return False
        return True

    def _requeue_batch(self, child: WorkerProcess) -> None:
        """None of its jobs has begun."""
        unstarted = list(child.batch)
        for job in unstarted:
            job.spec.waiting.add(job)
        self._give_back(child, len(unstarted))
        for job in unstarted:
            if job.stop is not None:
                self._turn_away(job, job.stop)

    def _unseat(self, child: WorkerProcess, replace: bool) -> None:
        seat = child.seat
        seat.child = None
        self._vacate(seat)
        self.scheduler.withdraw(seat.index)
        while child.chores:
            chore = child.chores.pop()
            assert isinstance(chore, Part)
            self.lock.afterwards.append((Part.deliver, chore))
        if replace and not self.ended:
            seat.state = State.STARTING
            seat.restarts += 1
            self._start_worker(seat)
        self._dispatch()

    def _hear_child(self, child: WorkerProcess) -> None:
        try:
            message = protocol.receive(child.control)
        except BlockingIOError:
            return
        with self.lock:
            if message is None:
                self.supervisor.unwatch(child.control_fd)
                child.hung_up = True
                if child.server.dead:
                    self._bury(child, None)
                elif not child.leaving:
                    self.scheduler.withdraw(child.seat.index)
                    child.kill()  # In case it only closed its descriptors.
            elif message[0][0] == protocol.NUDGE:
                self._collect(child)
            elif _platform.has_gil():
                self._allocate(child, *message[0][1:])
            else:  # Without the GIL, a lease that this thread made could not be freed while it sleeps.
                self.lock.afterwards.append(
                    (self._copy_threads.run, functools.partial(self._allocate, child, *message[0][1:]))
                )

    def _allocate(self, child: WorkerProcess, nbytes: int, shared: int, zeroed: int) -> None:
        with self.lock:
            if not child.buried:
                child.allocate(nbytes, bool(shared), bool(zeroed))

    def _hear_nursery(self, server: ForkServer) -> None:
        message = protocol.receive(server.channel)
        if message is None:
            self._lose_nursery(server)
            return
        kind, number, value, code = message[0]
        if kind == protocol.FORKED:
            server.unanswered -= 1
            self._spawn_next()
        with self.lock:
            child = server.children[number]
            if kind == protocol.EXITED:
                self._bury(child, value)
            elif value:
                child.pid, server.forked = value, True
                if child.leaving and child.batch:  # It was to be killed before we knew how.
                    child.kill()
            else:
                self._bury(child, None, PoolError(f"Could not fork a worker process: {os.strerror(code)}"))

    def _lose_nursery(self, server: ForkServer) -> None:
        """Its workers finish the jobs in hand. Then they are replaced, as nobody could say how they ended."""
        self.supervisor.unwatch(server.fd)
        if server is self._server:
            self._server = None
        else:
            self._old_nurseries.remove(server)
        while self._unspawned:
            self._spawn_next()
        with self.lock:  # First, so that no job goes to one of them once the template's pid has gone.
            server.dead = True
            for child in list(server.children.values()):
                if child.ready and child.pid and not (child.batch or child.leaving or child.hung_up):
                    self._retire(child, replace=True)
        exitcode = server.end(_EXIT_PATIENCE)
        with self.lock:
            for child in list(server.children.values()):
                if child.hung_up or not child.pid:
                    self._bury(child, None if child.pid else exitcode)

    def _bury(self, child: WorkerProcess, exitcode: int | None, error: PoolError | None = None) -> None:
        """Settle what a dead child leaves: the job that it ran fails, and all others are queued again."""
        seat, now = child.seat, perf_counter()
        child.leaving = child.leaving or now
        while self._collect(child):
            pass
        seated = seat.child is child
        self._take_back(child)
        culprit = None
        if child.batch:
            job = child.batch[0]
            began = child.page[RUNNING] == child.serial
            if began or job.stop is not None or job.spec is self._chore_spec or self.ended:
                culprit = job
                job.error = _death(child, exitcode, f"while running {label(job)}. The job was not retried")
                job.failed_at(int(child.page[protocol.ITEM]) if began else -1)
                self._end_first(child, now)
            self._requeue_batch(child)
        self._route(child, None)
        self.supervisor.unwatch(child.control_fd)
        del self.supervisor.handlers[child.results_fd], self._by_fd[child.results_fd]
        del child.server.children[child.number]
        child.close()
        if not seated:
            return
        died_young = not child.ready or (culprit is None and not child.jobs_done and now - child.born < 1)
        seat.strikes = seat.strikes + 1 if died_young else 0
        # Only a kill from outside says nothing about the next start.
        hopeful = seat.strikes < _STRIKES and (child.ready or (error is None and exitcode in (None, -signal.SIGKILL)))
        self._unseat(child, replace=hopeful)
        if not hopeful:
            seat.strikes = 0
            if child.ready:
                self._worker_lost(seat, None)
            else:
                self._worker_lost(
                    seat, error or _death(child, exitcode, "while starting, in `preload` or `initializer`")
                )

    def tick(self, now: float) -> bool:
        for server in [server for server in self._old_nurseries if not server.children]:
            self._lose_nursery(server)
        with self.lock:
            leavers = [child for child in self._by_fd.values() if child.leaving]
            for child in leavers:
                if now - child.leaving > _EXIT_PATIENCE:
                    child.kill()
            return super().tick(now) or bool(leavers)

    def end(self) -> None:
        """Runs on the supervisor's thread, after its last round."""
        with self.lock:
            self.refuse_jobs()
            for child in list(self._by_fd.values()):
                if child.batch or not child.ready:
                    child.kill()
                elif not child.leaving:
                    self._retire(child, replace=False)
        deadline = perf_counter() + _EXIT_PATIENCE
        while any(child.pid for child in self._by_fd.values()) and (left := deadline - perf_counter()) > 0:
            self.supervisor.serve(left)
        for server in filter(None, (self._server, *self._old_nurseries)):
            self.supervisor.unwatch(server.fd)
            # A template that has never forked may be stuck in an import, and has nothing to clean up.
            server.end(_EXIT_PATIENCE if server.forked else 0.05)
        with self.lock:
            for child in list(self._by_fd.values()):
                if child.server is not self._server:
                    child.kill()
                self._bury(child, -signal.SIGKILL)
        self._copy_threads.close()
        super().end()


def _loads(job: Job, token: int) -> bool:
    return type(job.fn) is CachedCallable and job.fn.token == token


def _death(child: WorkerProcess, exitcode: int | None, when: str) -> WorkerDied:
    advice = ""
    if exitcode is None:
        how = "ended"
    elif exitcode >= 0:
        how = f"exited with status {exitcode}"
    else:
        how = f"got {next((known.name for known in signal.Signals if known == -exitcode), f'signal {-exitcode}')}"
        advice = " Check for an out-of-memory kill." if exitcode == -signal.SIGKILL else ""
    pid = child.pid or child.server.process.pid
    return WorkerDied(f"pid {pid} {how} {when}.{advice}", pid, exitcode)
