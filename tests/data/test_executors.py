"""A pool on the standard library's executors."""

import asyncio
import contextvars
import operator
import os
import sys
import threading
from collections import Counter
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import numpy as np
import pytest

import aiopool

from ..support import PATIENCE, identity, run_script, until, waits_without_timing_out


@pytest.fixture(params=["thread executor", "process executor"])
def kind(request):
    return request.param


async def test_calls_run_on_the_executor(pool, kind):
    async def where():
        return os.getpid(), threading.current_thread().name, aiopool.current_worker_id()

    pid, thread, worker = await pool.schedule(where)
    assert thread.startswith("ThreadPoolExecutor") if kind == "thread executor" else pid != os.getpid()
    assert worker in range(pool.num_workers()) == range(2)


async def test_closing_the_pool_leaves_the_executor_open():
    with ThreadPoolExecutor(3) as executor:
        async with aiopool.Pool(executor=executor) as pool:
            assert await pool.schedule(abs, -1, backend="executor") == 1
            assert pool.num_workers("executor") == 3
        assert executor.submit(abs, -2).result() == 2


async def test_an_executor_that_has_shut_down_fails_calls_at_once():
    with ThreadPoolExecutor(1) as executor:
        pass
    async with aiopool.Pool(executor=executor, backend="executor") as pool:
        with pytest.raises(RuntimeError, match="shutdown"):
            await pool.map(abs, range(100))


async def test_a_job_that_is_queued_in_the_executor_never_starts_once_cancelled(make_gate):
    busy, ran = make_gate(), make_gate()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(busy.hold)
        async with aiopool.Pool(executor=executor, backend="executor", kill_grace=60) as pool:
            for _ in range(50):
                job = pool.submit(ran.mark)
                await asyncio.sleep(0)
                job.cancel()
                await until(lambda: pool.stats().running == 0)
        busy.open()
    assert ran.pids == []


async def test_a_wait_in_the_executor_is_not_part_of_a_timeout(gate):
    with ThreadPoolExecutor(3) as executor:
        await waits_without_timing_out(executor, gate, blockers=3)


@pytest.mark.parametrize("many", [False, True])
async def test_a_timeout_ends_a_job_that_runs(pool, gate, many):
    call = pool.parallel_for(1, lambda *_: gate.hold(), timeout=0.05) if many else pool.submit(gate.hold, timeout=0.05)
    call = asyncio.ensure_future(call)
    await until(lambda: any(job.stop for job in pool._runtime.dispatcher(None).jobs()))
    gate.open()
    with pytest.raises(aiopool.JobTimeout):
        await call


async def test_a_timeout_holds_on_an_executor_that_never_says_what_runs():
    class Silent(Executor):
        def submit(self, fn, /, *args):
            return Future()

    async with aiopool.Pool(executor=Silent(), backend="executor") as pool:
        with pytest.raises(aiopool.JobTimeout):
            await pool.schedule(abs, -1, timeout=0.02)


async def test_errors_keep_their_type_and_control_flow_is_contained(pool):
    with pytest.raises(ZeroDivisionError):
        await pool.schedule(operator.truediv, 1, 0)
    with pytest.raises(aiopool.JobError) as caught:
        await pool.schedule(next, iter(()))
    assert isinstance(caught.value.__cause__, StopIteration)


async def test_worker_ids_are_never_shared_at_once(pool, gate, tmp_path):
    def body(start, stop, worker):
        (tmp_path / f"worker {worker}").mkdir()
        (tmp_path / f"block {start} {stop}").touch(exist_ok=False)
        (tmp_path / f"worker {worker}").rmdir()
        assert worker in (0, 1)

    await pool.parallel_for_with_worker_id(100, body, block_size=3)
    expected = {f"block {start} {min(start + 3, 100)}" for start in range(0, 100, 3)}
    assert {path.name for path in tmp_path.glob("block *")} == expected


