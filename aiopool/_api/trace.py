"""Writes a timeline of jobs in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from .._core.counters import Span
from .runtime import Runtime


@contextlib.contextmanager
def trace(runtime: Callable[[], Runtime], path: str | os.PathLike[str]) -> Iterator[None]:
    with open(path, "w", encoding="utf-8") as file:  # A bad path fails before the work and not after it.
        timeline: list[Span] = []
        began = perf_counter()
        runtime().record(timeline, on=True)
        try:
            yield
        finally:
            runtime().record(timeline, on=False)  # The pool may have been reopened meanwhile.
            json.dump({"traceEvents": list(_events(runtime(), timeline, began)), "displayTimeUnit": "ms"}, file)


def _events(runtime: Runtime, timeline: list[Span], began: float) -> Iterator[dict[str, Any]]:
    pid = os.getpid()
    yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": runtime.config["name"]}}
    spans = timeline.copy()
    workers = [slot.name for dispatcher in runtime.dispatchers.values() for slot in dispatcher.slots]
    rows: dict[str, dict[str, int]] = {}
    for worker in dict.fromkeys([*workers, *(span.worker for span in spans)]):
        rows[worker] = {"pid": pid, "tid": len(rows) + 1}
        yield {"ph": "M", "name": "thread_name", **rows[worker], "args": {"name": worker}}
    for worker, name, start, end, stolen in spans:
        start = max(start, began)
        at = {**rows[worker], "ts": (start - began) * 1e6}
        if name:  # A range that is stolen inside a job has none.
            length = max(end - start, 0) * 1e6
            yield {"ph": "X", "name": name, "cat": "job", **at, "dur": length, "args": {"stolen": stolen}}
        if stolen:
            yield {"ph": "i", "name": "steal", "cat": "steal", "s": "t", **at}
