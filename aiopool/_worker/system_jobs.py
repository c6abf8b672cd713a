"""The pool's own jobs for a worker process. They stand apart, so that its owner need not import the job loop."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from . import context

if TYPE_CHECKING:
    from .serve import ProcessWorker


def boot(initializers: list[Callable[[], object]]) -> object:
    """The first job of every worker."""
    return cast("ProcessWorker", context.worker()).boot(initializers)


def forget(token: int, collect: bool) -> None:
    """The job that drops a cached."""
    cast("ProcessWorker", context.worker()).callables.pop(token, None)
    if collect:
        gc.collect()
