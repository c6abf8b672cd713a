"""`schedule` and `submit`."""

import asyncio
import contextvars
import gc
import os
import threading
import time
import traceback

import anyio
import numpy as np
import pytest

import aiopool

from ..support import identity, until

pytestmark = pytest.mark.quick

request_id = contextvars.ContextVar("request_id")


async def test_results_arrive_as_they_are(pool):
    for value in None, 0, False, "", b"x" * 1_000_000, [1, {"a": (2,)}], int:
        assert await pool.schedule(identity, value) == value == await pool.submit(identity, value)
    assert type(await pool.schedule(identity, ValueError("returned, not raised"))) is ValueError


async def test_a_job_runs_on_a_worker(pool, backend):
    pid, thread, index = await pool.schedule(lambda: (os.getpid(), threading.get_ident(), aiopool.current_worker_id()))
    assert (pid == os.getpid()) == (backend == "thread")
    assert (pid, thread) != (os.getpid(), threading.get_ident())
    assert index in (0, 1)
    assert aiopool.current_worker_id() is None


async def test_threads_get_the_callers_objects_and_context(make_pool):
    pool, lock = await make_pool("thread"), threading.Lock()
    request_id.set("mine")
    assert await pool.schedule(lambda x: (x, request_id.get(), request_id.set("job's"))[:2], lock) == (lock, "mine")
    assert request_id.get() == "mine"


async def test_schedule_is_a_real_coroutine(pool, gate):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(pool.schedule(gate.mark, 7))
    async with anyio.create_task_group() as nursery:
        nursery.start_soon(pool.schedule, gate.mark)
    pool.schedule(gate.mark).close()
    assert (task.result(), len(gate.pids)) == (7, 2)


async def test_an_error_has_the_workers_traceback(pool):
    def divide_by_nothing():
        return 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        await pool.schedule(divide_by_nothing)
    assert "return 1 / 0" in "".join(traceback.format_exception(caught.value))


async def test_async_jobs_run_to_their_end_on_the_workers_own_loop(pool):
    async def job(fail):
        results = await asyncio.gather(asyncio.sleep(0.001, 1), asyncio.sleep(0, 2))
        if fail:
            raise KeyError(results)
        return results, (os.getpid(), id(asyncio.get_running_loop()))

    results, loop = await pool.schedule(job, False)
    assert results == [1, 2]
    assert loop != (os.getpid(), id(asyncio.get_running_loop()))
    with pytest.raises(KeyError):
        await pool.submit(job, True)
    assert await pool.schedule(lambda: asyncio.run(asyncio.sleep(0, 3))) == 3


async def test_each_of_many_jobs_runs_once_and_gets_its_own_result(pool):
    counts = aiopool.zeros(2000, int)

    def job(index):
        counts[index] += 1
        return index

    calls = [(pool.submit if index % 3 else pool.schedule)(job, index) for index in range(2000)]
    assert await asyncio.gather(*calls) == list(range(2000))
    assert np.all(counts == 1)


async def test_submitted_jobs_run_unkept_and_while_the_loop_is_blocked(pool, gate):
    assert isinstance(pool.submit(gate.mark), asyncio.Future)
    for _ in range(49):
        pool.submit(gate.mark)
    gc.collect()
    while len(gate.pids) < 50:
        time.sleep(0.002)


async def test_an_error_that_nobody_reads_is_logged(pool, caplog):
    pool.submit(int, "not a number")
    await until(lambda: (gc.collect(), "not a number" in caplog.text)[1])


async def test_short_jobs_do_not_wait_behind_a_slow_one(pool, gate):
    def job(slow):
        return gate.hold() if slow else None

    await asyncio.gather(*(pool.submit(job, False) for _ in range(300)))  # Now they look worth batching.
    jobs = [pool.submit(job, index == 20) for index in range(300)]
    slow = jobs.pop(20)
    await asyncio.gather(*jobs)
    assert not slow.done()
    gate.open()
    await slow
