"""What a stream puts on a worker: a run of items through the user's function."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from types import CoroutineType
from typing import Any

from .._errors import contain
from .._transport.exceptions import Raised
from . import context
from .bodies import settle


def run_items(
    fn: Callable[..., Any], star: bool, go_on: bool, seconds: float, items: list[Any]
) -> tuple[list[Any], list[int], float]:
    """Call ``fn`` on items until they or the time run out. Returns the results, which of them failed, and the time."""
    results: list[Any] = []
    failed: list[int] = []
    began = perf_counter()
    deadline = began + seconds
    for item in items:
        try:
            value = fn(*item) if star else fn(item)
            results.append(settle(value) if type(value) is CoroutineType else value)
        except BaseException as error:
            if context.cancelled():
                raise
            failed.append(len(results))
            results.append(Raised(contain(error)))
            if not go_on:
                break
        if perf_counter() > deadline:
            break
    return results, failed, perf_counter() - began
