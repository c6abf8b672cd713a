"""What the fault tests use to look at processes."""

import asyncio
import time

import psutil

from ..support import PATIENCE


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition):
    """`until` for a test without a loop."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
    return value


async def outcomes(futures):
    return await asyncio.gather(*futures, return_exceptions=True)
