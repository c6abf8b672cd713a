"""Closing and reopening a pool, and the loops that come and go around it."""

import asyncio
import gc
import math
import os
import threading
import weakref

import pytest

import aiopool
from aiopool import PoolClosed

from ..support import identity, run_script, until, until_cancelled
from . import jobs
from .tools import alive, outcomes, wait_for


async def test_aclose_finishes_what_is_queued_and_refuses_the_rest(pool, gate):
    futures = [pool.submit(gate.hold, number) for number in range(20)]
    mapping = asyncio.ensure_future(pool.map(abs, range(500)))
    await gate.entered(2)
    closing = asyncio.create_task(pool.aclose())
    await asyncio.sleep(0)
    refused = pool.schedule(abs, 1), pool.parallel_for(2, max), pool.map(abs, [1]), pool.register(abs)
    assert {type(error) for error in await outcomes(refused)} == {PoolClosed}
    assert not closing.done()
    gate.open()
    await closing
    assert [future.result() for future in futures] == [*range(20)]
    assert await mapping == [*range(500)]
    assert not any(alive(pid) for pid in gate.pids if pid != os.getpid())


@pytest.mark.parametrize("how", ["cancel", "timeout", "cancelled"])
async def test_aclose_cancels_what_is_left(pool, make_gate, how):
    gate, never = make_gate(), make_gate()
    running = [asyncio.create_task(pool.schedule(until_cancelled, gate)) for _ in range(2)]
    await gate.entered(2)
    future, queued = pool.submit(never.mark), asyncio.ensure_future(pool.map(never.mark, range(9)))
    await until(lambda: pool.stats().queued == 2)
    if how == "cancelled":
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.aclose(), 0.01)
    await pool.aclose(timeout=0.01 if how == "timeout" else None, cancel=how == "cancel")
    assert {type(error) for error in await outcomes([*running, queued])} == {PoolClosed}
    assert future.cancelled()
    assert never.pids == []


@pytest.mark.parametrize("pools_grace", [0.01, math.inf])
async def test_aclose_with_cancel_ends_even_a_job_with_endless_grace(make_pool, gate, pools_grace):
    pool = await make_pool("process", kill_grace=pools_grace)
    pool.submit(jobs.hold_gil, gate, kill_grace=math.inf)
    (pid,) = await gate.entered()
    await pool.aclose(cancel=True)
    assert not alive(pid)


async def test_aclose_waits_for_a_running_thread(make_pool, gate):
    pool = await make_pool("thread")
    job = pool.submit(gate.hold)
    await gate.entered()
    closing = asyncio.create_task(pool.aclose(cancel=True))
    await asyncio.wait([job])
    assert not (await asyncio.wait([closing], timeout=0.05))[0]
    gate.open()
    await closing


async def test_a_crash_while_closing_costs_one_job(make_pool):
    pool = await make_pool("process", 1)
    futures = [pool.submit(jobs.vanish), pool.submit(identity, 1)]
    await pool.aclose()
    assert (type(futures[0].exception()), futures[1].result()) == (aiopool.WorkerDied, 1)


async def test_aclose_twice_at_once_and_before_any_use(backend):
    pool = aiopool.Pool(backend=backend)
    await pool.aclose()
    with pytest.raises(PoolClosed, match="start"):
        pool.submit(identity, 1)
    await pool.start()
    await asyncio.gather(pool.aclose(), pool.aclose(cancel=True), pool.aclose(timeout=1))
    await pool.aclose()


async def test_a_closed_pool_reopens_with_its_handles(backend):
    pool = aiopool.Pool(1, 1, backend)
    async with pool:
        handle = await pool.register(max, 5)
    for _ in range(2):
        with pytest.raises(PoolClosed):
            await handle(1)
        async with pool:
            assert (await pool.schedule(identity, 1), await handle(1)) == (1, 5)


async def test_start_during_aclose_reopens_afterwards(pool, gate):
    job = pool.submit(gate.hold, 7)
    both = asyncio.gather(pool.aclose(), pool.start(), pool.start())
    await gate.entered()
    gate.open()
    await both
    assert (job.result(), await pool.schedule(identity, 1)) == (7, 1)


async def test_an_error_in_async_with_finishes_the_queue_and_a_cancellation_does_not(backend, gate):
    pool = aiopool.Pool(1, 1, backend)
    with pytest.raises(LookupError):
        async with pool:
            job = pool.submit(identity, 1)
            raise LookupError
    assert job.result() == 1
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit, pool:
            job = pool.submit(until_cancelled, gate)
            await gate.entered()
            limit.reschedule(0)
            await asyncio.Event().wait()
    assert job.cancelled()


async def test_a_pool_that_nobody_references_finishes_its_jobs_and_ends(backend, gate):
    threads = threading.active_count()
    job = aiopool.Pool(1, 1, backend).submit(gate.hold, 7)
    (pid,) = await gate.entered()
    gc.collect()
    gate.open()
    assert await job == 7
    await until(lambda: threading.active_count() <= threads and (pid == os.getpid() or not alive(pid)))


