"""The keywords that calls take."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

from .. import _checks
from .._backends.config import Backend

ProgressOption = bool | Callable[[int, Any], object] | None


class CallOptions(TypedDict, total=False):
    """The keywords of every call. The function's own keywords go through ``functools.partial``.

    Attributes:
        backend: ``"thread"``, ``"process"`` or ``"executor"``. By default, the pool's.
        timeout: Seconds of running, for each item of ``map`` or else for the call. Then the work is cancelled and
            `JobTimeout` is raised.
        queue_timeout: Seconds that the call may wait to start. Then it raises `Overloaded` and never runs.
        priority: Higher goes first, among one loop's jobs. 0 by default.
        hint: ``(start, limit)``: prefer those workers.
        affinity: Calls with equal values prefer the same worker.
        kill_grace: Overrides the pool's. ``math.inf`` lets a cancelled job finish.
    """

    backend: Backend | None
    timeout: float | None
    queue_timeout: float | None
    priority: int
    hint: tuple[int, int] | None
    affinity: str | bytes | int | tuple[Any, ...] | None
    kill_grace: float | None


class ManyOptions(CallOptions, total=False):
    """The keywords of the many-item calls, beside those of `CallOptions`.

    Attributes:
        max_parallelism: The most workers that the call uses at once.
        progress: ``True`` for a tqdm bar, or a ``callback(done, total)`` that runs on the caller's loop up to twenty
            times a second and last with ``done == total``. ``total`` is ``None`` while it is unknown.
        seed: Makes `rng` depend on this number and on the item's or block's position alone, and so the blocks too.
    """

    max_parallelism: int | None
    progress: ProgressOption
    seed: int | None


class Checked(NamedTuple):
    backend: Backend | None
    timeout: float | None
    queue_timeout: float | None
    priority: int
    hint: tuple[int, int] | None
    affinity: int | None
    kill_grace: float | None


def check(options: Mapping[str, Any]) -> Checked:
    """Check what can be checked without a pool."""
    for keyword in options.keys() - CallOptions.__annotations__.keys():
        if keyword in ManyOptions.__annotations__:
            raise TypeError(f"{keyword!r} is an option of many-item calls only. If it is for fn, use functools.partial")
        raise TypeError(f"unknown option {keyword!r}. To pass keywords to fn, use functools.partial(fn, {keyword}=...)")
    backend, priority, hint, affinity = map(options.get, ("backend", "priority", "hint", "affinity"))
    if backend is not None:
        _checks.backend(backend)
    return Checked(
        backend,
        _checks.optional_amount("timeout", options.get("timeout")),
        _checks.optional_amount("queue_timeout", options.get("queue_timeout")),
        _checks.optional_integer("priority", priority) or 0,
        None if hint is None else _checks.worker_range("hint", hint),
        None if affinity is None else _affinity(affinity),
        _checks.optional_amount("kill_grace", options.get("kill_grace")),
    )


def _affinity(value: object) -> int:
    try:
        if isinstance(value, str | bytes | tuple | numbers.Integral):
            return hash(value)
    except TypeError:
        pass
    raise TypeError(f"affinity must be a str, bytes, int or hashable tuple, not {value!r}")


def split(options: Mapping[str, Any]) -> tuple[dict[str, Any], int | None, ProgressOption, int | None]:
    """Return a many-item call's ordinary options, its ``max_parallelism``, ``progress`` and ``seed``."""
    rest = dict(options)
    limit = _checks.optional_integer("max_parallelism", rest.pop("max_parallelism", None), 1)
    progress = rest.pop("progress", None)
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be True or a callback(done, total), not {progress!r}")
    seed = _checks.optional_integer("seed", rest.pop("seed", None), 0)
    return rest, limit, progress, seed
