"""`as_executor` behaves as the standard library documents. Unless a test is async, no loop is running."""

import asyncio
import concurrent.futures as cf
import os
import queue
import threading
import weakref

import pytest

import aiopool

from ..support import PATIENCE, identity, run_script, until


@pytest.fixture
def loopless(backend, make_gate):
    """A pool that has never seen a loop."""
    pool = aiopool.Pool(2, 2, backend)
    yield pool
    for gate in make_gate.gates:
        gate.open()
    asyncio.run(pool.aclose())


@pytest.fixture
def executor(loopless):
    return loopless.as_executor()


def fill(executor, gate, count=2):
    futures = [executor.submit(gate.hold, number) for number in range(count)]
    asyncio.run(gate.entered(count))
    return futures


class Falsy(Exception):
    def __bool__(self):
        return False


def throw(error):
    raise error


def test_submit_passes_every_keyword_to_the_function(executor):
    assert isinstance(executor, cf.Executor)
    future = executor.submit(dict, fn=1, self=2, timeout=3, backend=4)
    assert isinstance(future, cf.Future)
    assert future.result() == {"fn": 1, "self": 2, "timeout": 3, "backend": 4}
    assert (future.done(), future.running(), future.cancel(), future.exception()) == (True, False, False, None)
    assert "finished returned dict" in repr(future)


def test_it_runs_on_the_pools_own_workers(loopless, executor, backend):
    assert executor.submit(aiopool.current_worker_id).result() in (0, 1)
    other = loopless.as_executor("process" if backend == "thread" else "thread")
    assert (other.submit(os.getpid).result() == os.getpid()) == (backend == "process")
    assert loopless.stats().completed == 2


@pytest.mark.parametrize("kind", [KeyError, Falsy])
def test_error_is_raised_by_result_and_returned_by_exception(executor, kind):
    future = executor.submit(throw, kind("why"))
    with pytest.raises(kind, match="why"):
        future.result()
    assert type(future.exception()) is kind


def test_result_times_out_and_the_job_goes_on(executor, gate):
    [future] = fill(executor, gate, 1)
    for read in future.result, future.exception:
        with pytest.raises(TimeoutError):
            read(timeout=0.01)
    assert future.running()
    gate.open()
    assert future.result() == 0


def test_every_thread_that_waits_for_a_future_gets_its_result(executor, gate):
    future = executor.submit(gate.hold, 7)
    with cf.ThreadPoolExecutor(4) as readers:
        results = [readers.submit(future.result, PATIENCE) for _ in range(4)]
        asyncio.run(until(lambda: all(result.running() for result in results)))
        gate.open()
    assert [result.result() for result in results] == [7] * 4


def test_wait_in_each_mode(executor, gate):
    [held] = fill(executor, gate, 1)
    quick = executor.submit(int)
    assert cf.wait([held, quick], return_when=cf.FIRST_COMPLETED) == ({quick}, {held})
    failing = executor.submit(throw, KeyError())
    assert cf.wait([held, quick, failing], return_when=cf.FIRST_EXCEPTION) == ({quick, failing}, {held})
    assert cf.wait([held], timeout=0.01) == (set(), {held})
    with cf.ThreadPoolExecutor(1) as stdlib:
        mixed = {held, quick, stdlib.submit(gate.open)}
        assert cf.wait(mixed) == (mixed, set())


def test_as_completed_follows_the_order_of_completion(executor, gate):
    [held] = fill(executor, gate, 1)
    quick = executor.submit(int)
    order = cf.as_completed([held, quick])
    assert next(order) is quick
    gate.open()
    assert list(order) == [held]


def test_many_threads_submit_and_each_future_completes_once(executor):
    def submit_and_collect(base):
        futures = [executor.submit(identity, number) for number in range(base, base + 1000)]
        return sorted(future.result() for future in cf.as_completed(futures, PATIENCE))

    with cf.ThreadPoolExecutor(3) as callers:
        assert [*callers.map(submit_and_collect, [0, 1000, 2000])] == [
            list(range(base, base + 1000)) for base in (0, 1000, 2000)
        ]


def test_map_keeps_order_and_raises_at_the_failing_item(executor):
    assert list(executor.map(pow, range(100), [2] * 200, chunksize=7)) == [number**2 for number in range(100)]
    results = executor.map(divmod, [1, 1, 1], [1, 0, 1])
    assert next(results) == (1, 0)
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_that_times_out_cancels_the_rest(executor, gate):
    results = executor.map(gate.hold, range(10), timeout=0.01)
    asyncio.run(gate.entered(2))
    with pytest.raises(TimeoutError):
        next(results)
    gate.open()
    executor.shutdown()
    assert len(gate.pids) == 2


def test_only_a_job_that_has_not_started_can_be_cancelled(executor, gate, journal):
    running, _ = fill(executor, gate)
    queued, called = executor.submit(journal.note, "ran"), []
    queued.add_done_callback(called.append)
    assert (running.cancel(), queued.running(), queued.cancel(), queued.cancel()) == (False, False, True, True)
    assert (called, cf.wait([queued], 0).done) == ([queued], {queued})
    with pytest.raises(cf.CancelledError):
        queued.result()
    gate.open()
    executor.shutdown()
    assert (running.result(), journal.read()) == (0, [])


def test_cancel_amid_batches_tells_the_truth(executor, journal):
    futures = [executor.submit(journal.note, number) for number in range(2000)]
    ran = [number for number, future in enumerate(futures) if number % 3 or not future.cancel()]
    executor.shutdown()
    assert sorted(map(int, journal.read())) == ran


