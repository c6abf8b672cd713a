"""One life of a pool, from its first use until it has closed."""

from __future__ import annotations

import asyncio
import atexit
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from .. import _checks, _platform
from .._backends.config import Backend, Config
from .._backends.threads import ThreadEngine
from .._core.engine import Engine
from .._core.jobs import Spec
from .._core.queues import span_mask
from .._core.roster import promise
from .._core.slots import Span, State
from .._core.supervisor import Supervisor
from .._errors import Overloaded, PoolClosed
from .._imports import late
from .._pickling.exceptions import Raised
from .._shm import heap
from .._worker import context
from .._worker.inline import run_inline
from . import options
from .config import check_descriptors, executor_size

_log = logging.getLogger("aiopool")
_started: set[Runtime] = set()
late.guard_forks()  # Ahead of logging, whose lock an import may need.


class Runtime:
    """It never refers to its `Pool`, so that a pool which nobody can reach any more is closed."""

    def __init__(self, config: Config, sizes: Mapping[Backend, tuple[int, str]]) -> None:
        self.config = config
        self.sizes = dict(sizes)
        self.supervisor = Supervisor(config.name, self._tick, self._finish)
        self.engines: dict[Backend, Engine] = {}  # Replaced whole under self._lock, so that readers need none.
        self.specs: dict[tuple[object, ...], Spec] = {}  # By options.
        self.usual: Spec | None = None  # That of a call with no options.
        self.cost_models: dict[object, Any] = {}  # What `parallel_for` has learned about each body.
        self.tables: dict[object, Any] = {}  # Its tables that are not in use. Whoever pops one owns it.
        self.timelines: tuple[list[Span], ...] = ()  # Under self._lock.
        self.closing = False  # Set under self._lock.
        self.closed = promise()
        self._hurry = False  # The interpreter is exiting.
        self._lock = threading.RLock()

    def size(self, backend: Backend | None) -> int:
        backend = self.config.backend if backend is None else backend
        _checks.backend(backend)
        if backend not in self.sizes:  # Asking a cluster may start it, so that waits until somebody wants to know.
            self.sizes[backend] = executor_size(self.config.executor), "the executor"
        return self.sizes[backend][0]

    def engine(self, backend: Backend | None) -> Engine:
        size = self.size(backend)
        backend = backend or self.config.backend
        with self._lock:
            if backend not in self.engines:
                engine = self._make_engine(backend, size)
                for seat in engine.seats:
                    seat.timelines = self.timelines
                self.engines = {**self.engines, backend: engine}
            return self.engines[backend]

    def _make_engine(self, backend: Backend, size: int) -> Engine:
        if (worker := context.here.worker) is not None and worker.owner is context.EVERY_POOL:
            return ThreadEngine(self, size or 1)  # It never starts, as every call here runs inline.
        if backend == "executor" and not size:
            raise ValueError('backend="executor" needs a pool that was made with executor=')
        if not size:
            raise ValueError(f'backend="{backend}" is turned off in this pool: {self.sizes[backend][1]} says 0')
        if backend == "thread":
            return ThreadEngine(self, size)
        if backend == "executor":
            with late:
                from .._backends.executors import ExecutorEngine

            return ExecutorEngine(self, size)
        if not _platform.POSIX:
            raise ValueError('backend="process" needs a POSIX system such as Linux or macOS. Threads work here')
        check_descriptors(size)
        with late:
            from .._backends.process.backend import ProcessEngine

        return ProcessEngine(self, size)

    def spec(self, given: Mapping[str, Any]) -> Spec:
        # With the types, as 2.0 and True equal integers but are refused.
        key = *given.items(), *map(type, given.values())
        if type(pair := given.get("hint")) is tuple:
            key += tuple(map(type, pair))
        try:
            return self.specs[key]
        except KeyError:
            cacheable = True
        except TypeError:  # Such as a list for a hint.
            cacheable = False
        checked = options.check(given)
        engine = self.engine(checked.backend)
        hint = 0 if checked.hint is None else span_mask(*_checks.worker_range("hint", checked.hint, engine.size))
        grace = self.config.kill_grace if checked.kill_grace is None else checked.kill_grace
        limits = checked.timeout, checked.queue_timeout
        spec = Spec(engine, engine.waiting, grace, *limits, checked.priority, hint, checked.affinity)
        if cacheable:
            if len(self.specs) >= 1024:
                self.specs.clear()
            self.specs[key] = spec
        if not given:
            self.usual = spec
        return spec

    def record(self, timeline: list[Span], on: bool) -> None:
        with self._lock:
            others = tuple(other for other in self.timelines if other is not timeline)
            self.timelines = (*others, timeline) if on else others
            for engine in self.engines.values():
                for seat in engine.seats:
                    seat.timelines = self.timelines

    # Admission

    def nested(self) -> bool:
        worker = context.here.worker
        return worker is not None and (worker.owner is self or worker.owner is context.EVERY_POOL)

    def inline(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> asyncio.Future[Any] | None:
        if not self.nested():
            return None
        done = asyncio.get_running_loop().create_future()
        if type(outcome := run_inline(fn, args)) is Raised:
            done.set_exception(outcome.error)
        else:
            done.set_result(outcome)
        return done

    def admit(self, engine: Engine, name: str) -> None:
        self.open()
        if len(engine.waiting) < engine.room:
            return
        share = self.config.max_pending // 3
        crowded = any(len(other.waiting) >= share for other in self.engines.values())
        if crowded == bool(engine.room):  # While one backend is past its third, calls on all of them must ask.
            with self._lock:
                for other in self.engines.values():
                    other.room = 0 if crowded or self.closing else share
        if not crowded:
            return
        with engine.lock:  # Or a worker that has just come up would count as neither starting nor idle.
            if engine.scheduler.idle and not engine.scheduler.ready:
                return
            # A call that only waits for a worker to start is as good as running.
            starting = sum(seat.state is not State.UP for seat in engine.seats)
            if sum(len(other.waiting) for other in self.engines.values()) - starting < self.config.max_pending:
                return
            engine.tallies[name].rejected += 1
        raise Overloaded(f"{name} was refused: {self.config.max_pending:,} calls are waiting already (max_pending).")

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
        _log.info("Pool %r has %s", self.config.name, sizes)

    # Closing

    def close(self, cancel: bool = False) -> None:
        """Refuse new calls, and end once the others have."""
        with self._lock:
            first, self.closing = not self.closing, True
            for engine in self.engines.values():
                engine.room = 0
            self.recover()
        if self.supervisor.thread is None:
            if first:
                self.closed.set_result(None)
            return
        if cancel:
            for engine in self.engines.values():
                engine.cancel_all()
        self.supervisor.defer(self._stop_if_quiet)

    def recover(self) -> None:
        """Release the locks that a `KeyboardInterrupt` has left with the calling thread."""
        for engine in self.engines.values():
            engine.lock.recover()

    def close_later(self) -> None:
        """The same for a finalizer, which may take no lock."""
        if self in _started:
            self.supervisor.defer(self.close)

    def _stop_if_quiet(self) -> None:
        if self._hurry or all(engine.quiet() for engine in self.engines.values()):
            self.supervisor.running = False

    def _tick(self, now: float) -> bool:
        busy = [engine.tick(now) for engine in self.engines.values()]
        if self.closing:
            self._stop_if_quiet()
        return self.closing or any(busy)

    def _finish(self) -> None:
        try:
            # Processes go first, since at exit a thread may keep us waiting.
            for engine in sorted(self.engines.values(), key=lambda engine: engine.kind != "process"):
                engine.end()
            self.tables.clear()
            heap.unpin()
            heap.local.trim(0)
        finally:
            _started.discard(self)
            self.closed.set_result(None)

    def join(self) -> None:
        if self.supervisor.thread is not None:
            self.supervisor.thread.join()


@atexit.register
def _close_all() -> None:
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
        for runtime in _started.copy():
            runtime.recover()
        threading.Thread(target=close, name="aiopool-exit", daemon=False).start()
    else:
        _close_all()


if _platform.POSIX:
    os.register_at_fork(after_in_child=_started.clear)
