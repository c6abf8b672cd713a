"""The thread backend."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from time import perf_counter
from types import CoroutineType
from typing import Any, ClassVar

from .. import _platform
from .._core.engine import Engine, Host, closed_early
from .._core.jobs import CachedCallable, Job, label
from .._core.slots import WorkerSlot
from .._errors import PoolError, caused, contain, without_frames_of
from .._pickling import codec, guards
from .._pickling.exceptions import Raised, unwrap
from .._pickling.pack_state import PackState
from .._worker import context, forks
from .._worker.bodies import settle
from .config import Backend
from .stalls import LONG_JOB, StallWatch

_SPIN = 100e-6  # Seconds that a low-latency worker stays awake after a job.
_stack_size_lock = threading.Lock()  # The size is a setting of the whole process.


class ThreadSeat(WorkerSlot, context.Worker):
    def __init__(self, kind: str, index: int, owner: object) -> None:
        WorkerSlot.__init__(self, kind, index)
        context.Worker.__init__(self, index, owner)
        self.thread: threading.Thread | None = None
        self.cpu_clock: int | None = None
        self.asked_to_yield = False
        self.bell = threading.Lock()  # Released once for each job that the sleeping thread is given, and to end it.
        self.bell.acquire()

    def cancelled(self) -> bool:
        job = self.job
        return job is not None and job.stop is not None

    def wanted(self) -> bool:
        return self.asked_to_yield


class ThreadEngine(Engine):
    kind: ClassVar[Backend] = "thread"
    seats: list[ThreadSeat]

    def __init__(self, host: Host, size: int) -> None:
        self.seats = [ThreadSeat(self.kind, index, host) for index in range(size)]
        super().__init__(host)
        # How to run a job, if not by simply calling it.
        self._invoke: Callable[[ThreadSeat, Job], Any] | None = None
        if self.config.force_serialization:
            self._invoke, self.copies, self.claims_ranges = self._invoke_packed, True, False
        self._unpacked: dict[int, Callable[..., Any]] = {}  # Under `force_serialization`, the registered callables.
        self._stalls = StallWatch()

    def _start_worker(self, seat: ThreadSeat) -> None:
        name = f"{self.config.name}-{seat.name}"
        thread = threading.Thread(target=self._live, args=(seat,), name=name, daemon=True)
        try:
            with _stack_size_lock:
                before = threading.stack_size()  # Reading it resets it.
                threading.stack_size(self.config.stack_size or before)
                try:
                    thread.start()
                finally:
                    threading.stack_size(before)
        except RuntimeError as problem:
            self._worker_lost(seat, caused(PoolError(f"Could not start a worker thread: {problem}"), problem))
        else:
            seat.thread = thread

    def _prepare(self, seat: ThreadSeat) -> None:
        config = self.config
        _platform.tune_thread(f"{config.name}-t{seat.index}", config.cpus, config.nice)
        seat.cpu_clock = _platform.cpu_clock()
        if config.initializer is not None:
            with config.originals.noting(config.initializer):
                settle(config.initializer())

    def _live(self, seat: ThreadSeat) -> None:
        context.here.worker = seat
        try:
            self._prepare(seat)
        except BaseException as error:
            seat.close()
            with self.lock:
                self._worker_lost(seat, contain(error))
            return
        with self.lock:
            if self.ended:
                self._ring(seat)
            else:
                self.roster.arrived(seat)
                self._serve(seat, perf_counter())
        try:
            self._work(seat)
        finally:
            seat.cpu_clock = None
            seat.close()

    def _work(self, seat: ThreadSeat) -> None:
        """The job loop. Its locals are overwritten before it sleeps, so that an idle thread keeps nothing alive."""
        scheduler, waiting, invoke, bit = self.scheduler, self.waiting, self._invoke, seat.bit
        wish = self.config.low_latency  # Under the GIL, a spinning thread only gets in the loop's way.
        spin = _SPIN if wish or (wish is None and self.kind == "thread" and not _platform.has_gil()) else 0
        job: Job | None = None
        following: Job | None
        start, end, depth = 0.0, 0.0, forks.depth
        while True:
            if job is None:
                # Only the first idle worker, which is the likeliest to be called, takes a CPU from the loop.
                while spin and not scheduler.idle & (bit - 1) and seat.bell.locked() and perf_counter() - end < spin:
                    _platform.pause()
                seat.bell.acquire()
                if (job := seat.job) is None:
                    return
                start = seat.started = perf_counter()
            if job.stop is None:
                seat.rng = None
                try:
                    if invoke is not None:
                        job.context = job.context.copy()
                        job.value = invoke(seat, job)
                    elif type(value := (scope := job.context.copy()).run(job.fn, *job.args)) is CoroutineType:
                        job.value = scope.run(seat.finish, value)
                    else:
                        job.value = value
                except BaseException as error:
                    job.error = contain(without_frames_of(globals(), error))
                if forks.depth != depth:
                    forks.end_child(job.error)
                value = scope = None
            end = perf_counter()
            port: Any = job.queue.owner
            if not scheduler.ready:
                port.poke()
            seat.account(job, start, end)
            if end - start > LONG_JOB:
                self._stalls.ended_long(seat, job)

            if not (owed := port.loop is not None):  # Its callbacks run here, and we are not free until they return.
                port.post(job)
                end = perf_counter()
            # Choose the next job before posting this one. Otherwise: 1. its caller wakes and calls again;
            # 2. we still look busy; 3. that call goes to another worker, against its affinity.
            following = None
            if (queue := scheduler.solo) is job.queue and queue.allowed & bit and job.spec.plain:
                try:
                    following = queue.jobs.popleft()
                    if following.spec.plain and not port.closed():
                        waiting.remove(following)
                        seat.started = end
                        seat.job = following
                        following.seat = seat
                        if self._cancelling:  # `cancel_all` may have looked just before we took it up.
                            self.stop(following, closed_early())
                    else:
                        self._put_back(following)
                        following = None
                except LookupError:  # The queue is empty, or that job was cancelled.
                    following = None
            if following is None:
                with self.lock:
                    again = job.spec.runner and self._run_again(job)
                    following = self._next(seat, end)
                    if again:
                        owed = False
                        self._dispatch()
            if owed:
                port.post(job)
            job, start = following, end

    def _put_back(self, job: Job) -> None:
        with self.lock:
            self.scheduler.give_back(job.queue, [job])
            self._dispatch()

    def _next(self, seat: ThreadSeat, now: float) -> Job | None:
        if self.ended:
            seat.job = None
            self._ring(seat)
            return None
        job = self._take(seat, now)
        seat.stopped = None
        if job is not None and job.spec.runner:
            self._start_runner(seat)
        return job

    def _start_runner(self, seat: Any) -> None:
        seat.asked_to_yield = False
        super()._start_runner(seat)

    def _hand_over(self, seat: ThreadSeat, job: Job, now: float) -> None:
        if job.spec.runner:
            self._start_runner(seat)
        if self._stalls.resting:
            self._stalls.wake(job)
        seat.bell.release()

    def _ring(self, seat: ThreadSeat) -> None:
        """Wake a thread, which ends if it has no job."""
        if seat.bell.locked():
            seat.bell.release()

    def _ask_to_yield(self, seat: ThreadSeat) -> None:
        seat.asked_to_yield = True

    def _stop_running(self, seat: ThreadSeat, job: Job) -> bool:
        return False  # It sees `job.stop` for itself.

    def _started(self, seat: ThreadSeat, job: Job, now: float) -> float:
        """Return the time from which a job's timeout counts."""
        return seat.started

    def _watch(self, seat: ThreadSeat, job: Job, now: float) -> None:
        self._time_out(job, started := self._started(seat, job, now), now)
        if job.stop is None:
            return
        if seat.stopped is not job:
            seat.stopped, seat.stopped_at = job, now
        if now - seat.stopped_at >= self._grace(job, now - started) and self._interrupt(seat, job):
            seat.stopped_at = math.inf

    def _interrupt(self, seat: ThreadSeat, job: Job) -> bool:
        """Cancel the task of an ``async def`` job. Nothing can interrupt a plain one."""
        task = seat.task
        if task is None or seat.job is not job:
            return False
        loop: Any = task.get_loop()
        loop.call_soon_threadsafe(loop.cancel, task)
        return True

    def tick(self, now: float) -> bool:
        busy = super().tick(now)
        if self.kind == "thread":
            self._stalls.look(self.seats, busy)
        return busy

    def end(self) -> None:
        with self.lock:
            self.refuse_jobs()
            for seat in self.seats:  # Not only the idle: a KeyboardInterrupt may have cut a hand-over short.
                self._ring(seat)
        for seat in self.seats:
            if seat.thread is not None:
                seat.thread.join()
        self._unpacked.clear()
        super().end()

    def forget(self, token: int, collect: bool) -> list[Any]:
        self._unpacked.pop(token, None)
        return []

    def _invoke_packed(self, seat: ThreadSeat, job: Job) -> Any:
        """Run a job on copies made as they would be for a process, and copy its outcome back the same way."""
        fn = job.fn
        try:
            if type(fn) is not CachedCallable:
                fn, args = _copy((fn, job.args), PackState())
            else:
                args = _copy(job.args, PackState())
                fn = self._unpacked.get(fn.token) or guards.keep(lambda: codec.unpack(job.fn.pack().payload))
                if job.fn.registered:
                    fn = self._unpacked.setdefault(job.fn.token, fn)
        except BaseException as problem:
            guards.current.guards.clear()
            raise codec.failure(f"pickle and unpickle the call of {label(job)}", problem) from problem
        try:
            outcome = job.context.run(lambda: settle(fn(*args)))
        except BaseException as error:
            outcome = Raised(contain(error))
        try:
            outcome = _copy(guards.judge(outcome), PackState(reply=True))
        except BaseException as problem:
            raise codec.failure(f"pickle and unpickle the result of {label(job)}", problem) from problem
        return unwrap(outcome)


def _copy(value: object, packing: PackState) -> Any:
    return codec.unpack(codec.pack(value, packing).payload)


def _replace_lock() -> None:
    global _stack_size_lock
    _stack_size_lock = threading.Lock()


if _platform.POSIX:
    os.register_at_fork(after_in_child=_replace_lock)
