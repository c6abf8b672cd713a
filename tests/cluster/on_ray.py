"""A pool on two real Ray nodes. The tests share the cluster, and the last one kills its second node."""

import asyncio
import concurrent.futures
import fcntl
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections import Counter

import numpy as np
import pytest

import aiopool

from ..support import PATIENCE, identity, until, waits_without_timing_out
from . import nodes
from .contract import *  # noqa: F403

pytestmark = pytest.mark.leaves_resources


@pytest.fixture(scope="module")
def second_node(isolated):
    with nodes.start() as second:
        yield second
        second.kill()


@pytest.fixture(scope="module")
def executor(second_node):
    from aiopool.ray import RayExecutor

    with RayExecutor(nodes.ADDRESS) as executor:
        deadline = time.monotonic() + 3 * PATIENCE
        while executor.max_workers < 2:
            assert time.monotonic() < deadline, "the second node never joined"
            time.sleep(0.1)
        yield executor
        executor.shutdown(cancel_futures=True)


@pytest.fixture(params=[None, 10 * PATIENCE], ids=["untimed", "timed"])
def timeout(request):
    """A job with a timeout is another kind of Ray task."""
    return request.param


def spin(gate):
    """Runs until it is interrupted, and marks the gate before and after."""
    try:
        gate.mark()
        while True:
            time.sleep(0.005)
    finally:
        gate.mark()


async def test_the_size_is_the_clusters_and_both_nodes_work(pool, gate):
    assert pool.num_workers() == 2
    both = asyncio.gather(*[pool.schedule(lambda: gate.hold(nodes.here())) for _ in range(2)])
    await gate.entered(2)
    gate.open()
    assert set(await both) == {nodes.HEAD, nodes.SECOND}


async def test_small_items_share_tasks(pool):
    def task_id(item):
        import ray

        return ray.get_runtime_context().get_task_id()

    assert len(set(await pool.map(task_id, range(5000)))) < 500


async def test_a_registered_function_is_set_up_once_a_worker(pool, gate):
    def setup():
        gate.mark()
        return nodes.here(), os.getpid()

    async with await pool.register(lambda state, table: state, np.arange(500_000), setup=setup) as handle:
        workers = set(await asyncio.gather(*[handle() for _ in range(200)]))
    assert len(workers) <= len(gate.pids) <= len(workers) + 2  # `register` may have reached others.
    assert max(Counter(gate.pids).values()) == 1


async def test_cancelling_interrupts_a_running_job(pool, gate, timeout):
    job = pool.submit(spin, gate, timeout=timeout)
    await gate.entered()
    job.cancel()
    await gate.entered(2)


async def test_cancelling_reaches_an_async_job_that_waits(pool, gate, timeout):
    async def wait():
        try:
            gate.mark()
            await asyncio.Event().wait()
        finally:
            gate.mark()

    job = pool.submit(wait, timeout=timeout)
    await gate.entered()
    job.cancel()
    await gate.entered(2)


def test_a_program_exits_with_a_job_in_flight(executor, tmp_path):
    source = f"""
        import pathlib, time
        from aiopool.ray import RayExecutor
        import aiopool

        executor = RayExecutor({nodes.ADDRESS!r})
        running = pathlib.Path({str(tmp_path / "running")!r})
        jobs = aiopool.Pool(executor=executor).as_executor("executor")
        jobs.submit(lambda: running.touch() or time.sleep(600))
        while not running.exists():
            time.sleep(0.01)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(source)], timeout=2 * PATIENCE, check=True)


async def test_a_timeout_interrupts_only_its_item(pool, gate):
    await pool.map(identity, range(4))
    results = await pool.map(lambda item: item or spin(gate), [1, 0, 2], timeout=3, return_exceptions=True)
    assert results[::2] == [1, 2]
    assert isinstance(results[1], aiopool.JobTimeout)
    assert len(gate.pids) == 2


async def test_a_wait_in_ray_is_not_part_of_a_timeout(executor, gate):
    await waits_without_timing_out(executor, gate, blockers=2)


async def test_a_cancelled_call_outlasts_a_block_that_ignores_the_interrupt(pool, gate, tmp_path, timeout):
    running = tmp_path / "running"

    def stubborn(start, stop):
        with running.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            while True:
                try:
                    spin(gate)
                except KeyboardInterrupt:
                    pass

    call = asyncio.create_task(pool.parallel_for(1, stubborn, timeout=timeout))
    await gate.entered()
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert len(gate.pids) >= 3  # It was interrupted, and went on.
    with running.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


async def test_a_crash_costs_one_item_and_is_not_retried(pool, gate, timeout):
    def crash_on_40(item):
        if item == 40:
            gate.mark()
            os.kill(os.getpid(), signal.SIGKILL)
        return item

    results = await pool.map(crash_on_40, range(60), return_exceptions=True, timeout=timeout)
    assert isinstance(results.pop(40), aiopool.WorkerDied)
    assert results == [*range(40), *range(41, 60)]
    assert len(gate.pids) == 1


@pytest.mark.parametrize("submit", ["submit", "submit_observed"])
def test_it_is_an_ordinary_executor(executor, submit):
    submit = getattr(executor, submit)
    assert submit(int, "ff", base=16).result() == 255
    assert submit(np.ones, 1_000_000).result().sum() == 1_000_000
    assert list(executor.map(pow, [2, 3], [5, 2])) == [32, 9]
    with pytest.raises(ZeroDivisionError):
        submit(divmod, 1, 0).result()


@pytest.mark.parametrize("submit", ["submit", "submit_observed"])
async def test_a_future_that_waits_in_ray_is_cancelled_and_never_runs(executor, make_gate, submit):
    busy, queued = make_gate(), make_gate()
    blockers = [executor.submit(busy.hold) for _ in range(2)]
    await busy.entered(2)
    future = getattr(executor, submit)(queued.mark)
    assert future.running() == (submit == "submit")
    future.cancel()
    await until(future.cancelled)
    busy.open()
    assert not concurrent.futures.wait([*blockers, future], PATIENCE).not_done
    assert queued.pids == []


def test_shutting_down_one_executor_leaves_ray_to_the_other(executor):
    with type(executor)() as other:
        future = other.submit(abs, -1)
    assert future.result(0) == 1
    with pytest.raises(RuntimeError, match="after shutdown"):
        other.submit(abs, -1)
    assert executor.submit(abs, -2).result() == 2


def test_a_node_lost_in_mid_map_costs_the_item_that_it_had(executor, second_node, gate, tmp_path):
    runs = tmp_path / "runs"

    def visit(item):
        with runs.open("a") as log:
            log.write(f"{item} {nodes.here()}\n")
        return gate.hold(item) if item >= 20 else item

    async def main():
        async with aiopool.Pool(executor=executor, backend="executor") as pool:
            mapped = asyncio.ensure_future(pool.map(visit, range(60), return_exceptions=True))
            await gate.entered(2)
            second_node.kill()
            await until(lambda: executor.max_workers == 1)
            gate.open()
            return await mapped, await pool.schedule(nodes.here)

    results, survivor = asyncio.run(main())
    ran = [line.split() for line in runs.read_text().splitlines()]
    assert sorted(int(item) for item, _ in ran) == list(range(60))
    [lost] = [int(item) for item, node in ran if int(item) >= 20 and node == nodes.SECOND]
    assert isinstance(results.pop(lost), aiopool.WorkerDied)
    assert results == [item for item in range(60) if item != lost]
    assert survivor == nodes.HEAD
