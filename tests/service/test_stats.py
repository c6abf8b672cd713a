import asyncio
import json
import os
import threading
import time

import pytest

import aiopool

from ..support import identity, until, until_cancelled

OUTCOMES = ("completed", "failed", "cancelled", "rejected")


def outcomes(counts):
    return tuple(counts[field] for field in OUTCOMES)


def fail():
    raise ValueError


def name(fn):
    return f"{fn.__module__}.{fn.__qualname__}"


def test_an_unused_pool_reports_zeros_and_starts_nothing():
    before = threading.active_count()
    stats = aiopool.Pool().stats()
    assert (stats.queued, stats.running, *outcomes(stats), stats.steals, stats.restarts) == (0,) * 8
    assert threading.active_count() == before


async def test_counts_are_exact_and_the_parts_add_up(pool, backend):
    jobs = [pool.submit(fail) if number % 10 == 0 else pool.submit(identity, number) for number in range(5000)]
    await asyncio.gather(*jobs, return_exceptions=True)
    stats = pool.stats()
    assert (stats.queued, stats.running, *outcomes(stats)) == (0, 0, 4500, 500, 0, 0)
    assert outcomes(stats.by_function[name(fail)]) == (0, 500, 0, 0)
    assert stats.by_function.keys() == {name(fail), name(identity)}
    assert stats.by_worker.keys() == {f"{backend}-0", f"{backend}-1"}
    for parts in stats.by_backend, stats.by_worker, stats.by_function:
        for field in "completed", "failed", "wait_time", "run_time":
            assert sum(part[field] for part in parts.values()) == pytest.approx(stats[field])
    assert json.loads(json.dumps(stats)) == stats


async def test_queued_and_running_and_a_snapshot_stays_as_it_was(pool, gate):
    jobs = [pool.submit(gate.hold) for _ in range(2)] + [pool.submit(identity, 0) for _ in range(3)]
    await gate.entered(2)
    stats = pool.stats()
    gate.open()
    await asyncio.gather(*jobs)
    assert (stats.running, stats.queued, stats.completed) == (2, 3, 0)
    assert (stats.by_function[name(gate.hold)].running, stats.by_function[name(identity)].queued) == (2, 3)
    assert [worker.running for worker in stats.by_worker.values()] == [1, 1]


async def test_each_way_of_ending_is_counted_once(make_pool, backend, gate):
    pool = await make_pool(backend, 1, max_pending=1)
    running, queued = pool.submit(until_cancelled, gate), pool.submit(int)
    await gate.entered()
    with pytest.raises(aiopool.Overloaded):
        pool.submit(int)
    queued.cancel()
    running.cancel()
    with pytest.raises(aiopool.JobTimeout):
        await pool.schedule(until_cancelled, gate, timeout=0.01)
    await pool.aclose()
    assert outcomes(pool.stats()) == (0, 1, 2, 1)


async def test_every_call_is_counted_once_when_cancels_race_with_results(pool):
    jobs = [pool.submit(identity, number) for number in range(3000)]
    for job in jobs[::3]:
        job.cancel()
        await asyncio.sleep(0)
    await pool.aclose()
    stats = pool.stats()
    assert (stats.completed + stats.cancelled, stats.queued, stats.running) == (3000, 0, 0)


async def test_process_faults_count_as_failures(make_pool):
    pool = await make_pool("process", 1)
    for call in (os._exit, 1), (threading.Lock,), (identity, threading.Lock()):
        with pytest.raises(aiopool.PoolError):
            await pool.schedule(*call)
    await pool.schedule(int)
    stats = pool.stats()
    assert (*outcomes(stats), stats.restarts, stats.by_worker["process-0"].restarts) == (1, 3, 0, 0, 1, 1)


async def test_a_many_item_call_counts_once_and_registering_not_at_all(pool):
    await pool.parallel_for(100, max, block_size=1)
    await pool.map(identity, range(100))
    with pytest.raises(ValueError, match="invalid"):
        await pool.map(int, "12x")
    async with await pool.register(divmod, 7) as handle:
        await handle(2)
    assert {name: outcomes(counts) for name, counts in pool.stats().by_function.items()} == {
        "builtins.max": (1, 0, 0, 0),
        name(identity): (1, 0, 0, 0),
        "builtins.int": (0, 1, 0, 0),
        "builtins.divmod": (1, 0, 0, 0),
    }


async def test_waiting_and_running_are_timed_apart(make_pool, backend):
    pool = await make_pool(backend, 1)
    start = time.perf_counter()
    await asyncio.gather(pool.submit(time.sleep, 0.1), pool.submit(int))
    elapsed, functions = time.perf_counter() - start, pool.stats().by_function
    slow, behind = functions["time.sleep"], functions["builtins.int"]
    assert 0.1 <= slow.run_time <= elapsed - slow.wait_time
    assert 0.05 <= behind.wait_time <= elapsed - behind.run_time


async def test_steals_are_counted_on_the_thief(pool, backend, gate):
    held = pool.submit(gate.hold, hint=(0, 1))
    await gate.entered()
    await pool.schedule(int, hint=(1, 2))
    await pool.schedule(int, hint=(0, 1))
    gate.open()
    await held
    assert [pool.stats().by_worker[f"{backend}-{index}"].steals for index in (0, 1)] == [0, 1]


async def test_shared_bytes_follow_the_arrays(pool):
    before = pool.stats().shared_bytes
    array = aiopool.empty(8 << 20, "u1")
    assert pool.stats().shared_bytes - before >= array.nbytes
    del array
    await until(lambda: pool.stats().shared_bytes <= before)


async def test_generated_names_do_not_grow_the_table_without_end(make_pool):
    pool = await make_pool("thread", 1)
    for number in range(1200):

        def job():
            pass

        job.__qualname__ = f"job{number}"
        await pool.schedule(job)
    functions = pool.stats().by_function
    assert (len(functions), functions["(other)"].completed) == (1001, 200)


async def test_another_thread_sees_counts_that_only_grow(pool):
    jobs = asyncio.gather(*(pool.submit(identity, number) for number in range(5000)))

    def watch():
        seen = []
        while not jobs.done():
            seen.append(pool.stats())
        return seen

    seen = await asyncio.to_thread(watch)
    await jobs
    assert [stats.completed for stats in seen] == sorted(stats.completed for stats in seen)
    assert all(stats.by_function.keys() <= {name(identity)} for stats in seen)
