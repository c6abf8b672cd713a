"""Ends a child that a job has forked, once that returns from the job. It must not go on to run its parent's work."""

from __future__ import annotations

import os
import traceback
from typing import NoReturn

from . import context

depth = 0  # How many forks lie behind this process. A loop that finds it changed after a job is in such a child.


def _count() -> None:
    global depth
    depth += 1
    if context.here.worker is not None:
        context.here.worker.attend()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count)


def end_child(error: BaseException | None) -> NoReturn:
    """Exit as a program would that had ended in this way. ``error`` has been through `contain`."""
    cause = None if error is None else error.__cause__
    if isinstance(cause, SystemExit) and (cause.code is None or isinstance(cause.code, int)):
        os._exit(cause.code or 0)
    if error is not None:
        traceback.print_exception(error)
    os._exit(error is not None)
