"""Promises 5 and 6: cancelling, and timing out, reach the work."""

import asyncio
import math
import os
import random
import signal
import sys
import time

import anyio
import numpy as np
import psutil
import pytest

import aiopool
from aiopool import JobTimeout

from ..support import identity, run_script, until, until_cancelled
from . import jobs
from .tools import alive, outcomes


async def by_task(call, ready):
    task = asyncio.ensure_future(call())
    await ready()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def by_timeout(call, ready):
    async def expire():
        await ready()
        limit.reschedule(0)

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit:
            trigger = asyncio.create_task(expire())
            await call()
    await trigger


async def by_task_group(call, ready):
    async def work():
        await call()

    with pytest.RaisesGroup(LookupError):
        async with asyncio.TaskGroup() as group:
            group.create_task(work())
            await ready()
            raise LookupError


async def by_anyio(call, ready):
    async def work():
        await call()
        pytest.fail("the call outlived its scope")

    async with anyio.create_task_group() as group:
        group.start_soon(work)
        await ready()
        group.cancel_scope.cancel()


WAYS = [by_task, by_timeout, by_task_group, by_anyio]


async def test_a_queued_job_never_starts(make_pool, backend, make_gate):
    pool, blocker, gate = await make_pool(backend, 1), make_gate(), make_gate()
    running = pool.submit(blocker.hold, 7)
    for cancel in WAYS:
        await cancel(lambda: pool.schedule(gate.mark), lambda: until(lambda: pool.stats().queued))
    assert pool.submit(gate.mark).cancel()
    blocker.open()
    assert await running == 7
    await pool.aclose()
    assert (gate.pids, pool.stats().cancelled) == ([], 5)


async def test_a_batched_job_never_starts(make_pool, make_gate, tmp_path):
    pool, gate, ledger = await make_pool("process", 1), make_gate(), tmp_path / "ledger"
    await outcomes([pool.submit(jobs.sign, os.devnull, 0) for _ in range(500)])  # Now known to be worth batching.
    futures = [pool.submit(jobs.sign, str(ledger), n, gate.hold if n == 2 else identity) for n in range(40)]
    while not gate.pids:
        await asyncio.sleep(0)
    for future in futures[3::2]:
        future.cancel()
    gate.open()
    kept = [0, 1, *range(2, 40, 2)]
    assert await outcomes(futures[number] for number in kept) == kept
    await pool.aclose()
    assert jobs.signatures(ledger) == kept


async def test_a_running_job_sees_cancelled(make_pool, backend, make_gate, bystander):
    pool = await make_pool(backend, kill_grace=math.inf)
    async with bystander(pool):
        for cancel in WAYS:
            gate = make_gate()
            await cancel(lambda: pool.schedule(until_cancelled, gate), gate.entered)  # noqa: B023
            await gate.entered(2)
            assert await pool.schedule(aiopool.cancelled) is False
    assert aiopool.cancelled() is False


async def test_the_caller_is_released_at_once_and_the_job_keeps_its_slot(make_pool, backend, make_gate):
    pool, gate = await make_pool(backend, 1), make_gate()
    readonly = aiopool.zeros(4)
    readonly.flags.writeable = False
    await by_task(lambda: pool.schedule(gate.hold, (readonly, np.zeros(1 << 16)), kill_grace=math.inf), gate.entered)
    with pytest.raises(aiopool.Overloaded):
        await pool.schedule(identity, 1, queue_timeout=0.6)  # Longer than twice the default grace.
    gate.open()
    assert await pool.schedule(os.getpid) == gate.pids[0]


async def test_a_process_job_is_interrupted_and_its_worker_kept(make_pool, gate, bystander):
    pool = await make_pool("process", kill_grace=0.5)
    async with bystander(pool):
        job = pool.submit(jobs.stubborn, gate)
        await gate.entered()
        began = time.perf_counter()
        job.cancel()
        pid, _ = await gate.entered(2)
        assert time.perf_counter() - began >= 0.5
        assert await pool.schedule(os.getpid) == pid


@pytest.mark.parametrize("job", [jobs.deaf, jobs.hold_gil])
async def test_a_job_that_outstays_its_interrupt_is_killed(processes, gate, bystander, job):
    async with bystander(processes):
        future = processes.submit(job, gate, kill_grace=0.05)
        (pid,) = await gate.entered()
        began = time.perf_counter()
        future.cancel()
        await until(lambda: not alive(pid))
        assert time.perf_counter() - began >= 0.1


