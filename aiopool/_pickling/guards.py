"""Notices that a job has changed something of which it has only a copy, where that would give a wrong result.

Unpickling such a copy puts a guard on it, wherever in the call it sits. The guards are read when the job ends.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from .exceptions import Raised


class Guard:
    def changed(self) -> bool:
        raise NotImplementedError

    def reset(self) -> None:
        """Take the copy as it is now to be unchanged."""
        raise NotImplementedError

    def error(self) -> Exception:
        raise NotImplementedError

    def judge(self, outcome: Any) -> Any:
        """Return what the caller gets in place of the outcome of a job that changed the copy."""
        error = self.error()
        error.__context__ = outcome.error if type(outcome) is Raised else None
        return Raised(error)

    def after_setup(self) -> None:
        """An initializer or a handle's ``setup`` has run."""


class Comparison(Guard):
    """Compares a copy with what it was."""

    def __init__(self, read: Callable[[], object], error: Callable[[], Exception]) -> None:
        self._read, self._error = read, error
        self._seen = read()

    def changed(self) -> bool:
        return self._read() != self._seen

    def reset(self) -> None:
        self._seen = self._read()

    def error(self) -> Exception:
        return self._error()


class _Current(threading.local):
    def __init__(self) -> None:
        self.guards: list[Guard] = []


current = _Current()  # Those of the job that this thread is unpacking or running.
standing: list[Guard] = []  # Those of every job in this worker process.
on_new: Callable[[], object] = lambda: None  # noqa: E731 (tells a running chunk that `standing` has grown)


def any_changed() -> bool:
    return any(guard.changed() for guard in current.guards + standing)


def judge(outcome: Any) -> Any:
    """Return what the caller is to get for a job's result or `Raised`, and let go of its guards."""
    guards, current.guards = current.guards + standing, []
    for guard in guards:
        if guard.changed():
            outcome = guard.judge(outcome)
            guard.reset()  # The copy may outlive the job, and the next is not to blame.
    return outcome


def after_setup() -> None:
    for guard in current.guards:
        guard.after_setup()


def keep(unpack: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Unpack a callable that later jobs will use too. Each of them gets the guards of the copies in it."""
    before = len(current.guards)
    fn = unpack()
    if not (guards := current.guards[before:]):
        return fn
    del current.guards[before:]

    def guarded(*args: Any) -> Any:
        current.guards += guards
        return fn(*args)

    return guarded
