"""What runs on a worker of a borrowed executor that copies its jobs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any, NamedTuple

from .._pickling import codec
from .._pickling.pack_state import PackState, Payload
from . import context
from .execute import execute
from .protocol import Extras, Request

# By sending process: its cached callables, and the serial number of the job that brought each. Both by token.
_kept: dict[bytes, tuple[dict[int, Callable[..., Any]], dict[int, int]]] = {}


class Header(NamedTuple):
    worker: int  # The id under which the job runs.
    sender: bytes
    serial: int
    alive: list[int]  # The tokens that the sender still uses.


class ExecutorWorker(context.Worker):
    """One for each thread of the executor. It keeps its loop, on which a handle's state may depend."""

    def finish(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return super().finish(_waking_often(coroutine))


async def _waking_often(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Ray interrupts without a signal, which a loop does not notice while it sleeps."""
    import asyncio

    timer: asyncio.TimerHandle

    def wake() -> None:
        nonlocal timer
        timer = asyncio.get_running_loop().call_later(0.05, wake)

    wake()
    try:
        return await coroutine
    finally:
        timer.cancel()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.worker = ExecutorWorker(0, context.EVERY_POOL)


_per_thread = _PerThread()


def run_request(header: Header, request: Request) -> Payload | None:
    """Return the packed outcome of a job, or ``None`` if this worker lacks its cached callable."""
    worker, (token, _, extras) = _per_thread.worker, request
    worker.index = header.worker
    worker.callables, brought_by = _kept.setdefault(header.sender, ({}, {}))
    for other, serial in brought_by.copy().items():
        if other not in header.alive and serial < header.serial:  # Jobs overtake each other; an older one knows less.
            worker.callables.pop(other, None)
            brought_by.pop(other, None)
    if isinstance(token, int) and token not in worker.callables:
        if extras is None or Extras._make(extras).cached is None:
            return None
        brought_by.setdefault(token, header.serial)
    before, context.here.worker = context.here.worker, worker
    try:
        return execute(worker, copy_context(), request, _pack)[1]
    finally:
        context.here.worker = before


def _pack(value: object) -> Payload:
    return codec.pack(value, PackState(reply=True, remote=True)).payload
