"""Helpers that tests and their jobs share. Worker processes import this module, so it stays light."""

import asyncio
import fcntl
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import aiopool

PATIENCE = 30  # Seconds after which a wait that should have ended fails the test.


async def until(condition):
    """Wait for something that has no event of its own, and return the condition's value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.002)
    return value


class Gate:
    """Holds jobs on any backend until the test opens it. It is made of files, so it pickles and shares no array."""

    def __init__(self, folder):
        self._lock, self._log = Path(folder, "lock"), Path(folder, "log")
        self._log.touch()
        self._fd = os.open(self._lock, os.O_CREAT | os.O_RDWR)
        fcntl.flock(self._fd, fcntl.LOCK_EX)

    def mark(self, value=None):
        """In a job: note that it got here."""
        with self._log.open("a") as log:
            log.write(f"{os.getpid()}\n")
        return value

    def hold(self, value=None):
        """In a job: note that it got here, wait until the gate opens, and return ``value``."""
        self.mark()
        with self._lock.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        return value

    @property
    def pids(self):
        """The process of each job that has got here, in order."""
        return [int(line) for line in self._log.read_text().split()]

    async def entered(self, count=1):
        await until(lambda: len(self.pids) >= count)
        return self.pids

    def open(self):
        if self._fd is not None:
            fcntl.flock(self._fd, fcntl.LOCK_UN)
            os.close(self._fd)
            self._fd = None


def until_cancelled(gate):
    """A job that marks the gate, runs until it is cancelled, and marks it again."""
    gate.mark()
    while not aiopool.cancelled():
        time.sleep(0.001)
    gate.mark()


async def waits_without_timing_out(executor, gate, blockers):
    """Fill an executor with other users' work, and check that each kind of timeout leaves out the wait behind it."""
    try:
        for _ in range(blockers):
            executor.submit(gate.hold)
        await gate.entered(blockers)
        async with aiopool.Pool(executor=executor, backend="executor") as pool:
            calls = (
                pool.parallel_for(1, max, timeout=1),
                pool.schedule(abs, -1, timeout=1),
                pool.map(abs, [-2], timeout=1),
            )
            outcomes = asyncio.gather(*calls)
            await asyncio.wait([outcomes], timeout=1.5)  # Time in which to end too early.
            gate.open()
            assert await outcomes == [None, 1, [2]]
    finally:
        gate.open()


def identity(value):
    return value


def run_script(folder, source, *flags):
    """Run a program as its own ``__main__``, expect a clean exit, and return what it printed."""
    script = Path(folder, "script.py")
    script.write_text(textwrap.dedent(source))
    command = [sys.executable, "-W", "error", *flags, script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60, check=False)
    # Whether a thread job holds the GIL for long enough to earn that advice depends on how fast the machine is.
    complaints = [line for line in done.stderr.splitlines() if "holds the GIL on a worker thread" not in line]
    assert (done.returncode, complaints) == (0, []), done.stderr
    return done.stdout
