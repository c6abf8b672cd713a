"""Await CPU work on a work-stealing pool of threads and processes, with numpy arrays in shared memory."""

import importlib
from typing import TYPE_CHECKING

from ._errors import JobError, JobTimeout, Overloaded, PoolClosed, PoolError, SerializationError, WorkerDied
from ._imports import late as _late
from ._worker.context import cancelled, current_worker_id
from ._worker.random_numbers import rng

if TYPE_CHECKING:
    from ._api.arrayspec import ArraySpec
    from ._api.default import (
        default_pool,
        map,
        map_blocks,
        num_shards,
        num_workers,
        offload,
        parallel_for,
        parallel_for_with_worker_id,
        parallel_reduce,
        register,
        run,
        schedule,
        stats,
        submit,
    )
    from ._api.handles import Handle
    from ._api.pool import Pool
    from ._api.shared import empty, is_shared, share, zeros
    from ._api.stats import Counts, Stats
    from ._options import CallOptions, ManyOptions, PoolOptions
    from ._parallel.mapping import Map

__all__ = [
    "ArraySpec",
    "CallOptions",
    "Counts",
    "Handle",
    "JobError",
    "JobTimeout",
    "ManyOptions",
    "Map",
    "Overloaded",
    "Pool",
    "PoolClosed",
    "PoolError",
    "PoolOptions",
    "SerializationError",
    "Stats",
    "WorkerDied",
    "cancelled",
    "current_worker_id",
    "default_pool",
    "empty",
    "is_shared",
    "map",
    "map_blocks",
    "num_shards",
    "num_workers",
    "offload",
    "parallel_for",
    "parallel_for_with_worker_id",
    "parallel_reduce",
    "register",
    "rng",
    "run",
    "schedule",
    "share",
    "stats",
    "submit",
    "zeros",
]

if not TYPE_CHECKING:
    # Every worker process imports this package, and most need neither asyncio nor numpy. So names load on first
    # use, from the first of these modules that has them. Those that need numpy come last.
    _HOMES = ("default", "pool", "stats", "lifecycle", "shared", "arrayspec")

    def _load(module):
        with _late:
            return importlib.import_module(f"{__name__}.{module}")

    def __getattr__(name):
        if name in ("bench", "fastapi", "prometheus", "ray"):
            return _load(name)
        for home in _HOMES if name in __all__ else ():
            if name in (names := vars(_load(f"_api.{home}"))):
                return globals().setdefault(name, names[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
