"""A pool's checked settings, as its backends see them."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from .originals import Originals

Backend = Literal["thread", "process", "executor"]


class Config(NamedTuple):
    threads: int | None
    processes: int | None
    backend: Backend
    name: str
    initializer: Callable[[], object] | None
    process_initializer: Callable[[], object] | None
    preload: tuple[str, ...]
    max_pending: int
    kill_grace: float
    max_jobs_per_worker: int | None
    max_worker_memory: int | None
    low_latency: bool | None
    stack_size: int | None
    cpus: frozenset[int] | None
    nice: int | None
    max_intra_op_parallelism: int
    force_serialization: bool
    context_vars: tuple[ContextVar[Any], ...]
    executor: Executor | None
    originals: Originals  # No setting, but it has to outlast a reopening.
