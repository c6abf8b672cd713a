"""Waiting that a cancellation does not cut short."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from .._errors import PoolClosed
from .jobs import LoopJob

R = TypeVar("R")


async def wait_out(future: asyncio.Future[Any]) -> None:
    """Wait until a future is done. A cancellation that comes meanwhile is raised only then."""
    cancellation = None
    # A cancelled anyio scope cancels its task again on every turn of the loop, unless it is shielded in anyio's way.
    anyio = sys.modules.get("anyio")
    with contextlib.nullcontext() if anyio is None else anyio.CancelScope(shield=True):
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation is not None:
        raise cancellation


async def off_loop(fn: Callable[..., R], *args: Any) -> R:
    """Run a copy on a thread. If cancelled, wait for it all the same, as it writes to the caller's arrays."""
    copying = asyncio.get_running_loop().run_in_executor(None, fn, *args)
    await wait_out(copying)
    return copying.result()


async def see_out(job: asyncio.Future[Any], cancellation: asyncio.CancelledError) -> NoReturn:
    """End the ``await`` of a job that raised `CancelledError`, once the job can write to nothing."""
    if isinstance(job, LoopJob) and job.cancelled():
        if job.lingering is not None:
            await wait_out(job.lingering)
        task = asyncio.current_task()
        if isinstance(job.stop, PoolClosed) and task is not None and not task.cancelling():
            raise job.stop from None  # Nobody cancelled the caller, so it must not look as if somebody had.
    del job  # The traceback holds this frame, and the caller's task holds that.
    raise cancellation
