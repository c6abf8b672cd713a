"""Jobs that misbehave. Worker processes import this module, so it stays light."""

import contextlib
import ctypes
import faulthandler
import os
import resource
import signal
import subprocess
import sys
import time

import aiopool

from ..support import identity


def throw(error):
    raise error


def fail(*ignored):
    raise LookupError("on purpose")


def leave(*ignored):
    sys.exit(3)


def vanish(*ignored):
    os._exit(3)


def segfault(*ignored):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(1, 8)


def kill_self(*ignored):
    os.kill(os.getpid(), signal.SIGKILL)


class WhenPickled:
    def __init__(self, fault):
        self.fault = fault

    def __reduce__(self):
        self.fault()


class WhenUnpickled:
    def __init__(self, fault, *args):
        self.fault, self.args = fault, args

    def __reduce__(self):
        return self.fault, self.args


def sign(path, number, action=identity):
    """Note in a file that this job has started, and then act."""
    with open(path, "a") as ledger:
        ledger.write(f"{number}\n")
    return action(number)


def signatures(path):
    return sorted(map(int, path.read_text().split()))


def stubborn(gate, *ignored):
    """Never looks at `cancelled`. Marks the gate as it starts, and again from a ``finally`` block."""
    try:
        gate.mark()
        time.sleep(3600)
    finally:
        gate.mark()


def deaf(gate, *ignored):
    """Swallows its interrupt."""
    while True:
        with contextlib.suppress(BaseException):
            stubborn(gate)


def hold_gil(gate, *ignored):
    """Sits in a C call that neither lets go of the GIL nor returns for a signal."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    gate.mark()
    ctypes.PyDLL(None).sleep(3600)


def scribble(gate, array):
    """Writes to an array until it is killed."""
    gate.mark()
    while True:
        with contextlib.suppress(BaseException):
            while True:
                array[0] += 1


_children = []


def start_children():
    """Start a child in the worker's process group and one in a session of its own, and return their pids."""
    _children.extend(subprocess.Popen(["sleep", "3600"], start_new_session=apart) for apart in (False, True))
    return [child.pid for child in _children[-2:]]


class Lingerer:
    """A block that runs until it is cancelled, and then a little longer. With ``fails``, block 0 raises instead."""

    def __init__(self, began, ended, fails):
        self.began, self.ended, self.fails = began, ended, fails

    def __call__(self, start, *ignored):
        self.began.mark()
        try:
            if self.fails and not start:
                raise LookupError("on purpose")
            while not aiopool.cancelled():
                time.sleep(0.001)
            time.sleep(0.02)
            return start
        finally:
            self.ended.mark()


class Ignoring:
    """Calls a function with the arguments given here, whatever it is called with."""

    def __init__(self, fn, *args):
        self.fn, self.args = fn, args

    def __call__(self, *ignored):
        return self.fn(*self.args)
