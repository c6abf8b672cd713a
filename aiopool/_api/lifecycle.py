"""The half of `Pool` that is about the pool itself: making, opening, closing, arranging and observing it."""

from __future__ import annotations

import asyncio
import functools
import os
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Self, Unpack

from .. import _checks, _locks, _platform
from .._backends.originals import Originals
from .._imports import late
from .._loops import running_loop
from .._options import BackendName, PoolOptions, check_pool
from .runtime import Runtime
from .sizes import local_sizes
from .stats import Stats, snapshot

_lock = _locks.new()  # For the tables below, and for each pool's runtime and count of users.
pools: weakref.WeakValueDictionary[bytes, Lifecycle] = weakref.WeakValueDictionary()  # By identity.
_shared: dict[tuple[str, str], Any] = {}


class Lifecycle:
    """Holds a pool's settings, and one `Runtime` after another as it is closed and reopened."""

    def __init__(
        self,
        threads: int | None = None,
        processes: int | None = None,
        backend: BackendName = "thread",
        name: str = "aiopool",
        **options: Unpack[PoolOptions],
    ) -> None:
        """Check the options. It starts nothing and needs no loop, so a pool can be a module global.

        Args:
            threads: How many worker threads. By default ``AIOPOOL_THREADS``, or else the CPUs that this process may
                use, divided by ``WEB_CONCURRENCY``. 0 turns threads off.
            processes: The same for worker processes, with ``AIOPOOL_PROCESSES``.
            backend: Where calls run that do not say.
            name: Shown in the names of threads and processes, in logs and in metrics.
            **options: See `PoolOptions`.
        """
        self._config = check_pool(
            {"threads": threads, "processes": processes, "backend": backend, "name": name, **options}
        )
        self._originals = Originals()  # It outlasts a reopening.
        self._current: Runtime | None = None  # Set under _lock.
        self._users = 0  # Under _lock. Open `async with` blocks.
        self._partitions: dict[BackendName, list[tuple[int, int]]] = {}  # Kept for the next runtime.
        self._shared_as: tuple[str, str] | None = None
        self._identity = os.urandom(12)
        pools[self._identity] = self
        self._fix_sizes()

    def _fix_sizes(self) -> None:
        """Read the environment now, so that a bad variable is an error where the pool is made."""
        self._sizes  # noqa: B018

    @functools.cached_property
    def _sizes(self) -> dict[BackendName, tuple[int, str]]:
        return local_sizes(self._config)

    @property
    def name(self) -> str:
        """The name that the pool was given."""
        return self._config["name"]

    @property
    def _runtime(self) -> Runtime:
        return self._current or self._make_runtime()

    def _make_runtime(self) -> Runtime:
        with _lock:
            if self._current is None:
                runtime = Runtime(self._config, self._sizes, self._originals)
                for backend, pairs in self._partitions.items():
                    runtime.dispatcher(backend).scheduler.set_partitions(pairs)
                self._closer = weakref.finalize(self, runtime.close_later)
                self._closer.atexit = False
                self._current = runtime
            return self._current

    def _start_afresh(self) -> None:
        if self._current is not None:
            self._current = None
            self._closer.detach()

    def __repr__(self) -> str:
        sizes = f"threads={self._sizes['thread'][0]} processes={self._sizes['process'][0]}"
        return f"<aiopool.Pool {self.name!r} {sizes} backend={self._config['backend']!r}>"

    # Opening and closing

    async def start(self) -> None:
        """Wait until the default backend and every kind that was given a size are ready. Reopens a closed pool.

        Raises:
            Exception: the error of a failed ``initializer``, or `WorkerDied` if it crashed.
        """
        runtime = self._runtime
        if runtime.nested():
            return
        if runtime.closing:
            if self._shared_as is not None:
                with _lock:
                    _shared.setdefault(self._shared_as, self)
            await asyncio.wrap_future(runtime.closed)
            with _lock:
                if self._runtime is runtime:
                    self._start_afresh()
                    self._runtime.timelines = runtime.timelines
            runtime = self._runtime
        config = self._config
        if config["backend"] == "executor":
            await asyncio.to_thread(runtime.size, "executor")  # It may have to reach a cluster.
        wanted: dict[BackendName, object] = {"process": config["processes"], "thread": config["threads"]}
        wanted[config["backend"]] = runtime.size(config["backend"])
        dispatchers = [runtime.dispatcher(backend) for backend, size in wanted.items() if size]
        runtime.open()
        for started in [dispatcher.start() for dispatcher in dispatchers]:
            await asyncio.wrap_future(started)

    async def aclose(self, timeout: float | None = None, *, cancel: bool = False) -> None:
        """Refuse new calls, finish those that are queued, and stop the workers.

        What is left after ``timeout`` seconds, or at once with ``cancel``, is cancelled: its futures are cancelled,
        and those who await a call get `PoolClosed`. Cancelling `aclose` does the same. A running thread job is
        always waited for.
        """
        timeout = _checks.optional_amount("timeout", timeout)
        _locks.release_abandoned()
        runtime = self._runtime
        if runtime.nested() and runtime.supervisor.thread is not None:
            raise RuntimeError("A job cannot close its own pool: it would wait for itself.")
        await _see_closed(self._begin_closing(), timeout, cancel)

    def _begin_closing(self) -> Runtime:
        with _lock:
            if self._shared_as is not None and _shared.get(self._shared_as) is self:
                del _shared[self._shared_as]
            self._runtime.close()
            return self._runtime

    async def __aenter__(self) -> Self:
        with _lock:
            self._users += 1
        try:
            await self.start()
        except BaseException:
            await self._leave(cancel=True)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._leave(cancel=error is not None and not isinstance(error, Exception))

    async def _leave(self, cancel: bool) -> None:
        _locks.release_abandoned()
        with _lock:
            self._users -= 1
            if self._users or self._runtime.nested():
                return
            # Choose the runtime under the lock. Otherwise: 1. we are the last to leave; 2. another thread enters and
            # reopens the pool; 3. we close it under that thread.
            runtime = self._begin_closing()
        await _see_closed(runtime, None, cancel)

    @classmethod
    def shared(cls, name: str, container: str = "", **options: Any) -> Self:
        """Return this process's one pool for ``(container, name)``, made with ``options`` if there is none.

        It closes when its last ``async with`` ends, and the name is then free again.

        Raises:
            ValueError: an option differs from the one that the pool was made with.
        """
        for keyword, value in ("name", name), ("container", container):
            if not isinstance(value, str):
                raise TypeError(f"{keyword} must be a str, not {value!r}")
        with _lock:
            pool: Self | None = _shared.get((container, name))
            if pool is None:
                pool = _shared[container, name] = cls(name=name, **options)
                pool._shared_as = container, name
                return pool
        pool._refuse_conflicts(options)
        return pool

    def _refuse_conflicts(self, options: dict[str, Any]) -> None:
        """Compare options by what they come to, so that ``cpus=[0]`` agrees with ``cpus=range(1)``."""
        unchanged: dict[str, Any] = {**self._config, "numa_node": None}
        if "numa_node" in options:
            del unchanged["cpus"]
        asked = Lifecycle(**unchanged | options)
        for keyword in options:
            setting = "cpus" if keyword == "numa_node" else keyword
            if (existing := self._setting(setting)) != asked._setting(setting):
                raise ValueError(
                    f"The shared pool {self.name!r} exists with {setting}={existing!r}, which conflicts with "
                    f"{keyword}={options[keyword]!r}. Leave the option out, or use another name or container."
                )

    def _setting(self, keyword: str) -> object:
        sizes = {"threads": self._sizes["thread"][0], "processes": self._sizes["process"][0]}
        return sizes[keyword] if keyword in sizes else self._config.get(keyword)

    # Workers

    def num_workers(self, backend: BackendName | None = None) -> int:
        """Return the size of a backend; by default, the pool's own."""
        return self._runtime.size(backend)

    def set_steal_partitions(self, pairs: Iterable[tuple[int, int]], backend: BackendName | None = None) -> None:
        """Give each worker the ``(start, limit)`` range of workers from which it steals first.

        A partition is no wall. They stay as loops come and go, and when the pool is reopened.

        Raises:
            ValueError: a range is empty or outside the pool, or there is not one for each worker. Nothing changes.
        """
        dispatcher = self._runtime.dispatcher(backend)
        if not isinstance(pairs, Iterable):
            raise TypeError(f"pairs must be a list of (start, limit) partitions, not {pairs!r}")
        checked = [
            _checks.worker_range(f"partition pairs[{at}]", pair, dispatcher.size) for at, pair in enumerate(pairs)
        ]
        if len(checked) != dispatcher.size:
            raise ValueError(
                f"pairs must have one partition for each of the {dispatcher.size} workers, not {len(checked)}"
            )
        self._partitions[backend or self._config["backend"]] = checked
        dispatcher.rearrange(lambda scheduler: scheduler.set_partitions(checked))

    def bind_loop(self, start: int, limit: int, strict: bool = False, backend: BackendName | None = None) -> None:
        """Make workers ``start`` to ``limit - 1`` the running loop's home. With ``strict``, its work stays there.

        It lasts until the loop is bound again, or until the loop or the pool closes.

        Raises:
            ValueError: the range is empty or outside the pool. Nothing changes.
            RuntimeError: no loop is running.
        """
        runtime = self._runtime
        dispatcher = runtime.dispatcher(backend)
        start, limit = _checks.worker_range("bind_loop's range", (start, limit), dispatcher.size)
        if (loop := running_loop()) is None:
            raise RuntimeError("bind_loop needs a running event loop. Call it from a coroutine on the loop to bind.")
        if not runtime.nested():
            runtime.open()
            mailbox = dispatcher.mailbox(loop)
            dispatcher.rearrange(lambda scheduler: scheduler.bind(mailbox, start, limit, bool(strict)))

    # Observing

    def stats(self) -> Stats:
        """Return a snapshot of the pool's counters. Any thread may call it."""
        return snapshot(self._runtime)

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Record the jobs that end inside a ``with`` block, and write them to ``path`` in Chrome's trace format."""
        with late:
            from .trace import trace

        return trace(lambda: self._runtime, path)


async def _see_closed(runtime: Runtime, timeout: float | None, cancel: bool) -> None:
    if cancel:
        runtime.close(cancel=True)
    closed = asyncio.wrap_future(runtime.closed)
    try:
        await asyncio.wait([closed], timeout=timeout)
    finally:
        if not closed.done():
            runtime.close(cancel=True)
    await closed
    runtime.join()


def _after_fork() -> None:
    for pool in list(pools.values()):
        pool._users = 0
        pool._start_afresh()


if _platform.POSIX:
    os.register_at_fork(after_in_child=_after_fork)
