"""Promises 2 and 3: a job runs at most once, and a fault costs only its own job."""

import asyncio
import functools
import os
import signal
import threading

import numpy as np
import psutil
import pytest

import aiopool
from aiopool import JobError, SerializationError, WorkerDied

from ..support import identity, until
from . import jobs
from .jobs import WhenPickled, WhenUnpickled
from .tools import alive, outcomes

STAGES = {
    "pickling the job": lambda fault: (identity, WhenPickled(fault)),
    "unpickling the job": lambda fault: (identity, WhenUnpickled(fault)),
    "running": lambda fault: (fault,),
    "pickling the result": lambda fault: (WhenPickled, fault),
    "unpickling the result": lambda fault: (WhenUnpickled, fault),
}
IN_THE_WORKER = ["unpickling the job", "running", "pickling the result"]


@pytest.mark.parametrize("stage", STAGES)
async def test_raise_and_sys_exit_cost_one_job_and_no_worker(processes, bystander, stage):
    async with bystander(processes):
        for fault, raised, while_running in (jobs.fail, LookupError, LookupError), (jobs.leave, SystemExit, JobError):
            with pytest.raises(while_running if stage == "running" else SerializationError) as caught:
                await processes.schedule(*STAGES[stage](fault))
            assert raised in (type(caught.value), type(caught.value.__cause__))
    assert processes.stats().restarts == 0


@pytest.mark.parametrize("stage", IN_THE_WORKER)
async def test_exit_and_segfault_cost_one_job(processes, bystander, stage):
    async with bystander(processes):
        for fault, exitcode, text in (jobs.vanish, 3, "status 3"), (jobs.segfault, -signal.SIGSEGV, "SIGSEGV"):
            pid = await processes.schedule(os.getpid)
            with pytest.raises(WorkerDied, match=text) as caught:
                await processes.schedule(*STAGES[stage](fault))
            assert (caught.value.pid, caught.value.exitcode) == (pid, exitcode)
    assert processes.stats().restarts == 2


async def test_kill_while_busy(processes, bystander, gate):
    async with bystander(processes):
        job = processes.submit(gate.hold)
        (pid,) = await gate.entered()
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(WorkerDied, match=rf"pid {pid} got SIGKILL while running .*hold.*not retried"):
            await job
    assert gate.pids == [pid]


async def test_kill_while_idle_costs_no_job(processes, bystander):
    async with bystander(processes):
        for _ in range(10):
            pid = await processes.schedule(os.getpid)
            os.kill(pid, signal.SIGKILL)
            assert await processes.schedule(os.getpid) != pid  # Sent before the pool can know.


async def test_every_worker_killed_at_once(processes, gate):
    running = [processes.submit(gate.hold) for _ in range(2)]
    queued = [processes.submit(identity, number) for number in range(50)]
    for pid in await gate.entered(2):
        os.kill(pid, signal.SIGKILL)
    assert {error.pid for error in await outcomes(running)} == set(gate.pids)
    assert await outcomes(queued) == [*range(50)]


async def test_kill_halfway_through_a_large_result(processes, bystander, gate):
    def halves(gate, tripwire):
        return np.ones(1 << 21), tripwire(gate.hold), np.ones(1 << 21)

    async with bystander(processes):
        before = processes.stats().shared_bytes
        job = processes.submit(halves, gate, WhenPickled)
        (pid,) = await gate.entered()
        assert processes.stats().shared_bytes >= before + (8 << 21)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(WorkerDied):
            await job
        await until(lambda: processes.stats().shared_bytes == before)


async def test_kill_halfway_through_a_frame(processes, bystander):
    def half_a_frame():
        from aiopool._worker import context, protocol

        context.worker()._channel.results.write(protocol.FRAME.pack(1000, protocol.VALUE, 0, 0) + bytes(500))
        os.kill(os.getpid(), signal.SIGKILL)

    async with bystander(processes):
        with pytest.raises(WorkerDied):
            await processes.schedule(half_a_frame)


