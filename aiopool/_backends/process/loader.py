"""Keeps handles loaded on worker processes as those are replaced, and unloads what is no longer needed."""

from __future__ import annotations

import functools
import logging
import math
import weakref
from concurrent.futures import Future
from time import perf_counter

from ..._core.dispatcher import Dispatcher
from ..._core.jobs import Part, counts_as_cancelled, name_of
from ..._core.slots import UP, promise
from ..._worker import system_jobs
from ..cached import CachedCallable
from .worker_process import ALIVE, WorkerProcess

_FIRST_RETRY, _LONGEST_RETRY = 0.5, 30.0  # Seconds. The pause doubles with each failure.
_log = logging.getLogger("aiopool")


class Loader:
    """Its fields are under the dispatcher's lock."""

    def __init__(self, dispatcher: Dispatcher, processes: list[WorkerProcess | None]) -> None:
        self._dispatcher, self._processes = dispatcher, processes
        self._registered: weakref.WeakValueDictionary[int, CachedCallable] = weakref.WeakValueDictionary()
        self._retries: dict[tuple[int, int], tuple[float, float]] = {}  # By token and worker: when, and the pause.

    def remember(self, cached: CachedCallable, everywhere: bool) -> None:
        with self._dispatcher.lock:
            if cached.token not in self._registered:
                cached.lacking.mask = 0  # It may come from the pool's last life.
            self._registered[cached.token] = cached
            for process in filter(None, self._processes) if everywhere else ():
                if process.slot.state is UP and not cached.lacking.mask & process.slot.bit:
                    self._load(process, cached.token)

    def has_handle(self, process: WorkerProcess) -> bool:
        return any(token in self._registered for token in process.loaded)

    def load_all(self, process: WorkerProcess) -> None:
        for token in self._registered:
            if (token, process.slot.index) not in self._retries:
                self._load(process, token)

    def _load(self, process: WorkerProcess, token: int) -> None:
        if (cached := self._registered.get(token)) is not None and token not in process.loaded:
            # Exclude it now. Otherwise: 1. the load fails; 2. the worker takes a call; 3. we hear of the failure.
            cached.lacking.mask |= process.slot.bit
            self._dispatcher.add_system_job(process.slot, cached, (None,), functools.partial(self._on_load, process))

    def note_reply(self, process: WorkerProcess, cached: CachedCallable, succeeded: bool) -> None:
        process.offered.add(cached.token)
        if succeeded and cached.token not in process.loaded:
            process.loaded.add(cached.token)
            self._retries.pop((cached.token, process.slot.index), None)
            if cached.lacking.mask & process.slot.bit:
                self._dispatcher.include(cached.lacking, process.slot)

    def _on_load(self, process: WorkerProcess, load: Part) -> None:
        failure, key = load.failure, (load.fn.token, process.slot.index)
        with self._dispatcher.lock:
            if failure is None or load.fn.token not in self._registered or load.fn.token in process.loaded:
                return  # In the last case, a call has loaded it since.
            if counts_as_cancelled(failure):  # Its worker went first, and the next one loads at once.
                self._retries.pop(key, None)
                return
            pause = min(2 * self._retries[key][1], _LONGEST_RETRY) if key in self._retries else _FIRST_RETRY
            self._retries[key] = perf_counter() + pause, pause
            self._dispatcher.supervisor.wake()
        text = "Worker %s could not load %s. It leaves those calls to workers that have it, and tries again in %g s."
        _log.warning(text, process.slot.name, name_of(load.fn), pause, exc_info=failure)

    def tick(self, now: float) -> bool:
        """Try failed loads again. Returns whether any is still to come."""
        for (token, worker), (due, pause) in list(self._retries.items()):
            process = self._processes[worker]
            if token not in self._registered:
                del self._retries[token, worker]
            elif due <= now and process is not None and process.slot.state is UP:
                self._retries[token, worker] = math.inf, pause
                self._load(process, token)
        return bool(self._retries)

    def forget(self, token: int, collect: bool) -> list[Future[None]]:
        prompt = []
        with self._dispatcher.lock:
            self._registered.pop(token, None)
            for process in self._processes:
                if process is None or process.state is not ALIVE or self._dispatcher.closed:
                    continue
                slot = process.slot
                for job in slot.system_jobs.copy():
                    if _has_token(job.fn, token):
                        self._dispatcher.withdraw(job)
                jobs = [job for job in (slot.job, *slot.batch) if job is not None]
                if token in process.offered or any(_has_token(job.fn, token) for job in jobs):
                    on_end = functools.partial(self._on_forgotten, process, token, done := promise())
                    if self._dispatcher.add_system_job(slot, system_jobs.forget, (token, collect), on_end):
                        prompt.append(done)
        return prompt

    def _on_forgotten(self, process: WorkerProcess, token: int, done: Future[None], job: Part) -> None:
        with self._dispatcher.lock:
            process.offered.discard(token)
            process.loaded.discard(token)
        done.set_result(None)


def _has_token(fn: object, token: int) -> bool:
    return type(fn) is CachedCallable and fn.token == token
