"""Promise 8: inside a job, calls on its pool run inline and serially."""

import asyncio
import math
import threading

import pytest

import aiopool

from ..support import until_cancelled
from . import jobs, nested


@pytest.fixture
async def pool(make_pool, backend):
    """With one worker, a call that waited for another would never end."""
    return await make_pool(backend, 1, kill_grace=math.inf)


async def test_every_call_nests_in_every_other_three_deep(pool):
    assert await pool.schedule(nested.all_paths, pool) == []
    assert pool.stats().completed == 1


async def test_nested_calls_run_in_order(pool):
    expected = True, ["submitted", "after", 0, 2, 4], [*range(50, 0, -1)], 9
    assert await pool.schedule(nested.serially, pool) == expected


async def test_in_a_worker_process_every_pool_is_inline(processes):
    assert len(await processes.schedule(nested.on_other_pools)) == 1


async def test_on_a_thread_another_pool_is_not_inline(make_pool):
    pool, other = await make_pool("thread", 1), await make_pool("thread", 1)
    assert await pool.schedule(nested.call, other, threading.get_ident) == await other.schedule(threading.get_ident)


async def test_errors_come_through_a_nested_call(pool):
    with pytest.raises(LookupError, match="on purpose"):
        await pool.schedule(nested.call, pool, jobs.fail)
    with pytest.raises(aiopool.JobError) as caught:
        await pool.schedule(nested.call, pool, jobs.leave)
    assert type(caught.value.__cause__) is SystemExit


async def test_a_nested_call_sees_its_jobs_cancellation(pool, gate):
    job = pool.submit(nested.call, pool, until_cancelled, gate)
    await gate.entered()
    job.cancel()
    await gate.entered(2)


async def test_an_interrupt_unwinds_nested_calls(processes, gate):
    async def persist(pool, gate, stubborn):
        while True:
            try:
                await pool.schedule(stubborn, gate)
            except Exception:
                gate.mark()

    job = processes.submit(persist, processes, gate, jobs.stubborn, kill_grace=0.5)
    await gate.entered()
    job.cancel()
    await processes.aclose()
    assert (len(gate.pids), processes.stats().restarts) == (2, 0)


async def test_the_callers_loop_is_not_mistaken_for_a_job(make_pool):
    pool, loop = await make_pool("thread", 1), asyncio.get_running_loop()
    future = await pool.schedule(asyncio.run_coroutine_threadsafe, pool.schedule(threading.get_ident), loop)
    assert await asyncio.wrap_future(future) != threading.get_ident()


async def test_a_job_cannot_close_its_own_pool(make_pool):
    pool = await make_pool("thread", 1)
    with pytest.raises(RuntimeError, match="its own pool"):
        await pool.schedule(pool.aclose)
