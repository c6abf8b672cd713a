"""Unpacks, runs and packs a call: in a worker process, on a borrowed executor, and under ``force_serialization``."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from time import perf_counter
from types import CoroutineType
from typing import Any

from .._env import call_settings
from .._errors import contain, without_frames_of
from .._pickling import codec, copies, functions, generators, guards
from .._pickling.exceptions import Raised, unwrap
from .._pickling.pack_state import PackState, Payload
from . import context, forks
from .protocol import Extras, Request


def execute(
    worker: context.Worker, scope: Context, request: Request, pack: Callable[[Any], Payload]
) -> tuple[bool, Payload, float]:
    """Return whether the job succeeded, its result or a `Raised`, and when it ended. The payload of None is empty."""
    succeeded, worker.rng, depth = True, None, forks.depth
    try:
        try:
            worker.interruptible = True
            value = None if worker.cancelled() else scope.run(_call, worker, *request)
        finally:
            worker.interruptible = False
    except BaseException as error:
        succeeded, value = False, Raised(contain(without_frames_of(globals(), error)))
    if forks.depth != depth:
        forks.end_child(None if succeeded else value.error)  # type: ignore[union-attr]
    end = perf_counter()
    if guards.current.guards or guards.standing:
        succeeded = not generators.failed(value := guards.judge(value))
    if value is None:
        return True, b"", end
    try:
        payload = pack(value)
        if guards.standing:  # Packing reads the arrays in the result.
            unwrap(guards.judge(None))
        return succeeded, payload, end
    except BaseException as problem:
        failure = codec.failure(f"pickle the job's result, a {type(value).__qualname__}", problem)
        return False, codec.pack(Raised(failure), PackState(reply=True, remote=True)).payload, end
    finally:
        value = failure = None  # type: ignore[assignment]  # An error's traceback holds this frame: no cycle.


def _call(worker: context.Worker, target: Any, arguments: Any, extras: tuple[Any, ...] | None) -> Any:
    try:
        if worker.own_settings:
            call_settings.apply(worker.own_settings)
        fn = None if extras is None else _prepare(worker, target, Extras._make(extras))
        args = arguments if type(arguments) is list else codec.unpack(arguments)
        if target is None:
            fn, args = args
        elif fn is None:
            fn = functions.at_address(target) if type(target) is str else worker.callables[target]
    except context.Interrupted:
        raise
    except BaseException as problem:
        raise codec.failure("unpickle the job in its worker", problem) from problem
    value = fn(*args)
    try:
        return worker.finish(value) if type(value) is CoroutineType else value
    finally:
        value = None  # A chunk's reply may hold an error, whose traceback leads to this frame: no cycle.


def _prepare(worker: context.Worker, token: int, extras: Extras) -> Any:
    """Apply the call's settings. Returns its cached callable, if that has come along and is new here."""
    worker.spares = extras.spares
    if extras.settings is not None:
        call_settings.apply(codec.unpack(extras.settings))
    if extras.cached is None or token in worker.callables:
        return None
    if not extras.keep:
        return codec.unpack(extras.cached)
    return worker.callables.setdefault(token, guards.keep(lambda: copies.snapshot(lambda: codec.unpack(extras.cached))))
