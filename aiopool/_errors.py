"""The errors that a pool raises."""

from __future__ import annotations

import threading


class PoolError(Exception):
    """The base of every error that comes from the pool and not from a job's own code."""


class WorkerDied(PoolError):
    """The process that ran a job ended first. The job is not retried.

    Attributes:
        pid: The worker's process id, if it is known.
        exitcode: Its exit status, or minus the signal that ended it. ``None`` if nobody could observe it.
    """

    def __init__(self, message: str = "", pid: int | None = None, exitcode: int | None = None) -> None:
        super().__init__(message)
        self.pid = pid
        self.exitcode = exitcode


class JobTimeout(PoolError, TimeoutError):
    """A job ran for longer than its ``timeout`` and was cancelled."""


class Overloaded(PoolError):
    """A call was refused by ``max_pending`` or waited out its ``queue_timeout``. It never ran."""


class PoolClosed(PoolError):
    """The pool is closed, or it was closed with this call unfinished."""


class SerializationError(PoolError):
    """A function, argument or result could not travel between processes. The reason is its ``__cause__``."""


class JobError(PoolError):
    """Stands in for a job's exception that cannot be rebuilt, or that would derail the caller's task."""


def describe(error: BaseException) -> str:
    """Return ``Type: text``, even for an exception whose ``__str__`` raises."""
    try:
        return f"{type(error).__qualname__}: {error}"
    except BaseException:
        return type(error).__qualname__


def contain(error: BaseException) -> BaseException:
    """Return what a job's caller gets: the error itself, unless Python would read it as control flow."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    # CancelledError is told by its module, so that a worker process need not import asyncio.
    derails = isinstance(error, StopIteration | StopAsyncIteration | GeneratorExit | SystemExit | KeyboardInterrupt)
    if not derails and all(base.__module__ != "asyncio.exceptions" for base in type(error).__mro__):
        return error
    return caused(JobError(f"The job raised {describe(error)}"), error)


def without_frames_of(scope: dict[str, object], error: BaseException) -> BaseException:
    """Drop a job loop's own frames, told by their globals, from the top of an error's traceback."""
    step = error.__traceback__
    while step is not None and step.tb_next is not None and step.tb_frame.f_globals is scope:
        step = step.tb_next
    return BaseException.with_traceback(error, step)


def add_note(error: BaseException, note: str) -> None:
    """Like the method, but it gets past a frozen class, and never replaces the error with one of its own."""
    notes = vars(error).setdefault("__notes__", [])
    if isinstance(notes, list):
        notes.append(note)


def caused(error: PoolError, cause: BaseException) -> PoolError:
    """Return ``error`` as ``raise error from cause`` would leave it."""
    error.__cause__ = cause
    return error


def pass_on_ctrl_c(error: BaseException) -> None:
    """Raise an error that was caught around users' code, if it is really the user's interrupt."""
    if type(error) is KeyboardInterrupt and threading.current_thread() is threading.main_thread():
        raise error
