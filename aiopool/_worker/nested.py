"""Runs a job on a thread that is not its worker's job loop: inside another job, or on a borrowed thread pool."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from .._errors import contain
from .._loops import running_loop, set_running_loop
from .._pickling.exceptions import Raised
from . import context, forks
from .bodies import settle


class NestedWorker(context.Worker):
    """Stands for another worker, but has an event loop of its own."""

    def __init__(self, outer: context.Worker) -> None:
        super().__init__(outer.index, outer.owner)
        self._outer = outer

    def cancelled(self) -> bool:
        return self._outer.cancelled()

    def attend(self) -> None:
        super().attend()
        self._outer.attend()


def run_as_job(outer: context.Worker, fn: Callable[..., Any], *args: Any) -> Any:
    """Call ``fn`` as part of the job that ``outer`` has. Returns its result or a `Raised`."""
    worker = NestedWorker(outer)
    before, context.here.worker = context.here.worker, worker
    try:
        with forks.ParentOnly():
            return settle(fn(*args))
    except context.Interrupted:
        raise
    except BaseException as error:
        return Raised(contain(error))
    finally:
        context.here.worker = before
        worker.close()


def run_inline(fn: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, BaseException | None]:
    """Run a call that a job makes on its own pool, as waiting for another worker could deadlock.

    Returns its result and its error. Like any job, it finds no loop running and may start one.
    """
    loop = running_loop()
    task = loop and asyncio.current_task()
    if loop and task:
        asyncio._leave_task(loop, task)
    set_running_loop(None)
    try:
        outcome = copy_context().run(run_as_job, context.worker(), fn, *args)
        return (None, outcome.error) if type(outcome) is Raised else (outcome, None)
    finally:
        set_running_loop(loop)
        if loop and task:
            asyncio._enter_task(loop, task)
