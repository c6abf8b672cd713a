"""Ends a child that a job has forked, once that returns from the job. It must not go on to run its parent's work."""

from __future__ import annotations

import os
import traceback
from typing import NoReturn

from .._errors import JobError

depth = 0  # How many forks lie behind this process. A loop that finds it changed after a job is in such a child.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(depth=depth + 1))


def end_child(error: BaseException | None) -> NoReturn:
    """Exit as a program would that had ended in this way."""
    cause = error.__cause__ if isinstance(error, JobError) else error
    if isinstance(cause, SystemExit) and (cause.code is None or isinstance(cause.code, int)):
        os._exit(cause.code or 0)
    try:
        if error is not None:
            traceback.print_exception(error)
    finally:  # The child may have closed its standard error.
        os._exit(error is not None)


class ParentOnly:
    """A ``with`` block around a user's function. A child that is forked inside it exits at its end."""

    def __enter__(self) -> None:
        self._depth = depth

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if depth != self._depth:
            end_child(error)