def test_shutdown_can_cancel_what_is_queued_and_spares_other_users(loopless, executor, gate):
    running = fill(executor, gate)
    queued, bystander = [executor.submit(int) for _ in range(20)], loopless.as_executor().submit(identity, 7)
    executor.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in queued)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)
    gate.open()
    executor.shutdown()
    assert [future.result(0) for future in running] == [0, 1]
    assert bystander.result() == 7


def test_shutdown_waits_for_callbacks(executor, make_gate):
    job, callback = make_gate(), make_gate()
    executor.submit(job.hold).add_done_callback(callback.hold)
    job.open()
    asyncio.run(callback.entered())
    with cf.ThreadPoolExecutor(1) as closer:
        closing = closer.submit(executor.shutdown)
        returned_early = cf.wait([closing], 0.05).done
        callback.open()
    assert not returned_early


def test_callback_that_raises_is_logged_and_the_next_one_runs(executor, gate, caplog):
    called = []
    with executor:
        future = executor.submit(gate.hold)
        future.add_done_callback(lambda _: 1 / 0)
        future.add_done_callback(called.append)
        gate.open()
    assert called == [future]
    assert "ZeroDivisionError" in caplog.text


def test_job_that_a_callback_submits_is_queued_and_not_run_inline(executor, make_gate):
    first, second, submitted = make_gate(), make_gate(), queue.SimpleQueue()
    executor.submit(first.hold).add_done_callback(lambda _: submitted.put(executor.submit(second.hold, 7)))
    first.open()
    follower = submitted.get(timeout=PATIENCE)
    second.open()
    assert follower.result() == 7


def test_thread_in_a_slow_callback_is_not_given_the_next_job(loopless, make_gate):
    executor, job, callback = loopless.as_executor("thread"), make_gate(), make_gate()
    executor.submit(job.hold).add_done_callback(callback.hold)
    job.open()
    asyncio.run(callback.entered())
    assert executor.submit(identity, 7).result(PATIENCE / 10) == 7


def test_callback_cannot_wait_for_its_own_executor(executor, gate, caplog):
    executor.submit(gate.hold).add_done_callback(lambda _: executor.shutdown())
    gate.open()
    executor.shutdown()
    assert "cannot wait" in caplog.text


def test_executor_inside_a_job_runs_inline(loopless, executor):
    def nest():
        with loopless.as_executor() as inner:
            ids = set(inner.map(lambda _: threading.get_ident(), range(5)))
            return ids == {threading.get_ident()}, type(inner.submit(throw, KeyError()).exception())

    assert executor.submit(nest).result() == (True, KeyError)


def test_finished_future_keeps_no_argument(executor):
    argument = {1}
    future, watch = executor.submit(len, argument), weakref.ref(argument)
    del argument
    executor.shutdown()
    assert (future.result(), watch()) == (1, None)


def test_crash_fails_one_future_and_does_not_break_the_executor(loopless):
    executor = loopless.as_executor("process")
    assert isinstance(executor.submit(os._exit, 3).exception(), aiopool.WorkerDied)
    assert isinstance(executor.submit(identity, threading.Lock()).exception(), aiopool.SerializationError)
    assert executor.submit(identity, 7).result() == 7


async def test_run_in_executor(pool, gate, journal):
    loop, executor = asyncio.get_running_loop(), pool.as_executor()
    held = [loop.run_in_executor(executor, gate.hold, number) for number in range(2)]
    await gate.entered(2)
    loop.run_in_executor(executor, journal.note, "ran").cancel()
    await until(lambda: pool.stats().cancelled)
    gate.open()
    assert (await asyncio.gather(*held), journal.read()) == ([0, 1], [])


async def test_blocking_the_loop_on_a_future_does_not_deadlock(pool):
    await pool.schedule(int)
    ours = [pool.submit(identity, number) for number in range(50)]
    assert pool.as_executor().submit(identity, 7).result(PATIENCE) == 7
    assert await asyncio.gather(*ours) == list(range(50))


async def test_max_pending_refuses_a_submit(make_pool, backend, gate):
    executor = (await make_pool(backend, 1, max_pending=1)).as_executor()
    accepted = [executor.submit(gate.hold, number) for number in range(2)]
    with pytest.raises(aiopool.Overloaded):
        executor.submit(int)
    gate.open()
    executor.shutdown()
    assert [future.result(0) for future in accepted] == [0, 1]


async def test_executor_follows_its_pool_through_closing_and_reopening(pool, gate):
    executor = pool.as_executor()
    futures = [executor.submit(gate.hold) for _ in range(3)]
    await gate.entered(2)
    closing = asyncio.create_task(pool.aclose(cancel=True))
    await until(lambda: all(future.done() for future in futures))
    gate.open()
    await closing
    assert [type(future.exception()) for future in futures[:2]] == [aiopool.PoolClosed] * 2
    assert futures[2].cancelled()
    with pytest.raises(aiopool.PoolClosed):
        executor.submit(int)
    await pool.start()
    assert executor.submit(identity, 7).result() == 7


def test_program_without_a_loop_exits_cleanly(tmp_path, backend):
    source = f"""
        import aiopool

        with aiopool.Pool(backend={backend!r}).as_executor() as executor:
            print(sum(executor.map(lambda number: number * 2, range(100))))
    """
    assert run_script(tmp_path, source) == "9900\n"
