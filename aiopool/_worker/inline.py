"""Runs a call that a job makes on its own pool. Waiting for another worker could deadlock, so it runs here."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from . import context, nested


def run_inline(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Return the function's result or a `Raised`. Like any job, it finds no loop running and may start one."""
    loop = asyncio._get_running_loop()
    task = loop and asyncio.current_task()
    if loop and task:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        return copy_context().run(nested.run_as_job, nested.NestedWorker(context.worker()), fn, *args)
    finally:
        asyncio._set_running_loop(loop)
        if loop and task:
            asyncio._enter_task(loop, task)
