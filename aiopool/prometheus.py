"""Exports the statistics of pools through ``prometheus_client``."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from . import Counts, Pool, Stats, default_pool

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "aiopool.prometheus needs prometheus_client. Install it (`pip install prometheus-client`), or aiopool with "
        "its `prometheus` extra.",
        name=missing.name,
    ) from missing

__all__ = ["PoolCollector"]

_OTHER = "(other)"
_Row = tuple[list[str], dict[str, Any]]  # Values of labels, and figures by field.

# For each field of a row: the end of its metric's name, the kind, and the help text.
_METRICS: dict[str, tuple[str, type[CounterMetricFamily | GaugeMetricFamily], str]] = {
    "queued": ("queued", GaugeMetricFamily, "Calls that are waiting to start."),
    "running": ("running", GaugeMetricFamily, "Workers that have a job."),
    "completed": ("completed", CounterMetricFamily, "Calls that returned."),
    "failed": ("failed", CounterMetricFamily, "Calls that raised, timed out or lost their worker."),
    "cancelled": ("cancelled", CounterMetricFamily, "Calls that were cancelled."),
    "rejected": ("rejected", CounterMetricFamily, "Calls that were refused by max_pending or queue_timeout."),
    "wait_time": ("wait_seconds", CounterMetricFamily, "Time that calls waited to start."),
    "run_time": ("run_seconds", CounterMetricFamily, "Time that workers spent on jobs."),
    "steals": ("steals", CounterMetricFamily, "Jobs that ran on a worker that they were not meant for."),
    "restarts": ("restarts", CounterMetricFamily, "Worker processes that were replaced."),
    "workers": ("workers", GaugeMetricFamily, "The size of the backend."),
    "shared_bytes": ("shared_bytes", GaugeMetricFamily, "Shared memory in use by this process."),
}
_BY_FUNCTION = ("queued", "running", "completed", "failed", "cancelled", "rejected", "wait_time", "run_time")
_BY_BACKEND = (*_BY_FUNCTION, "steals", "restarts", "workers")


class PoolCollector(Collector):
    """Reads `Pool.stats` at each scrape, so it costs the jobs nothing. Use ``REGISTRY.register(PoolCollector(pool))``.

    Args:
        *pools: Each needs a name of its own. By default, the pool behind the module-level functions.
        max_functions: How many functions of each pool get a label. Later ones count as ``"(other)"``.
        pid_label: Add the id of this process as a label, to tell apart the workers of a server.
    """

    def __init__(self, *pools: Pool, max_functions: int = 50, pid_label: bool = False) -> None:
        for pool in pools:
            if not isinstance(pool, Pool):
                raise TypeError(f"pools must be aiopool.Pool objects, not {pool!r}")
        if not isinstance(max_functions, int):
            raise TypeError(f"max_functions must be an integer, not {max_functions!r}")
        if max_functions < 0:
            raise ValueError(f"max_functions must be at least 0, not {max_functions}")
        self._pools = {pool.name: pool for pool in pools or [default_pool()]}
        if len(self._pools) < len(pools):
            raise ValueError(f"pools need different names to label them, not {[pool.name for pool in pools]}")
        self._max_functions, self._pid_label = max_functions, pid_label
        # Under self._lock. A function never moves in or out, as that would make the counters of "(other)" jump.
        self._labelled: defaultdict[str, set[str]] = defaultdict(set)
        self._lock = threading.Lock()

    def describe(self) -> Iterable[Metric]:
        """Name the metrics without touching a pool."""
        return list(self._families([], [], []))

    def collect(self) -> Iterable[Metric]:
        """Return the metrics as they are now."""
        backends: list[_Row] = []
        functions: list[_Row] = []
        for name, pool in self._pools.items():
            stats = pool.stats()
            backends += (([name, backend], counts) for backend, counts in _by_backend(pool, stats))
            functions += (([name, function], counts) for function, counts in self._by_function(name, stats).items())
        return list(self._families(backends, functions, [([], stats)]))

    def _by_function(self, pool: str, stats: Stats) -> dict[str, Counts]:
        rows: defaultdict[str, Counts] = defaultdict(Counts)
        with self._lock:
            labelled = self._labelled[pool]
            for name, counts in stats.by_function.items():
                if len(labelled) < self._max_functions:
                    labelled.add(name)
                for field in _BY_FUNCTION:
                    rows[name if name in labelled else _OTHER][field] += counts[field]
        return rows

    def _families(self, backends: list[_Row], functions: list[_Row], process: list[_Row]) -> Iterator[Metric]:
        yield from self._table("aiopool", _BY_BACKEND, ["pool", "backend"], backends)
        yield from self._table("aiopool_function", _BY_FUNCTION, ["pool", "function"], functions)
        yield from self._table("aiopool", ["shared_bytes"], [], process)

    def _table(self, prefix: str, fields: Iterable[str], labels: list[str], rows: list[_Row]) -> Iterator[Metric]:
        common = {"pid": str(os.getpid())} if self._pid_label else {}  # Read now, as a server may have forked since.
        for field in fields:
            name, kind, text = _METRICS[field]
            family = kind(f"{prefix}_{name}", text, labels=[*labels, *common])
            for values, figures in rows:
                family.add_metric([*map(_encodable, values), *common.values()], figures[field])
            yield family


def _encodable(text: str) -> str:
    """Escape lone surrogates, as from a file's name, since one of them would fail the whole scrape."""
    return text.encode(errors="backslashreplace").decode()


def _by_backend(pool: Pool, stats: Stats) -> Iterator[tuple[str, dict[str, Any]]]:
    # A backend that has not been used yet shows zeros, so that a rate sees its first calls.
    backends: dict[Any, Counts] = {"thread": Counts(), "process": Counts(), **stats.by_backend}
    for backend, counts in backends.items():
        if workers := pool.num_workers(backend):
            yield backend, {**counts, "workers": workers}
