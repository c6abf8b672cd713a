"""The pool's own jobs for a worker process. They stand apart, so that its owner need not import the job loop."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from . import context


def boot(initializers: list[Callable[[], object]]) -> object:
    """The first job of every worker."""
    worker: Any = context.worker()
    return worker.boot(initializers)


def forget(token: int, collect: bool) -> None:
    """The job that drops a cached callable."""
    context.worker().callables.pop(token, None)
    if collect:
        gc.collect()
