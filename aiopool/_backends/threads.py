"""The thread backend."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from types import CoroutineType
from typing import Any

from .. import _locks, _platform
from .._core.backend import Backend
from .._core.dispatcher import Dispatcher
from .._core.jobs import Job
from .._core.mailbox import mailbox_of
from .._core.slots import WorkerSlot
from .._errors import PoolError, caused, contain, without_frames_of
from .._options import Config
from .._pickling import codec
from .._pickling.pack_state import PackState, Payload
from .._worker import context, forks
from .._worker.bodies import settle
from .._worker.execute import execute
from .originals import Originals
from .requests import BatchBuilder, read_reply, unsendable
from .stalls import LONG_JOB, StallWatch
from .worker_thread import WorkerThread

_SPIN = 100e-6  # Seconds that a worker stays awake for its next job.
_BRIEF = 150e-6  # Seconds. Beside a job or a wait that is longer, a wake-up hardly counts.
_stack_size_lock = _locks.new()  # The size is a setting of the whole process.

ValueAndError = tuple[Any, BaseException | None]


class ThreadBackend(Backend):
    kind = "thread"

    def __init__(self, config: Config, originals: Originals, owner: object, dispatcher: Dispatcher) -> None:
        self._config, self._originals, self._dispatcher = config, originals, dispatcher
        self.workers = [WorkerThread(slot, owner) for slot in dispatcher.slots]
        self._stalls = StallWatch()
        self._latest: tuple[object, object] = None, None  # The last two workers that were woken.
        self._has_gil = _platform.has_gil()
        self._may_spin = self.kind == "thread" and config["low_latency"] is not False
        # Under the GIL, a spinning thread gets in the loop's way. It pays only while brief jobs follow each other.
        self._always_spins = config["low_latency"] or (self._may_spin and not self._has_gil)
        self._joins_caller = self._has_gil and _platform.can_move_threads()
        self._run: Callable[[WorkerThread, Job], ValueAndError] | None = None  # How to run a job, if not by calling it.
        self._callables: dict[int, Callable[..., Any]] = {}  # Under `force_serialization`, shared by all threads.
        if config["force_serialization"]:
            self._run, self.copies, self.claims_ranges = self._run_on_copies, True, False

    def start(self, slot: WorkerSlot) -> None:
        worker, name = self.workers[slot.index], f"{self._config['name']}-{slot.name}"
        thread = threading.Thread(target=self._main, args=(worker,), name=name, daemon=True)
        try:
            with _stack_size_lock:
                before = threading.stack_size()  # Reading it resets it.
                try:
                    threading.stack_size(self._config["stack_size"] or before)
                    thread.start()
                finally:
                    threading.stack_size(before)
        except RuntimeError as problem:
            error = caused(PoolError(f"Could not start a worker thread: {problem}"), problem)
            self._dispatcher.worker_gone(slot, replace=False, error=error)
        else:
            worker.thread = thread

    def _initialize(self, worker: WorkerThread) -> None:
        config = self._config
        _platform.tune_thread(f"{config['name']}-t{worker.index}", config["cpus"], config["nice"])
        worker.cpu_clock = _platform.cpu_clock()
        if (initializer := config["initializer"]) is not None:
            with self._originals.noting(initializer), forks.ParentOnly():
                settle(initializer())

    def _main(self, worker: WorkerThread) -> None:
        context.here.worker, dispatcher = worker, self._dispatcher
        try:
            self._initialize(worker)
        except BaseException as error:
            worker.close()
            with dispatcher.lock:
                dispatcher.worker_gone(worker.slot, replace=False, error=contain(error))
            return
        try:
            with dispatcher.lock:
                dispatcher.worker_ready(worker.slot)
                dispatcher.serve(worker.slot, perf_counter())
            self._work(worker)
        finally:
            worker.close()

    def _work(self, worker: WorkerThread) -> None:
        """The job loop. Its locals are overwritten before it sleeps, so that an idle thread keeps nothing alive."""
        dispatcher, slot, run = self._dispatcher, worker.slot, self._run
        scheduler, finish, take_next = dispatcher.scheduler, dispatcher.finish, dispatcher.take_next
        job: Job | None = None
        value = error = None
        start, end, took, depth = 0.0, 0.0, math.inf, forks.depth
        while True:
            if job is None:
                if (job := self._wait(worker, took)) is None:
                    return
                start = worker.started
            if job.stop is None:
                worker.rng = None
                try:
                    if run is not None:
                        value, error = run(worker, job)
                    elif type(value := (scope := job.context.copy()).run(job.fn, *job.args)) is CoroutineType:
                        value = scope.run(worker.finish, value)
                except BaseException as raised:
                    value, error = None, contain(without_frames_of(globals(), raised))
                if forks.depth != depth:
                    forks.end_child(error)
            end = worker.started = perf_counter()
            queue, plain = job.queue, job.spec.plain
            mailbox: Any = queue.owner
            if not scheduler.ready:
                mailbox.wake()
            if (took := end - start) > LONG_JOB:
                self._stalls.ended_long(worker, job)
            ended = job if finish(slot, job, value, error, start, end) else None
            value = error = scope = None
            if mailbox.loop is None:  # Its callbacks run here, and we are not free until they return.
                mailbox.post(ended)
                ended = None
                end = worker.started = perf_counter()
            # Choose the next job before posting this one. Otherwise: 1. its caller wakes and calls again;
            # 2. we still look busy; 3. that call goes to another worker, against its affinity.
            if (job := take_next(slot, queue) if plain else None) is None:
                with dispatcher.lock:
                    dispatcher.serve(slot, end)
            if ended is not None:
                mailbox.post(ended)
            ended, start = None, end

    def _wait(self, worker: WorkerThread, took: float) -> Job | None:
        """Return a worker's next job once it has one, or None if the pool has closed. Its last took that long."""
        worker.awake, since = False, worker.started
        brief = took < _BRIEF and self._may_spin and self._latest == (worker, worker)
        if self._dispatcher.closed and worker.wakeup.locked():
            return None
        if self._always_spins or (brief and worker.waited < 2 * _SPIN):
            # Threads on two CPUs keep finding the GIL taken, and must then sleep. On one CPU they take turns.
            if self._joins_caller and brief and worker.caller_cpu != _platform.current_cpu():
                with _platform.pinned({worker.caller_cpu}.intersection):
                    self._spin(worker, brief)
            else:
                self._spin(worker, brief)
        worker.wakeup.acquire()
        worker.started = perf_counter()
        worker.waited, worker.awake = worker.started - since, True
        return worker.slot.job

    def _spin(self, worker: WorkerThread, brief: bool) -> None:
        """Only the worker that is likeliest to be called takes a CPU: the one in use, or else the first idle one."""
        scheduler, until = self._dispatcher.scheduler, perf_counter() + _SPIN
        before = 0 if brief else worker.slot.bit - 1
        worker.spins_on = _platform.current_cpu() if brief else None
        while worker.wakeup.locked() and not scheduler.idle & before and perf_counter() < until:
            _platform.pause()
        worker.spins_on = None

    def _run_on_copies(self, worker: WorkerThread, job: Job) -> ValueAndError:
        """Send a job and its outcome through the encoding of the process backend."""
        builder, packed = BatchBuilder(self._callables, self._config["context_vars"]), []

        def pack(value: object) -> Payload:
            packed.append(codec.pack(value, PackState(reply=True)))  # It keeps the reply's shared memory.
            return packed[-1].payload

        try:
            builder.add(job)
        except BaseException as problem:
            return None, unsendable(job, problem)
        worker.callables = self._callables
        return read_reply(job, execute(worker, job.context.copy(), builder.requests[0], pack)[1])

    def send(self, slot: WorkerSlot, job: Job) -> None:
        worker = self.workers[slot.index]
        worker.asked_to_yield = False
        if self._stalls.resting:
            self._stalls.wake(job)
        worker.wakeup.release()
        self._latest = self._latest[1], worker
        cpu = worker.caller_cpu = _platform.current_cpu()
        if worker.spins_on is not None and (worker.spins_on == cpu or not self._has_gil):
            mailbox_of(job).stay_awake(_BRIEF)

    def running(self, slot: WorkerSlot, now: float) -> tuple[Job, float] | None:
        job, worker = slot.job, self.workers[slot.index]  # The job first: its thread writes them the other way round.
        return (job, worker.started) if job is not None and worker.awake else None

    def ask_to_yield(self, slot: WorkerSlot) -> None:
        self.workers[slot.index].asked_to_yield = True

    def interrupt(self, slot: WorkerSlot, job: Job) -> bool:
        """Cancel the task of an ``async def`` job. Nothing can interrupt a plain one."""
        task = self.workers[slot.index].task
        if task is None or slot.job is not job:
            return False
        loop: Any = task.get_loop()
        loop.call_soon_threadsafe(loop.cancel, task)
        return True

    def forget(self, token: int, collect: bool) -> list[Future[None]]:
        self._callables.pop(token, None)
        return []

    def tick(self, now: float, busy: bool) -> bool:
        if self.kind == "thread":
            self._stalls.look(self.workers, busy)
        return busy

    def close(self) -> None:
        with self._dispatcher.lock:
            for worker in self.workers:
                if worker.wakeup.locked():
                    worker.wakeup.release()
        for worker in self.workers:
            if worker.thread is not None:
                worker.thread.join()
        self._callables.clear()