async def test_kill_while_holding_shared_arrays(processes, bystander, gate):
    def hoard(gate, array):
        array[:] = 7
        return gate.hold(aiopool.zeros(1 << 20))

    async with bystander(processes):
        before, array = processes.stats().shared_bytes, aiopool.zeros(1 << 20)
        job = processes.submit(hoard, gate, array)
        os.kill((await gate.entered())[0], signal.SIGKILL)
        assert type(*await outcomes([job])) is WorkerDied
        assert await processes.schedule(np.sum, array) == 7 << 20
        del array
        await until(lambda: processes.stats().shared_bytes == before)


async def test_fork_server_killed(processes, bystander):
    async with bystander(processes):
        for _ in range(2):
            fork_server = await processes.schedule(os.getppid)
            assert psutil.Process(fork_server).ppid() == os.getpid()
            os.kill(fork_server, signal.SIGKILL)
            await until(lambda: not psutil.pid_exists(fork_server))  # noqa: B023
        with pytest.raises(WorkerDied, match="status 3"):
            await processes.schedule(jobs.vanish)


async def test_worker_killed_after_its_fork_server(processes, gate):
    fork_server = await processes.schedule(os.getppid)
    job = processes.submit(gate.hold)
    (pid,) = await gate.entered()
    os.kill(fork_server, signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(WorkerDied) as caught:
        await job
    assert caught.value.pid == pid
    assert await processes.schedule(identity, 1) == 1


@pytest.mark.parametrize("fault", [jobs.segfault, jobs.kill_self])
async def test_crashes_amid_batched_jobs(processes, tmp_path, fault):
    ledger, culprits = tmp_path / "ledger", {700, 701, 1500, 2999}
    futures = [processes.submit(jobs.sign, str(ledger), n, fault if n in culprits else identity) for n in range(3000)]
    results = [WorkerDied if type(result) is WorkerDied else result for result in await outcomes(futures)]
    assert results == [WorkerDied if number in culprits else number for number in range(3000)]
    assert jobs.signatures(ledger) == [*range(3000)]


async def test_values_that_do_not_travel_amid_batched_jobs(processes):
    bad = [threading.Lock(), WhenUnpickled(jobs.fail), WhenUnpickled(WhenPickled, jobs.fail)]
    bad.append(WhenUnpickled(WhenUnpickled, jobs.fail))
    values = [bad[number // 100 % 4] if number % 100 == 99 else number for number in range(2000)]
    results = await outcomes([processes.submit(identity, value) for value in values])
    expected = [value if isinstance(value, int) else SerializationError for value in values]
    assert [result if isinstance(result, int) else type(result) for result in results] == expected


async def test_a_long_run_of_unpicklable_jobs(processes):
    errors = await outcomes([processes.submit(identity, threading.Lock()) for _ in range(1500)])
    assert {type(error) for error in errors} == {SerializationError}


async def test_a_job_that_closes_its_descriptors(processes, bystander):
    async with bystander(processes):
        with pytest.raises(WorkerDied):
            await processes.schedule(os.closerange, 3, 1024)


async def test_a_job_that_forks_answers_once(processes, bystander):
    async with bystander(processes):
        child = await processes.schedule(os.fork)
        assert child > 0
        await until(lambda: not alive(child))


async def test_a_crash_is_seen_although_a_child_lives_on_and_the_children_end(processes, bystander):
    async with bystander(processes):
        in_group, apart = await processes.schedule(jobs.start_children)
        with pytest.raises(WorkerDied):
            await processes.schedule(jobs.vanish)
        await until(lambda: not alive(in_group))
    await processes.aclose()
    assert not alive(apart)


async def test_a_crash_in_a_many_item_call(processes, bystander):
    async with bystander(processes):
        for call in (
            functools.partial(processes.parallel_for, 100, jobs.vanish),
            functools.partial(processes.parallel_reduce, 100, jobs.vanish, max),
            functools.partial(processes.map_blocks, jobs.vanish, np.zeros(100)),
            functools.partial(processes.map, jobs.vanish, range(100)),
        ):
            with pytest.raises(WorkerDied, match="vanish"):
                await call()


async def test_an_error_that_nobody_reads_is_logged(pool):
    logged = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: logged.append(type(context["exception"])))
    pool.submit(jobs.fail)
    assert await until(lambda: logged) == [LookupError]
