"""Runs a pool's calls on a Ray cluster: ``Pool(executor=RayExecutor(), backend="executor")``."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from . import WorkerDied

try:
    import ray
    from ray import exceptions
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "aiopool.ray needs Ray. Install aiopool's `ray` extra, or run `pip install ray`.", name=error.name
    ) from error

__all__ = ["RayExecutor"]

P = ParamSpec("P")
R = TypeVar("R")

_KILL_AFTER = 1.0  # Seconds that an interrupted task has for its `finally` blocks. A new Ray worker takes as long.
_DEATHS = (
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.OutOfMemoryError,
    exceptions.ObjectLostError,  # The node went down with a result that had not been fetched yet.
)

_lock = threading.RLock()
_sharing: set[RayExecutor] = set()  # Under the lock. The open executors on a connection that one of them made.


def _call(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    return fn(*args, **kwargs)


def _announce_and_call(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[R | None]:
    yield None
    yield fn(*args, **kwargs)


class _Task(concurrent.futures.Future[Any]):
    """Ray does not say whether a task has started, so one that does not announce it counts as running at once."""

    def __init__(self, reference: Any) -> None:
        super().__init__()
        self._reference = reference
        self._first_cancel = threading.Lock()
        self._started = not isinstance(reference, ray.ObjectRefGenerator)
        if self._started:
            reference.future().add_done_callback(lambda outcome: self._end(outcome.result))
        else:
            threading.Thread(target=self._end, args=(self._follow,), name="aiopool-ray-task", daemon=True).start()

    def _follow(self) -> Any:
        stream = self._reference
        references = []
        for reference in stream:
            self._started = True
            references.append(reference)
        try:
            ray.get(stream.completed())  # Cancelling cuts the stream off at once, while the task may still be running.
        except exceptions.RayError:
            for reference in references:
                with contextlib.suppress(exceptions.RayError):  # Ray logs each copy of the error that nobody fetches.
                    ray.get(reference)
            raise
        if len(references) < 2:
            raise exceptions.TaskCancelledError
        return ray.get(references[1])

    def running(self) -> bool:
        return self._started and not self.done()

    def cancel(self) -> bool:
        """Drop the task, or interrupt it and later kill it. The future is cancelled only once the task has stopped."""
        if not self.done() and self._first_cancel.acquire(blocking=False):
            self._stop(force=False)
            kill = threading.Timer(_KILL_AFTER, self._stop, kwargs={"force": True})
            kill.daemon = True
            try:
                kill.start()
            except RuntimeError:  # The interpreter is exiting.
                self._stop(force=True)
            self.add_done_callback(lambda _: kill.cancel())
        return self.cancelled()

    def _stop(self, force: bool) -> None:
        if (reference := self._reference) is not None and ray.is_initialized():
            ray.cancel(reference, force=force)

    def _end(self, fetch: Callable[[], Any]) -> None:
        try:
            result, error = fetch(), None
        except BaseException as problem:
            result, error = None, problem
        self._reference = None  # Frees the result in Ray's object store.
        if error is None:
            self.set_result(result)
        elif isinstance(error, exceptions.TaskCancelledError):
            super().cancel()
            self.set_running_or_notify_cancel()
        elif isinstance(error, _DEATHS) and not isinstance(error, exceptions.RayTaskError):
            died = WorkerDied(f"Ray lost the worker or node of this job ({type(error).__name__}). It was not retried.")
            died.__cause__ = error
            self.set_exception(died)
        else:
            self.set_exception(error)


class RayExecutor(concurrent.futures.Executor):
    """An executor whose calls are Ray tasks of one CPU each. None is ever retried.

    Making one blocks until Ray is up. A call whose worker or node is lost raises `WorkerDied`. ``cancel()`` on a
    future reaches a running task too: it gets a ``KeyboardInterrupt``, and is killed a second later.

    Args:
        address: The cluster to join, unless Ray is initialised already. ``None`` leaves it to ``ray.init``, which
            starts a local Ray if it knows of no cluster.
    """

    def __init__(self, address: str | None = None) -> None:
        if address is not None and not isinstance(address, str):
            raise TypeError(f"address must be a string such as 'host:6379', or None, not {address!r}")
        self._tasks: set[_Task] = set()  # Added to under self._lock. Copy it to iterate.
        self._closed = False  # Under self._lock.
        self._lock = threading.RLock()
        with _lock:
            if not ray.is_initialized():
                ray.init(address)
                _sharing.clear()
                _sharing.add(self)
            elif _sharing:
                _sharing.add(self)
        remote: Any = ray.remote(num_cpus=1, max_retries=0)
        self._plain, self._announced = remote(_call), remote(_announce_and_call)

    @property
    def max_workers(self) -> int:
        """The cluster's CPUs at this moment. A pool reads it when it opens."""
        return max(1, int(ray.cluster_resources().get("CPU", 0)))

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[R]:
        """Start ``fn(*args, **kwargs)`` as a Ray task. Its future counts as running even while it waits in Ray."""
        return self._submit(self._plain, fn, args, kwargs)

    def submit_observed(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[R]:
        """Like `submit`, but the future's ``running()`` is false until the task has started.

        That costs a message and a thread. A pool uses it for calls with a ``timeout``.
        """
        return self._submit(self._announced, fn, args, kwargs)

    def _submit(self, remote: Any, *call: object) -> _Task:
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not ray.is_initialized():  # Ray would quietly start a new local cluster.
                raise RuntimeError("Ray has been shut down. Make a new RayExecutor.")
            task = _Task(remote.remote(*call))
            self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new calls. Once the last executor's tasks have ended, leave Ray if an executor initialised it."""
        with self._lock:
            self._closed = True
        for task in self._tasks.copy() if cancel_futures else ():
            task.cancel()
        if wait:
            self._leave()
        else:
            threading.Thread(target=self._leave, name="aiopool-ray-shutdown").start()

    def _leave(self) -> None:
        concurrent.futures.wait(self._tasks.copy())
        with _lock:
            if _sharing == {self}:
                ray.shutdown()
            _sharing.discard(self)
