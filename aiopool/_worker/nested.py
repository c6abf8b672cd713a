"""Runs a job somewhere other than a worker's job loop: on a borrowed executor, or inside another job."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any

from .._env import call_settings
from .._errors import contain
from .._pickling import codec, copies, guards
from .._pickling.exceptions import Raised
from .._pickling.pack_state import PackState, Payload
from . import context
from .bodies import settle

# By owner process, then by token: the serial number of the job that brought each, and the cached.
_callables: dict[bytes, dict[int, tuple[int, Callable[..., Any]]]] = {}


class NestedWorker(context.Worker):
    """Stands for a worker on another thread, or inside its own job. It has a loop of its own."""

    def __init__(self, host: context.Worker) -> None:
        super().__init__(host.index, host.owner)
        self._host = host

    def cancelled(self) -> bool:
        return self._host.cancelled()

    def attend(self) -> None:
        super().attend()
        self._host.attend()


class ExecutorWorker(context.Worker):
    """A thread of an executor in another process. It keeps its loop, on which a handle's state may depend."""

    def finish(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return super().finish(_restlessly(coroutine))


async def _restlessly(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Ray interrupts without a signal, which a loop does not notice while it sleeps."""
    import asyncio

    timer: asyncio.TimerHandle

    def stir() -> None:
        nonlocal timer
        timer = asyncio.get_running_loop().call_later(0.05, stir)

    stir()
    try:
        return await coroutine
    finally:
        timer.cancel()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.worker = ExecutorWorker(0, context.EVERY_POOL)


_per_thread = _PerThread()


def run_as_job(worker: context.Worker, fn: Callable[..., Any], *args: Any) -> Any:
    """Call ``fn`` as one of ``worker``'s jobs. Returns its result or a `Raised`."""
    before, context.here.worker = context.here.worker, worker
    worker.rng = None
    try:
        return settle(fn(*args))
    except context.Interrupted:
        raise
    except BaseException as error:
        return Raised(contain(error))
    finally:
        context.here.worker = before
        if type(worker) is NestedWorker:
            worker.close()


def run_packed(
    index: int,
    owner: bytes,
    serial: int,
    alive: list[int],
    token: int | None,
    cached: Payload | None,
    arguments: Payload,
) -> Payload | None:
    """Return the packed outcome of a job, or ``None`` if this worker lacks the cached."""
    known = _callables.setdefault(owner, {})
    for other, (brought_by, _) in known.copy().items():
        if other not in alive and brought_by < serial:  # Jobs overtake each other, and an older one knows less.
            known.pop(other, None)
    _, fn = known.get(token or 0, (0, None))
    if token is not None and fn is None and cached is None:
        return None
    try:
        args = codec.unpack(arguments)
        steps, args = args
        if token is None:
            fn, args = args
        elif fn is None and cached is not None:
            fn = guards.keep(lambda: copies.snapshot(lambda: codec.unpack(cached)))
            if token in alive:
                _, fn = known.setdefault(token, (serial, fn))
    except Exception as problem:
        value = Raised(codec.failure("unpickle the job in its worker", problem))
    else:
        assert fn is not None
        _per_thread.worker.index = index
        scope = copy_context()
        scope.run(call_settings.apply, steps)
        value = scope.run(run_as_job, _per_thread.worker, fn, *args)
    try:
        packing = codec.pack(guards.judge(value), PackState(reply=True, remote=True))
    except Exception as problem:
        packing = codec.pack(
            Raised(codec.failure("pickle the job's result", problem)), PackState(reply=True, remote=True)
        )
    return packing.payload
