"""Signals in the fork server and its workers: which are left to the pool's owner, and undoing what a job does."""

from __future__ import annotations

import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

# A service manager or a terminal sends these to all of a program's processes. The owner decides what follows.
LEFT_TO_OWNER = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]
undo: dict[object, Callable[[], object]] = {}  # Of the current job's changes. Clearing it keeps them.
recording = True  # False during an import, as a module keeps its handlers.


def _ignore(signum: int, frame: object) -> None:
    """Unlike ``SIG_IGN``, a handler is not inherited by the programs that a job runs."""


def leave_to_owner() -> None:
    """Call it in the fork server, which is started with these signals blocked."""
    for signum in LEFT_TO_OWNER:
        if signal.getsignal(signum) is not signal.SIG_IGN:
            signal.signal(signum, _ignore)
            signal.siginterrupt(signum, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def default_in_children() -> None:
    """Give the children that jobs fork the usual handlers, so that ``terminate`` ends them."""
    forking = threading.local()

    def before() -> None:  # Or one that comes before the child has its handlers would be ignored.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, LEFT_TO_OWNER)

    def after() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        for signum in LEFT_TO_OWNER:
            if signal.getsignal(signum) is _ignore:
                signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL)
        after()

    os.register_at_fork(before=before, after_in_parent=after, after_in_child=in_child)


def record_changes() -> None:
    """Wrap the functions that change signals. Reading all handlers after each job would take longer than most jobs."""
    # For each, the arguments that restore things, given a call's result and arguments.
    _wrap("signal", lambda before, signalnum, handler: (signalnum, signal.SIG_DFL if before is None else before))
    _wrap("pthread_sigmask", lambda before, how, mask: (signal.SIG_SETMASK, before))
    _wrap("setitimer", lambda before, which, *_: (which, *before))
    _wrap("alarm", lambda before, seconds: (before,))
    _wrap("set_wakeup_fd", lambda before, fd, **_: (before,))


def _wrap(name: str, inverse: Callable[..., tuple[Any, ...]]) -> None:
    real = getattr(signal, name)

    @functools.wraps(real, ("__name__", "__qualname__", "__doc__"))
    def change(*args: Any, **kwargs: Any) -> Any:
        before = real(*args, **kwargs)
        if recording and threading.current_thread() is threading.main_thread():
            restoring = inverse(before, *args, **kwargs)
            undo.setdefault((name, *restoring[:-1][:1]), functools.partial(real, *restoring))
        return before

    change.__module__ = "signal"
    setattr(signal, name, change)


def restore() -> None:
    """Undo the last job's changes: first its timers, and last its mask, which may hold back one of their signals."""
    for key in sorted(undo, key=lambda key: (key[0] == "pthread_sigmask", key[0] == "signal")):  # type: ignore[index]
        undo.pop(key)()
