"""One life of a pool, from its first use until it has closed."""

from __future__ import annotations

import asyncio
import atexit
import functools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextvars import Context, copy_context
from typing import Any

from .. import _checks, _locks, _options, _platform
from .._backends.originals import Originals
from .._backends.threads import ThreadBackend
from .._core.counters import Span
from .._core.dispatcher import Dispatcher
from .._core.futures import CallSpec, JobFuture
from .._core.jobs import name_of
from .._core.queues import span_mask
from .._core.slots import UP, promise
from .._core.supervisor import Supervisor
from .._errors import Overloaded, PoolClosed
from .._imports import late
from .._options import BackendName, Config
from .._parallel.group import Call
from .._shm import heap
from .._worker import context
from .._worker.nested import run_inline
from .sizes import check_descriptors, executor_size

_NO_CONTEXT = Context()
_log = logging.getLogger("aiopool")
_started: set[Runtime] = set()
late.guard_forks()  # Ahead of logging, whose lock an import may need.


class Runtime:
    """It never refers to its `Pool`, so that a pool which nobody can reach any more is closed."""

    def __init__(self, config: Config, sizes: Mapping[BackendName, tuple[int, str]], originals: Originals) -> None:
        self.config, self.sizes, self._originals = config, dict(sizes), originals
        self.supervisor = Supervisor(config["name"], self._tick, self._finish)
        self.dispatchers: dict[BackendName, Dispatcher] = {}  # Replaced whole under self._lock; readers need none.
        self._specs: dict[tuple[object, ...], CallSpec] = {}  # By options.
        self._usual: CallSpec | None = None  # That of a call with no options.
        self.room = 0  # Set under self._lock. With fewer calls waiting for its backend, a call need not ask `admit`.
        self.histories: dict[object, Any] = {}  # See `Host`, for the next too.
        self.tables: dict[object, Any] = {}
        self.timelines: tuple[list[Span], ...] = ()  # Under self._lock.
        self.closing = False  # Set under self._lock.
        self.closed = promise()
        self._hurry = False  # The interpreter is exiting.
        self._lock = _locks.new()

    def size(self, backend: BackendName | None) -> int:
        backend = self.config["backend"] if backend is None else _options.backend_name("backend", backend)
        if backend not in self.sizes:  # Asking a cluster may start it, so that waits until somebody wants to know.
            self.sizes[backend] = executor_size(self.config["executor"]), "the executor"
        return self.sizes[backend][0]

    def dispatcher(self, backend: BackendName | None) -> Dispatcher:
        size = self.size(backend)
        backend = backend or self.config["backend"]
        with self._lock:
            if backend not in self.dispatchers:
                make = functools.partial(self._backend_class(backend, size), self.config, self._originals, self)
                dispatcher = Dispatcher(backend, size or 1, self.config["kill_grace"], self.supervisor, make)
                for slot in dispatcher.slots:
                    slot.stats.timelines = self.timelines
                self.dispatchers = {**self.dispatchers, backend: dispatcher}
            return self.dispatchers[backend]

    def _backend_class(self, backend: BackendName, size: int) -> Any:
        if (worker := context.here.worker) is not None and worker.owner is context.EVERY_POOL:
            return ThreadBackend  # It never starts, as every call here runs inline.
        if backend == "executor" and not size:
            raise ValueError('backend="executor" needs a pool that was made with executor=')
        if not size:
            raise ValueError(f'backend="{backend}" is turned off in this pool: {self.sizes[backend][1]} says 0')
        if backend == "thread":
            return ThreadBackend
        if backend == "executor":
            with late:
                from .._backends.executors import ExecutorBackend

            return ExecutorBackend
        if not _platform.POSIX:
            raise ValueError('backend="process" needs a POSIX system such as Linux or macOS. Threads work here')
        check_descriptors(size)
        with late:
            from .._backends.process.backend import ProcessBackend

        return ProcessBackend

    def spec(self, given: Mapping[str, Any], many: bool = False) -> CallSpec:
        # With the types, as 2.0 and True equal integers but are refused.
        key = many, *given.items(), *map(type, given.values())
        if type(pair := given.get("hint")) is tuple:
            key += tuple(map(type, pair))
        try:
            return self._specs[key]
        except KeyError:
            cacheable = not callable(given.get("progress"))  # It may hold the caller's data.
        except TypeError:  # Such as a list for a hint.
            cacheable = False
        options = _options.check_call(given, many)
        dispatcher, hint = self.dispatcher(options["backend"]), options["hint"]
        options["hint"] = 0 if hint is None else span_mask(*_checks.worker_range("hint", hint, dispatcher.size))
        if options["kill_grace"] is None:
            options["kill_grace"] = self.config["kill_grace"]
        spec = CallSpec(dispatcher, options)
        if cacheable:
            if len(self._specs) >= 1024:
                self._specs.clear()
            self._specs[key] = spec
        if not (given or many):
            self._usual = spec
        return spec

    def call(self, fn: Any, options: Mapping[str, Any]) -> Call:
        """Check a many-item call."""
        return Call(self, _checks.function("fn", fn), self.spec(options, many=True))

    def submit(
        self, fn: Any, args: tuple[Any, ...], options: Mapping[str, Any], spec: CallSpec | None = None
    ) -> asyncio.Future[Any]:
        """Queue a call from the running loop. This is the hot path: each line is about a percent of a job."""
        if not callable(fn):
            _checks.function("fn", fn)
        spec = spec or (not options and self._usual) or self.spec(options)
        dispatcher, loop = spec.dispatcher, asyncio.get_running_loop()
        mailbox = dispatcher.mailboxes.get(weakref.ref(loop))
        if mailbox is None or len(dispatcher.waiting) >= self.room:
            if self.nested():
                return _run_here(loop.create_future(), fn, args)
            self.admit(dispatcher, name_of(fn))
            mailbox = dispatcher.mailbox(loop)
        job = JobFuture(loop=loop)
        job.prepare(fn, args, spec, copy_context() or _NO_CONTEXT)  # One object fewer for the collector to visit.
        dispatcher.enqueue(job, mailbox)
        return job

    def record(self, timeline: list[Span], on: bool) -> None:
        with self._lock:
            others = tuple(other for other in self.timelines if other is not timeline)
            self.timelines = (*others, timeline) if on else others
            for dispatcher in self.dispatchers.values():
                for slot in dispatcher.slots:
                    slot.stats.timelines = self.timelines

    # Admission

    def nested(self) -> bool:
        worker = context.here.worker
        return worker is not None and (worker.owner is self or worker.owner is context.EVERY_POOL)

    def admit(self, dispatcher: Dispatcher, name: str) -> None:
        """Raise unless the pool takes another call."""
        self.open()
        if len(dispatcher.waiting) < self.room:
            return
        most = self.config["max_pending"]
        crowded = any(len(other.waiting) >= most // 3 for other in self.dispatchers.values())
        with self._lock:  # While one backend is past its third, calls on all of them must ask.
            self.room = 0 if crowded or self.closing else most // 3
        if not crowded:
            return
        with dispatcher.lock:  # Or a worker that has just come up would count as neither starting nor idle.
            if dispatcher.scheduler.idle and not dispatcher.scheduler.ready:
                return
            # A call that only waits for a worker to start is as good as running.
            starting = sum(slot.state is not UP for slot in dispatcher.slots)
            if sum(len(other.waiting) for other in self.dispatchers.values()) - starting < most:
                return
            dispatcher.unstarted[name].rejected += 1
        raise Overloaded(f"{name} was refused: {most:,} calls are waiting already (max_pending).")

    def open(self) -> None:
        """See to it that the supervisor runs, or raise `PoolClosed`."""
        if self.supervisor.thread is not None and not self.closing:
            return
        with self._lock:
            if self.closing:
                raise PoolClosed("The pool is closed. `await pool.start()` or `async with pool` opens it again.")
            if self.supervisor.thread is not None:
                return
            self.supervisor.start()
            _started.add(self)
        _close_with_multiprocessing(os.getpid())
        sizes = ", ".join(f"{size} {kind} workers (from {source})" for kind, (size, source) in self.sizes.items())
        _log.info("Pool %r has %s", self.config["name"], sizes)

    # Closing

    def close(self, cancel: bool = False) -> None:
        """Refuse new calls, and end once the others have."""
        with self._lock:
            self.closing, self.room = True, 0
            if self.supervisor.thread is None:
                if not self.closed.done():
                    self.closed.set_result(None)
                return
        try:
            for dispatcher in self.dispatchers.values() if cancel else ():
                dispatcher.cancel_all()
        finally:
            self.supervisor.defer(self._stop_if_quiet)

    def close_later(self) -> None:
        """The same for a finalizer, which may take no lock."""
        if self in _started:
            self.supervisor.defer(self.close)

    def _stop_if_quiet(self) -> None:
        if self._hurry or all(dispatcher.quiet() for dispatcher in self.dispatchers.values()):
            self.supervisor.running = False

    def _tick(self, now: float) -> bool:
        try:
            return any([dispatcher.tick(now) for dispatcher in self.dispatchers.values()]) or self.closing  # noqa: C419
        finally:
            if self.closing:
                self._stop_if_quiet()

    def _finish(self) -> None:
        try:
            # Processes go first, since at exit a thread may keep us waiting.
            for backend in sorted(self.dispatchers, key=lambda kind: kind != "process"):
                self.supervisor.guard(self.dispatchers[backend].close)
            self.tables.clear()
            heap.local.unpin()
            heap.local.trim(0)
        finally:
            _started.discard(self)
            self.closed.set_result(None)

    def join(self) -> None:
        if self.supervisor.thread is not None:
            self.supervisor.thread.join()


def _run_here(done: asyncio.Future[Any], fn: Callable[..., Any], args: tuple[Any, ...]) -> asyncio.Future[Any]:
    value, error = run_inline(fn, args)
    if error is None:
        done.set_result(value)
    else:
        done.set_exception(error)
    return done


@atexit.register
def _close_all() -> None:
    _locks.release_abandoned()
    runtimes = _started.copy()
    for runtime in runtimes:
        runtime._hurry = True
        runtime.close(cancel=True)
    for runtime in runtimes:
        runtime.join()


@functools.cache
def _close_with_multiprocessing(pid: int) -> None:
    """A forked child of ``multiprocessing`` runs that library's finalizers at its end, and not our exit handler."""
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None:
        sys.modules["multiprocessing.util"].Finalize(None, _close_after_other_threads, exitpriority=0)


def _close_after_other_threads() -> None:
    def close() -> None:
        me = threading.current_thread()
        while others := [
            other for other in threading.enumerate() if other.is_alive() and not other.daemon and other is not me
        ]:
            others[0].join()
        _close_all()

    if threading.main_thread().is_alive():  # The other threads have yet to be waited for, and may still use a pool.
        _locks.release_abandoned()
        threading.Thread(target=close, name="aiopool-exit", daemon=False).start()
    else:
        _close_all()


if _platform.POSIX:
    os.register_at_fork(after_in_child=_started.clear)
