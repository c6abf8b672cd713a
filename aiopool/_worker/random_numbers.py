"""Gives each job, item and block random numbers of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._imports import late
from . import context

if TYPE_CHECKING:
    import numpy as np


def rng() -> np.random.Generator:
    """Return the generator of the job, item or block that calls this. No other gets its numbers.

    With the call's ``seed``, it is ``np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(position,)))``,
    where the position is the item's index or the block's start. Outside a job, it is a new, unseeded generator.
    """
    worker = context.here.worker
    found = None if worker is None else worker.rng
    if found is None or isinstance(found, tuple):
        with late:
            from numpy.random import SeedSequence, default_rng

        found = default_rng(found and SeedSequence(found[0], spawn_key=found[1:]))
        if worker is not None:
            worker.rng = found
            worker.attend()
    return found


def seeded_block(fn: Callable[..., Any], seed: int, start: int, *args: Any) -> Any:
    context.worker().rng = seed, start
    return fn(start, *args)


def seeded_item(fn: Callable[..., Any], seed: int, index: int, *args: Any) -> Any:
    context.worker().rng = seed, index
    return fn(*args)
