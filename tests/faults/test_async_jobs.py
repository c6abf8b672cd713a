"""An ``async def`` job shares its worker's loop with the jobs after it, and must leave them nothing to trip on."""

import asyncio
import contextlib
import sys
import threading
import time

import pytest

import aiopool

_background = []


async def innocent():
    """Gives whatever else is on the loop a few turns, and returns how many other tasks there are."""
    for _ in range(10):
        await asyncio.sleep(0)
    return len(asyncio.all_tasks()) - 1


async def nested(depth, fn, *args):
    async with asyncio.TaskGroup() as group:
        group.create_task(nested(depth - 1, fn, *args) if depth else fn(*args))


async def crunch(gate):
    gate.mark()
    while True:
        time.sleep(0.001)


async def leave():
    sys.exit(2)


@pytest.mark.parametrize("depth", [0, 2])
async def test_an_interrupt_deep_in_a_jobs_tasks_ends_with_that_job(make_pool, gate, depth):
    pool = await make_pool("process", 1)
    job = pool.submit(nested, depth, crunch, gate)
    await gate.entered()
    job.cancel()
    assert await pool.schedule(innocent) == 0


@pytest.mark.parametrize("depth", [0, 2])
async def test_an_exit_deep_in_a_jobs_tasks_ends_with_that_job(make_pool, backend, depth, caplog):
    pool = await make_pool(backend, 1)
    with pytest.raises(aiopool.JobError, match="SystemExit"):
        await pool.schedule(nested, depth, leave)
    assert await pool.schedule(innocent) == 0
    assert not caplog.records


async def test_a_job_that_fails_takes_its_own_tasks_along_and_no_others(make_pool, backend):
    async def beat():
        while True:
            await asyncio.gather(asyncio.sleep(0))

    async def start(fail):
        _background.append(asyncio.create_task(beat()))
        await innocent()
        if fail:
            raise KeyError

    pool = await make_pool(backend, 1)
    await pool.schedule(start, False)
    with pytest.raises(KeyError):
        await pool.schedule(start, True)
    await pool.schedule(innocent)
    assert await pool.schedule(lambda: [task.done() for task in _background]) == [False, True]
    _background.clear()


async def test_a_timeout_frees_a_worker_from_a_task_that_will_not_end(make_pool, backend):
    async def linger():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.Event().wait()

    async def job():
        child = asyncio.create_task(linger())
        await innocent()
        raise KeyError(child.done())

    pool = await make_pool(backend, 1)
    with pytest.raises(aiopool.JobTimeout):
        await pool.schedule(job, timeout=0.2)
    assert await pool.schedule(innocent) == 0


async def count_in_a_task(gate, counter):
    async def count():
        gate.mark()
        while True:
            counter[0] += 1
            await asyncio.sleep(0)

    await asyncio.wait([asyncio.create_task(count())])


async def count_from_a_callback(gate, counter):
    asyncio.get_running_loop().call_soon(
        lambda: _background.append(asyncio.create_task(count_in_a_task(gate, counter)))
    )
    await asyncio.Event().wait()


async def count_on_a_thread(gate, counter):
    def count():
        gate.mark()
        while True:
            counter[0] += 1
            time.sleep(0.001)

    await asyncio.to_thread(count)


@pytest.mark.parametrize("job", [count_in_a_task, count_from_a_callback, count_on_a_thread])
async def test_nothing_that_a_cancelled_job_started_writes_once_its_caller_is_released(make_pool, gate, job):
    pool, counter = await make_pool("process", 1), aiopool.zeros(1, int)
    call = asyncio.create_task(pool.schedule(job, gate, counter))
    await gate.entered()
    call.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await call
    last = counter[0]
    assert await pool.schedule(innocent) == 0
    assert await pool.schedule(threading.active_count) == 1
    assert counter[0] == last


async def test_an_interrupt_in_asyncios_own_clean_up_leaves_the_loop_usable(make_pool):
    async def interrupted():
        def once(loop):
            asyncio.events._set_running_loop = real
            raise KeyboardInterrupt

        real, asyncio.events._set_running_loop = asyncio.events._set_running_loop, once

    pool = await make_pool("process", 1)
    with pytest.raises(aiopool.JobError, match="KeyboardInterrupt"):
        await pool.schedule(interrupted)
    assert await pool.schedule(asyncio.sleep, 0, "next") == "next"
