"""The default pool, the module-level calls on it, and `run`."""

from __future__ import annotations

import asyncio
import importlib.util
from collections.abc import Coroutine
from typing import Any, TypeVar

from . import lifecycle
from .pool import Pool
from .runtime import Runtime

R = TypeVar("R")


class _DefaultPool(Pool):
    def _fix_sizes(self) -> None:
        """The environment is read on first use, not on import."""

    def _begin_closing(self) -> Runtime:
        """Once it has closed, the next call starts it again, as it has no owner who could."""
        runtime = super()._begin_closing()

        def forget(closed: object) -> None:
            with lifecycle._lock:
                if self._current is runtime:
                    self._start_afresh()

        runtime.closed.add_done_callback(forget)
        return runtime

    def __reduce__(self) -> Any:
        return default_pool, ()


_pool = _DefaultPool()
schedule = _pool.schedule
submit = _pool.submit
parallel_for = _pool.parallel_for
parallel_for_with_worker_id = _pool.parallel_for_with_worker_id
parallel_reduce = _pool.parallel_reduce
map_blocks = _pool.map_blocks
map = _pool.map
register = _pool.register
offload = _pool.offload
num_workers = _pool.num_workers
num_shards = _pool.num_shards
stats = _pool.stats


def default_pool() -> Pool:
    """Return the pool behind the module-level functions."""
    return _pool


def run(main: Coroutine[Any, Any, R], *, debug: bool | None = None) -> R:
    """Like ``asyncio.run``, on uvloop where that is installed."""
    if importlib.util.find_spec("uvloop") is None:
        return asyncio.run(main, debug=debug)
    import uvloop

    return uvloop.run(main, debug=debug)
