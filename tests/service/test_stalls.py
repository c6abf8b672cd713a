import asyncio
import hashlib
import sys
import time
from collections import deque
from itertools import repeat

import numpy as np
import pytest

from ..support import PATIENCE, until

has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
needs_gil = pytest.mark.skipif(not has_gil, reason="without a GIL nothing stalls")
WHILE = 0.4  # Seconds: twice what a pure-Python job takes to be reported.


def pure_python(seconds=WHILE):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def one_c_call(count):
    deque(repeat(None, count), maxlen=0)


def numpy_work():
    values, end = np.ones(200_000), time.monotonic() + WHILE
    while time.monotonic() < end:
        np.sin(values)


def hashing():
    end = time.monotonic() + WHILE
    while time.monotonic() < end:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000)


def sleeping():
    time.sleep(WHILE)


def c_call_of(seconds):
    """Return the argument with which `one_c_call` takes about that long."""
    start = time.thread_time()
    one_c_call(5_000_000)
    return int(5_000_000 * seconds / (time.thread_time() - start))


async def repeat_until_warned(caplog, call):
    deadline = time.monotonic() + PATIENCE
    while not caplog.messages:
        assert time.monotonic() < deadline, "no warning came"
        await call()


def assert_blames(caplog, *functions):
    assert sorted(message.split()[0] for message in caplog.messages) == [
        f"{__name__}.{fn.__name__}" for fn in functions
    ]
    assert all('backend="process"' in message for message in caplog.messages)


@pytest.fixture
async def threads(make_pool):
    return await make_pool("thread")


@needs_gil
async def test_pure_python_is_reported_once(threads, caplog):
    await repeat_until_warned(caplog, lambda: threads.schedule(pure_python, 0.1))
    await threads.schedule(pure_python)
    assert_blames(caplog, pure_python)


@needs_gil
async def test_one_long_c_call_on_an_idle_pool_is_reported_the_first_time(threads, caplog):
    await threads.schedule(one_c_call, c_call_of(0.3))
    await threads.schedule(time.sleep, 0.05)  # The next look comes while an innocent job runs.
    await until(lambda: caplog.messages)
    assert_blames(caplog, one_c_call)


@needs_gil
async def test_a_stream_of_shorter_c_calls_is_reported(threads, caplog):
    count = c_call_of(0.03)
    await repeat_until_warned(caplog, lambda: threads.schedule(one_c_call, count))
    assert_blames(caplog, one_c_call)


@needs_gil
async def test_the_body_of_a_parallel_for_is_reported_by_its_own_name(threads, caplog):
    def body(start, stop):
        pure_python(0.001 * (stop - start))

    await repeat_until_warned(caplog, lambda: threads.parallel_for(400, body))
    assert [message.split()[0] for message in caplog.messages] == [f"{__name__}.{body.__qualname__}"]


@needs_gil
async def test_a_job_that_released_the_gil_is_not_blamed_for_its_neighbour(threads, caplog):
    calls = (lambda: threads.schedule(hashing)), (lambda: threads.schedule(pure_python))
    await asyncio.gather(*(repeat_until_warned(caplog, call) for call in calls))
    assert_blames(caplog, pure_python)


@pytest.mark.parametrize("job", [numpy_work, hashing, sleeping])
async def test_jobs_that_release_the_gil_are_not_reported(threads, caplog, job):
    await asyncio.gather(threads.submit(job), threads.submit(job))
    assert_blames(caplog)


@pytest.mark.parametrize("job", [hashing, sleeping])
@pytest.mark.parametrize("in_c", [False, True])
async def test_a_loop_that_is_busy_by_itself_is_not_blamed_on_a_job(threads, caplog, job, in_c):
    count = c_call_of(0.3)
    running = threads.submit(job)
    one_c_call(count) if in_c else pure_python()
    await running
    await threads.schedule(time.sleep, 0.03)
    assert_blames(caplog)


async def test_pure_python_in_a_process_is_not_reported(processes, caplog):
    await processes.schedule(pure_python)
    assert_blames(caplog)


@pytest.mark.skipif(has_gil, reason="needs a free-threaded build")
async def test_without_a_gil_pure_python_is_not_reported(threads, caplog):
    await threads.schedule(pure_python)
    assert_blames(caplog)