async def test_a_stopped_worker_is_killed(processes, gate, bystander):
    async with bystander(processes):
        job = processes.submit(gate.hold, kill_grace=0)
        (pid,) = await gate.entered()
        os.kill(pid, signal.SIGSTOP)
        job.cancel()
        await until(lambda: not alive(pid))


async def test_an_async_job_runs_its_finally_blocks(pool, gate, bystander):
    async def wait(gate):
        try:
            gate.mark()
            await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(0)
            gate.mark()

    async with bystander(pool):
        await by_task(lambda: pool.schedule(wait, gate), gate.entered)
        await gate.entered(2)


async def test_a_writer_is_waited_for(processes, make_gate, bystander):
    async with bystander(processes):
        for cancel in WAYS:
            gate, array = make_gate(), aiopool.zeros(1)
            await cancel(
                lambda: processes.schedule(jobs.scribble, gate, array, kill_grace=0.02),  # noqa: B023
                lambda: until(lambda: array[0]),  # noqa: B023
            )
            assert not alive(gate.pids[0])
        pid = await processes.schedule(jobs.Ignoring(os.getpid), gate, array)  # Its imports are done.
        with pytest.raises(JobTimeout):
            await processes.schedule(jobs.scribble, gate, array, kill_grace=0.02, timeout=0.3)
        assert not alive(pid)


@pytest.mark.parametrize("many", [False, True])
async def test_waiting_out_a_cancellation_does_not_spin(processes, make_gate, many):

    for cancel in WAYS:
        gate, array, used = make_gate(), aiopool.zeros(1), []

        def call(gate=gate, array=array):
            if many:
                return processes.map(gate.hold, [1], kill_grace=math.inf)
            return processes.schedule(gate.hold, array, kill_grace=math.inf)

        async def measure(gate=gate, used=used):
            await gate.entered()
            await asyncio.sleep(0.02)
            before = time.thread_time()
            await asyncio.sleep(0.1)
            used.append(time.thread_time() - before)
            gate.open()

        measuring = asyncio.create_task(measure())
        await cancel(call, gate.entered)
        assert used and used[0] < 0.02
        await measuring


async def test_a_second_cancellation_does_not_release_a_writer_early(processes, gate):
    task = asyncio.create_task(processes.schedule(gate.hold, aiopool.zeros(1), kill_grace=math.inf))
    await gate.entered()
    for _ in range(5):
        task.cancel()
        await processes.schedule(identity, 1)
    assert not task.done()
    gate.open()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_cancelling_as_the_result_arrives(pool, gate, bystander):
    async with bystander(pool):
        job = pool.submit(gate.mark, np.ones(1 << 14))
        while pool.stats().completed == 0:  # The loop does not get a turn, so the outcome is on its way.
            time.sleep(0.001)
        assert job.cancel()
    assert job.cancelled()


async def test_the_kill_never_hits_the_next_job(make_pool):
    pool, rng = await make_pool("process", 1, kill_grace=0), random.Random(1)
    for number in range(60):
        # It ends at about the time of the interrupt or of the kill, which come one and two ticks later.
        doomed = pool.submit(time.sleep, rng.uniform(0, 0.025))
        following = [pool.submit(time.sleep, 0.003), pool.submit(aiopool.cancelled), pool.submit(identity, number)]
        await asyncio.sleep(0.001)
        doomed.cancel()
        assert await outcomes(following) == [None, False, number]


async def test_timeout_cancels_the_work(pool, gate, bystander):
    async with bystander(pool):
        await pool.schedule(identity, gate)  # Its imports are done.
        with pytest.raises(JobTimeout, match=r"until_cancelled ran for more than 0\.2 s"):
            await pool.schedule(until_cancelled, gate, timeout=0.2, kill_grace=math.inf)
        await gate.entered(2)


async def test_timeout_does_not_count_queueing(make_pool, backend, gate):
    pool = await make_pool(backend, 1)
    blocker, patient = pool.submit(gate.hold), pool.submit(identity, 7, timeout=0.3)
    with pytest.raises(aiopool.Overloaded):
        await pool.schedule(identity, 0, queue_timeout=0.4)
    gate.open()
    assert await outcomes([blocker, patient]) == [None, 7]