@pytest.fixture(params=[asyncio.run, aiopool.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


@pytest.fixture
def global_pool(backend):
    pool = aiopool.Pool(2, 2, backend)
    yield pool
    asyncio.run(pool.aclose(cancel=True))


def test_one_pool_serves_successive_loops_with_the_same_workers(global_pool, run):
    async def use():
        assert await global_pool.map(abs, range(50)) == [*range(50)]
        return await outcomes([global_pool.submit(os.getpid) for _ in range(20)])

    assert len({pid for _ in range(20) for pid in run(use())}) <= 2


def test_a_closed_loops_jobs_are_cancelled(global_pool, make_gate, run):
    running, never, other = make_gate(), make_gate(), make_gate()
    bystander = global_pool.as_executor().submit(other.hold, 7)
    wait_for(lambda: other.pids)

    async def walk_away():
        futures = [global_pool.submit(until_cancelled, running, kill_grace=math.inf), global_pool.submit(never.mark)]
        await running.entered()
        return futures

    futures = run(walk_away())
    wait_for(lambda: len(running.pids) == 2 and all(future.cancelled() for future in futures))
    assert run(global_pool.schedule(identity, 1)) == 1
    other.open()
    assert (bystander.result(), never.pids) == (7, [])


def test_a_loop_closed_in_the_middle_of_a_many_item_call(global_pool, make_gate):
    began, ended, loop = make_gate(), make_gate(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *ignored: None)  # It would complain of the pending task.
    task = loop.create_task(global_pool.parallel_for(99, jobs.Lingerer(began, ended, False), block_size=1))
    loop.run_until_complete(began.entered(2))
    loop.close()
    asyncio.run(global_pool.aclose())
    assert len(began.pids) == len(ended.pids) == 2
    del task
    gc.collect()


def test_a_stopped_loop_holds_up_no_other(global_pool, run):
    async def flood():
        return [global_pool.submit(identity, number) for number in range(500)]

    with asyncio.Runner() as paused:
        futures = paused.run(flood())
        assert run(global_pool.schedule(identity, 1)) == 1
        wait_for(lambda: global_pool.stats().completed == 501)
        assert paused.run(outcomes(futures)) == [*range(500)]


async def test_a_map_keeps_its_pool_open_and_no_longer(backend):
    async def from_a_local_pool(warm):
        pool = aiopool.Pool(1, 1, backend)
        if warm:
            await pool.schedule(abs, 1)
        return pool.map(abs, [-1, -2]), weakref.ref(pool)

    for warm in False, True:
        mapped, pool = await from_a_local_pool(warm)
        gc.collect()
        assert pool() is not None
        assert await mapped == [1, 2]  # The leak check then finds both pools closed.


async def test_loops_that_are_never_closed_are_let_go(pool):
    def churn():
        loops = [asyncio.new_event_loop() for _ in range(20)]
        bound, busy = loops[:2]

        async def bind():
            pool.bind_loop(0, 1)

        async def submit():
            return [pool.submit(identity, number) for number in range(500)]

        bound.run_until_complete(bind())
        futures = busy.run_until_complete(submit())
        for loop in loops[2:] * 2:
            assert loop.run_until_complete(pool.schedule(abs, -1)) == 1
        assert busy.run_until_complete(asyncio.gather(*futures)) == list(range(500))
        kept = {key() for key in pool._runtime.dispatcher(None).mailboxes if key} & set(loops)
        for loop in loops:
            loop.close()
        return kept - {busy} == {bound, loops[-1]}

    assert await asyncio.to_thread(churn)


def test_a_forked_child_leaves_its_parents_handles_and_futures_alone(tmp_path):
    source = """
        import asyncio, os, threading, warnings
        import aiopool

        warnings.simplefilter("ignore", DeprecationWarning)
        pool, gate = aiopool.Pool(1, 1, "process"), threading.Event()
        handle = asyncio.run(pool.register(abs, -7))
        executor = pool.as_executor("thread")
        executor.submit(gate.wait)
        if not os.fork():
            asyncio.run(handle.release())
            executor.shutdown()
            os._exit(0)
        print(os.wait()[1], asyncio.run(handle()))
        gate.set()
    """
    assert run_script(tmp_path, source) == "0 7\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_of_multiprocessing_waits_for_its_threads(tmp_path, method):
    source = f"""
        import asyncio, multiprocessing, threading, time
        import aiopool

        pool = aiopool.Pool(2)

        def outlast(running):
            running.set()
            while not aiopool.cancelled():
                time.sleep(0.001)
            print("waited for", flush=True)

        def use_late():
            threading.main_thread().join()
            print(asyncio.run(pool.schedule(abs, -1)), flush=True)

        def child():
            running = threading.Event()
            pool.as_executor().submit(outlast, running)
            running.wait()
            threading.Thread(target=use_late).start()

        if __name__ == "__main__":
            process = multiprocessing.get_context({method!r}).Process(target=child)
            process.start()
            process.join()
    """
    assert run_script(tmp_path, source) == "1\nwaited for\n"
