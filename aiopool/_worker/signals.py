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
_TIMER, _HANDLER, _WAKEUP, _MASK = range(4)  # What a job can change, in the order in which it is undone.
undo: dict[tuple[int, int], Callable[[], object]] = {}  # By that, and by timer or signal. Clearing it keeps a change.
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
    # Given a call's result and arguments, each lambda returns what changed, and the arguments that restore it.
    _wrap("signal", lambda old, signalnum, handler: ((_HANDLER, signalnum), (signalnum, _known(old))))
    _wrap("setitimer", lambda old, which, *_: ((_TIMER, which), (which, *old)))
    _wrap("alarm", lambda old, seconds: ((_TIMER, signal.ITIMER_REAL), (old,)))
    _wrap("set_wakeup_fd", lambda old, fd, **_: ((_WAKEUP, 0), (old,)))
    _wrap("pthread_sigmask", lambda old, how, mask: ((_MASK, 0), (signal.SIG_SETMASK, old)))


def _known(handler: Any) -> Any:
    """Python cannot put back a handler that C code installed, which it reports as None."""
    return signal.SIG_DFL if handler is None else handler


def _wrap(name: str, inverse: Callable[..., tuple[tuple[int, int], tuple[Any, ...]]]) -> None:
    real = getattr(signal, name)

    @functools.wraps(real, ("__name__", "__qualname__", "__doc__"))
    def change(*args: Any, **kwargs: Any) -> Any:
        old = real(*args, **kwargs)
        if recording and threading.current_thread() is threading.main_thread():
            what, restoring = inverse(old, *args, **kwargs)
            undo.setdefault(what, functools.partial(real, *restoring))
        return old

    change.__module__ = "signal"
    setattr(signal, name, change)


def restore() -> None:
    """Undo the last job's changes."""
    for what in sorted(undo):
        if what[0] == _MASK:  # Ignoring a signal discards it. One that the job held back must not reach the next.
            for signum in signal.sigpending():
                signal.signal(signum, _known(signal.signal(signum, signal.SIG_IGN)))
        undo[what]()
    undo.clear()