async def test_timeout_is_enforced_while_the_loop_is_blocked(processes, gate):
    await outcomes([processes.submit(identity, jobs.fail) for _ in range(2)])
    job = processes.submit(jobs.hold_gil, gate, timeout=0.2, kill_grace=0)
    (pid,) = await gate.entered()
    while alive(pid):
        time.sleep(0.002)
    with pytest.raises(JobTimeout):
        await job


async def test_timeout_amid_batched_jobs(processes):
    futures = [processes.submit(time.sleep, 3600 * (n == 700), timeout=0.5, kill_grace=0) for n in range(1000)]
    assert {n: type(error) for n, error in enumerate(await outcomes(futures)) if error} == {700: JobTimeout}


def many_item_calls(pool, body, **options):
    async def iterate():
        async with pool.map(body, range(1000), **options) as results:
            async for _ in results:
                pass

    return [
        lambda: pool.parallel_for(1000, body, block_size=1, **options),
        lambda: pool.parallel_reduce(1000, body, max, block_size=1, **options),
        lambda: pool.map_blocks(body, np.arange(1000), block_size=1, **options),
        lambda: pool.map(body, range(1000), **options),
        iterate,
    ]


@pytest.mark.parametrize("ending", [by_task, by_anyio, "error", "timeout"])
async def test_no_block_outlasts_its_call(make_pool, backend, make_gate, ending):
    pool = await make_pool(backend, kill_grace=math.inf)
    for at in range(5):
        began, ended = make_gate(), make_gate()
        body = jobs.Lingerer(began, ended, ending == "error")
        call = many_item_calls(pool, body, timeout=0.1 if ending == "timeout" else None)[at]
        if callable(ending):
            await ending(call, lambda: began.entered(2))  # noqa: B023
        else:
            with pytest.raises(LookupError if ending == "error" else JobTimeout):
                await call()
        count = len(ended.pids)
        assert pool.stats().running == pool.stats().queued == 0
        await outcomes([pool.submit(identity, 1) for _ in range(2)])
        assert len(began.pids) == count


async def test_a_many_item_calls_timeout_leaves_out_its_modules_import(make_pool, gate, tmp_path, monkeypatch):
    source = f"import os\nif os.getpid() != {os.getpid()}:\n    __import__('builtins').gate.hold()\ndef body(*_): pass"
    (tmp_path / "slow_to_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def dawdle_before_imports():
        """Let a tick see the job between its start and its import."""
        from aiopool._pickling import modules

        importing, __import__("builtins").gate = modules.importing, gate
        modules.importing = lambda: time.sleep(0.03) or importing()

    pool = await make_pool("process", 1, initializer=dawdle_before_imports)
    call = asyncio.create_task(pool.parallel_for(4, __import__("slow_to_import").body, timeout=0.2))
    await gate.entered()
    await asyncio.wait([call], timeout=0.4)  # Time in which to end too early.
    gate.open()
    await call
    del sys.modules["slow_to_import"]


async def test_a_queue_timeout_holds_for_a_job_that_its_dead_worker_never_began(make_pool, gate, tmp_path):
    pool = await make_pool("process", 1, initializer=lambda: (tmp_path / "slow").exists() and gate.hold())
    pid = await pool.schedule(os.getpid)
    (tmp_path / "slow").touch()
    os.kill(pid, signal.SIGSTOP)
    await until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    call = pool.submit(abs, 1, queue_timeout=0.05)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(aiopool.Overloaded):
        await call


def test_a_forked_child_cannot_cancel_its_parents_job(tmp_path):
    source = """
        import asyncio, os, time, warnings, aiopool

        def watch(flags):
            flags[0] = 1
            while not flags[1]:
                time.sleep(0.001)
            return aiopool.cancelled()

        async def main():
            job = aiopool.submit(watch, flags := aiopool.zeros(2), backend="process")
            while not flags[0]:
                await asyncio.sleep(0.001)
            warnings.simplefilter("ignore", DeprecationWarning)
            if not (child := os.fork()):
                os._exit(job.cancel())
            flags[1] = os.waitpid(child, 0)[1]
            print(await job)

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "False\n"