@pytest.mark.parametrize("kind", ["thread executor"])
async def test_a_thread_executor_shares_objects_and_context(pool):
    variable, shared = contextvars.ContextVar("variable"), aiopool.zeros(1000)
    variable.set(5)
    await pool.parallel_for(1000, lambda start, stop: np.add.at(shared, range(start, stop), variable.get()))
    assert shared.tolist() == [5] * 1000


@pytest.mark.parametrize("kind", ["process executor"])
async def test_elsewhere_only_a_read_only_shared_array_may_go(pool):
    shared = aiopool.zeros(10)
    with pytest.raises(aiopool.SerializationError, match="writes could not come back"):
        await pool.schedule(identity, {"inside": shared[2:]})
    with pytest.raises(aiopool.SerializationError, match="writes could not come back"):
        await pool.parallel_for(10, lambda start, stop: shared.fill(1))
    shared.flags.writeable = False
    assert await pool.schedule(len, shared) == 10


class Counted:
    """A large argument that marks a gate wherever it is unpickled."""

    def __init__(self, gate):
        self.gate = gate

    def __reduce__(self):
        return self.gate.mark, (bytes(100_000),)


@pytest.mark.parametrize("kind", ["process executor"])
async def test_a_large_argument_is_loaded_once_a_worker(pool, make_gate):
    bound, argument = make_gate(), make_gate()
    async with await pool.register(len, Counted(bound)) as handle:
        assert set(await asyncio.gather(*[handle() for _ in range(50)])) == {100_000}
        await pool.parallel_for(50, lambda start, stop, data: None, Counted(argument), block_size=1)
        assert await handle() == 100_000
    assert set(Counter(bound.pids).values()) == set(Counter(argument.pids).values()) == {1}


async def give_each_worker_a_job(pool, gate):
    jobs = asyncio.gather(pool.submit(gate.hold), pool.submit(gate.hold))
    await gate.entered(2)
    gate.open()
    await jobs


class MarksWhenFreed:
    def __init__(self, gate):
        self.gate = gate

    def __del__(self):
        self.gate.mark()


@pytest.mark.parametrize("kind", ["process executor"])
async def test_a_worker_drops_a_released_handle_with_its_next_job(pool, make_gate):
    made, freed, both = make_gate(), make_gate(), make_gate()
    handle = await pool.register(bool, setup=lambda: made.mark(MarksWhenFreed(freed)))
    await handle.release()
    await give_each_worker_a_job(pool, both)
    assert sorted(freed.pids) == sorted(made.pids) != []


async def test_a_queue_timeout_covers_the_executors_own_queue(make_gate):
    busy, ran = make_gate(), make_gate()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(busy.hold)
        async with aiopool.Pool(executor=executor, backend="executor") as pool:
            job = pool.submit(ran.mark, queue_timeout=0.01)
            await asyncio.wait([job], timeout=PATIENCE)
            busy.open()
    assert (type(job.exception()), ran.pids) == (aiopool.Overloaded, [])


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
def test_an_executor_of_interpreters_gets_copies(tmp_path):
    source = """
        import asyncio, concurrent.futures, aiopool

        async def main():
            with concurrent.futures.InterpreterPoolExecutor(1) as executor:
                async with aiopool.Pool(executor=executor, backend="executor") as pool:
                    print(await pool.map(lambda item: item + 1, range(3)))

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "[1, 2, 3]\n"


@pytest.mark.parametrize("kind", ["process executor"])
async def test_a_worker_drops_what_a_closed_pool_sent_with_another_pools_job(pool, process_executor, make_gate):
    made, freed, both = make_gate(), make_gate(), make_gate()
    async with aiopool.Pool(executor=process_executor, backend="executor") as earlier:
        handle = await earlier.register(bool, setup=lambda: made.mark(MarksWhenFreed(freed)))
        await handle.release()
    await give_each_worker_a_job(pool, both)
    assert sorted(freed.pids) == sorted(made.pids) != []
