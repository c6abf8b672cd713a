"""The callables that many-item calls and handles put on a worker, wrapped around the user's function."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from .._pickling import guards
from . import context, forks, signals


def settle(value: Any) -> Any:
    """Return what a user's function gave, running it first if that is a coroutine."""
    return context.worker().finish(value) if type(value) is CoroutineType else value


def complete(value: Any) -> None:
    """See to it that the body of a `parallel_for`, which gave this, has run."""
    if type(value := settle(value)) in (GeneratorType, AsyncGeneratorType) and value.__name__ != "<genexpr>":
        raise TypeError(f"fn must not be a generator: nothing would run the body of {value.__qualname__}")


def discard(fn: Callable[..., Any], *args: Any) -> None:
    """Call a function whose result nobody wants, and which may not pickle."""
    complete(fn(*args))


def run_block(fn: Callable[..., Any], args: tuple[Any, ...], total: int, size: int, ids: int, block: int) -> Any:
    """Run one of a range's equal blocks."""
    start = block * size
    return fn(start, min(start + size, total), *((context.worker().index % ids,) if ids else ()), *args)


class Bound:
    """A registered function with its bound arguments, and the state that its ``setup`` made."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], setup: Callable[[], Any] | None) -> None:
        self._fn, self._args, self._setup = fn, args, setup
        self._lock = threading.RLock()

    def __reduce__(self) -> Any:
        return Bound, (self._fn, self._args, self._setup)

    def __call__(self, args: tuple[Any, ...] | None, kwargs: dict[str, Any] | None = None) -> Any:
        """Call the function. Without ``args``, only see to it that ``setup`` has run."""
        if self._setup is not None:
            with self._lock:
                if self._setup is not None:
                    with forks.ParentOnly():
                        self._args = (settle(self._setup()), *self._args)
                    self._setup = None
                    guards.after_setup()
                    signals.undo.clear()
        return None if args is None else self._fn(*self._args, *args, **kwargs or {})
